// The index of sparse attention, which chooses each row's Selection. Every rank does all of it.
#pragma once

#include "kernels/ops.h"

enum { MAX_POOL = 16, MAX_INDEX_SIZE = 256 }; // so a pool lies within one block

// Each token has a key, and each whole pool one that is made from its tokens'. A row's score for a
// pool is the sum over its heads of weight * relu(query . key). It chooses the highest, and among
// equals the first. NaN counts as highest, so that it is never hidden.
//
//   by means  A pool's key is the mean of its tokens', normalized, and rotated as its first token
//             would be. The queries are normalized and rotated. All weights are 1.
//   learned   A token's key is centred, normalized, and given a bias. Each channel of a pool's key
//             is its tokens' weighed by the softmax of their gates + place_biases.
struct IndexOp {
    int32_t *chosen; // Selection.pools
    void *cache;     // this layer's blocks, of index_block_bytes each
    const float *residual;
    Norm norm;
    // Products with the normalized residual. By means, the first has the queries and then the key,
    // and there is no other. Learned, they are the key, the gates and the heads' weights, whose
    // rows are rounded up to 16.
    Matrix parts[3];
    Norm key_norm;

    Norm query_norm;
    const float *rope; // AttentionInputOp's: as many channels rotate as in attention's heads

    const void *queries;       // [rows][heads][size]; activations
    const float *key_bias;     // [size]
    const float *place_biases; // [pool][size]
};

// A block has each token's key with any gates, and then each pool's key, all of Limits.type. So
// there is no state apart from the blocks, and a sequence can go back to any position.
ENCODING_INLINE int index_token_width(const IndexShape *shape) {
    return shape->size * (1 + shape->learned);
}

ENCODING_INLINE size_t index_block_values(const IndexShape *shape, int block_size) {
    return (size_t)block_size * index_token_width(shape) +
           (size_t)(block_size / shape->pool) * shape->size;
}

// In values, from the start of the cache. `position` is any of the pool's.
ENCODING_INLINE size_t index_token_offset(const IndexShape *shape, int block_size, int block,
                                          int position) {
    return block * index_block_values(shape, block_size) +
           (size_t)(position & (block_size - 1)) * index_token_width(shape);
}

ENCODING_INLINE size_t index_pool_offset(const IndexShape *shape, int block_size, int block,
                                         int position) {
    return block * index_block_values(shape, block_size) +
           (size_t)block_size * index_token_width(shape) +
           (size_t)((position & (block_size - 1)) / shape->pool) * shape->size;
}

static inline size_t index_block_bytes(const Limits *limits) {
    return index_block_values(&limits->index, limits->block_size) * dtype_size(limits->type);
}

// What the parts give for a row, side by side.
ENCODING_INLINE int index_projected(const IndexShape *shape) {
    return shape->learned ? 2 * shape->size + ROUND_UP(shape->heads, 16)
                          : (shape->heads + 1) * shape->size;
}

// An integer that is ordered as the scores are, from the bits of a float.
ENCODING_INLINE uint32_t index_order(uint32_t bits) {
    const uint32_t magnitude = bits & 0x7fffffffU;
    return magnitude > 0x7f800000U ? 0xffffffffU
           : bits > 0x80000000U    ? ~bits
                                   : magnitude | 0x80000000U;
}
