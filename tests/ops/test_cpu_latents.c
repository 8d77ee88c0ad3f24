// Latent attention on the CPU, against double precision and for equal bits.
#include "tests/ops/latent_layer.h"

static const LatentShape SHAPES[] = {
    {DTYPE_F32, 19, 48, 16, 16, 48, "16-bit", .adjacent = true},
    {DTYPE_F32, 2, 128, 80, 32, 16, "awq"},
    {DTYPE_BF16, 3, 128, 32, 0, 32, "fp8-weights", .budget = 70, .pool = 4},
    {DTYPE_F16, 1, 16, 16, 0, 16, "16-bit", .budget = 2, .pool = 3},
};

static LatentLayer *run_whole(const LatentShape *shape) {
    LatentLayer *layer = latent_layer_open(rig_cpu(1, NULL), shape);
    LATENT_ADVANCE(layer, 300, 20);
    return layer;
}

static void test_against_doubles(void **state) {
    (void)state;
    const double bounds[] = {[DTYPE_F32] = 1e-5, [DTYPE_BF16] = 0x1p-6, [DTYPE_F16] = 0x1p-8};
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
        LatentLayer *layer = run_whole(&SHAPES[i]);
        LATENT_ADVANCE(layer, 1, 1, 1);
        latent_layer_check(layer, bounds[SHAPES[i].type]);
        latent_layer_close(layer);
    }
}

// With threads, the last steps' splits are tasks of their own.
static void test_same_bits_for_any_chunking(void **isa) {
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
        LatentLayer *chunked = latent_layer_open(rig_cpu(2, *isa), &SHAPES[i]);
        LatentLayer *whole = run_whole(&SHAPES[i]);
        LATENT_ADVANCE(chunked, 1, 17);
        LATENT_ADVANCE(chunked, 254, 1);
        LATENT_ADVANCE(chunked, 2);
        LATENT_ADVANCE(chunked, 41, 1);
        LATENT_ADVANCE(chunked, 1, 1);
        LATENT_ADVANCE(chunked, 1);
        latent_layer_check_bits(chunked, whole);
        latent_layer_close(chunked);
        latent_layer_close(whole);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_against_doubles),
        cmocka_unit_test_prestate(test_same_bits_for_any_chunking, "avx512"),
        cmocka_unit_test_prestate(test_same_bits_for_any_chunking, "avx2"),
        cmocka_unit_test_prestate(test_same_bits_for_any_chunking, "portable"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
