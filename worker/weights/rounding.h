// The weights of --fake-quant: floats that are rounded as a narrower format would round them.
#pragma once

#include "worker/weights/weight.h"

// Stores the weight's share of the whole tensor, which is on the host. `codes` is CODES_E4M3 for
// FP8 with one scale, or CODES_E2M1 for NVFP4. 16 divides the tensor's width.
bool rounding_store(Backend *backend, const Weight *weight, CodeKind codes, const Patch *whole,
                    Error *err);
