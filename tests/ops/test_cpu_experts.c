// The CPU's mixtures of experts: right, and the same bits however they are batched or shared.
#include "tests/ops/mixture.h"
#include "tests/ops/ranks.h"

// As the families have them, but small. Nothing divides evenly.
static const Blend blends[] = {
    {DTYPE_BF16, 70, 8, 2, 100, 0, 16, .renormalizes = true},
    {DTYPE_F32, 41, 20, 3, 50, 0, 24, .ties = true},
    {DTYPE_F16, 64, 24, 6, 58, 116, 8, .ungated = true, .scoring = SCORES_SIGMOID,
     .renormalizes = true, .groups = 6, .top_groups = 3},
    {DTYPE_BF16, 48, 512, 10, 16, 40, 16, .shared_gate = true, .renormalizes = true},
    {DTYPE_F32, 33, 3, 3, 1856, 0, 64, .ungated = true, .scoring = SCORES_SIGMOID},
    {DTYPE_F32, 50, 0, 0, 0, 130, 32, .ungated = true},
    {DTYPE_BF16, 96, 5, 2, 160, 96, 32, .format = "Q4_K", .down_format = "Q6_K",
     .shared_format = "16-bit"},
    {DTYPE_BF16, 130, 5, 2, 200, 72, 64, .format = "fp8-block", .shared_format = "awq"},
    {DTYPE_F16, 64, 4, 2, 120, 0, 24, .format = "int8"}, // the leaves cut bricks
    {DTYPE_BF16, 70, 40, 22, 50, 60, 16, .ungated = true, .bottleneck = 48},
    {DTYPE_F32, 96, 5, 2, 96, 64, 32, .format = "nvfp4", .bottleneck = 32},
    {DTYPE_BF16, 96, 5, 2, 96, 64, 32, .format = "nvfp4", .bottleneck = 32},
};

typedef struct {
    Blend blend;
    int first, rows, chunk;
    int threads;
    const char *isa;
    float *outs[MAX_TEST_RANKS];
    uint16_t *chosen[MAX_TEST_RANKS];
} Trial;

static void run_rank(const Collective *collective, void *context) {
    Trial *trial = context;
    Blend blend = trial->blend;
    blend.max_rows = trial->chunk ?: trial->rows;
    Blender *blender = blender_open(rig_cpu(trial->threads ?: 1, trial->isa), &blend, collective);
    const int rank = collective ? collective->rank : 0;
    float *out = trial->outs[rank] = NEW_ARRAY(float, (size_t)trial->rows *blend.hidden);
    uint16_t *chosen = trial->chosen[rank] =
        NEW_ARRAY(uint16_t, (size_t)trial->rows * blend.per_token + 1);
    for (int row = 0; row < trial->rows; row += blend.max_rows)
        blender_step(blender, trial->first + row, MIN(blend.max_rows, trial->rows - row),
                     out + (size_t)row * blend.hidden, chosen + (size_t)row * blend.per_token);
    blender_close(blender);
}

static void free_trial(Trial *trial) {
    for (int rank = 0; rank < MAX_TEST_RANKS; rank++) {
        free(trial->outs[rank]);
        free(trial->chosen[rank]);
    }
}

// One of the rows is the poisoned one.
static void expect_reference(const Blend *blend, int rows) {
    Trial trial = {*blend, POISONED_ROW - rows / 2, rows, .threads = 2};
    run_rank(NULL, &trial);
    const bool rounds = blend->format && blend->type != DTYPE_F32;
    const double roundings = blend->bottleneck ? 4 : 2; // of a product's input to 8 bits
    blend_check(blend, trial.first, rows, trial.outs[0], trial.chosen[0], 1e-5,
                rounds ? 0.04 * sqrt(roundings / 2) : 1e-5);
    free_trial(&trial);
}

static void test_each_kind_matches_the_reference(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(blends); i++)
        expect_reference(&blends[i], 40);
}

static void test_each_encoding_matches_the_reference(void **state) {
    (void)state;
    for (int i = 0; i < 2 * FORMAT_COUNT; i++)
        expect_reference(&(Blend){i % 2 ? DTYPE_BF16 : DTYPE_F32, 160, 3, 2, 144, 0, 64,
                                  .format = FORMATS[i / 2].name},
                         15);
}

static void test_experts_with_more_rows_than_a_wave_or_a_round(void **state) {
    (void)state;
    expect_reference(
        &(Blend){DTYPE_F32, 24, 7, 2, 20, 12, 8, .scoring = SCORES_SIGMOID, .crowded = true}, 1100);
    expect_reference(&(Blend){DTYPE_F32, 24, 3, 2, 20, 12, 8, .bottleneck = 16}, 1100);
    expect_reference(&blends[5], 400);
}

static void expect_same_bits(Trial variation, int ranks) {
    enum { ROWS = 50 };
    for (size_t i = 0; i < COUNT_OF(blends); i++) {
        Trial plain = {blends[i], POISONED_ROW - 7, ROWS};
        Trial other = {blends[i],       plain.first,       ROWS,
                       variation.chunk, variation.threads, variation.isa};
        other.blend.dealt = variation.blend.dealt;
        if (ranks > 1)
            ranks_run(ranks, run_rank, &other);
        else
            run_rank(NULL, &other);
        run_rank(NULL, &plain);
        for (int rank = 0; rank < ranks; rank++) {
            for (int k = 0; k < ROWS * blends[i].hidden; k++) {
                const float a = plain.outs[0][k], b = other.outs[rank][k];
                if (isnan(a) ? !isnan(b) : bits_of_float(a) != bits_of_float(b))
                    test_fail("blend %zu, rank %d of %d, value %d: %a, not %a", i, rank, ranks, k,
                              b, a);
            }
            assert_memory_equal(plain.chosen[0], other.chosen[rank],
                                sizeof(uint16_t) * ROWS * blends[i].per_token);
        }
        free_trial(&plain);
        free_trial(&other);
    }
}

static void test_batches_and_threads_change_no_bit(void **state) {
    (void)state;
    expect_same_bits((Trial){.chunk = 1}, 1);
    expect_same_bits((Trial){.chunk = 13, .threads = 3}, 1);
}

static void test_slices_change_no_bit(void **state) {
    (void)state;
    expect_same_bits((Trial){0}, 2);
    expect_same_bits((Trial){.chunk = 30}, 7);
}

static void test_dealing_changes_no_bit(void **state) {
    (void)state;
    expect_same_bits((Trial){.blend.dealt = true}, 3);
    expect_same_bits((Trial){.blend.dealt = true}, 6);
}

static void test_avx2_changes_no_bit(void **state) {
    (void)state;
    expect_same_bits((Trial){.isa = "avx2"}, 1);
}

static void test_portable_code_changes_no_bit(void **state) {
    (void)state;
    expect_same_bits((Trial){.isa = "portable"}, 1);
}

static void test_too_many_experts_are_refused(void **state) {
    (void)state;
    const Mixture mixtures[] = {{1, MAX_EXPERTS + 1, 2, 8}, {1, 64, 33, 8}, {1, 4, 5, 8}};
    for (size_t i = 0; i < COUNT_OF(mixtures); i++) {
        Backend *backend = rig_cpu(1, NULL);
        const Limits limits = {.block_size = 16, .heads.size = 2, .mixture = mixtures[i]};
        Error err;
        assert_false(backend->ops->configure(backend, &limits, &err));
        assert_non_null(strstr(err.message, "experts at most"));
        backend->ops->close(backend);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_kind_matches_the_reference),
        cmocka_unit_test(test_each_encoding_matches_the_reference),
        cmocka_unit_test(test_experts_with_more_rows_than_a_wave_or_a_round),
        cmocka_unit_test(test_batches_and_threads_change_no_bit),
        cmocka_unit_test(test_slices_change_no_bit),
        cmocka_unit_test(test_dealing_changes_no_bit),
        cmocka_unit_test(test_avx2_changes_no_bit),
        cmocka_unit_test(test_portable_code_changes_no_bit),
        cmocka_unit_test(test_too_many_experts_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
