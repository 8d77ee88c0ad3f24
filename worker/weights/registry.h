// The list of every byte that this rank keeps on its device. Each entry has a class, a fixed
// address and a validity bit. The entries of one class share a region, which is reserved once and
// can be unmapped and mapped again in place. The registry knows no model.
#pragma once

#include <uthash.h>

#include "common/alloc.h"
#include "common/checkpoint/tensor.h"
#include "kernels/ops.h"
#include "worker/weights/names.h"

typedef enum {
    CLASS_WEIGHT,  // filled by the loader
    CLASS_SCALE,   // too; but no sleep drops it, and an update may lack it. A prediction layer is
                   // here
    CLASS_DERIVED, // rebuilt from the config, or from weights by Sublayer.prepare
    CLASS_SCRATCH, // holds nothing from one mapping to the next
    CLASS_CACHE,   // KV blocks and records of state, whose contents the coordinator keeps track of
    CLASS_COUNT,
} EntryClass;

typedef struct {
    int first, count;
} Range;

typedef enum {
    VECTOR_PLAIN,
    VECTOR_PLUS_ONE, // a norm's weights, which the checkpoint has less 1
    VECTOR_SCALES,   // optional: zeros until a tensor brings positive ones, or one for all
} VectorForm;

// Any tensor but a matrix is a vector, whatever its shape.
typedef struct {
    Shape whole; // of the checkpoint's tensor
    Range rows;  // of a vector: the values that this rank holds, in float32
    VectorForm form;
} Slice;

typedef struct Intake Intake;
typedef struct Keeper Keeper;

typedef struct Entry Entry;
struct Entry {
    char *name; // a weight's is its tensor's
    EntryClass kind;
    size_t bytes;
    size_t block_bytes;  // of a cache entry, which has this many for each block of the pool
    size_t record_bytes; // likewise, for each record of recurrent state
    void *data;          // NULL until the region is first mapped, and fixed from then on
    bool valid;          // its contents are right, on the device or else in the host's copy
    bool saved;          // the host's copy of its region has its latest bytes
    bool only_drafts;    // no result depends on it
    Slice slice;         // of a weight or scale
    Intake *intake; // owned; of a matrix's tensor, also of one that fills nothing. See weight.h
    const Keeper *keeper; // or NULL; see keeper.h
    // If set, this is called after each mapping to make the entry valid.
    bool (*rebuild)(const Entry *entry, Backend *backend, Error *err);
    const void *context; // for either; borrowed
    UT_hash_handle hh;
};

typedef struct {
    char *base;
    size_t bytes;
    bool mapped;
    char *copy; // pinned on the host, with the same layout; or NULL
} Region;

typedef struct {
    Backend *backend;  // borrowed
    Entry *entries;    // by name, and in the order of their addresses
    size_t invalid;    // entries that are not valid
    uint64_t fillings; // how often an entry has become valid
    bool poison;       // fill newly mapped memory with NaN
    Region regions[CLASS_COUNT];
    Names names;
} Registry;

void registry_init(Registry *registry, Backend *backend);
void registry_clear(Registry *registry);

// Declares an entry, which the registry owns. Its class must not have been mapped yet.
Entry *registry_add(Registry *registry, EntryClass kind, size_t bytes, const char *name_format, ...)
    PRINTF_LIKE(4);
Entry *registry_find(const Registry *registry, const char *name);

// What a class's region takes, or would take, on the device.
size_t registry_bytes(const Registry *registry, EntryClass kind);

// What one more block or record costs across all cache entries; and giving each of them that many.
size_t registry_block_bytes(const Registry *registry);
size_t registry_record_bytes(const Registry *registry);
void registry_size_cache(Registry *registry, size_t blocks, size_t records);

// Backs a class with memory. Saved entries get their bytes back, and the rest are then valid
// unless they await the loader. Unmapping makes all but saved entries invalid. Both calls may be
// repeated, and a failed mapping leaves the class unmapped.
bool registry_map(Registry *registry, EntryClass kind, Error *err);
bool registry_unmap(Registry *registry, EntryClass kind, Error *err);

// Brings the host's copy of a class up to date. It is kept, so the next call copies only what has
// been written since. Not for a back end whose memory is the host's.
bool registry_save(Registry *registry, EntryClass kind, Error *err);
void registry_drop_copy(Registry *registry, EntryClass kind);

void registry_set_valid(Registry *registry, Entry *entry, bool valid);

// Fails, naming some of them, unless every entry is valid and mapped. No step may run unless this
// holds.
bool registry_check(const Registry *registry, Error *err);

// Whether it is a weight, also if it is among the scales as part of a prediction layer.
static inline bool entry_is_weight(const Entry *entry) {
    return entry->kind == CLASS_WEIGHT ||
           (entry->only_drafts && entry->slice.form != VECTOR_SCALES);
}

// Whether it is a scale that the model's weights mean nothing without.
static inline bool entry_scales_weights(const Entry *entry) {
    return entry->kind == CLASS_SCALE && entry->slice.form != VECTOR_SCALES && !entry->only_drafts;
}

// Whether the loader fills it.
static inline bool entry_is_tensor(const Entry *entry) {
    return entry->kind == CLASS_WEIGHT || entry->kind == CLASS_SCALE;
}
