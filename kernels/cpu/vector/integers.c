// Products of integer codes and inputs that are rounded to 8 bits, a brick at a time. A group's
// sum within a brick is an exact integer, so all instruction sets give the same bits.
#include "kernels/cpu/vector/quantized.h"

enum { TOP_INPUT = 127, BRICK_VECS = BRICK / LANES, CACHE_LINE = 64, STREAM_AHEAD = 4096 };

typedef int8_t Bytes __attribute__((vector_size(LANES)));

INLINE void round_brick(RoundedInputs *out, const float *inputs) {
    Vec top = vec_of(0), zeros = vec_of(0); // a finite number times 0 is 0; the rest give NaN
    UNROLL for (size_t v = 0; v < BRICK_VECS; v++) {
        const Vec value = vec_load(inputs + v * LANES);
        top = vec_max((Vec)((Bits)value & 0x7fffffff), top);
        zeros += value * 0;
    }
    const float largest = vec_largest(top);
    const bool finite = vec_at_least(zeros, vec_of(0)) == (1U << LANES) - 1;
    const float stretch = largest > 0x1p-100F ? TOP_INPUT / largest : 0;
    const Vec rounder = vec_of(0x1.8p23F); // adding it leaves an integer in the low bits
    Vec levels[BRICK_VECS];
    UNROLL for (size_t v = 0; v < BRICK_VECS; v++) {
        const Vec shifted = vec_fma(vec_load(inputs + v * LANES), vec_of(stretch), rounder);
        const Bytes bytes = __builtin_convertvector((Mask)shifted, Bytes);
        memcpy(out->values + v * LANES, &bytes, sizeof bytes);
        levels[v] = shifted - rounder;
    }
    const float first = vec_total(levels), second = vec_total(levels + SUM_VECS);
    out->scale = finite ? largest / TOP_INPUT : NAN;
    out->totals[0] = first * out->scale;
    out->totals[1] = second * out->scale;
    out->totals[2] = (first + second) * out->scale;
}

void quantized_round_brick(RoundedInputs *out, const float *inputs) {
    round_brick(out, inputs);
}

void quantized_round_inputs(const Tile *tile, int cols) {
    RoundedInputs *out = (RoundedInputs *)tile->rounded;
    for (size_t col = 0; col < (size_t)cols; col += BRICK)
        for (int r = 0; r < tile->count; r++)
            round_brick(out++,
                        tile->packed + (col / CHUNK * tile->count + r) * CHUNK + col % CHUNK);
}

// What a kernel is compiled for.
typedef struct {
    CodeKind codes;
    int bits;
    int parts; // groups in a brick: 1 or 2
    bool vnni;
} Variant;

INLINE Mask broadcast_quad(const int8_t *inputs) {
    int32_t quad;
    memcpy(&quad, inputs, sizeof quad);
    return (Mask){0} + quad;
}

#if defined(ISA_AVX512) || defined(ISA_AVX2)

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

#ifdef ISA_AVX512
#define PAIR_BYTES(a, b) ((Shorts)_mm512_maddubs_epi16((__m512i)(a), (__m512i)(b)))
#define PAIR_SHORTS(a, times) ((Mask)_mm512_madd_epi16((__m512i)(a), _mm512_set1_epi16(times)))
#else
#define PAIR_BYTES(a, b) ((Shorts)_mm256_maddubs_epi16((__m256i)(a), (__m256i)(b)))
#define PAIR_SHORTS(a, times) ((Mask)_mm256_madd_epi16((__m256i)(a), _mm256_set1_epi16(times)))
#endif

// Adds up `count` quads of levels of at most `top`, in 16 bits for as long as those cannot
// overflow.
INLINE Mask dot_quads(const Bits *levels, const int8_t *inputs, int count, int top, bool vnni) {
    Mask total = {0};
    if (vnni) { // in assembly, so that the rest is compiled for processors without it
        UNROLL for (size_t i = 0; i < (size_t)count; i++) {
            __asm__("vpdpbusd %2, %1, %0"
                    : "+v"(total)
                    : "v"(levels[i]), "v"(broadcast_quad(inputs + 4 * i)));
        }
        return total;
    }
    const bool in_nibbles = top > 127;
    const int run = INT16_MAX / (2 * TOP_INPUT * (in_nibbles ? 15 : top));
    Shorts low = {0}, high = {0};
    UNROLL for (int i = 0; i < count; i++) {
        const Mask quad = broadcast_quad(inputs + (size_t)4 * i);
        low += PAIR_BYTES(in_nibbles ? levels[i] & quad_mask(4) : levels[i], quad);
        if (in_nibbles)
            high += PAIR_BYTES(levels[i] >> 4 & quad_mask(4), quad);
        if ((i + 1) % run == 0 || i + 1 == count) {
            total += PAIR_SHORTS(low, 1);
            low = (Shorts){0};
        }
    }
    return in_nibbles ? total + PAIR_SHORTS(high, 16) : total;
}

#else

INLINE Mask dot_quads(const Bits *levels, const int8_t *inputs, int count, int top, bool vnni) {
    (void)top, (void)vnni;
    Mask total = {0};
    for (int i = 0; i < 4 * count; i++)
        total += (Mask)(levels[i / 4] >> i % 4 * 8 & 255) * inputs[i];
    return total;
}

#endif

typedef struct {
    float (*out)[PANEL];
    const Matrix *matrix;
    const Tile *tile;
    int panel, begin, end;
} IntegerProduct;

// The lines of a plane that each cover 2^shift columns.
typedef struct {
    int shift;
    size_t origin; // of the panel, less the whole tensor's lines before its first
} Lines;

INLINE Lines lines_of(const Matrix *matrix, int panel, int width) {
    const int shift = __builtin_ctz(width), first = matrix->first_col >> shift;
    const size_t count = ((matrix->first_col + matrix->cols - 1) >> shift) + 1 - first;
    return (Lines){shift, panel * count - first};
}

INLINE void add_brick(const IntegerProduct *job, Variant variant, const char *brick,
                      const RoundedInputs *inputs, const Grid *grids) {
    const int quads = QUADS / variant.parts, rows = job->tile->count;
    const int top =
        variant.codes == CODES_INTEGER ? (1 << variant.bits) - 1 : 2 * level_offset(variant.codes);
    float(*outs)[PANEL] = job->out;
    EACH_VEC(v) {
        Bits levels[QUADS];
        UNROLL for (int quad = 0; quad < QUADS; quad++) {
            levels[quad] = bytes_of_levels(load_quad(brick, variant.bits, quad, v), variant.codes);
        }
        Vec steps[2], bases[2]; // weight = byte * step + base
        UNROLL for (int part = 0; part < variant.parts; part++) {
            Vec zero = grids[part].zero[v];
            if (variant.codes != CODES_INTEGER)
                zero += (float)level_offset(variant.codes);
            steps[part] = grids[part].step[v] * (1 / level_divisor(variant.codes));
            bases[part] = vec_fma(-zero, steps[part], grids[part].min[v]);
        }
        for (int r = 0; r < rows; r++) {
            const RoundedInputs *x = &inputs[r];
            Vec sum = vec_load(&outs[r][v * LANES]);
            UNROLL for (size_t part = 0; part < (size_t)variant.parts; part++) {
                const Mask dot = dot_quads(levels + part * quads, x->values + part * quads * 4,
                                           quads, top, variant.vnni);
                sum = vec_fma(bases[part], vec_of(x->totals[variant.parts == 1 ? 2 : part]), sum);
                sum = vec_fma(vec_of_integers(dot) * x->scale, steps[part], sum);
            }
            vec_store(&outs[r][v * LANES], sum);
        }
    }
}

KERNEL void add_bricks(const IntegerProduct *job, Variant variant) {
    const Matrix *matrix = job->matrix;
    const Tile *tile = job->tile;
    const size_t brick_bytes = (size_t)variant.bits * QUAD_LINE_BYTES;
    const Lines spans = lines_of(matrix, job->panel, matrix->encoding.span);
    const Lines groups = lines_of(matrix, job->panel, matrix->encoding.group);
    const int first = job->begin / BRICK, last_col = matrix->first_col + matrix->cols - 1;
    const char *brick = brick_at(matrix, job->panel, first);
    // A lone tile fetches what it will soon read; others share out the next panel, brick by brick.
    const size_t ahead =
        tile->siblings == 1 ? STREAM_AHEAD : CEIL_DIV(matrix->cols, BRICK) * brick_bytes;
    int turn = tile->index;
    for (int index = first; index * BRICK < job->end; index++, brick += brick_bytes) {
        if (turn-- == 0) {
            turn = tile->siblings - 1;
            UNROLL for (size_t at = 0; at < brick_bytes; at += CACHE_LINE) {
                prefetch(brick + ahead + at);
            }
        }
        Grid grids[2];
        UNROLL for (int part = 0; part < variant.parts; part++) {
            const int col = MIN(matrix->first_col + index * BRICK + part * (BRICK / 2), last_col);
            load_grid(&grids[part], matrix, spans.origin + (col >> spans.shift),
                      groups.origin + (col >> groups.shift));
        }
        add_brick(job, variant, brick, tile->rounded + (size_t)index * tile->count, grids);
    }
}

INLINE void with_codes(const IntegerProduct *job, CodeKind codes, int bits) {
    const bool halved = job->matrix->encoding.group < BRICK;
#ifdef ISA_AVX512
    if (job->tile->cpu->has_vnni) {
        if (halved)
            add_bricks(job, (Variant){codes, bits, 2, true});
        else
            add_bricks(job, (Variant){codes, bits, 1, true});
        return;
    }
#endif
    if (halved)
        add_bricks(job, (Variant){codes, bits, 2});
    else
        add_bricks(job, (Variant){codes, bits, 1});
}

void quantized_multiply_integers(float out[][PANEL], const Matrix *matrix, int panel,
                                 const Tile *tile, int begin, int end) {
    const IntegerProduct job = {out, matrix, tile, panel, begin, end};
    const Encoding *encoding = &matrix->encoding;
    memset(out, 0, tile->count * sizeof *out);
    if (encoding->codes == CODES_E2M1)
        with_codes(&job, CODES_E2M1, 4);
    else if (encoding->codes == CODES_IQ4)
        with_codes(&job, CODES_IQ4, 4);
    else if (encoding->bits == 2)
        with_codes(&job, CODES_INTEGER, 2);
    else if (encoding->bits == 3)
        with_codes(&job, CODES_INTEGER, 3);
    else if (encoding->bits == 4)
        with_codes(&job, CODES_INTEGER, 4);
    else if (encoding->bits == 5)
        with_codes(&job, CODES_INTEGER, 5);
    else if (encoding->bits == 6)
        with_codes(&job, CODES_INTEGER, 6);
    else
        with_codes(&job, CODES_INTEGER, 8);
}
