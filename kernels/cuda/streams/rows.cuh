// What the kernels of streams share: each thread has eight columns at a time.
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/streams/kernels.h"

// A block that has a whole row. Its size depends on the model alone, and so does the order of sums.
constexpr int ROW_THREADS = 512;

ENCODING_INLINE int row_threads(int hidden) {
    return MIN(ROW_THREADS, ROUND_UP(hidden / 8, WARP));
}

static inline Grid row_grid(int blocks, int hidden, int sums) {
    return {blocks, row_threads(hidden), sizeof(float) * sums * (ROW_THREADS / WARP)};
}

// Gives every thread of such a block the totals. A kernel may call it once.
template <int COUNT>
DEVICE void sum_block(float (&values)[COUNT], int hidden) {
    float(*sums)[COUNT] = (float(*)[COUNT])shared_memory();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float sum = sum_lanes(values[i], WARP);
        if (threadIdx.x % WARP == 0)
            sums[threadIdx.x / WARP][i] = sum;
        values[i] = 0;
    }
    __syncthreads();
    for (int warp = 0; warp < row_threads(hidden) / WARP; warp++) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            values[i] += sums[warp][i];
    }
}

DEVICE float logistic(float x) {
    return __fdividef(1, 1 + fast_exp2(-LOG2_E * x));
}

DEVICE void add_scaled(Eight &sum, const Eight &x, float weight) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum.at[i] = fmaf(x.at[i], weight, sum.at[i]);
}

DEVICE Eight times(Eight a, const Eight &b) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        a.at[i] *= b.at[i];
    return a;
}

DEVICE void add_products(float &sum, const Eight &a, const Eight &b) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum = fmaf(a.at[i], b.at[i], sum);
}

// An overflow would give a scale of 0, and so a row of zeros that looks healthy.
DEVICE float norm_scale(float squares, int count, float epsilon) {
    return isinf(squares) ? NAN : 1 / sqrtf(squares / count + epsilon);
}
