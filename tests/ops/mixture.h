// A seeded layer of experts on any back end, and the same layer in double precision.
#pragma once

#include "kernels/experts.h"
#include "tests/ops/coded.h"
#include "tests/ops/plan.h"

typedef struct {
    DType type;
    int hidden;
    int experts, per_token;  // 0 for a plain MLP
    int width, shared_width; // either may be 0
    int leaf;
    bool ungated, shared_gate;
    Scoring scoring; // a sigmoid comes with a choice bias and a scale
    bool renormalizes;
    int groups, top_groups;    // 0 for none
    const char *format;        // of coded.h; floats if NULL
    const char *down_format;   // if it differs
    const char *shared_format; // likewise
    bool ties;                 // experts 2i and 2i + 1 have the same logits
    bool crowded;              // the choice bias sends every row to the same experts
    bool dealt;                // ranks get whole experts, not slices
    bool cloned;               // for benchmarks: all experts are copies of the first
    int max_rows;
    int bottleneck; // its width, or 0
    float limit;    // ExpertsOp's
} Blend;

// The operation is layer 1 of 2, to show where its report goes.
enum { BLEND_LAYERS = 2, BLEND_LAYER = 1, POISONED_ROW = 1 << 20 };

typedef enum { PART_GATE, PART_UP, PART_DOWN, PART_COUNT } Part;

// The seeded values. The shared expert is number Blend.experts. POISONED_ROW holds an infinity.
float blend_input(int row, int col);
float blend_norm_weight(int col);
float blend_shared_gate(const Blend *blend, int col);
float blend_router_weight(const Blend *blend, int expert, int col);
float blend_choice_bias(const Blend *blend, int expert);
void blend_weights(double *out, const Blend *blend, int expert, Part part); // the whole matrix
void blend_bottleneck_weights(double *out, const Blend *blend, bool widening);

static inline int blend_channels(const Blend *blend, int expert) { // that it reads and writes
    return expert < blend->experts && blend->bottleneck ? blend->bottleneck : blend->hidden;
}

#define BLEND_EPSILON 1e-5F
#define BLEND_SIGMOID_SCALE 2.5F

typedef struct {
    Blend blend;
    Rig *rig;
    ExpertsOp op;
} Blender;

// Takes the back end over. `collective` may be NULL.
Blender *blender_open(Backend *backend, const Blend *blend, const Collective *collective);
void blender_close(Blender *blender);

// Runs one step on the inputs of rows `first` and on. `out` gets [rows][hidden] of the residual,
// and `chosen` [rows][per_token]; if that is NULL, the batch asks for no report.
void blender_step(Blender *blender, int first, int rows, float *out, uint16_t *chosen);

// Fails unless each row chose as the reference does, but for keys within `slack` of each other, and
// what it added is within `tolerance` of the reference's, relative to its root mean square.
void blend_check(const Blend *blend, int first, int rows, const float *out, const uint16_t *chosen,
                 double slack, double tolerance);
