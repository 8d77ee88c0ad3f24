#include "worker/weights/unpack.h"

#include "worker/weights/gguf_blocks.h"
#include "worker/weights/rounding.h"

enum { TILE = 32 }; // rows that are read together, so a transposed tensor's lines stay in the cache
#define BAND_BYTES (8 * MIB)

// One plane of one weight. Rows and columns here are those of the whole tensor's plane.
typedef struct {
    const Source *source;
    const Tensor *tensor;
    const Encoding *encoding;
    Plane plane;
    PlaneColumns columns;
    size_t row_bytes; // of the output
    int block_rows;   // that share a row of the tensor
    size_t width;     // values, or words, in a row of the tensor as it lies
} Unpacking;

static inline size_t index_of(const Unpacking *job, size_t row, size_t col) {
    return job->source->transposed ? col * job->width + row : row * job->width + col;
}

static inline uint32_t word_at(const Unpacking *job, size_t row, size_t col) {
    uint32_t word;
    memcpy(&word, (const char *)job->tensor->data + index_of(job, row, col) * sizeof word,
           sizeof word);
    return word;
}

static inline uint8_t read_bits(const Unpacking *job, int bits, size_t row, size_t col) {
    const bool down = job->source->along_rows;
    size_t place = down ? row : col;
    if (job->source->interleaved)
        place = place / 8 * 8 + place % 2 * 4 + place % 8 / 2;
    const size_t word = place * bits / 32, shift = place * bits % 32;
    uint32_t value = word_at(job, down ? word : row, down ? col : word) >> shift;
    if (shift + bits > 32)
        value |= word_at(job, down ? word + 1 : row, down ? col : word + 1) << (32 - shift);
    return value & ((1U << bits) - 1);
}

static inline void unpack_words(uint8_t *out, const Unpacking *shared, int bits, int first_row,
                                int rows) {
    const Source source = *shared->source; // copies, which the stores to `out` cannot change
    const Tensor tensor = *shared->tensor;
    Unpacking job = *shared;
    job.source = &source;
    job.tensor = &tensor;
    for (int first = 0; first < job.columns.count; first += TILE)
        for (int row = 0; row < rows; row++)
            for (int col = first; col < MIN(first + TILE, job.columns.count); col++)
                out[row * job.row_bytes + col] =
                    read_bits(&job, bits, first_row + row, job.columns.first + col);
}

static void unpack_nibbles(uint8_t *out, const Unpacking *job, int row) {
    const uint8_t *bytes = (const uint8_t *)job->tensor->data + row * job->width;
    const PlaneColumns columns = job->columns;
    for (int i = 0; i < columns.count; i++)
        out[i] = bytes[(columns.first + i) / 2] >> (columns.first + i) % 2 * 4 & 15;
}

// The rest return whether all values are numbers.

static bool unpack_bytes(uint8_t *out, const Unpacking *job, int row) {
    const uint8_t *bytes = (const uint8_t *)job->tensor->data +
                           index_of(job, row / job->block_rows, job->columns.first);
    const DType type = job->source->type;
    const uint8_t flip = type == DTYPE_I8 ? 0x80 : 0, sign = type == DTYPE_F8_E4M3 ? 0x80 : 0;
    const int count = job->columns.count;
    uint8_t top = 0;
    for (int i = 0; i < count; i++) {
        out[i] = bytes[i] ^ flip;
        top = MAX(top, bytes[i] | sign);
    }
    return type == DTYPE_I8 || top != 0xff; // which is NaN in E4M3 and in E8M0
}

static void unpack_scales(uint8_t *out, const Unpacking *job, int row) {
    const Tensor *tensor = job->tensor;
    const size_t in_size = dtype_size(tensor->type), out_size = dtype_size(job->columns.type);
    for (int i = 0; i < job->columns.count; i++) {
        const size_t at = index_of(job, row / job->block_rows, job->columns.first + i);
        convert_floats(out + i * out_size, job->columns.type,
                       (const char *)tensor->data + at * in_size, tensor->type, 1);
        if (job->source->is_divisor)
            ((float *)out)[i] = 1 / ((float *)out)[i];
    }
}

static bool unpack_blocks(uint8_t *out, const Unpacking *job, int row) {
    const BlockType type = job->tensor->blocks;
    const BlockSize size = block_size_of(type);
    const bool is_float = job->columns.type == DTYPE_F16;
    const int count = job->plane == PLANE_CODES ? size.values
                      : is_float                ? 1
                                                : size.values / job->encoding->group;
    const size_t value_bytes = dtype_size(job->columns.type);
    const uint8_t *blocks =
        (const uint8_t *)job->tensor->data + row * (job->width / size.values) * size.bytes;
    bool finite = true;
    for (int done = 0; done < job->columns.count;) {
        const size_t col = job->columns.first + done;
        const int taken = MIN(count - (int)(col % count), job->columns.count - done);
        uint8_t values[MAX_BLOCK_VALUES];
        gguf_unpack(values, type, job->plane, blocks + col / count * size.bytes);
        memcpy(out + done * value_bytes, values + col % count * value_bytes, taken * value_bytes);
        finite &= !is_float || (values[1] & 0x7c) != 0x7c;
        done += taken;
    }
    return finite;
}

static bool unpack_tile(uint8_t *out, const Unpacking *job, int first_row, int rows) {
    const Reading reading = job->source->reading;
    if (reading == READ_BITS && job->source->type == DTYPE_I32) {
        if (job->encoding->bits == 4) // worth a copy of its own
            unpack_words(out, job, 4, first_row, rows);
        else
            unpack_words(out, job, job->encoding->bits, first_row, rows);
        return true;
    }
    bool sound = true;
    for (int row = first_row; row < first_row + rows; row++, out += job->row_bytes) {
        if (reading == READ_BITS)
            unpack_nibbles(out, job, row);
        else if (reading == READ_SCALES)
            unpack_scales(out, job, row);
        else
            sound &=
                reading == READ_BYTES ? unpack_bytes(out, job, row) : unpack_blocks(out, job, row);
    }
    return sound;
}

static Unpacking plan_unpacking(const Matrix *matrix, Plane plane, const Source *source,
                                const Tensor *tensor) {
    const PlaneColumns columns = plane_columns(matrix, plane);
    Unpacking job = {source,
                     tensor,
                     &matrix->encoding,
                     plane,
                     columns,
                     columns.count * dtype_size(columns.type),
                     1,
                     source->shape.sizes[1]};
    if (source->reading == READ_SCALES || (source->reading == READ_BYTES && plane == PLANE_ZEROS)) {
        // One for all rows has no dimension to spare.
        const Shape *shape = &source->shape;
        const int64_t first = shape->dimensions > 0 ? shape->sizes[0] : 1;
        job.width = tensor->bytes / dtype_size(tensor->type) / first;
        job.block_rows = (source->transposed ? (int64_t)job.width : first) == 1
                             ? WHOLE_AXIS
                             : matrix->encoding.block_rows;
    }
    return job;
}

static bool unpack_plane(Backend *backend, const Weight *weight, Plane plane, const Source *source,
                         const Tensor *tensor, Error *err) {
    const Matrix matrix = weight_matrix(weight);
    const Unpacking job = plan_unpacking(&matrix, plane, source, tensor);
    const int band = (int)ROUND_UP(CEIL_DIV(BAND_BYTES, job.row_bytes), TILE);
    uint8_t *values = NEW_ARRAY(uint8_t, MIN(band, weight->rows) * job.row_bytes);
    bool ok = true;
    for (int first = 0; ok && first < weight->rows; first += band) {
        const int rows = MIN(band, weight->rows - first);
#pragma omp parallel for reduction(&& : ok) if (rows * job.row_bytes > MIB)
        for (int row = 0; row < rows; row += TILE)
            ok = unpack_tile(values + row * job.row_bytes, &job, matrix.first_row + first + row,
                             MIN(TILE, rows - row)) &&
                 ok;
        const Patch patch = {first,        rows, 0, job.columns.count, values, job.columns.type,
                             job.row_bytes};
        ok = ok ? backend->ops->write_plane(backend, &matrix, plane, &patch, err)
                : FAIL(err, CODE_INVALID_ARGUMENT, "it holds a NaN, or a scale that is not finite");
    }
    free(values);
    return ok;
}

static bool unpack_weight(Backend *backend, const Weight *weight, const Source *source,
                          const Tensor *tensor, Error *err) {
    const Matrix matrix = weight_matrix(weight);
    void *plain = matrix.planes[source->plane];
    if (source->reading == READ_GROUPS)
        return backend->ops->upload(backend, plain,
                                    (const char *)tensor->data + matrix.first_col * sizeof(int32_t),
                                    matrix.cols * sizeof(int32_t), err);
    if (source->reading == READ_INPUT_SCALE) {
        float scale;
        convert_floats(&scale, DTYPE_F32, tensor->data, tensor->type, 1);
        return backend->ops->upload(backend, plain, &scale, sizeof scale, err);
    }
    for (Plane plane = 0; plane < PLANE_GROUPS; plane++)
        if ((source->reading == READ_BLOCKS ? matrix.planes[plane] != NULL
                                            : plane == source->plane) &&
            !unpack_plane(backend, weight, plane, source, tensor, err))
            return false;
    return true;
}

bool unpack_tensor(Backend *backend, const Intake *intake, const Tensor *tensor, size_t stride,
                   bool on_device, Error *err) {
    const Source *source = intake->source;
    const int rows = (int)source->shape.sizes[0], cols = (int)source->shape.sizes[1];
    const Patch whole = {0,
                         rows,
                         0,
                         cols,
                         tensor->data,
                         tensor->type,
                         stride ? stride : cols * dtype_size(tensor->type),
                         on_device};
    bool ok = true;
    for (int i = 0; ok && i < intake->count; i++) {
        const Weight *weight = intake->weights[i];
        const Matrix matrix = weight_matrix(weight);
        if (weight->rows == 0 || matrix.cols == 0)
            continue;
        if (source->reading == READ_ONLINE)
            ok = backend->ops->quantize(backend, &matrix, weight->rows, &whole, err);
        else if (source->reading == READ_ROUNDED)
            ok = rounding_store(backend, weight, source->rounding, &whole, err);
        else
            ok = unpack_weight(backend, weight, source, tensor, err);
    }
    return ok;
}
