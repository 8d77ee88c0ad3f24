// Fills in the drafts that a step leaves to the ranks. The drafter is lazy: it reads a sequence
// only when drafts for it are wanted, so speculation that has backed off costs next to nothing.
//
// It samples with the request's own settings and noise, at the positions where the target will.
// Its logits are gathered as the target's are, so all ranks draft the same tokens.
#pragma once

#include "worker/drafts/drafter.h"

typedef struct Drafting Drafting;

// The drafter is borrowed; `blocks` is the size of the pool.
Drafting *drafting_new(Drafter *drafter, int blocks, Reporter reporter);
void drafting_free(Drafting *self);

// Call this before each step of the target. It replaces each TOKEN_TO_DRAFT in `tokens`, which are
// the batch's, and then waits for the device. A batch with any must be the only one in flight.
bool drafting_begin_step(Drafting *self, const Batch *batch, int32_t *tokens, Error *err);
void drafting_end_step(Drafting *self, const Results *results);

// Drafts for slot 0, whose first block the target has just filled with `rows` tokens.
bool drafting_warm_up(Drafting *self, int rows, Error *err);

// After the drafter's weights may have changed. Every rank must call it at the same point.
void drafting_forget(Drafting *self);
