// The course of a step: a batch's changes go into the slots, and the results wait to be polled.
// Operations run at once, so a step is done when it ends.
#include <assert.h>

#include "kernels/cpu/cpu.h"
#include "kernels/sampling.h"

static void set_marks(uint32_t *marks, const Admission *admission) {
    for (int i = 0; i < admission->allowed_count; i++)
        marks[admission->allowed_ids[i]] |= MARK_ALLOWED;
    for (int i = 0; i < admission->stop_count; i++)
        marks[admission->stop_ids[i]] |= MARK_STOP;
    for (int i = 0; i < admission->history_count; i++) {
        if (i < admission->prompt_length)
            marks[admission->history[i]] |= MARK_IN_PROMPT;
        else
            marks[admission->history[i]]++;
    }
}

static void admit(const Cpu *cpu, const Admission *admission) {
    const Sampling *sampling = &admission->sampling;
    Slot *slot = &cpu->work.slots[admission->slot];
    *slot = (Slot){
        .sampling = *sampling,
        .bias_count = admission->bias_count,
        .has_allowed = admission->allowed_count > 0,
        .has_marks = admission->allowed_count > 0 || sampling_has_penalty(sampling) ||
                     (admission->stop_count > 0 && sampling->min_length > 0),
    };
    LogitBias *biases = cpu_biases(cpu, admission->slot);
    for (int i = 0; i < admission->bias_count; i++)
        biases[i] = (LogitBias){admission->bias_ids[i], admission->bias_values[i]};
    if (slot->has_marks) {
        uint32_t *marks = cpu_marks(cpu, admission->slot);
        memset(marks, 0, cpu->limits.vocab * sizeof *marks);
        set_marks(marks, admission);
    }
}

static void begin_step(Backend *backend, const Batch *batch) {
    Cpu *cpu = cpu_of(backend);
    assert(cpu->steps_ended - cpu->steps_polled < STEPS_IN_FLIGHT);
    cpu->batch = batch;
    for (int i = 0; i < batch->admission_count; i++)
        admit(cpu, &batch->admissions[i]);
    for (int i = 0; i < batch->update_count; i++) {
        const BlockUpdate *update = &batch->updates[i];
        cpu_table(cpu, update->slot)[update->index] = update->block;
    }
    for (int s = 0; s < batch->span_count; s++) {
        const Span *span = &batch->spans[s];
        for (int i = 0; i < span->length; i++) {
            int32_t token = batch->tokens[span->first_row + i];
            if (token == TOKEN_LAST_SAMPLED)
                token = cpu->work.slots[span->slot].last_token;
            cpu->work.rows[span->first_row + i] =
                (Row){token, span->slot, span->first_position + i};
        }
    }
}

static void forward(Backend *backend, void (*trunk)(void *context), void *context) {
    (void)backend;
    trunk(context);
}

static bool end_step(Backend *backend, Error *err) {
    (void)err;
    Cpu *cpu = cpu_of(backend);
    cpu->batch = NULL;
    cpu->steps_ended++;
    return true;
}

static bool poll_step(Backend *backend, const Results **results, Error *err) {
    Cpu *cpu = cpu_of(backend);
    if (cpu->steps_polled == cpu->steps_ended)
        return FAIL(err, CODE_FAILED_PRECONDITION, "no step is in flight");
    const size_t turn = cpu->steps_polled++ % STEPS_IN_FLIGHT;
    const Outcome *outcome = &cpu->outcomes[turn];
    cpu->results[turn] = (Results){outcome->tokens,  outcome->logprobs,     outcome->ranks,
                                   outcome->top_ids, outcome->top_logprobs, outcome->experts};
    *results = &cpu->results[turn];
    return true;
}

void cpu_install_steps(Ops *ops) {
    ops->begin_step = begin_step;
    ops->forward = forward;
    ops->end_step = end_step;
    ops->poll_step = poll_step;
}
