#include "daemon/api/methods.h"

#include <unistd.h>

#include "common/clock.h"
#include "daemon/api/chat_json.h"
#include "daemon/api/service.h"

// A call that has work for the pool. It lives until both the job and the call have ended.
typedef struct Task {
    Job job;
    Service *service;
    Call *call; // NULL once abandoned
    void *request;
    double arrived;
    void (*finish)(struct Task *self); // on the loop, if the job went well
    Error fault;

    Settings settings;
    Prompt prompt;
    Text text;
    Generation *generation;
} Task;

static void task_free(Task *self) {
    wire_free(self->request);
    settings_clear(&self->settings);
    prompt_clear(&self->prompt);
    VEC_FREE(&self->text);
    free(self);
}

static void task_end(Task *self, const ProtobufCMessage *reply, const Error *outcome) {
    call_end(self->call, reply, outcome);
    task_free(self);
}

static void task_abandon(void *context) {
    Task *self = context;
    self->call = NULL;
    if (self->generation) {
        generation_cancel(self->generation);
        task_free(self);
    } else {
        pool_drop(self->service->pool, &self->job);
    }
}

static void task_done(void *context) {
    Task *self = context;
    if (!self->call)
        task_free(self);
    else if (self->fault.code != CODE_OK || !service_is_working(self->service, &self->fault))
        task_end(self, NULL, &self->fault);
    else
        self->finish(self);
}

static Task *task_new(Call *call, void *request, Service *service, void (*run)(void *),
                      void (*finish)(Task *)) {
    Task *self = NEW(Task);
    const Job job = {run, task_done, self, protobuf_c_message_get_packed_size(request)};
    *self = (Task){job, service, call, request, clock_seconds(), finish};
    call_on_abandon(call, task_abandon, self);
    return self;
}

static void task_submit(Task *self) {
    Error err;
    if (!service_submit(self->service, &self->job, &err))
        task_end(self, NULL, &err);
}

// Generate and Chat.

static void deliver(void *context, const Rouse__GenerateReply *reply, const Error *end) {
    Task *self = context;
    if (end)
        task_end(self, (const ProtobufCMessage *)reply, end);
    else
        call_reply(self->call, &reply->base);
}

static void start_generation(Task *self) {
    wire_free(self->request);
    self->request = NULL;
    self->generation = generation_start(&self->service->generator, &self->prompt, &self->settings,
                                        self->arrived, (Sink){deliver, self}, &self->fault);
    if (!self->generation)
        task_end(self, NULL, &self->fault);
}

static void prepare_prompt(void *context) {
    Task *self = context;
    const Rouse__GenerateRequest *request = self->request;
    const ServedModel *model = &self->service->model;
    if (!settings_read(&self->settings, request, model, &self->fault))
        return;
    if (request->has_prompt && request->n_prompt_token_ids > 0)
        error_set(&self->fault, CODE_INVALID_ARGUMENT, "give prompt or prompt_token_ids, not both");
    else if (request->has_prompt)
        prompt_from_text(&self->prompt, span_of_bytes(request->prompt), &self->settings, model,
                         &self->fault);
    else
        prompt_from_ids(&self->prompt, request->prompt_token_ids, request->n_prompt_token_ids,
                        &self->settings, model, &self->fault);
}

static void generate(Call *call, void *message, void *service) {
    const Rouse__GenerateRequest *request = message;
    Task *self = task_new(call, message, service, prepare_prompt, start_generation);
    if (request->has_prompt || (request->sampling && request->sampling->n_bad_words > 0)) {
        task_submit(self);
        return;
    }
    // With nothing to tokenize, requests join the queue at once, and so in the order they came.
    if (service_is_serving(service, &self->fault))
        prepare_prompt(self);
    task_done(self);
}

static void prepare_chat(void *context) {
    Task *self = context;
    const Rouse__ChatRequest *request = self->request;
    const ServedModel *model = &self->service->model;
    Rouse__GenerateRequest shared = ROUSE__GENERATE_REQUEST__INIT;
    shared.sampling = request->sampling;
    shared.add_special_tokens = request->add_special_tokens;
    shared.cache_salt = request->cache_salt;
    shared.priority = request->priority;
    shared.has_truncate_prompt_tokens = request->has_truncate_prompt_tokens;
    shared.truncate_prompt_tokens = request->truncate_prompt_tokens;
    if (!settings_read(&self->settings, &shared, model, &self->fault) ||
        !chat_request_to_json(&self->text, request, &self->fault))
        return;
    const Conversation conversation = {
        .json = span_of_text(&self->text),
        .parse_tool_calls = request->n_tools > 0 && request->parse_tool_calls,
        .split_reasoning = request->has_split_reasoning ? request->split_reasoning
                                                        : self->service->options->split_reasoning,
    };
    prompt_from_chat(&self->prompt, &conversation, &self->settings, model, &self->fault);
    VEC_FREE(&self->text);
}

static void chat(Call *call, void *request, void *service) {
    Task *self = task_new(call, request, service, prepare_chat, start_generation);
    self->job.renders = true;
    task_submit(self);
}

// Tokenize and Detokenize.

static void encode(void *context) {
    Task *self = context;
    const Rouse__TokenizeRequest *request = self->request;
    const ServedModel *model = &self->service->model;
    if (served_model_has_text(model, &self->fault))
        tokenizer_encode(model->tokenizer, &self->prompt.ids, (const char *)request->text.data,
                         request->text.len, request->add_special_tokens, &self->fault);
}

static void send_ids(Task *self) {
    Rouse__TokenizeReply reply = ROUSE__TOKENIZE_REPLY__INIT;
    reply.token_ids = self->prompt.ids.items;
    reply.n_token_ids = self->prompt.ids.count;
    task_end(self, &reply.base, NULL);
}

static void tokenize(Call *call, void *request, void *service) {
    task_submit(task_new(call, request, service, encode, send_ids));
}

static void decode(void *context) {
    Task *self = context;
    const Rouse__DetokenizeRequest *request = self->request;
    served_model_decode(&self->service->model, &self->text, "token_ids", request->token_ids,
                        request->n_token_ids, request->skip_special_tokens, &self->fault);
}

static void send_text(Task *self) {
    Rouse__DetokenizeReply reply = ROUSE__DETOKENIZE_REPLY__INIT;
    reply.has_text = self->text.count > 0;
    reply.text = PROTO_BYTES(self->text.items, self->text.count);
    task_end(self, &reply.base, NULL);
}

static void detokenize(Call *call, void *request, void *service) {
    task_submit(task_new(call, request, service, decode, send_text));
}

// Status and Shutdown.

static void describe_rank(Rouse__Rank *rank, const Service *service, const Worker__Hello *hello) {
    rouse__rank__init(rank);
    PROTO_SET(rank, rank, hello->rank);
    PROTO_SET(rank, pid, hello->pid);
    rank->host = hello->host;
    const Worker__Loaded *loaded = group_loaded(service->group, (int)hello->rank);
    if (!loaded)
        return;
    rank->device = loaded->device;
    rank->description = loaded->description;
    PROTO_SET(rank, weight_bytes, loaded->weight_bytes);
    PROTO_SET(rank, cache_bytes,
              loaded->block_bytes * service->sizes.blocks +
                  loaded->record_bytes * service->sizes.records);
}

static void describe_engine(Rouse__StatusReply *reply, const Service *service) {
    const EngineStats stats = engine_stats(service->generator.engine);
    reply->dtype = group_loaded(service->group, 0)->dtype;
    PROTO_SET(reply, vocab_size, service->model.config.vocab);
    PROTO_SET(reply, max_model_len, service->sizes.max_length);
    PROTO_SET(reply, block_size, service->sizes.block_size);
    PROTO_SET(reply, total_blocks, service->sizes.blocks);
    PROTO_SET(reply, used_blocks, stats.used_blocks);
    PROTO_SET(reply, running, stats.running);
    PROTO_SET(reply, waiting, stats.waiting);
    PROTO_SET(reply, steps, stats.steps);
    PROTO_SET(reply, prompt_tokens, stats.prompt_tokens);
    PROTO_SET(reply, cached_tokens, stats.cached_tokens);
    PROTO_SET(reply, generated_tokens, stats.generated_tokens);
    PROTO_SET(reply, preemptions, stats.preemptions);
    if (service->sizes.records > 0) {
        PROTO_SET(reply, total_state_records, service->sizes.records);
        PROTO_SET(reply, used_state_records, stats.used_records);
        PROTO_SET(reply, state_snapshots, stats.snapshots);
    }
    const Worker__Loaded *loaded = group_loaded(service->group, 0);
    if (loaded->expert_layers > 0) {
        PROTO_SET(reply, expert_layers, loaded->expert_layers);
        PROTO_SET(reply, experts_per_token, loaded->experts_per_token);
    }
}

static void status(Call *call, void *request, void *context) {
    wire_free(request);
    const Service *service = context;
    Rouse__StatusReply reply = ROUSE__STATUS_REPLY__INIT;
    PROTO_SET(&reply, state, service->state);
    PROTO_SET(&reply, pid, getpid());
    reply.version = ROUSE_VERSION;
    reply.model = (char *)service->options->names[0];
    reply.http_url = (char *)service->http_url;
    reply.worker_endpoint = (char *)group_endpoint(service->group);
    Rouse__Lifecycle lifecycle;
    if (service->generator.engine) {
        describe_engine(&reply, service);
        lifecycle_describe(reply.lifecycle = &lifecycle, service->generator.lifecycle);
    }

    const int count = service->options->group.ranks;
    Rouse__Rank *ranks = NEW_ARRAY(Rouse__Rank, count);
    reply.ranks = NEW_ARRAY(Rouse__Rank *, count);
    for (int i = 0; i < count; i++) {
        const Worker__Hello *hello = group_hello(service->group, i);
        if (hello) {
            describe_rank(&ranks[i], service, hello);
            reply.ranks[reply.n_ranks++] = &ranks[i];
        }
    }
    call_end(call, &reply.base, NULL);
    free(reply.ranks);
    free(ranks);
}

static void shut_down(Call *call, void *request, void *service) {
    const bool now = ((const Rouse__ShutdownRequest *)request)->now;
    wire_free(request);
    const Rouse__ShutdownReply reply = ROUSE__SHUTDOWN_REPLY__INIT;
    call_end(call, &reply.base, NULL);
    service_stop(service, !now);
}

const Method inference_methods[] = {
    {METHOD_PATH("Generate"), &rouse__generate_request__descriptor, generate},
    {METHOD_PATH("Chat"), &rouse__chat_request__descriptor, chat},
    {METHOD_PATH("Tokenize"), &rouse__tokenize_request__descriptor, tokenize},
    {METHOD_PATH("Detokenize"), &rouse__detokenize_request__descriptor, detokenize},
    {METHOD_PATH("Status"), &rouse__status_request__descriptor, status},
    {METHOD_PATH("Shutdown"), &rouse__shutdown_request__descriptor, shut_down},
    {0},
};
