// Writes a model again with its calibrated scales, in compressed-tensors' form.
#pragma once

#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/quantization.h"
#include "daemon/cli/calibration/draft.h"
#include "daemon/cli/calibration/maxima.h"
#include "daemon/cli/flags.h"

typedef struct {
    enum { WEIGHTS_KEPT, WEIGHTS_PER_TENSOR, WEIGHTS_PER_CHANNEL } weights; // FP8, as their inputs
    enum { SCALES_KEPT, SCALES_FP8, SCALES_NVFP4 } kv;
    bool kv_per_head;
    Strings ignore; // globs of modules whose weights are kept
} Scheme;

typedef struct {
    const char *dir;
    const Checkpoint *checkpoint;
    const QuantConfig *declared;
} Original;

bool export_model(Draft *draft, const Original *original, const Scheme *scheme,
                  const Maxima *maxima, Error *err);
