#include "worker/weights/table_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/checkpoint/mapped_file.h"

struct TableFile {
    char *path;
    int descriptor;
    struct stat opened;
    int users;
};

static bool same_contents(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

bool file_part_open(FilePart *part, const void *data, const FilePart *neighbour, Error *err) {
    const MappedFile *mapped = mapped_file_holding(data);
    struct stat info;
    if (!mapped || fstat(mapped->descriptor, &info) != 0)
        return FAIL(err, CODE_UNAVAILABLE, "it is in no file that can be kept open");
    TableFile *file = neighbour->file;
    if (!file || !same_contents(&file->opened, &info)) {
        const int descriptor = fcntl(mapped->descriptor, F_DUPFD_CLOEXEC, 0);
        if (descriptor < 0)
            return FAIL(err, CODE_UNAVAILABLE, "cannot keep %s open: %s", mapped->path,
                        strerror(errno));
        file = NEW(TableFile);
        *file = (TableFile){xstrdup(mapped->path), descriptor, info};
    }
    file->users++;
    file_part_close(part);
    *part = (FilePart){file, (const char *)data - mapped->data};
    return true;
}

void file_part_close(FilePart *part) {
    TableFile *file = part->file;
    part->file = NULL;
    if (!file || --file->users > 0)
        return;
    close(file->descriptor);
    free(file->path);
    free(file);
}

void file_part_foresee(const FilePart *part, size_t offset, size_t bytes) {
    posix_fadvise(part->file->descriptor, part->offset + (off_t)offset, (off_t)bytes,
                  POSIX_FADV_WILLNEED);
}

bool file_part_read(void *out, const FilePart *part, size_t offset, size_t bytes, Error *err) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(part->file->descriptor, out, bytes, part->offset + (off_t)offset));
    return got == (ssize_t)bytes ||
           FAIL(err, CODE_DATA_LOSS, "cannot read %s: %s", part->file->path,
                got < 0 ? strerror(errno) : "it is cut off");
}

bool file_part_check(const FilePart *part, Error *err) {
    struct stat now;
    if (fstat(part->file->descriptor, &now) != 0)
        return FAIL(err, CODE_DATA_LOSS, "cannot read %s: %s", part->file->path, strerror(errno));
    return same_contents(&part->file->opened, &now) ||
           FAIL(err, CODE_DATA_LOSS, "%s has changed since it was loaded", part->file->path);
}
