// Arithmetic on whole rows, for the operations that every rank does alike.
#pragma once

#include "kernels/cpu/vector/product.h"

#define rows_multiply ISA_NAME(rows_multiply)

// The parts' products with `input`, which is [rows of the batch][their columns], side by side in
// rows of `width`. `norm` may be NULL.
void rows_multiply(const Cpu *cpu, float *out, size_t width, const float *input, const Norm *norm,
                   const Matrix *parts, int count);

INLINE Vec vec_sigmoid(Vec x) {
    return 1 / (1 + vec_exp(-x));
}

INLINE float exp_of(float x) {
    return vec_exp(vec_of(x))[0];
}

INLINE float sigmoid_of(float x) {
    return 1 / (1 + exp_of(-x));
}

INLINE float row_dot(const float *a, const float *b, int count) {
    Vec sums[SUM_VECS] = {0};
    for (int i = 0; i < count; i += SUM_LANES) {
        UNROLL for (int v = 0; v < SUM_VECS; v++) {
            sums[v] = vec_fma(vec_load_within(a, i + v * LANES, count, 0),
                              vec_load_within(b, i + v * LANES, count, 0), sums[v]);
        }
    }
    return vec_total(sums);
}

// As Norm, but with no weights it still divides. `out` may be `x`.
INLINE void row_normalize(float *out, const float *x, const float *weight, int count,
                          float epsilon) {
    const float scale = product_norm_scale(x, count, epsilon);
    for (int i = 0; i < count; i += LANES) {
        const Vec value = vec_load_within(x, i, count, 0) * scale;
        vec_store_within(out, i, count,
                         weight ? value * vec_load_within(weight, i, count, 0) : value);
    }
}
