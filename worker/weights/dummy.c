#include "worker/weights/dummy.h"

#include <math.h>
#include <xxhash.h>

#include "worker/weights/keeper.h"
#include "worker/weights/weight.h"

// Row i of a dummy matrix starts this many values after row i - 1 in one short run of noise, so a
// model of any size is ready as fast as it can be copied.
enum { DUMMY_ROW_STEP = 7 };
enum { DUMMY_CODE_PERIOD = 65537 }; // bytes; a prime, so that rows differ

static uint64_t key_of(const Entry *entry, uint64_t seed) {
    return XXH3_64bits_withSeed(entry->name, strlen(entry->name), seed);
}

// Announces the entry's tensor, and gives its size.
static size_t expect(Loader *loader, const Entry *entry, DType type) {
    Tensor tensor = {entry->name, dtype_name(type), true, type, entry->slice.whole};
    shape_bytes(&tensor.bytes, &tensor.shape, type);
    loader_expect(loader, &tensor, 1);
    return tensor.bytes;
}

static void *dummy_values(const Entry *entry, DType type, uint64_t seed) {
    const Shape *shape = &entry->slice.whole;
    const bool matrix = entry->intake != NULL; // any other is held as a vector, whatever its shape
    size_t count;
    shape_bytes(&count, shape, DTYPE_U8);
    count = matrix ? (size_t)(shape->sizes[0] * DUMMY_ROW_STEP + shape->sizes[1]) : count;
    // Products keep the scale of their input, norms are near 1, and biases are small.
    const float spread = matrix ? sqrtf(3.0F / (float)shape->sizes[1]) : 0.1F;
    const float mean = !matrix && !strstr(entry->name, ".bias") ? 1 : 0;

    const uint64_t key = key_of(entry, seed);
    const size_t size = dtype_size(type);
    char *values = xcalloc(count, size);
    for (uint64_t i = 0; i < count; i++) {
        const float uniform = (float)(int32_t)XXH3_64bits_withSeed(&i, sizeof i, key) * 0x1p-31F;
        const float value = mean + spread * uniform;
        convert_floats(values + i * size, type, &value, DTYPE_F32, 1);
    }
    return values;
}

static bool write_floats(Loader *loader, const Entry *entry, uint64_t seed, Error *err) {
    const DType stored = entry->intake ? entry->intake->weights[0]->matrix.type : DTYPE_F32;
    const DType type = stored <= DTYPE_F16 ? stored : DTYPE_BF16; // to be quantized
    const size_t bytes = expect(loader, entry, type);
    void *values = dummy_values(entry, type, seed);
    const Piece piece = {entry->name, 0, bytes, values,
                         .stride = entry->intake ? DUMMY_ROW_STEP * dtype_size(type) : 0};
    const bool ok = loader_write(loader, &piece, err);
    free(values);
    return ok;
}

// A table is too large to be made whole. It repeats a run of noise.
static bool write_table(Loader *loader, const Entry *entry, uint64_t seed, Error *err) {
    enum { PERIOD = 131071 }; // a prime, so that rows differ
    const Entry run = {entry->name, .slice.whole = {1, {PERIOD}}};
    const Tensor tensor = {entry->name, "bfloat16", true, DTYPE_BF16, entry->slice.whole};
    const size_t bytes = expect(loader, entry, DTYPE_BF16), step = PERIOD * sizeof(uint16_t);
    void *values = dummy_values(&run, DTYPE_BF16, seed);
    bool ok = entry->keeper->check(entry, &tensor, err);
    for (size_t at = 0; ok && at < bytes; at += step)
        ok = loader_write(loader, &(Piece){entry->name, at, MIN(step, bytes - at), values}, err);
    free(values);
    return ok;
}

// The tensors of a quantized checkpoint: random codes and zeros, under equal scales.

// Fills all of `data` with copies of its first `period` bytes.
static void repeat(uint8_t *data, size_t bytes, size_t period) {
    for (size_t done = period; done < bytes; done *= 2)
        memcpy(data + done, data, MIN(done, bytes - done));
}

static void make_codes(uint8_t *data, size_t bytes, DType type, uint64_t key) {
    const uint8_t mask = type == DTYPE_F8_E4M3 ? 0xfe : 0xff; // which leaves no NaN
    for (uint64_t i = 0; i < MIN(bytes, DUMMY_CODE_PERIOD); i++)
        data[i] = XXH3_64bits_withSeed(&i, sizeof i, key) & mask;
    repeat(data, bytes, DUMMY_CODE_PERIOD);
}

// With it, a product of random codes about keeps the scale of its input.
static float scale_of(const Matrix *matrix) {
    const Encoding *encoding = &matrix->encoding;
    const float spread = encoding->codes == CODES_E4M3   ? 100
                         : encoding->codes == CODES_E2M1 ? 3
                                                         : (float)(1 << encoding->bits) / 3;
    return 1 / (spread * sqrtf((float)matrix->whole_cols));
}

static void make_packed(uint8_t *data, size_t bytes, DType type, const Entry *entry,
                        uint64_t seed) {
    const Source *source = entry->intake->source;
    const Matrix *matrix = &entry->intake->weights[0]->matrix;
    const float scale = scale_of(matrix);
    if (source->plane == PLANE_FACTORS) {
        memset(data, type == DTYPE_U8 ? online_e8m0(4 * scale) : online_e4m3(1), bytes);
    } else if (source->plane == PLANE_GROUPS) {
        const int groups = CEIL_DIV(matrix->whole_cols, matrix->encoding.group);
        for (int32_t col = 0; col < matrix->whole_cols; col++)
            memcpy(data + col * sizeof col, &(int32_t){col % groups}, sizeof col);
    } else if (source->plane == PLANE_SCALES || source->plane == PLANE_INPUT_SCALE) {
        const float value = source->plane == PLANE_INPUT_SCALE ? 0.125F
                            : source->is_divisor               ? 1 / scale
                                                               : scale;
        convert_floats(data, type, &value, DTYPE_F32, 1);
        repeat(data, bytes, dtype_size(type));
    } else {
        make_codes(data, bytes, type, key_of(entry, seed));
    }
}

static bool write_packed(Loader *loader, const Entry *entry, uint64_t seed, Error *err) {
    const DType wanted = entry->intake->source->type;
    const DType type = wanted == DTYPE_COUNT ? DTYPE_F32 : wanted;
    const size_t bytes = expect(loader, entry, type);
    uint8_t *data = NEW_ARRAY(uint8_t, bytes);
    make_packed(data, bytes, type, entry, seed);
    const bool ok = loader_write(loader, &(Piece){entry->name, 0, bytes, data}, err);
    free(data);
    return ok;
}

bool dummy_load(Loader *loader, uint64_t seed, Error *err) {
    const size_t total = registry_bytes(loader->registry, CLASS_WEIGHT);
    size_t done = 0;
    bool ok = true;
    for (Entry *entry = loader->registry->entries; ok && entry; entry = entry->hh.next) {
        if (entry->intake && entry_is_tensor(entry) && !source_takes_floats(entry->intake->source))
            ok = write_packed(loader, entry, seed, err);
        else if (entry->keeper && entry_is_required(entry))
            ok = write_table(loader, entry, seed, err);
        else if (entry_is_weight(entry))
            ok = write_floats(loader, entry, seed, err);
        done += entry->kind == CLASS_WEIGHT ? entry->bytes : 0;
        loader->reporter.report(loader->reporter.context, done, total);
    }
    loader->reporter.report(loader->reporter.context, total, total);
    return ok;
}
