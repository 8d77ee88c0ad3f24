// Products with quantized matrices, each of which does what product_multiply does; and how their
// kernels read a panel's planes.
#pragma once

#include "kernels/cpu/vector/product.h"

#define quantized_round_brick ISA_NAME(quantized_round_brick)
#define quantized_round_inputs ISA_NAME(quantized_round_inputs)
#define quantized_multiply_integers ISA_NAME(quantized_multiply_integers)
#define quantized_multiply_decoded ISA_NAME(quantized_multiply_decoded)
#define quantized_multiply_fp8 ISA_NAME(quantized_multiply_fp8)

// integers.c: codes times inputs that were rounded to 8 bits. `begin` is a multiple of BRICK.
void quantized_round_brick(RoundedInputs *out, const float *inputs);
void quantized_round_inputs(const Tile *tile, int cols);
void quantized_multiply_integers(float out[][PANEL], const Matrix *matrix, int panel,
                                 const Tile *tile, int begin, int end);

// It finds a column's group and span by shifts.
INLINE bool quantized_suits_integers(const Encoding *encoding) {
    const int group = encoding->group;
    return group >= BRICK / 2 && (group & (group - 1)) == 0 &&
           !encoding_has(encoding, PLANE_GROUPS);
}

// decoding.c: the exact weights times the exact inputs.
void quantized_multiply_decoded(float out[][PANEL], const Matrix *matrix, int panel,
                                const Tile *tile, int begin, int end);
void quantized_multiply_fp8(const Multiplication *job, const Matrix *matrix, int panel, int rows);

enum { PANEL_VECS = PANEL / LANES };

// For each output of a panel, in one group: weight = (level - zero) * step + min.
typedef struct {
    Vec step[PANEL_VECS], zero[PANEL_VECS], min[PANEL_VECS];
} Grid;

#define EACH_VEC(v) UNROLL for (size_t v = 0; (v) < PANEL_VECS; (v)++)

INLINE void load_floats(Vec out[PANEL_VECS], const void *plane, DType type, size_t line) {
    if (type == DTYPE_F16)
        EACH_VEC(v) out[v] = vec_load_as(DTYPE_F16, plane, line * PANEL + v * LANES);
    else if (type == DTYPE_BF16)
        EACH_VEC(v) out[v] = vec_load_as(DTYPE_BF16, plane, line * PANEL + v * LANES);
    else
        EACH_VEC(v) out[v] = vec_load_as(DTYPE_F32, plane, line * PANEL + v * LANES);
}

INLINE Mask load_bytes(const void *plane, size_t line, size_t v, bool is_signed) {
    return vec_load_bytes((const char *)plane + line * PANEL + v * LANES, is_signed);
}

INLINE void apply_factors(Grid *grid, FactorKind kind, const char *plane, size_t line) {
    if (kind == FACTORS_INT8) {
        EACH_VEC(v) grid->step[v] *= vec_of_integers(load_bytes(plane, line, v, true));
    } else if (kind == FACTORS_NIBBLES) {
        EACH_VEC(v) {
            const Mask both = load_bytes(plane, line, v, false);
            grid->step[v] *= vec_of_integers(both & 15);
            grid->min[v] *= vec_of_integers(both >> 4);
        }
    } else if (kind == FACTORS_E4M3) {
        EACH_VEC(v) grid->step[v] *= vec_load_e4m3(plane + line * PANEL + v * LANES) * E4M3_SHRINK;
    } else if (kind == FACTORS_E8M0) {
        EACH_VEC(v) {
            const Mask exponent = load_bytes(plane, line, v, false);
            grid->step[v] *= (Vec)((Bits)exponent << 23 | (Bits)((exponent == 0) & 1 << 22));
        }
    }
}

// The two lines count from the start of their planes, over all panels.
INLINE void load_grid(Grid *grid, const Matrix *matrix, size_t span_line, size_t group_line) {
    const Encoding *encoding = &matrix->encoding;
    void *const *planes = matrix->planes;
    EACH_VEC(v) {
        grid->step[v] = vec_of(1);
        grid->zero[v] = vec_of((float)encoding->zero);
        grid->min[v] = vec_of(0);
    }
    if (planes[PLANE_SCALES])
        load_floats(grid->step, planes[PLANE_SCALES], encoding->scale_type, span_line);
    if (planes[PLANE_MINS])
        load_floats(grid->min, planes[PLANE_MINS], encoding->scale_type, span_line);
    if (planes[PLANE_FACTORS])
        apply_factors(grid, encoding->factors, planes[PLANE_FACTORS], group_line);
    if (planes[PLANE_MIN_FACTORS])
        EACH_VEC(v)
    grid->min[v] *= vec_of_integers(load_bytes(planes[PLANE_MIN_FACTORS], group_line, v, false));
    if (planes[PLANE_ZEROS])
        EACH_VEC(v)
    grid->zero[v] += vec_of_integers(load_bytes(planes[PLANE_ZEROS], group_line, v, false));
}

// The codes of one quad of a brick, for vector v of its outputs: four to a lane.
INLINE Bits load_quad(const char *brick, int bits, int quad, size_t v) {
    const int low = low_bits_of(bits), high = bits - low;
    const char *words = brick + v * sizeof(Bits);
    Bits codes = (Bits)vec_load(words + (size_t)quad * low / 8 * QUAD_LINE_BYTES);
    codes = codes >> quad * low % 8 & quad_mask(low);
    if (high == 0)
        return codes;
    const Bits rest = (Bits)vec_load(words + (size_t)(low + quad * high / 8) * QUAD_LINE_BYTES);
    const int shift = quad * high % 8 - low;
    return codes | ((shift >= 0 ? rest >> shift : rest << -shift) & quad_mask(high) << low);
}

// FP4's and IQ4's levels become unsigned bytes: level = (byte - offset) / divisor.
INLINE int level_offset(CodeKind kind) {
    return kind == CODES_E2M1 ? 12 : kind == CODES_IQ4 ? 127 : 0;
}

INLINE float level_divisor(CodeKind kind) {
    return kind == CODES_E2M1 ? 2 : 1;
}

INLINE Bits bytes_of_levels(Bits codes, CodeKind kind) {
    if (kind == CODES_INTEGER)
        return codes;
    uint8_t table[16];
    UNROLL for (int code = 0; code < 16; code++) {
        table[code] =
            (kind == CODES_E2M1 ? e2m1_doubled(code) : iq4_level(code)) + level_offset(kind);
    }
#if defined(ISA_AVX512)
    return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                     (__m512i)codes);
#elif defined(ISA_AVX2)
    return (Bits)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)codes);
#else
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    for (size_t i = 0; i < sizeof codes; i++)
        bytes[i] = table[bytes[i]];
    return (Bits)vec_load(bytes);
#endif
}
