// Decides what each step runs, and owns what that takes: the slots, the pools and the queues.
// docs/scheduler.md explains the policies.
#pragma once

#include "daemon/engine/records.h"
#include "daemon/engine/speculation.h"
#include "daemon/engine/wait_queue.h"

typedef struct {
    EngineConfig config;
    BlockPool pool;
    Records records;
    Speculation speculation;
    KeyMaker *key_maker;

    Gate gate;
    WaitQueue waiting;
    WaitQueue held;    // unless the gate is open, requests that have not begun wait here instead
    Sequence *running; // a list, in the order of service
    int running_count, finishing_count;
    int slot_count;
    VEC(int) free_slots;

    // What the head of the queue last lacked, so that its prefix is not looked up at every step.
    const Sequence *blocked;
    int blocked_needs;

    double now;
    uint64_t prompt_tokens, cached_tokens, preemptions;
} Scheduler;

void scheduler_init(Scheduler *scheduler, const EngineConfig *config);
void scheduler_clear(Scheduler *scheduler);

void scheduler_add(Scheduler *scheduler, Sequence *sequence);

void scheduler_set_gate(Scheduler *scheduler, Gate gate);

// Sends every running sequence back to the queue.
void scheduler_requeue_all(Scheduler *scheduler);

// Whether the ranks should draft in the next step, which cannot then overlap with the last.
bool scheduler_wants_drafts(Scheduler *scheduler);

// Fills an empty plan, or leaves it empty if nothing can run.
void scheduler_plan(Scheduler *scheduler, Plan *plan);

// Takes the outcome of a span's drafts, before its tokens.
void scheduler_accept(Scheduler *scheduler, Sequence *sequence, int drafts, int accepted);

// Takes a token that a step has sampled.
void scheduler_append(Scheduler *scheduler, Sequence *sequence, int32_t token);

// Takes the sequence's blocks and snapshots out of the prefix cache, because they may hold a NaN.
void scheduler_distrust(Scheduler *scheduler, Sequence *sequence);

// Has the sequence computed again, with no drafts from now on. Its last span had some.
void scheduler_retry_plainly(Scheduler *scheduler, Sequence *sequence);

// Ends a sequence, in whatever state it is.
void scheduler_end(Scheduler *scheduler, Sequence *sequence);

// Notes that a step with a span of this sequence has returned.
void scheduler_returned(Scheduler *scheduler, Sequence *sequence);

// Or that it never will. The sequence is not running.
void scheduler_lost(Scheduler *scheduler, Sequence *sequence);
