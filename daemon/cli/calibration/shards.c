#include "daemon/cli/calibration/shards.h"

#include <endian.h>

#include "common/checkpoint/checkpoint.h"
#include "common/fp8.h"
#include "common/progress.h"

#define SHARD_BYTES ((size_t)5000000000) // transformers' usual size

void out_tensors_clear(OutTensors *tensors) {
    for (size_t i = 0; i < tensors->count; i++) {
        free(tensors->items[i].name);
        free(tensors->items[i].floats);
    }
    VEC_FREE(tensors);
}

static bool write_rounded(Draft *draft, const OutTensor *tensor, Error *err) {
    const size_t cols = tensor->shape.sizes[1];
    float *values = NEW_ARRAY(float, cols);
    uint8_t *codes = NEW_ARRAY(uint8_t, cols);
    bool ok = true;
    for (int64_t row = 0; ok && row < tensor->shape.sizes[0]; row++) {
        tensor_read_row(values, tensor->source, row);
        const float scale = tensor->floats[row];
        for (size_t col = 0; col < cols; col++)
            codes[col] = online_e4m3(values[col] / scale);
        ok = draft_write(draft, codes, cols, err);
    }
    free(values);
    free(codes);
    return ok;
}

static bool write_tensor(Draft *draft, const OutTensor *tensor, Error *err) {
    if (!tensor->source)
        return draft_write(draft, tensor->floats, tensor->bytes, err);
    const bool ok = tensor->floats ? write_rounded(draft, tensor, err)
                                   : draft_write(draft, tensor->source->data, tensor->bytes, err);
    checkpoint_forget(tensor->source->data, tensor->source->bytes);
    return ok;
}

// The format allows no padding. Each tensor is aligned all the same if those come first whose sizes
// are multiples of 8, then of 4, then of 2.
static int alignment_of(const OutTensor *tensor) {
    return __builtin_ctzll(tensor->bytes | 8);
}

static int by_alignment(const void *left, const void *right) {
    const OutTensor *a = left, *b = right;
    return alignment_of(b) - alignment_of(a) ?: strverscmp(a->name, b->name);
}

static bool write_header(Draft *draft, const OutTensor *tensors, size_t count, Error *err) {
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    json_int_t offset = 0;
    for (const OutTensor *tensor = tensors; tensor < tensors + count; tensor++) {
        json_t *shape = json_array();
        for (int axis = 0; axis < tensor->shape.dimensions; axis++)
            json_array_append_new(shape, json_integer(tensor->shape.sizes[axis]));
        const json_int_t end = offset + (json_int_t)tensor->bytes;
        json_object_set_new(header, tensor->name,
                            json_pack("{ss so s[II]}", "dtype", tensor->type_name, "shape", shape,
                                      "data_offsets", offset, end));
        offset = end;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    const size_t length = strlen(text), padded = ROUND_UP(length, 8);
    const uint64_t size = htole64(padded);
    const bool ok = draft_write(draft, &size, sizeof size, err) &&
                    draft_write(draft, text, length, err) &&
                    draft_write(draft, "        ", padded - length, err);
    free(text);
    json_decref(header);
    return ok;
}

static bool write_shard(Draft *draft, const char *name, const OutTensor *given, size_t count,
                        Progress *progress, Error *err) {
    OutTensor *tensors = xmemdup(given, count * sizeof *given);
    qsort(tensors, count, sizeof *tensors, by_alignment);
    bool ok = draft_begin_file(draft, name, err) && write_header(draft, tensors, count, err);
    for (size_t i = 0; ok && i < count; i++) {
        ok = write_tensor(draft, &tensors[i], err);
        progress_update(progress, progress->done + tensors[i].bytes, progress->total);
    }
    free(tensors);
    return ok && draft_end_file(draft, err);
}

// A shard begins with a tensor that has a source, so scales stay with the weight before them.
static size_t end_of_shard(const OutTensors *tensors, size_t first) {
    const char *chosen = getenv("ROUSE_SHARD_BYTES");
    const size_t limit = chosen ? strtoull(chosen, NULL, 10) : SHARD_BYTES;
    size_t end = first + 1, bytes = tensors->items[first].bytes;
    while (end < tensors->count &&
           (!tensors->items[end].source || bytes + tensors->items[end].bytes <= limit))
        bytes += tensors->items[end++].bytes;
    return end;
}

bool shards_write(Draft *draft, const OutTensors *tensors, Error *err) {
    size_t shards = 0, total = 0;
    for (size_t first = 0; first < tensors->count; first = end_of_shard(tensors, first))
        shards++;
    for (size_t i = 0; i < tensors->count; i++)
        total += tensors->items[i].bytes;

    Progress progress = progress_start("writing", 0, total);
    json_t *files = json_object();
    bool ok = true;
    for (size_t shard = 1, first = 0, end; ok && shard <= shards; shard++, first = end) {
        char *name = shards == 1 ? xstrdup("model.safetensors")
                                 : xprintf("model-%05zu-of-%05zu.safetensors", shard, shards);
        end = end_of_shard(tensors, first);
        ok = write_shard(draft, name, tensors->items + first, end - first, &progress, err);
        for (size_t i = first; i < end; i++)
            json_object_set_new(files, tensors->items[i].name, json_string(name));
        free(name);
    }
    json_t *index =
        json_pack("{s{sI} so}", "metadata", "total_size", (json_int_t)total, "weight_map", files);
    ok = ok && (shards == 1 || draft_add_json(draft, "model.safetensors.index.json", index, err));
    json_decref(index);
    if (ok)
        progress_finish(&progress);
    return ok;
}
