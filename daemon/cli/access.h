// The flags and variables that name keys, for a server and for its clients. docs/access.md has the
// rules that they follow.
#pragma once

#include "daemon/api/http/server.h"
#include "daemon/cli/flags.h"

typedef struct {
    Strings api_keys, allowed;
    const char *api_key_file, *key_file;
    bool no_auth;
} ServerKeys;

// Fills in the guards of both listeners, whose keys the caller frees, and blanks the API keys on
// the command line.
bool server_keys_load(const ServerKeys *keys, HttpOptions *http, Guard *rpc, Error *err);

// Fails if other hosts could reach a listener that lacks its own guard.
bool server_keys_check(const ServerKeys *keys, const HttpServer *http, const HttpOptions *options,
                       const char *rpc_endpoint, const Guard *rpc, Error *err);

typedef struct {
    const char *api_key, *api_key_file, *key_file, *server_key_file;

    bool loaded;
    Pass password, curve; // either may be all zeros
} ClientKeys;

// clang-format off
#define CLIENT_KEY_FLAGS(keys) \
    {"api-key", FLAG_STRING, &(keys)->api_key, "KEY", "one of the server's ($VLLM_API_KEY)"}, \
    {"api-key-file", FLAG_STRING, &(keys)->api_key_file, "FILE", "the first key in this file"}, \
    {"rpc-key", FLAG_STRING, &(keys)->key_file, "FILE", "this client's NAME.key_secret ($ROUSE_RPC_KEY)"}, \
    {"rpc-server-key", FLAG_STRING, &(keys)->server_key_file, "FILE", \
     "the server's NAME.key, if it has another pair ($ROUSE_RPC_SERVER_KEY)"}
// clang-format on

// Reads the files, the first time.
bool client_keys_load(ClientKeys *keys, Error *err);

// The pass for a server that greets with `mechanism`.
bool client_keys_choose(const ClientKeys *keys, Pass *pass, int mechanism, const char *endpoint,
                        Error *err);
