// Sums that cross ranks. Each leaf is summed in floats and rounded to fixed point. The leaves are
// then added as integers, in any order and on any rank.
#pragma once

#include "kernels/cpu/vector/simd.h"

// A leaf is below 2^23 and counts in steps of 2^-28, so it has 51 bits and 4,096 of them fit in 63.
#define LEAF_LIMIT 0x1p23F
#define FIXED_STEP 0x1p-28F

// The doubles within LEAF_LIMIT of this are FIXED_STEP apart. So adding it rounds a leaf, and the
// bits of the result are the leaf in fixed point, plus a constant. AVX2 has no other quick way.
#define ROUNDER 0x1.8p24
#define ROUNDER_BITS 0x4178000000000000U

enum { WIDE_LANES = LANES / 2 };

typedef double WideVec __attribute__((vector_size(8 * WIDE_LANES)));
typedef uint64_t WideBits __attribute__((vector_size(8 * WIDE_LANES)));

INLINE WideVec load_wide(const float *from) {
#if defined(ISA_AVX512)
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(ISA_AVX2)
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    return (WideVec){from[0], from[1]};
#endif
}

INLINE Vec narrow(WideVec low, WideVec high) {
#if defined(ISA_AVX512)
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high),
                              1);
#elif defined(ISA_AVX2)
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
#else
    return (Vec){(float)low[0], (float)low[1], (float)high[0], (float)high[1]};
#endif
}

// One row of a tile, while its leaves are being added.
typedef struct {
    WideBits values[PANEL / WIDE_LANES];
} RunningSums;

// What a sum of `leaves` leaves starts from: it cancels the constant that each of them brings.
INLINE uint64_t fixed_offset(int leaves) {
    return -(uint64_t)leaves * ROUNDER_BITS;
}

// Returns whether all of the leaf was in range.
INLINE bool add_leaf(RunningSums *sums, const float leaf[PANEL]) {
    UNROLL for (size_t i = 0; i < PANEL / WIDE_LANES; i++) {
        sums->values[i] += (WideBits)(load_wide(leaf + i * WIDE_LANES) + ROUNDER);
    }
    unsigned in_range = ~0U;
    UNROLL for (int i = 0; i < PANEL; i += LANES) {
        const Vec magnitude = (Vec)((Bits)vec_load(leaf + i) & 0x7fffffff);
        in_range &= vec_at_least(vec_of(LEAF_LIMIT - 0.5F), magnitude);
    }
    return in_range == (1U << LANES) - 1;
}

// Converts signed integers. Each half goes into the low bits of a double, whose high bits are then
// subtracted.
INLINE WideVec to_doubles(const uint64_t *from) {
    WideBits integers;
    memcpy(&integers, from, sizeof integers);
    const WideVec high = (WideVec)(integers >> 32 ^ 0x4530000080000000U);
    const WideVec low = (WideVec)((integers & 0xffffffffU) | 0x4330000000000000U);
    return high - (0x1p84 + 0x1p63 + 0x1p52) + low;
}

// Adds a panel of sums, and of the bias if there is one, to a row of `width` floats.
INLINE void add_fixed_sums(float *row, int width, int panel, const FixedSums *sums,
                           const float *bias) {
    const float step = sums->faults ? NAN : FIXED_STEP;
    for (int i = 0; i < PANEL; i += LANES) {
        const int output = panel * PANEL + i;
        Vec change =
            narrow(to_doubles(sums->values + i), to_doubles(sums->values + i + WIDE_LANES)) * step;
        if (bias)
            change += vec_load_within(bias, output, width, 0);
        vec_store_within(row, output, width, vec_load_within(row, output, width, 0) + change);
    }
}
