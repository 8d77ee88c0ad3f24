// The sampler of kernels/sampling.h. One thread does a whole pick. Nothing is sorted: top-k and
// top-p find their thresholds by counting, and vector comparisons skip the tokens below those.
#include <float.h>

#include "kernels/cpu/vector/vector.h"
#include "kernels/sampling.h"

// The logits or scores of all tokens. A dropped token has -inf.
typedef struct {
    const float *values;
    int count;
} Scores;

INLINE Vec load_scores(Scores scores, int id) {
    return vec_load_within(scores.values, id, scores.count, -INFINITY);
}

// Takes the lowest set bit out of a mask of lanes, and returns its lane.
INLINE int pop_lane(unsigned *lanes) {
    const int lane = __builtin_ctz(*lanes);
    *lanes &= *lanes - 1;
    return lane;
}

static bool all_finite(Scores scores) {
    Vec zeros = vec_of(0); // a finite number times 0 is 0; anything else gives NaN
    for (int id = 0; id < scores.count; id += LANES)
        zeros += vec_load_within(scores.values, id, scores.count, 0) * 0;
    return vec_at_least(zeros, vec_of(0)) == (1U << LANES) - 1;
}

// The lowest id that has the largest score.
static int best_of(Scores scores) {
    Vec top = vec_of(-INFINITY);
    for (int id = 0; id < scores.count; id += LANES)
        top = vec_max(load_scores(scores, id), top);
    top = vec_of(vec_largest(top));
    for (int id = 0; id < scores.count; id += LANES) {
        unsigned lanes = vec_at_least(load_scores(scores, id), top);
        if (lanes)
            return id + pop_lane(&lanes);
    }
    return 0;
}

// Stages 1 to 3.
static void mask_and_penalize(float *out, const float *logits, const Cpu *cpu, const Pick *pick) {
    const Slot *slot = &cpu->work.slots[pick->slot];
    const int sampled = cpu->limits.sampled_vocab;
    memcpy(out, logits, sampled * sizeof *out);
    const LogitBias *biases = cpu_biases(cpu, pick->slot);
    for (int i = 0; i < slot->bias_count; i++)
        if (biases[i].id < sampled)
            out[biases[i].id] += biases[i].value;
    for (int id = sampled; id < cpu->limits.vocab; id++)
        out[id] = -INFINITY;
    for (int i = 0; i < pick->ban_count; i++) {
        const Ban ban = cpu->batch->bans[pick->first_ban + i];
        if (sampling_ban_holds(ban, slot->last_token))
            out[ban.id] = -INFINITY;
    }
    if (!slot->has_marks)
        return;
    const uint32_t *marks = cpu_marks(cpu, pick->slot);
    const uint32_t needed = slot->has_allowed ? MARK_ALLOWED : 0;
    const uint32_t barred = pick->position < slot->sampling.min_length ? MARK_STOP : 0;
    for (int id = 0; id < sampled; id++) {
        if ((marks[id] & (needed | barred)) != needed)
            out[id] = -INFINITY;
        else if (marks[id] != 0)
            out[id] = sampling_penalize(out[id], marks[id], &slot->sampling);
    }
}

static float score_with_magnitude(uint32_t bits) {
    float magnitude;
    memcpy(&magnitude, &bits, sizeof magnitude);
    return -magnitude;
}

// Tokens weigh 1 each, or their probability in fixed point: sums of integers are exact.
typedef enum { BY_COUNT, BY_PROBABILITY } Weighing;

enum { MAGNITUDE_BITS = 31, FIRST_DIGIT_BITS = 11, DIGIT_BITS = 10 };

// Adds the weights of the scores from `low` to `high` to the bins of their digits.
static void tally(uint64_t *bins, int shift, int digit_bits, Scores scores, float low, float high,
                  Weighing weighing) {
    for (int id = 0; id < scores.count; id += LANES) {
        const Vec values = load_scores(scores, id);
        unsigned lanes = vec_at_least(values, vec_of(low)) & vec_at_least(vec_of(high), values);
        if (!lanes)
            continue;
        const Bits digits = ((Bits)values & 0x7fffffff) >> shift & ((1U << digit_bits) - 1);
        const Vec weights = weighing == BY_COUNT ? vec_of(1) : vec_exp(values) * 0x1p40F;
        while (lanes) {
            const int lane = pop_lane(&lanes);
            bins[digits[lane]] += (int64_t)weights[lane];
        }
    }
}

// Among the scores from `floor` to 0, finds the largest t such that those of at least t reach the
// goal: a count of tokens, or a share of their probability. The bits of t's magnitude are found in
// three digits, from the top.
static float find_threshold(Scores scores, float floor, Weighing weighing, double goal) {
    uint64_t wanted = (uint64_t)goal;
    uint32_t found = 0;
    for (int unknown = MAGNITUDE_BITS; unknown > 0;) {
        const bool first = unknown == MAGNITUDE_BITS;
        const int digit_bits = first ? FIRST_DIGIT_BITS : DIGIT_BITS, digits = 1 << digit_bits;
        const float low = first ? floor : score_with_magnitude(found + (1U << unknown) - 1);
        unknown -= digit_bits;
        uint64_t bins[1 << FIRST_DIGIT_BITS] = {0};
        tally(bins, unknown, digit_bits, scores, MAX(low, floor), score_with_magnitude(found),
              weighing);
        if (first && weighing == BY_PROBABILITY) {
            uint64_t total = 0;
            for (int i = 0; i < digits; i++)
                total += bins[i];
            wanted = (uint64_t)ceil(goal * (double)total);
        }
        int digit = 0;
        for (; digit < digits && bins[digit] < wanted; digit++)
            wanted -= bins[digit];
        if (digit == digits)
            return floor; // there are fewer tokens than were asked for
        found |= (uint32_t)digit << unknown;
    }
    return score_with_magnitude(found);
}

// Stages 6 to 8: the lowest score that stays.
static float find_floor(Scores scores, const Sampling *sampling) {
    float floor = sampling->min_p > 0 ? MIN(logf(sampling->min_p), 0) : -FLT_MAX;
    if (sampling->top_k > 0 && sampling->top_k < scores.count)
        floor = find_threshold(scores, floor, BY_COUNT, sampling->top_k);
    if (sampling->top_p < 1)
        floor = find_threshold(scores, floor, BY_PROBABILITY, sampling->top_p);
    return floor;
}

// At least sampling_noise, without its logarithms: the noise is below -log(u), and the leading
// zeros of the hash bound that.
static float noise_bound(uint64_t key, int32_t token) {
    const uint64_t hash = sampling_mix(key + (uint64_t)token * 0x9e3779b97f4a7c15ULL);
    return (float)(__builtin_clzll(hash | 1) + 1) * 0.7F;
}

// Stage 9. The likeliest token sets the first mark to beat.
static int draw(Scores scores, float floor, int likeliest, uint64_t key) {
    int winner = likeliest;
    float best = sampling_noise(key, likeliest);
    for (int first = 0; first < scores.count; first += LANES) {
        const float hopeless = MAX(floor, best - SAMPLING_MAX_NOISE);
        for (unsigned lanes = vec_at_least(load_scores(scores, first), vec_of(hopeless)); lanes;) {
            const int id = first + pop_lane(&lanes);
            if (scores.values[id] + noise_bound(key, id) < best)
                continue;
            const float value = scores.values[id] + sampling_noise(key, id);
            if (value > best || (value == best && id < winner)) {
                best = value;
                winner = id;
            }
        }
    }
    return winner;
}

// Returns the token. If the pick reports processed values, it leaves in `out` the logits to report,
// or the scores whose log-softmax is the logprobs.
static int choose(float *out, const float *logits, const Cpu *cpu, const Pick *pick) {
    const Sampling *sampling = &cpu->work.slots[pick->slot].sampling;
    const Scores scores = {out, cpu->limits.vocab};
    mask_and_penalize(out, logits, cpu, pick);
    const int likeliest = best_of(scores);
    const float largest = out[likeliest];
    if (!isfinite(largest))
        return largest < 0 ? TOKEN_NONE_ALLOWED : TOKEN_NOT_FINITE;
    if (sampling_is_greedy(sampling))
        return likeliest;

    for (int id = 0; id < scores.count; id += LANES)
        vec_store_within(out, id, scores.count,
                         (load_scores(scores, id) - largest) / sampling->temperature);
    const float floor = find_floor(scores, sampling);
    const int token = draw(scores, floor, likeliest, sampling_key(sampling->seed, pick->position));
    if (!sampling->processed_logprobs || pick->top == TOP_NONE)
        return token;

    if (sampling->report_logits) // adding `largest` back would not undo the rounding
        mask_and_penalize(out, logits, cpu, pick);
    for (int id = 0; id < scores.count; id += LANES) {
        Vec values = load_scores(scores, id), score = values;
        if (sampling->report_logits) {
            score = (values - largest) / sampling->temperature;
            values /= sampling->temperature;
        }
        vec_store_within(out, id, scores.count,
                         vec_select(score >= floor, values, vec_of(-INFINITY)));
    }
    return token;
}

// log(sum(exp(score - largest))). Short runs are summed in floats, and those in a double.
static float log_total(Scores scores, float largest) {
    enum { RUN = 16 * SUM_LANES };
    double total = 0;
    for (int run = 0; run < scores.count; run += RUN) {
        Vec sums[SUM_VECS] = {0};
        for (int id = run; id < MIN(run + RUN, scores.count); id += SUM_LANES) {
            UNROLL for (int v = 0; v < SUM_VECS; v++) {
                sums[v] += vec_exp(load_scores(scores, id + v * LANES) - largest);
            }
        }
        total += vec_total(sums);
    }
    return (float)log(total);
}

static uint32_t rank_of(Scores scores, float score) {
    Mask above = {0};
    for (int id = 0; id < scores.count; id += LANES)
        above -= load_scores(scores, id) > score;
    uint32_t rank = 1;
    for (int lane = 0; lane < LANES; lane++)
        rank += above[lane];
    return rank;
}

static bool is_worse(Scores scores, int32_t a, int32_t b) {
    return scores.values[a] < scores.values[b] || (scores.values[a] == scores.values[b] && a > b);
}

// Restores a heap of ids that has the worst at its root.
static void sift_down(int32_t *heap, int count, int at, Scores scores) {
    const int32_t id = heap[at];
    for (int child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && is_worse(scores, heap[child + 1], heap[child]);
        if (!is_worse(scores, heap[child], id))
            break;
        heap[at] = heap[child];
    }
    heap[at] = id;
}

// The `count` likeliest ids, in order.
static void find_tops(int32_t *ids, int count, Scores scores) {
    for (int i = count - 1; i >= 0; i--) {
        ids[i] = i;
        sift_down(ids, count, i, scores);
    }
    for (int first = count; first < scores.count; first += LANES) {
        const Vec worst = vec_of(scores.values[ids[0]]);
        unsigned lanes = ~vec_at_least(worst, load_scores(scores, first)) & ((1U << LANES) - 1);
        while (lanes) {
            const int id = first + pop_lane(&lanes);
            if (id < scores.count && is_worse(scores, ids[0], id)) {
                ids[0] = id;
                sift_down(ids, count, 0, scores);
            }
        }
    }
    for (int left = count - 1; left > 0; left--) {
        const int32_t worst = ids[0];
        ids[0] = ids[left];
        sift_down(ids, left, 0, scores);
        ids[left] = worst;
    }
}

static void report(const Outcome *outcome, int index, const Pick *pick, int token, Scores scores,
                   bool as_logits) {
    outcome->tokens[index] = token;
    outcome->logprobs[index] = 0;
    outcome->ranks[index] = 0;
    if (pick->top == TOP_NONE)
        return;
    int32_t *top_ids = outcome->top_ids + pick->top_offset;
    float *top_logprobs = outcome->top_logprobs + pick->top_offset;
    if (token < 0) {
        memset(top_ids, 0, pick->top * sizeof *top_ids);
        memset(top_logprobs, 0, pick->top * sizeof *top_logprobs);
        return;
    }
    const float largest = as_logits ? 0 : scores.values[best_of(scores)];
    const float shift = as_logits ? 0 : log_total(scores, largest);
    outcome->logprobs[index] = scores.values[token] - largest - shift;
    outcome->ranks[index] = rank_of(scores, scores.values[token]);
    if (pick->top > 0)
        find_tops(top_ids, pick->top, scores);
    for (int i = 0; i < pick->top; i++)
        top_logprobs[i] = scores.values[top_ids[i]] - largest - shift;
}

typedef struct {
    const Cpu *cpu;
    const SampleOp *op;
    int depth;
} Sampler;

static void sample_pick(const void *context, int i, int thread) {
    const Sampler *job = context;
    const Cpu *cpu = job->cpu;
    const int index = job->op->first + i;
    const Pick *pick = &cpu->batch->picks[index];
    if (pick->depth != job->depth)
        return;
    const Outcome *outcome = &cpu->outcomes[cpu->steps_ended % STEPS_IN_FLIGHT];
    const float *logits = job->op->logits + (size_t)i * cpu->ranks * cpu->limits.vocab_shard;
    Scores scores = {logits, cpu->limits.vocab};
    if (pick->depth > 0 && cpu->work.rows[pick->row].token != outcome->tokens[index - 1]) {
        report(outcome, index, pick, TOKEN_REJECTED, scores, false);
        return;
    }
    const bool finite = all_finite(scores);
    int token = finite ? pick->target : TOKEN_NOT_FINITE;
    bool as_logits = false;
    if (pick->target == TARGET_SAMPLE) {
        Slot *slot = &cpu->work.slots[pick->slot];
        as_logits = slot->sampling.report_logits;
        if (finite) {
            float *processed = cpu_scratch(cpu, thread);
            token = choose(processed, logits, cpu, pick);
            if (slot->sampling.processed_logprobs)
                scores.values = processed;
        }
        slot->last_token = MAX(token, 0);
        if (token >= 0 && slot->has_marks)
            cpu_marks(cpu, pick->slot)[token]++;
    }
    report(outcome, index, pick, token, scores, as_logits);
}

void cpu_sample(Backend *backend, const SampleOp *op) {
    const Cpu *cpu = cpu_of(backend);
    for (int depth = 0; depth <= cpu->batch->max_depth; depth++)
        team_for(cpu->team, op->count, sample_pick, &(Sampler){cpu, op, depth});
}
