// The kernels of Ops.streams and Ops.ngrams as C functions, in the manner of
// kernels/cuda/kernels.h.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/ngrams.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- junction.cu

typedef struct {
    DType type;
    Streams shape;
    int rows, hidden;
    float *streams, *residual, *input;
    StreamShares *kept;
    const uint16_t *joined;
    Spread spread;
    Collapse collapse;
    Norm norm;
    uint16_t *normed; // [rows][count][hidden]
    // What `down` and `shares` give: 16 bits each if gated, and floats if balanced.
    void *projected;
    int projected_width;
    bool has_shares;
    uint16_t *inner, *gates; // before and after `up`
    const float *scales, *biases;
    int rounds;
    float floor;
} JunctionArgs;

void launch_spread(Queue *queue, const JunctionArgs *args); // and normalizes, or takes the mean
void launch_inner(Queue *queue, const JunctionArgs *args);
void launch_gated_collapse(Queue *queue, const JunctionArgs *args);
void launch_balanced_collapse(Queue *queue, const JunctionArgs *args);

// ---- ngrams.cu

typedef struct {
    DType type;
    Ngrams shape;
    int count, hidden, stream_count; // the first is of the rows
    const Row *rows;
    Slots slots;
    float *streams;
    NgramTrace *cache;
    const NgramHash *hash;
    NgramTable table;
    bool is_fetched; // table.data has a row for each of `ids`
    Norm key_norm, query_norm, convolution_norm;
    const float *taps;
    // These three have the batch's rows for one tap after another, from the token's own back.
    int32_t *ids; // as NgramReader's
    uint16_t *embedded, *values;
    uint16_t *keys;
    float *gates; // [count][stream_count]
} NgramArgs;

void launch_ngram_ids(Queue *queue, const NgramArgs *args);
void launch_ngram_gather(Queue *queue, const NgramArgs *args);
void launch_ngram_add(Queue *queue, const NgramArgs *args);

#ifdef __cplusplus
}
#endif
