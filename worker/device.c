#include "worker/device.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/log.h"

static bool open_gpu(Device *device, const World *world, const Worker__Setup *setup, int gpus,
                     Error *err) {
    const CudaOptions options = {world->local_rank % gpus, setup->eager, setup->deterministic};
    snprintf(device->name, sizeof device->name, "cuda:%d", options.device);
    device->sharers = getenv("ROUSE_SHARE_GPU") ? CEIL_DIV(world->local_ranks, gpus) : 1;
    device->backend = cuda_open(&options, err);
    if (device->backend)
        device->channel = world->ranks > 1 ? nccl_channel_open(world, device->backend, err)
                                           : mpi_channel_open(world);
    return device->channel != NULL;
}

static bool open_cpu(Device *device, const World *world, int threads, Error *err) {
    snprintf(device->name, sizeof device->name, "cpu");
    device->sharers = world->local_ranks;
    device->channel = mpi_channel_open(world);
    device->backend = cpu_open(threads, getenv("ROUSE_CPU_ISA"), err);
    return device->backend != NULL;
}

bool device_open(Device *device, const World *world, const Worker__Setup *setup, Error *err) {
    *device = (Device){0};
    const bool wants_cpu = strcmp(setup->device, "cpu") == 0;
    Error why = {0};
    const int gpus = wants_cpu ? 0 : cuda_device_count(&why);
    device->is_gpu = gpus > 0;
    if (!device->is_gpu && strcmp(setup->device, "cuda") == 0)
        return FAIL(err, CODE_FAILED_PRECONDITION, "--device cuda: %s", why.message);
    if (!world_agrees(world, device->is_gpu))
        return FAIL(err, CODE_FAILED_PRECONDITION, "only some ranks have a GPU; this one has %s%s",
                    device->is_gpu ? "one" : "none: ", why.message);
    if (!device->is_gpu && !wants_cpu && world->rank == 0 && access("/dev/nvidiactl", F_OK) == 0)
        log_warning("this host has an NVIDIA GPU, but Rouse runs on the CPU: %s", why.message);

    // Threads that the user asked for may be more than the rank's own cores.
    // They are bound before the GPU is opened, so that the driver's threads and buffers follow.
    const PciAddress address = gpus > 0 ? gpu_address(world->local_rank % gpus) : (PciAddress){""};
    device->share = cores_claim(world, gpus > 0 ? &address : NULL, setup->threads == 0);
    const int threads = setup->threads ? (int)setup->threads : device->share.threads;
    omp_set_num_threads(threads);
    return device->is_gpu ? open_gpu(device, world, setup, gpus, err)
                          : open_cpu(device, world, threads, err);
}

void device_close(Device *device) {
    if (device->backend)
        device->backend->ops->close(device->backend);
    if (device->channel)
        device->channel->close(device->channel);
}
