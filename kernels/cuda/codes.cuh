// A quantized cache: where its codes lie, and how they become 16-bit values.
//
// A *part* is sixteen keys of one head, or sixteen values. It stands where those would in a cache
// of floats, and holds
//
//   the codes    [2][vectors of 16 bytes][8 rows], so that eight rows cover all banks
//   the factors  [16 rows][blocks], in NVFP4 alone
//   the scales   [16 rows], in bfloat16
//
// A word of codes has an even channel in its low half, and the next channel at the same place in
// its high half. So both decode at once. Levels come out divided by `level_unit`, and scales are
// stored times it, which keeps both well inside float16's range.
#pragma once

#include <type_traits>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/quantized/ptx_pairs.cuh"

// The rope table's drifts are multiplied by this, and the bias's queries divided. Both are float16.
constexpr float DRIFT_GAIN = 256;

DEVICE constexpr float level_unit(KvType type) {
    return type == KV_INT8 ? 64 : type == KV_NVFP4 ? 1024 : 256;
}

// Offsets in a part. A block is KV_BLOCK channels.
DEVICE int codes_at(KvType type, int size, unsigned row, unsigned block) {
    return type == KV_NVFP4 ? row / 8 * 4 * size + block / 2 * 128 + row % 8 * 16 + block % 2 * 8
                            : row / 8 * 8 * size + block * 128 + row % 8 * 16;
}

DEVICE int factor_at(int size, int row, int block) {
    return 8 * size + row * (size / KV_BLOCK) + block;
}

DEVICE int scale_at(KvType type, int size, int row) {
    return 16 * KEY_BYTES(type, size) - 32 + 2 * row;
}

// The first bit of a channel's code, in its word.
DEVICE constexpr int code_shift(int bits, int channel) {
    return channel % 2 * 16 + channel / 2 % (16 / bits) * bits;
}

template <DType TYPE>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return fma_pair<TYPE>(a, b, 0x80008000);
}

template <DType TYPE>
DEVICE constexpr uint32_t two_to_the(int power) {
    return (TYPE == DTYPE_BF16 ? (power + 127U) << 7 : (power + 15U) << 10) * 0x10001;
}

// From the NVFP4 factors in bytes 0 and 2, what levels_of multiplies by.
template <DType TYPE>
DEVICE uint32_t factors_of(uint32_t bytes) {
    if constexpr (TYPE == DTYPE_F16)
        return multiply_pairs<TYPE>(bytes << 7 & 0x3f803f80, two_to_the<TYPE>(12));
    const uint32_t factors = multiply_pairs<TYPE>(bytes << 4 & 0x07f007f0, two_to_the<TYPE>(120));
    return multiply_pairs<TYPE>(factors, two_to_the<TYPE>(116));
}

// A word's pair of levels number `pair`, exactly. A narrow float's bits go under the wide one's
// sign and at the end of its exponent, and a power of two then makes up for the exponent's bias.
// Only E5M2 in float16 has codes that are not finite.
template <DType TYPE, KvType KV>
DEVICE uint32_t levels_of(uint32_t word, int pair, [[maybe_unused]] uint32_t factors) {
    [[maybe_unused]] constexpr bool BF16 = TYPE == DTYPE_BF16;
    if constexpr (KV == KV_NVFP4) { // one copy of a code gives the sign, and one the rest
        const int at = pair % 2 * 4;
        const uint32_t codes = word >> pair / 2 * 8 & 0x000f000f << at;
        return multiply_pairs<TYPE>(BF16 ? codes * (0x1040 >> at) & 0x81c081c0
                                         : (codes << (12 - at) | codes << (9 - at)) & 0x8e008e00,
                                    factors);
    } else if constexpr (KV == KV_INT8 && BF16) { // 2 + seven bits / 64, less 2 or less 4
        return fma_pair<TYPE>(mask_onto(word >> pair * 8, 0x007f007f, 0x40004000),
                              two_to_the<TYPE>(0),
                              mask_onto(word >> pair * 8, 0x00800080, 0xc000c000));
    } else if constexpr (KV == KV_INT8) { // (1152 + the code) / 64, less 18
        return fma_pair<TYPE>(mask_onto(word >> pair * 8, 0x00ff00ff, 0x64806480),
                              two_to_the<TYPE>(-6), 0xcc80cc80);
    } else if constexpr (KV == KV_E5M2 && !BF16) {
        return multiply_pairs<TYPE>(pick_bytes(word, 0, pair ? 0x3414 : 0x2404),
                                    two_to_the<TYPE>(-8));
    } else {
        const uint32_t extended = pick_bytes(word, 0, pair ? 0xb391 : 0xa280); // by their signs
        if constexpr (KV == KV_E5M2)
            return multiply_pairs<TYPE>(extended << 5 & 0x8fe08fe0, two_to_the<TYPE>(104));
        else if constexpr (BF16)
            return multiply_pairs<TYPE>(extended << 4 & 0x87f087f0, two_to_the<TYPE>(112));
        else
            return extended << 7 & 0xbf80bf80;
    }
}

// ---- Expansion, for the kernels that multiply whole tiles of 16-bit values

// Where a part has to be copied, in the room that its sixteen rows will take.
DEVICE int landing_offset(KvType type, int size) {
    return 16 * (2 * size - KEY_BYTES(type, size));
}

// The first eight rows overwrite no codes but their own.
template <DType TYPE, int SIZE, KvType KV>
DEVICE void expand_rows(char *room, int row, int first_block, bool seen) {
    constexpr int BLOCKS = SIZE / KV_BLOCK / 4, PAIRS = KV == KV_NVFP4 ? 4 : 2;
    const char *part = room + landing_offset(KV, SIZE);
    const float stored = widen(DTYPE_BF16, *(const uint16_t *)(part + scale_at(KV, SIZE, row)));
    const uint32_t scale = seen ? pack(TYPE, stored, stored) : 0;
    uint4 codes[BLOCKS];
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        const char *at = part + codes_at(KV, SIZE, row, first_block) + codes_at(KV, SIZE, 0, 4 * i);
        if constexpr (KV == KV_NVFP4) {
            const uint2 words = *(const uint2 *)at;
            const uint8_t factor = part[factor_at(SIZE, row, first_block + 4 * i)];
            codes[i] = uint4{words.x, words.y, 0, factors_of<TYPE>(factor * 0x10001U)};
        } else {
            codes[i] = seen || KV != KV_E5M2 ? *(const uint4 *)at : uint4{0, 0, 0, 0};
        }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; i++) {
        const uint32_t words[4] = {codes[i / 2].x, codes[i / 2].y, codes[i / 2].z, codes[i / 2].w};
        uint32_t pairs[4];
#pragma unroll
        for (int p = 0; p < 4; p++)
            pairs[p] = multiply_pairs<TYPE>(
                levels_of<TYPE, KV>(words[(i % 2 * 4 + p) / PAIRS], p % PAIRS, words[3]), scale);
        uint4 *atom = (uint4 *)(room + i / 2 * ATOM_BYTES);
        atom[swizzled(row, 2 * first_block + i % 2, SIZE)] = {pairs[0], pairs[1], pairs[2],
                                                              pairs[3]};
    }
}

// A warp turns a part that has landed into swizzled rows, in place. Only the rows from `begin` to
// `end` are real. The others may hold anything, and become zeros.
template <DType TYPE, int SIZE>
DEVICE void expand_part(char *room, KvType type, int begin, int end) {
    const unsigned lane = thread_anew() % WARP;
    const auto expand = [&](auto kv) {
#pragma unroll 1
        for (int first = 0; first < 16; first += 8) {
            const int row = first + lane % 8;
            expand_rows<TYPE, SIZE, kv.value>(room, row, lane / 8, row >= begin && row < end);
        }
    };
    if (type == KV_E4M3)
        expand(std::integral_constant<KvType, KV_E4M3>());
    else if (type == KV_INT8)
        expand(std::integral_constant<KvType, KV_INT8>());
    else if (type == KV_NVFP4)
        expand(std::integral_constant<KvType, KV_NVFP4>());
    else
        expand(std::integral_constant<KvType, KV_E5M2>());
}

// The bias's share of a score is the product of a query with a row of the rope table. That share
// can be thousands, but in the slow channels, where large biases are, it hardly changes from key to
// key. So one row of the table, the same for all of a query's keys, is taken off before rounding.
// What is left is the row's *drift*. These are four channels of it.
DEVICE uint2 drift_of(const float4 &row, const float4 &base) {
    return {pack(DTYPE_F16, (row.x - base.x) * DRIFT_GAIN, (row.y - base.y) * DRIFT_GAIN),
            pack(DTYPE_F16, (row.z - base.z) * DRIFT_GAIN, (row.w - base.w) * DRIFT_GAIN)};
}
