// Reads --speculative-config, which is in vLLM's JSON.
#pragma once

#include <jansson.h>

#include "daemon/api/options.h"

// `json` is NULL without the flag, and the strings of the result point into it. For a fault, this
// prints and exits.
SpeculationOptions speculative_config_read(json_t *json, const char *command);
