// Routed experts as vLLM's clients read them: a NumPy file in base64, of [tokens][layers][experts
// of a token]. It has every layer of the model, with zeros where there is no router.
#pragma once

#include "common/checkpoint/config.h"
#include "daemon/text/unicode.h"

// The tokens are those of `prompt` and then of `own`, both as SampleDelta.routed_experts has them.
void experts_put(Text *out, const ModelConfig *config, Span prompt, Span own);

// About how much text comes of so many of those bytes.
size_t experts_text_bytes(const ModelConfig *config, size_t bytes);
