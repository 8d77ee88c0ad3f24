// The commands of a trainer that broadcasts its weights over NCCL.
#include <inttypes.h>

#include "common/log.h"
#include "daemon/api/control/update.h"
#include "daemon/group/roll.h"

enum { NCCL_ID_BYTES = 128 };

static bool check_packing(Rouse__Packing packing, uint64_t buffer_bytes, Error *err) {
    if (packing < ROUSE__PACKING__UNPACKED || packing > ROUSE__PACKING__PACKED)
        return FAIL(err, CODE_INVALID_ARGUMENT, "packing is %d, which is no Packing", packing);
    return (buffer_bytes >= 16 && buffer_bytes <= 1024 * GIB) ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "the packed buffer has %" PRIu64 " bytes, but must have from 16 to 2^40",
                buffer_bytes);
}

static bool check_join(const Rouse__JoinTrainerRequest *request, int ranks, Error *err) {
    const bool by_address = request->master_address || request->has_master_port;
    if (by_address == (bool)request->has_nccl_unique_id)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "give either master_address and master_port, or NCCL's unique id");
    if (by_address && (!request->master_address || !*request->master_address ||
                       request->master_port < 1 || request->master_port > UINT16_MAX))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "master_address must name a host, and master_port be from 1 to 65535");
    if (!by_address && request->nccl_unique_id.len != NCCL_ID_BYTES)
        return FAIL(err, CODE_INVALID_ARGUMENT, "NCCL's unique id has %d bytes, but this has %zu",
                    NCCL_ID_BYTES, request->nccl_unique_id.len);
    if (request->rank_offset < 1 || request->world_size > INT_MAX ||
        (uint64_t)request->rank_offset + ranks > request->world_size)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "rank_offset is %u and world_size %u, but the trainer is rank 0, and this "
                    "server has %d more",
                    request->rank_offset, request->world_size, ranks);
    return check_packing(request->packing, request->packed_buffer_bytes, err);
}

// Each rank connects to the address by itself, and those elsewhere would wait in vain.
static bool check_reach(const Control *control, const char *address, Error *err) {
    const bool is_relative =
        address && (strcmp(address, "localhost") == 0 || strncmp(address, "127.", 4) == 0 ||
                    strcmp(address, "0.0.0.0") == 0 || strcmp(address, "::1") == 0);
    return !is_relative ||
           roll_check_one_host(control->group, control->options->group.ranks, err) ||
           FAIL_IN(err, "master_address is %.64s, but must lead to the trainer from every host",
                   address);
}

static void leave(ControlCommand *self) {
    Rouse__LeaveTrainerRequest request = ROUSE__LEAVE_TRAINER_REQUEST__INIT;
    self->committed = true;
    command_order(self, ORDER(LEAVE, leave, &request), command_end);
}

void control_forget_trainer(Control *control) {
    wire_free(control->joined);
    control->joined = NULL;
    for (size_t i = 0; i < control->lists.count; i++)
        wire_free(control->lists.items[i]);
    VEC_FREE(&control->lists);
}

static void joined(ControlCommand *self) {
    Control *control = self->control;
    if (command_failed(self)) {
        log_warning("joining a trainer's NCCL group: %s", self->fault.message);
        leave(self); // some ranks may have got in
        return;
    }
    control_forget_trainer(control);
    control->joined = wire_copy(self->request);
    control->awaits_finish = false;
    log_info("joined a trainer's NCCL group of %u ranks", control->joined->world_size);
    command_end(self);
}

void start_join_trainer(ControlCommand *self) {
    const ServeOptions *options = self->control->options;
    const Rouse__JoinTrainerRequest *request = self->request;
    if (!check_join(request, options->group.ranks, &self->fault) ||
        !check_reach(self->control, request->master_address, &self->fault)) {
        command_end(self);
        return;
    }
    Worker__Join join = WORKER__JOIN__INIT;
    join.request = self->request;
    join.timeout = options->transfer_timeout;
    join.packed_layout = (char *)options->packed_layout;
    self->committed = true;
    command_order(self, ORDER(JOIN, join, &join), joined);
}

void start_leave_trainer(ControlCommand *self) {
    leave(self);
}

static void leave_if_joined(ControlCommand *self) {
    if (!self->control->lifecycle.has_trainer) {
        command_end(self);
        return;
    }
    log_warning("leaving the trainer's NCCL group, which must be joined again: a call that "
                "announced broadcasts was malformed or cancelled");
    leave(self);
}

void control_miss_broadcasts(Control *control) {
    control_add_own(control, leave_if_joined);
}

// Receiving.

static Rouse__ReceiveTensorsRequest **find_list(const Control *control, uint32_t source) {
    for (size_t i = 0; i < control->lists.count; i++)
        if (control->lists.items[i]->source == source)
            return &control->lists.items[i];
    return NULL;
}

static void remember_list(Control *control, const Rouse__ReceiveTensorsRequest *request) {
    Rouse__ReceiveTensorsRequest **list = find_list(control, request->source);
    if (list) {
        wire_free(*list);
        *list = wire_copy(&request->base);
    } else {
        VEC_PUSH(&control->lists, wire_copy(&request->base));
    }
}

// The request, with its source's last list in place of an empty one. It borrows from both.
static Rouse__ReceiveTensorsRequest filled_request(const ControlCommand *self) {
    Rouse__ReceiveTensorsRequest request = *(const Rouse__ReceiveTensorsRequest *)self->request;
    const Rouse__ReceiveTensorsRequest *list = *find_list(self->control, request.source);
    request.tensors = list->tensors;
    request.n_tensors = list->n_tensors;
    return request;
}

static void order_list(ControlCommand *self, bool expect, Stage *next) {
    const Rouse__ReceiveTensorsRequest request = filled_request(self);
    Worker__Tensors tensors = WORKER__TENSORS__INIT;
    tensors.list = request.tensors;
    tensors.n_list = request.n_tensors;
    command_order(self, expect ? ORDER(EXPECT, expect, &tensors) : ORDER(CHECK, check, &tensors),
                  next);
}

// A refused trainer is in its first broadcast by now, and would wait there for good.
static void receive(ControlCommand *self, Stage *next) {
    Rouse__ReceiveTensorsRequest request = filled_request(self);
    Worker__Receive order = WORKER__RECEIVE__INIT;
    order.request = &request;
    order.discard = command_failed(self);
    self->committed = true;
    command_order(self, ORDER(RECEIVE, receive, &order), next);
}

static void receive_part(ControlCommand *self) {
    receive(self, update_end_part);
}

static void receive_whole(ControlCommand *self) {
    receive(self, update_finish);
}

static void expect_part(ControlCommand *self) {
    self->control->update.open_ended = true;
    order_list(self, true, receive_part);
}

static void expect_whole(ControlCommand *self) {
    order_list(self, true, receive_whole);
}

static void list_checked(ControlCommand *self) {
    if (command_failed(self))
        receive_part(self);
    else if (self->update_id != 0)
        update_enter(self, expect_part);
    else
        update_open(self, expect_whole);
}

static bool check_receive(const Control *control, const Rouse__ReceiveTensorsRequest *request,
                          Error *err) {
    if (!control->lifecycle.has_trainer)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "no trainer is joined; call /init_weight_transfer_engine, or JoinTrainer");
    const Rouse__JoinTrainerRequest *join = control->joined;
    if (request->source >= join->world_size ||
        request->source - join->rank_offset < (uint32_t)control->options->group.ranks)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the source, rank %u, is none of the trainer's",
                    request->source);
    if (request->n_tensors == 0 && !find_list(control, request->source))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "rank %u has named no tensor, now or since the join", request->source);
    return check_packing(request->has_packing ? request->packing : join->packing,
                         request->has_packed_buffer_bytes ? request->packed_buffer_bytes
                                                          : join->packed_buffer_bytes,
                         err);
}

void start_receive_tensors(ControlCommand *self) {
    const Rouse__ReceiveTensorsRequest *request = self->request;
    Control *control = self->control;
    const bool is_part =
        request->update_id != 0 || control->update.detached || control->awaits_finish;
    const bool found = !is_part || update_find(self, request->update_id);
    if (!check_receive(control, request, &self->fault)) {
        control_miss_broadcasts(control);
        update_end_part(self);
        return;
    }
    if (request->n_tensors > 0)
        remember_list(control, request);
    if (found && update_check_awake(self))
        order_list(self, false, list_checked);
    else
        receive_part(self);
}
