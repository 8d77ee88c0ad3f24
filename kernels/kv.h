// What a quantized KV cache holds, and the arithmetic that both back ends share. A *row* is one
// token's key or value for one head. Each has a scale of its own, so the cache needs no
// calibration, and its bits depend on no other token.
//
// A key is prepared in these steps, none of which changes a score:
//
//   1. Without a key norm, the projection's bias is left out. It can be hundreds of times the rest,
//      which no scale repairs. Attention adds the query times the rotated bias to each score.
//   2. The head norm and the rotation, as ever.
//   3. With head norms, each channel is divided by its kv_balance, and the query's is multiplied.
//   4. The key and the query are mixed: each run of kv_mixed_channels is multiplied by Sylvester's
//      Hadamard matrix, and divided by the square root of its length. That spreads outliers.
//
// A value only has its bias left out, which attention adds to its output.
//
// A row then gets a kv_row_scale. Its codes are made from row / scale: one kv_byte for each
// channel, or in NVFP4 a kv_block_factor for each KV_BLOCK channels and online_e2m1 codes.
#pragma once

#include "kernels/encoding.h"

typedef enum { KV_FLOATS, KV_E4M3, KV_E5M2, KV_INT8, KV_NVFP4, KV_TYPES } KvType;

enum { KV_BLOCK = 16 };

// From the sums of the squares of the norms' weights, over the channels that rotate together. It
// leaves the key and the query equally large, which makes the product of their errors least.
ENCODING_INLINE float kv_balance(float key_squares, float query_squares) {
    const float balance = sqrtf(sqrtf((key_squares + 0x1p-40F) / (query_squares + 0x1p-40F)));
    return balance < 0x1p-6F ? 0x1p-6F : balance > 0x1p6F ? 0x1p6F : balance;
}

ENCODING_INLINE int kv_mixed_channels(int head_size) {
    return head_size & -head_size;
}

// A value that bfloat16 holds. `largest` is the row's largest magnitude. If that is not finite,
// nor is the scale, and so the fault reaches the logits.
//
// `calibrated` is a checkpoint's scale, its largest magnitude / 448, or 0. It is doubled until the
// row fits, so nothing saturates. Integers have no range to spare, and never take it.
ENCODING_INLINE float kv_row_scale(KvType type, float largest, float calibrated) {
    if (!(largest < 0x1p127F))
        return float_of_bits(0x7fc00000);
    float scale = online_scale(largest, type == KV_INT8 ? 127 : type == KV_NVFP4 ? 4 * 448 : 448);
    if (calibrated > 0x1p-100F && type != KV_INT8) {
        const uint32_t given = bits_of_float(type == KV_NVFP4 ? calibrated / 6 : calibrated);
        const uint32_t lack = bits_of_float(scale) > given ? bits_of_float(scale) - given : 0;
        scale = float_of_bits(given + ((lack + 0x7fffff) & ~0x7fffffU));
    }
    return float_of_bits((bits_of_float(scale) + 0xffff) & ~0xffffU);
}

// The nearest level, ties to even. No value is beyond 448.
ENCODING_INLINE uint8_t online_e5m2(float value) {
    const float magnitude = fabsf(value);
    const uint32_t bits = bits_of_float(magnitude) - (112U << 23);
    const uint32_t code = magnitude < 0x1p-14F ? bits_of_float(magnitude + 0x1p7F) & 7
                                               : (bits + 0xfffff + (bits >> 21 & 1)) >> 21;
    return (uint8_t)(code | (bits_of_float(value) >> 24 & 0x80));
}

// INT8 codes are signed.
ENCODING_INLINE uint8_t kv_byte(KvType type, float value) {
    return type == KV_E4M3   ? online_e4m3(value)
           : type == KV_E5M2 ? online_e5m2(value)
                             : online_int8(value) ^ 0x80;
}

// A block's E4M3 factor puts its largest magnitude at level 6 or at level 4, whichever gives the
// smaller sum of kv_block_error; 6 if they tie.
ENCODING_INLINE uint8_t kv_block_factor(float largest, float level) {
    const uint8_t code = online_e4m3(largest / level);
    return code ? code : 1;
}

ENCODING_INLINE float kv_block_error(float value, float factor) {
    const float error = encoding_level(CODES_E2M1, online_e2m1(value / factor)) * factor - value;
    return error * error;
}
