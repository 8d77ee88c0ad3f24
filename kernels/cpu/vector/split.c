// Blocks lie anywhere, so the processor cannot guess what comes next. To keep memory busy, score()
// fetches the values of its own split, and mix() the keys of the next.
#include "kernels/cpu/vector/split.h"

#define CACHE_TYPES(X, kernel)                                                                     \
    WEIGHT_TYPES(X, kernel)                                                                        \
    EACH_TILE_ROWS(X, kernel, DTYPE_F8_E5M2)                                                       \
    EACH_TILE_ROWS(X, kernel, DTYPE_I8) EACH_TILE_ROWS(X, kernel, DTYPE_U8)

// Only NVFP4 has a use for the channel, and for the factors of its block.
INLINE Vec load_codes(DType type, const char *from, size_t channel, Vec factors) {
    if (type == DTYPE_U8)
        return vec_of_e2m1((Bits)vec_load_bytes(from, false) >> nibble_shift(channel)) * factors;
    return type == DTYPE_I8        ? vec_of_integers(vec_load_bytes(from, true))
           : type == DTYPE_F8_E5M2 ? vec_load_e5m2(from)
                                   : vec_load_as(type, from, 0);
}

// Where a channel's code is among those of its row, in bytes.
INLINE size_t code_place(DType type, size_t channel) {
    return type == DTYPE_U8 ? nibble_byte(channel) : channel * dtype_size(type);
}

KERNEL void score(const Split *split, DType type, int rows) {
    const size_t size = split->head_size, element = dtype_size(type);
    const size_t key_codes = split->layout.codes[SIDE_KEYS];
    const size_t key_factors = split->layout.factors[SIDE_KEYS];
    const int end = split->keys.end;
    for (int key = split->keys.begin / LANES * LANES; key < end; key += 2 * LANES) {
        const char *keys[2], *values[2], *next[2];
        UNROLL for (int v = 0; v < 2; v++) {
            const int at = key + v * LANES < end ? key + v * LANES : key;
            values[v] = split->sheets[at / SHEET] + at % SHEET * element;
            keys[v] = values[v] + key_codes;
            next[v] = split->sheets[MIN(at + 2 * SHEET, end - 1) / SHEET] + key_codes;
        }
        Vec sums[TILE_ROWS][2], factors[2] = {0};
        UNROLL for (int r = 0; r < rows; r++) {
            sums[r][0] = sums[r][1] = vec_of(0);
        }
        const float *queries = split->queries;
        for (size_t channel = 0; channel < size; channel++, queries += TILE_ROWS) {
            const size_t at = code_place(type, channel) * SHEET;
            UNROLL for (int v = 0; v < (LANES == SHEET ? 2 : 1); v++) {
                prefetch(next[v] + at);
                prefetch(values[v] + at);
            }
            UNROLL for (int v = 0; v < 2; v++) {
                if (type == DTYPE_U8 && channel % KV_BLOCK == 0)
                    factors[v] =
                        vec_load_e4m3(values[v] + key_factors + channel / KV_BLOCK * SHEET);
            }
            const Vec low = load_codes(type, keys[0] + at, channel, factors[0]);
            const Vec high = load_codes(type, keys[1] + at, channel, factors[1]);
            UNROLL for (int r = 0; r < rows; r++) {
                sums[r][0] = vec_fma(vec_of(queries[r]), low, sums[r][0]);
                sums[r][1] = vec_fma(vec_of(queries[r]), high, sums[r][1]);
            }
        }
        float(*scores)[SCORE_STRIDE] = split->scores;
        UNROLL for (int r = 0; r < rows; r++) {
            vec_store(&scores[r][key], sums[r][0]);
            vec_store(&scores[r][key + LANES], sums[r][1]);
        }
    }
}

SPECIALIZE(score, CACHE_TYPES);

void split_score(const Split *split, int rows) {
    score_variants[split->type][rows](split);
}

// The factors of all values of a sheet, for the two vectors from `channel` on.
INLINE void load_factors(float out[2][SHEET], const char *factors, size_t channel) {
    UNROLL for (size_t v = 0; v < 2; v++) {
        const char *line = factors + (channel + v * LANES) / KV_BLOCK * SHEET;
        UNROLL for (int i = 0; i < SHEET; i += LANES) {
            vec_store(&out[v][i], vec_load_e4m3(line + i));
        }
    }
}

KERNEL void mix(const Split *split, DType type, int rows) {
    const size_t size = split->head_size, bytes = split->partial_bytes;
    const SheetLayout layout = split->layout;
    const Range keys = split->keys;
    float(*weights)[SCORE_STRIDE] = split->scores;
    char *partials = split->partials;
    for (size_t channel = 0; channel < size; channel += (size_t)2 * LANES) {
        const size_t first = code_place(type, channel);
        const size_t gap = code_place(type, LANES); // to the second vector
        Vec sums[TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++) {
            const float *values = partial_at(partials, bytes, r)->values + channel;
            sums[r][0] = vec_load(values);
            sums[r][1] = vec_load(values + LANES);
        }
        for (size_t key = keys.begin; key < (size_t)keys.end;) {
            const char *sheet = split->sheets[key / SHEET];
            const char *next = split->upcoming[key / SHEET] + layout.codes[SIDE_KEYS];
            const size_t end = MIN((size_t)keys.end, (key / SHEET + 1) * SHEET);
            float factors[2][SHEET] = {0};
            if (type == DTYPE_U8)
                load_factors(factors, sheet + layout.factors[SIDE_VALUES], channel);
            for (size_t at = key % SHEET * layout.row + first; key < end; key++, at += layout.row) {
                prefetch(next + at);
                if (2 * gap > CACHE_LINE)
                    prefetch(next + at + gap);
                const Vec low =
                    load_codes(type, sheet + at, channel, vec_of(factors[0][key % SHEET]));
                const Vec high = load_codes(type, sheet + at + gap, channel + LANES,
                                            vec_of(factors[1][key % SHEET]));
                UNROLL for (int r = 0; r < rows; r++) {
                    sums[r][0] = vec_fma(vec_of(weights[r][key]), low, sums[r][0]);
                    sums[r][1] = vec_fma(vec_of(weights[r][key]), high, sums[r][1]);
                }
            }
        }
        UNROLL for (int r = 0; r < rows; r++) {
            float *values = partial_at(partials, bytes, r)->values + channel;
            vec_store(values, sums[r][0]);
            vec_store(values + LANES, sums[r][1]);
        }
    }
}

SPECIALIZE(mix, CACHE_TYPES);

void split_mix(const Split *split, int rows) {
    mix_variants[split->type][rows](split);
}
