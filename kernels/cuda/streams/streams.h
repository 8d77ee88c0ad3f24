// What the rest of the CUDA back end calls for residual streams and tables of n-grams.
#pragma once

#include "kernels/cuda/gpu.h"

bool streams_check(const Limits *limits, Error *err);
size_t streams_scratch_bytes(const Limits *limits);
void gpu_streams(Backend *backend, const StreamsOp *op);
void gpu_ngrams(Backend *backend, const NgramsOp *op);
