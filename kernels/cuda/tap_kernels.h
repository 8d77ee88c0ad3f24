// The kernels of taps.cu.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/taps.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    TapOp op; // its row_maxima are [ranks][count]
    const Row *rows;
    int count;
    int rank, ranks; // among those that share a row
} TapArgs;

typedef struct {
    CacheTapOp op;
    DType type;
    HeadOutput layout;
    int count;
} CacheTapArgs;

// The first normalizes, and finds the maxima that the second needs.
void launch_measure(Queue *queue, const TapArgs *args);
void launch_round(Queue *queue, const TapArgs *args);

void launch_cache_tap(Queue *queue, const CacheTapArgs *args);

#ifdef __cplusplus
}
#endif
