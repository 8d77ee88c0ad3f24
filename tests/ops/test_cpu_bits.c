// The CPU back end gives the same bits however the work is batched, threaded or sharded.
#include "tests/ops/plan.h"
#include "tests/ops/random.h"
#include "tests/ops/ranks.h"
#include "tests/ops/transcript.h"

// Nothing here divides evenly. The first model has SmolLM2's heads; the third has too few leaves
// to give each rank some of the MLP.
static const Shape shapes[] = {
    {DTYPE_BF16, 70, 150, 75, {9, 3, 3, 0, 8}, .layers = 2, .mlp_leaf = 16},
    {DTYPE_F32, 41, 100, 120, {7, 1, 7, 0, 6}, true, true, .window = 100, .layers = 2, 24},
    {DTYPE_F16, 33, 70, 40, {4, 4, 1, 0, 34}, .biases = true, .layers = 2},
    {DTYPE_BF16, 30, 40, 40, {4, 2, 2, 0, 24, 8}, true, .window = 270, .kv_type = KV_E4M3},
    {DTYPE_BF16, 30, 40, 40, {3, 1, 3, 0, 48, 40, true}, true, true, .kv_type = KV_NVFP4},
    {DTYPE_F32, 30, 40, 40, {2, 2, 1, 0, 6}, true, .kv_type = KV_E5M2, .calibrated = 0.003F},
    {DTYPE_F16, 30, 40, 40, {2, 1, 2, 0, 16, 16}, true, .kv_type = KV_INT8},
};

enum { SHAPES = COUNT_OF(shapes) };

static const Schedule whole_prompts = {{290, 37, 2}, 256};

static float *record(const Shape *shape, const Schedule *schedule, int threads, const char *isa,
                     const Collective *collective) {
    Toy *toy = toy_open(rig_cpu(threads, isa), shape, collective);
    float *transcript = transcript_record(toy, schedule);
    toy_close(toy);
    return transcript;
}

static float *baselines[SHAPES];

static int record_baselines(void **state) {
    (void)state;
    for (int i = 0; i < SHAPES; i++)
        baselines[i] = record(&shapes[i], &whole_prompts, 1, NULL, NULL);
    return 0;
}

static int free_baselines(void **state) {
    (void)state;
    for (int i = 0; i < SHAPES; i++)
        free(baselines[i]);
    return 0;
}

static Schedule shuffled(uint64_t seed, int max_chunk) {
    Schedule schedule = whole_prompts;
    schedule.seed = seed;
    schedule.max_chunk = max_chunk;
    return schedule;
}

static void expect_baselines(Schedule schedule, int block_size, int threads, const char *isa,
                             const char *what) {
    for (int i = 0; i < SHAPES; i++) {
        Shape shape = shapes[i];
        shape.block_size = block_size;
        transcript_expect_same(record(&shape, &schedule, threads, isa, NULL), baselines[i], &shape,
                               &schedule, what);
    }
}

static void test_decode_equals_prefill(void **state) {
    (void)state;
    expect_baselines(shuffled(0, 1), 16, 1, NULL, "decoding alone");
    expect_baselines(shuffled(1, 1), 16, 1, NULL, "decoding together");
}

static void test_any_chunks_and_blocks(void **state) {
    (void)state;
    for (int seed = 1; seed <= 5; seed++)
        expect_baselines(shuffled(seed, seed * seed * seed + 2), 8 << seed, 1, NULL,
                         "other chunks");
}

static void test_any_thread_count(void **state) {
    (void)state;
    expect_baselines(shuffled(6, 3), 16, 2, NULL, "2 threads");
    expect_baselines(shuffled(7, 200), 16, 3, NULL, "3 threads");
    expect_baselines(shuffled(8, 30), 16, 17, NULL, "17 threads");
}

static void test_avx2_equals_the_best(void **state) {
    (void)state;
    expect_baselines(shuffled(9, 40), 16, 2, "avx2", "AVX2");
}

static void test_portable_equals_the_best(void **state) {
    (void)state;
    expect_baselines(shuffled(10, 40), 16, 2, "portable", "the portable code");
}

typedef struct {
    const Shape *shape;
    Schedule schedule;
    float *transcripts[MAX_TEST_RANKS];
} Sharded;

static void record_rank(const Collective *collective, void *context) {
    Sharded *run = context;
    const int rank = collective->rank; // ranks need not be alike
    run->transcripts[rank] =
        record(run->shape, &run->schedule, 1 + rank % 2, rank == 2 ? "portable" : NULL, collective);
}

static void test_any_rank_count(void **state) {
    (void)state;
    static const int rank_counts[] = {2, 3, 4, 7};
    for (int i = 0; i < SHAPES; i++) {
        for (size_t c = 0; c < COUNT_OF(rank_counts); c++) {
            const int ranks = rank_counts[c];
            if (ranks > shapes[i].heads.query)
                continue;
            Sharded run = {&shapes[i], ranks == 2 ? whole_prompts : shuffled(ranks, 90)};
            ranks_run(ranks, record_rank, &run);
            for (int rank = 0; rank < ranks; rank++)
                transcript_expect_same(run.transcripts[rank], baselines[i], &shapes[i],
                                       &run.schedule, "several ranks");
        }
    }
}

static void begin_rows(Toy *toy, Plan **plan, int rows) {
    *plan = plan_new(&toy->rig->limits, toy->block_count);
    plan_span(*plan, 0, rows);
    toy->rig->ops->begin_step(toy->rig->backend, plan_batch(*plan));
}

static void finish(Toy *toy, Plan *plan) {
    rig_end_step(toy->rig);
    plan_free(plan);
    toy_close(toy);
}

static void fill_matrix(const Toy *toy, const Matrix *matrix, float value) {
    float *row = NEW_ARRAY(float, matrix->cols);
    for (int i = 0; i < matrix->cols; i++)
        row[i] = value;
    Error err;
    const Patch patch = {0, matrix->rows, 0, matrix->cols, row, DTYPE_F32};
    assert_true(toy->rig->ops->write_patch(toy->rig->backend, matrix, &patch, &err));
    free(row);
}

enum { LEAVES = 2048 };

// The first leaf, the last, and all between; then their sum.
static const float leaf_cases[][4] = {
    {8e6F, 8e6F, 8e6F, 8e6F * LEAVES},
    {-8e6F, -8e6F, -8e6F, -8e6F * LEAVES},
    {1e6F, -1e6F, 0x1p-28F, (LEAVES - 2) * 0x1p-28F},
    {NAN, 1, 1, NAN},
    {1, INFINITY, 1, NAN},
    {INFINITY, -INFINITY, 0, NAN},
    {1e7F, -1e7F, 0, NAN},
    {-0x1p23F, 0, 0, NAN},
    {1e30F, 1e30F, 1e30F, NAN},
    {1, 2, 3, 3 + 3 * (LEAVES - 2)}, // the faults of its neighbours leave a row alone
};

enum { LEAF_CASES = COUNT_OF(leaf_cases), LEAF_OUTPUTS = 3 };

static void add_leaves(const Collective *collective, void *context) {
    float(*sums)[LEAF_CASES * LEAF_OUTPUTS] = context;
    const Shape shape = {DTYPE_F32, LEAF_OUTPUTS, LEAVES, 64, {4, 4, 1, 0, 2}, .mlp_leaf = 1};
    Toy *toy = toy_open(rig_cpu(1, NULL), &shape, collective);
    const ProjectAddOp *op = &toy->layers[0].mlp_output;
    const int cols = op->linear.matrix.cols, first = collective->rank * LEAVES / collective->ranks;
    fill_matrix(toy, &op->linear.matrix, 1);
    float *input = (float *)op->input;
    for (int row = 0; row < LEAF_CASES; row++)
        for (int leaf = first; leaf < first + cols; leaf++)
            *input++ = leaf_cases[row][leaf == 0 ? 0 : leaf == LEAVES - 1 ? 1 : 2];
    rig_fill(toy->rig, op->residual, 0, sizeof *sums);
    Plan *plan;
    begin_rows(toy, &plan, LEAF_CASES);
    toy->rig->ops->project_add(toy->rig->backend, op);
    memcpy(sums[collective->rank], op->residual, sizeof *sums);
    finish(toy, plan);
}

static void test_leaves_are_exact_or_nan(void **state) {
    (void)state;
    for (int ranks = 1; ranks <= 4; ranks++) {
        float sums[MAX_TEST_RANKS][LEAF_CASES * LEAF_OUTPUTS];
        ranks_run(ranks, add_leaves, sums);
        for (int i = 0; i < ranks * LEAF_CASES * LEAF_OUTPUTS; i++) {
            const int at = i / ranks, row = at / LEAF_OUTPUTS;
            const float actual = sums[i % ranks][at], expected = leaf_cases[row][3];
            if (isnan(expected) ? !isnan(actual) : actual != expected)
                test_fail("case %d on %d ranks gave %a, not %a", row, ranks, actual, expected);
        }
    }
}

// The exact sum lies just under a tie. Rounded to a double first, it would go the other way.
static void test_the_portable_multiply_add_rounds_once(void **state) {
    (void)state;
    const float odd = 1 + 0x1p-23F;
    Toy *toy =
        toy_open(rig_cpu(1, "portable"), &(Shape){DTYPE_F32, 1, 2, 1, {1, 1, 1, 0, 2}}, NULL);
    const ProjectAddOp *op = &toy->layers[0].mlp_output;
    fill_matrix(toy, &op->linear.matrix, odd);
    rig_put(toy->rig, (void *)op->input, DTYPE_F32, (float[]){1, 0x1p-24F - 0x1p-47F}, 2);
    op->residual[0] = 0;
    Plan *plan;
    begin_rows(toy, &plan, 1);
    toy->rig->ops->project_add(toy->rig->backend, op);
    assert_true(op->residual[0] == odd);
    finish(toy, plan);
}

static void embed_negative_zeros(const Collective *collective, void *context) {
    Toy *toy = toy_open(rig_cpu(1, NULL), &shapes[0], collective);
    fill_matrix(toy, &toy->embed.table, -0.0F);
    Plan *plan;
    begin_rows(toy, &plan, 1);
    toy->rig->ops->embed(toy->rig->backend, &toy->embed);
    if (collective->rank == 0)
        memcpy(context, toy->embed.residual, sizeof(float));
    finish(toy, plan);
}

static void test_negative_zero_embeds_alike(void **state) {
    (void)state;
    uint32_t alone = 1, sharded = 2;
    ranks_run(1, embed_negative_zeros, &alone);
    ranks_run(2, embed_negative_zeros, &sharded);
    assert_int_equal(alone, sharded);
}

// Decoding would never show a row the tokens after it, so prefill must not either.
static void test_a_broken_token_spares_the_rows_before_it(void **state) {
    (void)state;
    enum { ROWS = 20, BROKEN = 13 };
    Toy *toy = toy_open(rig_cpu(1, NULL), &shapes[2], NULL);
    const Layer *layer = toy->layers;
    const int hidden = toy->shape.hidden, width = layer->attention_input.query.matrix.rows;
    for (int i = 0; i < ROWS * hidden; i++)
        toy->embed.residual[i] = i == BROKEN * hidden ? 1e30F : random_value(1, i);
    Plan *plan;
    begin_rows(toy, &plan, ROWS);
    toy->rig->ops->attention_input(toy->rig->backend, &layer->attention_input);
    toy->rig->ops->attention(toy->rig->backend, &layer->attention);
    for (int i = 0; i < ROWS * width; i++)
        assert_int_equal(isnan(((const float *)layer->attention.output)[i]) != 0,
                         i >= BROKEN * width);
    finish(toy, plan);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_decode_equals_prefill),
        cmocka_unit_test(test_any_chunks_and_blocks),
        cmocka_unit_test(test_any_thread_count),
        cmocka_unit_test(test_avx2_equals_the_best),
        cmocka_unit_test(test_portable_equals_the_best),
        cmocka_unit_test(test_any_rank_count),
        cmocka_unit_test(test_leaves_are_exact_or_nan),
        cmocka_unit_test(test_the_portable_multiply_add_rounds_once),
        cmocka_unit_test(test_negative_zero_embeds_alike),
        cmocka_unit_test(test_a_broken_token_spares_the_rows_before_it),
    };
    return cmocka_run_group_tests(tests, record_baselines, free_baselines);
}
