// Latent attention on a GPU, against double precision and for equal bits. With EMULATED, CUDA is
// played by the processor, and only small shapes run.
#include "tests/ops/latent_layer.h"

#ifdef EMULATED
enum { REAL_GPU = false };
#else
enum { REAL_GPU = true };
#endif

// The emulator's first device has so few multiprocessors that a prompt fills it. Its second has
// more, and the least shared memory.
static LatentLayer *open_layer(const LatentShape *shape, CudaOptions options) {
    Error err;
    if (cuda_device_count(&err) == 0)
        test_skip(err.message);
    options.device = REAL_GPU ? 0 : options.device;
    Backend *backend = cuda_open(&options, &err);
    if (!backend)
        test_fail("%s", err.message);
    return latent_layer_open(backend, shape);
}

// Eight operands on the way are rounded to the type, and the scores magnify those before them.
static void check_and_close(LatentLayer *layer) {
    latent_layer_check(layer, layer->shape.type == DTYPE_BF16 ? 6 * 0x1p-8 : 6 * 0x1p-11);
    latent_layer_close(layer);
}

// Neighbouring rows share a block, also across sequences. Then their keys are cut into parts.
static void test_a_prompt_and_then_decoding(void **state) {
    (void)state;
    const LatentShape shape = {DTYPE_BF16, 3, 512, 32, 64, 64, "16-bit", .adjacent = true};
    LatentLayer *layer = open_layer(&shape, (CudaOptions){0});
    LATENT_ADVANCE(layer, 1, 2, 254, 1, 17);
    for (int step = 0; step < 4; step++)
        LATENT_ADVANCE(layer, 1, step % 2, 1, 1, 1 - step % 2);
    assert_int_equal(layer->rig->backend->graphs_captured, 1);
    check_and_close(layer);
}

// Between them they have every kernel.
static void test_other_shapes(void **state) {
    (void)state;
    const LatentShape shapes[] = {
        {DTYPE_F16, 35, 512, 32, 64, 16, "16-bit"},
        {DTYPE_F16, 2, 512, 96, 64, 112, "awq", .adjacent = true},
        {DTYPE_BF16, 17, 512, 32, 0, 16, "16-bit", .budget = 2, .pool = 4},
        {DTYPE_F16, 4, 512, 64, 0, 128, "fp8-weights"},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        LatentLayer *layer = open_layer(&shapes[i], (CudaOptions){.device = i == 0});
        LATENT_ADVANCE(layer, 19, 1, 14);
        LATENT_ADVANCE(layer, 1, 1, 3);
        check_and_close(layer);
    }
}

static void test_a_selection_longer_than_a_part(void **state) {
    (void)state;
    const LatentShape shape = {DTYPE_BF16, 2, 512, 32, 0, 32, "16-bit", .budget = 32, .pool = 4};
    LatentLayer *layer = open_layer(&shape, (CudaOptions){0});
    LATENT_ADVANCE(layer, 140, 3);
    for (int step = 0; step < 4; step++)
        LATENT_ADVANCE(layer, 1, 1);
    check_and_close(layer);
}

static void test_deterministic_mode(void **state) {
    (void)state;
    const LatentShape shape = {DTYPE_BF16, 8, 512, 32, 64, 64, "16-bit", .adjacent = true};
    LatentLayer *whole = open_layer(&shape, (CudaOptions){.deterministic = true});
    LatentLayer *chunked = open_layer(&shape, (CudaOptions){.device = 1, .deterministic = true});
    LATENT_ADVANCE(whole, 262, 20); // more rows than there are records for
    LATENT_ADVANCE(chunked, 1, 17);
    LATENT_ADVANCE(chunked, 254, 1);
    LATENT_ADVANCE(chunked, 3);
    for (int step = 0; step < 4; step++)
        LATENT_ADVANCE(chunked, 1, step % 2);
    latent_layer_check_bits(chunked, whole);
    latent_layer_close(chunked);
    check_and_close(whole);
}

// DeepSeek-V3 and GLM-5.3-Flash, each on eight ranks.
static void test_real_shapes(void **state) {
    (void)state;
    if (!REAL_GPU)
        test_skip("too large to emulate");
    const LatentShape shapes[] = {
        {DTYPE_BF16, 16, 512, 128, 64, 128, "fp8-weights", true, 0, 0, 2048, 4608},
        {DTYPE_BF16, 8, 512, 256, 0, 256, "16-bit", false, 64, 4, 2048, 4608},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        LatentLayer *layer = open_layer(&shapes[i / 2], (CudaOptions){.deterministic = i % 2});
        LATENT_ADVANCE(layer, 2000, 40);
        LATENT_ADVANCE(layer, 2040, 1, 1);
        LATENT_ADVANCE(layer, 300, 1, 1, 100);
        for (int step = 0; step < 20; step++)
            LATENT_ADVANCE(layer, 1, 1, 1, 1);
        check_and_close(layer);
    }
}

static void test_other_sizes_are_refused_by_name(void **state) {
    (void)state;
    const struct {
        LatentShape shape;
        const char *words;
    } cases[] = {
        {{DTYPE_BF16, 1, 256, 32, 64, 32}, "latents of 512 channels, not 256"},
        {{DTYPE_BF16, 1, 512, 32, 32, 32}, "64 channels beside a latent, or none, not 32"},
        {{DTYPE_BF16, 1, 512, 48, 64, 32}, "multiples of 32 channels, not 48"},
    };
    Error err;
    if (cuda_device_count(&err) == 0)
        test_skip(err.message);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Backend *backend = cuda_open(&(CudaOptions){0}, &err);
        const Limits limits = latent_layer_limits(&cases[i].shape);
        assert_false(backend->ops->configure(backend, &limits, &err));
        if (!strstr(err.message, cases[i].words))
            test_fail("%s", err.message);
        backend->ops->close(backend);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_prompt_and_then_decoding),
        cmocka_unit_test(test_other_shapes),
        cmocka_unit_test(test_a_selection_longer_than_a_part),
        cmocka_unit_test(test_deterministic_mode),
        cmocka_unit_test(test_real_shapes),
        cmocka_unit_test(test_other_sizes_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
