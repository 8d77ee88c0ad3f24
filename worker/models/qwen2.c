// Qwen2 and Qwen2.5: queries, keys and values always have a bias, and nothing else does.
#include "worker/models/model.h"

static void build(Model *model, const ModelConfig *config) {
    (void)config;
    model_add_dense_layers(model, (AttentionStyle){.input_bias = true}, (MlpStyle){0});
}

const Recipe qwen2_recipe = {build};
