#include "daemon/engine/lifecycle.h"

#include "common/wire.h"

static bool is_held(const Lifecycle *self) {
    return self->paused || !residence_is_awake(self->residence) || self->update == UPDATE_ACTIVE ||
           self->restarting;
}

bool lifecycle_runs(const Lifecycle *self) {
    return !is_held(self) && self->update != UPDATE_STALLED && self->missing == 0;
}

bool lifecycle_admits(const Lifecycle *self, Error *err) {
    if (is_held(self) || lifecycle_runs(self))
        return true;
    if (self->update == UPDATE_STALLED)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "a weight update stopped midway, and has been silent for longer than "
                    "--weight-transfer-timeout; finish it, or run `rouse reload`");
    return FAIL(err, CODE_FAILED_PRECONDITION,
                "the weights are missing %s, after a sleep at level 2%s or a broken update; send "
                "them in a weight update, or run `rouse reload [FOLDER]`",
                self->missing_names, self->restarts > 0 ? ", a restart of the ranks" : "");
}

void lifecycle_describe(Rouse__Lifecycle *out, const Lifecycle *self) {
    static const Rouse__Residence by_level[] = {
        ROUSE__RESIDENCE__AWAKE, ROUSE__RESIDENCE__OFFLOADED, ROUSE__RESIDENCE__DISCARDED};
    rouse__lifecycle__init(out);
    PROTO_SET(out, paused, self->paused);
    PROTO_SET(out, weights, by_level[self->residence.weights_level]);
    PROTO_SET(out, kv_cache, by_level[self->residence.cache_asleep ? 2 : 0]);
    PROTO_SET(out, missing_tensors, self->missing);
    PROTO_SET(out, updates, self->updates);
    PROTO_SET(out, updating, self->update != UPDATE_NONE);
    PROTO_SET(out, has_trainer, self->has_trainer);
    PROTO_SET(out, restarting, self->restarting);
    PROTO_SET(out, restarts, self->restarts);
    out->weight_version = (char *)self->version;
}
