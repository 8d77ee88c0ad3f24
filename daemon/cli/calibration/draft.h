// A folder that appears whole or not at all. It is written under another name, beside its place.
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "common/status.h"

typedef struct {
    char *target;
    char *path; // NULL once it is gone
    FILE *file; // the one that is being written
} Draft;

// Fails at once if `target` is taken, or cannot be made. An empty folder is not taken. The draft
// starts as zeros, and must be cleared after a failure too.
bool draft_open(Draft *draft, const char *target, Error *err);
bool draft_publish(Draft *draft, Error *err);
void draft_clear(Draft *draft); // removes what was not published

// Files are written one at a time. A write also fails after Ctrl-C.
bool draft_begin_file(Draft *draft, const char *name, Error *err);
bool draft_write(Draft *draft, const void *data, size_t bytes, Error *err);
bool draft_end_file(Draft *draft, Error *err);

bool draft_add_json(Draft *draft, const char *name, const json_t *content, Error *err);

// `name` may lie one folder deep.
bool draft_copy(Draft *draft, const char *dir, const char *name, Error *err);
