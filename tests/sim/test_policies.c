// The engine's policies, one case each. The world checks every output against the oracle and audits
// every event, so a case only states what is particular to it.
#include <limits.h>
#include <string.h>

#include "common/number.h"
#include "daemon/engine/engine_state.h"
#include "tests/sim/check.h"
#include "tests/sim/world.h"

enum { VOCAB = 1000, BLOCK = 4 };

static EngineConfig config_with(int blocks, int slots, int rows) {
    return (EngineConfig){.blocks = blocks,
                          .block_size = BLOCK,
                          .max_slots = slots,
                          .max_rows = rows,
                          .max_length = 256,
                          .max_steps = 2,
                          .prefix_caching = true};
}

static World *world_with(int blocks, int slots, int rows) {
    const EngineConfig config = config_with(blocks, slots, rows);
    return world_new(&config, VOCAB);
}

// The prompt counts up from `text`, so two with the same `text` share a prefix.
static RequestSpec ask(int text, int length, int max_tokens) {
    static int32_t counting[VOCAB];
    static Worker__Admission sampling = WORKER__ADMISSION__INIT;
    for (int i = 0; i < VOCAB; i++)
        counting[i] = i;
    sampling.temperature = sampling.repetition_penalty = 1;
    return (RequestSpec){.prompt = counting + text,
                         .prompt_length = length,
                         .samples = 1,
                         .max_tokens = max_tokens,
                         .logprobs = LOGPROBS_NONE,
                         .prompt_logprobs = LOGPROBS_NONE,
                         .sampling = &sampling};
}

static Client *submit(World *world, RequestSpec spec) {
    Client *client = world_submit(world, &spec, 0, NO_HALT);
    CHECK(client);
    return client;
}

static Client *submit_at(World *world, int priority, RequestSpec spec) {
    spec.priority = priority;
    return submit(world, spec);
}

static Client *serve(World *world, RequestSpec spec) {
    Client *client = submit(world, spec);
    world_drain(world);
    return client;
}

static void expect_refusal(World *world, RequestSpec spec, const char *numbers, const char *flag) {
    assert_null(world_submit(world, &spec, 0, NO_HALT));
    assert_non_null(strstr(world->refusal.message, numbers));
    assert_non_null(strstr(world->refusal.message, flag));
}

static void turns(World *world, int count) {
    while (count-- > 0)
        assert_true(world_turn(world));
}

static void finish(World *world) {
    world_drain(world);
    world_free(world);
}

static size_t heard(const Client *client) {
    return client->samples.items[0].heard;
}

static int admissions(const Client *client) {
    return client->samples.items[0].admissions;
}

static EngineStats stats(const World *world) {
    return engine_stats(world->engine);
}

#define CASE(name) static void name(void **state __attribute__((unused)))

// ---- Admission

CASE(a_request_near_the_cache_size_finishes_or_is_refused) {
    World *world = world_with(4, 4, 8);
    const Client *clients[] = {submit(world, ask(0, 15, 1)), submit(world, ask(100, 16, 1)),
                               submit(world, ask(200, 15, 2))};
    expect_refusal(world, ask(0, 17, 1), "need 17 tokens", "--kv-cache-memory-bytes");
    expect_refusal(world, ask(0, 16, 2), "holds 16", "--kv-cache-memory-bytes");
    const Client *behind = serve(world, ask(300, 2, 2));
    for (size_t i = 0; i < COUNT_OF(clients); i++)
        assert_int_equal(clients[i]->samples.items[0].finish, FINISH_LENGTH);
    assert_int_equal(heard(behind), 2);
    finish(world);
}

CASE(a_request_past_the_context_is_refused) {
    World *world = world_with(100, 4, 64);
    assert_int_equal(heard(serve(world, ask(0, 250, 6))), 6);
    expect_refusal(world, ask(0, 250, 7), "257 tokens", "--max-model-len");
    expect_refusal(world, ask(0, 250, INT_MAX), "2147483897 tokens", "--max-model-len");
    expect_refusal(world, ask(0, 256, MAX_TOKENS_UNSET), "is 256", "--max-model-len");
    finish(world);
}

CASE(without_max_tokens_a_sample_fills_the_context_or_the_cache) {
    World *world = world_with(100, 4, 64);
    assert_int_equal(heard(serve(world, ask(0, 250, MAX_TOKENS_UNSET))), 6);
    finish(world);

    world = world_with(4, 4, 64);
    RequestSpec spec = ask(0, 10, MAX_TOKENS_UNSET);
    spec.min_tokens = 7;
    assert_int_equal(heard(serve(world, spec)), 7);
    spec.min_tokens = 8;
    expect_refusal(world, spec, "min_tokens 8", "--kv-cache-memory-bytes");
    finish(world);
}

// ---- Ends

CASE(max_tokens_0_ends_every_sample_without_a_token) {
    World *world = world_with(100, 2, 64);
    const int lengths[] = {1, 2, 9, 256};
    for (size_t i = 0; i < 2 * COUNT_OF(lengths); i++) {
        RequestSpec spec = ask(0, lengths[i / 2], 0);
        spec.samples = 3;
        spec.prompt_logprobs = i % 2 ? 1 : LOGPROBS_NONE;
        const Client *client = serve(world, spec);
        assert_int_equal(client->scores_heard, i % 2 ? spec.prompt_length - 1 : 0);
        assert_int_equal(client->samples.items[2].finish, FINISH_LENGTH);
    }
    assert_int_equal(stats(world).generated_tokens, 0);
    finish(world);
}

CASE(a_stop_id_on_the_last_token_is_a_stop) {
    World *world = world_with(8, 2, 64);
    RequestSpec spec = ask(0, 5, 3);
    Worker__Admission greedy = *spec.sampling;
    greedy.temperature = 0;
    spec.sampling = &greedy;
    const int32_t last = serve(world, spec)->samples.items[0].expected.items[2].token;
    spec.stop_ids = &last;
    spec.stop_count = 1;
    const Client *client = serve(world, spec);
    assert_int_equal(heard(client), 3);
    assert_int_equal(client->samples.items[0].finish, FINISH_STOP_ID);
    finish(world);
}

CASE(a_cancelled_request_frees_its_blocks_within_two_steps) {
    // Queued, in prefill, and decoding.
    const int waits[] = {0, 2, 12};
    for (size_t i = 0; i < COUNT_OF(waits); i++) {
        World *world = world_with(64, 2, 8);
        Client *client = submit(world, ask(0, 60, 100));
        turns(world, waits[i]);
        while (waits[i] > 0 && world_schedule(world))
            continue;
        assert_int_equal(heard(client) > 0, i == 2);
        world_release(world, client);
        assert_int_equal(stats(world).used_blocks > 0, i > 0);
        assert_false(world_schedule(world));
        world_complete(world);
        world_complete(world);
        assert_int_equal(stats(world).used_blocks, 0);
        assert_null(world->engine->requests);
        finish(world);
    }
}

// ---- Batching and preemption

CASE(a_long_prefill_does_not_hold_up_decoding) {
    World *world = world_with(100, 4, 8);
    const Client *decoding = submit(world, ask(0, 4, 50));
    turns(world, 3);
    const Client *prefilling = submit_at(world, -1, ask(100, 140, 1));
    turns(world, 10);
    assert_int_equal(stats(world).steps_in_flight, 1);
    assert_int_equal(heard(decoding), 13);
    assert_int_equal(prefilling->rows, 10 * 7);
    finish(world);
}

CASE(thirty_requests_finish_with_room_for_two) {
    for (int caching = 0; caching < 2; caching++) {
        EngineConfig config = config_with(16, 8, 16);
        config.prefix_caching = caching;
        World *world = world_new(&config, VOCAB);
        for (int i = 0; i < 30; i++) {
            RequestSpec spec = ask(10 * i, 6, 27);
            spec.logprobs = spec.prompt_logprobs = 1;
            submit(world, spec);
        }
        world_drain(world);
        assert_int_equal(stats(world).generated_tokens, 30 * 27);
        assert_in_range(stats(world).preemptions, 1, 2 * 30);
        assert_in_range(world->rank.rows, 30 * 32, 30 * 32 * 3 / 2);
        assert_int_equal(admissions(world->clients.items[0]), 1);
        finish(world);
    }
}

CASE(one_victim_is_enough_while_its_blocks_are_in_flight) {
    // All four outgrow their four blocks in the same step, with the pool full.
    World *world = world_with(16, 4, 64);
    for (int i = 0; i < 4; i++)
        submit(world, ask(100 * i, 9, 12));
    world_drain(world);
    assert_int_equal(world->sights[SAW_PREEMPTION_IN_FLIGHT], 1);
    for (int i = 0; i < 4; i++)
        assert_int_equal(admissions(world->clients.items[i]), i == 3 ? 2 : 1);
    finish(world);
}

CASE(the_queue_is_served_by_priority_then_arrival) {
    World *world = world_with(16, 1, 64);
    const int priorities[] = {5, INT_MIN, 5, 0, INT_MAX, 0}, order[] = {1, 3, 5, 0, 2, 4};
    for (size_t i = 0; i < COUNT_OF(priorities); i++)
        submit_at(world, priorities[i], ask(0, 3, 3));
    world_drain(world);
    for (size_t i = 1; i < COUNT_OF(order); i++)
        assert_true(world->clients.items[order[i - 1]]->last_step <
                    world->clients.items[order[i]]->first_step);
    finish(world);
}

CASE(a_better_priority_takes_the_slot_of_the_worst_and_latest) {
    World *world = world_with(100, 4, 64);
    const int priorities[] = {2, 2, 1, 0};
    for (int i = 0; i < 4; i++)
        submit_at(world, priorities[i], ask(100 * i, 4, 60));
    turns(world, 3);
    const Client *equal = submit_at(world, 2, ask(500, 4, 4));
    turns(world, 5);
    assert_int_equal(stats(world).preemptions, 0);

    const Client *urgent = submit_at(world, -1, ask(600, 4, 4));
    turns(world, 4);
    assert_int_equal(heard(urgent), 1);
    assert_int_equal(equal->first_step, 0);
    world_drain(world);
    for (int i = 0; i < 4; i++)
        assert_int_equal(admissions(world->clients.items[i]), i == 1 ? 2 : 1);
    finish(world);
}

CASE(a_better_priority_takes_blocks_only_if_that_lets_it_start) {
    World *world = world_with(40, 8, 256);
    submit_at(world, 0, ask(0, 60, 16));
    submit_at(world, 2, ask(100, 30, 16));
    submit_at(world, 2, ask(200, 30, 16));
    turns(world, 2);
    Client *too_large = submit_at(world, 1, ask(300, 120, 1));
    turns(world, 3);
    assert_int_equal(stats(world).preemptions, 0);
    world_release(world, too_large);

    const Client *urgent = submit_at(world, 1, ask(500, 40, 1));
    turns(world, 4);
    assert_int_equal(heard(urgent), 1);
    assert_int_equal(stats(world).preemptions, 1);
    finish(world);
}

CASE(a_burst_of_better_priority_preempts_all_at_once) {
    World *world = world_with(200, 8, 64);
    for (int i = 0; i < 8; i++)
        submit(world, ask(10 * i, 4, 60));
    turns(world, 3);
    for (int i = 0; i < 6; i++)
        submit_at(world, -1, ask(100 + 10 * i, 4, 20));
    turns(world, 4);
    for (int i = 8; i < 14; i++)
        assert_int_equal(heard(world->clients.items[i]), 1);
    assert_int_equal(stats(world).preemptions, 6);
    finish(world);
}

// ---- The prefix cache

CASE(a_prompt_scored_twice_gets_all_its_scores_twice) {
    World *world = world_with(100, 4, 16);
    RequestSpec spec = ask(0, 150, 2);
    spec.prompt_logprobs = 2;
    for (int i = 0; i < 2; i++)
        assert_int_equal(serve(world, spec)->scores_heard, 149);
    assert_int_equal(serve(world, ask(0, 150, 2))->cached_tokens, 148);
    finish(world);
}

CASE(scoring_resumes_where_it_was_preempted) {
    World *world = world_with(100, 1, 16);
    RequestSpec spec = ask(0, 150, 1);
    spec.prompt_logprobs = 0;
    const Client *scored = submit(world, spec);
    turns(world, 3);
    submit_at(world, -1, ask(500, 4, 4));
    world_drain(world);
    assert_int_equal(admissions(scored), 2);
    assert_int_equal(scored->rows, 150);
    finish(world);
}

CASE(requests_that_arrive_together_share_their_prefix) {
    World *world = world_with(100, 8, 256);
    for (int i = 0; i < 5; i++)
        submit(world, ask(0, 41 + i % 3, 2));
    turns(world, 1);
    assert_int_equal(stats(world).generated_tokens, 5);
    assert_int_equal(stats(world).cached_tokens, 4 * 40);
    finish(world);
}

CASE(salts_and_weight_versions_keep_prefixes_apart) {
    World *world = world_with(100, 8, 256);
    const RequestSpec spec = ask(0, 41, 2);
    const int salts[] = {0, 1, 11, 1, 0}, hits[] = {0, 0, 0, 40, 40};
    for (size_t i = 0; i < COUNT_OF(salts); i++) {
        const Client *client = world_submit(world, &spec, salts[i], NO_HALT);
        world_drain(world);
        assert_int_equal(client->cached_tokens, hits[i]);
    }
    engine_forget_prefixes(world->engine);
    assert_int_equal(serve(world, spec)->cached_tokens, 0);
    finish(world);
}

CASE(a_sequence_that_spans_new_weights_offers_nothing_to_the_cache) {
    World *world = world_with(100, 8, 8);
    submit(world, ask(0, 41, 20));
    turns(world, 2); // a part of its prompt is computed
    engine_forget_prefixes(world->engine);
    world_drain(world);
    assert_int_equal(serve(world, ask(0, 41, 2))->cached_tokens, 0);
    assert_int_equal(serve(world, ask(0, 41, 2))->cached_tokens, 40);
    // With only the start of the chain computed anew, its stale rest must not be found either.
    submit(world, ask(100, 41, 2));
    turns(world, 1);
    engine_forget_prefixes(world->engine);
    world_drain(world);
    serve(world, ask(100, 25, 1));
    assert_int_equal(serve(world, ask(100, 41, 2))->cached_tokens, 24);
    finish(world);
}

CASE(the_next_turn_finds_the_last_answer) {
    World *world = world_with(100, 8, 256);
    const Client *first = serve(world, ask(0, 6, 15));
    int32_t conversation[23] = {0, 1, 2, 3, 4, 5};
    for (int i = 0; i < 15; i++)
        conversation[6 + i] = first->samples.items[0].expected.items[i].token;
    RequestSpec spec = ask(0, COUNT_OF(conversation), 1);
    spec.prompt = conversation;
    assert_int_equal(serve(world, spec)->cached_tokens, 20);
    finish(world);
}

CASE(eviction_takes_the_tail_of_the_least_recently_used) {
    World *world = world_with(9, 1, 256);
    serve(world, ask(0, 17, 1));
    serve(world, ask(100, 17, 1));
    serve(world, ask(0, 17, 1));
    serve(world, ask(200, 5, 1)); // takes the one unused block and one more
    assert_int_equal(serve(world, ask(0, 17, 1))->cached_tokens, 16);
    assert_int_equal(serve(world, ask(100, 17, 1))->cached_tokens, 12);
    finish(world);
}

CASE(blocks_that_gave_a_nan_are_not_found_again) {
    World *world = world_with(100, 8, 16);
    world->rank.spoiled_row = 3;
    assert_int_equal(serve(world, ask(0, 41, 5))->samples.items[0].finish, FINISH_NOT_FINITE);
    const Client *again = serve(world, ask(0, 41, 5));
    assert_int_equal(again->cached_tokens, 0);
    assert_int_equal(again->samples.items[0].finish, FINISH_LENGTH);
    finish(world);
}

CASE(samples_share_one_prefill_and_one_set_of_keys) {
    for (int variant = 0; variant < 8; variant++) {
        // The pool holds the prompt once, not twice.
        EngineConfig config = config_with(64, variant & 1 ? 2 : 8, 32);
        config.prefix_caching = variant & 2;
        World *world = world_new(&config, VOCAB);
        RequestSpec spec = ask(0, 161, 3);
        spec.samples = 8;
        spec.prompt_logprobs = variant & 4 ? 1 : LOGPROBS_NONE;
        const Client *client = serve(world, spec);
        assert_int_equal(client->rows, 160 + 8 * 3);
        assert_int_equal(client->cached_tokens, 0);
        assert_int_equal(key_maker_count(world->engine->scheduler.key_maker), 1 + 160 / BLOCK);
        finish(world);
    }
}

CASE(a_blocked_head_is_not_hashed_again) {
    World *world = world_with(60, 4, 256);
    submit(world, ask(0, 80, 40));
    submit(world, ask(500, 40, 40));
    const Client *blocked = submit(world, ask(0, 230, 1));
    turns(world, 1 + BLOCK); // from here on, the two that run hash one block in BLOCK steps each
    const uint64_t keys = key_maker_count(world->engine->scheduler.key_maker);
    turns(world, 32);
    assert_int_equal(blocked->first_step, 0);
    assert_int_equal(key_maker_count(world->engine->scheduler.key_maker), keys + 2 * 32 / BLOCK);
    finish(world);
}

// ---- Recurrent state

static World *hybrid_with(int slots, int rows, int records, int interval) {
    EngineConfig config = config_with(200, slots, rows);
    config.records = records;
    config.snapshot_interval = interval;
    return world_new(&config, VOCAB);
}

CASE(a_short_prompt_holds_one_record_and_one_block) {
    EngineConfig config = config_with(8, 4, 64);
    config.block_size = config.snapshot_interval = 16;
    config.records = 8;
    World *world = world_new(&config, VOCAB);
    submit(world, ask(0, 12, 4));
    while (world_schedule(world) || world->rank.jobs.count > 0) {
        assert_true(stats(world).used_records == 1 && stats(world).used_blocks == 1);
        world_complete(world);
    }
    assert_int_equal(stats(world).snapshots, 0);
    finish(world);
}

// The rank checks that every span's state is that of its own prefix.
CASE(a_first_chunk_of_one_token_starts_from_no_state) {
    World *world = hybrid_with(2, 8, 2, 256);
    submit(world, ask(0, 9, 9));
    serve(world, ask(100, 9, 9));
    assert_int_equal(heard(serve(world, ask(200, 1, 3))), 3);
    finish(world);

    world = hybrid_with(1, 1, 1, 256);
    serve(world, ask(0, 9, 9));
    assert_int_equal(heard(serve(world, ask(100, 9, 3))), 3);
    finish(world);
}

CASE(a_prompt_that_comes_again_resumes_before_its_last_token) {
    World *world = hybrid_with(4, 64, 16, 256);
    static const int lengths[] = {40, 40, 39, 41, 41, 36, 36},
                     cached[] = {0, 36, 36, 36, 40, 0, 32};
    for (size_t i = 0; i < COUNT_OF(lengths); i++)
        assert_int_equal(serve(world, ask(0, lengths[i], 1))->cached_tokens, cached[i]);
    finish(world);
}

// The first `common` tokens count up from 0, and the rest from `text`.
static Client *submit_branch(World *world, int common, int text, int length) {
    int32_t prompt[VOCAB];
    for (int i = 0; i < length; i++)
        prompt[i] = i < common ? i : text + i;
    RequestSpec spec = ask(0, length, 2);
    spec.prompt = prompt;
    return submit(world, spec);
}

CASE(the_second_request_leaves_a_snapshot_where_they_diverge) {
    for (int together = 0; together <= 1; together++) {
        World *world = hybrid_with(8, 256, 32, 256);
        const Client *clients[5];
        for (int i = 0; i < 5; i++) {
            clients[i] = submit_branch(world, 22, 100 * (i + 1), 41);
            if (!together)
                world_drain(world);
        }
        world_drain(world);
        for (int i = 0; i < 5; i++)
            assert_int_equal(clients[i]->cached_tokens, i < 2 ? 0 : 20);
        world_free(world);
    }
}

CASE(long_prompts_and_outputs_leave_snapshots_at_intervals) {
    World *world = hybrid_with(4, 14, 32, 16);
    const Client *first = serve(world, ask(0, 61, 30));
    // Chunks end at 14, 28, 40, 52 and 60. The four last pass an interval, or end the prompt.
    assert_int_equal(serve(world, ask(0, 51, 1))->cached_tokens, 40);
    int32_t conversation[90];
    for (int i = 0; i < 90; i++)
        conversation[i] = i < 61 ? i : first->samples.items[0].expected.items[i - 61].token;
    RequestSpec spec = ask(0, COUNT_OF(conversation), 1);
    spec.prompt = conversation;
    assert_int_equal(serve(world, spec)->cached_tokens, 80);
    finish(world);
}

CASE(samples_share_one_scan_of_their_prompt) {
    for (int variant = 0; variant < 8; variant++) {
        EngineConfig config = config_with(64, variant & 1 ? 2 : 8, 30);
        config.prefix_caching = variant & 2;
        config.records = config.max_slots + 1;
        config.snapshot_interval = 64;
        World *world = world_new(&config, VOCAB);
        RequestSpec spec = ask(0, 161, 3);
        spec.samples = 8;
        spec.prompt_logprobs = variant & 4 ? 1 : LOGPROBS_NONE;
        assert_int_equal(serve(world, spec)->rows, 160 + 8 * 3);
        finish(world);
    }
}

CASE(groups_of_samples_do_not_wait_for_each_other) {
    World *world = hybrid_with(32, 256, 64, 256);
    const Client *groups[8];
    for (int i = 0; i < 8; i++) {
        RequestSpec spec = ask(100 * i, 18, 1);
        spec.samples = 4;
        groups[i] = submit(world, spec);
    }
    world_drain(world);
    assert_int_equal(stats(world).steps, 2);
    for (int i = 0; i < 8; i++)
        assert_int_equal(groups[i]->rows, 16 + 4 * 2);
    world_free(world);
}

CASE(no_more_sequences_run_than_there_are_records) {
    World *world = hybrid_with(8, 64, 3, 4);
    for (int i = 0; i < 8; i++)
        submit(world, ask(100 * i, 10, 20));
    turns(world, 4);
    assert_true(stats(world).running == 3 && stats(world).used_records == 3);
    finish(world);
}

CASE(snapshots_go_with_the_weights_and_with_a_nan) {
    World *world = hybrid_with(4, 16, 16, 16);
    serve(world, ask(0, 41, 2));
    engine_forget_prefixes(world->engine);
    world->rank.spoiled_row = world->rank.rows + 20;
    world->rank.spoils_state = true;
    const Client *spoiled = serve(world, ask(0, 41, 2));
    assert_true(spoiled->cached_tokens == 0 &&
                spoiled->samples.items[0].finish == FINISH_NOT_FINITE);
    assert_int_equal(stats(world).snapshots, 0);
    assert_int_equal(heard(serve(world, ask(0, 41, 2))), 2);
    finish(world);
}

// ---- Routed experts

CASE(routes_come_with_a_cached_prefix) {
    EngineConfig config = config_with(100, 4, 16);
    config.route_bytes = sizeof(Route);
    World *world = world_new(&config, VOCAB);
    RequestSpec spec = ask(0, 41, 5);
    serve(world, spec);
    spec.reports_routes = true;
    assert_int_equal(serve(world, spec)->cached_tokens, 0); // nobody kept the first one's
    const Client *again = serve(world, spec);
    assert_true(again->cached_tokens == 40 && again->samples.items[0].routes_heard == 45);
    spec.first_route = 42;
    expect_refusal(world, spec, "the prompt's 41 tokens", "routed_experts_prompt_start");
    finish(world);

    world = world_with(100, 4, 16);
    expect_refusal(world, spec, "this model has none", "return_routed_experts");
    finish(world);
}

// ---- Results

static void expect_rejection(World *world, Worker__StepResult result, const char *cause) {
    Error err;
    assert_false(engine_complete(world->engine, &result, &err));
    assert_int_equal(err.code, CODE_INTERNAL);
    assert_non_null(strstr(err.message, cause));
}

CASE(a_malformed_result_changes_nothing) {
    World *world = world_with(16, 2, 64);
    expect_rejection(world, (Worker__StepResult){.id = 1}, "none is in flight");
    RequestSpec spec = ask(10, 3, 4);
    spec.logprobs = spec.prompt_logprobs = 2;
    submit(world, spec);
    while (world_schedule(world))
        continue;
    rank_execute(&world->rank);
    const Worker__StepResult good = world->rank.jobs.items[0].result;

    Worker__StepResult bad = good;
    bad.id = 2;
    expect_rejection(world, bad, "the oldest in flight is 1");
    size_t *counts[] = {&bad.n_tokens, &bad.n_logprobs, &bad.n_ranks, &bad.n_top_ids,
                        &bad.n_top_logprobs};
    for (size_t i = 0; i < 2 * COUNT_OF(counts); i++) {
        bad = good;
        *counts[i / 2] += i % 2 ? 1 : -1;
        expect_rejection(world, bad, i / 2 < 3 ? "has 3 picks" : "asked for 6 top tokens");
    }
    bad = good;
    bad.experts.len = 4;
    expect_rejection(world, bad, "0 bytes of routed experts");
    int32_t tokens[][3] = {{11, 13, 0}, {11, -2, 0}, {11, 12, -3}};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        bad = good;
        bad.tokens = tokens[i];
        expect_rejection(world, bad, i < 2 ? "pick 1" : "pick 2");
    }
    finish(world);
}

// ---- Speculation

static World *world_with_drafts(int longest_match, int records) {
    EngineConfig config = config_with(512, 8, 64);
    config.max_length = 1024;
    config.records = records;
    config.snapshot_interval = 1024;
    config.speculation = (SpeculationConfig){4, 2, MIN(longest_match, 1), longest_match};
    return world_new(&config, VOCAB);
}

// It can say only one token, so every n-gram is right.
static RequestSpec ask_for_repeats(int max_tokens) {
    static int32_t only = 7;
    static Worker__Admission sampling;
    RequestSpec spec = ask(10, 3, max_tokens);
    sampling = *spec.sampling;
    sampling.allowed_ids = &only;
    sampling.n_allowed_ids = 1;
    spec.sampling = &sampling;
    return spec;
}

static void right_drafts_save_steps_and_need_no_second_record(void **state) {
    (void)state;
    for (int records = 0; records <= 1; records++) {
        World *world = world_with_drafts(3, records);
        serve(world, ask_for_repeats(200));
        CHECK(engine_stats(world->engine).steps < 50);
        finish(world);
    }
}

static void a_large_batch_has_no_drafts(void **state) {
    (void)state;
    World *world = world_with_drafts(3, 0);
    RequestSpec spec = ask_for_repeats(100);
    spec.samples = 3;
    serve(world, spec);
    CHECK(engine_stats(world->engine).drafts.tokens == 0);
    finish(world);
}

static void wrong_drafts_become_rare_and_steps_overlap_again(void **state) {
    (void)state;
    for (int longest_match = 0; longest_match <= 1; longest_match++) {
        World *world = world_with_drafts(longest_match, 0);
        world->drafts_are_random = true;
        serve(world, ask(10, 3, 1000));
        const uint64_t drafts = engine_stats(world->engine).drafts.tokens;
        CHECK(drafts > 0 && drafts < 20 && world->sights[SAW_OVERLAP] > 960);
        finish(world);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_near_the_cache_size_finishes_or_is_refused),
        cmocka_unit_test(a_request_past_the_context_is_refused),
        cmocka_unit_test(without_max_tokens_a_sample_fills_the_context_or_the_cache),
        cmocka_unit_test(max_tokens_0_ends_every_sample_without_a_token),
        cmocka_unit_test(a_stop_id_on_the_last_token_is_a_stop),
        cmocka_unit_test(a_cancelled_request_frees_its_blocks_within_two_steps),
        cmocka_unit_test(a_long_prefill_does_not_hold_up_decoding),
        cmocka_unit_test(thirty_requests_finish_with_room_for_two),
        cmocka_unit_test(one_victim_is_enough_while_its_blocks_are_in_flight),
        cmocka_unit_test(the_queue_is_served_by_priority_then_arrival),
        cmocka_unit_test(a_better_priority_takes_the_slot_of_the_worst_and_latest),
        cmocka_unit_test(a_better_priority_takes_blocks_only_if_that_lets_it_start),
        cmocka_unit_test(a_burst_of_better_priority_preempts_all_at_once),
        cmocka_unit_test(a_prompt_scored_twice_gets_all_its_scores_twice),
        cmocka_unit_test(scoring_resumes_where_it_was_preempted),
        cmocka_unit_test(requests_that_arrive_together_share_their_prefix),
        cmocka_unit_test(salts_and_weight_versions_keep_prefixes_apart),
        cmocka_unit_test(a_sequence_that_spans_new_weights_offers_nothing_to_the_cache),
        cmocka_unit_test(the_next_turn_finds_the_last_answer),
        cmocka_unit_test(eviction_takes_the_tail_of_the_least_recently_used),
        cmocka_unit_test(blocks_that_gave_a_nan_are_not_found_again),
        cmocka_unit_test(samples_share_one_prefill_and_one_set_of_keys),
        cmocka_unit_test(a_blocked_head_is_not_hashed_again),
        cmocka_unit_test(a_short_prompt_holds_one_record_and_one_block),
        cmocka_unit_test(a_first_chunk_of_one_token_starts_from_no_state),
        cmocka_unit_test(a_prompt_that_comes_again_resumes_before_its_last_token),
        cmocka_unit_test(the_second_request_leaves_a_snapshot_where_they_diverge),
        cmocka_unit_test(long_prompts_and_outputs_leave_snapshots_at_intervals),
        cmocka_unit_test(samples_share_one_scan_of_their_prompt),
        cmocka_unit_test(groups_of_samples_do_not_wait_for_each_other),
        cmocka_unit_test(no_more_sequences_run_than_there_are_records),
        cmocka_unit_test(snapshots_go_with_the_weights_and_with_a_nan),
        cmocka_unit_test(routes_come_with_a_cached_prefix),
        cmocka_unit_test(a_malformed_result_changes_nothing),
        cmocka_unit_test(right_drafts_save_steps_and_need_no_second_record),
        cmocka_unit_test(a_large_batch_has_no_drafts),
        cmocka_unit_test(wrong_drafts_become_rare_and_steps_overlap_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
