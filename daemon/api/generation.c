#include "daemon/api/generation.h"

#include <utlist.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/wire.h"
#include "daemon/api/sample.h"

enum { MAX_OPEN_TOKENS = 1 << 28, GATHERED_TOKENS = 64 };

typedef enum { NEWS_NONE, NEWS_GATHERING, NEWS_UNSENT } News;

// Every step touches each running generation, so it is kept small, and its samples lie with it.
struct Generation {
    Generator *generator;
    News news;
    int patience; // tokens that may yet gather before a reply is due
    Generation *news_prev, *news_next;
    VEC(Rouse__SampleDelta *) deltas; // of the samples that changed
    Sink sink;
    Finish failure; // FINISH_NONE until something fails
    int sample_count, unfinished, longest;
    int prompt_length, max_tokens;
    bool has_replied;
    uint32_t prompt_route_bytes;
    const Prompt *prompt;
    double arrived, queued;
    Request *handle;
    Scores *prompt_scores;  // NULL until there is one
    uint8_t *prompt_routes; // until a reply has taken them
    Generation *prev, *next;
    Sample samples[];
};

static Generation **list_for(Generator *generator, News news) {
    return news == NEWS_UNSENT ? &generator->unsent : &generator->gathering;
}

static void set_news(Generation *self, News news) {
    if (news == self->news)
        return;
    if (self->news != NEWS_NONE)
        DL_DELETE2(*list_for(self->generator, self->news), self, news_prev, news_next);
    if (news != NEWS_NONE)
        DL_APPEND2(*list_for(self->generator, news), self, news_prev, news_next);
    self->news = news;
}

static void close_generation(Generation *self, Ending of_the_unfinished) {
    Generator *generator = self->generator;
    engine_release(generator->engine, self->handle);
    set_news(self, NEWS_NONE);
    DL_DELETE(generator->open, self);
    generator->open_samples -= self->sample_count;
    generator->open_tokens -= self->prompt_length;
    generator->metrics.endings[of_the_unfinished] += self->unfinished;
    event_active(generator->changed, 0, 0);

    for (int i = 0; i < self->sample_count; i++)
        sample_clear(&self->samples[i]);
    if (self->prompt_scores)
        scores_clear(self->prompt_scores);
    free(self->prompt_scores);
    free(self->prompt_routes);
    VEC_FREE(&self->deltas);
    free(self);
}

void generation_cancel(Generation *self) {
    close_generation(self, ENDED_ABORT);
}

static void end(Generation *self, const Rouse__GenerateReply *reply, const Error *outcome) {
    self->sink.deliver(self->sink.context, reply, outcome);
    close_generation(self, ENDED_ERROR);
}

static void time_output(Generation *self, Sample *sample) {
    Generator *generator = self->generator;
    if (sample->first_token_at == 0) {
        sample->first_token_at = generator->now;
        metrics_observe(&generator->metrics, FIRST_TOKEN_SECONDS, generator->now - self->arrived);
    } else {
        metrics_observe(&generator->metrics, INTER_TOKEN_SECONDS,
                        generator->now - sample->last_token_at);
    }
    sample->last_token_at = generator->now;
}

static void count_finished(Generation *self, const Sample *sample) {
    Metrics *metrics = &self->generator->metrics;
    const double scheduled = request_scheduled_at(self->handle);
    const double first = sample->first_token_at, last = sample->last_token_at;
    metrics_observe(metrics, TOTAL_SECONDS, last - self->arrived);
    metrics_observe(metrics, QUEUE_SECONDS, scheduled - self->queued);
    metrics_observe(metrics, INFERENCE_SECONDS, last - scheduled);
    metrics_observe(metrics, PREFILL_SECONDS, first - scheduled);
    metrics_observe(metrics, DECODE_SECONDS, last - first);
    metrics_observe(metrics, SECONDS_PER_TOKEN, (last - first) / MAX(sample->generated - 1, 1));
    metrics_observe(metrics, PROMPT_TOKENS, (double)self->prompt_length);
    metrics_observe(metrics, GENERATED_TOKENS, sample->generated);
    metrics_observe(metrics, ASKED_TOKENS, self->max_tokens);
    const bool cut = sample->delta.finish_reason == ROUSE__FINISH_REASON__LENGTH;
    metrics->endings[cut ? ENDED_LENGTH : ENDED_STOP]++;
    self->longest = MAX(self->longest, sample->generated);
    if (--self->unfinished == 0) {
        metrics_observe(metrics, LONGEST_SAMPLE_TOKENS, self->longest);
        metrics_observe(metrics, ASKED_SAMPLES, self->sample_count);
    }
}

static bool add_output(Generation *self, Sample *sample, const Output *output) {
    if (!sample->changed)
        VEC_PUSH(&self->deltas, &sample->delta);
    return sample_add(sample, output);
}

static bool listen_to_engine(void *owner, const Output *output) {
    Generation *self = owner;
    Sample *sample = &self->samples[output->sample];
    const bool can_wait = self->patience > 0 && self->news != NEWS_UNSENT && sample->is_plain &&
                          output->kind == OUTPUT_TOKEN && output->finish == FINISH_NONE;
    self->patience -= can_wait;
    set_news(self, can_wait ? NEWS_GATHERING : NEWS_UNSENT);
    if (output->kind == OUTPUT_PROMPT_SCORE) {
        self->prompt_scores = self->prompt_scores ?: NEW(Scores);
        scores_add(self->prompt_scores, output);
        return true;
    }
    if (output->kind == OUTPUT_PROMPT_ROUTES) {
        self->prompt_routes = xmemdup(output->routes, output->route_bytes);
        self->prompt_route_bytes = (uint32_t)output->route_bytes;
        return true;
    }
    if (output->finish == FINISH_NOT_FINITE || output->finish == FINISH_NONE_ALLOWED) {
        self->failure = output->finish;
        return false;
    }

    time_output(self, sample);
    const bool goes_on = add_output(self, sample, output);
    if (!goes_on)
        count_finished(self, sample);
    return goes_on;
}

bool generator_admits(const Generator *generator, size_t samples, size_t tokens, Error *err) {
    const size_t limit = generator->max_open_samples;
    if (!lifecycle_admits(generator->lifecycle, err))
        return false;
    if (samples > limit)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "the request has %zu sequences, but the queue holds %zu (--max-open-seqs)",
                    samples, limit);
    size_t open_samples = generator->open_samples, open_tokens = generator->open_tokens;
    for (const Influx *influx = generator->influxes; influx; influx = influx->next) {
        open_samples += influx->samples;
        open_tokens += influx->tokens;
    }
    if (open_samples + samples > limit)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED,
                    "the queue is full: %zu sequences are open, and it holds %zu (--max-open-seqs)",
                    open_samples, limit);
    return open_tokens + tokens <= MAX_OPEN_TOKENS ||
           FAIL(err, CODE_RESOURCE_EXHAUSTED,
                "the queue is full: its prompts have %zu tokens, and it holds %d", open_tokens,
                MAX_OPEN_TOKENS);
}

static RequestSpec spec_for(const ServedModel *model, size_t prompt_length,
                            const Settings *settings) {
    RequestSpec spec = settings->spec;
    spec.prompt_length = prompt_length;
    const int usual = model->generation.max_new_tokens;
    if (spec.max_tokens == MAX_TOKENS_UNSET && usual > 0 &&
        usual < model->max_length - (int)prompt_length)
        spec.max_tokens = MAX(usual, spec.min_tokens);
    return spec;
}

bool generator_fits(const Generator *generator, size_t prompt_length, const Settings *settings,
                    Error *err) {
    const RequestSpec spec = spec_for(generator->model, prompt_length, settings);
    return engine_fits(generator->engine, &spec, err);
}

Generation *generation_start(Generator *generator, const Prompt *prompt, const Settings *settings,
                             double arrived, Sink sink, Error *err) {
    const ServedModel *model = generator->model;
    RequestSpec spec = spec_for(model, prompt->ids.count, settings);
    Worker__Admission sampling = settings->sampling;
    spec.sampling = &sampling;
    spec.prompt = prompt->ids.items;
    if (!settings->seeded)
        evutil_secure_rng_get_bytes(&sampling.seed, sizeof sampling.seed);
    if (!generator_admits(generator, spec.samples, spec.prompt_length, err))
        return NULL;

    const int room = model->max_length - (int)spec.prompt_length;
    Generation *self = xcalloc(1, sizeof *self + spec.samples * sizeof *self->samples);
    *self = (Generation){
        .generator = generator,
        // Generations that began together take turns, or all their replies would fall in one step.
        .patience =
            sink.gathers ? GATHERED_TOKENS + (int)(generator->started++ % GATHERED_TOKENS) : 0,
        .sink = sink,
        .prompt = prompt,
        .prompt_length = (int)spec.prompt_length,
        .max_tokens = spec.max_tokens == MAX_TOKENS_UNSET ? room : spec.max_tokens,
        .arrived = arrived,
        .queued = clock_seconds(),
        .handle = engine_add(generator->engine, &spec, listen_to_engine, self, err),
        .sample_count = spec.samples,
        .unfinished = spec.samples,
    };
    if (!self->handle) {
        free(self);
        return NULL;
    }
    for (int i = 0; i < spec.samples; i++)
        sample_init(&self->samples[i], i, prompt, settings, model);
    DL_APPEND(generator->open, self);
    generator->open_samples += spec.samples;
    generator->open_tokens += spec.prompt_length;
    event_active(generator->changed, 0, 0);
    return self;
}

void influx_begin(Generator *generator, Influx *influx) {
    DL_APPEND(generator->influxes, influx);
    evtimer_add(generator->next_turn, &(struct timeval){0});
}

void influx_cancel(Generator *generator, Influx *influx) {
    if (!influx->prev)
        return;
    DL_DELETE(generator->influxes, influx);
    influx->prev = NULL;
    event_active(generator->changed, 0, 0);
}

void generator_let_in(Generator *generator, size_t samples) {
    for (size_t started = 0; started < samples && generator->influxes;) {
        Influx *influx = generator->influxes;
        started += influx->samples / influx->prompts;
        if (influx->prompts == 1)
            influx_cancel(generator, influx);
        influx->start_next(influx->context);
    }
    if (generator->influxes)
        evtimer_add(generator->next_turn, &(struct timeval){0});
}

// Empties the generation's buffers into `reply`, which is valid until the engine's next output.
static void take_reply(Generation *self, Rouse__GenerateReply *reply) {
    if (!self->has_replied && (self->prompt->from_text || self->prompt->truncated)) {
        reply->prompt_token_ids = self->prompt->ids.items;
        reply->n_prompt_token_ids = self->prompt_length;
    }
    self->has_replied = true;
    reply->weight_version = (char *)self->generator->lifecycle->version;
    if (self->prompt_scores)
        reply->prompt_logprobs = scores_take(self->prompt_scores, &reply->n_prompt_logprobs);
    reply->has_prompt_routed_experts = self->prompt_routes != NULL;
    reply->prompt_routed_experts = PROTO_BYTES(self->prompt_routes, self->prompt_route_bytes);
    reply->samples = self->deltas.items;
    reply->n_samples = self->deltas.count;
    self->deltas.count = 0;
    for (size_t i = 0; i < reply->n_samples; i++)
        sample_fill_delta(&self->samples[reply->samples[i]->index]);
}

static void end_in_failure(Generation *self) {
    Error cause;
    if (self->failure == FINISH_NOT_FINITE) {
        error_set(
            &cause, CODE_INTERNAL,
            "the model's logits are not finite: a weight is NaN, infinite or unreadable, or an "
            "activation outgrew --dtype");
        self->generator->metrics.not_finite++;
        log_warning("a request failed: %s", cause.message);
    } else {
        error_set(&cause, CODE_INVALID_ARGUMENT,
                  "no token is left to sample: all of allowed_token_ids are padding, bad words, "
                  "or stop ids below min_tokens");
    }
    end(self, NULL, &cause);
}

static void flush(Generation *self) {
    static const Error success = {CODE_OK};
    if (self->failure != FINISH_NONE) {
        end_in_failure(self);
        return;
    }
    if (self->sink.gathers)
        self->patience = GATHERED_TOKENS;
    Rouse__GenerateReply reply = ROUSE__GENERATE_REPLY__INIT;
    take_reply(self, &reply);
    if (self->unfinished > 0) {
        self->prompt_routes = NULL; // now, since the sink may cancel this generation
        self->sink.deliver(self->sink.context, &reply, NULL);
        free(reply.prompt_routed_experts.data);
        return;
    }
    Rouse__Usage usage = ROUSE__USAGE__INIT;
    PROTO_SET(&usage, prompt_tokens, self->prompt_length);
    PROTO_SET(&usage, cached_tokens, request_cached_tokens(self->handle));
    for (int i = 0; i < self->sample_count; i++)
        PROTO_SET(&usage, completion_tokens, usage.completion_tokens + self->samples[i].generated);
    reply.usage = &usage;
    end(self, &reply, &success);
}

void generator_flush(Generator *generator) {
    while (generator->unsent) {
        Generation *generation = generator->unsent;
        set_news(generation, NEWS_NONE);
        flush(generation);
    }
}

void generator_flush_all(Generator *generator) {
    while (generator->gathering)
        set_news(generator->gathering, NEWS_UNSENT);
    generator_flush(generator);
}

static int by_bytes(const void *left, const void *right) {
    const ProtobufCBinaryData *a = left, *b = right;
    return a->len != b->len ? (a->len > b->len) - (a->len < b->len)
           : a->len > 0     ? memcmp(a->data, b->data, a->len)
                            : 0;
}

static bool has_id(const Generation *self, const ProtobufCBinaryData *sorted, size_t count) {
    for (const Span *id = self->sink.ids; id < self->sink.ids + COUNT_OF(self->sink.ids); id++)
        if (id->size > 0 &&
            bsearch(&PROTO_BYTES(id->data, id->size), sorted, count, sizeof *sorted, by_bytes))
            return true;
    return false;
}

uint32_t generator_abort(Generator *generator, AbortChoice choice) {
    generator_let_in(generator, SIZE_MAX);
    ProtobufCBinaryData *ids = xmemdup(choice.ids, choice.id_count * sizeof *ids);
    qsort(ids, choice.id_count, sizeof *ids, by_bytes);
    uint32_t count = 0;
    for (Generation *self = generator->open; self; self = self->next) {
        if ((choice.begun_only && !request_has_begun(self->handle)) ||
            (choice.id_count > 0 && !has_id(self, ids, choice.id_count)))
            continue;
        for (int i = 0; i < self->sample_count; i++)
            if (!self->samples[i].delta.has_finish_reason)
                add_output(self, &self->samples[i], &(Output){OUTPUT_END, i, FINISH_ABORT});
        generator->metrics.endings[ENDED_ABORT] += self->unfinished;
        self->unfinished = 0;
        set_news(self, NEWS_UNSENT);
        count++;
    }
    free(ids);
    generator_flush(generator); // only now, since a sink may cancel other generations
    return count;
}

void generator_fail_all(Generator *generator, const Error *cause) {
    generator_let_in(generator, SIZE_MAX);
    while (generator->open)
        end(generator->open, NULL, cause); // NOLINT(clang-analyzer-unix.Malloc): that unlists it
}
