// Reads what kinds of layers a model has, and the sizes of their experts and recurrences.
#include "common/checkpoint/config_parts.h"

enum { MOST_EXPERTS = 1024, MOST_PER_TOKEN = 32 };

static bool is(const char *text, const char *word) {
    return text && strcmp(text, word) == 0;
}

// The first of a field's spellings, unless only the second is there.
static const char *spelled(const Fields *file, const char *first, const char *second) {
    return !fields_get(file, first) && fields_get(file, second) ? second : first;
}

static void expect_text(Fields *file, const char *name, const char *only) {
    const char *given = fields_string(file, name, only);
    if (!is(given, only))
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "%s \"%.80s\" is not supported, only %s", name, given,
                    only);
}

static void expect_flag(Fields *file, const char *name, bool only) {
    if (fields_bool(file, name, only) != only)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "%s must be %s", name, only ? "true" : "false");
}

// Kinds.

// By either of transformers' names for it, or by its letter in Nemotron's pattern.
static LayerKind kind_named(const char *name, char letter) {
    if (letter == 'M' || is(name, "linear_attention") || is(name, "mamba"))
        return (LayerKind){MIXER_RECURRENT};
    if (letter == '*' || is(name, "full_attention") || is(name, "attention"))
        return (LayerKind){MIXER_ATTENTION};
    return (LayerKind){MIXER_NONE, letter == 'E' || is(name, "moe")   ? FEED_EXPERTS
                                   : letter == '-' || is(name, "mlp") ? FEED_MLP
                                                                      : FEED_NONE};
}

// Each layer is one block, and the list decides how many there are.
static void read_nemotron_kinds(ModelConfig *config, Fields *file) {
    const char *field = spelled(file, "layers_block_type", "hybrid_override_pattern");
    const json_t *list = fields_get(file, field);
    const char *pattern = json_string_value(list);
    const size_t count = pattern ? strlen(pattern) : json_array_size(list);
    if (count < 1 || count > MAX_LAYERS)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT, "%s must name from 1 to %d layers", field,
                    MAX_LAYERS);
    config->layers = file->ok ? (int)count : 1;
    config->kinds = NEW_ARRAY(LayerKind, config->layers);
    for (int i = 0; i < config->layers && file->ok; i++) {
        const LayerKind kind = config->kinds[i] =
            pattern ? kind_named(NULL, pattern[i])
                    : kind_named(json_string_value(json_array_get(list, i)), '\0');
        if (kind.mixer == MIXER_NONE && kind.feed == FEED_NONE)
            FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "%s has an unknown kind for layer %d", field, i);
    }
}

static void read_delta_mixers(ModelConfig *config, Fields *file) {
    const json_t *list = fields_get(file, "layer_types");
    const int interval = fields_int(file, "full_attention_interval", 4, 1, INT_MAX);
    for (int i = 0; i < config->layers; i++) {
        const char *usual = (i + 1) % interval ? "linear_attention" : "full_attention";
        const char *name = list ? json_string_value(json_array_get(list, i)) : usual;
        const bool is_sparse =
            config->family == FAMILY_QWEN4_EXP && is(name, "qwen_sparse_attention");
        config->kinds[i].mixer = is_sparse ? MIXER_ATTENTION : kind_named(name, '\0').mixer;
        if (config->kinds[i].mixer == MIXER_NONE)
            FIELDS_FAIL(file, CODE_UNIMPLEMENTED,
                        "layer_types[%d] must be full_attention or linear_attention", i);
    }
}

static bool has_experts(const ModelConfig *config, Fields *file, int layer) {
    if (config->family == FAMILY_DEEPSEEK_V3)
        return layer >= fields_int(file, "first_k_dense_replace", 3, 0, INT_MAX);
    if (config->family != FAMILY_QWEN3_MOE && config->family != FAMILY_QWEN3_NEXT)
        return config->family == FAMILY_MIXTRAL || config->family >= FAMILY_QWEN3_5_MOE;
    const json_t *dense = fields_get(file, "mlp_only_layers");
    for (size_t i = 0; i < json_array_size(dense); i++)
        if (json_number_value(json_array_get(dense, i)) == layer)
            return false;
    return (layer + 1) % fields_int(file, "decoder_sparse_step", 1, 1, INT_MAX) == 0;
}

static void read_kinds(ModelConfig *config, Fields *file) {
    config->layers = fields_int(file, "num_hidden_layers", REQUIRED, 1, MAX_LAYERS);
    config->kinds = NEW_ARRAY(LayerKind, config->layers);
    for (int i = 0; i < config->layers; i++)
        config->kinds[i] =
            (LayerKind){MIXER_ATTENTION, has_experts(config, file, i) ? FEED_EXPERTS : FEED_MLP};
    if (config->family == FAMILY_GLM5_NEXT)
        config_read_glm_kinds(config, file);
    config->gated_attention = config->family >= FAMILY_QWEN3_NEXT;
    if (config->gated_attention)
        read_delta_mixers(config, file);
}

// Sizes.

// `mixture` comes with the family's usual scale and groups.
static void read_sigmoid_router(MixtureConfig *mixture, Fields *file) {
    mixture->scale = (float)fields_number(file, "routed_scaling_factor", mixture->scale, 1e-6, 1e6);
    mixture->groups = fields_int(file, "n_group", mixture->groups, 1, mixture->experts);
    mixture->top_groups = fields_int(file, "topk_group", mixture->top_groups, 1, mixture->groups);
    const int size = mixture->experts / mixture->groups;
    if (mixture->experts % mixture->groups != 0 || (mixture->groups > 1 && size < 2) ||
        mixture->top_groups > mixture->groups || size * mixture->top_groups < mixture->per_token)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "n_group must cut the experts into equal groups of two or more, and topk_group "
                    "of those must hold num_experts_per_tok");
}

static void read_nemotron_router(MixtureConfig *mixture, int hidden, Fields *file) {
    mixture->shared_width =
        fields_int(file, "moe_shared_expert_intermediate_size", REQUIRED, 1, MAX_WIDTH);
    read_sigmoid_router(mixture, file);
    mixture->bottleneck = fields_int(file, "moe_latent_size", 0, 1, hidden);
    if (mixture->bottleneck % 16 != 0)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "moe_latent_size must be a multiple of 16, not %d",
                    mixture->bottleneck);
}

// The shared experts are one wide one.
static void read_deepseek_router(MixtureConfig *mixture, Fields *file, bool usually_grouped) {
    mixture->shared_width =
        mixture->width * fields_int(file, "n_shared_experts", 1, 1, MAX_WIDTH / mixture->width);
    mixture->scale = 2.5F;
    mixture->groups = usually_grouped ? 8 : 1;
    mixture->top_groups = usually_grouped ? 4 : 1;
    read_sigmoid_router(mixture, file);
    expect_text(file, "scoring_func", "sigmoid");
    expect_text(file, "topk_method", "noaux_tc");
    if (fields_int(file, "moe_layer_freq", 1, 0, INT_MAX) != 1)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "moe_layer_freq must be 1");
}

static void read_mixture(ModelConfig *config, Fields *file) {
    const Family family = config->family;
    MixtureConfig *mixture = &config->mixture;
    const char *count = family == FAMILY_NEMOTRON_H || family_has_latents(family)
                            ? "n_routed_experts"
                            : spelled(file, "num_experts", "num_local_experts");
    const char *width = family == FAMILY_MIXTRAL ? "intermediate_size" : "moe_intermediate_size";
    mixture->experts = fields_int(file, count, REQUIRED, 1, MOST_EXPERTS);
    mixture->per_token =
        fields_int(file, "num_experts_per_tok", REQUIRED, 1, MIN(mixture->experts, MOST_PER_TOKEN));
    mixture->width = fields_int(file, width, REQUIRED, 1, MAX_WIDTH);
    mixture->renormalizes = family == FAMILY_MIXTRAL || family == FAMILY_QWEN3_5_MOE ||
                            fields_bool(file, "norm_topk_prob", family != FAMILY_QWEN3_MOE);
    mixture->groups = mixture->top_groups = 1;
    mixture->scale = 1;
    if (family == FAMILY_NEMOTRON_H)
        read_nemotron_router(mixture, config->hidden, file);
    else if (family_has_latents(family))
        read_deepseek_router(mixture, file, family == FAMILY_DEEPSEEK_V3);
    else if (family >= FAMILY_QWEN3_NEXT)
        mixture->shared_width =
            fields_int(file, "shared_expert_intermediate_size", REQUIRED, 1, MAX_WIDTH);
}

static void read_mamba(RecurrenceConfig *mamba, Fields *file) {
    mamba->groups = fields_int(file, spelled(file, "mamba_n_groups", "n_groups"), 8, 1, MAX_HEADS);
    mamba->heads = fields_int(file, "mamba_num_heads", 128, 1, MAX_HEADS);
    mamba->key_size = fields_int(file, "ssm_state_size", 128, 1, MOST_STATE_CHANNELS);
    mamba->value_size = fields_int(file, "mamba_head_dim", 64, 1, MOST_STATE_CHANNELS);
    mamba->taps = fields_int(file, spelled(file, "mamba_d_conv", "conv_kernel"), 4, 2, 4);
    mamba->convolution_bias =
        fields_bool(file, spelled(file, "mamba_conv_bias", "use_conv_bias"), true);
    expect_text(file, "mamba_hidden_act", "silu");
    expect_flag(file, "use_bias", false);

    // transformers 5 writes infinity as an object.
    const json_t *limits = fields_get(file, spelled(file, "mamba_dt_limit", "time_step_limit"));
    const json_t *low = json_array_get(limits, 0), *high = json_array_get(limits, 1);
    if (json_number_value(low) > 0 || (json_is_number(high) && json_number_value(high) < 1e30))
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "time_step_limit must be from 0 to infinity");
}

static void read_delta_net(RecurrenceConfig *net, Fields *file) {
    net->groups = fields_int(file, "linear_num_key_heads", 16, 1, MAX_HEADS);
    net->heads = fields_int(file, "linear_num_value_heads", 32, 1, MAX_HEADS);
    net->key_size = fields_int(file, "linear_key_head_dim", 128, 1, MOST_STATE_CHANNELS);
    net->value_size = fields_int(file, "linear_value_head_dim", 128, 1, MOST_STATE_CHANNELS);
    net->taps = fields_int(file, "linear_conv_kernel_dim", 4, 2, 4);
    expect_flag(file, "attn_output_gate", true);
    const char *gate = fields_string(file, "output_gate_type", "silu");
    if (!is(gate, "swish") && !net->sigmoid_gate)
        expect_text(file, "output_gate_type", "silu");
}

void config_read_layers(ModelConfig *config, Fields *file) {
    const bool is_nemotron = config->family == FAMILY_NEMOTRON_H;
    if (is_nemotron) {
        read_nemotron_kinds(config, file);
        expect_text(file, "mlp_hidden_act", "relu2");
        expect_flag(file, "mlp_bias", false);
    } else {
        read_kinds(config, file);
    }
    RecurrenceConfig *recurrence = &config->recurrence;
    bool attends = false, has_mlp = false;
    for (const LayerKind *kind = config->kinds; kind < config->kinds + config->layers; kind++) {
        attends |= kind->mixer == MIXER_ATTENTION;
        has_mlp |= kind->feed == FEED_MLP;
        recurrence->layers += kind->mixer == MIXER_RECURRENT;
        config->mixture.layers += kind->feed == FEED_EXPERTS;
    }
    if (!attends)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "a model needs a layer of attention");
    if (has_mlp)
        config->intermediate = fields_int(file, "intermediate_size", REQUIRED, 1, MAX_WIDTH);
    if (config->mixture.layers > 0)
        read_mixture(config, file);
    if (recurrence->layers == 0)
        return;
    recurrence->sigmoid_gate = config->family == FAMILY_QWEN4_EXP &&
                               is(fields_string(file, "output_gate_type", ""), "sigmoid");
    (is_nemotron                          ? read_mamba
     : config->family == FAMILY_GLM5_NEXT ? config_read_kimi
                                          : read_delta_net)(recurrence, file);
    if (recurrence->heads % recurrence->groups != 0)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "the recurrent layers' %d heads do not make %d equal groups", recurrence->heads,
                    recurrence->groups);
}
