// What the kernels share: the launch, sums across a warp, and eight values at a time.
#pragma once

#include <math.h>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr float LOG2_E = 1.4426950408889634F;

template <typename Args>
static void launch(Queue *queue, void (*kernel)(Args), Grid grid, const Args &args) {
    cudaLaunchConfig_t config;
    cudaLaunchAttribute attributes[LAUNCH_ATTRIBUTES];
    if (queue_prepare(queue, &config, attributes, (const void *)kernel, grid))
        queue_check(queue, start_kernel(config, kernel, args), "launching a kernel");
}

// One thread for each of `count` things.
constexpr int FLAT_THREADS = 256;

static inline Grid flat_grid(size_t count) {
    return {(int)CEIL_DIV(count, FLAT_THREADS), FLAT_THREADS, 0};
}

DEVICE size_t flat_index() {
    return (size_t)blockIdx.x * FLAT_THREADS + threadIdx.x;
}

// How a kernel begins if it has nothing to do ahead of its inputs.
DEVICE void take_turn() {
    wait_for_inputs();
    let_next_start();
}

// The same for a short kernel of the trunk, during which later ones should load weights or keys.
DEVICE void hand_on_turn() {
    let_next_start();
    wait_for_inputs();
}

DEVICE char *shared_pointer(uint32_t address) {
    return shared_memory() + (address - shared_address(shared_memory()));
}

// The sum over each run of `lanes` lanes, a power of two, with the same bits in all of them.
DEVICE float sum_lanes(float value, int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

DEVICE float max_lanes(float value, int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Tells the compiler that all lanes have the same value, so that it may keep it just once.
DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE uint16_t narrow(DType type, float value) {
    return (uint16_t)pack(type, value, 0);
}

DEVICE float silu(float x) {
    return __fdividef(x, 1 + fast_exp2(-LOG2_E * x));
}

// With GatedInputOp's limit. NaN stays NaN.
DEVICE float swiglu(float gate, float up, float limit) {
    const float most = limit > 0 ? limit : INFINITY;
    return silu(gate > most ? most : gate) * (fabsf(up) > most ? copysignf(most, up) : up);
}

struct Eight {
    float at[8];
};

DEVICE Eight load_eight(const float *from) {
    const float4 a = ((const float4 *)from)[0], b = ((const float4 *)from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE Eight load_eight(DType type, const uint16_t *from) {
    const uint4 bits = *(const uint4 *)from;
    const uint32_t pairs[4] = {bits.x, bits.y, bits.z, bits.w};
    Eight out;
#pragma unroll
    for (int i = 0; i < 8; i++)
        out.at[i] = widen(type, (uint16_t)(pairs[i / 2] >> i % 2 * 16));
    return out;
}

DEVICE void store_eight(float *to, const Eight &x) {
    ((float4 *)to)[0] = {x.at[0], x.at[1], x.at[2], x.at[3]};
    ((float4 *)to)[1] = {x.at[4], x.at[5], x.at[6], x.at[7]};
}

DEVICE void store_eight(DType type, uint16_t *to, const Eight &x) {
    *(uint4 *)to = {pack(type, x.at[0], x.at[1]), pack(type, x.at[2], x.at[3]),
                    pack(type, x.at[4], x.at[5]), pack(type, x.at[6], x.at[7])};
}

DEVICE void add_bias(Eight &x, const float *bias, int col) {
    if (!bias)
        return;
    const Eight more = load_eight(bias + col);
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.at[i] += more.at[i];
}

// Four vectors of a row, `step` apart and zero past its end. Their loads are under way together.
struct Vectors {
    float4 at[4];
};

DEVICE Vectors load_vectors(const float *row, int first, int step, int count) {
    Vectors out = {};
#pragma unroll
    for (int k = 0; k < 4; k++)
        if (first + k * step < count)
            out.at[k] = ((const float4 *)row)[first + k * step];
    return out;
}

DEVICE float sum_squares(const Vectors &x) {
    float sum = 0;
#pragma unroll
    for (const float4 &v : x.at)
        sum += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    return sum;
}

DEVICE Vectors load_norm_weights(const Norm &norm, int first, int step, int count) {
    constexpr float4 ONES = {1, 1, 1, 1};
    return norm.weight ? load_vectors(norm.weight, first, step, count)
                       : Vectors{{ONES, ONES, ONES, ONES}};
}

// Normalizes a row, with all FLAT_THREADS of a block. `sums` is shared memory, a float for each
// warp.
DEVICE void normalize_row(DType type, uint16_t *out, const NormInput &in, int row, float *sums) {
    constexpr int step = FLAT_THREADS;
    const int first = threadIdx.x, count = in.hidden / 4;
    const int source = in.picks ? in.picks[row].row : row;
    const float *residual = in.residual + (size_t)source * in.hidden;

    // For up to 4,096 columns, these are all the loads that there are.
    Vectors x = load_vectors(residual, first, step, count);
    Vectors weights = load_norm_weights(in.norm, first, step, count);
    float squares = sum_squares(x);
    for (int i = first + 4 * step; i < count; i += 4 * step)
        squares += sum_squares(load_vectors(residual, i, step, count));
    squares = sum_lanes(squares, WARP);
    if (threadIdx.x % WARP == 0)
        sums[threadIdx.x / WARP] = squares;
    __syncthreads();

    float total = 0;
    for (int i = 0; i < FLAT_THREADS / WARP; i++)
        total += sums[i];
    const float scale = in.norm.weight ? 1 / sqrtf(total / in.hidden + in.norm.epsilon) : 1;
    for (int i = first; i < count; i += 4 * step) {
#pragma unroll
        for (int k = 0; k < 4; k++) {
            const float4 v = x.at[k], w = weights.at[k];
            if (i + k * step < count)
                ((uint2 *)out)[i + k * step] = {pack(type, v.x * scale * w.x, v.y * scale * w.y),
                                                pack(type, v.z * scale * w.z, v.w * scale * w.w)};
        }
        x = load_vectors(residual, i + 4 * step, step, count);
        weights = load_norm_weights(in.norm, i + 4 * step, step, count);
    }
}

// Rows of `size` 16-bit values lie in atoms of 8 rows by 8 vectors of 16 bytes: first the atoms of
// rows 0 to 7, then those of the next eight. In an atom, row r has vector v at place v ^ r, so that
// any one vector of eight rows covers all banks. This is the "128-byte swizzle" of wgmma.
constexpr int ATOM_BYTES = 1024;

DEVICE int swizzled(unsigned row, unsigned vector, int size) {
    return row / 8 * size + vector / 8 * 64 + row % 8 * 8 + (vector ^ row) % 8;
}

// The row that a vector of that layout belongs to.
DEVICE int swizzled_row(unsigned index, int size) {
    return index / size * 8 + index / 8 % 8;
}

// A block of the cache is [KV head][keys, then values][block size][stride], in 16-bit units. Floats
// have the head size as their stride, and are swizzled; codes.cuh has the other types. This is
// where a head's keys start, and its values are `stride << block_shift` further on.
DEVICE size_t cache_offset(int block, int head, int heads, int stride, int block_shift) {
    return (((size_t)block * heads + head) * 2 << block_shift) * stride;
}

// The fused projection's heads are the queries, the keys, then the values: parts 0, 1 and 2.
struct HeadPart {
    int part, head;
};

DEVICE HeadPart head_part(const Heads &heads, int fused_head) {
    const int kv_head = fused_head - heads.query;
    if (kv_head < 0)
        return {0, fused_head};
    return kv_head < heads.kv ? HeadPart{1, kv_head} : HeadPart{2, kv_head - heads.kv};
}

// Kernel arguments are indexed by constants alone, or they would be copied to local memory.
template <typename T>
DEVICE T of_part(const T (&parts)[3], int part) {
    return part == 0 ? parts[0] : part == 1 ? parts[1] : parts[2];
}

// Where a channel of a finished head of a real row goes. Only the eight of a vector lie together.
DEVICE uint16_t *head_destination(const HeadOutput &out, HeadPart at, int row, const Row &info,
                                  int channel) {
    const Heads &heads = out.heads;
    if (at.part == 0)
        return out.queries + ((size_t)row * heads.query + at.head) * heads.size + channel;
    const int index = info.position & ((1 << out.block_shift) - 1);
    return out.cache + cache_offset(info.block, at.head, heads.kv, heads.size, out.block_shift) +
           ((at.part - 1) * heads.size << out.block_shift) +
           swizzled(index, channel / 8, heads.size) * 8 + channel % 8;
}
