// Reads what is particular to glm5_next: its lists of layers, and Kimi delta attention.
#include "common/checkpoint/config_parts.h"

// A layer's word in a list, or `usual` without the list.
static const char *listed(const Fields *file, const char *name, int layer, const char *usual) {
    const json_t *list = fields_get(file, name);
    const char *word = list ? json_string_value(json_array_get(list, layer)) : usual;
    return word ? word : "";
}

static bool is_first_of(Fields *file, const char *name, int layer, const char *word,
                        const char *first, const char *second) {
    if (strcmp(word, first) != 0 && strcmp(word, second) != 0)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "%s[%d] must be %s or %s", name, layer, first,
                    second);
    return strcmp(word, first) == 0;
}

// A list says so, or else a pattern of letters, or else a frequency.
static bool shares_index(Fields *file, int layer) {
    const char *name = fields_get(file, "indexer_types") ? "indexer_types" : "index_topk_pattern";
    const char *letters = json_string_value(fields_get(file, name));
    const int frequency = fields_int(file, "index_topk_freq", 1, INT_MIN + 1, INT_MAX);
    const int offset = fields_int(file, "index_skip_topk_offset", 2, -MAX_LAYERS, MAX_LAYERS);
    const bool skips = MAX(layer - offset + 1, 0) % MAX(frequency, 1) != 0;
    if (!letters)
        return is_first_of(file, name, layer, listed(file, name, layer, skips ? "shared" : "full"),
                           "shared", "full");
    const char letter[] = {letters[MIN((size_t)layer, strlen(letters))], '\0'};
    return is_first_of(file, name, layer, letter, "S", "F");
}

void config_read_glm_kinds(ModelConfig *config, Fields *file) {
    bool has_index = false;
    for (int i = 0; i < config->layers; i++) {
        LayerKind *kind = &config->kinds[i];
        const char *feed = listed(file, "mlp_layer_types", i, i < 3 ? "dense" : "sparse");
        const char *mixer =
            listed(file, "layer_types", i, i % 4 == 3 ? "full_attention" : "linear_attention");
        const bool attends =
            strcmp(mixer, "deepseek_sparse_attention") == 0 ||
            is_first_of(file, "layer_types", i, mixer, "full_attention", "linear_attention");
        const bool dense = is_first_of(file, "mlp_layer_types", i, feed, "dense", "sparse");
        *kind = (LayerKind){attends ? MIXER_ATTENTION : MIXER_RECURRENT,
                            dense ? FEED_MLP : FEED_EXPERTS,
                            .shares_index = attends && shares_index(file, i)};
        if (kind->shares_index && !has_index)
            FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                        "layer %d shares an index, but no layer before it has one", i);
        has_index |= attends;
    }
    config->swiglu_limit = (float)fields_number(file, "swiglu_limit", 10, 1e-6, 1e30);
}

// linear_attn_config wins over the fields beside it. A bound of null leaves the decay unbounded.
void config_read_kimi(RecurrenceConfig *kimi, Fields *file) {
    const int heads = fields_int(file, "linear_num_heads", 64, 1, MAX_HEADS);
    const int size = fields_int(file, "linear_head_dim", 128, 1, MOST_STATE_CHANNELS);
    const int taps = fields_int(file, "linear_conv_kernel_dim", 4, 2, 4);
    Fields inner = {fields_get(file, "linear_attn_config"), file->err, file->ok};
    kimi->groups = kimi->heads = fields_int(&inner, "num_heads", heads, 1, MAX_HEADS);
    kimi->key_size = kimi->value_size =
        fields_int(&inner, "head_dim", size, 1, MOST_STATE_CHANNELS);
    kimi->taps = fields_int(&inner, "short_conv_kernel_size", taps, 2, 4);
    kimi->sigmoid_gate = true;
    const bool is_safe = inner.object && fields_bool(&inner, "safe_gate", true);
    const bool is_inner = json_object_get(inner.object, "gate_lower_bound") != NULL;
    Fields *owner = is_inner ? &inner : file;
    const char *bound = is_inner ? "gate_lower_bound" : "linear_lower_bound";
    file->ok = inner.ok;
    if (is_safe || !json_is_null(json_object_get(owner->object, bound)))
        kimi->least_log_decay = (float)fields_number(owner, bound, -5, -1e3, -1e-6);
    file->ok &= inner.ok;
    if (kimi->key_size % 16 != 0)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "linear_head_dim is %d, but must be a multiple of 16",
                    kimi->key_size);
}
