#include "worker/weights/rounding.h"

enum { NVFP4_BLOCK = 16, RUN = 1024 }; // columns; a run is read at a time
#define BAND_BYTES (8 * MIB)

static void read_row(float *out, const Patch *whole, int row, int col, int count) {
    const char *from = (const char *)whole->data + row * whole->stride;
    convert_floats(out, DTYPE_F32, from + col * dtype_size(whole->type), whole->type, count);
}

// As the bits of a float, which sort NaN above the rest.
static uint32_t largest_of(const float *values, int count) {
    uint32_t top = 0;
    for (int i = 0; i < count; i++)
        top = MAX(top, bits_of_float(values[i]) & 0x7fffffff);
    return top;
}

static float largest_in(const Patch *whole) {
    uint32_t top = 0;
#pragma omp parallel for reduction(max : top) if ((size_t)whole->rows * whole->cols > MIB)
    for (int row = 0; row < whole->rows; row++) {
        for (int col = 0; col < whole->cols; col += RUN) {
            float values[RUN];
            const int count = MIN(RUN, whole->cols - col);
            read_row(values, whole, row, col, count);
            const uint32_t own = largest_of(values, count);
            top = MAX(top, own);
        }
    }
    return float_of_bits(top);
}

static void round_fp8(float *values, int count, float largest) {
    const float scale = online_scale(largest, 448);
    for (int i = 0; i < count; i++)
        values[i] = e4m3_to_float(online_e4m3(values[i] / scale)) * scale;
}

// As ModelOpt has it: each block's scale is an FP8 multiple of the tensor's, and never 0.
static void round_nvfp4(float *values, int count, float largest) {
    const float global = online_scale(largest, 6 * 448);
    for (float *block = values; block < values + count; block += NVFP4_BLOCK) {
        const float wanted = float_of_bits(largest_of(block, NVFP4_BLOCK)) / (6 * global);
        const float scale = e4m3_to_float(online_e4m3(MAX(wanted, 0x1p-9F))) * global;
        for (int i = 0; i < NVFP4_BLOCK; i++)
            block[i] = encoding_level(CODES_E2M1, online_e2m1(block[i] / scale)) * scale;
    }
}

bool rounding_store(Backend *backend, const Weight *weight, CodeKind codes, const Patch *whole,
                    Error *err) {
    const float largest = largest_in(whole);
    if (!isfinite(largest))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "it has a value that is not finite, and cannot be rounded");
    // The share may begin and end within a block, so whole blocks are rounded.
    const Matrix matrix = weight_matrix(weight);
    const int before = matrix.first_col % NVFP4_BLOCK;
    const int width = ROUND_UP(before + matrix.cols, NVFP4_BLOCK);
    const size_t stride = width * sizeof(float);
    const int band = MIN((int)CEIL_DIV(BAND_BYTES, stride), weight->rows);
    float *values = NEW_ARRAY(float, (size_t)band *width);
    bool ok = true;
    for (int first = 0; ok && first < weight->rows; first += band) {
        const int rows = MIN(band, weight->rows - first);
#pragma omp parallel for if (rows * stride > MIB)
        for (int row = 0; row < rows; row++) {
            float *own = values + (size_t)row * width;
            read_row(own, whole, matrix.first_row + first + row, matrix.first_col - before, width);
            (codes == CODES_E4M3 ? round_fp8 : round_nvfp4)(own, width, largest);
        }
        const Patch patch = {first, rows, 0, matrix.cols, values + before, DTYPE_F32, stride};
        ok = backend->ops->write_patch(backend, &matrix, &patch, err);
    }
    free(values);
    return ok;
}
