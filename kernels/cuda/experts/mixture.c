// A mixture of experts as launches: the router's product, the choices, the products up and down,
// and the weighted sum. Their grids depend on the row count alone, so a graph can replay them.
#include "kernels/cuda/experts/mixture.h"

#include "kernels/cuda/quantized/quantized.h"
#include "kernels/recurrence.h"

// The parts of the scratch.
typedef struct {
    float *logits, *weights, *shared_weights;
    int32_t *lists;
    uint16_t *inner[FAMILIES], *outputs[FAMILIES];
    size_t bytes;
} Scratch;

static Scratch lay_out(const Limits *limits, void *base) {
    const Mixture *mixture = &limits->mixture;
    const size_t rows = limits->max_rows, uses = rows * mixture->per_token;
    Carving carving = {.base = base};
    Scratch scratch;
    scratch.logits = carve(&carving, rows * ROUND_UP((size_t)mixture->experts, 16), sizeof(float));
    scratch.weights = carve(&carving, uses, sizeof(float));
    scratch.shared_weights = carve(&carving, rows, sizeof(float));
    scratch.lists = carve(&carving, rows * mixture->experts, sizeof(int32_t));
    scratch.inner[SHARED] = carve(&carving, rows * limits->intermediate, sizeof(uint16_t));
    scratch.inner[ROUTED] = carve(&carving, uses * mixture->width, sizeof(uint16_t));
    scratch.outputs[SHARED] = carve(&carving, rows * limits->hidden, sizeof(uint16_t));
    scratch.outputs[ROUTED] = carve(&carving, uses * limits->hidden, sizeof(uint16_t));
    scratch.bytes = carving.used;
    return scratch;
}

size_t mixture_scratch_bytes(const Limits *limits) {
    return lay_out(limits, NULL).bytes;
}

// False after any fault, this one included.
static bool has_kernel(Gpu *gpu, const Matrix *matrix) {
    if (queue_failed(&gpu->queue))
        return false;
    return any_quantized(matrix, 1) || matrix->type == gpu->limits.type ||
           FAIL(&gpu->queue.fault, CODE_UNIMPLEMENTED, "CUDA needs experts of %s, not of %s",
                dtype_name(gpu->limits.type), dtype_name(matrix->type));
}

static bool has_kernels(Gpu *gpu, const Experts *experts, bool gated) {
    return experts->count == 0 ||
           ((!gated || has_kernel(gpu, &experts->gate.first)) &&
            has_kernel(gpu, &experts->up.first) && has_kernel(gpu, &experts->down.first));
}

// As for the head. Returns whether it left the normalized rows in the workspace.
static bool find_logits(Gpu *gpu, float *logits, const NormInput *input, const Matrix *router) {
    Queue *queue = &gpu->queue;
    const bool skinny =
        gpu->rows <= queue->variant.skinny_rows &&
        (!gpu->options.deterministic || gpu_sums_agree(gpu, router, DTYPE_F32, false));
    const bool fused = skinny && input->norm.weight && skinny_normalizes(gpu->rows, router->cols);
    uint16_t *normed = gpu->workspace.normed;
    if (!fused)
        launch_norm(queue, &(NormArgs){router->type, normed, *input, gpu->rows});
    const SkinnyArgs args = {
        .type = router->type,
        .kind = SKINNY_STORE,
        .count = gpu->rows,
        .cols = router->cols,
        .input = fused ? NULL : normed,
        .normed = *input,
        .weights = {router->data},
        .output = logits,
        .width = router->rows,
        .in_order = gpu->options.deterministic,
    };
    if (skinny)
        launch_skinny(queue, &args);
    else
        gpu_multiply(gpu, (Product){logits, DTYPE_F32, router->rows, normed, *router, gpu->rows});
    return !fused;
}

static void route(Gpu *gpu, const ExpertsOp *op, const Routes *routes, float *logits) {
    const Limits *limits = &gpu->limits;
    RouteArgs args = {
        .type = limits->type,
        .routes = *routes,
        .rows = gpu->workspace.rows,
        .input = {.residual = op->input ? op->input : op->residual,
                  .norm = op->norm,
                  .hidden = limits->hidden},
        .normed = gpu->workspace.normed,
        .normalizes = true,
        .shared_gate = op->shared_gate,
    };
    if (op->layer >= 0) {
        args.router = op->router;
        args.experts = limits->mixture.experts;
        args.logits = logits;
        args.report = gpu->workspace.chosen + (size_t)op->layer * routes->per_token;
        args.report_stride = limits->mixture.layers * routes->per_token;
        args.normalizes = !find_logits(gpu, logits, &args.input, &op->router.matrix);
    }
    launch_route(&gpu->queue, &args);
}

static PackedStack packed_stack(const MatrixStack *stack) {
    const Matrix *first = &stack->first;
    PackedStack packed = {{.rows = first->rows,
                           .cols = first->cols,
                           .codes = first->data,
                           .strip_bytes = STRIP_ROWS * first->cols * (int)sizeof(uint16_t)}};
    if (any_quantized(first, 1))
        packed.first = packed_of(first);
    memcpy(packed.strides, stack->strides, sizeof packed.strides);
    return packed;
}

// Whether their chunks look the same in shared memory.
static bool laid_out_alike(const Packed *a, const Packed *b) {
    for (Plane plane = PLANE_SCALES; plane <= PLANE_ZEROS; plane++)
        if (a->sides[plane].width != b->sides[plane].width)
            return false;
    return a->streams == b->streams && a->scattered == b->scattered &&
           memcmp(&a->encoding, &b->encoding, sizeof a->encoding) == 0;
}

static WeightKind kind_of(const Family *family) {
    const Packed *first = &family->halves[0].first;
    if (!laid_out_alike(first, &family->halves[1].first))
        return WEIGHTS_ANY;
    return first->encoding.codes == CODES_NONE   ? WEIGHTS_FLOATS
           : first->streams && !first->scattered ? WEIGHTS_CHUNKS
                                                 : WEIGHTS_ANY;
}

// One launch for both families where they are laid out alike, and else one for each.
static void multiply(Gpu *gpu, GroupedArgs *args, const Family families[FAMILIES]) {
    const Family *shared = &families[SHARED], *routed = &families[ROUTED];
    const bool together = shared->input && routed->input && kind_of(shared) == kind_of(routed) &&
                          laid_out_alike(&shared->halves->first, &routed->halves->first);
    for (int i = 0; i < (together ? 1 : FAMILIES); i++) {
        if (!families[i].input)
            continue;
        memcpy(args->families, families, sizeof args->families);
        if (!together)
            args->families[1 - i].input = NULL;
        args->kind = kind_of(&families[i]);
        if (gpu->queue.variant.wgmma_prefill)
            launch_hopper_grouped(&gpu->queue, args);
        else
            launch_grouped(&gpu->queue, args);
        args->number++;
    }
}

static void run_experts(Gpu *gpu, const ExpertsOp *op, const Routes *routes,
                        const Scratch *scratch) {
    const Experts *const shares[FAMILIES] = {[SHARED] = &op->shared, [ROUTED] = &op->routed};
    Family ups[FAMILIES] = {0}, downs[FAMILIES] = {0};
    for (int i = 0; i < FAMILIES; i++) {
        if (shares[i]->count == 0)
            continue;
        const PackedStack up = packed_stack(&shares[i]->up), down = packed_stack(&shares[i]->down);
        const uint16_t *narrowed = i == ROUTED ? op->bottleneck.inputs : NULL;
        ups[i] = (Family){{op->gated ? packed_stack(&shares[i]->gate) : up, up},
                          narrowed ? narrowed : gpu->workspace.normed,
                          scratch->inner[i],
                          i == ROUTED ? routes->per_token : 1};
        downs[i] = (Family){{down, down}, scratch->inner[i], scratch->outputs[i], 1};
    }
    GroupedArgs args = {
        .type = gpu->limits.type,
        .finish = op->gated ? FINISH_GATE : FINISH_SQUARE,
        .limit = op->limit,
        .routes = *routes,
        .usual_uses = routes->count * routes->per_token / MAX(gpu->limits.mixture.experts, 1),
    };
    multiply(gpu, &args, ups);
    args.finish = FINISH_STORE;
    args.early_routes = true;
    multiply(gpu, &args, downs);
}

// As in project_add, rank 0 adds to its residual, and the others overwrite theirs. Each widens its
// own part of a bottleneck's sum, so that one sum across the ranks still ends the layer.
static void combine(Gpu *gpu, const ExpertsOp *op, const Routes *routes, const Scratch *scratch) {
    const Bottleneck *neck = &op->bottleneck;
    CombineArgs args = {
        .type = gpu->limits.type,
        .routes = *routes,
        .residual = op->residual,
        .adds = gpu->limits.collective->rank == 0,
        .outputs = scratch->outputs[ROUTED],
        .shared_outputs = op->shared.count > 0 ? scratch->outputs[SHARED] : NULL,
        .hidden = gpu->limits.hidden,
    };
    if (neck->inputs) {
        launch_combine(&gpu->queue,
                       &(CombineArgs){args.type, *routes, .outputs = args.outputs,
                                      .hidden = neck->widening.cols, .rounded = neck->outputs});
        args.routes.per_token = 0;
    }
    launch_combine(&gpu->queue, &args);
    if (neck->inputs)
        gpu_project_own(gpu, &(ProjectAddOp){op->residual, neck->outputs, {neck->widening}}, true);
}

void gpu_experts(Backend *backend, const ExpertsOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    if (!has_kernels(gpu, &op->routed, op->gated) || !has_kernels(gpu, &op->shared, op->gated) ||
        (op->layer >= 0 && !has_kernel(gpu, &op->router.matrix)))
        return;
    const Scratch scratch = lay_out(limits, gpu->workspace.scratch);
    const Routes routes = {
        .counters = gpu->workspace.counters,
        .lists = scratch.lists,
        .weights = scratch.weights,
        .shared_weights = op->shared_gate ? scratch.shared_weights : NULL,
        .count = gpu->rows,
        .per_token = op->layer < 0 ? 0 : limits->mixture.per_token,
        .first = op->routed.first,
        .held = op->routed.count,
    };
    const Bottleneck *neck = &op->bottleneck;
    const float *input = op->input ? op->input : op->residual;
    if (neck->inputs)
        gpu_project_input(backend,
                          &(ProjectInputOp){neck->inputs, input, op->norm, {neck->narrowing}, 1});
    route(gpu, op, &routes, scratch.logits);
    run_experts(gpu, op, &routes, &scratch);
    combine(gpu, op, &routes, &scratch);
    if (limits->collective->ranks > 1)
        gpu_sum_over_ranks(gpu, op->residual, (size_t)gpu->rows * limits->hidden);
}
