// A model is an embedding, a flat list of sublayers and a head, written once over the table of
// operations. A family only says which sublayers there are.
#pragma once

#include "worker/layers/taps.h"
#include "worker/weights/loader.h"

typedef struct {
    Trunk trunk;
    Backend *backend; // that runs it; borrowed
    const Weight *embedding, *head;
    const Entry *final_norm;
    const Entry *logits; // float [max_logit_rows][ranks * vocab_shard]
    VEC(Sublayer *) sublayers;
    Alias alias;       // for the loader
    Taps *taps;        // owned; or NULL
    uint64_t prepared; // the registry's `fillings` when the sublayers last prepared
} Model;

// Declares every entry that the model needs. All arguments but the survey are borrowed for the
// model's life. After a failure, the registry can only be cleared.
Model *model_new(const ModelConfig *config, const Shard *shard, const Limits *limits,
                 Registry *registry, const Survey *survey, bool fakes_kv, Error *err);
// Declares the target's prediction layer, as a model that runs on `backend`. It shares the target's
// registry, buffers, embedding and head, and its first sublayer is a join.
Model *model_new_predictor(const Model *target, const Limits *limits, Backend *backend,
                           const Survey *survey, Error *err);
void model_free(Model *model);

// Before begin_step.
void model_foresee(Model *model, const Batch *batch);

// Issues the operations of one step, between begin_step and end_step.
void model_run(Model *model, int pick_count);

// For the families.

#define WRAPPED_ROOT "model.language_model." // of the text part of a multimodal model

// What sets a family's checkpoints apart. All but `build` may be left out.
typedef struct {
    void (*build)(Model *model, const ModelConfig *config); // adds the sublayers
    const char *const *roots;  // Trunk.root's spellings, as Synonyms; the last is the usual one
    const char *const *extras; // see Names
    const char *embedding, *final_norm;
    bool norms_add_one, lacks_final_norm;
    // Adds the sublayers and the final norm of the prediction layer. False if there can be none.
    bool (*build_predictor)(Model *model, const ModelConfig *config);
} Recipe;

extern const Recipe deepseek_v3_recipe, glm5_next_recipe, llama_recipe, mistral_recipe,
    mixtral_recipe, nemotron_h_recipe, phi3_recipe, qwen2_recipe, qwen3_recipe, qwen3_next_recipe,
    qwen4_exp_recipe;

// The usual places in a layer.
static inline Place attention_place(int layer) {
    return (Place){layer, "input_layernorm", "self_attn"};
}

static inline Place mlp_place(int layer) {
    return (Place){layer, "post_attention_layernorm", "mlp"};
}

void model_add(Model *model, Sublayer *sublayer);

// Adds attention and then an MLP, for each layer.
void model_add_dense_layers(Model *model, AttentionStyle attention, MlpStyle mlp);
