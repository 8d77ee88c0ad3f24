// The model that drafts: a second, small checkpoint, or the target's own prediction layer. It runs
// on a sibling of the target's back end.
//
// Nothing that it computes can reach a result, so it is never checked for missing tensors. Its
// weights are never dropped either: even sleep at level 2 keeps them on the host.
#pragma once

#include "worker/blueprint.h"

typedef struct {
    Device device; // with the sibling, which it owns
    const Blueprint *target;
    Model *model;
    // A prediction layer is part of the target's registry. It reads each token at the position
    // before the token's own.
    bool is_layer;
    Limits layer_limits;
    // Only of a draft model:
    Blueprint plan;
    char *dir; // NULL unless its weights are on disk
    uint64_t fingerprint;
} Drafter;

// Declares all that the drafts need, once the target is drawn and before it is mapped. *drafter is
// NULL if the ranks make no drafts. Free it after a failure too, and always before the target.
bool drafter_open(Drafter **drafter, Blueprint *target, const Device *device, const Budget *budget,
                  const Worker__Setup *setup, WeightsAtHand weights, Error *err);
void drafter_free(Drafter *self);

// The registry of a draft model. NULL for a prediction layer, and of NULL.
Registry *drafter_registry(Drafter *self);

// These three do nothing but for a draft model: a prediction layer loads with the target.

bool drafter_check(Drafter *self, Reporter reporter, Error *err);
bool drafter_load(Drafter *self, const Worker__Setup *setup, Reporter reporter, Error *err);

// Takes the weights that its folder has by now. If it cannot, it only warns.
void drafter_reload(Drafter *self, Reporter reporter);

// Issues the operations of one of its own steps, between begin_step and end_step.
void drafter_run(Drafter *self, int pick_count);

// Issues those that must follow the model's in each step of the target.
void drafter_watch_target(const Drafter *self);
