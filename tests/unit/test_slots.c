// Step plans, as a rank checks them and turns them into batches.
#include "tests/unit/unit.h"
#include "worker/slots.h"

enum { BLOCKS = 8, RECORDS = 3, VOCAB = 50 };

static const Limits limits = {.max_rows = 6,
                              .max_slots = 3,
                              .max_length = 30,
                              .block_size = 16,
                              .max_top = 5,
                              .vocab = VOCAB};

#define U32(...) ((uint32_t[]){__VA_ARGS__})
#define I32(...) ((int32_t[]){__VA_ARGS__})
#define LIST(name, ...) .n_##name = COUNT_OF((__VA_ARGS__)), .name = (__VA_ARGS__)

// Slot 2 starts a prompt, and scores a token of it. Slot 0 goes on from 15 cached tokens into a
// second block, and samples with two bans. The lists have room for the cases that lengthen them.
static struct Plan {
    Worker__Step step;
    Worker__Admission admitted[2], *admissions[2];
    uint32_t block_slots[4], block_ids[4], span_slots[2], span_lengths[2], pick_rows[2];
    int32_t tokens[7], pick_targets[2], pick_tops[2], bias[1], allowed[1], stop[1], history[2];
    uint32_t ban_picks[MAX_BANS + 1];
    int32_t ban_ids[MAX_BANS + 1], ban_after[MAX_BANS + 1];
    float bias_value;
} plan;

static void make_plan(void) {
    plan = (struct Plan){
        .admissions = {&plan.admitted[0], &plan.admitted[1]},
        .block_slots = {2, 0, 0},
        .block_ids = {7, 3, 4},
        .span_slots = {2, 0},
        .span_lengths = {3, 2},
        .tokens = {10, 11, 12, 20, 21},
        .pick_rows = {1, 4},
        .pick_targets = {12, TARGET_SAMPLE},
        .pick_tops = {2, 5},
        .ban_ids = {30, 31},
    };
    for (int i = 0; i <= MAX_BANS; i++) {
        plan.ban_picks[i] = 1;
        plan.ban_after[i] = AFTER_ANY;
    }
    plan.admitted[0] = (Worker__Admission){.slot = 2, .top_k = VOCAB, .min_length = UINT32_MAX};
    plan.admitted[1] = (Worker__Admission){
        .length = 15,
        .top_k = 4,
        .seed = 99,
        .report_logits = true,
        .prompt_length = 9,
        .n_bias_ids = 1,
        .bias_ids = plan.bias,
        .n_bias_values = 1,
        .bias_values = &plan.bias_value,
        .n_allowed_ids = 1,
        .allowed_ids = plan.allowed,
        .n_stop_ids = 1,
        .stop_ids = plan.stop,
        .n_history = 2,
        .history = plan.history,
    };
    plan.step = (Worker__Step){
        .id = 1,
        .n_admissions = 2,
        .admissions = plan.admissions,
        .n_block_slots = 3,
        .block_slots = plan.block_slots,
        .n_block_ids = 3,
        .block_ids = plan.block_ids,
        .n_span_slots = 2,
        .span_slots = plan.span_slots,
        .n_span_lengths = 2,
        .span_lengths = plan.span_lengths,
        .n_tokens = 5,
        .tokens = plan.tokens,
        .n_pick_rows = 2,
        .pick_rows = plan.pick_rows,
        .n_pick_targets = 2,
        .pick_targets = plan.pick_targets,
        .n_pick_tops = 2,
        .pick_tops = plan.pick_tops,
        .n_ban_picks = 2,
        .ban_picks = plan.ban_picks,
        .n_ban_ids = 2,
        .ban_ids = plan.ban_ids,
        .n_ban_after = 2,
        .ban_after = plan.ban_after,
    };
}

static const Batch *advance(Slots *slots, const Worker__Step *step) {
    Error err;
    const Batch *batch = slots_advance(slots, step, &err);
    assert_ok(batch, &err);
    return batch;
}

static void a_good_plan_gives_its_batch(void **state) {
    (void)state;
    static const BlockUpdate updates[] = {{2, 0, 7}, {0, 0, 3}, {0, 1, 4}};
    static const Span spans[] = {{2, 0, 3, 0}, {0, 3, 2, 15}};
    static const Pick picks[] = {{1, 2, 2, 12, 2, 0}, {4, 0, 17, TARGET_SAMPLE, 5, 2, 0, 2}};
    static const Ban bans[] = {{30, AFTER_ANY}, {31, AFTER_ANY}};
    make_plan();
    Slots *slots = slots_new(&limits, BLOCKS);
    const Batch *batch = advance(slots, &plan.step);
    CHECK(batch->admission_count == 2 && batch->update_count == 3 && batch->span_count == 2);
    CHECK(batch->row_count == 5 && batch->pick_count == 2 && batch->top_count == 7);
    assert_memory_equal(batch->updates, updates, sizeof updates);
    assert_memory_equal(batch->spans, spans, sizeof spans);
    assert_memory_equal(batch->picks, picks, sizeof picks);
    assert_int_equal(batch->ban_count, 2);
    assert_memory_equal(batch->bans, bans, sizeof bans);
    assert_ptr_equal(batch->tokens, plan.tokens);

    const Admission *first = &batch->admissions[0], *second = &batch->admissions[1];
    CHECK(first->slot == 2 && first->sampling.top_k == 0 &&
          first->sampling.min_length == INT32_MAX);
    CHECK(second->slot == 0 && second->sampling.top_k == 4 && second->sampling.seed == 99);
    CHECK(!first->sampling.report_logits && second->sampling.report_logits);
    CHECK(second->bias_ids == plan.bias && second->allowed_ids == plan.allowed);
    CHECK(second->stop_ids == plan.stop && second->history_count == 2 &&
          second->prompt_length == 2);
    slots_free(slots);
}

static void a_slot_decodes_to_the_end_of_the_context_and_is_reused(void **state) {
    (void)state;
    make_plan();
    Slots *slots = slots_new(&limits, BLOCKS);
    advance(slots, &plan.step);
    Worker__Step decode = {LIST(span_slots, U32(0)),
                           LIST(span_lengths, U32(1)),
                           LIST(tokens, I32(TOKEN_LAST_SAMPLED)),
                           LIST(pick_rows, U32(0)),
                           LIST(pick_targets, I32(TARGET_SAMPLE)),
                           LIST(pick_tops, I32(TOP_NONE))};
    for (int position = 17; position < limits.max_length; position++) {
        const Batch *batch = advance(slots, &decode);
        CHECK(batch->admission_count == 0 && batch->update_count == 0 && batch->top_count == 0);
        CHECK(batch->spans[0].first_position == position &&
              batch->picks[0].position == position + 1);
    }
    const Batch *again = advance(slots, &plan.step);
    CHECK(again->updates[1].index == 0 && again->spans[1].first_position == 15);

    // What the slot's last owner sampled is not the new one's to use.
    Error err;
    plan.tokens[3] = TOKEN_LAST_SAMPLED;
    assert_refused(slots_advance(slots, &plan.step, &err), &err, CODE_INTERNAL, "token id");
    slots_free(slots);
}

static void each_pick_gets_its_own_bans(void **state) {
    (void)state;
    make_plan();
    plan.step.n_ban_picks = plan.step.n_ban_ids = plan.step.n_ban_after = MAX_BANS;
    Slots *slots = slots_new(&limits, BLOCKS);
    assert_int_equal(advance(slots, &plan.step)->picks[1].ban_count, MAX_BANS);
    Worker__Step step = {LIST(span_slots, U32(2, 0)),
                         LIST(span_lengths, U32(1, 1)),
                         LIST(tokens, I32(13, TOKEN_LAST_SAMPLED)),
                         LIST(pick_rows, U32(0, 1)),
                         LIST(pick_targets, I32(TARGET_SAMPLE, TARGET_SAMPLE)),
                         LIST(pick_tops, I32(TOP_NONE, TOP_NONE)),
                         LIST(ban_picks, U32(0, 1, 1)),
                         LIST(ban_ids, I32(4, 5, 6)),
                         LIST(ban_after, I32(AFTER_ANY, 9, AFTER_ANY))};
    static const Ban bans[] = {{4, AFTER_ANY}, {5, 9}, {6, AFTER_ANY}};
    const Batch *batch = advance(slots, &step);
    CHECK(batch->ban_count == 3 && batch->picks[0].first_ban == 0 &&
          batch->picks[0].ban_count == 1);
    CHECK(batch->picks[1].first_ban == 1 && batch->picks[1].ban_count == 2);
    assert_memory_equal(batch->bans, bans, sizeof bans);
    slots_free(slots);
}

static void assert_plan_refused(const char *words) {
    Slots *slots = slots_new(&limits, BLOCKS);
    Error err;
    assert_refused(slots_advance(slots, &plan.step, &err), &err, CODE_INTERNAL, words);
    assert_non_null(strstr(err.message, "the plan of step 1: "));
    slots_free(slots);
}

#define REFUSED(change, words) (make_plan(), (change), assert_plan_refused(words))

static void each_bad_plan_is_refused(void **state) {
    (void)state;
    REFUSED(plan.step.n_block_ids = 2, "differ in length");
    REFUSED(plan.step.n_span_lengths = 1, "differ in length");
    REFUSED(plan.step.n_pick_targets = 1, "differ in length");
    REFUSED(plan.step.n_pick_tops = 1, "differ in length");
    REFUSED(plan.step.n_span_slots = plan.step.n_span_lengths = 0, "no span");
    REFUSED(plan.step.n_tokens = 7, "more than 6 rows");
    REFUSED(plan.step.n_tokens = 6, "belong to no span");

    REFUSED(plan.admitted[0].slot = 3, "slot 3 does not exist");
    REFUSED(plan.admitted[0].slot = 0, "admitted twice");
    REFUSED(plan.admitted[1].length = 30, "admission to slot 0");
    REFUSED(plan.admitted[1].n_bias_values = 0, "admission to slot 0");
    REFUSED(plan.bias[0] = VOCAB, "admission to slot 0");
    REFUSED(plan.allowed[0] = -1, "admission to slot 0");
    REFUSED(plan.stop[0] = VOCAB, "admission to slot 0");
    REFUSED(plan.history[1] = VOCAB, "admission to slot 0");

    REFUSED(plan.block_slots[0] = 1, "slot 1 holds no sequence");
    REFUSED(plan.block_ids[0] = BLOCKS, "the pool has 8");
    REFUSED(plan.step.n_block_slots = plan.step.n_block_ids = 4, "more blocks than the context");
    REFUSED(plan.step.n_block_slots = plan.step.n_block_ids = 2, "no block for position 16");
    REFUSED(plan.admitted[1].length = 29, "no block for position 30");

    REFUSED(plan.span_slots[0] = UINT32_MAX, "holds no sequence");
    REFUSED(plan.span_slots[1] = 2, "repeated");
    REFUSED(plan.span_lengths[0] = 0, "empty");
    REFUSED(plan.span_lengths[1] = 3, "has no tokens");
    REFUSED(plan.span_lengths[1] = UINT32_MAX, "has no tokens");
    REFUSED(plan.tokens[4] = VOCAB, "token id out of range");
    REFUSED(plan.tokens[0] = TOKEN_LAST_SAMPLED, "token id out of range");

    REFUSED(plan.pick_rows[1] = 5, "pick 1 has a row");
    REFUSED(plan.pick_rows[1] = 1, "pick 1 has a row");
    REFUSED(plan.pick_targets[0] = TARGET_SAMPLE, "pick 0 has a target");
    REFUSED(plan.pick_targets[0] = VOCAB, "pick 0 has a target");
    REFUSED(plan.pick_tops[1] = 6, "pick 1 has a target or a count");
    REFUSED(plan.pick_tops[1] = -2, "pick 1 has a target or a count");

    REFUSED(plan.step.n_ban_ids = 1, "differ in length");
    REFUSED(plan.step.n_ban_after = 1, "differ in length");
    REFUSED(plan.ban_picks[1] = 2, "ban 1 has a pick");
    REFUSED(plan.ban_picks[1] = 0, "ban 1 has a pick");
    REFUSED(plan.ban_picks[0] = 0, "pick 0 has bans but does not sample");
    REFUSED(plan.step.n_ban_picks = plan.step.n_ban_ids = plan.step.n_ban_after = MAX_BANS + 1,
            "more than 256");
    REFUSED(plan.ban_ids[1] = VOCAB, "ban 1 has a token id");
    REFUSED(plan.ban_ids[1] = -1, "ban 1 has a token id");
    REFUSED(plan.ban_after[1] = VOCAB, "ban 1 has a token id");
    REFUSED(plan.ban_after[1] = -2, "ban 1 has a token id");
    REFUSED(plan.ban_after[1] = 21, "ban 1 has a condition");
}

// Slot 0 reads 15 tokens into record 1, as another sequence before the plan's two.
static Slots *slots_with_a_snapshot(void) {
    static const Limits wide = {.max_rows = 15,
                                .max_slots = 3,
                                .max_length = 30,
                                .block_size = 16,
                                .max_top = 5,
                                .vocab = VOCAB,
                                .mixture.layers = 1};
    Slots *slots = slots_new(&wide, BLOCKS);
    slots_use_records(slots, RECORDS);
    Worker__Admission admission = {0}, *admissions[] = {&admission};
    advance(slots, &(Worker__Step){LIST(admissions, admissions), LIST(block_slots, U32(0)),
                                   LIST(block_ids, U32(3)), LIST(span_slots, U32(0)),
                                   LIST(span_lengths, U32(15)), LIST(tokens, (int32_t[15]){0}),
                                   LIST(span_states_from, I32(STATE_EMPTY)),
                                   LIST(span_states_to, U32(1))});
    return slots;
}

static const Batch *advance_states(Slots *slots, int32_t *from, uint32_t *to, Error *err) {
    make_plan();
    plan.step.n_span_states_from = plan.step.n_span_states_to = 2;
    plan.step.span_states_from = from;
    plan.step.span_states_to = to;
    plan.step.reports_experts = true;
    return slots_advance(slots, &plan.step, err);
}

static void spans_name_their_records(void **state) {
    (void)state;
    static const Span spans[] = {{2, 0, 3, 0, STATE_EMPTY, 0}, {0, 3, 2, 15, 1, 2}};
    Slots *slots = slots_with_a_snapshot();
    Error err;
    const Batch *batch = advance_states(slots, I32(STATE_EMPTY, 1), U32(0, 2), &err);
    assert_ok(batch, &err);
    assert_memory_equal(batch->spans, spans, sizeof spans);
    CHECK(batch->reports_experts);
    // The snapshot serves again, until it is written in place.
    assert_ok(advance_states(slots, I32(STATE_EMPTY, 1), U32(2, 1), &err), &err);
    assert_refused(advance_states(slots, I32(STATE_EMPTY, 1), U32(0, 2), &err), &err, CODE_INTERNAL,
                   "at position 15, but reads a state of 17 tokens");
    slots_free(slots);

    slots = slots_with_a_snapshot();
    slots_reset(slots);
    assert_refused(advance_states(slots, I32(STATE_EMPTY, 1), U32(0, 2), &err), &err, CODE_INTERNAL,
                   "a state of 0 tokens");
    slots_free(slots);
}

static void each_bad_use_of_records_is_refused(void **state) {
    (void)state;
    struct {
        int32_t from[2];
        uint32_t to[2];
        const char *words;
    } cases[] = {
        {{STATE_EMPTY, 1}, {0, RECORDS}, "the pool has 3"},
        {{STATE_EMPTY, RECORDS}, {0, 2}, "the pool has 3"},
        {{-2, 1}, {0, 2}, "the pool has 3"},
        {{STATE_EMPTY, 1}, {2, 2}, "a record that this step writes"},
        {{STATE_EMPTY, 1}, {1, 2}, "a record that this step writes"},
        {{1, 1}, {0, 2}, "at position 0, but reads a state of 15"},
        {{0, 1}, {0, 2}, "at position 0, but reads a state of 0"},
        {{STATE_EMPTY, STATE_EMPTY}, {0, 2}, "at position 15, but reads a state of 0"},
    };
    for (EACH(bad, cases)) {
        Slots *slots = slots_with_a_snapshot();
        Error err;
        assert_refused(advance_states(slots, bad->from, bad->to, &err), &err, CODE_INTERNAL,
                       bad->words);
        slots_free(slots);
    }
    REFUSED(plan.step.n_span_states_to = 2, "records for 0 spans");
    REFUSED(plan.step.reports_experts = true, "the model has none");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_good_plan_gives_its_batch),
        cmocka_unit_test(a_slot_decodes_to_the_end_of_the_context_and_is_reused),
        cmocka_unit_test(each_pick_gets_its_own_bans),
        cmocka_unit_test(each_bad_plan_is_refused),
        cmocka_unit_test(spans_name_their_records),
        cmocka_unit_test(each_bad_use_of_records_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
