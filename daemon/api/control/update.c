#include "daemon/api/control/update.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/clock.h"
#include "common/log.h"
#include "daemon/text/unicode.h"

bool update_check_awake(ControlCommand *self) {
    return self->control->lifecycle.residence.weights_level == 0 ||
           FAIL(&self->fault, CODE_FAILED_PRECONDITION,
                "the weights are asleep; wake them first, with the tag \"weights\"");
}

bool update_take_version(ControlCommand *self, const char *version) {
    if (!version || !*version)
        return true;
    if (strlen(version) > MAX_VERSION_BYTES ||
        utf8_valid_prefix(span_of(version)) < strlen(version))
        return FAIL(&self->fault, CODE_INVALID_ARGUMENT,
                    "weight_version must be UTF-8, of at most %d bytes", MAX_VERSION_BYTES);
    self->version = version;
    return true;
}

// Closing.

static void count_version(Lifecycle *lifecycle, const char *name) {
    lifecycle->updates++;
    if (name)
        snprintf(lifecycle->version, sizeof lifecycle->version, "%s", name);
    else
        snprintf(lifecycle->version, sizeof lifecycle->version, "update-%" PRIu64,
                 lifecycle->updates);
}

static void retire(Control *control) {
    Update *update = &control->update;
    ControlCommand *lease = update->lease;
    update->lease = NULL;
    if (update->detached) {
        control->awaits_finish = update->outcome.code != CODE_OK;
        control->last_detached = *update;
    }
    control->last_update = *update;
    *update = (Update){0};
    control->lifecycle.update = UPDATE_NONE;
    if (lease) {
        lease->fault = control->last_update.outcome;
        command_end(lease);
    }
}

void update_abandon(Control *control, const Error *cause) {
    if (control->update.id == 0)
        return;
    evtimer_del(control->silence);
    error_set(&control->update.outcome, CODE_ABORTED, "the ranks were restarted: %s",
              cause->message);
    retire(control);
}

// The ranks have closed the update. Its outcome is still OK if nothing spoke against it before.
static void closed(ControlCommand *self) {
    Control *control = self->control;
    Lifecycle *lifecycle = &control->lifecycle;
    const Tally *tally = &control->tally;
    Update *update = &control->update;
    // Where the whole list was known and has all come, even a trainer that died has finished.
    const bool complete = tally->owed->count == 0 && (update->outcome.code == CODE_OK ||
                                                      (update->touched && !update->open_ended));
    if (!complete && update->outcome.code == CODE_OK)
        error_set(&update->outcome, CODE_FAILED_PRECONDITION, "the update has not brought %s",
                  tally->owed->text);
    if (update->touched)
        engine_forget_prefixes(control->generator->engine);
    if (complete) {
        update->outcome.code = CODE_OK;
        control->origin.is_lost &= !update->from_folder;
        update->written = tally->written;
        update->kept = tally->tensors - MIN(tally->tensors, tally->written + lifecycle->missing);
        count_version(lifecycle, self->update_id == update->id ? self->version : NULL);
        log_info("weight version %s: %u tensors written, %u kept, %u missing", lifecycle->version,
                 update->written, update->kept, lifecycle->missing);
    } else {
        log_warning("a weight update was broken off, and %s: %s",
                    update->touched ? "left tensors missing" : "changed nothing",
                    update->outcome.message);
    }

    retire(control);
    self->afterwards(self);
}

// `fault` is why it is broken off, or else has CODE_OK.
static void close_update(ControlCommand *self, const Error *fault, Stage *next) {
    Control *control = self->control;
    Update *update = &control->update;
    update->outcome = *fault;
    Worker__Close close = WORKER__CLOSE__INIT;
    close.spoil_owed = update->touched;
    // With no list of what was still to come, what did come cannot be told from a whole update.
    close.spoil_written = update->touched && update->open_ended && fault->code != CODE_OK;
    evtimer_del(control->silence);
    control->lifecycle.update = UPDATE_ACTIVE;
    self->committed = true;
    self->afterwards = next;
    command_order(self, ORDER(CLOSE, close, &close), closed);
}

void update_report(ControlCommand *self, const Update *update) {
    if (!command_failed(self))
        self->fault = update->outcome;
    PROTO_SET(&self->reply, tensors_written, update->written);
    PROTO_SET(&self->reply, tensors_kept, update->kept);
    command_end(self);
}

static void report_last(ControlCommand *self) {
    update_report(self, &self->control->last_update);
}

void update_finish(ControlCommand *self) {
    close_update(self, &self->fault, report_last);
}

void update_end_part(ControlCommand *self) {
    Control *control = self->control;
    if (self->update_id == 0) {
        command_end(self);
    } else if (command_failed(self)) {
        update_finish(self);
    } else {
        const struct timeval patience = timeval_of(control->options->transfer_timeout);
        evtimer_add(control->silence, &patience);
        PROTO_SET(&self->reply, update_id, self->update_id);
        if (self->is_lease) {
            control->update.lease = self;
            command_step_aside(self);
            if (!self->sink.deliver)
                update_lost_lease(control);
        } else {
            command_end(self);
        }
    }
}

// Opening.

static void entered(ControlCommand *self) {
    self->control->lifecycle.update = UPDATE_ACTIVE;
    evtimer_del(self->control->silence);
    self->committed = true;
    self->in_update(self);
}

void update_enter(ControlCommand *self, Stage *next) {
    self->in_update = next;
    command_drain(self, entered);
}

static void open_new(ControlCommand *self) {
    Control *control = self->control;
    self->update_id = ++control->update_count;
    control->update = (Update){self->update_id};
    entered(self);
}

static void drained(ControlCommand *self) {
    Error cause;
    error_set(&cause, CODE_ABORTED, "another update has taken its place");
    if (self->control->update.id != 0)
        close_update(self, &cause, open_new);
    else
        open_new(self);
}

void update_open(ControlCommand *self, Stage *next) {
    self->in_update = next;
    command_drain(self, drained);
}

bool update_find(ControlCommand *self, uint64_t id) {
    const Control *control = self->control;
    const Update *open = &control->update,
                 *last = id == 0 ? &control->last_detached : &control->last_update;
    if (open->id != 0 && (id == open->id || (id == 0 && open->detached))) {
        self->update_id = open->id;
        return true;
    }
    if (id == 0 ? control->awaits_finish : id == last->id && last->outcome.code != CODE_OK)
        return FAIL(&self->fault, CODE_ABORTED, "the update was broken off: %s",
                    last->outcome.message);
    if (id == 0)
        return FAIL(&self->fault, CODE_FAILED_PRECONDITION, "no update has been begun");
    return FAIL(&self->fault, CODE_ABORTED, "update %" PRIu64 " is not open", id);
}

// Trainers that vanish.

static void break_off(ControlCommand *self) {
    Error cause;
    error_set(&cause, CODE_ABORTED, "its client cancelled it, or is gone");
    if (self->control->update.id == self->update_id)
        close_update(self, &cause, command_end);
    else
        command_end(self);
}

// What the client has already sent comes first.
void update_lost_lease(Control *control) {
    ControlCommand *lease = control->update.lease;
    control->update.lease = NULL;
    command_end(lease);
    control_add_own(control, break_off)->update_id = control->update.id;
}

static void break_off_detached(ControlCommand *self) {
    Error cause;
    error_set(&cause, CODE_ABORTED, "one of its parts was malformed or cancelled");
    if (self->control->update.detached)
        close_update(self, &cause, command_end);
    else
        command_end(self);
}

void control_lost_part(Control *control) {
    control_add_own(control, break_off_detached);
    control_miss_broadcasts(control);
}

void update_on_silence(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    Control *control = context;
    const bool mixed = control->update.touched;
    log_warning("a weight update has been silent for %g s (--weight-transfer-timeout); %s",
                control->options->transfer_timeout,
                mixed ? "requests are refused until it ends" : "the old weights serve meanwhile");
    control->lifecycle.update = mixed ? UPDATE_STALLED : UPDATE_IDLE;
    event_active(control->generator->changed, 0, 0);
}
