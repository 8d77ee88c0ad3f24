// Mamba2 and the gated delta net, split across the ranks by whole groups of heads. Each rank keeps
// all of the small tensors, and uses its groups' part.
#include "kernels/recurrence.h"
#include "worker/layers/parts.h"

typedef struct {
    Sublayer base;
    const Entry *norm, *taps, *tap_bias, *rates, *step_biases, *skips, *output_norm, *states;
    const Weight *parts[MAX_INPUT_PARTS];
    int part_count, width; // of the projected input
    Columns signals[SIGNAL_COUNT];
    int channels[CONVOLVED_SIGNALS]; // where this rank's begin in the convolution
    LinearPart output;
} Recurrent;

// The values that one group has of a signal.
static int signal_size(const Trunk *trunk, Signal signal) {
    const Recurrence *sizes = &trunk->limits->recurrence;
    return signal <= SIGNAL_KEY ? sizes->key_size
                                : sizes->heads * (signal <= SIGNAL_GATE ? sizes->value_size : 1);
}

static const float *floats_from(const Entry *entry, int first) {
    return entry ? floats_of(entry) + first : NULL;
}

static RecurOp recurrence_of(const Recurrent *self, const Trunk *trunk) {
    const Recurrence *sizes = &trunk->limits->recurrence;
    const int first_head = trunk->shard->groups.first * sizes->heads;
    const int first_weight = sizes->kind == RECURRENCE_MAMBA2 ? first_head * sizes->value_size : 0;
    RecurOp op = {
        .output = trunk->second->data,
        .input = trunk->first->data,
        .width = self->width,
        .states = self->states->data,
        .rates = floats_from(self->rates, first_head),
        .step_biases = floats_from(self->step_biases, first_head),
        .skips = floats_from(self->skips, first_head),
        .norm = {floats_from(self->output_norm, first_weight), trunk->config->norm_epsilon},
    };
    memcpy(op.signals, self->signals, sizeof op.signals);
    for (int i = 0; i < CONVOLVED_SIGNALS; i++)
        op.convolutions[i] = (Convolution){floats_from(self->taps, self->channels[i] * sizes->taps),
                                           floats_from(self->tap_bias, self->channels[i])};
    return op;
}

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const Recurrent *self = (const Recurrent *)base;
    const bool has_groups = trunk->shard->groups.count > 0;
    ProjectInputOp input = {trunk->first->data, trunk->input->data, norm_of(trunk, self->norm)};
    for (; has_groups && input.count < self->part_count; input.count++)
        input.parts[input.count] = weight_matrix(self->parts[input.count]);
    const RecurOp recurrence = recurrence_of(self, trunk);
    const Linear nothing = {{trunk->first->data, trunk->limits->type, trunk->config->hidden}};
    const ProjectAddOp output = {trunk->residual->data, recurrence.output,
                                 has_groups ? linear_of(self->output) : nothing,
                                 signal_size(trunk, SIGNAL_VALUE)};

    backend->ops->project_input(backend, &input);
    backend->ops->recur(backend, &recurrence);
    backend->ops->project_add(backend, &output);
}

// Some signals, in the order that a tensor has them.
typedef struct {
    int count;
    Signal signals[SIGNAL_COUNT];
} Order;

static int group_size(const Trunk *trunk, Order order) {
    int size = 0;
    for (int i = 0; i < order.count; i++)
        size += signal_size(trunk, order.signals[i]);
    return size;
}

// This rank's groups of a run of the module's rows, in which each group has its signals together.
static void add_part(Recurrent *self, Trunk *trunk, const Module *module, int first_row,
                     Order order) {
    const Range groups = trunk->shard->groups;
    const int stride = group_size(trunk, order);
    for (int i = 0, column = self->width; i < order.count; i++) {
        self->signals[order.signals[i]] = (Columns){column, stride};
        column += signal_size(trunk, order.signals[i]);
    }
    const Range rows = {first_row + groups.first * stride, groups.count * stride};
    const Share share = {rows, {0, module->cols}, ROUND_UP(rows.count, 16)};
    self->parts[self->part_count++] = declare_matrix(trunk, module, share);
    self->width += share.stored_rows;
}

// Without `interleaved`, the tensor has all groups of one signal, and then of the next.
static void add_projection(Recurrent *self, Trunk *trunk, ModuleName name, Order order,
                           bool interleaved) {
    const int groups = trunk->config->recurrence.groups;
    // One of just a few sensitive rows counts as a table, which is never quantized online.
    const ModuleUse use = order.signals[0] >= SIGNAL_STEP ? USE_TABLE : USE_LINEAR;
    const Module module = {name.text, groups * group_size(trunk, order), trunk->config->hidden,
                           use};
    if (interleaved)
        add_part(self, trunk, &module, 0, order);
    for (int i = 0, row = 0; !interleaved && i < order.count; i++) {
        add_part(self, trunk, &module, row, (Order){1, {order.signals[i]}});
        row += groups * signal_size(trunk, order.signals[i]);
    }
}

static const Entry *declare_whole(Trunk *trunk, Place place, const char *name, int size) {
    return declare_vector(trunk, module_in(trunk, place, "%s", name).text, (Shape){1, {size}},
                          (Range){0, size});
}

static void add_convolution(Recurrent *self, Trunk *trunk, Place place, Order order) {
    const RecurrenceConfig *whole = &trunk->config->recurrence;
    int channels = 0;
    for (int i = 0; i < order.count; i++) {
        const int size = signal_size(trunk, order.signals[i]);
        self->channels[order.signals[i]] = channels + trunk->shard->groups.first * size;
        channels += whole->groups * size;
    }
    self->taps =
        declare_vector(trunk, module_in(trunk, place, ".conv1d.weight").text,
                       (Shape){3, {channels, 1, whole->taps}}, (Range){0, channels * whole->taps});
    if (whole->convolution_bias)
        self->tap_bias = declare_whole(trunk, place, ".conv1d.bias", channels);
}

static Recurrent *begin(Trunk *trunk, Place place) {
    Recurrent *self = NEW(Recurrent);
    *self = (Recurrent){{run}, declare_place_norm(trunk, place)};
    return self;
}

static Sublayer *finish(Recurrent *self, Trunk *trunk, Place place, int norm_width) {
    const RecurrenceConfig *whole = &trunk->config->recurrence;
    self->rates = declare_whole(trunk, place, ".A_log", whole->heads);
    self->step_biases = declare_whole(trunk, place, ".dt_bias", whole->heads);
    self->output_norm = declare_whole(trunk, place, ".norm.weight", norm_width);

    const int leaf = signal_size(trunk, SIGNAL_VALUE);
    const Range own = {trunk->shard->groups.first * leaf, trunk->shard->groups.count * leaf};
    const int hidden = trunk->config->hidden, outputs = own.count > 0 ? hidden : 0;
    const ModuleName name = module_in(trunk, place, ".out_proj");
    self->output.matrix =
        declare_matrix(trunk, &(Module){name.text, hidden, whole->groups * leaf, USE_LINEAR},
                       (Share){{0, outputs}, own, outputs, leaf});

    const Backend *backend = trunk->registry->backend;
    Entry *states = registry_add(trunk->registry, CLASS_CACHE, 0, "state.%d", place.layer);
    states->record_bytes = backend->ops->state_record_bytes(backend);
    self->states = states;
    need_activations(trunk, trunk->first, self->width);
    need_activations(trunk, trunk->second, own.count);
    return &self->base;
}

Sublayer *mamba_new(Trunk *trunk, Place place) {
    const RecurrenceConfig *whole = &trunk->config->recurrence;
    Recurrent *self = begin(trunk, place);
    add_projection(self, trunk, module_in(trunk, place, ".in_proj"),
                   (Order){5, {SIGNAL_GATE, SIGNAL_VALUE, SIGNAL_KEY, SIGNAL_QUERY, SIGNAL_STEP}},
                   false);
    add_convolution(self, trunk, place, (Order){3, {SIGNAL_VALUE, SIGNAL_KEY, SIGNAL_QUERY}});
    self->skips = declare_whole(trunk, place, ".D", whole->heads);
    return finish(self, trunk, place, whole->heads * whole->value_size);
}

Sublayer *delta_net_new(Trunk *trunk, Place place, bool interleaved) {
    static const struct {
        const char *name;
        bool interleaved;
        Order order;
    } projections[] = {
        {"qkvz", true, {4, {SIGNAL_QUERY, SIGNAL_KEY, SIGNAL_VALUE, SIGNAL_GATE}}},
        {"ba", true, {2, {SIGNAL_STRENGTH, SIGNAL_STEP}}},
        {"qkv", false, {3, {SIGNAL_QUERY, SIGNAL_KEY, SIGNAL_VALUE}}},
        {"z", false, {1, {SIGNAL_GATE}}},
        {"b", false, {1, {SIGNAL_STRENGTH}}},
        {"a", false, {1, {SIGNAL_STEP}}},
    };
    Recurrent *self = begin(trunk, place);
    for (size_t i = 0; i < COUNT_OF(projections); i++)
        if (projections[i].interleaved == interleaved)
            add_projection(self, trunk, module_in(trunk, place, ".in_proj_%s", projections[i].name),
                           projections[i].order, interleaved);
    add_convolution(self, trunk, place, (Order){3, {SIGNAL_QUERY, SIGNAL_KEY, SIGNAL_VALUE}});
    return finish(self, trunk, place, trunk->config->recurrence.value_size);
}
