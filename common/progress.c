#include "common/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"

static void describe(char *line, size_t size, const Progress *progress) {
    const double seconds = clock_seconds() - progress->started + 1e-6;
    const size_t moved = progress->done > progress->first ? progress->done - progress->first : 0;
    const double share = progress->total ? (double)progress->done / (double)progress->total : 0;
    if (progress->unit)
        snprintf(line, size, "%s: %.0f%% of %zu %s, %.0f/s", progress->label, 100 * share,
                 progress->total, progress->unit, (double)moved / seconds);
    else
        snprintf(line, size, "%s: %.0f%% of %s, %s/s", progress->label, 100 * share,
                 byte_size(progress->total).text,
                 byte_size((size_t)((double)moved / seconds)).text);
}

Progress progress_start(const char *label, size_t done, size_t total) {
    const double now = clock_seconds();
    return (Progress){label,         .started = now, .shown = now,
                      .first = done, .done = done,   .total = total};
}

Progress progress_start_counting(const char *label, size_t total, const char *unit) {
    Progress progress = progress_start(label, 0, total);
    progress.unit = unit;
    return progress;
}

void progress_update(Progress *progress, size_t done, size_t total) {
    progress->done = done;
    progress->total = total;
    const double now = clock_seconds();
    const bool terminal = isatty(STDERR_FILENO);
    if (now - progress->shown < (terminal ? 0.1 : 2.0) || done == total)
        return;
    progress->shown = now;
    char line[256];
    describe(line, sizeof line, progress);
    if (terminal) // the cursor goes back, so that a log line overwrites this one
        fprintf(stderr, "%s\033[K\r", line);
    else
        log_info("%s", line);
}

void progress_finish(Progress *progress) {
    char line[256];
    describe(line, sizeof line, progress);
    if (isatty(STDERR_FILENO))
        fputs("\033[K", stderr);
    log_info("%s", line);
}
