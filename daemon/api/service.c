#include "daemon/api/service.h"

#include "common/capacity.h"
#include "common/clock.h"
#include "common/log.h"
#include "daemon/api/recovery.h"
#include "daemon/api/setup.h"
#include "daemon/group/roll.h"

static void stop_now(Service *service, const char *reason) {
    Error cause;
    error_set(&cause, CODE_UNAVAILABLE, "%s", reason);
    service->state = ROUSE__STATE__STOPPING;
    service->draining = false;
    service->cancel_startup = true;
    evtimer_del(service->drain_deadline);
    evtimer_del(service->relaunch);
    generator_fail_all(&service->generator, &cause);
    control_fail_all(service->control, &cause);
    group_stop(service->group);
}

static void on_failure(void *context, const Error *cause) {
    Service *service = context;
    log_error("%s", cause->message);
    service->failed = true;
    stop_now(service, cause->message);
}

static void on_ranks_failed(void *context, const Error *cause) {
    Error fault = *cause;
    if (!recovery_begin(context, &fault))
        on_failure(context, &fault);
}

static void on_relaunch(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Error err;
    if (!recovery_launch(context, &err))
        on_failure(context, &err);
}

void service_stop(Service *service, bool drain) {
    const Generator *generator = &service->generator;
    const bool restarts_in_vain = generator->lifecycle->restarting && !generator->open;
    if (!drain || service->state == ROUSE__STATE__STARTING || restarts_in_vain) {
        service->stop_deadline = 0;
        stop_now(service, "the server is stopping");
    } else if (service->state == ROUSE__STATE__SERVING) {
        if (service->generator.open)
            log_info("stopping once %zu open sequences have finished",
                     service->generator.open_samples);
        service->stop_deadline = clock_seconds() + service->options->shutdown_timeout;
        service->state = ROUSE__STATE__STOPPING;
        service->draining = true;
        const struct timeval timeout = timeval_of(service->options->shutdown_timeout);
        evtimer_add(service->drain_deadline, &timeout);
        event_active(service->generator.changed, 0, 0);
    }
}

static void on_drain_deadline(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    stop_now(context, "the server is stopping, and its --shutdown-timeout has passed");
}

static bool is_running(const Service *service) {
    return service->state == ROUSE__STATE__SERVING || service->draining;
}

static void on_stopped(void *context) {
    Service *service = context;
    const struct timeval delay = timeval_of(recovery_delay(service));
    if (is_running(service))
        evtimer_add(service->relaunch, &delay);
    else
        event_base_loopbreak(service->loop);
}

bool service_is_serving(const Service *service, Error *err) {
    return service->state == ROUSE__STATE__SERVING ||
           FAIL(err, CODE_UNAVAILABLE, "the server is %s",
                service->state == ROUSE__STATE__STARTING ? "still starting" : "stopping");
}

bool service_is_healthy(const Service *service, Error *err) {
    if (service_is_serving(service, err) && service->generator.lifecycle->restarting)
        return FAIL(err, CODE_UNAVAILABLE, "the ranks are being restarted");
    return service_is_serving(service, err) && group_is_responsive(service->group, err);
}

bool service_is_working(const Service *service, Error *err) {
    return service->draining || service_is_serving(service, err);
}

bool service_submit(Service *service, Job *job, Error *err) {
    return service_is_serving(service, err) && pool_submit(service->pool, job, err);
}

ControlCommand *service_command(Service *service, void *request, zmq_msg_t *data, CommandSink sink,
                                Error *err) {
    if (service_is_serving(service, err))
        return control_submit(service->control, request, data, sink, err);
    wire_free(request);
    return NULL;
}

// Serving.

enum { REPORT_SECONDS = 5, SAMPLES_IN_A_TURN = 256 };

static bool is_generating(const Service *service) {
    const Generator *generator = &service->generator;
    return (generator->open || generator->influxes) && lifecycle_runs(generator->lifecycle);
}

static void schedule_report(Service *service) {
    service->reported = engine_stats(service->generator.engine);
    service->reported_at = clock_seconds();
    event_add(service->report, &(struct timeval){REPORT_SECONDS, 0});
}

static void on_report(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Service *service = context;
    const EngineStats now = engine_stats(service->generator.engine), *then = &service->reported;
    const double seconds = clock_seconds() - service->reported_at;
    log_info("throughput: prompt %.1f tokens/s, generation %.1f tokens/s; %d running, %d waiting; "
             "KV cache %.1f%% used, prefix cache %.1f%% hit",
             (double)(now.prompt_tokens - then->prompt_tokens) / seconds,
             (double)(now.generated_tokens - then->generated_tokens) / seconds, now.running,
             now.waiting, 100.0 * now.used_blocks / service->sizes.blocks,
             100.0 * (double)now.cached_tokens / (double)MAX(now.prompt_tokens, 1));
    if (is_generating(service))
        schedule_report(service);
}

static void send_steps(Service *service) {
    Generator *generator = &service->generator;
    if (!is_running(service))
        return;
    if (is_generating(service) && service->options->log_stats &&
        !evtimer_pending(service->report, NULL))
        schedule_report(service);
    engine_set_time(generator->engine, clock_seconds());
    for (const Worker__Step *step; (step = engine_schedule(generator->engine));) {
        group_step(service->group, step);
        metrics_observe(&generator->metrics, STEP_TOKENS, (double)step->n_tokens);
    }
}

static void on_change(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Service *service = context;
    if (control_is_busy(service->control))
        generator_flush_all(&service->generator);
    if (is_running(service))
        control_advance(service->control);
    // Requests that wait for a resume or a wake would wait in vain: no command is taken any more.
    if (service->draining && !is_generating(service) && !control_is_busy(service->control) &&
        pool_open_jobs(service->pool) == 0)
        stop_now(service, "the server is stopping");
    send_steps(service);
}

static void on_next_turn(evutil_socket_t descriptor, short what, void *generator) {
    (void)descriptor, (void)what;
    generator_let_in(generator, SAMPLES_IN_A_TURN);
}

static double thread_cpu_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

static void on_result(void *context, const Worker__StepResult *result) {
    Service *service = context;
    const double before = thread_cpu_seconds();
    Error err;
    service->generator.now = clock_seconds();
    if (!engine_complete(service->generator.engine, result, &err)) {
        on_failure(service, &err);
        return;
    }
    send_steps(service); // the ranks come before the clients
    Metrics *metrics = &service->generator.metrics;
    metrics->turnaround_seconds += thread_cpu_seconds() - before;
    metrics->idle_seconds += result->idle_seconds;
    metrics->busy_seconds += result->busy_seconds;
    generator_flush(&service->generator);
    if (control_is_busy(service->control))
        event_active(service->generator.changed, 0, 0);
}

static void on_chore_done(void *context) {
    Service *service = context;
    Error err;
    if (!control_chore_done(service->control, &err))
        on_failure(service, &err);
    send_steps(service); // the command may now wait for requests to finish
}

// Starting: open the model; launch the ranks while the rest downloads; load; size the cache; serve.

static void on_ready(void *context) {
    Service *service = context;
    control_restore(service->control, group_loaded(service->group, 0)->fingerprint);
    if (service->setup.restarts)
        return;
    service->generator.engine = engine_new(&service->sizes);
    service->state = ROUSE__STATE__SERVING;
    Error err;
    if (!service->on_ready(service->context, &err))
        on_failure(service, &err);
}

static void report_sizes(const Service *service) {
    const EngineConfig *sizes = &service->sizes;
    for (int rank = 0; rank < service->options->group.ranks; rank++) {
        const Worker__Loaded *loaded = group_loaded(service->group, rank);
        log_info("rank %d: %s (%s), %s of %s weights, %s of KV cache%s%s", rank, loaded->device,
                 loaded->description, byte_size(loaded->weight_bytes).text, loaded->dtype,
                 byte_size(sizes->blocks * loaded->block_bytes).text,
                 sizes->records ? ", and recurrent state of " : "",
                 sizes->records ? byte_size(sizes->records * loaded->record_bytes).text : "");
    }
    const int tokens = sizes->blocks * sizes->block_size;
    log_info("the KV cache holds %d tokens; the context is %d", tokens, sizes->max_length);
    if (tokens + 1 < sizes->max_length)
        log_warning(
            "the KV cache is smaller than the context, so the longest requests will be refused");
    if (sizes->records > 0)
        log_info("there are %d records of recurrent state, for %d sequences at once and snapshots",
                 sizes->records, sizes->max_slots);
    if (sizes->max_slots < service->options->max_slots && sizes->max_slots == sizes->records)
        log_warning("--max-num-seqs is lowered from %d to %d, since each needs a record; raise "
                    "--num-state-records or --kv-cache-memory-bytes",
                    service->options->max_slots, sizes->max_slots);
}

static bool divide_cache(Capacity *capacity, const Service *service, Error *err) {
    const ServeOptions *options = service->options;
    const Worker__Loaded *first = group_loaded(service->group, 0);
    RankRoom *rooms = NEW_ARRAY(RankRoom, options->group.ranks);
    for (int rank = 0; rank < options->group.ranks; rank++) {
        const Worker__Loaded *loaded = group_loaded(service->group, rank);
        rooms[rank] = (RankRoom){loaded->block_bytes, loaded->record_bytes, loaded->cache_bytes,
                                 loaded->spare_bytes};
    }
    const CacheNeeds needs = {
        .ranks = rooms,
        .rank_count = options->group.ranks,
        .block_size = options->block_size,
        .max_length = service->model.max_length,
        .max_slots = (int)first->max_slots,
        .has_state = first->has_state,
        .prefix_caching = options->prefix_caching,
        .chosen_blocks = options->blocks,
        .chosen_records = options->records,
        .chosen_slots = options->max_slots,
        .chosen_bytes = options->cache_bytes,
    };
    const bool ok = capacity_plan(capacity, &needs, err);
    free(rooms);
    return ok;
}

static bool choose_sizes(Service *service, Error *err) {
    const ServeOptions *options = service->options;
    const Worker__Loaded *first = group_loaded(service->group, 0);
    for (int rank = 1; rank < options->group.ranks; rank++)
        if (!roll_check_fingerprint(service->group, rank,
                                    group_loaded(service->group, rank)->fingerprint,
                                    first->fingerprint, err))
            return false;
    if (options->return_experts && first->expert_layers == 0)
        return FAIL(
            err, CODE_INVALID_ARGUMENT,
            "--enable-return-routed-experts needs a mixture of experts, and this model has none");
    Capacity capacity;
    if (!divide_cache(&capacity, service, err))
        return false;
    service->sizes = (EngineConfig){
        .blocks = capacity.blocks,
        .block_size = options->block_size,
        .max_slots = capacity.max_slots,
        .max_rows = (int)first->max_rows,
        .max_length = service->model.max_length,
        .max_steps = options->overlap ? GROUP_MAX_STEPS : 1,
        .prefix_caching = options->prefix_caching,
        .records = capacity.records,
        .snapshot_interval = options->snapshot_interval,
        .route_bytes = sizeof(uint16_t) * first->expert_layers * first->experts_per_token,
        .speculation = speculation_sizes(&options->speculation, strcmp(first->device, "cpu") != 0),
    };
    report_sizes(service);
    return true;
}

static void on_loaded(void *context) {
    Service *service = context;
    Error err;
    if (!(service->setup.restarts ? recovery_check_sizes(service, &err)
                                  : choose_sizes(service, &err)))
        on_failure(service, &err);
    else
        group_allocate(service->group, service->sizes.blocks, service->sizes.records);
}

static void start_job(Service *service, void (*run)(void *), void (*done)(void *)) {
    service->startup = (Job){run, done, service};
    Error err;
    if (!pool_submit(service->pool, &service->startup, &err))
        on_failure(service, &err);
}

// After each job of the start-up: whether to go on.
static bool still_starting(Service *service) {
    if (service->state == ROUSE__STATE__STARTING && service->startup_fault.code != CODE_OK)
        on_failure(service, &service->startup_fault);
    return service->state == ROUSE__STATE__STARTING;
}

static void complete_model(void *context) {
    Service *service = context;
    Error err;
    if (!served_model_complete(&service->model, service->options, &err))
        service->startup_fault = err;
}

static void on_model_complete(void *context) {
    Service *service = context;
    if (!still_starting(service))
        return;
    setup_describe(&service->setup, service->options, &service->model);
    group_load(service->group, &service->setup);
}

static void open_model(void *context) {
    Service *service = context;
    Error err;
    if (!served_model_open(&service->model, service->options, &service->cancel_startup, &err))
        service->startup_fault = err;
}

static void on_model_open(void *context) {
    Service *service = context;
    if (!still_starting(service))
        return;
    const ModelConfig *config = &service->model.config;
    log_info("%s: %s, %d layers of width %d", service->options->names[0],
             family_name(config->family), config->layers, config->hidden);
    Error err;
    if (!group_launch(service->group, &err)) {
        on_failure(service, &err);
        return;
    }
    start_job(service, complete_model, on_model_complete);
}

Service *service_new(struct event_base *loop, const ServeOptions *options, Error *err) {
    Service *service = NEW(Service);
    const GroupEvents events = {on_loaded,       on_ready,   on_result, on_chore_done,
                                on_ranks_failed, on_stopped, service};
    service->group = group_new(loop, &options->group, events, err);
    if (!service->group) {
        free(service);
        return NULL;
    }
    service->options = options;
    service->loop = loop;
    service->state = ROUSE__STATE__STARTING;
    service->report = evtimer_new(loop, on_report, service);
    service->drain_deadline = evtimer_new(loop, on_drain_deadline, service);
    service->relaunch = evtimer_new(loop, on_relaunch, service);
    service->generator = (Generator){
        .model = &service->model,
        .max_open_samples = options->max_open_samples,
        .changed = evtimer_new(loop, on_change, service),
        .next_turn = evtimer_new(loop, on_next_turn, &service->generator),
    };
    service->control = control_new(loop, options, &service->generator, service->group);
    service->pool = pool_new(loop, service->generator.changed);
    return service;
}

void service_start(Service *service) {
    start_job(service, open_model, on_model_open);
}

void service_join(Service *service) {
    if (service->pool)
        pool_free(service->pool);
    service->pool = NULL;
}

void service_free(Service *service) {
    service_join(service);
    control_free(service->control);
    group_free(service->group);
    event_free(service->report);
    if (service->generator.engine)
        engine_free(service->generator.engine);
    served_model_clear(&service->model);
    event_free(service->generator.changed);
    event_free(service->generator.next_turn);
    event_free(service->drain_deadline);
    event_free(service->relaunch);
    free(service);
}
