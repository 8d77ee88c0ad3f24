#include "daemon/api/http/reply.h"

#include <event2/util.h>
#include <inttypes.h>
#include <time.h>

#include "daemon/api/http/experts.h"
#include "daemon/api/http/logprobs.h"
#include "daemon/api/json_out.h"

#define MAX_HELD_BYTES (2 * GIB)

// What a choice has gained since it was last written. `calls` and `ids` are lists of JSON items.
typedef struct {
    Text text, reasoning, calls, ids;
    LogprobList logprobs;
    Text routes; // until its end, as the RPC has them
    Text ending; // the fields that say why it ended; empty until it has
    bool begun, written;
    int generated, call_count;

    // Which weights made which tokens: the finished runs as JSON items, and the open one.
    Text version_runs;
    const char *version;
    int version_start;
} Choice;

// What all choices of a prompt share.
typedef struct {
    LogprobList echoed;
    Text positions; // the items of prompt_logprobs
    Text routes;
} PromptScores;

struct HttpReply {
    const HttpRequest *request;
    const ServedModel *model;
    const ServeOptions *options;
    Speller speller;
    Text id;
    VEC(char *) versions; // of the weights, in the order they were seen
    Text head;            // the fields that every body and event starts with
    size_t samples;
    Choice *choices; // [prompts][samples]
    PromptScores *scores;
    size_t held_bytes;
    bool has_events;
    int64_t prompt_tokens, cached_tokens, completion_tokens;
};

static bool echoes_logprobs(const HttpRequest *request) {
    return request->dialect == DIALECT_COMPLETION && request->echo &&
           request->logprobs != LOGPROBS_NONE;
}

static size_t scores_bytes(const PromptScores *scores) {
    return scores->positions.count + scores->routes.count + logprobs_bytes(&scores->echoed);
}

static void write_head(HttpReply *self) {
    const HttpRequest *request = self->request;
    const bool chat = request->dialect == DIALECT_CHAT, plain = request->dialect == DIALECT_TOKENS;
    Text id = {0}, *out = &self->head;
    text_append(&id, span_of(plain ? "" : chat ? "chatcmpl-" : "cmpl-"));
    uint64_t random[2];
    char digits[33];
    evutil_secure_rng_get_bytes(random, sizeof random);
    snprintf(digits, sizeof digits, "%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    text_append(&id, request->id.count > 0 ? span_of_text(&request->id) : span_of(digits));

    put_open(out, '{');
    PUT_FIELD(out, plain ? "request_id" : "id", string, span_of_text(&id));
    if (!plain)
        PUT_FIELD(out, "object", string,
                  span_of(!chat             ? "text_completion"
                          : request->stream ? "chat.completion.chunk"
                                            : "chat.completion"));
    PUT_FIELD(out, "created", int, time(NULL));
    PUT_FIELD(out, "model", string, span_of(self->options->names[0]));
    self->id = id;
}

Span http_reply_id(const HttpReply *self) {
    return span_of_text(&self->id);
}

HttpReply *http_reply_new(const HttpRequest *request, const ServedModel *model,
                          const ServeOptions *options) {
    HttpReply *self = NEW(HttpReply);
    *self = (HttpReply){request,
                        model,
                        options,
                        {request, model->tokenizer},
                        .samples = request->settings.spec.samples};
    self->choices = NEW_ARRAY(Choice, request->prompts.count * self->samples);
    self->scores = NEW_ARRAY(PromptScores, request->prompts.count);
    for (size_t i = 0; i < request->prompts.count; i++) {
        if (echoes_logprobs(request))
            logprobs_add(&self->scores[i].echoed, self->speller,
                         request->prompts.items[i].prompt.ids.items[0], NULL);
        if (request->prompt_logprobs != LOGPROBS_NONE)
            put_json(&self->scores[i].positions, "null");
        self->held_bytes += scores_bytes(&self->scores[i]);
    }
    write_head(self);
    return self;
}

static void choice_clear(Choice *choice) {
    VEC_FREE(&choice->text);
    VEC_FREE(&choice->reasoning);
    VEC_FREE(&choice->calls);
    VEC_FREE(&choice->ids);
    VEC_FREE(&choice->routes);
    VEC_FREE(&choice->ending);
    VEC_FREE(&choice->version_runs);
    logprobs_clear(&choice->logprobs);
}

void http_reply_free(HttpReply *self) {
    if (!self)
        return;
    for (size_t i = 0; i < self->request->prompts.count; i++) {
        logprobs_clear(&self->scores[i].echoed);
        VEC_FREE(&self->scores[i].positions);
        VEC_FREE(&self->scores[i].routes);
    }
    for (size_t i = 0; i < self->request->prompts.count * self->samples; i++)
        choice_clear(&self->choices[i]);
    free(self->scores);
    free(self->choices);
    for (size_t i = 0; i < self->versions.count; i++)
        free(self->versions.items[i]);
    VEC_FREE(&self->versions);
    VEC_FREE(&self->id);
    VEC_FREE(&self->head);
    free(self);
}

// Writing.

// vLLM's bodies have these fields whether or not they were asked for; its events need not.
static void put_absent(Text *out, const HttpReply *self, const char *name) {
    if (!self->request->stream)
        PUT_FIELD(out, name, json, "null");
}

static void put_prompt(Text *out, const HttpReply *self, size_t prompt) {
    const HttpRequest *request = self->request;
    if (request->prompt_logprobs != LOGPROBS_NONE)
        put_list(out, "prompt_logprobs", &self->scores[prompt].positions);
    else
        put_absent(out, self, "prompt_logprobs");
    if (!request->return_ids) {
        put_absent(out, self, "prompt_token_ids");
        return;
    }
    const Tokens *ids = &request->prompts.items[prompt].prompt.ids;
    PUT_FIELD(out, "prompt_token_ids", open, '[');
    put_ids(out, ids->items, ids->count);
    put_close(out, ']');
}

static void put_message(Text *out, const HttpReply *self, const Choice *choice) {
    const bool has_more = choice->calls.count > 0 || choice->reasoning.count > 0;
    PUT_FIELD(out, self->request->stream ? "delta" : "message", open, '{');
    if (!choice->written)
        PUT_FIELD(out, "role", json, "\"assistant\"");
    if (choice->text.count > 0 || !has_more)
        PUT_FIELD(out, "content", string, span_of_text(&choice->text));
    else
        put_absent(out, self, "content");
    static const char *const names[] = {"reasoning", "reasoning_content"}; // new, and old
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (choice->reasoning.count > 0)
            PUT_FIELD(out, names[i], string, span_of_text(&choice->reasoning));
        else
            put_absent(out, self, names[i]);
    }
    if (choice->calls.count > 0)
        put_list(out, "tool_calls", &choice->calls);
    put_close(out, '}');
}

// A choice that was aborted before its first token has read nothing that it could vouch for.
static void put_routes(Text *out, const HttpReply *self, size_t index) {
    const Choice *choice = &self->choices[index];
    const RequestSpec *spec = &self->request->settings.spec;
    if (spec->reports_routes && choice->ending.count > 0 &&
        (choice->generated > 0 || spec->max_tokens == 0)) {
        put_key(out, "routed_experts");
        experts_put(out, &self->model->config,
                    span_of_text(&self->scores[index / self->samples].routes),
                    span_of_text(&choice->routes));
    } else {
        put_absent(out, self, "routed_experts");
    }
}

// Empties the choice.
static void put_choice(Text *out, HttpReply *self, size_t index) {
    const HttpRequest *request = self->request;
    Choice *choice = &self->choices[index];
    put_open(out, '{');
    PUT_FIELD(out, "index", int, (int64_t)index);
    if (request->dialect == DIALECT_CHAT)
        put_message(out, self, choice);
    else if (request->dialect == DIALECT_COMPLETION)
        PUT_FIELD(out, "text", string, span_of_text(&choice->text));
    logprobs_put(out, &choice->logprobs, self->speller);
    if (choice->ending.count > 0)
        put_items(out, &choice->ending);
    else
        put_json(out, "\"finish_reason\":null,\"stop_reason\":null");
    if (request->return_ids || request->dialect == DIALECT_TOKENS)
        put_list(out, "token_ids", &choice->ids);
    else
        put_absent(out, self, "token_ids");
    put_routes(out, self, index);
    if (request->dialect == DIALECT_COMPLETION && !choice->written)
        put_prompt(out, self, index / self->samples);
    put_close(out, '}');

    choice->text.count = choice->reasoning.count = choice->calls.count = choice->ids.count = 0;
    choice->written = true;
    if (choice->ending.count > 0)
        choice_clear(choice);
}

// Leaves the object open.
static void open_usage(Text *out, int64_t prompt_tokens, int64_t completion_tokens) {
    PUT_FIELD(out, "usage", open, '{');
    PUT_FIELD(out, "prompt_tokens", int, prompt_tokens);
    PUT_FIELD(out, "completion_tokens", int, completion_tokens);
    PUT_FIELD(out, "total_tokens", int, prompt_tokens + completion_tokens);
}

static const char *latest_version(const HttpReply *self) {
    return self->versions.count > 0 ? self->versions.items[self->versions.count - 1] : "";
}

static void open_choices(Text *out, const HttpReply *self) {
    if (self->request->stream)
        text_append(out, span_of("data: "));
    text_append(out, span_of_text(&self->head));
    PUT_FIELD(out, "weight_version", string, span_of(latest_version(self)));
    PUT_FIELD(out, "choices", open, '[');
}

static void put_event(Text *out, HttpReply *self, size_t index) {
    const HttpRequest *request = self->request;
    const bool opens_stream = !self->has_events;
    self->has_events = true;
    open_choices(out, self);
    put_choice(out, self, index);
    put_close(out, ']');
    if (opens_stream && request->dialect != DIALECT_COMPLETION)
        put_prompt(out, self, 0);
    if (request->running_usage) {
        const Prompt *prompt = &request->prompts.items[index / self->samples].prompt;
        open_usage(out, (int64_t)prompt->ids.count, self->choices[index].generated);
        put_close(out, '}');
    }
    text_append(out, span_of("}\n\n"));
}

void http_reply_finish(HttpReply *self, Text *out) {
    const HttpRequest *request = self->request;
    if (request->stream && !request->last_usage)
        return;
    open_choices(out, self);
    for (size_t i = 0; !request->stream && i < request->prompts.count * self->samples; i++)
        put_choice(out, self, i);
    put_close(out, ']');
    if (!request->stream && request->dialect != DIALECT_COMPLETION)
        put_prompt(out, self, 0);
    open_usage(out, self->prompt_tokens, self->completion_tokens);
    if (self->options->report_cached_tokens) {
        PUT_FIELD(out, "prompt_tokens_details", open, '{');
        PUT_FIELD(out, "cached_tokens", int, self->cached_tokens);
        put_close(out, '}');
    }
    text_append(out, span_of(request->stream ? "}}\n\n" : "}}"));
}

// Gathering.

static void add_call(Choice *choice, const Rouse__ToolCall *call, bool stream) {
    Text *out = &choice->calls;
    put_open(out, '{');
    if (stream)
        PUT_FIELD(out, "index", int, choice->call_count);
    choice->call_count++;
    PUT_FIELD(out, "id", string, span_of(call->id));
    PUT_FIELD(out, "type", json, "\"function\"");
    PUT_FIELD(out, "function", open, '{');
    PUT_FIELD(out, "name", string, span_of_bytes(call->name));
    PUT_FIELD(out, "arguments", string, span_of_bytes(call->arguments));
    VEC_APPEND(out, "}}", 2);
}

static bool is_end_of_text(const HttpReply *self, int32_t token) {
    const Tokens *ids = &self->model->generation.eos_ids;
    for (size_t i = 0; i < ids->count && !self->request->ignore_eos; i++)
        if (ids->items[i] == token)
            return true;
    return false;
}

static void add_ending(const HttpReply *self, Text *out, const Rouse__SampleDelta *delta) {
    static const char *const reasons[] = {[ROUSE__FINISH_REASON__STOP] = "stop",
                                          [ROUSE__FINISH_REASON__LENGTH] = "length",
                                          [ROUSE__FINISH_REASON__TOOL_CALLS] = "tool_calls",
                                          [ROUSE__FINISH_REASON__ABORT] = "abort"};
    PUT_FIELD(out, "finish_reason", string, span_of(reasons[delta->finish_reason]));
    put_key(out, "stop_reason");
    if (delta->has_stop_string)
        put_string(out, span_of_bytes(delta->stop_string));
    else if (delta->has_stop_token_id && !is_end_of_text(self, delta->stop_token_id))
        put_int(out, delta->stop_token_id);
    else
        put_json(out, "null");
}

static void end_version_run(Choice *choice) {
    if (choice->generated == choice->version_start)
        return;
    Text *out = &choice->version_runs;
    put_open(out, '{');
    PUT_FIELD(out, "version", string, span_of(choice->version));
    PUT_FIELD(out, "start", int, choice->version_start);
    PUT_FIELD(out, "end", int, choice->generated);
    put_close(out, '}');
    choice->version_start = choice->generated;
}

static void add_delta(HttpReply *self, Choice *choice, size_t prompt,
                      const Rouse__SampleDelta *delta) {
    const HttpRequest *request = self->request;
    if (!choice->begun) {
        text_append(&choice->text, span_of_text(&request->prompts.items[prompt].echo));
        logprobs_copy(&choice->logprobs, &self->scores[prompt].echoed);
        choice->begun = true;
    }
    if (choice->version != latest_version(self))
        end_version_run(choice);
    choice->version = latest_version(self);
    choice->generated += (int)delta->n_token_ids;
    text_append(&choice->text, span_of_bytes(delta->text));
    if (delta->has_routed_experts)
        text_append(&choice->routes, span_of_bytes(delta->routed_experts));
    if (delta->has_reasoning && !request->hide_reasoning)
        text_append(&choice->reasoning, span_of_bytes(delta->reasoning));
    for (size_t i = 0; i < delta->n_tool_calls && !(request->one_call && choice->call_count); i++)
        add_call(choice, delta->tool_calls[i], request->stream);
    if (request->return_ids || request->dialect == DIALECT_TOKENS)
        put_ids(&choice->ids, delta->token_ids, delta->n_token_ids);
    for (size_t i = 0; i < delta->n_logprobs; i++)
        logprobs_add(&choice->logprobs, self->speller, delta->token_ids[i], delta->logprobs[i]);
    if (delta->has_finish_reason) {
        add_ending(self, &choice->ending, delta);
        end_version_run(choice);
        put_list(&choice->ending, "weight_versions", &choice->version_runs);
        VEC_FREE(&choice->version_runs);
    }
}

static size_t choice_bytes(const Choice *choice) {
    return choice->text.count + choice->reasoning.count + choice->calls.count + choice->ids.count +
           choice->routes.count + logprobs_bytes(&choice->logprobs);
}

static bool check_size(size_t bytes, Error *err) {
    return bytes <= MAX_HELD_BYTES ||
           FAIL(
               err, CODE_OUT_OF_RANGE,
               "the reply would be larger than %zu MiB; ask for fewer prompts, samples or logprobs",
               MAX_HELD_BYTES / MIB);
}

bool http_reply_may_fit(const HttpRequest *request, Error *err) {
    const size_t shortest = strlen("\"0\":{\"logprob\":0.0,\"rank\":1,\"decoded_token\":\"\"},");
    const bool repeated = request->dialect == DIALECT_COMPLETION && !request->stream;
    size_t positions = 0;
    for (size_t i = 0; i < request->prompts.count; i++)
        positions += request->prompts.items[i].prompt.ids.count - 1;
    const size_t entries = request->prompt_logprobs < 0 ? 0 : MAX(request->prompt_logprobs, 1);
    return check_size(
        positions * entries * shortest * (repeated ? request->settings.spec.samples : 1), err);
}

size_t http_reply_bytes(const HttpReply *self) {
    return self->held_bytes;
}

static void add_prompt_scores(HttpReply *self, PromptScores *scores,
                              const Rouse__GenerateReply *gain) {
    self->held_bytes -= scores_bytes(scores);
    for (size_t i = 0; i < gain->n_prompt_logprobs; i++) {
        const Rouse__TokenLogprobs *position = gain->prompt_logprobs[i];
        if (echoes_logprobs(self->request))
            logprobs_add(&scores->echoed, self->speller, position->token_id, position);
        if (self->request->prompt_logprobs != LOGPROBS_NONE)
            put_prompt_position(&scores->positions, self->speller, position);
    }
    if (gain->has_prompt_routed_experts)
        text_append(&scores->routes, span_of_bytes(gain->prompt_routed_experts));
    self->held_bytes += scores_bytes(scores);
}

bool http_reply_add(HttpReply *self, Text *out, size_t prompt, const Rouse__GenerateReply *gain,
                    Error *err) {
    const HttpRequest *request = self->request;
    if (strcmp(gain->weight_version, latest_version(self)) != 0)
        VEC_PUSH(&self->versions, xstrdup(gain->weight_version));
    add_prompt_scores(self, &self->scores[prompt], gain);
    for (size_t i = 0; i < gain->n_samples && self->held_bytes + out->count <= MAX_HELD_BYTES;
         i++) {
        const size_t index = prompt * self->samples + gain->samples[i]->index;
        Choice *choice = &self->choices[index];
        // Each choice of a completion will repeat its prompt's scores and ids.
        if (!request->stream && !choice->begun && request->dialect == DIALECT_COMPLETION)
            self->held_bytes += self->scores[prompt].positions.count +
                                request->return_ids *
                                    request->prompts.items[prompt].prompt.ids.count *
                                    sizeof "100000";
        if (!request->stream && !choice->begun)
            self->held_bytes +=
                experts_text_bytes(&self->model->config, self->scores[prompt].routes.count);
        self->held_bytes -= choice_bytes(choice);
        add_delta(self, choice, prompt, gain->samples[i]);
        if (request->stream)
            put_event(out, self, index);
        self->held_bytes += choice_bytes(choice);
    }
    if (gain->usage) {
        self->prompt_tokens += gain->usage->prompt_tokens;
        self->cached_tokens += gain->usage->cached_tokens;
        self->completion_tokens += gain->usage->completion_tokens;
    }
    return check_size(self->held_bytes + out->count, err);
}
