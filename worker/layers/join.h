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

// For gated streams, all of which are the state. `projection` is applied to each, and the embedding
// is added to each through its own. The streams' next sublayer completes this.
Sublayer *streams_join_new(Trunk *trunk, JoinNames names, const char *embedding_projection);

// Stores final states for a later run of `join`, from what a step has left; see KeepOp.
void join_keep(const Sublayer *join, const Trunk *trunk, Backend *backend, const Entry *final_norm,
               bool looks_ahead);
