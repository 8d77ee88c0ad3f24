// Holds the taps to each format's definition: the CPU's, and with ON_CUDA those of CUDA.
#include "kernels/taps.h"
#include "tests/ops/probe.h"
#include "tests/ops/random.h"
#include "tests/ops/ranks.h"

enum { ROWS = 11, HIDDEN = 72 }; // a GPU pads the rows, and the last block of NVFP4 is short

static const Shape SHAPE = {
    DTYPE_BF16,         HIDDEN, 104, 90, {4, 2, 2, 0, 64}, .biases = true, .max_rows = 32,
    .cache_tokens = 256};

static Toy *open_toy(const Collective *collective) {
#ifdef ON_CUDA
    Error err;
    if (cuda_device_count(&err) == 0)
        test_skip(err.message);
    Backend *backend = cuda_open(&(CudaOptions){0}, &err);
    if (!backend)
        test_fail("%s", err.message);
#else
    Backend *backend = rig_cpu(2, NULL);
#endif
    return toy_open(backend, &SHAPE, collective);
}

static Plan *begin(Toy *toy, const Lengths lengths) {
    Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
    for (int slot = 0; lengths[slot] > 0; slot++)
        plan_span(plan, slot, lengths[slot]);
    toy->rig->ops->begin_step(toy->rig->backend, plan_batch(plan));
    return plan;
}

static void finish(Toy *toy, Plan *plan) {
    rig_end_step(toy->rig);
    rig_wait(toy->rig);
    plan_free(plan);
}

static void *device_floats(Toy *toy, const float *values, size_t count) {
    void *data = rig_alloc(toy->rig, count * sizeof *values);
    rig_put(toy->rig, data, DTYPE_F32, values, count);
    return data;
}

// The reference.

// Of a float with so many mantissa bits, whose least normal number is 2^least; ties go to even.
static float nearest(float value, int mantissa, int least, float most) {
    const float step = ldexpf(1, MAX(value == 0 ? least : ilogbf(value), least) - mantissa);
    return fmaxf(fminf(nearbyintf(value / step) * step, most), -most);
}

static float largest_in(const float *values, int count) {
    float largest = 0;
    for (int i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    return largest;
}

static void round_reference(float *row, int width, DType type, Rounding rounding, float scale) {
    scale = scale > 0 ? scale : largest_in(row, width) / 448;
    for (int first = 0; rounding != ROUNDING_NONE && scale > 0 && first < width; first += 16) {
        const int count = MIN(16, width - first);
        const float factor = nearest(largest_in(row + first, count) / scale, 3, -6, 448);
        const float unit = fmaxf(factor, 0x1p-9F) * (scale / 6);
        for (float *x = row + first; x < row + first + count; x++)
            *x = rounded_to(type, rounding == ROUNDING_FP8 ? nearest(*x / scale, 3, -6, 448) * scale
                                                           : nearest(*x / unit, 1, 0, 6) * unit);
    }
}

// Row 1 is zeros, and the others spread over more than either format's range.
static float value_at(DType type, int row, int col) {
    const float size = row == 1 ? 0 : ldexpf(1, row - col / 16 % 5 * 5);
    return rounded_to(type, size * random_value(row, col));
}

static void expect_equal(const float *actual, const float *expected, int count) {
    for (int i = 0; i < count; i++)
        if (actual[i] != expected[i])
            test_fail("value %d is %a, not %a", i, actual[i], expected[i]);
}

// Taps columns `first` on of rows that are `whole` wide, and checks them.
static void check_tap(Toy *toy, TapOp op, int first, int whole, float calibrated) {
    const int count = ROWS * op.width;
    float *row = NEW_ARRAY(float, whole), *given = NEW_ARRAY(float, count),
          *expected = NEW_ARRAY(float, count);
    for (int r = 0; r < ROWS; r++) {
        for (int col = 0; col < whole; col++)
            row[col] = value_at(op.type, r, col);
        memcpy(&given[(size_t)r * op.width], row + first, op.width * sizeof *row);
        round_reference(row, whole, op.type, op.rounding, calibrated);
        memcpy(&expected[(size_t)r * op.width], row + first, op.width * sizeof *row);
    }
    const float expected_largest = largest_in(given, count);
    op.values = toy_rows(toy, op.type, MAX(op.width, 1));
    op.largest = device_floats(toy, &(float){0}, 1);
    op.calibrated = calibrated > 0 ? device_floats(toy, &calibrated, 1) : NULL;
    op.row_maxima = toy_rows(toy, DTYPE_F32, MAX_TEST_RANKS);
    if (count > 0)
        rig_put(toy->rig, op.values, op.type, given, count);

    Plan *plan = begin(toy, (Lengths){ROWS});
    toy->rig->ops->tap(toy->rig->backend, &op);
    finish(toy, plan);
    float largest;
    rig_get(toy->rig, &largest, op.largest, DTYPE_F32, 1);
    expect_equal(&largest, &expected_largest, 1);
    if (count > 0)
        rig_get(toy->rig, given, op.values, op.type, count);
    expect_equal(given, expected, count);
    free(row);
    free(given);
    free(expected);
}

static void test_rows_round_to_the_nearest_level(void **state) {
    (void)state;
    Toy *toy = open_toy(NULL);
    const DType narrow = toy->rig->backend->activation_type;
    for (Rounding rounding = ROUNDING_NONE; rounding <= ROUNDING_NVFP4; rounding++) {
        check_tap(toy, (TapOp){NULL, DTYPE_F32, HIDDEN, .rounding = rounding}, 0, HIDDEN, 0);
        check_tap(toy, (TapOp){NULL, narrow, 2104, .rounding = rounding}, 0, 2104, 0);
        // This scale saturates the later rows, and its ties are exact.
        check_tap(toy, (TapOp){NULL, narrow, HIDDEN, .rounding = rounding}, 0, HIDDEN, 0.375F);
    }
    toy_close(toy);
}

// The threads' collective, for a back end's memory.
typedef struct {
    Collective base;
    const Collective *threads;
    Rig *rig;
} Gatherer;

static void gather(const Collective *collective, float *data, size_t count) {
    const Gatherer *self = (const Gatherer *)collective;
    float *host = NEW_ARRAY(float, count * collective->ranks);
    rig_get(self->rig, host, data, DTYPE_F32, count * collective->ranks);
    self->threads->gather(self->threads, host, count);
    rig_put(self->rig, data, DTYPE_F32, host, count * collective->ranks);
    free(host);
}

static void tap_a_share(const Collective *collective, void *context) {
    (void)context;
    static const int cuts[] = {0, 48, HIDDEN, HIDDEN}; // the last rank has nothing
    Gatherer gatherer = {{collective->rank, collective->ranks, .gather = gather}, collective};
    Toy *toy = open_toy(&gatherer.base);
    gatherer.rig = toy->rig;
    const int first = cuts[collective->rank], width = cuts[collective->rank + 1] - first;
    for (Rounding rounding = ROUNDING_FP8; rounding <= ROUNDING_NVFP4; rounding++)
        check_tap(toy,
                  (TapOp){NULL, toy->rig->backend->activation_type, width, .rounding = rounding,
                          .split = true},
                  first, HIDDEN, 0);
    toy_close(toy);
}

static void test_ranks_share_a_rows_scale(void **state) {
    (void)state;
    toy_close(open_toy(NULL)); // only this thread can skip the test
    ranks_run(3, tap_a_share, NULL);
}

static void test_a_fault_stays_and_is_the_largest(void **state) {
    (void)state;
    Toy *toy = open_toy(NULL);
    const float faults[] = {INFINITY, -NAN};
    for (Rounding rounding = ROUNDING_FP8; rounding <= ROUNDING_NVFP4; rounding++) {
        const TapOp op = {toy_rows(toy, DTYPE_F32, HIDDEN),
                          DTYPE_F32,
                          HIDDEN,
                          .largest = device_floats(toy, &(float){0}, 1),
                          .rounding = rounding,
                          .calibrated = device_floats(toy, &(float){1}, 1),
                          .row_maxima = toy_rows(toy, DTYPE_F32, 1)};
        for (size_t i = 0; i < COUNT_OF(faults); i++) {
            float row[HIDDEN] = {1e30F, [40] = faults[i]}, largest;
            rig_put(toy->rig, op.values, DTYPE_F32, row, HIDDEN);
            Plan *plan = begin(toy, (Lengths){1});
            toy->rig->ops->tap(toy->rig->backend, &op);
            finish(toy, plan);
            rig_get(toy->rig, row, op.values, DTYPE_F32, HIDDEN);
            rig_get(toy->rig, &largest, op.largest, DTYPE_F32, 1);
            assert_float_equal(row[0], 448, 1e-4);
            assert_int_equal(fpclassify(row[40]), fpclassify(faults[i]));
            assert_int_equal(fpclassify(largest), fpclassify(faults[i]));
        }
    }
    toy_close(toy);
}

// What an operation makes of the tap's rows, with no norm, is what it makes of the residual.
static void test_normalized_rows_can_stand_for_the_residual(void **state) {
    (void)state;
    static const int row_counts[] = {1, ROWS, 32};
    Toy *toy = open_toy(NULL);
    Rig *rig = toy->rig;
    const DType type = rig->backend->activation_type;
    const GatedInputOp plain = toy->layers->gated_input;
    const TapOp tap = {
        toy_rows(toy, DTYPE_F32, HIDDEN),         DTYPE_F32, HIDDEN, plain.residual, plain.norm,
        .row_maxima = toy_rows(toy, DTYPE_F32, 1)};
    const GatedInputOp tapped = {
        toy_rows(toy, type, SHAPE.mlp), tap.values, {0}, plain.gate, plain.up};
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        Plan *plan = begin(toy, (Lengths){row_counts[i]});
        rig->ops->embed(rig->backend, &toy->embed);
        rig->ops->gated_input(rig->backend, &plain);
        rig->ops->tap(rig->backend, &tap);
        rig->ops->gated_input(rig->backend, &tapped);
        finish(toy, plan);
        const int count = row_counts[i] * SHAPE.mlp;
        float *actual = NEW_ARRAY(float, count), *expected = NEW_ARRAY(float, count);
        rig_get(rig, actual, tapped.output, type, count);
        rig_get(rig, expected, plain.output, type, count);
        const float bound = largest_in(expected, count) * (type == DTYPE_F32 ? 1e-6F : 0x1p-7F);
        for (int k = 0; k < count; k++)
            assert_true(fabsf(actual[k] - expected[k]) <= bound);
        free(actual);
        free(expected);
    }
    toy_close(toy);
}

// The cache is opaque. But with a window of 1, attention gives each token's own value. And keys
// are made to be -2 times their values, so their maxima must stay twice as large.
static void check_cache_tap(Rounding rounding, const float *scales) {
    enum { SIZE = 64, QUERIES = 4, KV = 2, TOKENS = 27, COUNT = TOKENS * QUERIES * SIZE };
    Toy *toy = open_toy(NULL);
    Rig *rig = toy->rig;
    Layer layer = toy->layers[0];
    static float rope[TOKENS * SIZE], actual[COUNT], expected[COUNT];
    for (int i = 0; i < TOKENS * SIZE; i++)
        rope[i] = i % SIZE < SIZE / 2 ? -2 : 0;
    layer.attention_input.rope = device_floats(toy, rope, COUNT_OF(rope));
    layer.attention_input.key = layer.attention_input.value;
    layer.attention.window = 1;
    AttentionOp again = layer.attention;
    again.output = toy_rows(toy, rig->backend->activation_type, QUERIES * SIZE);
    float maxima[2][2][KV] = {0}, expected_maxima[2][2][KV] = {0}; // before and after
    Magnitude *largest = device_floats(toy, &maxima[0][0][0], sizeof maxima / sizeof(float));
    const CacheTapOp op = {layer.attention_input.cache, largest, rounding,
                           scales ? device_floats(toy, (float[]){2 * scales[0], 2 * scales[1]}, KV)
                                  : NULL,
                           scales ? device_floats(toy, scales, KV) : NULL};

    Plan *plan = begin(toy, (Lengths){19, 1, 7});
    rig->ops->embed(rig->backend, &toy->embed);
    rig->ops->attention_input(rig->backend, &layer.attention_input);
    rig->ops->attention(rig->backend, &layer.attention);
    rig->ops->tap_cache(rig->backend, &op);
    rig->ops->tap_cache(rig->backend, &(CacheTapOp){op.cache, largest + (size_t)2 * KV});
    rig->ops->attention(rig->backend, &again);
    finish(toy, plan);

    rig_get(rig, expected, layer.attention.output, rig->backend->activation_type, COUNT);
    for (int row = 0; row < TOKENS * QUERIES; row++) {
        const int head = row % QUERIES / (QUERIES / KV);
        float *values = &expected[(size_t)row * SIZE];
        for (int after = 0; after < 2; after++) {
            float *kept = &expected_maxima[after][1][head];
            if (after)
                round_reference(values, SIZE, SHAPE.type, rounding, scales ? scales[head] : 0);
            *kept = fmaxf(*kept, largest_in(values, SIZE));
            expected_maxima[after][0][head] = 2 * *kept;
        }
    }
    rig_get(rig, actual, again.output, rig->backend->activation_type, COUNT);
    expect_equal(actual, expected, COUNT);
    rig_get(rig, &maxima[0][0][0], largest, DTYPE_F32, sizeof maxima / sizeof(float));
    expect_equal(&maxima[0][0][0], &expected_maxima[0][0][0], sizeof maxima / sizeof(float));
    toy_close(toy);
}

static void test_the_cache_rounds_by_head(void **state) {
    (void)state;
    check_cache_tap(ROUNDING_NONE, NULL);
    for (Rounding rounding = ROUNDING_FP8; rounding <= ROUNDING_NVFP4; rounding++) {
        check_cache_tap(rounding, NULL);
        check_cache_tap(rounding, (const float[]){0.0007F, 0});
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_rows_round_to_the_nearest_level),
        cmocka_unit_test(test_ranks_share_a_rows_scale),
        cmocka_unit_test(test_a_fault_stays_and_is_the_largest),
        cmocka_unit_test(test_normalized_rows_can_stand_for_the_residual),
        cmocka_unit_test(test_the_cache_rounds_by_head),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
