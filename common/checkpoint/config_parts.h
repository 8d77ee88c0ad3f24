// What the files that read config.json share.
#pragma once

#include "common/checkpoint/config.h"
#include "common/checkpoint/fields.h"

// Far above any real model, and low enough that products of two sizes stay in range.
enum { MAX_WIDTH = 1 << 20, MAX_LAYERS = 4096, MAX_HEADS = 1024, MAX_LENGTH = 1 << 26 };
enum { MOST_STATE_CHANNELS = 512 };

// The count and kinds of layers, and the sizes of their feed-forward and recurrent blocks.
void config_read_layers(ModelConfig *config, Fields *file);

// `share` is the family's part of a head that rotates. Only one below 1 may be overridden.
void config_read_rope(ModelConfig *config, Fields *file, double share, double theta);

static inline bool family_has_latents(Family family) {
    return family == FAMILY_DEEPSEEK_V3 || family == FAMILY_GLM5_NEXT;
}

// In place of the sizes of heads and the rope's settings.
void config_read_latent(ModelConfig *config, Fields *file);

void config_read_glm_kinds(ModelConfig *config, Fields *file);
void config_read_kimi(RecurrenceConfig *kimi, Fields *file);

// Qwen's and GLM's kinds of residual streams and of index. The mean index comes after the rope.
void config_read_gated_streams(ModelConfig *config, Fields *file);
void config_read_balanced_streams(ModelConfig *config, Fields *file);
void config_read_mean_index(ModelConfig *config, Fields *file);
void config_read_learned_index(ModelConfig *config, Fields *file);
void config_read_ngrams(ModelConfig *config, Fields *file);

// config_difference, for those.
const char *config_streams_difference(const ModelConfig *a, const ModelConfig *b);
