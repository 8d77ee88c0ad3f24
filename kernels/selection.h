// The keys that each row attends to in a layer of sparse attention.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define SELECTION_INLINE static __host__ __device__ __forceinline__
#else
#define SELECTION_INLINE static inline
#endif

// Tokens go in pools of consecutive positions. A row sees `budget` of the pools that are whole by
// its position, and then the tokens of the unfinished one. While there are no more whole pools than
// that, it sees every token, and its list is neither written nor read.
typedef struct {
    const int32_t *pools; // [rows][budget], rising; NULL for dense attention
    int budget, pool;     // pools that a row may choose; tokens in a pool
} Selection;

SELECTION_INLINE bool selection_drops(Selection selection, int position) {
    return selection.pools && (position + 1) / selection.pool > selection.budget;
}

// The keys that a row at `position` sees.
SELECTION_INLINE int selection_count(Selection selection, int position) {
    return selection_drops(selection, position)
               ? selection.budget * selection.pool + (position + 1) % selection.pool
               : position + 1;
}

// The position of the i-th of them.
SELECTION_INLINE int selection_position(Selection selection, int row, int position, int i) {
    if (!selection_drops(selection, position))
        return i;
    const int index = i / selection.pool;
    const int pool = index < selection.budget
                         ? selection.pools[(size_t)row * selection.budget + index]
                         : (position + 1) / selection.pool;
    return pool * selection.pool + i % selection.pool;
}
