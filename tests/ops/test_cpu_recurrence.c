// The CPU's recurrent operations, against double precision and for equal bits.
#include <math.h>

#include "tests/ops/mixer.h"

#define BOUND 2e-5 // a norm magnifies the errors of a head whose sums nearly cancel

static const MixerPlan PLANS[] = {
    {{RECURRENCE_MAMBA2, 3, 2, 16, 8, 4}},
    {{RECURRENCE_MAMBA2, 2, 19, 5, 3, 2}, .interleaved = true},
    {{RECURRENCE_MAMBA2, 1, 2, 128, 64, 3}},
    {{RECURRENCE_DELTA, 3, 2, 16, 24, 4}, .interleaved = true},
    {{RECURRENCE_DELTA, 2, 3, 21, 37, 3}},
    {{RECURRENCE_DELTA, 1, 1, 128, 128, 2}},
    {{RECURRENCE_KIMI, 5, 1, 21, 37, 4, true, -5}},
    {{RECURRENCE_KIMI, 3, 1, 32, 32, 3, true}, .interleaved = true},
};

static void test_against_doubles(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(PLANS); i++) {
        Mixer *mixer = mixer_open(rig_cpu(2, NULL), &PLANS[i]);
        MIXER_ADVANCE(mixer, 1, 2, 3, 4, 240, 5);
        MIXER_ADVANCE(mixer, 1, 1, 1, 1, 1, 1, 1);
        MIXER_ADVANCE(mixer, 1, 0, 2, 37, 3, 1, 1);
        MIXER_ADVANCE(mixer, 1, 1, 1, 1, 1, 1, 1);
        mixer_check(mixer, BOUND);
        mixer_close(mixer);
    }
}

enum { SEQUENCES = 3, LENGTH = 70 };

static Mixer *run_at_once(const MixerPlan *plan) {
    Mixer *whole = mixer_open(rig_cpu(1, NULL), plan);
    MIXER_ADVANCE(whole, LENGTH, LENGTH, LENGTH);
    return whole;
}

static void test_same_bits_for_any_chunking(void **state) {
    for (size_t i = 0; i < COUNT_OF(PLANS); i++) {
        Mixer *chunked = mixer_open(rig_cpu(1 + i % 3, *state), &PLANS[i]);
        Mixer *whole = run_at_once(&PLANS[i]);
        mixer_advance_at_random(chunked, SEQUENCES, LENGTH, i);
        mixer_check_bits(chunked, whole);
        mixer_close(chunked);
        mixer_close(whole);
    }
}

static void test_same_bits_for_any_share_of_groups(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(PLANS); i += 3) {
        Mixer *whole = run_at_once(&PLANS[i]);
        for (int first = 1; first <= 3; first++) { // the last share is empty
            MixerPlan plan = PLANS[i];
            plan.first_group = first;
            plan.shape.groups -= first;
            Mixer *share = run_at_once(&plan);
            mixer_check_bits(share, whole);
            mixer_close(share);
        }
        mixer_close(whole);
    }
}

// Two spans of one step read it, and it is still there afterwards.
static void test_a_snapshot_is_only_read(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(PLANS); i += 3) {
        Mixer *whole = run_at_once(&PLANS[i]), *mixer = mixer_open(rig_cpu(2, NULL), &PLANS[i]);
        mixer_step(mixer, &(Stretch){0, 0, 20, STATE_EMPTY, 5}, 1);
        mixer_step(mixer, (Stretch[]){{0, 20, 1, 5, 2}, {0, 20, 9, 5, 7}}, 2);
        mixer_step(mixer, (Stretch[]){{0, 20, 2, 5, 4}, {0, 21, 3, 2, 2}, {0, 29, 6, 7, 7}}, 3);
        mixer_check_bits(mixer, whole);
        mixer_close(mixer);
        mixer_close(whole);
    }
}

static void test_project_input(void **state) {
    (void)state;
    const int rows[] = {1, 13, 200, 0};
    const char *floats[] = {"16-bit", "16-bit", "16-bit", "16-bit", "16-bit", "16-bit", NULL};
    const char *mixed[] = {"fp8-row", "16-bit", "awq", "nvfp4", "Q8_0", NULL};
    mixer_check_projection(rig_cpu(2, NULL), DTYPE_F32, floats, rows, 1e-6);
    mixer_check_projection(rig_cpu(1, NULL), DTYPE_BF16, floats + 4, rows, 1e-6);
    mixer_check_projection(rig_cpu(2, NULL), DTYPE_F32, mixed, rows, 1e-6);
    // Beside 16-bit floats, integer codes get inputs of 8 bits.
    mixer_check_projection(rig_cpu(2, NULL), DTYPE_BF16, mixed, rows, 0x1p-6);
}

// Its input is wider than any other product's.
static void test_the_projection_after(void **state) {
    (void)state;
    const MixerPlan plan = {{RECURRENCE_MAMBA2, 4, 8, 1, 64, 2}, .max_rows = 192};
    Mixer *mixer = mixer_open(rig_cpu(1, NULL), &plan);
    Rig *rig = mixer->rig;
    const int rows = plan.max_rows, hidden = rig->limits.hidden, cols = mixer->width;
    mixer_advance(mixer, &rows, 1);
    const size_t bytes = rig->ops->matrix_bytes(rig->backend, DTYPE_F32, hidden, cols);
    float *residual = rig_alloc(rig, sizeof(float) * rows * hidden), *ones = rig_alloc(rig, bytes);
    for (size_t i = 0; i < bytes / sizeof *ones; i++)
        ones[i] = 1;
    memset(residual, 0, sizeof(float) * rows * hidden);
    const int32_t tokens[192] = {0};
    const Batch batch = {
        .span_count = 1, .spans = &(Span){.length = rows}, .row_count = rows, .tokens = tokens};
    rig->ops->begin_step(rig->backend, &batch);
    rig->ops->project_add(rig->backend, &(ProjectAddOp){residual,
                                                        mixer->op.output,
                                                        {{ones, DTYPE_F32, hidden, cols}},
                                                        cols / plan.shape.groups});
    rig_end_step(rig);
    for (size_t row = 0; row < (size_t)rows; row++) {
        double sum = 0;
        for (int i = 0; i < cols; i++)
            sum += mixer_outputs(mixer, 0)[row * cols + i];
        assert_true(fabs(residual[row * hidden] - sum) < 1e-3);
    }
    mixer_close(mixer);
}

#define FOR_ISA(test, isa)                                                                         \
    { #test "_" isa, test, NULL, NULL, isa }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_against_doubles),
        FOR_ISA(test_same_bits_for_any_chunking, "avx512"),
        FOR_ISA(test_same_bits_for_any_chunking, "avx2"),
        FOR_ISA(test_same_bits_for_any_chunking, "portable"),
        cmocka_unit_test(test_same_bits_for_any_share_of_groups),
        cmocka_unit_test(test_a_snapshot_is_only_read),
        cmocka_unit_test(test_project_input),
        cmocka_unit_test(test_the_projection_after),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
