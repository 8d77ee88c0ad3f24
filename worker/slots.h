// Turns step plans into batches. It mirrors what the device keeps for each slot, so a plan needs to
// carry only changes, and it checks each plan against that: a back end never sees an index that is
// out of range, a token that has no block, or a state that is not of its span's position.
#pragma once

#include "kernels/ops.h"
#include "proto/worker.pb-c.h"

typedef struct Slots Slots;

// `limits` is borrowed; `blocks` is the size of the pool.
Slots *slots_new(const Limits *limits, int blocks);
void slots_free(Slots *slots);

// Gives the size of the pool of recurrent state. Unless it is 0, every span must name its records.
void slots_use_records(Slots *slots, int records);

// Lets plans leave their drafts to the ranks.
void slots_use_drafter(Slots *slots);

// Forgets every sequence, as a device does when its workspace is unmapped.
void slots_reset(Slots *slots);

// The batch points into `slots` and `step`, and is valid until the next call. A refused plan
// may have been applied in part, so no plan may follow it.
const Batch *slots_advance(Slots *slots, const Worker__Step *step, Error *err);

// Takes the results of the last batch, and advances its slots by the drafts that were right. After
// a batch with drafts, no plan is taken until then.
void slots_settle(Slots *slots, const Results *results);
