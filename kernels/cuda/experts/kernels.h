// The kernels of a mixture of experts as C functions, in the manner of kernels/cuda/kernels.h.
//
// A *use* is one choice of one row, and has the number row * per_token + choice. Inner activations
// and outputs lie by that number, so nothing is ever sorted: each expert has a list of its uses.
#pragma once

#include "kernels/cuda/quantized/kernels.h"
#include "kernels/experts.h"

#ifdef __cplusplus
extern "C" {
#endif

// Counters lie a sector apart, so that atomic additions to them spread over the L2 cache.
typedef struct {
    unsigned value, padding[7];
} Counter;

enum { GROUPED_LAUNCHES = 4 }; // of one operation: up and down, routed and shared

// All zeros between operations.
typedef struct {
    Counter drawn[GROUPED_LAUNCHES]; // tasks that resident blocks have taken
    Counter uses[MAX_EXPERTS];       // of each of this rank's experts
} Counters;

// ---- route.cu

typedef struct {
    Counters *counters;
    int32_t *lists;        // [held][count]: the uses of each expert, in any order
    float *weights;        // [count][per_token]; 0 where this rank has no part
    float *shared_weights; // [count], or NULL for ones
    int count, per_token;
    int first, held; // this rank's experts
} Routes;

typedef struct {
    DType type;
    Routes routes;
    const Row *rows;
    Router router;
    int experts;
    const float *logits; // [count][router.matrix.rows], or NULL for a plain MLP
    uint16_t *report;    // the first row's choices
    int report_stride;
    NormInput input;
    uint16_t *normed; // [count][hidden]
    bool normalizes;  // else `normed` is there already
    const float *shared_gate;
} RouteArgs;

void launch_route(Queue *queue, const RouteArgs *args);

// Also clears the counters.
typedef struct {
    DType type;
    Routes routes;
    float *residual;
    bool adds;                      // else it is overwritten
    const uint16_t *outputs;        // [use][hidden]
    const uint16_t *shared_outputs; // [count][hidden], or NULL
    int hidden;
    uint16_t *rounded; // if not NULL, it takes the sums in the residual's place
} CombineArgs;

void launch_combine(Queue *queue, const CombineArgs *args);

// ---- grouped.cu and grouped_hopper.cu

typedef enum {
    WEIGHTS_FLOATS,
    WEIGHTS_CHUNKS, // matrices that stream, unscattered and laid out alike
    WEIGHTS_ANY,    // all the rest, slowly
} WeightKind;

typedef enum { FINISH_GATE, FINISH_SQUARE, FINISH_STORE } Finish;

// Floats are Packed too: their codes are plain rows.
typedef struct {
    Packed first;
    size_t strides[PLANE_COUNT];
} PackedStack;

// One product of the shared expert, or of all routed ones.
typedef struct {
    PackedStack halves[2]; // the gate and the up, or else the same twice
    const uint16_t *input; // [use / uses_per_input][cols]; NULL to leave the family out
    uint16_t *output;      // [use][rows]
    int uses_per_input;
} Family;

// The shared expert's uses are just the rows.
enum { SHARED, ROUTED, FAMILIES };

typedef struct {
    DType type;
    WeightKind kind;
    Finish finish;
    Family families[FAMILIES];
    Routes routes;
    int usual_uses;    // of a routed expert
    int number;        // among the operation's launches
    bool early_routes; // the kernel ahead of this one has already waited for them
    float limit;       // of FINISH_GATE
} GroupedArgs;

void launch_grouped(Queue *queue, const GroupedArgs *args);
void launch_hopper_grouped(Queue *queue, const GroupedArgs *args);

#ifdef __cplusplus
}
#endif
