#include "daemon/engine/speculation.h"

#include "common/number.h"

#define FIRST_HIT_RATE 0.6F
#define LONE_CHANCE 0.25F // of being accepted, at which a lone sequence's draft pays for its row
#define FULL_CHANCE 0.75F // and one in the largest batch

enum {
    SEQUENCE_MEMORY = 8, // drafts that a hit rate mostly reflects
    SHARED_MEMORY = 64,
    SHORTEST_PAUSE = 16, // tokens
    LONGEST_PAUSE = 256,
};

Speculation speculation_start(const SpeculationConfig *config) {
    return (Speculation){*config, FIRST_HIT_RATE};
}

static void note(float *hit_rate, bool hit, int memory) {
    *hit_rate += ((float)hit - *hit_rate) / (float)memory;
}

// ---- N-grams

// The position after the longest earlier occurrence of the last tokens, and the latest among
// equals; or 0.
static int find_source(const SpeculationConfig *config, const Sequence *sequence) {
    const int length = sequence_length(sequence);
    const int32_t last = sequence_token(sequence, length - 1);
    int source = 0, best = config->shortest_match - 1;
    for (int end = length - 1; end > best && best < config->longest_match; end--) {
        if (sequence_token(sequence, end - 1) != last)
            continue;
        int match = 1;
        while (match < MIN(config->longest_match, end) &&
               sequence_token(sequence, end - 1 - match) ==
                   sequence_token(sequence, length - 1 - match))
            match++;
        if (match > best) {
            best = match;
            source = end;
        }
    }
    return source;
}

// The new tokens show whether the source was right, drafted or not. So finding out costs no row.
static void follow_source(const SpeculationConfig *config, Sequence *sequence) {
    Hunch *hunch = &sequence->hunch;
    const int length = sequence_length(sequence);
    if (hunch->seen == length)
        return;
    for (int at = hunch->seen; hunch->source > 0 && at < length; at++) {
        const bool hit = sequence_token(sequence, at) == sequence_token(sequence, hunch->source);
        note(&hunch->hit_rate, hit, SEQUENCE_MEMORY);
        hunch->source = hit ? hunch->source + 1 : 0;
    }
    if (hunch->source == 0)
        hunch->source = find_source(config, sequence);
}

// ---- Proposing

// A draft counts only if all before it are right. `unknown` tokens in flight are guessed too.
static int worthwhile_drafts(const Speculation *self, float hit_rate, int unknown, int running) {
    const float load = (float)(running - 1) / (float)self->config.max_batch;
    const float bar = LONE_CHANCE + (FULL_CHANCE - LONE_CHANCE) * load;
    int guesses = 0;
    float chance = hit_rate;
    for (; guesses < unknown + self->config.drafts && chance >= bar; guesses++)
        chance *= hit_rate;
    return MAX(guesses - unknown, 0);
}

int speculation_propose(Speculation *self, int32_t drafts[MAX_DRAFTS], Sequence *sequence,
                        int running) {
    Hunch *hunch = &sequence->hunch;
    const int length = sequence_length(sequence), row = sequence_next_row(sequence);
    // The last row is left to a step of its own, which ends the sequence as it is planned.
    const int room = sequence->request->max_rows - row - 2;
    if (room <= 0 || sequence->request->bad_word_count > 0)
        return 0;
    if (hunch->seen == 0)
        hunch->hit_rate = self->hit_rate;

    if (speculation_needs_ranks(self)) {
        hunch->seen = length;
        const int worth = worthwhile_drafts(self, hunch->hit_rate, 0, running);
        const int count = MIN(MAX(worth, length >= hunch->resume_at), room);
        for (int i = 0; i < count; i++)
            drafts[i] = PLAN_DRAFT;
        return count;
    }

    follow_source(&self->config, sequence);
    hunch->seen = length;
    if (hunch->source == 0)
        return 0;
    const int unknown = row + 1 - length, period = length - hunch->source;
    const int count = MIN(worthwhile_drafts(self, hunch->hit_rate, unknown, running), room);
    for (int i = 0; i < count; i++)
        drafts[i] = sequence_token(sequence, hunch->source + (unknown + i) % period);
    return count;
}

// Only a try shows whether the ranks' drafts have become better, so tries get rarer as they fail.
void speculation_learn(Speculation *self, Sequence *sequence, int drafts, int accepted) {
    self->counts.spans++;
    self->counts.tokens += drafts;
    for (int i = 0; i < accepted; i++)
        self->counts.accepted[i]++;
    if (!speculation_needs_ranks(self))
        return;
    Hunch *hunch = &sequence->hunch;
    for (int i = 0; i < MIN(accepted + 1, drafts); i++) {
        note(&hunch->hit_rate, i < accepted, SEQUENCE_MEMORY);
        note(&self->hit_rate, i < accepted, SHARED_MEMORY);
    }
    if (accepted > 0)
        hunch->pause = 0;
    else if (hunch->pause == 0 || sequence_length(sequence) >= hunch->resume_at)
        hunch->pause = MIN(MAX(2 * hunch->pause, SHORTEST_PAUSE), LONGEST_PAUSE);
    hunch->resume_at = sequence_length(sequence) + hunch->pause;
}
