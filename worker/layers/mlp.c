// The gated MLP, down(silu(gate x) * up x), split across the ranks along its inner width.
#include "worker/layers/parts.h"

typedef struct {
    Sublayer base;
    const Entry *norm;
    LinearPart gate, up, down;
} Mlp;

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const Mlp *self = (const Mlp *)base;
    float *residual = trunk->residual->data;
    void *inner = trunk->first->data;

    const GatedInputOp input = {inner,
                                trunk->input->data,
                                norm_of(trunk, self->norm),
                                linear_of(self->gate),
                                linear_of(self->up),
                                trunk->config->swiglu_limit};
    const ProjectAddOp output = {residual, inner, linear_of(self->down), trunk->shard->mlp_leaf};

    backend->ops->gated_input(backend, &input);
    backend->ops->project_add(backend, &output);
}

Sublayer *mlp_new(Trunk *trunk, Place place, MlpStyle style) {
    const int width = trunk->config->intermediate;
    const Range own = trunk->shard->intermediate;

    Mlp *self = NEW(Mlp);
    self->base.run = run;
    self->norm = declare_place_norm(trunk, place);
    const ModuleName gate = module_in(trunk, place, style.fused ? ".gate_up_proj" : ".gate_proj");
    const ModuleName up = style.fused ? gate : module_in(trunk, place, ".up_proj");
    const int first_up = style.fused ? width : 0;
    self->gate = declare_input_linear(trunk, gate.text, first_up + width, own, style.bias);
    self->up = declare_input_linear(trunk, up.text, first_up + width,
                                    (Range){first_up + own.first, own.count}, style.bias);
    self->down = declare_output_linear(trunk, module_in(trunk, place, ".down_proj").text, width,
                                       own, trunk->shard->mlp_leaf, style.bias);
    need_activations(trunk, trunk->first, own.count);
    return &self->base;
}
