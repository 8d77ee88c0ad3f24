// How the ranks' memory is divided between KV blocks and records of recurrent state.
#include "common/capacity.h"
#include "tests/unit/unit.h"

#define KIB ((size_t)1024)

// A rank with about Nemotron-3-Nano's sizes, where a record weighs as much as 8,192 tokens.
static RankRoom hybrid(size_t cache) {
    return (RankRoom){96 * KIB, 48 * MIB, cache, cache};
}

enum { BLOCK = 16, CONTEXT = 262144 };

static Capacity sizes;
static Error err;

static bool plan(CacheNeeds needs, RankRoom first, RankRoom second) {
    needs.ranks = (RankRoom[]){first, second};
    needs.rank_count = 2;
    needs.block_size = BLOCK;
    needs.max_length = CONTEXT;
    needs.max_slots = needs.chosen_slots ?: 1024;
    needs.has_state = needs.prefix_caching = true;
    return capacity_plan(&sizes, &needs, &err);
}

static bool plan_alike(CacheNeeds needs, size_t cache) {
    return plan(needs, hybrid(cache), hybrid(cache));
}

static void both_pools_fill_any_memory_and_never_pass_it(void **state) {
    (void)state;
    for (size_t cache = 49 * MIB; cache < 200 * GIB; cache += cache / 3) {
        const RankRoom rank = hybrid(cache);
        assert_ok(plan_alike((CacheNeeds){0}, cache), &err);
        const size_t taken = sizes.blocks * rank.block_bytes + sizes.records * rank.record_bytes;
        CHECK(taken <= cache && taken + rank.block_bytes > cache);
        CHECK(sizes.blocks > 0 && sizes.max_slots > 0 && sizes.max_slots <= sizes.records);
        CHECK(cache < 4 * GIB || sizes.blocks * BLOCK >= CONTEXT);
        CHECK(cache < GIB || sizes.max_slots < sizes.records);
    }
}

static void the_flags_come_first(void **state) {
    (void)state;
    assert_ok(plan_alike((CacheNeeds){0}, 8 * GIB), &err);
    CHECK(sizes.records == 121 && sizes.max_slots == 97);
    assert_ok(plan_alike((CacheNeeds){.chosen_slots = 128}, 8 * GIB), &err);
    CHECK(sizes.records == 128 && sizes.max_slots == 128);
    assert_ok(plan_alike((CacheNeeds){.chosen_slots = 256}, 8 * GIB), &err);
    CHECK(sizes.records == 138 && sizes.max_slots == 138); // what a whole context leaves
    assert_ok(plan_alike((CacheNeeds){.chosen_slots = 4}, 8 * GIB), &err);
    CHECK(sizes.records == 68 && sizes.max_slots == 4);
    assert_ok(plan_alike((CacheNeeds){.chosen_records = 160, .chosen_blocks = 7}, 8 * GIB), &err);
    CHECK(sizes.records == 160 && sizes.blocks == 7);
}

static void a_rank_may_have_no_part_of_a_pool(void **state) {
    (void)state;
    RankRoom stateless = hybrid(GIB), keyless = hybrid(GIB);
    stateless.record_bytes = keyless.block_bytes = 0;
    assert_ok(plan((CacheNeeds){0}, stateless, keyless), &err);
    CHECK(sizes.records == 21 && (size_t)sizes.blocks == GIB / stateless.block_bytes);
    assert_ok(plan((CacheNeeds){.chosen_bytes = GIB}, keyless, keyless), &err);
    CHECK(sizes.blocks == sizes.max_slots * (CONTEXT / BLOCK));
}

static void too_little_memory_is_refused(void **state) {
    (void)state;
    assert_refused(plan((CacheNeeds){0}, hybrid(GIB), hybrid(48 * MIB)), &err,
                   CODE_RESOURCE_EXHAUSTED, "rank 1 has 48.0 MiB for its cache");
    assert_refused(plan_alike((CacheNeeds){.chosen_records = 22}, GIB), &err,
                   CODE_RESOURCE_EXHAUSTED, "lower --num-state-records");
    assert_refused(plan_alike((CacheNeeds){.chosen_records = 21, .chosen_blocks = 1000}, GIB), &err,
                   CODE_RESOURCE_EXHAUSTED, "with its recurrent state, is too large");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(both_pools_fill_any_memory_and_never_pass_it),
        cmocka_unit_test(the_flags_come_first),
        cmocka_unit_test(a_rank_may_have_no_part_of_a_pool),
        cmocka_unit_test(too_little_memory_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
