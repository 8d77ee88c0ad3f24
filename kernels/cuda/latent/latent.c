// Latent attention as launches. How it is cut depends on the padded rows alone, and each block
// finds its keys on the device. So it needs no plan, and a graph serves any batch of its size.
#include "kernels/cuda/latent/latent.h"

#include "kernels/cuda/latent/kernels.h"
#include "kernels/cuda/quantized/quantized.h"

enum {
    RESIDENT_BLOCKS = 2, // on a multiprocessor
    WAVES = 4,           // keys are cut to fill the device this often, so that the tail is short
    MOST_PARTS = 64,
    SHORTEST_PART = 128,
    FIXED_PARTS = 16, // these two are deterministic mode's
    SHORTEST_FIXED_PART = 256,
    MOST_RECORDS = 1 << 15,
};

bool latent_check(const Limits *limits, Error *err) {
    const int rotated = limits->heads.size - limits->heads.unrotated;
    if (limits->latent.size != LATENT_SIZE)
        return FAIL(err, CODE_UNIMPLEMENTED, "CUDA runs latents of %d channels, not %d",
                    LATENT_SIZE, limits->latent.size);
    if (rotated != 0 && rotated != LATENT_ROTATED)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA rotates %d channels beside a latent, or none, not %d", LATENT_ROTATED,
                    rotated);
    if (limits->heads.unrotated % 32 != 0)
        return FAIL(
            err, CODE_UNIMPLEMENTED,
            "CUDA needs the keys that latents expand to in multiples of 32 channels, not %d",
            limits->heads.unrotated);
    return check_latent(limits, err);
}

// The scratch has the folded queries, and then the records.
static size_t folded_query_bytes(const Limits *limits) {
    return sizeof(uint16_t) * limits->max_rows * limits->heads.query * latent_row(limits);
}

static int record_count(const Limits *limits) {
    return (int)MIN(MOST_RECORDS, (size_t)limits->max_rows * limits->heads.query * MOST_PARTS);
}

size_t latent_scratch_bytes(const Limits *limits) {
    if (limits->latent.size == 0)
        return 0;
    return folded_query_bytes(limits) + sizeof(float) * record_count(limits) * LATENT_RECORD_FLOATS;
}

void gpu_project(Backend *backend, const ProjectOp *op) {
    Gpu *gpu = (Gpu *)backend;
    launch_gather(&gpu->queue,
                  &(GatherArgs){gpu->limits.type, gpu->workspace.normed, op->input, op->norm,
                                gpu->rows, op->matrix.cols, op->input_width});
    gpu_multiply_rows(gpu, op->output, op->output_width, gpu->workspace.normed, &op->matrix);
}

void gpu_fold(Backend *backend, const FoldOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    FoldArgs args = {limits->type, op->folded, .heads = limits->heads.query,
                     .key_size = limits->heads.unrotated, .value_size = limits->latent.value_size};
    if (any_quantized(&op->expansion, 1))
        args.packed = packed_of(&op->expansion);
    else
        args.floats = op->expansion.data;
    launch_fold(&gpu->queue, &args);
}

static void cut_attention(LatentArgs *args, const Gpu *gpu) {
    args->tiles = args->heads > LATENT_TILE ? 2 : 1;
    args->block_rows = 1;
    if (gpu->options.deterministic) {
        args->parts = FIXED_PARTS;
        args->shortest_part = SHORTEST_FIXED_PART;
        return;
    }
    const int blocks = gpu->rows * CEIL_DIV(args->heads, args->tiles * LATENT_TILE);
    const int wanted = CEIL_DIV(gpu->queue.processors * RESIDENT_BLOCKS * WAVES, blocks);
    const int room = record_count(&gpu->limits) / (gpu->rows * args->heads);
    args->parts = MAX(1, MIN(MIN(wanted, room), MOST_PARTS));
    args->shortest_part = SHORTEST_PART;
    // So many rows are mostly a prompt's, whose neighbours can share their keys.
    if (args->parts == 1 && args->tiles == 1 && !args->op.selection.pools) {
        args->tiles = 2;
        args->block_rows = 2 * LATENT_TILE / args->heads;
    }
}

// The rows go in as many rounds as their records need.
static void attend(Gpu *gpu, LatentArgs args) {
    cut_attention(&args, gpu);
    const int most =
        args.parts == 1 ? gpu->rows : record_count(&gpu->limits) / (args.heads * args.parts);
    for (; args.first < gpu->rows; args.first += args.count) {
        args.count = MIN(most, gpu->rows - args.first);
        launch_latent_attention(&gpu->queue, &args);
    }
}

void gpu_latent_attention(Backend *backend, const LatentAttentionOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    const int heads = limits->heads.query, width = latent_row(limits);
    const int keys = limits->heads.unrotated, values = limits->latent.value_size;
    const LatentArgs args = {
        .type = limits->type,
        .op = *op,
        .queries = gpu->workspace.scratch,
        .rows = gpu->workspace.rows,
        .slots = gpu->workspace.slots,
        .count = gpu->rows,
        .heads = heads,
        .head_size = limits->heads.size,
        .rotated = width - LATENT_SIZE,
        .records = (float *)((char *)gpu->workspace.scratch + folded_query_bytes(limits)),
    };
    const HeadProductArgs folding = {
        .type = limits->type,
        .output = {args.queries, heads * width, width},
        .input = {(uint16_t *)op->queries, op->query_width, limits->heads.size},
        .weights = op->folded,
        .weight_stride = (keys + values) * LATENT_SIZE,
        .count = gpu->rows,
        .heads = heads,
        .outputs = LATENT_SIZE,
        .cols = keys,
    };
    HeadProductArgs expanding = folding;
    expanding.output = (HeadRows){op->output, heads * values, values};
    expanding.input = folding.output;
    expanding.weights += (size_t)keys * LATENT_SIZE;
    expanding.outputs = values;
    expanding.cols = LATENT_SIZE;

    launch_store_latents(&gpu->queue, &args);
    launch_head_product(&gpu->queue, &folding);
    attend(gpu, args);
    launch_head_product(&gpu->queue, &expanding);
}
