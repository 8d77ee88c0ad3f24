#include "worker/layers/streams.h"

typedef struct {
    Sublayer base;
    Spread spread;
    Collapse collapse;
    const Entry *norm, *scales, *biases;
    const Weight *down, *up, *shares; // or NULL
} Junction;

static Matrix matrix_or_none(const Weight *weight) {
    return weight ? weight_matrix(weight) : (Matrix){0};
}

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const Junction *self = (const Junction *)base;
    const StreamsOp op = {
        .streams = trunk->streams->data,
        .residual = trunk->residual->data,
        .input = trunk->input->data,
        .kept = trunk->shares->data,
        .joined = trunk->second->data,
        .spread = self->spread,
        .collapse = self->collapse,
        .norm = norm_of(trunk, self->norm),
        .down = matrix_or_none(self->down),
        .up = matrix_or_none(self->up),
        .shares = matrix_or_none(self->shares),
        .scales = floats_of(self->scales),
        .biases = floats_of(self->biases),
        .rounds = trunk->config->streams.rounds,
        .floor = trunk->config->streams.floor,
    };
    backend->ops->streams(backend, &op);
}

void streams_declare(Trunk *trunk) {
    const int count = trunk->config->streams.count;
    Registry *registry = trunk->registry;
    trunk->input = trunk->residual;
    if (count == 0)
        return;
    if (!registry->backend->ops->streams)
        error_set(&trunk->fault, CODE_UNIMPLEMENTED,
                  "this device has no kernels for residual streams");
    const size_t bytes = trunk->residual->bytes;
    trunk->input = registry_add(registry, CLASS_SCRATCH, bytes, "streams.input");
    trunk->streams = registry_add(registry, CLASS_SCRATCH, count * bytes, "streams");
    trunk->shares = registry_add(registry, CLASS_SCRATCH,
                                 trunk->limits->max_rows * sizeof(StreamShares), "streams.shares");
    trunk->spread = SPREAD_COPIES;
}

// `next` is how the output of the sublayer after it will be spread.
static Junction *junction_new(Trunk *trunk, Collapse collapse, Spread next) {
    Junction *self = NEW(Junction);
    *self = (Junction){{run}, trunk->spread, collapse};
    trunk->spread = next;
    return self;
}

// These matrices decide what all sublayers see. As tables, they are never quantized online.
static const Weight *declare_part(Trunk *trunk, const char *module, const char *ending, int rows,
                                  int cols, int multiple) {
    char *name = xprintf("%s%s", module, ending);
    const Weight *weight =
        declare_whole_matrix(trunk, &(Module){name, rows, cols, USE_TABLE}, multiple);
    free(name);
    return weight;
}

Sublayer *gated_streams_new(Trunk *trunk, const char *module, bool last) {
    const StreamsConfig *config = &trunk->config->streams;
    const int wide = config->count * trunk->config->hidden;
    Junction *self = junction_new(trunk, COLLAPSE_GATED, SPREAD_ADD);
    char *norm = xprintf("%s.hc_norm", module);
    self->norm = declare_norm(trunk, norm, wide);
    free(norm);
    self->down = declare_part(trunk, module, ".input_mix_weight_down", config->rank, wide, 16);
    if (!last)
        self->shares = declare_part(trunk, module, ".block_inject_weight", config->count, wide, 16);
    self->up = declare_part(trunk, module, ".input_mix_weight_up", wide, config->rank, 1);
    return &self->base;
}

Sublayer *balanced_streams_new(Trunk *trunk, int layer, const char *site) {
    static const char *const spellings[][4] = {
        {".hc_attn_fn.weight", ".hc_attn_fn", ".attn_hc.fn"},
        {".hc_ffn_fn.weight", ".hc_ffn_fn", ".ffn_hc.fn"},
        {".hc_attn_base", ".attn_hc.base"},
        {".hc_ffn_base", ".ffn_hc.base"},
        {".hc_attn_scale", ".attn_hc.scale"},
        {".hc_ffn_scale", ".ffn_hc.scale"},
    };
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        declare_spellings(trunk, spellings[i]);

    const int count = trunk->config->streams.count, outputs = (2 + count) * count;
    const Place place = {layer, .block = "hc_"};
    Junction *self = junction_new(trunk, COLLAPSE_BALANCED, SPREAD_MIX);
    self->shares = declare_part(trunk, module_in(trunk, place, "%s", site).text, "_fn", outputs,
                                count * trunk->config->hidden, 16);
    self->scales = declare_vector(trunk, module_in(trunk, place, "%s_scale", site).text,
                                  (Shape){1, {3}}, (Range){0, 3});
    self->biases = declare_vector(trunk, module_in(trunk, place, "%s_base", site).text,
                                  (Shape){1, {outputs}}, (Range){0, outputs});
    return &self->base;
}

Sublayer *mean_streams_new(Trunk *trunk) {
    return &junction_new(trunk, COLLAPSE_MEAN, SPREAD_NONE)->base;
}

Sublayer *settled_streams_new(Trunk *trunk) {
    return &junction_new(trunk, COLLAPSE_NONE, SPREAD_NONE)->base;
}
