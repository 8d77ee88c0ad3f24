// What the rest of the CUDA back end calls for a mixture of experts.
#pragma once

#include "kernels/cuda/gpu.h"

// Of Workspace.scratch.
size_t mixture_scratch_bytes(const Limits *limits);

// Of Results.experts.
static inline size_t mixture_report_bytes(const Limits *limits, int rows) {
    return sizeof(uint16_t) * rows * limits->mixture.layers * limits->mixture.per_token;
}

void gpu_experts(Backend *backend, const ExpertsOp *op);
