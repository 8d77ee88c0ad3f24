// The life of a weight update, whichever way its tensors come. At most one is open, and no request
// runs meanwhile. These are used as stages are: each carries the command on to `next`, or to its
// end.
#pragma once

#include "daemon/api/control/command.h"

// These two fill the command's fault.
bool update_check_awake(ControlCommand *self);
bool update_take_version(ControlCommand *self,
                         const char *version); // NULL or empty gives a default

// Lets running requests finish, breaks off the update that is open, and opens one for the command.
void update_open(ControlCommand *self, Stage *next);

// Finds the open update that a request means by `id`, and makes it the command's. Or else fills
// the command's fault.
bool update_find(ControlCommand *self, uint64_t id);

// Goes on with the command's update, which may have let requests run while it was idle.
void update_enter(ControlCommand *self, Stage *next);

// Ends a command, and leaves its update open; unless the command has failed, which breaks that off.
void update_end_part(ControlCommand *self);

// Ends a command and its update, which is broken off if the command has failed or tensors are owed.
void update_finish(ControlCommand *self);

// Ends the command with the outcome of an update that has ended.
void update_report(ControlCommand *self, const Update *update);

// Breaks off the open update, if there is one, of ranks that are lost.
void update_abandon(Control *control, const Error *cause);

void update_lost_lease(Control *control);
void update_on_silence(evutil_socket_t unused, short what, void *context);
