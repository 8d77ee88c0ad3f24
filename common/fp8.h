// The arithmetic of FP8 (E4M3), the same on the host, on a GPU and in written checkpoints.
#pragma once

#include <math.h>

#include "common/number.h"

#ifdef __CUDACC__
#define ENCODING_INLINE static inline __host__ __device__
#else
#define ENCODING_INLINE static inline
#endif

ENCODING_INLINE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ENCODING_INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ENCODING_INLINE float e4m3_to_float(uint8_t code) {
    const uint32_t magnitude = code & 0x7f;
    const float value = magnitude < 8 ? (float)magnitude * 0x1p-9F
                                      : float_of_bits((magnitude << 20) + (120U << 23));
    return code & 0x80 ? -value : value;
}

// The scale that puts the largest magnitude at the top level. Zeros get 1.
ENCODING_INLINE float online_scale(float largest, float top_level) {
    return largest > 0x1p-100F ? largest / top_level : 1;
}

// Rounds to the nearest level, ties to even, and saturates.
ENCODING_INLINE uint8_t online_e4m3(float value) {
    const float magnitude = fabsf(value) < 448 ? fabsf(value) : 448;
    const uint32_t bits = bits_of_float(magnitude) - (120U << 23);
    const uint32_t code = magnitude < 0x1p-6F ? bits_of_float(magnitude + 0x1p14F) & 15
                                              : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return (uint8_t)(code | (bits_of_float(value) >> 24 & 0x80));
}
