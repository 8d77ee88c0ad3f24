// A mixture of experts, as one operation of the table.
#pragma once

#include "kernels/ops.h"

enum { MAX_EXPERTS = 1024, MAX_EXPERTS_PER_TOKEN = 32 };

static inline bool check_mixture(const Mixture *mixture, Error *err) {
    if (mixture->experts > MAX_EXPERTS)
        return FAIL(err, CODE_INVALID_ARGUMENT, "a layer can have %d experts at most, not %d",
                    MAX_EXPERTS, mixture->experts);
    const int most = MIN(MAX_EXPERTS_PER_TOKEN, mixture->experts);
    if (mixture->per_token > most)
        return FAIL(err, CODE_INVALID_ARGUMENT, "a token can take %d experts at most, not %d", most,
                    mixture->per_token);
    return true;
}

typedef enum { SCORES_SOFTMAX, SCORES_SIGMOID } Scoring;

// Scores are made from float32 logits. A token takes the Mixture.per_token experts whose score plus
// choice_bias is highest, the lowest id among equals, and weighs each by its score alone. With
// groups, it first keeps the `top_groups` whose two highest such sums add up to most. Logits that
// are not finite make the token's residual NaN.
typedef struct {
    Matrix matrix; // floats, [Mixture.experts, padded to a multiple of 16][hidden]
    Scoring scoring;
    const float *choice_bias; // [Mixture.experts], or NULL
    int groups, top_groups;   // equal runs of experts; 1 and 1 for none
    bool renormalizes;        // the weights are divided by their sum + 1e-20
    float scale;              // and then multiplied by this
} Router;

// Matrices of one shape and encoding, whose planes are evenly spaced. Each was admitted, and was
// written as any other matrix is.
typedef struct {
    Matrix first;
    size_t strides[PLANE_COUNT]; // bytes
} MatrixStack;

static inline Matrix stacked_matrix(const MatrixStack *stack, int index) {
    Matrix matrix = stack->first;
    matrix.data = (char *)matrix.data + index * stack->strides[PLANE_CODES];
    for (int plane = 0; plane < PLANE_COUNT; plane++)
        if (matrix.planes[plane])
            matrix.planes[plane] = (char *)matrix.planes[plane] + index * stack->strides[plane];
    return matrix;
}

// This rank's share of some experts: `count` from `first` on, and of each the same whole leaves of
// its inner width. Where either leaves nothing, `count` is 0 and the matrices are unset.
typedef struct {
    int first, count;
    MatrixStack gate, up, down;
    int leaf; // as ProjectAddOp's
} Experts;

// Routed experts may work on fewer channels than the residual has. They then read `narrowing` x,
// and `widening` takes their weighted sum back. Every rank has both matrices whole.
typedef struct {
    Matrix narrowing, widening; // [a multiple of 16, up to hidden][hidden], and the reverse
    void *inputs, *outputs; // room for [rows][narrowing.rows] activations; NULL for no such step
} Bottleneck;

// residual += the sum over ranks of each chosen expert's weighted output, and the shared expert's.
// An expert is down(silu(gate x) * up x) of the normalized residual x, or with no gate
// down(relu(up x)^2). A back end that weighs each leaf of each expert by itself, and joins those
// associatively, gives the same bits however the ranks share the experts.
struct ExpertsOp {
    float *residual;
    Norm norm;
    bool gated;
    int layer; // among those of Results.experts; -1 for no router, which leaves a plain MLP
    Router router;
    Bottleneck bottleneck;
    Experts routed;
    Experts shared;           // one at most
    const float *shared_gate; // [hidden]: its output is weighed by sigmoid(this x); or NULL
    const float *input;       // [rows][hidden], if x is not made from the residual; else NULL
    float limit;              // as GatedInputOp's
};
