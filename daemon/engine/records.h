// The records of recurrent state: which one each span reads and writes, and which are kept as
// snapshots. docs/scheduler.md explains the policies.
//
// A sequence holds one record, with its state after `planned` rows. A snapshot is a record that can
// be found by the key of the block that ends there. Nobody writes to it: the next span reads it and
// writes a fresh record, so a snapshot is made, and resumed from, without a copy.
#pragma once

#include "daemon/engine/block_pool.h"
#include "daemon/engine/plan.h"

typedef struct {
    BlockPool pool;      // of records; empty for a model with no recurrent layers
    KeyMaker *key_maker; // borrowed
    int block_size, interval;

    uint64_t round;       // of planning
    uint64_t *written_in; // [pool.count]: the last round that wrote each
    VEC(int) read;        // holds that this round's spans have left behind, and that end with it
    VEC(Sequence *) cut_short; // in this round, with blocks of prefill to go
} Records;

void records_init(Records *self, const EngineConfig *config, KeyMaker *key_maker);
void records_clear(Records *self);

static inline bool records_exist(const Records *self) {
    return self->pool.count > 0;
}

// How many of the sequence's first `blocks` lead up to a snapshot.
int records_reach(const Records *self, Sequence *sequence, int blocks);

// Starts an admitted sequence from the snapshot at its `planned` rows, unless those are 0.
void records_resume(Records *self, Sequence *sequence);

// Whether the sequence can have a span in this round. If not, the round has another's span already.
bool records_are_ready(const Records *self, const Sequence *sequence);

// Plans as many of the next `rows` as come before a snapshot, and returns how many.
int records_add_span(Records *self, Plan *plan, Sequence *sequence, int rows);

// A sequence that has had its turn may have stopped short of its prompt's end. Those that go on as
// it does should wait, and find that in the cache.
void records_end_turn(Records *self, Sequence *sequence);
bool records_are_awaited(const Records *self, Sequence *waiting);

void records_end_round(Records *self);
void records_release(Records *self, Sequence *sequence);

// Forgets every snapshot on the sequence's way so far.
void records_distrust(Records *self, Sequence *sequence);
