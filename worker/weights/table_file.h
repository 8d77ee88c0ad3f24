// A part of a table that is read from its checkpoint's file, a few bytes at a time.
#pragma once

#include <sys/types.h>

#include "common/status.h"

typedef struct TableFile TableFile;

typedef struct {
    TableFile *file; // shared by the parts that lie in it; NULL until there is one
    off_t offset;
} FilePart;

// Points the part at `data`, which is mapped from an open checkpoint. The file then stays readable
// even if it is deleted. It is shared with `neighbour` if that has the same one.
bool file_part_open(FilePart *part, const void *data, const FilePart *neighbour, Error *err);
void file_part_close(FilePart *part);

// Any thread may call these.
void file_part_foresee(const FilePart *part, size_t offset, size_t bytes);
bool file_part_read(void *out, const FilePart *part, size_t offset, size_t bytes, Error *err);
// Fails once the file has been written to: nothing that was read counts until this has passed.
bool file_part_check(const FilePart *part, Error *err);
