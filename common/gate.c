#include "common/gate.h"

#include <errno.h>
#include <string.h>

#include "common/number.h"
#include "common/wire.h"

bool gate_open(Gate *gate, const Guard *guard, void *context, void *listener, Error *err) {
    *gate = (Gate){0};
    // Without a domain ZeroMQ also speaks its first protocol, which has no greeting. It would take
    // a web page's POST for that, and find calls in the body.
    zmq_setsockopt(listener, ZMQ_ZAP_DOMAIN, "rouse", strlen("rouse"));
    if (guard->mechanism == ZMQ_NULL)
        return true;
    if (guard->mechanism == ZMQ_CURVE && !zmq_has("curve"))
        return FAIL(err, CODE_UNIMPLEMENTED, "this libzmq was built without CURVE");
    socket_set(listener, guard->mechanism == ZMQ_CURVE ? ZMQ_CURVE_SERVER : ZMQ_PLAIN_SERVER, 1);
    if (guard->mechanism == ZMQ_CURVE)
        zmq_setsockopt(listener, ZMQ_CURVE_SECRETKEY, &guard->secret, sizeof guard->secret);

    VEC_APPEND(&gate->allowed, guard->allowed.items, guard->allowed.count);
    gate->socket = zmq_socket(context, ZMQ_REP);
    socket_set(gate->socket, ZMQ_LINGER, 0);
    return zmq_bind(gate->socket, "inproc://zeromq.zap.01") == 0 ||
           FAIL(err, CODE_INTERNAL, "cannot check keys: %s", zmq_strerror(errno));
}

void gate_close(Gate *gate) {
    if (gate->socket)
        zmq_close(gate->socket);
    VEC_FREE(&gate->allowed);
}

// The frames of a question. The key or the password is the last.
enum { VERSION, ID, DOMAIN, ADDRESS, ROUTING_ID, MECHANISM, CREDENTIAL, FRAME_COUNT };

typedef struct {
    char data[256]; // with a NUL to end it
    size_t size;
} Frame;

static bool receive_question(Gate *gate, Frame *frames) {
    for (int count = 0, more = 1; more; count++) {
        Frame *frame = &frames[MIN(count, CREDENTIAL)];
        int size;
        do
            size = zmq_recv(gate->socket, frame->data, sizeof frame->data - 1, ZMQ_DONTWAIT);
        while (size < 0 && errno == EINTR);
        if (size < 0)
            return false;
        frame->size = MIN((size_t)size, sizeof frame->data - 1);
        frame->data[frame->size] = '\0';
        zmq_getsockopt(gate->socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more});
    }
    return true;
}

static void send_answer(Gate *gate, const Frame *id, bool admitted) {
    const char *frames[] = {"1.0", id->data, admitted ? "200" : "400", "", "", ""};
    for (size_t i = 0; i < COUNT_OF(frames); i++)
        while (zmq_send(gate->socket, frames[i], strlen(frames[i]),
                        i + 1 < COUNT_OF(frames) ? ZMQ_SNDMORE : 0) < 0 &&
               errno == EINTR)
            continue;
}

void gate_answer(Gate *gate, const char *endpoint) {
    for (Frame frames[FRAME_COUNT] = {0}; receive_question(gate, frames);) {
        Key key;
        memcpy(&key, frames[CREDENTIAL].data, sizeof key);
        const bool admitted =
            frames[CREDENTIAL].size == sizeof key && keys_contain(&gate->allowed, &key);
        if (!admitted && log_allows(&gate->refusals))
            log_warning("refused a connection to %s from %s: its key or secret is wrong", endpoint,
                        frames[ADDRESS].data);
        send_answer(gate, &frames[ID], admitted);
    }
}

void gate_note_failure(Gate *gate, const char *endpoint, int cause) {
    if (gate->socket && log_allows(&gate->refusals))
        log_warning("refused a connection to %s: %s", endpoint,
                    cause == ZMQ_PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
                        ? "its key or secret is wrong"
                        : "it has no key of the kind that is needed there");
}
