// Makes a product's input and narrows it to FP8 in one pass. A block takes a row, and keeps it in
// shared memory until its scale is known.
#include "kernels/cuda/quantized/planes.cuh"

constexpr int WARPS = FLAT_THREADS / WARP;

DEVICE Eight load_biased(DType type, const uint16_t *values, const float *bias, int col) {
    Eight x = load_eight(type, values + col);
    if (bias) {
        const Eight more = load_eight(bias + col);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.at[i] += more.at[i];
    }
    return x;
}

DEVICE void hold_row(const NarrowArgs &args, uint16_t *held, float *sums) {
    const Source &source = args.source;
    const ActivateArgs &activation = source.activation;
    const size_t start = (size_t)blockIdx.x * args.cols;
    if (source.values) {
#pragma unroll 2
        for (int col = threadIdx.x * 8; col < args.cols; col += FLAT_THREADS * 8)
            *(uint4 *)(held + col) = *(const uint4 *)(source.values + start + col);
    } else if (activation.fused) {
        const uint16_t *gates = activation.fused + 2 * start;
#pragma unroll 2
        for (int col = threadIdx.x * 8; col < args.cols; col += FLAT_THREADS * 8) {
            const Eight gate = load_biased(args.type, gates, activation.gate_bias, col);
            Eight up = load_biased(args.type, gates + args.cols, activation.up_bias, col);
#pragma unroll
            for (int i = 0; i < 8; i++)
                up.at[i] = swiglu(gate.at[i], up.at[i], activation.limit);
            store_eight(args.type, held + col, up);
        }
    } else {
        normalize_row(args.type, held, source.normed, blockIdx.x, sums);
    }
    __syncthreads();
}

DEVICE float largest_of(const Eight &x) {
    float largest = 0;
#pragma unroll
    for (const float value : x.at)
        largest = fmaxf(largest, fabsf(value));
    return largest;
}

DEVICE float row_scale(const NarrowArgs &args, const uint16_t *held, float *maxima) {
    float largest = 0;
    if (args.calibrated[0]) {
#pragma unroll
        for (const float *scale : args.calibrated)
            largest = scale ? fmaxf(largest, *scale) : largest;
        return largest;
    }
    for (int col = threadIdx.x * 8; col < args.cols; col += FLAT_THREADS * 8)
        largest = fmaxf(largest, largest_of(load_eight(args.type, held + col)));
    largest = max_lanes(largest, WARP);
    if (threadIdx.x % WARP == 0)
        maxima[threadIdx.x / WARP] = largest;
    __syncthreads();
    for (int i = 0; i < WARPS; i++)
        largest = fmaxf(largest, maxima[i]);
    return online_scale(largest, 448);
}

// Finite values saturate. The others become NaN, so that a fault is not hidden.
DEVICE void store_codes(uint8_t *to, const Eight &x, float scale) {
    const float inverse = 1 / scale;
    uint32_t codes[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float value = x.at[i] * inverse;
        codes[i / 4] |= (fabsf(value) < INFINITY ? online_e4m3(value) : 0x7fU) << i % 4 * 8;
    }
    *(uint2 *)to = {codes[0], codes[1]};
}

static __global__ void __launch_bounds__(FLAT_THREADS) narrow_rows(const NarrowArgs args) {
    take_turn();
    uint16_t *held = (uint16_t *)shared_memory();
    float *partials = (float *)(held + args.cols);
    hold_row(args, held, partials);
    float scale = args.by_chunks ? 0 : row_scale(args, held, partials);
    if (!args.by_chunks && threadIdx.x == 0)
        args.scales[blockIdx.x] = scale;
    for (int start = 0; start < args.cols; start += FLAT_THREADS * 8) {
        const int col = start + threadIdx.x * 8;
        const Eight x = col < args.cols ? load_eight(args.type, held + col) : Eight{};
        if (args.by_chunks)
            scale = online_scale(max_lanes(largest_of(x), CHUNK_WIDTH / 8), 448);
        if (col >= args.cols)
            continue;
        if (args.by_chunks && col % CHUNK_WIDTH == 0)
            args.scales[(size_t)(col / CHUNK_WIDTH) * args.count + blockIdx.x] = scale;
        store_codes(args.codes + (size_t)blockIdx.x * args.cols + col, x, scale);
    }
}

static size_t shared_bytes(int cols) {
    return cols * sizeof(uint16_t) + WARPS * sizeof(float);
}

bool narrow_fits(const Queue *queue, int cols) {
    return shared_bytes(cols) <= queue->shared_limit;
}

void launch_narrow(Queue *queue, const NarrowArgs *args) {
    launch(queue, narrow_rows, {args->count, FLAT_THREADS, shared_bytes(args->cols)}, *args);
}
