// Opens a GPU, checks that there are kernels for a model's sizes, and lays out the workspace.
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/experts/mixture.h"
#include "kernels/cuda/latent/latent.h"
#include "kernels/cuda/quantized/quantized.h"
#include "kernels/cuda/recurrence/recur.h"
#include "kernels/cuda/sparse/sparse.h"
#include "kernels/cuda/streams/streams.h"

enum { CHAINED_GRAPHS_VERSION = 12030 }; // CUDA 12.3

static size_t max_results_bytes(const Limits *limits) {
    return gpu_results_bytes(limits->max_rows, (size_t)limits->max_rows * limits->max_top) +
           mixture_report_bytes(limits, limits->max_rows);
}

static Workspace lay_out(const Gpu *gpu, void *base) {
    const Limits *limits = &gpu->limits;
    const size_t slots = limits->max_slots, rows = limits->max_rows;
    Carving carving = {.base = base};
    Workspace w = {
        .slots.marks_width = ROUND_UP(limits->vocab, 4),
        .slots.table_width = CEIL_DIV(limits->max_length, limits->block_size),
        .slots.block_shift = __builtin_ctz(limits->block_size),
    };
    w.slots.slots = carve(&carving, slots, sizeof(Slot));
    w.slots.tables = carve(&carving, slots * w.slots.table_width, sizeof(int32_t));
    w.counters = carve(&carving, 1, sizeof(Counters));
    w.slots.marks = carve(&carving, slots * w.slots.marks_width, sizeof(uint32_t));
    w.packet = carve(&carving, gpu->packet_bytes, 1);
    w.rows = carve(&carving, rows, sizeof(Row));
    w.normed =
        carve(&carving, rows * MAX(limits->hidden, limits->widest_projected), sizeof(uint16_t));
    w.records = carve(&carving, (size_t)gpu->tiling.max_records * limits->heads.kv,
                      RECORD_FLOATS(limits->heads.size) * sizeof(float));
    w.product_scratch = carve(
        &carving, gpu->options.deterministic ? gpu_trial_bytes(limits) : PRODUCT_SCRATCH_BYTES, 1);
    w.quantized = carve(&carving, gpu->quantized_bytes, 1);
    w.chosen = carve(&carving, mixture_report_bytes(limits, limits->max_rows), 1);
    const size_t layers = MAX(MAX(recurrence_scratch_bytes(limits), mixture_scratch_bytes(limits)),
                              MAX(streams_scratch_bytes(limits), sparse_scratch_bytes(gpu)));
    w.scratch =
        carve(&carving, MAX(MAX(gpu_scratch_bytes(gpu), latent_scratch_bytes(limits)), layers), 1);
    w.bytes = carving.used;
    return w;
}

static bool check_heads(const Limits *limits, Error *err) {
    const int size = limits->heads.size;
    if (size != 64 && size != 128 && size != 256)
        return FAIL(err, CODE_UNIMPLEMENTED, "CUDA runs head sizes 64, 128 and 256, not %d", size);
    if (limits->heads.unrotated % 16 != 0)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA rotates a multiple of 16 channels of a head, not %d",
                    size - limits->heads.unrotated);
    return true;
}

static bool check_limits(const Gpu *gpu, const Limits *limits, Error *err) {
    const int block = limits->block_size;
    if (limits->type != DTYPE_BF16 && limits->type != DTYPE_F16)
        return FAIL(err, CODE_UNIMPLEMENTED, "CUDA runs bfloat16 and float16, not %s",
                    dtype_name(limits->type));
    if (!(limits->latent.size > 0 ? latent_check : check_heads)(limits, err))
        return false;
    if (limits->hidden % 8 != 0)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA needs a hidden size that is a multiple of 8, not %d", limits->hidden);
    if (limits->intermediate % 8 != 0)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA needs each rank's intermediate size to be a multiple of 8, not %d",
                    limits->intermediate);
    if (limits->mixture.width % 8 != 0)
        return FAIL(
            err, CODE_UNIMPLEMENTED,
            "CUDA needs each rank's share of an expert's width to be a multiple of 8, not %d",
            limits->mixture.width);
    if (block < 16 || block > 256 || (block & (block - 1)) != 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "the block size must be a power of two from 16 to 256, not %d", block);
    if (gpu->options.deterministic && limits->collective->ranks > MAX_FIXED_TERMS)
        return FAIL(err, CODE_UNIMPLEMENTED, "deterministic mode runs on %d ranks at most, not %d",
                    MAX_FIXED_TERMS, limits->collective->ranks);
    return streams_check(limits, err) && sparse_check(limits, err) &&
           check_mixture(&limits->mixture, err) && recurrence_check(gpu, &limits->recurrence, err);
}

static bool configure(Backend *backend, const Limits *limits, Error *err) {
    Gpu *gpu = gpu_enter(backend);
    if (!check_limits(gpu, limits, err))
        return false;
    gpu->limits = *limits;
    backend->activation_type = limits->type;
    // Latent attention needs no plan, and so gets an empty one.
    if (limits->latent.size == 0 && !tiling_init(&gpu->tiling, limits, gpu->queue.processors,
                                                 &gpu->queue.variant, gpu->options.deterministic))
        return FAIL(err, CODE_RESOURCE_EXHAUSTED, "the host is out of memory");
    gpu->packet_bytes = gpu_packet_bytes(limits, &gpu->tiling);
    gpu->workspace = lay_out(gpu, NULL);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        if (!pinned_open(&gpu->flights[i].pinned, gpu->packet_bytes + max_results_bytes(limits),
                         err))
            return false;
    return true;
}

static size_t workspace_bytes(const Backend *backend) {
    return lay_out((const Gpu *)backend, NULL).bytes;
}

static size_t kv_block_bytes(const Backend *backend) {
    const Limits *limits = &((const Gpu *)backend)->limits;
    return (size_t)2 * limits->heads.kv * limits->block_size *
           KEY_BYTES(limits->kv_type, limits->heads.size);
}

static bool attach(Backend *backend, void *workspace, Error *err) {
    Gpu *gpu = (Gpu *)backend;
    gpu->workspace = lay_out(gpu, workspace);
    // Slots, tables and counters come first. Marks are cleared by the admission that needs them.
    const size_t bytes = (char *)gpu->workspace.slots.marks - (char *)workspace;
    return gpu_fill(backend, workspace, 0, bytes, err);
}

static void close_gpu(Backend *backend) {
    Gpu *gpu = gpu_enter(backend);
    if (gpu->queue.stream)
        cudaStreamSynchronize(gpu->queue.stream);
    gpu_drop_graphs(gpu);
    products_close(gpu->products);
    tiling_free(&gpu->tiling);
    for (size_t i = 0; i < COUNT_OF(gpu->staging); i++)
        pinned_close(&gpu->staging[i]);
    pinned_close(&gpu->not_finite);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        pinned_close(&gpu->flights[i].pinned);
    if (gpu->queue.stream && !gpu->is_sibling)
        cudaStreamDestroy(gpu->queue.stream);
    free(gpu);
}

static Backend *open_sibling(Backend *backend, Error *err);

static const Ops cuda_ops = {
    .close = close_gpu,
    .open_sibling = open_sibling,
    .memory_info = gpu_memory_info,
    .reserve = gpu_reserve,
    .map = gpu_map,
    .unmap = gpu_unmap,
    .release = gpu_release,
    .fill = gpu_fill,
    .upload = gpu_upload,
    .download = gpu_download,
    .pin = gpu_pin,
    .unpin = gpu_unpin,
    .copy_pinned = gpu_copy_pinned,
    .finish = gpu_finish,
    .open_shared = gpu_open_shared,
    .close_shared = gpu_close_shared,
    .matrix_bytes = gpu_matrix_bytes,
    .write_patch = gpu_write_patch,
    .admit = gpu_admit,
    .plane_bytes = gpu_plane_bytes,
    .write_plane = gpu_write_plane,
    .quantize = gpu_quantize,
    .configure = configure,
    .workspace_bytes = workspace_bytes,
    .kv_block_bytes = kv_block_bytes,
    .state_record_bytes = gpu_state_record_bytes,
    .attach = attach,
    .begin_step = gpu_begin_step,
    .forward = gpu_forward,
    .end_step = gpu_end_step,
    .poll_step = gpu_poll_step,
    .embed = gpu_embed,
    .attention_input = gpu_attention_input,
    .attention = gpu_attention,
    .gated_input = gpu_gated_input,
    .project_add = gpu_project_add,
    .experts = gpu_experts,
    .project_input = gpu_project_input,
    .recur = gpu_recur,
    .project = gpu_project,
    .fold = gpu_fold,
    .latent_attention = gpu_latent_attention,
    .streams = gpu_streams,
    .index = gpu_index,
    .ngrams = gpu_ngrams,
    .head = gpu_head,
    .sample = gpu_sample,
    .keep = gpu_keep,
    .join = gpu_join,
    .tap = gpu_tap,
    .tap_cache = gpu_tap_cache,
};

int cuda_device_count(Error *why) {
    // Before CUDA 12.2, all of cuBLASLt's kernels would be loaded, and stay on a sleeping card.
    setenv("CUDA_MODULE_LOADING", "LAZY", 0);
    int driver = 0, count = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) {
        error_set(why, CODE_FAILED_PRECONDITION, "no NVIDIA driver is installed");
        return 0;
    }
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && count > 0)
        return count;
    if (status == cudaErrorInsufficientDriver)
        error_set(why, CODE_FAILED_PRECONDITION,
                  "the NVIDIA driver runs CUDA %d.%d, but Rouse was built with CUDA %d.%d",
                  driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                  CUDART_VERSION % 1000 / 10);
    else
        error_set(why, CODE_FAILED_PRECONDITION, "CUDA finds no GPU: %s",
                  cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
    return 0;
}

static bool open_device(Gpu *gpu, Error *err) {
    const int device = gpu->options.device;
    Queue *queue = &gpu->queue;
    struct cudaDeviceProp properties;
    int driver;
    if (!cuda_check(cudaSetDevice(device), "selecting the GPU", err) ||
        !cuda_check(cudaGetDeviceProperties(&properties, device), "describing the GPU", err) ||
        !cuda_check(cudaDriverGetVersion(&driver), "asking for the driver's version", err))
        return false;
    if (properties.major < 8)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "GPU %d (%s) has compute capability %d.%d, and Rouse needs 8.0 or later",
                    device, properties.name, properties.major, properties.minor);
    snprintf(gpu->base.description, sizeof gpu->base.description, "%.64s (GPU %d)", properties.name,
             device);
    queue->processors = properties.multiProcessorCount;
    queue->shared_limit = properties.sharedMemPerBlockOptin;
    if (!variant_read(&queue->variant, err))
        return false;
    if (MIN(driver, CUDART_VERSION) < CHAINED_GRAPHS_VERSION)
        queue->variant.chain = false;
    if (properties.major != 9 || properties.minor != 0)
        queue->variant.wgmma_prefill = queue->variant.wgmma_decode = false;
    if (properties.major == 8 && properties.minor < 9)
        queue->variant.fp8_products = false;
    if (!gpu->is_sibling &&
        !cuda_check(cudaStreamCreateWithFlags(&queue->stream, cudaStreamNonBlocking),
                    "making a stream", err))
        return false;
    gpu->base.stream = queue->stream;
    gpu->products = products_open(err);
    return gpu->products && gpu_open_memory(gpu, err);
}

// Without a stream to borrow, it makes one.
static Backend *open_gpu(const CudaOptions *options, cudaStream_t stream, Error *err) {
    Gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu) {
        error_set(err, CODE_RESOURCE_EXHAUSTED, "the host is out of memory");
        return NULL;
    }
    gpu->base.ops = &cuda_ops;
    gpu->options = *options;
    gpu->is_sibling = stream != NULL;
    gpu->queue.stream = stream;
    if (open_device(gpu, err))
        return &gpu->base;
    close_gpu(&gpu->base);
    return NULL;
}

static Backend *open_sibling(Backend *backend, Error *err) {
    const Gpu *first = (Gpu *)backend;
    return open_gpu(&first->options, first->queue.stream, err);
}

Backend *cuda_open(const CudaOptions *options, Error *err) {
    const int count = cuda_device_count(err);
    if (count == 0)
        return NULL;
    if (options->device < 0 || options->device >= count) {
        error_set(err, CODE_NOT_FOUND, "there is no GPU %d: CUDA finds %d", options->device, count);
        return NULL;
    }
    return open_gpu(options, NULL, err);
}
