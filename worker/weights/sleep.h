// Sleep and wake, as loops over the registry; and what they did to this rank's memory.
#pragma once

#include "worker/weights/registry.h"

// Copies to the host what sleep at `level` keeps there. Nothing is given up yet, so that one rank's
// lack of host memory can still leave all of them awake.
bool sleep_prepare(Registry *registry, int level, Error *err);

// Maps and unmaps until the weights are awake (0) or asleep at level 1 or 2, and all else is awake
// or not. After a failure, asking for the former state restores it.
bool sleep_reside(Registry *registry, int weights_level, bool cache_asleep, Error *err);

typedef struct {
    size_t own;  // what sleep can lower: on a GPU the mapped regions, on a CPU the resident size
    size_t used; // on a GPU, of the whole card by any process; on a CPU, the resident size again
} Footprint;

size_t sleep_mapped_bytes(const Registry *registry);
bool sleep_measure(Footprint *footprint, const Registry *registry, Error *err);
