// What becomes of queries, keys and values between their projection and attention.
//
// AttentionInputOp.queries gets the query projection's rows, gates and all. If the keys lack their
// bias, [rows][heads.query][heads.size] follow: the vectors whose products with a row of the rope
// table are each query's with the bias at that position.
#pragma once

#include "kernels/cpu/vector/vector.h"

#define heads_prepare ISA_NAME(heads_prepare)
#define heads_finish ISA_NAME(heads_finish)

// Rows of the batch that have just been projected.
typedef struct {
    Cpu *cpu;
    const AttentionInputOp *op;
    float balance[MAX_HEAD_SIZE]; // see kv.h
    int first, count;
    float *queries, *keys, *values; // of the first row
} NewHeads;

// Once for each operation, when the first two fields are set.
void heads_prepare(NewHeads *job);

// Normalizes and rotates the heads, and stores the keys and values.
void heads_finish(const NewHeads *job);

INLINE const float *key_bias_of(const Cpu *cpu, const AttentionInputOp *op) {
    return cpu->limits.kv_type == KV_FLOATS ? NULL : bias_left_out(op);
}

INLINE int rotated_channels(const Heads *heads) {
    return heads->size - heads->unrotated;
}

INLINE float *bias_queries_of(const Cpu *cpu, const void *queries) {
    const Heads *heads = &cpu->limits.heads;
    return (float *)queries +
           (size_t)cpu->batch->row_count * heads->query * heads->size * (1 + heads->gated);
}
