// A residual of several streams. One of these goes before each sublayer, and one after the last. It
// takes in what the sublayer before it gave, or the embedding, and makes Trunk.input for the next.
#pragma once

#include "worker/layers/parts.h"

// Declares Trunk.streams and Trunk.input, if the config has streams.
void streams_declare(Trunk *trunk);

// Qwen's. `module` is its whole name; the `last` one weighs no output.
Sublayer *gated_streams_new(Trunk *trunk, const char *module, bool last);

// Manifold-constrained hyper-connections, whose `site` is "attn" or "ffn"; and the mean after them.
Sublayer *balanced_streams_new(Trunk *trunk, int layer, const char *site);
Sublayer *mean_streams_new(Trunk *trunk);

// Only brings the streams up to date, for a sublayer that works on them directly.
Sublayer *settled_streams_new(Trunk *trunk);
