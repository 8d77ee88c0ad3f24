#include "common/checkpoint/mapped_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utlist.h>

#include "common/alloc.h"

static MappedFile *open_files;
static struct sigaction usual_action;
static size_t page_bytes;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    for (MappedFile *file = open_files; file; file = file->next) {
        const size_t offset = (uintptr_t)info->si_addr - (uintptr_t)file->data;
        if (offset >= file->bytes)
            continue;
        const size_t start = offset - offset % page_bytes;
        file->unreadable = true;
        if (mmap((char *)file->data + start, file->bytes - start, PROT_READ,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
            return;
    }
    sigaction(number, &usual_action, NULL); // the access is tried again, and ends the process
}

static bool map(MappedFile *file, Error *err) {
    struct stat info;
    if (file->descriptor < 0 || fstat(file->descriptor, &info) != 0)
        return FAIL(err, errno == ENOENT ? CODE_NOT_FOUND : CODE_UNAVAILABLE, "%s",
                    strerror(errno));
    if (!S_ISREG(info.st_mode))
        return FAIL(err, CODE_INVALID_ARGUMENT, "this is not a regular file");
    if (info.st_size == 0)
        return FAIL(err, CODE_DATA_LOSS, "the file is cut off: it has 0 bytes");
    file->bytes = (size_t)info.st_size;
    file->modified = info.st_mtim;
    file->data = mmap(NULL, file->bytes, PROT_READ, MAP_SHARED, file->descriptor, 0);
    return file->data != MAP_FAILED ||
           FAIL(err, CODE_UNAVAILABLE, "cannot map it: %s", strerror(errno));
}

MappedFile *mapped_file_open(const char *path, Error *err) {
    MappedFile *file = NEW(MappedFile);
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a pipe must not block
    if (!map(file, err)) {
        if (file->descriptor >= 0)
            close(file->descriptor);
        free(file);
        return NULL;
    }
    file->path = xstrdup(path);
    if (!open_files) {
        page_bytes = (size_t)sysconf(_SC_PAGESIZE);
        const struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
        sigaction(SIGBUS, &action, &usual_action);
    }
    LL_PREPEND(open_files, file);
    return file;
}

void mapped_file_close(MappedFile *file) {
    LL_DELETE(open_files, file);
    if (!open_files)
        sigaction(SIGBUS, &usual_action, NULL);
    munmap((void *)file->data, file->bytes);
    close(file->descriptor);
    free(file->path);
    free(file);
}

const MappedFile *mapped_file_holding(const void *data) {
    const MappedFile *file = open_files;
    while (file && (uintptr_t)data - (uintptr_t)file->data >= file->bytes)
        file = file->next;
    return file;
}

bool mapped_file_check(const MappedFile *file, Error *err) {
    struct stat info;
    if (fstat(file->descriptor, &info) != 0 || (size_t)info.st_size != file->bytes ||
        info.st_mtim.tv_sec != file->modified.tv_sec ||
        info.st_mtim.tv_nsec != file->modified.tv_nsec)
        return FAIL(err, CODE_DATA_LOSS, "%s changed while it was read", file->path);
    return !file->unreadable ||
           FAIL(err, CODE_DATA_LOSS, "a part of %s could not be read", file->path);
}
