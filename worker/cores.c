#include "worker/cores.h"

#include <hwloc/glibc-sched.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/log.h"
#include "common/number.h"

// Unasked, mpirun ties each rank of a small job to one core, which all its threads would share.
static void undo_default_binding(cpu_set_t *allowed) {
    cpu_set_t launcher;
    if (!getenv("OMPI_COMM_WORLD_SIZE") || getenv("OMPI_MCA_hwloc_base_binding_policy") ||
        sched_getaffinity(getppid(), sizeof launcher, &launcher) != 0 ||
        CPU_COUNT(&launcher) <= CPU_COUNT(allowed))
        return;
    log_info("mpirun bound this rank to %d of %d processors; widening that", CPU_COUNT(allowed),
             CPU_COUNT(&launcher));
    *allowed = launcher;
}

// A container's CPU quota, in cores. More threads than that would be throttled in turns.
static int quota_cores(void) {
    long quota = 0, period = 0;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file)
        return INT_MAX;
    const bool limited = fscanf(file, "%ld %ld", &quota, &period) == 2 && period > 0;
    fclose(file);
    return limited ? (int)MAX(quota / period, 1) : INT_MAX;
}

// Returns how many cores the processors lie on, and adds those of cores `first` up to `end` to
// `taken`. Cores count, since a second hardware thread adds no bandwidth and no FMA unit.
static int walk_cores(hwloc_topology_t topology, hwloc_const_cpuset_t processors, int first,
                      int end, hwloc_cpuset_t taken) {
    const int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    int count = 0;
    for (hwloc_obj_t core = NULL;
         (core = hwloc_get_next_obj_covering_cpuset_by_depth(topology, processors, depth, core));
         count++)
        if (count >= first && count < end)
            hwloc_bitmap_or(taken, taken, core->cpuset);
    return count;
}

// The part of the machine that a GPU hangs on, or all of it if nothing says.
static hwloc_obj_t home_of(hwloc_topology_t topology, const PciAddress *gpu) {
    hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(topology, gpu->text);
    return device ? hwloc_get_non_io_ancestor_obj(topology, device) : hwloc_get_root_obj(topology);
}

// Neighbours are not fenced off from each other: each has one busy thread, and NCCL's beside it.
static void sit_near_gpu(Seat *seat, hwloc_topology_t topology, hwloc_const_cpuset_t pool,
                         const World *world, const PciAddress *gpus) {
    hwloc_obj_t home = home_of(topology, &gpus[world->local_rank]);
    int neighbours = 1;
    for (int rank = 0; rank < world->local_ranks; rank++)
        neighbours += rank != world->local_rank &&
                      hwloc_bitmap_intersects(home_of(topology, &gpus[rank])->cpuset, home->cpuset);
    if (!hwloc_bitmap_isequal(home->nodeset, hwloc_topology_get_topology_nodeset(topology)))
        hwloc_bitmap_copy(seat->memory, home->nodeset);

    // A job may have been given few cores there, or none. Waiting for one is worse than distance.
    hwloc_bitmap_and(seat->processors, pool, home->cpuset);
    const int each = walk_cores(topology, seat->processors, 0, 0, NULL) / neighbours;
    if (each >= MAX(MIN(seat->cores, 2), 1))
        seat->cores = each;
    else
        hwloc_bitmap_copy(seat->processors, pool);
}

void cores_choose(Seat *seat, hwloc_topology_t topology, hwloc_const_cpuset_t pool,
                  const World *world, const PciAddress *gpus, bool pin) {
    hwloc_bitmap_zero(seat->processors);
    hwloc_bitmap_zero(seat->memory);
    const int each = seat->cores = walk_cores(topology, pool, 0, 0, NULL) / world->local_ranks;
    if (gpus)
        sit_near_gpu(seat, topology, pool, world, gpus);
    else if (pin)
        walk_cores(topology, pool, world->local_rank * each, (world->local_rank + 1) * each,
                   seat->processors);
    hwloc_bitmap_and(seat->processors, seat->processors, pool);
}

// The description tells what the kernel has granted, which a cgroup may have cut down.
static void take_seat(CoreShare *share, hwloc_topology_t topology, const Seat *seat) {
    hwloc_set_cpubind(topology, seat->processors, HWLOC_CPUBIND_PROCESS);
    hwloc_get_cpubind(topology, seat->processors, HWLOC_CPUBIND_THREAD);
    // It is not strict, so weights that sleep on the host can spill to other nodes.
    const bool near = !hwloc_bitmap_iszero(seat->memory) &&
                      hwloc_set_membind(topology, seat->memory, HWLOC_MEMBIND_BIND,
                                        HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) == 0;
    char processors[48], nodes[16];
    hwloc_bitmap_list_snprintf(processors, sizeof processors, seat->processors);
    hwloc_bitmap_list_snprintf(nodes, sizeof nodes, seat->memory);
    snprintf(share->description, sizeof share->description, "processors %s%s%s", processors,
             near ? " and NUMA node " : "", near ? nodes : "");
}

// The addresses of the host's ranks, which the caller owns.
static PciAddress *gather_gpus(const World *world, const PciAddress *own) {
    PciAddress *all = NEW_ARRAY(PciAddress, world->local_ranks);
    all[world->local_rank] = *own;
    if (world->local_ranks > 1)
        MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, sizeof *all, MPI_BYTE, world->local);
    return all;
}

CoreShare cores_claim(const World *world, const PciAddress *gpu, bool pin) {
    CoreShare share = {1, "any processor"};
    cpu_set_t allowed;
    hwloc_topology_t topology;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || hwloc_topology_init(&topology) != 0)
        return share;
    undo_default_binding(&allowed);
    cpu_set_t host = allowed;
    if (world->local_ranks > 1)
        MPI_Allreduce(MPI_IN_PLACE, &host, sizeof host, MPI_BYTE, MPI_BOR, world->local);
    PciAddress *gpus = gpu ? gather_gpus(world, gpu) : NULL;
    if (gpu) // looking for devices takes a while
        hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE,
                                       HWLOC_TYPE_FILTER_KEEP_IMPORTANT);

    if (hwloc_topology_load(topology) == 0) {
        hwloc_cpuset_t pool = hwloc_bitmap_alloc();
        Seat seat = {hwloc_bitmap_alloc(), hwloc_bitmap_alloc()};
        hwloc_cpuset_from_glibc_sched_affinity(topology, pool, &host, sizeof host);
        cores_choose(&seat, topology, pool, world, gpus, pin);
        if (hwloc_bitmap_iszero(seat.processors))
            hwloc_cpuset_from_glibc_sched_affinity(topology, seat.processors, &allowed,
                                                   sizeof allowed);
        take_seat(&share, topology, &seat);
        share.threads = MAX(MIN(seat.cores, quota_cores() / world->local_ranks), 1);
        hwloc_bitmap_free(seat.processors);
        hwloc_bitmap_free(seat.memory);
        hwloc_bitmap_free(pool);
    }
    hwloc_topology_destroy(topology);
    free(gpus);
    return share;
}
