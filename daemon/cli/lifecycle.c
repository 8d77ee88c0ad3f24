#include "daemon/cli/lifecycle.h"

#include <string.h>

#include "daemon/cli/terminal.h"

static const char *residence_text(Rouse__Residence residence) {
    switch (residence) {
    case ROUSE__RESIDENCE__AWAKE:
        return "awake";
    case ROUSE__RESIDENCE__OFFLOADED:
        return "asleep on the host";
    case ROUSE__RESIDENCE__DISCARDED:
        return "asleep and dropped";
    default:
        return "?";
    }
}

void print_lifecycle(const Rouse__Lifecycle *lifecycle) {
    const char *version = lifecycle->weight_version ? lifecycle->weight_version : "?";
    printf("scheduler %s\n", lifecycle->paused ? "paused" : "running");
    printf("weights   %s, version ", residence_text(lifecycle->weights));
    print_inert(stdout, version, strlen(version));
    if (lifecycle->missing_tensors > 0)
        printf(", %u missing", lifecycle->missing_tensors);
    if (lifecycle->updating)
        fputs(", being updated", stdout);
    printf("\nKV cache  %s\n", residence_text(lifecycle->kv_cache));
    if (lifecycle->has_trainer)
        puts("trainer   joined over NCCL");
    if (lifecycle->restarts > 0)
        printf("restarts  %llu%s\n", (unsigned long long)lifecycle->restarts,
               lifecycle->restarting ? ", the last still under way" : "");
}

void warn_of_missing_weights(const Rouse__Lifecycle *lifecycle) {
    if (lifecycle->missing_tensors == 0 || lifecycle->weights != ROUSE__RESIDENCE__AWAKE ||
        lifecycle->updating)
        return;
    fflush(stdout);
    fprintf(stderr,
            "rouse: warning: %u %s missing, so nothing can be generated; run "
            "`rouse reload [FOLDER]`, or send an update\n",
            lifecycle->missing_tensors,
            lifecycle->missing_tensors == 1 ? "tensor is" : "tensors are");
}
