#include "worker/weights/entry_io.h"

#include "worker/weights/keeper.h"
#include "worker/weights/weight.h"

// Cuts a patch down to the given rows and columns, and counts from their start. False if nothing
// is left.
static bool clip(Patch *patch, Range rows, Range cols) {
    const int row = MAX(patch->row, rows.first), col = MAX(patch->col, cols.first);
    patch->rows = MIN(patch->row + patch->rows, rows.first + rows.count) - row;
    patch->cols = MIN(patch->col + patch->cols, cols.first + cols.count) - col;
    if (patch->rows <= 0 || patch->cols <= 0)
        return false;
    patch->data = (const char *)patch->data + (row - patch->row) * patch->stride +
                  (col - patch->col) * dtype_size(patch->type);
    patch->row = row - rows.first;
    patch->col = col - cols.first;
    return true;
}

static bool check_scale(float scale, Error *err) {
    return (isfinite(scale) && scale > 0) ||
           FAIL(err, CODE_INVALID_ARGUMENT, "it has the scale %g, which is not finite and positive",
                scale);
}

bool entry_check_vector(const Entry *entry, const Tensor *tensor, Error *err) {
    Source source = {.reading = READ_FLOATS, .shape = entry->slice.whole, .type = DTYPE_COUNT};
    const bool are_scales = entry->slice.form == VECTOR_SCALES;
    size_t count;
    shape_bytes(&count, &tensor->shape, DTYPE_U8);
    if (are_scales && (count == 1 || count == (size_t)source.shape.sizes[0]))
        source.shape = tensor->shape;
    if (!source_check(&source, &(Encoding){0}, tensor, err))
        return false;
    for (size_t i = 0; are_scales && tensor->data && i < count; i++) {
        float scale;
        convert_floats(&scale, DTYPE_F32, (const char *)tensor->data + i * dtype_size(tensor->type),
                       tensor->type, 1);
        if (!check_scale(scale, err))
            return FAIL_IN(err, "tensor %s", tensor->name);
    }
    return true;
}

// A patch of one row, on the host and in float32. The caller owns it.
static float *fetch_floats(Backend *backend, const Patch *patch, Error *err) {
    const size_t bytes = patch->cols * dtype_size(patch->type);
    char *copy = patch->on_device ? xcalloc(bytes, 1) : NULL;
    float *floats = NULL;
    if (!copy || backend->ops->download(backend, copy, patch->data, bytes, err)) {
        floats = NEW_ARRAY(float, patch->cols);
        convert_floats(floats, DTYPE_F32, copy ? copy : patch->data, patch->type, patch->cols);
    }
    free(copy);
    return floats;
}

// Every rank checks all of them, so that all agree.
static bool store_scales(Backend *backend, const Entry *entry, const Patch *patch, bool is_single,
                         Error *err) {
    float *scales = fetch_floats(backend, patch, err);
    bool ok = scales != NULL;
    for (int i = 0; ok && i < patch->cols; i++)
        ok = check_scale(scales[i], err);
    for (int own = 0; ok && own < entry->slice.rows.count; own++) {
        const int i = is_single ? 0 : entry->slice.rows.first + own - patch->col;
        if (i >= 0 && i < patch->cols)
            ok = backend->ops->upload(backend, (float *)entry->data + own, &scales[i],
                                      sizeof(float), err);
    }
    free(scales);
    return ok;
}

static bool store_vector(Backend *backend, const Entry *entry, const Values *values, Error *err) {
    Patch patch = {0,
                   1,
                   (int)values->first,
                   (int)values->count,
                   values->data,
                   values->type,
                   0,
                   values->on_device};
    const VectorForm form = entry->slice.form;
    if (form == VECTOR_SCALES)
        return store_scales(backend, entry, &patch, values->is_single, err);
    if (!clip(&patch, (Range){0, 1}, entry->slice.rows))
        return true;
    if (patch.on_device && form == VECTOR_PLAIN) {
        const Matrix row = {entry->data, DTYPE_F32, 1, entry->slice.rows.count};
        return backend->ops->write_patch(backend, &row, &patch, err);
    }
    float *floats = fetch_floats(backend, &patch, err);
    for (int i = 0; floats && form == VECTOR_PLUS_ONE && i < patch.cols; i++)
        floats[i] += 1;
    const bool ok = floats && backend->ops->upload(backend, (float *)entry->data + patch.col,
                                                   floats, patch.cols * sizeof *floats, err);
    free(floats);
    return ok;
}

// At most three rectangles: the end of a row, whole rows, and the start of a row.
static bool store_matrix(Backend *backend, const Weight *weight, const Values *values, Error *err) {
    const Matrix matrix = weight_matrix(weight);
    const Range own_rows = {matrix.first_row, weight->rows},
                own_cols = {matrix.first_col, matrix.cols};
    const size_t width = matrix.whole_cols, size = dtype_size(values->type);
    for (size_t done = 0; done < values->count;) {
        const size_t at = values->first + done, left = values->count - done;
        const size_t cols = MIN(width - at % width, left), rows = cols == width ? left / width : 1;
        Patch patch = {
            .row = (int)(at / width),
            .rows = (int)rows,
            .col = (int)(at % width),
            .cols = (int)cols,
            .data = values->data + done * size,
            .type = values->type,
            .stride = values->stride ? values->stride : width * size,
            .on_device = values->on_device,
        };
        if (clip(&patch, own_rows, own_cols) &&
            !backend->ops->write_patch(backend, &matrix, &patch, err))
            return false;
        done += rows * cols;
    }
    return true;
}

bool entry_store(Backend *backend, const Entry *entry, const Values *values, Error *err) {
    if (entry->keeper)
        return entry->keeper->store(backend, entry, values, err);
    if (!entry->intake)
        return store_vector(backend, entry, values, err);
    for (int i = 0; i < entry->intake->count; i++)
        if (!store_matrix(backend, entry->intake->weights[i], values, err))
            return false;
    return true;
}

bool entry_hash(XXH128_hash_t *hash, const Registry *registry, const Entry *entry, Error *err) {
    if (entry->keeper && entry->keeper->hash)
        return entry->keeper->hash(hash, entry, err);
    Backend *backend = registry->backend;
    const Region *region = &registry->regions[entry->kind];
    const char *data = entry->data;
    if (backend->is_host || !region->mapped) {
        *hash = XXH3_128bits(region->mapped ? data : region->copy + (data - region->base),
                             entry->bytes);
        return true;
    }
    const size_t chunk = MIN(8 * MIB, entry->bytes);
    char *host = xcalloc(chunk, 1);
    XXH3_state_t *state = XXH3_createState();
    XXH3_128bits_reset(state);
    bool ok = true;
    for (size_t at = 0; ok && at < entry->bytes; at += chunk) {
        const size_t bytes = MIN(chunk, entry->bytes - at);
        ok = backend->ops->download(backend, host, data + at, bytes, err);
        XXH3_128bits_update(state, host, bytes);
    }
    *hash = XXH3_128bits_digest(state);
    XXH3_freeState(state);
    free(host);
    return ok;
}
