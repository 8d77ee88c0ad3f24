// What the rest of the CUDA back end calls for latent attention.
#pragma once

#include "kernels/cuda/gpu.h"

bool latent_check(const Limits *limits, Error *err);
size_t latent_scratch_bytes(const Limits *limits);

void gpu_project(Backend *backend, const ProjectOp *op);
void gpu_fold(Backend *backend, const FoldOp *op);
void gpu_latent_attention(Backend *backend, const LatentAttentionOp *op);
