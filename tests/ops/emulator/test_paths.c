// The paths of the CUDA back end that depend on how it is built: each kernel variant, split and
// folded sums, several ranks, padding, and transfers that outgrow their buffers. It runs on a GPU,
// and with EMULATED on both emulated devices.
#include "kernels/cuda/tiling.h"
#include "tests/ops/probe.h"
#include "tests/ops/random.h"
#include "tests/ops/ranks.h"
#include "tests/ops/sampler_cases.h"
#include "tests/ops/transcript.h"

#ifdef EMULATED
#include "tests/ops/emulator/emulator.h"
enum { DEVICES = 2 };
#else
enum { DEVICES = 1 };
#endif

// In units of the 16-bit type's rounding error, and for the reasons given in tests/ops/test_cuda.c.
static const Bound BOUNDS[OP_COUNT] = {
    [OP_ATTENTION_INPUT] = {6, 1.5}, [OP_ATTENTION] = {24, 4}, [OP_ATTENTION_OUTPUT] = {2, 1},
    [OP_GATED_INPUT] = {24, 4},      [OP_MLP_OUTPUT] = {2, 1}, [OP_HEAD] = {5, 1.5},
};

static void need_gpu(void) {
    Error err;
    if (cuda_device_count(&err) == 0)
        test_skip(err.message);
}

static Backend *open_gpu(CudaOptions options) {
    need_gpu();
    Error err;
    options.device %= DEVICES;
    Backend *backend = cuda_open(&options, &err);
    if (!backend)
        test_fail("%s", err.message);
    return backend;
}

// Opens with `settings` after those of ROUSE_CUDA_VARIANT. NULL and `err` if that fails.
static Backend *try_variant(CudaOptions options, const char *settings, Error *err) {
    need_gpu();
    char *given = xstrdup(getenv("ROUSE_CUDA_VARIANT") ?: "");
    char *both = xprintf("%s%s%s", given, *given ? "," : "", settings);
    setenv("ROUSE_CUDA_VARIANT", both, 1);
    options.device %= DEVICES;
    Backend *backend = cuda_open(&options, err);
    setenv("ROUSE_CUDA_VARIANT", given, 1);
    free(given);
    free(both);
    return backend;
}

static Backend *open_variant(CudaOptions options, const char *settings) {
    Error err;
    Backend *backend = try_variant(options, settings, &err);
    if (!backend)
        test_fail("%s", err.message);
    return backend;
}

// An odd device attends with mma.sync, so that one real GPU runs the kernels of both emulated ones.
static Backend *open_either(CudaOptions options) {
    return open_variant(options, options.device % 2 ? "wgmma_prefill=0,wgmma_decode=0" : "");
}

static void compare_with_cpu(const Shape *shape, Backend *backend, const Lengths *script,
                             size_t steps) {
    Toy *gpu = probe_open(backend, shape), *cpu = probe_open(rig_cpu(1, NULL), shape);
    // Among thousands of rows, a few have scores so sharp that the keys' rounding outweighs all
    // else.
    gpu->layers->attention.scale = cpu->layers->attention.scale /= 2;
    Plan *plan = plan_new(&gpu->rig->limits, gpu->block_count);
    for (size_t i = 0; i < steps; i++) {
        const Batch *batch = probe_plan(plan, script[i]);
        probe_compare(&gpu->shape, batch, probe_step(gpu, batch), probe_step(cpu, batch), BOUNDS,
                      shape->type == DTYPE_BF16 ? 0x1p-8 : 0x1p-11);
    }
    plan_free(plan);
    toy_close(gpu);
    toy_close(cpu);
}

// Whole and split tiles of both widths, alone and mixed, past the second segment. The emulator
// stops soon after the first for the larger heads, but for deterministic mode at size 128.
static void test_attention_variants(void **state) {
    (void)state;
    Lengths script[] = {{600, 3},   {450, 1},   {20},    {1}, {1, 40},
                        {1, 1, 24}, {1, 1, 24}, {20, 1}, {2}, {2}};
    for (int mix = 0; mix < 12; mix++) {
        const int size = 64 << mix % 3;
        const Shape shape = {
            .type = mix / 3 % 2 ? DTYPE_F16 : DTYPE_BF16,
            .hidden = 72,
            .mlp = 104,
            .vocab = 90,
            .heads = mix % 5 == 0 ? (Heads){3, 2, 3, 2, size} : (Heads){2, 1, 2, 0, size},
            .window = mix % 4 == 3 || mix == 4 || mix == 9 ? 300 : 0,
            .block_size = mix % 4 == 1 ? 256 : 16,
            .max_rows = 640,
            .max_slots = 4,
            .max_length = 1110,
        };
        const bool whole = DEVICES == 1 || size == 64 || (size == 128 && mix >= 6);
        script[0][0] = whole ? 600 : 300;
        script[1][0] = whole ? 450 : 230;
        const CudaOptions options = {.device = mix / 2, .deterministic = mix >= 6};
        compare_with_cpu(&shape, open_either(options), script, COUNT_OF(script));
    }
}

// Blocks that stay draw many pieces, of uneven groups. Decoding may also keep the other kernel.
static void test_more_pieces_than_blocks(void **state) {
    (void)state;
    const int sequences = DEVICES == 1 ? 300 : 14, prompt = DEVICES == 1 ? 1500 : 45;
    const Shape shape = {
        DTYPE_BF16,      72, 104, 90, {12, 2, 7, 1, 64}, .max_length = 2048, .max_rows = 2048,
        .max_slots = 300};
    for (int mix = 0; mix < 2; mix++) {
        Toy *gpu =
            probe_open(open_variant((CudaOptions){0}, mix ? "wgmma_decode=0,chain=0" : ""), &shape);
        Toy *cpu = probe_open(rig_cpu(1, NULL), &shape);
        gpu->layers->attention.scale = cpu->layers->attention.scale /= 2;
        Plan *plan = plan_new(&gpu->rig->limits, gpu->block_count);
        for (int step = 0; step < 3; step++) {
            const Batch *batch = step == 1 ? probe_plan(plan, (Lengths){prompt, 1, 4})
                                           : probe_plan_decode(plan, sequences);
            probe_compare(&gpu->shape, batch, probe_step(gpu, batch), probe_step(cpu, batch),
                          BOUNDS, 0x1p-8);
        }
        plan_free(plan);
        toy_close(gpu);
        toy_close(cpu);
    }
}

// Rows wider than a ring and than one round of the norm's loads, held in shared memory or not.
static void test_skinny_variants(void **state) {
    (void)state;
    static const Lengths script[] = {{1}, {2}, {1, 2}, {4, 4}, {7, 4}, {20, 9}};
    for (int mix = 0; mix < 4; mix++) {
        const Shape shape = {
            .type = mix % 2 ? DTYPE_F16 : DTYPE_BF16,
            .hidden = mix < 2 ? 4616 : 136,
            .mlp = mix < 2 ? 104 : 4616,
            .vocab = 48,
            .heads = {1, 1, 1, 0, mix < 2 ? 64 : 32 << mix},
            .biases = mix != 1,
            .head_norms = mix == 3,
            .max_rows = 30,
        };
        compare_with_cpu(&shape, open_gpu((CudaOptions){mix + mix / 2}), script, COUNT_OF(script));
    }
}

// Deterministic mode is quick at small batches only if cuBLASLt sums as the skinny kernel does. If
// this fails on a GPU, results are still right, since the back end then keeps to cuBLASLt.
static void test_skinny_sums_as_the_library_does(void **state) {
    (void)state;
    for (int mix = 0; mix < 2; mix++) {
        Shape shape = {mix ? DTYPE_F16 : DTYPE_BF16,
                       264,
                       136,
                       40,
                       {2, 1, 2, 0, 64},
                       .biases = true,
                       .head_norms = mix};
        if (DEVICES == 1)
            shape = (Shape){shape.type,         4096, 14336, 32000,
                            {32, 8, 4, 0, 128}, true, mix,   .repeat_rows = true};
        const CudaOptions options = {.deterministic = true};
        Schedule schedule = {{40, 12, 3}, 40};
        Toy *library = toy_open(open_variant(options, "skinny_rows=0"), &shape, NULL);
        float *expected = transcript_record(library, &schedule);
        toy_close(library);
        Toy *toy = toy_open(open_variant(options, "check_order=0"), &shape, NULL);
        for (schedule.seed = 0; schedule.seed < 2; schedule.seed++) {
            schedule.max_chunk = schedule.seed ? 2 : 25;
            transcript_expect_same(transcript_record(toy, &schedule), expected, &shape, &schedule,
                                   "the skinny kernel beside cuBLASLt");
        }
        free(expected);
        toy_close(toy);
    }
}

static void test_sampler_teams(void **state) {
    (void)state;
    sampler_check_edges(open_variant((CudaOptions){0}, "sampler_blocks=2"));
    sampler_check_stages(open_variant((CudaOptions){0}, "sampler_blocks=3"), 9001, 1);
    if (DEVICES == 1) {
        sampler_check_stages(open_variant((CudaOptions){0}, "sampler_blocks=8"), 203, 4);
        sampler_check_stages(open_variant((CudaOptions){0}, "sampler_blocks=1"), 128256, 1);
    }
}

// One token after another must give the bits of one long prefill, across segments too.
static void test_same_bits_across_segments(void **state) {
    (void)state;
    static const struct {
        int device, size, window, length;
    } cases[] = {
        {0, 64, 0, 1100},
        {0, 128, 200, SEGMENT_KEYS + 70},
        {1, 64, 600, 1100},
        {1, 256, 0, SEGMENT_KEYS + 70},
    };
    for (size_t mix = 0; mix < COUNT_OF(cases); mix++) {
        const Shape shape = {
            .type = mix == 1 ? DTYPE_F16 : DTYPE_BF16,
            .hidden = 32,
            .mlp = 8,
            .vocab = 16,
            .heads = {2, 1, 2, 0, cases[mix].size},
            .window = cases[mix].window,
            .max_rows = 1100,
            .max_slots = 3,
            .max_length = 1100,
        };
        Schedule schedule = {{cases[mix].length, 70, 2}, 1100};
        Toy *toy = toy_open(open_either((CudaOptions){cases[mix].device, .deterministic = true}),
                            &shape, NULL);
        float *expected = transcript_record(toy, &schedule);
        static const int chunks[] = {1, 30, 300};
        for (int i = DEVICES > 1 && mix != 1; i < 3; i++) {
            schedule.seed = i;
            schedule.max_chunk = chunks[i];
            transcript_expect_same(transcript_record(toy, &schedule), expected, &shape, &schedule,
                                   "other chunks");
        }
        free(expected);
        toy_close(toy);
    }
}

// The threads' collective, on device memory. It waits for the device, so it cannot be captured.
typedef struct {
    Collective base;
    const Collective *threads;
    Backend *backend;
} Relay;

static void relay(const Collective *collective, void *data, size_t count, DType type, bool gather) {
    const Relay *self = (const Relay *)collective;
    const Ops *ops = self->backend->ops;
    const size_t bytes = count * dtype_size(type) * (gather ? collective->ranks : 1);
    void *host = xcalloc(bytes, 1);
    Error err;
    assert_true(ops->download(self->backend, host, data, bytes, &err));
    if (gather)
        self->threads->gather(self->threads, host, count);
    else
        self->threads->sum(self->threads, host, count, type);
    assert_true(ops->upload(self->backend, data, host, bytes, &err));
    free(host);
}

static void relay_sum(const Collective *collective, void *data, size_t count, DType type) {
    relay(collective, data, count, type, false);
}

static void relay_gather(const Collective *collective, float *data, size_t count) {
    relay(collective, data, count, DTYPE_F32, true);
}

// Its MLP has two leaves, so the first of three ranks, and two of four, get none.
static const Shape SHARDED = {DTYPE_F16,      72,         104, 90, {6, 2, 3, 0, 64},
                              .biases = true, .layers = 2};
enum { SHARDED_ROWS = 25 };

typedef struct {
    bool deterministic;
    Schedule schedule;
    float poison; // if not 0, a bias of the last sum
    float *logits[MAX_TEST_RANKS];
} Job;

static void run_rank(const Collective *threads, void *context) {
    Job *job = context;
    Backend *backend = open_gpu((CudaOptions){threads->rank, true, job->deterministic});
    const Relay relayed = {
        {threads->rank, threads->ranks, relay_sum, relay_gather}, threads, backend};
    Toy *toy = toy_open(backend, &SHARDED, &relayed.base);
    if (job->poison != 0)
        rig_put(toy->rig, (void *)toy->layers[1].mlp_output.linear.bias, DTYPE_F32, &job->poison,
                1);
    job->logits[threads->rank] = transcript_record(toy, &job->schedule);
    toy_close(toy);
}

static float *run_job(int ranks, Job job) {
    ranks_run(ranks, run_rank, &job);
    for (int rank = 1; rank < ranks; rank++) {
        if (job.deterministic)
            assert_memory_equal(job.logits[rank], job.logits[0],
                                sizeof(float) * SHARDED_ROWS * SHARDED.vocab);
        free(job.logits[rank]);
    }
    return job.logits[0];
}

static void test_ranks(void **state) {
    (void)state;
    need_gpu();
    const Schedule whole = {{18, 5, 2}, 18}, mixed = {{18, 5, 2}, 6, 1};
    Toy *cpu = toy_open(rig_cpu(1, NULL), &SHARDED, NULL);
    float *expected = transcript_record(cpu, &whole);
    toy_close(cpu);
    for (int mix = 0; mix < 6; mix++) {
        const int ranks = 2 + mix / 2;
        const bool deterministic = mix % 2;
        float *actual = run_job(ranks, (Job){deterministic, whole});
        for (int i = 0; i < SHARDED_ROWS * SHARDED.vocab; i++)
            if (!(fabsf(actual[i] - expected[i]) < 40 * 0x1p-11F))
                test_fail("on %d ranks logit %d is %g, not %g", ranks, i, actual[i], expected[i]);
        if (deterministic)
            transcript_expect_same(run_job(ranks, (Job){true, mixed}), actual, &SHARDED, &mixed,
                                   "other batches on several ranks");
        free(actual);
    }
    free(expected);
}

static void test_integer_sums_hide_no_overflow(void **state) {
    (void)state;
    need_gpu();
    const float poisons[] = {NAN, -INFINITY, 1e7F};
    for (size_t i = 0; i < COUNT_OF(poisons); i++) {
        float *logits = run_job(3, (Job){true, {{18, 5, 2}, 18}, poisons[i]});
        for (int k = 0; k < SHARDED_ROWS * SHARDED.vocab; k++)
            assert_true(isnan(logits[k]));
        free(logits);
    }
}

// The cache starts as NaN, so its numbers count the tokens that were stored.
static void test_padding_stores_nothing(void **state) {
    (void)state;
    const Shape shape = {DTYPE_BF16, 32, 8, 16, {2, 1, 2, 0, 64}};
    Toy *toy = toy_open(open_gpu((CudaOptions){0}), &shape, NULL);
    const size_t count = toy->block_count * toy->rig->ops->kv_block_bytes(toy->rig->backend) / 2;
    float *cache = NEW_ARRAY(float, count);
    Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
    static const int counts[] = {4, 4, 3, 16, 16, 9, 5};
    for (size_t step = 0, tokens = 0; step < COUNT_OF(counts); step++) {
        toy_step(toy, probe_plan_decode(plan, counts[step]), false);
        rig_wait(toy->rig);
        rig_get(toy->rig, cache, toy->layers->attention.cache, shape.type, count);
        size_t numbers = 0;
        for (size_t i = 0; i < count; i++)
            numbers += !isnan(cache[i]);
        tokens += counts[step];
        assert_int_equal(numbers, tokens * 2 * shape.heads.size);
    }
    free(cache);
    plan_free(plan);
    toy_close(toy);
}

// Each slot allows one token, many times over, and together the lists fill several packets.
static void test_changes_larger_than_a_packet(void **state) {
    (void)state;
    enum { SLOTS = 40, VOCAB = 65536 };
    const Shape shape = {DTYPE_BF16, 8, 8, VOCAB, {1, 1, 1, 0, 64}, .max_rows = SLOTS};
    Toy *toy = toy_open(open_gpu((CudaOptions){0}), &shape, NULL);
    Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
    int32_t *ids = NEW_ARRAY(int32_t, (size_t)SLOTS * VOCAB), *list = ids;
    for (int slot = 0; slot < SLOTS; slot++, list += VOCAB) {
        for (int i = 0; i < VOCAB; i++)
            list[i] = 1000 + slot;
        plan_admit(plan, slot, (Admission){slot, GREEDY, .allowed_count = VOCAB, list});
        plan_span(plan, slot, 1);
        plan_pick(plan, 0, TARGET_SAMPLE, TOP_NONE);
    }
    toy_step(toy, plan_batch(plan), true);
    const Results *results = rig_wait(toy->rig);
    for (int slot = 0; slot < SLOTS; slot++)
        assert_int_equal(results->tokens[slot], 1000 + slot);
    free(ids);
    plan_free(plan);
    toy_close(toy);
}

static void test_uploads_larger_than_the_staging(void **state) {
    (void)state;
    enum { ROWS = 4500, COLS = 4104 };
    const size_t count = (size_t)ROWS * COLS;
    const Shape shape = {DTYPE_BF16, 8, 8, 16, {1, 1, 1, 0, 64}};
    Toy *toy = toy_open(open_gpu((CudaOptions){0}), &shape, NULL);
    Rig *rig = toy->rig;
    float *sent = NEW_ARRAY(float, count), *back = NEW_ARRAY(float, count);
    for (size_t i = 0; i < count; i++)
        sent[i] = (float)(i % 251);
    const Matrix matrix = {rig_alloc(rig, count * 2), DTYPE_BF16, ROWS, COLS};
    Error err;
    const Patch patch = {0, ROWS, 0, COLS, sent, DTYPE_F32, COLS * sizeof(float)};
    assert_true(rig->ops->write_patch(rig->backend, &matrix, &patch, &err));
    rig_get(rig, back, matrix.data, DTYPE_BF16, count);
    assert_true(memcmp((void *)back, (void *)sent, count * sizeof(float)) == 0);
    rig_put(rig, matrix.data, DTYPE_F32, sent + 1, count / 2);
    rig_get(rig, back, matrix.data, DTYPE_F32, count / 2);
    assert_true(memcmp((void *)back, (void *)(sent + 1), count / 2 * sizeof(float)) == 0);
    free(sent);
    free(back);
    toy_close(toy);
}

static void expect_refusal(Limits limits, const char *words) {
    Backend *backend = open_gpu((CudaOptions){0});
    Error err;
    assert_false(backend->ops->configure(backend, &limits, &err));
    if (!strstr(err.message, words))
        test_fail("\"%s\" does not mention %s", err.message, words);
    backend->ops->close(backend);
}

static void test_refusals(void **state) {
    (void)state;
    expect_refusal((Limits){DTYPE_F32, .heads.size = 64}, "float32");
    expect_refusal((Limits){DTYPE_F16, .heads.size = 80}, "not 80");
    expect_refusal((Limits){DTYPE_F16, .heads = {.size = 64, .unrotated = 40}}, "not 24");
    expect_refusal((Limits){DTYPE_F16, .hidden = 36, .heads.size = 64}, "not 36");
    expect_refusal((Limits){DTYPE_F16, .intermediate = 100, .heads.size = 64}, "not 100");
    Error err;
    assert_null(cuda_open(&(CudaOptions){99}, &err));
    assert_non_null(strstr(err.message, "no GPU 99"));
    static const char *const variants[] = {"chain=2", "chain=", "chain=1x", "chain", "unknown=1"};
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        assert_null(try_variant((CudaOptions){0}, variants[i], &err));
        assert_non_null(strstr(err.message, variants[i]));
    }

    // Too little memory is an error that leaves the back end usable.
    Backend *backend = open_gpu((CudaOptions){0});
    const Ops *ops = backend->ops;
    size_t free_bytes, total;
    assert_true(ops->memory_info(backend, &free_bytes, &total, &err));
    const size_t bytes = ROUND_UP(2 * total, backend->page_bytes);
    void *region = ops->reserve(backend, bytes, &err);
    assert_non_null(region);
    assert_false(ops->map(backend, region, bytes, &err));
    assert_int_equal(err.code, CODE_RESOURCE_EXHAUSTED);
    ops->release(backend, region, bytes);

    Toy *toy = toy_open(backend, &(Shape){DTYPE_BF16, 8, 8, 16, {1, 1, 1, 0, 64}}, NULL);
    Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
    ops->begin_step(backend, probe_plan_decode(plan, 1));
    toy->layers->mlp_output.linear.matrix.type = DTYPE_F16;
    ops->project_add(backend, &toy->layers->mlp_output);
    assert_false(ops->end_step(backend, &err));
    assert_non_null(strstr(err.message, "no kernel for a float16 matrix"));
    plan_free(plan);
    toy_close(toy);
}

#ifdef EMULATED
// A GPU runs these two in tests/ops/test_cuda.c.
static void test_sampler_at_full_size(void **state) {
    (void)state;
    sampler_check_stages(open_gpu((CudaOptions){0}), 203, 12);
    sampler_check_stages(open_gpu((CudaOptions){0}), 70001, 2);
}

static void test_sampler_distribution(void **state) {
    (void)state;
    sampler_check_distribution(open_gpu((CudaOptions){0}), 100);
}

static void test_decoding_replays_and_never_waits(void **state) {
    (void)state;
    const Shape shape = {DTYPE_BF16, 32, 8, 16, {2, 1, 2, 0, 64}};
    for (int eager = 0; eager < 2; eager++) {
        Toy *toy = toy_open(open_gpu((CudaOptions){.eager = eager}), &shape, NULL);
        Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
        const EmulatorCounts before = emulator_counts();
        for (int step = 0; step < 6; step++) {
            toy_step(toy, probe_plan_decode(plan, 9 + step), true);
            rig_wait(toy->rig);
        }
        assert_int_equal(emulator_counts().graphs_launched - before.graphs_launched, eager ? 0 : 5);
        assert_int_equal(emulator_counts().stream_waits, before.stream_waits);
        plan_free(plan);
        toy_close(toy);
    }
}

// The second device's cuBLASLt sums in an order of its own, which the back end has to notice.
static void test_deterministic_decoding_is_fused_where_sums_agree(void **state) {
    (void)state;
    const Shape shape = {DTYPE_F16, 264, 128, 40, {2, 1, 2, 0, 64}};
    for (int device = 0; device < DEVICES; device++) {
        Toy *toy = toy_open(open_gpu((CudaOptions){device, true, true}), &shape, NULL);
        Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
        EmulatorCounts before;
        for (int step = 0; step < 2; step++) {
            before = emulator_counts();
            toy_step(toy, probe_plan_decode(plan, 1), true);
            rig_wait(toy->rig);
        }
        assert_int_equal(emulator_counts().library_products - before.library_products, device * 5);
        assert_int_equal(emulator_counts().stream_waits, before.stream_waits);
        plan_free(plan);
        toy_close(toy);
    }
}

// Attention 20 and its merge, rowwise 6, heads 1, skinny 6, slots 2, the sampler, and the cast of
// float32. tests/ops/test_cuda_weights.c runs the other casts, and test_cuda_kv.c the quantized
// caches. This test comes last.
static void test_every_kernel_has_run(void **state) {
    (void)state;
    assert_int_equal(emulator_counts().kernels_loaded, 38);
}
#endif

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_attention_variants),
        cmocka_unit_test(test_more_pieces_than_blocks),
        cmocka_unit_test(test_skinny_variants),
        cmocka_unit_test(test_skinny_sums_as_the_library_does),
        cmocka_unit_test(test_sampler_teams),
        cmocka_unit_test(test_same_bits_across_segments),
        cmocka_unit_test(test_ranks),
        cmocka_unit_test(test_integer_sums_hide_no_overflow),
        cmocka_unit_test(test_padding_stores_nothing),
        cmocka_unit_test(test_changes_larger_than_a_packet),
        cmocka_unit_test(test_uploads_larger_than_the_staging),
        cmocka_unit_test(test_refusals),
#ifdef EMULATED
        cmocka_unit_test(test_sampler_at_full_size),
        cmocka_unit_test(test_sampler_distribution),
        cmocka_unit_test(test_decoding_replays_and_never_waits),
        cmocka_unit_test(test_deterministic_decoding_is_fused_where_sums_agree),
        cmocka_unit_test(test_every_kernel_has_run),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
