// A server that listens to nobody, for a command that sends samples through a model. They take the
// ordinary scheduler and ranks. Each call runs the event loop until it is done.
#pragma once

#include "common/progress.h"
#include "daemon/api/service.h"
#include "daemon/cli/calibration/data.h"

typedef struct {
    struct event_base *loop;
    struct event *tick;
    Service *service;
    Progress progress; // in tokens; the owner starts and finishes it
} Trial;

// The trial starts as zeros, borrows the options, and must be cleared after a failure too.
bool trial_start(Trial *trial, const ServeOptions *options, Error *err);

// Ends the ranks. The service's model stays until the trial is cleared.
void trial_stop(Trial *trial);
void trial_clear(Trial *trial);

// Hears the score of each token but a passage's first, with the likeliest tokens in its place.
// `index` counts them through all passages of the run.
typedef void Scorer(void *context, size_t index, const Output *score);

// Runs `count` passages from `first` on. Without a scorer, every token is read and none scored.
// Logits that are not finite end the run with CODE_OUT_OF_RANGE, and the trial can go on.
bool trial_run(Trial *trial, const Passages *passages, size_t first, size_t count, Scorer *scorer,
               void *context, Error *err);

// Then each rank's group_done has what it has observed since the last call.
bool trial_read_maxima(Trial *trial, Error *err);
