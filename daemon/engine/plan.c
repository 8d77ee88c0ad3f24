// Writes worker.proto's Step, and checks its StepResult.
#include "daemon/engine/plan.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "common/number.h"

void plan_begin(Plan *plan) {
    for (size_t i = 0; i < plan->histories.count; i++)
        free(plan->histories.items[i]);
    plan->spans.count = plan->top_count = 0;
    plan->admissions.count = plan->admission_pointers.count = plan->histories.count = 0;
    plan->block_slots.count = plan->block_ids.count = 0;
    plan->span_slots.count = plan->span_lengths.count = plan->tokens.count = 0;
    plan->pick_rows.count = plan->pick_targets.count = plan->pick_tops.count = 0;
    plan->ban_picks.count = plan->ban_ids.count = plan->ban_after.count = 0;
    plan->states_from.count = plan->states_to.count = plan->routed.count = 0;
    plan->span_drafts.count = 0;
    plan->has_drafts = false;
}

void plan_clear(Plan *plan) {
    plan_begin(plan);
    VEC_FREE(&plan->spans);
    VEC_FREE(&plan->admissions);
    VEC_FREE(&plan->admission_pointers);
    VEC_FREE(&plan->histories);
    VEC_FREE(&plan->block_slots);
    VEC_FREE(&plan->block_ids);
    VEC_FREE(&plan->span_slots);
    VEC_FREE(&plan->span_lengths);
    VEC_FREE(&plan->tokens);
    VEC_FREE(&plan->pick_rows);
    VEC_FREE(&plan->pick_targets);
    VEC_FREE(&plan->pick_tops);
    VEC_FREE(&plan->ban_picks);
    VEC_FREE(&plan->ban_ids);
    VEC_FREE(&plan->ban_after);
    VEC_FREE(&plan->states_from);
    VEC_FREE(&plan->states_to);
    VEC_FREE(&plan->routed);
    VEC_FREE(&plan->span_drafts);
}

static bool has_penalty(const Worker__Admission *sampling) {
    return sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 ||
           sampling->frequency_penalty != 0;
}

// Only a sequence that comes back from preemption needs its tokens copied into one piece.
static int32_t *history_of(Plan *plan, const Sequence *sequence) {
    if (sequence->output.count == 0)
        return sequence->request->prompt;
    int32_t *history = NEW_ARRAY(int32_t, sequence_length(sequence));
    sequence_copy_tokens(history, sequence, 0, sequence_length(sequence));
    VEC_PUSH(&plan->histories, history);
    return history;
}

void plan_admit(Plan *plan, const Sequence *sequence) {
    const Request *request = sequence->request;
    Worker__Admission admission = request->sampling;
    admission.slot = sequence->slot;
    admission.length = sequence->planned;
    admission.seed += sequence->sample;
    admission.prompt_length = 0;
    if ((int)sequence->output.count < request->min_tokens) {
        admission.min_length = request->prompt_length + request->min_tokens;
        admission.n_stop_ids = request->stop_count;
        admission.stop_ids = (int32_t *)request->stop_ids;
    }
    if (has_penalty(&admission)) {
        admission.n_history = sequence_length(sequence);
        admission.history = history_of(plan, sequence);
        admission.prompt_length = request->prompt_length;
    }
    VEC_PUSH(&plan->admissions, admission);
    for (size_t i = 0; i < sequence->table.count; i++)
        plan_add_block(plan, sequence->slot, sequence->table.items[i]);
}

void plan_add_block(Plan *plan, int slot, int block) {
    VEC_PUSH(&plan->block_slots, slot);
    VEC_PUSH(&plan->block_ids, block);
}

static void add_pick(Plan *plan, size_t row, int32_t target, int top) {
    VEC_PUSH(&plan->pick_rows, row);
    VEC_PUSH(&plan->pick_targets, target);
    VEC_PUSH(&plan->pick_tops, top);
    plan->top_count += MAX(top, 0);
}

static bool ends_with(const Tokens *tokens, const int32_t *end, size_t count) {
    return count == 0 || (count <= tokens->count && memcmp(tokens->items + tokens->count - count,
                                                           end, count * sizeof *end) == 0);
}

// Bans from the last pick each token that would complete a bad word. If the token before it is
// still in flight, the ranks match that one, and only the rest of the word is matched here.
static void add_bans(Plan *plan, const Sequence *sequence, bool token_in_flight) {
    const Request *request = sequence->request;
    for (size_t i = 0; i < request->bad_word_count; i++) {
        const Tokens *word = &request->bad_words[i];
        size_t known = word->count - 1;
        const int32_t after = token_in_flight && known > 0 ? word->items[--known] : PLAN_AFTER_ANY;
        if (!ends_with(&sequence->output, word->items, known))
            continue;
        VEC_PUSH(&plan->ban_picks, plan->pick_rows.count - 1);
        VEC_PUSH(&plan->ban_ids, word->items[word->count - 1]);
        VEC_PUSH(&plan->ban_after, after);
    }
}

void plan_add_span(Plan *plan, Sequence *sequence, int rows) {
    Request *request = sequence->request;
    const int first = sequence->planned, end = first + rows;
    const size_t first_row = plan->tokens.count;
    const bool token_in_flight = first >= sequence_length(sequence);
    PlannedSpan span = {.sequence = sequence};
    assert(plan_can_follow(sequence));

    VEC_PUSH(&plan->span_slots, sequence->slot);
    VEC_PUSH(&plan->span_lengths, rows);
    VEC_RESERVE(&plan->tokens, first_row + rows);
    plan->tokens.count += rows;
    if (token_in_flight)
        plan->tokens.items[first_row] = PLAN_LAST_SAMPLED;
    else
        sequence_copy_tokens(&plan->tokens.items[first_row], sequence, first, rows);

    // A step's results are used even if its sequence is preempted meanwhile, so a score that has
    // been planned once is never planned again.
    for (int row = request_first_unscored(request); row < MIN(end, request->prompt_length - 1);
         row++) {
        add_pick(plan, first_row + (row - first), request->prompt[row + 1],
                 request->prompt_logprobs);
        request->scores_planned++;
        span.scores++;
    }
    span.samples = request->max_tokens > 0 && end >= sequence_length(sequence);
    if (span.samples) {
        add_pick(plan, first_row + rows - 1, PLAN_SAMPLE, request->logprobs);
        add_bans(plan, sequence, token_in_flight);
    }

    if (request->first_route != NO_ROUTES)
        VEC_PUSH(&plan->routed, (RoutedSpan){sequence, first_row, first, rows});
    VEC_PUSH(&plan->spans, span);
    sequence->planned = end;
    sequence->steps_in_flight++;
}

void plan_add_drafts(Plan *plan, const int32_t *tokens, int count) {
    PlannedSpan *span = &plan->spans.items[plan->spans.count - 1];
    const Request *request = span->sequence->request;
    assert(span->samples && request->bad_word_count == 0);
    for (int i = 0; i < count; i++) {
        add_pick(plan, plan->tokens.count, PLAN_SAMPLE, request->logprobs);
        VEC_PUSH(&plan->tokens, tokens[i]);
    }
    span->drafts = count;
    plan->span_lengths.items[plan->spans.count - 1] += count;
    if (request->first_route != NO_ROUTES)
        plan->routed.items[plan->routed.count - 1].rows += count;
    plan->has_drafts = true;
}

void plan_add_states(Plan *plan, int from, int to) {
    VEC_PUSH(&plan->states_from, from);
    VEC_PUSH(&plan->states_to, to);
}

const Worker__Step *plan_finish(Plan *plan, uint64_t id) {
    for (size_t i = 0; i < plan->admissions.count; i++)
        VEC_PUSH(&plan->admission_pointers, &plan->admissions.items[i]);
    for (size_t i = 0; plan->has_drafts && i < plan->spans.count; i++)
        VEC_PUSH(&plan->span_drafts, plan->spans.items[i].drafts);

    Worker__Step *step = &plan->step;
    worker__step__init(step);
    step->id = id;
    step->n_admissions = plan->admissions.count;
    step->admissions = plan->admission_pointers.items;
    step->n_block_slots = step->n_block_ids = plan->block_ids.count;
    step->block_slots = plan->block_slots.items;
    step->block_ids = plan->block_ids.items;
    step->n_span_slots = step->n_span_lengths = plan->spans.count;
    step->span_slots = plan->span_slots.items;
    step->span_lengths = plan->span_lengths.items;
    step->n_tokens = plan->tokens.count;
    step->tokens = plan->tokens.items;
    step->n_pick_rows = step->n_pick_targets = step->n_pick_tops = plan->pick_rows.count;
    step->pick_rows = plan->pick_rows.items;
    step->pick_targets = plan->pick_targets.items;
    step->pick_tops = plan->pick_tops.items;
    step->n_ban_picks = step->n_ban_ids = step->n_ban_after = plan->ban_ids.count;
    step->ban_picks = plan->ban_picks.items;
    step->ban_ids = plan->ban_ids.items;
    step->ban_after = plan->ban_after.items;
    step->n_span_states_from = step->n_span_states_to = plan->states_to.count;
    step->span_states_from = plan->states_from.items;
    step->span_states_to = plan->states_to.items;
    step->reports_experts = plan->routed.count > 0;
    step->n_span_drafts = plan->span_drafts.count;
    step->span_drafts = plan->span_drafts.items;
    return step;
}

// Only a draft can be rejected, and it must be if the pick before it gave another token.
static bool is_possible(const Plan *plan, const int32_t *tokens, size_t pick, bool is_draft) {
    const int32_t token = tokens[pick], target = plan->pick_targets.items[pick];
    if (target != PLAN_SAMPLE)
        return token == target || token == RESULT_NOT_FINITE;
    const int32_t draft = plan->tokens.items[plan->pick_rows.items[pick]];
    if (is_draft && (tokens[pick - 1] < 0 || (draft != PLAN_DRAFT && draft != tokens[pick - 1])))
        return token == RESULT_REJECTED;
    return token >= (is_draft && draft == PLAN_DRAFT ? RESULT_REJECTED : RESULT_NONE_ALLOWED);
}

bool plan_check_result(const Plan *plan, const Worker__StepResult *result, size_t route_bytes,
                       Error *err) {
    const uint64_t id = plan->step.id;
    const size_t picks = plan->pick_rows.count;
    if (result->id != id)
        return FAIL(err, CODE_INTERNAL,
                    "got the result of step %" PRIu64 ", but the oldest in flight is %" PRIu64,
                    result->id, id);
    if (result->n_tokens != picks || result->n_logprobs != picks || result->n_ranks != picks)
        return FAIL(err, CODE_INTERNAL,
                    "step %" PRIu64 " has %zu picks, but its result has %zu tokens, %zu logprobs "
                    "and %zu ranks",
                    id, picks, result->n_tokens, result->n_logprobs, result->n_ranks);
    if (result->n_top_ids != plan->top_count || result->n_top_logprobs != plan->top_count)
        return FAIL(err, CODE_INTERNAL,
                    "step %" PRIu64 " asked for %zu top tokens, but its result has %zu ids and %zu "
                    "logprobs",
                    id, plan->top_count, result->n_top_ids, result->n_top_logprobs);
    const size_t routes = plan->step.reports_experts ? plan->tokens.count * route_bytes : 0;
    if (result->experts.len != routes)
        return FAIL(err, CODE_INTERNAL,
                    "step %" PRIu64
                    " asked for %zu bytes of routed experts, but its result has %zu",
                    id, routes, result->experts.len);
    for (size_t s = 0, pick = 0; s < plan->spans.count; s++) {
        const PlannedSpan *span = &plan->spans.items[s];
        for (int left = span->scores + span->samples + span->drafts; left > 0; left--, pick++)
            if (!is_possible(plan, result->tokens, pick, left <= span->drafts))
                return FAIL(err, CODE_INTERNAL,
                            "step %" PRIu64 " returned token %d for pick %zu, whose target is %d",
                            id, result->tokens[pick], pick, plan->pick_targets.items[pick]);
    }
    return true;
}
