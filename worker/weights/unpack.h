// Fills the planes of quantized weights from whole tensors.
#pragma once

#include "worker/weights/weight.h"

// The tensor has passed source_check. It is on the host, unless it is to be quantized online.
// `stride` is as in Patch, and counts only for a source that takes floats.
bool unpack_tensor(Backend *backend, const Intake *intake, const Tensor *tensor, size_t stride,
                   bool on_device, Error *err);
