// Times latent attention for tests/bench/gpu, as ops.c times the other operations: as a trunk over
// several layers, so often in one step that the host's clock will do, less an empty step's time.
#include <math.h>
#include <omp.h>
#include <stdio.h>

#include "common/clock.h"
#include "tests/ops/latent_layer.h"

static const char usage[] =
    "usage: bench_latents cpu|cuda SECONDS LAYERS HEADS KEY ROTATED VALUE BUDGET SEQUENCES NEW "
    "OLD\n"
    "Prints the seconds that latent_attention takes in bfloat16, with a latent of 512, for\n"
    "sequences of OLD tokens that get NEW more. BUDGET is in pools of 4 tokens, or 0 for all.\n";

enum { TURNS = 5, MAX_REPEATS = 1000, MAX_SIZE = 1 << 20, POOL = 4 };

enum { SMALL_NUMBER_BYTE = 0x3c }; // in both types of activation too

typedef struct {
    LatentShape shape;
    int layers, new_tokens, old_tokens;
    LatentLayer *layer;
    void **caches;
} Bench;

static void trunk(void *context) {
    const Bench *bench = context;
    const Rig *rig = bench->layer->rig;
    LatentAttentionOp op = bench->layer->op;
    for (int i = 0; i < bench->layers; i++) {
        op.cache = bench->caches[i];
        rig->ops->latent_attention(rig->backend, &op);
    }
}

static double time_one_step(Bench *bench, int repeats) {
    Rig *rig = bench->layer->rig;
    const double start = clock_seconds();
    rig->ops->begin_step(rig->backend, plan_batch(bench->layer->plan));
    for (int i = 0; i < repeats; i++)
        rig->ops->forward(rig->backend, trunk, bench);
    rig_end_step(rig);
    rig_wait(rig);
    return clock_seconds() - start;
}

// The old tokens get their blocks, in steps that run nothing.
static void make_contexts(Bench *bench) {
    Plan *plan = bench->layer->plan;
    for (int slot = 0; slot < bench->shape.sequences; slot++) {
        for (int left = bench->old_tokens; left > 0; left -= bench->shape.max_rows) {
            plan_clear(plan);
            plan_span(plan, slot, MIN(left, bench->shape.max_rows));
            time_one_step(bench, 0);
        }
    }
    bench->caches = NEW_ARRAY(void *, bench->layers);
    for (int i = 0; i < bench->layers; i++) {
        bench->caches[i] = rig_alloc(bench->layer->rig, bench->layer->cache_bytes);
        rig_fill(bench->layer->rig, bench->caches[i], SMALL_NUMBER_BYTE, bench->layer->cache_bytes);
    }
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_layer(Bench *bench, double seconds) {
    LatentLayer *layer = bench->layer;
    make_contexts(bench);
    int *lengths = NEW_ARRAY(int, bench->shape.sequences);
    for (int slot = 0; slot < bench->shape.sequences; slot++)
        lengths[slot] = bench->new_tokens;
    latent_layer_begin(layer, lengths, bench->shape.sequences);
    free(lengths);
    layer->rig->ops->project(layer->rig->backend, &layer->projection);
    rig_end_step(layer->rig);
    rig_wait(layer->rig);
    layer->plan->admissions.count = layer->plan->updates.count = 0;
    // So that the queries last.
    layer->op.output = rig_alloc(layer->rig, sizeof(float) * bench->shape.max_rows * layer->width);

    time_one_step(bench, 2); // the first loads kernels, and the second makes the graph
    const int repeats = (int)fmin(ceil(seconds / TURNS / time_one_step(bench, 1)), MAX_REPEATS);
    double empty = INFINITY, times[TURNS];
    for (int turn = 0; turn < 4 * TURNS; turn++)
        empty = fmin(empty, time_one_step(bench, 0));
    for (int turn = 0; turn < TURNS; turn++)
        times[turn] = (time_one_step(bench, repeats) - empty) / repeats / bench->layers;
    qsort(times, TURNS, sizeof *times, compare_times);

    float output;
    rig_get(layer->rig, &output, layer->op.output, layer->rig->backend->activation_type, 1);
    if (!isfinite(output))
        test_fail("the output is not finite");
    free((void *)bench->caches);
    return times[TURNS / 2];
}

static bool parse(Bench *bench, int argc, char **argv) {
    LatentShape *shape = &bench->shape;
    int *const sizes[] = {&bench->layers,    &shape->heads,      &shape->key_size,
                          &shape->rotated,   &shape->value_size, &shape->budget,
                          &shape->sequences, &bench->new_tokens, &bench->old_tokens};
    if (argc != 3 + COUNT_OF(sizes))
        return false;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char *end;
        const long size = strtol(argv[3 + i], &end, 10);
        const bool may_be_zero = sizes[i] == &shape->rotated || sizes[i] == &shape->budget ||
                                 sizes[i] == &bench->old_tokens;
        if (*end || size < !may_be_zero || size > MAX_SIZE)
            return false;
        *sizes[i] = (int)size;
    }
    return (strcmp(argv[1], "cuda") == 0 || strcmp(argv[1], "cpu") == 0) &&
           strtod(argv[2], NULL) > 0 && shape->sequences <= MAX_SIZE / bench->new_tokens &&
           (shape->key_size | shape->rotated | shape->value_size) % 16 == 0;
}

int main(int argc, char **argv) {
    Bench bench = {{DTYPE_BF16, .size = 512, .format = "16-bit", .adjacent = true, .pool = POOL}};
    if (!parse(&bench, argc, argv)) {
        fputs(usage, stderr);
        return 2;
    }
    setenv("CMOCKA_TEST_ABORT", "1", 1); // or a failure outside a test would print nothing
    bench.shape.max_rows = MAX(bench.shape.sequences * bench.new_tokens, 64);
    bench.shape.max_length = bench.old_tokens + bench.new_tokens;
    Error err;
    Backend *backend = strcmp(argv[1], "cuda") == 0 ? cuda_open(&(CudaOptions){0}, &err)
                                                    : cpu_open(omp_get_max_threads(), NULL, &err);
    if (!backend) {
        fprintf(stderr, "bench_latents: %s\n", err.message);
        return 1;
    }
    bench.layer = latent_layer_open(backend, &bench.shape);
    printf("%.9f\n", time_layer(&bench, strtod(argv[2], NULL)));
    latent_layer_close(bench.layer);
    return 0;
}
