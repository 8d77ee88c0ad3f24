#include "worker/checkup.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/wire.h"
#include "worker/device.h"

#define FINE WORKER__FINDING__GRADE__FINE
#define NOTE WORKER__FINDING__GRADE__NOTE
#define FAULT WORKER__FINDING__GRADE__FAULT

typedef VEC(Worker__Finding *) Findings;

PRINTF_LIKE(5)
static void find(Findings *findings, Worker__Finding__Grade grade, const char *topic,
                 const char *remedy, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    Worker__Finding finding = WORKER__FINDING__INIT;
    finding.grade = grade;
    finding.topic = (char *)topic;
    finding.text = text;
    finding.remedy = (char *)remedy;
    VEC_PUSH(findings, wire_copy(&finding.base));
}

static void forget(Findings *findings) {
    for (size_t i = 0; i < findings->count; i++)
        wire_free(findings->items[i]);
    VEC_FREE(findings);
}

// What the host has.

static void survey_limits(Findings *findings, const World *world) {
    struct statvfs shared;
    if (world->local_ranks > 1 && statvfs("/dev/shm", &shared) == 0 &&
        shared.f_bavail * shared.f_frsize < GIB / 2)
        find(findings, NOTE, "memory",
             "NCCL keeps buffers there; start the container with --shm-size=1g or --ipc=host",
             "/dev/shm has only %s free", byte_size(shared.f_bavail * shared.f_frsize).text);
    struct rlimit locked;
    if (world->local_ranks < world->ranks && getrlimit(RLIMIT_MEMLOCK, &locked) == 0 &&
        locked.rlim_cur != RLIM_INFINITY)
        find(findings, NOTE, "memory",
             "InfiniBand needs `ulimit -l unlimited`: set memlock in limits.conf, or LimitMEMLOCK "
             "for slurmd",
             "a rank may lock only %s", byte_size(locked.rlim_cur).text);
}

static void survey_nccl(Findings *findings, const GpuVersions *versions) {
    const int has = versions->nccl, built = versions->nccl_of_build;
    const bool is_older = has / 100 < built / 100;
    find(findings, is_older ? NOTE : FINE, "NCCL",
         is_older ? "put the newer one first in LD_LIBRARY_PATH, or build against this one" : "",
         "%d.%d.%d; Rouse was built with %d.%d.%d", has / 10000, has / 100 % 100, has % 100,
         built / 10000, built / 100 % 100, built % 100);
}

// A host without a GPU is in order, unless one was asked for or is plainly there.
static void survey_gpus(Findings *findings, const World *world, bool needed) {
    const Worker__Finding__Grade lack =
        needed || access("/dev/nvidiactl", F_OK) == 0 ? FAULT : NOTE;
    GpuVersions versions;
    if (!gpu_versions(&versions)) {
        find(findings, lack, "CUDA",
             "for GPUs, install CUDA Toolkit 12 or later and NCCL, and build again with "
             "-Dcuda=enabled",
             "Rouse was built without CUDA and NCCL, so it runs only on the CPU");
        return;
    }
    const int driver = versions.driver, cuda = versions.cuda;
    const bool runs = driver / 1000 >= cuda / 1000;
    if (driver == 0)
        find(findings, lack, "driver",
             "for GPUs, install NVIDIA's driver; a container also needs --gpus all, or --nv",
             "no NVIDIA driver is installed");
    else
        find(findings, runs ? FINE : lack, "driver",
             runs ? "" : "update the driver, or build with a CUDA Toolkit that it runs",
             "it runs CUDA %d.%d; Rouse was built with %d.%d", driver / 1000, driver % 1000 / 10,
             cuda / 1000, cuda % 1000 / 10);
    Error why;
    const int gpus = runs ? cuda_device_count(&why) : 0;
    if (gpus > 0)
        find(findings, FINE, "CUDA", "", "it finds %d GPU%s", gpus, gpus > 1 ? "s" : "");
    else if (runs)
        find(findings, lack, "CUDA",
             "look at nvidia-smi and CUDA_VISIBLE_DEVICES; a Slurm job needs --gpus-per-node", "%s",
             why.message);
    survey_nccl(findings, &versions);
    if (gpus > 0)
        survey_limits(findings, world);
}

static void survey(Findings *findings, const World *world, const char *device) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Get_library_version(version, &(int){0});
    find(findings, FINE, "MPI", "", "%.*s", (int)strcspn(version, ",\n"), version);
    if (strcmp(device, "cpu") != 0)
        survey_gpus(findings, world, strcmp(device, "cuda") == 0);
}

// The sum.

enum { SMALL_FLOATS = 8192, LARGE_FLOATS = 1 << 22 };

typedef struct {
    const Device *device;
    float *data, *host; // LARGE_FLOATS each
} Trial;

// Copying a value out waits for the device.
static bool sum_and_wait(const Trial *trial, size_t count, int times, Error *err) {
    Backend *backend = trial->device->backend;
    Channel *channel = trial->device->channel;
    for (int i = 0; i < times; i++)
        channel->collective.sum(&channel->collective, trial->data, count, DTYPE_F32);
    float first;
    return channel->check(channel, err) &&
           backend->ops->download(backend, &first, trial->data, sizeof first, err) &&
           channel->check(channel, err);
}

// Small whole numbers add up exactly, in any order. Then zeros are summed against the clock.
static bool try_sum(double *seconds, const Trial *trial, size_t count, int times, Error *err) {
    Backend *backend = trial->device->backend;
    const Collective *collective = &trial->device->channel->collective;
    const size_t bytes = count * sizeof(float), ranks = collective->ranks;
    for (size_t i = 0; i < count; i++)
        trial->host[i] = (float)(i % 251 + collective->rank);
    if (!backend->ops->upload(backend, trial->data, trial->host, bytes, err) ||
        !sum_and_wait(trial, count, 1, err) ||
        !backend->ops->download(backend, trial->host, trial->data, bytes, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        const size_t right = i % 251 * ranks + ranks * (ranks - 1) / 2;
        if (trial->host[i] != (float)right)
            return FAIL(err, CODE_DATA_LOSS, "an all-reduce of %s gave %g for value %zu, not %zu",
                        byte_size(bytes).text, trial->host[i], i, right);
    }
    if (!backend->ops->fill(backend, trial->data, 0, bytes, err) || !sum_and_wait(trial, 1, 1, err))
        return false;
    const double start = clock_seconds();
    const bool ok = sum_and_wait(trial, count, times, err);
    *seconds = (clock_seconds() - start) / times;
    return ok;
}

// The process ends next, and so its memory is not given back.
static bool examine(Findings *findings, const World *world, const Device *device, Error *err) {
    Backend *backend = device->backend;
    char rank[24];
    snprintf(rank, sizeof rank, "rank %d", world->rank);
    find(findings, FINE, rank, "", "%s (%s), with %s", device->name, backend->description,
         device->share.description);
    if (world->ranks == 1) {
        find(findings, NOTE, "all-reduce", "give -tp N, as you will to `rouse serve`",
             "one rank has nothing to sum");
        return true;
    }
    const size_t bytes = ROUND_UP(LARGE_FLOATS * sizeof(float), backend->page_bytes);
    const Trial trial = {device, backend->ops->reserve(backend, bytes, err),
                         NEW_ARRAY(float, LARGE_FLOATS)};
    double small, large;
    const bool ok = trial.data && backend->ops->map(backend, trial.data, bytes, err) &&
                    try_sum(&small, &trial, SMALL_FLOATS, 100, err) &&
                    try_sum(&large, &trial, LARGE_FLOATS, 3, err);
    free(trial.host);
    if (ok && world->rank == world->ranks - 1) // whose findings are shown last
        find(findings, FINE, "all-reduce", "",
             "%s sums rightly over %d ranks: 32 KiB in %.0f us, and 16 MiB in %.2f ms",
             device->is_gpu ? "NCCL" : "MPI", world->ranks, small * 1e6, large * 1e3);
    return ok;
}

// Pings and the like go unanswered: a checkup is never idle.
static bool await_order(Link *link, Worker__Order__KindCase kind, Error *err) {
    for (Worker__Order *order; link_receive(link, &order, true, err);) {
        const Worker__Order__KindCase got = order->kind_case;
        wire_free(order);
        if (got == kind)
            return true;
        if (got == WORKER__ORDER__KIND_EXIT) // early; a teardown could wait for a rank that is gone
            _exit(EXIT_SUCCESS);
    }
    return false;
}

bool checkup_run(const World *world, const Worker__Setup *setup, Link *link, Error *err) {
    Findings findings = {0};
    survey(&findings, world, setup->device);
    Worker__Loaded loaded = WORKER__LOADED__INIT;
    loaded.findings = findings.items;
    loaded.n_findings = findings.count;
    link_send(link, REPORT(LOADED, loaded, &loaded));
    forget(&findings);

    Device device;
    if (!await_order(link, WORKER__ORDER__KIND_ALLOCATE, err) ||
        !device_open(&device, world, setup, err))
        return false;
    Worker__Ready ready = WORKER__READY__INIT;
    link_send(link, REPORT(READY, ready, &ready));

    const bool ok = await_order(link, WORKER__ORDER__KIND_EXAMINE, err) &&
                    examine(&findings, world, &device, err);
    Worker__Done done = WORKER__DONE__INIT;
    done.findings = findings.items;
    done.n_findings = findings.count;
    if (ok)
        link_send(link, REPORT(DONE, done, &done));
    forget(&findings);
    if (!ok || !await_order(link, WORKER__ORDER__KIND_EXIT, err))
        return false;
    device_close(&device);
    return true;
}
