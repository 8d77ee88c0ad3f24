// Cuts attention into pieces that fill the device evenly. It knows no window, since layers differ
// in that: a piece is told its share, and the kernel works out which keys those are.
#include "kernels/cuda/tiling.h"

#include <stdlib.h>

enum {
    LONG_PIECE = 512,     // keys beside which a piece's fixed costs are small
    STREAMED_PIECE = 256, // the same, where each warp of a block takes a share of them
    WAVES = 4, // long work is cut to fill the device this often, so that its tail is short
};

int tiling_padded_rows(int rows, int max_rows) {
    int padded = 1;
    if (rows > 8)
        padded = ROUND_UP(rows, rows <= 64 ? 8 : rows <= 256 ? 16 : rows <= 512 ? 32 : 64);
    while (padded < rows)
        padded *= 2;
    return MIN(padded, max_rows);
}

bool tiling_init(Tiling *tiling, const Limits *limits, int processors, const Variant *variant,
                 bool deterministic) {
    *tiling = (Tiling){.heads = limits->heads, .deterministic = deterministic};
    Heads *heads = &tiling->heads;
    if (heads->kv == 1) {
        heads->group = heads->query;
        heads->offset = 0;
    }
    // The kernels round differently, so deterministic mode takes just one.
    const bool coded = limits->kv_type != KV_FLOATS;
    tiling->streams = coded && variant->stream_codes && !deterministic;
    const int spans = MIN(limits->max_rows, limits->max_slots);
    const int segments = CEIL_DIV(limits->max_length, SEGMENT_KEYS);
    for (int kind = 0; kind < TILE_KINDS; kind++) {
        const int rows = TILE_ROWS(kind, heads->size);
        const bool narrow = kind == TILE_NARROW;
        const bool streams = narrow && tiling->streams;
        const bool warpgroups =
            heads->size <= 128 && !streams &&
            (narrow && !deterministic ? variant->wgmma_decode : variant->wgmma_prefill);
        tiling->warpgroups[kind] = warpgroups;
        tiling->chunk_keys[kind] = warpgroups ? WARPGROUP_KEYS : CHUNK_KEYS(heads->size);
        const int blocks = streams      ? STREAM_BLOCKS(heads->size)
                           : warpgroups ? WARPGROUP_BLOCKS(kind, coded)
                           : narrow     ? 4 // at head size 128
                                        : 2;
        tiling->resident[kind] = MAX(1, processors * blocks / MAX(heads->kv, 1));
        tiling->max_shares[kind] = tiling->resident[kind] * (narrow ? 2 * WAVES : 2);
        if (deterministic && narrow)
            tiling->max_shares[kind] += segments;
        tiling->max_pieces[kind] =
            limits->max_rows * heads->group / rows + spans + tiling->max_shares[kind];
        tiling->max_records += tiling->max_shares[kind] * rows;
        tiling->pieces[kind] = calloc(tiling->max_pieces[kind], sizeof(Piece));
    }
    tiling->max_merges = tiling->max_records / 2;
    tiling->merges = calloc(tiling->max_merges, sizeof(Merge));
    return tiling->pieces[TILE_NARROW] && tiling->pieces[TILE_WIDE] && tiling->merges;
}

void tiling_free(Tiling *tiling) {
    for (int kind = 0; kind < TILE_KINDS; kind++)
        free(tiling->pieces[kind]);
    free(tiling->merges);
}

int tiling_usual_pieces(const Tiling *tiling, TileKind kind, int rows) {
    const int tile = TILE_ROWS(kind, tiling->heads.size), group = tiling->heads.group;
    const int waves = tiling->streams ? 1 : MIN(rows, WAVES);
    if (kind == TILE_NARROW)
        return rows * CEIL_DIV(group, tile) + tiling->resident[kind] * waves;
    return CEIL_DIV(rows * group, tile) + tiling->resident[kind];
}

static void add_tiles(Tiling *tiling, const Span *span) {
    const int group = tiling->heads.group, size = tiling->heads.size, packed = span->length * group;
    const bool few = span->length == 1 || packed <= 2 * TILE_ROWS(TILE_NARROW, size);
    const TileKind kind = few ? TILE_NARROW : TILE_WIDE;
    const int rows = TILE_ROWS(kind, size);
    for (int first = 0; first < packed; first += rows) {
        const int count = MIN(rows, packed - first);
        const int keys = span->first_position + (first + count - 1) / group + 1;
        tiling->pieces[kind][tiling->piece_counts[kind]++] = (Piece){
            .slot = span->slot,
            .row = span->first_row,
            .position = span->first_position,
            .first = first,
            .count = count,
            .shares = 1,
            .chunks = CEIL_DIV(keys, tiling->chunk_keys[kind]),
        };
    }
}

// The chunks of keys that a piece should have, if all of a kind have `total`.
static int fair_length(const Tiling *tiling, TileKind kind, int64_t total) {
    const int length = (int)CEIL_DIV(total, tiling->resident[kind]);
    const int long_piece = LONG_PIECE / tiling->chunk_keys[kind];
    if (kind == TILE_WIDE)
        return MAX(length, long_piece);
    // Hopper's blocks have so many bytes under way that the last ones speed up as the others end.
    const int coarser = tiling->warpgroups[kind] ? 2 : 1, shortest = coarser * long_piece;
    return length <= shortest ? length : MAX(CEIL_DIV(length * coarser, WAVES), shortest);
}

static int wanted_shares(const Tiling *tiling, TileKind kind, const Piece *tile, int fair) {
    const int keys = tile->chunks * tiling->chunk_keys[kind];
    if (tiling->warpgroups[kind] && keys <= LONG_PIECE) // a merge would take longer
        return 1;
    // A wide tile has many rows to merge, so it is split only when far too long.
    const int shares = kind == TILE_WIDE ? tile->chunks / fair : CEIL_DIV(tile->chunks, fair);
    return shares > 1 && tiling->deterministic ? CEIL_DIV(keys, SEGMENT_KEYS) : shares;
}

// A streaming block that is nearly alone reads four times as fast, so a quarter of the resident
// ones keep the memory busy. A tile is split only to get that many: if it has twice the fair
// length, or is among a few long ones that are left for a last wave.
static int streamed_shares(const Tiling *tiling, int index, int tiles, int64_t total) {
    const int chunks = tiling->pieces[TILE_NARROW][index].chunks;
    const int resident = tiling->resident[TILE_NARROW], left = tiles % resident;
    const int shortest = STREAMED_PIECE / tiling->chunk_keys[TILE_NARROW];
    if (tiles > resident && index >= tiles - left && left * WAVES <= resident)
        return chunks >= WAVES * shortest ? WAVES : 1;
    return chunks / MAX((int)CEIL_DIV(total, resident), shortest);
}

static void split(Tiling *tiling, TileKind kind, Piece *tile, int shares) {
    const int group = tiling->heads.group;
    for (int i = 0; i < tile->count; i++)
        tiling->merges[tiling->merge_count++] = (Merge){
            .row = tile->row + (tile->first + i) / group,
            .member = (tile->first + i) % group,
            .record = tiling->record_count + i,
            .stride = tile->count,
            .shares = shares,
        };
    tile->shares = shares;
    tile->chunks = CEIL_DIV(tile->chunks, shares);
    for (int share = 0; share < shares; share++) {
        Piece *piece = share == 0 ? tile : &tiling->pieces[kind][tiling->piece_counts[kind]++];
        *piece = *tile;
        piece->share = share;
        piece->record = tiling->record_count;
        tiling->record_count += tile->count;
    }
}

static int longest_first(const void *a, const void *b) {
    return ((const Piece *)b)->chunks - ((const Piece *)a)->chunks;
}

static void balance(Tiling *tiling, TileKind kind) {
    Piece *pieces = tiling->pieces[kind];
    const int tiles = tiling->piece_counts[kind];
    int64_t total = 0;
    for (int i = 0; i < tiles; i++)
        total += pieces[i].chunks;
    const int fair = fair_length(tiling, kind, total);

    qsort(pieces, tiles, sizeof(Piece), longest_first);
    int room = tiling->max_shares[kind];
    for (int i = 0; i < tiles; i++) {
        const int shares = kind == TILE_NARROW && tiling->streams
                               ? streamed_shares(tiling, i, tiles, total)
                               : wanted_shares(tiling, kind, &pieces[i], fair);
        if (shares > 1 && shares <= room) {
            split(tiling, kind, &pieces[i], shares);
            room -= shares;
        }
    }
    if (tiling->piece_counts[kind] > tiles)
        qsort(pieces, tiling->piece_counts[kind], sizeof(Piece), longest_first);
}

void tiling_plan(Tiling *tiling, const Batch *batch) {
    tiling->piece_counts[TILE_NARROW] = tiling->piece_counts[TILE_WIDE] = 0;
    tiling->merge_count = tiling->record_count = 0;
    if (tiling->heads.query == 0)
        return;
    for (int i = 0; i < batch->span_count; i++)
        add_tiles(tiling, &batch->spans[i]);
    balance(tiling, TILE_NARROW);
    balance(tiling, TILE_WIDE);
}
