// Which part of a model one rank holds. Shards may be unequal, and KV heads are replicated where a
// group of query heads spans several ranks.
#pragma once

#include "common/checkpoint/config.h"
#include "worker/weights/registry.h"

// Whole leaves of an inner width, perhaps none. The leaf never depends on the rank count.
typedef struct {
    Range own;
    int leaf;
} Cut;

typedef struct {
    Heads heads;
    Range query_heads, kv_heads;
    Range intermediate; // whole leaves of the MLP's width
    int mlp_leaf;       // depends on the model alone, never on the rank count
    Range vocab;        // perhaps empty
    int vocab_shard;    // vocab.count, padded to the same for all ranks
    Range experts;      // the routed ones, perhaps none
    Cut routed, shared; // of each of those, and of the shared expert
    Range groups;       // of a recurrent layer, perhaps none
} Shard;

// With `deals_experts` each rank gets some experts whole, and else a slice of each.
bool shard_plan(Shard *shard, const ModelConfig *config, int rank, int ranks, bool deals_experts,
                Error *err);
