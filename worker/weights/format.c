#include "worker/weights/format.h"

#include <stdio.h>

#include "worker/weights/gguf_blocks.h"
#include "worker/weights/guess.h"

#define ANY_FLOAT DTYPE_COUNT
#define MATRIX_SHAPE(rows, cols) ((Shape){2, {rows, cols}})

// The first fault is kept, so a format lists its tensors and is checked once.
typedef struct {
    Format *format;
    Encoding *encoding;
    const Survey *survey;
    const Module *module;
    Error *err;
    bool ok;
    Guess guess; // if there is no checkpoint
} Finder;

#define REFUSE(self, code, ...) ((self)->ok = (self)->ok && FAIL((self)->err, code, __VA_ARGS__))

static const Tensor *find(const Finder *self, const char *suffix) {
    for (int i = 0; i < self->guess.count; i++)
        if (strcmp(self->guess.tensors[i].name, suffix) == 0)
            return &self->guess.tensors[i];
    if (!self->survey->checkpoint)
        return NULL;
    char name[256];
    snprintf(name, sizeof name, "%s.%s", self->module->name, suffix);
    return checkpoint_find(self->survey->checkpoint, name);
}

static const Tensor *require(Finder *self, const char *suffix) {
    static const Tensor none = {"", "", .shape = {2, {1, 1}}};
    const Tensor *tensor = find(self, suffix);
    if (!tensor)
        REFUSE(self, CODE_INVALID_ARGUMENT, "%s is quantized, but the checkpoint lacks %s.%s",
               self->module->name, self->module->name, suffix);
    return tensor ? tensor : &none;
}

static Promises promises(const Finder *self) {
    return guess_promises(self->survey->declared, self->module);
}

static void add(Finder *self, Source source) {
    self->format->sources[self->format->source_count++] = source;
    if (source_fills(&source))
        self->encoding->planes |= 1U << source.plane;
}

static void add_if_present(Finder *self, const char *suffix, Reading reading) {
    if (find(self, suffix))
        add(self, (Source){suffix, reading});
}

// `if_guessed` is the answer for a tensor that has no values to look at.
static bool passes(const Finder *self, const Source *source, bool if_guessed) {
    const Tensor *tensor = find(self, source->suffix);
    Error ignored;
    return tensor &&
           (self->survey->checkpoint ? source_check(source, self->encoding, tensor, &ignored)
                                     : if_guessed);
}

// Shapes.

// The length of the groups, if `size` values make `count` of them; else 0. It must be one that is
// declared, or else scales that are cut short or turned would pass for those of other groups.
static int group_of(const Finder *self, int size, int64_t count) {
    if (count == 1 || count == size)
        return count == 1 ? WHOLE_AXIS : 1;
    int ragged = 0;
    for (int i = 0; i < MAX_GROUP_SIZES; i++) {
        const int group = self->survey->declared->group_sizes[i];
        if (group > 0 && group * count == size)
            return group;
        if (group > 0 && !ragged && (size - 1) / group + 1 == count)
            ragged = group;
    }
    if (self->survey->declared->method != METHOD_NONE)
        return ragged;
    return count > 0 && size % count == 0 ? (int)(size / count) : 0;
}

// Sets the encoding's groups by the shape of its scales, and gives their count in a row.
static int add_scales(Finder *self, Source source) {
    const Tensor *tensor = require(self, source.suffix);
    const Shape *shape = &tensor->shape;
    int64_t sizes[2] = {1, 1}; // ModelOpt gives blocks four dimensions: [rows, 1, columns, 1]
    for (int axis = 0; axis < shape->dimensions; axis++) {
        int64_t *size = &sizes[(axis > 0) != source.transposed];
        *size = MIN(*size * MIN(shape->sizes[axis], INT_MAX), INT_MAX);
    }
    Encoding *encoding = self->encoding;
    encoding->block_rows = group_of(self, self->module->rows, sizes[0]);
    encoding->span = encoding->group = group_of(self, self->module->cols, sizes[1]);
    if (encoding->block_rows == 0 || encoding->group == 0) {
        REFUSE(self, CODE_INVALID_ARGUMENT, "tensor %s has shape %s, which fits no groups of %s",
               tensor->name, shape_text(shape).text,
               shape_text(&MATRIX_SHAPE(self->module->rows, self->module->cols)).text);
        encoding->block_rows = encoding->span = encoding->group = WHOLE_AXIS;
    }
    // Few scales are kept in float32, so they may come in any type.
    const bool narrow = tensor->has_type && dtype_size(tensor->type) == 2 &&
                        encoding->block_rows == 1 && encoding->group != WHOLE_AXIS;
    encoding->scale_type = narrow ? tensor->type : DTYPE_F32;
    source.reading = READ_SCALES;
    source.plane = PLANE_SCALES;
    source.shape = *shape;
    source.type = narrow ? tensor->type : ANY_FLOAT;
    add(self, source);
    return CEIL_DIV(self->module->cols, encoding->group);
}

static int words_of(int count, int bits) {
    return CEIL_DIV(count * bits, 32);
}

// Finds the bits of a code from the words that hold a row.
static void find_bits(Finder *self, const Tensor *codes, int axis) {
    static const int widths[] = {4, 8, 2, 3, 5, 6};
    *self->encoding = (Encoding){CODES_INTEGER, 4};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        if (codes->shape.sizes[axis] == words_of(self->module->cols, widths[i])) {
            self->encoding->bits = widths[i];
            return;
        }
    }
    REFUSE(self, CODE_UNIMPLEMENTED,
           "tensor %s has shape %s, which is not %d columns of 2, 3, 4, 5, 6 or 8 bits",
           codes->name, shape_text(&codes->shape).text, self->module->cols);
}

// Act-order scatters the groups. Other checkpoints may have the tensor too, with nothing to say.
static void add_groups(Finder *self, const char *suffix) {
    Source source = {
        suffix, READ_ORDERED_GROUPS, PLANE_GROUPS, {1, {self->module->cols}}, DTYPE_I32};
    const bool scattered = self->encoding->group != WHOLE_AXIS && promises(self).order;
    if (!passes(self, &source, !scattered))
        source.reading = READ_GROUPS;
    if (scattered)
        require(self, suffix);
    if (find(self, suffix))
        add(self, source);
}

// Formats.

// FP8 and INT8, from any tool.
static void find_bytes(Finder *self, const Tensor *codes) {
    const Module *module = self->module;
    const bool is_fp8 = codes->type == DTYPE_F8_E4M3;
    Encoding *encoding = self->encoding;
    *encoding = (Encoding){is_fp8 ? CODES_E4M3 : CODES_INTEGER, 8, is_fp8 ? 0 : 128};
    if (is_fp8 && self->survey->declared->fp8_activations)
        encoding->activations = ACTIVATIONS_FP8;
    add(self, (Source){"weight", READ_BYTES, PLANE_CODES, MATRIX_SHAPE(module->rows, module->cols),
                       codes->type});
    // Despite its name, weight_scale_inv multiplies.
    const bool in_blocks =
        json_is_array(json_object_get(self->survey->declared->declaration, "weight_block_size"));
    const char *scales =
        find(self, "weight_scale_inv") || (in_blocks && !find(self, "weight_scale"))
            ? "weight_scale_inv"
            : "weight_scale";
    const int groups = add_scales(self, (Source){scales, .is_scale = true});

    const Source zeros = {"weight_zero_point", READ_ZEROS};
    if (!is_fp8 && promises(self).zeros)
        require(self, zeros.suffix);
    if (is_fp8 || passes(self, &zeros, false)) {
        add_if_present(self, zeros.suffix, READ_ZEROS);
    } else if (find(self, zeros.suffix)) {
        const Shape shape =
            encoding->block_rows == WHOLE_AXIS && groups == 1
                ? (Shape){1, {1}}
                : MATRIX_SHAPE(CEIL_DIV(module->rows, encoding->block_rows), groups);
        encoding->zero = 0;
        add(self,
            (Source){zeros.suffix, READ_BYTES, PLANE_ZEROS, shape, DTYPE_I8, .is_scale = true});
    }
    // The second is transformers' name for it.
    const char *input_scale = find(self, "input_scale") ? "input_scale" : "activation_scale";
    if (find(self, input_scale))
        add(self, (Source){input_scale,
                           READ_INPUT_SCALE,
                           PLANE_INPUT_SCALE,
                           {1, {1}},
                           ANY_FLOAT,
                           .is_scale = true});
    add_if_present(self, "input_zero_point", READ_NOTHING); // INT8 activations are kept finer
}

// compressed-tensors' pack-quantized.
static void find_packed(Finder *self, const Tensor *codes) {
    const Module *module = self->module;
    find_bits(self, codes, 1);
    const int bits = self->encoding->bits;
    add(self, (Source){"weight_packed", READ_BITS, PLANE_CODES,
                       MATRIX_SHAPE(module->rows, words_of(module->cols, bits)), DTYPE_I32});
    const int groups = add_scales(self, (Source){"weight_scale"});
    const Tensor *zeros =
        promises(self).zeros ? require(self, "weight_zero_point") : find(self, "weight_zero_point");
    const bool packed_zeros = zeros && zeros->type == DTYPE_I32;
    self->encoding->zero = packed_zeros ? 0 : 1 << (bits - 1);
    if (packed_zeros)
        add(self, (Source){"weight_zero_point", READ_BITS, PLANE_ZEROS,
                           MATRIX_SHAPE(words_of(module->rows, bits), groups), DTYPE_I32,
                           .along_rows = true});
    else
        add_if_present(self, "weight_zero_point", READ_ZEROS);
    add_groups(self, "weight_g_idx");
    add_if_present(self, "weight_shape", READ_NOTHING);
}

// NVFP4 and MXFP4. compressed-tensors divides by its global scale, and ModelOpt multiplies.
static void find_fp4(Finder *self, const char *codes) {
    const Module *module = self->module;
    const bool is_mx = require(self, "weight_scale")->type == DTYPE_U8;
    const bool divides = strcmp(codes, "weight_packed") == 0;
    Encoding *encoding = self->encoding;
    *encoding = (Encoding){CODES_E2M1, 4, .span = 32, .block_rows = 1};
    add(self, (Source){codes, READ_BITS, PLANE_CODES,
                       MATRIX_SHAPE(module->rows, CEIL_DIV(module->cols, 2)), DTYPE_U8});
    if (!is_mx) {
        add_scales(self, (Source){divides ? "weight_global_scale" : "weight_scale_2",
                                  .is_divisor = divides});
        if (encoding->span != WHOLE_AXIS)
            REFUSE(self, CODE_INVALID_ARGUMENT, "%s has several global scales in a row",
                   module->name);
    }
    encoding->group = is_mx ? 32 : 16;
    encoding->block_rows = 1;
    encoding->factors = is_mx ? FACTORS_E8M0 : FACTORS_E4M3;
    add(self, (Source){"weight_scale", READ_BYTES, PLANE_FACTORS,
                       MATRIX_SHAPE(module->rows, CEIL_DIV(module->cols, encoding->group)),
                       is_mx ? DTYPE_U8 : DTYPE_F8_E4M3});
    add_if_present(self, divides ? "input_global_scale" : "input_scale", READ_NOTHING);
}

static void find_gptq(Finder *self, const Tensor *codes) {
    const Module *module = self->module;
    const QuantConfig *declared = self->survey->declared;
    find_bits(self, codes, 0);
    const int bits = self->encoding->bits;
    add(self, (Source){"qweight", READ_BITS, PLANE_CODES,
                       MATRIX_SHAPE(words_of(module->cols, bits), module->rows), DTYPE_I32,
                       .transposed = true});
    const int groups = add_scales(self, (Source){"scales", .transposed = true});
    // Some files hold version 2's zeros under version 1's label. Symmetric ones give that away.
    Source zeros = {"qzeros",          READ_MIDPOINTS,
                    PLANE_ZEROS,       MATRIX_SHAPE(groups, words_of(module->rows, bits)),
                    DTYPE_I32,         .transposed = true,
                    .along_rows = true};
    if (!declared->symmetric || !passes(self, &zeros, !promises(self).zeros))
        zeros.reading = READ_BITS;
    self->encoding->zero = source_fills(&zeros) ? declared->zero_offset : 1 << (bits - 1);
    add(self, zeros);
    add_groups(self, "g_idx");
}

static void find_awq(Finder *self) {
    const int words = words_of(self->module->rows, 4);
    *self->encoding = (Encoding){CODES_INTEGER, 4};
    Source source = {
        "qweight", READ_BITS,          PLANE_CODES,        MATRIX_SHAPE(self->module->cols, words),
        DTYPE_I32, .transposed = true, .along_rows = true, .interleaved = true};
    add(self, source);
    source.suffix = "qzeros";
    source.plane = PLANE_ZEROS;
    source.shape.sizes[0] = add_scales(self, (Source){"scales", .transposed = true});
    add(self, source);
}

static void name_encoding(Format *format) {
    const Encoding *encoding = &format->encoding;
    char codes[16] = "FP8", groups[32] = "";
    if (encoding->codes == CODES_INTEGER)
        snprintf(codes, sizeof codes, "INT%d", encoding->bits);
    if (encoding->codes == CODES_E2M1)
        snprintf(codes, sizeof codes, encoding->factors == FACTORS_E8M0 ? "MXFP4" : "NVFP4");
    else if (encoding->group == WHOLE_AXIS)
        snprintf(groups, sizeof groups, encoding->block_rows == 1 ? " per channel" : " per tensor");
    else if (encoding->block_rows == 1)
        snprintf(groups, sizeof groups, " in groups of %d", encoding->group);
    else
        snprintf(groups, sizeof groups, " in blocks %d wide", encoding->group);
    snprintf(format->name, sizeof format->name, "%s%s%s", codes, groups,
             encoding_has(encoding, PLANE_GROUPS) ? ", act-order" : "");
}

static void find_floats(Finder *self) {
    const Module *module = self->module;
    const Treatment treatment = online_treatment(self->survey->online, module);
    *self->encoding = treatment.encoding;
    const Reading reading = treatment.encoding.codes ? READ_ONLINE
                            : treatment.rounding     ? READ_ROUNDED
                                                     : READ_FLOATS;
    self->format->sources[self->format->source_count++] =
        (Source){"weight",    reading,
                 PLANE_CODES, MATRIX_SHAPE(module->rows, module->cols),
                 ANY_FLOAT,   .rounding = treatment.rounding};
    if (reading != READ_ONLINE)
        snprintf(self->format->name, sizeof self->format->name, "%s%s%s",
                 dtype_name(self->survey->type), treatment.remark ? ", " : "",
                 treatment.remark ? treatment.remark : "");
}

// An 8-bit tensor that has no scale, in a checkpoint that declares nothing, is just a cast.
static bool has_byte_codes(const Finder *self, const Tensor *weight) {
    if (!weight || !weight->has_type || dtype_size(weight->type) != 1)
        return false;
    return self->survey->declared->method != METHOD_NONE || find(self, "weight_scale") ||
           find(self, "weight_scale_inv");
}

bool format_find(Format *format, const Survey *survey, const Module *module, Error *err) {
    *format = (Format){0};
    Finder finder = {format, &format->encoding, survey, module, err, true}, *self = &finder;
    if (!survey->checkpoint)
        self->guess = guess_tensors(survey->declared, module, survey->type);
    const QuantMethod method = survey->declared->method;
    const Tensor *weight = find(self, "weight"), *packed = find(self, "weight_packed");
    const Tensor *qweight = find(self, "qweight");
    if (find(self, "pre_quant_scale"))
        return FAIL(err, CODE_UNIMPLEMENTED, "%s.pre_quant_scale is not supported", module->name);

    if (weight && weight->blocks) {
        format->encoding = gguf_encoding(weight->blocks);
        add(self, (Source){"weight", READ_BLOCKS, PLANE_CODES,
                           MATRIX_SHAPE(module->rows, module->cols), .blocks = weight->blocks});
        snprintf(format->name, sizeof format->name, "%s", weight->type_name);
    } else if (packed && packed->type == DTYPE_U8) {
        find_fp4(self, "weight_packed");
    } else if (packed) {
        find_packed(self, packed);
    } else if (qweight && method == METHOD_GPTQ) {
        find_gptq(self, qweight);
    } else if (qweight && method == METHOD_AWQ) {
        find_awq(self);
    } else if (qweight) {
        REFUSE(
            self, CODE_INVALID_ARGUMENT,
            "the checkpoint has %s, but no quantization_config says whether it is GPTQ's or AWQ's",
            qweight->name);
    } else if (!has_byte_codes(self, weight)) {
        find_floats(self);
    } else if (weight->type == DTYPE_U8) {
        find_fp4(self, "weight");
    } else if (find(self, "weight_scale") && find(self, "weight_scale")->type == DTYPE_U8) {
        REFUSE(self, CODE_UNIMPLEMENTED, "tensor %s: weights in MXFP8 are not supported",
               weight->name);
    } else if (weight->type == DTYPE_F8_E5M2) {
        REFUSE(self, CODE_UNIMPLEMENTED, "tensor %s: weights in F8_E5M2 are not supported",
               weight->name);
    } else {
        find_bytes(self, weight);
    }
    if (!source_takes_floats(format->sources) && online_is_on(survey->online))
        REFUSE(self, CODE_INVALID_ARGUMENT, "%s is for 16-bit weights, but %s is quantized already",
               online_flag(survey->online), module->name);
    if (qweight && !module->has_bias) // GPTQ's tools may write one all the same
        add(self, (Source){"bias", READ_ZEROS});
    const CodeKind codes = format->encoding.codes;
    format->type = codes == CODES_NONE   ? survey->type
                   : codes == CODES_E4M3 ? DTYPE_F8_E4M3
                                         : DTYPE_U8;
    if (!*format->name)
        name_encoding(format);
    return self->ok;
}
