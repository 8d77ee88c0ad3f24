// The checks on a draft model that need no weights.
#pragma once

#include "common/checkpoint/config.h"
#include "daemon/text/tokenizer.h"

// Refuses a draft model that cannot draft for the target. `tokenizer` is the target's, or NULL.
bool draft_model_check(const char *folder, const ModelConfig *target, const Tokenizer *tokenizer,
                       Error *err);
