// Times the operations of a step one kind at a time, and the whole step, for tests/bench/gpu.
//
// A kind is timed as a server runs it: as a trunk over all layers, which on a GPU is a graph. It
// runs so often in one step that the host's clock will do, and an empty step's time is taken off.
#include <math.h>
#include <omp.h>
#include <stdio.h>

#include "common/clock.h"
#include "tests/ops/plan.h"
#include "tests/ops/random.h"
#include "tests/ops/toy.h"

static const char usage[] =
    "usage: bench_ops cpu|cuda SECONDS SHAPE CACHE BATCH KIND...\n"
    "Prints, as JSON, the seconds that each KIND takes in one step, timed for about SECONDS.\n"
    "  SHAPE  LAYERS,HIDDEN,MLP,VOCAB,HEADS,KV_HEADS,HEAD_SIZE\n"
    "  CACHE  auto, fp8, fp8_e5m2, int8 or nvfp4\n"
    "  BATCH  SEQUENCES,NEW_TOKENS,CACHED_TOKENS\n"
    "  KIND   attention_input, attention, attention_output, gated_input, mlp_output, head,\n"
    "         sample, or step for all of them together\n";

// Those of a layer come first.
typedef enum {
    KIND_ATTENTION_INPUT,
    KIND_ATTENTION,
    KIND_ATTENTION_OUTPUT,
    KIND_GATED_INPUT,
    KIND_MLP_OUTPUT,
    KIND_HEAD,
    KIND_SAMPLE, // with the head, whose logits it uses up
    KIND_STEP,
    KIND_COUNT,
} Kind;

static const char *const kind_names[KIND_COUNT] = {
    "attention_input", "attention", "attention_output", "gated_input",
    "mlp_output",      "head",      "sample",           "step",
};

static const char *const cache_names[KV_TYPES] = {"auto", "fp8", "fp8_e5m2", "int8", "nvfp4"};

enum { TURNS = 5, MAX_REPEATS = 1000, MAX_SIZE = 1 << 20, NOISE_VALUES = 1 << 22 };

typedef struct {
    bool cuda;
    double seconds;
    int sequences, new_tokens, cached_tokens;
    Toy *toy; // owns the weights, the cache and the activations
} Bench;

// A back end replays the first trunk that it was given. So each kind has one of its own, which
// works on the toy's memory.
typedef struct {
    const Toy *toy;
    Kind kind;
    Rig *rig;
    Plan *plan;
} Trial;

static Backend *open_backend(const Bench *bench) {
    Error err;
    Backend *backend = bench->cuda ? cuda_open(&(CudaOptions){0}, &err)
                                   : cpu_open(omp_get_max_threads(), NULL, &err);
    if (!backend) {
        fprintf(stderr, "bench_ops: %s\n", err.message);
        exit(1);
    }
    return backend;
}

// The cached tokens get their blocks, and are never run.
static Plan *plan_step(const Bench *bench) {
    Limits limits = bench->toy->rig->limits;
    limits.max_rows += bench->cached_tokens;
    Plan *plan = plan_new(&limits, bench->toy->block_count);
    for (int slot = 0; slot < bench->sequences; slot++) {
        plan_span(plan, slot, bench->cached_tokens);
        plan->spans.count = plan->tokens.count = 0;
    }
    for (int slot = 0; slot < bench->sequences; slot++) {
        plan_span(plan, slot, bench->new_tokens);
        plan_pick(plan, bench->new_tokens - 1, TARGET_SAMPLE, TOP_NONE);
    }
    return plan;
}

// In any layout, a cache is an array of values. Read as codes and scales, they are finite too.
static void fill_caches(const Toy *toy) {
    Rig *rig = toy->rig;
    const size_t bytes = toy->block_count * rig->ops->kv_block_bytes(rig->backend);
    const size_t count = MIN(NOISE_VALUES, bytes / sizeof(uint16_t));
    uint16_t *noise = NEW_ARRAY(uint16_t, count);
    for (size_t i = 0; i < count; i++)
        convert_floats(noise + i, toy->shape.type, &(float){random_value(0, i)}, DTYPE_F32, 1);
    Error err;
    for (int i = 0; i < toy->shape.layers; i++)
        for (size_t at = 0; at < bytes; at += count * sizeof *noise)
            if (!rig->ops->upload(rig->backend, (char *)toy->layers[i].attention_input.cache + at,
                                  noise, MIN(count * sizeof *noise, bytes - at), &err))
                test_fail("%s", err.message);
    free(noise);
}

static void run_layer(Backend *backend, const Layer *layer, Kind kind) {
    const Ops *ops = backend->ops;
    const bool all = kind == KIND_STEP;
    if (all || kind == KIND_ATTENTION_INPUT)
        ops->attention_input(backend, &layer->attention_input);
    if (all || kind == KIND_ATTENTION)
        ops->attention(backend, &layer->attention);
    if (all || kind == KIND_ATTENTION_OUTPUT)
        ops->project_add(backend, &layer->attention_output);
    if (all || kind == KIND_GATED_INPUT)
        ops->gated_input(backend, &layer->gated_input);
    if (all || kind == KIND_MLP_OUTPUT)
        ops->project_add(backend, &layer->mlp_output);
}

static void trunk(void *context) {
    const Trial *trial = context;
    Backend *backend = trial->rig->backend;
    if (trial->kind == KIND_STEP)
        backend->ops->embed(backend, &trial->toy->embed);
    for (int i = 0; i < trial->toy->shape.layers; i++)
        run_layer(backend, &trial->toy->layers[i], trial->kind);
}

static void launch(Trial *trial, int repeats) {
    Backend *backend = trial->rig->backend;
    const Kind kind = trial->kind;
    HeadOp head = trial->toy->head;
    head.count = (int)trial->plan->picks.count;
    backend->ops->begin_step(backend, plan_batch(trial->plan));
    for (int i = 0; i < repeats; i++) {
        if (kind < KIND_HEAD || kind == KIND_STEP)
            backend->ops->forward(backend, trunk, trial);
        if (kind >= KIND_HEAD)
            backend->ops->head(backend, &head);
        if (kind >= KIND_SAMPLE)
            backend->ops->sample(backend, &(SampleOp){head.logits, 0, head.count});
    }
    rig_end_step(trial->rig);
    trial->plan->admissions.count = trial->plan->updates.count = 0; // the back end has them now
}

static double time_one_step(Trial *trial, int repeats) {
    const double start = clock_seconds();
    launch(trial, repeats);
    const Results *results = rig_wait(trial->rig);
    if (trial->kind >= KIND_SAMPLE && repeats > 0 && results->tokens[0] < 0)
        test_fail("the logits are not finite");
    return clock_seconds() - start;
}

// Whole steps overlap as a server's do, and keep what an empty one costs.
static double time_whole_steps(Trial *trial, int repeats) {
    const double start = clock_seconds();
    launch(trial, 1);
    for (int i = 1; i < repeats; i++) {
        launch(trial, 1);
        rig_wait(trial->rig);
    }
    rig_wait(trial->rig);
    return (clock_seconds() - start) / repeats;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_kind(const Bench *bench, Kind kind) {
    Trial trial = {bench->toy, kind, rig_open(open_backend(bench), &bench->toy->rig->limits),
                   plan_step(bench)};
    time_one_step(&trial, 2); // the first loads kernels, and the second makes the graph
    const double once = time_one_step(&trial, 1);
    const int repeats = (int)fmin(ceil(bench->seconds / TURNS / once), MAX_REPEATS);
    double empty = INFINITY, times[TURNS];
    for (int turn = 0; turn < 4 * TURNS; turn++)
        empty = fmin(empty, time_one_step(&trial, 0));
    for (int turn = 0; turn < TURNS; turn++)
        times[turn] = kind == KIND_STEP ? time_whole_steps(&trial, repeats)
                                        : (time_one_step(&trial, repeats) - empty) / repeats;
    qsort(times, TURNS, sizeof *times, compare_times);
    plan_free(trial.plan);
    rig_close(trial.rig);
    return times[TURNS / 2];
}

// A whole step leaves real activations for each kind to read.
static void open_toy(Bench *bench, Shape shape) {
    shape.type = DTYPE_BF16;
    shape.heads.group = shape.heads.query / shape.heads.kv;
    shape.repeat_rows = true;
    shape.mlp_leaf = 128;
    shape.max_slots = shape.max_logit_rows = bench->sequences;
    shape.max_rows = MAX(bench->sequences * bench->new_tokens, 16);
    shape.max_length = bench->cached_tokens + bench->new_tokens + 1;
    shape.cache_tokens = bench->sequences * shape.max_length;
    bench->toy = toy_open(open_backend(bench), &shape, NULL);
    fill_caches(bench->toy);
    Plan *plan = plan_step(bench);
    toy_step(bench->toy, plan_batch(plan), true);
    if (rig_wait(bench->toy->rig)->tokens[0] < 0)
        test_fail("the logits are not finite");
    plan_free(plan);
}

// Reads numbers with commas between them. Only the last may be 0.
static bool parse_sizes(int *const *sizes, int count, const char *text) {
    for (int i = 0; i < count; i++) {
        char *end;
        const long size = strtol(text, &end, 10);
        const bool last = i == count - 1;
        if (end == text || *end != (last ? '\0' : ',') || size < !last || size > MAX_SIZE)
            return false;
        *sizes[i] = (int)size;
        text = end + 1;
    }
    return true;
}

// `count` if there is no such name.
static int index_of(const char *name, const char *const *names, int count) {
    int index = 0;
    while (index < count && strcmp(name, names[index]) != 0)
        index++;
    return index;
}

static bool parse(Bench *bench, Shape *shape, int argc, char **argv) {
    if (argc < 7)
        return false;
    int *const sizes[] = {&shape->layers,      &shape->hidden,   &shape->mlp,       &shape->vocab,
                          &shape->heads.query, &shape->heads.kv, &shape->heads.size};
    int *const batch[] = {&bench->sequences, &bench->new_tokens, &bench->cached_tokens};
    bench->cuda = strcmp(argv[1], "cuda") == 0;
    bench->seconds = strtod(argv[2], NULL);
    shape->kv_type = index_of(argv[4], cache_names, KV_TYPES);
    bool ok = (bench->cuda || strcmp(argv[1], "cpu") == 0) && bench->seconds > 0 &&
              parse_sizes(sizes, COUNT_OF(sizes), argv[3]) && shape->kv_type < KV_TYPES &&
              parse_sizes(batch, COUNT_OF(batch), argv[5]);
    for (int i = 6; i < argc; i++)
        ok &= index_of(argv[i], kind_names, KIND_COUNT) < KIND_COUNT;
    return ok;
}

int main(int argc, char **argv) {
    Bench bench = {0};
    Shape shape = {0};
    if (!parse(&bench, &shape, argc, argv)) {
        fputs(usage, stderr);
        return 2;
    }
    setenv("CMOCKA_TEST_ABORT", "1", 1); // or a failure outside a test would print nothing
    open_toy(&bench, shape);
    double head = 0;
    for (int i = 6; i < argc; i++) {
        const Kind kind = index_of(argv[i], kind_names, KIND_COUNT);
        if (head == 0 && (kind == KIND_HEAD || kind == KIND_SAMPLE))
            head = time_kind(&bench, KIND_HEAD);
        const double seconds = kind == KIND_HEAD ? head : time_kind(&bench, kind);
        printf("%s\"%s\": %.9f", i == 6 ? "{" : ", ", argv[i],
               kind == KIND_SAMPLE ? seconds - head : seconds);
    }
    puts("}");
    toy_close(bench.toy);
    return 0;
}
