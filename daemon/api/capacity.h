// Divides the ranks' memory for the cache between KV blocks and records of recurrent state. Each
// pool has the same size on every rank, so the rank with the least room decides.
#pragma once

#include "daemon/api/options.h"
#include "daemon/engine/engine.h"

// Fills in `blocks` and `records`, and lowers `max_slots` if records are short. `ranks` has one
// report for each rank.
bool capacity_plan(EngineConfig *sizes, const ServeOptions *options,
                   const Worker__Loaded *const *ranks, Error *err);

// What both pools take of a rank.
static inline uint64_t capacity_bytes(const EngineConfig *sizes, const Worker__Loaded *rank) {
    return sizes->blocks * rank->block_bytes + sizes->records * rank->record_bytes;
}
