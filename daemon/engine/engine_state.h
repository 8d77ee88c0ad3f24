// What an Engine is made of. Outside this folder, only the simulator's audit looks at it.
#pragma once

#include "daemon/engine/routes.h"
#include "daemon/engine/scheduler.h"

struct Engine {
    Scheduler scheduler;
    Routes routes;
    Request *requests; // a list of all with a handle or a step in flight
    Plan *plans;       // [max_steps], a ring: the steps in flight, and room for the next
    uint64_t steps_planned, steps_returned;
    uint64_t arrivals, generated_tokens;
};
