// The one stream that all work goes through, what its device can do, and the first fault.
#pragma once

#include <cuda_runtime_api.h>

#include "common/number.h"
#include "common/status.h"
#include "kernels/cuda/variant.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MAX_KERNELS = 256 };

typedef struct {
    const void *function;
    bool modern; // compiled for Hopper or later, and so with its waits and cluster barriers
} KnownKernel;

typedef struct {
    cudaStream_t stream;
    int processors;
    size_t shared_limit; // bytes of shared memory that a block may have
    Variant variant;     // less what this GPU and its driver cannot do
    KnownKernel known[MAX_KERNELS];
    int known_count;
    Error fault; // CODE_OK until a step fails, and then for good
} Queue;

typedef struct {
    int blocks, threads;
    size_t shared_bytes;
    int cluster; // blocks in each; 0 or 1 for none
} Grid;

enum { LAUNCH_ATTRIBUTES = 2 };

// True on success. Otherwise `err` says what was being done, and what CUDA made of it.
bool cuda_check(cudaError_t status, const char *doing, Error *err);

// The same, for the operations of a step, which keep the first fault.
bool queue_check(Queue *queue, cudaError_t status, const char *doing);

static inline bool queue_failed(const Queue *queue) {
    return queue->fault.code != CODE_OK;
}

bool queue_has_clusters(Queue *queue, const void *function);

// Fills in how to launch `function`; `config` borrows `attributes`. False if there is nothing to
// launch, or after a fault.
bool queue_prepare(Queue *queue, cudaLaunchConfig_t *config,
                   cudaLaunchAttribute attributes[LAUNCH_ATTRIBUTES], const void *function,
                   Grid grid);

#ifdef __cplusplus
}
#endif
