#include "daemon/api/recovery.h"

#include "common/log.h"
#include "common/number.h"
#include "daemon/group/roll.h"

bool recovery_begin(Service *service, Error *cause) {
    const Lifecycle *lifecycle = service->generator.lifecycle;
    const int most = service->options->group.max_restarts;
    // Ranks that observe would lose what they have seen.
    if (service->state != ROUSE__STATE__SERVING || most == 0 || service->options->observes)
        return false;
    if (lifecycle->restarts == (uint64_t)most)
        return FAIL_IN(cause, "the ranks have failed again, after --max-restarts %d", most);

    service->failed_launches = lifecycle->restarting ? service->failed_launches + 1 : 0;
    log_error("%s; restarting the ranks (%d of %d)", cause->message, (int)lifecycle->restarts + 1,
              most);
    group_abandon(service->group);
    engine_abandon_steps(service->generator.engine);
    control_lose_ranks(service->control, cause);
    return true;
}

double recovery_delay(const Service *service) {
    const bool is_ours = service->options->group.launcher != LAUNCHER_NONE;
    return is_ours && service->failed_launches > 1 ? 1 << MIN(service->failed_launches - 2, 6) : 0;
}

// The ranks read config.json anew.
static bool check_config(const Service *service, Error *err) {
    ModelConfig now;
    if (!config_load(&now, service->setup.model_dir, service->setup.config_overrides, err))
        return false;
    const char *difference = config_difference(&service->model.config, &now);
    config_clear(&now);
    return !difference || FAIL(err, CODE_FAILED_PRECONDITION,
                               "the model's config has changed in its %s", difference);
}

bool recovery_launch(Service *service, Error *err) {
    if (group_was_killed(service->group))
        return FAIL(err, CODE_UNAVAILABLE, "the ranks' launcher was killed, so the job ends");
    if (!check_config(service, err) || !group_launch(service->group, err))
        return FAIL_IN(err, "restarting the ranks");
    service->setup.restarts = true;
    service->setup.cache_asleep = service->generator.lifecycle->residence.cache_asleep;
    group_load(service->group, &service->setup);
    return true;
}

bool recovery_check_sizes(const Service *service, Error *err) {
    const Worker__Loaded *first = group_loaded(service->group, 0);
    for (int rank = 1; rank < service->options->group.ranks; rank++)
        if (!roll_check_fingerprint(service->group, rank,
                                    group_loaded(service->group, rank)->fingerprint,
                                    first->fingerprint, err))
            return false;
    return ((int)first->max_rows == service->sizes.max_rows &&
            (int)first->max_slots >= service->sizes.max_slots) ||
           FAIL(err, CODE_FAILED_PRECONDITION,
                "the restarted ranks are on another kind of device, %s (%s)", first->device,
                first->description);
}
