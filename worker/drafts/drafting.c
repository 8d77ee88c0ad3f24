#include "worker/drafts/drafting.h"

#include <sched.h>

#include "kernels/sampling.h"
#include "worker/drafts/ledger.h"

// One sequence's drafts. Its index among the step's jobs is its slot in the drafter's back end.
typedef struct {
    int slot;  // the target's
    int known; // the position of the last token that is no draft
    int end;   // and of the last draft, which is never read
    int next;  // of the token to read next
    int32_t *drafts;
} Job;

// One step of the drafter, which is called a pass to tell it from the target's.
typedef struct {
    VEC(int32_t *) places; // where each pick's token goes
    bool is_full;
} Pass;

struct Drafting {
    Drafter *drafter;
    Backend *backend;
    const Limits *limits; // the drafter's
    int lag;              // how far a token's row lies before its position
    Reporter reporter;
    Ledger ledger;
    uint64_t *written_in; // [blocks]: the last pass that did so, by `begun`
    Pass passes[STEPS_IN_FLIGHT];
    uint64_t begun, ended;

    VEC(Job) jobs;
    VEC(Admission) admissions;
    VEC(BlockUpdate) updates;
    VEC(Span) spans;
    VEC(Pick) picks;
    Tokens tokens, histories;
};

Drafting *drafting_new(Drafter *drafter, int blocks, Reporter reporter) {
    Drafting *self = NEW(Drafting);
    *self = (Drafting){drafter,
                       drafter->device.backend,
                       drafter->model->trunk.limits,
                       drafter->is_layer,
                       reporter,
                       .written_in = NEW_ARRAY(uint64_t, blocks)};
    ledger_init(&self->ledger, &drafter->target->limits, blocks, self->limits->vocab);
    return self;
}

void drafting_free(Drafting *self) {
    if (!self)
        return;
    ledger_clear(&self->ledger);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        VEC_FREE(&self->passes[i].places);
    VEC_FREE(&self->jobs);
    VEC_FREE(&self->admissions);
    VEC_FREE(&self->updates);
    VEC_FREE(&self->spans);
    VEC_FREE(&self->picks);
    VEC_FREE(&self->tokens);
    VEC_FREE(&self->histories);
    free(self->written_in);
    free(self);
}

// Any id will do for one that the drafter lacks.
static int32_t token_at(const Drafting *self, const Job *job, int position) {
    const int32_t token = *ledger_token(&self->ledger, job->slot, position);
    return token >= 0 && token < self->limits->vocab ? token : 0;
}

static void find_jobs(Drafting *self, const Batch *batch, int32_t *tokens) {
    self->jobs.count = 0;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        int32_t *drafts = tokens + span->first_row + span->length;
        const int end = span->first_position + span->length - 1;
        int known = end;
        for (; known > span->first_position && drafts[-1] == TOKEN_TO_DRAFT; known--)
            *--drafts = 0;
        if (known < end && known >= self->lag && (int)self->jobs.count < self->limits->max_slots)
            VEC_PUSH(&self->jobs, (Job){span->slot, known, end, self->lag, drafts});
    }
}

// The drafter's slots remember nothing from one step of the target to the next.
static void admit_jobs(Drafting *self) {
    self->histories.count = 0;
    for (int index = 0; index < (int)self->jobs.count; index++) {
        const Job *job = &self->jobs.items[index];
        const Followed *sequence = &self->ledger.sequences[job->slot];
        Admission admission = {
            .slot = index,
            .sampling = sequence->sampling,
            .bias_count = (int)sequence->bias_ids.count,
            .bias_ids = sequence->bias_ids.items,
            .bias_values = sequence->bias_values.items,
            .allowed_count = (int)sequence->allowed_ids.count,
            .allowed_ids = sequence->allowed_ids.items,
            .stop_count = (int)sequence->stop_ids.count,
            .stop_ids = sequence->stop_ids.items,
            .history_count = sampling_has_penalty(&sequence->sampling) ? job->known + 1 : 0,
        };
        admission.prompt_length = MIN(sequence->prompt_length, admission.history_count);
        if (admission.sampling.top_k >= self->limits->vocab)
            admission.sampling.top_k = 0;
        VEC_PUSH(&self->admissions, admission);
        for (int position = 0; position < admission.history_count; position++)
            VEC_PUSH(&self->histories, token_at(self, job, position));
        for (int i = 0; i <= job->end / self->limits->block_size; i++)
            VEC_PUSH(&self->updates, (BlockUpdate){index, i, sequence->blocks.items[i]});
    }
    for (size_t i = 0, at = 0; i < self->admissions.count && at < self->histories.count; i++) {
        self->admissions.items[i].history = self->histories.items + at; // it no longer moves
        at += self->admissions.items[i].history_count;
    }
}

// Sequences share the blocks of a prefix. Only the first of them reads it, and the rest wait for
// it.
static bool must_wait(const Drafting *self, const Job *job) {
    for (int position = 0; position <= job->known; position += self->limits->block_size)
        if (self->written_in[ledger_block(&self->ledger, job->slot, position)] == self->begun)
            return true;
    return false;
}

// A prediction layer's last row in a shared block stays as the latest sequence left it, although it
// depends on the token after the block. That can only cost a draft.
static void add_span(Drafting *self, Pass *pass, Job *job) {
    const int room = self->limits->max_rows - (int)self->tokens.count;
    const bool catches_up = job->next <= job->known;
    if (job->next == job->end || room == 0 || (catches_up && must_wait(self, job)))
        return;
    if (catches_up)
        job->next = ledger_first_unread(&self->ledger, job->slot, job->next, job->known);
    const Span span = {
        .slot = (int32_t)(job - self->jobs.items),
        .first_row = (int32_t)self->tokens.count,
        .length = catches_up ? MIN(job->known + 1 - job->next, room) : 1,
        .first_position = job->next - self->lag,
    };
    VEC_PUSH(&self->spans, span);
    for (int i = 0; i < span.length; i++, job->next++) {
        VEC_PUSH(&self->tokens, catches_up ? token_at(self, job, job->next) : TOKEN_LAST_SAMPLED);
        self->written_in[ledger_block(&self->ledger, job->slot, job->next - self->lag)] =
            self->begun;
        // A prediction layer must read an accepted draft again, with the target's state for it.
        if (catches_up || !self->drafter->is_layer)
            ledger_mark_read(&self->ledger, job->slot, job->next);
    }
    if (job->next <= job->known)
        return;
    VEC_PUSH(&self->picks, (Pick){.row = span.first_row + span.length - 1,
                                  .slot = span.slot,
                                  .position = job->next,
                                  .target = TARGET_SAMPLE,
                                  .top = TOP_NONE});
    VEC_PUSH(&pass->places, &job->drafts[job->next - job->known - 1]);
}

static bool begin_pass(Drafting *self, Error *err) {
    Pass *pass = &self->passes[self->begun++ % STEPS_IN_FLIGHT];
    pass->places.count = self->spans.count = self->picks.count = self->tokens.count = 0;
    for (size_t i = 0; i < self->jobs.count; i++)
        add_span(self, pass, &self->jobs.items[i]);
    pass->is_full = (int)self->tokens.count == self->limits->max_rows;
    const Batch batch = {
        .admission_count = (int)self->admissions.count,
        .admissions = self->admissions.items,
        .update_count = (int)self->updates.count,
        .updates = self->updates.items,
        .span_count = (int)self->spans.count,
        .spans = self->spans.items,
        .row_count = (int)self->tokens.count,
        .tokens = self->tokens.items,
        .pick_count = (int)self->picks.count,
        .picks = self->picks.items,
    };
    self->admissions.count = self->updates.count = 0;
    model_foresee(self->drafter->model, &batch);
    self->backend->ops->begin_step(self->backend, &batch);
    drafter_run(self->drafter, batch.pick_count);
    return self->backend->ops->end_step(self->backend, err);
}

// Logits that are not finite draft the id 0, which the back end has then gone on from too.
static bool await_pass(Drafting *self, Error *err) {
    Channel *channel = self->drafter->device.channel;
    const Results *results;
    for (;; sched_yield()) {
        if (!self->backend->ops->poll_step(self->backend, &results, err) ||
            !channel->check(channel, err))
            return false;
        if (results)
            break;
    }
    const Pass *pass = &self->passes[self->ended++ % STEPS_IN_FLIGHT];
    for (size_t i = 0; i < pass->places.count; i++)
        *pass->places.items[i] = MAX(results->tokens[i], 0);
    if (pass->is_full) // catching up on a long prompt is no reason to restart the ranks
        self->reporter.report(self->reporter.context, 0, 1);
    return true;
}

static bool has_work(const Drafting *self) {
    for (size_t i = 0; i < self->jobs.count; i++)
        if (self->jobs.items[i].next < self->jobs.items[i].end)
            return true;
    return false;
}

// Each draft stays on the device for the next pass, so that one is queued while it is being made.
static bool run_jobs(Drafting *self, Error *err) {
    admit_jobs(self);
    bool ok = true;
    for (bool more = true; ok && (more || self->ended < self->begun); more = has_work(self))
        ok = more && self->begun - self->ended < STEPS_IN_FLIGHT ? begin_pass(self, err)
                                                                 : await_pass(self, err);
    return ok || FAIL_IN(err, "drafting");
}

bool drafting_begin_step(Drafting *self, const Batch *batch, int32_t *tokens, Error *err) {
    find_jobs(self, batch, tokens);
    ledger_begin_step(&self->ledger, batch);
    if (self->jobs.count > 0 && !run_jobs(self, err))
        return false;
    for (size_t i = 0; i < self->jobs.count; i++) {
        const Job *job = &self->jobs.items[i];
        for (int position = job->known + 1; position <= job->end; position++)
            *ledger_token(&self->ledger, job->slot, position) =
                job->drafts[position - job->known - 1];
    }
    return true;
}

void drafting_end_step(Drafting *self, const Results *results) {
    ledger_end_step(&self->ledger, results);
}

bool drafting_warm_up(Drafting *self, int rows, Error *err) {
    int32_t drafts[2];
    const int end = rows - 1, known = end - (int)COUNT_OF(drafts);
    if (known < self->lag)
        return true;
    self->jobs.count = 0;
    VEC_PUSH(&self->jobs, (Job){0, known, end, self->lag, drafts});
    const bool ok = run_jobs(self, err);
    self->jobs.count = 0;
    return ok;
}

void drafting_forget(Drafting *self) {
    ledger_forget(&self->ledger);
}
