// A residual of several streams, as one operation that runs between each two sublayers. It spreads
// what the last sublayer gave over the streams, and collapses them into the next one's input. Every
// rank does all of it.
#pragma once

#include "kernels/ops.h"

enum { MAX_STREAMS = 4 };

// How a row's next output goes back into its streams.
typedef struct {
    float weights[MAX_STREAMS];
    float mixing[MAX_STREAMS][MAX_STREAMS]; // [from][to]
} StreamShares;

typedef enum {
    SPREAD_NONE,
    SPREAD_COPIES, // stream s = residual
    SPREAD_ADD,    // stream s += weights[s] residual
    SPREAD_MIX,    // stream s = weights[s] residual + the sum over r of mixing[r][s] stream r
    SPREAD_JOINED, // stream s = joined[0] + joined[1 + s]
} Spread;

// With n streams:
//
//   gated     x = the streams, each normalized by itself, side by side
//             input = the mean over the streams of x * sigmoid(up silu(down x / n))
//             weights = 2 sigmoid(shares x / n)
//   balanced  (a, b, c) = shares x * scales + biases, where x is all streams normalized as one
//             input = the sum over s of (sigmoid(a[s]) + floor) stream s
//             weights = 2 sigmoid(b)
//             mixing = the softmax of each row of c, + floor; and then `rounds` times, its rows and
//             its columns are divided by their sums + floor. The first round has only columns.
typedef enum { COLLAPSE_NONE, COLLAPSE_MEAN, COLLAPSE_GATED, COLLAPSE_BALANCED } Collapse;

struct StreamsOp {
    float *streams;     // [rows][Streams.count][hidden]
    float *residual;    // [rows][hidden]; left as zeros, unless nothing is spread
    float *input;       // [rows][hidden]
    StreamShares *kept; // [rows]: read by the spread, and then written by the collapse
    const void *joined; // [rows][1 + Streams.count][hidden]; activations
    Spread spread;
    Collapse collapse;
    Norm norm;                    // [count][hidden] if gated; else it has just its epsilon
    Matrix down, up;              // the first has Streams.rank rows, rounded up to 16
    Matrix shares;                // its rows are rounded up to 16; or none, if no sublayer follows
    const float *scales, *biases; // [3] and [(2 + n) n]
    int rounds;
    float floor;
};

// The most that `down` and `shares` give for a row, side by side.
static inline int streams_projected(const Streams *streams) {
    return ROUND_UP(streams->rank, 16) + ROUND_UP((2 + MAX_STREAMS) * MAX_STREAMS, 16);
}
