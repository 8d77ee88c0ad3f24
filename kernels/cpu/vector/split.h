// Attention's two products over one split of the keys, for each type of cache.
#pragma once

#include "kernels/cpu/vector/bundle.h"

#define split_score ISA_NAME(split_score)
#define split_mix ISA_NAME(split_mix)

enum {
    SCORE_STRIDE = SPLIT + 2 * SUM_LANES, // room for a last pair of vectors
    SPLIT_SHEETS = SPLIT / SHEET,
    CACHE_LINE = 64,
};

// One split of one bundle. Keys count from the split's start.
typedef struct {
    DType type; // of the codes, where U8 stands for NVFP4
    SheetLayout layout;
    const char *sheets[SPLIT_SHEETS];
    const char *upcoming[SPLIT_SHEETS]; // of the split that this thread is likely to do next
    size_t head_size;
    const float *queries;          // [head size][TILE_ROWS]
    float (*scores)[SCORE_STRIDE]; // later the weights of the values
    char *partials;
    size_t partial_bytes;
    Range keys; // those that the next kernel works on
} Split;

// Both take the codes as they are, without the scales of their rows.

// Scores whole vectors of keys. Lanes outside the range get garbage.
void split_score(const Split *split, int rows);

// Adds the weighted values of the range to the partials, key by key.
void split_mix(const Split *split, int rows);

INLINE DType cache_codes(const Limits *limits) {
    const DType types[KV_TYPES] = {limits->type, DTYPE_F8_E4M3, DTYPE_F8_E5M2, DTYPE_I8, DTYPE_U8};
    return types[limits->kv_type];
}

// What the codes of a quantized cache lack, for the keys from `key` on.
INLINE Vec split_scales(const Split *split, Side side, int key) {
    const Vec scales = vec_load_as(
        DTYPE_BF16, split->sheets[key / SHEET] + split->layout.scales[side], key % SHEET);
    return split->type == DTYPE_F8_E4M3 || split->type == DTYPE_U8 ? scales * E4M3_SHRINK : scales;
}

INLINE Partial *partial_at(char *partials, size_t bytes, size_t index) {
    return (Partial *)(partials + index * bytes);
}
