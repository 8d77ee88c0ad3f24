#include "worker/drafts/drafter.h"

#include "common/log.h"
#include "worker/layers/join.h"
#include "worker/weights/dummy.h"
#include "worker/weights/folder.h"

enum { MOST_ROWS = 1024 }; // in one step of catching up, unless more sequences draft at once

// The target's --quantization-config with only its ignore list. The caller frees it.
static char *only_ignore_list(const char *json) {
    json_t *whole = json_loads(json, 0, NULL);
    json_t *part = json_pack("{sO*}", "ignore", json_object_get(whole, "ignore"));
    char *text = json_dumps(part, 0);
    json_decref(part);
    json_decref(whole);
    return text;
}

static bool declares_quantized_weights(const char *dir) {
    ModelConfig config = {0};
    const bool quantized =
        config_load(&config, dir, NULL, &(Error){0}) && config.quantization.has_weights;
    config_clear(&config);
    return quantized;
}

// What the target is quantized to as it loads, the drafter is too, unless it has its own word or is
// quantized already.
static Worker__Setup own_setup(const Drafter *self, const Worker__Setup *setup, char *ignore_list) {
    const Limits *target = &self->target->limits;
    Worker__Setup own = *setup;
    own.max_slots = MIN((int)setup->max_draft_spans, target->max_slots);
    own.max_rows = MAX((int)own.max_slots, MIN(target->max_rows, MOST_ROWS));
    own.max_top = 1;
    own.observes = false;
    own.fake_weights = own.fake_activations = own.fake_kv = "";
    if (!self->is_layer) {
        own.model_dir = setup->draft_dir;
        own.config_overrides = "";
    }
    if (*setup->draft_quantization) {
        own.quantization = setup->draft_quantization;
        own.quantization_config = ignore_list;
    } else if (!self->target->quantizes || declares_quantized_weights(own.model_dir)) {
        own.quantization = own.quantization_config = "";
    }
    return own;
}

static bool open_model(Drafter *self, const Budget *budget, const Worker__Setup *setup,
                       WeightsAtHand weights, Error *err) {
    self->dir = weights == WEIGHTS_ON_DISK ? xstrdup(setup->model_dir) : NULL;
    const bool ok = blueprint_draw(&self->plan, &self->device, budget, setup, weights, err);
    self->model = self->plan.model;
    return ok || FAIL_IN(err, "the draft model");
}

static bool open_layer(Drafter *self, Blueprint *target, const Worker__Setup *setup,
                       WeightsAtHand weights, Error *err) {
    Limits *limits = &self->layer_limits;
    *limits = target->limits;
    limits->max_rows = (int)setup->max_rows;
    limits->max_slots = (int)setup->max_slots;
    limits->max_logit_rows = MIN(limits->max_logit_rows, limits->max_slots);
    limits->max_top = (int)setup->max_top;
    limits->recurrence = (Recurrence){RECURRENCE_NONE};
    limits->ngrams = (Ngrams){0};
    // Back ends know the widest input of a project_add by this.
    limits->intermediate =
        MAX(limits->intermediate, join_width(limits->hidden, limits->collective->ranks));
    self->model =
        blueprint_add_predictor(target, self->device.backend, limits, setup, weights, err);
    return self->model || FAIL_IN(err, "the method mtp");
}

bool drafter_open(Drafter **drafter, Blueprint *target, const Device *device, const Budget *budget,
                  const Worker__Setup *setup, WeightsAtHand weights, Error *err) {
    const bool is_layer = strcmp(setup->draft_method, "mtp") == 0;
    *drafter = NULL;
    if (!is_layer && strcmp(setup->draft_method, "draft_model") != 0)
        return true;
    Drafter *self = *drafter = NEW(Drafter);
    *self = (Drafter){*device, target, .is_layer = is_layer};
    self->device.backend = device->backend->ops->open_sibling(device->backend, err);
    if (!self->device.backend)
        return false;
    char *ignore_list = only_ignore_list(setup->quantization_config);
    const Worker__Setup own = own_setup(self, setup, ignore_list);
    const bool ok = is_layer ? open_layer(self, target, &own, weights, err)
                             : open_model(self, budget, &own, weights, err);
    free(ignore_list);
    return ok;
}

void drafter_free(Drafter *self) {
    if (!self)
        return;
    if (self->is_layer)
        model_free(self->model);
    blueprint_clear(&self->plan);
    if (self->device.backend)
        self->device.backend->ops->close(self->device.backend);
    free(self->dir);
    free(self);
}

Registry *drafter_registry(Drafter *self) {
    return self && !self->is_layer ? &self->plan.registry : NULL;
}

bool drafter_check(Drafter *self, Reporter reporter, Error *err) {
    if (!self || !self->dir)
        return true;
    const Loader loader = {&self->plan.registry, self->model->alias, reporter};
    return folder_check(&(uint64_t){0}, &loader, self->dir, err) || FAIL_IN(err, "the draft model");
}

bool drafter_load(Drafter *self, const Worker__Setup *setup, Reporter reporter, Error *err) {
    if (!drafter_registry(self))
        return true;
    Loader loader = {&self->plan.registry, self->model->alias, reporter};
    const bool ok = setup->dummy_weights ? dummy_load(&loader, setup->seed, err)
                                         : folder_load(&self->fingerprint, &loader, self->dir, err);
    loader_close(&loader, false, false);
    return ok || FAIL_IN(err, "the draft model");
}

void drafter_reload(Drafter *self, Reporter reporter) {
    if (!self || !self->dir)
        return;
    Loader loader = {&self->plan.registry, self->model->alias, reporter};
    Error err;
    uint64_t found;
    if (folder_check(&found, &loader, self->dir, &err) &&
        (found == self->fingerprint || folder_load(&found, &loader, self->dir, &err)))
        self->fingerprint = found;
    else
        log_warning("the draft model was not reloaded: %s", err.message);
    loader_close(&loader, false, false);
}

static const Sublayer *join_of(const Drafter *self) {
    return self->model->sublayers.items[0];
}

// From the second draft on, a prediction layer reads its own output in place of the target's.
void drafter_run(Drafter *self, int pick_count) {
    Model *model = self->model;
    model_run(model, pick_count);
    if (self->is_layer && pick_count > 0)
        join_keep(join_of(self), &model->trunk, model->backend, model->final_norm, true);
}

void drafter_watch_target(const Drafter *self) {
    const Model *target = self->target->model;
    if (self->is_layer)
        join_keep(join_of(self), &target->trunk, target->backend, target->final_norm, false);
}
