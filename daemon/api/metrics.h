// What the server has done so far, as Prometheus reads it, under vLLM's names and buckets.
#pragma once

#include "daemon/engine/lifecycle.h"

typedef enum {
    FIRST_TOKEN_SECONDS,
    INTER_TOKEN_SECONDS,
    SECONDS_PER_TOKEN,
    TOTAL_SECONDS,
    QUEUE_SECONDS,
    INFERENCE_SECONDS,
    PREFILL_SECONDS,
    DECODE_SECONDS,
    PROMPT_TOKENS,
    GENERATED_TOKENS,
    LONGEST_SAMPLE_TOKENS,
    ASKED_TOKENS,
    ASKED_SAMPLES,
    STEP_TOKENS,
    HISTOGRAM_COUNT,
} HistogramName;

typedef enum { ENDED_STOP, ENDED_LENGTH, ENDED_ABORT, ENDED_ERROR, ENDING_COUNT } Ending;

enum { MAX_BUCKETS = 24 };

typedef struct {
    uint64_t buckets[MAX_BUCKETS + 1]; // not cumulative
    double sum;
} Histogram;

// All zeros to begin with. As in vLLM, each sample counts as a request.
typedef struct {
    Histogram histograms[HISTOGRAM_COUNT];
    uint64_t endings[ENDING_COUNT];
    uint64_t not_finite;               // requests that failed for their logits
    double idle_seconds, busy_seconds; // of rank 0's device
    double turnaround_seconds;         // of CPU time, from steps' results to the next plans
} Metrics;

void metrics_observe(Metrics *metrics, HistogramName name, double value);

// Appends the page, in the text format of version 0.0.4.
void metrics_write(Text *out, const Metrics *metrics, const EngineStats *stats,
                   const EngineConfig *sizes, const Lifecycle *lifecycle, const char *model_name);
