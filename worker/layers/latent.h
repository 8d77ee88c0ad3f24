// Latent attention, split across the ranks by head. Each rank makes and keeps all of the latents.
#pragma once

#include "worker/layers/sublayer.h"

// It is sparse if the config has an index.
Sublayer *latent_attention_new(Trunk *trunk, Place place);
