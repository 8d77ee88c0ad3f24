// DeepSeek-V3: latent attention, and after the first few layers experts with a shared one.
#include "worker/layers/join.h"
#include "worker/layers/latent.h"
#include "worker/layers/parts.h"
#include "worker/models/model.h"

static void add_layer(Model *model, int layer, bool has_experts) {
    Trunk *trunk = &model->trunk;
    const ExpertsStyle experts = {".gate_proj", ".up_proj", ".down_proj", .sigmoid = true,
                                  .shared = ".shared_experts"};
    model_add(model, latent_attention_new(trunk, attention_place(layer)));
    model_add(model, has_experts ? experts_new(trunk, mlp_place(layer), experts)
                                 : mlp_new(trunk, mlp_place(layer), (MlpStyle){0}));
}

static void build(Model *model, const ModelConfig *config) {
    for (int layer = 0; layer < config->layers; layer++)
        add_layer(model, layer, config->kinds[layer].feed == FEED_EXPERTS);
}

// It is numbered on after the last layer. Its copies of the embedding and the head are not read.
static bool build_predictor(Model *model, const ModelConfig *config) {
    Trunk *trunk = &model->trunk;
    const Place place = {config->layers, .block = ""};
    const ModuleName prefix = module_in(trunk, place, "%s", "");
    model_add(model, join_new(trunk, (JoinNames){prefix.text, "enorm", "hnorm", "eh_proj"}));
    add_layer(model, place.layer, config->mixture.layers > 0);
    model->final_norm =
        declare_norm(trunk, module_in(trunk, place, "shared_head.norm").text, config->hidden);
    return true;
}

const Recipe deepseek_v3_recipe = {build, .build_predictor = build_predictor};
