// Observes or rounds a model's activations, for calibration and --fake-quant. The taps pose as the
// back end of the trunk, and pass each operation on with theirs around it. So they cover any
// sublayer, and no sublayer knows of them.
#pragma once

#include "proto/worker.pb-c.h"
#include "worker/layers/sublayer.h"

typedef struct Taps Taps;

// Declares their entries, once the trunk has its weights and `sublayers`. It borrows the trunk.
// *taps is NULL if the setup asks for none.
bool taps_declare(Taps **taps, const Trunk *trunk, size_t sublayers, const Worker__Setup *setup,
                  Error *err);
void taps_free(Taps *taps);

// It has `embed`, which begins a pass, and the operations of sublayers.
Backend *taps_backend(Taps *taps);

// Fills done->maxima, which lie in the registry's taps until the next call, and starts them anew.
bool taps_take_maxima(const Registry *registry, Worker__Done *done, Error *err);
