// Chooses the experts of some rows of the batch.
#pragma once

#include "kernels/cpu/vector/product.h"

#define router_choose ISA_NAME(router_choose)

typedef struct {
    const Cpu *cpu;
    const ExpertsOp *op;
    float *residual; // of its first row
    int first, count;
    int choices; // of each row
} Round;

// Fills ExpertsWork.norm_scales and .choices, and reports the choices if the batch asks. A row
// whose logits are not finite takes the first experts, with weights of NaN.
void router_choose(const Round *round);
