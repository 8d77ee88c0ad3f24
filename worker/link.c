#include "worker/link.h"

#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/keys.h"
#include "common/log.h"
#include "common/wire.h"

struct Link {
    void *context, *socket;
    void *monitor; // the watchdog's, once it runs
    pthread_t watchdog;
    zmq_msg_t data; // the last order's second frame
    const char *endpoint;
    int connect_seconds;
};

static void *watch(void *argument) {
    const Link *link = argument;
    socket_set(link->monitor, ZMQ_RCVTIMEO, link->connect_seconds * 1000);
    for (bool admitted = false;;) {
        int value;
        const int event = socket_next_event(link->monitor, &value, 0);
        if (event == ZMQ_EVENT_MONITOR_STOPPED)
            return NULL;
        if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
            admitted = true;
            socket_set(link->monitor, ZMQ_RCVTIMEO, -1);
        } else if (event == ZMQ_EVENT_DISCONNECTED && !admitted) {
            log_error(
                "the coordinator at %s refused this rank, or is ending; both need the same %s",
                link->endpoint, JOB_SECRET_VARIABLE);
            _exit(EXIT_FAILURE);
        } else if (event == ZMQ_EVENT_DISCONNECTED) {
            log_error("lost the coordinator at %s", link->endpoint);
            _exit(EXIT_FAILURE);
        } else if (errno != EINTR) {
            log_error("no coordinator answered at %s within %d s", link->endpoint,
                      link->connect_seconds);
            _exit(EXIT_FAILURE);
        }
    }
}

static void close_sockets(Link *link) {
    zmq_msg_close(&link->data);
    zmq_close(link->monitor);
    zmq_close(link->socket);
    zmq_ctx_term(link->context);
    free(link);
}

Link *link_open(const char *endpoint, int connect_seconds, Error *err) {
    Link *link = NEW(Link);
    *link =
        (Link){.context = zmq_ctx_new(), .endpoint = endpoint, .connect_seconds = connect_seconds};
    zmq_msg_init(&link->data);
    link->socket = zmq_socket(link->context, ZMQ_DEALER);
    socket_set(link->socket, ZMQ_LINGER, 1000);
    socket_set(link->socket, ZMQ_SNDHWM, 0);
    socket_set(link->socket, ZMQ_RCVHWM, 0);
    // A coordinator whose host vanishes closes nothing. The kernel gives up on it, with data under
    // way or without. One that is only suspended keeps its ranks, since its kernel still answers.
    socket_set(link->socket, ZMQ_TCP_MAXRT, JOB_SILENCE_MS);
    socket_set(link->socket, ZMQ_TCP_KEEPALIVE, 1);
    socket_set(link->socket, ZMQ_TCP_KEEPALIVE_IDLE, 2);
    socket_set(link->socket, ZMQ_TCP_KEEPALIVE_INTVL, 1);
    socket_set(link->socket, ZMQ_TCP_KEEPALIVE_CNT, 6);
    link->monitor = socket_monitor(link->context, link->socket,
                                   ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED |
                                       ZMQ_EVENT_MONITOR_STOPPED);

    Pass pass;
    if (!job_pass(&pass, endpoint, err) || !pass_present(&pass, link->socket, err))
        error_prefix(err, "cannot join %s", endpoint);
    else if (zmq_connect(link->socket, endpoint) != 0)
        error_set(err, CODE_INVALID_ARGUMENT, "--coordinator %s: %s", endpoint,
                  zmq_strerror(errno));
    else if (pthread_create(&link->watchdog, NULL, watch, link) != 0)
        error_set(err, CODE_RESOURCE_EXHAUSTED, "cannot start a thread");
    else
        return link;
    close_sockets(link);
    return NULL;
}

void link_close(Link *link) {
    if (!link)
        return;
    zmq_socket_monitor(link->socket, NULL, 0);
    pthread_join(link->watchdog, NULL);
    close_sockets(link);
}

void link_send(Link *link, const Worker__Report *report) {
    // This cannot fail unseen: the queue has no bound, and the watchdog sees a loss.
    wire_send(link->socket, &report->base, 0);
}

bool link_receive(Link *link, Worker__Order **order, bool wait, Error *err) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    *order = NULL;
    bool ok = true;
    while (ok && !*order) {
        const int size = zmq_msg_recv(&frame, link->socket, wait ? 0 : ZMQ_DONTWAIT);
        if (size < 0 && errno == EAGAIN)
            break;
        if (size > 0) { // an empty frame is a probe
            *order = wire_unpack(&worker__order__descriptor, zmq_msg_data(&frame), size, err);
            ok = *order != NULL;
            while (zmq_msg_more(&frame) && zmq_msg_recv(&link->data, link->socket, 0) < 0 &&
                   errno == EINTR)
                continue;
        } else if (size < 0 && errno != EINTR) {
            ok =
                FAIL(err, CODE_INTERNAL, "receiving from the coordinator: %s", zmq_strerror(errno));
        }
    }
    zmq_msg_close(&frame);
    return ok;
}

ProtobufCBinaryData link_data(Link *link) {
    return PROTO_BYTES(zmq_msg_data(&link->data), zmq_msg_size(&link->data));
}

void link_drop_data(Link *link) {
    zmq_msg_close(&link->data);
    zmq_msg_init(&link->data);
}
