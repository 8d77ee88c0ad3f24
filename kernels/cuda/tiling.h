// Plans a step on the host: how far its rows are padded, and how its attention is cut into pieces.
//
// The query heads that share a KV head are packed: a span of n tokens has n * group packed rows,
// token by token. A tile is a run of those. A piece is a tile with all of its keys, or with a share
// of them, and one thread block computes it for one KV head. The pieces of a split tile leave
// records, which are then merged row by row.
#pragma once

#include "kernels/cuda/variant.h"
#include "kernels/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    TILE_NARROW, // for decoding
    TILE_WIDE,   // for prefill
    TILE_KINDS,
} TileKind;

// Deterministic mode sums each run of this many positions by itself, and then the runs in order.
enum { SEGMENT_KEYS = 512 };

// Larger heads leave fewer registers for rows and keys.
#define TILE_ROWS(kind, size) ((kind) == TILE_NARROW ? 16 : (size) == 256 ? 64 : 128)
#define CHUNK_KEYS(size) ((size) == 256 ? 32 : 64)

// Hopper's own kernel has longer chunks, and this many blocks on a multiprocessor.
enum { WARPGROUP_KEYS = 128 };
#define WARPGROUP_BLOCKS(kind, coded) ((kind) == TILE_NARROW && !(coded) ? 2 : 1)

// The kernel that decodes over a quantized cache has this many warps in a block, and this many
// blocks on a multiprocessor.
#define STREAM_WARPS(size) ((size) == 256 ? 2 : 4)
#define STREAM_BLOCKS(size) ((size) == 256 ? 3 : 4)

// An unfinished row: its channels, then its largest score and its sum of weights, four times over.
#define RECORD_FLOATS(size) ((size) + 8)

typedef struct {
    int32_t slot, row, position; // of the span's first token
    int32_t first, count;        // the tile's packed rows, within the span
    int32_t share, shares;       // which of the tile's pieces this is
    int32_t record;              // of the first packed row, if the tile is split
    int32_t chunks;              // of keys, for putting the longest pieces first
} Piece;

typedef struct {
    int32_t row, member;    // the batch's row, and the head's place in its group
    int32_t record, stride; // the first record, and the step to the next
    int32_t shares;
} Merge;

typedef struct {
    Heads heads; // as the kernels see them: a lone KV head's group is just the heads that are here
    bool deterministic;
    bool streams;                // narrow pieces run on attention_codes.cu
    bool warpgroups[TILE_KINDS]; // the kind runs on Hopper's own kernel
    int chunk_keys[TILE_KINDS];
    int resident[TILE_KINDS];    // pieces that fill the device once
    int max_pieces[TILE_KINDS];  // the sizes of `pieces`
    int max_shares[TILE_KINDS];  // pieces of split tiles
    int max_records, max_merges; // of both kinds together

    // The last plan made.
    Piece *pieces[TILE_KINDS];
    int piece_counts[TILE_KINDS];
    Merge *merges;
    int merge_count, record_count;
} Tiling;

// The number of rows that a step of `rows` runs with. Few sizes mean few graphs and product plans.
int tiling_padded_rows(int rows, int max_rows);

// False if the host has no memory. Either way tiling_free is due.
bool tiling_init(Tiling *tiling, const Limits *limits, int processors, const Variant *variant,
                 bool deterministic);
void tiling_free(Tiling *tiling);
void tiling_plan(Tiling *tiling, const Batch *batch);

// How many pieces to provide for in a graph of `rows` rows, which must serve any such batch.
int tiling_usual_pieces(const Tiling *tiling, TileKind kind, int rows);

#ifdef __cplusplus
}
#endif
