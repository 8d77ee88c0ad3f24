// What commands are written with. A command is a chain of stages: each does a little, and then
// either names the next stage and what that waits for, or ends the command. No step is in flight
// during a stage.
#pragma once

#include "daemon/api/control/control.h"

typedef void Stage(ControlCommand *self);

typedef enum { AWAITS_HALT, AWAITS_DRAIN, AWAITS_RANKS } Awaiting;

struct ControlCommand {
    Control *control;
    void *request; // owned; NULL if the server gave itself this command
    zmq_msg_t data;
    size_t bytes;     // of both
    CommandSink sink; // all NULL once cancelled
    Stage *first, *next;
    Awaiting awaiting;
    bool committed; // cancelling no longer stops it
    Error fault;    // the first; CODE_OK until then
    Rouse__ControlReply reply;

    Residence target;    // of a sleep or a wake
    uint64_t update_id;  // that it works on, or 0
    bool is_lease;       // it stays open as long as its update does
    Stage *in_update;    // what it does once that is open
    Stage *afterwards;   // and once an update has been closed
    const char *version; // for the weights, if it completes an update; lies in the request
    ControlCommand *prev_queued, *next_queued;
};

// The ranks' answers to the last chore, as one.
typedef struct {
    Error fault; // of the first rank that failed
    bool touched;
    uint32_t tensors, written;
    const Worker__Names *owed; // by the rank that owes most
} Tally;

typedef struct {
    uint64_t id;           // 0 if there is none
    bool detached;         // requests without an id belong to it
    bool open_ended;       // only its finish tells that nothing more was to come
    bool touched;          // some rank has written a byte
    bool from_folder;      // all of it has come from Origin.folder
    ControlCommand *lease; // its BeginUpdate, while that call is open

    // Once it has ended:
    Error outcome;
    uint32_t written, kept;
} Update;

// Where new ranks could get the weights that are being served.
typedef struct {
    bool is_lost;         // nowhere: a trainer sent them, or some are missing
    char *folder;         // owned; NULL for the start's
    uint64_t fingerprint; // that the folder had
    bool scales_replaced; // the start's are out of date
    uint64_t first_fingerprint;
} Origin;

struct Control {
    const ServeOptions *options;
    Generator *generator;
    Group *group;
    Lifecycle lifecycle;

    ControlCommand *queue; // its first is the one that runs
    size_t queued, queued_bytes;
    Tally tally;
    Origin origin;
    Error ruin; // set by a stage that finds no way on

    Update update;
    Update last_update, last_detached; // that have ended
    uint64_t update_count;             // that were opened
    bool awaits_finish;    // a detached update has failed, and its trainer has yet to finish it
    char *sticky_folder;   // owned; see ReloadRequest
    struct event *silence; // of the open update's trainer

    Rouse__JoinTrainerRequest *joined;         // owned; the last that formed a group
    VEC(Rouse__ReceiveTensorsRequest *) lists; // owned; each source's last that named tensors
};

// Runs `next` once the requests that have begun have ended; at once, if they are not running.
void command_drain(ControlCommand *self, Stage *next);

// Runs `next` once every rank has answered. A rank's failure becomes the command's fault.
void command_order(ControlCommand *self, const Worker__Order *order, Stage *next);

// Replies with the fault or else the reply, and frees the command.
void command_end(ControlCommand *self);
#define COMMAND_FAIL(self, code, ...)                                                              \
    (error_set(&(self)->fault, code, __VA_ARGS__), command_end(self))

static inline bool command_failed(const ControlCommand *self) {
    return self->fault.code != CODE_OK;
}

// Sends the reply so far, and takes the command out of the queue until its command_end.
void command_step_aside(ControlCommand *self);

// Queues a command of the server's own.
ControlCommand *control_add_own(Control *control, Stage *first);

// Queues one before all others.
ControlCommand *control_add_urgent(Control *control, Stage *first);

// Orders a check of a folder, or else its load. NULL stands for the weights of the start.
void command_order_folder(ControlCommand *self, const char *named, bool load, Stage *next);
void command_order_residence(ControlCommand *self, Residence residence, Stage *next);

// The first stages.

// sleep.c
Stage start_pause, start_resume, start_sleep, start_wake, start_abort, start_reset_prefix_cache;
void command_end_with_memory(ControlCommand *self); // after a chore that reports it

// digest.c
Stage start_digest;

// weights.c
Stage start_reload, start_begin_update, start_write_tensors, start_finish_update;
Stage start_name_weights, start_discard_weights;

// trainer.c
Stage start_join_trainer, start_leave_trainer, start_receive_tensors;
void control_forget_trainer(Control *control);

// Broadcasts may have been sent that will never be taken. The ranks leave the group, or the next
// update would take them for its own.
void control_miss_broadcasts(Control *control);
