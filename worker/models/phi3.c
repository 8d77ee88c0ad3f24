// Phi-3 and Phi-4: Mistral, with queries, keys and values in one tensor, and gate and up in
// another.
#include "worker/models/model.h"

static void build(Model *model, const ModelConfig *config) {
    (void)config;
    model_add_dense_layers(model, (AttentionStyle){.fused = true}, (MlpStyle){.fused = true});
}

const Recipe phi3_recipe = {build};
