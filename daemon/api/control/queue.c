// The queue of commands, and the machine that runs their stages.
#include <assert.h>
#include <stdio.h>
#include <utlist.h>

#include "common/log.h"
#include "daemon/api/control/update.h"
#include "daemon/group/roll.h"

enum { MAX_QUEUED = 4096 };
#define MAX_QUEUED_BYTES (256 * MIB)

static const struct {
    const ProtobufCMessageDescriptor *request_type;
    Stage *start;
} first_stages[] = {
    {&rouse__pause_request__descriptor, start_pause},
    {&rouse__resume_request__descriptor, start_resume},
    {&rouse__sleep_request__descriptor, start_sleep},
    {&rouse__wake_request__descriptor, start_wake},
    {&rouse__abort_request__descriptor, start_abort},
    {&rouse__reset_prefix_cache_request__descriptor, start_reset_prefix_cache},
    {&rouse__digest_request__descriptor, start_digest},
    {&rouse__reload_request__descriptor, start_reload},
    {&rouse__begin_update_request__descriptor, start_begin_update},
    {&rouse__write_tensors_request__descriptor, start_write_tensors},
    {&rouse__receive_tensors_request__descriptor, start_receive_tensors},
    {&rouse__finish_update_request__descriptor, start_finish_update},
    {&rouse__join_trainer_request__descriptor, start_join_trainer},
    {&rouse__leave_trainer_request__descriptor, start_leave_trainer},
    {&rouse__name_weights_request__descriptor, start_name_weights},
    {&rouse__discard_weights_request__descriptor, start_discard_weights},
};

Control *control_new(struct event_base *loop, const ServeOptions *options, Generator *generator,
                     Group *group) {
    Control *control = NEW(Control);
    *control = (Control){options, generator, group, {.version = "default"}};
    control->silence = evtimer_new(loop, update_on_silence, control);
    generator->lifecycle = &control->lifecycle;
    return control;
}

void control_free(Control *control) {
    assert(!control->queue && !control->update.lease);
    event_free(control->silence);
    control_forget_trainer(control);
    free(control->sticky_folder);
    free(control->origin.folder);
    free(control);
}

static void set_gate(Control *control) {
    const ControlCommand *first = control->queue;
    Gate gate = !first ? GATE_OPEN : first->awaiting == AWAITS_DRAIN ? GATE_DRAINING : GATE_SHUT;
    engine_set_gate(control->generator->engine,
                    lifecycle_runs(&control->lifecycle) ? gate : GATE_SHUT);
}

// Coming and going.

static ControlCommand *new_command(Control *control, Stage *first, size_t bytes) {
    ControlCommand *self = NEW(ControlCommand);
    *self = (ControlCommand){control, .bytes = bytes, .first = first, .next = first,
                             .reply = ROUSE__CONTROL_REPLY__INIT};
    zmq_msg_init(&self->data);
    control->queued++;
    control->queued_bytes += bytes;
    event_active(control->generator->changed, 0, 0);
    return self;
}

static ControlCommand *enqueue(Control *control, Stage *first, size_t bytes) {
    ControlCommand *self = new_command(control, first, bytes);
    DL_APPEND2(control->queue, self, prev_queued, next_queued);
    return self;
}

static void dequeue(ControlCommand *self) {
    Control *control = self->control;
    if (!self->prev_queued)
        return;
    DL_DELETE2(control->queue, self, prev_queued, next_queued);
    self->prev_queued = NULL;
    control->queued--;
    control->queued_bytes -= self->bytes;
    event_active(control->generator->changed, 0, 0);
}

ControlCommand *control_add_own(Control *control, Stage *first) {
    return enqueue(control, first, 0);
}

ControlCommand *control_add_urgent(Control *control, Stage *first) {
    ControlCommand *self = new_command(control, first, 0);
    DL_PREPEND2(control->queue, self, prev_queued, next_queued);
    set_gate(control);
    return self;
}

static bool is_receive(const ProtobufCMessage *request) {
    return request->descriptor == &rouse__receive_tensors_request__descriptor;
}

ControlCommand *control_submit(Control *control, void *request, zmq_msg_t *data, CommandSink sink,
                               Error *err) {
    const ProtobufCMessage *message = request;
    const size_t bytes =
        protobuf_c_message_get_packed_size(message) + (data ? zmq_msg_size(data) : 0);
    if (control->queued >= MAX_QUEUED || control->queued_bytes + bytes > MAX_QUEUED_BYTES) {
        if (is_receive(request))
            control_lost_part(control);
        wire_free(request);
        error_set(err, CODE_RESOURCE_EXHAUSTED,
                  "%zu commands of %s are waiting, and the queue holds %d of %s", control->queued,
                  byte_size(control->queued_bytes).text, MAX_QUEUED,
                  byte_size(MAX_QUEUED_BYTES).text);
        return NULL;
    }
    size_t kind = 0;
    while (first_stages[kind].request_type != message->descriptor)
        kind++;
    ControlCommand *self = enqueue(control, first_stages[kind].start, bytes);
    self->request = request;
    self->sink = sink;
    if (data)
        zmq_msg_move(&self->data, data);
    set_gate(control); // at once, or a step could begin a request that came after the command
    return self;
}

static void deliver(ControlCommand *self, const Error *end) {
    Rouse__Lifecycle lifecycle;
    lifecycle_describe(&lifecycle, &self->control->lifecycle);
    self->reply.lifecycle = &lifecycle;
    const bool has_reply = !command_failed(self) && !(end && self->is_lease);
    if (self->sink.deliver)
        self->sink.deliver(self->sink.context, has_reply ? &self->reply : NULL, end);
    self->reply.lifecycle = NULL;
}

void command_step_aside(ControlCommand *self) {
    dequeue(self);
    deliver(self, NULL);
}

void command_end(ControlCommand *self) {
    dequeue(self);
    deliver(self, &self->fault);
    wire_free(self->request);
    zmq_msg_close(&self->data);
    free(self);
}

void command_cancel(ControlCommand *self) {
    Control *control = self->control;
    self->sink = (CommandSink){0};
    if (!self->committed && is_receive(self->request))
        control_lost_part(control);
    if (self == control->update.lease)
        update_lost_lease(control);
    else if (!self->committed && self->awaiting != AWAITS_RANKS)
        command_end(self);
}

void control_fail_all(Control *control, const Error *cause) {
    evtimer_del(control->silence);
    ControlCommand *lease = control->update.lease;
    control->update.lease = NULL;
    if (lease)
        COMMAND_FAIL(lease, cause->code, "%s", cause->message);
    while (control->queue) // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): ending it unlists it
        COMMAND_FAIL(control->queue, cause->code, "%s", cause->message);
}

// Running.

bool control_is_busy(const Control *control) {
    return control->queue != NULL;
}

void command_drain(ControlCommand *self, Stage *next) {
    self->next = next;
    self->awaiting = lifecycle_runs(&self->control->lifecycle) ? AWAITS_DRAIN : AWAITS_HALT;
}

void command_order(ControlCommand *self, const Worker__Order *order, Stage *next) {
    self->next = next;
    self->awaiting = AWAITS_RANKS;
    const bool has_data = order->kind_case == WORKER__ORDER__KIND_WRITE;
    group_chore(self->control->group, order, has_data ? &self->data : NULL);
}

static bool may_go_on(const ControlCommand *self) {
    const Engine *engine = self->control->generator->engine;
    if (self->awaiting == AWAITS_DRAIN)
        return engine_is_drained(engine);
    return self->awaiting == AWAITS_HALT && engine_stats(engine).steps_in_flight == 0;
}

// Between commands only: within one, the weights may be missing just for the moment.
static void refuse_if_hopeless(Control *control) {
    Error err;
    if (!lifecycle_admits(&control->lifecycle, &err))
        generator_fail_all(control->generator, &err);
}

static ControlCommand *find_abort(const Control *control) {
    ControlCommand *command = control->queue;
    while (command && command->next != start_abort)
        command = command->next_queued;
    return command;
}

void control_advance(Control *control) {
    // An abort does not wait, because it may be what ends another command's drain.
    for (ControlCommand *command; (command = find_abort(control));)
        start_abort(command);
    for (;;) {
        ControlCommand *first = control->queue;
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): ending a command unlists it
        if (!first || !first->committed)
            refuse_if_hopeless(control);
        set_gate(control);
        if (!first || control->ruin.code != CODE_OK || !may_go_on(first))
            return;
        first->awaiting = AWAITS_HALT;
        if (first->sink.deliver || first->committed || !first->request)
            first->next(first);
        else
            command_end(first); // it was cancelled while the ranks checked it
    }
}

static void take_tally(Control *control) {
    Tally *tally = &control->tally;
    Lifecycle *lifecycle = &control->lifecycle;
    const Worker__Done *first = group_done(control->group, 0);
    const Worker__Names *missing = first->missing;
    *tally = (Tally){.tensors = first->tensors, .written = first->written, .owed = first->owed};
    lifecycle->has_trainer = true;
    for (int rank = 0; rank < control->options->group.ranks; rank++) {
        const Worker__Done *done = group_done(control->group, rank);
        if (done->failure && tally->fault.code == CODE_OK) {
            error_set(&tally->fault, (Code)done->failure->code, "%s", done->failure->message);
            if (rank > 0 || tally->fault.code == CODE_RESOURCE_EXHAUSTED)
                error_prefix(&tally->fault, "rank %d on %.64s", rank,
                             group_hello(control->group, rank)->host);
        }
        if (tally->fault.code == CODE_OK)
            roll_check_fingerprint(control->group, rank, done->fingerprint, first->fingerprint,
                                   &tally->fault);
        tally->touched |= done->touched;
        tally->written = MIN(tally->written, done->written);
        tally->owed = done->owed->count > tally->owed->count ? done->owed : tally->owed;
        missing = done->missing->count > missing->count ? done->missing : missing;
        lifecycle->has_trainer &= done->has_trainer;
    }
    lifecycle->missing = missing->count;
    snprintf(lifecycle->missing_names, sizeof lifecycle->missing_names, "%s", missing->text);
}

bool control_chore_done(Control *control, Error *err) {
    ControlCommand *command = control->queue;
    take_tally(control);
    control->update.touched |= control->tally.touched;
    if (!control->lifecycle.restarting) {
        control->origin.is_lost |= control->tally.touched || control->lifecycle.missing > 0;
        control->origin.scales_replaced |= group_done(control->group, 0)->touched_scales;
    }
    if (!command_failed(command))
        command->fault = control->tally.fault;
    command->awaiting = AWAITS_HALT;
    control_advance(control);
    *err = control->ruin;
    return err->code == CODE_OK;
}
