// Shard plans, for many shapes and every rank count.
#include "tests/ops/random.h"
#include "tests/unit/unit.h"
#include "worker/layers/shard.h"

static void check_heads(const Shard *shard, const ModelConfig *config) {
    const Heads *heads = &shard->heads;
    CHECK(heads->query == shard->query_heads.count && heads->kv == shard->kv_heads.count);
    CHECK(heads->size == config->head_size);
    // Each query head reads the KV head that it reads in the whole model, and none is held in vain.
    const int group = config->heads / config->kv_heads;
    for (int head = 0; head < heads->query; head++)
        CHECK(shard->kv_heads.first + (head + heads->offset) / heads->group ==
              (shard->query_heads.first + head) / group);
    CHECK(heads->offset < heads->group);
    CHECK((heads->query - 1 + heads->offset) / heads->group == heads->kv - 1);
}

static void check_plan(const ModelConfig *config, int ranks) {
    Error err;
    Shard whole, first, shard;
    assert_ok(shard_plan(&whole, config, 0, 1, false, &err), &err);
    assert_ok(shard_plan(&first, config, 0, ranks, false, &err), &err);
    int heads = 0, columns = 0, ids = 0;
    for (int rank = 0; rank < ranks; rank++) {
        assert_ok(shard_plan(&shard, config, rank, ranks, false, &err), &err);
        check_heads(&shard, config);
        CHECK(shard.query_heads.first == heads && shard.query_heads.count > 0);
        CHECK(shard.query_heads.count <= CEIL_DIV(config->heads, ranks));
        CHECK(shard.intermediate.first == columns && shard.intermediate.count > 0);
        CHECK(shard.mlp_leaf == whole.mlp_leaf && columns % shard.mlp_leaf == 0);
        CHECK(shard.vocab.first == ids && shard.vocab.count >= 0);
        CHECK(shard.vocab_shard == first.vocab_shard && shard.vocab_shard % 16 == 0);
        CHECK(shard.vocab.count <= shard.vocab_shard);
        CHECK(shard.vocab.count == 0 || ids == rank * shard.vocab_shard);
        heads += shard.query_heads.count;
        columns += shard.intermediate.count;
        ids += shard.vocab.count;
    }
    CHECK(heads == config->heads && columns == config->intermediate && ids == config->vocab);
}

static void shards_tile_the_model_with_the_same_leaves_for_any_rank_count(void **state) {
    (void)state;
    for (int seed = 0; seed < 1000; seed++) {
        const int scale = 1 << random_below(seed, 0, 20);
        ModelConfig config = {.kv_heads = 1 + random_below(seed, 1, 8), .head_size = 64};
        config.heads = config.kv_heads * (1 + random_below(seed, 2, 8));
        config.intermediate = config.heads + random_below(seed, 3, scale);
        config.vocab = 1 + random_below(seed, 4, scale);
        for (int ranks = 1; ranks <= config.heads; ranks++)
            check_plan(&config, ranks);
    }
}

static void experts_and_groups_are_held_once(void **state) {
    (void)state;
    for (int seed = 0; seed < 1000; seed++) {
        const ModelConfig config = {
            .heads = 8,
            .kv_heads = 1,
            .mixture = {1, 1 + random_below(seed, 0, 20), 1, 1 + random_below(seed, 1, 3000),
                        random_below(seed, 2, 300)},
            .recurrence = {1, 1 + random_below(seed, 3, 16)},
        };
        const int ranks = 1 + random_below(seed, 4, 8);
        const bool deals = seed % 2;
        Shard whole, shard;
        Error err;
        assert_ok(shard_plan(&whole, &config, 0, 1, false, &err), &err);
        int routed = 0, shared = 0, groups = 0;
        for (int rank = 0; rank < ranks; rank++) {
            assert_ok(shard_plan(&shard, &config, rank, ranks, deals, &err), &err);
            CHECK(shard.routed.leaf == whole.routed.leaf && shard.shared.leaf == whole.shared.leaf);
            CHECK(shard.routed.own.count == 0 || shard.routed.own.first % shard.routed.leaf == 0);
            CHECK(routed == (deals ? shard.experts.first * config.mixture.width
                                   : shard.routed.own.first * config.mixture.experts));
            CHECK(shard.shared.own.first == shared && shard.groups.first == groups);
            routed += shard.experts.count * shard.routed.own.count;
            shared += shard.shared.own.count;
            groups += shard.groups.count;
        }
        CHECK(routed == config.mixture.experts * config.mixture.width);
        CHECK(shared == config.mixture.shared_width && groups == config.recurrence.groups);
    }
}

static void more_ranks_than_heads_or_columns_are_refused(void **state) {
    (void)state;
    ModelConfig config = {.heads = 9, .kv_heads = 3, .intermediate = 1536, .vocab = 100};
    Shard shard;
    Error err;
    assert_refused(shard_plan(&shard, &config, 0, 10, false, &err), &err, CODE_INVALID_ARGUMENT,
                   "9 query heads");
    config.intermediate = 4;
    assert_refused(shard_plan(&shard, &config, 0, 5, false, &err), &err, CODE_INVALID_ARGUMENT,
                   "an MLP of 4");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shards_tile_the_model_with_the_same_leaves_for_any_rank_count),
        cmocka_unit_test(experts_and_groups_are_held_once),
        cmocka_unit_test(more_ranks_than_heads_or_columns_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
