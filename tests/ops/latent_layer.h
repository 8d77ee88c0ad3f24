// One layer of latent attention with seeded random weights and inputs, on any back end. Its
// reference expands every key and value in double precision, and folds nothing.
#pragma once

#include "kernels/latent.h"
#include "tests/ops/coded.h"
#include "tests/ops/plan.h"

typedef struct {
    DType type;
    int heads;
    int size, key_size, rotated, value_size; // the latent's, and a head's
    const char *format;                      // of both matrices, as coded.h names it
    bool adjacent;
    int budget, pool; // of a selection, or 0
    // These have defaults where they are 0.
    int max_rows, max_length, sequences; // 320, 640, 8
} LatentShape;

typedef struct {
    LatentShape shape; // with its defaults
    Rig *rig;
    Plan *plan;
    Coded queries, expansion;
    ProjectOp projection;
    LatentAttentionOp op;
    size_t cache_bytes;
    int width;      // of the output
    float *outputs; // [sequences][max_length][width]: all so far
    int steps;
} LatentLayer;

Limits latent_layer_limits(const LatentShape *shape);

// Takes the back end over.
LatentLayer *latent_layer_open(Backend *backend, const LatentShape *given);
void latent_layer_close(LatentLayer *layer);

// A step in which sequence i gets lengths[i] more tokens, perhaps none.
void latent_layer_advance(LatentLayer *layer, const int *lengths, int count);

// Its first half: puts the inputs in place, begins the step, and folds if it is the first.
const Batch *latent_layer_begin(LatentLayer *layer, const int *lengths, int count);

#define LATENT_ADVANCE(layer, ...)                                                                 \
    latent_layer_advance(layer, (int[]){__VA_ARGS__}, COUNT_OF(((int[]){__VA_ARGS__})))

// Fails if a row's root mean square error is above `bound` of the row's own.
void latent_layer_check(const LatentLayer *layer, double bound);

// Fails unless the tokens of `part` have the very bits that they have in `whole`.
void latent_layer_check_bits(const LatentLayer *part, const LatentLayer *whole);
