#include "worker/layers/latent.h"

#include <math.h>

#include "kernels/latent.h"
#include "kernels/recurrence.h"
#include "worker/layers/index.h"

typedef struct {
    Sublayer base;
    const Entry *norm, *query_norm, *latent_norm, *folded, *cache;
    // `queries` gives the queries themselves, or else what `query_expansion` makes them from.
    const Weight *queries, *latents, *query_expansion, *expansion;
    LinearPart output;
    Index index;
    const Weight *index_queries; // made as the queries are; NULL without an index of its own
} LatentAttention;

static int query_width(const Trunk *trunk) {
    return trunk->shard->heads.query * trunk->config->head_size;
}

// Of the queries' second home, where the output then takes their place.
static int inner_width(const Trunk *trunk) {
    return MAX(query_width(trunk), trunk->shard->heads.query * trunk->config->latent.value_size);
}

static Norm inner_norm(const Trunk *trunk, const Entry *weight) {
    return (Norm){floats_of(weight), trunk->config->latent.norm_epsilon};
}

static void prepare(const Sublayer *base, Backend *backend) {
    const LatentAttention *self = (const LatentAttention *)base;
    backend->ops->fold(backend, &(FoldOp){self->folded->data, weight_matrix(self->expansion)});
}

// It is done with the trunk's second activations when it returns.
static Selection select_keys(const LatentAttention *self, const Trunk *trunk, Backend *backend,
                             int width) {
    if (!self->index_queries)
        return trunk->config->index.budget > 0 ? index_last_choice(trunk) : (Selection){0};
    const Matrix matrix = weight_matrix(self->index_queries);
    backend->ops->project(backend,
                          &(ProjectOp){trunk->second->data, matrix.rows, trunk->first->data, width,
                                       inner_norm(trunk, self->query_norm), matrix});
    return index_run(&self->index, trunk, backend, norm_of(trunk, self->norm), trunk->second->data);
}

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const LatentAttention *self = (const LatentAttention *)base;
    const ModelConfig *config = trunk->config;
    char *projected = trunk->first->data, *inner = trunk->second->data;
    const ProjectInputOp input = {projected,
                                  trunk->input->data,
                                  norm_of(trunk, self->norm),
                                  {weight_matrix(self->queries), weight_matrix(self->latents)},
                                  2};
    const int width = input.parts[0].rows + input.parts[1].rows;
    LatentAttentionOp attention = {
        .output = inner,
        .queries = projected,
        .latents = projected + input.parts[0].rows * dtype_size(backend->activation_type),
        .query_width = width,
        .latent_width = width,
        .norm = inner_norm(trunk, self->latent_norm),
        .rope = trunk->rope->data,
        .adjacent = config->latent.adjacent,
        .folded = self->folded->data,
        .cache = self->cache->data,
        .scale = (float)(config->rope.sharpness / sqrt(config->head_size)),
    };
    backend->ops->project_input(backend, &input);
    attention.selection = select_keys(self, trunk, backend, width);
    if (self->query_expansion) {
        attention.queries = inner;
        attention.query_width = inner_width(trunk);
        backend->ops->project(backend, &(ProjectOp){inner, attention.query_width, projected, width,
                                                    inner_norm(trunk, self->query_norm),
                                                    weight_matrix(self->query_expansion)});
    }
    backend->ops->latent_attention(backend, &attention);
    backend->ops->project_add(backend,
                              &(ProjectAddOp){trunk->residual->data, inner, linear_of(self->output),
                                              config->latent.value_size});
}

static Range own_heads(const Trunk *trunk, int size) {
    const Range heads = trunk->shard->query_heads;
    return (Range){heads.first * size, heads.count * size};
}

// To `size` rows for each head.
static const Weight *declare_by_head(Trunk *trunk, ModuleName name, int size, int inputs) {
    const Range rows = own_heads(trunk, size);
    return declare_matrix(trunk,
                          &(Module){name.text, trunk->config->heads * size, inputs, USE_LINEAR},
                          (Share){rows, {0, inputs}, rows.count});
}

static const Weight *declare_whole(Trunk *trunk, ModuleName name, int outputs) {
    return declare_input_linear(trunk, name.text, outputs, (Range){0, outputs}, false).matrix;
}

static void declare_matrices(LatentAttention *self, Trunk *trunk, Place place) {
    const ModelConfig *config = trunk->config;
    const LatentConfig *latent = &config->latent;
    const int rank = latent->query_rank, values = latent->value_size;
    self->queries = rank > 0 ? declare_whole(trunk, module_in(trunk, place, ".q_a_proj"), rank)
                             : declare_by_head(trunk, module_in(trunk, place, ".q_proj"),
                                               config->head_size, config->hidden);
    self->latents = declare_whole(trunk, module_in(trunk, place, ".kv_a_proj_with_mqa"),
                                  latent_row(trunk->limits));
    if (rank > 0)
        self->query_expansion =
            declare_by_head(trunk, module_in(trunk, place, ".q_b_proj"), config->head_size, rank);
    self->expansion = declare_by_head(trunk, module_in(trunk, place, ".kv_b_proj"),
                                      config->unrotated + values, latent->size);
    self->output =
        declare_output_linear(trunk, module_in(trunk, place, ".o_proj").text,
                              config->heads * values, own_heads(trunk, values), values, false);
}

static void declare_index(LatentAttention *self, Trunk *trunk, Place place) {
    const ModelConfig *config = trunk->config;
    const int outputs = config->index.heads * config->index.size;
    const ModuleName name = module_in(trunk, place, ".indexer.wq_b");
    self->index = learned_index_declare(trunk, place);
    self->index_queries = declare_whole_matrix(
        trunk, &(Module){name.text, outputs, config->latent.query_rank, USE_TABLE}, 1);
    need_activations(trunk, trunk->second, outputs);
}

Sublayer *latent_attention_new(Trunk *trunk, Place place) {
    const LatentConfig *latent = &trunk->config->latent;
    const Limits *limits = trunk->limits;
    const Backend *backend = trunk->registry->backend;
    LatentAttention *self = NEW(LatentAttention);
    *self = (LatentAttention){{run, prepare}, declare_place_norm(trunk, place)};
    declare_matrices(self, trunk, place);
    const bool predicts = place.layer >= trunk->config->layers; // such a layer has its own index
    if (trunk->config->index.budget > 0 &&
        (predicts || !trunk->config->kinds[place.layer].shares_index))
        declare_index(self, trunk, place);
    if (latent->query_rank > 0)
        self->query_norm =
            declare_norm(trunk, module_in(trunk, place, ".q_a_layernorm").text, latent->query_rank);
    self->latent_norm =
        declare_norm(trunk, module_in(trunk, place, ".kv_a_layernorm").text, latent->size);
    self->folded = registry_add(trunk->registry, CLASS_DERIVED,
                                limits->heads.query * folded_head_bytes(backend, limits),
                                "folded.%d", place.layer);
    Entry *cache = registry_add(trunk->registry, CLASS_CACHE, 0, "kv_cache.%d", place.layer);
    cache->block_bytes = dtype_size(limits->type) * limits->block_size * latent_row(limits);
    self->cache = cache;

    const int queries = latent->query_rank > 0 ? latent->query_rank : query_width(trunk);
    need_activations(trunk, trunk->first, queries + latent_row(limits));
    need_activations(trunk, trunk->second, inner_width(trunk));
    return &self->base;
}
