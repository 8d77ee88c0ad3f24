// Multiplies one chunk: sixteen weight rows by 128 columns, in shared memory, with one warp.
//
// Levels less their zero are small numbers, which both 16-bit types hold exactly, and so those go
// into mma. Each group's sum is then scaled in float32. No weight is ever rounded, but for
// those of a scattered matrix, whose columns each have a scale of their own.
//
// The functions take a *form*. Given a Form, they choose among nine decoders and six multipliers as
// they run, which keeps the kernel small. Given a Fixed one they are straight code, with the same
// arithmetic.
#pragma once

#include <type_traits>

#include "kernels/cuda/quantized/planes.cuh"

constexpr int STEPS = CHUNK_WIDTH / 16, QUARTERS = CHUNK_WIDTH / 32;

struct Form {
    CodeKind codes;
    int bits;
    int steps; // mma instructions that share a scale: 1, 2 or 4
    unsigned sides;
    FactorKind factors;
};

template <CodeKind CODES, int BITS, int GROUP_STEPS, unsigned SIDES, FactorKind KIND = FACTORS_NONE>
struct Fixed {
    static constexpr CodeKind codes = CODES;
    static constexpr int bits = BITS, steps = GROUP_STEPS;
    static constexpr unsigned sides = SIDES;
    static constexpr FactorKind factors = KIND;
};

constexpr unsigned SCALES = 1 << PLANE_SCALES, MINS = 1 << PLANE_MINS, FACTORS = 1 << PLANE_FACTORS,
                   MIN_FACTORS = 1 << PLANE_MIN_FACTORS, ZEROS = 1 << PLANE_ZEROS,
                   SCATTERED = 1 << PLANE_GROUPS;

// In shared memory a chunk has the codes of both strips, and then their sides, of which the strips
// take turns with 16 bytes. This is where the first has a byte of its sides. A scattered matrix
// has its columns' groups in their place.
static constexpr __host__ __device__ int interleaved(int byte) {
    return byte / 16 * 32 + byte % 16;
}

struct ChunkShape {
    Form form;
    int side_bytes, side_at[LAID_OUT_PLANES]; // of one strip, before they are interleaved
    int further[LAID_OUT_PLANES];             // from a quarter's value to that 16 columns on
    int zeros_at[QUARTERS];                   // of a strip's first row
};

static inline ChunkShape shape_chunk(const Packed &matrix) {
    const Encoding &encoding = matrix.encoding;
    ChunkShape shape = {{encoding.codes, encoding.bits, 4, 0, encoding.factors}};
    if (matrix.scattered) {
        shape.form.sides = SCATTERED;
        shape.side_bytes = CHUNK_WIDTH * sizeof(int32_t) / 2;
        return shape;
    }
    for (int plane = PLANE_SCALES; plane < LAID_OUT_PLANES; plane++) {
        const Side &side = matrix.sides[plane];
        shape.side_at[plane] = shape.side_bytes;
        if (!side.size)
            continue;
        shape.side_bytes += side_chunk_bytes(&side);
        shape.further[plane] = side.width == 16 ? interleaved(STRIP_ROWS * side.size) : 0;
        shape.form.sides |= 1U << plane;
        if (plane != PLANE_ZEROS)
            shape.form.steps = MIN(shape.form.steps, side.width / 16);
    }
    for (int i = 0; i < QUARTERS; i++)
        shape.zeros_at[i] = interleaved(shape.side_at[PLANE_ZEROS] +
                                        (i * 32 >> matrix.sides[PLANE_ZEROS].shift) * STRIP_ROWS);
    return shape;
}

// A lane's row of the first strip, in the lane's own quarter of a chunk.
struct SidePlaces {
    int at[LAID_OUT_PLANES];
    uint32_t float_picks; // bring a scale or a min from its word to the top of one
};

struct Chunk {
    const char *codes, *sides;
    const ChunkShape &shape;
    const SidePlaces &places;
    const Packed &matrix;
    const uint2 *table; // if it is scattered: the lane's row, from table_index
};

DEVICE SidePlaces find_places(const ChunkShape &shape, const Packed &matrix) {
    const int row = threadIdx.x % WARP / 4, col = threadIdx.x % 4 * 32;
    SidePlaces places = {};
#pragma unroll
    for (int plane = PLANE_SCALES; plane < PLANE_ZEROS; plane++) {
        const Side &side = matrix.sides[plane];
        const int byte = ((col >> max(side.shift, 0)) * STRIP_ROWS + row) * side.size;
        places.at[plane] =
            interleaved(shape.side_at[plane] + byte) & (plane <= PLANE_MINS ? ~3 : ~0);
    }
    places.at[PLANE_ZEROS] = row;
    places.float_picks = matrix.sides[PLANE_SCALES].size == 4 ? 0x3210 : row % 2 ? 0x3244 : 0x1044;
    return places;
}

// ---- Codes to levels

constexpr uint32_t SIGNS = 0x80008000;

using Levels = uint32_t[STEPS][4]; // mma's first operand, for each step

// 2 to this power, twice.
template <DType TYPE>
DEVICE constexpr uint32_t powers_of_two(int exponent) {
    return (TYPE == DTYPE_BF16 ? (exponent + 127U) << 7 : (exponent + 15U) << 10) * 0x10001;
}

template <DType TYPE>
DEVICE uint32_t add_pair(uint32_t a, uint32_t b) {
    return fma_pair<TYPE>(a, powers_of_two<TYPE>(0), b);
}

// With this exponent, the mantissa counts ones.
template <DType TYPE>
constexpr uint32_t COUNTING = TYPE == DTYPE_BF16 ? 0x43004300 : 0x64006400;

// What to add to a code under that exponent, to leave it less the zero.
template <DType TYPE, int BITS>
DEVICE uint32_t offset_for(int zero) {
    if constexpr (TYPE == DTYPE_BF16 && BITS == 8)
        return pack(TYPE, 128 - zero, 128 - zero);
    else
        return (COUNTING<TYPE> | SIGNS) + zero * 0x10001;
}

// Of bytes 0 and 2. bfloat16 has seven bits of mantissa, so the eighth decides between two offsets.
template <DType TYPE>
DEVICE uint32_t byte_levels(uint32_t bytes, uint32_t offset) {
    if constexpr (TYPE == DTYPE_F16)
        return add_pair<TYPE>(mask_onto(bytes, 0x00ff00ff, COUNTING<TYPE>), offset);
    const uint32_t centred = add_pair<TYPE>(mask_onto(bytes, 0x007f007f, COUNTING<TYPE>),
                                            mask_onto(bytes, 0x00800080, 0xc380c380));
    return add_pair<TYPE>(centred, offset);
}

// A narrow float's bits go under the wide one's sign and at the end of its exponent. That is the
// right value but for the exponent's bias, for subnormals too.
template <DType TYPE>
DEVICE uint32_t rebias(uint32_t pair, int narrow_bias) {
    return fma_pair<TYPE>(pair, powers_of_two<TYPE>((TYPE == DTYPE_BF16 ? 127 : 15) - narrow_bias),
                          SIGNS);
}

// A lane's share of a slab, for one field. A code that has no such field has no share.
template <int BITS, int WIDTH>
struct Share {
    using F = Field<WIDTH>;
    uint32_t words[F::WORDS];

    __device__ __forceinline__ explicit Share(const char *slab) {
        const char *at = slab + F::offset(BITS, threadIdx.x % WARP);
        if constexpr ((BITS & WIDTH) == 8) {
            const uint4 all = *(const uint4 *)at;
            words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
        } else if constexpr ((BITS & WIDTH) == 4) {
            const uint2 all = *(const uint2 *)at;
            words[0] = all.x, words[1] = all.y;
        } else if constexpr ((BITS & WIDTH) != 0) {
            words[0] = F::word(at, 0);
        }
    }

    // Puts the field of pair `p` in its place in `pair`.
    __device__ __forceinline__ uint32_t onto(uint32_t pair, int p) const {
        if constexpr ((BITS & WIDTH) != 0) {
            const uint32_t word = words[p / F::PAIRS_PER_WORD];
            const int from = p % F::PAIRS_PER_WORD * WIDTH, to = F::first_bit(BITS);
            pair = mask_onto(from >= to ? word >> (from - to) : word << (to - from), F::MASK << to,
                             pair);
        }
        return pair;
    }
};

// `offsets` are those of the slab's two halves.
template <DType TYPE, CodeKind KIND, int BITS>
DEVICE void decode_slab(uint32_t (&pairs)[8], const Packed &matrix, const char *slab,
                        const uint32_t *offsets) {
    [[maybe_unused]] constexpr bool BF16 = TYPE == DTYPE_BF16;
    const Share<BITS, 8> eights(slab);
    const Share<BITS, 4> fours(slab);
    const Share<BITS, 2> twos(slab);
    const Share<BITS, 1> ones(slab);
    [[maybe_unused]] uint32_t looked_up[4]; // the first columns of four pairs, then their second
#pragma unroll
    for (int i = 0; i < 4; i++)
        if constexpr (KIND == CODES_IQ4)
            looked_up[i] = look_up_levels(matrix, fours.words[i / 2] >> i % 2 * 16);
#pragma unroll
    for (int p = 0; p < 8; p++) {
        if constexpr (KIND == CODES_E4M3) { // the lane has 16 neighbouring columns
            const uint32_t wide = pick_bytes(eights.words[p / 2], 0, p % 2 ? 0xb3a2 : 0x9180);
            pairs[p] = rebias<TYPE>(BF16 ? wide << 4 & 0x87f087f0 : wide << 7 & 0xbf80bf80, 7);
        } else if constexpr (KIND == CODES_E2M1) { // one copy gives the sign, and one the rest
            const int at = p % 2 * 4;
            const uint32_t codes = fours.words[p / 4] >> (p & 2) * 4 & 0x000f000f << at;
            pairs[p] = rebias<TYPE>(BF16 ? codes * (0x1040 >> at) & 0x81c081c0
                                         : (codes << (12 - at) | codes << (9 - at)) & 0x8e008e00,
                                    1);
        } else if constexpr (KIND == CODES_IQ4) {
            const uint32_t *four = looked_up + p / 4 * 2;
            pairs[p] = byte_levels<TYPE>(pick_bytes(four[0], four[1], 0x400 + p % 4 * 0x101),
                                         offset_for<TYPE, 8>(128));
        } else if constexpr (BITS == 8) {
            pairs[p] = byte_levels<TYPE>(eights.words[p / 2] >> p % 2 * 8, offsets[p / 4]);
        } else {
            const uint32_t pair = ones.onto(twos.onto(fours.onto(COUNTING<TYPE>, p), p), p);
            pairs[p] = add_pair<TYPE>(pair, offsets[p / 4]);
        }
    }
}

template <DType TYPE, CodeKind KIND, int BITS>
DEVICE void decode_as(Levels &levels, const Chunk &chunk, unsigned sides) {
    const int zero = chunk.matrix.encoding.zero;
    uint32_t offsets[2][QUARTERS];
    if (KIND == CODES_INTEGER && sides & ZEROS) {
#pragma unroll
        for (int i = 0; i < 2 * QUARTERS; i++) {
            const int at = chunk.places.at[PLANE_ZEROS] + chunk.shape.zeros_at[i / 2] + i % 2 * 16;
            offsets[i % 2][i / 2] = offset_for<TYPE, BITS>(zero + (uint8_t)chunk.sides[at]);
        }
    } else {
#pragma unroll
        for (int i = 0; i < 2 * QUARTERS; i++)
            offsets[i % 2][i / 2] = offset_for<TYPE, BITS>(zero);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int slab = i / 2, strip = i % 2;
        uint32_t pairs[8];
        decode_slab<TYPE, KIND, BITS>(pairs, chunk.matrix,
                                      chunk.codes + (strip * 2 + slab) * SLAB_WIDTH * BITS,
                                      &offsets[strip][slab * 2]);
#pragma unroll
        for (int p = 0; p < 8; p++)
            levels[slab * 4 + p / 2][p % 2 * 2 + strip] = pairs[p];
    }
}

template <DType TYPE, typename F>
DEVICE void decode_chunk(Levels &levels, const Chunk &chunk, const F &) {
    decode_as<TYPE, F::codes, F::bits>(levels, chunk, F::sides);
}

template <DType TYPE>
DEVICE void decode_chunk(Levels &levels, const Chunk &chunk, const Form &form) {
    const CodeKind kind = form.codes;
    const int bits = form.bits;
    if (kind == CODES_INTEGER && bits == 4)
        decode_as<TYPE, CODES_INTEGER, 4>(levels, chunk, form.sides);
    else if (kind == CODES_E2M1)
        decode_as<TYPE, CODES_E2M1, 4>(levels, chunk, form.sides);
    else if (kind == CODES_E4M3)
        decode_as<TYPE, CODES_E4M3, 8>(levels, chunk, form.sides);
    else if (kind == CODES_IQ4)
        decode_as<TYPE, CODES_IQ4, 4>(levels, chunk, form.sides);
    else if (bits == 2)
        decode_as<TYPE, CODES_INTEGER, 2>(levels, chunk, form.sides);
    else if (bits == 3)
        decode_as<TYPE, CODES_INTEGER, 3>(levels, chunk, form.sides);
    else if (bits == 5)
        decode_as<TYPE, CODES_INTEGER, 5>(levels, chunk, form.sides);
    else if (bits == 6)
        decode_as<TYPE, CODES_INTEGER, 6>(levels, chunk, form.sides);
    else
        decode_as<TYPE, CODES_INTEGER, 8>(levels, chunk, form.sides);
}

// ---- Scales. The four lanes of a row each work out those of a quarter, and trade them.

struct Terms {
    float scales[2], mins[2]; // of each strip
};

// Without a branch on its type.
DEVICE float read_scale(const Chunk &chunk, const char *word) {
    const uint32_t bits = pick_bytes(*(const uint32_t *)word, 0, chunk.places.float_picks);
    const float half = widen(DTYPE_F16, (uint16_t)(bits >> 16));
    return chunk.matrix.sides[PLANE_SCALES].type == DTYPE_F16 ? half : __uint_as_float(bits);
}

template <FactorKind KIND>
DEVICE void apply_factors(Terms &terms, const uint8_t (&bytes)[2]) {
#pragma unroll
    for (int strip = 0; strip < 2; strip++) {
        terms.scales[strip] *= encoding_factor(KIND, bytes[strip]);
        if constexpr (KIND == FACTORS_NIBBLES)
            terms.mins[strip] *= bytes[strip] >> 4;
    }
}

// For the first or the second 16 columns of the lane's quarter.
template <typename F>
DEVICE Terms read_terms(const Chunk &chunk, const F &form, bool second) {
    const auto at = [&](Plane plane) {
        return chunk.sides + chunk.places.at[plane] + (second ? chunk.shape.further[plane] : 0);
    };
    Terms terms = {{1, 1}, {0, 0}};
#pragma unroll
    for (int strip = 0; strip < 2; strip++) {
        if (form.sides & SCALES)
            terms.scales[strip] = read_scale(chunk, at(PLANE_SCALES) + strip * 16);
        if (form.sides & MINS)
            terms.mins[strip] = read_scale(chunk, at(PLANE_MINS) + strip * 16);
        if (form.sides & MIN_FACTORS)
            terms.mins[strip] *= (uint8_t)at(PLANE_MIN_FACTORS)[strip * 16];
    }
    if (form.sides & FACTORS) {
        const uint8_t bytes[2] = {(uint8_t)at(PLANE_FACTORS)[0], (uint8_t)at(PLANE_FACTORS)[16]};
        const FactorKind kind = form.factors;
        if (kind == FACTORS_INT8)
            apply_factors<FACTORS_INT8>(terms, bytes);
        else if (kind == FACTORS_E8M0)
            apply_factors<FACTORS_E8M0>(terms, bytes);
        else if (kind == FACTORS_E4M3)
            apply_factors<FACTORS_E4M3>(terms, bytes);
        else
            apply_factors<FACTORS_NIBBLES>(terms, bytes);
    }
    return terms;
}

// A scattered unit's table has a word for each row and group: the scale, and above it what to add
// for the zeros. The strips' words are neighbours. Four rows are what half a warp loads at once.
DEVICE int table_index(int row, int group, int groups) {
    return (row / 4 * groups + group) * 4 + row % 4;
}

template <DType TYPE>
DEVICE uint32_t table_word(const Packed &matrix, int row, int group) {
    const Side &scales = matrix.sides[PLANE_SCALES], &zeros = matrix.sides[PLANE_ZEROS];
    return pack(TYPE, read_float(scales.type, side_at(scales, row, group)),
                zeros.size ? -(uint8_t)*side_at(zeros, row, group) : 0);
}

template <DType TYPE>
DEVICE void scale_scattered(Levels &levels, const Chunk &chunk) {
#pragma unroll
    for (int p = 0; p < 2 * STEPS; p++) {
        const int2 groups = ((const int2 *)chunk.sides)[p * 4 + threadIdx.x % 4];
        const uint2 firsts = chunk.table[groups.x * 4], seconds = chunk.table[groups.y * 4];
#pragma unroll
        for (int strip = 0; strip < 2; strip++) {
            const uint32_t first = strip ? firsts.y : firsts.x,
                           second = strip ? seconds.y : seconds.x;
            uint32_t &pair = levels[p / 2][p % 2 * 2 + strip];
            pair = fma_pair<TYPE>(add_pair<TYPE>(pair, pick_bytes(first, second, 0x7632)),
                                  pick_bytes(first, second, 0x5410), SIGNS);
        }
    }
}

// ---- The product. A lane has output `quad` of both strips, for two input rows in every eight.

// Where a lane reads the chunk's input: in this row of every eight, from this byte on.
DEVICE int input_row_to_load(bool is_fp8) {
    return is_fp8 ? threadIdx.x % WARP / 4 : threadIdx.x % 8;
}

DEVICE int input_offset_to_load(bool is_fp8) {
    return is_fp8 ? threadIdx.x % 4 * 32 : threadIdx.x % WARP / 8 * 16;
}

// The input's pairs for a slab, to match those of decode_slab.
template <bool IS_FP8>
DEVICE void load_inputs(uint32_t (&pairs)[2][4], const char *at) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if constexpr (IS_FP8) {
            const uint4 four = ((const uint4 *)at)[i];
            pairs[i][0] = four.x, pairs[i][1] = four.y, pairs[i][2] = four.z, pairs[i][3] = four.w;
        } else {
            load_matrices(pairs[i], shared_address(at) + i * 64);
        }
    }
}

// Adds the products of GROUP_STEPS steps, times a factor for each strip, which lane `owner` has.
template <DType TYPE, int GROUP_STEPS, bool OF_ONES, int EIGHTS>
DEVICE void add_group(float (&sums)[EIGHTS][4], const Levels &levels,
                      const uint32_t (&inputs)[EIGHTS][2][4], int first_step,
                      const float (&factors)[2], int owner) {
    constexpr uint32_t ONES = powers_of_two<TYPE>(0);
    const uint32_t ones[4] = {ONES, ONES, ONES, ONES};
    const float traded[2] = {__shfl_sync(ALL_LANES, factors[0], owner),
                             __shfl_sync(ALL_LANES, factors[1], owner)};
    float products[EIGHTS][4] = {};
#pragma unroll
    for (int step = first_step; step < first_step + GROUP_STEPS; step++)
#pragma unroll
        for (int n = 0; n < EIGHTS; n++)
            mma<TYPE>(products[n], OF_ONES ? ones : levels[step],
                      inputs[n][step / 2 % 2][step % 2 * 2],
                      inputs[n][step / 2 % 2][step % 2 * 2 + 1]);
#pragma unroll
    for (int i = 0; i < EIGHTS * 4; i++)
        sums[i / 4][i % 4] = fmaf(products[i / 4][i % 4], traded[i % 4 / 2], sums[i / 4][i % 4]);
}

// A min multiplies the sum of its group's inputs, which is their product with ones.
template <DType TYPE, int GROUP_STEPS, bool HAS_MINS, bool IS_FP8, int EIGHTS>
DEVICE void multiply_as(float (&sums)[EIGHTS][4], const Levels &levels, const Terms (&terms)[2],
                        const char *const (&rows)[EIGHTS]) {
    uint32_t inputs[EIGHTS][2][4];
#pragma unroll
    for (int step = 0; step < STEPS; step += GROUP_STEPS) {
#pragma unroll
        for (int n = 0; n < EIGHTS; n++)
            if (step % 4 == 0)
                load_inputs<IS_FP8>(inputs[n], rows[n] + step * 32);
        const int owner = threadIdx.x % WARP / 4 * 4 + step / 2;
        const Terms &own = terms[step % 2];
        add_group<TYPE, GROUP_STEPS, false>(sums, levels, inputs, step, own.scales, owner);
        if constexpr (HAS_MINS)
            add_group<TYPE, GROUP_STEPS, true>(sums, levels, inputs, step, own.mins, owner);
    }
}

// A row's sum is the same whatever EIGHTS is.
template <DType TYPE, int EIGHTS, typename F>
DEVICE void multiply_chunk(float (&sums)[EIGHTS][4], const Chunk &chunk, const F &form,
                           const char *const (&rows)[EIGHTS]) {
    const int steps = form.steps;
    Terms terms[2] = {read_terms(chunk, form, false)};
    if (steps == 1)
        terms[1] = read_terms(chunk, form, true);
    Levels levels;
    decode_chunk<TYPE>(levels, chunk, form);
    if (form.sides & SCATTERED)
        scale_scattered<TYPE>(levels, chunk);
    if constexpr (!std::is_same_v<F, Form>)
        multiply_as<TYPE, F::steps, (F::sides & MINS) != 0, F::codes == CODES_E4M3>(sums, levels,
                                                                                    terms, rows);
    else if (form.sides & MINS && steps == 1)
        multiply_as<TYPE, 1, true, false>(sums, levels, terms, rows);
    else if (form.sides & MINS)
        multiply_as<TYPE, 2, true, false>(sums, levels, terms, rows);
    else if (steps == 1)
        multiply_as<TYPE, 1, false, false>(sums, levels, terms, rows);
    else if (steps == 2)
        multiply_as<TYPE, 2, false, false>(sums, levels, terms, rows);
    else if (form.codes != CODES_E4M3)
        multiply_as<TYPE, 4, false, false>(sums, levels, terms, rows);
    else
        multiply_as<TYPE, 4, false, true>(sums, levels, terms, rows);
}
