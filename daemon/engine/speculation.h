// Decides which sequences have drafts checked in a step, and how many, and finds the drafts that
// are n-grams. Nothing here can change a result. docs/speculation.md explains the policies.
#pragma once

#include "daemon/engine/plan.h"

typedef struct {
    SpeculationConfig config;
    float hit_rate; // of all sequences together, which a new one starts from
    DraftCounts counts;
} Speculation;

Speculation speculation_start(const SpeculationConfig *config);

static inline bool speculation_is_on(const Speculation *self, int running) {
    return self->config.drafts > 0 && running <= self->config.max_batch;
}

// The ranks draft from a sequence's last token, so no step may be in flight then.
static inline bool speculation_needs_ranks(const Speculation *self) {
    return self->config.longest_match == 0;
}

// Gives the drafts that are worth checking after the next row of a decoding sequence, and returns
// how many they are. It may be called again with the same outcome.
int speculation_propose(Speculation *self, int32_t drafts[MAX_DRAFTS], Sequence *sequence,
                        int running);

// Takes the outcome of a span's drafts, before its tokens are appended.
void speculation_learn(Speculation *self, Sequence *sequence, int drafts, int accepted);
