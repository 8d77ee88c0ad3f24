// The Control service of rouse.proto. Commands wait in one queue, and each runs between steps, so
// none sees another half done and no memory moves under a kernel. Both front ends come through
// here.
#pragma once

#include "daemon/api/generation.h"

typedef struct Control Control;
typedef struct ControlCommand ControlCommand;

// Where a command's replies go. It is never called from within control_submit or command_cancel.
typedef struct {
    // With `end`, this is the last call, and the command is gone. `reply` is NULL after a failure,
    // and at the end of a BeginUpdate that has already replied.
    void (*deliver)(void *context, const Rouse__ControlReply *reply, const Error *end);
    void *context;
} CommandSink;

// All is borrowed. The control gives the generator its lifecycle, and makes `generator->changed`
// active when it wants control_advance to be called.
Control *control_new(struct event_base *loop, const ServeOptions *options, Generator *generator,
                     Group *group);
void control_free(Control *control);

// Takes `request`, which is one of the service's, also if it fails. `data` is NULL, or else the
// frame of a WriteTensors, which is emptied.
ControlCommand *control_submit(Control *control, void *request, zmq_msg_t *data, CommandSink sink,
                               Error *err);

// The sink hears no more. A command that has begun to change things runs to its end; a
// BeginUpdate's update is broken off.
void command_cancel(ControlCommand *self);

// A trainer's tensors will never be received. Its group is left; and a detached update is broken
// off, or its finish would pass a part of it for the whole.
void control_lost_part(Control *control);

// Goes on with the commands as far as it can, and sets the engine's gate.
void control_advance(Control *control);
bool control_is_busy(const Control *control);

// The ranks have all answered a chore. False if they are in a state from which there is no way on.
bool control_chore_done(Control *control, Error *err);

void control_fail_all(Control *control, const Error *cause);

// The ranks are lost. The open update is broken off, and the command that was running will start
// again. Until control_restore has brought new ranks to where those were, everything waits.
void control_lose_ranks(Control *control, const Error *cause);

// The ranks have started, the first time or again, from a checkpoint with this fingerprint.
void control_restore(Control *control, uint64_t fingerprint);
