#include "common/checkpoint/gguf_model.h"

#include <math.h>

#include "common/checkpoint/fields.h"

#define DIVISORS "rope_freqs.weight"

enum { GATING_SOFTMAX = 1 };
enum { LARGE = 1 << 26, MAX_EXPERTS = 4096 }; // config.c has the real limits

typedef struct {
    const char *name;
    const char *family;       // its model_type
    const char *with_experts; // the model_type of a file that has them, or NULL
    bool has_window;
} Architecture;

// Mistral's and Mixtral's files say llama.
static const Architecture architectures[] = {
    {"llama", "llama", "mixtral", .has_window = true},
    {"phi3", "phi3", .has_window = true},
    {"qwen2", "qwen2"},
    {"qwen3", "qwen3"},
    {"qwen3moe", "qwen3_moe", "qwen3_moe"},
};

// The file's keys that start with the name of its architecture, which are taken one by one. What
// is left in the end is a setting that Rouse does not know.
typedef struct {
    const Gguf *gguf;
    const Architecture *architecture;
    Fields fields; // owns its object
    char key[80];  // the latest one named
} Settings;

static const char *key_of(Settings *settings, const char *name) {
    snprintf(settings->key, sizeof settings->key, "%s.%s", settings->architecture->name, name);
    return settings->key;
}

static bool has(Settings *settings, const char *name) {
    return fields_get(&settings->fields, key_of(settings, name));
}

static void drop(Settings *settings, const char *name) {
    json_object_del(settings->fields.object, key_of(settings, name));
}

static int take_int(Settings *settings, const char *name, int fallback, int min) {
    const int value = fields_int(&settings->fields, key_of(settings, name), fallback, min, LARGE);
    drop(settings, name);
    return value;
}

static double take_number(Settings *settings, const char *name, double fallback) {
    const double value =
        fields_number(&settings->fields, key_of(settings, name), fallback, 0, 1e30);
    drop(settings, name);
    return value;
}

static bool take_bool(Settings *settings, const char *name, bool fallback) {
    const bool value = fields_bool(&settings->fields, key_of(settings, name), fallback);
    drop(settings, name);
    return value;
}

// Takes a setting that Rouse has in one value only.
static void demand(Settings *settings, const char *name, double only) {
    const double value = take_number(settings, name, only);
    if (value != only)
        FIELDS_FAIL(&settings->fields, CODE_UNIMPLEMENTED, "%s is %g, and only %g is supported",
                    settings->key, value, only);
}

static const Architecture *find_architecture(Fields *file) {
    const char *name = fields_string(file, "general.architecture", "");
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (strcmp(name, architectures[i].name) == 0)
            return &architectures[i];
    FIELDS_FAIL(file, CODE_UNIMPLEMENTED,
                "general.architecture \"%.80s\" is not one that Rouse reads from GGUF (llama, "
                "phi3, qwen2, qwen3, qwen3moe)",
                name);
    return architectures;
}

static Settings settings_open(const Gguf *gguf, Error *err) {
    Fields file = {gguf->metadata, err, true};
    const char *kind = fields_string(&file, "general.type", "model");
    if (strcmp(kind, "model") != 0)
        FIELDS_FAIL(&file, CODE_UNIMPLEMENTED, "general.type is \"%.80s\", and not a model", kind);
    const Architecture *architecture = find_architecture(&file);
    Settings settings = {gguf, architecture, {json_object(), err, file.ok}};
    const char *prefix = key_of(&settings, ""), *key;
    json_t *value;
    json_object_foreach (gguf->metadata, key, value)
        if (strncmp(key, prefix, strlen(prefix)) == 0)
            json_object_set(settings.fields.object, key, value);
    return settings;
}

static bool is(const Settings *settings, const char *architecture) {
    return strcmp(settings->architecture->name, architecture) == 0;
}

// Converters write zeros for some things that a model does not have, such as experts.
static void refuse_the_rest(Settings *settings) {
    drop(settings, "tensor_data_layout");
    drop(settings, "rope.scaling.finetuned");
    if (!take_bool(settings, "attention.causal", true))
        FIELDS_FAIL(&settings->fields, CODE_UNIMPLEMENTED,
                    "%s is false, but attention must be causal", settings->key);
    const char *key;
    const json_t *value;
    json_object_foreach (settings->fields.object, key, value)
        if (!json_is_false(value) && !(json_is_number(value) && json_number_value(value) == 0))
            FIELDS_FAIL(&settings->fields, CODE_UNIMPLEMENTED,
                        "the setting %.200s is not supported", key);
}

static void set_int(json_t *object, const char *name, int64_t value) {
    json_object_set_new(object, name, json_integer(value));
}

static void set_number(json_t *object, const char *name, double value) {
    json_object_set_new(object, name, json_real(value));
}

static void set_string(json_t *object, const char *name, const char *value) {
    json_object_set_new(object, name, json_string(value));
}

// Gives the size of a head.
static int read_sizes(json_t *config, Settings *settings) {
    const int hidden = take_int(settings, "embedding_length", REQUIRED, 1);
    const int heads = take_int(settings, "attention.head_count", REQUIRED, 1);
    const int head_size = take_int(settings, "attention.key_length", hidden / heads, 1);
    set_int(config, "hidden_size", hidden);
    set_int(config, "num_attention_heads", heads);
    set_int(config, "head_dim", head_size);
    set_int(config, "num_key_value_heads", take_int(settings, "attention.head_count_kv", heads, 1));
    set_int(config, "intermediate_size", take_int(settings, "feed_forward_length", REQUIRED, 1));
    set_int(config, "num_hidden_layers", take_int(settings, "block_count", REQUIRED, 1));
    set_int(config, "max_position_embeddings", take_int(settings, "context_length", REQUIRED, 1));
    demand(settings, "attention.value_length", head_size);
    demand(settings, "rope.dimension_count", head_size);

    // Of the three that may tell, only the embedding always counts the padding rows.
    const Tensor *embedding = gguf_tensor(settings->gguf, "token_embd.weight");
    const int tokens = (int)gguf_list_size(settings->gguf, "tokenizer.ggml.tokens");
    const int stated = take_int(settings, "vocab_size", tokens, 1);
    set_int(config, "vocab_size", embedding ? embedding->shape.sizes[0] : stated);
    return head_size;
}

static void read_yarn(json_t *rope, Settings *settings, int original_length) {
    if (original_length > 0)
        set_int(rope, "original_max_position_embeddings", original_length);
    if (has(settings, "rope.scaling.yarn_attn_factor"))
        set_number(rope, "attention_factor",
                   take_number(settings, "rope.scaling.yarn_attn_factor", REQUIRED));
    set_number(rope, "beta_fast", take_number(settings, "rope.scaling.yarn_beta_fast", 32));
    set_number(rope, "beta_slow", take_number(settings, "rope.scaling.yarn_beta_slow", 1));
    json_object_set_new(rope, "truncate",
                        json_boolean(take_bool(settings, "rope.scaling.yarn_truncate", true)));
    demand(settings, "rope.scaling.yarn_ext_factor", 1);
}

// The converter turns Llama 3's scaling into what each frequency is divided by.
static void read_divisors(json_t *rope, Settings *settings, const Tensor *tensor, int head_size) {
    if (json_object_get(rope, "rope_type"))
        FIELDS_FAIL(&settings->fields, CODE_UNIMPLEMENTED,
                    DIVISORS " together with %s is not supported",
                    key_of(settings, "rope.scaling.factor"));
    if (!tensor->has_type || head_size > 1024 ||
        !shape_equal(&tensor->shape, &(Shape){1, {head_size / 2}})) {
        FIELDS_FAIL(&settings->fields, CODE_INVALID_ARGUMENT,
                    DIVISORS " is %s of shape %s, but heads of %d need %d floats",
                    tensor->type_name, shape_text(&tensor->shape).text, head_size, head_size / 2);
        return;
    }
    float values[512];
    convert_floats(values, DTYPE_F32, tensor->data, tensor->type, (size_t)head_size / 2);
    json_t *list = json_array();
    for (int i = 0; i < head_size / 2; i++)
        json_array_append_new(list, isfinite(values[i]) ? json_real(values[i]) : json_null());
    set_string(rope, "rope_type", "rope_freqs");
    json_object_set_new(rope, "divisors", list);
}

static json_t *read_rope(Settings *settings, int head_size) {
    json_t *rope = json_object();
    set_number(rope, "rope_theta", take_number(settings, "rope.freq_base", 1e4));
    if (gguf_tensor(settings->gguf, "rope_factors_long.weight"))
        FIELDS_FAIL(&settings->fields, CODE_UNIMPLEMENTED,
                    "rope_factors_long.weight (longrope) is not supported");
    // The string stays alive in the file's own metadata.
    const char *kind =
        fields_string(&settings->fields, key_of(settings, "rope.scaling.type"), "linear");
    const bool yarn = strcmp(kind, "yarn") == 0, linear = strcmp(kind, "linear") == 0;
    if (!yarn && !linear && strcmp(kind, "none") != 0)
        FIELDS_FAIL(&settings->fields, CODE_UNIMPLEMENTED,
                    "%s \"%.80s\" is not supported (none, linear, yarn)", settings->key, kind);
    drop(settings, "rope.scaling.type");
    const double older_factor = take_number(settings, "rope.scale_linear", 0);
    const double factor = take_number(settings, "rope.scaling.factor", older_factor);
    const int original_length = take_int(settings, "rope.scaling.original_context_length", 0, 0);
    demand(settings, "rope.scaling.attn_factor", 1);
    if (yarn || (linear && factor != 0 && factor != 1)) {
        set_string(rope, "rope_type", kind);
        set_number(rope, "factor", factor == 0 ? 1 : factor);
    }
    if (yarn)
        read_yarn(rope, settings, original_length);
    const Tensor *divisors = gguf_tensor(settings->gguf, DIVISORS);
    if (divisors)
        read_divisors(rope, settings, divisors, head_size);
    return rope;
}

// Norms and biases are F32 in every file, so the matrices decide.
static const char *type_of(const Gguf *gguf) {
    DType type = DTYPE_F32;
    for (size_t i = 0; i < gguf->tensors.count; i++) {
        const Tensor *tensor = &gguf->tensors.items[i];
        if (!tensor->has_type || tensor->type == DTYPE_F16)
            return dtype_name(DTYPE_F16);
        if (tensor->type == DTYPE_BF16)
            type = DTYPE_BF16;
    }
    return dtype_name(type);
}

static void read_layers(json_t *config, Settings *settings) {
    const Gguf *gguf = settings->gguf;
    const bool attention_bias = gguf_tensor(gguf, "blk.0.attn_q.bias"),
               mlp_bias = gguf_tensor(gguf, "blk.0.ffn_up.bias");
    json_object_set_new(config, "attention_bias", json_boolean(attention_bias));
    json_object_set_new(config, "mlp_bias", json_boolean(mlp_bias));
    json_object_set_new(config, "tie_word_embeddings",
                        json_boolean(!gguf_tensor(gguf, "output.weight")));
    set_number(config, "rms_norm_eps",
               take_number(settings, "attention.layer_norm_rms_epsilon", REQUIRED));
}

static int take_expert_count(Settings *settings) {
    if (!settings->architecture->with_experts)
        return 0;
    const bool needed = is(settings, "qwen3moe");
    const int count = fields_int(&settings->fields, key_of(settings, "expert_count"),
                                 needed ? REQUIRED : 0, needed, MAX_EXPERTS);
    drop(settings, "expert_count");
    return count;
}

// In both families, llama.cpp's router is a softmax whose chosen weights are scaled to a sum of 1.
static void read_experts(json_t *config, Settings *settings, int count) {
    set_int(config, "num_experts_per_tok", take_int(settings, "expert_used_count", REQUIRED, 1));
    demand(settings, "expert_gating_func", GATING_SOFTMAX);
    if (is(settings, "llama")) {
        set_int(config, "num_local_experts", count);
        return;
    }
    set_int(config, "num_experts", count);
    set_int(config, "moe_intermediate_size",
            take_int(settings, "expert_feed_forward_length", REQUIRED, 1));
    json_object_set_new(config, "norm_topk_prob", json_true());
}

static void read_family(json_t *config, Settings *settings) {
    const Architecture *architecture = settings->architecture;
    const int experts = take_expert_count(settings);
    if (experts > 0)
        read_experts(config, settings, experts);
    const bool has_bias = json_is_true(json_object_get(config, "attention_bias")) ||
                          json_is_true(json_object_get(config, "mlp_bias"));
    const int window = architecture->has_window && !has_bias
                           ? take_int(settings, "attention.sliding_window", 0, 0)
                           : 0;
    if (window > 0)
        set_int(config, "sliding_window", window);
    set_string(config, "model_type",
               experts > 0                           ? architecture->with_experts
               : window > 0 && is(settings, "llama") ? "mistral"
                                                     : architecture->family);
}

json_t *gguf_model_config(const Gguf *gguf, Error *err) {
    Settings settings = settings_open(gguf, err);
    json_t *config = json_object();
    const int head_size = read_sizes(config, &settings);
    json_object_set_new(config, "rope_parameters", read_rope(&settings, head_size));
    read_layers(config, &settings);
    read_family(config, &settings);
    set_string(config, "dtype", type_of(gguf));
    refuse_the_rest(&settings);
    json_decref(settings.fields.object);
    if (settings.fields.ok)
        return config;
    json_decref(config);
    return NULL;
}

bool gguf_layout(GgufLayout *layout, const Gguf *gguf, Error *err) {
    Settings settings = settings_open(gguf, err);
    json_t *sizes = json_object();
    *layout = (GgufLayout){settings.architecture->name};
    layout->interleaved_heads = is(&settings, "llama") ? read_sizes(sizes, &settings) : 0;
    layout->experts = take_expert_count(&settings);
    json_decref(sizes);
    json_decref(settings.fields.object);
    return settings.fields.ok;
}

typedef struct {
    const char *gguf, *own;
    enum { OF_MODEL, OF_LAYER, ROTATED, STACKED } kind;
    const char *architecture; // if it holds for only one
    const char *stack;        // what comes before an expert's number
} ModuleName;

// The first that fits counts.
static const ModuleName module_names[] = {
    {"token_embd.", "model.embed_tokens."},
    {"output_norm.", "model.norm."},
    {"output.", "lm_head."},
    {"attn_norm.", "input_layernorm.", OF_LAYER},
    {"attn_qkv.", "self_attn.qkv_proj.", OF_LAYER, "phi3"},
    {"attn_q.", "self_attn.q_proj.", ROTATED},
    {"attn_k.", "self_attn.k_proj.", ROTATED},
    {"attn_v.", "self_attn.v_proj.", OF_LAYER},
    {"attn_output.", "self_attn.o_proj.", OF_LAYER},
    {"attn_q_norm.", "self_attn.q_norm.", OF_LAYER},
    {"attn_k_norm.", "self_attn.k_norm.", OF_LAYER},
    {"ffn_norm.", "post_attention_layernorm.", OF_LAYER},
    {"ffn_gate.", "mlp.gate_proj.", OF_LAYER},
    {"ffn_up.", "mlp.gate_up_proj.", OF_LAYER, "phi3"},
    {"ffn_up.", "mlp.up_proj.", OF_LAYER},
    {"ffn_down.", "mlp.down_proj.", OF_LAYER},
    {"ffn_gate_inp.", "block_sparse_moe.gate.", OF_LAYER, "llama"},
    {"ffn_gate_exps.", "w1.", STACKED, "llama", "block_sparse_moe.experts."},
    {"ffn_up_exps.", "w3.", STACKED, "llama", "block_sparse_moe.experts."},
    {"ffn_down_exps.", "w2.", STACKED, "llama", "block_sparse_moe.experts."},
    {"ffn_gate_inp.", "mlp.gate.", OF_LAYER, "qwen3moe"},
    {"ffn_gate_exps.", "gate_proj.", STACKED, "qwen3moe", "mlp.experts."},
    {"ffn_up_exps.", "up_proj.", STACKED, "qwen3moe", "mlp.experts."},
    {"ffn_down_exps.", "down_proj.", STACKED, "qwen3moe", "mlp.experts."},
};

static const ModuleName *find_module(const GgufLayout *layout, const char *name, bool in_layer) {
    for (const ModuleName *known = module_names; known < module_names + COUNT_OF(module_names);
         known++)
        if ((known->kind != OF_MODEL) == in_layer &&
            strncmp(name, known->gguf, strlen(known->gguf)) == 0 &&
            (!known->architecture || strcmp(known->architecture, layout->architecture) == 0))
            return known;
    return NULL;
}

GgufRole gguf_role_of(const GgufLayout *layout, const char *name, int expert) {
    GgufRole role = {.is_setting = strcmp(name, DIVISORS) == 0};
    memccpy(role.name.text, name, '\0', sizeof role.name.text - 1);

    // A layer's are named "blk.12.attn_q.weight".
    const size_t digits = strncmp(name, "blk.", 4) == 0 ? strspn(name + 4, "0123456789") : 0;
    const bool in_layer = digits > 0 && name[4 + digits] == '.';
    const char *rest = in_layer ? name + 4 + digits + 1 : name;
    const ModuleName *module = find_module(layout, rest, in_layer);
    if (!module)
        return role;
    role.rotated = module->kind == ROTATED;
    role.stacked = module->kind == STACKED;
    char place[48] = "";
    if (role.stacked)
        snprintf(place, sizeof place, "%s%d.", module->stack, expert);
    snprintf(role.name.text, sizeof role.name.text, "%s%.*s%s%s%s", in_layer ? "model.layers." : "",
             in_layer ? (int)digits + 1 : 0, name + 4, place, module->own,
             rest + strlen(module->gguf));
    return role;
}
