// Divides the ranks' memory for the cache between KV blocks and records of recurrent state. Each
// pool has the same size on every rank, so the rank with the least room decides. A start and
// `rouse inspect` both ask here.
#pragma once

#include <stdint.h>

#include "common/status.h"

typedef struct {
    uint64_t block_bytes, record_bytes; // either may be 0
    uint64_t cache_bytes, spare_bytes;  // what the pools should take, and the most that they could
} RankRoom;

typedef struct {
    const RankRoom *ranks;
    int rank_count;
    int block_size, max_length, max_slots;
    bool has_state, prefix_caching;
    // What the user chose, or 0.
    int chosen_blocks, chosen_records, chosen_slots;
    uint64_t chosen_bytes;
} CacheNeeds;

typedef struct {
    int blocks, records;
    int max_slots; // lowered, if records are short
} Capacity;

bool capacity_plan(Capacity *capacity, const CacheNeeds *needs, Error *err);
