// How the CPU back end lays out matrices, the KV cache and its temporaries. In all of them the
// lanes of a vector are different outputs, so each output is one chain of fused multiply-adds
// whatever the width of the vectors.
#pragma once

#include "kernels/ops.h"

enum {
    PANEL = 32,         // outputs of a matrix that lie together
    SHEET = 16,         // tokens of one KV head that lie together
    SPLIT = 256,        // attention takes the keys in runs that start at multiples of this
    BLOCK_ROWS = 192,   // rows of the batch that share one pass over the weights
    MAX_TILE_ROWS = 12, // rows, or queries, whose sums a kernel may hold in registers
    CHUNK = 64,         // inputs of one row that lie together, once packed
    MAX_HEAD_SIZE = 1024,
};

// A matrix is [panel][input][PANEL], padded with zeros. The PANEL weights of one input are a line.

static inline int panel_count(int outputs) {
    return CEIL_DIV(outputs, PANEL);
}

static inline size_t line_bytes(DType type) {
    return PANEL * dtype_size(type);
}

static inline char *panel_at(const Matrix *matrix, int panel) {
    return (char *)matrix->data + (size_t)panel * matrix->cols * line_bytes(matrix->type);
}

// Where an output's weight is in its line. In bfloat16 the two halves of a line are interleaved:
// then a shift widens one half, and a mask the other.
static inline int place_in_line(DType type, int output) {
    const int i = output % PANEL;
    return type == DTYPE_BF16 ? i % (PANEL / 2) * 2 + i / (PANEL / 2) : i;
}

// FP8 codes lie as floats do, and the small planes as [panel][column][PANEL]. Other codes lie as
// [panel][brick], where a brick has BRICK inputs. Its lines are [PANEL] words, and byte t of a word
// belongs to input t of a *quad*. A code is cut into a low part of 8, 4 or 2 bits and the rest, and
// the lines of each part hold as many quads as fit in a byte, the first in the lowest bits.

enum { BRICK = 32, QUADS = BRICK / 4, QUAD_LINE_BYTES = 4 * PANEL };

static inline int low_bits_of(int bits) {
    return bits == 8 ? 8 : bits >= 4 ? 4 : 2;
}

static inline uint32_t quad_mask(int bits) {
    return 0x01010101U * ((1U << bits) - 1);
}

static inline char *brick_at(const Matrix *matrix, int panel, int brick) {
    const size_t index = (size_t)panel * CEIL_DIV(matrix->cols, BRICK) + brick;
    return (char *)matrix->data + index * matrix->encoding.bits * QUAD_LINE_BYTES;
}

// BRICK inputs of one row, rounded to 8 bits for products with integer codes.
typedef struct {
    int8_t values[BRICK];
    float scale;
    float totals[3]; // of the rounded inputs: the first half's, the second half's, and all
} RoundedInputs;

// A KV block is [KV head][sheet]. A sheet is values[SHEET][row], then keys[row][SHEET]. The values
// come first because whole vectors are read from their rows, perhaps past the end.
//
// A quantized sheet goes on with the bfloat16 scales[SHEET] of the values, and of the keys. In
// NVFP4 the factors[block][SHEET] of each follow, and a row is runs of KV_BLOCK bytes, which have
// one block in their low halves and the next in their high ones.

typedef enum { SIDE_VALUES, SIDE_KEYS } Side;

static inline size_t padded_head_size(const Limits *limits) {
    return ROUND_UP((size_t)limits->heads.size, PANEL);
}

// Where the parts of a sheet begin, in bytes.
typedef struct {
    size_t row; // the size of one
    size_t codes[2], scales[2], factors[2];
    size_t end;
} SheetLayout;

static inline SheetLayout sheet_layout(const Limits *limits) {
    const KvType type = limits->kv_type;
    const size_t size = limits->heads.size, padded = padded_head_size(limits);
    const size_t row = type == KV_FLOATS  ? size * dtype_size(limits->type)
                       : type == KV_NVFP4 ? padded / 2
                                          : size;
    const size_t codes = SHEET * row, scales = type == KV_FLOATS ? 0 : SHEET * sizeof(uint16_t);
    const size_t factors = type == KV_NVFP4 ? padded / KV_BLOCK * SHEET : 0;
    const size_t first_factor = 2 * (codes + scales);
    return (SheetLayout){row,
                         {0, codes},
                         {2 * codes, 2 * codes + scales},
                         {first_factor, first_factor + factors},
                         first_factor + 2 * factors};
}

static inline size_t sheet_bytes(const Limits *limits) {
    return sheet_layout(limits).end;
}

// The byte of an NVFP4 row that has a channel, and the place in that byte.
static inline size_t nibble_byte(size_t channel) {
    return channel / PANEL * KV_BLOCK + channel % KV_BLOCK;
}

static inline int nibble_shift(size_t channel) {
    return (int)(channel / KV_BLOCK % 2 * 4);
}

// The offset, in a layer's cache, of the sheet that holds `position`.
static inline size_t sheet_offset(const Limits *limits, const int32_t *table, int head,
                                  int position) {
    const size_t block = table[position >> __builtin_ctz(limits->block_size)];
    const int place = position & (limits->block_size - 1);
    return ((block * limits->heads.kv + head) * limits->block_size + place) / SHEET *
           sheet_bytes(limits);
}

// One row of one panel of project_add, in fixed point. Ranks add these up as plain integers.
typedef struct {
    uint64_t values[PANEL]; // two's complement
    uint64_t faults;        // not 0 if a leaf was out of range
} FixedSums;

// One query's attention over some of its keys.
typedef struct {
    float largest;               // score
    float total;                 // of exp(score - largest); 0 if there were no keys
    _Alignas(64) float values[]; // [padded_head_size], weighted likewise
} Partial;

static inline size_t partial_bytes(const Limits *limits) {
    return sizeof(Partial) + padded_head_size(limits) * sizeof(float);
}
