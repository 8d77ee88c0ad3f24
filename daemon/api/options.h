// The settings of a server, as `rouse serve` reads them. docs/flags.md explains each.
#pragma once

#include <stdint.h>

#include "daemon/chat/reply_parser.h"
#include "daemon/engine/engine.h"
#include "daemon/group/group.h"
#include "proto/rouse.pb-c.h"

#define DEFAULT_RPC_ENDPOINT "tcp://127.0.0.1:7683"

enum { MAX_LOGPROBS_LIMIT = 1024 }; // the most that the ranks' samplers report

// vLLM's name for the mode.
static inline const char *logprobs_mode_name(Rouse__LogprobsMode mode) {
    static const char *const names[] = {"raw_logprobs", "processed_logprobs", "raw_logits",
                                        "processed_logits"};
    return names[mode - ROUSE__LOGPROBS_MODE__RAW];
}

typedef struct {
    const char *method;           // "ngram", "draft_model", "mtp", or "" for none
    const char *model, *revision; // of a draft model; or NULL
    const char *quantization;     // "" follows the target
    SpeculationConfig sizes;      // a max_batch of 0 leaves it to the device
} SpeculationOptions;

// Drafts are cheap while a step is bound by reading the weights, which ends far sooner on a CPU.
static inline SpeculationConfig speculation_sizes(const SpeculationOptions *options, bool on_gpu) {
    SpeculationConfig sizes = options->sizes;
    if (sizes.max_batch == 0)
        sizes.max_batch = on_gpu ? 32 : 4;
    return sizes;
}

typedef struct {
    const char *quantization, *quantization_config;
    const char *model, *revision, *tokenizer, *config_overrides, *generation_overrides;
    const char *const *names; // that requests may call the model; the first is in replies
    size_t name_count;
    bool dummy_weights, skip_tokenizer, model_sampling_defaults;
    GroupOptions group;

    const char *device, *dtype, *kv_cache_dtype, *ngram_table;
    const char *fake_weights, *fake_activations, *fake_kv; // "fp8", "nvfp4" or ""
    bool observes;                                         // the ranks keep maxima, to calibrate
    bool expert_parallel;
    int threads;
    bool eager, deterministic;
    int64_t seed;

    // Zero, or for the length -1, leaves a size to the model or the device.
    int64_t max_length, max_rows, cache_bytes;
    int max_slots, block_size, blocks, records;
    int snapshot_interval; // tokens
    double memory_fraction;
    bool prefix_caching, overlap;
    SpeculationOptions speculation;

    int max_logprobs; // -1 for MAX_LOGPROBS_LIMIT
    Rouse__LogprobsMode logprobs_mode;
    const char *chat_template, *chat_template_kwargs; // or NULL
    ToolForm tool_form;                               // TOOLS_ANY follows the template
    bool split_reasoning;
    bool tokens_as_ids, report_cached_tokens, return_experts; // over HTTP

    double transfer_timeout;   // seconds for which a trainer may be silent
    const char *packed_layout; // "auto", "plain" or "aligned"

    int max_open_samples;
    bool log_stats;
    double shutdown_timeout;
} ServeOptions;
