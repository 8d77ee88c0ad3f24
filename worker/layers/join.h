// How a prediction layer begins: it joins each token's embedding with the final state of the
// position before that token, and projects both to a new residual. It owns the cache of those
// states.
#pragma once

#include "worker/layers/sublayer.h"

// Modules under `prefix`.
typedef struct {
    const char *prefix;
    const char *embedding_norm, *state_norm, *projection;
} JoinNames;

// The most columns of the projection that a rank holds.
int join_width(int hidden, int ranks);

Sublayer *join_new(Trunk *trunk, JoinNames names);

// Stores final states for a later run of `join`, from the residual that a step has left; see
// KeepOp.
void join_keep(const Sublayer *join, const Trunk *trunk, Backend *backend, const Entry *final_norm,
               bool looks_ahead);
