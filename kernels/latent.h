// Latent attention, whose cache has one short row for each token, shared by all heads. A sublayer
// is project_input, perhaps project for the queries, latent_attention and project_add.
//
// A checkpoint expands a latent c to each head's key K c and value V c. Neither is ever made here:
// q . K c = K^T q . c, and the weighted sum of V c is V times the weighted sum of c.
#pragma once

#include "kernels/ops.h"
#include "kernels/selection.h"

// output = matrix (the normalized input), between some columns of two buffers of activations. The
// columns start at multiples of 16, and the matrix's sizes and the widths are such too.
struct ProjectOp {
    void *output;
    int output_width;
    const void *input;
    int input_width;
    Norm norm; // [matrix.cols]
    Matrix matrix;
};

// Makes a layer's matrices K^T and V, of Limits.type, from the checkpoint's. It is issued between
// begin_step and forward.
struct FoldOp {
    void *folded; // [heads.query] of folded_head_bytes
    // [heads.query][heads.unrotated rows of K, then latent.value_size rows of V][latent.size]
    Matrix expansion;
};

// Normalizes each row's latent, rotates its key's and its queries' last channels, and stores the
// latent and that key in the cache. Then each query attends to the rows that it sees.
struct LatentAttentionOp {
    // [rows][heads.query][latent.value_size]. It may take the place of queries that are as wide.
    void *output;
    const void *queries; // a row has [heads.query][heads.size]
    const void *latents; // a row has latent.size channels, and then the rotated ones of its key
    int query_width, latent_width; // from one row to the next
    Norm norm;                     // [latent.size]
    const float *rope;             // as AttentionInputOp's
    bool adjacent;                 // channel 2 i is paired with the next, and not with i + n/2
    const void *folded;
    void *cache; // this layer's blocks: [block_size][latent_row] of Limits.type
    float scale;
    Selection selection;
};

static inline int latent_row(const Limits *limits) {
    return limits->latent.size + limits->heads.size - limits->heads.unrotated;
}

static inline size_t folded_key_bytes(const Backend *backend, const Limits *limits) {
    return backend->ops->matrix_bytes(backend, limits->type, limits->latent.size,
                                      limits->heads.unrotated);
}

// A head has K^T, and then V.
static inline size_t folded_head_bytes(const Backend *backend, const Limits *limits) {
    return folded_key_bytes(backend, limits) + backend->ops->matrix_bytes(backend, limits->type,
                                                                          limits->latent.value_size,
                                                                          limits->latent.size);
}

static inline bool check_latent(const Limits *limits, Error *err) {
    return limits->latent.size == 0 || limits->kv_type == KV_FLOATS ||
           FAIL(err, CODE_UNIMPLEMENTED,
                "latent attention has no quantized KV cache; leave --kv-cache-dtype at auto");
}
