// Mistral: Llama with no biases. Its sliding window comes with the config's list of windows.
#include "worker/models/model.h"

static void build(Model *model, const ModelConfig *config) {
    (void)config;
    model_add_dense_layers(model, (AttentionStyle){0}, (MlpStyle){0});
}

const Recipe mistral_recipe = {build};
