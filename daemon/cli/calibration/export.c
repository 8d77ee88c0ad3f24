#include "daemon/cli/calibration/export.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <sys/stat.h>

#include "common/fp8.h"
#include "common/json.h"
#include "common/log.h"
#include "daemon/cli/calibration/interrupt.h"
#include "daemon/cli/calibration/shards.h"

enum { FP8_COLUMNS = 16 }; // GPUs need the inputs of an FP8 matrix to be a multiple of this

typedef struct {
    const Original *original;
    const Scheme *scheme;
    const Maxima *maxima;
    OutTensors tensors;
    json_t *ignored; // its keys are the matrices that stay as they are
    size_t rounded;  // matrices
} Export;

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_EXTMATCH) == 0;
}

// Tensors.

// Returns its values, for the caller to fill.
static float *add_floats(Export *self, const char *module, const char *suffix, Shape shape) {
    OutTensor tensor = {xprintf("%s.%s", module, suffix), "F32", shape};
    shape_bytes(&tensor.bytes, &shape, DTYPE_F32);
    tensor.floats = xcalloc(tensor.bytes, 1);
    VEC_PUSH(&self->tensors, tensor);
    return tensor.floats;
}

static const Shape ONE = {1, {1}};

static float scale_of(const json_t *largest) {
    return online_scale((float)json_real_value(largest), 448);
}

// One for each row, also where all are the same.
static bool find_weight_scales(float *scales, const Tensor *weight, bool per_row, Error *err) {
    const int64_t rows = weight->shape.sizes[0], cols = weight->shape.sizes[1];
    float *values = NEW_ARRAY(float, cols);
    float whole = 0;
    bool finite = true;
    for (int64_t row = 0; row < rows; row++) {
        tensor_read_row(values, weight, row);
        float largest = 0;
        for (int64_t col = 0; col < cols; col++) {
            largest = MAX(largest, fabsf(values[col]));
            finite &= fabsf(values[col]) < INFINITY;
        }
        scales[row] = online_scale(largest, 448);
        whole = MAX(whole, largest);
    }
    free(values);
    for (int64_t row = 0; !per_row && row < rows; row++)
        scales[row] = online_scale(whole, 448);
    checkpoint_forget(weight->data, weight->bytes);
    return finite || FAIL(err, CODE_INVALID_ARGUMENT, "tensor %s is not finite", weight->name);
}

static bool add_rounded(Export *self, const char *module, const Tensor *weight, Error *err) {
    const int64_t rows = weight->shape.sizes[0];
    const bool per_row = self->scheme->weights == WEIGHTS_PER_CHANNEL;
    float *scales = NEW_ARRAY(float, rows);
    VEC_PUSH(&self->tensors, (OutTensor){xprintf("%s.weight", module), "F8_E4M3", weight->shape,
                                         weight->bytes / dtype_size(weight->type), weight, scales});
    if (!find_weight_scales(scales, weight, per_row, err))
        return false;
    memcpy(add_floats(self, module, "weight_scale", per_row ? (Shape){2, {rows, 1}} : ONE), scales,
           (per_row ? rows : 1) * sizeof *scales);
    *add_floats(self, module, "input_scale", ONE) =
        scale_of(json_object_get(self->maxima->inputs, module));
    self->rounded++;
    return interrupt_check(err);
}

// The head, the embedding and experts have no observed input.
static bool can_round(const Export *self, const char *module, const Tensor *weight) {
    const Strings *ignore = &self->scheme->ignore;
    for (size_t i = 0; i < ignore->count; i++)
        if (fnmatch(ignore->items[i], module, 0) == 0)
            return false;
    return json_object_get(self->maxima->inputs, module) && tensor_is_float(weight) &&
           weight->shape.sizes[1] % FP8_COLUMNS == 0;
}

// The list is matched against a loaded model, whose names may begin otherwise than its files'.
static void ignore_module(Export *self, const char *module) {
    static const char *const renamed[] = {"backbone.", "model.language_model."};
    if (strstr(module, ".experts."))
        module = "re:.*\\.experts\\..*";
    json_object_set_new(self->ignored, module, json_null());
    for (size_t i = 0; i < COUNT_OF(renamed); i++) {
        if (strncmp(module, renamed[i], strlen(renamed[i])) != 0)
            continue;
        char *loaded = xprintf("model.%s", module + strlen(renamed[i]));
        json_object_set_new(self->ignored, loaded, json_null());
        free(loaded);
    }
}

static bool add_tensor(Export *self, const Tensor *tensor, Error *err) {
    TensorName name = tensor_name_unwrap(tensor->name), module = name;
    // Scales from before, under any of their names.
    if (self->scheme->kv != SCALES_KEPT &&
        matches("*.@(@(k|v|kv)_@(scale|global_scale|zero_point|bias)|[kv]_proj.output_scale)",
                name.text))
        return true;
    if (self->scheme->weights != WEIGHTS_KEPT && tensor->shape.dimensions == 2 &&
        matches("*.weight", name.text)) {
        *strrchr(module.text, '.') = '\0';
        if (can_round(self, module.text, tensor))
            return add_rounded(self, module.text, tensor, err);
        ignore_module(self, module.text);
    }
    VEC_PUSH(&self->tensors, (OutTensor){xstrdup(name.text), tensor->type_name, tensor->shape,
                                         tensor->bytes, tensor});
    return true;
}

// `side` is "k" or "v".
static void add_kv_scales(Export *self, const char *side, json_t *maxima) {
    char scale_name[16], global_name[16];
    snprintf(scale_name, sizeof scale_name, "%s_scale", side);
    snprintf(global_name, sizeof global_name, "%s_global_scale", side);
    const char *module;
    json_t *heads;
    json_object_foreach (maxima, module, heads) {
        const int64_t count = (int64_t)json_array_size(heads);
        const bool per_head = self->scheme->kv_per_head;
        float *scales =
            add_floats(self, module, scale_name, per_head ? (Shape){3, {count, 1, 1}} : ONE);
        const json_t *largest = NULL;
        for (int64_t head = 0; head < count; head++) {
            const json_t *own = json_array_get(heads, head);
            largest = json_real_value(own) > json_real_value(largest) ? own : largest;
            scales[per_head ? head : 0] = scale_of(per_head ? own : largest);
        }
        // ModelOpt's NVFP4 cache has the scales of FP8, and compressed-tensors' has these.
        if (self->scheme->kv == SCALES_NVFP4)
            *add_floats(self, module, global_name, ONE) = 6 / scales[0];
    }
}

static bool check_ignore(const Export *self, Error *err) {
    const Strings *ignore = &self->scheme->ignore;
    for (size_t i = 0; i < ignore->count; i++) {
        void *at = json_object_iter(self->ignored);
        while (at && fnmatch(ignore->items[i], json_object_iter_key(at), 0) != 0)
            at = json_object_iter_next(self->ignored, at);
        if (!at)
            log_warning("--ignore %s matches no module", ignore->items[i]);
    }
    return self->scheme->weights == WEIGHTS_KEPT || self->rounded > 0 ||
           FAIL(err, CODE_INVALID_ARGUMENT, "--quantization leaves no matrix to round");
}

static bool list_tensors(Export *self, Error *err) {
    size_t count;
    const Tensor *tensors = checkpoint_tensors(self->original->checkpoint, &count);
    json_object_set_new(self->ignored, "lm_head", json_null()); // which a tied model's files lack
    for (size_t i = 0; i < count; i++)
        if (!add_tensor(self, &tensors[i], err))
            return false;
    if (self->scheme->kv != SCALES_KEPT) {
        add_kv_scales(self, "k", self->maxima->keys);
        add_kv_scales(self, "v", self->maxima->values);
    }
    return check_ignore(self, err);
}

// The declaration.

static json_t *fp8_arguments(const char *strategy) {
    return json_pack("{si ss sb ss sb}", "num_bits", 8, "type", "float", "symmetric", true,
                     "strategy", strategy, "dynamic", false);
}

static json_t *kv_arguments(const Scheme *scheme) {
    if (scheme->kv == SCALES_FP8)
        return fp8_arguments(scheme->kv_per_head ? "attn_head" : "tensor");
    return json_pack("{si ss sb ss si ss ss}", "num_bits", 4, "type", "float", "symmetric", true,
                     "strategy", "tensor_group", "group_size", 16, "dynamic", "local",
                     "scale_dtype", "torch.float8_e4m3fn");
}

static json_t *declare_weights(const Export *self) {
    json_t *groups = json_object(), *ignore = json_array();
    const bool rounds = self->scheme->weights != WEIGHTS_KEPT;
    const char *format = rounds ? "float-quantized" : "dense";
    const char *strategy = self->scheme->weights == WEIGHTS_PER_CHANNEL ? "channel" : "tensor";
    if (rounds)
        json_object_set_new(groups, "group_0",
                            json_pack("{s[s] so so ss}", "targets", "Linear", "weights",
                                      fp8_arguments(strategy), "input_activations",
                                      fp8_arguments("tensor"), "format", format));
    for (void *at = json_object_iter(self->ignored); rounds && at;
         at = json_object_iter_next(self->ignored, at))
        json_array_append_new(ignore, json_string(json_object_iter_key(at)));
    return json_pack("{ss ss ss so so}", "quant_method", "compressed-tensors", "format", format,
                     "quantization_status", rounds ? "compressed" : "frozen", "config_groups",
                     groups, "ignore", ignore);
}

// Weights that were quantized before keep their own method, and scales that stay keep theirs.
static json_t *declare(const Export *self) {
    const QuantConfig *before = self->original->declared;
    json_t *declaration =
        before->has_weights ? json_deep_copy(before->declaration) : declare_weights(self);
    if (before->has_weights)
        json_object_set_new(declaration, "quant_method",
                            json_string(quant_method_name(before->method)));
    json_t *old_kv = json_object_get(before->declaration, "kv_cache_scheme");
    if (self->scheme->kv != SCALES_KEPT) {
        json_object_set_new(declaration, "kv_cache_scheme", kv_arguments(self->scheme));
        json_object_del(declaration, "kv_cache_quant_algo");
    } else if (json_is_object(old_kv)) {
        json_object_set(declaration, "kv_cache_scheme", old_kv);
    }
    return declaration;
}

static bool write_config(Draft *draft, const Export *self, Error *err) {
    json_t *config = json_read_object(self->original->dir, "config.json", err);
    if (!config)
        return false;
    json_object_set_new(config, "quantization_config", declare(self));
    const bool ok = draft_add_json(draft, "config.json", config, err);
    json_decref(config);
    return ok;
}

// The tokenizer, the chat templates, the licence and the like; no weights in any form.
static bool is_companion(const Export *self, const char *name) {
    if (matches("@(config.json|*.index.json)", name) ||
        (matches("*quant*_config.json", name) && !self->original->declared->has_weights))
        return false;
    return matches("@(*.@(json|jinja|txt|model|tiktoken|py|md)|LICENSE*|NOTICE*)", name);
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

// `folder` is empty, or ends in a slash.
static bool copy_companions(Draft *draft, const Export *self, const char *folder, Error *err) {
    const char *dir = self->original->dir;
    char *listed = xprintf("%s/%s", dir, folder);
    struct dirent **entries = NULL;
    const int count = scandir(listed, &entries, is_visible, NULL);
    bool ok = count >= 0 || errno == ENOENT ||
              FAIL(err, CODE_UNAVAILABLE, "cannot list %s: %s", listed, strerror(errno));
    for (int i = 0; i < count; i++) {
        char *name = xprintf("%s%s", folder, entries[i]->d_name);
        char *path = xprintf("%s/%s", dir, name);
        struct stat info;
        if (ok && is_companion(self, name) && stat(path, &info) == 0 && S_ISREG(info.st_mode))
            ok = draft_copy(draft, dir, name, err);
        free(path);
        free(name);
        free(entries[i]);
    }
    free(entries);
    free(listed);
    return ok;
}

bool export_model(Draft *draft, const Original *original, const Scheme *scheme,
                  const Maxima *maxima, Error *err) {
    Export self = {original, scheme, maxima, .ignored = json_object()};
    const bool ok = list_tensors(&self, err) && write_config(draft, &self, err) &&
                    copy_companions(draft, &self, "", err) &&
                    copy_companions(draft, &self, "additional_chat_templates/", err) &&
                    shards_write(draft, &self.tensors, err) &&
                    checkpoint_check_unchanged(original->checkpoint, err);
    if (ok && scheme->weights != WEIGHTS_KEPT)
        log_info("%zu matrices are in FP8 with static input scales; config.json's ignore list has "
                 "the rest",
                 self.rounded);
    if (ok && scheme->kv != SCALES_KEPT)
        log_info("%zu attention layers have KV scales for %s", json_object_size(maxima->keys),
                 scheme->kv == SCALES_FP8 ? "FP8" : "NVFP4");
    json_decref(self.ignored);
    out_tensors_clear(&self.tensors);
    return ok;
}
