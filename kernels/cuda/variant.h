// The choices that only a measurement can settle. ROUSE_CUDA_VARIANT changes them without a build.
#pragma once

#include "common/status.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MAX_SKINNY_ROWS = 32, MAX_CLUSTER = 8 };

// docs/cuda.md describes each. What the GPU cannot do stays off.
typedef struct {
    int wgmma_prefill, wgmma_decode, stream_codes, chain;
    int skinny_rows, prefetch_kib, check_order, sampler_blocks;
    int streamed_rows, fp8_products, decoded_kib;
} Variant;

// The defaults, with the changes in the environment: NAME=NUMBER, separated by commas.
bool variant_read(Variant *variant, Error *err);

#ifdef __cplusplus
}
#endif
