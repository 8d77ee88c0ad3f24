#include "tests/fuzz/loading.h"

#include <math.h>

#include "common/checkpoint/config.h"
#include "daemon/text/text_stream.h"

// What the kernels take for granted.
static void check_layers(const ModelConfig *config) {
    const MixtureConfig *mixture = &config->mixture;
    const RecurrenceConfig *recurrence = &config->recurrence;
    if (mixture->layers > 0) {
        assert(mixture->width > 0 && mixture->bottleneck <= config->hidden);
        assert(mixture->experts % mixture->groups == 0 && mixture->top_groups <= mixture->groups);
        assert(mixture->per_token > 0 &&
               mixture->per_token <= mixture->experts / mixture->groups * mixture->top_groups);
    }
    if (recurrence->layers > 0)
        assert(recurrence->heads % recurrence->groups == 0 && recurrence->taps >= 2 &&
               recurrence->key_size > 0 && recurrence->value_size > 0);
}

void load_model(const char *overrides) {
    ModelConfig config;
    Error err = {0};
    if (!config_load(&config, scratch_folder(), overrides, &err)) {
        check_error(&err);
        return;
    }
    assert(family_name(config.family));
    assert(config.vocab > 0 && config.hidden > 0 && config.intermediate >= 0 && config.layers > 0);
    assert(config.kv_heads > 0 && config.heads > 0 && config.heads % config.kv_heads == 0);
    assert(config.head_size > 0 && config.head_size % 2 == 0 && config.max_length > 1);
    const RopeConfig *rope = &config.rope;
    assert(config.unrotated == config.head_size ||
           (rope->theta > 1 && rope->factor > 0 && rope->original_length > 0));
    assert(isfinite(rope->theta * rope->factor * rope->amplitude));
    for (int i = 0; rope->kind == ROPE_DIVIDED && i < config.head_size / 2; i++)
        assert(rope->divisors[i] > 0 && isfinite(rope->divisors[i]));
    for (int layer = 0; layer < config.layers; layer++)
        assert(config.windows[layer] >= 0);
    check_layers(&config);
    config_clear(&config);
}

void load_generation(const char *overrides, const char *sampling) {
    GenerationConfig config;
    Error err = {0};
    if (generation_config_load(&config, scratch_folder(), overrides, true, &err) &&
        (!*sampling || generation_config_override(&config, sampling, &err))) {
        assert(config.temperature >= 0 && isfinite(config.temperature));
        assert(config.top_p >= 0 && config.top_p <= 1 && config.min_p >= 0 && config.min_p <= 1);
        assert(config.top_k >= -1 && config.repetition_penalty > 0 && config.max_new_tokens >= 0);
        for (size_t i = 0; i < config.eos_ids.count; i++)
            assert(config.eos_ids.items[i] >= 0);
    } else {
        check_error(&err);
    }
    generation_config_clear(&config);
}

enum { FIRST_IDS = 64 };

// Token by token, a stream must give the text that the ids give all at once.
static void decode(const Tokenizer *tokenizer, const Tokens *ids, bool skip_special_tokens) {
    Text whole = {0}, streamed = {0};
    tokenizer_decode(tokenizer, &whole, ids->items, ids->count, skip_special_tokens);
    assert(is_utf8(span_of_text(&whole)));

    const TextOptions options = {.skip_special_tokens = skip_special_tokens};
    TextStream *stream = text_stream_new(tokenizer, &options, NULL, 0);
    for (size_t i = 0; i < ids->count; i++)
        text_stream_push(stream, &streamed, ids->items[i], true);
    text_stream_finish(stream, &streamed);
    assert(spans_equal(span_of_text(&whole), span_of_text(&streamed)));
    text_stream_free(stream);
    VEC_FREE(&whole);
    VEC_FREE(&streamed);
}

static void use(const Tokenizer *tokenizer, Span text) {
    const int size = tokenizer_size(tokenizer);
    assert(tokenizer_eos_id(tokenizer) < size);
    Tokens ids = {0};
    Error err = {0};
    if (!tokenizer_encode(tokenizer, &ids, text.data, text.size, true, &err))
        check_error(&err);
    for (size_t i = 0; i < ids.count; i++)
        assert(ids.items[i] >= 0 && ids.items[i] < size);
    decode(tokenizer, &ids, true);

    ids.count = 0;
    for (int32_t id = 0; id <= MIN(size, FIRST_IDS); id++) {
        assert(is_utf8(tokenizer_spelling(tokenizer, id)));
        VEC_PUSH(&ids, id);
    }
    decode(tokenizer, &ids, false);
    VEC_FREE(&ids);
}

void load_tokenizer(Span text) {
    Error err = {0};
    Tokenizer *tokenizer = tokenizer_load(scratch_folder(), &err);
    if (tokenizer)
        use(tokenizer, text);
    else
        check_error(&err);
    tokenizer_free(tokenizer);
}
