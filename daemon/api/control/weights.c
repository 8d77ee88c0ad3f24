// The commands that change the weights: from a folder, or in pieces from a client.
#include <stdio.h>
#include <unistd.h>

#include "daemon/api/control/update.h"
#include "daemon/group/roll.h"

// Reload.

static const char *folder_of(const ControlCommand *self) {
    const Rouse__ReloadRequest *request = self->request;
    return request->folder || !request->sticky ? request->folder : self->control->sticky_folder;
}

void command_order_folder(ControlCommand *self, const char *named, bool load, Stage *next) {
    const Control *control = self->control;
    const char *folder = named ? named : hub_folder(control->generator->model->files);
    // Ranks that a launcher started may have another working directory.
    char *here = folder[0] != '/' ? getcwd(NULL, 0) : NULL;
    char *path = here ? xprintf("%s/%s", here, folder) : xstrdup(folder);
    Worker__Tensors tensors = WORKER__TENSORS__INIT;
    tensors.dummy = !named && control->options->dummy_weights;
    tensors.folder = tensors.dummy ? "" : path;
    command_order(self, load ? ORDER(EXPECT, expect, &tensors) : ORDER(CHECK, check, &tensors),
                  next);
    free(path);
    free(here);
}

static void folder_loaded(ControlCommand *self) {
    const Rouse__ReloadRequest *request = self->request;
    if (request->sticky && request->folder && !command_failed(self)) {
        free(self->control->sticky_folder);
        self->control->sticky_folder = xstrdup(request->folder);
    }
    Origin *origin = &self->control->origin;
    if (!command_failed(self)) {
        free(origin->folder);
        origin->folder = folder_of(self) ? xstrdup(folder_of(self)) : NULL;
        origin->fingerprint = group_done(self->control->group, 0)->fingerprint;
        self->control->update.from_folder = true;
    }
    update_finish(self);
}

static void load_folder(ControlCommand *self) {
    // A rank that fails to open the folder owes nothing, so a failure cannot go by what is owed.
    self->control->update.open_ended = true;
    command_order_folder(self, folder_of(self), true, folder_loaded);
}

static void folder_checked(ControlCommand *self) {
    if (command_failed(self))
        command_end(self);
    else
        update_open(self, load_folder);
}

void start_reload(ControlCommand *self) {
    const Rouse__ReloadRequest *request = self->request;
    if (request->folder && !*request->folder)
        COMMAND_FAIL(self, CODE_INVALID_ARGUMENT, "the folder's name is empty");
    else if (update_take_version(self, request->weight_version) && update_check_awake(self))
        command_order_folder(self, folder_of(self), false, folder_checked);
    else
        command_end(self);
}

// An update in parts.

static Worker__Tensors manifest_of(const ControlCommand *self) {
    const Rouse__BeginUpdateRequest *request = self->request;
    Worker__Tensors tensors = WORKER__TENSORS__INIT;
    tensors.list = request->tensors;
    tensors.n_list = request->n_tensors;
    return tensors;
}

static void expect_manifest(ControlCommand *self) {
    const Rouse__BeginUpdateRequest *request = self->request;
    Update *update = &self->control->update;
    update->detached = update->open_ended = request->detached;
    self->is_lease = !request->detached;
    self->control->awaits_finish &= !request->detached;
    Worker__Tensors tensors = manifest_of(self);
    command_order(self, ORDER(EXPECT, expect, &tensors), update_end_part);
}

static void manifest_checked(ControlCommand *self) {
    if (command_failed(self))
        command_end(self);
    else
        update_open(self, expect_manifest);
}

void start_begin_update(ControlCommand *self) {
    Worker__Tensors tensors = manifest_of(self);
    if (update_check_awake(self))
        command_order(self, ORDER(CHECK, check, &tensors), manifest_checked);
    else
        command_end(self);
}

static void write_pieces(ControlCommand *self) {
    command_order(self, ORDER(WRITE, write, self->request), update_end_part);
}

static bool check_handle(ControlCommand *self, const Rouse__WriteTensorsRequest *request) {
    const Control *control = self->control;
    return !request->has_cuda_ipc_handle ||
           roll_check_one_host(control->group, control->options->group.ranks, &self->fault) ||
           FAIL_IN(&self->fault, "CUDA IPC reaches only the trainer's own host, so stream the "
                                 "tensors without it, or broadcast them over NCCL");
}

void start_write_tensors(ControlCommand *self) {
    const Rouse__WriteTensorsRequest *request = self->request;
    if (update_find(self, request->update_id) && update_check_awake(self) &&
        check_handle(self, request))
        update_enter(self, write_pieces);
    else
        update_end_part(self);
}

void start_finish_update(ControlCommand *self) {
    const Rouse__FinishUpdateRequest *request = self->request;
    Control *control = self->control;
    const Update *last = request->update_id == 0 ? &control->last_detached : &control->last_update;
    if (!update_take_version(self, request->weight_version)) {
        command_end(self);
        return;
    }
    if (update_find(self, request->update_id)) {
        update_enter(self, update_finish);
    } else if (request->update_id == 0 ? last->detached : request->update_id == last->id) {
        control->awaits_finish &= !last->detached;
        self->fault.code = CODE_OK;
        if (last->outcome.code == CODE_OK && self->version &&
            strcmp(self->version, control->lifecycle.version) != 0)
            error_set(&self->fault, CODE_FAILED_PRECONDITION,
                      "no update is open, and the weights are the version %s",
                      control->lifecycle.version);
        update_report(self, last);
    } else {
        command_end(self);
    }
}

// The rest.

void start_name_weights(ControlCommand *self) {
    const Rouse__NameWeightsRequest *request = self->request;
    Lifecycle *lifecycle = &self->control->lifecycle;
    if (update_take_version(self, request->weight_version) && !self->version)
        error_set(&self->fault, CODE_INVALID_ARGUMENT, "weight_version is empty");
    if (self->version)
        snprintf(lifecycle->version, sizeof lifecycle->version, "%s", self->version);
    command_end(self);
}

static void discard(ControlCommand *self) {
    self->committed = true;
    Worker__Discard order = WORKER__DISCARD__INIT;
    command_order(self, ORDER(DISCARD, discard, &order), command_end);
}

void start_discard_weights(ControlCommand *self) {
    command_drain(self, discard);
}
