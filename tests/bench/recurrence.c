// Times a recurrent layer for tests/bench/gpu, as ops.c times the other operations: as a trunk over
// several layers, so often in one step that the host's clock will do, less an empty step's time.
#include <math.h>
#include <omp.h>
#include <stdio.h>

#include "common/clock.h"
#include "tests/ops/mixer.h"
#include "tests/ops/random.h"

static const char usage[] =
    "usage: bench_recurrence cpu|cuda SECONDS mamba2|delta|kimi SHAPE BATCH\n"
    "Prints, as JSON, the seconds that one layer takes in bfloat16: "
    "\"recur\" alone, and the whole\n"
    "\"sublayer\" with both projections. Each is timed for about SECONDS.\n"
    "  SHAPE  LAYERS,HIDDEN,GROUPS,HEADS_IN_A_GROUP,KEY_SIZE,VALUE_SIZE\n"
    "  BATCH  SEQUENCES,NEW_TOKENS\n";

enum { TURNS = 5, MAX_REPEATS = 1000, MAX_SIZE = 1 << 16, NOISE_ROWS = 16 };

enum { PROJECTED_LAYERS = 8 }; // so many real ones have more weights than any cache holds

// On CUDA a token's cost depends on its place among each 16. Sequences start all over these.
enum { PLACES = 16, PLACE_STRIDE = 7 };

typedef struct {
    bool cuda;
    double seconds;
    MixerPlan plan;
    int layers, new_tokens;
} Bench;

typedef struct {
    ProjectInputOp input;
    RecurOp recur;
    ProjectAddOp output;
} Layer;

// A back end replays the first trunk that it was given, so each timing has one of its own.
typedef struct {
    const Bench *bench;
    bool projects;
    Mixer *mixer;
    Layer *layers;
    Batch batch;
} Trial;

static Backend *open_backend(const Bench *bench) {
    Error err;
    Backend *backend = bench->cuda ? cuda_open(&(CudaOptions){0}, &err)
                                   : cpu_open(omp_get_max_threads(), NULL, &err);
    if (!backend) {
        fprintf(stderr, "bench_recurrence: %s\n", err.message);
        exit(1);
    }
    return backend;
}

// Its rows repeat, so that it is quick to make.
static Matrix random_matrix(Rig *rig, int rows, int cols) {
    const size_t bytes = rig->ops->matrix_bytes(rig->backend, DTYPE_BF16, rows, cols);
    const Matrix matrix = {rig_alloc(rig, bytes), DTYPE_BF16, rows, cols};
    uint16_t *values = NEW_ARRAY(uint16_t, (size_t)rows * cols);
    const size_t period = (size_t)NOISE_ROWS * cols;
    for (size_t i = 0; i < (size_t)rows * cols; i++)
        values[i] =
            i < period ? float_to_bf16(random_value(0, i) / sqrtf(cols)) : values[i - period];
    const Patch patch = {0, rows, 0, cols, values, DTYPE_BF16, cols * sizeof *values};
    Error err;
    rig_fill(rig, matrix.data, 0, bytes);
    if (!rig->ops->write_patch(rig->backend, &matrix, &patch, &err))
        test_fail("%s", err.message);
    free(values);
    return matrix;
}

static float *random_floats(Rig *rig, size_t count) {
    float *values = NEW_ARRAY(float, count), *data = rig_alloc(rig, count * sizeof *data);
    for (size_t i = 0; i < count; i++)
        values[i] = random_value(1, i);
    rig_put(rig, data, DTYPE_F32, values, count);
    free(values);
    return data;
}

static void make_layers(Trial *trial) {
    const Mixer *mixer = trial->mixer;
    Rig *rig = mixer->rig;
    const int hidden = rig->limits.hidden;
    const size_t state_bytes = rig->ops->state_record_bytes(rig->backend) * mixer->plan.sequences;
    float *residual = random_floats(rig, (size_t)mixer->plan.max_rows * hidden);
    const Norm norm = {random_floats(rig, hidden), mixer->op.norm.epsilon};
    trial->layers = NEW_ARRAY(Layer, trial->bench->layers);
    for (Layer *layer = trial->layers; layer < trial->layers + trial->bench->layers; layer++) {
        layer->recur = mixer->op;
        layer->recur.states = rig_alloc(rig, state_bytes);
        rig_fill(rig, layer->recur.states, 0, state_bytes);
        if (!trial->projects)
            continue;
        layer->input = (ProjectInputOp){(void *)mixer->op.input,
                                        residual,
                                        norm,
                                        {random_matrix(rig, mixer->op.width, hidden)},
                                        1};
        layer->output = (ProjectAddOp){residual,
                                       mixer->op.output,
                                       {random_matrix(rig, hidden, mixer->width)},
                                       mixer->width / mixer->plan.shape.groups};
    }
}

static void make_batch(Trial *trial) {
    const int count = trial->mixer->plan.sequences, length = trial->bench->new_tokens;
    Span *spans = NEW_ARRAY(Span, count);
    Stretch *stretches = NEW_ARRAY(Stretch, count);
    for (int i = 0; i < count; i++) {
        spans[i] = (Span){i, i * length, length, (i + 1) * PLACE_STRIDE % PLACES, i, i};
        stretches[i] = (Stretch){i, 0, length};
    }
    mixer_put_inputs(trial->mixer, stretches, count);
    free(stretches);
    trial->batch = (Batch){.span_count = count,
                           .spans = spans,
                           .row_count = count * length,
                           .tokens = NEW_ARRAY(int32_t, (size_t)count * length)};
}

static void trunk(void *context) {
    const Trial *trial = context;
    Backend *backend = trial->mixer->rig->backend;
    for (const Layer *layer = trial->layers; layer < trial->layers + trial->bench->layers;
         layer++) {
        if (trial->projects)
            backend->ops->project_input(backend, &layer->input);
        backend->ops->recur(backend, &layer->recur);
        if (trial->projects)
            backend->ops->project_add(backend, &layer->output);
    }
}

static double time_one_step(Trial *trial, int repeats) {
    Rig *rig = trial->mixer->rig;
    const double start = clock_seconds();
    rig->ops->begin_step(rig->backend, &trial->batch);
    for (int i = 0; i < repeats; i++)
        rig->ops->forward(rig->backend, trunk, trial);
    rig_end_step(rig);
    rig_wait(rig);
    return clock_seconds() - start;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_layer(const Bench *bench, bool projects) {
    Trial trial = {bench, projects, mixer_open(open_backend(bench), &bench->plan)};
    Rig *rig = trial.mixer->rig;
    make_layers(&trial);
    make_batch(&trial);
    time_one_step(&trial, 2); // the first loads kernels, and the second makes the graph
    const double once = time_one_step(&trial, 1);
    const int repeats = (int)fmin(ceil(bench->seconds / TURNS / once), MAX_REPEATS);
    double empty = INFINITY, times[TURNS];
    for (int turn = 0; turn < 4 * TURNS; turn++)
        empty = fmin(empty, time_one_step(&trial, 0));
    for (int turn = 0; turn < TURNS; turn++)
        times[turn] = (time_one_step(&trial, repeats) - empty) / repeats / bench->layers;
    qsort(times, TURNS, sizeof *times, compare_times);

    float output;
    rig_get(rig, &output, trial.mixer->op.output, rig->backend->activation_type, 1);
    if (!isfinite(output))
        test_fail("the output is not finite");
    free((void *)trial.batch.spans);
    free((void *)trial.batch.tokens);
    free(trial.layers);
    mixer_close(trial.mixer);
    return times[TURNS / 2];
}

// Reads positive numbers with commas between them.
static bool parse_sizes(int *const *sizes, int count, const char *text) {
    for (int i = 0; i < count; i++) {
        char *end;
        const long size = strtol(text, &end, 10);
        if (*end != (i == count - 1 ? '\0' : ',') || size < 1 || size > MAX_SIZE)
            return false;
        *sizes[i] = (int)size;
        text = end + 1;
    }
    return true;
}

static bool parse(Bench *bench, int argc, char **argv) {
    if (argc != 6)
        return false;
    MixerPlan *plan = &bench->plan;
    Recurrence *shape = &plan->shape;
    int *const sizes[] = {&bench->layers, &plan->hidden,    &shape->groups,
                          &shape->heads,  &shape->key_size, &shape->value_size};
    int *const batch[] = {&plan->sequences, &bench->new_tokens};
    bench->cuda = strcmp(argv[1], "cuda") == 0;
    bench->seconds = strtod(argv[2], NULL);
    shape->kind = strcmp(argv[3], "mamba2") == 0  ? RECURRENCE_MAMBA2
                  : strcmp(argv[3], "delta") == 0 ? RECURRENCE_DELTA
                  : strcmp(argv[3], "kimi") == 0  ? RECURRENCE_KIMI
                                                  : RECURRENCE_NONE;
    return (bench->cuda || strcmp(argv[1], "cpu") == 0) && bench->seconds > 0 &&
           shape->kind != RECURRENCE_NONE && parse_sizes(sizes, COUNT_OF(sizes), argv[4]) &&
           parse_sizes(batch, COUNT_OF(batch), argv[5]) &&
           (shape->kind != RECURRENCE_KIMI || shape->heads == 1) &&
           plan->sequences <= MAX_SIZE / bench->new_tokens;
}

int main(int argc, char **argv) {
    Bench bench = {.plan = {{.taps = MAX_TAPS, .least_log_decay = -5}, DTYPE_BF16}};
    if (!parse(&bench, argc, argv)) {
        fputs(usage, stderr);
        return 2;
    }
    setenv("CMOCKA_TEST_ABORT", "1", 1); // or a failure outside a test would print nothing
    bench.plan.max_rows = bench.plan.sequences * bench.new_tokens;
    bench.plan.max_length = PLACES + bench.new_tokens;
    const double recur = time_layer(&bench, false);
    bench.layers = MIN(bench.layers, PROJECTED_LAYERS);
    printf("{\"recur\": %.9f, \"sublayer\": %.9f}\n", recur, time_layer(&bench, true));
    return 0;
}
