// What the numbers of a quantized matrix mean, and the arithmetic that both back ends share. Every
// checkpoint format decodes into this one form, without loss. The weight of row n and column k is
//
//   scale[n][k / span] * factor[n][k / group] * (level(code[n][k]) - zero - zeros[n][k / group])
//       + min[n][k / span] * min_factor[n][k / group]
//
// where each array is a *plane*. An absent plane counts as 1, but for zeros and min, as 0. Columns
// are the whole tensor's: a rank's share may begin and end within a group.
#pragma once

#include <limits.h>
#include <math.h>

#include "common/fp8.h"

enum { WHOLE_AXIS = 1 << 30 }; // as a span, a group or a count of rows

typedef enum {
    CODES_NONE,    // the matrix holds floats, and has no other plane
    CODES_INTEGER, // the level is the code
    CODES_E4M3,    // FP8; never NaN. It has scales, and no other plane
    CODES_E2M1,    // FP4
    CODES_IQ4,     // GGUF's IQ4_NL
} CodeKind;

typedef enum {
    FACTORS_NONE,
    FACTORS_INT8,
    FACTORS_NIBBLES, // the factor is the low four bits, and the min_factor the high four
    FACTORS_E4M3,
    FACTORS_E8M0,
} FactorKind;

typedef enum {
    PLANE_CODES,       // a byte for each column when written, and `bits` once stored
    PLANE_SCALES,      // of scale_type, for each span
    PLANE_MINS,        // the same
    PLANE_FACTORS,     // a byte for each group
    PLANE_MIN_FACTORS, // the same, unsigned
    PLANE_ZEROS,       // the same
    // These two are plain arrays, the same on every back end.
    PLANE_GROUPS,      // int32 [cols]: for a scattered matrix, what stands in place of k / group
    PLANE_INPUT_SCALE, // one float: the calibrated scale of 8-bit activations
    PLANE_COUNT,
} Plane;

// How coarsely the checkpoint expects its activations. A back end may keep them finer.
typedef enum { ACTIVATIONS_FULL, ACTIVATIONS_FP8, ACTIVATIONS_INT8 } Activations;

typedef struct {
    CodeKind codes;
    int bits; // 2, 3, 4, 5, 6 or 8
    int zero;
    unsigned planes; // a bit for each that is there
    // `group` divides `span`, or span is WHOLE_AXIS. They are equal without factors.
    int span, group;
    int block_rows; // that have equal scales, which are stored for each row all the same
    DType scale_type;
    FactorKind factors;
    Activations activations;
} Encoding;

ENCODING_INLINE bool encoding_has(const Encoding *encoding, Plane plane) {
    return encoding->planes >> plane & 1;
}

// Levels and factors.

ENCODING_INLINE float e8m0_to_float(uint8_t code) {
    return float_of_bits(code ? (uint32_t)code << 23 : 1U << 22);
}

// Twice the level, which makes it an integer.
ENCODING_INLINE int e2m1_doubled(uint8_t code) {
    const int magnitude = (int)(0xc8643210U >> 4 * (code & 7) & 15);
    return code & 8 ? -magnitude : magnitude;
}

ENCODING_INLINE int iq4_level(uint8_t code) {
    const int8_t levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
    return levels[code];
}

ENCODING_INLINE float encoding_level(CodeKind kind, uint8_t code) {
    return kind == CODES_E4M3   ? e4m3_to_float(code)
           : kind == CODES_E2M1 ? (float)e2m1_doubled(code) / 2
           : kind == CODES_IQ4  ? (float)iq4_level(code)
                                : (float)code;
}

ENCODING_INLINE float encoding_factor(FactorKind kind, uint8_t byte) {
    return kind == FACTORS_INT8      ? (float)(int8_t)byte
           : kind == FACTORS_NIBBLES ? (float)(byte & 15)
           : kind == FACTORS_E4M3    ? e4m3_to_float(byte)
                                     : e8m0_to_float(byte);
}

// Online quantization. A block is `block_rows` rows of one group, and `largest` the largest
// magnitude in it. There are three kinds:
//
//   CODES_E4M3     float32 scales of online_scale(largest, 448), and online_e4m3 codes
//   CODES_INTEGER  float32 scales of online_scale(largest, 127), and online_int8 codes
//   CODES_E2M1     factors of online_e8m0(largest), and online_e2m1 codes
//
// Codes are made from weight / scale. A block with a weight that is not finite fails the write.

// Both round as online_e4m3 does.
ENCODING_INLINE uint8_t online_int8(float value) { // with a zero of 128
    return (uint8_t)(bits_of_float(value + 0x1.8p23F) + 128);
}

ENCODING_INLINE uint8_t online_e2m1(float value) {
    const float size = fabsf(value);
    const int code = (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) +
                     (size > 2.5F) + (size >= 3.5F) + (size > 5);
    return (uint8_t)(code | (bits_of_float(value) >> 28 & 8));
}

// As compressed-tensors has it: the largest lands from 3.5 to below 7.
ENCODING_INLINE uint8_t online_e8m0(float largest) {
    const int exponent = (int)((bits_of_float(largest) + (1U << 21)) >> 23) - 2;
    return (uint8_t)(exponent < 1 ? 1 : exponent);
}
