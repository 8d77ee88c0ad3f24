// The HTTP server's socket, and the way it turns a connection away.
#pragma once

#include <event2/event.h>

#include "common/status.h"

typedef struct {
    const char *host;
    int port;         // 0 takes a free one
    const char *path; // of a Unix socket, in place of those two; or NULL
} Address;

// Binds without listening: the address is taken at once, but scripts that wait for the port to open
// wait until the server is ready. Returns the descriptor and an owned URL, or -1. An address that
// is in use gives CODE_ALREADY_EXISTS.
int socket_reserve(const Address *address, char **url, Error *err);

// Whether it is bound where only this host can reach it.
bool socket_is_local(int descriptor);

// Sends an error reply and closes the connection's sending half. A copy of the descriptor then
// reads on for a while, or a client that is still sending would get a reset and miss the reply.
void socket_turn_away(struct event_base *loop, int descriptor, int status, const char *message);
