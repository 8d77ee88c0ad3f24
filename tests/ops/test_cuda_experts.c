// Mixtures of experts on CUDA, against the reference that the CPU's are held to. It runs on a GPU,
// and with EMULATED on both emulated devices.
#include "tests/ops/mixture.h"
#include "tests/ops/ranks.h"

typedef enum { WGMMA, MMA_SYNC, WAYS } Way;

// As the families have them, but small. Tiles, stages and units are all left partly filled.
static const Blend blends[] = {
    {DTYPE_BF16, 136, 8, 2, 72, 0, 8, .renormalizes = true},
    {DTYPE_F16, 72, 40, 3, 24, 0, 8, .ties = true},
    {DTYPE_BF16, 64, 24, 6, 136, 272, 8, .ungated = true, .scoring = SCORES_SIGMOID,
     .renormalizes = true, .groups = 6, .top_groups = 3},
    {DTYPE_F16, 24, 512, 10, 8, 40, 8, .shared_gate = true, .renormalizes = true, .limit = 1},
    {DTYPE_F16, 40, 2, 2, 1856, 0, 64, .ungated = true, .scoring = SCORES_SIGMOID},
    {DTYPE_BF16, 56, 0, 0, 0, 152, 8, .ungated = true},
    {DTYPE_BF16, 256, 3, 2, 96, 64, 32, .format = "Q4_K", .down_format = "Q6_K",
     .shared_format = "16-bit"},
    {DTYPE_BF16, 144, 3, 2, 192, 320, 64, .ungated = true, .format = "fp8-block"},
    {DTYPE_F16, 192, 3, 2, 64, 72, 8, .format = "awq", .shared_format = "act-order"},
    {DTYPE_BF16, 72, 33, 32, 24, 40, 8, .ungated = true, .bottleneck = 48},
    {DTYPE_F16, 160, 3, 2, 64, 32, 16, .format = "nvfp4", .bottleneck = 144},
};

// One real GPU runs the kernels of both emulated ones. Skips the test without any.
static Backend *open_gpu(Way way, CudaOptions options) {
    Error err;
    if (cuda_device_count(&err) == 0)
        test_skip(err.message);
#ifdef EMULATED
    options.device = way;
    Backend *backend = cuda_open(&options, &err);
#else
    char *given = xstrdup(getenv("ROUSE_CUDA_VARIANT") ?: "");
    char *both = xprintf("%s%s", way == MMA_SYNC ? "wgmma_prefill=0," : "", given);
    setenv("ROUSE_CUDA_VARIANT", both, 1);
    Backend *backend = cuda_open(&options, &err);
    setenv("ROUSE_CUDA_VARIANT", given, 1);
    free(given);
    free(both);
#endif
    if (!backend)
        test_fail("%s", err.message);
    return backend;
}

static Blender *open_blender(Blend blend, int max_rows, Way way, bool deterministic) {
    blend.max_rows = max_rows;
    return blender_open(open_gpu(way, (CudaOptions){.deterministic = deterministic}), &blend, NULL);
}

// The inputs, the inner activations and the outputs are each rounded once, and quantized weights
// too. A row of few outputs can be off by several times the usual.
static void check(const Blend *blend, int first, int rows, const float *out,
                  const uint16_t *chosen) {
    const double unit = blend->type == DTYPE_BF16 ? 0x1p-8 : 0x1p-11;
    blend_check(blend, first, rows, out, chosen, 4 * unit, 6 * unit);
}

// The third of the rows is the poisoned one.
static void expect_reference(Blender *blender, int rows) {
    const Blend *blend = &blender->blend;
    float *out = NEW_ARRAY(float, (size_t)rows * blend->hidden);
    uint16_t *chosen = NEW_ARRAY(uint16_t, (size_t)rows * blend->per_token + 1);
    blender_step(blender, POISONED_ROW - 2, rows, out, chosen);
    check(blend, POISONED_ROW - 2, rows, out, chosen);
    free(out);
    free(chosen);
}

static void test_each_kind(void **state) {
    (void)state;
    for (size_t i = 0; i < WAYS * COUNT_OF(blends); i++) {
        const Blend *blend = &blends[i / WAYS];
        Blender *blender = open_blender(*blend, 48, i % WAYS, false);
        expect_reference(blender, 1);
        expect_reference(blender, blend->experts > 100 ? 5 : 37);
        blender_close(blender);
    }
}

// Each takes the narrow kernel, and in turns the wide one and that of mma.sync.
static void test_each_encoding(void **state) {
    (void)state;
    for (int i = 0; i < 2 * FORMAT_COUNT; i++) {
        const int format = i / 2, turn = format + i % 2;
        const Blend blend = {turn % 2 ? DTYPE_F16 : DTYPE_BF16, 320, 2, 1, 144, 0, 16,
                             .format = FORMATS[format].name};
        Blender *blender =
            open_blender(blend, 40, i % 2 && format / 2 % 2 ? MMA_SYNC : WGMMA, false);
        expect_reference(blender, i % 2 ? 40 : 4);
        blender_close(blender);
    }
}

// The last has more pieces than a band.
static void test_each_size_of_piece(void **state) {
    (void)state;
    const Blend floats = {DTYPE_BF16, 136, 0, 0, 0, 24, 8};
    const Blend coded = {DTYPE_F16, 144, 0, 0, 0, 16, 8, .format = "fp8-row"};
    Blender *blender = open_blender(floats, 300, WGMMA, false);
    for (int rows = 50; rows < 300; rows += 32)
        expect_reference(blender, rows);
    blender_close(blender);
    blender = open_blender(coded, 640, WGMMA, false);
    expect_reference(blender, 150);
    blender_close(blender);
    blender = open_blender(floats, 600, MMA_SYNC, false);
    expect_reference(blender, 600);
    blender_close(blender);
}

// The kernel is chosen for the average, which is far below what two experts get.
static void test_crowded_experts(void **state) {
    (void)state;
    const Blend blend = {DTYPE_F16,      72, 32, 2, 80, 16, 8, .scoring = SCORES_SIGMOID,
                         .crowded = true};
    for (Way way = 0; way < WAYS; way++) {
        Blender *blender = open_blender(blend, 300, way, false);
        expect_reference(blender, way == WGMMA ? 100 : 70);
        if (way == WGMMA)
            expect_reference(blender, 290);
        blender_close(blender);
    }
}

// A graph is replayed with other choices, with and without a report, and after a sleep.
static void test_graphs(void **state) {
    (void)state;
    enum { ROWS = 3 };
    Blender *blender = open_blender(blends[0], 8, WGMMA, false);
    float *out = NEW_ARRAY(float, (size_t)2 * ROWS * blends[0].hidden);
    float *unreported = out + (size_t)ROWS * blends[0].hidden;
    uint16_t chosen[ROWS * MAX_EXPERTS_PER_TOKEN];
    for (int step = 0; step < 3; step++) {
        blender_step(blender, step * ROWS, ROWS, unreported, NULL);
        blender_step(blender, step * ROWS, ROWS, out, chosen);
        check(&blends[0], step * ROWS, ROWS, out, chosen);
        assert_memory_equal(out, unreported, sizeof *out * ROWS * blends[0].hidden);
        if (step == 1)
            rig_sleep_and_wake(blender->rig);
    }
    assert_int_equal(blender->rig->backend->graphs_captured, 1);
    free(out);
    blender_close(blender);
}

static void expect_same_bits(const Blend *blend, Way way, int rows) {
    Blender *blender = open_blender(*blend, rows, way, true);
    const size_t hidden = blend->hidden;
    float *whole = NEW_ARRAY(float, rows *hidden), *part = NEW_ARRAY(float, rows *hidden);
    blender_step(blender, 0, rows, whole, NULL);
    for (int size = 1, first = 0; first + size <= rows; first += size, size *= 6) {
        blender_step(blender, first, size, part, NULL);
        assert_memory_equal(part, whole + first * hidden, sizeof *part * size * hidden);
    }
    free(whole);
    free(part);
    blender_close(blender);
}

static void test_deterministic_rows_do_not_depend_on_the_batch(void **state) {
    (void)state;
    const Blend blend = {DTYPE_BF16, 200, 4, 2, 40, 24, 8, .shared_gate = true};
    for (Way way = 0; way < WAYS; way++) {
        expect_same_bits(&blend, way, 140);
        expect_same_bits(&blends[6], way, 50);
        expect_same_bits(&(Blend){DTYPE_F16, 40, 3, 2, 24, 8, 8, .bottleneck = 16}, way, 50);
    }
}

// Sums on the host, between ranks that are threads.
typedef struct {
    Collective base;
    const Collective *threads;
    Backend *backend;
} Relay;

static void relay_sum(const Collective *collective, void *data, size_t count, DType type) {
    const Relay *self = (const Relay *)collective;
    const size_t bytes = count * dtype_size(type);
    void *host = xcalloc(bytes, 1);
    assert_true(self->backend->ops->download(self->backend, host, data, bytes, &(Error){0}));
    self->threads->sum(self->threads, host, count, type);
    assert_true(self->backend->ops->upload(self->backend, data, host, bytes, &(Error){0}));
    free(host);
}

enum { SHARED_ROWS = 6, SHARED_HIDDEN = 128 };

typedef struct {
    Blend blend;
    Backend *backends[MAX_TEST_RANKS];
    float outs[MAX_TEST_RANKS][SHARED_ROWS * SHARED_HIDDEN];
    uint16_t chosen[MAX_TEST_RANKS][SHARED_ROWS * MAX_EXPERTS_PER_TOKEN];
} Sharing;

static void run_rank(const Collective *threads, void *context) {
    Sharing *job = context;
    const int rank = threads->rank;
    Backend *backend = job->backends[rank];
    const Relay relay = {{rank, threads->ranks, relay_sum}, threads, backend};
    Blender *blender = blender_open(backend, &job->blend, &relay.base);
    blender_step(blender, POISONED_ROW - 2, SHARED_ROWS, job->outs[rank], job->chosen[rank]);
    blender_close(blender);
}

// The first of four ranks holds nothing. Slices begin within FP8's blocks, and within AWQ's groups.
static void test_ranks(void **state) {
    (void)state;
    const char *const formats[] = {"16-bit", "fp8-block", "awq"};
    for (int i = 0; i < 6; i++) {
        Sharing job = {{DTYPE_F16, SHARED_HIDDEN, 3, 2, 176, 64, 64, .format = formats[i / 2],
                        .dealt = i % 2, .max_rows = 8, .bottleneck = i == 1 ? 32 : 0}};
        const int ranks = i < 4 ? 4 : 2;
        for (int rank = 0; rank < ranks; rank++)
            job.backends[rank] = open_gpu(rank % WAYS, (CudaOptions){0, true, i % 3 == 0});
        ranks_run(ranks, run_rank, &job);
        for (int rank = 0; rank < ranks; rank++)
            check(&job.blend, POISONED_ROW - 2, SHARED_ROWS, job.outs[rank], job.chosen[rank]);
    }
}

// Races between blocks, and between chained kernels, need a real GPU and real sizes.
static void test_real_sizes(void **state) {
    (void)state;
#ifdef EMULATED
    test_skip("the emulator is too slow for these");
#endif
    const Blend real[] = {
        {DTYPE_BF16, 2048, 16, 2, 768, 0, 64, .renormalizes = true},
        {DTYPE_BF16, 2688, 6, 2, 1856, 3712, 64, .ungated = true, .scoring = SCORES_SIGMOID},
        {DTYPE_BF16, 2048, 6, 2, 768, 0, 128, .format = "fp8-block"},
        {DTYPE_BF16, 4096, 6, 2, 2688, 5376, 128, .ungated = true, .bottleneck = 1024},
    };
    for (size_t i = 0; i < WAYS * COUNT_OF(real); i++) {
        Blender *blender = open_blender(real[i / WAYS], 128, i % WAYS, false);
        for (int rows = 1; rows <= 128; rows *= 11)
            expect_reference(blender, rows);
        blender_close(blender);
        expect_same_bits(&real[i / WAYS], i % WAYS, 4096);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_kind),
        cmocka_unit_test(test_each_encoding),
        cmocka_unit_test(test_each_size_of_piece),
        cmocka_unit_test(test_crowded_experts),
        cmocka_unit_test(test_graphs),
        cmocka_unit_test(test_deterministic_rows_do_not_depend_on_the_batch),
        cmocka_unit_test(test_ranks),
        cmocka_unit_test(test_real_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
