#include "common/checkpoint/quantization.h"

#include <strings.h>
#include <sys/stat.h>

#include "common/checkpoint/fields.h"
#include "common/json.h"
#include "common/number.h"

static const char *const method_names[METHOD_COUNT] = {
    "none", "compressed-tensors", "fp8", "modelopt", "gptq", "awq"};

const char *quant_method_name(QuantMethod method) {
    return method_names[method];
}

// `words` ends with NULL.
static bool is_one_of(const char *text, const char *const *words) {
    while (*words && strcasecmp(text, *words) != 0)
        words++;
    return *words != NULL;
}

#define IS_ONE_OF(text, ...) is_one_of(text, (const char *const[]){__VA_ARGS__, NULL})

QuantMethod quant_method_parse(const char *name) {
    for (QuantMethod method = 0; method < METHOD_COUNT; method++)
        if (strcasecmp(name, method_names[method]) == 0)
            return method;
    return IS_ONE_OF(name, "compressed_tensors")               ? METHOD_COMPRESSED_TENSORS
           : IS_ONE_OF(name, "modelopt_fp4", "modelopt_mixed") ? METHOD_MODELOPT
           : IS_ONE_OF(name, "gptq_marlin")                    ? METHOD_GPTQ
           : IS_ONE_OF(name, "awq_marlin")                     ? METHOD_AWQ
                                                               : METHOD_NONE;
}

static void add_group_size(QuantConfig *config, long size) {
    for (int i = 0; size > 0 && size < INT_MAX && i < MAX_GROUP_SIZES; i++) {
        if (config->group_sizes[i] == 0 || config->group_sizes[i] == size) {
            config->group_sizes[i] = (int)size;
            return;
        }
    }
}

// Each method nests them in its own way. A block is [128, 128] or "128x128".
static void find_group_sizes(QuantConfig *config, json_t *object) { // NOLINT(misc-no-recursion)
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        find_group_sizes(config, value);
        if (!IS_ONE_OF(key, "group_size", "q_group_size", "weight_block_size", "block_structure"))
            continue;
        add_group_size(config, json_integer_value(value));
        for (size_t i = 0; i < json_array_size(value); i++)
            add_group_size(config, json_integer_value(json_array_get(value, i)));
        for (char *text = (char *)json_string_value(value); text && *text; text += *text != '\0')
            add_group_size(config, strtol(text, &text, 10));
    }
}

static void check_compression(Fields *fields) {
    const char *format = fields_string(fields, "format", "dense");
    if (!IS_ONE_OF(format, "dense", "float-quantized", "int-quantized", "naive-quantized",
                   "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized",
                   "mixed-precision"))
        FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "the format %.80s is not supported", format);
}

static void read_compressed_tensors(QuantConfig *config, Fields *fields) {
    if (json_object_size(json_object_get(fields_get(fields, "transform_config"), "config_groups")))
        FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "transform_config (rotations) is not supported");
    const char *sparsity =
        json_string_value(json_object_get(fields_get(fields, "sparsity_config"), "format"));
    if (sparsity && strcmp(sparsity, "dense") != 0)
        FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "sparsity_config (%.80s) is not supported",
                    sparsity);

    check_compression(fields);
    config->has_weights = false;
    const char *name;
    json_t *group;
    json_object_foreach (fields_get(fields, "config_groups"), name, group) {
        Fields scheme = {json_is_object(group) ? group : NULL, fields->err, fields->ok};
        check_compression(&scheme);
        Fields weights = {fields_get(&scheme, "weights"), fields->err, scheme.ok};
        config->has_weights |= weights.object || json_is_array(group); // the targets of a preset
        if (strcmp(fields_string(&weights, "type", "int"), "float") == 0 &&
            fields_int(&weights, "num_bits", 8, 1, 32) == 8)
            config->fp8_activations &= fields_get(&scheme, "input_activations") != NULL;
        fields->ok = weights.ok;
    }
}

static void read_algorithm(QuantConfig *config, Fields *fields) {
    const char *algorithm = fields_string(fields, "quant_algo", NULL);
    if (!algorithm)
        return;
    if (!IS_ONE_OF(algorithm, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4",
                   "W4A16_NVFP4", "MIXED_PRECISION"))
        FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "quant_algo %.80s is not supported", algorithm);
    config->has_weights = true;
    config->fp8_activations &= !IS_ONE_OF(algorithm, "FP8_PB_WO");
}

static void read_modelopt(QuantConfig *config, Fields *fields) {
    config->has_weights = false;
    read_algorithm(config, fields);
    const char *name;
    json_t *layer;
    json_object_foreach (fields_get(fields, "quantized_layers"), name, layer) {
        Fields own = {json_is_object(layer) ? layer : NULL, fields->err, true};
        if (fields->ok)
            read_algorithm(config, &own);
        if (!own.ok)
            fields->ok = FAIL_IN(fields->err, "%.200s", name);
    }
}

static void read_gptq(QuantConfig *config, Fields *fields) {
    const char *format =
        fields_string(fields, "checkpoint_format", fields_string(fields, "format", "gptq"));
    if (fields_bool(fields, "is_marlin_format", false))
        format = "marlin";
    if (!IS_ONE_OF(format, "gptq", "gptq_v2"))
        FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "checkpoint_format %.80s is not supported", format);
    if (fields_get(fields, "rotation") || fields_get(fields, "adapter"))
        FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "a rotation or an adapter is not supported");
    config->zero_offset = IS_ONE_OF(format, "gptq");
    config->symmetric = fields_bool(fields, "sym", true);
}

static void read_awq(Fields *fields) {
    const char *version = fields_string(fields, "version", fields_string(fields, "format", "gemm"));
    if (!IS_ONE_OF(version, "gemm"))
        FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "AWQ's version %.80s is not supported, only gemm",
                    version);
    const int bits = fields_int(fields, "bits", fields_int(fields, "w_bit", 4, 1, 32), 1, 32);
    if (bits != 4)
        FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "AWQ with %d bits is not supported, only with 4",
                    bits);
}

// Files of their own may leave the method out.
static const char *implied_method(const Fields *fields) {
    return fields_get(fields, "quant_algo") || fields_get(fields, "kv_cache_quant_algo")
               ? "modelopt"
           : fields_get(fields, "w_bit") || fields_get(fields, "zero_point") ? "awq"
           : fields_get(fields, "desc_act") || fields_get(fields, "sym")     ? "gptq"
                                                                             : "";
}

static bool read_declaration(QuantConfig *config, json_t *declared, Error *err) {
    json_t *inner = json_object_get(declared, "quantization"); // ModelOpt's
    Fields fields = {json_is_object(inner) ? inner : declared, err, true};
    const char *method = fields_string(&fields, "quant_method", implied_method(&fields));
    config->method = quant_method_parse(method);
    config->has_weights = config->fp8_activations = true;
    if (config->method == METHOD_COMPRESSED_TENSORS)
        read_compressed_tensors(config, &fields);
    else if (config->method == METHOD_MODELOPT)
        read_modelopt(config, &fields);
    else if (config->method == METHOD_GPTQ)
        read_gptq(config, &fields);
    else if (config->method == METHOD_AWQ)
        read_awq(&fields);
    else if (config->method == METHOD_NONE)
        FIELDS_FAIL(&fields, CODE_UNIMPLEMENTED,
                    "quant_method \"%.80s\" is not supported (compressed-tensors, fp8, modelopt, "
                    "gptq, awq)",
                    method);
    find_group_sizes(config, fields.object);
    add_group_size(config, 128);
    config->declaration = fields.ok ? json_incref(fields.object) : NULL;
    return fields.ok;
}

bool quant_config_load(QuantConfig *config, json_t *declared, const char *dir, Error *err) {
    static const char *const files[] = {"hf_quant_config.json", "quantize_config.json",
                                        "quant_config.json"};
    *config = (QuantConfig){0};
    if (declared)
        return read_declaration(config, declared, err) || FAIL_IN(err, "quantization_config");
    struct stat info; // a GGUF file has nothing beside it
    const bool is_folder = stat(dir, &info) == 0 && S_ISDIR(info.st_mode);
    for (size_t i = 0; is_folder && i < COUNT_OF(files); i++) {
        json_t *file = json_read_object(dir, files[i], err);
        if (!file && err->code == CODE_NOT_FOUND)
            continue;
        const bool ok =
            file && (read_declaration(config, file, err) || FAIL_IN(err, "%s", files[i]));
        json_decref(file);
        return ok;
    }
    return true;
}

void quant_config_clear(QuantConfig *config) {
    json_decref(config->declaration);
    config->declaration = NULL;
}
