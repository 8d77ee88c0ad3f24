#include "worker/weights/guess.h"

#include <strings.h>

#include "common/alloc.h"
#include "worker/weights/online.h"

#define SHAPE(rows, cols) ((Shape){2, {rows, cols}})
#define SINGLE ((Shape){0})

static const char *text_of(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static int size_of(const json_t *value, int fallback) {
    const json_int_t size = json_integer_value(value);
    return size > 0 && size < WHOLE_AXIS ? (int)size : fallback;
}

// Lists also have the last parts of names, and compressed-tensors' have classes.
static bool lists(const json_t *patterns, const Module *module) {
    for (size_t i = 0; i < json_array_size(patterns); i++) {
        const char *pattern = json_string_value(json_array_get(patterns, i));
        if (pattern && strcmp(pattern, module->use == USE_TABLE ? "Embedding" : "Linear") == 0)
            return true;
        for (const char *rest = module->name; pattern && rest; rest = strchr(rest, '.'))
            if (module_matches(rest += *rest == '.', pattern))
                return true;
    }
    return false;
}

static void add(Guess *guess, const char *suffix, DType type, Shape shape) {
    guess->tensors[guess->count++] = (Tensor){suffix, dtype_name(type), true, type, shape};
}

// Of one scale for each block of this size.
static Shape blocks_of(const Module *module, int height, int width) {
    return SHAPE(CEIL_DIV(module->rows, height), CEIL_DIV(module->cols, width));
}

static int words_of(int count, int bits) {
    return CEIL_DIV(count * bits, 32);
}

static int bits_of(const json_t *value, int fallback) {
    return MIN(size_of(value, fallback), 32);
}

// A block is [128, 128] or "128x128".
static Shape declared_blocks(const Module *module, const json_t *block) {
    if (!json_is_string(block))
        return blocks_of(module, size_of(json_array_get(block, 0), 128),
                         size_of(json_array_get(block, 1), 128));
    char *rest;
    const long height = strtol(json_string_value(block), &rest, 10);
    const long width = strtol(rest + (*rest != '\0'), NULL, 10);
    return blocks_of(module, (int)MIN(MAX(height, 1), WHOLE_AXIS),
                     (int)MIN(MAX(width, 1), WHOLE_AXIS));
}

// compressed-tensors

// It ranks a module's name above an expression, and that above its class.
static int rank_of(const char *target, const Module *module) {
    if (strcmp(target, module->use == USE_TABLE ? "Embedding" : "Linear") == 0)
        return 1;
    return strcmp(target, module->name) == 0 ? 3 : module_matches(module->name, target) ? 2 : 0;
}

// The config group that quantizes a module's weights, or NULL. `disputed` is set if another group
// has as good a claim.
static const json_t *group_of(json_t *declaration, const Module *module, bool *disputed) {
    const json_t *found = NULL;
    const char *name;
    json_t *group;
    int best = 0;
    json_object_foreach (json_object_get(declaration, "config_groups"), name, group) {
        const bool has_weights = json_is_object(json_object_get(group, "weights"));
        const json_t *targets = json_object_get(group, "targets");
        for (size_t i = 0; has_weights && i < json_array_size(targets); i++) {
            const char *target = json_string_value(json_array_get(targets, i));
            const int rank = target ? rank_of(target, module) : 0;
            if (rank > best) {
                best = rank;
                found = group;
                *disputed = false;
            } else if (rank == best && found && group != found) {
                *disputed = true;
            }
        }
    }
    return found;
}

static Promises promises_of(const json_t *weights) {
    const char *order = text_of(weights, "actorder");
    return (Promises){
        .zeros = json_is_false(json_object_get(weights, "symmetric")),
        .order = json_is_true(json_object_get(weights, "actorder")) ||
                 strcasecmp(order, "group") == 0 || strcasecmp(order, "dynamic") == 0,
    };
}

static Shape compressed_scales(const json_t *weights, const Module *module) {
    const char *strategy = text_of(weights, "strategy");
    const json_t *group = json_object_get(weights, "group_size");
    if (strcmp(strategy, "block") == 0)
        return declared_blocks(module, json_object_get(weights, "block_structure"));
    const bool single = *strategy ? strcmp(strategy, "tensor") == 0 : !json_is_integer(group);
    return blocks_of(module, single ? WHOLE_AXIS : 1, size_of(group, WHOLE_AXIS));
}

static void guess_compressed_fp4(Guess *guess, const json_t *group, const Module *module) {
    const bool is_mx =
        size_of(json_object_get(json_object_get(group, "weights"), "group_size"), 16) == 32;
    add(guess, "weight_packed", DTYPE_U8, blocks_of(module, 1, 2));
    add(guess, "weight_scale", is_mx ? DTYPE_U8 : DTYPE_F8_E4M3,
        blocks_of(module, 1, is_mx ? 32 : 16));
    if (!is_mx)
        add(guess, "weight_global_scale", DTYPE_F32, SINGLE);
    if (!is_mx && json_is_object(json_object_get(group, "input_activations")))
        add(guess, "input_global_scale", DTYPE_F32, SINGLE);
}

static void guess_compressed(Guess *guess, json_t *declaration, const Module *module, DType type) {
    bool disputed;
    const json_t *group = group_of(declaration, module, &disputed);
    if (!group)
        return;
    const json_t *weights = json_object_get(group, "weights");
    const json_t *inputs = json_object_get(group, "input_activations");
    const bool is_float = strcmp(text_of(weights, "type"), "float") == 0;
    const int bits = bits_of(json_object_get(weights, "num_bits"), 8);
    if (is_float && bits == 4) {
        guess_compressed_fp4(guess, group, module);
        return;
    }
    const char *format = text_of(*text_of(group, "format") ? group : declaration, "format");
    const bool packed = strstr(format, "quantized") ? strcmp(format, "pack-quantized") == 0
                                                    : !is_float && !json_is_object(inputs);
    const Promises promises = promises_of(weights);
    const Shape scales = compressed_scales(weights, module);
    add(guess, "weight_scale", type, scales);
    if (packed) {
        add(guess, "weight_packed", DTYPE_I32, SHAPE(module->rows, words_of(module->cols, bits)));
        add(guess, "weight_shape", DTYPE_I64, (Shape){1, {2}});
    } else {
        add(guess, "weight", is_float ? DTYPE_F8_E4M3 : DTYPE_I8, blocks_of(module, 1, 1));
    }
    if (promises.zeros)
        add(guess, "weight_zero_point", packed ? DTYPE_I32 : DTYPE_I8,
            packed ? SHAPE(words_of(module->rows, bits), scales.sizes[1]) : scales);
    if (promises.order)
        add(guess, "weight_g_idx", DTYPE_I32, (Shape){1, {module->cols}});
    if (!packed && json_is_object(inputs) && !json_is_true(json_object_get(inputs, "dynamic"))) {
        add(guess, "input_scale", type, SINGLE);
        if (promises_of(inputs).zeros)
            add(guess, "input_zero_point", DTYPE_I8, SINGLE);
    }
}

// FP8 and ModelOpt

static void guess_fp8(Guess *guess, const json_t *declaration, const Module *module) {
    const json_t *block = json_object_get(declaration, "weight_block_size");
    add(guess, "weight", DTYPE_F8_E4M3, blocks_of(module, 1, 1));
    if (json_is_array(block))
        add(guess, "weight_scale_inv", DTYPE_F32, declared_blocks(module, block));
    else
        add(guess, "weight_scale", DTYPE_F32, SINGLE);
    if (strcmp(text_of(declaration, "activation_scheme"), "static") == 0)
        add(guess, "input_scale", DTYPE_F32, SINGLE);
}

static const json_t *layer_of(const json_t *layers, const Module *module) {
    char *experts = module_experts(module->name);
    const json_t *all = experts ? json_object_get(layers, experts) : NULL;
    free(experts);
    return all ? all : json_object_get(layers, module->name);
}

static void guess_modelopt(Guess *guess, const json_t *declaration, const Module *module) {
    const json_t *layers = json_object_get(declaration, "quantized_layers");
    const char *algorithm = text_of(layers ? layer_of(layers, module) : declaration, "quant_algo");
    if (!*algorithm || (module->use == USE_HEAD && !layers))
        return;
    if (strcasestr(algorithm, "NVFP4")) {
        add(guess, "weight", DTYPE_U8, blocks_of(module, 1, 2));
        add(guess, "weight_scale", DTYPE_F8_E4M3, blocks_of(module, 1, 16));
        add(guess, "weight_scale_2", DTYPE_F32, SINGLE);
    } else {
        const Shape blocks = blocks_of(module, 128, 128);
        add(guess, "weight", DTYPE_F8_E4M3, blocks_of(module, 1, 1));
        add(guess, "weight_scale", DTYPE_F32,
            strcasestr(algorithm, "PB") ? (Shape){4, {blocks.sizes[0], 1, blocks.sizes[1], 1}}
            : strcasestr(algorithm, "CHANNEL") ? (Shape){1, {module->rows}}
                                               : SINGLE);
    }
    if (strcasecmp(algorithm, "FP8") == 0 || strcasecmp(algorithm, "NVFP4") == 0)
        add(guess, "input_scale", DTYPE_F32, SINGLE);
}

// GPTQ and AWQ

// GPTQ's `dynamic` overrides settings by expressions, of which the first that matches counts. One
// that begins with "-:" leaves the module as it is.
typedef struct {
    const json_t *declaration, *overrides;
    bool skipped;
} Settings;

static Settings settings_of(json_t *declaration, const Module *module) {
    const char *rule;
    json_t *overrides;
    json_object_foreach (json_object_get(declaration, "dynamic"), rule, overrides) {
        const bool has_sign = (*rule == '+' || *rule == '-') && rule[1] == ':';
        char *pattern = xprintf("re:%s", has_sign ? rule + 2 : rule);
        const bool matches = module_matches(module->name, pattern);
        free(pattern);
        if (matches)
            return (Settings){declaration, overrides, has_sign && *rule == '-'};
    }
    return (Settings){declaration};
}

static const json_t *setting(const Settings *settings, const char *key) {
    const json_t *own = json_object_get(settings->overrides, key);
    return own ? own : json_object_get(settings->declaration, key);
}

static void guess_words(Guess *guess, const QuantConfig *declared, const Module *module) {
    const Settings settings = settings_of(declared->declaration, module);
    if (settings.skipped)
        return;
    const int bits = bits_of(setting(&settings, "bits"), 4), rows = module->rows;
    const int size = size_of(setting(&settings, "group_size"),
                             size_of(setting(&settings, "q_group_size"), WHOLE_AXIS));
    const int groups = CEIL_DIV(module->cols, size);
    add(guess, "scales", DTYPE_F16, SHAPE(groups, rows));
    add(guess, "qzeros", DTYPE_I32, SHAPE(groups, words_of(rows, bits)));
    if (declared->method == METHOD_AWQ) {
        add(guess, "qweight", DTYPE_I32, SHAPE(module->cols, words_of(rows, bits)));
    } else {
        add(guess, "qweight", DTYPE_I32, SHAPE(words_of(module->cols, bits), rows));
        add(guess, "g_idx", DTYPE_I32, (Shape){1, {module->cols}});
    }
}

static bool is_skipped(const json_t *declaration, const Module *module) {
    static const char *const skips[] = {"ignore", "ignored_layers", "modules_to_not_convert",
                                        "exclude_modules"};
    for (size_t i = 0; i < COUNT_OF(skips); i++)
        if (lists(json_object_get(declaration, skips[i]), module))
            return true;
    return false;
}

Guess guess_tensors(const QuantConfig *declared, const Module *module, DType type) {
    json_t *declaration = declared->declaration;
    const QuantMethod method = declared->method;
    const bool wanted =
        module->use == USE_LINEAR ||
        (module->use == USE_HEAD && json_is_true(json_object_get(declaration, "lm_head")));
    Guess guess = {0};
    if (!declared->has_weights || is_skipped(declaration, module))
        return guess;
    if (method == METHOD_COMPRESSED_TENSORS)
        guess_compressed(&guess, declaration, module, type);
    else if (method == METHOD_MODELOPT && module->use != USE_TABLE)
        guess_modelopt(&guess, declaration, module);
    else if (method == METHOD_FP8 && wanted)
        guess_fp8(&guess, declaration, module);
    else if (wanted)
        guess_words(&guess, declared, module);
    return guess;
}

Promises guess_promises(const QuantConfig *declared, const Module *module) {
    if (declared->method == METHOD_GPTQ) {
        const Settings settings = settings_of(declared->declaration, module);
        return (Promises){json_is_false(setting(&settings, "sym")),
                          json_is_true(setting(&settings, "desc_act"))};
    }
    bool disputed = false;
    const json_t *group = group_of(declared->declaration, module, &disputed);
    return declared->method != METHOD_COMPRESSED_TENSORS || disputed
               ? (Promises){0}
               : promises_of(json_object_get(group, "weights"));
}
