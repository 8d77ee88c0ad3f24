// Moves the bytes of one weight or scale: in, from a part of its whole tensor; and out, into a
// hash.
#pragma once

#include <xxhash.h>

#include "worker/weights/registry.h"

// Consecutive values of a whole tensor, in row-major order.
typedef struct {
    size_t first, count;
    const char *data; // the first of them
    DType type;
    bool on_device; // see Patch
    // For a whole matrix whose rows are not end to end: the bytes from one to the next. Else 0.
    size_t stride;
    bool is_single; // the tensor has just one value
} Values;

// Whether a tensor can fill an entry that is no matrix's. If it has its data, scales are checked.
bool entry_check_vector(const Entry *entry, const Tensor *tensor, Error *err);

// Casts and stores those of the values that are this rank's. The entry holds floats.
bool entry_store(Backend *backend, const Entry *entry, const Values *values, Error *err);

// Hashes the entry as it lies on the device, or in the host's copy while it is unmapped.
bool entry_hash(XXH128_hash_t *hash, const Registry *registry, const Entry *entry, Error *err);
