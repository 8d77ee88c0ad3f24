// Shows how far a long task has come: one line redrawn on a terminal, a log line every few
// seconds elsewhere.
#pragma once

#include <stddef.h>

typedef struct {
    const char *label; // borrowed
    double started, shown;
    size_t first, done, total; // bytes; `first` were there before the start
    const char *unit;          // if they count something else, such as "tokens"; borrowed
} Progress;

Progress progress_start(const char *label, size_t done, size_t total);
Progress progress_start_counting(const char *label, size_t total, const char *unit);
void progress_update(Progress *progress, size_t done, size_t total);

// Logs the closing line.
void progress_finish(Progress *progress);
