// One recurrent layer with seeded random parameters and inputs, on any back end, and what it should
// give by a plain reading of recurrence.h in double precision.
#pragma once

#include "kernels/recurrence.h"
#include "tests/ops/rig.h"

enum { MIXER_SEQUENCES = 40 };

typedef struct {
    Recurrence shape; // of this rank
    DType type;       // that the inputs are rounded to
    int first_group;  // of the whole model's
    bool interleaved; // a group's signals lie together, as in Qwen3-Next
    // These have defaults where they are 0.
    int max_rows, max_length, sequences, hidden; // 256, 512, 8, 128
} MixerPlan;

// Tokens of a sequence in one step.
typedef struct {
    int sequence, position, length;
    int from, to; // records; there are two for each sequence
} Stretch;

typedef struct {
    MixerPlan plan; // with its defaults
    Rig *rig;
    RecurOp op;
    int width;      // of the output
    float *outputs; // [sequences][max_length][width]: all so far
    int lengths[MIXER_SEQUENCES], records[MIXER_SEQUENCES];
    int steps;
} Mixer;

// Limits with one rank, and this much recurrence.
Limits mixer_limits(const MixerPlan *plan);

// Takes the back end over.
Mixer *mixer_open(Backend *backend, const MixerPlan *given);
void mixer_close(Mixer *mixer);

// Writes the input of such a step, which may have any number of stretches.
void mixer_put_inputs(const Mixer *mixer, const Stretch *stretches, int count);

void mixer_step(Mixer *mixer, const Stretch *stretches, int count);

// A step in which sequence i gets lengths[i] more tokens, perhaps none. Some of them move to their
// other record.
void mixer_advance(Mixer *mixer, const int *lengths, int count);

#define MIXER_ADVANCE(mixer, ...)                                                                  \
    mixer_advance(mixer, (int[]){__VA_ARGS__}, COUNT_OF(((int[]){__VA_ARGS__})))

// Steps of seeded random sizes, until each of the first `count` sequences has `length` tokens.
void mixer_advance_at_random(Mixer *mixer, int count, int length, uint64_t seed);

float *mixer_outputs(const Mixer *mixer, int sequence);

// Fails if a row's root mean square error is above `bound` of the row's own, or an element's error
// above ten times that of its size plus the row's. Returns the rows' mean.
double mixer_check(const Mixer *mixer, double bound);

// Fails unless the groups and tokens of `part` have the very bits that they have in `whole`.
void mixer_check_bits(const Mixer *part, const Mixer *whole);

// Holds project_input against double precision, for parts in these formats of coded.h. The lists
// end with NULL and with 0. `bound` is relative to a row's root mean square.
void mixer_check_projection(Backend *backend, DType type, const char *const *formats,
                            const int *row_counts, double bound);
