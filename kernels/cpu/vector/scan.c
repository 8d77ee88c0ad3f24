// The recurrences themselves. The columns of a matrix do not touch each other, so it goes strip by
// strip, and a strip stays in the first-level cache for all the tokens.
//
// Every token does the same arithmetic wherever its run was cut: s = fma(s, decay, k u), and a sum
// over keys is one chain of fused multiply-adds.
#include "kernels/cpu/vector/scan.h"

enum {
    STRIP = 2 * LANES,
    PASS_TOKENS = TILE_ROWS / 3, // of Mamba2 in one pass over a strip; each takes five registers
    CACHE_LINE_FLOATS = 16,
};

typedef struct {
    const Scan *scan;
    int column;
    const float *from;
    float *to;
} Strip;

typedef struct {
    const float *query, *key;
    float decay, weight;
    float *values;
    const float *fades; // Kimi's decays
} Token;

INLINE Token token_at(const Scan *scan, size_t t) {
    const Recurrence *shape = scan->shape;
    const float *query = scan->tokens + t * token_floats(shape), *key = query + shape->key_size;
    const float *decays = key + shape->key_size;
    return (Token){query,
                   key,
                   decays[scan->head],
                   decays[shape->heads + scan->head],
                   scan->values + t * scan->stride,
                   decays + 2};
}

INLINE Vec load_values(const Strip *strip, const Token *token, int v) {
    const int column = strip->column + v * LANES;
    prefetch(token->values + PASS_TOKENS * strip->scan->stride + column);
    return vec_load_within(token->values, column, strip->scan->shape->value_size, 0);
}

INLINE void store_outputs(const Strip *strip, const Token *token, int v, Vec y) {
    vec_store_within(token->values, strip->column + v * LANES, strip->scan->shape->value_size, y);
}

// Decoding is bound by memory, so its pass fetches the strip that comes next.
INLINE void prefetch_row(const float *strip, size_t row) {
    UNROLL for (size_t i = 0; i < STRIP; i += CACHE_LINE_FLOATS) {
        prefetch(strip + row * STRIP + i);
    }
}

KERNEL void mamba_pass(const Strip *strip, int first, int count) {
    const size_t keys = strip->scan->shape->key_size;
    const float *from = strip->from;
    float *to = strip->to;
    Token tokens[PASS_TOKENS];
    Vec changes[PASS_TOKENS][2], sums[PASS_TOKENS][2];
    UNROLL for (int t = 0; t < count; t++) {
        tokens[t] = token_at(strip->scan, first + t);
        UNROLL for (int v = 0; v < 2; v++) {
            const Vec value = load_values(strip, &tokens[t], v);
            changes[t][v] = value * tokens[t].weight;
            sums[t][v] = value * strip->scan->skip;
        }
    }
    for (size_t i = 0; i < keys; i++) {
        if (count == 1)
            prefetch_row(from, keys + i);
        Vec row[2] = {vec_load(from + i * STRIP), vec_load(from + i * STRIP + LANES)};
        UNROLL for (int t = 0; t < count; t++) {
            UNROLL for (int v = 0; v < 2; v++) {
                row[v] = vec_fma(row[v], vec_of(tokens[t].decay), changes[t][v] * tokens[t].key[i]);
                sums[t][v] = vec_fma(row[v], vec_of(tokens[t].query[i]), sums[t][v]);
            }
        }
        vec_store(to + i * STRIP, row[0]);
        vec_store(to + i * STRIP + LANES, row[1]);
    }
    UNROLL for (int t = 0; t < count; t++) {
        store_outputs(strip, &tokens[t], 0, sums[t][0]);
        store_outputs(strip, &tokens[t], 1, sums[t][1]);
    }
}

static void scan_mamba(Strip strip) {
    int t = 0;
    for (; t + PASS_TOKENS <= strip.scan->length; t += PASS_TOKENS, strip.from = strip.to)
        mamba_pass(&strip, t, PASS_TOKENS);
    for (; t < strip.scan->length; t++, strip.from = strip.to)
        mamba_pass(&strip, t, 1);
}

// What a token recalls with: Kimi's key has taken in the decays.
INLINE const float *recalling_key(const Recurrence *shape, const Token *token) {
    return shape->kind == RECURRENCE_KIMI ? token->fades + shape->key_size : token->key;
}

// `recalled` comes as S^T k of this token. Unless that is the last, it leaves as the next one's.
KERNEL void delta_pass(Vec recalled[2], const Strip *strip, int t, bool is_last, bool fades) {
    const size_t keys = strip->scan->shape->key_size;
    const float *from = strip->from;
    float *to = strip->to;
    const Token token = token_at(strip->scan, t);
    const float *next_key =
        recalling_key(strip->scan->shape, &token) + token_floats(strip->scan->shape);
    Vec changes[2], sums[2] = {0}, next[2] = {0};
    UNROLL for (int v = 0; v < 2; v++) {
        changes[v] = (load_values(strip, &token, v) - recalled[v] * token.decay) * token.weight;
    }
    for (size_t i = 0; i < keys; i++) {
        if (is_last)
            prefetch_row(from, keys + i);
        const float key = token.key[i], query = token.query[i], coming = is_last ? 0 : next_key[i];
        const Vec decay = vec_of(fades ? token.fades[i] : token.decay);
        UNROLL for (size_t v = 0; v < 2; v++) {
            const size_t at = i * STRIP + v * LANES;
            const Vec row = vec_fma(vec_load(from + at), decay, changes[v] * key);
            vec_store(to + at, row);
            sums[v] = vec_fma(row, vec_of(query), sums[v]);
            if (!is_last)
                next[v] = vec_fma(row, vec_of(coming), next[v]);
        }
    }
    UNROLL for (int v = 0; v < 2; v++) {
        store_outputs(strip, &token, v, sums[v]);
        recalled[v] = next[v];
    }
}

KERNEL void scan_delta(Strip strip, bool fades) {
    const Scan *scan = strip.scan;
    const Token first = token_at(scan, 0);
    const float *key = recalling_key(scan->shape, &first);
    Vec recalled[2] = {0};
    for (size_t i = 0; i < (size_t)scan->shape->key_size; i++) {
        UNROLL for (size_t v = 0; v < 2; v++) {
            const Vec row = vec_load(strip.from + i * STRIP + v * LANES);
            recalled[v] = vec_fma(row, vec_of(key[i]), recalled[v]);
        }
    }
    for (int t = 0; t < scan->length - 1; t++, strip.from = strip.to)
        delta_pass(recalled, &strip, t, false, fades);
    delta_pass(recalled, &strip, scan->length - 1, true, fades);
}

void scan_head(const Scan *scan) {
    const size_t keys = scan->shape->key_size;
    for (int column = 0; column < scan->shape->value_size; column += STRIP) {
        float *to = scan->to + column * keys;
        if (!scan->from)
            memset(to, 0, keys * STRIP * sizeof *to);
        const Strip strip = {scan, column, scan->from ? scan->from + column * keys : to, to};
        if (scan->shape->kind == RECURRENCE_MAMBA2)
            scan_mamba(strip);
        else if (scan->shape->kind == RECURRENCE_DELTA)
            scan_delta(strip, false);
        else
            scan_delta(strip, true);
    }
}
