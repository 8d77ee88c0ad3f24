#include "worker/layers/join.h"

#include <stdio.h>

#include "kernels/latent.h"
#include "kernels/prediction.h"
#include "worker/layers/parts.h"

enum { LEAF = 128 };

typedef struct {
    Sublayer base;
    const Entry *embedding_norm, *state_norm, *states;
    int streams; // in a state; 0 if that is the head's input
    int width;   // of a state
    LinearPart projection;
    const Weight *embedding_projection; // only with streams
    Range cols;
} Join;

static void normalize(const Join *self, const Trunk *trunk, Backend *backend) {
    const JoinOp join = {trunk->first->data,
                         trunk->residual->data,
                         self->states->data,
                         self->width,
                         norm_of(trunk, self->embedding_norm),
                         norm_of(trunk, self->state_norm),
                         self->cols.first,
                         self->cols.count};
    backend->ops->join(backend, &join);
}

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const Join *self = (const Join *)base;
    normalize(self, trunk, backend);
    backend->ops->project_add(backend, &(ProjectAddOp){trunk->residual->data, trunk->first->data,
                                                       linear_of(self->projection), LEAF});
}

// Every rank does all of it, and leaves StreamsOp.joined in the trunk's second activations.
static void run_with_streams(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const Join *self = (const Join *)base;
    const size_t part_bytes = dtype_size(backend->activation_type) * trunk->config->hidden;
    normalize(self, trunk, backend);
    for (int part = 0; part <= self->streams; part++) {
        const ProjectOp project = {
            .output = (char *)trunk->second->data + part * part_bytes,
            .output_width = self->cols.count,
            .input = (char *)trunk->first->data + part * part_bytes,
            .input_width = self->cols.count,
            .matrix =
                weight_matrix(part == 0 ? self->embedding_projection : self->projection.matrix),
        };
        backend->ops->project(backend, &project);
    }
}

int join_width(int hidden, int ranks) {
    return CEIL_DIV(CEIL_DIV(2 * hidden, LEAF), ranks) * LEAF;
}

static ModuleName under(const char *prefix, const char *module) {
    ModuleName name;
    snprintf(name.text, sizeof name.text, "%.80s%.40s", prefix, module);
    return name;
}

static void expect_in_checkpoint(Trunk *trunk, const char *tensor) {
    const Checkpoint *checkpoint = trunk->survey->checkpoint;
    if (checkpoint && !checkpoint_find(checkpoint, tensor))
        error_set(&trunk->fault, CODE_INVALID_ARGUMENT,
                  "the checkpoint has no prediction layer: it lacks %s. transformers drops that "
                  "layer when it saves a model",
                  tensor);
}

// All but the projections.
static Join *declare_join(Trunk *trunk, JoinNames names, int streams, Range cols) {
    const Limits *limits = trunk->limits;
    const ModuleName norm = under(names.prefix, names.state_norm);
    expect_in_checkpoint(trunk, under(norm.text, ".weight").text);
    Join *self = NEW(Join);
    *self = (Join){{streams ? run_with_streams : run},
                   .streams = streams,
                   .width = MAX(streams, 1) * limits->hidden,
                   .cols = cols};
    self->embedding_norm =
        declare_norm(trunk, under(names.prefix, names.embedding_norm).text, limits->hidden);
    self->state_norm = declare_norm(trunk, norm.text, self->width);
    Entry *states = registry_add(trunk->registry, CLASS_CACHE, 0, "final_states");
    states->block_bytes = dtype_size(limits->type) * limits->block_size * self->width;
    self->states = states;
    need_activations(trunk, trunk->first, cols.count);
    return self;
}

Sublayer *join_new(Trunk *trunk, JoinNames names) {
    const Limits *limits = trunk->limits;
    const int hidden = limits->hidden, width = join_width(hidden, limits->collective->ranks);
    const int first = MIN(limits->collective->rank * width, 2 * hidden);
    Join *self = declare_join(trunk, names, 0, (Range){first, MIN(width, 2 * hidden - first)});
    self->projection = declare_output_linear(trunk, under(names.prefix, names.projection).text,
                                             2 * hidden, self->cols, LEAF, false);
    return &self->base;
}

static LinearPart declare_square(Trunk *trunk, ModuleName name) {
    const int hidden = trunk->config->hidden;
    return declare_input_linear(trunk, name.text, hidden, (Range){0, hidden}, false);
}

Sublayer *streams_join_new(Trunk *trunk, JoinNames names, const char *embedding_projection) {
    const int streams = trunk->config->streams.count;
    Join *self =
        declare_join(trunk, names, streams, (Range){0, (1 + streams) * trunk->config->hidden});
    self->projection = declare_square(trunk, under(names.prefix, names.projection));
    self->embedding_projection =
        declare_square(trunk, under(names.prefix, embedding_projection)).matrix;
    need_activations(trunk, trunk->second, self->cols.count);
    trunk->spread = SPREAD_JOINED;
    return &self->base;
}

void join_keep(const Sublayer *join, const Trunk *trunk, Backend *backend, const Entry *final_norm,
               bool looks_ahead) {
    const Join *self = (const Join *)join;
    const Entry *source = self->streams ? trunk->streams : trunk->input;
    const KeepOp keep = {self->states->data, source->data, self->width, norm_of(trunk, final_norm),
                         looks_ahead};
    backend->ops->keep(backend, &keep);
}
