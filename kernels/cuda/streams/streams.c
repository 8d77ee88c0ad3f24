// Ops.streams and Ops.ngrams as launches. Their products are those of any other layer.
#include "kernels/cuda/streams/streams.h"

#include "kernels/cuda/quantized/quantized.h"
#include "kernels/cuda/streams/kernels.h"

bool streams_check(const Limits *limits, Error *err) {
    if (limits->streams.count > 0 && (limits->hidden % 16 != 0 || limits->streams.rank % 8 != 0))
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA needs residual streams whose width is a multiple of 16 and whose gate's "
                    "rank is one of 8, not %d and %d",
                    limits->hidden, limits->streams.rank);
    return limits->ngrams.width % 8 == 0 ||
           FAIL(err, CODE_UNIMPLEMENTED,
                "CUDA needs a head of n-grams to have a multiple of 8 values, not %d",
                limits->ngrams.width);
}

static void carve_junction(JunctionArgs *args, const Limits *limits, Carving *carving) {
    const Streams *shape = &limits->streams;
    const size_t rows = shape->count > 0 ? limits->max_rows : 0;
    const size_t wide = (size_t)shape->count * limits->hidden;
    args->normed = carve(carving, rows * wide, sizeof(uint16_t));
    args->projected = carve(carving, rows * streams_projected(shape), sizeof(float));
    args->inner = carve(carving, rows * shape->rank, sizeof(uint16_t));
    args->gates = carve(carving, shape->rank > 0 ? rows * wide : 0, sizeof(uint16_t));
}

static void carve_ngrams(NgramArgs *args, const Limits *limits, Carving *carving) {
    const Ngrams *shape = &limits->ngrams;
    const size_t rows = shape->taps > 0 ? limits->max_rows : 0, all = rows * shape->taps;
    args->ids = carve(carving, all * shape->heads + (all > 0), sizeof(int32_t));
    args->embedded = carve(carving, all * shape->heads * shape->width, sizeof(uint16_t));
    args->values = carve(carving, all * limits->hidden, sizeof(uint16_t));
    args->keys = carve(carving, rows * limits->streams.count * limits->hidden, sizeof(uint16_t));
    args->gates = carve(carving, rows * limits->streams.count, sizeof(float));
}

size_t streams_scratch_bytes(const Limits *limits) {
    Carving junction = {0}, ngrams = {0};
    carve_junction(&(JunctionArgs){0}, limits, &junction);
    carve_ngrams(&(NgramArgs){0}, limits, &ngrams);
    return MAX(junction.used, ngrams.used);
}

// Matrices of floats that lie end to end are one product.
static void project_down(Gpu *gpu, const JunctionArgs *args, const StreamsOp *op) {
    Matrix down = op->down;
    const Matrix *shares = &op->shares;
    const bool joined = !any_quantized(&down, 1) && !any_quantized(shares, 1) &&
                        shares->data == (uint16_t *)down.data + (size_t)down.rows * down.cols;
    down.rows += joined ? shares->rows : 0;
    gpu_multiply_rows(gpu, args->projected, args->projected_width, args->normed, &down);
    if (args->has_shares && !joined)
        gpu_multiply_rows(gpu, (uint16_t *)args->projected + down.rows, args->projected_width,
                          args->normed, shares);
}

void gpu_streams(Backend *backend, const StreamsOp *op) {
    Gpu *gpu = (Gpu *)backend;
    Queue *queue = &gpu->queue;
    JunctionArgs args = {
        .type = gpu->limits.type,
        .shape = gpu->limits.streams,
        .rows = gpu->rows,
        .hidden = gpu->limits.hidden,
        .streams = op->streams,
        .residual = op->residual,
        .input = op->input,
        .kept = op->kept,
        .joined = op->joined,
        .spread = op->spread,
        .collapse = op->collapse,
        .norm = op->norm,
        .projected_width = op->down.rows + op->shares.rows,
        .has_shares = op->shares.rows > 0,
        .scales = op->scales,
        .biases = op->biases,
        .rounds = op->rounds,
        .floor = op->floor,
    };
    carve_junction(&args, &gpu->limits, &(Carving){gpu->workspace.scratch});
    launch_spread(queue, &args);
    if (op->collapse == COLLAPSE_GATED) {
        project_down(gpu, &args, op);
        launch_inner(queue, &args);
        gpu_multiply_rows(gpu, args.gates, op->up.rows, args.inner, &op->up);
        launch_gated_collapse(queue, &args);
    } else if (op->collapse == COLLAPSE_BALANCED) {
        gpu_multiply_to_floats(gpu, args.projected, args.normed, &op->shares);
        launch_balanced_collapse(queue, &args);
    }
}

void gpu_ngrams(Backend *backend, const NgramsOp *op) {
    Gpu *gpu = (Gpu *)backend;
    Queue *queue = &gpu->queue;
    const Limits *limits = &gpu->limits;
    const Ngrams *shape = &limits->ngrams;
    NgramArgs args = {
        .type = limits->type,
        .shape = *shape,
        .count = gpu->rows,
        .hidden = limits->hidden,
        .stream_count = limits->streams.count,
        .rows = gpu->workspace.rows,
        .slots = gpu->workspace.slots,
        .streams = op->streams,
        .cache = op->cache,
        .hash = op->hash,
        .table = op->table,
        .is_fetched = op->reader != NULL,
        .key_norm = op->key_norm,
        .query_norm = op->query_norm,
        .convolution_norm = op->convolution_norm,
        .taps = op->taps,
    };
    carve_ngrams(&args, limits, &(Carving){gpu->workspace.scratch});
    if (op->reader) {
        args.ids = op->reader->ids;
        args.table.data = op->reader->rows;
    }
    launch_ngram_ids(queue, &args);
    if (op->reader && !queue_failed(queue))
        queue_check(queue, cudaLaunchHostFunc(queue->stream, op->reader->read, op->reader),
                    "asking for rows of a table");
    launch_ngram_gather(queue, &args);

    // All ranks but one have zeros for a value, so a sum of integers joins their bits.
    const size_t embedded = (size_t)gpu->rows * shape->heads * shape->width;
    if (limits->collective->ranks > 1)
        limits->collective->sum(limits->collective, args.embedded, shape->taps * embedded / 4,
                                DTYPE_I64);
    gpu_multiply_rows(gpu, args.keys, op->key.rows, args.embedded, &op->key);
    // The library may pad a product with further rows, which the next one then overwrites.
    for (int tap = 0; tap < shape->taps; tap++)
        gpu_multiply_rows(gpu, args.values + (size_t)tap * gpu->rows * limits->hidden,
                          limits->hidden, args.embedded + tap * embedded, &op->value);
    launch_ngram_add(queue, &args);
}
