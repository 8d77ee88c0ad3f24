// DeepSeek-V3: latent attention, and after the first few layers experts with a shared one.
#include "worker/layers/latent.h"
#include "worker/models/model.h"

static void build(Model *model, const ModelConfig *config) {
    Trunk *trunk = &model->trunk;
    const ExpertsStyle experts = {".gate_proj", ".up_proj", ".down_proj", .sigmoid = true,
                                  .shared = ".shared_experts"};
    for (int layer = 0; layer < config->layers; layer++) {
        model_add(model, latent_attention_new(trunk, attention_place(layer)));
        model_add(model, config->kinds[layer].feed == FEED_EXPERTS
                             ? experts_new(trunk, mlp_place(layer), experts)
                             : mlp_new(trunk, mlp_place(layer), (MlpStyle){0}));
    }
}

const Recipe deepseek_v3_recipe = {build};
