// Hosts may each have a copy of the model. Equal weights under another config compute something
// else, and no checksum would show it: every rank samples from the same mixed sums.
#pragma once

#include "common/checkpoint/config.h"
#include "worker/collective/world.h"

// Fails, naming a field, on a rank whose config.json in `dir` is not rank 0's. Every rank must call
// this.
bool agreement_check_config(const World *world, const char *dir, const ModelConfig *config,
                            Error *err);
