#include "worker/models/model.h"

#include <stdio.h>

#include "worker/layers/kv_cache.h"
#include "worker/layers/rope.h"
#include "worker/layers/streams.h"

static const Recipe *const recipes[FAMILY_COUNT] = {
    [FAMILY_LLAMA] = &llama_recipe,
    [FAMILY_MISTRAL] = &mistral_recipe,
    [FAMILY_PHI3] = &phi3_recipe,
    [FAMILY_QWEN2] = &qwen2_recipe,
    [FAMILY_QWEN3] = &qwen3_recipe,
    [FAMILY_MIXTRAL] = &mixtral_recipe,
    [FAMILY_QWEN3_MOE] = &qwen3_recipe,
    [FAMILY_NEMOTRON_H] = &nemotron_h_recipe,
    [FAMILY_DEEPSEEK_V3] = &deepseek_v3_recipe,
    [FAMILY_GLM5_NEXT] = &glm5_next_recipe,
    [FAMILY_QWEN3_NEXT] = &qwen3_next_recipe,
    [FAMILY_QWEN3_5] = &qwen3_next_recipe,
    [FAMILY_QWEN3_5_MOE] = &qwen3_next_recipe,
    [FAMILY_QWEN4_EXP] = &qwen4_exp_recipe,
};

// The model takes the spelling of its checkpoint, whose ignore lists use that too.
static void learn_names(Trunk *trunk, const Recipe *recipe) {
    Names *names = &trunk->registry->names;
    names->extras = recipe->extras;
    names->first_extra_layer = trunk->config->layers;
    names->extra_layers = trunk->config->prediction_layers;
    trunk->norms_add_one = recipe->norms_add_one;
    trunk->root = "model.";
    for (const char *const *root = recipe->roots; root && *root; root++)
        trunk->root = *root;
    if (recipe->roots)
        trunk->root = names_choose(names, trunk->survey->checkpoint, recipe->roots,
                                   trunk->config->wrapped ? WRAPPED_ROOT : trunk->root);
    kv_cache_learn_names(trunk);
}

static ModuleName rooted(const Trunk *trunk, const char *given, const char *usual) {
    ModuleName name;
    snprintf(name.text, sizeof name.text, "%s%s", trunk->root, given ? given : usual);
    return name;
}

static Model *end_declaring(Model *model, Error *err) {
    model->trunk.survey = NULL;
    if (model->trunk.fault.code == CODE_OK)
        return model;
    *err = model->trunk.fault;
    model_free(model);
    return NULL;
}

Model *model_new(const ModelConfig *config, const Shard *shard, const Limits *limits,
                 Registry *registry, const Survey *survey, bool fakes_kv, Error *err) {
    Model *model = NEW(Model);
    Trunk *trunk = &model->trunk;
    *trunk = (Trunk){config, shard, limits, registry, .survey = survey};
    trunk->fakes_kv = fakes_kv;
    model->backend = registry->backend;
    const Recipe *recipe = recipes[config->family];
    learn_names(trunk, recipe);
    trunk->residual = registry_add(registry, CLASS_SCRATCH,
                                   sizeof(float) * limits->max_rows * config->hidden, "residual");
    trunk->first = registry_add(registry, CLASS_SCRATCH, 0, "activations.0");
    trunk->second = registry_add(registry, CLASS_SCRATCH, 0, "activations.1");
    trunk->rope = rope_declare(trunk);
    streams_declare(trunk);

    model->embedding = declare_vocab_matrix(
        trunk, rooted(trunk, recipe->embedding, "embed_tokens").text, USE_TABLE);
    recipe->build(model, config);
    if (!recipe->lacks_final_norm)
        model->final_norm =
            declare_norm(trunk, rooted(trunk, recipe->final_norm, "norm").text, config->hidden);
    if (config->tied && model->embedding) {
        model->head = model->embedding;
        model->alias = (Alias){"lm_head.weight", model->embedding->planes[PLANE_CODES].entry->name};
    } else {
        model->head = declare_vocab_matrix(trunk, "lm_head", USE_HEAD);
    }
    const size_t logit_row_bytes = sizeof(float) * limits->collective->ranks * shard->vocab_shard;
    model->logits =
        registry_add(registry, CLASS_SCRATCH, limits->max_logit_rows * logit_row_bytes, "logits");
    return end_declaring(model, err);
}

Model *model_new_predictor(const Model *target, const Limits *limits, Backend *backend,
                           const Survey *survey, Error *err) {
    Model *model = NEW(Model);
    *model = (Model){.backend = backend,
                     .embedding = target->embedding,
                     .head = target->head,
                     .logits = target->logits};
    const Trunk *shared = &target->trunk;
    const ModelConfig *config = shared->config;
    model->trunk = (Trunk){config,
                           shared->shard,
                           limits,
                           shared->registry,
                           .root = shared->root,
                           .norms_add_one = shared->norms_add_one,
                           .survey = survey,
                           .residual = shared->residual,
                           .input = shared->input,
                           .streams = shared->streams,
                           .shares = shared->shares,
                           .chosen = shared->chosen,
                           .rope = shared->rope,
                           .first = shared->first,
                           .second = shared->second};
    const Recipe *recipe = recipes[config->family];
    if (!recipe->build_predictor || !recipe->build_predictor(model, config))
        error_set(&model->trunk.fault, CODE_UNIMPLEMENTED,
                  "Rouse knows no prediction layer of this %s model; use ngram or a draft model",
                  family_name(config->family));
    return end_declaring(model, err);
}

void model_free(Model *model) {
    if (!model)
        return;
    for (size_t i = 0; i < model->sublayers.count; i++) {
        Sublayer *sublayer = model->sublayers.items[i];
        if (sublayer->close)
            sublayer->close(sublayer);
        free(sublayer);
    }
    VEC_FREE(&model->sublayers);
    for (size_t i = 0; i < model->trunk.weights.count; i++)
        weight_free(model->trunk.weights.items[i]);
    VEC_FREE(&model->trunk.weights);
    taps_free(model->taps);
    free(model);
}

void model_add(Model *model, Sublayer *sublayer) {
    VEC_PUSH(&model->sublayers, sublayer);
}

void model_add_dense_layers(Model *model, AttentionStyle attention, MlpStyle mlp) {
    for (int layer = 0; layer < model->trunk.config->layers; layer++) {
        model_add(model, attention_new(&model->trunk, attention_place(layer), attention));
        model_add(model, mlp_new(&model->trunk, mlp_place(layer), mlp));
    }
}

static void run_trunk(void *context) {
    const Model *model = context;
    const Trunk *trunk = &model->trunk;
    Backend *backend = model->taps ? taps_backend(model->taps) : model->backend;
    backend->ops->embed(backend,
                        &(EmbedOp){trunk->residual->data, weight_matrix(model->embedding)});
    for (size_t i = 0; i < model->sublayers.count; i++)
        model->sublayers.items[i]->run(model->sublayers.items[i], trunk, backend);
}

// So no sleep or update has to know what depends on what.
static void prepare_sublayers(Model *model) {
    const Registry *registry = model->trunk.registry;
    for (size_t i = 0; model->prepared != registry->fillings && i < model->sublayers.count; i++)
        if (model->sublayers.items[i]->prepare)
            model->sublayers.items[i]->prepare(model->sublayers.items[i], model->backend);
    model->prepared = registry->fillings;
}

void model_foresee(Model *model, const Batch *batch) {
    for (size_t i = 0; i < model->sublayers.count; i++)
        if (model->sublayers.items[i]->foresee)
            model->sublayers.items[i]->foresee(model->sublayers.items[i], &model->trunk, batch);
}

void model_run(Model *model, int pick_count) {
    const Trunk *trunk = &model->trunk;
    Backend *backend = model->backend;
    prepare_sublayers(model);
    backend->ops->forward(backend, run_trunk, model);

    // Logits are made a slice at a time, so scoring a long prompt needs no more memory than
    // decoding.
    const int slice = trunk->limits->max_logit_rows;
    for (int first = 0; first < pick_count; first += slice) {
        const int count = MIN(slice, pick_count - first);
        const HeadOp head = {model->logits->data,
                             trunk->input->data,
                             norm_of(trunk, model->final_norm),
                             weight_matrix(model->head),
                             first,
                             count};
        backend->ops->head(backend, &head);
        backend->ops->sample(backend, &(SampleOp){model->logits->data, first, count});
    }
}
