// A sublayer reads its input, normalizes it, runs a body that ends in one sum across the ranks, and
// adds the outcome to the residual. A model is a flat list of them.
#pragma once

#include "kernels/streams.h"
#include "worker/layers/shard.h"
#include "worker/weights/weight.h"

// What the sublayers of a model share. It outlives them.
typedef struct {
    const ModelConfig *config;
    const Shard *shard;
    const Limits *limits;
    Registry *registry;
    const char *root;      // of all names but the head's, such as "model."
    bool norms_add_one;    // to the weights that the checkpoint has
    const Survey *survey;  // only while the model is being declared
    Error fault;           // the first, of that time
    VEC(Weight *) weights; // owned
    const Entry *residual; // float [max_rows][hidden]
    const Entry *input;    // of sublayers and the head: the residual, unless there are streams
    const Entry *streams, *shares; // StreamsOp's; or NULL
    Spread spread;                 // of the sublayer declared last
    const Entry *chosen;           // by the last index; or NULL
    size_t table_bytes;            // this rank's share of the tables of n-grams
    const Entry *rope;
    int expert_layers;  // declared so far
    bool fakes_kv;      // so a cache of floats has a use for scales too
    bool has_kv_scales; // the checkpoint has some
    // Activations between the operations of one sublayer. Each grows to its largest user's need.
    Entry *first, *second;
} Trunk;

// Each kind of sublayer begins with this, and is one allocation.
typedef struct Sublayer {
    void (*run)(const struct Sublayer *self, const Trunk *trunk, Backend *backend);
    // If set, it fills entries that are made from weights. It runs after any entry has changed.
    void (*prepare)(const struct Sublayer *self, Backend *backend);
    // If set, it is told of each batch, perhaps while the device is busy with the one before.
    void (*foresee)(struct Sublayer *self, const Trunk *trunk, const Batch *batch);
    void (*close)(struct Sublayer *self); // if set, it frees what else the sublayer has
} Sublayer;

// Where a sublayer's weights are, under "ROOTlayers.LAYER.".
typedef struct {
    int layer;
    const char *norm;  // such as "input_layernorm"; or NULL
    const char *block; // such as "self_attn"
} Place;

// Each of these declares its weights under their Hugging Face names.

typedef struct {
    bool input_bias, output_bias;
    bool head_norms; // an RMS norm on each query and key head, before the rotation
    bool fused;      // the checkpoint has qkv_proj
    bool sparse;     // an index that pools by means selects the keys; only with head norms
} AttentionStyle;

Sublayer *attention_new(Trunk *trunk, Place place, AttentionStyle style);

typedef struct {
    bool bias;
    bool fused; // the checkpoint has gate_up_proj
} MlpStyle;

Sublayer *mlp_new(Trunk *trunk, Place place, MlpStyle style);

// Each name begins with its dot.
typedef struct {
    const char *gate, *up, *down; // an expert's matrices; no gate means squared ReLU
    bool sigmoid;                 // the router's scores, which then come with a choice bias
    const char *shared;           // the shared expert's name, if the config has one
    const char *shared_gate;      // or NULL
} ExpertsStyle;

Sublayer *experts_new(Trunk *trunk, Place place, ExpertsStyle style);
Sublayer *relu_mlp_new(Trunk *trunk, Place place);

Sublayer *mamba_new(Trunk *trunk, Place place);
// With `interleaved` the checkpoint has in_proj_qkvz and in_proj_ba, each group's rows together.
Sublayer *delta_net_new(Trunk *trunk, Place place, bool interleaved);
Sublayer *kimi_delta_new(Trunk *trunk, Place place);
