// Taps stand between a model's operations. They keep the largest magnitudes that pass, for
// calibration, or round values in place as a narrower format would.
//
// Rounding follows the usual recipes, and takes none of kv.h's precautions. A row has one scale,
// which puts its largest magnitude at 448 unless a calibrated one is given. Then finite values
// beyond that saturate. Values that are not finite stay as they are.
#pragma once

#include "kernels/ops.h"

typedef enum { ROUNDING_NONE, ROUNDING_FP8, ROUNDING_NVFP4 } Rounding;

enum { TAP_BLOCK = 16 }; // channels that share a factor in NVFP4; a row's last block may be short

// The bits of a float's magnitude. They are in the order of the magnitudes, with NaN last.
typedef uint32_t Magnitude;

// This also makes a gated_input before it write its output.
struct TapOp {
    void *values; // [rows][width]
    DType type;   // DTYPE_F32 or Backend.activation_type
    int width;    // perhaps 0
    // If set, `values` are float32, and are first filled with its normalized rows.
    const float *residual;
    Norm norm;
    Magnitude *largest; // is raised to that of the values before rounding; or NULL
    Rounding rounding;
    const float *calibrated; // one scale, or NULL
    bool split;              // the ranks share each row's columns, and so its scale
    Magnitude *row_maxima;   // room for [ranks][max_rows]
};

// The same for the keys and values that attention_input has just put into a cache of floats. Each
// head of a token is a row.
struct CacheTapOp {
    void *cache;
    Magnitude *largest; // [keys, values][heads.kv]; or NULL
    Rounding rounding;
    const float *key_scales, *value_scales; // [heads.kv], where 0 is no scale; or NULL
};

ENCODING_INLINE Magnitude tap_larger(Magnitude largest, float value) {
    const Magnitude own = bits_of_float(value) & 0x7fffffff;
    return own > largest ? own : largest;
}

ENCODING_INLINE float tap_row_scale(Magnitude largest, float calibrated) {
    return calibrated > 0 ? calibrated : online_scale(float_of_bits(largest), 448);
}

// What a level of 1 stands for in a block, whose largest magnitude only NVFP4 needs.
ENCODING_INLINE float tap_unit(Rounding rounding, float scale, Magnitude largest) {
    if (rounding == ROUNDING_FP8)
        return scale;
    const uint8_t factor = online_e4m3(float_of_bits(largest) / scale);
    return e4m3_to_float(factor ? factor : 1) * (scale / 6);
}

ENCODING_INLINE float tap_round(Rounding rounding, float value, float unit) {
    if (!(fabsf(value) < INFINITY))
        return value;
    return unit * (rounding == ROUNDING_FP8
                       ? e4m3_to_float(online_e4m3(value / unit))
                       : encoding_level(CODES_E2M1, online_e2m1(value / unit)));
}
