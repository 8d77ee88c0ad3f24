#include "daemon/cli/access.h"

#include <string.h>
#include <zmq.h>

#include "common/log.h"
#include "daemon/cli/key_files.h"

// An empty variable counts as unset. An empty flag does not: a script meant to put something there.
static const char *flag_or_variable(const char *flag, const char *name) {
    const char *value = getenv(name);
    return flag ? flag : value && *value ? value : NULL;
}

// `words` lie in argv, which `ps` shows to everyone. A job script that guards vLLM with the
// variable must not leave Rouse open.
static bool gather_api_keys(Keys *keys, const char *const *words, size_t count, const char *file,
                            Error *err) {
    for (size_t i = 0; i < count; i++) {
        if (!add_api_key(keys, words[i], strlen(words[i]), err))
            return FAIL_IN(err, "--api-key");
        memset((char *)words[i], '*', strlen(words[i]));
    }
    if (file && !read_api_keys(keys, file, err))
        return FAIL_IN(err, "--api-key-file");
    const char *variable = flag_or_variable(NULL, "VLLM_API_KEY");
    return keys->count > 0 || !variable || add_api_key(keys, variable, strlen(variable), err) ||
           FAIL_IN(err, "VLLM_API_KEY");
}

static bool read_own_key(Key *secret, const char *flag, const char *file, Error *err) {
    return read_secret_key(secret, file, err) ||
           FAIL_IN(err, "%s", flag ? "--rpc-key" : "ROUSE_RPC_KEY");
}

// The server.

static bool load_curve(const ServerKeys *keys, Guard *rpc, Error *err) {
    const char *file = flag_or_variable(keys->key_file, "ROUSE_RPC_KEY");
    if (!file)
        return keys->allowed.count == 0 ||
               FAIL(err, CODE_INVALID_ARGUMENT, "--rpc-allow needs the server's own --rpc-key");
    if (!read_own_key(&rpc->secret, keys->key_file, file, err))
        return false;
    rpc->mechanism = ZMQ_CURVE;
    VEC_PUSH(&rpc->allowed, key_public(&rpc->secret));
    for (size_t i = 0; i < keys->allowed.count; i++)
        if (!read_public_keys(&rpc->allowed, keys->allowed.items[i], err))
            return FAIL_IN(err, "--rpc-allow");
    return true;
}

// Both listeners take the same commands, so a key for one of them shuts the other too.
bool server_keys_load(const ServerKeys *keys, HttpOptions *http, Guard *rpc, Error *err) {
    if (!gather_api_keys(&http->keys, keys->api_keys.items, keys->api_keys.count,
                         keys->api_key_file, err) ||
        !load_curve(keys, rpc, err))
        return false;
    const bool has_api_key = http->keys.count > 0, has_curve = rpc->mechanism == ZMQ_CURVE;
    http->needs_key = has_api_key || (has_curve && !keys->no_auth);
    http->any_host = keys->no_auth;
    if (has_api_key && !has_curve && !keys->no_auth) {
        rpc->mechanism = ZMQ_PLAIN;
        VEC_APPEND(&rpc->allowed, http->keys.items, http->keys.count);
    }
    return true;
}

// ZeroMQ has turned a name into its address by now.
static bool is_local_endpoint(const char *endpoint) {
    return strncmp(endpoint, "ipc://", 6) == 0 || strncmp(endpoint, "tcp://127.", 10) == 0;
}

bool server_keys_check(const ServerKeys *keys, const HttpServer *http, const HttpOptions *options,
                       const char *rpc_endpoint, const Guard *rpc, Error *err) {
    const bool has_api_key = options->keys.count > 0, has_curve = rpc->mechanism == ZMQ_CURVE;
    const bool http_exposed = !has_api_key && !http_is_local(http),
               rpc_exposed = !has_curve && !is_local_endpoint(rpc_endpoint);
    if (http_exposed && !keys->no_auth)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "other hosts could reach %s, and replace the weights; give a key with "
                    "VLLM_API_KEY, --api-key-file or --api-key, or else say --no-auth",
                    http_url(http));
    if (rpc_exposed && !keys->no_auth)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "other hosts could reach %s, and replace the weights; give an --rpc-key from "
                    "`rouse keygen`, or else say --no-auth",
                    rpc_endpoint);

    if (keys->no_auth && !has_api_key && (http_exposed || has_curve))
        log_warning("--no-auth: whoever reaches %s controls this server", http_url(http));
    if (keys->no_auth && !has_curve && (rpc_exposed || has_api_key))
        log_warning("--no-auth: whoever reaches %s controls this server", rpc_endpoint);
    if (options->needs_key && !has_api_key)
        log_info("with an --rpc-key and no --api-key, HTTP answers /health alone");
    return true;
}

// Clients.

static bool load_server_key(Key *key, const char *file, Error *err) {
    Keys found = {0};
    const bool ok = read_public_keys(&found, file, err) &&
                    (found.count == 1 ||
                     FAIL(err, CODE_INVALID_ARGUMENT, "%s has %zu keys", file, found.count));
    if (ok)
        *key = found.items[0];
    VEC_FREE(&found);
    return ok || FAIL_IN(err, "--rpc-server-key");
}

bool client_keys_load(ClientKeys *keys, Error *err) {
    if (keys->loaded)
        return true;
    Keys passwords = {0};
    const bool ok =
        gather_api_keys(&passwords, &keys->api_key, keys->api_key != NULL, keys->api_key_file, err);
    if (passwords.count > 0)
        keys->password = (Pass){ZMQ_PLAIN, passwords.items[0]};
    VEC_FREE(&passwords);
    if (!ok)
        return false;

    const char *own = flag_or_variable(keys->key_file, "ROUSE_RPC_KEY");
    const char *server = flag_or_variable(keys->server_key_file, "ROUSE_RPC_SERVER_KEY");
    if (server && !own)
        return FAIL(err, CODE_INVALID_ARGUMENT, "--rpc-server-key needs this client's --rpc-key");
    if (own) {
        if (!read_own_key(&keys->curve.secret, keys->key_file, own, err))
            return false;
        keys->curve.mechanism = ZMQ_CURVE;
        keys->curve.server = key_public(&keys->curve.secret);
    }
    keys->loaded = !server || load_server_key(&keys->curve.server, server, err);
    return keys->loaded;
}

// A client with a CURVE key counts on the server's proof, so it settles for nothing less.
bool client_keys_choose(const ClientKeys *keys, Pass *pass, int mechanism, const char *endpoint,
                        Error *err) {
    *pass = keys->curve.mechanism ? keys->curve : mechanism ? keys->password : (Pass){0};
    if (pass->mechanism == mechanism)
        return true;
    return FAIL(err, CODE_UNAUTHENTICATED, "the server at %s %s", endpoint,
                pass->mechanism == ZMQ_CURVE
                    ? "has no --rpc-key, and so cannot prove itself to this client, which has one"
                : mechanism == ZMQ_CURVE ? "needs a key; give it with --rpc-key or ROUSE_RPC_KEY"
                                         : "needs its API key; give it with VLLM_API_KEY, "
                                           "--api-key-file or --api-key");
}
