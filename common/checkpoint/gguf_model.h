// A GGUF model in Hugging Face's terms: its config.json, and the names of its tensors.
#pragma once

#include "common/checkpoint/gguf.h"

// A setting that would change the model's output, and that Rouse lacks, is refused by its key. The
// caller owns the result.
json_t *gguf_model_config(const Gguf *gguf, Error *err);

// How the converter laid the model's tensors out.
typedef struct {
    const char *architecture; // static
    int interleaved_heads;    // the size of the heads whose query and key rows it interleaved, or 0
    int experts;              // in each layer, or 0
} GgufLayout;

bool gguf_layout(GgufLayout *layout, const Gguf *gguf, Error *err);

// What becomes of one of the file's tensors.
typedef struct {
    TensorName name; // GGUF's own, if Hugging Face has none for it
    bool rotated;    // it makes queries or keys
    bool stacked;    // it holds a matrix for each expert, and `name` is that of one
    bool is_setting; // it is a part of the config, and no weight
} GgufRole;

GgufRole gguf_role_of(const GgufLayout *layout, const char *name, int expert);
