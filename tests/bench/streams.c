// Times Qwen3.8-Flash-Next's own blocks for tests/bench/gpu, as ops.c times the other operations:
// as a trunk over several layers, so often in one step that the host's clock will do, less an empty
// step's time.
#include <math.h>
#include <omp.h>
#include <stdio.h>

#include "common/clock.h"
#include "tests/ops/flash.h"
#include "tests/ops/random.h"

static const char usage[] =
    "usage: bench_streams cpu|cuda streams|index|attention SECONDS LAYERS HIDDEN SEQUENCES NEW "
    "OLD\n"
    "Prints the seconds that one block takes in bfloat16, with Qwen3.8-Flash-Next's other sizes,\n"
    "for sequences of OLD tokens that get NEW more.\n";

enum { TURNS = 5, MAX_REPEATS = 1000, MAX_SIZE = 1 << 20, NOISE_BYTES = 1 << 20 };

typedef enum { BLOCK_STREAMS, BLOCK_INDEX, BLOCK_ATTENTION, BLOCKS } Block;

typedef struct {
    FlashShape shape;
    Block block;
    int layers, new_tokens, old_tokens;
    Flash *flash;
    char **own; // what each layer has to itself: its matrices, or its cache
} Bench;

static size_t matrix_bytes(const Rig *rig, const Matrix *matrix) {
    return rig->ops->matrix_bytes(rig->backend, matrix->type, matrix->rows, matrix->cols);
}

static void trunk(void *context) {
    const Bench *bench = context;
    const Rig *rig = bench->flash->rig;
    StreamsOp streams = bench->flash->junctions[2];
    IndexOp index = bench->flash->index;
    AttentionOp attention = bench->flash->attention;
    streams.spread = SPREAD_ADD;
    for (int i = 0; i < bench->layers; i++) {
        attention.cache = index.cache = streams.down.data = bench->own[i];
        if (bench->block == BLOCK_STREAMS) {
            streams.shares.data = bench->own[i] + matrix_bytes(rig, &streams.down);
            streams.up.data = (char *)streams.shares.data + matrix_bytes(rig, &streams.shares);
            rig->ops->streams(rig->backend, &streams);
        } else if (bench->block == BLOCK_INDEX) {
            rig->ops->index(rig->backend, &index);
        } else {
            rig->ops->attention(rig->backend, &attention);
        }
    }
}

static double time_one_step(Bench *bench, int repeats) {
    Rig *rig = bench->flash->rig;
    const double start = clock_seconds();
    rig->ops->begin_step(rig->backend, plan_batch(bench->flash->plan));
    for (int i = 0; i < repeats; i++)
        rig->ops->forward(rig->backend, trunk, bench);
    rig_end_step(rig);
    rig_wait(rig);
    return clock_seconds() - start;
}

// Equal scores would make a choice slower than real ones do.
static void make_layers(Bench *bench) {
    const Flash *flash = bench->flash;
    const StreamsOp *streams = &flash->junctions[2];
    Rig *rig = flash->rig;
    const size_t sizes[BLOCKS] = {matrix_bytes(rig, &streams->down) +
                                      matrix_bytes(rig, &streams->shares) +
                                      matrix_bytes(rig, &streams->up),
                                  flash->index_bytes, flash->kv_bytes};
    const size_t bytes = sizes[bench->block];
    uint16_t *noise = xcalloc(NOISE_BYTES, 1);
    for (size_t i = 0; i < NOISE_BYTES / sizeof *noise; i++)
        noise[i] = float_to_bf16(random_value(1, i) / 64);
    bench->own = NEW_ARRAY(char *, bench->layers);
    for (int i = 0; i < bench->layers; i++) {
        bench->own[i] = rig_alloc(rig, bytes);
        Error err;
        for (size_t at = 0; at < bytes; at += NOISE_BYTES)
            assert_true(rig->ops->upload(rig->backend, bench->own[i] + at, noise,
                                         MIN(NOISE_BYTES, bytes - at), &err));
    }
    free(noise);
}

// The old tokens get their blocks in steps that run nothing. One more makes the streams and
// queries.
static void make_contexts(Bench *bench) {
    Flash *flash = bench->flash;
    Rig *rig = flash->rig;
    int *lengths = NEW_ARRAY(int, bench->shape.sequences);
    for (int slot = 0; slot < bench->shape.sequences; slot++) {
        lengths[slot] = bench->new_tokens;
        for (int left = bench->old_tokens; left > 0; left -= bench->shape.max_rows) {
            plan_clear(flash->plan);
            plan_span(flash->plan, slot, MIN(left, bench->shape.max_rows));
            time_one_step(bench, 0);
        }
    }
    const Batch *batch = flash_prepare(flash, lengths, bench->shape.sequences);
    rig->ops->begin_step(rig->backend, batch);
    rig->ops->streams(rig->backend, &flash->junctions[0]);
    rig->ops->attention_input(rig->backend, &flash->attention_input);
    rig_end_step(rig);
    rig_wait(rig);
    flash->plan->admissions.count = flash->plan->updates.count = 0;
    free(lengths);
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_block(Bench *bench, double seconds) {
    make_layers(bench);
    make_contexts(bench);
    time_one_step(bench, 2); // the first loads kernels, and the second makes the graph
    const int repeats = (int)fmin(ceil(seconds / TURNS / time_one_step(bench, 1)), MAX_REPEATS);
    double empty = INFINITY, times[TURNS];
    for (int turn = 0; turn < 4 * TURNS; turn++)
        empty = fmin(empty, time_one_step(bench, 0));
    for (int turn = 0; turn < TURNS; turn++)
        times[turn] = (time_one_step(bench, repeats) - empty) / repeats / bench->layers;
    qsort(times, TURNS, sizeof *times, compare_times);
    free((void *)bench->own);
    return times[TURNS / 2];
}

static bool parse(Bench *bench, int argc, char **argv) {
    static const char *const names[BLOCKS] = {"streams", "index", "attention"};
    FlashShape *shape = &bench->shape;
    int *const sizes[] = {&bench->layers, &shape->hidden, &shape->sequences, &bench->new_tokens,
                          &bench->old_tokens};
    if (argc != 4 + COUNT_OF(sizes))
        return false;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char *end;
        const long size = strtol(argv[4 + i], &end, 10);
        if (*end || size < (sizes[i] != &bench->old_tokens) || size > MAX_SIZE)
            return false;
        *sizes[i] = (int)size;
    }
    while (bench->block < BLOCKS && strcmp(argv[2], names[bench->block]) != 0)
        bench->block++;
    return (strcmp(argv[1], "cuda") == 0 || strcmp(argv[1], "cpu") == 0) && bench->block < BLOCKS &&
           strtod(argv[3], NULL) > 0 && shape->sequences <= MAX_SIZE / bench->new_tokens;
}

int main(int argc, char **argv) {
    Bench bench = {{DTYPE_BF16,
                    0,
                    {4, 320},
                    {2, 1, 8, 1},
                    {4, 128, 4, 512},
                    {24, 2, 12, 0, 256, 192, true},
                    .table_type = DTYPE_BF16}};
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
        fprintf(stderr, "bench_streams: %s\n", err.message);
        return 1;
    }
    bench.flash = flash_open(backend, &bench.shape, false);
    printf("%.9f\n", time_block(&bench, strtod(argv[3], NULL)));
    flash_close(bench.flash);
    return 0;
}
