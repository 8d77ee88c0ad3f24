#include "daemon/api/rpc.h"

#include <inttypes.h>
#include <utf8proc.h>
#include <uthash.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "common/number.h"
#include "common/router.h"
#include "proto/rouse.pb-c.h"

// A frame between the two limits gets an error; ZeroMQ cuts off the sender of a larger one.
#define MAX_FRAME_BYTES (256 * MIB)
#define MAX_HEADER_BYTES 1024
// A client that leaves this much unread loses its calls, and at twice this is no longer answered.
#define MAX_UNSENT_BYTES (64 * MIB)

struct RpcServer {
    struct event_base *loop;
    Router *router;
    const Method *const *services;
    void *context;
    zmq_msg_t *data; // of the call that is starting
};

// A peer's data is the table of its open calls.
struct Call {
    uint64_t id;
    RpcServer *server;
    Peer *peer;
    struct event *timer; // ends the call early, with `verdict`
    Code verdict;
    void (*abandon)(void *context);
    void *context;
    UT_hash_handle hh;
};

// A protobuf string must be UTF-8, and a message may quote a client's bytes or have been cut short.
static void make_valid_text(char *text) {
    for (utf8proc_int32_t character; *text;) {
        const utf8proc_ssize_t size =
            utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)strnlen(text, 4), &character);
        if (size < 1)
            *text = '?';
        text += MAX(size, 1);
    }
}

static void send_status(RpcServer *server, Peer *peer, uint64_t id, const ProtobufCMessage *reply,
                        const Error *outcome) {
    Rouse__ReplyHeader header = ROUSE__REPLY_HEADER__INIT;
    PROTO_SET(&header, call_id, id);
    PROTO_SET(&header, code, outcome ? (Rouse__Code)outcome->code : ROUSE__CODE__OK);
    Error copy;
    if (header.code != ROUSE__CODE__OK) {
        copy = *outcome;
        make_valid_text(copy.message);
        header.message = copy.message;
    }
    router_send(server->router, peer, &header.base, reply);
}

void call_end(Call *call, const ProtobufCMessage *reply, const Error *outcome) {
    send_status(call->server, call->peer, call->id, reply, outcome);
    Call *calls = peer_data(call->peer);
    HASH_DEL(calls, call);
    peer_set_data(call->peer, calls);
    event_free(call->timer);
    free(call);
}

static void abandon(Call *call, Code code) {
    Error outcome;
    if (code == CODE_RESOURCE_EXHAUSTED)
        error_set(&outcome, code, "the client has left more than %zu MiB of replies unread",
                  MAX_UNSENT_BYTES / MIB);
    else
        error_set(&outcome, code,
                  code == CODE_CANCELLED ? "the call was cancelled" : "the deadline has passed");
    call->abandon(call->context);
    call_end(call, NULL, &outcome);
}

static void on_timer(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Call *call = context;
    abandon(call, call->verdict);
}

void call_on_abandon(Call *call, void (*callback)(void *context), void *context) {
    call->abandon = callback;
    call->context = context;
}

zmq_msg_t *call_data(const Call *call) {
    return call->server->data;
}

void call_reply(Call *call, const ProtobufCMessage *reply) {
    Rouse__ReplyHeader header = ROUSE__REPLY_HEADER__INIT;
    PROTO_SET(&header, call_id, call->id);
    router_send(call->server->router, call->peer, &header.base, reply);
    if (peer_unsent_bytes(call->peer) > MAX_UNSENT_BYTES) {
        call->verdict = CODE_RESOURCE_EXHAUSTED;
        event_active(call->timer, EV_TIMEOUT, 0);
    }
}

static const Method *find_method(const RpcServer *server, const char *name, Error *err) {
    for (const Method *const *service = server->services; name && *service; service++)
        for (const Method *method = *service; method->name; method++)
            if (strcmp(method->name, name) == 0)
                return method;
    error_set(err, CODE_UNIMPLEMENTED,
              "there is no method \"%.200s\"; a method looks like /rouse.Inference/Generate",
              name ? name : "");
    return NULL;
}

static bool start_call(RpcServer *server, Peer *peer, const Rouse__CallHeader *header,
                       zmq_msg_t *frames, int count, Error *err) {
    const Method *method = find_method(server, header->method, err);
    if (!method)
        return false;
    if (count != 2 && !(count == 3 && method->takes_data))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "a call is 2 frames, a header and a request, but this has %d", count);
    if (zmq_msg_size(&frames[1]) > MAX_REQUEST_BYTES)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED,
                    "the request has %zu bytes, and the limit is %zu MiB", zmq_msg_size(&frames[1]),
                    MAX_REQUEST_BYTES / MIB);
    if (count == 3 && zmq_msg_size(&frames[2]) > MAX_DATA_BYTES)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED,
                    "the data has %zu bytes, and the limit is %zu MiB", zmq_msg_size(&frames[2]),
                    MAX_DATA_BYTES / MIB);
    if (header->has_timeout_ms && header->timeout_ms == 0)
        return FAIL(err, CODE_DEADLINE_EXCEEDED, "the deadline has passed");
    if (peer_unsent_bytes(peer) > MAX_UNSENT_BYTES)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED, "the client must read its replies first");
    void *request =
        wire_unpack(method->request_type, zmq_msg_data(&frames[1]), zmq_msg_size(&frames[1]), err);
    if (!request)
        return false;

    Call *call = NEW(Call), *calls = peer_data(peer);
    *call = (Call){header->call_id, server, peer, evtimer_new(server->loop, on_timer, call),
                   CODE_DEADLINE_EXCEEDED};
    HASH_ADD(hh, calls, id, sizeof call->id, call);
    peer_set_data(peer, calls);
    if (header->has_timeout_ms) {
        const struct timeval timeout = timeval_of(MIN((double)header->timeout_ms / 1e3, 1e8));
        evtimer_add(call->timer, &timeout);
    }
    server->data = count == 3 ? &frames[2] : NULL;
    method->start(call, request, server->context);
    return true;
}

// Faults that belong to no call are reported under the id 0.
static bool dispatch(RpcServer *server, Peer *peer, const Rouse__CallHeader *header,
                     zmq_msg_t *frames, int count, Error *err) {
    if (header->call_id == 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "the first frame must be a rouse.CallHeader whose call_id is not 0");
    Call *calls = peer_data(peer), *open;
    HASH_FIND(hh, calls, &header->call_id, sizeof header->call_id, open);
    if (header->cancel) {
        if (open) // or else it has just ended
            abandon(open, CODE_CANCELLED);
        return true;
    }
    if (open)
        return FAIL(err, CODE_ALREADY_EXISTS,
                    "call_id %" PRIu64 " belongs to a call that is still open", header->call_id);
    if (!start_call(server, peer, header, frames, count, err))
        send_status(server, peer, header->call_id, NULL, err);
    return true;
}

static void on_message(void *context, Peer *peer, zmq_msg_t *frames, int count) {
    RpcServer *server = context;
    if (peer_unsent_bytes(peer) > 2 * MAX_UNSENT_BYTES)
        return;
    Error err;
    Rouse__CallHeader *header = NULL;
    if (zmq_msg_size(frames) > MAX_HEADER_BYTES)
        error_set(&err, CODE_INVALID_ARGUMENT,
                  "a frame of %zu bytes is too long for a rouse.CallHeader", zmq_msg_size(frames));
    else
        header = wire_unpack(&rouse__call_header__descriptor, zmq_msg_data(frames),
                             zmq_msg_size(frames), &err);
    if (!header || !dispatch(server, peer, header, frames, count, &err))
        send_status(server, peer, 0, NULL, &err);
    wire_free(header);
}

static void on_gone(void *context, Peer *peer) {
    (void)context;
    while (peer_data(peer))
        abandon(peer_data(peer), CODE_CANCELLED);
}

RpcServer *rpc_listen(struct event_base *loop, const char *endpoint, const Guard *guard,
                      const Method *const *services, void *context, Error *err) {
    RpcServer *server = NEW(RpcServer);
    *server = (RpcServer){.loop = loop, .services = services, .context = context};
    server->router = router_bind(loop, endpoint, guard, MAX_FRAME_BYTES,
                                 (RouterEvents){on_message, on_gone, server}, err);
    if (server->router)
        return server;
    free(server);
    return NULL;
}

void rpc_close(RpcServer *server, double seconds) {
    if (!server)
        return;
    router_close(server->router, seconds);
    free(server);
}

const char *rpc_endpoint(const RpcServer *server) {
    return router_endpoint(server->router);
}
