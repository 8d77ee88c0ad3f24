#include "daemon/cli/key_files.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

#include "common/log.h"
#include "common/number.h"
#include "daemon/api/http/server.h"
#include "daemon/cli/lines.h"

#define MAX_FILE_BYTES MIB
enum { Z85_LENGTH = 40 };

static void trim(const char **text, size_t *size, const char *junk) {
    while (*size > 0 && strchr(junk, **text))
        ++*text, --*size;
    while (*size > 0 && strchr(junk, (*text)[*size - 1]))
        --*size;
}

typedef bool LineHandler(void *context, const char *text, size_t size, Error *err);

static bool take_lines(LineReader *reader, LineHandler *handle, void *context, Error *err) {
    for (Line line; lines_take(reader, &line);) {
        if (memchr(line.text, '\0', line.size))
            return FAIL(err, CODE_INVALID_ARGUMENT, "it is UTF-16, or no text; save it as UTF-8");
        trim(&line.text, &line.size, " \t");
        if (memchr(line.text, '\r', line.size))
            return FAIL(err, CODE_INVALID_ARGUMENT, "its lines must end in LF or CR LF");
        if (*line.text != '#' && !handle(context, line.text, line.size, err))
            return FAIL_IN(err, "line %zu", reader->number);
    }
    return true;
}

// Hands over each line that is neither blank nor a comment.
static bool read_lines(const char *path, bool is_secret, LineHandler *handle, void *context,
                       Error *err) {
    LineReader reader = {open(path, O_RDONLY | O_CLOEXEC)};
    if (reader.descriptor < 0)
        return FAIL(err, CODE_NOT_FOUND, "%s: %s", path, strerror(errno));
    struct stat file;
    if (is_secret && fstat(reader.descriptor, &file) == 0 && S_ISREG(file.st_mode) &&
        file.st_mode & S_IROTH)
        log_warning("%s holds a secret, and all users may read it; `chmod 600` it", path);
    bool ok = true;
    while (ok && !reader.ended)
        ok = lines_read(&reader, err) &&
             (reader.buffer.count <= MAX_FILE_BYTES ||
              FAIL(err, CODE_INVALID_ARGUMENT, "it is larger than a MiB, and so no file of keys"));
    ok = ok && take_lines(&reader, handle, context, err);
    close(reader.descriptor);
    VEC_FREE(&reader.buffer);
    return ok || FAIL_IN(err, "%s", path);
}

// API keys.

bool add_api_key(Keys *keys, const char *text, size_t size, Error *err) {
    trim(&text, &size, " \t\r\n");
    if (size == 0)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the key is empty");
    if (size > MAX_API_KEY_BYTES)
        return FAIL(err, CODE_INVALID_ARGUMENT, "a key has at most %d bytes", MAX_API_KEY_BYTES);
    for (size_t i = 0; i < size; i++)
        if (!isprint((unsigned char)text[i]))
            return FAIL(err, CODE_INVALID_ARGUMENT,
                        "a key must be printable ASCII, to fit in an HTTP header");
    VEC_PUSH(keys, key_of_password(text, size));
    return true;
}

// A second word or a quote could be part of the key, or not.
static bool on_api_key(void *keys, const char *text, size_t size, Error *err) {
    if (memchr(text, ' ', size) || memchr(text, '"', size) || memchr(text, '\'', size))
        return FAIL(err, CODE_INVALID_ARGUMENT, "a line must be one key, without blanks or quotes");
    return add_api_key(keys, text, size, err);
}

bool read_api_keys(Keys *keys, const char *path, Error *err) {
    const size_t before = keys->count;
    return read_lines(path, true, on_api_key, keys, err) &&
           (keys->count > before || FAIL(err, CODE_INVALID_ARGUMENT, "%s has no key", path));
}

// Certificates.

typedef struct {
    Keys public, secret;
} Certificate;

static bool on_certificate_line(void *context, const char *text, size_t size, Error *err) {
    Certificate *found = context;
    const char *equals = memchr(text, '=', size);
    if (!equals)
        return true;
    const char *value = equals + 1;
    size_t name_size = equals - text, value_size = size - name_size - 1;
    trim(&text, &name_size, " \t");
    trim(&value, &value_size, " \t\"'");
    Keys *keys = name_size != strlen("public-key")             ? NULL
                 : strncmp(text, "public-key", name_size) == 0 ? &found->public
                 : strncmp(text, "secret-key", name_size) == 0 ? &found->secret
                                                               : NULL;
    if (!keys) // metadata
        return true;
    char z85[Z85_LENGTH + 1] = "";
    memcpy(z85, value, MIN(value_size, (size_t)Z85_LENGTH));
    Key key;
    if (value_size != Z85_LENGTH || !zmq_z85_decode(key.bytes, z85))
        return FAIL(err, CODE_INVALID_ARGUMENT, "the key is not %d characters of Z85", Z85_LENGTH);
    VEC_PUSH(keys, key);
    return true;
}

static void certificate_clear(Certificate *certificate) {
    VEC_FREE(&certificate->public);
    VEC_FREE(&certificate->secret);
}

bool read_secret_key(Key *secret, const char *path, Error *err) {
    Certificate found = {0};
    bool ok = read_lines(path, fnmatch("*.key", path, 0) != 0, on_certificate_line, &found, err);
    if (ok && found.secret.count != 1)
        ok = FAIL(err, CODE_INVALID_ARGUMENT,
                  "%s must have one secret-key, as the .key_secret file of `rouse keygen` has",
                  path);
    if (ok) {
        *secret = found.secret.items[0];
        const Key public = key_public(secret);
        ok = keys_contain(&found.public, &public) ||
             FAIL(err, CODE_INVALID_ARGUMENT, "%s lacks the public-key of its secret-key", path);
    }
    certificate_clear(&found);
    return ok;
}

static bool read_public_file(Keys *keys, const char *path, Error *err) {
    Certificate found = {0};
    const bool ok = read_lines(path, false, on_certificate_line, &found, err) &&
                    (found.public.count > 0 ||
                     FAIL(err, CODE_INVALID_ARGUMENT,
                          "%s has no public-key, as the .key file of `rouse keygen` has", path));
    if (ok)
        VEC_APPEND(keys, found.public.items, found.public.count);
    certificate_clear(&found);
    return ok;
}

bool read_public_keys(Keys *keys, const char *path, Error *err) {
    DIR *folder = opendir(path);
    if (!folder)
        return read_public_file(keys, path, err);
    const size_t before = keys->count;
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(folder));) {
        char *file = xprintf("%s/%s", path, entry->d_name);
        ok = fnmatch("*.key", entry->d_name, FNM_PERIOD) != 0 || read_public_file(keys, file, err);
        free(file);
    }
    closedir(folder);
    return ok &&
           (keys->count > before || FAIL(err, CODE_INVALID_ARGUMENT, "%s has no *.key file", path));
}

static bool write_new_file(const char *path, mode_t mode, const char *text, Error *err) {
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor < 0)
        return FAIL(err, errno == EEXIST ? CODE_ALREADY_EXISTS : CODE_UNAVAILABLE,
                    "cannot create %s: %s", path, strerror(errno));
    const bool written = dprintf(descriptor, "%s", text) >= 0;
    if (close(descriptor) == 0 && written)
        return true;
    error_set(err, CODE_UNAVAILABLE, "cannot write %s: %s", path, strerror(errno));
    unlink(path);
    return false;
}

bool write_certificates(const char *name, const Key *secret, Error *err) {
    char public_z85[Z85_LENGTH + 1], secret_z85[Z85_LENGTH + 1];
    zmq_z85_encode(public_z85, key_public(secret).bytes, sizeof secret->bytes);
    zmq_z85_encode(secret_z85, secret->bytes, sizeof secret->bytes);
    char *public_path = xprintf("%s.key", name), *secret_path = xprintf("%s.key_secret", name);
    char *public_text = xprintf("# A public CURVE key, for --rpc-allow or --rpc-server-key.\n"
                                "metadata\ncurve\n    public-key = \"%s\"\n",
                                public_z85);
    char *secret_text =
        xprintf("# A secret CURVE key, for --rpc-key. Keep this file to yourself.\n"
                "metadata\ncurve\n    public-key = \"%s\"\n    secret-key = \"%s\"\n",
                public_z85, secret_z85);
    bool ok = write_new_file(secret_path, 0600, secret_text, err);
    if (ok && !write_new_file(public_path, 0644, public_text, err)) {
        unlink(secret_path);
        ok = false;
    }
    free(public_path);
    free(secret_path);
    free(public_text);
    free(secret_text);
    return ok;
}
