#include "worker/weights/weight.h"

static size_t plane_bytes(const Backend *backend, const Matrix *matrix, Plane plane) {
    if (matrix->encoding.codes == CODES_NONE)
        return backend->ops->matrix_bytes(backend, matrix->type, matrix->rows, matrix->cols);
    return plane == PLANE_GROUPS        ? matrix->cols * sizeof(int32_t)
           : plane == PLANE_INPUT_SCALE ? sizeof(float)
                                        : backend->ops->plane_bytes(backend, matrix, plane);
}

static Entry *take_tensor(Registry *registry, const Weight *weight, const Source *source) {
    char *name = xprintf("%s.%s", weight->module, source->suffix);
    Entry *entry = registry_find(registry, name);
    if (!entry) {
        // One that fills nothing is an empty entry that is never missing.
        const EntryClass kind = !source_fills(source) ? CLASS_DERIVED
                                : source->is_scale    ? CLASS_SCALE
                                                      : CLASS_WEIGHT;
        entry = registry_add(registry, kind, 0, "%s", name);
        entry->slice.whole = source->shape;
        entry->intake = NEW(Intake);
        entry->intake->source = source;
    }
    free(name);
    entry->intake->weights[entry->intake->count++] = weight;
    return entry;
}

static void place_planes(Weight *weight, Entry *entry, const Source *source,
                         const Backend *backend) {
    const bool all = source->reading == READ_ONLINE || source->reading == READ_BLOCKS;
    for (Plane plane = 0; source_fills(source) && plane < PLANE_COUNT; plane++) {
        if (all ? !encoding_has(&weight->format.encoding, plane) : plane != source->plane)
            continue;
        weight->planes[plane].entry = entry;
        weight->planes[plane].offset = ROUND_UP(entry->bytes, ENTRY_ALIGNMENT);
        entry->bytes = weight->planes[plane].offset + plane_bytes(backend, &weight->matrix, plane);
    }
}

static bool admit(Backend *backend, const Matrix *matrix, int leaf, Error *err) {
    // A rank may hold nothing of an expert.
    if (matrix->encoding.codes == CODES_NONE || matrix->rows == 0 || matrix->cols == 0)
        return true;
    return backend->ops->admit
               ? backend->ops->admit(backend, matrix, leaf, err)
               : FAIL(err, CODE_UNIMPLEMENTED, "this device has no kernels for quantized weights");
}

Weight *weight_new(Registry *registry, const Module *module, const Format *format, Share share,
                   Error *err) {
    const Matrix matrix = {
        .type = format->type,
        .rows = share.stored_rows,
        .cols = share.cols.count,
        .encoding = format->encoding,
        .first_row = share.rows.first,
        .first_col = share.cols.first,
        .whole_cols = module->cols,
    };
    if (!admit(registry->backend, &matrix, share.leaf, err)) {
        error_prefix(err, "%s (%s)", module->name, format->name);
        return NULL;
    }
    Weight *weight = NEW(Weight);
    *weight = (Weight){xstrdup(module->name), *format, matrix, share.rows.count, share.leaf};
    for (int i = 0; i < format->source_count; i++) {
        const Source *source = &weight->format.sources[i];
        place_planes(weight, take_tensor(registry, weight, source), source, registry->backend);
    }
    return weight;
}

bool weight_admit(const Weight *weight, Backend *backend, Error *err) {
    return admit(backend, &weight->matrix, weight->leaf, err) || FAIL_IN(err, "%s", weight->module);
}

void weight_free(Weight *weight) {
    free(weight->module);
    free(weight);
}
