// A blocking client of the RPC protocol, for the commands that talk to a server.
#pragma once

#include "daemon/api/methods.h"
#include "daemon/api/options.h"
#include "daemon/cli/access.h"
#include "proto/rouse.pb-c.h"

typedef struct {
    const char *endpoint;
    double wait;    // seconds for the server to be there and ready; 0 does not wait
    double timeout; // the deadline of each call, in seconds; 0 for none
    ClientKeys keys;

    void *context, *socket, *monitor;
    uint64_t last_id;
    bool lost; // the connection has closed

    // Of the latest calls, up to last_id; 0 for one that is over. All before `oldest` are over.
    VEC(double) deadlines;
    size_t oldest;
} Client;

// The rows that every client's table of flags begins with.
// clang-format off
#define CLIENT_FLAGS(client) \
    {"rpc", FLAG_STRING, &(client)->endpoint, "ENDPOINT", "the server (" DEFAULT_RPC_ENDPOINT ")"}, \
    {"wait", FLAG_NUMBER, &(client)->wait, "SECONDS", "wait this long for it to be ready", 0, 1e6}, \
    {"timeout", FLAG_NUMBER, &(client)->timeout, "SECONDS", "the deadline of each call", 0, 1e6}, \
    CLIENT_KEY_FLAGS(&(client)->keys)
// clang-format on

bool client_connect(Client *client, Error *err);

// Fails if the server is starting or stopping.
bool client_check_serving(Client *client, Error *err);

// Connects anew, without `wait`, if the server has gone away. Open calls are forgotten then.
bool client_reconnect(Client *client, Error *err);

// Closes the client, prints `err` unless `ok`, and returns the command's exit status.
int client_finish(Client *client, bool ok, const Error *err);

// Opens a call, and returns its id, which counts from 1; or 0.
uint64_t client_start(Client *client, const char *method, const ProtobufCMessage *request,
                      Error *err);

// Nothing more of this call will be received.
void client_cancel(Client *client, uint64_t call_id);

typedef struct {
    uint64_t call_id; // 0 if nothing came
    void *body;       // or NULL; the caller frees it with wire_free
    bool last;
} Reply;

// Waits up to `seconds`, or for ever if that is negative. A call that failed, or whose deadline has
// passed, is an error; `reply` then names it, unless the fault is the whole connection's.
bool client_receive(Client *client, Reply *reply, const ProtobufCMessageDescriptor *type,
                    double seconds, Error *err);

// The same, but it waits until `descriptor` is readable, or for ever if that is negative.
bool client_receive_or_wake(Client *client, Reply *reply, const ProtobufCMessageDescriptor *type,
                            int descriptor, Error *err);

// One request, one reply, which the caller frees with wire_free.
void *client_call(Client *client, const char *method, const ProtobufCMessage *request,
                  const ProtobufCMessageDescriptor *reply_type, Error *err);
Rouse__StatusReply *client_status(Client *client, Error *err);

// Returns when the server has closed the connection, or fails after `timeout`.
bool client_await_close(Client *client, Error *err);
