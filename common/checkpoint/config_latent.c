// Reads the sizes of latent attention.
#include "common/checkpoint/config_parts.h"

enum { SIZE_UNIT = 16, MOST_LATENT_CHANNELS = 8192, MOST_HEAD_CHANNELS = 512 };

static int read_size(Fields *file, const char *name, int usual, int least, int most) {
    const int size = fields_int(file, name, usual, least, most);
    if (size % SIZE_UNIT != 0)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "%s is %d, but must be a multiple of %d", name, size,
                    SIZE_UNIT);
    return size;
}

// To the rope's settings, a head is just its rotated channels.
static int read_rotation(ModelConfig *config, Fields *file) {
    config->latent.adjacent = fields_bool(file, "rope_interleave", true);
    config->head_size = read_size(file, "qk_rope_head_dim", 64, SIZE_UNIT, MOST_HEAD_CHANNELS);
    config_read_rope(config, file, 1, 1e4);
    return config->head_size;
}

void config_read_latent(ModelConfig *config, Fields *file) {
    LatentConfig *latent = &config->latent;
    const bool is_glm = config->family == FAMILY_GLM5_NEXT;
    const int usual_size = is_glm ? 256 : 128;
    latent->size = read_size(file, "kv_lora_rank", 512, SIZE_UNIT, MOST_LATENT_CHANNELS);
    if (!json_is_null(json_object_get(file->object, "q_lora_rank")))
        latent->query_rank = read_size(file, "q_lora_rank", 1536, SIZE_UNIT, MOST_LATENT_CHANNELS);
    else if (is_glm)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT, "q_lora_rank is null, but the index needs it");
    latent->value_size = read_size(file, "v_head_dim", usual_size, SIZE_UNIT, MOST_HEAD_CHANNELS);
    // DeepSeek's inner norms pay no heed to rms_norm_eps.
    latent->norm_epsilon = is_glm ? (float)fields_number(file, "rms_norm_eps", 1e-5, 0, 1) : 1e-6F;
    if (fields_bool(file, "attention_bias", false))
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "attention_bias is not supported with latents");

    config->rope.sharpness = 1;
    const int rotated =
        is_glm ? fields_int(file, "qk_rope_head_dim", 0, 0, 0) : read_rotation(config, file);
    config->unrotated =
        read_size(file, "qk_nope_head_dim", usual_size, SIZE_UNIT, MOST_HEAD_CHANNELS);
    config->head_size = config->unrotated + rotated;
    config->kv_heads = 1;
    config->prediction_layers = fields_int(file, "num_nextn_predict_layers",
                                           fields_int(file, "num_mtp_layers", 1, 0, 16), 0, 16);
}
