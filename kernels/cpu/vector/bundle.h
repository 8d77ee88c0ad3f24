// Cuts attention's work into bundles: queries of one span that share a KV head, and so read each
// key once for all.
#pragma once

#include "kernels/cpu/vector/vector.h"

// From `begin` to end - 1.
typedef struct {
    int begin, end;
} Range;

typedef struct {
    int index; // in the batch
    int count;
    const int32_t *table;
    int kv_head;
    size_t places[TILE_ROWS]; // of each query, in the queries and the output
    Range keys[TILE_ROWS];    // both ends rise from query to query
    // Under a selection, all its queries are of this row, and `keys` counts among those selected.
    int row;
    char *gathered; // room for a split of them; else NULL
} Bundle;

static inline Range overlap(Range a, Range b) {
    return (Range){MAX(a.begin, b.begin), MIN(a.end, b.end)};
}

static inline Range splits_of(const Bundle *bundle) {
    return (Range){bundle->keys[0].begin / SPLIT,
                   CEIL_DIV(bundle->keys[bundle->count - 1].end, SPLIT)};
}

// The local query heads that read a KV head.
static inline Range heads_of(const Heads *heads, int kv_head) {
    const int first = kv_head * heads->group - heads->offset;
    return overlap((Range){first, first + heads->group}, (Range){0, heads->query});
}

static inline int bundles_of(const Heads *heads, int kv_head, const Span *span) {
    const Range own = heads_of(heads, kv_head);
    return CEIL_DIV((own.end - own.begin) * span->length, TILE_ROWS);
}

static inline Range keys_of(int position, int window) {
    return (Range){window > 0 ? MAX(0, position + 1 - window) : 0, position + 1};
}

// Bundles are numbered by span, then by KV head, then from the span's last rows to its first: the
// short ones come last, where they even out the threads. Workspace.span_ends holds the count of
// bundles up to the end of each span.
static inline Bundle find_bundle(const Cpu *cpu, int index, int window) {
    const Heads *heads = &cpu->limits.heads;
    int low = 0;
    for (int high = cpu->batch->span_count - 1; low < high;) {
        const int middle = (low + high) / 2;
        if (cpu->work.span_ends[middle] > index)
            high = middle;
        else
            low = middle + 1;
    }
    const Span *span = &cpu->batch->spans[low];
    Bundle bundle = {.index = index, .table = cpu_table(cpu, span->slot)};
    index -= low > 0 ? cpu->work.span_ends[low - 1] : 0;
    for (; index >= bundles_of(heads, bundle.kv_head, span); bundle.kv_head++)
        index -= bundles_of(heads, bundle.kv_head, span);

    const Range own = heads_of(heads, bundle.kv_head);
    const int group = own.end - own.begin, end = group * span->length - index * TILE_ROWS;
    bundle.count = MIN(end, TILE_ROWS);
    for (int q = 0; q < bundle.count; q++) {
        const int query = end - bundle.count + q, row = query / group;
        const size_t head = (size_t)(span->first_row + row) * heads->query + own.begin;
        bundle.places[q] = (head + query % group) * heads->size;
        bundle.keys[q] = keys_of(span->first_position + row, window);
    }
    return bundle;
}
