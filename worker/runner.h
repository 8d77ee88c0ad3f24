// One rank's share of a model, from loading it to running steps. It decides nothing about requests.
#pragma once

#include "common/status.h"
#include "proto/worker.pb-c.h"
#include "worker/collective/world.h"
#include "worker/weights/loader.h"

typedef struct Runner Runner;

Runner *runner_new(void);
void runner_free(Runner *runner);

// Opens the device and loads the weights. The strings of `loaded` belong to the runner.
bool runner_load(Runner *runner, Worker__Loaded *loaded, const World *world,
                 const Worker__Setup *setup, Reporter reporter, Error *err);

// Maps the cache, and proves the whole path with a short run. Every rank must call this.
bool runner_allocate(Runner *runner, int blocks, int records, Error *err);

int runner_steps_in_flight(const Runner *runner);
bool runner_can_launch(const Runner *runner);

// Starts a step, without waiting for the device.
bool runner_launch(Runner *runner, const Worker__Step *step, Error *err);

// Sets *done if the oldest step in flight has ended, and then fills `result`, which points into the
// runner until the next launch.
bool runner_poll(Runner *runner, Worker__StepResult *result, bool *done, Error *err);

// Carries out any other order, with no step in flight; see chores_run.
Worker__Done *runner_do_chore(Runner *runner, const Worker__Order *order, ProtobufCBinaryData data);
