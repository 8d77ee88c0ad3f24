// How the operations of streams, of the index and of n-grams each use Workspace.spare. With no
// base, these only measure it.
#pragma once

#include "kernels/index.h"
#include "kernels/ngrams.h"

// [max_rows][width] of four bytes each, after the `used` bytes.
static inline void *spare_rows(char *base, size_t *used, const Limits *limits, size_t width) {
    void *rows = base ? base + *used : NULL;
    *used += ROUND_UP(sizeof(float) * limits->max_rows * width, ENTRY_ALIGNMENT);
    return rows;
}

typedef struct {
    float *normed, *projected, *inner, *gates;
    size_t bytes;
} StreamsRoom;

static inline StreamsRoom streams_room(const Limits *limits, char *base) {
    const size_t wide = (size_t)limits->streams.count * limits->hidden;
    StreamsRoom room = {0};
    room.normed = spare_rows(base, &room.bytes, limits, wide);
    room.projected =
        spare_rows(base, &room.bytes, limits, wide ? streams_projected(&limits->streams) : 0);
    room.inner = spare_rows(base, &room.bytes, limits, limits->streams.rank);
    room.gates = spare_rows(base, &room.bytes, limits, limits->streams.rank ? wide : 0);
    return room;
}

// The first three have the batch's rows for one tap after another, from the token's own back.
typedef struct {
    int32_t *ids;
    float *embedded, *values, *keys, *gates;
    size_t bytes;
} NgramsRoom;

static inline NgramsRoom ngrams_room(const Limits *limits, char *base) {
    const Ngrams *shape = &limits->ngrams;
    const size_t taps = shape->taps, streams = taps ? limits->streams.count : 0;
    NgramsRoom room = {0};
    room.ids = spare_rows(base, &room.bytes, limits, taps * shape->heads);
    room.embedded = spare_rows(base, &room.bytes, limits, taps * shape->heads * shape->width);
    room.values = spare_rows(base, &room.bytes, limits, taps * limits->hidden);
    room.keys = spare_rows(base, &room.bytes, limits, streams * limits->hidden);
    room.gates = spare_rows(base, &room.bytes, limits, streams);
    return room;
}

static inline size_t spare_bytes(const Limits *limits) {
    size_t index = 0;
    spare_rows(NULL, &index, limits, index_projected(&limits->index));
    return MAX(index, MAX(streams_room(limits, NULL).bytes, ngrams_room(limits, NULL).bytes));
}

// The widest input of their products.
static inline int spare_widest(const Limits *limits) {
    return MAX(MAX(limits->streams.count * limits->hidden, limits->streams.rank),
               limits->ngrams.heads * limits->ngrams.width);
}
