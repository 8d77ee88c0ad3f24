// What one step asks of a back end, and what comes back. All of it is host memory.
//
// A back end keeps, for each slot, a block table, the sampling settings and the token sampled last.
// A batch carries only the changes to them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    MAX_LOGIT_BIASES = 1024,
    MAX_TOP_LOGPROBS = 1024,
    MAX_BANS = 256, // of one pick
    MAX_SPAN_DRAFTS = 16,
};

enum {
    TOKEN_LAST_SAMPLED = -1, // in Batch.tokens
    TOKEN_TO_DRAFT = -2,     // there too, but never by the time that a back end sees them
    TARGET_SAMPLE = -1,      // in Pick.target
    TOP_NONE = -1,           // in Pick.top
    AFTER_ANY = -1,          // in Ban.after
    STATE_EMPTY = -1,        // in Span.state_from: zeros, before a sequence's first token
    TOKEN_NOT_FINITE = -1,   // in Results.tokens: a logit was NaN or infinite
    TOKEN_NONE_ALLOWED = -2, // in Results.tokens: the masks left nothing to sample
    TOKEN_REJECTED = -3,     // in Results.tokens: the row is a wrong draft, or follows one
};

typedef struct {
    uint64_t seed;
    float temperature;
    int32_t top_k; // 0 keeps all
    float top_p, min_p;
    float presence_penalty, frequency_penalty, repetition_penalty;
    int32_t min_length; // stop ids are masked when sampling for a position below this
    bool processed_logprobs;
    bool report_logits; // in place of a sampled pick's logprobs
} Sampling;

// Gives a slot to a new sequence. All ids are below Limits.vocab, and only those of `bias_ids` are
// sure to be distinct.
typedef struct {
    int slot;
    Sampling sampling;
    int bias_count; // at most MAX_LOGIT_BIASES
    const int32_t *bias_ids;
    const float *bias_values;
    int allowed_count; // 0 allows all; at most Limits.vocab
    const int32_t *allowed_ids;
    int stop_count; // at most Limits.vocab
    const int32_t *stop_ids;
    // The sequence so far, for the penalties: `prompt_length` tokens of prompt, then its output.
    // It is empty when no penalty is on, and at most Limits.max_length.
    int history_count, prompt_length;
    const int32_t *history;
} Admission;

// table[slot][index] = block. A batch sets each place once at most.
typedef struct {
    int32_t slot, index, block;
} BlockUpdate;

// Consecutive rows of the batch that are consecutive tokens of one sequence.
typedef struct {
    int32_t slot;
    int32_t first_row, length;
    int32_t first_position;
    // Records of recurrent state, which may be the same. No other span of the batch reads or writes
    // `state_to`.
    int32_t state_from, state_to;
    // So many of its last rows, never all, are guesses. They are computed as any others, but
    // `state_to` gets the state from before them.
    int32_t drafts;
} Span;

// An id, below Limits.vocab, that one pick may not sample. A pick's bans may repeat an id.
typedef struct {
    int32_t id;
    int32_t after; // the ban holds only if the slot sampled this token last; or AFTER_ANY
} Ban;

// A row whose logits are wanted.
typedef struct {
    int32_t row, slot;
    int32_t position;   // of the token to sample or score: one past the row's own
    int32_t target;     // the token to score, or TARGET_SAMPLE, which a slot has once at each depth
    int32_t top;        // how many of the likeliest tokens to report, or TOP_NONE for no logprobs
    int32_t top_offset; // where they go in Results.top_ids
    int32_t first_ban, ban_count; // in Batch.bans; a scored pick has none
    int32_t depth;                // which of its span's drafts the row is, from 1; else 0
} Pick;

typedef struct {
    int admission_count; // a slot is admitted once at most
    const Admission *admissions;
    int update_count; // at most max_slots * ceil(max_length / block_size)
    const BlockUpdate *updates;
    int span_count; // at least 1; a slot has one span at most
    const Span *spans;
    int row_count;
    const int32_t *tokens; // [row_count]; TOKEN_LAST_SAMPLED only in a span's first row
    int pick_count;        // perhaps 0
    const Pick *picks;     // in rising order of row
    int top_count;         // the sum of the picks' tops
    int ban_count;
    const Ban *bans;
    bool reports_experts;
    int max_depth; // of the picks
} Batch;

typedef struct {
    // [pick_count]. A scored pick's token is its target. With TOP_NONE, or a negative token, the
    // logprob and the rank are 0; with a negative token the tops are id 0 and logprob 0.
    const int32_t *tokens;
    const float *logprobs;
    const uint32_t *ranks; // 1 plus the number of likelier tokens
    // [top_count]: likeliest first, and among equals the lowest id first.
    const int32_t *top_ids;
    const float *top_logprobs;
    // [row_count][Mixture.layers][per_token], best first, if the batch reports them.
    const uint16_t *experts;
} Results;
