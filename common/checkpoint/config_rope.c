// Reads how positions turn the channels of a head, and how the context is stretched.
#include <math.h>

#include "common/checkpoint/config_parts.h"

static double yarn_amplitude(double factor, double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * log(factor);
}

static void read_yarn(ModelConfig *config, Fields *fields) {
    RopeConfig *rope = &config->rope;
    rope->kind = ROPE_YARN;
    // A factor of null is derived; an absent one is a mistake.
    const double derived = (double)config->max_length / rope->original_length;
    const bool absent = !json_object_get(fields->object, "factor");
    rope->factor = fields_number(fields, "factor", absent ? REQUIRED : derived, 1e-3, 1e6);
    rope->slow_turns = fields_number(fields, "beta_slow", 1, 1e-6, 1e6);
    rope->fast_turns = fields_number(fields, "beta_fast", 32, 1e-6, 1e6);
    rope->truncate = fields_bool(fields, "truncate", true);

    const double above = fields_number(fields, "mscale", 0, 0, 1e3);
    const double below = fields_number(fields, "mscale_all_dim", 0, 0, 1e3);
    const double usual = above > 0 && below > 0 ? yarn_amplitude(rope->factor, above) /
                                                      yarn_amplitude(rope->factor, below)
                                                : yarn_amplitude(rope->factor, 1);
    rope->amplitude = fields_number(fields, "attention_factor", usual, 0, 1e3);

    // Users turn YaRN on by adding rope_scaling, and leave max_position_embeddings as it was.
    const double stretched = fmin(rope->original_length * rope->factor, MAX_LENGTH);
    config->max_length = MAX(config->max_length, (int)stretched);
}

static void read_divisors(ModelConfig *config, Fields *fields) {
    RopeConfig *rope = &config->rope;
    rope->kind = ROPE_DIVIDED;
    const json_t *list = fields_get(fields, "divisors");
    const size_t count = MIN((size_t)config->head_size / 2, COUNT_OF(rope->divisors));
    for (size_t i = 0; i < count; i++) {
        const double value = json_number_value(json_array_get(list, i));
        if (json_array_size(list) == count && value >= 1e-3 && value <= 1e38)
            rope->divisors[i] = (float)value;
        else
            FIELDS_FAIL(fields, CODE_INVALID_ARGUMENT,
                        "rope_freqs must have %zu divisors, each at least 0.001", count);
    }
}

// Older files have rope_theta beside rope_scaling; newer ones have it all in rope_parameters.
void config_read_rope(ModelConfig *config, Fields *file, double share, double theta) {
    Fields newer = {fields_get(file, "rope_parameters"), file->err, file->ok};
    Fields older = {fields_get(file, "rope_scaling"), file->err, file->ok};
    if ((newer.object && !json_is_object(newer.object)) ||
        (older.object && !json_is_object(older.object))) {
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "rope_parameters and rope_scaling must be objects");
        return;
    }
    const char *key;
    const json_t *value;
    json_object_foreach (newer.object, key, value) {
        if (json_is_object(value))
            FIELDS_FAIL(file, CODE_UNIMPLEMENTED,
                        "rope_parameters for each kind of layer (%.80s) are not supported", key);
    }
    const bool use_older = json_object_size(older.object) > 0;
    const double outer_theta = fields_number(file, "rope_theta", 0, 1.001, 1e30);
    if (use_older && fields_get(&newer, "rope_theta") && !fields_get(&older, "rope_theta") &&
        outer_theta == 0)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "rope_scaling replaces rope_parameters, and would lose its rope_theta; put the "
                    "scaling in rope_parameters");
    const double outer_share = fields_number(file, "partial_rotary_factor", share, 0, 1);
    const int outer_length = fields_int(file, "original_max_position_embeddings", 0, 1, MAX_LENGTH);

    Fields fields = {use_older ? older.object : newer.object, file->err, file->ok};
    RopeConfig *rope = &config->rope;
    *rope = (RopeConfig){.kind = ROPE_PLAIN, .factor = 1, .amplitude = 1};
    rope->theta =
        fields_number(&fields, "rope_theta", outer_theta > 0 ? outer_theta : theta, 1.001, 1e30);
    rope->original_length = outer_length ? outer_length
                                         : fields_int(&fields, "original_max_position_embeddings",
                                                      config->max_length, 1, MAX_LENGTH);
    const double given = fields_number(&fields, "partial_rotary_factor", outer_share, 0, 1);
    config->unrotated = config->head_size - (int)(config->head_size * given);
    if (share == 1 && given != 1 && config->family != FAMILY_QWEN4_EXP)
        FIELDS_FAIL(&fields, CODE_UNIMPLEMENTED,
                    "a partial_rotary_factor other than 1 is not supported");
    if (config->unrotated % 2 != 0)
        FIELDS_FAIL(&fields, CODE_INVALID_ARGUMENT,
                    "partial_rotary_factor leaves an odd number of channels");

    const char *kind =
        fields_string(&fields, "rope_type", fields_string(&fields, "type", "default"));
    if (strcmp(kind, "linear") == 0) {
        rope->kind = ROPE_LINEAR;
        rope->factor = fields_number(&fields, "factor", REQUIRED, 1e-3, 1e6);
    } else if (strcmp(kind, "llama3") == 0) {
        rope->kind = ROPE_LLAMA3;
        rope->factor = fields_number(&fields, "factor", REQUIRED, 1e-3, 1e6);
        rope->slow_turns = fields_number(&fields, "low_freq_factor", REQUIRED, 1e-6, 1e6);
        rope->fast_turns =
            fields_number(&fields, "high_freq_factor", REQUIRED, rope->slow_turns, 1e6);
    } else if (strcmp(kind, "yarn") == 0) {
        read_yarn(config, &fields);
    } else if (strcmp(kind, "rope_freqs") == 0) {
        read_divisors(config, &fields);
    } else if (strcmp(kind, "default") != 0) {
        FIELDS_FAIL(&fields, CODE_UNIMPLEMENTED,
                    "rope_type \"%.80s\" is not supported (default, linear, llama3, yarn)", kind);
    }
    rope->sharpness =
        pow(yarn_amplitude(rope->factor, fields_number(&fields, "mscale_all_dim", 0, 0, 1e3)), 2);
    if (file->ok && !fields.ok && fields.object)
        error_prefix(file->err, use_older ? "rope_scaling" : "rope_parameters");
    file->ok = fields.ok;
}
