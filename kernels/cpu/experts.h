// The temporaries of a mixture of experts. The batch goes in *rounds* of rows, each with one sum
// across the ranks. A round's uses of experts, sorted by expert, go in *waves* of BLOCK_ROWS.
#pragma once

#include "kernels/cpu/layout.h"
#include "kernels/experts.h"

// An expert's weights are read once in a round, so a round should give each expert several rows.
static inline int experts_round_rows(const Limits *limits) {
    return MIN(limits->max_rows, limits->mixture.layers > 0 ? 1024 : BLOCK_ROWS);
}

typedef struct {
    int32_t expert; // the shared one counts as Mixture.experts
    float weight;
} Choice;

typedef struct {
    int32_t row; // of the round
    float weight;
} ExpertUse;

typedef struct {
    float *norm_scales; // [row]
    float *logits;      // [BLOCK_ROWS][experts, padded to panels]
    Choice *choices;    // [row][per_token + 1]: best first, and then the shared expert
    ExpertUse *uses;    // those of this rank's experts
    FixedSums *sums;    // [panels of hidden][row]
    // A wave's inputs, and then its inner activations, as product.h lays them out.
    float *packed[2];
    RoundedInputs *rounded[2];
} ExpertsWork;
