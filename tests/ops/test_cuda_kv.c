// Holds CUDA's attention over each type of cache, with gates and partial rotation, against the
// CPU's. With EMULATED, CUDA is played by the processor.
//
// A residual here is a power of two in one channel, and has no norm. Its projection is then exact
// in 16 bits, both back ends store the same codes, and a quantized cache needs no wider bound.
#include "tests/ops/probe.h"
#include "tests/ops/random.h"
#include "tests/ops/transcript.h"

#ifdef EMULATED
enum { REAL_GPU = false };
#else
enum { REAL_GPU = true };
#endif

enum { HIDDEN = 64, NO_ROW = -1 };

// Which kernels attend. The emulator's second device has the least shared memory, and no wgmma.
typedef enum { HOPPER, AMPERE, HOPPER_DETERMINISTIC, AMPERE_DETERMINISTIC, WAYS } Way;

static Backend *open_gpu(Way way) {
    Error err;
    if (cuda_device_count(&err) == 0)
        test_skip(err.message);
    const bool ampere = way == AMPERE || way == AMPERE_DETERMINISTIC;
    char *given = xstrdup(getenv("ROUSE_CUDA_VARIANT") ?: "");
    if (ampere)
        setenv("ROUSE_CUDA_VARIANT", "wgmma_prefill=0,wgmma_decode=0", 1);
    const CudaOptions options = {ampere && !REAL_GPU, .deterministic = way >= HOPPER_DETERMINISTIC};
    Backend *backend = cuda_open(&options, &err);
    setenv("ROUSE_CUDA_VARIANT", given, 1);
    free(given);
    if (!backend)
        test_fail("%s", err.message);
    return backend;
}

static Toy *open_toy(Backend *backend, Shape shape) {
    shape.hidden = HIDDEN;
    shape.mlp = shape.vocab = 16;
    shape.max_slots = SCRIPT_SLOTS;
    Toy *toy = toy_open(backend, &shape, NULL);
    toy->layers->attention_input.norm.weight = NULL;
    if (shape.key_outlier > 0) // it would be most of the output, and so hide errors of the scores
        toy->layers->attention_input.value.bias = NULL;
    return toy;
}

static void trunk(void *context) {
    const Toy *toy = context;
    Backend *backend = toy->rig->backend;
    backend->ops->attention_input(backend, &toy->layers->attention_input);
    backend->ops->attention(backend, &toy->layers->attention);
}

// The residual of row `broken` is infinite. The caller frees the outputs.
static float *attend(Toy *toy, const Batch *batch, int broken) {
    Rig *rig = toy->rig;
    const size_t rows = batch->row_count, width = probe_width(&toy->shape, OP_ATTENTION);
    float *values = NEW_ARRAY(float, rows *MAX(width, HIDDEN));
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        for (int i = 0, row = span->first_row; i < span->length; i++, row++) {
            const int pick = random_below(span->slot, span->first_position + i, 3 * HIDDEN);
            values[row * HIDDEN + pick / 3] = row == broken ? INFINITY : (float)(2 << pick % 3);
        }
    }
    rig_put(rig, toy->embed.residual, DTYPE_F32, values, rows * HIDDEN);
    rig->ops->begin_step(rig->backend, batch);
    rig->ops->forward(rig->backend, trunk, toy);
    rig_end_step(rig);
    rig_wait(rig);
    rig_get(rig, values, toy->layers->attention.output, rig->backend->activation_type,
            rows * width);
    return values;
}

// The error of a head's output, relative to that output's own size.
static double error_of(const float *actual, const float *expected, size_t size) {
    double squares = 0, error_squares = 0;
    for (size_t i = 0; i < size; i++) {
        squares += pow(expected[i], 2);
        error_squares += pow(actual[i] - expected[i], 2);
    }
    return sqrt(error_squares / squares);
}

// Queries, keys, weights, values and outputs are each rounded once, by 0.42 units, and the first
// two pass through an exponential. tests/ops/test_cuda.c has the same bound.
static void compare(Shape shape, Way way, const Lengths *script, size_t steps) {
    const double bound = 4 * (shape.type == DTYPE_BF16 ? 0x1p-8 : 0x1p-11);
    const size_t size = shape.heads.size;
    Toy *gpu = open_toy(open_gpu(way), shape), *cpu = open_toy(rig_cpu(1, NULL), shape);
    Plan *plan = plan_new(&gpu->rig->limits, gpu->block_count);
    for (size_t step = 0; step < steps; step++) {
        const Batch *batch = probe_plan(plan, script[step]);
        float *actual = attend(gpu, batch, NO_ROW), *expected = attend(cpu, batch, NO_ROW);
        for (int head = 0; head < batch->row_count * shape.heads.query; head++) {
            const double error = error_of(actual + head * size, expected + head * size, size);
            if (!(error <= bound))
                test_fail("way %d, cache %d, %s, size %zu, step %zu: head %d of row %d errs by %g",
                          way, shape.kv_type, dtype_name(shape.type), size, step,
                          head % shape.heads.query, head / shape.heads.query, error);
        }
        free(actual);
        free(expected);
    }
    plan_free(plan);
    toy_close(gpu);
    toy_close(cpu);
}

// Each type of cache, in each 16-bit type and at each size. Later steps are graphs.
static void test_every_type_and_size(void **state) {
    (void)state;
    static const Lengths script[] = {{37, 1, 4}, {1, 1, 1}, {1, 1, 2}, {1, 18, 2}};
    for (int mix = 0; mix < 24; mix++) {
        const int size = 64 << mix % 3, round = mix / 6;
        const Shape shape = {
            .type = mix / 3 % 2 ? DTYPE_F16 : DTYPE_BF16,
            .heads = mix % 5 == 0 ? (Heads){3, 2, 3, 2, size} : (Heads){2, 1, 2, 0, size},
            .biases = round % 2 == mix % 2,
            .head_norms = mix % 7 < 2,
            .block_size = mix % 4 == 1 ? 64 : 16,
            .kv_type = KV_E4M3 + round,
            .calibrated = mix % 5 == 3 ? 0.01F : 0,
        };
        for (Way way = 0; way < WAYS; way++)
            if (REAL_GPU || (int)way % 2 == round / 2)
                compare(shape, way, script, COUNT_OF(script));
    }
}

// Whole and split tiles of both widths, through several laps of each ring.
static void test_long_sequences_and_windows(void **state) {
    (void)state;
    static const Lengths script[] = {{250, 3}, {250}, {130, 1}, {1}, {1, 40}, {3, 1}, {20}, {1}};
    for (int mix = 0; mix < (REAL_GPU ? 48 : 8); mix++) {
        const int size = REAL_GPU ? 64 << mix % 3 : mix == 0 ? 128 : 64;
        const Shape shape = {
            .type = mix / 2 % 2 ? DTYPE_BF16 : DTYPE_F16,
            .heads = {1, 1, 1, 0, size, .gated = mix % 3 == 1},
            .biases = mix % 8 < 4,
            .window = mix % 5 == 1 ? 300
                      : mix == 4   ? 7
                                   : 0,
            .block_size = mix % 3 == 2 ? 256 : 16,
            .max_rows = 300,
            .kv_type = KV_E4M3 + (mix + mix / 4) % 4,
        };
        compare(shape, mix % WAYS, script, COUNT_OF(script));
    }
}

// More pieces than resident blocks, and on a GPU a real model's heads.
static void test_many_heads(void **state) {
    (void)state;
    static const Lengths script[] = {{70, 9, 30, 1, 1, 1, 50}, {1, 1, 1, 1, 1, 1, 1}};
    static const Lengths longer[] = {{1100, 1030, 1}, {1, 1, 1}, {1, 1, 1}, {400, 1}};
    Shape shape = {DTYPE_BF16, .heads = {14, 2, 7, 0, 64}, .biases = true, .kv_type = KV_E4M3};
    compare(shape, HOPPER, script, COUNT_OF(script));
    shape.heads = (Heads){32, 8, 4, 0, 128};
    shape.max_rows = shape.max_length = 2200;
    for (Way way = 0; REAL_GPU && way < WAYS; way++)
        compare(shape, way, longer, COUNT_OF(longer));
}

// A 16-bit cache would lose the keys altogether beside such a bias.
static void test_outliers_cost_no_precision(void **state) {
    (void)state;
    static const Lengths script[] = {{100}, {1}, {3}, {4}};
    for (Way way = 0; way < WAYS; way++) {
        Shape shape = {DTYPE_F16, .heads = {2, 1, 2, 0, 64}, .biases = true, .kv_type = KV_INT8,
                       .key_outlier = 2000};
        compare(shape, way, script, COUNT_OF(script));
        shape.head_norms = true;
        shape.key_outlier = 50;
        compare(shape, way, script, COUNT_OF(script));
    }
}

static void test_gates_and_partial_rotation(void **state) {
    (void)state;
    static const Lengths script[] = {{35, 2}, {1, 1}, {1}, {1, 9}};
    static const Heads heads[] = {
        {2, 1, 2, 0, 256, 192, true}, {3, 2, 2, 1, 64, 48, true},  {2, 2, 1, 0, 128, 128},
        {2, 1, 2, 0, 128, 80},        {18, 1, 18, 0, 64, 0, true},
    };
    for (size_t mix = 0; mix < COUNT_OF(heads) * (REAL_GPU ? 12 : 3); mix++) {
        const size_t round = mix / COUNT_OF(heads);
        const Shape shape = {
            .type = mix % 2 ? DTYPE_F16 : DTYPE_BF16,
            .heads = heads[mix % COUNT_OF(heads)],
            .biases = mix % 4 != 0,
            .head_norms = mix % 5 == round % 5,
            .kv_type = round % 3 == 0 ? KV_FLOATS : KV_E4M3 + mix % 4,
        };
        compare(shape, (mix + round / 3) % WAYS, script, COUNT_OF(script));
    }
}

static void test_a_broken_token_spoils_its_own_sequence_alone(void **state) {
    (void)state;
    enum { WIDTH = 64, LENGTH = 40 };
    for (int mix = 0; mix < 8; mix++) {
        const Shape shape = {mix / 4 ? DTYPE_F16 : DTYPE_BF16, .heads = {1, 1, 1, 0, WIDTH},
                             .kv_type = KV_E4M3 + mix % 4};
        Toy *toy = open_toy(open_gpu((mix + mix / 4) % WAYS), shape);
        Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
        free(attend(toy, probe_plan(plan, (Lengths){3, 3}), 1));
        for (int length = 1; length <= LENGTH; length += LENGTH - 1) {
            float *outputs = attend(toy, probe_plan(plan, (Lengths){length, length}), NO_ROW);
            for (int i = 0; i < 2 * length * WIDTH; i++)
                assert_int_equal(isnan(outputs[i]) != 0, i < length * WIDTH);
            free(outputs);
        }
        plan_free(plan);
        toy_close(toy);
    }
}

// One token after another must give the bits of one long prefill, across segments too.
static void test_deterministic_mode_gives_the_same_bits(void **state) {
    (void)state;
    for (int mix = 0; mix < (REAL_GPU ? 24 : 2); mix++) {
        const Shape shape = {
            mix / 2 % 2 ? DTYPE_F16 : DTYPE_BF16,
            32,
            8,
            16,
            {1, 1, 1, 0, 64 << mix / 2 % 3, 32, true},
            .biases = mix % 8 < 6,
            .max_rows = 600,
            .max_slots = 3,
            .kv_type = KV_E4M3 + mix * 3 % 4,
        };
        Schedule schedule = {{560, 30, 2}, 600};
        Toy *toy = toy_open(open_gpu(HOPPER_DETERMINISTIC + mix % 2), &shape, NULL);
        float *expected = transcript_record(toy, &schedule);
        schedule.seed = 1 + mix;
        schedule.max_chunk = 50;
        transcript_expect_same(transcript_record(toy, &schedule), expected, &shape, &schedule,
                               "other chunks");
        free(expected);
        toy_close(toy);
    }
}

static void test_a_rank_without_heads(void **state) {
    (void)state;
    const Schedule schedule = {{40, 3, 1}, 40};
    for (KvType type = KV_FLOATS; type <= KV_E4M3; type++) {
        const Shape shape = {DTYPE_F16, 32, 16, 16, {0, 0, 1, 0, 64}, true, .kv_type = type};
        Toy *gpu = toy_open(open_gpu(HOPPER), &shape, NULL);
        Toy *cpu = toy_open(rig_cpu(1, NULL), &shape, NULL);
        float *actual = transcript_record(gpu, &schedule);
        float *expected = transcript_record(cpu, &schedule);
        assert_true(error_of(actual, expected, (size_t)44 * shape.vocab) < 4 * 0x1p-11);
        free(actual);
        free(expected);
        toy_close(gpu);
        toy_close(cpu);
    }
}

static void test_caches_hold_more_tokens(void **state) {
    (void)state;
    static const double least[KV_TYPES] = {1, 1.96, 1.96, 1.96, 3.45};
    for (KvType type = 0; type < KV_TYPES; type++) {
        const Shape shape = {DTYPE_BF16, .heads = {7, 1, 7, 0, 128}, .kv_type = type};
        Toy *toy = open_toy(open_gpu(HOPPER), shape);
        const size_t floats = sizeof(uint16_t) * 2 * toy->shape.block_size * shape.heads.size;
        assert_true(floats >= least[type] * toy->rig->ops->kv_block_bytes(toy->rig->backend));
        toy_close(toy);
    }
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_type_and_size),
        cmocka_unit_test(test_long_sequences_and_windows),
        cmocka_unit_test(test_many_heads),
        cmocka_unit_test(test_outliers_cost_no_precision),
        cmocka_unit_test(test_gates_and_partial_rotation),
        cmocka_unit_test(test_a_broken_token_spoils_its_own_sequence_alone),
        cmocka_unit_test(test_deterministic_mode_gives_the_same_bits),
        cmocka_unit_test(test_a_rank_without_heads),
        cmocka_unit_test(test_caches_hold_more_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
