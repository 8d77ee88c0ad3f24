// Ops.index, and attention over its selection, as launches.
#include "kernels/cuda/sparse/sparse.h"

#include "kernels/cuda/sparse/kernels.h"

enum {
    MOST_ORDERS = 1 << 25, // scores at a time; a longer step goes in slices
    PROMPT_GROUP = 8,      // IndexArgs.group in a step that has a prompt
    RESIDENT_WARPS = 5,    // of attention on a multiprocessor, at head size 256
    MOST_SHARES = 32,
};

bool sparse_check(const Limits *limits, Error *err) {
    const int size = limits->index.size;
    return (size % 32 == 0 && size <= MAX_CUDA_INDEX_SIZE) ||
           FAIL(err, CODE_UNIMPLEMENTED,
                "CUDA needs an index head's size to be a multiple of 32 up to %d, not %d",
                MAX_CUDA_INDEX_SIZE, size);
}

// Returns the rows in a slice, or 0 if no context is long enough for a choice.
static int carve_index(IndexArgs *args, const Limits *limits, Carving *carving) {
    const IndexShape *shape = &limits->index;
    const size_t rows = limits->max_rows;
    args->max_pools = limits->max_length / shape->pool;
    const int slice =
        args->max_pools > shape->budget ? MIN(MOST_ORDERS / args->max_pools, limits->max_rows) : 0;
    args->projected = carve(carving, rows * index_projected(shape), sizeof(uint16_t));
    args->queries =
        carve(carving, shape->learned ? 0 : rows * shape->heads * shape->size, sizeof(uint16_t));
    args->orders = carve(carving, (size_t)slice * args->max_pools, sizeof(uint32_t));
    return slice;
}

size_t sparse_scratch_bytes(const Gpu *gpu) {
    const Limits *limits = &gpu->limits;
    if (limits->index.heads == 0)
        return 0;
    Carving carving = {0};
    carve_index(&(IndexArgs){0}, limits, &carving);
    const size_t records = (size_t)RESIDENT_WARPS * gpu->queue.processors * SELECTED_HEADS;
    return MAX(carving.used, records * RECORD_FLOATS(limits->heads.size) * sizeof(float));
}

void gpu_index(Backend *backend, const IndexOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    IndexArgs args = {
        .type = limits->type,
        .shape = limits->index,
        .rows = gpu->workspace.rows,
        .slots = gpu->workspace.slots,
        .cache = op->cache,
        .query_norm = op->query_norm,
        .key_norm = op->key_norm,
        .rope = op->rope,
        .key_bias = op->key_bias,
        .place_biases = op->place_biases,
        .rotated = limits->heads.size - limits->heads.unrotated,
        .count = gpu->rows,
        .group = gpu->rows > MAX_GRAPH_ROWS || gpu->spans.longer > 0 ? PROMPT_GROUP : 1,
        .chosen = op->chosen,
    };
    const int slice = carve_index(&args, limits, &(Carving){gpu->workspace.scratch});
    if (args.shape.learned)
        args.queries = (uint16_t *)op->queries;
    const ProjectInputOp project = {(void *)args.projected,
                                    op->residual,
                                    op->norm,
                                    {op->parts[0], op->parts[1], op->parts[2]},
                                    args.shape.learned ? 3 : 1};
    gpu_project_input(backend, &project);
    launch_index_keys(&gpu->queue, &args);
    const bool chooses =
        gpu->capturing || (gpu->last_position + 1) / args.shape.pool > args.shape.budget;
    for (; chooses && slice > 0 && args.first < gpu->rows; args.first += slice) {
        args.count = MIN(slice, gpu->rows - args.first);
        launch_index_choice(&gpu->queue, &args);
    }
}

bool sparse_attend(Gpu *gpu, const AttentionArgs *dense, Selection selection) {
    // Prompts that drop no key yet share their keys between rows. But a graph has to serve any
    // positions, and deterministic mode to round alike at all of them.
    const bool is_free = gpu->rows > MAX_GRAPH_ROWS && !gpu->options.deterministic;
    if (!selection_drops(selection, is_free ? gpu->last_position : gpu->limits.max_length - 1))
        return false;
    const int warps = gpu->rows * selected_tiles(&gpu->limits.heads);
    const int chunks = CEIL_DIV(selection.budget * selection.pool, SELECTED_KEYS);
    const int shares =
        MIN(MIN(RESIDENT_WARPS * gpu->queue.processors / warps, chunks), MOST_SHARES);
    SelectedArgs args = {*dense,
                         selection,
                         gpu->workspace.rows,
                         gpu->rows,
                         gpu->options.deterministic ? 1 : MAX(shares, 1),
                         gpu->workspace.scratch};
    args.dense.heads = gpu->limits.heads;
    launch_selected_attention(&gpu->queue, &args);
    return true;
}
