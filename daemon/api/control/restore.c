// Brings new ranks to where lost ones were. They start as the first did, so they then lack what
// commands have changed: the weights, and what sleeps. Weights that cannot be had again, exactly,
// are marked missing. Older ones never take their place.
#include "common/log.h"
#include "daemon/api/control/update.h"

static void restored(ControlCommand *self) {
    Control *control = self->control;
    if (command_failed(self)) {
        control->ruin = self->fault;
        error_prefix(&control->ruin, "restoring the restarted ranks");
    } else {
        control->lifecycle.restarting = false;
        control->origin.is_lost |= control->lifecycle.missing > 0;
        log_info("the ranks are back%s",
                 control->lifecycle.missing ? ", with weights missing" : "");
    }
    command_end(self);
}

static void reside(ControlCommand *self) {
    command_order_residence(self, self->control->lifecycle.residence, restored);
}

static void discard(ControlCommand *self, Stage *next) {
    Worker__Discard order = WORKER__DISCARD__INIT;
    order.scales = self->control->origin.scales_replaced;
    command_order(self, ORDER(DISCARD, discard, &order), next);
}

static void folder_closed(ControlCommand *self) {
    if (!command_failed(self)) {
        reside(self);
        return;
    }
    log_warning("the weights that were being served cannot be loaded again: %s",
                self->fault.message);
    self->fault.code = CODE_OK;
    discard(self, reside);
}

static void folder_loaded(ControlCommand *self) {
    const Control *control = self->control;
    if (!command_failed(self) &&
        group_done(control->group, 0)->fingerprint != control->origin.fingerprint)
        error_set(&self->fault, CODE_FAILED_PRECONDITION, "their folder now holds others");
    Worker__Close close = WORKER__CLOSE__INIT;
    command_order(self, ORDER(CLOSE, close, &close), folder_closed);
}

static void load_folder(ControlCommand *self) {
    command_order_folder(self, self->control->origin.folder, true, folder_loaded);
}

static void start_restore(ControlCommand *self) {
    const Control *control = self->control;
    const Origin *origin = &control->origin;
    if (origin->is_lost)
        discard(self, reside);
    else if (origin->folder || origin->fingerprint != group_loaded(control->group, 0)->fingerprint)
        discard(self, load_folder);
    else
        reside(self);
}

static void start_again(ControlCommand *self) {
    self->next = self->first;
    self->awaiting = AWAITS_HALT;
    self->fault.code = CODE_OK;
    self->is_lease = false;
    if (self->request) // the server's own commands are told theirs beforehand
        self->update_id = 0;
}

void control_lose_ranks(Control *control, const Error *cause) {
    ControlCommand *running = control->queue;
    // A trainer that was joining has got an error from NCCL, and would not come a second time.
    if (running && running->first == start_join_trainer && running->committed)
        COMMAND_FAIL(running, CODE_UNAVAILABLE, "the ranks were restarted: %s", cause->message);
    else if (running)
        start_again(running);
    update_abandon(control, cause);

    Lifecycle *lifecycle = &control->lifecycle;
    ControlCommand *restore =
        lifecycle->restarting ? control->queue : control_add_urgent(control, start_restore);
    restore->awaiting = AWAITS_RANKS;
    restore->committed = lifecycle->restarting = true;
    lifecycle->has_trainer = false;
    lifecycle->restarts++;
}

void control_restore(Control *control, uint64_t fingerprint) {
    Origin *origin = &control->origin;
    if (!control->lifecycle.restarting) {
        origin->first_fingerprint = origin->fingerprint = fingerprint;
        return;
    }
    origin->scales_replaced |= fingerprint != origin->first_fingerprint;
    control->queue->awaiting = AWAITS_HALT;
    event_active(control->generator->changed, 0, 0);
}
