// Shares a host's cores out among its ranks, and keeps a rank near its GPU.
#pragma once

#include <hwloc.h>

#include "worker/collective/gpus.h"
#include "worker/collective/world.h"

typedef struct {
    int threads;          // that the rank should run
    char description[96]; // such as "processors 0-15 and NUMA node 0"
} CoreShare;

// Sets this process's affinity. With a `gpu`, the rank gets the cores of that GPU's NUMA node, and
// prefers its memory. Without one, `pin` gives it cores of its own, where there are enough. Every
// rank must call this, and all or none with a GPU.
CoreShare cores_claim(const World *world, const PciAddress *gpu, bool pin);

// The choice behind that. The caller allocates both sets.
typedef struct {
    hwloc_cpuset_t processors; // empty leaves the rank where it is
    hwloc_nodeset_t memory;    // empty leaves it to the kernel
    int cores;                 // the rank's share of them
} Seat;

// `pool` is what the host's ranks may use, and `gpus` has one address for each, or is NULL.
void cores_choose(Seat *seat, hwloc_topology_t topology, hwloc_const_cpuset_t pool,
                  const World *world, const PciAddress *gpus, bool pin);
