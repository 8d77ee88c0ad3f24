// The taps. A thread has eight channels, so two neighbours share a block of NVFP4.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/tap_kernels.h"

constexpr int WARPS = FLAT_THREADS / WARP;

DEVICE Magnitude largest_of(const Eight &x) {
    Magnitude largest = 0;
#pragma unroll
    for (const float value : x.at)
        largest = tap_larger(largest, value);
    return largest;
}

DEVICE Magnitude largest_in_lanes(Magnitude largest, int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2)
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    return largest;
}

// A maximum soon settles, and then a read saves the atomic. A stale read is only ever too low.
DEVICE void raise_to(Magnitude *kept, Magnitude largest) {
    if (largest > *kept)
        atomicMax(kept, largest);
}

// All lanes must call this.
DEVICE void round_eight(Eight &x, Rounding rounding, float scale) {
    const float unit = tap_unit(rounding, scale, largest_in_lanes(largest_of(x), TAP_BLOCK / 8));
#pragma unroll
    for (float &value : x.at)
        value = tap_round(rounding, value, unit);
}

DEVICE Eight load_values(const TapOp &op, size_t at) {
    return op.type == DTYPE_F32 ? load_eight((const float *)op.values + at)
                                : load_eight(op.type, (const uint16_t *)op.values + at);
}

DEVICE float norm_scale(const TapOp &op, const float *row, float *sums) {
    float squares = 0;
    for (int i = threadIdx.x; i < op.width / 4; i += 4 * FLAT_THREADS)
        squares += sum_squares(load_vectors(row, i, FLAT_THREADS, op.width / 4));
    squares = sum_lanes(squares, WARP);
    if (threadIdx.x % WARP == 0)
        sums[threadIdx.x / WARP] = squares;
    __syncthreads();
    float total = 0;
    for (int i = 0; i < WARPS; i++)
        total += sums[i];
    return total < INFINITY ? 1 / sqrtf(total / op.width + op.norm.epsilon) : NAN;
}

DEVICE Eight normalize_eight(const TapOp &op, size_t start, int col, float scale) {
    Eight x = load_eight(op.residual + start + col);
    if (op.norm.weight) {
        const Eight weights = load_eight(op.norm.weight + col);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.at[i] = x.at[i] * scale * weights.at[i];
    }
    store_eight((float *)op.values + start + col, x);
    return x;
}

// A block for each row.
static __global__ void __launch_bounds__(FLAT_THREADS) measure_rows(const TapArgs args) {
    take_turn();
    const TapOp &op = args.op;
    float *sums = (float *)shared_memory();
    Magnitude *maxima = (Magnitude *)sums + WARPS;
    const size_t start = (size_t)blockIdx.x * op.width;
    const float scale = op.residual ? norm_scale(op, op.residual + start, sums) : 1;
    Magnitude largest = 0;
    for (int col = threadIdx.x * 8; col < op.width; col += FLAT_THREADS * 8)
        largest = max(largest, largest_of(op.residual ? normalize_eight(op, start, col, scale)
                                                      : load_values(op, start + col)));
    largest = largest_in_lanes(largest, WARP);
    if (threadIdx.x % WARP == 0)
        maxima[threadIdx.x / WARP] = largest;
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    for (int i = 1; i < WARPS; i++)
        largest = max(largest, maxima[i]);
    op.row_maxima[args.rank * args.count + blockIdx.x] = largest;
    if (op.largest && args.rows[blockIdx.x].block >= 0)
        raise_to(op.largest, largest);
}

void launch_measure(Queue *queue, const TapArgs *args) {
    launch(queue, measure_rows, {args->count, FLAT_THREADS, 2 * WARPS * sizeof(float)}, *args);
}

// A row has threads for whole blocks of NVFP4.
static __global__ void __launch_bounds__(FLAT_THREADS) round_rows(const TapArgs args) {
    take_turn();
    const TapOp &op = args.op;
    const unsigned i = (unsigned)flat_index(), eights = ROUND_UP(op.width, TAP_BLOCK) / 8;
    const int row = i / eights, col = i % eights * 8;
    const bool inside = row < args.count && col < op.width; // spare threads stay for the shuffle
    const size_t at = (size_t)row * op.width + col;
    Eight x = inside ? load_values(op, at) : Eight{};
    Magnitude largest = 0;
    for (int rank = 0; inside && rank < args.ranks; rank++)
        largest = max(largest, op.row_maxima[rank * args.count + row]);
    round_eight(x, op.rounding, tap_row_scale(largest, op.calibrated ? *op.calibrated : 0));
    if (inside && op.type == DTYPE_F32)
        store_eight((float *)op.values + at, x);
    else if (inside)
        store_eight(op.type, (uint16_t *)op.values + at, x);
}

void launch_round(Queue *queue, const TapArgs *args) {
    launch(queue, round_rows,
           flat_grid((size_t)args->count * ROUND_UP(args->op.width, TAP_BLOCK) / 8), *args);
}

// A head has 8 to 32 threads, which lie in one warp.
static __global__ void __launch_bounds__(FLAT_THREADS) tap_heads(const CacheTapArgs args) {
    take_turn();
    const CacheTapOp &op = args.op;
    const Heads &heads = args.layout.heads;
    const unsigned i = (unsigned)flat_index(), lanes = heads.size / 8;
    const int row = i / lanes / (2 * heads.kv), index = i / lanes % (2 * heads.kv);
    const Row info = args.layout.rows[min(row, args.count - 1)];
    const bool inside = row < args.count && info.block >= 0;
    const HeadPart head = head_part(heads, heads.query + index);
    uint16_t *at = inside ? head_destination(args.layout, head, row, info, i % lanes * 8) : nullptr;
    Eight x = inside ? load_eight(args.type, at) : Eight{};
    const Magnitude largest = largest_in_lanes(largest_of(x), lanes);
    if (op.largest && i % lanes == 0)
        raise_to(op.largest + index, largest);
    if (op.rounding == ROUNDING_NONE)
        return;
    const float *scales = head.part == 1 ? op.key_scales : op.value_scales;
    round_eight(x, op.rounding, tap_row_scale(largest, scales ? scales[head.head] : 0));
    if (inside)
        store_eight(args.type, at, x);
}

void launch_cache_tap(Queue *queue, const CacheTapArgs *args) {
    const Heads &heads = args->layout.heads;
    launch(queue, tap_heads, flat_grid((size_t)args->count * 2 * heads.kv * heads.size / 8), *args);
}
