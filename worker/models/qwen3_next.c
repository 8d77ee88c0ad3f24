// Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers. Qwen3.5 comes
// inside a multimodal model, of which only the text is served.
#include "worker/layers/join.h"
#include "worker/layers/parts.h"
#include "worker/models/model.h"

static void add_layer(Model *model, const ModelConfig *config, int layer, LayerKind kind) {
    Trunk *trunk = &model->trunk;
    const AttentionStyle attention = {.input_bias = config->attention_bias,
                                      .output_bias = config->attention_bias,
                                      .head_norms = true};
    const ExpertsStyle experts = {".gate_proj", ".up_proj", ".down_proj",
                                  .shared = ".shared_expert", .shared_gate = ".shared_expert_gate"};
    const Place recurrent = {layer, attention_place(layer).norm, "linear_attn"};
    model_add(model, kind.mixer == MIXER_RECURRENT
                         ? delta_net_new(trunk, recurrent, config->family == FAMILY_QWEN3_NEXT)
                         : attention_new(trunk, attention_place(layer), attention));
    model_add(model, kind.feed == FEED_EXPERTS ? experts_new(trunk, mlp_place(layer), experts)
                                               : mlp_new(trunk, mlp_place(layer), (MlpStyle){0}));
}

static void build(Model *model, const ModelConfig *config) {
    for (int layer = 0; layer < config->layers; layer++)
        add_layer(model, config, layer, config->kinds[layer]);
}

static bool build_predictor(Model *model, const ModelConfig *config) {
    Trunk *trunk = &model->trunk;
    trunk->root = "mtp.";
    model_add(model, join_new(trunk, (JoinNames){"mtp.", "pre_fc_norm_embedding",
                                                 "pre_fc_norm_hidden", "fc"}));
    add_layer(model, config, 0, (LayerKind){MIXER_ATTENTION, config->kinds[0].feed});
    model->final_norm = declare_norm(trunk, "mtp.norm", config->hidden);
    return true;
}

const Recipe qwen3_next_recipe = {
    .build = build,
    .roots = (const char *const[]){WRAPPED_ROOT, "language_model.model.", "model.", NULL},
    .extras = (const char *const[]){"mtp.", "model.mtp.", "model.visual.", "visual.", NULL},
    .norms_add_one = true,
    .build_predictor = build_predictor,
};
