// Stands in for nccl.c in a build without CUDA, where no GPU can have been opened.
#include "worker/collective/channel.h"

#include "worker/collective/gpus.h"

PciAddress gpu_address(int gpu) {
    (void)gpu;
    return (PciAddress){""};
}

bool gpu_versions(GpuVersions *versions) {
    *versions = (GpuVersions){0};
    return false;
}

Channel *nccl_channel_open(const World *world, Backend *backend, Error *err) {
    (void)world;
    (void)backend;
    error_set(err, CODE_UNIMPLEMENTED, "this worker was built without NCCL");
    return NULL;
}
