// The model's operations as launches. A step of a few rows takes one skinny kernel for each
// product and all that surrounds it. A larger step takes cuBLASLt with a kernel before and after.
#include <limits.h>

#include "kernels/cuda/quantized/quantized.h"
#include "kernels/cuda/sparse/sparse.h"
#include "kernels/recurrence.h"

// Deterministic mode gives cuBLASLt no fewer rows, for which that has kernels of another kind.
enum { FEWEST_ROWS = 8 };

static int fused_head_width(const Heads *heads) {
    return FUSED_HEADS(*heads) * heads->size;
}

// Two floats have the same sum in either order. More of them do not.
static bool sums_integers(const Gpu *gpu) {
    return gpu->options.deterministic && gpu->limits.collective->ranks > 2;
}

size_t gpu_scratch_bytes(const Gpu *gpu) {
    const Limits *limits = &gpu->limits;
    const Heads *heads = &limits->heads;
    const int ranks = limits->collective->ranks;
    size_t row = MAX(fused_head_width(heads), 2 * limits->intermediate) * sizeof(uint16_t);
    if (gpu->options.deterministic)
        row = MAX(row, sizeof(float) * heads->query * RECORD_FLOATS(heads->size));
    if (sums_integers(gpu))
        row = MAX(row, limits->hidden * sizeof(int64_t));
    const size_t logit_rows = (ranks > 1 ? ranks * limits->max_logit_rows : 0) + FEWEST_ROWS;
    return MAX(row * limits->max_rows, logit_rows * limits->vocab_shard * sizeof(float));
}

// False after any fault, this one included.
static bool can_multiply(Gpu *gpu, const Matrix *matrix) {
    if (queue_failed(&gpu->queue))
        return false;
    if (any_quantized(matrix, 1)) // and so admitted
        return true;
    if (matrix->type == gpu->limits.type && matrix->rows % 8 == 0 && matrix->cols % 8 == 0)
        return true;
    return FAIL(&gpu->queue.fault, CODE_UNIMPLEMENTED,
                "CUDA has no kernel for a %s matrix of %d x %d: it must be %s, and both sizes "
                "multiples of 8",
                dtype_name(matrix->type), matrix->rows, matrix->cols, dtype_name(gpu->limits.type));
}

// Parts that lie end to end are one product. This takes the next such run, from part *next on.
static Matrix take_run(const Matrix *parts, int count, int *next) {
    Matrix run = parts[(*next)++];
    while (*next < count && parts[*next].data == (uint16_t *)run.data + (size_t)run.rows * run.cols)
        run.rows += parts[(*next)++].rows;
    return run;
}

// Whether the skinny kernel takes these rows. The rest says what cuBLASLt would do in its place.
static bool is_skinny(Gpu *gpu, int rows, const Matrix *parts, int count, DType output_type,
                      bool add) {
    if (any_quantized(parts, count))
        return quantized_streams(gpu, rows, parts, count);
    bool skinny = rows <= gpu->queue.variant.skinny_rows;
    for (int next = 0; skinny && gpu->options.deterministic && next < count;) {
        const Matrix run = take_run(parts, count, &next);
        skinny = gpu_sums_agree(gpu, &run, output_type, add);
    }
    return skinny;
}

static int library_rows(const Gpu *gpu, int rows) {
    return gpu->options.deterministic ? MAX(rows, MIN(FEWEST_ROWS, gpu->limits.max_rows)) : rows;
}

void gpu_multiply(Gpu *gpu, Product product) {
    product.count = library_rows(gpu, product.count);
    products_run(gpu->products, &gpu->queue, &product,
                 gpu->options.deterministic ? NULL : gpu->workspace.product_scratch);
}

static void normalize(Gpu *gpu, const NormInput *input, int count) {
    launch_norm(&gpu->queue, &(NormArgs){gpu->limits.type, gpu->workspace.normed, *input, count});
}

static void multiply_skinny(Gpu *gpu, SkinnyArgs args, const Matrix *parts, int count) {
    args.type = gpu->limits.type;
    args.in_order = gpu->options.deterministic;
    if (!args.input && !(args.normed.norm.weight && skinny_normalizes(args.count, args.cols))) {
        normalize(gpu, &args.normed, args.count);
        args.input = gpu->workspace.normed;
    }
    if (any_quantized(parts, count))
        quantized_stream(gpu, &args, parts, count);
    else
        launch_skinny(&gpu->queue, &args);
}

// Leaves the parts' outputs side by side, in rows of `width`.
static void project_to(Gpu *gpu, uint16_t *output, const NormInput *input, const Matrix *parts,
                       int count, int width) {
    if (any_quantized(parts, count)) {
        quantized_multiply(gpu, (Product){output, gpu->limits.type, width, .count = gpu->rows},
                           &(Source){.normed = *input}, parts, count);
        return;
    }
    normalize(gpu, input, gpu->rows);
    for (int next = 0; next < count;) {
        const Matrix run = take_run(parts, count, &next);
        gpu_multiply(gpu,
                     (Product){output, run.type, width, gpu->workspace.normed, run, gpu->rows});
        output += run.rows;
    }
}

static void project(Gpu *gpu, const NormInput *input, const Matrix *parts, int count, int width) {
    project_to(gpu, gpu->workspace.scratch, input, parts, count, width);
}

void gpu_embed(Backend *backend, const EmbedOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    const Collective *collective = limits->collective;
    if (!can_multiply(gpu, &op->table))
        return;
    const EmbedArgs args = {
        .type = limits->type,
        .residual = op->residual,
        .table = op->table.data,
        .rows = gpu->workspace.rows,
        .count = gpu->rows,
        .hidden = limits->hidden,
        .first_id = collective->rank * limits->vocab_shard,
        .ids = limits->vocab_shard,
    };
    if (any_quantized(&op->table, 1))
        launch_packed_embed(&gpu->queue, &(PackedEmbedArgs){packed_of(&op->table), args});
    else
        launch_embed(&gpu->queue, &args);
    // All ranks but one add zeros, so the order does not matter.
    if (collective->ranks > 1)
        collective->sum(collective, op->residual, (size_t)gpu->rows * limits->hidden, DTYPE_F32);
}

// The queries come first in their room. Then come the gates, and then the bias's queries.
static uint16_t *query_plane(const Gpu *gpu, const void *queries, int plane) {
    const Heads *heads = &gpu->limits.heads;
    return (uint16_t *)queries + (size_t)plane * gpu->rows * heads->query * heads->size;
}

static uint16_t *gates_of(const Gpu *gpu, const void *queries) {
    return gpu->limits.heads.gated ? query_plane(gpu, queries, 1) : NULL;
}

// NULL unless the cache's keys lack a bias. One that does not rotate changes no weight.
static uint16_t *bias_queries_of(const Gpu *gpu, const AttentionInputOp *op) {
    const Heads *heads = &gpu->limits.heads;
    if (gpu->limits.kv_type == KV_FLOATS || !bias_left_out(op) || heads->unrotated == heads->size)
        return NULL;
    return query_plane(gpu, op->queries, 1 + heads->gated);
}

static RotateArgs rotation_of(const Gpu *gpu, const AttentionInputOp *op) {
    const Limits *limits = &gpu->limits;
    const bool coded = limits->kv_type != KV_FLOATS;
    uint16_t *bias_queries = bias_queries_of(gpu, op);
    return (RotateArgs){
        .type = limits->type,
        .output = {op->queries, op->cache, gpu->workspace.rows, op->rope, limits->heads,
                   gpu->workspace.slots.block_shift},
        .fused = gpu->workspace.scratch,
        .biases = {op->query.bias, coded && bias_left_out(op) ? NULL : op->key.bias,
                   coded ? NULL : op->value.bias},
        .query_norm = op->query_norm,
        .key_norm = op->key_norm,
        .count = gpu->rows,
        .gates = gates_of(gpu, op->queries),
        .kv_type = limits->kv_type,
        .key_scales = op->key_scales,
        .value_scales = op->value_scales,
        .key_bias = bias_queries ? op->key.bias : NULL,
        .bias_queries = bias_queries,
    };
}

void gpu_attention_input(Backend *backend, const AttentionInputOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    const Matrix parts[] = {op->query.matrix, op->key.matrix, op->value.matrix};
    for (int i = 0; i < 3; i++)
        if (!can_multiply(gpu, &parts[i]))
            return;
    const NormInput input = {.residual = op->residual, .norm = op->norm, .hidden = limits->hidden};
    const Heads *heads = &limits->heads;
    const int width = fused_head_width(heads);
    if (width == 0) // there were more ranks than heads
        return;
    const RotateArgs rotate = rotation_of(gpu, op);
    if (!is_skinny(gpu, gpu->rows, parts, 3, limits->type, false)) {
        project(gpu, &input, parts, 3, width);
        launch_rotate(&gpu->queue, &rotate);
        return;
    }

    // No block of the skinny kernel has a whole head, so it finishes only the plainest.
    const bool rotates = !op->query_norm.weight && !op->key_norm.weight && !heads->gated &&
                         heads->unrotated == 0 && limits->kv_type == KV_FLOATS;
    SkinnyArgs args = {
        .kind = rotates ? SKINNY_ROTATE : SKINNY_HEADS,
        .count = gpu->rows,
        .cols = limits->hidden,
        .normed = input,
        .weights = {parts[0].data, parts[1].data, parts[2].data},
        .output = gpu->workspace.scratch,
        .width = width,
        .heads = rotate.output,
    };
    args.heads.heads.query *= 1 + heads->gated; // to that kernel, gates are further heads
    if (rotates)
        memcpy(args.biases, rotate.biases, sizeof args.biases);
    multiply_skinny(gpu, args, parts, 3);
    if (!rotates)
        launch_rotate(&gpu->queue, &rotate);
}

void gpu_attention(Backend *backend, const AttentionOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Tiling *tiling = &gpu->tiling;
    const bool coded = gpu->limits.kv_type != KV_FLOATS;
    const AttentionArgs args = {
        .type = gpu->limits.type,
        .output = op->output,
        .queries = op->queries,
        .cache = op->cache,
        .tiling = (DeviceTiling *)gpu->workspace.packet,
        .slots = gpu->workspace.slots,
        .heads = tiling->heads,
        .records = gpu->workspace.records,
        .totals = gpu->workspace.scratch,
        .deterministic = gpu->options.deterministic,
        .scale = op->scale,
        .window = op->window > 0 ? op->window : INT_MAX,
        .gates = gates_of(gpu, op->queries),
        .kv_type = gpu->limits.kv_type,
        .value_bias = coded ? op->input->value.bias : NULL,
        .bias_queries = bias_queries_of(gpu, op->input),
        .rope = coded ? op->input->rope : NULL,
        .rotated = tiling->heads.size - tiling->heads.unrotated,
    };
    if (sparse_attend(gpu, &args, op->selection))
        return;
    for (TileKind kind = 0; kind < TILE_KINDS; kind++) {
        if (tiling->piece_counts[kind] == 0)
            continue;
        const int pieces = gpu->capturing ? tiling_usual_pieces(tiling, kind, gpu->rows)
                                          : tiling->piece_counts[kind];
        if (kind == TILE_NARROW && tiling->streams)
            launch_streamed_attention(&gpu->queue, &args, pieces * tiling->heads.kv);
        else if (tiling->warpgroups[kind])
            launch_hopper_attention(&gpu->queue, &args, kind, pieces * tiling->heads.kv);
        else
            launch_attention(&gpu->queue, &args, kind, pieces * tiling->heads.kv);
    }
    if (tiling->merge_count > 0)
        launch_merge(&gpu->queue, &args);
}

void gpu_gated_input(Backend *backend, const GatedInputOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    const Matrix parts[] = {op->gate.matrix, op->up.matrix};
    const int width = parts[0].rows;
    if (!can_multiply(gpu, &parts[0]) || !can_multiply(gpu, &parts[1]) || width == 0)
        return;
    const NormInput input = {.residual = op->residual, .norm = op->norm, .hidden = limits->hidden};
    if (is_skinny(gpu, gpu->rows, parts, 2, limits->type, false)) {
        const SkinnyArgs args = {
            .kind = SKINNY_GATE,
            .count = gpu->rows,
            .cols = limits->hidden,
            .normed = input,
            .weights = {parts[0].data, parts[1].data},
            .biases = {op->gate.bias, op->up.bias},
            .output = op->output,
            .width = width,
            .limit = op->limit,
        };
        multiply_skinny(gpu, args, parts, 2);
        return;
    }
    project(gpu, &input, parts, 2, 2 * width);
    const ActivateArgs activation = {limits->type,  op->output,  gpu->workspace.scratch,
                                     op->gate.bias, op->up.bias, gpu->rows,
                                     width,         op->limit};
    // The next product will likely want FP8 too, and only it knows with which scales.
    if (parts[0].encoding.codes == CODES_E4M3)
        gpu->put_off = activation;
    else
        launch_activate(&gpu->queue, &activation);
}

// Takes what one launch can have, from part *next on: three quantized parts, or runs of floats.
static int take_three(Matrix taken[3], const ProjectInputOp *op, int *next) {
    const bool coded = any_quantized(&op->parts[*next], 1);
    int end = *next, count = 0;
    while (end < op->count && any_quantized(&op->parts[end], 1) == coded)
        end++;
    while (count < 3 && *next < end)
        taken[count++] = coded ? op->parts[(*next)++] : take_run(op->parts, end, next);
    return count;
}

void gpu_project_input(Backend *backend, const ProjectInputOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    const NormInput input = {.residual = op->residual, .norm = op->norm, .hidden = limits->hidden};
    int width = op->spare;
    for (int i = 0; i < op->count; width += op->parts[i++].rows)
        if (!can_multiply(gpu, &op->parts[i]))
            return;
    uint16_t *output = op->output;
    for (int next = 0; width > 0 && next < op->count;) {
        Matrix parts[3] = {0};
        const int count = take_three(parts, op, &next);
        // To the skinny kernel, they are queries, keys and values with heads of 16.
        const SkinnyArgs args = {
            .kind = SKINNY_HEADS,
            .count = gpu->rows,
            .cols = limits->hidden,
            .normed = input,
            .weights = {parts[0].data, parts[1].data, parts[2].data},
            .output = output,
            .width = width,
            .heads.heads = {.query = parts[0].rows / 16, .kv = parts[1].rows / 16, .size = 16},
            .outputs = parts[0].rows + parts[1].rows + parts[2].rows,
        };
        if (is_skinny(gpu, gpu->rows, parts, count, limits->type, false))
            multiply_skinny(gpu, args, parts, count);
        else
            project_to(gpu, output, &input, parts, count, width);
        output += args.outputs;
    }
}

void gpu_multiply_rows(Gpu *gpu, void *output, int width, const void *input, const Matrix *matrix) {
    if (!can_multiply(gpu, matrix))
        return;
    const DType type = gpu->limits.type;
    const SkinnyArgs args = {
        .kind = SKINNY_HEADS,
        .count = gpu->rows,
        .cols = matrix->cols,
        .input = input,
        .weights = {matrix->data},
        .output = output,
        .width = width,
        .heads.heads = {.query = matrix->rows / 16, .size = 16},
        .outputs = matrix->rows,
    };
    if (is_skinny(gpu, gpu->rows, matrix, 1, type, false))
        multiply_skinny(gpu, args, matrix, 1);
    else if (any_quantized(matrix, 1))
        quantized_multiply(gpu, (Product){output, type, width, .count = gpu->rows},
                           &(Source){input}, matrix, 1);
    else
        gpu_multiply(gpu, (Product){output, type, width, input, *matrix, gpu->rows});
}

void gpu_multiply_to_floats(Gpu *gpu, float *output, const void *input, const Matrix *matrix) {
    if (!can_multiply(gpu, matrix))
        return;
    const SkinnyArgs args = {
        .kind = SKINNY_STORE,
        .count = gpu->rows,
        .cols = matrix->cols,
        .input = input,
        .weights = {matrix->data},
        .output = output,
        .width = matrix->rows,
    };
    if (is_skinny(gpu, gpu->rows, matrix, 1, DTYPE_F32, false))
        multiply_skinny(gpu, args, matrix, 1);
    else if (any_quantized(matrix, 1))
        quantized_multiply(gpu, (Product){output, DTYPE_F32, matrix->rows, .count = gpu->rows},
                           &(Source){input}, matrix, 1);
    else
        gpu_multiply(gpu, (Product){output, DTYPE_F32, matrix->rows, input, *matrix, gpu->rows});
}

void gpu_sum_over_ranks(Gpu *gpu, float *values, size_t count) {
    const Collective *collective = gpu->limits.collective;
    if (!sums_integers(gpu)) {
        collective->sum(collective, values, count, DTYPE_F32);
        return;
    }
    launch_fixed(&gpu->queue, &(FixedArgs){values, gpu->workspace.scratch, count, true});
    collective->sum(collective, gpu->workspace.scratch, count, DTYPE_I64);
    launch_fixed(&gpu->queue, &(FixedArgs){values, gpu->workspace.scratch, count, false});
}

// Runs an activation that was put off, unless the product can take it in.
static Source take_source(Gpu *gpu, const void *input, bool takes_activation) {
    const ActivateArgs activation = gpu->put_off;
    gpu->put_off.fused = NULL;
    if (activation.fused && activation.output == input && takes_activation)
        return (Source){.activation = activation};
    if (activation.fused)
        launch_activate(&gpu->queue, &activation);
    return (Source){input};
}

void gpu_project_own(Gpu *gpu, const ProjectAddOp *op, bool adds) {
    Queue *queue = &gpu->queue;
    const Matrix *matrix = &op->linear.matrix;
    if (!can_multiply(gpu, matrix))
        return;
    const float *bias = adds ? op->linear.bias : NULL;
    const size_t values = (size_t)gpu->rows * matrix->rows;
    const bool skinny = matrix->cols > 0 && is_skinny(gpu, gpu->rows, matrix, 1, DTYPE_F32, adds);
    const Source source = take_source(gpu, op->input, !skinny && any_quantized(matrix, 1));

    if (matrix->cols == 0) { // there were more ranks than leaves
        if (!adds)
            queue_check(queue,
                        cudaMemsetAsync(op->residual, 0, values * sizeof(float), queue->stream),
                        "clearing the residual");
    } else if (skinny) {
        const SkinnyArgs args = {
            .kind = adds ? SKINNY_ADD : SKINNY_STORE,
            .count = gpu->rows,
            .cols = matrix->cols,
            .input = op->input,
            .weights = {matrix->data},
            .output = op->residual,
            .width = matrix->rows,
        };
        multiply_skinny(gpu, args, matrix, 1);
    } else if (any_quantized(matrix, 1)) {
        quantized_multiply(
            gpu, (Product){op->residual, DTYPE_F32, matrix->rows, .count = gpu->rows, .add = adds},
            &source, matrix, 1);
    } else {
        gpu_multiply(gpu, (Product){op->residual, DTYPE_F32, matrix->rows, op->input, *matrix,
                                    gpu->rows, adds});
    }
    if (bias)
        launch_bias(queue, &(BiasArgs){op->residual, bias, gpu->rows, matrix->rows});
}

// Rank 0 adds its product and the bias to its residual, and the others overwrite theirs. The sum
// of them all, in place, is then the new residual.
void gpu_project_add(Backend *backend, const ProjectAddOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Collective *collective = gpu->limits.collective;
    if (!can_multiply(gpu, &op->linear.matrix))
        return;
    gpu_project_own(gpu, op, collective->rank == 0);
    if (collective->ranks > 1)
        gpu_sum_over_ranks(gpu, op->residual, (size_t)gpu->rows * op->linear.matrix.rows);
}

void gpu_head(Backend *backend, const HeadOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    const Collective *collective = limits->collective;
    if (!can_multiply(gpu, &op->matrix) || op->count == 0)
        return;
    const int shard = limits->vocab_shard;
    const size_t values = (size_t)op->count * shard;
    // Padding rows may run on into the next rank's share, which the gather then overwrites.
    const bool skinny = is_skinny(gpu, op->count, &op->matrix, 1, DTYPE_F32, false);
    const int padded = skinny ? op->count : library_rows(gpu, op->count);
    const bool direct = collective->ranks == 1 && padded == op->count;
    float *shards = direct ? op->logits : gpu->workspace.scratch;
    float *own = shards + collective->rank * values;
    const NormInput input = {op->residual, gpu->picks + op->first, op->norm, limits->hidden};

    if (skinny) {
        const SkinnyArgs args = {
            .kind = SKINNY_STORE,
            .count = op->count,
            .cols = limits->hidden,
            .normed = input,
            .weights = {op->matrix.data},
            .output = own,
            .width = shard,
        };
        multiply_skinny(gpu, args, &op->matrix, 1);
    } else if (any_quantized(&op->matrix, 1)) {
        quantized_multiply(gpu, (Product){own, DTYPE_F32, shard, .count = op->count},
                           &(Source){.normed = input}, &op->matrix, 1);
    } else {
        normalize(gpu, &input, op->count);
        gpu_multiply(gpu, (Product){own, DTYPE_F32, shard, gpu->workspace.normed, op->matrix,
                                    padded, false});
    }
    if (collective->ranks > 1)
        collective->gather(collective, shards, values);
    if (!direct)
        launch_interleave(&gpu->queue, &(InterleaveArgs){op->logits, shards, op->count,
                                                         collective->ranks, shard});
}
