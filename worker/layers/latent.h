// Latent attention, split across the ranks by head. Each rank makes and keeps all of the latents.
#pragma once

#include "worker/layers/sublayer.h"

Sublayer *latent_attention_new(Trunk *trunk, Place place);
