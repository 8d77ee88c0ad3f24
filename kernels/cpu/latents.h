// How the CPU back end lays out the temporaries of latent attention. The lanes of a vector are
// heads, so the sizes here are for the widest vectors.
#pragma once

#include "kernels/cpu/layout.h"
#include "kernels/latent.h"

enum {
    LATENT_LANES = 16,
    LATENT_RUN = 32,      // rows of the cache that are widened at once
    LATENT_PARTIALS = 256 // room to spread the splits of few rows over threads
};

// Attention over some keys: the largest score, the total of the weights, and the weighted latent.
static inline size_t latent_partial_floats(const Limits *limits) {
    return (2 + (size_t)limits->latent.size) * LATENT_LANES;
}

// A thread has queries, scores, a run of keys and two partials. Or it has a tile's packed rows.
static inline size_t latent_scratch_bytes(const Limits *limits) {
    const size_t row = latent_row(limits);
    const size_t attending =
        (row + SPLIT) * LATENT_LANES + LATENT_RUN * row + 2 * latent_partial_floats(limits);
    const size_t packed = MAX_TILE_ROWS * ROUND_UP(MAX(row, (size_t)limits->heads.size), CHUNK);
    return limits->latent.size > 0 ? MAX(attending, packed) * sizeof(float) : 0;
}
