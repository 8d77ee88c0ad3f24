#include "worker/slots.h"

#include "common/alloc.h"

typedef struct {
    bool admitted, has_sampled;
    int length, blocks;
    uint64_t admitted_in, ran_in; // the last such batch, by Slots.serial
} Slot;

typedef struct {
    int length;                   // of the sequence whose state it holds; 0 if none
    uint64_t read_in, written_in; // as in Slot
} Record;

struct Slots {
    const Limits *limits;
    int pool_blocks, pool_records;
    bool ranks_draft;
    uint64_t serial;
    int unsettled;   // drafts of the last batch, until its results have been seen
    Slot *slots;     // [max_slots]
    Record *records; // [pool_records]
    Batch batch;
    VEC(Admission) admissions;
    VEC(BlockUpdate) updates;
    VEC(Span) spans;
    VEC(Pick) picks;
    VEC(Ban) bans;
};

Slots *slots_new(const Limits *limits, int blocks) {
    Slots *slots = NEW(Slots);
    *slots = (Slots){
        .limits = limits, .pool_blocks = blocks, .slots = NEW_ARRAY(Slot, limits->max_slots)};
    return slots;
}

void slots_free(Slots *slots) {
    if (!slots)
        return;
    VEC_FREE(&slots->admissions);
    VEC_FREE(&slots->updates);
    VEC_FREE(&slots->spans);
    VEC_FREE(&slots->picks);
    VEC_FREE(&slots->bans);
    free(slots->records);
    free(slots->slots);
    free(slots);
}

void slots_use_records(Slots *slots, int records) {
    free(slots->records);
    slots->records = NEW_ARRAY(Record, records);
    slots->pool_records = records;
}

void slots_use_drafter(Slots *slots) {
    slots->ranks_draft = true;
}

void slots_reset(Slots *slots) {
    slots_use_records(slots, slots->pool_records);
    memset(slots->slots, 0, slots->limits->max_slots * sizeof *slots->slots);
}

static bool are_ids(const Slots *slots, const int32_t *ids, size_t count, int max_count) {
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= slots->limits->vocab)
            return false;
    return count <= (size_t)max_count;
}

static Slot *admitted_slot(Slots *slots, uint32_t index, Error *err) {
    if (index < (uint32_t)slots->limits->max_slots && slots->slots[index].admitted)
        return &slots->slots[index];
    error_set(err, CODE_INTERNAL, "slot %u holds no sequence", index);
    return NULL;
}

static bool admit(Slots *slots, const Worker__Admission *plan, Error *err) {
    const Limits *limits = slots->limits;
    if (plan->slot >= (uint32_t)limits->max_slots ||
        slots->slots[plan->slot].admitted_in == slots->serial)
        return FAIL(err, CODE_INTERNAL, "slot %u does not exist, or is admitted twice", plan->slot);
    if (plan->length >= (uint32_t)limits->max_length || plan->n_bias_ids != plan->n_bias_values ||
        !are_ids(slots, plan->bias_ids, plan->n_bias_ids, MAX_LOGIT_BIASES) ||
        !are_ids(slots, plan->allowed_ids, plan->n_allowed_ids, limits->vocab) ||
        !are_ids(slots, plan->stop_ids, plan->n_stop_ids, limits->vocab) ||
        !are_ids(slots, plan->history, plan->n_history, limits->max_length))
        return FAIL(err, CODE_INTERNAL,
                    "the admission to slot %u has a length or token id out of range", plan->slot);

    slots->slots[plan->slot] =
        (Slot){.admitted = true, .length = (int)plan->length, .admitted_in = slots->serial};
    const Admission admission = {
        .slot = (int)plan->slot,
        .sampling =
            {
                .seed = plan->seed,
                .temperature = plan->temperature,
                .top_k = plan->top_k < (uint32_t)limits->vocab ? (int32_t)plan->top_k : 0,
                .top_p = plan->top_p,
                .min_p = plan->min_p,
                .presence_penalty = plan->presence_penalty,
                .frequency_penalty = plan->frequency_penalty,
                .repetition_penalty = plan->repetition_penalty,
                .min_length = (int32_t)MIN(plan->min_length, INT32_MAX),
                .processed_logprobs = plan->processed_logprobs,
                .report_logits = plan->report_logits,
            },
        .bias_count = (int)plan->n_bias_ids,
        .bias_ids = plan->bias_ids,
        .bias_values = plan->bias_values,
        .allowed_count = (int)plan->n_allowed_ids,
        .allowed_ids = plan->allowed_ids,
        .stop_count = (int)plan->n_stop_ids,
        .stop_ids = plan->stop_ids,
        .history_count = (int)plan->n_history,
        .prompt_length = (int)MIN(plan->prompt_length, plan->n_history),
        .history = plan->history,
    };
    VEC_PUSH(&slots->admissions, admission);
    return true;
}

static bool append_block(Slots *slots, uint32_t index, uint32_t block, Error *err) {
    Slot *slot = admitted_slot(slots, index, err);
    if (!slot)
        return false;
    if (block >= (uint32_t)slots->pool_blocks)
        return FAIL(err, CODE_INTERNAL, "slot %u is given block %u, but the pool has %d", index,
                    block, slots->pool_blocks);
    if (slot->blocks * slots->limits->block_size >= slots->limits->max_length)
        return FAIL(err, CODE_INTERNAL, "slot %u is given more blocks than the context has", index);
    VEC_PUSH(&slots->updates, (BlockUpdate){(int32_t)index, slot->blocks++, (int32_t)block});
    return true;
}

static bool are_left_to_draft(const Slots *slots, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] != TOKEN_TO_DRAFT || !slots->ranks_draft)
            return false;
    return true;
}

static bool add_span(Slots *slots, const Worker__Step *step, size_t i, Error *err) {
    const uint32_t index = step->span_slots[i], length = step->span_lengths[i];
    const int first_row = slots->batch.row_count;
    Slot *slot = admitted_slot(slots, index, err);
    if (!slot)
        return false;
    if (slot->ran_in == slots->serial || length == 0 || length > step->n_tokens - first_row)
        return FAIL(err, CODE_INTERNAL, "the span of slot %u is repeated, empty or has no tokens",
                    index);
    const int end = slot->length + (int)length;
    if (end > slot->blocks * slots->limits->block_size || end > slots->limits->max_length)
        return FAIL(err, CODE_INTERNAL, "slot %u has no block for position %d", index, end - 1);
    const uint32_t drafts = step->n_span_drafts > 0 ? step->span_drafts[i] : 0;
    if (drafts >= length || drafts > MAX_SPAN_DRAFTS)
        return FAIL(err, CODE_INTERNAL, "the span of slot %u has too many drafts", index);
    const int32_t *tokens = step->tokens + first_row;
    const int implied = tokens[0] == TOKEN_LAST_SAMPLED && slot->has_sampled;
    const uint32_t given = length - (tokens[length - 1] == TOKEN_TO_DRAFT ? drafts : 0);
    if (!are_ids(slots, tokens + implied, given - implied, slots->limits->max_rows) ||
        !are_left_to_draft(slots, tokens + given, length - given))
        return FAIL(err, CODE_INTERNAL, "the span of slot %u has a token id out of range", index);

    VEC_PUSH(&slots->spans, (Span){(int32_t)index, first_row, (int32_t)length, slot->length,
                                   .drafts = (int32_t)drafts});
    slot->length = end - (int)drafts;
    slots->unsettled += (int)drafts;
    slots->batch.max_depth = MAX(slots->batch.max_depth, (int)drafts);
    slot->ran_in = slots->serial;
    slots->batch.row_count += (int)length;
    return true;
}

static bool add_states(Slots *slots, Span *span, int32_t from, uint32_t to, Error *err) {
    if (from < STATE_EMPTY || from >= slots->pool_records || to >= (uint32_t)slots->pool_records)
        return FAIL(err, CODE_INTERNAL, "slot %d names records %d and %u, but the pool has %d",
                    span->slot, from, to, slots->pool_records);
    Record *source = from == STATE_EMPTY ? NULL : &slots->records[from];
    Record *target = &slots->records[to];
    if (target->read_in == slots->serial || target->written_in == slots->serial ||
        (source && source->written_in == slots->serial))
        return FAIL(err, CODE_INTERNAL, "slot %d shares a record that this step writes",
                    span->slot);
    if (source ? source->length == 0 || source->length != span->first_position
               : span->first_position != 0)
        return FAIL(err, CODE_INTERNAL, "slot %d is at position %d, but reads a state of %d tokens",
                    span->slot, span->first_position, source ? source->length : 0);
    if (source)
        source->read_in = slots->serial;
    *target =
        (Record){span->first_position + span->length - span->drafts, .written_in = slots->serial};
    span->state_from = from;
    span->state_to = (int32_t)to;
    return true;
}

static bool add_picks(Slots *slots, const Worker__Step *step, Error *err) {
    const Span *span = slots->spans.items;
    int checked = 0; // drafts
    for (size_t i = 0; i < step->n_pick_rows; i++) {
        if (step->pick_rows[i] >= step->n_tokens ||
            (i > 0 && step->pick_rows[i] <= step->pick_rows[i - 1]))
            return FAIL(err, CODE_INTERNAL, "pick %zu has a row out of range or out of order", i);
        const int32_t row = (int32_t)step->pick_rows[i], target = step->pick_targets[i],
                      top = step->pick_tops[i];
        while (row >= span->first_row + span->length)
            span++;
        const int depth = row - (span->first_row + span->length - span->drafts - 1);
        const bool samples = target == TARGET_SAMPLE && depth >= 0;
        checked += samples && depth > 0 && i > 0 && step->pick_rows[i - 1] + 1 == (uint32_t)row &&
                   step->pick_targets[i - 1] == TARGET_SAMPLE;
        if ((!samples && !are_ids(slots, &target, 1, 1)) || top < TOP_NONE ||
            top > slots->limits->max_top)
            return FAIL(err, CODE_INTERNAL, "pick %zu has a target or a count out of range", i);

        const int32_t position = span->first_position + row - span->first_row + 1;
        VEC_PUSH(&slots->picks, (Pick){row, span->slot, position, target, top,
                                       slots->batch.top_count, .depth = MAX(depth, 0)});
        slots->batch.top_count += MAX(top, 0);
        slots->slots[span->slot].has_sampled |= samples;
    }
    return checked == slots->unsettled ||
           FAIL(err, CODE_INTERNAL, "a draft, or the row before one, does not sample");
}

static bool add_bans(Slots *slots, const Worker__Step *step, Error *err) {
    for (size_t i = 0; i < step->n_ban_picks; i++) {
        const uint32_t index = step->ban_picks[i];
        if (index >= slots->picks.count || (i > 0 && index < step->ban_picks[i - 1]))
            return FAIL(err, CODE_INTERNAL, "ban %zu has a pick out of range or out of order", i);
        Pick *pick = &slots->picks.items[index];
        if (pick->target != TARGET_SAMPLE || pick->ban_count == MAX_BANS)
            return FAIL(err, CODE_INTERNAL, "pick %u has bans but does not sample, or more than %d",
                        index, MAX_BANS);
        const Ban ban = {step->ban_ids[i], step->ban_after[i]};
        const bool conditional = ban.after != AFTER_ANY;
        if (!are_ids(slots, &ban.id, 1, 1) || (conditional && !are_ids(slots, &ban.after, 1, 1)))
            return FAIL(err, CODE_INTERNAL, "ban %zu has a token id out of range", i);
        if (conditional && step->tokens[pick->row] != TOKEN_LAST_SAMPLED)
            return FAIL(err, CODE_INTERNAL, "ban %zu has a condition, but its row's token is known",
                        i);

        if (pick->ban_count++ == 0)
            pick->first_ban = (int32_t)i;
        VEC_PUSH(&slots->bans, ban);
    }
    return true;
}

static bool read_step(Slots *slots, const Worker__Step *step, Error *err) {
    if (step->n_block_slots != step->n_block_ids || step->n_span_slots != step->n_span_lengths ||
        step->n_pick_rows != step->n_pick_targets || step->n_pick_rows != step->n_pick_tops ||
        step->n_ban_picks != step->n_ban_ids || step->n_ban_picks != step->n_ban_after ||
        (step->n_span_drafts > 0 && step->n_span_drafts != step->n_span_slots))
        return FAIL(err, CODE_INTERNAL, "its parallel lists differ in length");
    if (slots->unsettled > 0)
        return FAIL(err, CODE_INTERNAL, "it follows drafts that are still being checked");
    const size_t states = slots->pool_records > 0 ? step->n_span_slots : 0;
    if (step->n_span_states_from != states || step->n_span_states_to != states)
        return FAIL(err, CODE_INTERNAL, "it must name records for %zu spans", states);
    if (step->reports_experts && slots->limits->mixture.layers == 0)
        return FAIL(err, CODE_INTERNAL, "it asks for routed experts, but the model has none");
    if (step->n_span_slots == 0 || step->n_tokens > (size_t)slots->limits->max_rows)
        return FAIL(err, CODE_INTERNAL, "it has no span, or more than %d rows",
                    slots->limits->max_rows);
    for (size_t i = 0; i < step->n_admissions; i++)
        if (!admit(slots, step->admissions[i], err))
            return false;
    for (size_t i = 0; i < step->n_block_ids; i++)
        if (!append_block(slots, step->block_slots[i], step->block_ids[i], err))
            return false;
    for (size_t i = 0; i < step->n_span_slots; i++)
        if (!add_span(slots, step, i, err))
            return false;
    for (size_t i = 0; i < states; i++)
        if (!add_states(slots, &slots->spans.items[i], step->span_states_from[i],
                        step->span_states_to[i], err))
            return false;
    if ((size_t)slots->batch.row_count != step->n_tokens)
        return FAIL(err, CODE_INTERNAL, "it has tokens that belong to no span");
    return add_picks(slots, step, err) && add_bans(slots, step, err);
}

const Batch *slots_advance(Slots *slots, const Worker__Step *step, Error *err) {
    Batch *batch = &slots->batch;
    *batch = (Batch){.tokens = step->tokens, .reports_experts = step->reports_experts};
    slots->admissions.count = slots->updates.count = slots->spans.count = slots->picks.count = 0;
    slots->bans.count = 0;
    slots->serial++;
    if (!read_step(slots, step, err)) {
        error_prefix(err, "the plan of step %llu", (unsigned long long)step->id);
        return NULL;
    }
    batch->admissions = slots->admissions.items;
    batch->admission_count = (int)slots->admissions.count;
    batch->updates = slots->updates.items;
    batch->update_count = (int)slots->updates.count;
    batch->spans = slots->spans.items;
    batch->span_count = (int)slots->spans.count;
    batch->picks = slots->picks.items;
    batch->pick_count = (int)slots->picks.count;
    batch->bans = slots->bans.items;
    batch->ban_count = (int)slots->bans.count;
    return batch;
}

void slots_settle(Slots *slots, const Results *results) {
    for (size_t i = 0; slots->unsettled > 0 && slots->pool_records == 0 && i < slots->picks.count;
         i++) {
        const Pick *pick = &slots->picks.items[i];
        slots->slots[pick->slot].length += pick->depth > 0 && results->tokens[i] != TOKEN_REJECTED;
    }
    slots->unsettled = 0;
}
