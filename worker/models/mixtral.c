// Mixtral: Mistral with experts. Its releases and transformers' modules name them differently.
#include "worker/models/model.h"

// The first spelling is the releases'.
static const char *choose(const Trunk *trunk, const char *const *spellings) {
    return names_choose(&trunk->registry->names, trunk->survey->checkpoint, spellings,
                        spellings[0]);
}

static void build(Model *model, const ModelConfig *config) {
    static const char *const blocks[] = {".block_sparse_moe", ".mlp", NULL};
    static const char *const matrices[][3] = {
        {".w1", ".gate_proj"}, {".w3", ".up_proj"}, {".w2", ".down_proj"}};
    Trunk *trunk = &model->trunk;
    const char *block = choose(trunk, blocks) + strlen(".");
    const ExpertsStyle experts = {choose(trunk, matrices[0]), choose(trunk, matrices[1]),
                                  choose(trunk, matrices[2])};
    for (int layer = 0; layer < config->layers; layer++) {
        model_add(model, attention_new(trunk, attention_place(layer), (AttentionStyle){0}));
        model_add(model, experts_new(trunk, (Place){layer, mlp_place(layer).norm, block}, experts));
    }
}

const Recipe mixtral_recipe = {build};
