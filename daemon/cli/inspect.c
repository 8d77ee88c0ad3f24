// rouse inspect: checks what the coordinator would load, and leaves the rest to a worker, which
// alone knows how a model lies on a device.
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/log.h"
#include "daemon/api/setup.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/serve_flags.h"

// Returns only if it fails.
static bool become_worker(const Worker__Inspection *inspection, Error *err) {
    char *worker = launch_find_worker(err);
    if (!worker)
        return false;
    uint8_t *bytes = xcalloc(worker__inspection__get_packed_size(inspection), 1);
    const size_t size = worker__inspection__pack(inspection, bytes);
    const int input = memfd_create("inspection", 0);
    if (pwrite(input, bytes, size, 0) == (ssize_t)size && dup2(input, STDIN_FILENO) >= 0)
        execl(worker, worker, "--inspect", NULL);
    error_set(err, CODE_FAILED_PRECONDITION, "cannot run %s: %s", worker, strerror(errno));
    free(bytes);
    free(worker);
    return false;
}

int command_inspect(int argc, char **argv) {
    ServeFlags flags = {0};
    serve_flags_read(&flags, argc, argv);
    signal(SIGPIPE, SIG_IGN);
    ServeOptions no_download = flags.options;
    no_download.dummy_weights = true;

    static const atomic_bool never;
    ServedModel model = {0};
    Error err;
    if (served_model_open(&model, &flags.options, &never, &err) &&
        served_model_complete(&model, &no_download, &err)) {
        Worker__Setup setup;
        setup_describe(&setup, &flags.options, &model);
        Worker__Inspection inspection = WORKER__INSPECTION__INIT;
        inspection.setup = &setup;
        inspection.ranks = flags.options.group.ranks;
        inspection.device_bytes = flags.device_bytes;
        inspection.blocks = flags.options.blocks;
        inspection.records = flags.options.records;
        inspection.prefix_caching = flags.options.prefix_caching;
        inspection.is_remote = access(flags.options.model, F_OK) != 0;
        become_worker(&inspection, &err);
    }
    log_error("it would not load: %s", err.message);
    served_model_clear(&model);
    serve_flags_clear(&flags);
    return EXIT_FAILURE;
}
