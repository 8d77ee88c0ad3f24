// One step: the message that tells the ranks what to run, and the notes that say whose its results
// are. It records the scheduler's decisions and makes none.
#pragma once

#include "daemon/engine/request.h"

// The special values of worker.proto.
enum {
    PLAN_LAST_SAMPLED = -1, // in Step.tokens
    PLAN_DRAFT = -2,        // likewise
    PLAN_SAMPLE = -1,       // in Step.pick_targets
    PLAN_AFTER_ANY = -1,    // in Step.ban_after
    RESULT_NOT_FINITE = -1, // in StepResult.tokens
    RESULT_NONE_ALLOWED = -2,
    RESULT_REJECTED = -3,
};

// A span's picks are its scores, then its sample, then one for each draft.
typedef struct {
    Sequence *sequence;
    int scores;
    bool samples;
    int drafts;
} PlannedSpan;

// A span whose request reports its routed experts.
typedef struct {
    const Sequence *sequence;
    size_t first_row; // of the step
    int first_position, rows;
} RoutedSpan;

// All zeros is an empty plan. The arrays keep their room from one step to the next.
typedef struct {
    Worker__Step step;
    VEC(PlannedSpan) spans;
    VEC(RoutedSpan) routed;
    size_t top_count;
    bool has_drafts;

    VEC(Worker__Admission) admissions;
    VEC(Worker__Admission *) admission_pointers;
    VEC(int32_t *) histories; // owned copies, which admissions point into
    VEC(uint32_t)
    block_slots, block_ids, span_slots, span_lengths, pick_rows, ban_picks, states_to, span_drafts;
    Tokens tokens, pick_targets, pick_tops, ban_ids, ban_after, states_from;
} Plan;

void plan_begin(Plan *plan);
void plan_clear(Plan *plan);

// Gives the sequence its slot, with its first `planned` rows taken as computed, and its table.
void plan_admit(Plan *plan, const Sequence *sequence);
void plan_add_block(Plan *plan, int slot, int block);

// Whether the sequence's next row can be planned yet. Bans can allow for one token in flight, but
// not for two.
static inline bool plan_can_follow(const Sequence *sequence) {
    return sequence->planned <= sequence_length(sequence) || sequence->request->bad_word_count == 0;
}

// Adds the sequence's next rows with the picks that they call for, and counts both as planned.
void plan_add_span(Plan *plan, Sequence *sequence, int rows);

// Adds drafts to the last span, which samples.
void plan_add_drafts(Plan *plan, const int32_t *tokens, int count);

// The records that the last span reads and writes. NO_RECORD reads as zeros.
void plan_add_states(Plan *plan, int from, int to);

const Worker__Step *plan_finish(Plan *plan, uint64_t id);

// Checks that a result answers this plan.
bool plan_check_result(const Plan *plan, const Worker__StepResult *result, size_t route_bytes,
                       Error *err);
