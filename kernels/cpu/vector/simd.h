// Vectors of floats. The files of this folder are compiled once for each instruction set, which
// ISA_NAME names, over the vectors of this one.
//
// All sets give the same bits: each function here rounds alike in all of them, and a sum along a
// row goes through SUM_LANES running sums, however many lanes a vector has.
#pragma once

#include <math.h>

#include "kernels/cpu/layout.h"

#if defined(ISA_AVX512)
#include <immintrin.h>
#define ISA_NAME(name) name##_avx512
#define LANES 16
#define TILE_ROWS 12 // each has two vectors of sums, in 32 registers
#elif defined(ISA_AVX2)
#include <immintrin.h>
#define ISA_NAME(name) name##_avx2
#define LANES 8
#define TILE_ROWS 6
#else
#define ISA_NAME(name) name##_portable
#define LANES 4
#define TILE_ROWS 4
#endif

enum { SUM_LANES = 16, SUM_VECS = SUM_LANES / LANES };

// Kernels take their type and their row count as arguments, and are inlined where those are
// constants. Their loops over rows then unroll, and their sums stay in registers.
#define INLINE static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__ // with a check on each access, all those copies take minutes to compile
#define KERNEL static __attribute__((noipa))
#define UNROLL
#else
#define KERNEL INLINE
#define UNROLL _Pragma("GCC unroll 16")
#endif

// These apply X(n, ...) for each row count n that a tile can have.
#define TILE_ROWS_TO_4(X, ...)                                                                     \
    X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__)
#define TILE_ROWS_TO_6(X, ...) TILE_ROWS_TO_4(X, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__)
#define TILE_ROWS_TO_12(X, ...)                                                                    \
    TILE_ROWS_TO_6(X, __VA_ARGS__)                                                                 \
    X(7, __VA_ARGS__)                                                                              \
    X(8, __VA_ARGS__) X(9, __VA_ARGS__) X(10, __VA_ARGS__) X(11, __VA_ARGS__) X(12, __VA_ARGS__)
#if TILE_ROWS == 12
#define EACH_TILE_ROWS TILE_ROWS_TO_12
#elif TILE_ROWS == 6
#define EACH_TILE_ROWS TILE_ROWS_TO_6
#else
#define EACH_TILE_ROWS TILE_ROWS_TO_4
#endif
#define FLOAT_TYPES(X, kernel)                                                                     \
    EACH_TILE_ROWS(X, kernel, DTYPE_F32)                                                           \
    EACH_TILE_ROWS(X, kernel, DTYPE_BF16) EACH_TILE_ROWS(X, kernel, DTYPE_F16)
#define WEIGHT_TYPES(X, kernel) FLOAT_TYPES(X, kernel) EACH_TILE_ROWS(X, kernel, DTYPE_F8_E4M3)
#define DEFINE_VARIANT(rows, kernel, type)                                                         \
    static void kernel##_##type##_##rows(const void *args) {                                       \
        kernel(args, type, rows);                                                                  \
    }
#define LIST_VARIANT(rows, kernel, type) [type][rows] = kernel##_##type##_##rows,

// Makes kernel_variants[type][rows](args), which is kernel(args, type, rows) compiled for those.
#define SPECIALIZE(kernel, TYPES)                                                                  \
    TYPES(DEFINE_VARIANT, kernel)                                                                  \
    static void (*const kernel##_variants[DTYPE_COUNT][TILE_ROWS + 1])(const void *args) = {       \
        TYPES(LIST_VARIANT, kernel)}

// Into the second-level cache, which can have more reads under way than the first.
INLINE void prefetch(const void *address) {
    __builtin_prefetch(address, 0, 2);
}

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES))); // what comparisons give
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Vec vec_load(const void *from) {
    return *(const UnalignedVec *)from;
}

INLINE void vec_store(float *to, Vec v) {
    *(UnalignedVec *)to = v;
}

INLINE Vec vec_of(float value) {
    return value - (Vec){0}; // subtracting zero changes no value, so it compiles to a broadcast
}

INLINE Vec vec_select(Mask mask, Vec yes, Vec no) {
    return (Vec)((mask & (Mask)yes) | (~mask & (Mask)no));
}

// What each set must supply:
//   vec_fma        a b + c, rounded once
//   vec_max        a > b ? a : b, and so b if either is NaN
//   vec_at_least   a bit for each lane where a >= b
//   vec_load_bf16, vec_load_f16
//   vec_load_bytes     signed or unsigned, as integers
//   vec_load_e4m3      1 / E4M3_SHRINK of the values: in a float16's place, only the bias differs
//   vec_load_e5m2
//   vec_of_e2m1        the levels of the low four bits
#define E4M3_SHRINK 256
#if defined(ISA_AVX512)

INLINE Vec vec_fma(Vec a, Vec b, Vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Vec vec_max(Vec a, Vec b) {
    return _mm512_max_ps(a, b);
}

INLINE unsigned vec_at_least(Vec a, Vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}

INLINE Vec vec_load_bf16(const void *from) {
    return (Vec)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE Vec vec_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE Mask vec_load_bytes(const void *from, bool is_signed) {
    const __m128i bytes = _mm_loadu_si128(from);
    return (Mask)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}

INLINE Vec vec_load_e4m3(const void *from) {
    const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves));
}

INLINE Vec vec_load_e5m2(const void *from) {
    return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128(from)), 8));
}

INLINE Vec vec_of_e2m1(Bits codes) {
    const Vec levels = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)codes, levels);
}

#elif defined(ISA_AVX2)

INLINE Vec vec_fma(Vec a, Vec b, Vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Vec vec_max(Vec a, Vec b) {
    return _mm256_max_ps(a, b);
}

INLINE unsigned vec_at_least(Vec a, Vec b) {
    return _mm256_movemask_ps((Vec)(a >= b));
}

INLINE Vec vec_load_bf16(const void *from) {
    return (Vec)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

INLINE Vec vec_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE Mask vec_load_bytes(const void *from, bool is_signed) {
    const __m128i bytes = _mm_loadl_epi64(from);
    return (Mask)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

INLINE Vec vec_load_e4m3(const void *from) {
    const __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), halves));
}

INLINE Vec vec_load_e5m2(const void *from) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadl_epi64(from)));
}

INLINE Vec vec_of_e2m1(Bits codes) {
    const Vec levels = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    return (Vec)((Bits)_mm256_permutevar8x32_ps(levels, (__m256i)codes) | (codes & 8) << 28);
}

#else

static inline Vec vec_fma_by_lanes(Vec a, Vec b, Vec c) {
    return (Vec){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                 fmaf(a[3], b[3], c[3])};
}

#if defined(__SSE2__) && !defined(__FMA__)
#include <emmintrin.h>

INLINE __m128d vec_low_doubles(Vec v) {
    return _mm_cvtps_pd(v);
}

INLINE __m128d vec_high_doubles(Vec v) {
    return _mm_cvtps_pd(_mm_movehl_ps(v, v));
}

// An x86 without the instruction, where fmaf is very slow. The product is exact in a double, and
// rounding the sum twice can go wrong only where the double lies halfway between two floats: it is
// then no float, yet its low 28 bits are 0.
static inline Vec vec_fma(Vec a, Vec b, Vec c) {
    const __m128d low = vec_low_doubles(a) * vec_low_doubles(b) + vec_low_doubles(c);
    const __m128d high = vec_high_doubles(a) * vec_high_doubles(b) + vec_high_doubles(c);
    const Vec sum = _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
    const Bits tails = (Bits)_mm_shuffle_ps((Vec)low, (Vec)high, _MM_SHUFFLE(2, 0, 2, 0));
    const int short_tails = _mm_movemask_ps((Vec)(tails << 4 == 0));
    if (__builtin_expect(short_tails == 0, 1))
        return sum;
    const int inexact = _mm_movemask_pd(_mm_cmpneq_pd(low, vec_low_doubles(sum))) |
                        _mm_movemask_pd(_mm_cmpneq_pd(high, vec_high_doubles(sum))) << 2;
    return short_tails & inexact ? vec_fma_by_lanes(a, b, c) : sum;
}
#else
#define vec_fma vec_fma_by_lanes
#endif

INLINE Vec vec_max(Vec a, Vec b) {
    return vec_select(a > b, a, b);
}

INLINE unsigned vec_at_least(Vec a, Vec b) {
    const Mask bits = (a >= b) & (Mask){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

INLINE Bits vec_load_halves(const uint16_t *from) {
    return (Bits){from[0], from[1], from[2], from[3]};
}

INLINE Vec vec_load_bf16(const void *from) {
    return (Vec)(vec_load_halves(from) << 16);
}

// As f16_to_float does it.
INLINE Vec vec_load_f16(const void *from) {
    const Bits half = vec_load_halves(from);
    const Bits special = (Bits)((half & 0x7c00) == 0x7c00) & 0x7f800000;
    const Vec magnitude = (Vec)((half & 0x7fff) << 13 | special) * 0x1p112F;
    return (Vec)((Bits)magnitude | (half & 0x8000) << 16);
}

INLINE Mask vec_load_bytes(const void *from, bool is_signed) {
    const int8_t *bytes = from;
    return (Mask){bytes[0], bytes[1], bytes[2], bytes[3]} & (is_signed ? -1 : 255);
}

INLINE Vec vec_load_e4m3(const void *from) {
    return (Vec)((Bits)vec_load_bytes(from, true) << 20 & 0x87f00000) * 0x1p112F;
}

INLINE Vec vec_load_e5m2(const void *from) {
    return (Vec)((Bits)vec_load_bytes(from, true) << 21 & 0x8fe00000) * 0x1p112F;
}

INLINE Vec vec_of_e2m1(Bits codes) {
    static const float levels[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const Bits low = codes & 7;
    const Vec sizes = {levels[low[0]], levels[low[1]], levels[low[2]], levels[low[3]]};
    return (Vec)((Bits)sizes | (codes & 8) << 28);
}

#endif

// Loads the values from `index` on of an array of any float type.
INLINE Vec vec_load_as(DType type, const void *array, size_t index) {
    const void *from = (const char *)array + index * dtype_size(type);
    return type == DTYPE_F32    ? vec_load(from)
           : type == DTYPE_BF16 ? vec_load_bf16(from)
           : type == DTYPE_F16  ? vec_load_f16(from)
                                : vec_load_e4m3(from);
}

INLINE Vec vec_of_integers(Mask integers) {
    return __builtin_convertvector(integers, Vec);
}

// For the end of a row: loads row[index] and on, with `padding` from row[count] on.
INLINE Vec vec_load_within(const float *row, int index, int count, float padding) {
    if (__builtin_expect(index + LANES <= count, 1))
        return vec_load(row + index);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++)
        lanes[i] = index + i < count ? row[index + i] : padding;
    return vec_load(lanes);
}

INLINE void vec_store_within(float *row, int index, int count, Vec v) {
    if (__builtin_expect(index + LANES <= count, 1)) {
        vec_store(row + index, v);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, v);
    for (int i = 0; index + i < count; i++)
        row[index + i] = lanes[i];
}

typedef float Quad __attribute__((vector_size(16)));

// The largest lane. Where a lane is NaN, it is any lane.
INLINE float vec_largest(Vec v) {
    Quad quads[LANES / 4];
    memcpy(quads, &v, sizeof v);
    Quad top = quads[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) {
        const __typeof__(top > top) larger = quads[i] > top;
        top = (Quad)((larger & (__typeof__(larger))quads[i]) | (~larger & (__typeof__(larger))top));
    }
    return MAX(MAX(top[0], top[1]), MAX(top[2], top[3]));
}

// Joins the SUM_LANES running sums, in a fixed tree.
INLINE float vec_total(const Vec sums[SUM_VECS]) {
    Quad quads[SUM_LANES / 4];
    memcpy(quads, sums, sizeof quads);
    const Quad sum = (quads[0] + quads[2]) + (quads[1] + quads[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// e^x, to about one unit in the last place. It is 0 below -80, which keeps slow subnormal numbers
// away, and stops growing at 88. NaN stays NaN.
INLINE Vec vec_exp(Vec x) {
    const Vec rounder = vec_of(0x1.8p23F); // adding it leaves an integer in the low bits
    const Mask vanishes = x < vec_of(-80);
    x = -vec_max(vec_of(-88), -x);
    const Vec shifted = vec_fma(x, vec_of((float)M_LOG2E), rounder);
    const Vec n = shifted - rounder;
    // r = x - n ln 2, with ln 2 in two parts. Then e^x = 2^n e^r, and Taylor's series is short.
    Vec r = vec_fma(n, vec_of(-(float)M_LN2), x);
    r = vec_fma(n, vec_of((float)((float)M_LN2 - M_LN2)), r);
    Vec series = vec_fma(vec_of(1.0F / 5040), r, vec_of(1.0F / 720));
    series = vec_fma(series, r, vec_of(1.0F / 120));
    series = vec_fma(series, r, vec_of(1.0F / 24));
    series = vec_fma(series, r, vec_of(1.0F / 6));
    series = vec_fma(series, r, vec_of(0.5F));
    series = vec_fma(series, r, vec_of(1));
    series = vec_fma(series, r, vec_of(1));
    const Vec power = (Vec)(((Bits)shifted + 127) << 23);
    return vec_select(vanishes, vec_of(0), series * power);
}

// silu(gate) * up, with GatedInputOp's limit. NaN stays NaN.
INLINE Vec vec_swiglu(Vec gate, Vec up, float limit) {
    if (limit > 0) {
        gate = -vec_max(vec_of(-limit), -gate);
        up = vec_max(vec_of(-limit), -vec_max(vec_of(-limit), -up));
    }
    return gate / (1 + vec_exp(-gate)) * up;
}
