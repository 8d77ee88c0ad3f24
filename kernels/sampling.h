// What sampling means, and the arithmetic that both back ends share.
//
// A row with a NaN or infinite logit below Limits.vocab gives TOKEN_NOT_FINITE. Otherwise a sampled
// pick's logits go through these stages, in vLLM's order:
//
//   1. Masks, to -inf: ids from Limits.sampled_vocab on, ids that are not allowed, banned ids, and
//      stop ids while the position is below min_length. If nothing is left: TOKEN_NONE_ALLOWED.
//   2. The logit bias is added.
//   3. Penalties: sampling_penalize.
//   4. A greedy pick takes the largest logit, the lowest id among equals, and stops here.
//   5. score = (logit - largest logit) / temperature.
//   6. Min-p keeps the scores of at least log(min_p).
//   7. Top-k keeps the scores of at least the k-th largest, so ties stay.
//   8. Top-p keeps the scores of at least t, for the largest t at which they hold top_p of the
//      probability that stage 7 left.
//   9. The token is the one with the largest score + sampling_noise, the lowest id among equals.
//
// Raw logprobs are the log-softmax of the untouched logits, over Limits.vocab ids; a scored pick
// always gets these. Processed logprobs are the log-softmax of what stage 8 left, or stage 3 for a
// greedy pick, and are -inf for a dropped token. Ranks and tops follow the same values.
//
// With report_logits, a sampled pick reports logits instead. Raw logits are the untouched ones.
// Processed logits are those of stage 3, divided by the temperature unless the pick is greedy, with
// no shift by the largest; they are -inf wherever the processed logprobs are.
//
// After a negative token the slot's last token is 0, so a step already in flight stays in bounds.
//
// A draft is right if the pick before it sampled that very token. Its own pick is then what plain
// decoding would have come to, noise and penalties included. Otherwise it gives TOKEN_REJECTED, and
// leaves the slot's last token and penalties alone. So picks are sampled one depth after another.
#pragma once

#include <math.h>

#include "kernels/batch.h"

#ifdef __CUDACC__
#define SAMPLING_FUNCTION __host__ __device__ static inline
#else
#define SAMPLING_FUNCTION static inline
#endif

// A slot that needs them has one word of marks per token id. The low bits count how often the
// sequence has generated that token.
#define MARK_IN_PROMPT 0x80000000U
#define MARK_ALLOWED 0x40000000U
#define MARK_STOP 0x20000000U
#define MARK_COUNT 0x1fffffffU

// No noise is larger, so a token this far below the best score so far cannot win.
#define SAMPLING_MAX_NOISE 23.0F

SAMPLING_FUNCTION bool sampling_is_greedy(const Sampling *sampling) {
    return sampling->temperature < 1e-5F || sampling->top_p == 0;
}

SAMPLING_FUNCTION bool sampling_has_penalty(const Sampling *sampling) {
    return sampling->presence_penalty != 0 || sampling->frequency_penalty != 0 ||
           sampling->repetition_penalty != 1;
}

SAMPLING_FUNCTION bool sampling_ban_holds(Ban ban, int32_t last_token) {
    return ban.after == AFTER_ANY || ban.after == last_token;
}

// The repetition penalty looks at the prompt and the output, the other two at the output alone.
SAMPLING_FUNCTION float sampling_penalize(float logit, uint32_t marks, const Sampling *sampling) {
    if (marks & (MARK_IN_PROMPT | MARK_COUNT))
        logit =
            logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    if (marks & MARK_COUNT)
        logit -= fmaf((float)(marks & MARK_COUNT), sampling->frequency_penalty,
                      sampling->presence_penalty);
    return logit;
}

// The finalizer of SplitMix64.
SAMPLING_FUNCTION uint64_t sampling_mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
    return x ^ x >> 31;
}

SAMPLING_FUNCTION uint64_t sampling_key(uint64_t seed, int32_t position) {
    return sampling_mix(sampling_mix(seed + 0x9e3779b97f4a7c15ULL) + (uint64_t)position);
}

SAMPLING_FUNCTION uint32_t sampling_bits(uint64_t key, int32_t token) {
    return (uint32_t)(sampling_mix(key + (uint64_t)token * 0x9e3779b97f4a7c15ULL) >> 32);
}

// Gumbel noise, as a hash of the seed, the position and the token id. The winners are the tokens
// with a small `u`, which is where a float has its finest steps.
SAMPLING_FUNCTION float sampling_noise(uint64_t key, int32_t token) {
    const uint32_t bits = sampling_bits(key, token);
    const float u = fminf(((float)bits + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
    return -logf(-log1pf(-u));
}
