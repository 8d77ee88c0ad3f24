// What the host remembers of the target's steps, so that a drafter can catch up with any sequence
// whenever drafts are wanted: the tokens in each block, and how many of them the drafter has read.
//
// The drafter's cache has the target's block ids, and a block's count falls when the target writes
// there. So cache hits, preemption, rejected drafts and sleep need no word of their own.
#pragma once

#include "common/alloc.h"
#include "kernels/ops.h"

typedef struct {
    Tokens blocks;
    int32_t last_token; // that was sampled, in the steps that have ended
    // Of its Admission, without the ids that the drafter lacks.
    Sampling sampling;
    int prompt_length;
    Tokens bias_ids, allowed_ids, stop_ids;
    VEC(float) bias_values;
} Followed;

typedef struct {
    int32_t slot;
    int32_t *token;
} Implied;

// What only a step's results can settle.
typedef struct {
    VEC(Implied) implied; // its rows of TOKEN_LAST_SAMPLED
    Tokens pick_slots;    // or -1 for a pick that does not sample
} OpenStep;

typedef struct {
    int block_size, block_count, slot_count, vocab;
    int32_t *tokens;                 // [block_count][block_size]
    int *read;                       // [block_count]: how many of its first tokens
    Followed *sequences;             // [slot_count]
    OpenStep steps[STEPS_IN_FLIGHT]; // a ring
    uint64_t begun, ended;
} Ledger;

// `vocab` is the drafter's.
void ledger_init(Ledger *self, const Limits *target, int blocks, int vocab);
void ledger_clear(Ledger *self);

// Every step of the target passes through these two, in order.
void ledger_begin_step(Ledger *self, const Batch *batch);
void ledger_end_step(Ledger *self, const Results *results);

// The drafter has read nothing.
void ledger_forget(Ledger *self);

static inline int ledger_block(const Ledger *self, int slot, int position) {
    return self->sequences[slot].blocks.items[position / self->block_size];
}

static inline int32_t *ledger_token(const Ledger *self, int slot, int position) {
    return self->tokens + (size_t)ledger_block(self, slot, position) * self->block_size +
           position % self->block_size;
}

// The first position from `first` on that the drafter has not read; `last` if it has all before.
int ledger_first_unread(const Ledger *self, int slot, int first, int last);
void ledger_mark_read(Ledger *self, int slot, int position);
