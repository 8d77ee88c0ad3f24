#include "tests/ops/coded.h"

#include "tests/ops/random.h"

#define MUST(call) ((call) ? (void)0 : test_fail("%s: %s", #call, err.message))

enum {
    CODES = 1 << PLANE_CODES,
    SCALED = CODES | 1 << PLANE_SCALES,
    MINS = 1 << PLANE_MINS,
    FACTORS = 1 << PLANE_FACTORS,
    MIN_FACTORS = 1 << PLANE_MIN_FACTORS,
    ZEROS = 1 << PLANE_ZEROS,
    SCATTERED = 1 << PLANE_GROUPS,
    CALIBRATED = 1 << PLANE_INPUT_SCALE,
    ALL = WHOLE_AXIS,
};

#define FP8(planes, span, rows, type, activations)                                                 \
    { CODES_E4M3, 8, 0, planes, span, span, rows, type, FACTORS_NONE, activations }
#define INTEGER(bits, zero, planes, group, type)                                                   \
    { CODES_INTEGER, bits, zero, planes, group, group, 1, type }
#define K_QUANT(bits, zero, planes, group, factors)                                                \
    { CODES_INTEGER, bits, zero, SCALED | FACTORS | (planes), 256, group, 1, DTYPE_F16, factors }

const Format FORMATS[] = {
    {"fp8-static", FP8(SCALED | CALIBRATED, ALL, ALL, DTYPE_F32, ACTIVATIONS_FP8), 8},
    {"fp8-tensor", FP8(SCALED, ALL, ALL, DTYPE_F32, ACTIVATIONS_FP8), 8},
    {"fp8-row", FP8(SCALED, ALL, 1, DTYPE_BF16, ACTIVATIONS_FP8), 8},
    {"fp8-block", FP8(SCALED, 128, 128, DTYPE_F32, ACTIVATIONS_FP8), 8},
    {"fp8-row-static", FP8(SCALED | CALIBRATED, ALL, 1, DTYPE_F32, ACTIVATIONS_FP8), 8},
    {"fp8-weights", FP8(SCALED, 128, 128, DTYPE_F16, ACTIVATIONS_FULL), 8},
    {"int8", INTEGER(8, 128, SCALED, ALL, DTYPE_F32), 8},
    {"gptq8", INTEGER(8, 1, SCALED | ZEROS, 64, DTYPE_F16), 8.375},
    {"w4a16", INTEGER(4, 8, SCALED, 128, DTYPE_BF16), 4.125},
    {"awq", INTEGER(4, 0, SCALED | ZEROS, 128, DTYPE_F16), 4.156},
    {"gptq4-32", INTEGER(4, 1, SCALED | ZEROS, 32, DTYPE_F32), 5.125},
    {"gptq4-row", INTEGER(4, 1, SCALED | ZEROS, ALL, DTYPE_F16), 4},
    {"gptq4-96", INTEGER(4, 1, SCALED, 96, DTYPE_F16), 4.167},
    {"act-order", INTEGER(4, 1, SCALED | ZEROS | SCATTERED, 128, DTYPE_F16), 4.156},
    {"act-order3", INTEGER(3, 4, SCALED | SCATTERED, 32, DTYPE_BF16), 3.5},
    {"act-order8", INTEGER(8, 1, SCALED | ZEROS | SCATTERED, 64, DTYPE_F16), 8.375},
    {"gptq3", INTEGER(3, 1, SCALED | ZEROS, 128, DTYPE_F16), 3.148},
    {"gptq2", INTEGER(2, 0, SCALED | ZEROS, 64, DTYPE_F16), 2.281},
    {"nvfp4", {CODES_E2M1, 4, 0, SCALED | FACTORS, ALL, 16, ALL, DTYPE_F32, FACTORS_E4M3}, 4.5},
    {"mxfp4", {CODES_E2M1, 4, 0, CODES | FACTORS, 32, 32, 1, DTYPE_F32, FACTORS_E8M0}, 4.25},
    {"Q4_0", INTEGER(4, 8, SCALED, 32, DTYPE_F16), 4.5},
    {"Q4_1", INTEGER(4, 0, SCALED | MINS, 32, DTYPE_F16), 5},
    {"Q5_0", INTEGER(5, 16, SCALED, 32, DTYPE_F16), 5.5},
    {"Q5_1", INTEGER(5, 0, SCALED | MINS, 32, DTYPE_F16), 6},
    {"Q8_0", INTEGER(8, 128, SCALED, 32, DTYPE_F16), 8.5},
    {"IQ4_NL", {CODES_IQ4, 4, 0, SCALED, 32, 32, 1, DTYPE_F16}, 4.5},
    {"Q2_K", K_QUANT(2, 0, MINS, 16, FACTORS_NIBBLES), 2.625},
    {"Q3_K", K_QUANT(3, 4, 0, 16, FACTORS_INT8), 3.4375},
    {"Q4_K", K_QUANT(4, 0, MINS | MIN_FACTORS, 32, FACTORS_INT8), 4.5},
    {"Q5_K", K_QUANT(5, 0, MINS | MIN_FACTORS, 32, FACTORS_INT8), 5.5},
    {"Q6_K", K_QUANT(6, 32, 0, 16, FACTORS_INT8), 6.5625},
};
const int FORMAT_COUNT = COUNT_OF(FORMATS);

const Encoding *encoding_named(const char *name) {
    static const Encoding none;
    for (int i = 0; i < FORMAT_COUNT; i++)
        if (strcmp(FORMATS[i].name, name) == 0)
            return &FORMATS[i].encoding;
    assert_string_equal(name, "16-bit");
    return &none;
}

static double minifloat(int code, int exponent_bits, int mantissa_bits) {
    const int mantissa = code % (1 << mantissa_bits), bias = (1 << (exponent_bits - 1)) - 1;
    const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
    const double size = ldexp(mantissa + (exponent ? 1 << mantissa_bits : 0),
                              MAX(exponent, 1) - bias - mantissa_bits);
    return code >> (exponent_bits + mantissa_bits) ? -size : size;
}

static double level_of(CodeKind kind, int code) {
    return kind == CODES_E4M3   ? minifloat(code, 4, 3)
           : kind == CODES_E2M1 ? minifloat(code, 2, 1)
           : kind == CODES_IQ4  ? iq4_level(code)
                                : code;
}

static double factor_of(FactorKind kind, int byte) {
    return kind == FACTORS_INT8      ? (byte ^ 128) - 128
           : kind == FACTORS_NIBBLES ? byte % 16
           : kind == FACTORS_E4M3    ? minifloat(byte, 4, 3)
                                     : ldexp(1, byte - 127);
}

// What a level times its factor comes to, roughly.
static double usual_size(const Encoding *encoding) {
    const double level = encoding->codes == CODES_E4M3   ? 100
                         : encoding->codes == CODES_E2M1 ? 3
                         : encoding->codes == CODES_IQ4  ? 70
                                                         : 0.4 * (1 << encoding->bits);
    const FactorKind kind = encoding->factors;
    return level * (kind == FACTORS_INT8 ? 70 : kind == FACTORS_NIBBLES ? 8 : kind ? 100 : 1);
}

// A plane of the whole tensor. Each value is a function of its place.
static double plane_value(const Matrix *matrix, uint64_t seed, Plane plane, int row, int index) {
    const Encoding *encoding = &matrix->encoding;
    if (plane == PLANE_SCALES)
        row /= encoding->block_rows;
    const int bits =
        (int)(random_bits(seed * PLANE_COUNT + plane, (uint64_t)row << 20 | index) >> 40);
    const int byte = bits % 256;
    if (plane == PLANE_SCALES || plane == PLANE_MINS) {
        const double usual = plane == PLANE_SCALES ? usual_size(encoding)
                             : encoding->factors   ? -256
                                                   : -2;
        // Without signs, integer weights would have a mean, and all outputs cancel at once.
        const int sign = encoding->codes == CODES_INTEGER && bits & 256 ? -1 : 1;
        return rounded_to(encoding->scale_type,
                          sign * (0.2 + byte / 160.0) / usual / sqrt(matrix->whole_cols));
    }
    if (plane == PLANE_CODES ? encoding->codes == CODES_E4M3
                             : plane == PLANE_FACTORS && encoding->factors == FACTORS_E4M3)
        return byte % 128 == 127 ? byte - 1 : byte;
    if (plane == PLANE_FACTORS && encoding->factors == FACTORS_E8M0)
        return 119 + byte % 4;
    return plane == PLANE_CODES || plane == PLANE_ZEROS ? byte % (1 << encoding->bits) : byte;
}

// Scattered groups are as large as others. 7,919 is a prime.
static int group_of(const Matrix *matrix, int col) {
    if (encoding_has(&matrix->encoding, PLANE_GROUPS))
        col = (int)(col * 7919L % matrix->whole_cols);
    return col / matrix->encoding.group;
}

double coded_weight(const Matrix *matrix, uint64_t seed, int row, int col) {
    const Encoding *encoding = &matrix->encoding;
    const int group = group_of(matrix, col);
    const int span = encoding->span == encoding->group ? group : col / encoding->span;
#define VALUE(plane, index, absent)                                                                \
    (encoding_has(encoding, plane) ? plane_value(matrix, seed, plane, row, index) : (absent))
    const int factor = (int)VALUE(PLANE_FACTORS, group, 0);
    const int nibble = encoding->factors == FACTORS_NIBBLES ? factor / 16 : 1;
    const double level = level_of(encoding->codes, (int)VALUE(PLANE_CODES, col, 0));
    return VALUE(PLANE_SCALES, span, 1) *
               (encoding->factors ? factor_of(encoding->factors, factor) : 1) *
               (level - encoding->zero - VALUE(PLANE_ZEROS, group, 0)) +
           VALUE(PLANE_MINS, span, 0) * VALUE(PLANE_MIN_FACTORS, group, nibble);
}

Matrix coded_admit(Rig *rig, Matrix matrix) {
    Error err;
    matrix.type = matrix.encoding.codes == CODES_E4M3 ? DTYPE_F8_E4M3 : DTYPE_U8;
    MUST(rig->ops->admit(rig->backend, &matrix, 0, &err));
    for (Plane plane = 0; plane < PLANE_COUNT; plane++) {
        if (!encoding_has(&matrix.encoding, plane))
            continue;
        const size_t bytes = plane == PLANE_GROUPS ? matrix.cols * sizeof(int32_t)
                             : plane == PLANE_INPUT_SCALE
                                 ? sizeof(float)
                                 : rig->ops->plane_bytes(rig->backend, &matrix, plane);
        matrix.planes[plane] = rig_alloc(rig, bytes);
        rig_fill(rig, matrix.planes[plane], 0, bytes);
    }
    matrix.data = matrix.planes[PLANE_CODES];
    return matrix;
}

// In two patches that part within a strip, from rows that are unaligned and spaced out.
static void write_plane(Rig *rig, const Matrix *matrix, uint64_t seed, Plane plane) {
    const PlaneColumns columns = plane_columns(matrix, plane);
    const size_t size = dtype_size(columns.type), stride = columns.count * size + 3;
    char *host = xcalloc(1 + matrix->rows * stride, 1);
    for (int row = 0; row < matrix->rows; row++) {
        for (int i = 0; i < columns.count; i++) {
            const float value =
                plane_value(matrix, seed, plane, matrix->first_row + row, columns.first + i);
            char *to = host + 1 + row * stride + i * size;
            if (size == 1)
                *to = (char)(int)value;
            else
                convert_floats(to, columns.type, &value, DTYPE_F32, 1);
        }
    }
    Error err;
    Patch patch = {3,     matrix->rows - 3, 0, columns.count, host + 1 + 3 * stride, columns.type,
                   stride};
    MUST(rig->ops->write_plane(rig->backend, matrix, plane, &patch, &err));
    patch = (Patch){0, 3, 0, columns.count, host + 1, columns.type, stride};
    MUST(rig->ops->write_plane(rig->backend, matrix, plane, &patch, &err));
    free(host);
}

static void write_groups(Rig *rig, const Matrix *matrix) {
    int32_t *groups = NEW_ARRAY(int32_t, matrix->cols);
    for (int col = 0; col < matrix->cols; col++)
        groups[col] = group_of(matrix, matrix->first_col + col);
    Error err;
    MUST(rig->ops->upload(rig->backend, matrix->planes[PLANE_GROUPS], groups,
                          matrix->cols * sizeof *groups, &err));
    free(groups);
}

void coded_write(Rig *rig, const Matrix *matrix, uint64_t seed) {
    if (matrix->planes[PLANE_GROUPS])
        write_groups(rig, matrix);
    if (matrix->planes[PLANE_INPUT_SCALE])
        rig_put(rig, matrix->planes[PLANE_INPUT_SCALE], DTYPE_F32, &(float){CODED_INPUT_SCALE}, 1);
    for (Plane plane = 0; plane <= PLANE_ZEROS; plane++)
        if (matrix->planes[plane])
            write_plane(rig, matrix, seed, plane);
}

static Coded make_plain(Rig *rig, int rows, int cols, uint64_t seed) {
    const DType type = rig->limits.type;
    const size_t count = (size_t)rows * cols;
    const size_t bytes = rig->ops->matrix_bytes(rig->backend, type, rows, cols);
    Coded coded = {{rig_alloc(rig, bytes), type, rows, cols}, NEW_ARRAY(double, count)};
    float *values = NEW_ARRAY(float, count);
    for (size_t i = 0; i < count; i++)
        coded.weights[i] = values[i] = rounded_to(type, random_value(seed, i) / sqrtf(cols));
    const Patch patch = {0, rows, 0, cols, values, DTYPE_F32, cols * sizeof *values};
    Error err;
    rig_fill(rig, coded.matrix.data, 0, bytes);
    MUST(rig->ops->write_patch(rig->backend, &coded.matrix, &patch, &err));
    free(values);
    return coded;
}

Coded coded_make(Rig *rig, Matrix shape, uint64_t seed) {
    if (shape.encoding.codes == CODES_NONE)
        return make_plain(rig, shape.rows, shape.cols, seed);
    const Matrix matrix = coded_admit(rig, shape);
    coded_write(rig, &matrix, seed);
    double *weights = NEW_ARRAY(double, (size_t)matrix.rows *matrix.cols);
    for (int row = 0; row < matrix.rows; row++)
        for (int col = 0; col < matrix.cols; col++)
            weights[(size_t)row * matrix.cols + col] =
                coded_weight(&matrix, seed, matrix.first_row + row, matrix.first_col + col);
    return (Coded){matrix, weights};
}

void coded_attach(Rig *rig) {
    Error err;
    rig->workspace = rig_alloc(rig, rig->ops->workspace_bytes(rig->backend));
    MUST(rig->ops->attach(rig->backend, rig->workspace, &err));
}
