#include "daemon/cli/calibration/divergence.h"

#include <math.h>

#include "common/log.h"
#include "common/number.h"

#define MAX_KEPT_BYTES (8 * GIB)

// Logprobs are float32, so the rest of a sum of probabilities is noise below this.
#define LEAST_REST 1e-6

typedef struct {
    int32_t id;
    float logprob;
} Likely;

typedef struct {
    float reference_logprob, logprob; // of the text's own token
    float kl, coverage;
    bool agrees;
} Place;

struct Divergence {
    size_t tokens;
    int top;
    Place *places;
    Likely *kept;    // [tokens][top], of the reference
    float *logprobs; // [vocab]: the candidate's at one place, and NaN elsewhere
};

Divergence *divergence_new(size_t tokens, int top, int vocab, Error *err) {
    const size_t bytes = tokens * top * sizeof(Likely);
    Likely *kept = bytes <= MAX_KEPT_BYTES ? malloc(bytes) : NULL;
    if (!kept) {
        error_set(err, CODE_RESOURCE_EXHAUSTED,
                  "the reference's logprobs would take %s, and the limit is %s or the host's "
                  "memory; lower --num-samples or --max-logprobs",
                  byte_size(bytes).text, byte_size(MAX_KEPT_BYTES).text);
        return NULL;
    }
    Divergence *self = NEW(Divergence);
    *self = (Divergence){tokens, top, NEW_ARRAY(Place, tokens), kept, NEW_ARRAY(float, vocab)};
    for (int id = 0; id < vocab; id++)
        self->logprobs[id] = NAN;
    return self;
}

void divergence_free(Divergence *self) {
    if (!self)
        return;
    free(self->places);
    free(self->kept);
    free(self->logprobs);
    free(self);
}

void divergence_add_reference(void *divergence, size_t index, const Output *score) {
    const Divergence *self = divergence;
    self->places[index].reference_logprob = score->logprob;
    for (int i = 0; i < self->top; i++)
        self->kept[index * self->top + i] = (Likely){score->top_ids[i], score->top_logprobs[i]};
}

// One outcome's share of the divergence. The last two terms sum to 0 over all outcomes. They make
// each share positive, and cancel an error in either model's normalization.
static double kl_term(double log_p, double log_q) {
    return exp(log_p) * (log_p - log_q) - exp(log_p) + exp(log_q);
}

void divergence_add_candidate(void *divergence, size_t index, const Output *score) {
    const Divergence *self = divergence;
    const Likely *reference = &self->kept[index * self->top];
    for (int i = 0; i < self->top; i++)
        self->logprobs[score->top_ids[i]] = score->top_logprobs[i];
    double kl = 0, p_listed = 0, q_listed = 0;
    for (int i = 0; i < self->top; i++) {
        const double log_p = reference[i].logprob, log_q = self->logprobs[reference[i].id];
        if (isnan(log_q))
            continue;
        kl += kl_term(log_p, log_q);
        p_listed += exp(log_p);
        q_listed += exp(log_q);
    }
    for (int i = 0; i < self->top; i++)
        self->logprobs[score->top_ids[i]] = NAN;
    kl += kl_term(log(fmax(1 - p_listed, LEAST_REST)), log(fmax(1 - q_listed, LEAST_REST)));

    Place *place = &self->places[index];
    *place = (Place){place->reference_logprob, score->logprob, (float)fmax(kl, 0),
                     (float)fmin(p_listed, 1), score->top_ids[0] == reference[0].id};
}

static int by_value(const void *left, const void *right) {
    const float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

// A broken model's figures stay finite, as JSON needs.
static double bounded_exp(double x) {
    return exp(fmin(x, 300));
}

Verdict divergence_verdict(const Divergence *self) {
    const double count = (double)self->tokens;
    Verdict verdict = {self->tokens, self->top};
    float *kls = NEW_ARRAY(float, self->tokens);
    double reference_loss = 0, rise = 0, rise_squares = 0;
    for (size_t i = 0; i < self->tokens; i++) {
        const Place *place = &self->places[i];
        const double own_rise = (double)place->reference_logprob - place->logprob;
        reference_loss -= place->reference_logprob;
        rise += own_rise;
        rise_squares += own_rise * own_rise;
        verdict.kl_mean += kls[i] = place->kl;
        verdict.coverage += place->coverage;
        verdict.agreement += place->agrees;
    }
    verdict.kl_mean /= count;
    verdict.coverage /= count;
    verdict.agreement /= count;
    qsort(kls, self->tokens, sizeof *kls, by_value);
    verdict.kl_p99 = kls[CEIL_DIV(self->tokens * 99, 100) - 1];
    verdict.kl_max = kls[self->tokens - 1];
    free(kls);

    const double variance = fmax(rise_squares - rise * rise / count, 0) / fmax(count - 1, 1);
    verdict.reference_perplexity = bounded_exp(reference_loss / count);
    verdict.perplexity = bounded_exp((reference_loss + rise) / count);
    verdict.change = bounded_exp(rise / count) - 1;
    verdict.change_error = (1 + verdict.change) * sqrt(variance / count);
    return verdict;
}
