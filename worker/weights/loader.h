// Puts whole tensors, under their checkpoint names, into the registry, wherever they come from. An
// update is: check, expect, write piece by piece, close. An entry is invalid from its first piece
// to its last. Start-up is the first update, and knows nothing that a later one would not.
#pragma once

#include "worker/weights/name_list.h"
#include "worker/weights/registry.h"

// A name under which a checkpoint may repeat a tensor, as many do with a tied head.
typedef struct {
    const char *name, *original;
} Alias;

// Tells the coordinator how far long work has come, and so that the rank is alive. Call it often.
typedef struct {
    void (*report)(void *context, size_t done_bytes, size_t total_bytes);
    void *context;
} Reporter;

typedef struct Arrival Arrival;

typedef struct {
    Registry *registry; // borrowed
    Alias alias;        // or all NULL
    Reporter reporter;
    Arrival *arrivals; // the tensors that the open update has announced, by name
    bool touched;      // it has written a byte
    bool touched_scales;
} Loader;

// Bytes of an expected tensor, in row-major order.
typedef struct {
    const char *name;
    size_t offset, bytes;
    const void *data;
    bool on_device; // then it is read asynchronously, on the back end's stream
    size_t stride;  // see Values; usually 0
} Piece;

// A tensor's name as the entries spell it.
TensorName loader_respell(const Loader *loader, const char *name);

// Refuses tensors that are misshapen, repeated or read by nothing; and with `whole`, a list that
// lacks a weight. Of tensors that have their data, it checks the scales too. It changes nothing.
bool loader_check(const Loader *loader, const Tensor *tensors, size_t count, bool whole,
                  Error *err);

// From now on the update owes these, also if it has written them before. One that would fail the
// check is owed for good.
void loader_expect(Loader *loader, const Tensor *tensors, size_t count);

// Whether a tensor is best written as one piece. Else its pieces would be gathered in a copy.
bool loader_takes_whole(const Loader *loader, const char *name);

// A tensor's pieces must come in order.
bool loader_write(Loader *loader, const Piece *piece, Error *err);

// After the weights were dropped: tensors that had come in part must start again.
void loader_rewind(Loader *loader);

// Lists the entries that the update has written, and those that it still owes.
void loader_tally(const Loader *loader, NameList *written, NameList *owed);

// Ends the update. Spoiled entries become invalid, and so missing until another update brings them.
void loader_close(Loader *loader, bool spoil_owed, bool spoil_written);

// The error for an alias whose values differ from its original's. Always false.
bool loader_refuse_alias(const Loader *loader, Error *err);
