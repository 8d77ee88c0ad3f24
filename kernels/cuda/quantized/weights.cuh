// Any admitted matrix as floats, eight columns at a time.
#pragma once

#include "kernels/cuda/quantized/planes.cuh"

// A weight is scale * (level - zero) + min.
struct Grading {
    float scale, zero, min;
};

// Eight columns are the same pair of four lanes.
template <int WIDTH>
DEVICE void add_field(uint32_t (&pairs)[4], const Packed &matrix, unsigned row, unsigned col) {
    using F = Field<WIDTH>;
    const int bits = matrix.encoding.bits;
    if (!(bits & WIDTH))
        return;
    const unsigned pair = col % SLAB_WIDTH / 8;
    const char *first = slab_at(matrix, row, col) + F::offset(bits, row % STRIP_ROWS * 4);
#pragma unroll
    for (int t = 0; t < 4; t++) {
        const uint32_t word = F::word(first + t * 2 * WIDTH, pair / F::PAIRS_PER_WORD);
        pairs[t] |= (word >> pair % F::PAIRS_PER_WORD * WIDTH & F::MASK) << F::first_bit(bits);
    }
}

DEVICE Eight load_levels(const Packed &matrix, int row, int col) {
    const CodeKind kind = matrix.encoding.codes;
    Eight x;
    if (kind == CODES_E4M3) {
        const uint2 codes = *(const uint2 *)plain_codes_at(matrix, row, col);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.at[i] = e4m3_to_float((uint8_t)((i < 4 ? codes.x : codes.y) >> i % 4 * 8));
        return x;
    }
    uint32_t pairs[4] = {};
    add_field<8>(pairs, matrix, row, col);
    add_field<4>(pairs, matrix, row, col);
    add_field<2>(pairs, matrix, row, col);
    add_field<1>(pairs, matrix, row, col);
    const auto convert = [&](auto level_of) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.at[i] = level_of((uint8_t)(pairs[i / 2] >> i % 2 * 16));
    };
    if (kind == CODES_INTEGER)
        convert([](uint8_t code) { return (float)code; });
    else if (kind == CODES_E2M1)
        convert([](uint8_t code) { return encoding_level(CODES_E2M1, code); });
    else
        convert([&](uint8_t code) { return (float)(look_up_levels(matrix, code) & 255) - 128; });
    return x;
}

DEVICE Grading load_grading(const Packed &matrix, int row, int col) {
    const Encoding &encoding = matrix.encoding;
    const auto has = [&](Plane plane) { return matrix.sides[plane].size != 0; };
    const auto at = [&](Plane plane) {
        const Side &side = matrix.sides[plane];
        return side_at(side, row,
                       matrix.groups ? min((unsigned)matrix.groups[col], side.count - 1U)
                                     : side_index(side, col));
    };
    Grading grading = {1, (float)encoding.zero, 0};
    if (has(PLANE_SCALES))
        grading.scale = read_float(matrix.sides[PLANE_SCALES].type, at(PLANE_SCALES));
    if (has(PLANE_MINS))
        grading.min = read_float(encoding.scale_type, at(PLANE_MINS));
    if (has(PLANE_ZEROS))
        grading.zero += (uint8_t)*at(PLANE_ZEROS);
    if (has(PLANE_MIN_FACTORS))
        grading.min *= (uint8_t)*at(PLANE_MIN_FACTORS);
    if (has(PLANE_FACTORS)) {
        const uint8_t byte = *at(PLANE_FACTORS);
        grading.scale *= encoding_factor(encoding.factors, byte);
        if (encoding.factors == FACTORS_NIBBLES)
            grading.min *= byte >> 4;
    }
    return grading;
}

DEVICE float weight_of(float level, const Grading &grading) {
    return fmaf(grading.scale, level - grading.zero, grading.min);
}

DEVICE Eight load_weights(const Packed &matrix, int row, int col) {
    Eight x = load_levels(matrix, row, col);
    if (!matrix.groups) {
        const Grading grading = load_grading(matrix, row, col);
#pragma unroll
        for (float &value : x.at)
            value = weight_of(value, grading);
        return x;
    }
#pragma unroll 1
    for (int i = 0; i < 8; i++) { // rotated, as registers have no index
        const float weight = weight_of(x.at[0], load_grading(matrix, row, col + i));
#pragma unroll
        for (int k = 0; k < 7; k++)
            x.at[k] = x.at[k + 1];
        x.at[7] = weight;
    }
    return x;
}
