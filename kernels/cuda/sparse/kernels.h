// The kernels of sparse attention as C functions, in the manner of kernels/cuda/kernels.h.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/index.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- index.cu

enum { MAX_CUDA_INDEX_SIZE = 128, SCORED_POOLS = 16 }; // the second by a warp at a time

typedef struct {
    DType type;
    IndexShape shape;
    const Row *rows;
    Slots slots;
    uint16_t *cache;
    const uint16_t *projected; // [rows][index_projected]
    uint16_t *queries;         // [rows][heads][size]; written unless the pools are learned
    Norm query_norm, key_norm;
    const float *rope, *key_bias, *place_biases;
    int rotated;

    int first, count; // the rows to work on
    uint32_t *orders; // [count][max_pools]: index_order of the scores
    int max_pools;
    int group; // rows that are scored together, and so read keys once if they share them
    int32_t *chosen;
} IndexArgs;

void launch_index_keys(Queue *queue, const IndexArgs *args);
void launch_index_choice(Queue *queue, const IndexArgs *args);

// ---- attention.cu

enum { SELECTED_KEYS = 16, SELECTED_HEADS = 16 }; // in a warp's tile

typedef struct {
    AttentionArgs dense; // with Limits.heads
    Selection selection;
    const Row *rows;
    int count;
    int shares;     // warps that divide a row's keys
    float *records; // [count][query head][shares][RECORD_FLOATS], if there are several
} SelectedArgs;

// The warps that a row takes for each share.
ENCODING_INLINE int selected_tiles(const Heads *heads) {
    return heads->kv * CEIL_DIV(MIN(heads->group, heads->query), SELECTED_HEADS);
}

void launch_selected_attention(Queue *queue, const SelectedArgs *args);

#ifdef __cplusplus
}
#endif
