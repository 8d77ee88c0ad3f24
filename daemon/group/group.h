// The ranks as one thing: it starts them, gives all of them the same orders, and answers when all
// of them have. A rank that fails, leaves, falls silent or disagrees fails the whole group.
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
    const char *endpoint;
    double timeout; // seconds for which ranks that owe an answer may all be silent
} GroupOptions;

typedef struct {
    void (*loaded)(void *context); // now call group_allocate
    void (*ready)(void *context);
    void (*result)(void *context, const Worker__StepResult *result); // in the order of the steps
    void (*done)(void *context);                       // with a chore, whether it went well or not
    void (*failed)(void *context, const Error *cause); // once at most; now call group_stop
    void (*stopped)(void *context);                    // no rank is left
    void *context;
} GroupEvents;

// Listens for ranks.
Group *group_new(struct event_base *loop, const GroupOptions *options, GroupEvents events,
                 Error *err);
void group_free(Group *group);

bool group_launch(Group *group, Error *err);

// Sent once all ranks are there, so `setup` is borrowed until the group has loaded.
void group_load(Group *group, const Worker__Setup *setup);
void group_allocate(Group *group, int blocks, int records);
void group_step(Group *group, const Worker__Step *step);

// Orders a chore, with no step or other chore in flight. `data` goes with it, unless it is NULL.
void group_chore(Group *group, const Worker__Order *order, zmq_msg_t *data);

// A rank's answer to the last chore, valid until the next.
const Worker__Done *group_done(const Group *group, int rank);

// Fails unless a rank has read the same checkpoint as rank 0.
bool group_check_fingerprint(int rank, uint64_t its_own, uint64_t first, Error *err);

// Dismisses the ranks, and kills them if they do not go. It may be called at any time, and again.
void group_stop(Group *group);

const char *group_endpoint(const Group *group);

// What a rank has said about itself, or NULL until it has.
const Worker__Hello *group_hello(const Group *group, int rank);
const Worker__Loaded *group_loaded(const Group *group, int rank);
