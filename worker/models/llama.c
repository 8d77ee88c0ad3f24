// Llama 2 and 3, TinyLlama and SmolLM2. The config says whether there are biases.
#include "worker/models/model.h"

static void build(Model *model, const ModelConfig *config) {
    const AttentionStyle attention = {.input_bias = config->attention_bias,
                                      .output_bias = config->attention_bias};
    model_add_dense_layers(model, attention, (MlpStyle){.bias = config->mlp_bias});
}

const Recipe llama_recipe = {build};
