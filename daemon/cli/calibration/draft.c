#include "daemon/cli/calibration/draft.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/number.h"
#include "daemon/cli/calibration/interrupt.h"

static bool cannot_write(const Draft *draft, Error *err) {
    return FAIL(err, CODE_UNAVAILABLE, "cannot write --out %s: %s", draft->target, strerror(errno));
}

static bool is_empty_folder(const char *path) {
    DIR *folder = opendir(path);
    int names = 0;
    while (folder && names <= 2 && readdir(folder))
        names++;
    return folder && closedir(folder) == 0 && names <= 2; // "." and ".."
}

// An empty folder is replaced, which would fail for a mount point, and strand a shell that is in
// it.
static bool check_existing(const char *target, Error *err) {
    struct stat own, parent, current;
    if (lstat(target, &own) != 0)
        return true;
    if (!S_ISDIR(own.st_mode) || !is_empty_folder(target))
        return FAIL(err, CODE_ALREADY_EXISTS, "--out %s exists already; remove it, or name another",
                    target);
    char *above = xprintf("%s/..", target);
    const bool in_use =
        (stat(above, &parent) == 0 && parent.st_dev != own.st_dev) ||
        (stat(".", &current) == 0 && current.st_dev == own.st_dev && current.st_ino == own.st_ino);
    free(above);
    return !in_use ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "--out %s is the current folder or a mount point; name a new folder in it", target);
}

bool draft_open(Draft *draft, const char *target, Error *err) {
    draft->target = realpath(target, NULL) ?: xstrdup(target);
    for (char *end = strchr(draft->target, '\0'); end > draft->target + 1 && end[-1] == '/';)
        *--end = '\0';
    if (!check_existing(draft->target, err))
        return false;
    char *path = xprintf("%s.partial-%d", draft->target, (int)getpid());
    if (mkdir(path, 0777) == 0) {
        draft->path = path;
        return true;
    }
    cannot_write(draft, err);
    free(path);
    return false;
}

bool draft_publish(Draft *draft, Error *err) {
    if (!interrupt_check(err))
        return false;
    const int folder = open(draft->path, O_RDONLY | O_CLOEXEC);
    if (folder >= 0) {
        fsync(folder); // which some file systems refuse for a folder
        close(folder);
    }
    if (rename(draft->path, draft->target) != 0)
        return cannot_write(draft, err);
    free(draft->path);
    draft->path = NULL;
    return true;
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

void draft_clear(Draft *draft) {
    if (draft->file)
        fclose(draft->file);
    if (draft->path)
        nftw(draft->path, remove_one, 4, FTW_DEPTH | FTW_PHYS);
    free(draft->path);
    free(draft->target);
}

bool draft_begin_file(Draft *draft, const char *name, Error *err) {
    char *path = xprintf("%s/%s", draft->path, name), *slash = strrchr(path, '/');
    *slash = '\0';
    mkdir(path, 0777); // if it lacks that, opening says so
    *slash = '/';
    draft->file = fopen(path, "wxe");
    const bool ok = draft->file || cannot_write(draft, err);
    free(path);
    return ok;
}

bool draft_write(Draft *draft, const void *data, size_t bytes, Error *err) {
    for (size_t done = 0, part; done < bytes; done += part) {
        part = MIN(bytes - done, 16 * MIB);
        if (!interrupt_check(err))
            return false;
        if (fwrite((const char *)data + done, 1, part, draft->file) != part)
            return cannot_write(draft, err);
    }
    return true;
}

bool draft_end_file(Draft *draft, Error *err) {
    FILE *file = draft->file;
    if (fflush(file) != 0 || fsync(fileno(file)) != 0)
        return cannot_write(draft, err);
    draft->file = NULL;
    return fclose(file) == 0 || cannot_write(draft, err);
}

bool draft_add_json(Draft *draft, const char *name, const json_t *content, Error *err) {
    char *text = json_dumps(content, JSON_INDENT(2));
    const bool ok = draft_begin_file(draft, name, err) &&
                    draft_write(draft, text, strlen(text), err) &&
                    draft_write(draft, "\n", 1, err) && draft_end_file(draft, err);
    free(text);
    return ok;
}

bool draft_copy(Draft *draft, const char *dir, const char *name, Error *err) {
    char *path = xprintf("%s/%s", dir, name), buffer[1 << 16];
    FILE *source = fopen(path, "re");
    bool ok = !source || draft_begin_file(draft, name, err);
    for (size_t size; source && ok && (size = fread(buffer, 1, sizeof buffer, source)) > 0;)
        ok = draft_write(draft, buffer, size, err);
    if (!source || ferror(source))
        ok = FAIL(err, CODE_UNAVAILABLE, "cannot read %s: %s", path, strerror(errno));
    if (source)
        fclose(source);
    free(path);
    return ok && draft_end_file(draft, err);
}
