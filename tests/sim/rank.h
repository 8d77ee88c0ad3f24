// A fake rank. It holds every step to worker.proto, and runs the toy model on a paged cache.
//
// A step is received, later executed, and later still acknowledged; each in order.
#pragma once

#include "tests/sim/model.h"

typedef VEC(int) Blocks;

// A span, with what its slot held when the step was received.
typedef struct {
    int slot;
    uint64_t seed;
    int first_position, length;
    int drafts; // the last of those rows
    Blocks table;
    int state_from, state_to; // with recurrent state
    // Known once executed.
    int spoiled_from; // the first position at which the state is NaN, or INT_MAX
    bool not_finite;
} Work;

typedef struct {
    Worker__Step *step;
    VEC(Work) spans;
    bool executed;
    Worker__StepResult result;
} Job;

typedef struct {
    uint64_t prefix;
    int length;
    bool not_finite;
} State;

typedef struct Row Row;
typedef struct Slot Slot;

typedef struct {
    EngineConfig config;
    int vocab;
    Row *cache;    // [blocks * block_size]
    Slot *slots;   // [max_slots]
    State *states; // [records]
    uint64_t steps;
    VEC(Job) jobs; // in flight, oldest first
    // The row with this number, counting all that are computed from 1, is written as NaN: to
    // the cache, or else to the recurrent state alone.
    uint64_t spoiled_row;
    bool spoils_state;
    uint64_t rows;
    uint64_t conditions_met; // of bans
} Rank;

void rank_init(Rank *rank, const EngineConfig *config, int vocab);
void rank_clear(Rank *rank);

// The job is good until the rank is next called.
const Job *rank_receive(Rank *rank, const Worker__Step *step);

// Executes the oldest job that is not yet, if there is one.
void rank_execute(Rank *rank);

// Drops the oldest job, whose result the engine has taken.
void rank_acknowledge(Rank *rank);

// Forgets all, as new ranks would, but goes on counting steps and rows.
void rank_restart(Rank *rank);

// Whether a step in flight has a span in this slot, or one whose table has this block.
bool rank_uses_slot(const Rank *rank, int slot);
bool rank_uses_block(const Rank *rank, int block);

// Whether the record holds, and will go on holding, a state that this executed span came through.
bool rank_state_leads_to(const Rank *rank, int record, const Work *work);
