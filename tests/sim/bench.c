// The engine's cost in the cases where it could grow faster than the work.
#include "tests/sim/bench.h"

#include <stdio.h>

#include "common/clock.h"
#include "common/number.h"
#include "tests/sim/check.h"
#include "tests/sim/model.h"

enum { BLOCK_SIZE = 16, MAX_ROWS = 8192, MAX_STEPS = 2 };

typedef struct {
    Engine *engine;
    size_t picks[MAX_STEPS]; // of each step in flight, by its id
    uint64_t returned, prompts;
    int32_t tokens[MAX_ROWS];
    float logprobs[MAX_ROWS];
    uint32_t ranks[MAX_ROWS];
} Bench;

static Bench *bench_new(int blocks, int slots, int records) {
    Bench *bench = NEW(Bench);
    bench->engine = engine_new(&(EngineConfig){.blocks = blocks,
                                               .block_size = BLOCK_SIZE,
                                               .max_slots = slots,
                                               .max_rows = MAX_ROWS,
                                               .max_length = 1 << 21,
                                               .max_steps = MAX_STEPS,
                                               .prefix_caching = true,
                                               .records = records,
                                               .snapshot_interval = 256});
    return bench;
}

static void bench_free(Bench *bench) {
    engine_free(bench->engine);
    free(bench);
}

static bool ignore(void *owner, const Output *output) {
    (void)owner, (void)output;
    return true;
}

// Prompts with `shared` set start alike; the others differ from their first token.
static Request *add(Bench *bench, int length, bool shared, int max_tokens, int samples,
                    int priority) {
    int32_t *prompt = NEW_ARRAY(int32_t, length);
    prompt[0] = shared ? 0 : (int32_t)++bench->prompts;
    Worker__Admission sampling = WORKER__ADMISSION__INIT;
    sampling.repetition_penalty = 1;
    static const int32_t stop_ids[] = {1, 2};
    const RequestSpec spec = {.prompt = prompt,
                              .prompt_length = length,
                              .priority = priority,
                              .samples = samples,
                              .max_tokens = max_tokens,
                              .stop_ids = stop_ids,
                              .stop_count = 2,
                              .logprobs = LOGPROBS_NONE,
                              .prompt_logprobs = LOGPROBS_NONE,
                              .sampling = &sampling};
    Error err;
    Request *request = engine_add(bench->engine, &spec, ignore, NULL, &err);
    free(prompt);
    CHECK(request);
    return request;
}

// Plans what can be planned, and completes one step if there is one.
static bool turn(Bench *bench) {
    for (const Worker__Step *step; (step = engine_schedule(bench->engine));)
        bench->picks[step->id % MAX_STEPS] = step->n_pick_rows;
    if (engine_stats(bench->engine).steps_in_flight == 0)
        return false;
    Worker__StepResult result = WORKER__STEP_RESULT__INIT;
    result.id = ++bench->returned;
    result.n_tokens = result.n_logprobs = result.n_ranks = bench->picks[result.id % MAX_STEPS];
    result.tokens = bench->tokens;
    result.logprobs = bench->logprobs;
    result.ranks = bench->ranks;
    Error err;
    CHECK(engine_complete(bench->engine, &result, &err));
    return true;
}

static double time_turns(Bench *bench, int count) {
    const double start = clock_seconds();
    for (int i = 0; i < count; i++)
        CHECK(turn(bench));
    return (clock_seconds() - start) / count;
}

static void drain(Bench *bench) {
    while (turn(bench))
        continue;
}

static int compare_times(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

// In lockstep, all sequences fill a block in the same step, which is the worst case.
static void time_decode(int sequences, bool lockstep, int records) {
    enum { STEPS = 512 };
    Bench *bench = bench_new(sequences * 80, sequences, records);
    for (int i = 0; i < sequences; i++)
        add(bench, lockstep ? 2 : 128 + i % BLOCK_SIZE, false, 1024, 1, 0);
    time_turns(bench, sequences / 16);
    CHECK(engine_stats(bench->engine).running == sequences);
    double times[STEPS];
    for (int i = 0; i < STEPS; i++)
        times[i] = 1e6 * time_turns(bench, 1);
    qsort(times, STEPS, sizeof *times, compare_times);
    printf(
        "%7d sequences decoding, %s: %.0f us a step at the median, %.0f at the 99th percentile\n",
        sequences,
        lockstep  ? "in lockstep"
        : records ? "with recurrent state"
                  : "staggered",
        times[STEPS / 2], times[STEPS * 99 / 100]);
    bench_free(bench);
}

static void time_queue(int count) {
    Bench *bench = bench_new(8192, 1024, 0);
    Request **requests = NEW_ARRAY(Request *, count);
    const double start = clock_seconds();
    for (int i = 0; i < count; i++)
        requests[i] = add(bench, 32, false, 8, 1, (int)(fold(i, 0) % 16));
    for (int i = 0; i < count; i += 3)
        engine_release(bench->engine, requests[i]);
    drain(bench);
    printf("%7d queued, 16 priorities, a third cancelled: %.1f us a request\n", count,
           1e6 * (clock_seconds() - start) / count);
    free(requests);
    bench_free(bench);
}

static void time_prompt(int length, int samples) {
    Bench *bench = bench_new(length / BLOCK_SIZE + 1024, 256, 0);
    const double start = clock_seconds();
    add(bench, length, false, 8, samples, 0);
    drain(bench);
    printf("%7d prompt tokens, n = %d: %.1f ms in all\n", length, samples,
           1e3 * (clock_seconds() - start));
    bench_free(bench);
}

// The head finds half of its prompt in the cache, and has no room for the other half.
static void time_blocked_head(int length) {
    Bench *bench = bench_new(length / BLOCK_SIZE + 256, 8, 0);
    add(bench, length / 2, true, 2048, 1, 0);
    add(bench, 8192, false, 2048, 1, 0);
    add(bench, length, true, 8, 1, 0);
    time_turns(bench, length / MAX_ROWS + 4);
    const double seconds = time_turns(bench, 1024);
    CHECK(engine_stats(bench->engine).waiting == 1);
    printf("%7d prompt tokens blocked at the head: %.2f us a step\n", length, 1e6 * seconds);
    bench_free(bench);
}

void bench_run(void) {
    time_decode(1024, false, 0);
    time_decode(1024, false, 2048);
    time_decode(1024, true, 0);
    time_decode(4096, false, 0);
    time_queue(10000);
    time_queue(100000);
    time_prompt(100000, 1);
    time_prompt(1000000, 1);
    time_prompt(100000, 128);
    time_blocked_head(100000);
}
