// Brings a warp's unit from a stage into registers, as the first operand of its products. Quantized
// weights are rounded to the type on the way, so that sums can stay in the tensor cores.
#pragma once

#include "kernels/cuda/experts/block.cuh"
#include "kernels/cuda/quantized/weights.cuh"

DEVICE void load_floats(uint32_t (&weights)[4][4], const char *unit) {
    const int lane = threadIdx.x % WARP;
    const uint32_t own = shared_address(unit) + swizzled(lane % 16, lane / 16, SLAB_WIDTH) * 16;
#pragma unroll
    for (int step = 0; step < 4; step++)
        load_matrices(weights[step], own ^ step * 32);
}

// A row's four lanes read the same 16 codes, and each picks its two pairs.
template <DType TYPE>
DEVICE void decode_fp8(Levels &levels, const char *unit) {
    const uint32_t picks = 0x9180 + threadIdx.x % 4 * 0x2222;
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
        const int step = i / 2, strip = i % 2, row = strip * STRIP_ROWS + threadIdx.x % WARP / 4;
        const uint4 codes = ((const uint4 *)unit)[swizzled(row, step, SLAB_WIDTH)];
#pragma unroll
        for (int p = 0; p < 2; p++) {
            const uint32_t wide = pick_bytes(p ? codes.z : codes.x, p ? codes.w : codes.y, picks);
            levels[step][2 * p + strip] = rebias<TYPE>(
                TYPE == DTYPE_BF16 ? wide << 4 & 0x87f087f0 : wide << 7 & 0xbf80bf80, 7);
        }
    }
}

// Scales one strip's levels, for a run of columns whose terms lane `owner` has.
template <DType TYPE>
struct FloatScaler {
    float scale, min;

    __device__ __forceinline__ void fetch(const Terms &terms, int strip, int owner) {
        scale = __shfl_sync(ALL_LANES, terms.scales[strip], owner);
        min = __shfl_sync(ALL_LANES, terms.mins[strip], owner);
    }

    __device__ __forceinline__ uint32_t apply(uint32_t pair) const {
        return pack(TYPE, fmaf(widen(TYPE, (uint16_t)pair), scale, min),
                    fmaf(widen(TYPE, (uint16_t)(pair >> 16)), scale, min));
    }
};

// The same in two instructions for a pair, with the scale as the sum of two 16-bit values. It takes
// no mins, and float16 would lack the range.
struct PairScaler {
    uint32_t high, low;

    __device__ __forceinline__ void fetch(const Terms &terms, int strip, int owner) {
        const float scale = terms.scales[strip];
        const float rest = scale - widen(DTYPE_BF16, narrow(DTYPE_BF16, scale));
        const uint32_t both = __shfl_sync(ALL_LANES, pack(DTYPE_BF16, scale, rest), owner);
        high = pick_bytes(both, 0, 0x1010);
        low = pick_bytes(both, 0, 0x3232);
    }

    __device__ __forceinline__ uint32_t apply(uint32_t pair) const {
        return fma_pair<DTYPE_BF16>(pair, high, fma_pair<DTYPE_BF16>(pair, low, SIGNS));
    }
};

// With FINE, each step has terms of its own.
template <typename Scaler, bool FINE>
DEVICE void scale_levels(Levels &levels, const Chunk &chunk, const Form &form) {
    const Terms first = read_terms(chunk, form, false);
    const Terms second = FINE ? read_terms(chunk, form, true) : first;
    Scaler scalers[2];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
        const int step = i / 2, strip = i % 2;
        if (FINE || step % 2 == 0)
            scalers[strip].fetch(step % 2 ? second : first, strip,
                                 threadIdx.x % WARP / 4 * 4 + step / 2);
        levels[step][strip] = scalers[strip].apply(levels[step][strip]);
        levels[step][2 + strip] = scalers[strip].apply(levels[step][2 + strip]);
    }
}

template <typename Scaler>
DEVICE void scale_chunk(Levels &levels, const Chunk &chunk, const Form &form) {
    if (form.steps == 1)
        scale_levels<Scaler, true>(levels, chunk, form);
    else
        scale_levels<Scaler, false>(levels, chunk, form);
}

template <DType TYPE>
DEVICE void load_chunk(Levels &weights, const Job &job, const SidePlaces &places,
                       const char *unit) {
    const Form &form = job.cut.chunk.form;
    const Chunk chunk = {unit, unit + 2 * CHUNK_WIDTH * form.bits, job.cut.chunk, places,
                         job.common};
    if (form.codes == CODES_E4M3)
        decode_fp8<TYPE>(weights, unit);
    else
        decode_chunk<TYPE>(weights, chunk, form);
    if (TYPE == DTYPE_BF16 && !(form.sides & MINS))
        scale_chunk<PairScaler>(weights, chunk, form);
    else
        scale_chunk<FloatScaler<TYPE>>(weights, chunk, form);
}

DEVICE Packed matrix_of(const PackedStack &stack, int expert) {
    Packed matrix = stack.first;
    matrix.codes += expert * stack.strides[PLANE_CODES];
#pragma unroll
    for (int plane = PLANE_SCALES; plane < LAID_OUT_PLANES; plane++)
        matrix.sides[plane].data += expert * stack.strides[plane];
    if (matrix.groups)
        matrix.groups += expert * stack.strides[PLANE_GROUPS] / sizeof(int32_t);
    return matrix;
}

// For WEIGHTS_ANY: the warp fills its unit itself, as a loader would with floats.
template <typename S>
DEVICE void fetch_unit(const Job &job, const Task<S> &task, char *unit, int cols_left) {
    const int lane = threadIdx.x % WARP;
#pragma unroll 1
    for (int own = lane / 8; own < 2 * STRIP_ROWS; own += WARP / 8) {
        const int half = own / STRIP_ROWS;
        const Packed matrix = matrix_of(job.families[task.family].halves[half], task.expert);
        const int row = strip_row(job, task.tile, threadIdx.x / WARP, half) + own % STRIP_ROWS;
        const int col = matrix.cols - cols_left + lane % 8 * 8;
        Eight weights = {};
        if (row < matrix.rows && col < matrix.cols)
            weights = matrix.encoding.codes == CODES_NONE
                          ? load_eight(S::TYPE, (const uint16_t *)matrix.codes +
                                                    (size_t)row * matrix.cols + col)
                          : load_weights(matrix, row, col);
        store_eight(S::TYPE, (uint16_t *)unit + swizzled(own, lane % 8, SLAB_WIDTH) * 8, weights);
    }
    __syncwarp();
}
