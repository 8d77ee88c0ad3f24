// A mixture of experts, which the ranks share by slices or by whole experts. An MLP with squared
// ReLU is its shared expert alone.
#include "kernels/experts.h"

#include "worker/layers/parts.h"

typedef enum { GATE, UP, DOWN, ROLES } Role;

// The first two of this rank's experts tell where all lie: the registry lays entries end to end.
typedef struct {
    Range own;
    int leaf;
    const Weight *first[ROLES], *second[ROLES]; // or NULL
} Stack;

typedef struct {
    Sublayer base;
    const Entry *norm, *choice_bias, *shared_gate;
    const Weight *router;               // NULL for an MLP
    const Weight *narrowing, *widening; // NULL without a bottleneck
    int layer;                          // as ExpertsOp has it
    bool gated;
    Stack routed, shared;
} ExpertLayer;

static MatrixStack matrices_of(const Stack *stack, Role role) {
    if (!stack->first[role])
        return (MatrixStack){0};
    MatrixStack matrices = {weight_matrix(stack->first[role])};
    const Matrix next = stack->second[role] ? weight_matrix(stack->second[role]) : matrices.first;
    for (Plane plane = 0; plane < PLANE_COUNT; plane++)
        matrices.strides[plane] =
            (uintptr_t)next.planes[plane] - (uintptr_t)matrices.first.planes[plane];
    return matrices;
}

static Experts experts_of(const Stack *stack) {
    return (Experts){stack->own.first,       stack->own.count,         matrices_of(stack, GATE),
                     matrices_of(stack, UP), matrices_of(stack, DOWN), stack->leaf};
}

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const ExpertLayer *self = (const ExpertLayer *)base;
    const MixtureConfig *mixture = &trunk->config->mixture;
    ExpertsOp op = {
        .residual = trunk->residual->data,
        .input = trunk->input->data,
        .norm = norm_of(trunk, self->norm),
        .gated = self->gated,
        .limit = trunk->config->swiglu_limit,
        .layer = self->layer,
        .routed = experts_of(&self->routed),
        .shared = experts_of(&self->shared),
        .shared_gate = floats_of(self->shared_gate),
    };
    if (self->router)
        op.router = (Router){
            .matrix = weight_matrix(self->router),
            .scoring = self->choice_bias ? SCORES_SIGMOID : SCORES_SOFTMAX,
            .choice_bias = floats_of(self->choice_bias),
            .groups = mixture->groups,
            .top_groups = mixture->top_groups,
            .renormalizes = mixture->renormalizes,
            .scale = mixture->scale,
        };
    if (self->narrowing)
        op.bottleneck = (Bottleneck){weight_matrix(self->narrowing), weight_matrix(self->widening),
                                     trunk->first->data, trunk->second->data};
    backend->ops->experts(backend, &op);
}

// A rank that holds nothing of an expert still declares it, and takes its tensors. It reads and
// writes `hidden` channels.
static void declare_expert(const Weight *weights[ROLES], Trunk *trunk, const char *expert,
                           const ExpertsStyle *style, int hidden, int width, Cut cut) {
    const char *const names[ROLES] = {style->gate, style->up, style->down};
    const int outputs = cut.own.count > 0 ? hidden : 0;
    for (Role role = style->gate ? GATE : UP; role < ROLES; role++) {
        char *name = xprintf("%s%s", expert, names[role]);
        weights[role] = role == DOWN
                            ? declare_matrix(trunk, &(Module){name, hidden, width, USE_LINEAR},
                                             (Share){{0, outputs}, cut.own, outputs, cut.leaf})
                            : declare_matrix(trunk, &(Module){name, width, hidden, USE_LINEAR},
                                             (Share){cut.own, {0, hidden}, cut.own.count});
        free(name);
    }
}

static Stack declare_shared(Trunk *trunk, const char *name, const ExpertsStyle *style, int width,
                            Cut cut) {
    Stack stack = {{0, 1}, cut.leaf};
    declare_expert(stack.first, trunk, name, style, trunk->config->hidden, width, cut);
    return cut.own.count > 0 ? stack : (Stack){.leaf = cut.leaf};
}

static void expect_alike(Trunk *trunk, const Weight *first, const Weight *other) {
    if (first && trunk->fault.code == CODE_OK &&
        (first->format.type != other->format.type ||
         memcmp(&first->format.encoding, &other->format.encoding, sizeof(Encoding)) != 0))
        error_set(&trunk->fault, CODE_UNIMPLEMENTED,
                  "the experts of a layer must share one format, but %s (%s) differs from %s (%s)",
                  other->module, other->format.name, first->module, first->format.name);
}

static int routed_channels(const ModelConfig *config) {
    return config->mixture.bottleneck ? config->mixture.bottleneck : config->hidden;
}

// transformers keeps all experts of a layer in two tensors, and so do trainers and some releases.
static void add_bundles(Bundle *bundles[ROLES], Trunk *trunk, Place place, bool gated) {
    const ModelConfig *config = trunk->config;
    const int64_t experts = config->mixture.experts, width = config->mixture.width;
    const int64_t hidden = routed_channels(config);
    Names *names = &trunk->registry->names;
    const ModuleName up = module_in(trunk, place, ".experts.%sup_proj", gated ? "gate_" : "");
    const ModuleName down = module_in(trunk, place, ".experts.down_proj");
    bundles[GATE] = bundles[UP] = names_add_bundle(
        names, names_respell(names, up.text).text,
        (Shape){3, {experts, (1 + gated) * width, hidden}}, (Shape){2, {width, hidden}});
    bundles[DOWN] =
        names_add_bundle(names, names_respell(names, down.text).text,
                         (Shape){3, {experts, hidden, width}}, (Shape){2, {hidden, width}});
}

static Stack declare_routed(Trunk *trunk, Place place, const ExpertsStyle *style) {
    const MixtureConfig *mixture = &trunk->config->mixture;
    const Cut cut = trunk->shard->routed;
    Stack stack = {cut.own.count > 0 ? trunk->shard->experts : (Range){0}, cut.leaf};
    Bundle *bundles[ROLES];
    add_bundles(bundles, trunk, place, style->gate != NULL);
    const Weight *pattern[ROLES] = {0};
    for (int expert = 0; expert < mixture->experts; expert++) {
        const int index = expert - stack.own.first;
        const bool is_own = index >= 0 && index < stack.own.count;
        const Weight *weights[ROLES] = {0};
        declare_expert(weights, trunk, module_in(trunk, place, ".experts.%d", expert).text, style,
                       routed_channels(trunk->config), mixture->width,
                       is_own ? cut : (Cut){.leaf = cut.leaf});
        for (Role role = GATE; role < ROLES; role++) {
            if (!weights[role])
                continue;
            expect_alike(trunk, pattern[role], weights[role]);
            pattern[role] = weights[role];
            VEC_PUSH(&bundles[role]->parts, weights[role]->planes[PLANE_CODES].entry->name);
            if (is_own && index < 2)
                (index == 0 ? stack.first : stack.second)[role] = weights[role];
        }
    }
    return stack;
}

static void declare_router(ExpertLayer *self, Trunk *trunk, Place place, bool has_bias) {
    const int experts = trunk->config->mixture.experts, hidden = trunk->config->hidden;
    const ModuleName name = module_in(trunk, place, ".gate");
    // As a table, it is never quantized online.
    self->router = declare_matrix(trunk, &(Module){name.text, experts, hidden, USE_TABLE},
                                  (Share){{0, experts}, {0, hidden}, ROUND_UP(experts, 16)});
    if (self->router && self->router->format.encoding.codes != CODES_NONE)
        error_set(&trunk->fault, CODE_UNIMPLEMENTED, "the router %s is %s, but must be floats",
                  name.text, self->router->format.name);
    if (has_bias)
        self->choice_bias =
            declare_vector(trunk, module_in(trunk, place, ".gate.e_score_correction_bias").text,
                           (Shape){1, {experts}}, (Range){0, experts});
}

static const Weight *declare_whole(Trunk *trunk, ModuleName name, int rows, int cols) {
    return declare_matrix(trunk, &(Module){name.text, rows, cols, USE_LINEAR},
                          (Share){{0, rows}, {0, cols}, rows});
}

static void declare_bottleneck(ExpertLayer *self, Trunk *trunk, Place place) {
    const int hidden = trunk->config->hidden, width = trunk->config->mixture.bottleneck;
    self->narrowing =
        declare_whole(trunk, module_in(trunk, place, ".fc1_latent_proj"), width, hidden);
    self->widening =
        declare_whole(trunk, module_in(trunk, place, ".fc2_latent_proj"), hidden, width);
    need_activations(trunk, trunk->first, width);
    need_activations(trunk, trunk->second, width);
}

Sublayer *experts_new(Trunk *trunk, Place place, ExpertsStyle style) {
    const ModelConfig *config = trunk->config;
    ExpertLayer *self = NEW(ExpertLayer);
    *self = (ExpertLayer){{run},
                          declare_place_norm(trunk, place),
                          .layer = trunk->expert_layers++,
                          .gated = style.gate != NULL};
    declare_router(self, trunk, place, style.sigmoid);
    if (config->mixture.bottleneck)
        declare_bottleneck(self, trunk, place);
    self->routed = declare_routed(trunk, place, &style);
    if (style.shared)
        self->shared = declare_shared(trunk, module_in(trunk, place, "%s", style.shared).text,
                                      &style, config->mixture.shared_width, trunk->shard->shared);
    if (style.shared_gate)
        self->shared_gate =
            declare_vector(trunk, module_in(trunk, place, "%s.weight", style.shared_gate).text,
                           (Shape){2, {1, config->hidden}}, (Range){0, config->hidden});
    return &self->base;
}

Sublayer *relu_mlp_new(Trunk *trunk, Place place) {
    const ExpertsStyle style = {.up = ".up_proj", .down = ".down_proj"};
    ExpertLayer *self = NEW(ExpertLayer);
    *self = (ExpertLayer){{run}, declare_place_norm(trunk, place), .layer = -1};
    self->shared = declare_shared(trunk, module_in(trunk, place, "%s", "").text, &style,
                                  trunk->config->intermediate,
                                  (Cut){trunk->shard->intermediate, trunk->shard->mlp_leaf});
    return &self->base;
}
