// rouse compare: scores samples with a model as it is, then with its quantization flags, and says
// how far the two lie apart. They run one after the other, so each has the devices to itself.
#include <errno.h>
#include <stdio.h>

#include "common/log.h"
#include "daemon/cli/calibration/divergence.h"
#include "daemon/cli/calibration/interrupt.h"
#include "daemon/cli/calibration/trial.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/serve_flags.h"

typedef struct {
    ServeFlags flags; // of the candidate
    ServeOptions reference;
    DataOptions data_options;
    const char *against;
    bool json;

    Data data;
    Trial trial;
    Passages passages; // in the reference's tokens
    int vocab;
    Divergence *divergence;
} Comparison;

static bool quantizes(const ServeOptions *options) {
    return *options->quantization || *options->quantization_config || quantizes_cache(options) ||
           *options->fake_weights || *options->fake_activations || *options->fake_kv;
}

static void read_flags(Comparison *self, int argc, char **argv) {
    self->data_options = (DataOptions){.count = 64, .length = 512};
    const Flag own[] = {
        DATA_FLAGS(&self->data_options, "64"),
        {"against", FLAG_STRING, &self->against, "MODEL",
         "the reference, if MODEL's own files are quantized (MODEL)"},
        {"json", FLAG_SWITCH, &self->json, NULL, "print one JSON object"},
        {"max-logprobs", FLAG_INT, &self->flags.options.max_logprobs, "N",
         "the likeliest tokens that the KL divergence tells apart (1024)", 1, MAX_LOGPROBS_LIMIT},
        {0},
    };
    const Command command = {
        "compare MODEL --data FILE [FLAGS]",
        "Measures what --quantization, --kv-cache-dtype and --fake-quant cost MODEL: perplexity,\n"
        "KL divergence and top-token agreement, against the same model without them.",
        own};
    model_flags_read(&self->flags, &command, argc, argv);
    ServeOptions *options = &self->flags.options, *reference = &self->reference;
    if (!self->data_options.path)
        usage_error(argv[0], "it needs --data FILE");
    if (!quantizes(options) && !self->against)
        usage_error(argv[0], "there is nothing to compare; give --quantization, --kv-cache-dtype, "
                             "--fake-quant or --against");
    options->log_stats = false;
    options->max_logprobs = options->max_logprobs ?: MAX_LOGPROBS_LIMIT;

    *reference = *options;
    reference->quantization = reference->quantization_config = "";
    reference->fake_weights = reference->fake_activations = reference->fake_kv = "";
    reference->kv_cache_dtype = "none";
    if (self->against) {
        reference->model = self->against;
        reference->revision = NULL;
        reference->names = &self->against;
        reference->name_count = 1;
    }
}

static bool score(Comparison *self, const char *label, Scorer *scorer, Error *err) {
    Trial *trial = &self->trial;
    trial->progress = progress_start_counting(label, self->passages.tokens, "tokens");
    if (!trial_run(trial, &self->passages, 0, self->passages.list.count, scorer, self->divergence,
                   err))
        return FAIL_IN(err, "%s", label);
    progress_finish(&trial->progress);
    trial_clear(trial);
    return true;
}

static bool score_reference(Comparison *self, Error *err) {
    if (!trial_start(&self->trial, &self->reference, err))
        return false;
    const ServedModel *model = &self->trial.service->model;
    if (model->config.quantization.has_weights)
        log_warning("the reference's own weights are quantized; --against names another");
    if (!data_encode(&self->passages, &self->data, model, err))
        return false;
    const size_t scored = self->passages.tokens - self->passages.list.count;
    if (scored == 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "no sample has a second token, and the first cannot be scored");
    self->vocab = model->config.vocab;
    self->divergence = divergence_new(scored, model->max_logprobs, self->vocab, err);
    return self->divergence && score(self, "scoring the reference", divergence_add_reference, err);
}

static bool are_equal(const Passages *a, const Passages *b) {
    bool equal = a->list.count == b->list.count;
    for (size_t i = 0; equal && i < a->list.count; i++) {
        const Tokens *x = &a->list.items[i].ids, *y = &b->list.items[i].ids;
        equal =
            x->count == y->count && memcmp(x->items, y->items, x->count * sizeof *x->items) == 0;
    }
    return equal;
}

// Two models can be compared only if their ids mean the same.
static bool check_tokens(const Comparison *self, const ServedModel *model, Error *err) {
    if (model->config.vocab != self->vocab)
        return FAIL(err, CODE_INVALID_ARGUMENT, "MODEL has %d token ids, but --against has %d",
                    model->config.vocab, self->vocab);
    Passages own = {0};
    const bool ok = data_encode(&own, &self->data, model, err) &&
                    (are_equal(&own, &self->passages) ||
                     FAIL(err, CODE_INVALID_ARGUMENT,
                          "MODEL and --against make different tokens of the samples; if their ids "
                          "mean the same, give both one --tokenizer and one --max-model-len"));
    passages_clear(&own);
    return ok;
}

static bool score_candidate(Comparison *self, Error *err) {
    return trial_start(&self->trial, &self->flags.options, err) &&
           (!self->against || check_tokens(self, &self->trial.service->model, err)) &&
           score(self, "scoring the quantized model", divergence_add_candidate, err);
}

static void print_json(const Comparison *self, const Verdict *verdict) {
    json_t *report = json_pack(
        "{sI sI sf sf sf sf sf sf sf si sb sf sf}", "samples",
        (json_int_t)self->passages.list.count, "tokens", (json_int_t)verdict->tokens,
        "reference_perplexity", verdict->reference_perplexity, "perplexity", verdict->perplexity,
        "perplexity_change", verdict->change, "perplexity_change_error", verdict->change_error,
        "kl_mean", verdict->kl_mean, "kl_p99", verdict->kl_p99, "kl_max", verdict->kl_max,
        "kl_top_tokens", verdict->top, "kl_is_exact", verdict->top == self->vocab, "kl_coverage",
        verdict->coverage, "top_token_agreement", verdict->agreement);
    json_dumpf(report, stdout, JSON_REAL_PRECISION(8));
    putchar('\n');
    json_decref(report);
}

static void print_table(const Comparison *self, const Verdict *verdict) {
    printf("tokens scored   %zu, in %zu samples\n", verdict->tokens, self->passages.list.count);
    printf("perplexity      %.5g, against %.5g: %+.2f%% +/- %.2f\n", verdict->perplexity,
           verdict->reference_perplexity, 100 * verdict->change, 100 * verdict->change_error);
    printf("same top token  %.2f%%\n", 100 * verdict->agreement);
    printf("KL divergence   mean %.3g, 99th percentile %.3g, largest %.3g\n", verdict->kl_mean,
           verdict->kl_p99, verdict->kl_max);
    if (verdict->top < self->vocab)
        printf("                a lower bound: tokens outside either model's top %d count as one,\n"
               "                and had %.2f%% of the reference's probability\n",
               verdict->top, 100 * (1 - verdict->coverage));
}

static bool report(const Comparison *self, Error *err) {
    const Verdict verdict = divergence_verdict(self->divergence);
    (self->json ? print_json : print_table)(self, &verdict);
    return fflush(stdout) == 0 ||
           FAIL(err, CODE_UNAVAILABLE, "cannot write the report: %s", strerror(errno));
}

int command_compare(int argc, char **argv) {
    Comparison self = {0};
    read_flags(&self, argc, argv);
    interrupt_catch();
    Error err;
    const bool ok = data_read(&self.data, &self.data_options, &err) &&
                    score_reference(&self, &err) && score_candidate(&self, &err) &&
                    report(&self, &err);
    if (!ok)
        log_error("%s", err.message);
    trial_clear(&self.trial);
    divergence_free(self.divergence);
    passages_clear(&self.passages);
    data_clear(&self.data);
    serve_flags_clear(&self.flags);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
