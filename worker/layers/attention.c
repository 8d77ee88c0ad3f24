// Grouped-query attention over the paged cache, split across the ranks by query head.
#include <math.h>

#include "worker/layers/index.h"
#include "worker/layers/kv_cache.h"

typedef struct {
    Sublayer base;
    const Entry *norm, *query_norm, *key_norm;
    KvCache cache;
    LinearPart query, key, value, output;
    int window;
    Index index;
} Attention;

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const Attention *self = (const Attention *)base;
    const int head_size = trunk->config->head_size;
    void *queries = trunk->first->data, *mixed = trunk->second->data;

    const AttentionInputOp input = {
        .queries = queries,
        .cache = self->cache.blocks->data,
        .residual = trunk->input->data,
        .norm = norm_of(trunk, self->norm),
        .query = linear_of(self->query),
        .key = linear_of(self->key),
        .value = linear_of(self->value),
        .query_norm = norm_of(trunk, self->query_norm),
        .key_norm = norm_of(trunk, self->key_norm),
        .rope = trunk->rope->data,
        .key_scales = floats_of(self->cache.key_scales),
        .value_scales = floats_of(self->cache.value_scales),
    };
    AttentionOp attention = {mixed,        queries, input.cache, 1 / sqrtf((float)head_size),
                             self->window, &input};
    const ProjectAddOp output = {trunk->residual->data, mixed, linear_of(self->output),
                                 .leaf = head_size};

    if (self->index.blocks)
        attention.selection = index_run(&self->index, trunk, backend, input.norm, NULL);
    backend->ops->attention_input(backend, &input);
    backend->ops->attention(backend, &attention);
    backend->ops->project_add(backend, &output);
}

Sublayer *attention_new(Trunk *trunk, Place place, AttentionStyle style) {
    const ModelConfig *config = trunk->config;
    const Shard *shard = trunk->shard;
    const int size = config->head_size, queries = config->heads * size,
              keys = config->kv_heads * size;
    const Range own_queries = {shard->query_heads.first * size, shard->query_heads.count * size};
    const Range own_keys = {shard->kv_heads.first * size, shard->kv_heads.count * size};

    Attention *self = NEW(Attention);
    self->base.run = run;
    self->window = config->windows[place.layer];
    self->norm = declare_place_norm(trunk, place);
    const int parts = 1 + config->gated_attention; // of each query head
    const struct {
        LinearPart *part;
        const char *name;
        int first, outputs; // among the rows of a fused tensor
        Range own;
    } inputs[] = {
        {&self->query,
         "q_proj",
         0,
         parts * queries,
         {parts * own_queries.first, parts * own_queries.count}},
        {&self->key, "k_proj", queries, keys, own_keys},
        {&self->value, "v_proj", queries + keys, keys, own_keys},
    };
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        const ModuleName name =
            module_in(trunk, place, ".%s", style.fused ? "qkv_proj" : inputs[i].name);
        const Range rows = {inputs[i].own.first + (style.fused ? inputs[i].first : 0),
                            inputs[i].own.count};
        *inputs[i].part = declare_input_linear(trunk, name.text,
                                               style.fused ? queries + 2 * keys : inputs[i].outputs,
                                               rows, style.input_bias);
    }
    self->output = declare_output_linear(trunk, module_in(trunk, place, ".o_proj").text, queries,
                                         own_queries, size, style.output_bias);
    if (style.head_norms) {
        self->query_norm = declare_norm(trunk, module_in(trunk, place, ".q_norm").text, size);
        self->key_norm = declare_norm(trunk, module_in(trunk, place, ".k_norm").text, size);
    }
    self->cache = kv_cache_declare(trunk, place);
    if (style.sparse)
        self->index = mean_index_declare(trunk, place);

    need_activations(trunk, trunk->first, shard->heads.query * query_room(trunk->limits));
    need_activations(trunk, trunk->second, own_queries.count);
    return &self->base;
}
