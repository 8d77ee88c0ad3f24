// The other names under which tensors come. Checkpoints and trainers spell a model's modules in
// several ways, and bundle tensors that it keeps apart.
#pragma once

#include <uthash.h>

#include "common/alloc.h"
#include "common/checkpoint/checkpoint.h"

// Parts of names that mean the same. One that begins with a dot may stand anywhere, and any other
// only at the start. The strings are static.
typedef struct {
    const char *const *choices; // up to a NULL; one that contains another comes before it
    const char *chosen;         // what the entries' names have
} Synonyms;

// One tensor that stands for several, of equal size, which lie in it end to end.
typedef struct {
    char *name;
    Shape shape, part_shape;
    bool repeats;            // instead, each part is all of it, in any shape
    VEC(const char *) parts; // the names of entries; borrowed
    UT_hash_handle hh;
} Bundle;

typedef struct {
    VEC(Synonyms) synonyms;
    Bundle *bundles;
    const char *const *extras; // beginnings of names that the model has no use for; or NULL
    int first_extra_layer, extra_layers; // nor has it for the layers with these numbers
} Names;

typedef VEC(Tensor) Tensors;

void names_clear(Names *names);

// Adds synonyms, and returns the choice that the checkpoint uses; without one, `usual`.
const char *names_choose(Names *names, const Checkpoint *checkpoint, const char *const *choices,
                         const char *usual);

// The caller adds the parts.
Bundle *names_add_bundle(Names *names, const char *name, Shape shape, Shape part_shape);

// A tensor's name as the entries spell it, without a trainer's wrappers.
TensorName names_respell(const Names *names, const char *name);

const Bundle *names_find_bundle(const Names *names, const char *name);
bool names_is_extra(const Names *names, const char *name);

// Appends the tensors, with each bundle taken apart. A misshapen bundle is an error; its parts are
// then misshapen too.
bool names_unbundle(Tensors *out, const Names *names, const Tensor *tensors, size_t count,
                    Error *err);
