// Log lines on standard error, where mpirun, Slurm and journald all collect them.
#pragma once

#include <stddef.h>

#include "common/status.h"

// Names this process in its lines, such as "rank 1". Call it before starting threads.
void log_set_name(const char *format, ...) PRINTF_LIKE(1);

// Opens those of descriptors 0 to 2 that are closed. Otherwise a socket or a file would take the
// number, and get the output or the log.
void open_standard_descriptors(void);

// Each call is one line and one write: control characters are escaped, so text from a user or a
// file cannot forge a line.
void log_line(const char *level, const char *format, ...) PRINTF_LIKE(2);

#define log_info(...) log_line("info", __VA_ARGS__)
#define log_warning(...) log_line("warning", __VA_ARGS__)
#define log_error(...) log_line("error", __VA_ARGS__)

// For a line that strangers can cause, as often as they like.
typedef struct {
    double since;
    int lines;
} LogQuota;

// True ten times a minute at most.
bool log_allows(LogQuota *quota);

// A size for people, such as "256.6 MiB": `log_info("%s", byte_size(n).text)`.
typedef struct {
    char text[24];
} ByteSize;

ByteSize byte_size(size_t bytes);
