#include "daemon/api/draft_model.h"

#include <string.h>

enum { PADDING_SHARE = 16 }; // padding is at most one in so many ids

// The later of two versions of a tokenizer may have more tokens at its end.
static bool check_tokens(const char *folder, const Tokenizer *target, Error *err) {
    Tokenizer *own = tokenizer_load(folder, err);
    if (!own)
        return err->code == CODE_NOT_FOUND;
    const int32_t shared = MIN(tokenizer_size(own), tokenizer_size(target));
    int32_t differing = 0, first = 0;
    for (int32_t id = 0; id < shared; id++) {
        const Span a = tokenizer_bytes(own, id), b = tokenizer_bytes(target, id);
        if (a.size != b.size || (a.size > 0 && memcmp(a.data, b.data, a.size) != 0))
            first = differing++ ? first : id;
    }
    tokenizer_free(own);
    // Releases of one family rename some of their reserved tokens.
    return differing <= shared / PADDING_SHARE ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "its tokenizer is not the served model's: %d ids stand for other text, from %d on",
                differing, first);
}

static bool check_config(const ModelConfig *own, const ModelConfig *target, Error *err) {
    if (own->recurrence.layers > 0)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "it is of the family %s, and a model with recurrent layers cannot draft",
                    family_name(own->family));
    return abs(own->vocab - target->vocab) <= target->vocab / PADDING_SHARE ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "it has %d token ids and the served model %d; they must share a vocabulary",
                own->vocab, target->vocab);
}

bool draft_model_check(const char *folder, const ModelConfig *target, const Tokenizer *tokenizer,
                       Error *err) {
    ModelConfig own = {0};
    const bool ok = config_load(&own, folder, NULL, err) && check_config(&own, target, err) &&
                    (!tokenizer || check_tokens(folder, tokenizer, err));
    config_clear(&own);
    return ok;
}
