#include "worker/weights/folder.h"

#include "common/checkpoint/safetensors.h"
#include "worker/weights/entry_io.h"

#define CHUNK_BYTES (32 * MIB) // of a file that are resident at a time
#define SAMPLE_BYTES ((size_t)4096)

// For two float tensors of one shape.
static bool same_values(const Tensor *a, const Tensor *b, const Reporter *reporter) {
    enum { STRIDE = 1 << 16 };
    const size_t a_size = dtype_size(a->type), b_size = dtype_size(b->type),
                 total = a->bytes / a_size;
    float *values = NEW_ARRAY(float, (size_t)2 * STRIDE);
    bool same = true;
    for (size_t at = 0; same && at < total; at += STRIDE) {
        const size_t count = MIN(STRIDE, total - at);
        const char *a_data = (const char *)a->data + at * a_size,
                   *b_data = (const char *)b->data + at * b_size;
        if (a->type == b->type) {
            same = memcmp(a_data, b_data, count * a_size) == 0;
        } else {
            convert_floats(values, DTYPE_F32, a_data, a->type, count);
            convert_floats(values + STRIDE, DTYPE_F32, b_data, b->type, count);
            for (size_t i = 0; i < count; i++)
                same &= values[i] == values[STRIDE + i];
        }
        checkpoint_forget(a_data, count * a_size);
        checkpoint_forget(b_data, count * b_size);
        reporter->report(reporter->context, 0, a->bytes);
    }
    free(values);
    return same;
}

static const Tensor *find_tensor(const Loader *loader, const Checkpoint *checkpoint,
                                 const char *name) {
    size_t count;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &count);
    for (size_t i = 0; i < count; i++)
        if (strcmp(loader_respell(loader, tensors[i].name).text, name) == 0)
            return &tensors[i];
    return NULL;
}

// The alias, if the checkpoint has its original too.
static const Tensor *find_duplicate(const Loader *loader, const Checkpoint *checkpoint) {
    return loader->alias.name && find_tensor(loader, checkpoint, loader->alias.original)
               ? find_tensor(loader, checkpoint, loader->alias.name)
               : NULL;
}

// A step of training changes values all over a tensor, so a sample of each tells two steps apart.
static uint64_t fingerprint_of(const Tensor *tensors, size_t count, const Reporter *reporter) {
    uint64_t sum = 0;
    for (const Tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        const size_t bytes = MIN(SAMPLE_BYTES, tensor->bytes);
        const char *sample = (const char *)tensor->data + (tensor->bytes - bytes) / 2;
        sum += XXH3_64bits_withSeed(sample, bytes, XXH3_64bits(tensor->name, strlen(tensor->name)));
        checkpoint_forget(sample, bytes);
        reporter->report(reporter->context, 0, 1);
    }
    return sum;
}

static Checkpoint *open_checked(uint64_t *fingerprint, const Loader *loader, const char *dir,
                                Error *err) {
    Checkpoint *checkpoint = checkpoint_open(dir, err);
    if (!checkpoint)
        return NULL;
    size_t count;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &count);
    const Tensor *duplicate = find_duplicate(loader, checkpoint);
    if (loader_check(loader, tensors, count, true, err) &&
        (!duplicate ||
         same_values(duplicate, find_tensor(loader, checkpoint, loader->alias.original),
                     &loader->reporter) ||
         loader_refuse_alias(loader, err))) {
        *fingerprint = fingerprint_of(tensors, count, &loader->reporter);
        return checkpoint;
    }
    checkpoint_close(checkpoint);
    return NULL;
}

bool folder_check(uint64_t *fingerprint, const Loader *loader, const char *dir, Error *err) {
    Checkpoint *checkpoint = open_checked(fingerprint, loader, dir, err);
    const bool ok = checkpoint != NULL;
    checkpoint_close(checkpoint);
    return ok;
}

// A copy with the rows in the model's order. The caller owns it.
static char *undo_interleaving(const Tensor *tensor) {
    const size_t rows = tensor->shape.sizes[0], row_bytes = tensor->bytes / rows;
    const size_t head = tensor->interleaved_heads;
    char *copy = xcalloc(tensor->bytes, 1);
    for (size_t row = 0; row < rows; row++) {
        const size_t place = row - row % head + row % head / 2 + row % 2 * (head / 2);
        memcpy(copy + place * row_bytes, (const char *)tensor->data + row * row_bytes, row_bytes);
    }
    return copy;
}

static bool write_tensors(Loader *loader, const Tensor *tensors, size_t count, Error *err) {
    size_t done = 0, total = 0;
    for (size_t i = 0; i < count; i++)
        total += tensors[i].bytes;
    bool ok = true;
    for (const Tensor *tensor = tensors; ok && tensor < tensors + count; tensor++) {
        const size_t chunk = loader_takes_whole(loader, tensor->name) ? tensor->bytes : CHUNK_BYTES;
        char *copy = tensor->interleaved_heads ? undo_interleaving(tensor) : NULL;
        for (size_t offset = 0; ok && offset < tensor->bytes; offset += chunk) {
            const char *mapped = (const char *)tensor->data + offset;
            const Piece piece = {tensor->name, offset, MIN(chunk, tensor->bytes - offset),
                                 copy ? copy + offset : mapped};
            ok = loader_write(loader, &piece, err);
            checkpoint_forget(mapped, piece.bytes);
            done += piece.bytes;
            loader->reporter.report(loader->reporter.context, done, total);
        }
        free(copy);
    }
    return ok;
}

bool folder_load(uint64_t *fingerprint, Loader *loader, const char *dir, Error *err) {
    Checkpoint *checkpoint = open_checked(fingerprint, loader, dir, err);
    if (!checkpoint)
        return false;
    size_t listed, count = 0;
    const Tensor *all = checkpoint_tensors(checkpoint, &listed);
    const Tensor *duplicate = find_duplicate(loader, checkpoint);
    Tensor *tensors = NEW_ARRAY(Tensor, listed);
    for (size_t i = 0; i < listed; i++)
        if (&all[i] != duplicate)
            tensors[count++] = all[i];

    loader_expect(loader, tensors, count);
    const bool ok =
        write_tensors(loader, tensors, count, err) && checkpoint_check_unchanged(checkpoint, err);
    if (!ok)
        loader_expect(loader, tensors, count);
    free(tensors);
    checkpoint_close(checkpoint);
    return ok;
}
