#include "worker/layers/index.h"

#include "kernels/index.h"

#define LAYER_NORM_EPSILON 1e-6F // of GLM's keys, whatever the model's own is

static Index declare_cache(Trunk *trunk, Place place) {
    const Limits *limits = trunk->limits;
    Registry *registry = trunk->registry;
    if (!registry->backend->ops->index && trunk->fault.code == CODE_OK)
        error_set(&trunk->fault, CODE_UNIMPLEMENTED,
                  "this device has no kernels for sparse attention");
    if (!trunk->chosen)
        trunk->chosen =
            registry_add(registry, CLASS_SCRATCH,
                         sizeof(int32_t) * limits->max_rows * limits->index.budget, "index.chosen");
    Entry *blocks = registry_add(registry, CLASS_CACHE, 0, "%sindex.%d", trunk->root, place.layer);
    blocks->block_bytes = index_block_bytes(limits);
    return (Index){blocks};
}

// Like a router, an index makes choices. So as tables, its matrices are never quantized online.
static const Weight *declare_part(Trunk *trunk, Place place, const char *name, int rows,
                                  int multiple) {
    const ModuleName module = module_in(trunk, place, ".indexer.%s", name);
    return declare_whole_matrix(
        trunk, &(Module){module.text, rows, trunk->config->hidden, USE_TABLE}, multiple);
}

Index mean_index_declare(Trunk *trunk, Place place) {
    const IndexShape *shape = &trunk->limits->index;
    Index index = declare_cache(trunk, place);
    index.parts[0] = declare_part(trunk, place, "index_qk_proj", index_projected(shape), 1);
    index.query_norm =
        declare_norm(trunk, module_in(trunk, place, ".indexer.q_layernorm").text, shape->size);
    index.key_norm =
        declare_norm(trunk, module_in(trunk, place, ".indexer.k_layernorm").text, shape->size);
    return index;
}

Index learned_index_declare(Trunk *trunk, Place place) {
    static const char *const gates[] = {".index_kpool_compress_gate.weight",
                                        ".index_kpool_compress_gate", NULL};
    declare_spellings(trunk, gates);
    const IndexShape *shape = &trunk->limits->index;
    const int size = shape->size;
    Index index = declare_cache(trunk, place);
    index.parts[0] = declare_part(trunk, place, "wk", size, 1);
    index.parts[1] = declare_part(trunk, place, "index_kpool_compress_gate", size, 1);
    index.parts[2] = declare_part(trunk, place, "weights_proj", shape->heads, 16);
    index.key_norm = declare_norm(trunk, module_in(trunk, place, ".indexer.k_norm").text, size);
    index.key_bias = declare_vector(trunk, module_in(trunk, place, ".indexer.k_norm.bias").text,
                                    (Shape){1, {size}}, (Range){0, size});
    index.place_biases =
        declare_vector(trunk, module_in(trunk, place, ".indexer.index_kpool_compress_ape").text,
                       (Shape){2, {shape->pool, size}}, (Range){0, shape->pool * size});
    return index;
}

Selection index_run(const Index *index, const Trunk *trunk, Backend *backend, Norm norm,
                    const void *queries) {
    IndexOp op = {
        .chosen = trunk->chosen->data,
        .cache = index->blocks->data,
        .residual = trunk->input->data,
        .norm = norm,
        .key_norm = norm_of(trunk, index->key_norm),
        .query_norm = norm_of(trunk, index->query_norm),
        .rope = trunk->rope->data,
        .queries = queries,
        .key_bias = floats_of(index->key_bias),
        .place_biases = floats_of(index->place_biases),
    };
    if (trunk->limits->index.learned)
        op.key_norm.epsilon = LAYER_NORM_EPSILON;
    for (size_t i = 0; i < COUNT_OF(op.parts) && index->parts[i]; i++)
        op.parts[i] = weight_matrix(index->parts[i]);
    backend->ops->index(backend, &op);
    return index_last_choice(trunk);
}

Selection index_last_choice(const Trunk *trunk) {
    return (Selection){trunk->chosen->data, trunk->limits->index.budget, trunk->limits->index.pool};
}
