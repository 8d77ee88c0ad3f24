#include "worker/layers/taps.h"

#include <assert.h>

#include "common/log.h"
#include "kernels/experts.h"
#include "kernels/recurrence.h"
#include "kernels/taps.h"

#define MAXIMA_ENTRY "taps.maxima"

enum { TAPS_IN_A_SUBLAYER = 8 }; // at most, apart from the cache's

// A Maximum, and where the device keeps its value.
typedef struct {
    Worker__Maximum message; // owns its module
    size_t slot;
} Site;

struct Taps {
    Backend outer;
    Backend *inner;
    const Trunk *trunk;
    Rounding activations, kv;
    bool follows_weights; // some are quantized or rounded, and only their inputs are rounded
    const Entry *maxima;  // NULL unless they observe
    const Entry *normed, *row_maxima;

    // Every pass has the same taps in the same order. The first finds out what they are.
    uint64_t passes;
    size_t slots_used, inputs_seen; // in this pass
    VEC(bool) rounded_inputs;
    VEC(Site) sites;
    VEC(Worker__Maximum *) answer;
};

static Rounding rounding_of(const char *name) {
    return strcmp(name, "fp8") == 0     ? ROUNDING_FP8
           : strcmp(name, "nvfp4") == 0 ? ROUNDING_NVFP4
                                        : ROUNDING_NONE;
}

// Names.

static const Weight *weight_of(const Taps *self, const Matrix *matrix) {
    for (size_t i = 0; i < self->trunk->weights.count; i++) {
        const Matrix own = weight_matrix(self->trunk->weights.items[i]);
        if (own.data == matrix->data && own.rows == matrix->rows && own.cols == matrix->cols)
            return self->trunk->weights.items[i];
    }
    return NULL;
}

// Gives the next slot a name: that of the matrix's module, or of the module around that.
static void name_slot(Taps *self, const Matrix *matrix, bool parent, Worker__Maximum__Place place,
                      int head) {
    const Weight *weight = self->maxima && self->passes == 1 ? weight_of(self, matrix) : NULL;
    if (!weight)
        return;
    const char *module = weight->module, *end = parent ? strrchr(module, '.') : NULL;
    Site site = {WORKER__MAXIMUM__INIT, self->slots_used};
    site.message.module =
        xprintf("%.*s", (int)(end ? (size_t)(end - module) : strlen(module)), module);
    site.message.place = place;
    site.message.head = head;
    VEC_PUSH(&self->sites, site);
}

static Magnitude *take_slot(Taps *self) {
    if (!self->maxima)
        return NULL;
    assert(self->slots_used < self->maxima->bytes / sizeof(Magnitude));
    return (Magnitude *)self->maxima->data + self->slots_used++;
}

// The taps themselves.

static bool is_narrow(const Weight *weight) {
    return weight && (weight->format.encoding.codes != CODES_NONE ||
                      weight->format.sources[0].reading == READ_ROUNDED);
}

static bool rounds_next_input(Taps *self, const Matrix *parts, int count) {
    if (self->passes == 1) {
        bool rounds = !self->follows_weights;
        for (int i = 0; !rounds && i < count; i++)
            rounds = is_narrow(weight_of(self, &parts[i]));
        VEC_PUSH(&self->rounded_inputs, rounds && self->activations != ROUNDING_NONE);
    }
    return self->rounded_inputs.items[self->inputs_seen++];
}

// `op` comes with its values, which are the input of all `parts`. Returns whether it rounds them.
static bool tap_input(Taps *self, TapOp op, const Matrix *parts, int count) {
    const bool rounds = rounds_next_input(self, parts, count);
    if (!self->maxima && !rounds)
        return false;
    for (int i = 0; i < count; i++) {
        name_slot(self, &parts[i], false, WORKER__MAXIMUM__PLACE__INPUT, 0);
        if (!op.calibrated && parts[i].encoding.codes == CODES_E4M3)
            op.calibrated = parts[i].planes[PLANE_INPUT_SCALE];
    }
    op.largest = take_slot(self);
    op.rounding = rounds ? self->activations : ROUNDING_NONE;
    op.row_maxima = self->row_maxima->data;
    self->inner->ops->tap(self->inner, &op);
    return rounds;
}

// If it rounds, it points the operation's residual and norm at the outcome.
static void tap_normalized(Taps *self, const float **residual, Norm *norm, const Matrix *parts,
                           int count) {
    const TapOp op = {self->normed->data, DTYPE_F32, self->trunk->config->hidden, *residual, *norm};
    if (tap_input(self, op, parts, count)) {
        *residual = op.values;
        *norm = (Norm){0};
    }
}

// Only so that a fault is blamed on the sublayer that made it. `matrix` is one of that's own.
static void tap_residual(Taps *self, float *residual, const Matrix *matrix) {
    if (!self->maxima)
        return;
    name_slot(self, matrix, true, WORKER__MAXIMUM__PLACE__RESIDUAL, 0);
    const TapOp op = {residual, DTYPE_F32, self->trunk->config->hidden, .largest = take_slot(self),
                      .row_maxima = self->row_maxima->data};
    self->inner->ops->tap(self->inner, &op);
}

static void tap_cache(Taps *self, const AttentionInputOp *input) {
    const Range heads = self->trunk->shard->kv_heads;
    CacheTapOp op = {input->cache, NULL, self->kv, input->key_scales, input->value_scales};
    for (int i = 0; i < 2 * heads.count; i++) {
        name_slot(self, &input->key.matrix, true,
                  i < heads.count ? WORKER__MAXIMUM__PLACE__KEYS : WORKER__MAXIMUM__PLACE__VALUES,
                  heads.first + i % heads.count);
        Magnitude *slot = take_slot(self);
        op.largest = i == 0 ? slot : op.largest;
    }
    if (op.largest || op.rounding != ROUNDING_NONE)
        self->inner->ops->tap_cache(self->inner, &op);
}

// The operations.

static void embed(Backend *backend, const EmbedOp *op) {
    Taps *self = (Taps *)backend;
    self->passes++;
    self->slots_used = self->inputs_seen = 0;
    self->inner->ops->embed(self->inner, op);
}

static void attention_input(Backend *backend, const AttentionInputOp *given) {
    Taps *self = (Taps *)backend;
    AttentionInputOp op = *given;
    const Matrix parts[] = {op.query.matrix, op.key.matrix, op.value.matrix};
    tap_normalized(self, &op.residual, &op.norm, parts, COUNT_OF(parts));
    self->inner->ops->attention_input(self->inner, &op);
    tap_cache(self, &op);
}

static void attention(Backend *backend, const AttentionOp *op) {
    Taps *self = (Taps *)backend;
    self->inner->ops->attention(self->inner, op);
}

static void gated_input(Backend *backend, const GatedInputOp *given) {
    Taps *self = (Taps *)backend;
    GatedInputOp op = *given;
    const Matrix parts[] = {op.gate.matrix, op.up.matrix};
    tap_normalized(self, &op.residual, &op.norm, parts, COUNT_OF(parts));
    self->inner->ops->gated_input(self->inner, &op);
}

static void project_input(Backend *backend, const ProjectInputOp *given) {
    Taps *self = (Taps *)backend;
    ProjectInputOp op = *given;
    tap_normalized(self, &op.residual, &op.norm, op.parts, op.count);
    self->inner->ops->project_input(self->inner, &op);
}

static void recur(Backend *backend, const RecurOp *op) {
    Taps *self = (Taps *)backend;
    self->inner->ops->recur(self->inner, op);
}

static void project_add(Backend *backend, const ProjectAddOp *op) {
    Taps *self = (Taps *)backend;
    const Matrix *matrix = &op->linear.matrix;
    const TapOp input = {(void *)op->input, backend->activation_type, matrix->cols, .split = true};
    tap_input(self, input, matrix, 1);
    self->inner->ops->project_add(self->inner, op);
    tap_residual(self, op->residual, matrix);
}

// It is one operation, whose activations no tap can reach.
static void experts(Backend *backend, const ExpertsOp *op) {
    Taps *self = (Taps *)backend;
    if (self->activations != ROUNDING_NONE && self->passes == 1 && op->layer == 0 &&
        self->trunk->limits->collective->rank == 0)
        log_warning("--fake-quant leaves the activations of experts as they are");
    self->inner->ops->experts(self->inner, op);
    tap_residual(self, op->residual, op->layer >= 0 ? &op->router.matrix : &op->shared.up.first);
}

static void streams(Backend *backend, const StreamsOp *op) {
    Taps *self = (Taps *)backend;
    self->inner->ops->streams(self->inner, op);
}

static void run_index(Backend *backend, const IndexOp *op) {
    Taps *self = (Taps *)backend;
    self->inner->ops->index(self->inner, op);
}

static void ngrams(Backend *backend, const NgramsOp *op) {
    Taps *self = (Taps *)backend;
    self->inner->ops->ngrams(self->inner, op);
}

static const Ops tapped_ops = {
    .embed = embed,
    .attention_input = attention_input,
    .attention = attention,
    .gated_input = gated_input,
    .project_add = project_add,
    .experts = experts,
    .project_input = project_input,
    .recur = recur,
    .streams = streams,
    .index = run_index,
    .ngrams = ngrams,
};

static bool clear_maxima(const Entry *entry, Backend *backend, Error *err) {
    return backend->ops->fill(backend, entry->data, 0, entry->bytes, err);
}

// Otherwise the blocks, and so the results, would depend on the rank count.
static bool check_blocks(const Trunk *trunk, Error *err) {
    for (size_t i = 0; i < trunk->weights.count; i++) {
        const Weight *weight = trunk->weights.items[i];
        if (weight->matrix.first_col % TAP_BLOCK != 0)
            return FAIL(err, CODE_INVALID_ARGUMENT,
                        "--fake-quant: the ranks cut the input of %s at %d, within a block of "
                        "NVFP4; use fewer ranks",
                        weight->module, weight->matrix.first_col);
    }
    return true;
}

bool taps_declare(Taps **taps, const Trunk *trunk, size_t sublayers, const Worker__Setup *setup,
                  Error *err) {
    const Rounding activations = rounding_of(setup->fake_activations);
    const Rounding kv = rounding_of(setup->fake_kv);
    const Limits *limits = trunk->limits;
    Registry *registry = trunk->registry;
    *taps = NULL;
    if (!setup->observes && activations == ROUNDING_NONE && kv == ROUNDING_NONE)
        return true;
    if (limits->latent.size > 0)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "calibration, and --fake-quant of activations or kv, do not reach into latent "
                    "attention");
    assert(limits->kv_type == KV_FLOATS || (!setup->observes && kv == ROUNDING_NONE));
    if (activations == ROUNDING_NVFP4 && !check_blocks(trunk, err))
        return false;

    Taps *self = *taps = NEW(Taps);
    *self = (Taps){*registry->backend, registry->backend, trunk, activations, kv};
    self->outer.ops = &tapped_ops;
    for (size_t i = 0; i < trunk->weights.count; i++)
        self->follows_weights |= is_narrow(trunk->weights.items[i]);
    const size_t column_bytes = sizeof(float) * limits->max_rows;
    self->normed =
        registry_add(registry, CLASS_SCRATCH, column_bytes * limits->hidden, "taps.normed");
    self->row_maxima = registry_add(registry, CLASS_SCRATCH,
                                    column_bytes * limits->collective->ranks, "taps.row_maxima");
    if (setup->observes) {
        const size_t slots = sublayers * (TAPS_IN_A_SUBLAYER + 2 * limits->heads.kv);
        Entry *maxima =
            registry_add(registry, CLASS_SCRATCH, slots * sizeof(Magnitude), MAXIMA_ENTRY);
        maxima->context = self;
        maxima->rebuild = clear_maxima;
        self->maxima = maxima;
    }
    return true;
}

void taps_free(Taps *taps) {
    if (!taps)
        return;
    for (size_t i = 0; i < taps->sites.count; i++)
        free(taps->sites.items[i].message.module);
    VEC_FREE(&taps->sites);
    VEC_FREE(&taps->rounded_inputs);
    VEC_FREE(&taps->answer);
    free(taps);
}

Backend *taps_backend(Taps *taps) {
    return &taps->outer;
}

bool taps_take_maxima(const Registry *registry, Worker__Done *done, Error *err) {
    const Entry *entry = registry_find(registry, MAXIMA_ENTRY);
    if (!entry)
        return FAIL(err, CODE_FAILED_PRECONDITION, "this rank observes nothing");
    Taps *taps = (Taps *)entry->context;
    float *values = xcalloc(entry->bytes, 1);
    const bool ok =
        taps->inner->ops->download(taps->inner, values, entry->data, entry->bytes, err) &&
        clear_maxima(entry, taps->inner, err);
    taps->answer.count = 0;
    for (size_t i = 0; ok && i < taps->sites.count; i++) {
        Site *site = &taps->sites.items[i];
        site->message.value = values[site->slot];
        VEC_PUSH(&taps->answer, &site->message);
    }
    free(values);
    done->maxima = taps->answer.items;
    done->n_maxima = taps->answer.count;
    return ok;
}
