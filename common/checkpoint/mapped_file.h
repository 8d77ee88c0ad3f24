// A file mapped for reading, which its writer may cut or overwrite meanwhile: a trainer saving its
// next checkpoint does. Bytes that can no longer be read are zeros, where the process would
// otherwise die, so nothing that was read counts until mapped_file_check has passed.
#pragma once

#include <signal.h>
#include <sys/stat.h>

#include "common/status.h"

typedef struct MappedFile {
    char *path;
    const char *data;
    size_t bytes;

    int descriptor;
    struct timespec modified;
    volatile sig_atomic_t unreadable; // a page could not be read
    struct MappedFile *next;          // among all that are open
} MappedFile;

// One thread opens and closes files, and does so while no other reads one.
MappedFile *mapped_file_open(const char *path, Error *err);
void mapped_file_close(MappedFile *file);

// The open file that has this byte, or NULL.
const MappedFile *mapped_file_holding(const void *data);

// Fails if the file has changed since it was opened, or some of it could not be read.
bool mapped_file_check(const MappedFile *file, Error *err);
