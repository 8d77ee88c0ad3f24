// Nemotron-H and Nemotron-3-Nano: each layer is just one block, which is always called its mixer.
// Attention knows no positions, and MLPs and experts have squared ReLU in place of a gate.
#include "worker/models/model.h"

static void build(Model *model, const ModelConfig *config) {
    Trunk *trunk = &model->trunk;
    const ExpertsStyle experts = {
        .up = ".up_proj", .down = ".down_proj", .sigmoid = true, .shared = ".shared_experts"};
    for (int layer = 0; layer < config->layers; layer++) {
        const Place place = {layer, "norm", "mixer"};
        const LayerKind kind = config->kinds[layer];
        if (kind.mixer == MIXER_RECURRENT)
            model_add(model, mamba_new(trunk, place));
        else if (kind.mixer == MIXER_ATTENTION)
            model_add(model, attention_new(trunk, place, (AttentionStyle){0}));
        else if (kind.feed == FEED_EXPERTS)
            model_add(model, experts_new(trunk, place, experts));
        else
            model_add(model, relu_mlp_new(trunk, place));
    }
}

const Recipe nemotron_h_recipe = {
    .build = build,
    .roots = (const char *const[]){"model.", "backbone.", NULL},
    .extras = (const char *const[]){"mtp.", NULL},
    .embedding = "embeddings",
    .final_norm = "norm_f",
};
