// Decides the sizes that the user left open, from the model and the device's memory.
#pragma once

#include "worker/device.h"
#include "worker/layers/shard.h"

typedef struct {
    size_t free_bytes, total_bytes; // this rank's share, before anything is mapped
    size_t spare_bytes;             // what the cache could take at most
    size_t cache_bytes;             // what it should take
} Budget;

// What a rank's registries take together.
typedef struct {
    size_t weights, work; // the second is all else but the cache
    size_t block, record; // each one of the cache
} Demand;

// `draft` may be NULL.
Demand budget_demand(const Registry *target, const Registry *draft);

bool budget_open(Budget *budget, const Device *device, Error *err);

Limits budget_limits(const Budget *budget, const Device *device, const Worker__Setup *setup,
                     const ModelConfig *config, const Shard *shard);

// Sizes the cache, once all entries are declared and before any is mapped. A model that leaves no
// room for one block is refused with the figures.
bool budget_plan_cache(Budget *budget, const Device *device, const Worker__Setup *setup,
                       const Limits *limits, Demand demand, Error *err);
