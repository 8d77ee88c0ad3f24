// The pieces that layers are made of. Each declares its weights in the registry, where `module` is
// a checkpoint's name without ".weight", and later hands them to an operation.
#pragma once

#include "worker/layers/sublayer.h"

typedef struct {
    const Weight *matrix; // NULL after a fault
    const Entry *bias;    // or NULL
} LinearPart;

typedef struct {
    char text[128];
} ModuleName;

// "ROOTlayers.LAYER.BLOCK", and after it the rest, which begins with its own dot.
ModuleName module_in(const Trunk *trunk, Place place, const char *rest_format, ...) PRINTF_LIKE(3);

// Any tensor but a matrix, of which this rank keeps the values `own`.
Entry *declare_vector(Trunk *trunk, const char *tensor, Shape shape, Range own);

const Entry *declare_norm(Trunk *trunk, const char *module, int width);
const Entry *declare_place_norm(Trunk *trunk, Place place); // NULL if the place has none

// NULL after a fault.
const Weight *declare_matrix(Trunk *trunk, const Module *module, Share share);

// A matrix that every rank holds whole, with rows of zeros up to a multiple of `multiple`.
const Weight *declare_whole_matrix(Trunk *trunk, const Module *module, int multiple);

// Lets a part of a tensor's name have any of these Synonyms. The model declares it under the first.
void declare_spellings(Trunk *trunk, const char *const *spellings);

// From the residual to this rank's `rows` of `outputs`.
LinearPart declare_input_linear(Trunk *trunk, const char *module, int outputs, Range rows,
                                bool bias);

// From this rank's `cols` of `inputs` back to the residual. `leaf` is ProjectAddOp's.
LinearPart declare_output_linear(Trunk *trunk, const char *module, int inputs, Range cols, int leaf,
                                 bool bias);

// This rank's rows of a table with one row per token id.
const Weight *declare_vocab_matrix(Trunk *trunk, const char *module, ModuleUse use);

// Makes a shared buffer hold `width` activations for every row.
void need_activations(const Trunk *trunk, Entry *buffer, int width);

const float *floats_of(const Entry *entry); // of NULL: NULL
Linear linear_of(LinearPart part);
Norm norm_of(const Trunk *trunk, const Entry *weight); // of NULL: no norm
