// A ZeroMQ ROUTER socket in a libevent loop, without ZeroMQ's silent failures: no message is
// dropped, sending never blocks, and a peer that leaves is reported.
//
// ZeroMQ tells that a peer is gone only when something is sent to it. So peers that are in use get
// a probe, which is one empty frame, every quiet second and when their connection seems to close.
#pragma once

#include <event2/event.h>

#include "common/keys.h"
#include "common/wire.h"

typedef struct Router Router;
typedef struct Peer Peer;

enum { ROUTER_MAX_FRAMES = 4 };

typedef struct {
    // The frames are borrowed. `count` may exceed ROUTER_MAX_FRAMES; those past it were dropped.
    void (*message)(void *context, Peer *peer, zmq_msg_t *frames, int count);
    // Only for a peer that has data; it is freed when this returns. Never called from router_send.
    void (*gone)(void *context, Peer *peer);
    void *context;
} RouterEvents;

// A port of 0 or * takes a free one, and ipc://@* a free name that is no file. An endpoint that is
// in use gives CODE_ALREADY_EXISTS. The guard is copied. A peer that sends a frame above
// `max_frame_bytes` is cut off.
Router *router_bind(struct event_base *loop, const char *endpoint, const Guard *guard,
                    size_t max_frame_bytes, RouterEvents events, Error *err);

// Waits up to `seconds` for what has not been sent yet.
void router_close(Router *router, double seconds);

// With the port that was really taken.
const char *router_endpoint(const Router *router);

// Sends one frame, or two if `second` is not NULL.
void router_send(Router *router, Peer *peer, const ProtobufCMessage *first,
                 const ProtobufCMessage *second);

// Sends a message and then `data`, whose bytes are shared and not copied.
void router_send_data(Router *router, Peer *peer, const ProtobufCMessage *first, zmq_msg_t *data);

// A peer stays valid for as long as it has data; without, only until the loop turns.
void peer_set_data(Peer *peer, void *data);
void *peer_data(const Peer *peer);

// What has been sent to the peer and still waits in this process, because it does not read.
size_t peer_unsent_bytes(const Peer *peer);
