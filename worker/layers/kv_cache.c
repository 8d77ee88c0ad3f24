#include "worker/layers/kv_cache.h"

#include <strings.h>

static const char *const type_names[KV_TYPES] = {"none", "fp8_e4m3", "fp8_e5m2", "int8", "nvfp4"};

// ModelOpt has a word, and compressed-tensors an object. Floats are right for any other scheme.
static KvType declared_type(const json_t *declaration) {
    const json_t *scheme = json_object_get(declaration, "kv_cache_scheme");
    if (!scheme || json_is_null(scheme))
        scheme = json_object_get(declaration, "kv_cache_quant_algo");
    const char *word = json_string_value(scheme);
    if (word)
        return strcasecmp(word, "FP8") == 0     ? KV_E4M3
               : strcasecmp(word, "NVFP4") == 0 ? KV_NVFP4
                                                : KV_FLOATS;
    const char *type = json_string_value(json_object_get(scheme, "type"));
    const bool is_float = type && strcmp(type, "float") == 0;
    const json_int_t bits = json_integer_value(json_object_get(scheme, "num_bits"));
    return bits == 8               ? (is_float ? KV_E4M3 : KV_INT8)
           : bits == 4 && is_float ? KV_NVFP4
                                   : KV_FLOATS;
}

KvType kv_cache_choose(const char *flag, const QuantConfig *declared, bool follows) {
    if (!*flag || strcmp(flag, "auto") == 0)
        return follows ? declared_type(declared->declaration) : KV_FLOATS;
    for (KvType type = 0; type < KV_TYPES; type++)
        if (strcmp(flag, type_names[type]) == 0)
            return type;
    return strcmp(flag, "fp8") == 0 ? KV_E4M3 : KV_FLOATS;
}

const char *kv_cache_name(const Limits *limits) {
    return limits->kv_type == KV_FLOATS ? dtype_name(limits->type) : type_names[limits->kv_type];
}

// The entries have the last of each.
enum { SPELLINGS = 4 };
static const char *const spellings[2][SPELLINGS + 1] = {
    {".k_proj.k_scale", ".qkv_proj.k_scale", ".k_proj.output_scale", ".k_scale"},
    {".v_proj.v_scale", ".qkv_proj.v_scale", ".v_proj.output_scale", ".v_scale"},
};

void kv_cache_learn_names(Trunk *trunk) {
    for (int side = 0; side < 2; side++)
        names_choose(&trunk->registry->names, NULL, spellings[side],
                     spellings[side][SPELLINGS - 1]);
}

static bool checkpoint_has(const Trunk *trunk, Place place, const char *ending) {
    const Checkpoint *checkpoint = trunk->survey->checkpoint;
    return checkpoint && checkpoint_find(checkpoint, module_in(trunk, place, "%s", ending).text);
}

static const Entry *declare_scales(Trunk *trunk, Place place, const char *const *endings) {
    bool present = checkpoint_has(trunk, place, ".kv_scale");
    for (int i = 0; i < SPELLINGS; i++)
        present |= checkpoint_has(trunk, place, endings[i]);
    trunk->has_kv_scales |= present;
    if (trunk->limits->kv_type == KV_FLOATS && !(trunk->fakes_kv && present))
        return NULL;
    const Range own = trunk->shard->kv_heads;
    Entry *entry = registry_add(trunk->registry, CLASS_SCALE, own.count * sizeof(float), "%s",
                                module_in(trunk, place, "%s", endings[SPELLINGS - 1]).text);
    entry->slice = (Slice){{3, {trunk->config->kv_heads, 1, 1}}, own, VECTOR_SCALES};
    registry_set_valid(trunk->registry, entry, true);
    return entry;
}

KvCache kv_cache_declare(Trunk *trunk, Place place) {
    const Backend *backend = trunk->registry->backend;
    Entry *blocks =
        registry_add(trunk->registry, CLASS_CACHE, 0, "%skv_cache.%d", trunk->root, place.layer);
    blocks->block_bytes = backend->ops->kv_block_bytes(backend);

    const Entry *keys = declare_scales(trunk, place, spellings[0]);
    const Entry *values = declare_scales(trunk, place, spellings[1]);
    if (keys && values) { // old checkpoints have one scale for both
        Bundle *both =
            names_add_bundle(&trunk->registry->names, module_in(trunk, place, ".kv_scale").text,
                             (Shape){0}, (Shape){0});
        both->repeats = true;
        VEC_PUSH(&both->parts, keys->name);
        VEC_PUSH(&both->parts, values->name);
    }
    return (KvCache){blocks, keys, values};
}

char *kv_cache_describe(const Trunk *trunk) {
    bool has_bias = false, has_norms = false;
    for (const Entry *entry = trunk->registry->entries; entry; entry = entry->hh.next) {
        has_bias |= strstr(entry->name, ".k_proj.bias") != NULL;
        has_norms |= strstr(entry->name, ".k_norm.") != NULL;
    }
    const bool calibrated = trunk->has_kv_scales && trunk->limits->kv_type != KV_INT8;
    return xprintf("%s, with a scale for each token and head%s; keys are stored %smixed across "
                   "channels",
                   kv_cache_name(trunk->limits),
                   calibrated ? " that starts from the checkpoint's" : "",
                   has_norms  ? "with their norm's outliers evened out, and "
                   : has_bias ? "without their bias, and "
                              : "");
}
