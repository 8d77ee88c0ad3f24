// What a rank does between steps: sleep, wake, digests, maxima and weight updates. The coordinator
// decides their order; here each is carried out, and answered with the state that it left.
#pragma once

#include "common/checkpoint/config.h"
#include "worker/drafts/drafter.h"
#include "worker/weights/trainer.h"

typedef struct Chores Chores;

// All is borrowed for the life of the chores, but for `setup`. The drafter may be NULL.
Chores *chores_new(Loader *loader, Drafter *drafter, const World *world, const ModelConfig *config,
                   const Worker__Setup *setup);
void chores_free(Chores *chores);

// `data` is the order's second frame. The answer lies in `chores`, until the next call.
Worker__Done *chores_run(Chores *chores, const Worker__Order *order, ProtobufCBinaryData data);
