// The engine's events: requests come and go, steps leave, and their results become outputs.
#include "daemon/engine/engine.h"

#include <assert.h>
#include <inttypes.h>
#include <utlist.h>

#include "common/number.h"
#include "daemon/engine/engine_state.h"

Engine *engine_new(const EngineConfig *config) {
    assert(config->blocks > 0 && config->block_size > 0 && config->max_slots > 0);
    assert(config->max_rows > 0 && config->max_length > 0 && config->max_steps > 0);
    Engine *engine = NEW(Engine);
    scheduler_init(&engine->scheduler, config);
    engine->routes = routes_start(config);
    engine->plans = NEW_ARRAY(Plan, config->max_steps);
    return engine;
}

void engine_free(Engine *engine) {
    if (!engine)
        return;
    Request *request, *next;
    DL_FOREACH_SAFE (engine->requests, request, next) {
        request_free(request);
    }
    for (int i = 0; i < engine->scheduler.config.max_steps; i++)
        plan_clear(&engine->plans[i]);
    free(engine->plans);
    routes_clear(&engine->routes);
    scheduler_clear(&engine->scheduler);
    free(engine);
}

Request *engine_add(Engine *engine, const RequestSpec *spec, Listener *listener, void *owner,
                    Error *err) {
    Scheduler *scheduler = &engine->scheduler;
    Request *request =
        request_new(spec, &scheduler->config, ++engine->arrivals, scheduler->key_maker, err);
    if (!request)
        return NULL;
    request->listener = listener;
    request->owner = owner;
    DL_APPEND(engine->requests, request);
    for (int i = 0; i < request->sequence_count; i++)
        scheduler_add(scheduler, &request->sequences[i]);
    return request;
}

bool engine_fits(const Engine *engine, const RequestSpec *spec, Error *err) {
    int max_tokens;
    return request_fit(&max_tokens, spec, &engine->scheduler.config, err);
}

static void free_if_unused(Engine *engine, Request *request) {
    if (request->listener || request->slots_held > 0)
        return;
    DL_DELETE(engine->requests, request);
    request_free(request);
}

void engine_release(Engine *engine, Request *request) {
    if (!request)
        return;
    request->listener = NULL;
    for (int i = 0; i < request->sequence_count; i++)
        scheduler_end(&engine->scheduler, &request->sequences[i]);
    free_if_unused(engine, request);
}

static int steps_in_flight(const Engine *engine) {
    return (int)(engine->steps_planned - engine->steps_returned);
}

static Plan *plan_after(const Engine *engine, uint64_t steps) {
    return &engine->plans[steps % engine->scheduler.config.max_steps];
}

void engine_set_time(Engine *engine, double now) {
    engine->scheduler.now = now;
}

// Where a sequence goes on after its drafts is known only once they have been checked.
static bool must_wait(Engine *engine) {
    const int steps = steps_in_flight(engine);
    return steps == engine->scheduler.config.max_steps ||
           (steps > 0 && (plan_after(engine, engine->steps_planned - 1)->has_drafts ||
                          scheduler_wants_drafts(&engine->scheduler)));
}

const Worker__Step *engine_schedule(Engine *engine) {
    if (engine->scheduler.gate == GATE_SHUT || must_wait(engine))
        return NULL;
    Plan *plan = plan_after(engine, engine->steps_planned);
    plan_begin(plan);
    scheduler_plan(&engine->scheduler, plan);
    return plan->spans.count > 0 ? plan_finish(plan, ++engine->steps_planned) : NULL;
}

// Reads a result pick by pick.
typedef struct {
    const Worker__StepResult *result;
    size_t pick, top;
} Picks;

static Output next_pick(Picks *picks, OutputKind kind, int top) {
    const Worker__StepResult *result = picks->result;
    Output output = {
        .kind = kind,
        .token = result->tokens[picks->pick],
        .logprob = result->logprobs[picks->pick],
        .rank = result->ranks[picks->pick],
        .top_count = MAX(top, 0),
    };
    if (top > 0) {
        output.top_ids = &result->top_ids[picks->top];
        output.top_logprobs = &result->top_logprobs[picks->top];
    }
    picks->pick++;
    picks->top += output.top_count;
    return output;
}

// The samples share the prompt's blocks, but for the last, which each computes for itself.
static void report_shared_routes(Engine *engine, const Sequence *sequence) {
    Request *request = sequence->request;
    const int end = request_shared_rows(request);
    if (request->first_route >= end)
        return;
    Output output = {.kind = OUTPUT_PROMPT_ROUTES};
    routes_attach(&engine->routes, &output, sequence, request->first_route, end);
    request->first_route = end;
    request->listener(request->owner, &output);
}

// Ends a request of which no sample has had a token yet.
static void end_all_samples(Engine *engine, Request *request, Finish finish) {
    Output output = {.kind = OUTPUT_END, .finish = finish};
    if (finish == FINISH_LENGTH && request->first_route != NO_ROUTES) {
        report_shared_routes(engine, request->sequences);
        routes_attach(&engine->routes, &output, request->sequences, request->first_route,
                      request->prompt_length - 1);
    }
    for (int i = 0; i < request->sequence_count; i++)
        scheduler_end(&engine->scheduler, &request->sequences[i]);
    for (; output.sample < request->samples; output.sample++)
        request->listener(request->owner, &output);
}

static void take_score(Engine *engine, Request *request, const Output *output) {
    if (output->token == RESULT_NOT_FINITE)
        end_all_samples(engine, request, FINISH_NOT_FINITE);
    else
        request->listener(request->owner, output);
}

static void take_token(Engine *engine, Sequence *sequence, Output *output) {
    const Request *request = sequence->request;
    if (output->token < 0) {
        scheduler_end(&engine->scheduler, sequence);
        const Finish finish =
            output->token == RESULT_NOT_FINITE ? FINISH_NOT_FINITE : FINISH_NONE_ALLOWED;
        request->listener(request->owner, &(Output){OUTPUT_END, sequence->sample, finish});
        return;
    }
    if (request->first_route != NO_ROUTES) {
        const int read = sequence_length(sequence);
        report_shared_routes(engine, sequence);
        routes_attach(&engine->routes, output, sequence,
                      sequence->output.count == 0 ? request->first_route : read - 1, read);
    }
    scheduler_append(&engine->scheduler, sequence, output->token);
    engine->generated_tokens++;
    output->sample = sequence->sample;
    if (request_stops_at(request, output->token))
        output->finish = FINISH_STOP_ID;
    else if ((int)sequence->output.count == request->max_tokens)
        output->finish = FINISH_LENGTH;
    if (!request->listener(request->owner, output) || output->finish != FINISH_NONE)
        scheduler_end(&engine->scheduler, sequence);
}

// The span's sample is the next pick.
static void settle_drafts(Engine *engine, const PlannedSpan *span, const Picks *picks) {
    const int32_t *outcomes = &picks->result->tokens[picks->pick + 1];
    int accepted = 0;
    while (accepted < span->drafts && outcomes[accepted] != RESULT_REJECTED)
        accepted++;
    scheduler_accept(&engine->scheduler, span->sequence, span->drafts, accepted);
}

// The picks of a sequence that has ended are dropped. Those of a preempted one still count.
static void complete_span(Engine *engine, const PlannedSpan *span, Picks *picks) {
    Sequence *sequence = span->sequence;
    Request *request = sequence->request;
    bool finite = true;
    for (int i = 0; i < span->scores; i++) {
        const Output output = next_pick(picks, OUTPUT_PROMPT_SCORE, request->prompt_logprobs);
        finite &= output.token != RESULT_NOT_FINITE;
        if (sequence->state != SEQUENCE_ENDED)
            take_score(engine, request, &output);
    }
    if (span->drafts > 0)
        settle_drafts(engine, span, picks);
    for (int i = 0; i < span->samples + span->drafts; i++) {
        Output output = next_pick(picks, OUTPUT_TOKEN, request->logprobs);
        finite &= output.token != RESULT_NOT_FINITE;
        if (sequence->state == SEQUENCE_ENDED || output.token == RESULT_REJECTED)
            continue;
        // A wrong draft may be to blame: in a GPU's products, its NaN reaches the rows before it.
        if (output.token == RESULT_NOT_FINITE && span->drafts > 0)
            scheduler_retry_plainly(&engine->scheduler, sequence);
        else
            take_token(engine, sequence, &output);
    }
    if (!finite)
        scheduler_distrust(&engine->scheduler, sequence);
    if (request->max_tokens == 0 && sequence->state == SEQUENCE_FINISHING &&
        sequence->steps_in_flight == 1)
        end_all_samples(engine, request, FINISH_LENGTH);

    scheduler_returned(&engine->scheduler, sequence);
    free_if_unused(engine, request);
}

// GCC sees no effect in a function that only prefetches, and would drop its calls.
#define PREFETCHER static inline __attribute__((always_inline))

PREFETCHER void prefetch(const void *start, size_t bytes) {
    const uintptr_t line = 64, first = (uintptr_t)start;
    for (uintptr_t at = first - first % line; at < first + bytes; at += line)
        __builtin_prefetch((const char *)start + (ptrdiff_t)(at - first), 1);
}

// A large batch has left the processor's caches since its last step, and a token's way leads from
// pointer to pointer. So each link is asked for a few spans before the next one.
PREFETCHER void prefetch_ahead(const PlannedSpan *span, const PlannedSpan *end) {
    enum { OWNER_LEAD = 3, REQUEST_LEAD = 6, SEQUENCE_LEAD = 9, OWNER_BYTES = 256 };
    if (end - span > SEQUENCE_LEAD)
        prefetch(span[SEQUENCE_LEAD].sequence, offsetof(Sequence, fork));
    if (end - span > REQUEST_LEAD) {
        const Sequence *sequence = span[REQUEST_LEAD].sequence;
        prefetch(sequence->request, offsetof(Request, priority));
        if (sequence->output.items)
            prefetch(sequence->output.items + sequence->output.count, 1);
    }
    if (end - span > OWNER_LEAD)
        prefetch(span[OWNER_LEAD].sequence->request->owner, OWNER_BYTES);
}

bool engine_complete(Engine *engine, const Worker__StepResult *result, Error *err) {
    if (steps_in_flight(engine) == 0)
        return FAIL(err, CODE_INTERNAL, "got the result of step %" PRIu64 ", but none is in flight",
                    result->id);
    const Plan *plan = plan_after(engine, engine->steps_returned);
    if (!plan_check_result(plan, result, engine->routes.row_bytes, err))
        return false;
    routes_keep(&engine->routes, plan, result);
    Picks picks = {.result = result};
    const PlannedSpan *end = plan->spans.items + plan->spans.count;
    for (const PlannedSpan *span = plan->spans.items; span < end; span++) {
        prefetch_ahead(span, end);
        complete_span(engine, span, &picks);
    }
    engine->steps_returned++;
    return true;
}

void engine_set_gate(Engine *engine, Gate gate) {
    scheduler_set_gate(&engine->scheduler, gate);
}

bool engine_is_drained(const Engine *engine) {
    const Scheduler *scheduler = &engine->scheduler;
    return !scheduler->running && scheduler->waiting.count == 0 && steps_in_flight(engine) == 0;
}

void engine_forget_prefixes(Engine *engine) {
    Scheduler *scheduler = &engine->scheduler;
    pool_forget_all(&scheduler->pool);
    pool_forget_all(&scheduler->records.pool);
    scheduler->blocked = NULL;
    for (Request *request = engine->requests; request; request = request->next)
        for (int i = 0; i < request->sequence_count; i++)
            if (request->sequences[i].slot != NO_SLOT)
                request->sequences[i].published = PUBLISH_NOTHING;
}

void engine_drop_cache(Engine *engine) {
    assert(steps_in_flight(engine) == 0);
    scheduler_requeue_all(&engine->scheduler);
    engine_forget_prefixes(engine);
}

void engine_abandon_steps(Engine *engine) {
    scheduler_requeue_all(&engine->scheduler);
    for (; steps_in_flight(engine) > 0; engine->steps_returned++) {
        const Plan *plan = plan_after(engine, engine->steps_returned);
        for (size_t i = 0; i < plan->spans.count; i++) {
            const PlannedSpan *span = &plan->spans.items[i];
            Request *request = span->sequence->request;
            request->scores_planned -= span->scores;
            scheduler_lost(&engine->scheduler, span->sequence);
            free_if_unused(engine, request);
        }
    }
    engine_forget_prefixes(engine);
}

EngineStats engine_stats(const Engine *engine) {
    const Scheduler *scheduler = &engine->scheduler;
    return (EngineStats){
        .running = scheduler->running_count + scheduler->finishing_count,
        .waiting = (int)(scheduler->waiting.count + scheduler->held.count),
        .used_blocks = scheduler->pool.count - scheduler->pool.free,
        .used_records = scheduler->records.pool.count - scheduler->records.pool.free,
        .snapshots = scheduler->records.pool.findable,
        .steps_in_flight = steps_in_flight(engine),
        .steps = engine->steps_planned,
        .prompt_tokens = scheduler->prompt_tokens,
        .cached_tokens = scheduler->cached_tokens,
        .generated_tokens = engine->generated_tokens,
        .preemptions = scheduler->preemptions,
        .drafts = scheduler->speculation.counts,
    };
}
