#include "worker/blueprint.h"

#include "worker/weights/summary.h"

static bool attach_workspace(const Entry *entry, Backend *backend, Error *err) {
    return backend->ops->attach(backend, entry->data, err);
}

// A CPU's memory is the host's.
static Placement placement_of(const Device *device, const char *flag) {
    return strcmp(flag, "file") == 0                        ? PLACEMENT_FILE
           : strcmp(flag, "device") == 0 || !device->is_gpu ? PLACEMENT_DEVICE
                                                            : PLACEMENT_HOST;
}

static bool declare_model(Blueprint *self, const Worker__Setup *setup, WeightsAtHand weights,
                          Error *err) {
    const QuantConfig *declared = &self->config.quantization;
    Online *online = online_new(setup->quantization, setup->quantization_config, declared, err);
    const bool ok = online && online_fake(online, setup->fake_weights, declared, err);
    Checkpoint *checkpoint =
        ok && weights == WEIGHTS_ON_DISK ? checkpoint_open(setup->model_dir, err) : NULL;
    if (ok && (checkpoint || weights != WEIGHTS_ON_DISK))
        self->model =
            model_new(&self->config, &self->shard, &self->limits, &self->registry,
                      &(Survey){checkpoint, declared, online, self->limits.type, self->placement},
                      *setup->fake_kv, err);
    checkpoint_close(checkpoint);
    online_free(online);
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
    Entry *workspace = registry_add(&self->registry, CLASS_SCRATCH, 0, "workspace");
    workspace->rebuild = attach_workspace;
    if (!declare_model(self, setup, weights, err))
        return false;
    Model *model = self->model;
    if (!taps_declare(&model->taps, &model->trunk, model->sublayers.count, setup, err))
        return false;
    workspace->bytes = backend->ops->workspace_bytes(backend); // now that it knows the matrices
    return true;
}

void blueprint_clear(Blueprint *self) {
    model_free(self->model);
    registry_clear(&self->registry);
    config_clear(&self->config);
}

char *blueprint_formats(const Blueprint *self, const char *between, bool always) {
    Weight *const *weights = self->model->trunk.weights.items;
    const size_t count = self->model->trunk.weights.count;
    for (size_t i = 0; i < count; i++)
        always |= strcmp(weights[i]->format.name, dtype_name(self->limits.type)) != 0;
    return always ? summarize_formats(weights, count, between) : NULL;
}
