// The ranks as one thing: it starts them, gives all of them the same orders, and answers when all
// of them have. A rank that fails, leaves, falls silent or disagrees fails the whole group,
// which can then be started again.
#pragma once

#include <event2/event.h>

#include "common/wire.h"
#include "daemon/group/launch.h"
#include "proto/worker.pb-c.h"

enum { GROUP_MAX_STEPS = 2 }; // in flight

// An order for the length of a block: ORDER(STEP, step, &plan).
#define ORDER(kind, field, value)                                                                  \
    (&(Worker__Order){PROTOBUF_C_MESSAGE_INIT(&worker__order__descriptor),                         \
                      WORKER__ORDER__KIND_##kind,                                                  \
                      {.field = (value)}})

typedef struct Group Group;

typedef struct {
    Launcher launcher;
    int ranks;
    const char *endpoint, *hostfile; // the user's, or NULL
    double timeout;                  // seconds for which ranks that owe an answer may all be silent
    double start_timeout;            // the same until they are ready, if it is longer
    int max_restarts;                // for its owner to keep to
} GroupOptions;

typedef struct {
    void (*loaded)(void *context); // now call group_allocate
    void (*ready)(void *context);
    void (*result)(void *context, const Worker__StepResult *result); // in the order of the steps
    void (*done)(void *context);                       // with a chore, whether it went well or not
    void (*failed)(void *context, const Error *cause); // once a launch; now stop or abandon it
    void (*stopped)(void *context);                    // no rank is left
    void *context;
} GroupEvents;

// Listens for ranks.
Group *group_new(struct event_base *loop, const GroupOptions *options, GroupEvents events,
                 Error *err);
void group_free(Group *group);

// Again, once an abandoned group has stopped. Its steps in flight are forgotten.
bool group_launch(Group *group, Error *err);

// Sent once all ranks are there, so `setup` is borrowed until the group has loaded.
void group_load(Group *group, const Worker__Setup *setup);
void group_allocate(Group *group, int blocks, int records);
void group_step(Group *group, const Worker__Step *step);

// Orders a chore, with no step or other chore in flight. `data` goes with it, unless it is NULL.
void group_chore(Group *group, const Worker__Order *order, zmq_msg_t *data);

// A rank's answer to the last chore, valid until the next.
const Worker__Done *group_done(const Group *group, int rank);

// Dismisses the ranks, and kills them if they do not go. It may be called at any time, and again.
void group_stop(Group *group);

// Ends a group that has failed, in haste: the ranks exit when they lose their connection.
void group_abandon(Group *group);

// Whether someone killed the launcher itself, and so wants the job to end.
bool group_was_killed(const Group *group);

// Fails if the ranks have owed an answer for half of their timeout.
bool group_is_responsive(const Group *group, Error *err);

const char *group_endpoint(const Group *group);

// What a rank has said about itself, or NULL until it has. In a restart it may be its forerunner's.
const Worker__Hello *group_hello(const Group *group, int rank);
const Worker__Loaded *group_loaded(const Group *group, int rank);
