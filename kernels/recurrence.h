// The mixers that keep a fixed state for each sequence, Mamba2, the gated delta net and Kimi delta
// attention, as two operations of the table. A sublayer is project_input, recur and project_add.
#pragma once

#include "kernels/ops.h"

enum { MAX_INPUT_PARTS = 6, MAX_TAPS = 4 };

#define RECURRENCE_LENGTH_EPSILON 1e-6F // the delta net adds this to the squares of q and of k

// The parts' products with the normalized residual, side by side. Each part's rows are a multiple
// of 16, and it has no bias. With no parts it does nothing.
struct ProjectInputOp {
    void *output; // [rows][the sum of the parts' rows, and `spare`]
    const float *residual;
    Norm norm;
    Matrix parts[MAX_INPUT_PARTS];
    int count;
    int spare; // columns that are left as they are; a multiple of 16
};

typedef enum {
    SIGNAL_QUERY,    // key_size for each group; Mamba's C
    SIGNAL_KEY,      // the same; B
    SIGNAL_VALUE,    // value_size for each head; x
    SIGNAL_GATE,     // the same; z
    SIGNAL_STEP,     // one for each head; dt, or the delta net's a. Kimi has key_size, its f
    SIGNAL_STRENGTH, // one for each head, but not in Mamba2; b
    SIGNAL_COUNT,
    CONVOLVED_SIGNALS = SIGNAL_GATE,
} Signal;

// Group g's share of a signal starts at column first + g * stride of the input.
typedef struct {
    int first, stride;
} Columns;

// A causal convolution of each channel by itself, and then SiLU. The last tap is the token's own.
typedef struct {
    const float *taps; // [channels][Recurrence.taps]
    const float *bias; // [channels], or NULL
} Convolution;

// Takes each span from record Span.state_from to record state_to, drafts aside. A record holds, for
// this layer, the convolutions' last inputs and each head's float32 matrix S
// [key_size][value_size]. With the convolved q, k and v of a token, t = softplus(step + step_bias)
// and decay = exp(-exp(rate) t):
//
//   Mamba2     S = decay S + k (t v)^T
//              y = S^T q + skip v
//              output = norm(y * silu(gate)), over all heads of a group
//   delta net  q and k are divided by sqrt(their sum of squares + 1e-6), and q by sqrt(key_size)
//              S = decay S;  S += k (sigmoid(strength) (v - S^T k))^T
//              output = norm(S^T q) * silu(gate), over one head
//   Kimi       a delta net with one head in a group, and a decay for each row of S. With a bound,
//              decay = exp(least_log_decay sigmoid(exp(rate) (step + step_bias)))
//
// All arrays start at this rank's first group, and are aligned only to their type. With no groups
// it does nothing.
struct RecurOp {
    void *output; // [rows][groups][heads][value_size]
    const void *input;
    int width; // of the input
    Columns signals[SIGNAL_COUNT];
    void *states; // this layer's records, of state_record_bytes each, in the back end's own layout
    Convolution convolutions[CONVOLVED_SIGNALS];
    const float *rates, *step_biases; // [groups][heads], or as the steps; A_log and dt_bias
    const float *skips;               // [groups][heads], in Mamba2 alone; D
    Norm norm; // Mamba2's has [groups][heads][value_size] weights, the delta net's [value_size]
};

// The steps that a group has for each token.
static inline int recurrence_steps(const Recurrence *shape) {
    return shape->kind == RECURRENCE_KIMI ? shape->key_size : shape->heads;
}
