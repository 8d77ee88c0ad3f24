// What a checkpoint's declaration suggests about one matrix.
#pragma once

#include "common/checkpoint/quantization.h"
#include "common/checkpoint/tensor.h"
#include "worker/weights/module.h"

// The tensors that the format's tools would write for a module; none, if it is not quantized. They
// have no data, and are named by what follows the module's name.
typedef struct {
    Tensor tensors[6];
    int count;
} Guess;

// For when the real tensors are not at hand. `type` is the model's, which some scales take.
Guess guess_tensors(const QuantConfig *declared, const Module *module, DType type);

// The tensors that a quantized module must have, though its others would load without them.
typedef struct {
    bool zeros; // it is asymmetric
    bool order; // it is in act-order
} Promises;

Promises guess_promises(const QuantConfig *declared, const Module *module);
