#include "daemon/group/hostfile.h"

#include <errno.h>
#include <stdio.h>
#include <strings.h>

#include "common/number.h"

#define BLANKS " \t\r\n\v\f"
#define ALPHANUMERICS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

enum { MAX_FILE_BYTES = 1 << 20, MAX_HOSTS = 1 << 14, MAX_NUMBER = 65535 };

const char *host_name(const Host *host) {
    const char *at = strchr(host->name, '@');
    return at ? at + 1 : host->name;
}

// The name reaches ssh's command line and a shell.
static bool read_name(Host *host, const char *word, Error *err) {
    snprintf(host->name, sizeof host->name, "%s", word);
    const char *bare = host_name(host);
    return (strlen(word) < sizeof host->name && !word[strspn(word, ALPHANUMERICS "._-@")] &&
            strspn(word, ALPHANUMERICS "_") && strspn(bare, ALPHANUMERICS) && !strchr(bare, '@')) ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "\"%.80s\" is no host's name; write one host on each line, such as "
                "\"node1 slots=8\"",
                word);
}

static bool read_number(int *number, const char *key, const char *word, Error *err) {
    char *end = NULL;
    const long value = word ? strtol(word, &end, 10) : -1;
    *number = (int)value;
    return (value >= 0 && value <= MAX_NUMBER && *word && !*end) ||
           FAIL(err, CODE_INVALID_ARGUMENT, "%s is \"%.40s\", but must be a whole number up to %d",
                key, word ? word : "", MAX_NUMBER);
}

// `host->ranks` gets the line's slots, or -1 if it names none.
static bool read_line(Host *host, char *line, Error *err) {
    char *rest, *count = strtok_r(line, BLANKS, &rest);
    int most = -1;
    *host = (Host){.ranks = -1};
    if (!read_name(host, strsep(&count, ":"), err) ||
        (count && !read_number(&host->ranks, "what follows the colon", count, err)))
        return false;
    for (const char *key; (key = strtok_r(NULL, BLANKS "=", &rest));) {
        const bool is_most = !strcasecmp(key, "max_slots") || !strcasecmp(key, "max-slots");
        int *target = !strcasecmp(key, "slots")  ? &host->ranks
                      : !strcasecmp(key, "port") ? &host->port
                      : is_most                  ? &most
                                                 : NULL;
        if (!target)
            return FAIL(
                err, CODE_INVALID_ARGUMENT,
                "\"%.80s\" follows the host, where only slots=N, max_slots=N and port=N may", key);
        if (!read_number(target, key, strtok_r(NULL, BLANKS "=", &rest), err))
            return false;
    }
    host->ranks = host->ranks < 0 ? most : host->ranks;
    return true;
}

// A host that comes again gets more slots. `counted` tells whether the file counts slots at all.
static bool read_lines(Hosts *hosts, bool *counted, char *text, Error *err) {
    for (int number = 1; text; number++) {
        char *line = strsep(&text, strchr(text, '\n') ? "\n" : "\r");
        line[strcspn(line, "#")] = '\0';
        Host host;
        if (!line[strspn(line, BLANKS)])
            continue;
        if (!read_line(&host, line, err))
            return FAIL_IN(err, "line %d", number);
        size_t i = 0;
        while (i < hosts->count && strcasecmp(host_name(&hosts->items[i]), host_name(&host)) != 0)
            i++;
        if (i == MAX_HOSTS)
            return FAIL(err, CODE_INVALID_ARGUMENT, "it names more than %d hosts", MAX_HOSTS);
        *counted |= host.ranks >= 0 || i < hosts->count;
        host.ranks = host.ranks < 0 ? 1 : host.ranks;
        if (i < hosts->count)
            hosts->items[i].ranks = MIN(hosts->items[i].ranks + host.ranks, MAX_NUMBER);
        else
            VEC_PUSH(hosts, host);
    }
    return hosts->count > 0 || FAIL(err, CODE_INVALID_ARGUMENT, "it names no host");
}

// The file may be a pipe, as from <(scontrol show hostnames).
static bool read_text(char *text, const char *path, Error *err) {
    FILE *file = fopen(path, "re");
    const size_t size = file ? fread(text, 1, MAX_FILE_BYTES + 1, file) : 0;
    const int cause = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (cause)
        return FAIL(err, CODE_NOT_FOUND, "%s", strerror(cause));
    if (size > MAX_FILE_BYTES)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "it has more than 1 MiB, so it is no list of hosts");
    return strlen(text) == size || FAIL(err, CODE_INVALID_ARGUMENT,
                                        "it holds NUL bytes; if it is UTF-16, save it as UTF-8");
}

// Takes each host's `ranks` for its slots. Returns the ranks for which there were none.
static int fill_in_order(Hosts *hosts, int ranks) {
    size_t kept = 0;
    for (size_t i = 0; i < hosts->count; i++) {
        Host host = hosts->items[i];
        host.ranks = MIN(host.ranks, ranks);
        ranks -= host.ranks;
        if (host.ranks > 0)
            hosts->items[kept++] = host;
    }
    hosts->count = kept;
    return ranks;
}

void hosts_share_out(Hosts *hosts, int ranks, int most) {
    const int count = (int)hosts->count;
    for (int i = 0; i < count; i++)
        hosts->items[i].ranks = most ? most : ranks / count + (i < ranks % count);
    fill_in_order(hosts, ranks);
}

bool hostfile_read(Hosts *hosts, const char *path, int ranks, Error *err) {
    char *text = xcalloc(MAX_FILE_BYTES + 2, 1);
    bool counted = false;
    bool ok = read_text(text, path, err) &&
              read_lines(hosts, &counted, text + (strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3), err);
    free(text);
    if (ok && !counted)
        hosts_share_out(hosts, ranks, 0);
    const int left = ok ? fill_in_order(hosts, ranks) : 0;
    if (left > 0)
        ok = FAIL(err, CODE_INVALID_ARGUMENT,
                  "--tensor-parallel-size is %d, but its slots come to %d; give each host as many "
                  "as it has GPUs",
                  ranks, ranks - left);
    return ok || FAIL_IN(err, "--hostfile %s", path);
}
