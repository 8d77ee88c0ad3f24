// Lists of hosts, as people and schedulers write them.
#include <stdio.h>

#include "daemon/group/hostfile.h"
#include "tests/unit/unit.h"

// `shares` gets such as "a:2 b:1 ".
static bool read_as(char shares[256], const char *text, size_t bytes, int ranks, Error *err) {
    write_bytes("hosts", text, bytes);
    char *path = xprintf("%s/hosts", folder);
    Hosts hosts = {0};
    const bool ok = hostfile_read(&hosts, path, ranks, err);
    *shares = '\0';
    for (size_t i = 0; ok && i < hosts.count; i++)
        snprintf(shares + strlen(shares), 64, "%.40s:%d ", hosts.items[i].name,
                 hosts.items[i].ranks);
    VEC_FREE(&hosts);
    free(path);
    return ok;
}

static void spellings_agree(void **state) {
    (void)state;
    static const char *const files[] = {
        "a slots=2\nb slots=2\n",
        "a slots=2\nb slots=2",
        "a slots=2\r\nb slots=2\r\n",
        "a slots=2\rb slots=2\r",
        ("\xef\xbb\xbf"
         "a slots=2\nb slots=2\n"),
        "# caf\xe9\n\n  a\tslots = 2  # the first\n\n\tb SLOTS=2 max_slots=8\n\n",
        "a:2\nb:2\n",
        "a\na\nb\nb\n",
        "a\nb\nA\nb\n",
        "a\nb\n",
        "a max-slots=2\nb slots=2 port=2222\n",
        "drained slots=0\na slots=2\nb slots=8\nspare slots=8\n",
    };
    for (EACH(file, files)) {
        char shares[256];
        Error err;
        assert_ok(read_as(shares, *file, strlen(*file), 4, &err), &err);
        assert_string_equal(shares, "a:2 b:2 ");
    }
}

static void slots_fill_in_order_and_bare_hosts_evenly(void **state) {
    (void)state;
    static const struct {
        const char *file;
        int ranks;
        const char *shares;
    } cases[] = {
        {"a slots=8\nb slots=8\n", 8, "a:8 "},
        {"a slots=8\nb slots=8\n", 9, "a:8 b:1 "},
        {"a\nb\nc\n", 7, "a:3 b:2 c:2 "},
        {"a\nb\nc\n", 2, "a:1 b:1 "},
        {"me@gpu-1.example slots=1\n192.0.2.7\n", 2, "me@gpu-1.example:1 192.0.2.7:1 "},
    };
    for (EACH(one, cases)) {
        char shares[256];
        Error err;
        assert_ok(read_as(shares, one->file, strlen(one->file), one->ranks, &err), &err);
        assert_string_equal(shares, one->shares);
    }
}

static void faults_are_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "names no host"},
        {"# a\n", "names no host"},
        {"a slots=2\nb\n", "is 4, but its slots come to 3"},
        {"a\nb slots=two\n", "line 2: slots is \"two\""},
        {"a slots=-1\n", "line 1: slots is \"-1\""},
        {"a slots=99999999999999999999\n", "whole number up to"},
        {"a slots=\n", "slots is \"\""},
        {"a:\n", "what follows the colon"},
        {"a b\n", "\"b\" follows the host"},
        {"a 8\n", "\"8\" follows the host"},
        {"a,b\n", "\"a,b\" is no host's name"},
        {"gpu[1-2]\n", "one host on each line"},
        {"slots=4\n", "is no host's name"},
        {"-v\n", "is no host's name"},
        {"me@\n", "is no host's name"},
    };
    char shares[256];
    Error err;
    for (EACH(one, cases))
        assert_refused(read_as(shares, (*one)[0], strlen((*one)[0]), 4, &err), &err,
                       CODE_INVALID_ARGUMENT, (*one)[1]);
    assert_refused(read_as(shares, "\xff\xfez\0\n\0", 6, 1, &err), &err, CODE_INVALID_ARGUMENT,
                   "UTF-16");
    Hosts hosts = {0};
    assert_refused(hostfile_read(&hosts, "/dev/zero", 1, &err), &err, CODE_INVALID_ARGUMENT,
                   "more than 1 MiB");
    assert_refused(hostfile_read(&hosts, folder, 1, &err), &err, CODE_NOT_FOUND, "Is a directory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        in_folder(spellings_agree),
        in_folder(slots_fill_in_order_and_bare_hosts_evenly),
        in_folder(faults_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
