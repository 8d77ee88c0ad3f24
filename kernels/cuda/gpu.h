// The CUDA back end's state, and the operations that its host-side files add to the table.
#pragma once

#include <cuda.h>

#include "kernels/cuda/experts/kernels.h"
#include "kernels/cuda/products.h"
#include "kernels/cuda/quantized/kernels.h"
#include "kernels/cuda/recurrence/kernels.h"

enum {
    STAGING_BYTES = 16 << 20,
    MAX_GRAPH_ROWS = 1024, // larger steps last long enough to hide their launches
    GRAPH_MIXES = 16,
    MAX_TRIALS = 32,
};

// The driver's calls for virtual memory, which the runtime has no counterparts of.
#define EACH_DRIVER_FUNCTION(X)                                                                    \
    X(cuGetErrorString)                                                                            \
    X(cuMemAddressFree)                                                                            \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemCreate)                                                                                 \
    X(cuMemGetAddressRange)                                                                        \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemMap)                                                                                    \
    X(cuMemRelease)                                                                                \
    X(cuMemSetAccess)                                                                              \
    X(cuMemUnmap)

typedef struct {
#define DECLARE_DRIVER_FUNCTION(name) __typeof__(name) *(name);
    EACH_DRIVER_FUNCTION(DECLARE_DRIVER_FUNCTION)
} Driver;

// Pinned host memory, and the event after which the device is done with it.
typedef struct {
    char *host;
    cudaEvent_t done;
} Pinned;

// The workspace as it is handed out. Without a base it is only measured.
typedef struct {
    char *base;
    size_t used;
} Carving;

static inline void *carve(Carving *carving, size_t count, size_t size) {
    void *part = carving->base ? carving->base + carving->used : NULL;
    carving->used += ROUND_UP(count * size, ENTRY_ALIGNMENT);
    return part;
}

// The parts of the workspace.
typedef struct {
    Slots slots;
    char *packet; // begins with the DeviceTiling
    Row *rows;
    uint16_t *normed; // [max_rows][hidden]
    // One at a time: a fused product, attention's totals, fixed-point sums, or shards of logits.
    void *scratch;
    float *records;
    void *product_scratch; // cuBLASLt's workspace, or in deterministic mode room for a trial
    void *quantized;       // decoded weights, or an input in FP8
    Counters *counters;
    uint16_t *chosen; // as Results.experts
    size_t bytes;
} Workspace;

// A step from begin_step until it is polled. `pinned` holds its packet, then its results.
typedef struct {
    Pinned pinned;
    Results results;
} Flight;

// A trunk runs as it is the first time, which loads its kernels and makes its plans and
// connections. The second time it is captured.
typedef struct {
    bool seen;
    cudaGraphExec_t executable;
} Graph;

// Whether the skinny kernel and cuBLASLt gave the same bits for a kind of product.
typedef struct {
    int rows, cols;
    DType output_type;
    bool add, agree;
} Trial;

typedef struct {
    Backend base;
    CudaOptions options;
    bool is_sibling; // and so borrows the stream
    Queue queue;
    Driver driver;
    Products *products;
    Pinned staging[2];
    int next_staging;

    // From configure on.
    Limits limits;
    Tiling tiling;
    size_t packet_bytes;
    Workspace workspace;
    Flight flights[STEPS_IN_FLIGHT];
    uint64_t begun, ended, polled;
    // By padded rows, and by the kernels that a step needs, as step.c numbers them.
    Graph graphs[MAX_GRAPH_ROWS + 1][GRAPH_MIXES];
    Trial trials[MAX_TRIALS];
    int trial_count;
    size_t quantized_bytes; // of the workspace, for the matrices admitted so far
    Pinned not_finite;      // an int that online quantization sets

    // The step last begun.
    int rows;          // padded
    int last_position; // the furthest of any row
    int pick_count, top_count;
    int max_depth, picks_at_depth; // the latter is a guess, for the size of the sampler's teams
    const Pick *picks;             // on the device, as are the bans
    const Ban *bans;
    SpanCounts spans; // all 0 without recurrent heads
    const SpanCounts *device_spans;
    size_t report_bytes; // of Results.experts
    bool capturing;
    ActivateArgs put_off; // if it has `fused`: what gated_input left to project_add
} Gpu;

// The runtime keeps a current device for each thread, and callers may change threads.
static inline Gpu *gpu_enter(Backend *backend) {
    Gpu *gpu = (Gpu *)backend;
    queue_check(&gpu->queue, cudaSetDevice(gpu->options.device), "selecting the GPU");
    return gpu;
}

// memory.c
bool gpu_open_memory(Gpu *gpu, Error *err);
bool gpu_memory_info(Backend *backend, size_t *free_bytes, size_t *total_bytes, Error *err);
void *gpu_reserve(Backend *backend, size_t bytes, Error *err);
bool gpu_map(Backend *backend, void *region, size_t bytes, Error *err);
bool gpu_unmap(Backend *backend, void *region, size_t bytes, Error *err);
void gpu_release(Backend *backend, void *region, size_t bytes);
void *gpu_open_shared(Backend *backend, const void *handle, size_t *bytes, Error *err);
void gpu_close_shared(Backend *backend, void *data);

// pinned.c
bool pinned_open(Pinned *pinned, size_t bytes, Error *err);
void pinned_close(Pinned *pinned);
void *gpu_pin(Backend *backend, size_t bytes, Error *err);
void gpu_unpin(Backend *backend, void *host, size_t bytes);

// copies.c
bool gpu_fill(Backend *backend, void *data, uint8_t byte, size_t bytes, Error *err);
bool gpu_upload(Backend *backend, void *data, const void *host, size_t bytes, Error *err);
bool gpu_download(Backend *backend, void *host, const void *data, size_t bytes, Error *err);
bool gpu_copy_pinned(Backend *backend, void *to, const void *from, size_t bytes, bool to_device,
                     Error *err);
bool gpu_finish(Backend *backend, Error *err);
// Gathers up to STAGING_BYTES of the host's rows, end to end. Return the buffer once the work that
// reads it is queued.
const Pinned *gpu_stage_rows(Gpu *gpu, const char *from, size_t stride, int rows, size_t row_bytes,
                             Error *err);
bool gpu_return_staging(const Gpu *gpu, const Pinned *staging, Error *err);
// The outcome of launches between steps. `was_sound` says that the queue had no fault before them.
bool gpu_launched(Gpu *gpu, bool was_sound, Error *err);
size_t gpu_matrix_bytes(const Backend *backend, DType type, int rows, int cols);
bool gpu_write_patch(Backend *backend, const Matrix *matrix, const Patch *patch, Error *err);

// packet.c
size_t gpu_packet_bytes(const Limits *limits, const Tiling *tiling);
// Sends the batch and its plan by way of `pinned`, and has the device apply them.
void gpu_send_batch(Gpu *gpu, const Batch *batch, const Pinned *pinned);

// step.c
size_t gpu_results_bytes(int picks, size_t tops);
void gpu_drop_graphs(Gpu *gpu);
void gpu_begin_step(Backend *backend, const Batch *batch);
void gpu_forward(Backend *backend, void (*trunk)(void *context), void *context);
bool gpu_end_step(Backend *backend, Error *err);
bool gpu_poll_step(Backend *backend, const Results **results, Error *err);
void gpu_sample(Backend *backend, const SampleOp *op);

// order.c
size_t gpu_trial_bytes(const Limits *limits);
// The first call for each kind of product waits for the device.
bool gpu_sums_agree(Gpu *gpu, const Matrix *matrix, DType output_type, bool add);

// prediction.c
void gpu_keep(Backend *backend, const KeepOp *op);
void gpu_join(Backend *backend, const JoinOp *op);

// taps.c
void gpu_tap(Backend *backend, const TapOp *op);
void gpu_tap_cache(Backend *backend, const CacheTapOp *op);

// layers.c
size_t gpu_scratch_bytes(const Gpu *gpu);
void gpu_multiply(Gpu *gpu, Product product);
// From dense rows of 16-bit values, to some columns of rows that are `width` wide.
void gpu_multiply_rows(Gpu *gpu, void *output, int width, const void *input, const Matrix *matrix);
void gpu_multiply_to_floats(Gpu *gpu, float *output, const void *input, const Matrix *matrix);
void gpu_sum_over_ranks(Gpu *gpu, float *values, size_t count); // may use the scratch
// This rank's term of project_add alone. Unless it `adds`, it overwrites the residual.
void gpu_project_own(Gpu *gpu, const ProjectAddOp *op, bool adds);
void gpu_embed(Backend *backend, const EmbedOp *op);
void gpu_attention_input(Backend *backend, const AttentionInputOp *op);
void gpu_attention(Backend *backend, const AttentionOp *op);
void gpu_gated_input(Backend *backend, const GatedInputOp *op);
void gpu_project_input(Backend *backend, const ProjectInputOp *op);
void gpu_project_add(Backend *backend, const ProjectAddOp *op);
void gpu_head(Backend *backend, const HeadOp *op);
