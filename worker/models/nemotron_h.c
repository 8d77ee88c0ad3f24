// Nemotron-H and Nemotron-3-Nano: each layer is just one block, which is always called its mixer.
// Attention knows no positions, and MLPs and experts have squared ReLU in place of a gate.
#include "worker/layers/join.h"
#include "worker/layers/parts.h"
#include "worker/models/model.h"

static const ExpertsStyle experts = {
    .up = ".up_proj", .down = ".down_proj", .sigmoid = true, .shared = ".shared_experts"};

static void build(Model *model, const ModelConfig *config) {
    Trunk *trunk = &model->trunk;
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

// Of the pattern "*E": attention, then experts.
static bool build_predictor(Model *model, const ModelConfig *config) {
    Trunk *trunk = &model->trunk;
    if (config->mixture.layers == 0)
        return false;
    trunk->root = "mtp.";
    model_add(model, join_new(trunk, (JoinNames){"mtp.layers.0.", "enorm", "hnorm", "eh_proj"}));
    model_add(model, attention_new(trunk, (Place){0, "norm", "mixer"}, (AttentionStyle){0}));
    model_add(model, experts_new(trunk, (Place){1, "norm", "mixer"}, experts));
    model->final_norm = declare_norm(trunk, "mtp.layers.1.final_layernorm", config->hidden);
    return true;
}

const Recipe nemotron_h_recipe = {
    .build = build,
    .roots = (const char *const[]){"model.", "backbone.", NULL},
    .extras = (const char *const[]){"mtp.", NULL},
    .embedding = "embeddings",
    .final_norm = "norm_f",
    .build_predictor = build_predictor,
};
