// The kernels as C functions, with the data that they and the host both know. Each takes its
// arguments as one struct, and all pointers in those are device addresses. 16-bit values of either
// type are uint16_t. Widths are multiples of 8, so that every row starts on 16 bytes.
#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/cuda/tiling.h"
#include "kernels/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- cast.cu: weights on their way in

// A rectangle of values, cast to the very bits that convert_floats gives. Both sides need be
// aligned only to their types, and `from` may be pinned host memory.
typedef struct {
    char *to;
    const char *from;
    DType to_type, from_type;
    size_t to_stride, from_stride; // bytes from one row to the next
    int rows, cols;
} CastArgs;

void launch_cast(Queue *queue, const CastArgs *args);

// ---- slots.cu: what the device remembers from step to step

typedef struct {
    Sampling sampling;
    int32_t last_token;
    bool marked;     // its marks are in use
    bool restricted; // only tokens with MARK_ALLOWED may be sampled
    int32_t bias_count;
    int32_t bias_ids[MAX_LOGIT_BIASES];
    float bias_values[MAX_LOGIT_BIASES];
} Slot;

typedef struct {
    Slot *slots;     // [max_slots]
    uint32_t *marks; // [max_slots][marks_width]
    int32_t *tables; // [max_slots][table_width]
    int marks_width, table_width;
    int block_shift; // log2 of the block size
} Slots;

typedef struct {
    Slots slots;
    const Admission *admissions;
    const BlockUpdate *updates;
    int admission_count, update_count;
} ChangeArgs;

// A row as the host sends it, and as the kernels read it.
typedef struct {
    int32_t token, slot, position;
} SentRow;

typedef struct {
    int32_t token, position;
    int32_t block; // that takes its key and value; negative in a padding row
    int32_t slot;
} Row;

typedef struct {
    Row *rows;
    const SentRow *sent;
    Slots slots;
    int count, padded;
} RowsArgs;

void launch_changes(Queue *queue, const ChangeArgs *args);
void launch_rows(Queue *queue, const RowsArgs *args);

// ---- rowwise.cu: the work between the products

typedef struct {
    DType type;
    float *residual;
    const uint16_t *table;
    const Row *rows;
    int count, hidden;
    int first_id, ids; // this rank's share of the vocabulary
} EmbedArgs;

typedef struct {
    const float *residual;
    const Pick *picks; // if not NULL, row i is the residual's row picks[i].row
    Norm norm;
    int hidden;
} NormInput;

typedef struct {
    DType type;
    uint16_t *output;
    NormInput input;
    int count;
} NormArgs;

typedef struct {
    DType type;
    uint16_t *output;      // [count][width]
    const uint16_t *fused; // [count][gate, up][width]
    const float *gate_bias, *up_bias;
    int count, width;
    float limit;
} ActivateArgs;

typedef struct {
    float *values; // [count][width]
    const float *bias;
    int count, width;
} BiasArgs;

// Floats to or from fixed-point integers, whose sum is the same in any order.
enum { MAX_FIXED_TERMS = 255 };

typedef struct {
    float *floats;
    int64_t *fixed;
    size_t count;
    bool to_fixed;
} FixedArgs;

typedef struct {
    float *logits;       // [count][ranks][shard]
    const float *shards; // [ranks][count][shard]
    int count, ranks, shard;
} InterleaveArgs;

void launch_embed(Queue *queue, const EmbedArgs *args);
void launch_norm(Queue *queue, const NormArgs *args);
void launch_activate(Queue *queue, const ActivateArgs *args);
void launch_bias(Queue *queue, const BiasArgs *args);
void launch_fixed(Queue *queue, const FixedArgs *args);
void launch_interleave(Queue *queue, const InterleaveArgs *args);

// ---- heads.cu: from the fused projection to the queries and the cache

// Each query head with its gates, then the keys, then the values.
#define FUSED_HEADS(heads) ((heads).query * (1 + (heads).gated) + 2 * (heads).kv)

// What the cache takes for one head of one key, or of one value.
#define KEY_BYTES(type, size)                                                                      \
    ((type) == KV_FLOATS ? 2 * (size) : (type) == KV_NVFP4 ? (size) / KV_BLOCK * 9 + 2 : (size) + 2)

typedef struct {
    uint16_t *queries, *cache;
    const Row *rows;
    const float *rope;
    Heads heads;
    int block_shift;
} HeadOutput;

typedef struct {
    DType type;
    HeadOutput output;
    const uint16_t *fused; // [count][FUSED_HEADS][size]
    const float *biases[3];
    Norm query_norm, key_norm;
    int count;
    uint16_t *gates; // laid out as the queries are

    KvType kv_type;
    const float *key_scales, *value_scales;
    const float *key_bias;  // if it is left out, and turns with the position
    uint16_t *bias_queries; // for that: laid out as the queries are, but always in float16
} RotateArgs;

void launch_rotate(Queue *queue, const RotateArgs *args);

// ---- skinny.cu: a product of a few rows, with the work before and after it

typedef enum {
    SKINNY_ROTATE, // query, key, value: rotated, to `heads`
    SKINNY_HEADS,  // query, key, value: to `output`, as RotateArgs.fused
    SKINNY_GATE,   // gate, up: activated, to `output`
    SKINNY_STORE,  // one matrix: to the floats of `output`
    SKINNY_ADD,    // one matrix: added to them
} SkinnyKind;

typedef struct {
    DType type;
    SkinnyKind kind;
    int count, cols;
    const uint16_t *input; // [count][cols], or NULL to take `normed`
    NormInput normed;
    const uint16_t *weights[3];
    const float *biases[3];
    void *output; // [count][width]
    int width;
    HeadOutput heads;
    bool in_order; // one warp sums all of a row, and results are rounded as after cuBLASLt
    int outputs;   // if not 0, SKINNY_HEADS fills only so many columns of the width
    float limit;   // of SKINNY_GATE
} SkinnyArgs;

// Whether the kernel can normalize such an input itself. Any other has up to MAX_SKINNY_ROWS rows.
bool skinny_normalizes(int count, int cols);
void launch_skinny(Queue *queue, const SkinnyArgs *args);

// ---- attention.cu, attention_hopper.cu and attention_codes.cu

// The step's plan. It lies at a fixed address, so a graph finds each new one.
typedef struct {
    const Piece *pieces[TILE_KINDS];
    int piece_counts[TILE_KINDS];
    const Merge *merges;
    int merge_count;
    unsigned drawn; // pieces that resident blocks have taken; 0 between launches
} DeviceTiling;

typedef struct {
    DType type;
    uint16_t *output;
    const uint16_t *queries, *cache;
    DeviceTiling *tiling;
    Slots slots;
    Heads heads;
    float *records;     // [record][KV head][record_floats], for the pieces of split tiles
    float *totals;      // [row][query head][record_floats], for the segments so far
    bool deterministic; // there are segments
    float scale;
    int window;            // positive
    const uint16_t *gates; // or NULL

    KvType kv_type;
    const float *value_bias;      // if it was left out
    const uint16_t *bias_queries; // or NULL
    const float *rope;
    int rotated; // the channels in a row of that
} AttentionArgs;

// Any number of `blocks` does all the pieces; one for each piece and KV head is best.
void launch_attention(Queue *queue, const AttentionArgs *args, TileKind kind, int blocks);
void launch_hopper_attention(Queue *queue, const AttentionArgs *args, TileKind kind, int blocks);
void launch_streamed_attention(Queue *queue, const AttentionArgs *args, int blocks); // narrow
void launch_merge(Queue *queue, const AttentionArgs *args);

// ---- sample.cu

typedef struct {
    float *logits; // [count][stride]
    const Pick *picks;
    const Ban *bans; // of the whole batch, as are the rows
    const Row *rows;
    Slots slots;
    int count, stride, vocab, sampled_vocab;
    // As in Results, in pinned memory. The first three start at the first of `picks`.
    int32_t *tokens;
    float *logprobs;
    uint32_t *ranks;
    int32_t *top_ids;
    float *top_logprobs;
    int depth;   // only picks of this depth are sampled
    int at_once; // and they are about so many
} SampleArgs;

void launch_sample(Queue *queue, const SampleArgs *args);

#ifdef __cplusplus
}
#endif
