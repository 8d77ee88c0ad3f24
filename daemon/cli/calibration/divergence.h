// How far one model's predictions lie from those of a reference, token by token.
//
// The ranks report only the likeliest tokens. So the KL divergence is taken over those that both
// models list, with all other tokens as one outcome. That is never more than the divergence over
// the whole vocabulary, and equal to it when the lists are whole.
#pragma once

#include "daemon/engine/engine.h"

typedef struct Divergence Divergence;

// For so many scored tokens, each with its `top` likeliest.
Divergence *divergence_new(size_t tokens, int top, int vocab, Error *err);
void divergence_free(Divergence *self);

// Both are Scorers. The reference's scores must all come first.
void divergence_add_reference(void *divergence, size_t index, const Output *score);
void divergence_add_candidate(void *divergence, size_t index, const Output *score);

typedef struct {
    size_t tokens;
    int top;
    double reference_perplexity, perplexity;
    double change, change_error; // as shares; the standard error takes the tokens as independent
    double kl_mean, kl_p99, kl_max;
    double coverage;  // the reference's mean probability of the tokens that both models list
    double agreement; // the share of tokens for which both find the same one likeliest
} Verdict;

Verdict divergence_verdict(const Divergence *self);
