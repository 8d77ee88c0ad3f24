// What a checkpoint declares about its quantization. Its tensors decide each layer's format; this
// is only what they cannot say. A method or a transform that Rouse lacks is refused by name.
#pragma once

#include <jansson.h>

#include "common/status.h"

typedef enum {
    METHOD_NONE, // also of a GGUF file, whose tensors describe themselves
    METHOD_COMPRESSED_TENSORS,
    METHOD_FP8,
    METHOD_MODELOPT,
    METHOD_GPTQ,
    METHOD_AWQ,
    METHOD_COUNT,
} QuantMethod;

enum { MAX_GROUP_SIZES = 8 };

typedef struct {
    QuantMethod method;
    bool has_weights;     // quantized ones; some declare only the scales of a KV cache
    int zero_offset;      // what GPTQ's stored zeros lack: 1 in version 1
    bool symmetric;       // GPTQ's zeros are said to lie in the middle
    bool fp8_activations; // layers with FP8 weights expect them
    // Rows or columns that share a scale. A tensor's shape may fit several, if the last is short.
    int group_sizes[MAX_GROUP_SIZES];
    json_t *declaration; // owned; NULL for METHOD_NONE
} QuantConfig;

// `declared` is config.json's quantization_config, or NULL. Without one, it tries the files that
// older tools wrote beside that.
bool quant_config_load(QuantConfig *config, json_t *declared, const char *dir, Error *err);
void quant_config_clear(QuantConfig *config);

// As in quant_method, or "none".
const char *quant_method_name(QuantMethod method);

// Also takes the names that vLLM has for its kernels, such as "awq_marlin". METHOD_NONE if unknown.
QuantMethod quant_method_parse(const char *name);
