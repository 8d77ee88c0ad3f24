// The kernels of latent attention as C functions, in the manner of kernels/cuda/kernels.h.
#pragma once

#include "kernels/cuda/quantized/kernels.h"
#include "kernels/latent.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    LATENT_SIZE = 512,
    LATENT_ROTATED = 64,                    // unless nothing rotates
    LATENT_TILE = 16,                       // queries in one product; a block has one tile or two
    LATENT_RECORD_FLOATS = LATENT_SIZE + 4, // the weighted latent, the largest score and the total
};

// ---- rows.cu: the work on weights and rows that needs no product

typedef struct {
    DType type;
    uint16_t *folded;
    const uint16_t *floats; // the expansion, or NULL if it is `packed`
    Packed packed;
    int heads, key_size, value_size;
} FoldArgs;

// Some columns of 16-bit rows, normalized, as dense rows.
typedef struct {
    DType type;
    uint16_t *output;
    const uint16_t *input;
    Norm norm;
    int count, cols, input_width;
} GatherArgs;

typedef struct {
    DType type;
    LatentAttentionOp op;
    uint16_t *queries; // [count][heads][LATENT_SIZE + rotated]: folded, and later their means
    const Row *rows;
    Slots slots;
    int first, count; // the rows to work on
    int heads, head_size, rotated;

    // How attention is cut. A block has up to `block_rows` rows, or some of the heads of one.
    int tiles, block_rows;
    int parts, shortest_part; // of a row's keys. With one part there are no records
    float *records;           // [count][heads][parts]
} LatentArgs;

void launch_fold(Queue *queue, const FoldArgs *args);
void launch_gather(Queue *queue, const GatherArgs *args);
// Stores the latents, and leaves the queries' rotated channels in `queries`.
void launch_store_latents(Queue *queue, const LatentArgs *args);

// ---- products.cu: each head's rows through a matrix of its own

// Where the heads of the rows lie.
typedef struct {
    uint16_t *data;
    int row_stride, head_stride;
} HeadRows;

typedef struct {
    DType type;
    HeadRows output, input;
    const uint16_t *weights; // the first head's [outputs][cols]
    int weight_stride;       // to the next head's
    int count, heads;
    int outputs, cols; // multiples of 16 and of 32
} HeadProductArgs;

void launch_head_product(Queue *queue, const HeadProductArgs *args);

// ---- attend.cu

void launch_latent_attention(Queue *queue, const LatentArgs *args); // and the merge of its parts

#ifdef __cplusplus
}
#endif
