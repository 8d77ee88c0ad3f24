// Takes one head's matrix through a run of tokens.
#pragma once

#include "kernels/cpu/records.h"
#include "kernels/cpu/vector/simd.h"

#define scan_head ISA_NAME(scan_head)

typedef struct {
    const Recurrence *shape;
    int head;            // in its group
    int length;          // in tokens
    const float *from;   // the matrix before them, or NULL for zeros
    float *to;           // and after; perhaps the same
    const float *tokens; // [length][token_floats]
    float *values;       // token t's are at values + t * stride, and give way to its y
    size_t stride;
    float skip;
} Scan;

void scan_head(const Scan *scan);
