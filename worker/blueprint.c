#include "worker/blueprint.h"

#include "worker/weights/summary.h"

static bool attach_workspace(const Entry *entry, Backend *owner, Error *err) {
    (void)owner;
    Backend *backend = (Backend *)entry->context;
    return backend->ops->attach(backend, entry->data, err);
}

// A CPU's memory is the host's.
static Placement placement_of(const Device *device, const char *flag) {
    return strcmp(flag, "file") == 0                        ? PLACEMENT_FILE
           : strcmp(flag, "device") == 0 || !device->is_gpu ? PLACEMENT_DEVICE
                                                            : PLACEMENT_HOST;
}

// Its size is known only once the back end has seen all matrices.
static Entry *declare_workspace(Registry *registry, Backend *backend, const char *name) {
    Entry *workspace = registry_add(registry, CLASS_SCRATCH, 0, "%s", name);
    workspace->rebuild = attach_workspace;
    workspace->context = backend;
    return workspace;
}

// Close it after a failure too.
static bool open_survey(Survey *survey, const Blueprint *self, const Worker__Setup *setup,
                        WeightsAtHand weights, Error *err) {
    const QuantConfig *declared = &self->config.quantization;
    Online *online = online_new(setup->quantization, setup->quantization_config, declared, err);
    *survey = (Survey){NULL, declared, online, self->limits.type, self->placement};
    return online && online_fake(online, setup->fake_weights, declared, err) &&
           (weights != WEIGHTS_ON_DISK ||
            (survey->checkpoint = checkpoint_open(setup->model_dir, err)));
}

static void close_survey(const Survey *survey) {
    checkpoint_close((Checkpoint *)survey->checkpoint);
    online_free((Online *)survey->online);
}

static bool declare_model(Blueprint *self, const Worker__Setup *setup, WeightsAtHand weights,
                          Error *err) {
    Survey survey;
    if (open_survey(&survey, self, setup, weights, err)) {
        self->quantizes = online_is_on(survey.online) && !*setup->fake_weights;
        self->model = model_new(&self->config, &self->shard, &self->limits, &self->registry,
                                &survey, *setup->fake_kv, err);
    }
    close_survey(&survey);
    return self->model != NULL;
}

bool blueprint_draw(Blueprint *self, const Device *device, const Budget *budget,
                    const Worker__Setup *setup, WeightsAtHand weights, Error *err) {
    Backend *backend = device->backend;
    const Collective *ranks = &device->channel->collective;
    if (!config_load(&self->config, setup->model_dir, setup->config_overrides, err) ||
        !shard_plan(&self->shard, &self->config, ranks->rank, ranks->ranks, setup->expert_parallel,
                    err))
        return false;
    self->limits = budget_limits(budget, device, setup, &self->config, &self->shard);
    if (!backend->ops->configure(backend, &self->limits, err))
        return false;

    self->placement = placement_of(device, setup->ngram_table);
    registry_init(&self->registry, backend);
    Entry *workspace = declare_workspace(&self->registry, backend, "workspace");
    if (!declare_model(self, setup, weights, err))
        return false;
    Model *model = self->model;
    if (!taps_declare(&model->taps, &model->trunk, model->sublayers.count, setup, err))
        return false;
    workspace->bytes = backend->ops->workspace_bytes(backend);
    return true;
}

static bool admit_matrices(const Model *model, Error *err) {
    bool ok = weight_admit(model->embedding, model->backend, err) &&
              weight_admit(model->head, model->backend, err);
    for (size_t i = 0; ok && i < model->trunk.weights.count; i++)
        ok = weight_admit(model->trunk.weights.items[i], model->backend, err);
    return ok;
}

Model *blueprint_add_predictor(Blueprint *self, Backend *sibling, const Limits *limits,
                               const Worker__Setup *setup, WeightsAtHand weights, Error *err) {
    Registry *registry = &self->registry;
    Entry *workspace = declare_workspace(registry, sibling, "predictor.workspace");
    Survey survey;
    Model *model = open_survey(&survey, self, setup, weights, err) &&
                           sibling->ops->configure(sibling, limits, err)
                       ? model_new_predictor(self->model, limits, sibling, &survey, err)
                       : NULL;
    close_survey(&survey);
    if (!model || !admit_matrices(model, err)) {
        model_free(model);
        return NULL;
    }
    // Most trainers do not have the layer, so no update needs to bring it, and no sleep drops it.
    for (Entry *entry = workspace->hh.next; entry; entry = entry->hh.next) {
        entry->only_drafts = entry_is_tensor(entry);
        entry->kind = entry->only_drafts ? CLASS_SCALE : entry->kind;
    }
    workspace->bytes = sibling->ops->workspace_bytes(sibling);
    registry_find(registry, "workspace")->bytes =
        registry->backend->ops->workspace_bytes(registry->backend);
    return model;
}

void blueprint_clear(Blueprint *self) {
    model_free(self->model);
    registry_clear(&self->registry);
    config_clear(&self->config);
}

char *blueprint_formats(const Model *model, const char *between, bool always) {
    Weight *const *weights = model->trunk.weights.items;
    const size_t count = model->trunk.weights.count;
    for (size_t i = 0; i < count; i++)
        always |= strcmp(weights[i]->format.name, dtype_name(model->trunk.limits->type)) != 0;
    return always ? summarize_formats(weights, count, between) : NULL;
}
