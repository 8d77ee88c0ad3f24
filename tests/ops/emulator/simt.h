// CUDA C++ for the host's compiler: the built-in names that the kernels use, and a stand-in for
// the ptx*.cuh under kernels/cuda. Include it before a kernel's source.
#pragma once
#define ROUSE_PTX_CUH
#define ROUSE_PTX_HOPPER_CUH
#define ROUSE_PTX_PAIRS_CUH
#define ROUSE_PTX_TILES_CUH

#include <math.h>
#include <string.h>

#include <algorithm>

#include "kernels/cuda/queue.h"
#include "tests/ops/emulator/hopper.h"
#include "tests/ops/emulator/machine.h"

#undef __launch_bounds__
#define __launch_bounds__(...)
#define DEVICE [[maybe_unused]] static inline

using std::max;
using std::min;

namespace emulator {

struct Index {
    unsigned x;
};

// Each of these returns once all lanes of the warp, or threads of the block, have called it.
void sync_block();
void meet_at(int number, int threads);
void sync_cluster();
void sync_warp();
uint64_t shuffle(uint64_t value, int from_lane);
uint32_t ballot(bool vote);
void load_matrices(uint32_t *out, uint32_t shared, bool transposed);
void mma(DType type, float *c, const uint32_t *a, uint32_t b0, uint32_t b1);

void pass_by(int number, int threads);
void copy_async(uint32_t shared, const void *global, bool wanted);
void commit_copies();
void wait_for_copies(int pending);
void wait_for_inputs();
uint32_t shared_address(const void *pointer);
int cluster_blocks();
void *in_block(const void *shared, int rank);

extern __thread char *shared_memory;

} // namespace emulator

extern __thread emulator::Index threadIdx, blockIdx, gridDim;

template <typename To, typename From>
static inline To same_bits(From from) {
    To to = {};
    memcpy(&to, &from, min(sizeof to, sizeof from));
    return to;
}

DEVICE void __syncthreads() {
    emulator::sync_block();
}

DEVICE void __syncwarp() {
    emulator::sync_warp();
}

template <typename T>
DEVICE T __shfl_sync(unsigned, T value, int lane) {
    return same_bits<T>(emulator::shuffle(same_bits<uint64_t>(value), lane));
}

template <typename T>
DEVICE T __shfl_xor_sync(unsigned lanes, T value, int distance) {
    return __shfl_sync(lanes, value, (int)threadIdx.x % 32 ^ distance);
}

DEVICE unsigned __ballot_sync(unsigned, bool vote) {
    return emulator::ballot(vote);
}

DEVICE unsigned atomicAdd(unsigned *word, unsigned value) {
    return (*word += value) - value;
}

DEVICE unsigned atomicInc(unsigned *word, unsigned last) {
    const unsigned before = *word;
    *word = before >= last ? 0 : before + 1;
    return before;
}

DEVICE void __trap() {
    emulator::die("a kernel trapped");
}

DEVICE void atomicMax(unsigned *word, unsigned value) {
    *word = max(*word, value);
}

DEVICE void atomicOr(unsigned *word, unsigned value) {
    *word |= value;
}

DEVICE int __popc(unsigned x) {
    return __builtin_popcount(x);
}

DEVICE int __ffs(int x) {
    return __builtin_ffs(x);
}

DEVICE int __clz(int x) {
    return x ? __builtin_clz(x) : 32;
}

DEVICE uint32_t __float_as_uint(float x) {
    return same_bits<uint32_t>(x);
}

DEVICE float __uint_as_float(uint32_t x) {
    return same_bits<float>(x);
}

DEVICE double __longlong_as_double(long long x) {
    return same_bits<double>(x);
}

DEVICE unsigned long long __float2ull_rn(float x) {
    REQUIRE(x >= 0 && x < 0x1p63F, "%g does not convert to an integer", x);
    return llrintf(x);
}

DEVICE float __fdividef(float x, float y) {
    return x / y;
}

// From here on, as in ptx.cuh.

template <typename Args>
static cudaError_t start_kernel(const cudaLaunchConfig_t &config, void (*kernel)(Args), Args args) {
    static_assert(sizeof args <= 4096, "a kernel's arguments are limited");
    return emulator::launch(config, (const void *)kernel, [=] { kernel(args); });
}

DEVICE char *shared_memory() {
    return emulator::shared_memory;
}

DEVICE unsigned thread_anew() {
    return threadIdx.x;
}

using emulator::cluster_blocks;
using emulator::commit_copies;
using emulator::copy_async;
using emulator::meet_at;
using emulator::pass_by;
using emulator::shared_address;
using emulator::sync_cluster;
using emulator::wait_for_inputs;

DEVICE int cluster_rank() {
    return (int)blockIdx.x % cluster_blocks();
}

template <typename T>
DEVICE T *in_block(T *shared, int rank) {
    return (T *)emulator::in_block(shared, rank);
}

DEVICE void let_next_start() {
}

DEVICE void prefetch(const void *global) {
    (void)*(const volatile char *)global; // faults unless it is mapped
}

DEVICE void prefetch_bulk(const void *global, int bytes) {
    REQUIRE((uintptr_t)global % 16 == 0 && bytes % 16 == 0 && bytes > 0, "a bad bulk prefetch");
    prefetch(global);
    prefetch((const char *)global + bytes - 1);
}

template <int PENDING>
DEVICE void wait_for_copies() {
    emulator::wait_for_copies(PENDING);
}

DEVICE void load_matrices(uint32_t (&out)[4], uint32_t shared) {
    emulator::load_matrices(out, shared, false);
}

DEVICE void load_matrices_transposed(uint32_t (&out)[4], uint32_t shared) {
    emulator::load_matrices(out, shared, true);
}

template <DType TYPE>
DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::mma(TYPE, c, a, b0, b1);
}

DEVICE uint32_t pack(DType type, float low, float high) {
    const auto round = type == DTYPE_BF16 ? float_to_bf16 : float_to_f16;
    return round(low) | (uint32_t)round(high) << 16;
}

DEVICE float widen(DType type, uint16_t value) {
    return type == DTYPE_BF16 ? bf16_to_float(value) : f16_to_float(value);
}

DEVICE float fast_exp2(float x) {
    return x < -126 ? 0 : exp2f(x);
}

DEVICE float fast_inverse_root(float x) {
    return 1 / sqrtf(x);
}

// As in quantized/ptx_pairs.cuh.

template <DType TYPE>
[[gnu::noinline]] static uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
    static const float *const floats = emulator::as_floats(TYPE);
    return pack(TYPE, floats[a & 0xffff] * floats[b & 0xffff] + floats[c & 0xffff],
                floats[a >> 16] * floats[b >> 16] + floats[c >> 16]);
}

DEVICE uint32_t mask_onto(uint32_t bits, uint32_t mask, uint32_t base) {
    return (bits & mask) ^ base;
}

[[maybe_unused, gnu::noinline]] static uint32_t pick_bytes(uint32_t low, uint32_t high,
                                                           uint32_t picks) {
    uint32_t out = 0;
    for (int i = 0; i < 4; i++, picks >>= 4) {
        const uint8_t byte = (picks & 4 ? high : low) >> picks % 4 * 8;
        out |= (uint32_t)(picks & 8 ? (byte >> 7) * 255 : byte) << i * 8;
    }
    return out;
}

// As in experts/ptx_tiles.cuh.

using emulator::arrive_after_copies;

DEVICE void copy_ahead(uint32_t shared, const void *global, bool wanted) {
    copy_async(shared, global, wanted);
}

DEVICE uint32_t largest_in_warp(uint32_t value) {
    for (int distance = 1; distance < 32; distance *= 2)
        value = max(value, __shfl_xor_sync(~0U, value, distance));
    return value;
}

template <DType TYPE, int FIRST, int N, int ALL>
DEVICE void tile_product(float (&d)[ALL][4], const uint32_t (&a)[4], uint64_t b) {
    static_assert(N % 4 == 0 && N <= 16 && FIRST + N <= ALL);
    emulator::start_product({TYPE, 8 * N, true, false, d[FIRST], a, 0, b});
}

// And as in ptx_hopper.cuh.

using emulator::arrive_expecting;
using emulator::begin_products;
using emulator::commit_products;
using emulator::copy_bulk;
using emulator::init_barrier;
using emulator::publish_to_async;
using emulator::wait_for_phase;

DEVICE void arrive(uint32_t barrier) {
    arrive_expecting(barrier, 0);
}

template <int REGISTERS>
DEVICE void give_up_registers() {
    static_assert(REGISTERS >= 24 && REGISTERS <= 256 && REGISTERS % 8 == 0);
}

template <int REGISTERS>
DEVICE void claim_registers() {
    give_up_registers<REGISTERS>();
}

template <int PENDING>
DEVICE void wait_for_products() {
    emulator::wait_for_products(PENDING);
}

template <typename Registers>
DEVICE void pin(Registers &) {
}

template <DType TYPE, bool ADD>
DEVICE void group_product(float (&d)[16][4], uint64_t a, uint64_t b) {
    emulator::start_product({TYPE, 128, ADD, false, d[0], nullptr, a, b});
}

template <DType TYPE, int N>
DEVICE void group_product(float (&d)[N][4], const uint32_t (&a)[4], uint64_t b) {
    emulator::start_product({TYPE, 8 * N, true, true, d[0], a, 0, b});
}
