// The fake rank: the rules of a step, then its arithmetic.
#include "tests/sim/rank.h"

#include <limits.h>
#include <string.h>

#include "common/number.h"
#include "tests/sim/check.h"

struct Row {
    uint64_t token, prefix; // the two layers
    bool not_finite;
};

struct Slot {
    // As of the last step received.
    bool admitted, has_sampled;
    uint64_t seed;
    int length;
    Blocks table;
    // As of the last step executed.
    Worker__Admission *settings;
    Sampler sampler;
    int32_t last_token;
};

// Through the wire format, so that nothing of the engine's is kept.
static void *copy_message(const ProtobufCMessage *message) {
    uint8_t *bytes = NEW_ARRAY(uint8_t, protobuf_c_message_get_packed_size(message));
    const size_t size = protobuf_c_message_pack(message, bytes);
    void *copy = protobuf_c_message_unpack(message->descriptor, NULL, size, bytes);
    free(bytes);
    CHECK(copy);
    return copy;
}

void rank_init(Rank *rank, const EngineConfig *config, int vocab) {
    *rank = (Rank){
        .config = *config,
        .vocab = vocab,
        .cache = NEW_ARRAY(Row, (size_t)config->blocks * config->block_size),
        .slots = NEW_ARRAY(Slot, config->max_slots),
        .states = NEW_ARRAY(State, config->records),
    };
    for (int i = 0; i < config->records; i++)
        rank->states[i] = (State){fold(i, 0), .not_finite = true};
}

void rank_clear(Rank *rank) {
    while (rank->jobs.count > 0)
        rank_acknowledge(rank);
    VEC_FREE(&rank->jobs);
    for (int i = 0; i < rank->config.max_slots; i++) {
        VEC_FREE(&rank->slots[i].table);
        worker__admission__free_unpacked(rank->slots[i].settings, NULL);
    }
    free(rank->slots);
    free(rank->states);
    free(rank->cache);
}

void rank_restart(Rank *rank) {
    Rank lost = *rank;
    rank_init(rank, &lost.config, lost.vocab);
    rank->steps = lost.steps;
    rank->rows = lost.rows;
    rank->conditions_met = lost.conditions_met;
    rank_clear(&lost);
}

static bool job_uses_slot(const Job *job, int slot) {
    for (size_t i = 0; i < job->spans.count; i++)
        if (job->spans.items[i].slot == slot)
            return true;
    return false;
}

bool rank_uses_slot(const Rank *rank, int slot) {
    for (size_t i = 0; i < rank->jobs.count; i++)
        if (job_uses_slot(&rank->jobs.items[i], slot))
            return true;
    return false;
}

bool rank_uses_block(const Rank *rank, int block) {
    for (size_t i = 0; i < rank->jobs.count; i++)
        for (size_t j = 0; j < rank->jobs.items[i].spans.count; j++) {
            const Blocks *table = &rank->jobs.items[i].spans.items[j].table;
            for (size_t k = 0; k < table->count; k++)
                if (table->items[k] == block)
                    return true;
        }
    return false;
}

static Slot *admitted_slot(Rank *rank, uint32_t index) {
    CHECK(index < (uint32_t)rank->config.max_slots && rank->slots[index].admitted);
    return &rank->slots[index];
}

static void receive_admissions(Rank *rank, const Worker__Step *step) {
    for (size_t i = 0; i < step->n_admissions; i++) {
        const Worker__Admission *admission = step->admissions[i];
        CHECK(admission->slot < (uint32_t)rank->config.max_slots);
        CHECK(!rank_uses_slot(rank, (int)admission->slot));
        for (size_t j = 0; j < i; j++)
            CHECK(step->admissions[j]->slot != admission->slot);
        CHECK((admission->n_history > 0) == model_has_penalty(admission));
        CHECK(admission->n_history <= (size_t)rank->config.max_length);
        CHECK(admission->prompt_length <= admission->n_history);
        CHECK(admission->n_stop_ids <= (size_t)rank->vocab);
        CHECK(admission->n_stop_ids == 0 || admission->min_length > admission->length + 1);

        Slot *slot = &rank->slots[admission->slot];
        slot->admitted = true;
        slot->has_sampled = false;
        slot->seed = admission->seed;
        slot->length = (int)admission->length;
        slot->table.count = 0;
    }
}

static void receive_blocks(Rank *rank, const Worker__Step *step) {
    const EngineConfig *config = &rank->config;
    CHECK(step->n_block_slots == step->n_block_ids);
    for (size_t i = 0; i < step->n_block_ids; i++) {
        Slot *slot = admitted_slot(rank, step->block_slots[i]);
        const int block = (int)step->block_ids[i];
        const int first_row = (int)slot->table.count * config->block_size;
        CHECK(block >= 0 && block < config->blocks && first_row < config->max_length);
        const bool will_be_written = first_row + config->block_size > slot->length;
        CHECK(!will_be_written || !rank_uses_block(rank, block));
        VEC_PUSH(&slot->table, block);
    }
}

static void receive_spans(Rank *rank, Job *job) {
    const Worker__Step *step = job->step;
    CHECK(step->n_span_slots > 0 && step->n_span_slots == step->n_span_lengths);
    CHECK(step->n_tokens <= (size_t)rank->config.max_rows);
    CHECK(step->n_pick_rows == step->n_pick_targets && step->n_pick_rows == step->n_pick_tops);
    size_t row = 0, pick = 0;
    for (size_t i = 0; i < step->n_span_slots; i++) {
        Slot *slot = admitted_slot(rank, step->span_slots[i]);
        Work work = {(int)step->span_slots[i], slot->seed, slot->length, (int)step->span_lengths[i],
                     step->n_span_drafts > 0 ? (int)step->span_drafts[i] : 0};
        CHECK(work.drafts < work.length && work.drafts <= rank->config.speculation.drafts);
        CHECK(!job_uses_slot(job, work.slot));
        CHECK(work.length > 0 && row + work.length <= step->n_tokens);
        slot->length += work.length;
        CHECK(slot->length <= (int)slot->table.count * rank->config.block_size);
        CHECK(slot->length <= rank->config.max_length);
        slot->length -= work.drafts;
        VEC_APPEND(&work.table, slot->table.items, slot->table.count);
        VEC_PUSH(&job->spans, work);

        for (int j = 0; j < work.length; j++, row++) {
            const int32_t token = step->tokens[row];
            CHECK(token == -1 ? j == 0 && slot->has_sampled : token >= 0 && token < rank->vocab);
            slot->has_sampled = false;
            const bool is_picked = pick < step->n_pick_rows && step->pick_rows[pick] == row;
            const bool may_sample = j >= work.length - work.drafts - 1;
            CHECK(work.drafts == 0 || !may_sample || (is_picked && step->pick_targets[pick] == -1));
            if (!is_picked)
                continue;
            const int32_t target = step->pick_targets[pick];
            CHECK(target == -1 ? may_sample : target >= 0 && target < rank->vocab);
            CHECK(work.first_position + j + 1 < rank->config.max_length);
            CHECK(step->pick_tops[pick] >= -1);
            slot->has_sampled = target == -1;
            pick++;
        }
    }
    CHECK(row == step->n_tokens && pick == step->n_pick_rows);
    for (size_t i = 0; i < step->n_admissions; i++)
        CHECK(rank->config.records > 0 || job_uses_slot(job, (int)step->admissions[i]->slot));
}

static void receive_states(const Rank *rank, Job *job) {
    const Worker__Step *step = job->step;
    const int records = rank->config.records;
    CHECK(step->n_span_states_to == (records > 0 ? job->spans.count : 0));
    CHECK(step->n_span_states_from == step->n_span_states_to);
    for (size_t i = 0; i < step->n_span_states_to; i++) {
        Work *work = &job->spans.items[i];
        const int from = work->state_from = step->span_states_from[i];
        const int to = work->state_to = (int)step->span_states_to[i];
        CHECK(from >= -1 && from < records && to >= 0 && to < records);
        CHECK((from == -1) == (work->first_position == 0));
        for (size_t j = 0; j < step->n_span_states_to; j++)
            CHECK(j == i ||
                  (step->span_states_from[j] != to && (int)step->span_states_to[j] != to));
    }
}

static void receive_bans(const Rank *rank, const Worker__Step *step) {
    CHECK(step->n_ban_picks == step->n_ban_ids && step->n_ban_picks == step->n_ban_after);
    for (size_t i = 0; i < step->n_ban_picks; i++) {
        const uint32_t pick = step->ban_picks[i];
        const int32_t after = step->ban_after[i];
        CHECK(pick < step->n_pick_rows && step->pick_targets[pick] == -1);
        CHECK(i == 0 || pick >= step->ban_picks[i - 1]);
        CHECK(step->ban_ids[i] >= 0 && step->ban_ids[i] < rank->vocab);
        CHECK(after >= -1 && after < rank->vocab);
        CHECK(after == -1 || step->tokens[step->pick_rows[pick]] == -1);
    }
}

const Job *rank_receive(Rank *rank, const Worker__Step *step) {
    CHECK(step->id == ++rank->steps);
    CHECK(rank->jobs.count < (size_t)rank->config.max_steps);
    CHECK(step->n_span_drafts == 0 || step->n_span_drafts == step->n_span_slots);
    for (size_t i = 0; i < rank->jobs.count; i++)
        CHECK(rank->jobs.items[i].step->n_span_drafts == 0);
    Job job = {.step = copy_message(&step->base), .result = WORKER__STEP_RESULT__INIT};
    receive_admissions(rank, job.step);
    receive_blocks(rank, job.step);
    receive_spans(rank, &job);
    receive_states(rank, &job);
    receive_bans(rank, job.step);
    VEC_PUSH(&rank->jobs, job);
    return &rank->jobs.items[rank->jobs.count - 1];
}

static Row *row_at(const Rank *rank, const Work *work, int position) {
    const int size = rank->config.block_size;
    return &rank->cache[work->table.items[position / size] * size + position % size];
}

static void write_first_layer(Rank *rank, Work *work, const int32_t *tokens) {
    work->spoiled_from = INT_MAX;
    for (int i = 0; i < work->length; i++) {
        const int position = work->first_position + i;
        const int32_t token = tokens[i] == -1 ? rank->slots[work->slot].last_token : tokens[i];
        const bool spoiled = ++rank->rows == rank->spoiled_row;
        if (spoiled && rank->spoils_state)
            work->spoiled_from = position;
        *row_at(rank, work, position) = (Row){
            .token = model_embed(seed_salt(work->seed), position, token),
            .not_finite = spoiled && !rank->spoils_state,
        };
    }
}

static void write_second_layer(Rank *rank, const Work *work) {
    uint64_t prefix = 0;
    for (int position = 0; position < work->first_position + work->length; position++) {
        Row *row = row_at(rank, work, position);
        prefix = fold(prefix, row->token);
        if (position >= work->first_position)
            row->prefix = prefix;
    }
}

// The state must come to the same as the rows in the cache do.
static void advance_state(Rank *rank, Work *work) {
    State state = work->state_from == -1 ? (State){0} : rank->states[work->state_from];
    CHECK(state.length == work->first_position);
    if (state.not_finite)
        work->spoiled_from = state.length;
    for (; state.length < work->first_position + work->length - work->drafts; state.length++) {
        const Row *row = row_at(rank, work, state.length);
        state.prefix = fold(state.prefix, row->token);
        CHECK(state.prefix == row->prefix);
    }
    state.not_finite = work->spoiled_from < state.length;
    rank->states[work->state_to] = state;
}

bool rank_state_leads_to(const Rank *rank, int record, const Work *work) {
    for (const Job *job = rank->jobs.items; job < rank->jobs.items + rank->jobs.count; job++)
        for (size_t i = 0; !job->executed && i < job->spans.count; i++)
            if (job->spans.items[i].state_to == record)
                return false;
    const State *state = &rank->states[record];
    return state->length > 0 && state->length <= work->first_position + work->length &&
           state->prefix == row_at(rank, work, state->length - 1)->prefix;
}

static void report_routes(const Rank *rank, Job *job) {
    CHECK(rank->config.route_bytes == sizeof(Route));
    Route *route = NEW_ARRAY(Route, job->step->n_tokens);
    job->result.experts = (ProtobufCBinaryData){job->step->n_tokens * sizeof *route, (void *)route};
    for (const Work *work = job->spans.items; work < job->spans.items + job->spans.count; work++)
        for (int i = 0; i < work->length; i++)
            *route++ = (Route)row_at(rank, work, work->first_position + i)->prefix;
}

static Tokens banned_from(Rank *rank, const Worker__Step *step, size_t pick, int32_t last_token) {
    Tokens banned = {0};
    for (size_t i = 0; i < step->n_ban_picks; i++) {
        const int32_t after = step->ban_after[i];
        if (step->ban_picks[i] != pick || (after != -1 && after != last_token))
            continue;
        VEC_PUSH(&banned, step->ban_ids[i]);
        rank->conditions_met += after != -1;
    }
    return banned;
}

static void answer_pick(Rank *rank, Job *job, Work *work, int position, uint64_t logits,
                        bool not_finite) {
    Worker__StepResult *result = &job->result;
    Slot *slot = &rank->slots[work->slot];
    const size_t pick = result->n_tokens;
    const int32_t target = job->step->pick_targets[pick], top = job->step->pick_tops[pick];
    Tokens banned = banned_from(rank, job->step, pick, slot->last_token);
    const bool is_draft = position > work->first_position + work->length - work->drafts;
    const bool rejected =
        is_draft && result->tokens[pick - 1] != job->step->tokens[job->step->pick_rows[pick]];
    slot->length += is_draft && !rejected && rank->config.records == 0;
    const int32_t token =
        rejected      ? -3
        : not_finite  ? -1
        : target >= 0 ? target
                      : sampler_next(&slot->sampler, logits, position, rank->vocab, &banned);
    VEC_FREE(&banned);
    if (target < 0 && !rejected)
        slot->last_token = MAX(token, 0);
    work->not_finite |= not_finite && !rejected;

    result->tokens[pick] = token;
    if (top >= 0 && token >= 0) {
        result->logprobs[pick] = model_logprob(logits, -1);
        result->ranks[pick] = model_number(logits, -1);
    }
    for (int i = 0; i < top && token >= 0; i++) {
        result->top_ids[result->n_top_ids + i] = model_number(logits, i);
        result->top_logprobs[result->n_top_ids + i] = model_logprob(logits, i);
    }
    result->n_tokens = result->n_logprobs = result->n_ranks = pick + 1;
    result->n_top_logprobs = result->n_top_ids += MAX(top, 0);
}

static void answer_picks(Rank *rank, Job *job, Work *work, int first_row) {
    uint64_t logits = 0;
    bool not_finite = false;
    for (int position = 0; position < work->first_position + work->length; position++) {
        logits = fold(logits, row_at(rank, work, position)->prefix);
        not_finite |= row_at(rank, work, position)->not_finite || position >= work->spoiled_from;
        const size_t pick = job->result.n_tokens;
        if (pick < job->step->n_pick_rows &&
            (int)job->step->pick_rows[pick] == first_row + position - work->first_position)
            answer_pick(rank, job, work, position + 1, logits, not_finite);
    }
}

static void allocate_result(Job *job) {
    const Worker__Step *step = job->step;
    size_t tops = 0;
    for (size_t i = 0; i < step->n_pick_tops; i++)
        tops += MAX(step->pick_tops[i], 0);
    job->result.id = step->id;
    job->result.tokens = NEW_ARRAY(int32_t, step->n_pick_rows);
    job->result.logprobs = NEW_ARRAY(float, step->n_pick_rows);
    job->result.ranks = NEW_ARRAY(uint32_t, step->n_pick_rows);
    job->result.top_ids = NEW_ARRAY(int32_t, tops);
    job->result.top_logprobs = NEW_ARRAY(float, tops);
}

static void execute(Rank *rank, Job *job) {
    for (size_t i = 0; i < job->step->n_admissions; i++) {
        Slot *slot = &rank->slots[job->step->admissions[i]->slot];
        worker__admission__free_unpacked(slot->settings, NULL);
        slot->settings = copy_message(&job->step->admissions[i]->base);
        slot->sampler = sampler_start(slot->settings);
    }
    allocate_result(job);

    // Each layer is written for the whole step before any span reads it.
    Work *spans = job->spans.items;
    const int count = (int)job->spans.count;
    for (int i = 0, row = 0; i < count; row += spans[i++].length)
        write_first_layer(rank, &spans[i], &job->step->tokens[row]);
    for (int i = 0; i < count; i++)
        write_second_layer(rank, &spans[i]);
    for (int i = 0; i < count && rank->config.records > 0; i++)
        advance_state(rank, &spans[i]);
    if (job->step->reports_experts)
        report_routes(rank, job);
    for (int i = 0, row = 0; i < count; row += spans[i++].length)
        answer_picks(rank, job, &spans[i], row);
    job->executed = true;
}

void rank_execute(Rank *rank) {
    for (size_t i = 0; i < rank->jobs.count; i++)
        if (!rank->jobs.items[i].executed) {
            execute(rank, &rank->jobs.items[i]);
            return;
        }
}

void rank_acknowledge(Rank *rank) {
    Job *job = &rank->jobs.items[0];
    for (size_t i = 0; i < job->spans.count; i++)
        VEC_FREE(&job->spans.items[i].table);
    VEC_FREE(&job->spans);
    worker__step__free_unpacked(job->step, NULL);
    free(job->result.tokens);
    free(job->result.logprobs);
    free(job->result.ranks);
    free(job->result.experts.data);
    free(job->result.top_ids);
    free(job->result.top_logprobs);
    memmove(job, job + 1, --rank->jobs.count * sizeof *job);
}
