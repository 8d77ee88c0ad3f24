#include "daemon/api/http/request.h"

#include "common/wire.h"

enum { COMPLETION_MAX_TOKENS = 16 };

static bool is_word(Span text, const char *word) {
    return text.data && text.size == strlen(word) && span_starts_with(text, span_of(word));
}

void read_model_name(Reader *reader, const ServeOptions *options) {
    const Span name = read_string(reader, "model");
    bool known = name.size == 0;
    for (size_t i = 0; i < options->name_count; i++)
        known |= is_word(name, options->names[i]);
    if (!known)
        FIELDS_FAIL(&reader->fields, CODE_NOT_FOUND,
                    "model: `%.200s` does not exist; this server has `%.200s`", name.data,
                    options->names[0]);
}

void read_chat_fields(Reader *reader) {
    static const char *const names[] = {"messages",
                                        "tools",
                                        "documents",
                                        "chat_template_kwargs",
                                        "reasoning_effort",
                                        "add_generation_prompt",
                                        "continue_final_message"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        read_value(reader, names[i]);
}

static void read_delivery(HttpRequest *request, Reader *reader, const ServeOptions *options) {
    const Span id = read_string(reader, "request_id");
    if (id.size > MAX_REQUEST_ID_BYTES)
        REFUSE(reader, "request_id has %zu bytes, and the limit is %d", id.size,
               MAX_REQUEST_ID_BYTES);
    else if (request->id.count == 0 && id.data)
        text_append(&request->id, id);
    request->stream = read_bool(reader, "stream", false);
    request->return_ids = read_bool(reader, "return_token_ids", false);
    request->tokens_as_ids =
        read_bool(reader, "return_tokens_as_token_ids", options->tokens_as_ids);

    Error fault;
    Reader inner = reader_open(read_object(reader, "stream_options"), &fault);
    request->last_usage = read_bool(&inner, "include_usage", false);
    request->running_usage =
        read_bool(&inner, "continuous_usage_stats", false) && request->last_usage;
    if (!reader_close(&inner))
        REFUSE(reader, "stream_options.%s", fault.message);
}

// The fields that the dialects spell differently are read first, and so taken from read_sampling.
static void read_chat_sampling(Reader *reader, Rouse__SamplingParams *params) {
    const bool logprobs = read_bool(reader, "logprobs", false);
    const int top = read_int(reader, "top_logprobs", 0, 0, INT_MAX);
    if (logprobs)
        PROTO_SET(params, logprobs, top);
    else if (top > 0)
        REFUSE(reader, "top_logprobs is set, so logprobs must be true");
}

static void read_openai_sampling(HttpRequest *request, Reader *reader,
                                 Rouse__SamplingParams *params) {
    if (request->dialect == DIALECT_CHAT)
        read_chat_sampling(reader, params);
    else if (!json_object_get(reader->fields.object, "max_tokens")) // a null means no limit
        PROTO_SET(params, max_tokens, COMPLETION_MAX_TOKENS);
    read_sampling(reader, params);
    if (read_value(reader, "max_completion_tokens"))
        PROTO_SET(params, max_tokens, read_int(reader, "max_completion_tokens", 0, 0, INT_MAX));
    if (read_int(reader, "best_of", params->n, 1, INT_MAX) != params->n)
        REFUSE(reader, "best_of is not supported, unless it equals n");
    request->echo = read_bool(reader, "echo", false);
}

// A salt that is given already stays, unless this one differs.
static void read_salt(Reader *reader, Rouse__GenerateRequest *shared) {
    const Span salt = read_string(reader, "cache_salt"), other = span_of_bytes(shared->cache_salt);
    if (other.size == 0)
        shared->cache_salt = PROTO_BYTES(salt.data, salt.size);
    else if (salt.data && (salt.size != other.size || !span_starts_with(salt, other)))
        REFUSE(reader, "cache_salt is given twice, with two values");
}

// RL clients pour all of their extra fields in here, two of the outer ones among them.
static void read_nested_sampling(HttpRequest *request, Reader *reader,
                                 Rouse__GenerateRequest *shared) {
    Error fault;
    Reader inner = reader_open(read_object(reader, "sampling_params"), &fault);
    read_sampling(&inner, shared->sampling);
    read_salt(&inner, shared);
    request->return_ids |= read_bool(&inner, "return_token_ids", false);
    if (!reader_close(&inner))
        REFUSE(reader, "sampling_params.%s", fault.message);
}

static void read_scoring(HttpRequest *request, Reader *reader, Rouse__SamplingParams *params) {
    request->ignore_eos = params->ignore_eos;
    request->logprobs = params->has_logprobs ? params->logprobs : LOGPROBS_NONE;
    request->prompt_logprobs =
        params->has_prompt_logprobs ? params->prompt_logprobs : LOGPROBS_NONE;
    const bool echo_has_scores = request->dialect == DIALECT_COMPLETION && request->echo;
    if (echo_has_scores && params->has_logprobs && params->prompt_logprobs >= 0)
        PROTO_SET(params, prompt_logprobs, MAX(params->prompt_logprobs, params->logprobs));
    if (params->has_max_tokens && params->max_tokens == 0 && !request->echo &&
        !params->has_prompt_logprobs)
        REFUSE(reader, "max_tokens must be at least 1, without echo or prompt_logprobs");
}

// With vLLM's flag, every reply that is not streamed has them. SGLang has its own name for the
// start.
static void read_routing(const HttpRequest *request, Reader *reader, Rouse__SamplingParams *params,
                         const ServeOptions *options) {
    if (!params->has_return_routed_experts)
        params->return_routed_experts =
            read_bool(reader, "return_routed_experts", options->return_experts && !request->stream);
    if (!params->has_routed_experts_prompt_start)
        params->routed_experts_prompt_start =
            read_int(reader, "routed_experts_start_len", 0, 0, INT_MAX);
}

// Reads all but the prompts into the request that the RPC takes. That borrows from the body.
static void read_shared(HttpRequest *request, Reader *reader, Rouse__GenerateRequest *shared) {
    if (request->dialect == DIALECT_TOKENS)
        read_nested_sampling(request, reader, shared);
    else
        read_openai_sampling(request, reader, shared->sampling);
    read_scoring(request, reader, shared->sampling);
    read_salt(reader, shared);
    shared->priority = read_int(reader, "priority", 0, -INT_MAX, INT_MAX);
    shared->add_special_tokens =
        read_bool(reader, "add_special_tokens", request->dialect != DIALECT_CHAT);
    if (read_value(reader, "truncate_prompt_tokens"))
        PROTO_SET(shared, truncate_prompt_tokens,
                  read_int(reader, "truncate_prompt_tokens", 0, -1, INT_MAX));
}

static bool read_tool_use(HttpRequest *request, Reader *reader) {
    const json_t *choice = read_value(reader, "tool_choice");
    const bool none = is_word(span_of_json(choice), "none");
    if (choice && !none && !is_word(span_of_json(choice), "auto"))
        REFUSE(reader, "tool_choice must be \"auto\" or \"none\": forcing a call needs structured "
                       "outputs, which are not supported");
    request->one_call = !read_bool(reader, "parallel_tool_calls", true);
    request->hide_reasoning = !read_bool(reader, "include_reasoning", true);
    return !none && json_array_size(fields_get(&reader->fields, "tools")) > 0;
}

static HttpPrompt *add_prompt(HttpRequest *request) {
    VEC_PUSH(&request->prompts, (HttpPrompt){0});
    return &request->prompts.items[request->prompts.count - 1];
}

// As in vLLM, a chat's echo is the last message, if that is the assistant's own.
static bool add_chat(HttpRequest *request, const json_t *body, const Conversation *conversation,
                     const ServedModel *model, Error *err) {
    HttpPrompt *added = add_prompt(request);
    const json_t *messages = json_object_get(body, "messages");
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    if (request->echo && is_word(span_of_json(json_object_get(last, "role")), "assistant")) {
        const json_t *content = json_object_get(last, "content");
        text_append(&added->echo, span_of_json(content));
        for (size_t i = 0; i < json_array_size(content); i++)
            text_append(&added->echo,
                        span_of_json(json_object_get(json_array_get(content, i), "text")));
    }
    return prompt_from_chat(&added->prompt, conversation, &request->settings, model, err);
}

// `value` is a string or a list of ids.
static bool add_completion(HttpRequest *request, const char *name, const json_t *value,
                           const ServedModel *model, Error *err) {
    HttpPrompt *added = add_prompt(request);
    Prompt *prompt = &added->prompt;
    bool ok;
    if (json_is_string(value) && request->dialect == DIALECT_COMPLETION) {
        ok = prompt_from_text(prompt, span_of_json(value), &request->settings, model, err);
    } else {
        Reader reader = reader_open(NULL, err);
        Tokens ids = {0};
        read_id_list(&reader, &ids, name, value);
        ok = reader_close(&reader) &&
             prompt_from_ids(prompt, ids.items, ids.count, &request->settings, model, err);
        VEC_FREE(&ids);
    }
    if (!ok || !request->echo || !model->tokenizer)
        return ok;
    if (!prompt->from_text || prompt->truncated)
        return served_model_decode(model, &added->echo, name, prompt->ids.items, prompt->ids.count,
                                   false, err);
    text_append(&added->echo, span_of_json(value));
    return true;
}

static bool add_completions(HttpRequest *request, const json_t *value, const ServedModel *model,
                            Error *err) {
    const json_t *first = json_array_get(value, 0);
    if (!json_is_string(value) && !json_is_array(value))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "prompt must be a string, a list of token ids, or a list of either");
    if (!json_is_string(first) && !json_is_array(first))
        return add_completion(request, "prompt", value, model, err);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!add_completion(request, "it", json_array_get(value, i), model, err))
            return FAIL_IN(err, "prompt[%zu]", i);
    return true;
}

bool http_request_read(HttpRequest *request, json_t *body, Span json, const ServedModel *model,
                       const ServeOptions *options, Error *err) {
    Rouse__GenerateRequest shared = ROUSE__GENERATE_REQUEST__INIT;
    shared.sampling = NEW(Rouse__SamplingParams);
    rouse__sampling_params__init(shared.sampling);
    Conversation conversation = {json, .split_reasoning = options->split_reasoning};
    const json_t *prompt = NULL;

    Reader reader = reader_open(body, err);
    read_model_name(&reader, options);
    read_delivery(request, &reader, options);
    read_shared(request, &reader, &shared);
    read_routing(request, &reader, shared.sampling, options);
    if (request->dialect == DIALECT_CHAT) {
        read_chat_fields(&reader);
        conversation.parse_tool_calls = read_tool_use(request, &reader);
    } else {
        prompt = read_value(&reader, request->dialect == DIALECT_TOKENS ? "token_ids" : "prompt");
    }
    const bool ok = reader_close(&reader) && settings_read(&request->settings, &shared, model, err);
    wire_free(shared.sampling);
    request->tokens_as_ids |= request->dialect == DIALECT_TOKENS || !model->tokenizer;

    if (!ok)
        return false;
    if (request->dialect == DIALECT_CHAT)
        return add_chat(request, body, &conversation, model, err);
    if (request->dialect == DIALECT_TOKENS)
        return add_completion(request, "token_ids", prompt, model, err);
    return add_completions(request, prompt, model, err);
}

void http_request_clear(HttpRequest *request) {
    for (size_t i = 0; i < request->prompts.count; i++) {
        prompt_clear(&request->prompts.items[i].prompt);
        VEC_FREE(&request->prompts.items[i].echo);
    }
    VEC_FREE(&request->prompts);
    VEC_FREE(&request->id);
    settings_clear(&request->settings);
}
