// Qwen's "per-layer embedding": rows of a table, found by hashing each token with those before it,
// which are gated into the residual streams. Those must be settled.
#pragma once

#include "worker/layers/parts.h"

Sublayer *ngrams_new(Trunk *trunk, int layer);
