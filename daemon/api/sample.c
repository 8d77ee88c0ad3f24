#include "daemon/api/sample.h"

#include <event2/util.h>
#include <inttypes.h>

#include "common/wire.h"

void sample_init(Sample *sample, int index, const Prompt *prompt, const Settings *settings,
                 const ServedModel *model) {
    *sample = (Sample){.settings = settings, .delta = ROUSE__SAMPLE_DELTA__INIT};
    sample->is_plain = settings->text.stop_count == 0 && settings->spec.logprobs == LOGPROBS_NONE;
    PROTO_SET(&sample->delta, index, index);
    if (!model->tokenizer)
        return;
    TextOptions options = settings->text;
    if (prompt->form.tools != TOOLS_NONE || prompt->form.reasoning) {
        sample->parser = reply_parser_new(prompt->form);
        options.skip_special_tokens &= !model->has_special_markers;
    }
    sample->stream =
        text_stream_new(model->tokenizer, &options, prompt->ids.items, prompt->ids.count);
}

void sample_clear(Sample *sample) {
    text_stream_free(sample->stream);
    reply_parser_free(sample->parser);
    reply_parts_clear(&sample->parts);
    scores_clear(&sample->scores);
    VEC_FREE(&sample->tokens);
    VEC_FREE(&sample->text);
    VEC_FREE(&sample->routes);
    VEC_FREE(&sample->calls);
    VEC_FREE(&sample->call_pointers);
}

// With no stop string to look for, a token's text can wait until the next step has been sent.
static void decode_the_rest(Sample *sample) {
    for (; sample->stream && sample->decoded < sample->tokens.count; sample->decoded++)
        text_stream_push(sample->stream, &sample->text, sample->tokens.items[sample->decoded],
                         false);
}

// Returns the index of the stop string that the token completes, or NO_STOP.
static int add_token(Sample *sample, const Output *output) {
    const Settings *settings = sample->settings;
    VEC_PUSH(&sample->tokens, output->token);
    sample->generated++;
    sample->decoded++;
    if (settings->spec.logprobs != LOGPROBS_NONE)
        scores_add(&sample->scores, output);
    if (!sample->stream || (output->finish == FINISH_STOP_ID && !settings->text.include_stop))
        return NO_STOP;
    return text_stream_push(sample->stream, &sample->text, output->token,
                            sample->generated > settings->spec.min_tokens);
}

bool sample_add(Sample *sample, const Output *output) {
    sample->changed = true;
    if (output->route_bytes > 0)
        VEC_APPEND(&sample->routes, output->routes, output->route_bytes);
    if (sample->is_plain && output->finish == FINISH_NONE) {
        VEC_PUSH(&sample->tokens, output->token);
        sample->generated++;
        return true;
    }
    decode_the_rest(sample);
    const int stop = output->kind == OUTPUT_TOKEN ? add_token(sample, output) : NO_STOP;
    if (stop == NO_STOP && output->finish == FINISH_NONE)
        return true;

    Rouse__SampleDelta *delta = &sample->delta;
    PROTO_SET(delta, finish_reason, ROUSE__FINISH_REASON__STOP);
    if (stop != NO_STOP) {
        const Text *string = &sample->settings->text.stops[stop];
        PROTO_SET(delta, stop_string, PROTO_BYTES(string->items, string->count));
        return false;
    }
    if (sample->stream)
        text_stream_finish(sample->stream, &sample->text);
    if (output->finish == FINISH_STOP_ID)
        PROTO_SET(delta, stop_token_id, output->token);
    else
        delta->finish_reason = output->finish == FINISH_ABORT ? ROUSE__FINISH_REASON__ABORT
                                                              : ROUSE__FINISH_REASON__LENGTH;
    return false;
}

static void describe_calls(Sample *sample) {
    const size_t count = sample->parts.calls.count;
    VEC_RESERVE(&sample->calls, count);
    VEC_RESERVE(&sample->call_pointers, count);
    for (size_t i = 0; i < count; i++) {
        const ToolCall *found = &sample->parts.calls.items[i];
        CallMessage *call = &sample->calls.items[i];
        uint64_t random;
        evutil_secure_rng_get_bytes(&random, sizeof random);
        snprintf(call->id, sizeof call->id, "chatcmpl-tool-%016" PRIx64, random);
        rouse__tool_call__init(&call->message);
        call->message.id = call->id;
        PROTO_SET(&call->message, name, PROTO_BYTES(found->name.items, found->name.count));
        PROTO_SET(&call->message, arguments,
                  PROTO_BYTES(found->arguments.items, found->arguments.count));
        sample->call_pointers.items[i] = &call->message;
    }
    sample->delta.tool_calls = sample->call_pointers.items;
    sample->has_called = true;
}

// Returns the part of the text that is content.
static const Text *split_text(Sample *sample) {
    Rouse__SampleDelta *delta = &sample->delta;
    ReplyParts *parts = &sample->parts;
    reply_parts_clear(parts);
    reply_parser_push(sample->parser, parts, span_of_text(&sample->text));
    if (delta->has_finish_reason)
        reply_parser_finish(sample->parser, parts);
    delta->has_reasoning = parts->reasoning.count > 0;
    delta->reasoning = PROTO_BYTES(parts->reasoning.items, parts->reasoning.count);
    delta->n_tool_calls = parts->calls.count;
    if (delta->n_tool_calls > 0)
        describe_calls(sample);
    if (sample->has_called && delta->has_finish_reason &&
        delta->finish_reason == ROUSE__FINISH_REASON__STOP)
        delta->finish_reason = ROUSE__FINISH_REASON__TOOL_CALLS;
    return &parts->content;
}

void sample_fill_delta(Sample *sample) {
    Rouse__SampleDelta *delta = &sample->delta;
    decode_the_rest(sample);
    const Text *content = sample->parser ? split_text(sample) : &sample->text;
    delta->token_ids = sample->tokens.items;
    delta->n_token_ids = sample->tokens.count;
    delta->has_text = content->count > 0;
    delta->text = PROTO_BYTES(content->items, content->count);
    delta->logprobs = scores_take(&sample->scores, &delta->n_logprobs);
    delta->has_routed_experts = sample->routes.count > 0;
    delta->routed_experts = PROTO_BYTES(sample->routes.items, sample->routes.count);
    sample->tokens.count = sample->text.count = sample->routes.count = sample->decoded = 0;
    sample->changed = false;
}
