// What a prediction layer needs beyond a model's usual operations. It guesses the token after next
// from a position's final state and the next token's embedding.
//
// Final states lie in blocks, under the same ids as keys and values: [block_size][width] values
// of Limits.type in each. The width is the hidden size, or that of all residual streams.
#pragma once

#include "kernels/ops.h"

// Stores each row's normalized residual as the final state of its position.
struct KeepOp {
    void *states;
    const float *residual; // [rows][width]
    int width;
    Norm norm;
    bool looks_ahead; // only the rows of picks, and each for the position after its own
};

// Takes the place of the embeddings in the residual, which it leaves as zeros. Of each row's
// normalized embedding, followed by the normalized final state of its position, it writes the
// columns that this rank will multiply.
struct JoinOp {
    void *output; // [rows][count]
    float *residual;
    const void *states;
    int width;
    Norm embedding_norm, state_norm;
    int first, count; // of the hidden + width columns; the count is perhaps 0
};
