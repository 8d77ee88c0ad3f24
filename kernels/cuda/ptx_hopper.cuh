// What only compute capability 9.0 has, under the sm_90a target: warpgroup products, and the bulk
// copies and barriers that feed them. The emulator replaces this header as it does ptx.cuh.
#ifndef ROUSE_PTX_HOPPER_CUH
#define ROUSE_PTX_HOPPER_CUH

#include "kernels/cuda/ptx.cuh"

// ---- Barriers in shared memory. A phase ends when all arrivals and all expected bytes are in.
// Earlier GPUs have them too, but count no bytes.

DEVICE void init_barrier(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

DEVICE void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

#if __CUDA_ARCH__ >= 900
#define TRY_PHASE "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#else
#define TRY_PHASE                                                                                  \
    "mbarrier.test_wait.parity.shared::cta.b64 ended, [%0], %1;\n@!ended nanosleep.u32 20;\n"
#endif

// For a whole warp. A new barrier counts as having ended a phase of parity 1.
DEVICE void wait_for_phase(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n"
                 ".reg .pred ended;\n"
                 "again:\n" TRY_PHASE "@!ended bra again;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Has the tensor memory accelerator copy a multiple of 16 bytes, and count them at the barrier.
DEVICE void copy_bulk(uint32_t shared, const void *global, int bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(shared),
                 "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(barrier)
                 : "memory");
}

// Bulk copies and warpgroup products see a thread's own writes to shared memory only after this.
DEVICE void publish_to_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Warpgroups: four warps, from a multiple of four on.

template <int REGISTERS>
DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Comes between any other use of registers and the products that have them as operands.
DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler takes a product for done once it is issued. This keeps it from moving any use of
// these registers across the neighbouring wait or fence.
template <int COUNT>
DEVICE void pin(float (&registers)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < COUNT * 4; i++)
        asm volatile("" : "+f"(registers[i / 4][i % 4])::"memory");
}

template <int COUNT>
DEVICE void pin(uint32_t (&registers)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < COUNT * 4; i++)
        asm volatile("" : "+r"(registers[i / 4][i % 4])::"memory");
}

#define SUMS_4(d, n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define SUMS_16(d, n) SUMS_4(d, n), SUMS_4(d, n + 1), SUMS_4(d, n + 2), SUMS_4(d, n + 3)
#define SUMS_32(d) SUMS_16(d, 0), SUMS_16(d, 4)
#define SUMS_64(d) SUMS_32(d), SUMS_16(d, 8), SUMS_16(d, 12)
#define PLACES_32                                                                                  \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "   \
    "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_64                                                                                  \
    PLACES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
              "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// After the operands come: whether to add, the signs of a and of b, and then whether each operand
// in shared memory is transposed.
#define WGMMA(shape, operands, ...)                                                                \
    if constexpr (TYPE == DTYPE_BF16)                                                              \
        asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands              \
                     : __VA_ARGS__);                                                               \
    else                                                                                           \
        asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__)

// Starts d[64][128] = a[64][16] b[128][16]', or with ADD adds that. `a` and `b` are descriptors.
// Each warp has 16 rows of d, as it would from mma.
template <DType TYPE, bool ADD>
DEVICE void group_product(float (&d)[16][4], uint64_t a, uint64_t b) {
    WGMMA("m64n128k16", "{" PLACES_64 "}, %64, %65, %66, 1, 1, 0, 0;", SUMS_64(d)
          : "l"(a), "l"(b), "n"((int)ADD));
}

// Starts d[64][8 N] += a[64][16] b[16][8 N], where each warp holds its rows of `a` as for mma.
template <DType TYPE, int N>
DEVICE void group_product(float (&d)[N][4], const uint32_t (&a)[4], uint64_t b) {
    if constexpr (N == 8) {
        WGMMA("m64n64k16", "{" PLACES_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;", SUMS_32(d)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    } else {
        static_assert(N == 16, "64 or 128 columns");
        WGMMA("m64n128k16", "{" PLACES_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;", SUMS_64(d)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    }
}

#endif
