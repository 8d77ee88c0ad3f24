// Residual streams, a table of n-grams, an index and attention over a selection, with seeded random
// weights, on any back end. Each block has inputs of its own, so that it can be judged by itself.
#pragma once

#include "kernels/index.h"
#include "kernels/ngrams.h"
#include "tests/ops/plan.h"
#include "tests/ops/rig.h"

typedef struct {
    DType type;
    int hidden;
    Streams streams; // balanced if it has no rank
    Ngrams ngrams;
    IndexShape index;
    Heads heads;
    KvType kv_type;
    DType table_type;
    bool is_fetched; // the table's rows come from a reader
    // These have defaults where they are 0.
    int max_rows, max_length, sequences; // 160, 320, 8
} FlashShape;

// What is kept of each token. The first three are inputs that the streams were collapsed to.
typedef enum { SEEN_FIRST, SEEN_SECOND, SEEN_MEAN, SEEN_ATTENTION, SEEN_CHOICE, SEEN_COUNT } Seen;

typedef struct {
    NgramReader reader; // first, since it is `self` to its own call
    FlashShape shape;   // with its defaults
    Rig *rig;
    Plan *plan;
    StreamsOp junctions[4];
    NgramsOp ngrams;
    IndexOp index;
    AttentionInputOp attention_input;
    AttentionOp attention; // over pools that depend on the position alone
    size_t index_bytes, kv_bytes;
    char *table;             // on the host
    float *seen[SEEN_COUNT]; // [sequences][max_length][width]: all so far
} Flash;

Limits flash_limits(const FlashShape *shape);

// Takes the back end over. Without `remembers`, it can only begin steps.
Flash *flash_open(Backend *backend, const FlashShape *given, bool remembers);
void flash_close(Flash *flash);

// A step in which sequence i gets lengths[i] more tokens, perhaps none.
void flash_advance(Flash *flash, const int *lengths, int count);

// Its first half: plans the batch, and puts the inputs in place.
const Batch *flash_prepare(Flash *flash, const int *lengths, int count);

// Fails if a row's root mean square error is above its bound, as a share of the row's own. Choices
// must be well formed, and on average differ in no larger a share of their pools than their bound.
void flash_compare(const Flash *actual, const Flash *expected, const double bounds[SEEN_COUNT]);
