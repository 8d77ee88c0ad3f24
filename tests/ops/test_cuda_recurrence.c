// The recurrent operations on a GPU, against double precision and for equal bits. With EMULATED,
// CUDA is played by the processor, and only small shapes run.
#include "tests/ops/mixer.h"

#ifdef EMULATED
enum { REAL_GPU = false };
#else
enum { REAL_GPU = true };
#endif

// The query, the key, the values, the matrix, y and the output are each rounded to bfloat16, and so
// are a few factors on the way. One rounding has a deviation of 0.42 of its unit, 2^-8. A rare row
// is off by more: where one token outweighs the rest, y can nearly cancel, and the norm magnifies
// what is left.
static void check_errors(const Mixer *mixer) {
    const double unit = 0x1p-8, mean = mixer_check(mixer, 8 * unit) / unit;
    if (mean > (mixer->plan.shape.kind == RECURRENCE_MAMBA2 ? 0.8 : 1.25))
        test_fail("the mean row is off by %.2f units", mean);
}

// The emulator's second device has no clusters, and the least shared memory.
static Backend *open_gpu(CudaOptions options) {
    Error err;
    if (cuda_device_count(&err) == 0)
        test_skip(err.message);
    options.device = REAL_GPU ? 0 : options.device;
    Backend *backend = cuda_open(&options, &err);
    if (!backend)
        test_fail("%s", err.message);
    return backend;
}

// Between them they have every kernel, and each way to share out a head.
static const MixerPlan PLANS[] = {
    {{RECURRENCE_MAMBA2, 2, 3, 128, 64, 4}, DTYPE_BF16},
    {{RECURRENCE_DELTA, 1, 2, 128, 128, 4}, DTYPE_BF16},
    {{RECURRENCE_DELTA, 3, 1, 64, 16, 2}, DTYPE_F16, .interleaved = true},
    {{RECURRENCE_MAMBA2, 1, 9, 64, 16, 3}, DTYPE_F16},
    {{RECURRENCE_MAMBA2, 2, 1, 256, 80, 4}, DTYPE_BF16, .interleaved = true},
    {{RECURRENCE_KIMI, 2, 1, 128, 128, 4, true, -5}, DTYPE_BF16, .first_group = 3},
    {{RECURRENCE_KIMI, 3, 1, 64, 64, 3, true, -0.1F}, DTYPE_F16, .interleaved = true},
};

static void test_against_doubles(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(PLANS); i++) {
        Mixer *mixer = mixer_open(open_gpu((CudaOptions){.device = i % 2}), &PLANS[i]);
        MIXER_ADVANCE(mixer, 1, 2, 14, 141, 16);
        MIXER_ADVANCE(mixer, 1, 1, 1, 1, 1, 1);
        MIXER_ADVANCE(mixer, 0, 0, 1, 1);
        MIXER_ADVANCE(mixer, 3, 1, 1, 37, 15, 1);
        MIXER_ADVANCE(mixer, 1, 0, 0, 1, 1);
        check_errors(mixer);
        mixer_close(mixer);
    }
}

// This needs no deterministic mode.
static void test_same_bits_for_any_chunking(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(PLANS); i++) {
        Mixer *chunked = mixer_open(open_gpu((CudaOptions){.device = i == 2}), &PLANS[i]);
        Mixer *whole = mixer_open(open_gpu((CudaOptions){0}), &PLANS[i]);
        MIXER_ADVANCE(whole, 72, 72);
        for (int position = 0; position < 18; position++)
            MIXER_ADVANCE(chunked, 1);
        mixer_advance_at_random(chunked, 2, 72, i);
        mixer_check_bits(chunked, whole);
        mixer_close(chunked);
        mixer_close(whole);
    }
}

// A graph is replayed with other records, other counts of spans, and more prompts than it expects.
static void test_graphs_follow_the_packet(void **state) {
    (void)state;
    const MixerPlan plan = {{RECURRENCE_MAMBA2, 2, 4, 64, 16, 4}, DTYPE_BF16};
    Mixer *mixer = mixer_open(open_gpu((CudaOptions){0}), &plan);
    MIXER_ADVANCE(mixer, 1, 1, 1, 1, 1);
    MIXER_ADVANCE(mixer, 0, 0, 1, 1, 1, 1, 1, 1);
    MIXER_ADVANCE(mixer, 1, 1, 1, 1, 1, 1, 1, 1);
    assert_int_equal(mixer->rig->backend->graphs_captured, 1);
    MIXER_ADVANCE(mixer, 1, 2, 1, 1); // to attention, the same mix
    MIXER_ADVANCE(mixer, 2, 2, 2, 2);
    MIXER_ADVANCE(mixer, 1, 1, 1, 1, 1, 1, 2);
    assert_int_equal(mixer->rig->backend->graphs_captured, 2);
    MIXER_ADVANCE(mixer, 18);
    MIXER_ADVANCE(mixer, 0, 17);
    MIXER_ADVANCE(mixer, 3, 3, 3, 3, 3, 3, 3, 3);
    assert_int_equal(mixer->rig->backend->graphs_captured, 3);
    check_errors(mixer);
    mixer_close(mixer);
}

static void test_a_snapshot_is_only_read(void **state) {
    (void)state;
    for (size_t i = 2; i < 4; i++) {
        Mixer *whole = mixer_open(open_gpu((CudaOptions){0}), &PLANS[i]);
        Mixer *mixer = mixer_open(open_gpu((CudaOptions){0}), &PLANS[i]);
        MIXER_ADVANCE(whole, 36);
        mixer_step(mixer, &(Stretch){0, 0, 20, STATE_EMPTY, 5}, 1);
        mixer_step(mixer, (Stretch[]){{0, 20, 1, 5, 2}, {0, 20, 9, 5, 7}}, 2);
        mixer_step(mixer, (Stretch[]){{0, 20, 2, 5, 4}, {0, 21, 3, 2, 2}, {0, 29, 6, 7, 7}}, 3);
        mixer_check_bits(mixer, whole);
        mixer_close(mixer);
        mixer_close(whole);
    }
}

static void test_a_rank_with_no_groups(void **state) {
    (void)state;
    const MixerPlan plan = {{RECURRENCE_DELTA, 0, 2, 128, 128, 4}, DTYPE_BF16};
    Mixer *mixer = mixer_open(open_gpu((CudaOptions){0}), &plan);
    assert_int_equal(mixer->rig->ops->state_record_bytes(mixer->rig->backend), 0);
    MIXER_ADVANCE(mixer, 1, 20);
    mixer_close(mixer);
}

// Nemotron-3-Nano, Nemotron-H-56B on eight ranks, Qwen3-Next, and GLM-5.3-Flash on four.
static void test_real_shapes(void **state) {
    (void)state;
    if (!REAL_GPU)
        test_skip("too large to emulate");
    const MixerPlan plans[] = {
        {{RECURRENCE_MAMBA2, 8, 8, 128, 64, 4}, DTYPE_BF16, 0, false, 2048, 2048, 40},
        {{RECURRENCE_MAMBA2, 1, 32, 256, 64, 4}, DTYPE_BF16, 0, false, 2048, 2048, 40},
        {{RECURRENCE_DELTA, 16, 2, 128, 128, 4}, DTYPE_BF16, 0, true, 2048, 2048, 40},
        {{RECURRENCE_KIMI, 16, 1, 128, 128, 4, true, -5}, DTYPE_BF16, 0, false, 2048, 2048, 40},
    };
    for (size_t i = 0; i < COUNT_OF(plans); i++) {
        Mixer *chunked = mixer_open(open_gpu((CudaOptions){0}), &plans[i]);
        Mixer *whole = mixer_open(open_gpu((CudaOptions){0}), &plans[i]);
        int lengths[MIXER_SEQUENCES], ones[MIXER_SEQUENCES];
        for (int s = 0; s < MIXER_SEQUENCES; s++) {
            lengths[s] = s == 0 ? 1000 : 24;
            ones[s] = 1;
        }
        mixer_advance(whole, lengths, MIXER_SEQUENCES);
        check_errors(whole);
        for (int position = 0; position < 24; position++)
            mixer_advance(chunked, ones, MIXER_SEQUENCES);
        for (int position = 24; position < 60; position++)
            MIXER_ADVANCE(chunked, 1);
        mixer_advance_at_random(chunked, 1, 1000, i);
        mixer_check_bits(chunked, whole);
        mixer_close(chunked);
        mixer_close(whole);
    }
}

static void test_project_input(void **state) {
    (void)state;
    const int rows[] = {1, 1, 9, 40, 136, 0};
    const char *const lists[][MAX_INPUT_PARTS + 1] = {
        {"16-bit", "16-bit", "16-bit", "16-bit", "16-bit"},
        {"nvfp4", "nvfp4", "nvfp4", "nvfp4", "nvfp4"},
        {"16-bit", "awq", "Q8_0", "awq", "16-bit", "16-bit"},
        {"act-order", "act-order", "16-bit", "fp8-weights"},
    };
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (int deterministic = 0; deterministic < 2; deterministic++)
            mixer_check_projection(open_gpu((CudaOptions){.deterministic = deterministic}),
                                   i % 2 ? DTYPE_F16 : DTYPE_BF16, lists[i], rows,
                                   i % 2 ? 2 * 0x1p-11 : 2 * 0x1p-8);
    // Here larger steps round their inputs to FP8, whose unit is 2^-4.
    const char *const fp8[] = {"fp8-row", "fp8-row", "fp8-row", "fp8-row", "16-bit", NULL};
    mixer_check_projection(open_gpu((CudaOptions){0}), DTYPE_BF16, fp8, rows, 0x1p-4);
}

static void test_other_sizes_are_refused_by_name(void **state) {
    (void)state;
    const struct {
        Recurrence shape;
        const char *words;
    } cases[] = {
        {{RECURRENCE_MAMBA2, 1, 1, 16, 64, 4}, "state sizes 64, 128 and 256, not 16"},
        {{RECURRENCE_DELTA, 1, 1, 256, 64, 4}, "key sizes 64 and 128, not 256"},
        {{RECURRENCE_DELTA, 1, 1, 64, 24, 4}, "multiple of 16 up to 128, not 24"},
        {{RECURRENCE_MAMBA2, 1, 33, 64, 64, 4}, "up to 32 heads of size 64 in a group, not 33"},
        {{RECURRENCE_MAMBA2, 1, 1, 64, 64, 5}, "2 to 4 taps, not 5"},
        {{RECURRENCE_KIMI, 1, 1, 64, 64, 4}, "a lower bound of -5 or more"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Backend *backend = open_gpu((CudaOptions){0});
        const Limits limits = mixer_limits(&(MixerPlan){cases[i].shape, DTYPE_BF16});
        Error err;
        assert_false(backend->ops->configure(backend, &limits, &err));
        if (!strstr(err.message, cases[i].words))
            test_fail("%s", err.message);
        backend->ops->close(backend);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_against_doubles),
        cmocka_unit_test(test_same_bits_for_any_chunking),
        cmocka_unit_test(test_graphs_follow_the_packet),
        cmocka_unit_test(test_a_snapshot_is_only_read),
        cmocka_unit_test(test_a_rank_with_no_groups),
        cmocka_unit_test(test_real_shapes),
        cmocka_unit_test(test_project_input),
        cmocka_unit_test(test_other_sizes_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
