// Which layers of a 16-bit checkpoint are quantized as they load, and how: vLLM's --quantization
// and --quantization-config. --fake-quant rounds the same layers, and leaves them floats.
#pragma once

#include "common/checkpoint/quantization.h"
#include "kernels/encoding.h"
#include "worker/weights/module.h"

typedef struct Online Online;

// Either string may be empty. `name` may also just repeat what the checkpoint declares.
Online *online_new(const char *name, const char *json, const QuantConfig *declared, Error *err);
void online_free(Online *online);

// `scheme` is "fp8", "nvfp4", or empty for none.
bool online_fake(Online *online, const char *scheme, const QuantConfig *declared, Error *err);

bool online_is_on(const Online *online);
const char *online_flag(const Online *online); // that turned it on

// What becomes of a matrix of floats. All zeros leave it as it is.
typedef struct {
    Encoding encoding;  // that it is quantized to
    CodeKind rounding;  // or else, what it is rounded to; see rounding_store
    const char *remark; // static, or NULL: for people, about one that stays floats
} Treatment;

// The head is quantized only if `targets` names it.
Treatment online_treatment(const Online *online, const Module *module);

// For an expert's matrix, the name of its layer's experts as one module, which is all that vLLM
// and transformers have; else NULL. The caller frees it.
char *module_experts(const char *module);

// Whether a module's name is `pattern`, matches it as a glob, or begins with a match of what
// follows its "re:". A malformed expression matches nothing. The name of a fused layer, such as
// qkv_proj or experts, counts for each of its parts.
bool module_matches(const char *module, const char *pattern);
