// Calls in gRPC's manner over ZeroMQ: their framing, deadlines, cancellation and status codes.
// docs/protocol.md describes the wire. This file knows no method.
#pragma once

#include <event2/event.h>

#include "common/keys.h"
#include "common/wire.h"

#define MAX_REQUEST_BYTES ((size_t)32 << 20)
#define MAX_DATA_BYTES ((size_t)64 << 20)

typedef struct RpcServer RpcServer;
typedef struct Call Call;

typedef struct {
    const char *name; // as in CallHeader.method; NULL ends a list
    const ProtobufCMessageDescriptor *request_type;
    // Takes `request`, to be freed with wire_free. Sooner or later it ends the call, unless the
    // call is abandoned first.
    void (*start)(Call *call, void *request, void *context);
    bool takes_data; // in a third frame
} Method;

// `services` are lists of methods, and end with NULL.
RpcServer *rpc_listen(struct event_base *loop, const char *endpoint, const Guard *guard,
                      const Method *const *services, void *context, Error *err);

// No call may be open. Clients get `seconds` to read their last replies.
void rpc_close(RpcServer *server, double seconds);
const char *rpc_endpoint(const RpcServer *server);

// `callback` is called, and the call is gone, if its client cancels it, leaves or stops reading, or
// if its deadline passes. That never happens from within one of these functions.
void call_on_abandon(Call *call, void (*callback)(void *context), void *context);

// The third frame, or NULL. It is there only during the method's start, which may empty it.
zmq_msg_t *call_data(const Call *call);

void call_reply(Call *call, const ProtobufCMessage *reply);

// Sends the status, and frees the call. `reply` may be NULL, and so may `outcome`, for OK.
void call_end(Call *call, const ProtobufCMessage *reply, const Error *outcome);
