#include "worker/runner.h"

#include <assert.h>
#include <sched.h>
#include <xxhash.h>

#include "common/clock.h"
#include "common/log.h"
#include "worker/blueprint.h"
#include "worker/chores.h"
#include "worker/collective/agreement.h"
#include "worker/drafts/drafting.h"
#include "worker/layers/kv_cache.h"
#include "worker/slots.h"
#include "worker/weights/dummy.h"
#include "worker/weights/folder.h"

enum { WARM_UP_ROWS = 16 }; // the smallest block

// A step's times are those that the host can be sure of, so a GPU's idle time is an upper bound.
typedef struct {
    uint64_t id;
    int pick_count, top_count;
    int expert_rows;     // whose experts are reported
    double started;      // on a GPU, when all of it was queued
    double seen_running; // the last time
} Flight;

struct Runner {
    Device device;
    Blueprint plan;
    Drafter *drafter; // both NULL unless the ranks make drafts
    Drafting *drafting;
    Loader loader;
    Chores *chores;
    Slots *slots;
    bool starts_asleep;              // as Setup.cache_asleep
    Flight flights[STEPS_IN_FLIGHT]; // a ring
    uint64_t launched, polled;
    double busy_until; // of the steps that have been polled
};

Runner *runner_new(void) {
    return NEW(Runner);
}

void runner_free(Runner *runner) {
    if (!runner)
        return;
    slots_free(runner->slots);
    chores_free(runner->chores);
    loader_close(&runner->loader, false, false);
    drafting_free(runner->drafting);
    drafter_free(runner->drafter);
    blueprint_clear(&runner->plan);
    device_close(&runner->device);
    free(runner);
}

static void log_formats(const Blueprint *plan, const Drafter *drafter) {
    char *formats = blueprint_formats(plan->model, "; ", false);
    if (formats)
        log_info("the weights are in %s", formats);
    free(formats);
    formats = drafter ? blueprint_formats(drafter->model, "; ", false) : NULL;
    if (formats)
        log_info("the drafts' weights are in %s", formats);
    free(formats);
    if (plan->limits.kv_type == KV_FLOATS)
        return;
    char *cache = kv_cache_describe(&plan->model->trunk);
    log_info("the KV cache is in %s", cache);
    free(cache);
}

static bool map_class(Runner *runner, EntryClass kind, Error *err) {
    Registry *draft = drafter_registry(runner->drafter);
    return registry_map(&runner->plan.registry, kind, err) &&
           (!draft || registry_map(draft, kind, err));
}

bool runner_load(Runner *runner, Worker__Loaded *loaded, const World *world,
                 const Worker__Setup *setup, Reporter reporter, Error *err) {
    Device *device = &runner->device;
    Registry *registry = &runner->plan.registry;
    const WeightsAtHand weights = setup->dummy_weights ? WEIGHTS_MADE_UP : WEIGHTS_ON_DISK;
    Budget budget;
    if (!device_open(device, world, setup, err) || !budget_open(&budget, device, err) ||
        !blueprint_draw(&runner->plan, device, &budget, setup, weights, err) ||
        !agreement_check_config(world, setup->model_dir, &runner->plan.config, err) ||
        !drafter_open(&runner->drafter, &runner->plan, device, &budget, setup, weights, err))
        return false;
    if (drafter_registry(runner->drafter) &&
        !agreement_check_config(world, setup->draft_dir, &runner->drafter->plan.config, err))
        return FAIL_IN(err, "the draft model");
    const Demand demand = budget_demand(registry, drafter_registry(runner->drafter));
    if (!setup->restarts &&
        !budget_plan_cache(&budget, device, setup, &runner->plan.limits, demand, err))
        return false;
    // Ranks that share memory have now all measured it, and none has taken any yet.
    if (!world_agrees(world, runner->plan.limits.max_rows) ||
        !world_agrees(world, runner->plan.limits.max_slots))
        return FAIL(
            err, CODE_FAILED_PRECONDITION,
            "the ranks' GPUs differ in size; set --max-num-batched-tokens and --max-num-seqs");

    if (world->rank == 0)
        log_formats(&runner->plan, runner->drafter);
    runner->starts_asleep = setup->cache_asleep;
    for (EntryClass kind = 0; kind <= (setup->cache_asleep ? CLASS_SCALE : CLASS_SCRATCH); kind++)
        if (!map_class(runner, kind, err))
            return false;
    runner->loader = (Loader){registry, runner->plan.model->alias, reporter};
    runner->chores =
        chores_new(&runner->loader, runner->drafter, world, &runner->plan.config, setup);
    *loaded = (Worker__Loaded)WORKER__LOADED__INIT;
    if (!drafter_load(runner->drafter, setup, reporter, err) ||
        !(setup->dummy_weights
              ? dummy_load(&runner->loader, setup->seed, err)
              : folder_load(&loaded->fingerprint, &runner->loader, setup->model_dir, err)))
        return false;
    loader_close(&runner->loader, false, false);

    loaded->device = device->name;
    loaded->description = device->backend->description;
    loaded->dtype = (char *)dtype_name(runner->plan.limits.type);
    loaded->max_rows = runner->plan.limits.max_rows;
    loaded->max_slots = runner->plan.limits.max_slots;
    loaded->weight_bytes = demand.weights;
    loaded->block_bytes = demand.block;
    loaded->kv_cache_dtype = (char *)kv_cache_name(&runner->plan.limits);
    loaded->has_state = runner->plan.config.recurrence.layers > 0;
    loaded->record_bytes = demand.record;
    loaded->expert_layers = runner->plan.limits.mixture.layers;
    loaded->experts_per_token = runner->plan.limits.mixture.per_token;
    loaded->experts = runner->plan.limits.mixture.experts;
    loaded->spare_bytes = budget.spare_bytes;
    loaded->cache_bytes = budget.cache_bytes;
    return true;
}

// Reads a prompt of zeros into slot 0, block 0 and record 0, and samples a token.
static bool warm_up(Runner *runner, uint32_t rows, Error *err) {
    Worker__Admission admission = WORKER__ADMISSION__INIT, *admissions = &admission;
    admission.top_p = admission.repetition_penalty = 1;
    uint32_t zero = 0, last = rows - 1;
    int32_t tokens[WARM_UP_ROWS] = {0}, target = TARGET_SAMPLE, top = TOP_NONE, empty = STATE_EMPTY;

    Worker__Step step = WORKER__STEP__INIT;
    step.n_admissions = step.n_block_slots = step.n_block_ids = step.n_span_slots =
        step.n_span_lengths = 1;
    step.n_tokens = rows;
    step.n_pick_rows = step.n_pick_targets = step.n_pick_tops = 1;
    step.admissions = &admissions;
    step.block_slots = step.block_ids = step.span_slots = &zero;
    step.span_lengths = &rows;
    step.tokens = tokens;
    step.pick_rows = &last;
    step.pick_targets = &target;
    step.pick_tops = &top;
    step.n_span_states_from = step.n_span_states_to = runner->plan.config.recurrence.layers > 0;
    step.span_states_from = &empty;
    step.span_states_to = &zero;

    Worker__StepResult result;
    bool ok = runner_launch(runner, &step, err), done = false;
    for (; ok && !done; sched_yield())
        ok = runner_poll(runner, &result, &done, err);
    return ok || FAIL_IN(err, "the first step");
}

bool runner_allocate(Runner *runner, int blocks, int records, Error *err) {
    registry_size_cache(&runner->plan.registry, blocks, records);
    runner->slots = slots_new(&runner->plan.limits, blocks);
    slots_use_records(runner->slots, records);
    if (drafter_registry(runner->drafter))
        registry_size_cache(drafter_registry(runner->drafter), blocks, 0);
    if (runner->drafter) {
        runner->drafting = drafting_new(runner->drafter, blocks, runner->loader.reporter);
        slots_use_drafter(runner->slots);
    }
    if (runner->starts_asleep)
        return true;
    // Prefill and decoding have kernels of their own, which load before a user waits for them.
    const int rows =
        MIN(WARM_UP_ROWS, MIN(runner->plan.limits.max_rows, runner->plan.limits.max_length - 1));
    return map_class(runner, CLASS_CACHE, err) && warm_up(runner, rows, err) &&
           warm_up(runner, 1, err) &&
           (!runner->drafting || drafting_warm_up(runner->drafting, rows, err));
}

int runner_steps_in_flight(const Runner *runner) {
    return (int)(runner->launched - runner->polled);
}

bool runner_can_launch(const Runner *runner) {
    return runner_steps_in_flight(runner) < STEPS_IN_FLIGHT;
}

bool runner_launch(Runner *runner, const Worker__Step *step, Error *err) {
    assert(runner_can_launch(runner));
    Backend *backend = runner->device.backend;
    const Batch *batch = registry_check(&runner->plan.registry, err)
                             ? slots_advance(runner->slots, step, err)
                             : NULL;
    if (!batch)
        return false;
    const double begun = clock_seconds();
    if (runner->drafting && !drafting_begin_step(runner->drafting, batch, step->tokens, err))
        return false;
    model_foresee(runner->plan.model, batch);
    backend->ops->begin_step(backend, batch);
    model_run(runner->plan.model, batch->pick_count);
    if (runner->drafter)
        drafter_watch_target(runner->drafter);
    const bool ok = backend->ops->end_step(backend, err);
    const double now = clock_seconds();
    runner->flights[runner->launched++ % STEPS_IN_FLIGHT] =
        (Flight){step->id,
                 batch->pick_count,
                 batch->top_count,
                 batch->reports_experts ? batch->row_count : 0,
                 backend->is_host ? begun : now,
                 now};
    return ok;
}

static void report_times(Runner *runner, const Flight *flight, Worker__StepResult *result) {
    const double start = MAX(flight->started, runner->busy_until);
    const double end = MAX(flight->seen_running, start);
    result->idle_seconds = (float)(start - runner->busy_until);
    result->busy_seconds = (float)(end - start);
    runner->busy_until = end;
}

bool runner_poll(Runner *runner, Worker__StepResult *result, bool *done, Error *err) {
    assert(runner_steps_in_flight(runner) > 0);
    Backend *backend = runner->device.backend;
    Channel *channel = runner->device.channel;
    Flight *flight = &runner->flights[runner->polled % STEPS_IN_FLIGHT];
    const double asked = clock_seconds();
    const Results *results;
    if (!backend->ops->poll_step(backend, &results, err) || !channel->check(channel, err))
        return false;
    *done = results != NULL;
    if (!results) {
        flight->seen_running = asked;
        return true;
    }

    if (++runner->polled == runner->launched)
        slots_settle(runner->slots, results);
    if (runner->drafting)
        drafting_end_step(runner->drafting, results);
    *result = (Worker__StepResult)WORKER__STEP_RESULT__INIT;
    result->id = flight->id;
    result->checksum = XXH3_64bits(results->tokens, flight->pick_count * sizeof *results->tokens);
    if (channel->collective.rank == 0) {
        result->n_tokens = result->n_logprobs = result->n_ranks = flight->pick_count;
        result->n_top_ids = result->n_top_logprobs = flight->top_count;
        result->tokens = (int32_t *)results->tokens;
        result->logprobs = (float *)results->logprobs;
        result->ranks = (uint32_t *)results->ranks;
        result->top_ids = (int32_t *)results->top_ids;
        result->top_logprobs = (float *)results->top_logprobs;
        const Mixture *mixture = &runner->plan.limits.mixture;
        result->experts = (ProtobufCBinaryData){sizeof(uint16_t) * flight->expert_rows *
                                                    mixture->layers * mixture->per_token,
                                                (uint8_t *)results->experts};
        report_times(runner, flight, result);
    }
    return true;
}

Worker__Done *runner_do_chore(Runner *runner, const Worker__Order *order,
                              ProtobufCBinaryData data) {
    assert(runner_steps_in_flight(runner) == 0);
    if (order->kind_case == WORKER__ORDER__KIND_RESIDE && order->reside->cache_asleep)
        slots_reset(runner->slots);
    if (order->kind_case == WORKER__ORDER__KIND_CLOSE && runner->drafting)
        drafting_forget(runner->drafting);
    return chores_run(runner->chores, order, data);
}
