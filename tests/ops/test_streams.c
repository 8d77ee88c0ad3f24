// The blocks of flash.h. Built plainly, this holds the CPU to the same bits whatever runs them;
// tests/e2e holds it to transformers. With ON_CUDA or EMULATED, it holds CUDA to the CPU.
#include "tests/ops/flash.h"

// Between them they have every kernel. The last has more heads than a tile, on a rank that has a
// part of each group; and with one index head, half of its scores tie at 0.
static const FlashShape SHAPES[] = {
    {DTYPE_BF16,
     64,
     {4, 24},
     {3, 4, 8, 4},
     {4, 128, 4, 10},
     {12, 1, 12, 0, 256, 192, true},
     .table_type = DTYPE_BF16},
    {DTYPE_F16,
     48,
     {4},
     {4, 3, 16, 2},
     {19, 64, 16, 3, true},
     {4, 2, 2, 0, 128, 128},
     .table_type = DTYPE_F32,
     .is_fetched = true},
    {DTYPE_F16,
     272,
     {3},
     {2, 1, 8, 1},
     {1, 32, 1, 70},
     {20, 2, 19, 17, 64, 32, true},
     .table_type = DTYPE_BF16},
};

enum { SEQUENCES = 4 };

// Prompts, decoding that comes to be a graph, and drafts. Each step is a row.
static const int STEPS[][SEQUENCES] = {
    {90, 1, 37}, {1, 1, 1}, {1, 1, 1, 1}, {1, 1, 1, 1}, {1},           {1},
    {0, 0, 1},   {3, 0, 5}, {2, 4, 2},    {1, 2, 5},    {8, 2, 30, 2},
};

static Flash *run_steps(Backend *backend, const FlashShape *shape) {
    Flash *flash = flash_open(backend, shape, true);
    for (size_t i = 0; i < COUNT_OF(STEPS); i++)
        flash_advance(flash, STEPS[i], SEQUENCES);
    return flash;
}

// Fails unless the same tokens get the same bits in a step for each sequence.
static void check_bits(Flash *stepped, Backend *backend) {
    Flash *whole = flash_open(backend, &stepped->shape, true);
    for (int slot = 0; slot < SEQUENCES; slot++) {
        int lengths[SEQUENCES] = {0};
        lengths[slot] = stepped->plan->sequences[slot].length;
        flash_advance(whole, lengths, SEQUENCES);
    }
    flash_compare(stepped, whole, (double[SEEN_COUNT]){0});
    flash_close(whole);
    flash_close(stepped);
}

#if !defined(ON_CUDA) && !defined(EMULATED)

static void test_same_bits(void **state) {
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
        FlashShape shape = SHAPES[i];
        shape.kv_type = (KvType[]){KV_FLOATS, KV_NVFP4, KV_E4M3}[i];
        Backend *backend = rig_cpu(3, *state);
        check_bits(run_steps(backend, &shape), rig_cpu(1, NULL));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        {"same_bits_avx2", test_same_bits, .initial_state = "avx2"},
        {"same_bits_portable", test_same_bits, .initial_state = "portable"},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#else

#ifdef EMULATED
enum { REAL_GPU = false };
#else
enum { REAL_GPU = true };
#endif

// The emulator's second device has the most multiprocessors, and the least shared memory.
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

// In units of the type's rounding. The table's gate is a square root, which near 0 magnifies an
// error. A quantized cache rounds some codes the other way.
static void check_and_close(Flash *gpu, Flash *cpu) {
    const double unit = gpu->shape.type == DTYPE_BF16 ? 0x1p-8 : 0x1p-11;
    const double codes[KV_TYPES] = {0, 0.06, 0.12, 0.03, 0.25};
    const double bounds[SEEN_COUNT] = {2 * unit, 0.03, 0.03, 6 * unit + codes[gpu->shape.kv_type],
                                       4 * unit};
    flash_compare(gpu, cpu, bounds);
    flash_close(gpu);
    flash_close(cpu);
}

static void test_against_the_cpu(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
        Flash *gpu = run_steps(open_gpu((CudaOptions){.device = i != 1}), &SHAPES[i]);
        assert_true(gpu->rig->backend->graphs_captured >= 2);
        check_and_close(gpu, run_steps(rig_cpu(1, NULL), &SHAPES[i]));
    }
}

static void test_quantized_caches(void **state) {
    (void)state;
    for (KvType type = KV_E4M3; type < KV_TYPES; type++) {
        FlashShape shape = SHAPES[type % 2];
        shape.kv_type = type;
        shape.index.budget = 2;
        Flash *both[] = {flash_open(open_gpu((CudaOptions){0}), &shape, true),
                         flash_open(rig_cpu(1, NULL), &shape, true)};
        for (int i = 0; i < 4; i++)
            flash_advance(both[i % 2], (int[]){i < 2 ? 53 : 1}, 1);
        check_and_close(both[0], both[1]);
    }
}

static void test_deterministic(void **state) {
    (void)state;
    const CudaOptions options = {.deterministic = true};
    for (size_t i = 0; i < 2; i++) {
        Flash *stepped = run_steps(open_gpu(options), &SHAPES[i]);
        check_bits(stepped, open_gpu(options));
    }
}

// A step too long for a graph that drops no key, and one whose choice has more pools than a
// block has threads. Its scores go in slices, since the context could be very long.
static void test_long_prompts(void **state) {
    (void)state;
    const FlashShape shape = {DTYPE_BF16,
                              16,
                              {2, 8},
                              {2, 1, 8, 1},
                              {2, 32, 1, 1040},
                              {1, 1, 1, 0, 64, 64},
                              .table_type = DTYPE_BF16,
                              .max_rows = 1030,
                              .max_length = 1 << 16,
                              .sequences = 1};
    Flash *both[] = {flash_open(open_gpu((CudaOptions){0}), &shape, true),
                     flash_open(rig_cpu(1, NULL), &shape, true)};
    for (int i = 0; i < 4; i++)
        flash_advance(both[i % 2], (int[]){i < 2 ? 1030 : 520}, 1);
    check_and_close(both[0], both[1]);
}

// Qwen3.8-Flash-Next, and GLM-5.3-Flash's streams and index.
static void test_real_shapes(void **state) {
    (void)state;
    if (!REAL_GPU)
        test_skip("too large to emulate");
    FlashShape shape = {DTYPE_BF16,
                        2560,
                        {4, 320},
                        {3, 16, 160, 4},
                        {4, 128, 4, 512},
                        {24, 2, 12, 0, 256, 192, true},
                        .table_type = DTYPE_BF16,
                        .max_rows = 2048,
                        .max_length = 4200,
                        .sequences = 2};
    for (int model = 0; model < 2; model++) {
        Flash *both[] = {flash_open(open_gpu((CudaOptions){0}), &shape, true),
                         flash_open(rig_cpu(8, NULL), &shape, true)};
        for (int i = 0; i < 12; i++)
            flash_advance(both[i % 2], (int[]){i < 4 ? 2000 : 1, 1}, 2);
        check_and_close(both[0], both[1]);
        shape.hidden = 4096;
        shape.streams.rank = 0;
        shape.index = (IndexShape){32, 128, 4, 512, true};
    }
}

static void test_other_sizes_are_refused_by_name(void **state) {
    (void)state;
    FlashShape shapes[] = {SHAPES[0], SHAPES[0], SHAPES[0]};
    shapes[0].streams.rank = 12;
    shapes[1].ngrams.width = 4;
    shapes[2].index.size = 48;
    const char *const words[] = {"not 64 and 12", "of 8 values, not 4", "up to 128, not 48"};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        Backend *backend = open_gpu((CudaOptions){0});
        const Limits limits = flash_limits(&shapes[i]);
        Error err;
        assert_false(backend->ops->configure(backend, &limits, &err));
        if (!strstr(err.message, words[i]))
            test_fail("%s", err.message);
        backend->ops->close(backend);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_against_the_cpu),
        cmocka_unit_test(test_quantized_caches),
        cmocka_unit_test(test_deterministic),
        cmocka_unit_test(test_long_prompts),
        cmocka_unit_test(test_real_shapes),
        cmocka_unit_test(test_other_sizes_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#endif
