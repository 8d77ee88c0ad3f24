#include "worker/layers/join.h"

#include <stdio.h>

#include "kernels/prediction.h"
#include "worker/layers/parts.h"

enum { LEAF = 128 };

typedef struct {
    Sublayer base;
    const Entry *embedding_norm, *state_norm, *states;
    LinearPart projection;
    Range cols;
} Join;

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const Join *self = (const Join *)base;
    const JoinOp join = {trunk->first->data,
                         trunk->residual->data,
                         self->states->data,
                         norm_of(trunk, self->embedding_norm),
                         norm_of(trunk, self->state_norm),
                         self->cols.first,
                         self->cols.count};
    backend->ops->join(backend, &join);
    backend->ops->project_add(
        backend, &(ProjectAddOp){join.residual, join.output, linear_of(self->projection), LEAF});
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

Sublayer *join_new(Trunk *trunk, JoinNames names) {
    const Limits *limits = trunk->limits;
    const int hidden = limits->hidden, width = join_width(hidden, limits->collective->ranks);
    const int first = MIN(limits->collective->rank * width, 2 * hidden);
    const ModuleName norm = under(names.prefix, names.state_norm);
    expect_in_checkpoint(trunk, under(norm.text, ".weight").text);
    Join *self = NEW(Join);
    *self = (Join){{run}, .cols = {first, MIN(width, 2 * hidden - first)}};
    self->embedding_norm =
        declare_norm(trunk, under(names.prefix, names.embedding_norm).text, hidden);
    self->state_norm = declare_norm(trunk, norm.text, hidden);
    self->projection = declare_output_linear(trunk, under(names.prefix, names.projection).text,
                                             2 * hidden, self->cols, LEAF, false);
    Entry *states = registry_add(trunk->registry, CLASS_CACHE, 0, "final_states");
    states->block_bytes = dtype_size(limits->type) * limits->block_size * hidden;
    self->states = states;
    need_activations(trunk, trunk->first, self->cols.count);
    return &self->base;
}

void join_keep(const Sublayer *join, const Trunk *trunk, Backend *backend, const Entry *final_norm,
               bool looks_ahead) {
    const KeepOp keep = {((const Join *)join)->states->data, trunk->residual->data,
                         norm_of(trunk, final_norm), looks_ahead};
    backend->ops->keep(backend, &keep);
}
