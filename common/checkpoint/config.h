// A checkpoint's config.json, read into one shape whatever its spelling. A setting that would
// change the model's output, and that Rouse lacks, is refused by name.
#pragma once

#include "common/alloc.h"
#include "common/checkpoint/quantization.h"
#include "common/number.h"

typedef enum {
    FAMILY_LLAMA,
    FAMILY_MISTRAL,
    FAMILY_PHI3,
    FAMILY_QWEN2,
    FAMILY_QWEN3,
    FAMILY_MIXTRAL,
    FAMILY_QWEN3_MOE,
    FAMILY_NEMOTRON_H,
    FAMILY_DEEPSEEK_V3,
    FAMILY_GLM5_NEXT,
    FAMILY_QWEN3_NEXT,
    FAMILY_QWEN3_5,
    FAMILY_QWEN3_5_MOE,
    FAMILY_QWEN4_EXP,
    FAMILY_COUNT
} Family;

typedef enum { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_DIVIDED } RopeKind;

typedef struct {
    RopeKind kind;
    double theta;
    double factor;       // how far the context is stretched
    double amplitude;    // multiplies cosines and sines
    double sharpness;    // multiplies the scores of latent attention
    int original_length; // the context before stretching
    // A channel that turns at most `slow_turns` times over the original context is stretched, one
    // that turns at least `fast_turns` times is left alone, and those between are blended.
    double slow_turns, fast_turns;
    bool truncate;       // YaRN blends between whole channels
    float divisors[512]; // of each channel's frequency, in ROPE_DIVIDED: GGUF's form of Llama 3
} RopeConfig;

// A layer is a mixer of tokens, then a feed-forward block. Either may be absent.
typedef struct {
    enum { MIXER_NONE, MIXER_ATTENTION, MIXER_RECURRENT } mixer;
    enum { FEED_NONE, FEED_MLP, FEED_EXPERTS } feed;
    bool has_ngrams;   // it begins with a table of them
    bool shares_index; // its attention selects the keys that the last one before it did
} LayerKind;

// All 0 for a model without experts.
typedef struct {
    int layers; // that have them
    int experts, per_token;
    int width, shared_width; // the second is 0 without a shared expert
    int bottleneck;          // channels that routed experts read and write; 0 for the hidden size
    int groups, top_groups;
    bool renormalizes;
    float scale;
} MixtureConfig;

// All 0 for a model without recurrent layers. The heads of a group share a key and a query.
typedef struct {
    int layers;
    int groups, heads; // of the whole layer
    int key_size, value_size;
    int taps;
    bool convolution_bias;
    bool sigmoid_gate;     // on the output, in place of SiLU
    float least_log_decay; // of Kimi delta attention; or 0 for no bound
} RecurrenceConfig;

// All 0 for a model with one residual stream. Streams are gated, or balanced.
typedef struct {
    int count;
    int rank;   // of the gate
    int rounds; // of balancing
    float floor;
} StreamsConfig;

// All 0 for a model without sparse attention.
typedef struct {
    int heads, size;
    int pool, budget; // tokens in a pool; pools that a token may choose
    bool learned;     // the pooling; else it is a mean
} IndexConfig;

// All 0 for a model without tables of n-grams.
typedef struct {
    int layers;
    int order;        // the most tokens in an n-gram
    int heads, width; // a token reads a row of `width` values for each head
    int taps;
    int head_rows;    // a head's rows are a prime from here on
    int row_multiple; // of a whole table
    int parts;        // that a checkpoint cuts it into
    int seed, eos;
} NgramConfig;

// All 0 for a model without latent attention. With it, head_size is that of a query.
typedef struct {
    int size;       // of what is cached for a token, beside the rotated channels
    int query_rank; // 0 if the queries come straight from the residual
    int value_size;
    float norm_epsilon; // of the latent and the low-rank queries
    bool adjacent;      // rope pairs neighbouring channels
} LatentConfig;

typedef struct {
    Family family;
    bool wrapped; // it is the text part of a multimodal model
    DType type;   // what the checkpoint was saved in
    int vocab, hidden, layers;
    int intermediate; // 0 if no layer has a plain MLP
    int heads, kv_heads, head_size;
    int unrotated; // channels of a head that position does not turn
    int max_length;
    float norm_epsilon;
    float swiglu_limit; // or 0
    bool tied;          // the head is the embedding
    bool attention_bias, mlp_bias;
    bool gated_attention; // q_proj also has a gate for each output of a head
    RopeConfig rope;
    QuantConfig quantization;
    int *windows;     // [layers], owned: the keys that a token sees, or 0 for all
    LayerKind *kinds; // [layers], owned
    MixtureConfig mixture;
    RecurrenceConfig recurrence;
    StreamsConfig streams;
    IndexConfig index;
    NgramConfig ngrams;
    LatentConfig latent;
    int prediction_layers; // that a checkpoint may number on after the last layer
} ModelConfig;

// `dir` may also stand for a GGUF file. `overrides` is a JSON object whose fields replace the
// file's, or NULL, or empty.
bool config_load(ModelConfig *config, const char *dir, const char *overrides, Error *err);
void config_clear(ModelConfig *config);

// Names a setting that makes the two compute different things from the same tensors, or is NULL.
const char *config_difference(const ModelConfig *a, const ModelConfig *b);

const char *family_name(Family family);

// What a checkpoint says about generating: where text ends, and how its makers sample.
typedef struct {
    Tokens eos_ids; // of config.json and generation_config.json together
    float temperature, top_p, min_p, repetition_penalty;
    int top_k;
    int max_new_tokens; // the default of max_tokens, or 0
    int token_limit;    // the most that max_tokens can be, or 0
} GenerationConfig;

// Without `use_sampling`, the sampling values are neutral whatever the files say.
bool generation_config_load(GenerationConfig *config, const char *dir, const char *overrides,
                            bool use_sampling, Error *err);

// `json` is an object whose sampling values replace the config's. Its max_new_tokens is a limit
// too. Any other field is refused.
bool generation_config_override(GenerationConfig *config, const char *json, Error *err);
void generation_config_clear(GenerationConfig *config);
