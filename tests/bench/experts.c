// Times one layer of experts in bfloat16, with its norm, its router and its sum, for
// tests/bench/gpu.
//
// A trunk has several operations on the same weights. They take different rows, and so different
// experts, which keeps a few rows from finding their weights in the L2 cache.
#include <omp.h>
#include <stdio.h>

#include "common/clock.h"
#include "tests/ops/mixture.h"

static const char usage[] =
    "usage: bench_experts cpu|cuda SECONDS HIDDEN EXPERTS PER_TOKEN WIDTH gated|ungated FORMAT "
    "ROWS\n"
    "Prints, as JSON, the seconds that a layer takes with evenly loaded experts and with random\n"
    "choices, each timed for about SECONDS. FORMAT is 16-bit, or one of tests/ops/coded.c.\n";

enum { OPERATIONS = 8, TURNS = 5, MAX_REPEATS = 1000, MAX_SIZE = 1 << 16 };

// Beside such a residual, what a layer adds is lost. So its choices never drift.
#define AMPLITUDE 0x1p40F

typedef struct {
    Blender *blender;
    ExpertsOp ops[OPERATIONS];
    Plan *plan;
} Bench;

// The router reads an expert's logit from the column of its number.
static void write_router(const Blender *blender) {
    const Matrix *matrix = &blender->op.router.matrix;
    const int experts = blender->blend.experts;
    float *values = NEW_ARRAY(float, (size_t)experts * matrix->cols);
    for (size_t i = 0; i < (size_t)experts; i++)
        values[i * matrix->cols + i] = 1;
    const Patch patch = {
        0, experts, 0, matrix->cols, values, DTYPE_F32, matrix->cols * sizeof *values};
    Error err;
    if (!blender->rig->ops->write_patch(blender->rig->backend, matrix, &patch, &err))
        test_fail("%s", err.message);
    free(values);
}

static void write_residuals(const Bench *bench, bool even) {
    const Blend *blend = &bench->blender->blend;
    const size_t count = (size_t)blend->max_rows * blend->hidden;
    float *values = NEW_ARRAY(float, count);
    for (int op = 0; op < OPERATIONS; op++) {
        for (int i = 0; i < blend->max_rows; i++) {
            const int row = op * blend->max_rows + i;
            float *own = values + (size_t)i * blend->hidden;
            for (int col = 0; col < blend->hidden; col++)
                own[col] = AMPLITUDE * blend_input(row, col) / blend_norm_weight(col);
            for (int k = 0; even && k < blend->per_token; k++)
                own[(row * blend->per_token + k) % blend->experts] = 32 * AMPLITUDE;
        }
        rig_put(bench->blender->rig, bench->ops[op].residual, DTYPE_F32, values, count);
    }
    free(values);
}

static void trunk(void *context) {
    const Bench *bench = context;
    Backend *backend = bench->blender->rig->backend;
    for (int i = 0; i < OPERATIONS; i++)
        backend->ops->experts(backend, &bench->ops[i]);
}

static double time_step(Bench *bench, int repeats) {
    Rig *rig = bench->blender->rig;
    const double start = clock_seconds();
    rig->ops->begin_step(rig->backend, plan_batch(bench->plan));
    for (int i = 0; i < repeats; i++)
        rig->ops->forward(rig->backend, trunk, bench);
    rig_end_step(rig);
    rig_wait(rig);
    return clock_seconds() - start;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// The median of a few turns, less an empty step.
static double time_layer(Bench *bench, double seconds, bool even) {
    write_residuals(bench, even);
    time_step(bench, 2); // the first loads kernels, and the second makes the graph
    const int repeats = (int)fmin(ceil(seconds / TURNS / time_step(bench, 1)), MAX_REPEATS);
    double empty = INFINITY, times[TURNS];
    for (int turn = 0; turn < 4 * TURNS; turn++)
        empty = fmin(empty, time_step(bench, 0));
    for (int turn = 0; turn < TURNS; turn++)
        times[turn] = (time_step(bench, repeats) - empty) / repeats / OPERATIONS;
    qsort(times, TURNS, sizeof *times, compare_times);
    float first;
    rig_get(bench->blender->rig, &first, bench->ops->residual, DTYPE_F32, 1);
    if (!isfinite(first))
        test_fail("the residual is not finite");
    return times[TURNS / 2];
}

// 0 if it is none.
static int size_in(const char *text) {
    char *end;
    const long size = strtol(text, &end, 10);
    return *end || size < 0 || size > MAX_SIZE ? 0 : (int)size;
}

static bool parse(Blend *blend, int argc, char **argv) {
    if (argc != 10)
        return false;
    *blend = (Blend){
        .type = DTYPE_BF16,
        .hidden = size_in(argv[3]),
        .experts = size_in(argv[4]),
        .per_token = size_in(argv[5]),
        .width = size_in(argv[6]),
        .leaf = 64,
        .ungated = strcmp(argv[7], "ungated") == 0,
        .renormalizes = true,
        .format = argv[8],
        .cloned = true,
        .max_rows = size_in(argv[9]),
    };
    return (strcmp(argv[1], "cuda") == 0 || strcmp(argv[1], "cpu") == 0) &&
           strtod(argv[2], NULL) > 0 && (blend->ungated || strcmp(argv[7], "gated") == 0) &&
           blend->per_token > 0 && blend->hidden >= blend->experts && blend->experts > 0 &&
           blend->width > 0 && blend->max_rows > 0;
}

int main(int argc, char **argv) {
    Blend blend;
    if (!parse(&blend, argc, argv)) {
        fputs(usage, stderr);
        return 2;
    }
    setenv("CMOCKA_TEST_ABORT", "1", 1); // or a failure outside a test would print nothing
    Error err;
    Backend *backend = strcmp(argv[1], "cuda") == 0 ? cuda_open(&(CudaOptions){0}, &err)
                                                    : cpu_open(omp_get_max_threads(), NULL, &err);
    if (!backend) {
        fprintf(stderr, "bench_experts: %s\n", err.message);
        return 1;
    }
    Bench bench = {blender_open(backend, &blend, NULL)};
    Rig *rig = bench.blender->rig;
    write_router(bench.blender);
    for (int i = 0; i < OPERATIONS; i++) {
        bench.ops[i] = bench.blender->op;
        bench.ops[i].residual = rig_alloc(rig, sizeof(float) * blend.max_rows * blend.hidden);
    }
    bench.plan = plan_new(&rig->limits, CEIL_DIV(blend.max_rows, rig->limits.block_size));
    plan_span(bench.plan, 0, blend.max_rows);
    const double seconds = strtod(argv[2], NULL), even = time_layer(&bench, seconds, true);
    printf("{\"even\": %.9f, \"random\": %.9f}\n", even, time_layer(&bench, seconds, false));
    plan_free(bench.plan);
    blender_close(bench.blender);
    return 0;
}
