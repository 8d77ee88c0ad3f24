// GLM-5.3-Flash: Kimi delta attention, with sparse latent attention in every few layers, between
// balanced residual streams. Its feed-forward blocks are DeepSeek-V3's with a clamp. It comes
// inside a multimodal model, of which only the text is served.
#include "worker/layers/latent.h"
#include "worker/layers/streams.h"
#include "worker/models/model.h"

static void build(Model *model, const ModelConfig *config) {
    // transformers' modules keep the decay's tensors apart.
    static const char *const mixers[] = {".self_attn.forget_gate.", ".self_attn.", NULL};
    Trunk *trunk = &model->trunk;
    names_choose(&trunk->registry->names, NULL, mixers, mixers[1]);
    const ExpertsStyle experts = {".gate_proj", ".up_proj", ".down_proj", .sigmoid = true,
                                  .shared = ".shared_experts"};
    for (int layer = 0; layer < config->layers; layer++) {
        const LayerKind kind = config->kinds[layer];
        model_add(model, balanced_streams_new(trunk, layer, "attn"));
        model_add(model, kind.mixer == MIXER_RECURRENT
                             ? kimi_delta_new(trunk, attention_place(layer))
                             : latent_attention_new(trunk, attention_place(layer)));
        model_add(model, balanced_streams_new(trunk, layer, "ffn"));
        model_add(model, kind.feed == FEED_EXPERTS
                             ? experts_new(trunk, mlp_place(layer), experts)
                             : mlp_new(trunk, mlp_place(layer), (MlpStyle){0}));
    }
    model_add(model, mean_streams_new(trunk));
}

// DeepSeek's, with a plain residual.
static bool build_predictor(Model *model, const ModelConfig *config) {
    model->trunk.input = model->trunk.residual;
    return deepseek_v3_recipe.build_predictor(model, config);
}

const Recipe glm5_next_recipe = {
    .build = build,
    .roots = (const char *const[]){WRAPPED_ROOT, "language_model.model.", "model.", NULL},
    .extras = (const char *const[]){"model.visual.", "visual.", NULL},
    .build_predictor = build_predictor,
};
