// A rank's part in `rouse doctor`. It loads no model. Its Loaded tells what its host has installed,
// it connects to the other ranks at the Allocate, and it answers the Examine with a real sum.
#pragma once

#include "worker/collective/world.h"
#include "worker/link.h"

// Takes the rank over from its Setup on, and returns once it is told to exit.
bool checkup_run(const World *world, const Worker__Setup *setup, Link *link, Error *err);
