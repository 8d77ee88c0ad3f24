// Pause and resume, sleep and wake.
#include "common/log.h"
#include "daemon/api/control/command.h"

static bool check_mode(ControlCommand *self, Rouse__PauseMode mode) {
    return (mode >= ROUSE__PAUSE_MODE__PAUSE_ABORT && mode <= ROUSE__PAUSE_MODE__PAUSE_KEEP) ||
           FAIL(&self->fault, CODE_INVALID_ARGUMENT, "mode is %d, which is no PauseMode", mode);
}

static void wait_if_asked(ControlCommand *self, Rouse__PauseMode mode, Stage *next) {
    if (command_failed(self))
        command_end(self);
    else if (mode == ROUSE__PAUSE_MODE__PAUSE_WAIT)
        command_drain(self, next);
    else
        next(self);
}

static void pause_now(ControlCommand *self, Rouse__PauseMode mode, bool clear_cache) {
    Control *control = self->control;
    // Requests that came during a pause wait for its end, however often it is repeated.
    const AbortChoice choice = {.begun_only = control->lifecycle.paused};
    PROTO_SET(&self->reply, aborted,
              self->reply.aborted + // before a restart of the ranks
                  (mode == ROUSE__PAUSE_MODE__PAUSE_ABORT
                       ? generator_abort(control->generator, choice)
                       : 0));
    control->lifecycle.paused = self->committed = true;
    if (clear_cache)
        engine_drop_cache(control->generator->engine);
}

static void finish_pause(ControlCommand *self) {
    const Rouse__PauseRequest *request = self->request;
    pause_now(self, request->mode, request->clear_cache);
    command_end(self);
}

void start_pause(ControlCommand *self) {
    const Rouse__PauseRequest *request = self->request;
    check_mode(self, request->mode);
    wait_if_asked(self, request->mode, finish_pause);
}

void start_resume(ControlCommand *self) {
    self->control->lifecycle.paused = false;
    command_end(self);
}

void start_abort(ControlCommand *self) {
    const Rouse__AbortRequest *request = self->request;
    const AbortChoice choice = {.ids = request->request_ids, .id_count = request->n_request_ids};
    PROTO_SET(&self->reply, aborted, generator_abort(self->control->generator, choice));
    command_end(self);
}

void start_reset_prefix_cache(ControlCommand *self) {
    const Rouse__ResetPrefixCacheRequest *request = self->request;
    Engine *engine = self->control->generator->engine;
    if (request->reset_running_requests)
        engine_drop_cache(engine);
    else
        engine_forget_prefixes(engine);
    command_end(self);
}

void command_end_with_memory(ControlCommand *self) {
    const Control *control = self->control;
    Rouse__ControlReply *reply = &self->reply;
    Rouse__RankMemory **ranks = NEW_ARRAY(Rouse__RankMemory *, control->options->group.ranks);
    reply->ranks = ranks;
    for (int rank = 0; !command_failed(self) && rank < control->options->group.ranks; rank++) {
        const Rouse__RankMemory *memory = ranks[reply->n_ranks++] =
            group_done(control->group, rank)->memory;
        PROTO_SET(reply, freed_bytes, reply->freed_bytes + memory->freed_bytes);
        PROTO_SET(reply, remaining_bytes, reply->remaining_bytes + memory->remaining_bytes);
    }
    command_end(self);
    free(ranks);
}

// Moving memory.

void command_order_residence(ControlCommand *self, Residence residence, Stage *next) {
    Worker__Reside reside = WORKER__RESIDE__INIT;
    reside.weights_level = residence.weights_level;
    reside.cache_asleep = residence.cache_asleep;
    self->committed = true;
    command_order(self, ORDER(RESIDE, reside, &reside), next);
}

static void rolled_back(ControlCommand *self) {
    Control *control = self->control;
    if (control->tally.fault.code != CODE_OK) {
        control->ruin = control->tally.fault;
        error_prefix(&control->ruin, "undoing a sleep or wake that failed");
    }
    log_warning("%s; every rank is as it was", self->fault.message);
    command_end(self);
}

static void moved(ControlCommand *self) {
    Lifecycle *lifecycle = &self->control->lifecycle;
    if (command_failed(self)) { // those ranks that did it undo it
        command_order_residence(self, lifecycle->residence, rolled_back);
        return;
    }
    const Residence was = lifecycle->residence, now = lifecycle->residence = self->target;
    if (residence_is_awake(now))
        lifecycle->paused = false;
    static const char *const levels[] = {"awake", "on the host", "dropped"};
    if (was.weights_level != now.weights_level || was.cache_asleep != now.cache_asleep)
        log_info("the weights are %s, and the KV cache is %s",
                 now.weights_level == 0 && lifecycle->missing > 0 ? "missing"
                                                                  : levels[now.weights_level],
                 levels[now.cache_asleep ? 2 : 0]);
    command_end_with_memory(self);
}

static void fall_asleep(ControlCommand *self) {
    const Rouse__SleepRequest *request = self->request;
    pause_now(self, request->mode, request->level > 0);
    if (request->level > 0)
        command_order_residence(self, self->target, moved);
    else
        command_end(self);
}

static void saved(ControlCommand *self) {
    wait_if_asked(self, ((const Rouse__SleepRequest *)self->request)->mode, fall_asleep);
}

void start_sleep(ControlCommand *self) {
    const Rouse__SleepRequest *request = self->request;
    const int was = self->control->lifecycle.residence.weights_level;
    self->target = (Residence){request->keep_weights ? was : MAX(was, request->level), true};
    if (request->level < 0 || request->level > 2)
        error_set(&self->fault, CODE_INVALID_ARGUMENT, "level is %d, but must be 0, 1 or 2",
                  request->level);
    if (command_failed(self) || !check_mode(self, request->mode) ||
        self->target.weights_level == was) {
        saved(self);
        return;
    }
    // This is what can fail, so it comes before any request is touched.
    Worker__Save save = WORKER__SAVE__INIT;
    save.level = self->target.weights_level;
    command_order(self, ORDER(SAVE, save, &save), saved);
}

void start_wake(ControlCommand *self) {
    const Rouse__WakeRequest *request = self->request;
    self->target = request->n_tags > 0 ? self->control->lifecycle.residence : (Residence){0};
    for (size_t i = 0; i < request->n_tags; i++) {
        const char *tag = request->tags[i];
        if (strcmp(tag, "weights") == 0) {
            self->target.weights_level = 0;
        } else if (strcmp(tag, "kv_cache") == 0) {
            self->target.cache_asleep = false;
        } else if (strcmp(tag, "scheduling") != 0) {
            COMMAND_FAIL(self, CODE_INVALID_ARGUMENT,
                         "tags has \"%.80s\", but a tag is weights, kv_cache or scheduling", tag);
            return;
        }
    }
    command_order_residence(self, self->target, moved);
}
