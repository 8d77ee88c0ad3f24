// What the rest of the CUDA back end calls for recurrent layers.
#pragma once

#include "kernels/cuda/gpu.h"

bool recurrence_check(const Gpu *gpu, const Recurrence *shape, Error *err);
size_t recurrence_scratch_bytes(const Limits *limits);

// The packet's part for a batch of so many spans and rows; 0 if there are no recurrent heads.
size_t recurrence_plan_bytes(const Limits *limits, int spans, int rows);

// Writes that part, and leaves its counts in Gpu.spans. It lies at the same address in every step.
void recurrence_plan(Gpu *gpu, const Batch *batch, void *host, const void *device);

size_t gpu_state_record_bytes(const Backend *backend);
void gpu_recur(Backend *backend, const RecurOp *op);
