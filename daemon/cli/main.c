// rouse: the coordinator, and its command-line clients.
#include <stdio.h>
#include <stdlib.h>

#include "common/log.h"
#include "common/number.h"
#include "daemon/cli/commands.h"

static const struct {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"serve", "start a server for a model", command_serve},
    {"inspect", "show what serving a model would take, without loading it", command_inspect},
    {"doctor", "check the GPUs, MPI and an all-reduce, and say what to mend", command_doctor},
    {"compare", "measure what quantization costs a model", command_compare},
    {"calibrate", "write a model with scales that fit some samples", command_calibrate},
    {"generate", "stream a completion from a server", command_generate},
    {"chat", "hold a conversation with a server's model", command_chat},
    {"status", "show a server's state and its ranks", command_status},
    {"sleep", "give a server's memory back", command_sleep},
    {"wake", "wake a sleeping server", command_wake},
    {"reload", "load a folder's weights into a server", command_reload},
    {"pause", "stop generating for a while", command_pause},
    {"resume", "end a pause", command_resume},
    {"digest", "hash a server's weights", command_digest},
    {"stop", "stop a server", command_stop},
    {"bench", "measure a server's throughput and latency", command_bench},
    {"keygen", "make a pair of keys for the RPC", command_keygen},
};

static void print_usage(FILE *out) {
    fputs("usage: rouse COMMAND [FLAGS]\n\n", out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-9s %s\n", commands[i].name, commands[i].summary);
    fputs(
        "\n`rouse COMMAND --help` lists a command's flags; `rouse --version` gives the version.\n",
        out);
}

int main(int argc, char **argv) {
    open_standard_descriptors();
    const char *name = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run(argc - 1, argv + 1);
    if (strcmp(name, "--version") == 0)
        return puts("rouse " ROUSE_VERSION) < 0;
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        print_usage(stdout);
        return 0;
    }
    if (*name)
        fprintf(stderr, "rouse: unknown command \"%s\"\n", name);
    print_usage(stderr);
    return 2;
}
