// An attention layer's share of the KV cache: its type, its blocks, and a checkpoint's scales.
#pragma once

#include "worker/layers/parts.h"

typedef struct {
    const Entry *blocks;
    const Entry *key_scales, *value_scales; // or NULL
} KvCache;

// `flag` is --kv-cache-dtype. Only with `follows` does "auto" take what the checkpoint declares.
KvType kv_cache_choose(const char *flag, const QuantConfig *declared, bool follows);

// As the flag spells it; for floats, their type.
const char *kv_cache_name(const Limits *limits);

// Once for a model, before its layers.
void kv_cache_learn_names(Trunk *trunk);
KvCache kv_cache_declare(Trunk *trunk, Place place);

// What keeps a quantized cache accurate for this model, for the log. The caller owns it.
char *kv_cache_describe(const Trunk *trunk);
