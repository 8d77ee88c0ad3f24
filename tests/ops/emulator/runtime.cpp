// The CUDA runtime's devices, streams, events, graphs and launches. A stream's work runs as late as
// the API allows, so the host is caught if it reuses a buffer early or reads a result too soon.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "tests/ops/emulator/emulator.h"
#include "tests/ops/emulator/machine.h"

using namespace emulator;
using Work = std::function<void()>;

struct CUgraph_st {
    std::vector<Work> nodes;
};

struct CUgraphExec_st {
    std::shared_ptr<const std::vector<Work>> nodes;
};

struct CUstream_st {
    int device;
    std::deque<Work> pending;
    size_t finished = 0;
    CUgraph_st *capture = nullptr;
};

struct CUevent_st {
    CUstream_st *stream = nullptr;
    size_t after = 0; // so much of the stream's work
    bool asked = false;
};

namespace {

struct Device {
    const char *name;
    int major, minor, processors;
    size_t shared_limit;
};

constexpr Device devices[DEVICES] = {
    {"Emulated Hopper", 9, 0, 3, 227 << 10},
    {"Emulated Ampere", 8, 6, 16, 99 << 10},
};
constexpr size_t DEFAULT_SHARED_LIMIT = 48 << 10;

std::mutex lock;
std::map<std::pair<int, const void *>, size_t> shared_limits; // by device and kernel
std::set<const void *> kernels;
EmulatorCounts counts;

thread_local bool not_done;

// Unless it `waits`, this stops at work that waits for a peer.
void run_until(CUstream_st *stream, size_t finished, bool waits = true) {
    REQUIRE(!stream->capture, "the host waited for a stream that is being captured");
    if (stream->finished >= finished)
        return;
    const DeviceAccess access;
    while (stream->finished < finished) {
        not_done = false;
        stream->pending.front()();
        if (not_done && !waits)
            return;
        if (!not_done) {
            stream->pending.pop_front();
            stream->finished++;
        }
    }
}

size_t queued(const CUstream_st *stream) {
    return stream->finished + stream->pending.size();
}

} // namespace

thread_local int emulator::current_device;
thread_local cudaError_t emulator::last_error;

void emulator::die(const char *format, ...) {
    va_list args;
    va_start(args, format);
    fputs("emulator: ", stderr);
    vfprintf(stderr, format, args);
    fputs("\n", stderr);
    va_end(args);
    abort();
}

void emulator::trace(const char *what, size_t bytes) {
    const char *path = getenv("EMULATOR_TRACE");
    if (FILE *file = path ? fopen(path, "ae") : nullptr) {
        fprintf(file, "%s %zu\n", what, bytes);
        fclose(file);
    }
}

void emulator::count_product() {
    const std::lock_guard guard(lock);
    counts.library_products++;
}

void emulator::enqueue(cudaStream_t stream, Work work) {
    REQUIRE(stream && stream->device == current_device, "the stream is not the current device's");
    if (stream->capture)
        stream->capture->nodes.push_back(std::move(work));
    else
        stream->pending.push_back(std::move(work));
}

cudaError_t emulator::launch(const cudaLaunchConfig_t &config, const void *kernel,
                             const Work &thread) {
    const int blocks = (int)config.gridDim.x, threads = (int)config.blockDim.x;
    const size_t shared_bytes = config.dynamicSmemBytes;
    bool chained = false;
    int cluster = 1;
    for (const auto *at = config.attrs; at < config.attrs + config.numAttrs; at++) {
        if (at->id == cudaLaunchAttributeClusterDimension)
            cluster = (int)(at->val.clusterDim.x * at->val.clusterDim.y * at->val.clusterDim.z);
        else
            chained = at->id == cudaLaunchAttributeProgrammaticStreamSerialization;
    }
    {
        const std::lock_guard guard(lock);
        kernels.insert(kernel);
        const auto limit =
            shared_limits.try_emplace({current_device, kernel}, DEFAULT_SHARED_LIMIT);
        if (shared_bytes > limit.first->second)
            return cudaErrorInvalidValue;
    }
    if (blocks < 1 || threads < 1 || threads > 1024 || cluster < 1 || cluster > 8 ||
        blocks % cluster != 0)
        return cudaErrorInvalidConfiguration;
    REQUIRE(threads % 32 == 0 && config.gridDim.y * config.gridDim.z == 1 &&
                config.blockDim.y * config.blockDim.z == 1,
            "only flat grids of whole warps are emulated");
    const bool is_hopper = devices[current_device].major == 9;
    REQUIRE(is_hopper || config.numAttrs == 0, "this GPU has no dependent launch or clusters");
    enqueue(config.stream, [=] {
        const bool waited = run_grid({blocks, threads, shared_bytes, cluster}, is_hopper, thread);
        REQUIRE(waited || !chained, "a chained kernel never waited for the one before it");
    });
    return cudaSuccess;
}

void emulator_enqueue(void *stream, void (*fn)(void *), const void *argument, size_t size) {
    std::vector<char> bytes((const char *)argument, (const char *)argument + size);
    enqueue((cudaStream_t)stream, [=]() mutable { fn(bytes.data()); });
}

void emulator_not_done() {
    not_done = true;
}

EmulatorCounts emulator_counts() {
    const std::lock_guard guard(lock);
    counts.kernels_loaded = (int)kernels.size();
    return counts;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "invalid argument";
}

cudaError_t cudaGetLastError() {
    return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = DEVICES;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES)
        return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device) {
    snprintf(pciBusId, len, "0000:%02x:00.0", device);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "%s", devices[device].name);
    properties->major = devices[device].major;
    properties->minor = devices[device].minor;
    properties->multiProcessorCount = devices[device].processors;
    properties->sharedMemPerBlockOptin = devices[device].shared_limit;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->ptxVersion = devices[current_device].major * 10;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
        return cudaSuccess;
    if ((size_t)value > devices[current_device].shared_limit)
        return cudaErrorInvalidValue;
    const std::lock_guard guard(lock);
    shared_limits[{current_device, kernel}] = value;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new CUstream_st{current_device};
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    run_until(stream, queued(stream));
    const std::lock_guard guard(lock);
    counts.stream_waits++;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    run_until(stream, queued(stream), false);
    return stream->pending.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    REQUIRE(stream->pending.empty(), "a stream was destroyed with work in it");
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    REQUIRE(!stream->capture, "an event was recorded during a capture");
    *event = {stream, queued(stream)};
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (event->stream)
        run_until(event->stream, event->after);
    return cudaSuccess;
}

// The first answer is always "not yet".
cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (event->asked)
        return cudaEventSynchronize(event);
    event->asked = true;
    return cudaErrorNotReady;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const bool upload = kind == cudaMemcpyHostToDevice;
    if (bytes == 0)
        return cudaSuccess;
    if (!is_device_memory(upload ? to : from, bytes))
        return cudaErrorInvalidValue;
    REQUIRE(!upload || is_pinned(from, bytes), "an upload from pageable memory would block");
    if (!upload)
        trace("download", bytes);
    const bool pinned = is_pinned(upload ? from : to, bytes);
    enqueue(stream, [=] {
        REQUIRE(!pinned || is_pinned(upload ? from : to, bytes), "memory was unpinned in a copy");
        memcpy(to, from, bytes);
    });
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *data, int byte, size_t bytes, cudaStream_t stream) {
    if (bytes > 0 && !is_device_memory(data, bytes))
        return cudaErrorInvalidValue;
    enqueue(stream, [=] { memset(data, byte, bytes); });
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData) {
    enqueue(stream, [=] { fn(userData); });
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    REQUIRE(!stream->capture, "a capture began inside another");
    stream->capture = new CUgraph_st;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = stream->capture;
    stream->capture = nullptr;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long) {
    *executable = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->nodes)};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    enqueue(stream, [nodes = executable->nodes] {
        for (const Work &node : *nodes)
            node();
    });
    const std::lock_guard guard(lock);
    counts.graphs_launched++;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    delete executable;
    return cudaSuccess;
}
