// All that the kernels ask of the hardware beyond plain CUDA C++. The emulator under tests/ops
// replaces this header and ptx_hopper.cuh, and no other, by defining their guards.
#ifndef ROUSE_PTX_CUH
#define ROUSE_PTX_CUH

#include "kernels/cuda/queue.h"

#define DEVICE static __device__ __forceinline__

template <typename Args>
static cudaError_t start_kernel(const cudaLaunchConfig_t &config, void (*kernel)(Args), Args args) {
    void *pointer = &args;
    return cudaLaunchKernelExC(&config, (const void *)kernel, &pointer);
}

DEVICE char *shared_memory() {
    extern __shared__ __align__(1024) char dynamic_shared[];
    return dynamic_shared;
}

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// threadIdx.x, but the compiler keeps nothing that is computed from it in registers across a loop.
DEVICE unsigned thread_anew() {
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

// Programmatic dependent launch. A kernel may start while those ahead of it still run. Until it has
// waited, it writes nothing, and reads only weights, the packet, the block tables and what earlier
// steps left. No kernel may use __restrict__ or __ldg, since the compiler can move such loads above
// the wait.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The block's numbered barriers. Number 0 is that of __syncthreads.
DEVICE void meet_at(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

DEVICE void pass_by(int number, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Clusters: blocks that run together, and can reach each other's shared memory. Before Hopper, and
// in a launch without them, each block is a cluster of its own, and needs only the first two.
DEVICE int cluster_blocks() {
    int blocks = 1;
#if __CUDA_ARCH__ >= 900
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
#endif
    return blocks;
}

DEVICE int cluster_rank() {
    int rank = 0;
#if __CUDA_ARCH__ >= 900
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
#endif
    return rank;
}

DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// The same place in the shared memory of the cluster's block number `rank`.
template <typename T>
DEVICE T *in_block(T *shared, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %1, %2;" : "=l"(shared) : "l"(shared), "r"(rank));
#endif
    return shared;
}

// A hint, and safe before the wait: all multiprocessors share the L2 cache.
DEVICE void prefetch(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// The same for a multiple of 16 bytes. Only Hopper and later have it.
DEVICE void prefetch_bulk([[maybe_unused]] const void *global, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(global)),
        "r"(bytes));
#endif
}

// Starts to copy 16 bytes, or to write 16 zero bytes if not `wanted`.
DEVICE void copy_async(uint32_t shared, const void *global, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared),
                 "l"(__cvta_generic_to_global(global)), "r"(wanted ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most the newest PENDING groups of this thread are still on their way.
template <int PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane 8 m + r gives the address of row r of matrix m.
DEVICE void load_matrices(uint32_t (&out)[4], uint32_t shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared)
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&out)[4], uint32_t shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared)
                 : "memory");
}

// c[16][8] += a[16][16] b[16][8], across the warp.
template <DType TYPE>
DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (TYPE == DTYPE_BF16)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
                     "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    else
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
                     "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds two floats to 16 bits each. The instruction's first source goes to the upper half.
DEVICE uint32_t pack(DType type, float low, float high) {
    uint32_t pair;
    if (type == DTYPE_BF16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float widen(DType type, uint16_t value) {
    if (type == DTYPE_BF16)
        return __uint_as_float((uint32_t)value << 16);
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
}

// Exactly 1 at 0, and exactly 0 far below it.
DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float fast_inverse_root(float x) {
    return rsqrtf(x);
}

#endif
