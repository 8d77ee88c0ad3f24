// A transformer of any shape with seeded random weights, written over the table of operations.
#pragma once

#include "tests/ops/rig.h"

typedef struct {
    DType type;
    int hidden, mlp, vocab;
    Heads heads;
    bool biases, head_norms;
    int window;
    // These have defaults where they are 0.
    int layers;                                                      // 1
    int mlp_leaf;                                                    // 64
    int block_size, max_rows, max_slots, max_length, max_logit_rows; // 16, 256, 40, 1024, max_rows
    int cache_tokens;                                                // 4096
    bool repeat_rows; // of the matrices, so that a large model is quick to make
    KvType kv_type;
    float calibrated;  // the scale of each head's keys, and half that of its values; or 0
    float key_outlier; // of each key's slowest channels: in the norm's weights, or else the bias
    float limit;       // GatedInputOp's
} Shape;

typedef enum {
    PART_QUERY,
    PART_KEY,
    PART_VALUE,
    PART_OUTPUT,
    PART_GATE,
    PART_UP,
    PART_DOWN,
    PART_TABLE, // the embedding and the head
    PART_COUNT,
} Part;

typedef enum { NORM_ATTENTION, NORM_QUERY, NORM_KEY, NORM_MLP, NORM_FINAL } NormPlace;

#define TOY_EPSILON 1e-5F

// The whole model's parameters.
float toy_weight(const Shape *shape, int layer, Part part, int row, int col);
float toy_bias(int layer, Part part, int row);
float toy_norm_weight(int layer, NormPlace place, int index);
float toy_rope(const Shape *shape, int position, int index);

typedef struct {
    AttentionInputOp attention_input;
    AttentionOp attention;
    ProjectAddOp attention_output;
    GatedInputOp gated_input;
    ProjectAddOp mlp_output;
} Layer;

// One rank's shard. The operations may be rewired before the first step.
typedef struct {
    Shape shape; // with its defaults
    Rig *rig;
    int block_count;
    EmbedOp embed;
    Layer *layers;
    HeadOp head;
} Toy;

// Takes the back end over. `collective` is NULL for one rank.
Toy *toy_open(Backend *backend, const Shape *shape, const Collective *collective);
void toy_close(Toy *toy);

// Room for `width` values a row.
void *toy_rows(Toy *toy, DType type, int width);

// A step up to its end; rig_wait gives the results. Without `sample` the last slice of logits
// stays.
void toy_step(Toy *toy, const Batch *batch, bool sample);
