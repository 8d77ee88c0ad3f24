// Holds each CUDA operation against the CPU's, on the same inputs. With EMULATED, CUDA is played by
// the processor, and only small shapes run.
#include <unistd.h>

#include "tests/ops/probe.h"
#include "tests/ops/random.h"
#include "tests/ops/sampler_cases.h"
#include "tests/ops/transcript.h"

#ifdef EMULATED
enum { REAL_GPU = false };
#else
enum { REAL_GPU = true };
#endif

static const CudaOptions GRAPHS = {0}, EAGER = {.eager = true},
                         DETERMINISTIC = {.deterministic = true};

// In units of the 16-bit type's rounding error. The CPU keeps activations in float32; CUDA rounds
// the normalized residual, the outputs and the weights of attention.
static const Bound bounds[OP_COUNT] = {
    [OP_EMBED] = {0, 0},
    [OP_ATTENTION_INPUT] = {6, 1.5},
    [OP_ATTENTION] = {24, 4}, // the errors of the keys pass through an exponential
    [OP_ATTENTION_OUTPUT] = {2, 1},
    [OP_GATED_INPUT] = {24, 4}, // a product: one factor's error grows with the other factor
    [OP_MLP_OUTPUT] = {2, 1},
    [OP_HEAD] = {5, 1.5},
};

// Correct rounding alone puts a rare row past those bounds.
//
// One rounding has a deviation of 0.42 units. A key is rounded three times here and once on the
// CPU, which makes 0.84. So a score is off by 0.84 t, where t is the root of the sum of its squared
// terms, and a key that leads its row passes that on as the output's relative error. Mostly t is
// near 1. Where outliers of a query and a key meet, it reaches 12 and that key does lead: three
// deviations are then 30 units, and three times that in the worst element. Such rows are few: about
// 1 in 7,000 is past 4.
//
// A gate near 0 is off by 0.5 units, which silu halves and an `up` of 12 multiplies. It adds
// nothing to the row's length, which for 32 columns can be as little as 2. Three deviations are
// then 4.5 units, on top of the other columns' 1.
static const Bound rare_bounds[OP_COUNT] = {[OP_ATTENTION] = {90, 30}, [OP_GATED_INPUT] = {24, 6}};
enum { ROWS_PER_RARE_ROW = 200 }; // so a smaller step has none

static double rounding_error(DType type) {
    return type == DTYPE_BF16 ? 0x1p-8 : 0x1p-11;
}

static Backend *open_gpu(const CudaOptions *options) {
    Error err;
    if (cuda_device_count(&err) == 0)
        test_skip(err.message);
    Backend *backend = cuda_open(options, &err);
    if (!backend)
        test_fail("%s", err.message);
    return backend;
}

static Backend *open_cpu(void) {
    return rig_cpu(REAL_GPU ? MIN((int)sysconf(_SC_NPROCESSORS_ONLN), 16) : 1, NULL);
}

// One model on both back ends.
typedef struct {
    Toy *gpu, *cpu;
    Plan *plan;
} Pair;

static Pair open_probes(const Shape *shape, const CudaOptions *options) {
    Pair pair = {probe_open(open_gpu(options), shape)};
    pair.cpu = probe_open(open_cpu(), shape);
    pair.plan = plan_new(&pair.gpu->rig->limits, pair.gpu->block_count);
    return pair;
}

static void close_pair(Pair *pair) {
    plan_free(pair->plan);
    toy_close(pair->gpu);
    toy_close(pair->cpu);
}

static bool is_within(const float *actual, const float *expected, size_t width, Bound bound,
                      double unit) {
    double squares = 0, error_squares = 0;
    for (size_t i = 0; i < width; i++) {
        const double error = (double)actual[i] - expected[i];
        squares += (double)expected[i] * expected[i];
        error_squares += error * error;
    }
    const double size = sqrt(squares / (double)width);
    bool within = sqrt(error_squares / squares) <= bound.row * unit;
    for (size_t i = 0; i < width && within; i++)
        within =
            fabsf(actual[i] - expected[i]) <= bound.element * unit * (fabsf(expected[i]) + size);
    return within;
}

// Replaces the few rows that meet only the rare bound with what was expected of them.
static void excuse_rare_rows(const Shape *shape, Op op, int rows, float *actual,
                             const float *expected) {
    const size_t width = probe_width(shape, op);
    const double unit = rounding_error(shape->type);
    int excuses = rows / ROWS_PER_RARE_ROW;
    for (int row = 0; row < rows && excuses > 0; row++, actual += width, expected += width) {
        if (!is_within(actual, expected, width, bounds[op], unit) &&
            is_within(actual, expected, width, rare_bounds[op], unit)) {
            memcpy(actual, expected, width * sizeof *actual);
            excuses--;
        }
    }
}

static void compare(const Pair *pair, const Batch *batch) {
    const Shape *shape = &pair->gpu->shape;
    const Observation actual = probe_step(pair->gpu, batch);
    const Observation expected = probe_step(pair->cpu, batch);
    for (Op op = 0; op < OP_COUNT; op++)
        if (rare_bounds[op].row > 0)
            excuse_rare_rows(shape, op, batch->row_count, actual.outputs[op], expected.outputs[op]);
    probe_compare(shape, batch, actual, expected, bounds, rounding_error(shape->type));
}

static void compare_script(const Shape *shape, const CudaOptions *options, const Lengths *script,
                           size_t steps) {
    Pair pair = open_probes(shape, options);
    for (size_t i = 0; i < steps; i++)
        compare(&pair, probe_plan(pair.plan, script[i]));
    close_pair(&pair);
}

static Shape small_shape(DType type, Heads heads) {
    return (Shape){type, .hidden = 72, .mlp = 104, .vocab = 90, .heads = heads};
}

static void test_head_shapes(void **state) {
    (void)state;
    // The last four have partial groups, as a rank's shard can.
    static const Heads heads[] = {
        {2, 2, 1, 0, 64},  {6, 2, 3, 0, 64},  {4, 1, 4, 0, 128},  {7, 1, 7, 0, 64},
        {8, 1, 8, 0, 128}, {2, 1, 2, 0, 256}, {18, 1, 18, 0, 64}, {5, 3, 3, 2, 64},
        {3, 2, 4, 3, 128}, {2, 1, 7, 4, 64},  {3, 2, 8, 6, 256},
    };
    static const Lengths script[] = {{19, 1, 4}, {1, 1, 1}, {1, 15, 2}};
    for (size_t i = 0; i < COUNT_OF(heads); i++) {
        // A GPU runs every mix of the options. The emulator has time for one each.
        for (size_t mix = i; mix < i + (REAL_GPU ? 8 : 1); mix++) {
            Shape shape = small_shape(mix % 2 ? DTYPE_F16 : DTYPE_BF16, heads[i]);
            shape.biases = mix / 2 % 2;
            shape.head_norms = mix / 4 % 2;
            shape.block_size = mix % 3 ? 16 : 64;
            compare_script(&shape, mix % 5 == 4 ? &DETERMINISTIC : &EAGER, script,
                           COUNT_OF(script));
        }
    }
}

static void compare_row_counts(const Shape *shape, const CudaOptions *options) {
    static const int counts[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 130};
    Pair pair = open_probes(shape, options);
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        if (REAL_GPU || counts[i] < 100)
            compare(&pair, probe_plan_decode(pair.plan, counts[i]));
        if (REAL_GPU || i % 2 == 0)
            compare(&pair, probe_plan(pair.plan, (Lengths){[1] = counts[i]}));
    }
    close_pair(&pair);
}

static void test_row_counts(void **state) {
    (void)state;
    Shape shape = small_shape(DTYPE_BF16, (Heads){2, 1, 2, 0, 64});
    shape.max_slots = shape.max_rows = 130;
    compare_row_counts(&shape, &GRAPHS);
    shape.type = DTYPE_F16;
    shape.biases = shape.head_norms = true;
    shape.limit = 1;
    compare_row_counts(&shape, &DETERMINISTIC);
}

// Products whose rows take several passes, and do not end on a whole one.
static void test_wide_products(void **state) {
    (void)state;
    static const Lengths script[] = {{1}, {1, 1, 1}, {2, 7}};
    Shape shape = {DTYPE_F16, 1064, 72, 40, {1, 1, 1, 0, 64}, .biases = true, .max_rows = 16};
    compare_script(&shape, &GRAPHS, script, COUNT_OF(script));
    shape = (Shape){DTYPE_BF16, 40, 2072, 40, {1, 1, 1, 0, 64}, .max_rows = 16};
    compare_script(&shape, &GRAPHS, script, COUNT_OF(script));
}

static void test_windows(void **state) {
    (void)state;
    static const Lengths script[] = {{70, 3}, {1, 1}, {30, 1}, {1, 2}};
    static const int windows[] = {1, 7, 16, 45};
    for (size_t i = 0; i < COUNT_OF(windows); i++) {
        Shape shape = small_shape(i % 2 ? DTYPE_F16 : DTYPE_BF16, (Heads){3, 1, 3, 0, 64});
        shape.window = windows[i];
        shape.block_size = i < 2 ? 64 : 16;
        compare_script(&shape, i == 3 ? &DETERMINISTIC : &GRAPHS, script, COUNT_OF(script));
    }
}

// Decoding splits a long row of keys among blocks. Short sequences share those steps.
static void compare_long(Shape shape, const CudaOptions *options, int length) {
    shape.max_length = shape.cache_tokens = length + 128;
    shape.max_rows = 512;
    Pair pair = open_probes(&shape, options);
    for (int done = 0; done < length; done += 500)
        compare(&pair, probe_plan(pair.plan, (Lengths){MIN(500, length - done)}));
    static const Lengths script[] = {{1}, {1, 9}, {1, 1, 1}, {3, 1}, {1}};
    for (size_t i = 0; i < COUNT_OF(script); i++)
        compare(&pair, probe_plan(pair.plan, script[i]));
    close_pair(&pair);
}

static void test_long_sequences(void **state) {
    (void)state;
    Shape shape = {DTYPE_F16, 32, 32, 40, {2, 1, 2, 0, 64}};
    compare_long(shape, &GRAPHS, REAL_GPU ? 8190 : 638);
    compare_long(shape, &DETERMINISTIC, REAL_GPU ? 8190 : 510);
    if (!REAL_GPU)
        return;
    compare_long(small_shape(DTYPE_BF16, (Heads){8, 2, 4, 0, 128}), &GRAPHS, 4094);
    shape = small_shape(DTYPE_F16, (Heads){5, 2, 4, 1, 256});
    shape.window = 1500;
    shape.block_size = 64;
    compare_long(shape, &GRAPHS, 3000);
    compare_long(shape, &DETERMINISTIC, 3000);
}

// A graph is replayed with other slots, lengths and blocks, and after its memory was remapped.
static void test_replay_and_wake(void **state) {
    (void)state;
    const Shape shape = small_shape(DTYPE_BF16, (Heads){3, 1, 3, 0, 64});
    static const Lengths script[] = {
        {15, 3, 1}, {1, 1, 1}, {1, 0, 1, 1}, {1}, {0, 1}, {0, 2, 1}, {1, 1, 1, 1}, {0, 1, 1, 1},
    };
    Pair pair = open_probes(&shape, &GRAPHS);
    const Backend *backend = pair.gpu->rig->backend;
    // By the end of the second life, each kind of step has come twice.
    for (int life = 0; life < 3; life++) {
        const int captured = backend->graphs_captured;
        for (size_t i = 0; i < COUNT_OF(script); i++)
            compare(&pair, probe_plan(pair.plan, script[i]));
        assert_true(life < 2 ? backend->graphs_captured > 0 : backend->graphs_captured == captured);
        rig_sleep_and_wake(pair.gpu->rig);
        plan_free(pair.plan);
        pair.plan = plan_new(&pair.gpu->rig->limits, pair.gpu->block_count - 1); // other blocks
    }
    close_pair(&pair);
}

enum { STREAMS = 3, STREAM_STEPS = 5 };

typedef struct {
    int32_t tokens[STREAM_STEPS][STREAMS];
    float logprobs[STREAM_STEPS][STREAMS];
} Generation;

// Samples from the toy with two steps in flight. With `forced`, scores those tokens instead.
static Generation generate(Toy *toy, const Generation *forced) {
    Generation made;
    Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
    for (int step = 0; step <= STREAM_STEPS; step++) {
        plan_clear(plan);
        for (int slot = 0; slot < STREAMS && step < STREAM_STEPS; slot++) {
            const int length = step == 0 ? 14 - 6 * slot : 1;
            if (step == 0)
                plan_admit(plan, slot, (Admission){slot, slot == 0 ? GREEDY : PLAIN_SAMPLING});
            plan_span(plan, slot, length);
            if (step > 0)
                plan->tokens.items[slot] =
                    forced ? forced->tokens[step - 1][slot] : TOKEN_LAST_SAMPLED;
            plan_pick(plan, length - 1, forced ? forced->tokens[step][slot] : TARGET_SAMPLE, 0);
        }
        if (step < STREAM_STEPS)
            toy_step(toy, plan_batch(plan), true);
        if (step == 0)
            continue;
        const Results *results = rig_wait(toy->rig);
        memcpy(made.tokens[step - 1], results->tokens, sizeof made.tokens[0]);
        memcpy(made.logprobs[step - 1], results->logprobs, sizeof made.logprobs[0]);
    }
    plan_free(plan);
    toy_close(toy);
    return made;
}

static void test_steps_in_flight(void **state) {
    (void)state;
    Shape shape = small_shape(DTYPE_F16, (Heads){2, 1, 2, 0, 64});
    shape.layers = 2;
    shape.max_logit_rows = 2;
    const CudaOptions *const modes[] = {&GRAPHS, &EAGER, &DETERMINISTIC};
    for (size_t mode = 0; mode < COUNT_OF(modes); mode++) {
        const Generation sampled = generate(toy_open(open_gpu(modes[mode]), &shape, NULL), NULL);
        for (int step = 0; step < STREAM_STEPS; step++)
            for (int slot = 0; slot < STREAMS; slot++)
                assert_in_range(sampled.tokens[step][slot], 0, shape.vocab - 1);
        const Generation scored = generate(toy_open(open_cpu(), &shape, NULL), &sampled);
        for (int step = 0; step < STREAM_STEPS; step++) {
            for (int slot = 0; slot < STREAMS; slot++) {
                const float actual = sampled.logprobs[step][slot];
                const float expected = scored.logprobs[step][slot];
                if (!(fabsf(actual - expected) < 40 * rounding_error(shape.type)))
                    test_fail("mode %zu, step %d, slot %d: the logprob is %g, not %g", mode, step,
                              slot, actual, expected);
            }
        }
    }
}

static void test_deterministic_mode_gives_the_same_bits(void **state) {
    (void)state;
    Shape shape = small_shape(DTYPE_BF16, (Heads){2, 1, 2, 0, 64});
    Schedule schedule = {{21, 9, 2}, 256};
    if (REAL_GPU) {
        shape = (Shape){DTYPE_BF16, 1024, 2816, 1000, {8, 2, 4, 0, 128}, .layers = 2};
        schedule = (Schedule){{900, 140, 5}, 256};
    }
    Toy *toy = toy_open(open_gpu(&DETERMINISTIC), &shape, NULL);
    float *expected = transcript_record(toy, &schedule);
    for (schedule.seed = 1; schedule.seed <= (REAL_GPU ? 4 : 1); schedule.seed++) {
        schedule.max_chunk = schedule.seed % 2 ? 6 : 100;
        transcript_expect_same(transcript_record(toy, &schedule), expected, &shape, &schedule,
                               "other batches");
    }
    free(expected);
    toy_close(toy);
}

static void test_sampler_stages(void **state) {
    (void)state;
    sampler_check_stages(open_gpu(&GRAPHS), 203, REAL_GPU ? 20 : 2);
    sampler_check_stages(open_gpu(&GRAPHS), 5003, REAL_GPU ? 4 : 1);
    if (REAL_GPU)
        sampler_check_stages(open_gpu(&GRAPHS), 151936, 1);
}

static void test_sampler_edges(void **state) {
    (void)state;
    sampler_check_edges(open_gpu(&GRAPHS));
}

#ifndef EMULATED
static void test_sampler_distribution(void **state) {
    (void)state;
    sampler_check_distribution(open_gpu(&GRAPHS), 2000);
}

static void test_real_shapes(void **state) {
    (void)state;
    // One layer each of SmolLM2-135M, Llama-3.2-1B, Qwen2.5-7B on two ranks, and Qwen3-8B.
    static const Shape shapes[] = {
        {DTYPE_BF16, 576, 1536, 49152, {9, 3, 3, 0, 64}},
        {DTYPE_F16, 2048, 8192, 16032, {32, 8, 4, 0, 64}},
        {DTYPE_BF16, 3584, 9472, 4000, {14, 2, 7, 0, 128}, .biases = true},
        {DTYPE_BF16, 4096, 12288, 4000, {32, 8, 4, 0, 128}, .head_norms = true},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        Shape shape = shapes[i];
        shape.max_rows = 512;
        shape.max_slots = 130;
        Pair pair = open_probes(&shape, &GRAPHS);
        compare(&pair, probe_plan(pair.plan, (Lengths){300, 130, 17, 1}));
        static const int counts[] = {1, 1, 2, 3, 5, 8, 9, 17, 33, 130};
        for (size_t c = 0; c < COUNT_OF(counts); c++)
            compare(&pair, probe_plan_decode(pair.plan, counts[c]));
        compare(&pair, probe_plan(pair.plan, (Lengths){1, 200, 1, 2}));
        close_pair(&pair);
    }
}
#endif

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_head_shapes),
        cmocka_unit_test(test_row_counts),
        cmocka_unit_test(test_wide_products),
        cmocka_unit_test(test_windows),
        cmocka_unit_test(test_long_sequences),
        cmocka_unit_test(test_replay_and_wake),
        cmocka_unit_test(test_steps_in_flight),
        cmocka_unit_test(test_deterministic_mode_gives_the_same_bits),
        cmocka_unit_test(test_sampler_stages),
        cmocka_unit_test(test_sampler_edges),
#ifndef EMULATED
        cmocka_unit_test(test_sampler_distribution),
        cmocka_unit_test(test_real_shapes),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
