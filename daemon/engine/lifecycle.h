// Whether the server is paused, what of it sleeps, and how its weights stand; and from that alone,
// what becomes of a request. docs/lifecycle.md has the rules.
#pragma once

#include "daemon/engine/engine.h"

enum { MAX_VERSION_BYTES = 256 };

typedef enum {
    UPDATE_NONE,
    UPDATE_ACTIVE,
    // Its trainer has been silent for too long, but may yet go on:
    UPDATE_IDLE,    // nothing has been written, so the old weights serve
    UPDATE_STALLED, // old and new weights are mixed
} UpdateState;

typedef struct {
    int weights_level; // of their sleep, or 0
    bool cache_asleep;
} Residence;

typedef struct {
    bool paused;
    Residence residence;
    UpdateState update;
    uint32_t missing;        // tensors, on the rank that lacks most
    char missing_names[400]; // "5 tensors (a, b, c, ...)"
    bool has_trainer;
    bool restarting; // the ranks were lost, and new ones are not yet as those were
    uint64_t restarts;
    uint64_t updates;
    char version[MAX_VERSION_BYTES + 1];
} Lifecycle;

static inline bool residence_is_awake(Residence residence) {
    return residence.weights_level == 0 && !residence.cache_asleep;
}

// Whether requests are run.
bool lifecycle_runs(const Lifecycle *self);

// Whether requests are taken, to run or to wait. They are refused when the server is meant to be
// serving and cannot, since then nothing says that waiting would end.
bool lifecycle_admits(const Lifecycle *self, Error *err);

void lifecycle_describe(Rouse__Lifecycle *out, const Lifecycle *self); // `out` borrows the version
