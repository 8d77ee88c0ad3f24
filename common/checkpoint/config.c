#include "common/checkpoint/config.h"

#include <math.h>

#include "common/checkpoint/config_parts.h"
#include "common/checkpoint/model_files.h"

// A switched window needs use_sliding_window. In Qwen2's way, it also spares the first layers.
typedef enum { WINDOW_NEVER, WINDOW_ALL_LAYERS, WINDOW_SWITCHED_ALL, WINDOW_SWITCHED } WindowStyle;

// The values that transformers takes for a field that is absent; 0 derives it from the others.
static const struct {
    const char *name;
    int max_length, kv_heads, head_size;
    WindowStyle window;
    int window_size;
    double norm_epsilon;
    double rotary_share, theta; // 0 for a family without positions, or with latents
} families[FAMILY_COUNT] = {
    [FAMILY_LLAMA] = {"llama", 2048, 0, 0, WINDOW_NEVER, 0, 1e-6, 1, 1e4},
    [FAMILY_MISTRAL] = {"mistral", 131072, 8, 0, WINDOW_ALL_LAYERS, 4096, 1e-6, 1, 1e4},
    [FAMILY_PHI3] = {"phi3", 4096, 0, 0, WINDOW_ALL_LAYERS, 0, 1e-5, 1, 1e4},
    [FAMILY_QWEN2] = {"qwen2", 32768, 32, 0, WINDOW_SWITCHED, 4096, 1e-6, 1, 1e4},
    [FAMILY_QWEN3] = {"qwen3", 32768, 32, 128, WINDOW_SWITCHED, 4096, 1e-6, 1, 1e4},
    [FAMILY_MIXTRAL] = {"mixtral", 131072, 8, 0, WINDOW_ALL_LAYERS, 0, 1e-5, 1, 1e6},
    [FAMILY_QWEN3_MOE] = {"qwen3_moe", 32768, 4, 0, WINDOW_SWITCHED_ALL, 4096, 1e-6, 1, 1e4},
    [FAMILY_NEMOTRON_H] = {"nemotron_h", 4096, 8, 128, WINDOW_NEVER, 0, 1e-5},
    [FAMILY_DEEPSEEK_V3] = {"deepseek_v3", 4096, .norm_epsilon = 1e-6},
    [FAMILY_GLM5_NEXT] = {"glm5_next", 1 << 20, .norm_epsilon = 1e-5},
    [FAMILY_QWEN3_NEXT] = {"qwen3_next", 32768, 2, 256, WINDOW_NEVER, 0, 1e-6, 0.25, 1e4},
    [FAMILY_QWEN3_5] = {"qwen3_5", 32768, 4, 256, WINDOW_NEVER, 0, 1e-6, 0.25, 1e4},
    [FAMILY_QWEN3_5_MOE] = {"qwen3_5_moe", 32768, 2, 256, WINDOW_NEVER, 0, 1e-6, 0.25, 1e4},
    [FAMILY_QWEN4_EXP] = {"qwen4_exp", 32768, 2, 256, WINDOW_NEVER, 0, 1e-6, 1, 1e4},
};

static bool same_rope(const RopeConfig *a, const RopeConfig *b) {
    if (a->kind != b->kind || a->theta != b->theta)
        return false;
    for (size_t i = 0; i < COUNT_OF(a->divisors); i++)
        if (a->divisors[i] != b->divisors[i])
            return false;
    return a->kind == ROPE_PLAIN || a->kind == ROPE_DIVIDED ||
           (a->factor == b->factor && a->amplitude == b->amplitude &&
            a->sharpness == b->sharpness && a->original_length == b->original_length &&
            a->slow_turns == b->slow_turns && a->fast_turns == b->fast_turns &&
            a->truncate == b->truncate);
}

const char *config_difference(const ModelConfig *a, const ModelConfig *b) {
    const struct {
        bool same;
        const char *name;
    } settings[] = {
        {a->family == b->family, "model_type"},
        {a->layers == b->layers, "num_hidden_layers"},
        {a->heads == b->heads, "num_attention_heads"},
        {a->kv_heads == b->kv_heads, "num_key_value_heads"},
        {a->head_size == b->head_size, "head_dim"},
        {a->norm_epsilon == b->norm_epsilon, "rms_norm_eps"},
        {a->quantization.zero_offset == b->quantization.zero_offset, "GPTQ checkpoint_format"},
        {same_rope(&a->rope, &b->rope) && a->unrotated == b->unrotated, "rope settings"},
        {a->latent.adjacent == b->latent.adjacent, "rope_interleave"},
        {a->swiglu_limit == b->swiglu_limit, "swiglu_limit"},
        {a->recurrence.least_log_decay == b->recurrence.least_log_decay, "linear_lower_bound"},
        {a->mixture.per_token == b->mixture.per_token, "num_experts_per_tok"},
        {a->mixture.renormalizes == b->mixture.renormalizes, "norm_topk_prob"},
        {a->mixture.scale == b->mixture.scale, "routed_scaling_factor"},
        {a->mixture.groups == b->mixture.groups && a->mixture.top_groups == b->mixture.top_groups,
         "groups of experts"},
        {a->recurrence.groups == b->recurrence.groups && a->recurrence.heads == b->recurrence.heads,
         "recurrent heads"},
        {memcmp(a->windows, b->windows, MIN(a->layers, b->layers) * sizeof *a->windows) == 0,
         "sliding_window"},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!settings[i].same)
            return settings[i].name;
    return config_streams_difference(a, b);
}

const char *family_name(Family family) {
    return families[family].name;
}

// Whether a model_type is that of a multimodal model, or of its text part.
static bool may_be_wrapped(const char *type) {
    static const char *const starts[] = {"glm5_next", "qwen3_5", "qwen4_exp"};
    for (size_t i = 0; type && i < COUNT_OF(starts); i++)
        if (strncmp(type, starts[i], strlen(starts[i])) == 0)
            return true;
    return false;
}

static void read_family(ModelConfig *config, Fields *file) {
    const char *name = fields_string(file, "model_type", "");
    char known[256] = "";
    for (Family family = 0; family < FAMILY_COUNT; family++) {
        const size_t length = strlen(families[family].name);
        if (strncmp(name, families[family].name, length) == 0 &&
            (!name[length] || (may_be_wrapped(name) && strcmp(name + length, "_text") == 0))) {
            config->wrapped = fields_get(file, "text_config") != NULL;
            config->family = family;
            return;
        }
        const size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "",
                 families[family].name);
    }
    FIELDS_FAIL(file, CODE_UNIMPLEMENTED,
                "model_type \"%.80s\" is not a family that Rouse knows (%s)", name, known);
}

static void refuse_unsupported(Fields *file) {
    const char *activation = fields_string(file, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "hidden_act \"%.80s\" is not supported, only silu",
                    activation);
    if (fields_bool(file, "rope_interleaved", false))
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "rope_interleaved is not supported");
    if (!fields_bool(file, "is_causal", true))
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "is_causal is false, but attention must be causal");
    if (json_object_size(fields_get(file, "per_layer_config")) > 0)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "per_layer_config is not supported");
}

// A field that is null derives its value; one that is absent takes the family's.
static int family_int(Fields *file, const char *name, int family_value, int derived, int max) {
    const bool absent = !json_object_get(file->object, name);
    return fields_int(file, name, absent && family_value ? family_value : derived, 1, max);
}

static void read_sizes(ModelConfig *config, Fields *file) {
    const Family family = config->family;
    config->vocab = fields_int(file, "vocab_size", REQUIRED, 1, MAX_WIDTH);
    config->hidden = fields_int(file, "hidden_size", REQUIRED, 1, MAX_WIDTH);
    config_read_layers(config, file);
    config->heads = fields_int(file, "num_attention_heads", REQUIRED, 1, MAX_HEADS);
    config->max_length =
        fields_int(file, "max_position_embeddings", families[family].max_length, 2, MAX_LENGTH);
}

static void read_heads(ModelConfig *config, Fields *file) {
    const Family family = config->family;
    config->kv_heads = family_int(file, "num_key_value_heads", families[family].kv_heads,
                                  config->heads, MAX_HEADS);
    const bool is_older = family == FAMILY_NEMOTRON_H && fields_get(file, "attention_head_dim");
    config->head_size =
        family_int(file, is_older ? "attention_head_dim" : "head_dim", families[family].head_size,
                   config->hidden / config->heads, 1024);
    if (config->heads % config->kv_heads != 0)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)",
                    config->heads, config->kv_heads);
    if (config->head_size < 2 || config->head_size > 1024 || config->head_size % 2 != 0)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "head_dim is %d, but must be even and from 2 to 1024", config->head_size);
    config->unrotated = config->head_size;
    if (families[family].rotary_share > 0)
        config_read_rope(config, file, families[family].rotary_share, families[family].theta);
}

static void read_windows(ModelConfig *config, Fields *file) {
    config->windows = NEW_ARRAY(int, config->layers);
    const WindowStyle style = families[config->family].window;
    if (style == WINDOW_NEVER)
        return;
    // Qwen2.5 names a sliding_window that use_sliding_window then cancels.
    const bool on = style == WINDOW_ALL_LAYERS || fields_bool(file, "use_sliding_window", false);
    const int window =
        on ? family_int(file, "sliding_window", families[config->family].window_size, 0, INT_MAX)
           : 0;
    const int first =
        on && style == WINDOW_SWITCHED ? fields_int(file, "max_window_layers", 28, 0, INT_MAX) : 0;
    const json_t *types = fields_get(file, "layer_types");
    // With no window the list's length says nothing, so num_hidden_layers can be overridden alone.
    if (types && window > 0 && json_array_size(types) != (size_t)config->layers)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "layer_types must be a list of %d, one for each layer", config->layers);

    for (int layer = 0; layer < config->layers && file->ok; layer++) {
        const json_t *listed = json_array_get(types, layer);
        const char *type = json_is_string(listed) ? json_string_value(listed) : "";
        const bool slides = listed ? strcmp(type, "sliding_attention") == 0 : layer >= first;
        if (listed && !slides && strcmp(type, "full_attention") != 0)
            FIELDS_FAIL(file, CODE_UNIMPLEMENTED,
                        "layer_types[%d] must be full_attention or sliding_attention", layer);
        if (listed && slides && window == 0)
            FIELDS_FAIL(file, CODE_INVALID_ARGUMENT, "layer_types[%d] is sliding_attention, but %s",
                        layer, on ? "sliding_window is null" : "use_sliding_window is false");
        config->windows[layer] = slides ? MIN(window, MAX_LENGTH) : 0;
    }
}

// An override wins in whichever spelling the file has, and a new scaling keeps the file's theta.
static void make_way_for(json_t *root, const json_t *changes) {
    if (json_object_get(changes, "torch_dtype"))
        json_object_del(root, "dtype");
    const bool rescaled =
        json_object_get(changes, "rope_parameters") || json_object_get(changes, "rope_scaling");
    if (!rescaled && !json_object_get(changes, "rope_theta"))
        return;
    static const char *const spellings[] = {"rope_parameters", "rope_scaling"};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        json_t *rope = json_object_get(root, spellings[i]);
        json_t *theta = json_object_get(rope, "rope_theta");
        if (theta) {
            json_object_set(root, "rope_theta", theta);
            json_object_del(rope, "rope_theta");
        }
        if (rescaled)
            json_object_del(root, spellings[i]);
    }
}

// A multimodal wrapper has its text model's settings in text_config. Either may tie the head.
static void lift_text_config(json_t *root) {
    const bool tied = json_is_true(json_object_get(root, "tie_word_embeddings"));
    json_t *text = json_incref(json_object_get(root, "text_config"));
    const char *key;
    json_t *value;
    json_object_foreach (text, key, value) {
        if (!json_is_null(value) || !json_object_get(root, key))
            json_object_set(root, key, value);
    }
    if (tied)
        json_object_set(root, "tie_word_embeddings", json_true());
    json_decref(text);
}

static json_t *read_config_file(const char *dir, const char *overrides, Error *err) {
    json_t *root = model_file_read(dir, "config.json", err);
    const char *type = json_string_value(json_object_get(root, "model_type"));
    const bool wrapped = may_be_wrapped(type);
    if (wrapped)
        lift_text_config(root);
    if (!root || !overrides || !*overrides)
        return root;
    json_error_t fault;
    json_t *changes = json_loads(overrides, 0, &fault);
    if (wrapped)
        lift_text_config(changes);
    make_way_for(root, changes);
    if (json_object_update(root, changes) != 0) {
        error_set(err, CODE_INVALID_ARGUMENT, "--hf-overrides must be a JSON object%s%s",
                  changes ? "" : ": ", changes ? "" : fault.text);
        json_decref(root);
        root = NULL;
    }
    json_decref(changes);
    return root;
}

bool config_load(ModelConfig *config, const char *dir, const char *overrides, Error *err) {
    *config = (ModelConfig){0};
    Fields file = {read_config_file(dir, overrides, err), err, true};
    if (!file.object)
        return false;

    read_family(config, &file);
    refuse_unsupported(&file);
    json_t *declared = fields_get(&file, "quantization_config");
    declared = declared ? declared : fields_get(&file, "compression_config"); // its old name
    file.ok = file.ok && quant_config_load(&config->quantization, declared, dir, err);
    read_sizes(config, &file);
    (family_has_latents(config->family) ? config_read_latent : read_heads)(config, &file);
    read_windows(config, &file);
    if (config->family == FAMILY_QWEN4_EXP) {
        config_read_gated_streams(config, &file);
        config_read_mean_index(config, &file);
        config_read_ngrams(config, &file);
    }
    if (config->family == FAMILY_GLM5_NEXT) {
        config_read_balanced_streams(config, &file);
        config_read_learned_index(config, &file);
    }
    const char *epsilon =
        config->family == FAMILY_NEMOTRON_H ? "layer_norm_epsilon" : "rms_norm_eps";
    config->norm_epsilon =
        (float)fields_number(&file, epsilon, families[config->family].norm_epsilon, 0, 1);
    config->tied = fields_bool(&file, "tie_word_embeddings", false);
    config->attention_bias = fields_bool(&file, "attention_bias", false);
    config->mlp_bias = fields_bool(&file, "mlp_bias", false);
    const char *type =
        fields_string(&file, "dtype", fields_string(&file, "torch_dtype", "float32"));
    if (!dtype_parse(&config->type, type))
        FIELDS_FAIL(&file, CODE_UNIMPLEMENTED, "dtype \"%.80s\" is not supported", type);

    json_decref(file.object);
    if (file.ok)
        return true;
    config_clear(config);
    return model_file_blame(dir, "config.json", err);
}

void config_clear(ModelConfig *config) {
    quant_config_clear(&config->quantization);
    free(config->windows);
    free(config->kinds);
    config->windows = NULL;
    config->kinds = NULL;
}

// eos_token_id is one id or a list of them.
static void read_eos_ids(GenerationConfig *config, Fields *file) {
    const json_t *ids = fields_get(file, "eos_token_id");
    const size_t count = json_is_array(ids) ? json_array_size(ids) : ids != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(ids) ? json_array_get(ids, i) : ids;
        const double value = json_number_value(id);
        if (!json_is_number(id) || value != floor(value))
            FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                        "eos_token_id must be a token id or a list of them");
        else if (value >= 0 && value < MAX_WIDTH) // -1 means none
            VEC_PUSH(&config->eos_ids, (int32_t)value);
    }
}

static void read_sampling(GenerationConfig *config, Fields *file) {
    config->temperature = (float)fields_number(file, "temperature", config->temperature, 0, 1e6);
    config->top_k = fields_int(file, "top_k", config->top_k, -1, INT_MAX);
    config->top_p = (float)fields_number(file, "top_p", config->top_p, 0, 1);
    config->min_p = (float)fields_number(file, "min_p", config->min_p, 0, 1);
    config->repetition_penalty =
        (float)fields_number(file, "repetition_penalty", config->repetition_penalty, 1e-3, 1e3);
    config->max_new_tokens = fields_int(file, "max_new_tokens", config->max_new_tokens, 0, INT_MAX);
}

bool generation_config_load(GenerationConfig *config, const char *dir, const char *overrides,
                            bool use_sampling, Error *err) {
    *config = (GenerationConfig){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    Fields file = {read_config_file(dir, overrides, err), err, true};
    if (!file.object)
        return false;
    read_eos_ids(config, &file);
    json_decref(file.object);
    if (!file.ok)
        return model_file_blame(dir, "config.json", err);

    file.object = model_file_read(dir, "generation_config.json", err);
    if (!file.object)
        return err->code == CODE_NOT_FOUND;
    read_eos_ids(config, &file);
    if (use_sampling)
        read_sampling(config, &file);
    json_decref(file.object);
    return file.ok || model_file_blame(dir, "generation_config.json", err);
}

bool generation_config_override(GenerationConfig *config, const char *json, Error *err) {
    static const char *const names[] = {"temperature",        "top_k",         "top_p", "min_p",
                                        "repetition_penalty", "max_new_tokens"};
    Fields fields = {json_loads(json, 0, NULL), err, true};
    if (!json_is_object(fields.object))
        FIELDS_FAIL(&fields, CODE_INVALID_ARGUMENT, "expected a JSON object");
    read_sampling(config, &fields);
    config->token_limit = fields_int(&fields, "max_new_tokens", 0, 0, INT_MAX);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        json_object_del(fields.object, names[i]);
    if (json_object_size(fields.object) > 0)
        FIELDS_FAIL(&fields, CODE_INVALID_ARGUMENT, "%.80s is not supported",
                    json_object_iter_key(json_object_iter(fields.object)));
    json_decref(fields.object);
    return fields.ok;
}

void generation_config_clear(GenerationConfig *config) {
    VEC_FREE(&config->eos_ids);
}
