#include "worker/collective/channel.h"

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <stdio.h>

#include "common/alloc.h"
#include "worker/collective/gpus.h"

PciAddress gpu_address(int gpu) {
    PciAddress address = {""};
    return cudaDeviceGetPCIBusId(address.text, sizeof address.text, gpu) == cudaSuccess
               ? address
               : (PciAddress){""};
}

bool gpu_versions(GpuVersions *versions) {
    *versions = (GpuVersions){.cuda = CUDART_VERSION, .nccl_of_build = NCCL_VERSION_CODE};
    cudaDriverGetVersion(&versions->driver);
    ncclGetVersion(&versions->nccl);
    return true;
}

typedef struct {
    Channel base;
    ncclComm_t communicator;
    cudaStream_t stream;
    ncclResult_t fault; // the first
} NcclChannel;

static void keep_fault(const Collective *collective, ncclResult_t result) {
    NcclChannel *self = (NcclChannel *)collective;
    if (self->fault == ncclSuccess)
        self->fault = result;
}

static void sum(const Collective *collective, void *data, size_t count, DType type) {
    static const ncclDataType_t types[] = {[DTYPE_F32] = ncclFloat32,
                                           [DTYPE_BF16] = ncclBfloat16,
                                           [DTYPE_F16] = ncclFloat16,
                                           [DTYPE_I64] = ncclInt64};
    const NcclChannel *self = (const NcclChannel *)collective;
    keep_fault(collective, ncclAllReduce(data, data, count, types[type], ncclSum,
                                         self->communicator, self->stream));
}

static void gather(const Collective *collective, float *data, size_t count) {
    const NcclChannel *self = (const NcclChannel *)collective;
    keep_fault(collective, ncclAllGather(data + collective->rank * count, data, count, ncclFloat32,
                                         self->communicator, self->stream));
}

static bool check(Channel *base, Error *err) {
    NcclChannel *self = (NcclChannel *)base;
    ncclResult_t later = ncclSuccess;
    if (self->fault == ncclSuccess) {
        keep_fault(&base->collective, ncclCommGetAsyncError(self->communicator, &later));
        keep_fault(&base->collective, later);
    }
    return self->fault == ncclSuccess ||
           FAIL(err, CODE_INTERNAL, "NCCL: %s: %s", ncclGetErrorString(self->fault),
                ncclGetLastError(self->communicator));
}

static void close_channel(Channel *base) {
    NcclChannel *self = (NcclChannel *)base;
    if (self->fault == ncclSuccess) // after a fault, this could wait for a dead peer
        ncclCommDestroy(self->communicator);
    free(self);
}

// Counting devices would not tell: under Slurm each rank may see only its own, as device 0.
static bool has_own_gpu(const World *world, Error *err) {
    int device = 0;
    const PciAddress own =
        cudaGetDevice(&device) == cudaSuccess ? gpu_address(device) : (PciAddress){""};
    if (!*own.text)
        return FAIL(err, CODE_INTERNAL, "cannot read the PCI address of GPU %d", device);
    PciAddress *all = NEW_ARRAY(PciAddress, world->local_ranks);
    MPI_Allgather(&own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, world->local);
    int sharing = 0;
    for (size_t i = 0; i < (size_t)world->local_ranks; i++)
        sharing += strcmp(own.text, all[i].text) == 0;
    free(all);
    return sharing == 1 ||
           FAIL(err, CODE_FAILED_PRECONDITION,
                "the %d ranks of this host need a GPU each, but %d of them have GPU %s; lower -tp, "
                "add hosts, widen CUDA_VISIBLE_DEVICES, or pass --device cpu",
                world->local_ranks, sharing, own.text);
}

// NCCL connects peers at first use, separately for each algorithm, and small and large messages
// take different ones. This memory is gone again before the registry sizes anything.
static bool warm_up(NcclChannel *self, Backend *backend, Error *err) {
    const Ops *ops = backend->ops;
    const Collective *collective = &self->base.collective;
    const size_t bytes = ROUND_UP(16 * MIB, backend->page_bytes), floats = bytes / sizeof(float);
    float *data = ops->reserve(backend, bytes, err);
    if (!data)
        return false;
    bool ok = ops->map(backend, data, bytes, err);
    if (ok) {
        ok = ops->fill(backend, data, 0, bytes, err);
        for (size_t count = 1024; ok && count <= floats; count *= 16) {
            sum(collective, data, count, DTYPE_F32);
            gather(collective, data, count / collective->ranks);
        }
        ok = ok && check(&self->base, err) && ops->unmap(backend, data, bytes, err);
    }
    if (ok)
        ops->release(backend, data, bytes);
    return ok;
}

Channel *nccl_channel_open(const World *world, Backend *backend, Error *err) {
    if (getenv("ROUSE_SHARE_GPU")) { // for tests: NCCL takes the ranks for hosts of their own
        char host[32];
        snprintf(host, sizeof host, "rouse-rank-%d", world->rank);
        setenv("NCCL_HOSTID", host, 1);
    } else if (!has_own_gpu(world, err)) {
        return NULL;
    }
    GpuVersions versions;
    gpu_versions(&versions);
    if (!world_agrees(world, versions.nccl)) {
        error_set(err, CODE_FAILED_PRECONDITION,
                  "the ranks have different builds of NCCL, and this one has %d; install the same "
                  "on every host, or choose it with LD_LIBRARY_PATH",
                  versions.nccl);
        return NULL;
    }
    // A buffer that NCCL registered during a capture would go stale when its region is remapped.
    setenv("NCCL_GRAPH_REGISTER", "0", 0);

    NcclChannel *self = NEW(NcclChannel);
    self->base = (Channel){{world->rank, world->ranks, sum, gather}, check, close_channel};
    self->stream = backend->stream;
    ncclUniqueId id = {0};
    if (world->rank == 0)
        self->fault = ncclGetUniqueId(&id);
    if (self->fault == ncclSuccess) {
        MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
        self->fault = ncclCommInitRank(&self->communicator, world->ranks, id, world->rank);
    }
    if (check(&self->base, err) && warm_up(self, backend, err))
        return &self->base;
    free(self);
    return NULL;
}
