// The toy model's sampler, and the sequential oracle.
#include "tests/sim/model.h"

#include "common/number.h"

bool model_has_penalty(const Worker__Admission *settings) {
    return settings->presence_penalty != 0 || settings->frequency_penalty != 0 ||
           settings->repetition_penalty != 1;
}

Sampler sampler_start(const Worker__Admission *settings) {
    Sampler sampler = {.settings = settings};
    if (model_has_penalty(settings)) {
        sampler.history = settings->prompt_length;
        for (size_t i = 0; i < settings->n_history; i++)
            sampler.history = fold(sampler.history, settings->history[i]);
    }
    return sampler;
}

static bool contains(const int32_t *ids, size_t count, int32_t token) {
    for (size_t i = 0; i < count; i++)
        if (ids[i] == token)
            return true;
    return false;
}

static uint64_t hash_settings(const Worker__Admission *s) {
    const float values[] = {s->temperature,
                            s->top_p,
                            s->min_p,
                            (float)s->top_k,
                            s->presence_penalty,
                            s->frequency_penalty,
                            s->repetition_penalty,
                            s->processed_logprobs,
                            s->report_logits};
    uint64_t hash = s->temperature > 0 ? s->seed : 0;
    for (size_t i = 0; i < COUNT_OF(values); i++)
        hash = fold(hash, (int64_t)(values[i] * 1024));
    for (size_t i = 0; i < s->n_bias_ids; i++)
        hash = fold(fold(hash, s->bias_ids[i]), (int64_t)s->bias_values[i]);
    return hash;
}

int32_t sampler_next(Sampler *sampler, uint64_t logits, int position, int vocab,
                     const Tokens *banned) {
    const Worker__Admission *s = sampler->settings;
    const uint64_t draw = fold(fold(fold(logits, hash_settings(s)), position), sampler->history);
    for (int i = 0; i < vocab; i++) {
        const int32_t token = (int32_t)((draw % vocab + i) % vocab);
        if (s->n_allowed_ids > 0 && !contains(s->allowed_ids, s->n_allowed_ids, token))
            continue;
        if (position < (int)s->min_length && contains(s->stop_ids, s->n_stop_ids, token))
            continue;
        if (contains(banned->items, banned->count, token))
            continue;
        if (model_has_penalty(s))
            sampler->history = fold(sampler->history, token);
        return token;
    }
    return -2;
}

typedef struct {
    int salt, length;
    uint64_t prefix, logits;
} Context;

static void feed(Context *context, int32_t token) {
    context->prefix = fold(context->prefix, model_embed(context->salt, context->length++, token));
    context->logits = fold(context->logits, context->prefix);
}

Transcript oracle_scores(const RequestSpec *spec) {
    Transcript scores = {0};
    Context context = {.salt = seed_salt(spec->sampling->seed)};
    for (size_t i = 1; spec->prompt_logprobs != LOGPROBS_NONE && i < spec->prompt_length; i++) {
        feed(&context, spec->prompt[i - 1]);
        VEC_PUSH(&scores,
                 (Expected){OUTPUT_PROMPT_SCORE, FINISH_NONE, spec->prompt[i], context.logits});
    }
    return scores;
}

RouteList oracle_routes(const RequestSpec *spec, const Transcript *outputs) {
    RouteList routes = {0};
    Context context = {.salt = seed_salt(spec->sampling->seed)};
    for (size_t i = 0; spec->reports_routes && i < spec->prompt_length + outputs->count; i++) {
        feed(&context, i < spec->prompt_length ? spec->prompt[i]
                                               : outputs->items[i - spec->prompt_length].token);
        if (context.length > spec->first_route)
            VEC_PUSH(&routes, (Route)context.prefix);
    }
    return routes;
}

// The tokens that would complete a bad word after these outputs.
static Tokens banned_after(const Transcript *outputs, const RequestSpec *spec) {
    Tokens banned = {0};
    for (size_t i = 0; i < spec->bad_word_count; i++) {
        const Tokens *word = &spec->bad_words[i];
        bool begun = word->count <= outputs->count + 1;
        for (size_t back = 1; begun && back < word->count; back++)
            begun =
                outputs->items[outputs->count - back].token == word->items[word->count - 1 - back];
        if (begun)
            VEC_PUSH(&banned, word->items[word->count - 1]);
    }
    return banned;
}

Transcript oracle_sample(const RequestSpec *spec, int sample, int max_tokens, int vocab) {
    Worker__Admission settings = *spec->sampling;
    settings.seed += sample;
    settings.min_length = spec->prompt_length + spec->min_tokens;
    settings.stop_ids = (int32_t *)spec->stop_ids;
    settings.n_stop_ids = spec->stop_count;
    settings.history = (int32_t *)spec->prompt;
    settings.n_history = settings.prompt_length = spec->prompt_length;
    Sampler sampler = sampler_start(&settings);

    Context context = {.salt = seed_salt(settings.seed)};
    for (size_t i = 0; i < spec->prompt_length; i++)
        feed(&context, spec->prompt[i]);

    Transcript outputs = {0};
    if (max_tokens == 0)
        VEC_PUSH(&outputs, (Expected){OUTPUT_END, FINISH_LENGTH});
    for (int count = 1; count <= max_tokens; count++) {
        Tokens banned = banned_after(&outputs, spec);
        const int32_t token =
            sampler_next(&sampler, context.logits, context.length, vocab, &banned);
        VEC_FREE(&banned);
        if (token < 0) {
            VEC_PUSH(&outputs, (Expected){OUTPUT_END, FINISH_NONE_ALLOWED});
            break;
        }
        const Finish finish = contains(spec->stop_ids, spec->stop_count, token) ? FINISH_STOP_ID
                              : count == max_tokens                             ? FINISH_LENGTH
                                                                                : FINISH_NONE;
        VEC_PUSH(&outputs, (Expected){OUTPUT_TOKEN, finish, token, context.logits});
        if (finish != FINISH_NONE)
            break;
        feed(&context, token);
    }
    return outputs;
}
