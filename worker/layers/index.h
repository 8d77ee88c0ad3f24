// The index of a layer of sparse attention, which chooses the keys that each row attends to.
#pragma once

#include "worker/layers/parts.h"

typedef struct {
    const Entry *blocks; // NULL in a layer that has no index
    const Weight *parts[3];
    const Entry *query_norm, *key_norm, *key_bias, *place_biases;
} Index;

// Qwen's, which pools by means and makes its own queries; and GLM's.
Index mean_index_declare(Trunk *trunk, Place place);
Index learned_index_declare(Trunk *trunk, Place place);

// Reads Trunk.input through `norm`, and leaves the trunk's activations alone. `queries` is
// IndexOp's. The choice holds until the next index runs.
Selection index_run(const Index *index, const Trunk *trunk, Backend *backend, Norm norm,
                    const void *queries);
Selection index_last_choice(const Trunk *trunk);
