// What the rest of the CUDA back end calls for sparse attention.
#pragma once

#include "kernels/cuda/gpu.h"

bool sparse_check(const Limits *limits, Error *err);
size_t sparse_scratch_bytes(const Gpu *gpu);
void gpu_index(Backend *backend, const IndexOp *op);

// Attends over the selection. False if the dense kernels should do this step.
bool sparse_attend(Gpu *gpu, const AttentionArgs *dense, Selection selection);
