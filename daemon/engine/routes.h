// The experts that each token was routed to. They are kept beside its cache row, under the same
// block, so a prefix that is found in the cache brings its own.
#pragma once

#include "daemon/engine/plan.h"

typedef struct {
    size_t row_bytes;
    int blocks, block_size;
    uint8_t **rows; // [blocks] of [block_size][row_bytes]; each is NULL until it is first written
    VEC(uint8_t) gathered; // what the last output pointed to
} Routes;

Routes routes_start(const EngineConfig *config);
void routes_clear(Routes *self);

// Takes a step's rows, before any of its outputs: a span may share blocks that another has written.
void routes_keep(Routes *self, const Plan *plan, const Worker__StepResult *result);

// Points the output at the sequence's rows from `first` up to `end`, until the next call.
void routes_attach(Routes *self, Output *output, const Sequence *sequence, int first, int end);
