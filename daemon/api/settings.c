#include "daemon/api/settings.h"

#include <limits.h>

enum {
    MAX_SAMPLES = 1024,
    MAX_STOPS = 64,
    MAX_STOP_BYTES = 1024,
    MAX_BIASES = 1024,
    MAX_SALT_BYTES = 1024
};

#define GIVEN_OR(message, name, fallback) ((message)->has_##name ? (message)->name : (fallback))

// NaN is in no range.
static bool in_range(const char *name, double value, double min, double max, Error *err) {
    return (value >= min && value <= max) ||
           FAIL(err, CODE_INVALID_ARGUMENT, "%s is %.10g, but must be from %.10g to %.10g", name,
                value, min, max);
}

static int compare_ids(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static void make_distinct(Tokens *ids) {
    if (ids->count == 0)
        return;
    qsort(ids->items, ids->count, sizeof *ids->items, compare_ids);
    size_t kept = 1;
    for (size_t i = 1; i < ids->count; i++)
        if (ids->items[i] != ids->items[kept - 1])
            ids->items[kept++] = ids->items[i];
    ids->count = kept;
}

static bool read_ids(Tokens *out, const char *name, const int32_t *ids, size_t count,
                     const ServedModel *model, Error *err) {
    if (count > (size_t)model->config.vocab)
        return FAIL(err, CODE_INVALID_ARGUMENT, "%s has %zu ids, more than the vocabulary", name,
                    count);
    VEC_APPEND(out, ids, count);
    return served_model_check_ids(model, name, ids, count, err);
}

static bool read_distribution(Worker__Admission *out, const Rouse__SamplingParams *in,
                              const GenerationConfig *defaults, Error *err) {
    const int top_k = GIVEN_OR(in, top_k, defaults->top_k);
    out->top_k = MAX(top_k, 0);
    out->temperature = GIVEN_OR(in, temperature, defaults->temperature);
    out->top_p = GIVEN_OR(in, top_p, defaults->top_p);
    out->min_p = GIVEN_OR(in, min_p, defaults->min_p);
    out->repetition_penalty = GIVEN_OR(in, repetition_penalty, defaults->repetition_penalty);
    out->presence_penalty = in->presence_penalty;
    out->frequency_penalty = in->frequency_penalty;
    out->seed = (uint64_t)in->seed;
    return in_range("temperature", out->temperature, 0, 1e6, err) &&
           in_range("top_k", top_k, -1, INT_MAX, err) && in_range("top_p", out->top_p, 0, 1, err) &&
           in_range("min_p", out->min_p, 0, 1, err) &&
           in_range("presence_penalty", out->presence_penalty, -2, 2, err) &&
           in_range("frequency_penalty", out->frequency_penalty, -2, 2, err) &&
           in_range("repetition_penalty", out->repetition_penalty, 1e-3, 1e3, err);
}

static bool read_biases(Settings *settings, const Rouse__SamplingParams *in,
                        const ServedModel *model, Error *err) {
    if (!in_range("the length of logit_bias", (double)in->n_logit_bias, 0, MAX_BIASES, err))
        return false;
    for (size_t i = 0; i < in->n_logit_bias; i++) {
        const Rouse__LogitBias *bias = in->logit_bias[i];
        if (!served_model_check_ids(model, "logit_bias", &bias->token_id, 1, err) ||
            !in_range("a value of logit_bias", bias->bias, -100, 100, err))
            return false;
        for (size_t earlier = 0; earlier < i; earlier++)
            if (in->logit_bias[earlier]->token_id == bias->token_id)
                return FAIL(err, CODE_INVALID_ARGUMENT, "logit_bias has the id %d twice",
                            bias->token_id);
        VEC_PUSH(&settings->bias_ids, bias->token_id);
        VEC_PUSH(&settings->bias_values, bias->bias);
    }
    settings->sampling.n_bias_ids = settings->sampling.n_bias_values = in->n_logit_bias;
    settings->sampling.bias_ids = settings->bias_ids.items;
    settings->sampling.bias_values = settings->bias_values.items;
    return true;
}

static bool read_id_lists(Settings *settings, const Rouse__SamplingParams *in,
                          const ServedModel *model, Error *err) {
    if (!read_ids(&settings->allowed_ids, "allowed_token_ids", in->allowed_token_ids,
                  in->n_allowed_token_ids, model, err) ||
        !read_ids(&settings->stop_ids, "stop_token_ids", in->stop_token_ids, in->n_stop_token_ids,
                  model, err))
        return false;
    const Tokens *eos = &model->generation.eos_ids;
    for (size_t i = 0; i < eos->count && !in->ignore_eos; i++)
        if (eos->items[i] < model->config.vocab)
            VEC_PUSH(&settings->stop_ids, eos->items[i]);
    make_distinct(&settings->stop_ids);
    settings->spec.stop_ids = settings->stop_ids.items;
    settings->spec.stop_count = settings->stop_ids.count;
    settings->sampling.allowed_ids = settings->allowed_ids.items;
    settings->sampling.n_allowed_ids = settings->allowed_ids.count;
    return true;
}

static bool read_stops(Settings *settings, const Rouse__SamplingParams *in,
                       const ServedModel *model, Error *err) {
    if (!in_range("the number of stop strings", (double)in->n_stop, 0, MAX_STOPS, err))
        return false;
    for (size_t i = 0; i < in->n_stop; i++) {
        const Span stop = span_of_bytes(in->stop[i]);
        if (!served_model_has_text(model, err) ||
            !in_range("the bytes in a stop string", (double)stop.size, 1, MAX_STOP_BYTES, err))
            return false;
        if (utf8_valid_prefix(stop) < stop.size)
            return FAIL(err, CODE_INVALID_ARGUMENT, "stop string %zu is not UTF-8", i);
        VEC_PUSH(&settings->stops, (Text){xmemdup(stop.data, stop.size), stop.size});
    }
    settings->text = (TextOptions){settings->stops.items, settings->stops.count,
                                   in->include_stop_str_in_output, in->skip_special_tokens};
    return true;
}

static bool add_bad_word(Settings *settings, Span word, const ServedModel *model, Error *err) {
    VEC_PUSH(&settings->bad_words, (Tokens){0});
    Tokens *ids = &settings->bad_words.items[settings->bad_words.count - 1];
    return tokenizer_encode(model->tokenizer, ids, word.data, word.size, false, err) &&
           in_range("the number of its tokens", (double)ids->count, 1, MAX_BAD_WORD_TOKENS, err) &&
           served_model_check_ids(model, "it", ids->items, ids->count, err);
}

// A word has other tokens at the start of a text than after a space, so it is banned twice.
static bool read_bad_words(Settings *settings, const Rouse__SamplingParams *in,
                           const ServedModel *model, Error *err) {
    bool ok =
        in_range("the length of bad_words", (double)in->n_bad_words, 0, MAX_BAD_WORDS / 2.0, err);
    Text spaced = {0};
    for (size_t i = 0; ok && i < in->n_bad_words; i++) {
        Span word = span_of_bytes(in->bad_words[i]);
        while (word.size > 1 && word.data[0] == ' ')
            word = span_slice(word, 1, word.size);
        spaced.count = 0;
        VEC_PUSH(&spaced, ' ');
        text_append(&spaced, word);
        ok = (served_model_has_text(model, err) &&
              in_range("the number of its bytes", (double)word.size, 1, MAX_STOP_BYTES, err) &&
              add_bad_word(settings, word, model, err) &&
              add_bad_word(settings, span_of_text(&spaced), model, err)) ||
             FAIL_IN(err, "bad_words[%zu]", i);
    }
    VEC_FREE(&spaced);
    settings->spec.bad_words = settings->bad_words.items;
    settings->spec.bad_word_count = settings->bad_words.count;
    return ok;
}

static bool check_top(const char *name, int count, const ServedModel *model, Error *err) {
    return (count >= 0 && count <= model->max_logprobs) ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "%s is %d, but must be from 0 to %d, which is this server's --max-logprobs", name,
                count, model->max_logprobs);
}

static bool read_counts(RequestSpec *spec, const Rouse__SamplingParams *in,
                        const ServedModel *model, Error *err) {
    spec->samples = in->n;
    spec->min_tokens = in->min_tokens;
    spec->max_tokens = GIVEN_OR(in, max_tokens, MAX_TOKENS_UNSET);
    const int limit = model->generation.token_limit ? model->generation.token_limit : INT_MAX;
    spec->max_tokens = MIN(spec->max_tokens, limit);
    spec->logprobs = GIVEN_OR(in, logprobs, LOGPROBS_NONE);
    spec->prompt_logprobs = GIVEN_OR(in, prompt_logprobs, LOGPROBS_NONE);
    spec->reports_routes = in->return_routed_experts;
    spec->first_route = in->routed_experts_prompt_start;
    return check_top("logprobs", in->logprobs, model, err) &&
           check_top("prompt_logprobs", in->prompt_logprobs, model, err) &&
           in_range("n", in->n, 1, MAX_SAMPLES, err) &&
           in_range("max_tokens", in->max_tokens, 0, INT_MAX, err) &&
           in_range("min_tokens", in->min_tokens, 0,
                    MIN(GIVEN_OR(in, max_tokens, model->max_length), limit), err);
}

static bool read_logprobs_mode(Worker__Admission *out, const Rouse__SamplingParams *in,
                               const ServedModel *model, Error *err) {
    const Rouse__LogprobsMode mode = GIVEN_OR(in, logprobs_mode, model->logprobs_mode);
    out->processed_logprobs =
        mode == ROUSE__LOGPROBS_MODE__PROCESSED || mode == ROUSE__LOGPROBS_MODE__PROCESSED_LOGITS;
    out->report_logits = mode >= ROUSE__LOGPROBS_MODE__RAW_LOGITS;
    return in_range("logprobs_mode", mode, ROUSE__LOGPROBS_MODE__RAW,
                    ROUSE__LOGPROBS_MODE__PROCESSED_LOGITS, err);
}

static bool read_truncation(Settings *settings, const Rouse__GenerateRequest *request,
                            const ServedModel *model, Error *err) {
    const int kept = request->truncate_prompt_tokens;
    const RequestSpec *spec = &settings->spec;
    const int room = model->max_length - MAX(MAX(spec->max_tokens, spec->min_tokens), 1);
    settings->kept_tokens = kept > 0                 ? (size_t)kept
                            : kept == -1 && room > 0 ? (size_t)room
                                                     : SIZE_MAX;
    return !request->has_truncate_prompt_tokens || kept == -1 ||
           in_range("truncate_prompt_tokens", kept, 1, model->max_length, err);
}

bool check_all_known(const ProtobufCMessage *message, Error *err) {
    return message->n_unknown_fields == 0 ||
           FAIL(err, CODE_UNIMPLEMENTED, "this server knows no field %u of %s",
                message->unknown_fields[0].tag, message->descriptor->name);
}

bool settings_read(Settings *settings, const Rouse__GenerateRequest *request,
                   const ServedModel *model, Error *err) {
    static const Rouse__SamplingParams unset = ROUSE__SAMPLING_PARAMS__INIT;
    const Rouse__SamplingParams *in = request->sampling ? request->sampling : &unset;
    if (!check_all_known(&in->base, err) || !check_all_known(&request->base, err) ||
        !in_range("the bytes in cache_salt", (double)request->cache_salt.len, 0, MAX_SALT_BYTES,
                  err))
        return false;

    worker__admission__init(&settings->sampling);
    text_append(&settings->cache_salt, span_of_bytes(request->cache_salt));
    settings->seeded = in->has_seed;
    settings->add_special_tokens = request->add_special_tokens;
    settings->spec = (RequestSpec){
        .cache_salt = settings->cache_salt.items,
        .cache_salt_size = settings->cache_salt.count,
        .priority = request->priority,
        .sampling = &settings->sampling,
    };
    return read_counts(&settings->spec, in, model, err) &&
           read_truncation(settings, request, model, err) &&
           read_logprobs_mode(&settings->sampling, in, model, err) &&
           read_distribution(&settings->sampling, in, &model->generation, err) &&
           read_biases(settings, in, model, err) && read_id_lists(settings, in, model, err) &&
           read_stops(settings, in, model, err) && read_bad_words(settings, in, model, err);
}

void settings_clear(Settings *settings) {
    for (size_t i = 0; i < settings->stops.count; i++)
        VEC_FREE(&settings->stops.items[i]);
    for (size_t i = 0; i < settings->bad_words.count; i++)
        VEC_FREE(&settings->bad_words.items[i]);
    VEC_FREE(&settings->stops);
    VEC_FREE(&settings->bad_words);
    VEC_FREE(&settings->stop_ids);
    VEC_FREE(&settings->allowed_ids);
    VEC_FREE(&settings->bias_ids);
    VEC_FREE(&settings->bias_values);
    VEC_FREE(&settings->cache_salt);
}
