#include "common/keys.h"

#include <assert.h>
#include <ctype.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

// Whoever records a handshake can try secrets against it at leisure.
enum { MIN_SECRET_LENGTH = 16 };

Key key_random(void) {
    Key key;
    const int failed = getentropy(key.bytes, sizeof key.bytes);
    assert(!failed);
    return key;
}

Key key_public(const Key *secret) {
    char secret_text[41], public_text[41];
    Key key = {0}; // without CURVE in the library, the socket will refuse it
    zmq_z85_encode(secret_text, secret->bytes, sizeof secret->bytes);
    if (zmq_curve_public(public_text, secret_text) == 0)
        zmq_z85_decode(key.bytes, public_text);
    return key;
}

Key key_of_password(const char *text, size_t size) {
    while (size > 0 && isspace((unsigned char)*text))
        text++, size--;
    while (size > 0 && isspace((unsigned char)text[size - 1]))
        size--;
    Key key;
    SHA256((const uint8_t *)text, size, key.bytes);
    return key;
}

bool keys_contain(const Keys *keys, const Key *key) {
    bool found = false;
    for (size_t i = 0; i < keys->count; i++)
        found |= CRYPTO_memcmp(&keys->items[i], key, sizeof *key) == 0;
    return found;
}

static bool set_key(void *socket, int option, const Key *key) {
    return zmq_setsockopt(socket, option, key->bytes, sizeof key->bytes) == 0;
}

bool pass_present(const Pass *pass, void *socket, Error *err) {
    if (pass->mechanism == ZMQ_PLAIN) {
        zmq_setsockopt(socket, ZMQ_PLAIN_USERNAME, "rouse", strlen("rouse"));
        set_key(socket, ZMQ_PLAIN_PASSWORD, &pass->secret);
    }
    if (pass->mechanism != ZMQ_CURVE)
        return true;
    const Key own = key_public(&pass->secret);
    return (set_key(socket, ZMQ_CURVE_SERVERKEY, &pass->server) &&
            set_key(socket, ZMQ_CURVE_PUBLICKEY, &own) &&
            set_key(socket, ZMQ_CURVE_SECRETKEY, &pass->secret)) ||
           FAIL(err, CODE_UNIMPLEMENTED, "this libzmq was built without CURVE");
}

// Each role has a key of its own, and none tells of another.
static Key job_key(const char *secret, const char *role) {
    char *text = xprintf("rouse %s %s", role, secret);
    const Key key = key_of_password(text, strlen(text));
    free(text);
    return key;
}

static const char *job_secret(Error *err) {
    const char *secret = getenv(JOB_SECRET_VARIABLE);
    if (secret && strlen(secret) >= MIN_SECRET_LENGTH)
        return secret;
    error_set(err, CODE_UNAUTHENTICATED,
              "%s %s; the server and the ranks that you start need the same one, of at least %d "
              "characters: `export %s=$(openssl rand -hex 32)`, and `mpirun -x %s`",
              JOB_SECRET_VARIABLE, secret && *secret ? "is too short" : "is not set",
              MIN_SECRET_LENGTH, JOB_SECRET_VARIABLE, JOB_SECRET_VARIABLE);
    return NULL;
}

static bool is_ipc(const char *endpoint) {
    return strncmp(endpoint, "ipc://", 6) == 0;
}

bool job_guard(Guard *guard, const char *endpoint, Error *err) {
    Pass pass;
    if (!job_pass(&pass, endpoint, err))
        return false;
    *guard = (Guard){pass.mechanism, job_key(job_secret(err), "coordinator")};
    VEC_PUSH(&guard->allowed, is_ipc(endpoint) ? pass.secret : key_public(&pass.secret));
    return true;
}

bool job_pass(Pass *pass, const char *endpoint, Error *err) {
    const char *secret = job_secret(err);
    if (!secret)
        return false;
    const Key coordinator = job_key(secret, "coordinator");
    *pass = is_ipc(endpoint) ? (Pass){ZMQ_PLAIN, job_key(secret, "password")}
                             : (Pass){ZMQ_CURVE, job_key(secret, "rank"), key_public(&coordinator)};
    return true;
}

// In hexadecimal, which no shell or launcher treats as special.
void job_renew_secret(void) {
    const Key key = key_random();
    char text[2 * sizeof key + 1];
    for (size_t i = 0; i < sizeof key; i++)
        snprintf(text + 2 * i, 3, "%02x", key.bytes[i]);
    setenv(JOB_SECRET_VARIABLE, text, true);
}
