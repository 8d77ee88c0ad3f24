// The kernels of Ops.recur as C functions, in the manner of kernels/cuda/kernels.h.
//
// Tokens go in chunks that start at multiples of CHUNK_TOKENS in their sequence. A record has the
// matrices as they were at the start of its last chunk, and that chunk's tokens so far. Any step
// takes the chunk up from its start, so decoding and prefill are the same arithmetic, and decoding
// writes the matrices only once in a chunk.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/recurrence.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CHUNK_TOKENS = 16,
    PENDING_TOKENS = CHUNK_TOKENS - 1,
    RUN_TOKENS = 32, // that a warp convolves with one load of the taps
    MAX_VALUE_SIZE = 128,
    MAX_NORM_LANES = 256, // of the heads that share a norm
};

// What a token does to one head, apart from its key and values.
typedef struct {
    float log_decay; // to base 2
    float weight;    // Mamba2's t, or the delta net's sigmoid
    float unused[2]; // copies are of 16 bytes
} Pace;

// Before Kimi's pace, whose own log_decay is 0, stands that of each channel in float16: its
// *fades*.
#define FADES(kind, keys) ((kind) == RECURRENCE_KIMI ? (keys) : 0)

// The decays of a whole chunk must stay within bfloat16's range.
#define LEAST_LOG_DECAY (-5.0F)

// A *token* is a row of 16-bit places. Its convolved signals are bfloat16 whatever the model's
// type, for the sake of their range. A record is
//
//   matrices  [head][16 values][8 keys][lane] of four floats: the sums of mma, as they are
//   pending   [PENDING_TOKENS] tokens without their queries, by position % CHUNK_TOKENS
//   history   [MAX_TAPS] rows of input laid out as tokens, by position % MAX_TAPS
//
// So a step of one token overwrites nothing that it reads, apart from the matrices.
typedef struct {
    int signals[CONVOLVED_SIGNALS], paces; // where each starts in a token
    int pending_width, width;
    size_t pending_offset, history_offset, record_bytes;
} StateLayout;

// In the packet, this is followed by the spans of one token, the longer spans, and their runs.
typedef struct {
    int32_t lone, longer, runs;
} SpanCounts;

typedef struct {
    int32_t span, offset; // among all spans, and among its tokens
} SpanRun;

typedef struct {
    DType type;
    Recurrence shape;
    StateLayout layout;
    RecurOp op;
    const SpanCounts *counts;
    uint16_t *tokens; // [rows]; of the longer spans
    int rows;
} RecurArgs;

// Lanes that finish one head, with eight values each; and the heads that share a norm.
#define HEAD_LANES(shape) ((shape).value_size <= 64 ? 8 : 16)
#define NORM_HEADS(shape) ((shape).kind == RECURRENCE_MAMBA2 ? (shape).heads : 1)

// The counts that these take only size their grids. Each kernel does all that the packet has.

// update.cu: the spans of one token. It leaves y in the output, as bfloat16. If it `may_finish`
// and can, it goes on to do launch_finish's work for those rows, and returns true.
bool launch_update(Queue *queue, const RecurArgs *args, int spans, bool may_finish);
size_t update_shared_bytes(const Recurrence *shape);

// scan.cu: the longer spans, from their tokens to y. It writes the matrices alone.
void launch_scan(Queue *queue, const RecurArgs *args, int spans);

// rows.cu: the longer spans' tokens; the rest of their records; and for all rows, y to the output.
void launch_convolve(Queue *queue, const RecurArgs *args, int runs);
void launch_keep(Queue *queue, const RecurArgs *args, int spans);
void launch_finish(Queue *queue, const RecurArgs *args);

#ifdef __cplusplus
}
#endif
