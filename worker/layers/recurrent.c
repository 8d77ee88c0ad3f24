// Mamba2, the gated delta net and Kimi delta attention, split across the ranks by whole groups of
// heads. Each rank keeps all of the small tensors, and uses its groups' part.
#include "kernels/latent.h"
#include "kernels/recurrence.h"
#include "worker/layers/parts.h"

// A signal of low rank: it is made from other columns of the projected input.
typedef struct {
    const Weight *matrix;
    int from, to; // columns
} Widening;

typedef struct {
    Sublayer base;
    const Entry *norm, *tap_bias, *rates, *step_biases, *skips, *output_norm, *states;
    const Weight *parts[MAX_INPUT_PARTS];
    int part_count, width; // of the projected input
    Columns signals[SIGNAL_COUNT];
    const Entry *taps[CONVOLVED_SIGNALS];
    int channels[CONVOLVED_SIGNALS]; // where this rank's begin in those
    Widening widenings[2];
    int widening_count, widened_width; // their outputs come last
    LinearPart output;
} Recurrent;

// The values that one group has of a signal.
static int signal_size(const Trunk *trunk, Signal signal) {
    const Recurrence *sizes = &trunk->limits->recurrence;
    if (signal == SIGNAL_STEP)
        return recurrence_steps(sizes);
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
        .step_biases =
            floats_from(self->step_biases, trunk->shard->groups.first * recurrence_steps(sizes)),
        .skips = floats_from(self->skips, first_head),
        .norm = {floats_from(self->output_norm, first_weight), trunk->config->norm_epsilon},
    };
    memcpy(op.signals, self->signals, sizeof op.signals);
    for (int i = 0; i < CONVOLVED_SIGNALS; i++)
        op.convolutions[i] =
            (Convolution){floats_from(self->taps[i], self->channels[i] * sizes->taps),
                          floats_from(self->tap_bias, self->channels[i])};
    return op;
}

static void widen(const Widening *widening, int width, const Trunk *trunk, Backend *backend) {
    char *columns = trunk->first->data;
    const size_t size = dtype_size(backend->activation_type);
    backend->ops->project(backend, &(ProjectOp){columns + widening->to * size, width,
                                                columns + widening->from * size, width,
                                                .matrix = weight_matrix(widening->matrix)});
}

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const Recurrent *self = (const Recurrent *)base;
    const bool has_groups = trunk->shard->groups.count > 0;
    ProjectInputOp input = {trunk->first->data, trunk->input->data, norm_of(trunk, self->norm),
                            .spare = self->widened_width};
    for (; has_groups && input.count < self->part_count; input.count++)
        input.parts[input.count] = weight_matrix(self->parts[input.count]);
    const RecurOp recurrence = recurrence_of(self, trunk);
    const Linear nothing = {{trunk->first->data, trunk->limits->type, trunk->config->hidden}};
    const ProjectAddOp output = {trunk->residual->data, recurrence.output,
                                 has_groups ? linear_of(self->output) : nothing,
                                 signal_size(trunk, SIGNAL_VALUE)};

    backend->ops->project_input(backend, &input);
    for (int i = 0; has_groups && i < self->widening_count; i++)
        widen(&self->widenings[i], self->width, trunk, backend);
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
    const Entry *taps =
        declare_vector(trunk, module_in(trunk, place, ".conv1d.weight").text,
                       (Shape){3, {channels, 1, whole->taps}}, (Range){0, channels * whole->taps});
    for (int i = 0; i < CONVOLVED_SIGNALS; i++)
        self->taps[i] = taps;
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
    const bool is_kimi = trunk->limits->recurrence.kind == RECURRENCE_KIMI;
    self->step_biases =
        declare_whole(trunk, place, ".dt_bias", whole->groups * signal_size(trunk, SIGNAL_STEP));
    self->output_norm =
        declare_whole(trunk, place, is_kimi ? ".o_norm.weight" : ".norm.weight", norm_width);

    const int leaf = signal_size(trunk, SIGNAL_VALUE);
    const Range own = {trunk->shard->groups.first * leaf, trunk->shard->groups.count * leaf};
    const int hidden = trunk->config->hidden, outputs = own.count > 0 ? hidden : 0;
    const ModuleName name = module_in(trunk, place, is_kimi ? ".o_proj" : ".out_proj");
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

// Releases have a tensor for each signal's taps, and transformers' modules one for all.
static void add_convolutions(Recurrent *self, Trunk *trunk, Place place) {
    const RecurrenceConfig *whole = &trunk->config->recurrence;
    const int channels = whole->groups * whole->key_size;
    const Shape shape = {3, {channels, 1, whole->taps}};
    Bundle *all = names_add_bundle(
        &trunk->registry->names, module_in(trunk, place, ".conv1d.weight").text,
        (Shape){3, {(int64_t)CONVOLVED_SIGNALS * channels, 1, whole->taps}}, shape);
    for (int i = 0; i < CONVOLVED_SIGNALS; i++) {
        const ModuleName name = module_in(trunk, place, ".%c_conv1d.weight", "qkv"[i]);
        self->taps[i] = declare_vector(trunk, name.text, shape, (Range){0, channels * whole->taps});
        self->channels[i] = trunk->shard->groups.first * whole->key_size;
        VEC_PUSH(&all->parts, self->taps[i]->name);
    }
}

// The steps and the gates pass through a head's size. Like other steps, they are never quantized
// online.
static void add_low_ranks(Recurrent *self, Trunk *trunk, Place place) {
    const RecurrenceConfig *whole = &trunk->config->recurrence;
    const int size = whole->key_size;
    const Range rows = {trunk->shard->groups.first * size, trunk->shard->groups.count * size};
    self->widening_count = 2;
    for (int i = 0; i < 2; i++, self->width += size) {
        const ModuleName name = module_in(trunk, place, ".%c_a_proj", "fg"[i]);
        self->parts[self->part_count++] = declare_whole_matrix(
            trunk, &(Module){name.text, size, trunk->config->hidden, USE_TABLE}, 1);
        self->widenings[i].from = self->width;
    }
    for (int i = 0; i < 2; i++, self->width += rows.count) {
        const ModuleName name = module_in(trunk, place, ".%c_b_proj", "fg"[i]);
        self->widenings[i].matrix =
            declare_matrix(trunk, &(Module){name.text, whole->groups * size, size, USE_TABLE},
                           (Share){rows, {0, size}, rows.count});
        self->widenings[i].to = self->width;
        self->signals[i == 0 ? SIGNAL_STEP : SIGNAL_GATE] = (Columns){self->width, size};
        self->widened_width += rows.count;
    }
}

Sublayer *kimi_delta_new(Trunk *trunk, Place place) {
    Recurrent *self = begin(trunk, place);
    const Signal signals[] = {SIGNAL_QUERY, SIGNAL_KEY, SIGNAL_VALUE, SIGNAL_STRENGTH};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        add_projection(self, trunk, module_in(trunk, place, ".%c_proj", "qkvb"[i]),
                       (Order){1, {signals[i]}}, false);
    add_low_ranks(self, trunk, place);
    add_convolutions(self, trunk, place);
    return finish(self, trunk, place, trunk->config->recurrence.value_size);
}
