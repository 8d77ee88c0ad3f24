#include "tests/ops/mixture.h"

#include "tests/ops/random.h"

#define MUST(call) ((call) ? (void)0 : test_fail("%s: %s", #call, err.message))

enum { INPUT = 1, NORM, SHARED_GATE, ROUTER, BIAS, WEIGHTS, BOTTLENECK = 5000 }; // seeds

static float seeded(int seed, int row, int col) {
    return random_value(seed, (uint64_t)row * 65536 + col);
}

float blend_input(int row, int col) {
    return row == POISONED_ROW && col == 3 ? INFINITY : seeded(INPUT, row, col);
}

float blend_norm_weight(int col) {
    return 1 + 0.1F * seeded(NORM, 0, col);
}

float blend_shared_gate(const Blend *blend, int col) {
    return seeded(SHARED_GATE, 0, col) / sqrtf(blend->hidden);
}

float blend_router_weight(const Blend *blend, int expert, int col) {
    return rounded_to(blend->type, seeded(ROUTER, blend->ties ? expert / 2 : expert, col) /
                                       sqrtf(blend->hidden));
}

float blend_choice_bias(const Blend *blend, int expert) {
    if (blend->scoring != SCORES_SIGMOID)
        return 0;
    return blend->crowded && expert < blend->per_token ? 4 : 0.1F * seeded(BIAS, 0, expert);
}

static int seed_of(int expert, Part part) {
    return WEIGHTS + expert * PART_COUNT + (int)part;
}

static Matrix matrix_in(const Blend *blend, const char *format, int rows, int cols) {
    Matrix matrix = {.rows = rows,
                     .cols = cols,
                     .encoding = *encoding_named(format ?: blend->format ?: "16-bit")};
    const CodeKind codes = matrix.encoding.codes;
    matrix.type = !codes ? blend->type : codes == CODES_E4M3 ? DTYPE_F8_E4M3 : DTYPE_U8;
    matrix.whole_cols = cols;
    return matrix;
}

static Matrix whole_matrix(const Blend *blend, int expert, Part part) {
    const bool shared = expert == blend->experts;
    const int width = shared ? blend->shared_width : blend->width;
    const char *format = shared ? blend->shared_format : NULL;
    format = format ?: part == PART_DOWN ? blend->down_format : NULL;
    const int channels = blend_channels(blend, expert);
    return part == PART_DOWN ? matrix_in(blend, format, channels, width)
                             : matrix_in(blend, format, width, channels);
}

static Matrix bottleneck_matrix(const Blend *blend, bool widening) {
    return widening ? matrix_in(blend, NULL, blend->hidden, blend->bottleneck)
                    : matrix_in(blend, NULL, blend->bottleneck, blend->hidden);
}

static double weight_of(const Matrix *matrix, int seed, int row, int col) {
    if (matrix->encoding.codes)
        return coded_weight(matrix, seed, row, col);
    return rounded_to(matrix->type, seeded(seed, row, col) / sqrtf(matrix->whole_cols));
}

static void list_weights(double *out, Matrix matrix, int seed) {
    for (int row = 0; row < matrix.rows; row++)
        for (int col = 0; col < matrix.cols; col++)
            *out++ = weight_of(&matrix, seed, row, col);
}

void blend_weights(double *out, const Blend *blend, int expert, Part part) {
    list_weights(out, whole_matrix(blend, expert, part), seed_of(expert, part));
}

void blend_bottleneck_weights(double *out, const Blend *blend, bool widening) {
    list_weights(out, bottleneck_matrix(blend, widening), BOTTLENECK + widening);
}

static void write_floats(Rig *rig, const Matrix *matrix, const float *values, int rows) {
    const Patch patch = {0, rows, 0, matrix->cols, values, DTYPE_F32, matrix->cols * sizeof(float)};
    Error err;
    MUST(rig->ops->write_patch(rig->backend, matrix, &patch, &err));
}

static void write_matrix(Rig *rig, const Matrix *matrix, int seed) {
    if (matrix->encoding.codes) {
        coded_write(rig, matrix, seed);
        return;
    }
    float *values = NEW_ARRAY(float, (size_t)matrix->rows * matrix->cols);
    for (int i = 0; i < matrix->rows * matrix->cols; i++)
        values[i] = weight_of(matrix, seed, matrix->first_row + i / matrix->cols,
                              matrix->first_col + i % matrix->cols);
    write_floats(rig, matrix, values, matrix->rows);
    free(values);
}

static size_t bytes_of_plane(const Rig *rig, const Matrix *matrix, Plane plane) {
    if (!matrix->encoding.codes)
        return plane == PLANE_CODES
                   ? rig->ops->matrix_bytes(rig->backend, matrix->type, matrix->rows, matrix->cols)
                   : 0;
    return !encoding_has(&matrix->encoding, plane) ? 0
           : plane == PLANE_GROUPS                 ? matrix->cols * sizeof(int32_t)
           : plane == PLANE_INPUT_SCALE            ? sizeof(float)
                                        : rig->ops->plane_bytes(rig->backend, matrix, plane);
}

// Between the matrices of a stack lies NaN.
static MatrixStack make_stack(Rig *rig, Matrix shape, int count, int leaf) {
    Error err;
    if (shape.encoding.codes)
        MUST(rig->ops->admit(rig->backend, &shape, leaf, &err));
    MatrixStack stack = {shape};
    for (Plane plane = 0; plane < PLANE_COUNT; plane++) {
        const size_t bytes = bytes_of_plane(rig, &shape, plane);
        if (bytes == 0)
            continue;
        stack.strides[plane] = ROUND_UP(bytes, ENTRY_ALIGNMENT) + ENTRY_ALIGNMENT;
        char *data = rig_alloc(rig, count * stack.strides[plane]);
        for (int i = 0; i < count; i++)
            rig_fill(rig, data + i * stack.strides[plane], 0, bytes);
        if (plane == PLANE_CODES)
            stack.first.data = data;
        if (shape.encoding.codes)
            stack.first.planes[plane] = data;
    }
    return stack;
}

static void clone_first(Rig *rig, const MatrixStack *stack, int count) {
    for (Plane plane = 0; plane < PLANE_COUNT; plane++) {
        const size_t bytes = bytes_of_plane(rig, &stack->first, plane);
        char *first = plane == PLANE_CODES ? stack->first.data : stack->first.planes[plane];
        if (bytes == 0)
            continue;
        void *host = xcalloc(bytes, 1);
        Error err;
        MUST(rig->ops->download(rig->backend, host, first, bytes, &err));
        for (int i = 1; i < count; i++)
            MUST(rig->ops->upload(rig->backend, first + i * stack->strides[plane], host, bytes,
                                  &err));
        free(host);
    }
}

typedef struct {
    int first, count;
} Run;

// A rank's part of `total` things, in whole units. The first ranks may get nothing.
static Run share_of(int total, int unit, const Collective *collective) {
    const int units = CEIL_DIV(total, unit);
    const int first = collective->rank * units / collective->ranks * unit;
    const int end = (collective->rank + 1) * units / collective->ranks * unit;
    return (Run){first, MAX(MIN(end, total) - first, 0)};
}

static Experts make_experts(const Blender *blender, Run ids, Run inner) {
    const Blend *blend = &blender->blend;
    if (ids.count == 0 || inner.count == 0)
        return (Experts){0};
    Experts experts = {ids.first == blend->experts ? 0 : ids.first, ids.count, .leaf = blend->leaf};
    MatrixStack *const stacks[] = {&experts.gate, &experts.up, &experts.down};
    for (Part part = blend->ungated ? PART_UP : PART_GATE; part < PART_COUNT; part++) {
        Matrix shape = whole_matrix(blend, ids.first, part);
        *(part == PART_DOWN ? &shape.first_col : &shape.first_row) = inner.first;
        *(part == PART_DOWN ? &shape.cols : &shape.rows) = inner.count;
        *stacks[part] =
            make_stack(blender->rig, shape, ids.count, part == PART_DOWN ? blend->leaf : 0);
        for (int i = 0; i < (blend->cloned ? 1 : ids.count); i++) {
            const Matrix matrix = stacked_matrix(stacks[part], i);
            write_matrix(blender->rig, &matrix, seed_of(ids.first + i, part));
        }
        if (blend->cloned)
            clone_first(blender->rig, stacks[part], ids.count);
    }
    return experts;
}

static float norm_weight_of(const Blend *blend, int col) {
    (void)blend;
    return blend_norm_weight(col);
}

static const float *make_vector(const Blender *blender, float (*value)(const Blend *, int),
                                int count) {
    float *data = rig_alloc(blender->rig, count * sizeof *data), *values = NEW_ARRAY(float, count);
    for (int i = 0; i < count; i++)
        values[i] = value(&blender->blend, i);
    rig_put(blender->rig, data, DTYPE_F32, values, count);
    free(values);
    return data;
}

static Router make_router(const Blender *blender) {
    const Blend *blend = &blender->blend;
    const bool sigmoid = blend->scoring == SCORES_SIGMOID;
    const Matrix shape = {NULL, blend->type, ROUND_UP(blend->experts, 16), blend->hidden};
    const Router router = {
        make_stack(blender->rig, shape, 1, 0).first,
        blend->scoring,
        sigmoid ? make_vector(blender, blend_choice_bias, blend->experts) : NULL,
        MAX(blend->groups, 1),
        MAX(blend->top_groups, 1),
        blend->renormalizes,
        sigmoid ? BLEND_SIGMOID_SCALE : 1,
    };
    float *values = NEW_ARRAY(float, (size_t)blend->experts * blend->hidden);
    for (int i = 0; i < blend->experts * blend->hidden; i++)
        values[i] = blend_router_weight(blend, i / blend->hidden, i % blend->hidden);
    write_floats(blender->rig, &router.matrix, values, blend->experts);
    free(values);
    return router;
}

static Bottleneck make_bottleneck(const Blender *blender) {
    const Blend *blend = &blender->blend;
    Matrix matrices[2];
    for (int i = 0; i < 2; i++) {
        matrices[i] = make_stack(blender->rig, bottleneck_matrix(blend, i), 1, 0).first;
        write_matrix(blender->rig, &matrices[i], BOTTLENECK + i);
    }
    const size_t bytes = sizeof(float) * blend->max_rows * blend->bottleneck;
    return (Bottleneck){matrices[0], matrices[1], rig_alloc(blender->rig, bytes),
                        rig_alloc(blender->rig, bytes)};
}

Blender *blender_open(Backend *backend, const Blend *blend, const Collective *collective) {
    static const Collective alone = {0, 1};
    collective = collective ?: &alone;
    const Run ids = share_of(blend->experts, 1, blend->dealt ? collective : &alone);
    const Run inner = share_of(blend->width, blend->leaf, blend->dealt ? &alone : collective);
    const Run shared = share_of(blend->shared_width, blend->leaf, collective);
    const Limits limits = {
        .type = blend->type,
        .max_rows = blend->max_rows,
        .max_slots = 1,
        .max_length = blend->max_rows,
        .block_size = 256,
        .max_logit_rows = 1,
        .max_top = 1,
        .hidden = blend->hidden,
        .intermediate = shared.count,
        .vocab = 16,
        .sampled_vocab = 16,
        .vocab_shard = 16,
        .heads = {1, 1, 1, 0, 64},
        .collective = collective,
        .mixture = {blend->experts ? BLEND_LAYERS : 0, blend->experts, blend->per_token,
                    inner.count, .has_unrouted = !blend->experts},
    };
    Blender *blender = NEW(Blender);
    *blender = (Blender){*blend, NEW(Rig)};
    *blender->rig = (Rig){backend, backend->ops, limits};
    Error err;
    MUST(backend->ops->configure(backend, &limits, &err));
    ExpertsOp *op = &blender->op;
    op->residual = rig_alloc(blender->rig, sizeof(float) * blend->max_rows * blend->hidden);
    op->norm = (Norm){make_vector(blender, norm_weight_of, blend->hidden), BLEND_EPSILON};
    op->gated = !blend->ungated;
    op->limit = blend->limit;
    op->layer = blend->experts ? BLEND_LAYER : -1;
    if (blend->experts)
        op->router = make_router(blender);
    if (blend->bottleneck)
        op->bottleneck = make_bottleneck(blender);
    op->routed = make_experts(blender, ids, inner);
    op->shared = make_experts(blender, (Run){blend->experts, 1}, shared);
    if (blend->shared_gate)
        op->shared_gate = make_vector(blender, blend_shared_gate, blend->hidden);
    coded_attach(blender->rig);
    return blender;
}

void blender_close(Blender *blender) {
    rig_close(blender->rig);
    free(blender);
}

static void trunk(void *context) {
    const Blender *blender = context;
    blender->rig->ops->experts(blender->rig->backend, &blender->op);
}

void blender_step(Blender *blender, int first, int rows, float *out, uint16_t *chosen) {
    Rig *rig = blender->rig;
    const int hidden = blender->blend.hidden;
    const size_t count = (size_t)rows * hidden, per_token = blender->blend.per_token;
    for (int i = 0; i < rows * hidden; i++)
        out[i] = blend_input(first + i / hidden, i % hidden);
    rig_fill(rig, blender->op.residual, 0xff, sizeof(float) * blender->blend.max_rows * hidden);
    rig_put(rig, blender->op.residual, DTYPE_F32, out, count);
    Plan *plan = plan_new(&rig->limits, CEIL_DIV(rows, rig->limits.block_size));
    plan_span(plan, 0, rows);
    Batch batch = *plan_batch(plan);
    batch.reports_experts = chosen && per_token > 0;
    rig->ops->begin_step(rig->backend, &batch);
    rig->ops->forward(rig->backend, trunk, blender);
    rig_end_step(rig);
    const Results *results = rig_wait(rig);
    for (int row = 0; chosen && per_token > 0 && row < rows; row++)
        memcpy(chosen + row * per_token,
               results->experts + (row * BLEND_LAYERS + BLEND_LAYER) * per_token,
               per_token * sizeof *chosen);
    rig_get(rig, out, blender->op.residual, DTYPE_F32, count);
    plan_free(plan);
}
