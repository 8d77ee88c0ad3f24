// A tensor that is neither a vector nor a matrix of the back end has a keeper, which takes it in
// the loader's stead. Entry.context is the keeper's own.
#pragma once

#include "worker/weights/entry_io.h"

struct Keeper {
    // A tensor has its data if it is part of a folder.
    bool (*check)(const Entry *entry, const Tensor *tensor, Error *err);
    bool (*store)(Backend *backend, const Entry *entry, const Values *values, Error *err);
    // For one that is not in the entry's own bytes; else NULL.
    bool (*hash)(XXH128_hash_t *hash, const Entry *entry, Error *err);
    bool is_required; // of a checkpoint, although its class is that of scales
};

static inline bool entry_is_required(const Entry *entry) {
    return entry->kind == CLASS_WEIGHT || (entry->keeper && entry->keeper->is_required);
}
