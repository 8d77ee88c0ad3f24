// Qwen3, dense or with experts: each query and key head is normalized before it is rotated.
#include "worker/models/model.h"

static void build(Model *model, const ModelConfig *config) {
    Trunk *trunk = &model->trunk;
    const AttentionStyle attention = {.input_bias = config->attention_bias,
                                      .output_bias = config->attention_bias,
                                      .head_norms = true};
    const ExpertsStyle experts = {".gate_proj", ".up_proj", ".down_proj"};
    for (int layer = 0; layer < config->layers; layer++) {
        model_add(model, attention_new(trunk, attention_place(layer), attention));
        model_add(model, config->kinds[layer].feed == FEED_EXPERTS
                             ? experts_new(trunk, mlp_place(layer), experts)
                             : mlp_new(trunk, mlp_place(layer), (MlpStyle){0}));
    }
}

const Recipe qwen3_recipe = {build};
