// A table of embeddings that is addressed by hashes of a token and those before it, and the
// operation that adds its rows to the residual streams.
#pragma once

#include "kernels/streams.h"

enum { MAX_NGRAM_ORDER = 4, MAX_NGRAM_HEADS = 64, MAX_NGRAM_TAPS = 4, NGRAM_NONE = -1 };

// Each head has a run of the table's rows. The first heads hash two tokens, the next three, and so
// on, with as many heads for each order.
typedef struct {
    int64_t multipliers[MAX_NGRAM_ORDER]; // no product with a token id overflows
    int64_t sizes[MAX_NGRAM_HEADS], offsets[MAX_NGRAM_HEADS];
    int32_t eos; // stands for all tokens before itself, and before the sequence
} NgramHash;

// What a block keeps of each of its tokens. The convolution's earlier inputs are made again from
// these, so there is no state apart from the blocks, and a sequence can go back to any position.
typedef struct {
    int32_t token;
    float scales[MAX_STREAMS]; // of its value, on the way into each stream's convolution
} NgramTrace;

// This rank's rows of a table, in parts of equal size.
typedef struct {
    const char *data; // on the device, or in pinned memory; NULL if they are read on demand
    DType type;       // float32, bfloat16 or float16
    size_t part_stride;
    int part_rows;
    int first_row, rows;
} NgramTable;

// Fetches rows of a table that is in no memory. It lies on the host, and points to pinned memory. A
// back end calls `read` in its turn among the step's work, perhaps on another thread.
typedef struct {
    void (*read)(void *self);
    int32_t *ids; // their count; then for each, a row among this rank's, or NGRAM_NONE
    void *rows;   // [count][Ngrams.width], of the table's type; NaN where a read failed
} NgramReader;

// With e the rows of a token's heads side by side, and v = value e, each stream s gets
//
//   d = norm(part s of key e) . norm(stream s) / sqrt(hidden)
//   g = sigmoid(sign(d) sqrt(max(|d|, 1e-6))) v
//   stream s += g + silu(the causal convolution of norm(g), whose taps are `order` tokens apart)
//
// The ranks share the table, and one sum joins its rows. Each does all the rest.
struct NgramsOp {
    float *streams;
    NgramTrace *cache; // [block][block_size]
    const NgramHash *hash;
    NgramTable table;
    NgramReader *reader; // host; or NULL
    Matrix key, value;
    Norm key_norm, query_norm, convolution_norm; // [Streams.count][hidden]
    const float *taps; // [Streams.count][hidden][taps]; the last is its own
};

// The table's row for one head. `recent` has a token and those before it, latest first, with
// NGRAM_NONE before the sequence's start.
ENCODING_INLINE int32_t ngram_row(const NgramHash *hash, const Ngrams *shape, int head,
                                  const int32_t recent[MAX_NGRAM_ORDER]) {
    const int order = 2 + head * (shape->order - 1) / shape->heads;
    int64_t mixed = recent[0] * hash->multipliers[0];
    bool ended = false;
    for (int back = 1; back < MAX_NGRAM_ORDER; back++) {
        ended = ended || recent[back] == NGRAM_NONE || recent[back] == hash->eos;
        if (back < order)
            mixed ^= (ended ? hash->eos : recent[back]) * hash->multipliers[back];
    }
    return (int32_t)(hash->offsets[head] + mixed % hash->sizes[head]);
}

// The same row among this rank's, or NGRAM_NONE.
ENCODING_INLINE int32_t ngram_own_row(const NgramTable *table, int32_t row) {
    return row >= table->first_row && row - table->first_row < table->rows ? row - table->first_row
                                                                           : NGRAM_NONE;
}

// Where one of this rank's rows begins, in bytes.
ENCODING_INLINE size_t ngram_row_offset(const NgramTable *table, int32_t row, size_t row_bytes) {
    return (size_t)(row / table->part_rows) * table->part_stride +
           (size_t)(row % table->part_rows) * row_bytes;
}

ENCODING_INLINE float ngram_gate_logit(float product) {
    const float root = sqrtf(fabsf(product) < 1e-6F ? 1e-6F : fabsf(product));
    return product == 0 ? 0 : copysignf(root, product);
}
