// Keys, and how the two ends of a ZeroMQ connection use them. docs/access.md is the user's view.
#pragma once

#include "common/alloc.h"

#define JOB_SECRET_VARIABLE "ROUSE_JOB_SECRET"

// For how long the ranks and their coordinator wait for a host that has vanished.
enum { JOB_SILENCE_MS = 8000 };

// One half of a CURVE pair, or the SHA-256 of a password.
typedef struct {
    uint8_t bytes[32];
} Key;

typedef VEC(Key) Keys;

// Whom a listener lets in. All zeros lets in anyone.
typedef struct {
    int mechanism;  // ZMQ_NULL, ZMQ_PLAIN, or ZMQ_CURVE, which also encrypts
    Key secret;     // the listener's own, under CURVE
    Keys allowed;   // passwords, or public keys
    int silence_ms; // for which a peer's host may acknowledge nothing; 0 leaves it to the kernel
} Guard;

// What the connecting end presents.
typedef struct {
    int mechanism;
    Key secret; // the password, or its own secret key
    Key server; // the listener's public key, under CURVE
} Pass;

Key key_random(void);
Key key_public(const Key *secret);

// Blanks at either end do not count, since HTTP drops them from a header.
Key key_of_password(const char *text, size_t size);

// Its time depends on the number of keys alone.
bool keys_contain(const Keys *keys, const Key *key);

// Before the socket connects.
bool pass_present(const Pass *pass, void *socket, Error *err);

// The two ends of the link between a coordinator and its ranks, from JOB_SECRET_VARIABLE. It is
// encrypted unless it is an ipc socket, which no one else can listen to. The caller frees
// `allowed`.
bool job_guard(Guard *guard, const char *endpoint, Error *err);
bool job_pass(Pass *pass, const char *endpoint, Error *err);

// Sets the variable to a new secret, for the processes that this one starts.
void job_renew_secret(void);
