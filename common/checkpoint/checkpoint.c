#include <sys/mman.h>
#include <unistd.h>

#include "common/checkpoint/checkpoint_parts.h"
#include "common/checkpoint/gguf_model.h"
#include "common/checkpoint/gguf_names.h"
#include "common/checkpoint/safetensors.h"

static bool add_tensor(Checkpoint *checkpoint, Tensor tensor, const char *name, Error *err) {
    if (json_object_get(checkpoint->by_name, name))
        return FAIL(err, CODE_DATA_LOSS, "two of its tensors stand for %s", name);
    json_object_set_new_nocheck(checkpoint->by_name, name,
                                json_integer((json_int_t)checkpoint->tensors.count));
    tensor.name = json_object_iter_key(json_object_iter_at(checkpoint->by_name, name));
    VEC_PUSH(&checkpoint->tensors, tensor);
    return true;
}

static bool add_experts(Checkpoint *checkpoint, const Tensor *stack, const GgufLayout *layout,
                        Error *err) {
    if (stack->shape.dimensions != 3 || stack->shape.sizes[0] != layout->experts)
        return FAIL(err, CODE_DATA_LOSS, "tensor %s of shape %s is not the matrices of %d experts",
                    stack->name, shape_text(&stack->shape).text, layout->experts);
    Tensor tensor = *stack;
    tensor.shape = (Shape){2, {stack->shape.sizes[1], stack->shape.sizes[2]}};
    tensor.bytes /= layout->experts;
    for (int expert = 0; expert < layout->experts; expert++) {
        const GgufRole role = gguf_role_of(layout, stack->name, expert);
        tensor.data = (const char *)stack->data + expert * tensor.bytes;
        if (!add_tensor(checkpoint, tensor, role.name.text, err))
            return false;
    }
    return true;
}

static bool add_gguf_tensor(Checkpoint *checkpoint, Tensor tensor, const GgufLayout *layout,
                            Error *err) {
    const GgufRole role = gguf_role_of(layout, tensor.name, 0);
    const int head_size = layout->interleaved_heads;
    if (role.is_setting)
        return true;
    if (role.stacked)
        return add_experts(checkpoint, &tensor, layout, err);
    if (role.rotated && head_size > 0) {
        if (head_size % 2 != 0 || tensor.shape.sizes[0] % head_size != 0)
            return FAIL(err, CODE_DATA_LOSS, "tensor %s of shape %s is not made of heads of %d",
                        tensor.name, shape_text(&tensor.shape).text, head_size);
        tensor.interleaved_heads = head_size;
    }
    return add_tensor(checkpoint, tensor, role.name.text, err);
}

static bool read_gguf(Checkpoint *checkpoint, const char *file, Error *err) {
    // Once for all parts: a trainer may move a link such as "latest" at any time.
    char *pinned = gguf_pin_folder(file);
    const Gguf *gguf = checkpoint->gguf = gguf_open(pinned, err);
    free(pinned);
    if (!gguf)
        return false;
    GgufLayout layout;
    bool ok = gguf_layout(&layout, gguf, err);
    for (size_t i = 0; ok && i < gguf->tensors.count; i++)
        ok = add_gguf_tensor(checkpoint, gguf->tensors.items[i], &layout, err);
    return ok || FAIL_IN(err, "%s", file);
}

Checkpoint *checkpoint_open(const char *path, Error *err) {
    char *file;
    if (!gguf_find(&file, path, err))
        return NULL;
    Checkpoint *checkpoint = NEW(Checkpoint);
    checkpoint->by_name = json_object();
    const bool ok =
        file ? read_gguf(checkpoint, file, err) : safetensors_read(checkpoint, path, err);
    free(file);
    if (ok)
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

void checkpoint_close(Checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->shards.count; i++) {
        mapped_file_close(checkpoint->shards.items[i].file);
        json_decref(checkpoint->shards.items[i].header);
    }
    VEC_FREE(&checkpoint->shards);
    gguf_close(checkpoint->gguf);
    VEC_FREE(&checkpoint->tensors);
    json_decref(checkpoint->by_name);
    free(checkpoint);
}

const Tensor *checkpoint_tensors(const Checkpoint *checkpoint, size_t *count) {
    *count = checkpoint->tensors.count;
    return checkpoint->tensors.items;
}

const Tensor *checkpoint_find(const Checkpoint *checkpoint, const char *name) {
    const json_t *index = json_object_get(checkpoint->by_name, name);
    return index ? &checkpoint->tensors.items[json_integer_value(index)] : NULL;
}

bool checkpoint_check_unchanged(const Checkpoint *checkpoint, Error *err) {
    for (size_t i = 0; i < checkpoint->shards.count; i++)
        if (!mapped_file_check(checkpoint->shards.items[i].file, err))
            return false;
    return !checkpoint->gguf || gguf_check_unchanged(checkpoint->gguf, err);
}

void checkpoint_forget(const void *data, size_t bytes) {
    const size_t before = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)data - before, before + bytes, MADV_DONTNEED);
}
