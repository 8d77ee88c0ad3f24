#include "worker/layers/parts.h"

#include <stdarg.h>
#include <stdio.h>

ModuleName module_in(const Trunk *trunk, Place place, const char *rest_format, ...) {
    ModuleName name;
    const int used = snprintf(name.text, sizeof name.text, "%slayers.%d.%s", trunk->root,
                              place.layer, place.block);
    va_list args;
    va_start(args, rest_format);
    vsnprintf(name.text + used, sizeof name.text - used, rest_format, args);
    va_end(args);
    return name;
}

Entry *declare_vector(Trunk *trunk, const char *tensor, Shape shape, Range own) {
    Entry *entry =
        registry_add(trunk->registry, CLASS_WEIGHT, own.count * sizeof(float), "%s", tensor);
    entry->slice = (Slice){shape, own};
    return entry;
}

static Entry *declare_of(Trunk *trunk, const char *module, const char *kind, int size, Range own) {
    char *tensor = xprintf("%s.%s", module, kind);
    Entry *entry = declare_vector(trunk, tensor, (Shape){1, {size}}, own);
    free(tensor);
    return entry;
}

const Weight *declare_matrix(Trunk *trunk, const Module *module, Share share) {
    Format format;
    if (trunk->fault.code != CODE_OK || !format_find(&format, trunk->survey, module, &trunk->fault))
        return NULL;
    Weight *weight = weight_new(trunk->registry, module, &format, share, &trunk->fault);
    if (weight)
        VEC_PUSH(&trunk->weights, weight);
    return weight;
}

const Weight *declare_whole_matrix(Trunk *trunk, const Module *module, int multiple) {
    return declare_matrix(
        trunk, module,
        (Share){{0, module->rows}, {0, module->cols}, ROUND_UP(module->rows, multiple)});
}

void declare_spellings(Trunk *trunk, const char *const *spellings) {
    Names *names = &trunk->registry->names;
    for (size_t i = 0; i < names->synonyms.count; i++)
        if (names->synonyms.items[i].choices == spellings)
            return;
    names_choose(names, NULL, spellings, spellings[0]);
}

const Entry *declare_norm(Trunk *trunk, const char *module, int width) {
    Entry *entry = declare_of(trunk, module, "weight", width, (Range){0, width});
    entry->slice.form = trunk->norms_add_one ? VECTOR_PLUS_ONE : VECTOR_PLAIN;
    return entry;
}

const Entry *declare_place_norm(Trunk *trunk, Place place) {
    if (!place.norm)
        return NULL;
    const Place norm = {place.layer, .block = place.norm};
    return declare_norm(trunk, module_in(trunk, norm, "%s", "").text, trunk->config->hidden);
}

LinearPart declare_input_linear(Trunk *trunk, const char *module, int outputs, Range rows,
                                bool bias) {
    const int hidden = trunk->config->hidden;
    LinearPart part = {0};
    part.matrix = declare_matrix(trunk, &(Module){module, outputs, hidden, USE_LINEAR, bias},
                                 (Share){rows, {0, hidden}, rows.count});
    part.bias = bias ? declare_of(trunk, module, "bias", outputs, rows) : NULL;
    return part;
}

LinearPart declare_output_linear(Trunk *trunk, const char *module, int inputs, Range cols, int leaf,
                                 bool bias) {
    const int hidden = trunk->config->hidden;
    LinearPart part = {0};
    part.matrix = declare_matrix(trunk, &(Module){module, hidden, inputs, USE_LINEAR, bias},
                                 (Share){{0, hidden}, cols, hidden, leaf});
    part.bias = bias ? declare_of(trunk, module, "bias", hidden, (Range){0, hidden}) : NULL;
    return part;
}

const Weight *declare_vocab_matrix(Trunk *trunk, const char *module, ModuleUse use) {
    const ModelConfig *config = trunk->config;
    return declare_matrix(
        trunk, &(Module){module, config->vocab, config->hidden, use},
        (Share){trunk->shard->vocab, {0, config->hidden}, trunk->shard->vocab_shard});
}

void need_activations(const Trunk *trunk, Entry *buffer, int width) {
    const size_t bytes =
        dtype_size(trunk->registry->backend->activation_type) * trunk->limits->max_rows * width;
    buffer->bytes = MAX(buffer->bytes, bytes);
}

const float *floats_of(const Entry *entry) {
    return entry ? entry->data : NULL;
}

Linear linear_of(LinearPart part) {
    return (Linear){weight_matrix(part.matrix), floats_of(part.bias)};
}

Norm norm_of(const Trunk *trunk, const Entry *weight) {
    return (Norm){floats_of(weight), trunk->config->norm_epsilon};
}
