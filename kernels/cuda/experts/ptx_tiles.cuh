// The instructions that only the experts' kernels use. The emulator replaces this header as it does
// ptx.cuh.
#ifndef ROUSE_PTX_TILES_CUH
#define ROUSE_PTX_TILES_CUH

#include "kernels/cuda/ptx_hopper.cuh"

// The thread's arrival, once all the copies that it has started are done.
DEVICE void arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// copy_async, which also has the L2 cache fetch the rest of the 256 bytes.
DEVICE void copy_ahead(uint32_t shared, const void *global, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared),
                 "l"(__cvta_generic_to_global(global)), "r"(wanted ? 16 : 0)
                 : "memory");
}

DEVICE uint32_t largest_in_warp(uint32_t value) {
    return __reduce_max_sync(0xffffffffU, value);
}

#define PLACES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_48                                                                                  \
    PLACES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TILE_PRODUCT(shape, sums, factors, ...)                                                    \
    WGMMA(shape, "{" sums "}, " factors ", 1, 1, 1, 0;", __VA_ARGS__                               \
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// Starts d[64][8 N] += a[64][16] b[8 N][16]', on the N eights of `d` from FIRST on.
template <DType TYPE, int FIRST, int N, int ALL>
DEVICE void tile_product(float (&d)[ALL][4], const uint32_t (&a)[4], uint64_t b) {
    static_assert(N % 4 == 0 && N <= 16 && FIRST + N <= ALL);
    if constexpr (N == 4) {
        TILE_PRODUCT("m64n32k16", PLACES_16, "{%16, %17, %18, %19}, %20", SUMS_16(d, FIRST + 0));
    } else if constexpr (N == 8) {
        TILE_PRODUCT("m64n64k16", PLACES_32, "{%32, %33, %34, %35}, %36", SUMS_16(d, FIRST + 0),
                     SUMS_16(d, FIRST + 4));
    } else if constexpr (N == 12) {
        TILE_PRODUCT("m64n96k16", PLACES_48, "{%48, %49, %50, %51}, %52", SUMS_16(d, FIRST + 0),
                     SUMS_16(d, FIRST + 4), SUMS_16(d, FIRST + 8));
    } else {
        TILE_PRODUCT("m64n128k16", PLACES_64, "{%64, %65, %66, %67}, %68", SUMS_16(d, FIRST + 0),
                     SUMS_16(d, FIRST + 4), SUMS_16(d, FIRST + 8), SUMS_16(d, FIRST + 12));
    }
}

#endif
