// How the CPU back end lays out a record of recurrent state, and the temporaries of Ops.recur.
#pragma once

#include "kernels/cpu/layout.h"

// A record is floats: matrices[group][head], then histories[group][taps - 1][channel] with the
// oldest token first. A group's channels are its query, its key and its values. A matrix is
// [strip][key_size][the strip's values], padded with zeros; the instruction set chooses how wide a
// strip is.

static inline size_t record_channels(const Recurrence *shape) {
    return 2 * (size_t)shape->key_size + (size_t)shape->heads * shape->value_size;
}

static inline size_t record_matrix_floats(const Recurrence *shape) {
    return shape->key_size * ROUND_UP((size_t)shape->value_size, PANEL);
}

static inline size_t record_history_offset(const Recurrence *shape, int group) {
    return record_matrix_floats(shape) * shape->groups * shape->heads +
           record_channels(shape) * (shape->taps - 1) * group;
}

static inline size_t record_floats(const Recurrence *shape) {
    return ROUND_UP(record_history_offset(shape, shape->groups), ENTRY_ALIGNMENT / sizeof(float));
}

// What the scan needs of one token and group: the query, the key, and for each head the decay and
// the weight of the value. Kimi's decay is 1, and is followed by each channel's, and by the key
// times those.
static inline size_t token_floats(const Recurrence *shape) {
    const size_t pairs = shape->kind == RECURRENCE_KIMI ? 2 : 1;
    return ROUND_UP(2 * (pairs * shape->key_size + shape->heads), PANEL / 2);
}
