#include "worker/drafts/ledger.h"

void ledger_init(Ledger *self, const Limits *target, int blocks, int vocab) {
    *self = (Ledger){target->block_size,
                     blocks,
                     target->max_slots,
                     vocab,
                     NEW_ARRAY(int32_t, (size_t)blocks * target->block_size),
                     NEW_ARRAY(int, blocks),
                     NEW_ARRAY(Followed, target->max_slots)};
}

void ledger_clear(Ledger *self) {
    for (int slot = 0; slot < self->slot_count; slot++) {
        Followed *sequence = &self->sequences[slot];
        VEC_FREE(&sequence->blocks);
        VEC_FREE(&sequence->bias_ids);
        VEC_FREE(&sequence->bias_values);
        VEC_FREE(&sequence->allowed_ids);
        VEC_FREE(&sequence->stop_ids);
    }
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        VEC_FREE(&self->steps[i].implied);
        VEC_FREE(&self->steps[i].pick_slots);
    }
    free(self->sequences);
    free(self->read);
    free(self->tokens);
}

static void copy_ids(Tokens *to, const int32_t *ids, int count, int vocab) {
    to->count = 0;
    for (int i = 0; i < count; i++)
        if (ids[i] < vocab)
            VEC_PUSH(to, ids[i]);
}

static void admit(Ledger *self, const Admission *admission) {
    Followed *sequence = &self->sequences[admission->slot];
    sequence->blocks.count = sequence->bias_values.count = 0;
    sequence->sampling = admission->sampling;
    sequence->prompt_length = admission->prompt_length;
    copy_ids(&sequence->allowed_ids, admission->allowed_ids, admission->allowed_count, self->vocab);
    copy_ids(&sequence->stop_ids, admission->stop_ids, admission->stop_count, self->vocab);
    copy_ids(&sequence->bias_ids, admission->bias_ids, admission->bias_count, self->vocab);
    for (int i = 0; i < admission->bias_count; i++)
        if (admission->bias_ids[i] < self->vocab)
            VEC_PUSH(&sequence->bias_values, admission->bias_values[i]);
}

static void write_span(Ledger *self, OpenStep *step, const Span *span, const int32_t *tokens) {
    for (int i = 0; i < span->length; i++) {
        const int position = span->first_position + i;
        int *read = &self->read[ledger_block(self, span->slot, position)];
        *read = MIN(*read, position % self->block_size);
        *ledger_token(self, span->slot, position) = tokens[i];
    }
    if (tokens[0] == TOKEN_LAST_SAMPLED)
        VEC_PUSH(&step->implied,
                 (Implied){span->slot, ledger_token(self, span->slot, span->first_position)});
}

void ledger_begin_step(Ledger *self, const Batch *batch) {
    OpenStep *step = &self->steps[self->begun++ % STEPS_IN_FLIGHT];
    step->implied.count = step->pick_slots.count = 0;
    for (int i = 0; i < batch->admission_count; i++)
        admit(self, &batch->admissions[i]);
    for (int i = 0; i < batch->update_count; i++) // a table grows only at its end
        VEC_PUSH(&self->sequences[batch->updates[i].slot].blocks, batch->updates[i].block);
    for (int i = 0; i < batch->span_count; i++)
        write_span(self, step, &batch->spans[i], batch->tokens + batch->spans[i].first_row);
    for (int i = 0; i < batch->pick_count; i++)
        VEC_PUSH(&step->pick_slots,
                 batch->picks[i].target == TARGET_SAMPLE ? batch->picks[i].slot : -1);
}

void ledger_end_step(Ledger *self, const Results *results) {
    const OpenStep *step = &self->steps[self->ended++ % STEPS_IN_FLIGHT];
    for (size_t i = 0; i < step->implied.count; i++)
        *step->implied.items[i].token = self->sequences[step->implied.items[i].slot].last_token;
    for (size_t i = 0; i < step->pick_slots.count; i++)
        if (step->pick_slots.items[i] >= 0 && results->tokens[i] >= 0)
            self->sequences[step->pick_slots.items[i]].last_token = results->tokens[i];
}

void ledger_forget(Ledger *self) {
    memset(self->read, 0, self->block_count * sizeof *self->read);
}

int ledger_first_unread(const Ledger *self, int slot, int first, int last) {
    const int size = self->block_size;
    for (int start = first - first % size; start < last; start += size) {
        const int read = self->read[ledger_block(self, slot, start)];
        if (read < size)
            return MIN(MAX(start + read, first), last);
    }
    return last;
}

void ledger_mark_read(Ledger *self, int slot, int position) {
    self->read[ledger_block(self, slot, position)] = position % self->block_size + 1;
}
