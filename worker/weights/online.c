#include "worker/weights/online.h"

#include <fnmatch.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "common/alloc.h"
#include "common/checkpoint/fields.h"

typedef struct {
    const char *names[3]; // of --quantization, and of a `weight` in its config
    CodeKind codes;
    int block_rows, group;
    int width_unit;     // a layer fits if its inputs are a multiple of this
    const char *remark; // of one that is faked
} Scheme;

static const Scheme schemes[] = {
    {{"fp8_per_tensor", "fp8_per_tensor_static", "fp8"}, CODES_E4M3, WHOLE_AXIS, WHOLE_AXIS, 16},
    {{"fp8_per_channel", "fp8_per_channel_static"}, CODES_E4M3, 1, WHOLE_AXIS, 16},
    {{"fp8_per_block", "fp8_per_block_static"}, CODES_E4M3, 128, 128, 128},
    {{"int8_per_channel_weight_only", "int8_per_channel_static"}, CODES_INTEGER, 1, WHOLE_AXIS, 1},
    {{"mxfp4"}, CODES_E2M1, 1, 32, 32},
};

static const Scheme fakes[] = {
    {{"fp8"}, CODES_E4M3, .width_unit = 16, .remark = "rounded as FP8"},
    {{"nvfp4"}, CODES_E2M1, .width_unit = 16, .remark = "rounded as NVFP4"},
};

typedef struct {
    const char *pattern;  // of a target
    const Scheme *scheme; // or NULL
    bool full_activations;
} Rule;

struct Online {
    json_t *config; // owns the patterns
    Rule linear, moe;
    bool is_fake;
    VEC(Rule) targets;
};

static pcre2_code *compile(const char *pattern) {
    int fault;
    size_t offset;
    return pcre2_compile((PCRE2_SPTR)pattern + strlen("re:"), PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                         &fault, &offset, NULL);
}

static bool is_expression(const char *pattern) {
    return strncmp(pattern, "re:", strlen("re:")) == 0;
}

static bool name_matches(const char *module, const char *pattern) {
    if (!is_expression(pattern))
        return fnmatch(pattern, module, 0) == 0;
    pcre2_code *code = compile(pattern);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    const bool found = code && pcre2_match(code, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0,
                                           match, NULL) >= 0;
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return found;
}

char *module_experts(const char *module) {
    const char *place = strstr(module, ".experts.");
    return place ? xprintf("%.*s.experts", (int)(place - module), module) : NULL;
}

// The name that vLLM gives the module and its neighbours together, if `pattern` spells that out.
static char *fused_name(const char *module, const char *pattern) {
    static const char *const parts[][2] = {{".q_proj", "qkv_proj"},
                                           {".k_proj", "qkv_proj"},
                                           {".v_proj", "qkv_proj"},
                                           {".gate_proj", "gate_up_proj"},
                                           {".up_proj", "gate_up_proj"}};
    const char *last = strrchr(module, '.');
    for (size_t i = 0; last && i < COUNT_OF(parts); i++)
        if (strcmp(last, parts[i][0]) == 0 && strstr(pattern, parts[i][1]))
            return xprintf("%.*s.%s", (int)(last - module), module, parts[i][1]);
    return strstr(pattern, "experts") ? module_experts(module) : NULL;
}

bool module_matches(const char *module, const char *pattern) {
    char *fused = fused_name(module, pattern);
    const bool found = name_matches(module, pattern) || (fused && name_matches(fused, pattern));
    free(fused);
    return found;
}

static void check_pattern(Fields *fields, const char *pattern) {
    if (!pattern) {
        FIELDS_FAIL(fields, CODE_INVALID_ARGUMENT, "ignore must be a list of strings");
    } else if (is_expression(pattern)) {
        pcre2_code *code = compile(pattern);
        if (!code)
            FIELDS_FAIL(fields, CODE_INVALID_ARGUMENT, "%.200s is no regular expression", pattern);
        pcre2_code_free(code);
    }
}

static const Scheme *find_scheme(Fields *fields, const char *name) {
    for (const Scheme *scheme = schemes; scheme < schemes + COUNT_OF(schemes); scheme++)
        for (size_t i = 0; i < COUNT_OF(scheme->names) && scheme->names[i]; i++)
            if (strcmp(name, scheme->names[i]) == 0)
                return scheme;
    FIELDS_FAIL(fields, CODE_UNIMPLEMENTED,
                "%.80s is not supported; a 16-bit checkpoint can take fp8, fp8_per_tensor, "
                "fp8_per_channel, fp8_per_block, int8_per_channel_weight_only or mxfp4",
                name);
    return NULL;
}

// The weights' scheme and the back end decide how activations are rounded, so any of vLLM's dynamic
// ones will do.
static void check_activation(Fields *fields, const char *name) {
    static const char *const known[] = {
        "", "fp8_per_tensor_dynamic", "fp8_per_token", "fp8_per_block_dynamic", "mxfp8", "mxfp4"};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(name, known[i]) == 0)
            return;
    FIELDS_FAIL(fields, CODE_UNIMPLEMENTED, "the activation %.80s %s", name,
                strstr(name, "static") ? "needs calibrated scales" : "is not supported");
}

// A name, or {"weight": name, "activation": name or null}.
static Rule read_rule(Fields *outer, json_t *value, Rule rule) {
    Fields fields = {value, outer->err, outer->ok};
    if (json_is_string(value)) {
        rule.scheme = find_scheme(&fields, json_string_value(value));
    } else if (json_is_object(value)) {
        const char *weight = fields_string(&fields, "weight", NULL);
        const char *activation = fields_string(&fields, "activation", "");
        if (weight)
            rule.scheme = find_scheme(&fields, weight);
        check_activation(&fields, activation);
        const json_t *given = json_object_get(value, "activation");
        rule.full_activations = json_is_null(given);
        if (json_object_size(value) >
            (size_t)(json_object_get(value, "weight") != NULL) + (given != NULL))
            FIELDS_FAIL(&fields, CODE_INVALID_ARGUMENT, "a scheme has only weight and activation");
    } else if (value && !json_is_null(value)) {
        FIELDS_FAIL(&fields, CODE_INVALID_ARGUMENT, "a scheme must be a name or an object");
    }
    outer->ok = fields.ok;
    return rule;
}

static bool read_config(Online *self, Error *err) {
    Fields fields = {self->config, err, true};
    if (!json_is_object(self->config))
        return FAIL(err, CODE_INVALID_ARGUMENT, "expected a JSON object");
    const char *key, *pattern;
    json_t *value, *target;
    json_object_foreach (self->config, key, value) {
        if (strcmp(key, "linear") == 0) {
            self->linear = read_rule(&fields, value, self->linear);
        } else if (strcmp(key, "moe") == 0) {
            self->moe = read_rule(&fields, value, self->moe);
        } else if (strcmp(key, "ignore") == 0 && !json_is_null(value)) {
            if (!json_is_array(value))
                check_pattern(&fields, NULL);
            for (size_t i = 0; i < json_array_size(value); i++)
                check_pattern(&fields, json_string_value(json_array_get(value, i)));
        } else if (strcmp(key, "targets") == 0 && json_is_object(value)) {
            json_object_foreach (value, pattern, target) {
                check_pattern(&fields, pattern);
                VEC_PUSH(&self->targets, read_rule(&fields, target, (Rule){pattern}));
            }
        } else if (!json_is_null(value)) {
            FIELDS_FAIL(&fields, CODE_INVALID_ARGUMENT,
                        "it has %.80s, but takes linear, moe, ignore, and an object of targets",
                        key);
        }
    }
    return fields.ok;
}

static bool read_name(Online *self, const char *name, const QuantConfig *declared, Error *err) {
    const QuantMethod named = quant_method_parse(name);
    if (!*name || strcmp(name, "online") == 0 || strcmp(name, "None") == 0 ||
        strcmp(name, "gguf") == 0 || (declared->method != METHOD_NONE && named == declared->method))
        return true;
    if (named != METHOD_NONE && named != METHOD_FP8)
        return FAIL(err, CODE_INVALID_ARGUMENT, "it is %.80s, but the checkpoint declares %s", name,
                    quant_method_name(declared->method));
    Fields fields = {NULL, err, true};
    self->linear.scheme = self->moe.scheme = find_scheme(&fields, name);
    return fields.ok;
}

static bool check_checkpoint(const Online *self, const QuantConfig *declared, Error *err) {
    return !online_is_on(self) || !declared->has_weights ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "%s is for 16-bit checkpoints, but this one is quantized already (%s)",
                online_flag(self), quant_method_name(declared->method));
}

Online *online_new(const char *name, const char *json, const QuantConfig *declared, Error *err) {
    Online *self = NEW(Online);
    self->config = json_loads(*json ? json : "{}", 0, NULL);
    bool ok = (read_name(self, name, declared, err) || FAIL_IN(err, "--quantization")) &&
              (read_config(self, err) || FAIL_IN(err, "--quantization-config"));
    ok = ok && check_checkpoint(self, declared, err);
    if (ok && !online_is_on(self) && strcmp(name, "online") == 0)
        ok = FAIL(err, CODE_INVALID_ARGUMENT,
                  "--quantization online needs a scheme in --quantization-config");
    if (ok)
        return self;
    online_free(self);
    return NULL;
}

void online_free(Online *online) {
    if (!online)
        return;
    json_decref(online->config);
    VEC_FREE(&online->targets);
    free(online);
}

bool online_fake(Online *online, const char *scheme, const QuantConfig *declared, Error *err) {
    if (!*scheme)
        return true;
    if (online_is_on(online))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "--fake-quant cannot round weights that --quantization quantizes; it can take "
                    "activations or kv alone");
    for (const Scheme *fake = fakes; fake < fakes + COUNT_OF(fakes); fake++)
        if (strcmp(scheme, fake->names[0]) == 0)
            online->linear = online->moe = (Rule){.scheme = fake};
    online->is_fake = true;
    return online_is_on(online) ? check_checkpoint(online, declared, err)
                                : FAIL(err, CODE_INVALID_ARGUMENT,
                                       "--fake-quant takes fp8 or nvfp4, and not %.80s", scheme);
}

bool online_is_on(const Online *online) {
    return online->linear.scheme || online->moe.scheme || online->targets.count > 0;
}

const char *online_flag(const Online *online) {
    return online->is_fake ? "--fake-quant of weights" : "--quantization";
}

static bool is_ignored(const Online *self, const char *module) {
    const json_t *patterns = json_object_get(self->config, "ignore");
    for (size_t i = 0; i < json_array_size(patterns); i++)
        if (module_matches(module, json_string_value(json_array_get(patterns, i))))
            return true;
    return false;
}

static Rule rule_for(const Online *self, const Module *module) {
    if (module->use == USE_TABLE)
        return (Rule){0};
    for (size_t i = 0; i < self->targets.count; i++)
        if (module_matches(module->name, self->targets.items[i].pattern))
            return self->targets.items[i];
    if (module->use == USE_HEAD)
        return (Rule){0};
    return strstr(module->name, ".experts.") ? self->moe : self->linear;
}

static Encoding encoding_of(Rule rule) {
    const Scheme *scheme = rule.scheme;
    const bool is_fp4 = scheme->codes == CODES_E2M1;
    return (Encoding){
        .codes = scheme->codes,
        .bits = is_fp4 ? 4 : 8,
        .zero = scheme->codes == CODES_INTEGER ? 128 : 0,
        .planes = 1U << PLANE_CODES | 1U << (is_fp4 ? PLANE_FACTORS : PLANE_SCALES),
        .span = scheme->group,
        .group = scheme->group,
        .block_rows = scheme->block_rows,
        .scale_type = DTYPE_F32,
        .factors = is_fp4 ? FACTORS_E8M0 : FACTORS_NONE,
        .activations = scheme->codes == CODES_E4M3 && !rule.full_activations ? ACTIVATIONS_FP8
                                                                             : ACTIVATIONS_FULL,
    };
}

Treatment online_treatment(const Online *online, const Module *module) {
    const Rule rule = rule_for(online, module);
    if (!rule.scheme)
        return (Treatment){0};
    if (is_ignored(online, module->name))
        return (Treatment){.remark = "ignored"};
    if (module->cols % rule.scheme->width_unit != 0)
        return (Treatment){.remark = "as its width does not fit"};
    if (online->is_fake)
        return (Treatment){.rounding = rule.scheme->codes, .remark = rule.scheme->remark};
    return (Treatment){encoding_of(rule)};
}
