// The command line of `rouse serve`, and of the other commands that take a model.
#pragma once

#include <jansson.h>

#include "daemon/api/options.h"
#include "daemon/cli/access.h"

typedef struct {
    ServeOptions options;
    HttpOptions http;
    const char *rpc, *ready_file;
    bool rpc_chosen, http_chosen; // or else it is the default
    Strings names;                // which the options point into
    ServerKeys keys;
    Guard rpc_guard; // empty, as the keys of `http` are, until server_keys_load
    char *quantization_config;
    json_t *speculative_config;
    int64_t device_bytes; // of `rouse inspect`, which takes the same flags
} ServeFlags;

// For --help, and for a fault, this prints and exits.
void serve_flags_read(ServeFlags *server, int argc, char **argv);

// The same for a command that runs a model without serving it. `own` has its usage, its summary
// and its further flags.
void model_flags_read(ServeFlags *server, const Command *own, int argc, char **argv);
void serve_flags_clear(ServeFlags *flags);

bool quantizes_cache(const ServeOptions *options); // whatever the checkpoint says
