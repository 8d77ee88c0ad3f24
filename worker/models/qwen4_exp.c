// Qwen3.8-Flash-Next: Qwen3.5's layers between gated residual streams, which also do their norms'
// work. Attention is sparse, and some layers begin with a table of n-grams.
#include "worker/layers/join.h"
#include "worker/layers/ngrams.h"
#include "worker/layers/streams.h"
#include "worker/models/model.h"

static void add_streams(Model *model, int layer, const char *name) {
    const ModuleName module = module_in(&model->trunk, (Place){layer, .block = name}, "%s", "");
    model_add(model, gated_streams_new(&model->trunk, module.text, false));
}

static void add_layer(Model *model, const ModelConfig *config, int layer, LayerKind kind) {
    Trunk *trunk = &model->trunk;
    const AttentionStyle attention = {.input_bias = config->attention_bias,
                                      .output_bias = config->attention_bias,
                                      .head_norms = true,
                                      .sparse = true};
    const ExpertsStyle experts = {".gate_proj", ".up_proj", ".down_proj",
                                  .shared = ".shared_expert", .shared_gate = ".shared_expert_gate"};
    if (kind.has_ngrams) {
        model_add(model, settled_streams_new(trunk));
        model_add(model, ngrams_new(trunk, layer));
    }
    add_streams(model, layer, "attn_hyper_connection");
    model_add(model, kind.mixer == MIXER_RECURRENT
                         ? delta_net_new(trunk, (Place){layer, .block = "linear_attn"}, false)
                         : attention_new(trunk, (Place){layer, .block = "self_attn"}, attention));
    add_streams(model, layer, "mlp_hyper_connection");
    model_add(model, experts_new(trunk, (Place){layer, .block = "mlp"}, experts));
}

static void add_last_collapse(Model *model) {
    char *mixer = xprintf("%shyper_connection_mixer", model->trunk.root);
    model_add(model, gated_streams_new(&model->trunk, mixer, true));
    free(mixer);
}

static void build(Model *model, const ModelConfig *config) {
    for (int layer = 0; layer < config->layers; layer++)
        add_layer(model, config, layer, config->kinds[layer]);
    add_last_collapse(model);
}

static bool build_predictor(Model *model, const ModelConfig *config) {
    if (config->hidden % 16 != 0) // as a ProjectOp needs
        return false;
    const JoinNames names = {"mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_hidden"};
    model->trunk.root = names.prefix;
    model_add(model, streams_join_new(&model->trunk, names, "fc_embedding"));
    add_layer(model, config, 0, (LayerKind){MIXER_ATTENTION, FEED_EXPERTS});
    add_last_collapse(model);
    return true;
}

const Recipe qwen4_exp_recipe = {
    .build = build,
    .roots = (const char *const[]){WRAPPED_ROOT, "language_model.model.", "model.", NULL},
    .extras = (const char *const[]){"mtp.", "model.mtp.", "model.visual.", "visual.", NULL},
    .norms_add_one = true,
    .lacks_final_norm = true,
    .build_predictor = build_predictor,
};
