#include "daemon/api/metrics.h"

#include <stdarg.h>
#include <stdio.h>

#include "daemon/text/unicode.h"

// Upper bounds. A zero ends each list.
typedef double Bounds[MAX_BUCKETS + 1];
static const Bounds first_token = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                   0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                   20,    40,    80,   160,  640,  2560};
// vLLM's start at 10 ms, which would hold every token of a fast model.
static const Bounds per_token = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1,
                                 0.15,  0.2,    0.3,   0.4,  0.5,   0.75, 1,     2.5,
                                 5,     7.5,    10,    20,   40,    80};
static const Bounds latency = {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                               30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
static const Bounds lengths = {1,   2,   5,   10,  20,  50,  100, 200, 500,
                               1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5};
static const Bounds samples = {1, 2, 5, 10, 20};
static const Bounds step_sizes = {1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384};

static const struct {
    const char *name, *help;
    const double *bounds;
} histograms[HISTOGRAM_COUNT] = {
    [FIRST_TOKEN_SECONDS] = {"time_to_first_token_seconds", "From arrival to the first token.",
                             first_token},
    [INTER_TOKEN_SECONDS] = {"inter_token_latency_seconds", "Between a sample's tokens.",
                             per_token},
    [SECONDS_PER_TOKEN] = {"request_time_per_output_token_seconds",
                           "A sample's mean time between tokens.", per_token},
    [TOTAL_SECONDS] = {"e2e_request_latency_seconds", "From arrival to the last token.", latency},
    [QUEUE_SECONDS] = {"request_queue_time_seconds", "From the queue's end to the first step.",
                       latency},
    [INFERENCE_SECONDS] = {"request_inference_time_seconds",
                           "From the first step to the last token.", latency},
    [PREFILL_SECONDS] = {"request_prefill_time_seconds", "From the first step to the first token.",
                         latency},
    [DECODE_SECONDS] = {"request_decode_time_seconds", "From the first token to the last.",
                        latency},
    [PROMPT_TOKENS] = {"request_prompt_tokens", "Tokens in a sample's prompt.", lengths},
    [GENERATED_TOKENS] = {"request_generation_tokens", "Tokens in a sample.", lengths},
    [LONGEST_SAMPLE_TOKENS] = {"request_max_num_generation_tokens",
                               "Tokens in a prompt's longest sample.", lengths},
    [ASKED_TOKENS] = {"request_params_max_tokens", "The most tokens that a sample could have had.",
                      lengths},
    [ASKED_SAMPLES] = {"request_params_n", "Samples of a prompt.", samples},
    [STEP_TOKENS] = {"iteration_tokens_total", "Tokens in a step.", step_sizes},
};

void metrics_observe(Metrics *metrics, HistogramName name, double value) {
    const double *bounds = histograms[name].bounds;
    int bucket = 0;
    while (bounds[bucket] != 0 && value > bounds[bucket])
        bucket++;
    metrics->histograms[name].buckets[bucket]++;
    metrics->histograms[name].sum += value;
}

typedef struct {
    Text *out;
    Text labels; // those that every line has
} Page;

static void PRINTF_LIKE(2) print(Page *page, const char *format, ...) {
    char line[512];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    text_append(page->out, span_of(line));
}

static void write_family(Page *page, const char *name, const char *type, const char *help) {
    print(page, "# HELP vllm:%s %s\n# TYPE vllm:%s %s\n", name, help, name, type);
}

// `more_labels` is empty, or starts with a comma.
static void write_line(Page *page, const char *name, const char *suffix, const char *more_labels,
                       double value) {
    print(page, "vllm:%s%s{", name, suffix);
    text_append(page->out, span_of_text(&page->labels));
    print(page, "%s} %.16g\n", more_labels, value);
}

static void write_gauge(Page *page, const char *name, const char *help, const char *more_labels,
                        double value) {
    write_family(page, name, "gauge", help);
    write_line(page, name, "", more_labels, value);
}

static void write_counter(Page *page, const char *name, const char *help, uint64_t value) {
    write_family(page, name, "counter", help);
    write_line(page, name, "", "", (double)value);
}

static void write_histogram(Page *page, const char *name, HistogramName which,
                            const Metrics *metrics) {
    const Histogram *histogram = &metrics->histograms[which];
    const double *bounds = histograms[which].bounds;
    write_family(page, name, "histogram", histograms[which].help);
    uint64_t count = 0;
    for (int i = 0; i == 0 || bounds[i - 1] != 0; i++) {
        // Queries match a bound by its spelling, which is Python's.
        char label[32] = ",le=\"+Inf\"";
        if (bounds[i] != 0)
            snprintf(label, sizeof label, ",le=\"%g%s\"", bounds[i],
                     bounds[i] == (int)bounds[i] ? ".0" : "");
        count += histogram->buckets[i];
        write_line(page, name, "_bucket", label, (double)count);
    }
    write_line(page, name, "_count", "", (double)count);
    write_line(page, name, "_sum", "", histogram->sum);
}

static void write_cache(Page *page, const EngineStats *stats, const EngineConfig *sizes) {
    const double usage = (double)stats->used_blocks / sizes->blocks;
    const uint64_t queries = sizes->prefix_caching ? stats->prompt_tokens : 0;
    char labels[160];
    snprintf(labels, sizeof labels,
             ",block_size=\"%d\",enable_prefix_caching=\"%s\",kv_cache_size_tokens=\"%d\""
             ",num_gpu_blocks=\"%d\"",
             sizes->block_size, sizes->prefix_caching ? "True" : "False",
             sizes->blocks * sizes->block_size, sizes->blocks);
    write_gauge(page, "cache_config_info", "The KV cache's size, in its labels.", labels, 1);
    write_gauge(page, "kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", "",
                usage);
    write_counter(page, "prefix_cache_queries_total", "Prompt tokens looked up.", queries);
    write_counter(page, "prefix_cache_hits_total", "Prompt tokens found.", stats->cached_tokens);

    // vLLM's router still reads the names that these once had.
    write_gauge(page, "gpu_cache_usage_perc", "See kv_cache_usage_perc.", "", usage);
    write_counter(page, "gpu_prefix_cache_queries_total", "See prefix_cache_queries_total.",
                  queries);
    write_counter(page, "gpu_prefix_cache_hits_total", "See prefix_cache_hits_total.",
                  stats->cached_tokens);
    write_gauge(page, "gpu_prefix_cache_hit_rate", "Hits over queries, since the start.", "",
                queries ? (double)stats->cached_tokens / (double)queries : 0);
}

static void write_records(Page *page, const EngineStats *stats, const EngineConfig *sizes) {
    write_gauge(page, "state_records", "Records of recurrent state.", "", sizes->records);
    write_gauge(page, "state_records_usage_perc", "The share of them in use, from 0 to 1.", "",
                (double)stats->used_records / sizes->records);
    write_gauge(page, "state_snapshots", "Those that the prefix cache can find.", "",
                stats->snapshots);
}

static void write_drafts(Page *page, const DraftCounts *counts, int places) {
    const char *name = "spec_decode_num_accepted_tokens_per_pos_total";
    write_family(page, name, "counter", "Drafted tokens that were right, by their place.");
    uint64_t accepted = 0;
    for (int i = 0; i < places; i++) {
        char label[32];
        snprintf(label, sizeof label, ",position=\"%d\"", i);
        write_line(page, name, "", label, (double)counts->accepted[i]);
        accepted += counts->accepted[i];
    }
    write_counter(page, "spec_decode_num_accepted_tokens_total", "All of those.", accepted);
    write_counter(page, "spec_decode_num_draft_tokens_total", "Tokens drafted.", counts->tokens);
    write_counter(page, "spec_decode_num_drafts_total", "Runs of them.", counts->spans);
}

static void write_requests(Page *page, const Metrics *metrics, const EngineStats *stats) {
    write_gauge(page, "num_requests_running", "Sequences that run.", "", stats->running);
    write_gauge(page, "num_requests_waiting", "Sequences that wait.", "", stats->waiting);
    write_gauge(page, "num_requests_waiting_by_reason", "Sequences that wait, and why.",
                ",reason=\"capacity\"", stats->waiting);
    write_counter(page, "num_preemptions_total", "Preemptions.", stats->preemptions);
    write_counter(page, "prompt_tokens_total", "Tokens of prompts.", stats->prompt_tokens);
    write_counter(page, "generation_tokens_total", "Tokens sampled.", stats->generated_tokens);
    write_counter(page, "corrupted_requests_total",
                  "Requests that failed because their logits were not finite.",
                  metrics->not_finite);

    static const char *const reasons[ENDING_COUNT] = {
        ",finished_reason=\"stop\"", ",finished_reason=\"length\"", ",finished_reason=\"abort\"",
        ",finished_reason=\"error\""};
    write_family(page, "request_success_total", "counter", "Samples that have ended, and why.");
    for (int i = 0; i < ENDING_COUNT; i++)
        write_line(page, "request_success_total", "", reasons[i], (double)metrics->endings[i]);
}

static void write_seconds(Page *page, const char *name, const char *help, double seconds) {
    write_family(page, name, "counter", help);
    write_line(page, name, "", "", seconds);
}

static void write_steps(Page *page, const Metrics *metrics) {
    write_seconds(page, "device_busy_seconds_total", "Time that rank 0's device spent in steps.",
                  metrics->busy_seconds);
    write_seconds(page, "device_idle_seconds_total", "Time that it spent between them.",
                  metrics->idle_seconds);
    write_seconds(page, "step_turnaround_seconds_total",
                  "The coordinator's CPU time from each step's result to the next plan.",
                  metrics->turnaround_seconds);
}

static void write_lifecycle(Page *page, const Lifecycle *lifecycle) {
    const Residence residence = lifecycle->residence;
    const char *name = "engine_sleep_state";
    write_family(page, name, "gauge", "1 for the state that the server is in.");
    write_line(page, name, "", ",sleep_state=\"awake\"",
               !lifecycle->paused && residence_is_awake(residence));
    write_line(page, name, "", ",sleep_state=\"weights_offloaded\"", residence.weights_level == 1);
    write_line(page, name, "", ",sleep_state=\"discard_all\"", residence.weights_level == 2);
    write_gauge(page, "missing_tensors", "Tensors that the weights lack.", "", lifecycle->missing);
    write_counter(page, "weight_updates_total", "Weight updates completed.", lifecycle->updates);
    write_counter(page, "rank_restarts_total", "Restarts of the ranks.", lifecycle->restarts);
}

void metrics_write(Text *out, const Metrics *metrics, const EngineStats *stats,
                   const EngineConfig *sizes, const Lifecycle *lifecycle, const char *model_name) {
    Page page = {out};
    text_append(&page.labels, span_of("engine=\"0\",model_name=\""));
    for (const char *c = model_name; *c; c++) {
        if (strchr("\\\"\n", *c))
            VEC_PUSH(&page.labels, '\\');
        VEC_PUSH(&page.labels, (char)(*c == '\n' ? 'n' : *c));
    }
    VEC_PUSH(&page.labels, '"');

    write_requests(&page, metrics, stats);
    write_cache(&page, stats, sizes);
    if (sizes->records > 0)
        write_records(&page, stats, sizes);
    if (sizes->speculation.drafts > 0)
        write_drafts(&page, &stats->drafts, sizes->speculation.drafts);
    write_steps(&page, metrics);
    write_lifecycle(&page, lifecycle);
    for (HistogramName name = 0; name < HISTOGRAM_COUNT; name++)
        write_histogram(&page, histograms[name].name, name, metrics);
    write_histogram(&page, "time_per_output_token_seconds", INTER_TOKEN_SECONDS, metrics); // older
    VEC_FREE(&page.labels);
}
