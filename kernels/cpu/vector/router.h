// Chooses the experts of some rows of the batch.
#pragma once

#include "kernels/cpu/vector/product.h"

#define router_choose ISA_NAME(router_choose)

typedef struct {
    const Cpu *cpu;
    const ExpertsOp *op;
    const float *input; // of its first row
    float *residual;
    int first, count;
    int choices; // of each row
} Round;

// A vector of the normalized row, whose `scale` is of ExpertsWork.norm_scales.
INLINE Vec experts_normed(const ExpertsOp *op, const float *x, int col, int cols, float scale) {
    const Vec value = vec_load_within(x, col, cols, 0);
    return op->norm.weight ? value * scale * vec_load_within(op->norm.weight, col, cols, 0) : value;
}

// Fills ExpertsWork.norm_scales and .choices, and reports the choices if the batch asks. A row
// whose logits are not finite takes the first experts, with weights of NaN.
void router_choose(const Round *round);
