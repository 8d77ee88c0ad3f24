// All that the coordinator knows about its model. It is filled once, off the loop's thread, and is
// then only read.
#pragma once

#include "common/checkpoint/config.h"
#include "daemon/api/options.h"
#include "daemon/chat/template.h"
#include "daemon/hub/hub.h"
#include "daemon/text/tokenizer.h"

typedef struct {
    HubModel *files, *tokenizer_files; // the latter only with --tokenizer
    HubModel *draft_files;             // only with a draft model
    ModelConfig config;
    GenerationConfig generation; // its eos_ids include the tokenizer's
    Tokenizer *tokenizer;        // NULL if the model is served by token ids alone
    int max_length, max_logprobs;
    Rouse__LogprobsMode logprobs_mode;
    int sampled_vocab; // ids from here on are padding rows, with no token

    // With a tokenizer:
    ChatTemplate *chat;
    ToolForm tool_form;
    bool has_special_markers; // such as <think>, which skipping special tokens would hide
    char *tokenizer_info;     // JSON: tokenizer_config.json, with the template in use
} ServedModel;

// Two stages, so that a model that cannot run is refused before any rank starts, and the ranks can
// start while its weights download.
bool served_model_open(ServedModel *model, const ServeOptions *options, const atomic_bool *cancel,
                       Error *err);
bool served_model_complete(ServedModel *model, const ServeOptions *options, Error *err);
void served_model_clear(ServedModel *model);

// Fails, saying why, if there is no tokenizer.
bool served_model_has_text(const ServedModel *model, Error *err);

// Appends the text of `ids`, unless that would be very long.
bool served_model_decode(const ServedModel *model, Text *out, const char *field, const int32_t *ids,
                         size_t count, bool skip_special_tokens, Error *err);

// Fails, naming `field`, if an id is outside the vocabulary.
bool served_model_check_ids(const ServedModel *model, const char *field, const int32_t *ids,
                            size_t count, Error *err);
