// Declares all that a rank will keep on its device, and maps nothing. Serving and inspecting a
// model both start here.
#pragma once

#include "worker/budget.h"
#include "worker/models/model.h"

typedef struct {
    ModelConfig config;
    Shard shard;
    Limits limits;
    Placement placement;
    Registry registry;
    Model *model;
    bool quantizes; // weights as they load
} Blueprint;

typedef enum {
    WEIGHTS_ON_DISK,
    WEIGHTS_MADE_UP,
    WEIGHTS_GUESSED, // from the config, as for made-up ones
} WeightsAtHand;

// The blueprint starts as zeros, must not move, and borrows the device. Clear it after a failure
// too.
bool blueprint_draw(Blueprint *self, const Device *device, const Budget *budget,
                    const Worker__Setup *setup, WeightsAtHand weights, Error *err);
void blueprint_clear(Blueprint *self);

// Declares the model's prediction layer too, to run on `sibling`, which this configures. The caller
// owns the result, and `limits` must outlive it.
Model *blueprint_add_predictor(Blueprint *self, Backend *sibling, const Limits *limits,
                               const Worker__Setup *setup, WeightsAtHand weights, Error *err);

// See summarize_formats. NULL if nothing is quantized and nothing was asked to be, unless `always`.
char *blueprint_formats(const Model *model, const char *between, bool always);
