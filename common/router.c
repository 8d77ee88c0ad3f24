#include "common/router.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <uthash.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "common/gate.h"
#include "common/number.h"

enum {
    MESSAGES_PER_TURN = 256, // then, or after a millisecond, the rest of the loop gets its turn
    SUSPECT_PROBES = 50,     // a millisecond apart: ZeroMQ forgets a peer a little after the event
    CURVE_OVERHEAD = 33,     // bytes that encryption adds to a frame
    FRAME_OVERHEAD = 256,    // about what ZeroMQ and malloc add to a queued frame
};

// Shared with ZeroMQ's I/O thread, which frees frames as it sends them. The count is one above the
// unsent bytes while the peer exists, and whoever takes it to zero frees it.
typedef atomic_size_t Backlog;

typedef struct {
    Backlog *backlog;
    size_t cost;
    uint8_t bytes[];
} Outgoing;

struct Peer {
    void *data;
    Backlog *backlog;
    int descriptor; // of its connection; only a hint, since descriptors are reused
    int suspicion;  // probes left
    bool gone, heard_from_us;
    UT_hash_handle hh;
    size_t id_size;
    char id[256];
};

struct Router {
    void *context, *socket, *monitor;
    int lock; // of an ipc path, or -1
    char endpoint[256];
    RouterEvents events;
    Gate gate;
    Peer *peers;
    struct event *readable, *monitor_readable, *gate_readable, *again, *check, *sweep;
};

static void backlog_drop(Backlog *backlog, size_t amount) {
    if (atomic_fetch_sub(backlog, amount) == amount)
        free(backlog);
}

static void outgoing_free(void *bytes, void *hint) {
    (void)bytes;
    Outgoing *outgoing = hint;
    backlog_drop(outgoing->backlog, outgoing->cost);
    free(outgoing);
}

void peer_set_data(Peer *peer, void *data) {
    peer->data = data;
}

void *peer_data(const Peer *peer) {
    return peer->data;
}

size_t peer_unsent_bytes(const Peer *peer) {
    return *peer->backlog - 1;
}

static Peer *peer_for(Router *router, zmq_msg_t *id) {
    const size_t size = MIN(zmq_msg_size(id), sizeof((Peer *)NULL)->id);
    Peer *peer;
    HASH_FIND(hh, router->peers, zmq_msg_data(id), size, peer);
    if (peer)
        return peer;
    peer = NEW(Peer);
    peer->backlog = NEW(Backlog);
    *peer->backlog = 1;
    peer->id_size = size;
    memcpy(peer->id, zmq_msg_data(id), size);
    HASH_ADD(hh, router->peers, id, size, peer);
    return peer;
}

static void peer_free(Router *router, Peer *peer) {
    HASH_DEL(router->peers, peer); // NOLINT(clang-analyzer-unix.Malloc): it misreads uthash
    backlog_drop(peer->backlog, 1);
    free(peer);
}

static void soon(struct event *timer, long microseconds) {
    if (!evtimer_pending(timer, NULL))
        event_add(timer, &(struct timeval){0, microseconds});
}

// Takes the frame.
static void put_frame(Router *router, zmq_msg_t *frame, int flags) {
    while (zmq_msg_send(frame, router->socket, flags | ZMQ_DONTWAIT) < 0 && errno == EINTR)
        continue;
    zmq_msg_close(frame);
}

static void send_frame(Router *router, Peer *peer, const ProtobufCMessage *message, int flags) {
    const size_t size = message ? protobuf_c_message_get_packed_size(message) : 0;
    Outgoing *outgoing = xcalloc(1, sizeof *outgoing + size);
    *outgoing = (Outgoing){peer->backlog, size + FRAME_OVERHEAD};
    *peer->backlog += outgoing->cost;
    if (message)
        protobuf_c_message_pack(message, outgoing->bytes);
    zmq_msg_t frame;
    zmq_msg_init_data(&frame, outgoing->bytes, size, outgoing_free, outgoing);
    put_frame(router, &frame, flags);
}

// Begins a message, unless the peer has left: the queue has no bound, so nothing else can fail.
static bool address(Router *router, Peer *peer) {
    while (!peer->gone &&
           zmq_send(router->socket, peer->id, peer->id_size, ZMQ_SNDMORE | ZMQ_DONTWAIT) < 0)
        peer->gone = errno != EINTR;
    if (peer->gone)
        soon(router->check, 0);
    else
        peer->heard_from_us = true;
    // The descriptor is edge-triggered, and a send may swallow the edge.
    soon(router->again, 0);
    return !peer->gone;
}

void router_send(Router *router, Peer *peer, const ProtobufCMessage *first,
                 const ProtobufCMessage *second) {
    if (!address(router, peer))
        return;
    send_frame(router, peer, first, second ? ZMQ_SNDMORE : 0);
    if (second)
        send_frame(router, peer, second, 0);
}

void router_send_data(Router *router, Peer *peer, const ProtobufCMessage *first, zmq_msg_t *data) {
    if (!address(router, peer))
        return;
    send_frame(router, peer, first, ZMQ_SNDMORE);
    zmq_msg_t share;
    zmq_msg_init(&share);
    zmq_msg_copy(&share, data);
    put_frame(router, &share, 0);
}

static void reap(Router *router, Peer *peer) {
    if (peer->data)
        router->events.gone(router->events.context, peer);
    peer_free(router, peer);
}

// Returns false when no message waits.
static bool receive_one(Router *router) {
    zmq_msg_t id, frames[ROUTER_MAX_FRAMES + 1]; // the last takes all the frames that are too many
    zmq_msg_init(&id);
    if (zmq_msg_recv(&id, router->socket, ZMQ_DONTWAIT) < 0)
        return errno == EINTR;
    for (size_t i = 0; i < COUNT_OF(frames); i++)
        zmq_msg_init(&frames[i]);
    int count = 0;
    for (bool more = true; more; count++) {
        zmq_msg_t *frame = &frames[MIN(count, ROUTER_MAX_FRAMES)];
        while (zmq_msg_recv(frame, router->socket, 0) < 0 && errno == EINTR)
            continue;
        more = zmq_msg_more(frame);
    }

    Peer *peer = peer_for(router, &id);
    if (peer->gone) { // a client with a routing id of its own may come back
        reap(router, peer);
        peer = peer_for(router, &id);
    }
    peer->descriptor = zmq_msg_get(&frames[0], ZMQ_SRCFD);
    router->events.message(router->events.context, peer, frames, count);
    for (size_t i = 0; i < COUNT_OF(frames); i++)
        zmq_msg_close(&frames[i]);
    zmq_msg_close(&id);
    return true;
}

static void receive(Router *router, double seconds) {
    const double end = clock_seconds() + seconds;
    for (int i = 0; i < MESSAGES_PER_TURN && (i == 0 || clock_seconds() < end); i++)
        if (!receive_one(router))
            return;
    soon(router->again, 0);
}

static void on_readable(evutil_socket_t descriptor, short what, void *router) {
    (void)descriptor, (void)what;
    receive(router, 1e-3);
}

static void on_check(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Router *router = context;
    receive(router, 0.02); // a peer's last words come before its end
    Peer *peer, *next;
    HASH_ITER (hh, router->peers, peer, next) {
        if (peer->suspicion > 0 && peer->data) {
            peer->suspicion--;
            soon(router->check, 1000);
            router_send(router, peer, NULL, NULL);
        }
        if (peer->gone)
            reap(router, peer);
    }
}

static void on_monitor(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Router *router = context;
    for (int event, value; (event = socket_next_event(router->monitor, &value, ZMQ_DONTWAIT));) {
        if (event == ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL) {
            gate_note_failure(&router->gate, router->endpoint, value);
            continue;
        }
        for (Peer *peer = router->peers; peer; peer = peer->hh.next)
            if (peer->descriptor == value)
                peer->suspicion = SUSPECT_PROBES;
        soon(router->check, 0);
    }
}

static void on_gate(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Router *router = context;
    gate_answer(&router->gate, router->endpoint);
}

static void on_sweep(evutil_socket_t descriptor, short what, void *context) {
    on_monitor(descriptor, what, context);
    Router *router = context;
    Peer *peer, *next;
    HASH_ITER (hh, router->peers, peer, next) {
        if (peer->data && !peer->heard_from_us)
            router_send(router, peer, NULL, NULL);
        peer->heard_from_us = false;
        if (!peer->data && peer_unsent_bytes(peer) == 0)
            peer_free(router, peer);
    }
}

static struct event *watch(struct event_base *loop, void *socket, event_callback_fn callback,
                           Router *router) {
    int descriptor;
    size_t size = sizeof descriptor;
    zmq_getsockopt(socket, ZMQ_FD, &descriptor, &size);
    struct event *event = event_new(loop, descriptor, EV_READ | EV_PERSIST, callback, router);
    event_add(event, NULL);
    event_active(event, EV_READ, 0); // ZeroMQ signals only once a read has found nothing
    return event;
}

// Binding an ipc path would take it from a live server without a word, so a lock guards it.
static bool lock_path(Router *router, const char *endpoint) {
    if (strncmp(endpoint, "ipc://", 6) != 0 || strchr("@*", endpoint[6]))
        return true;
    char *path = xprintf("%s.lock", endpoint + 6);
    router->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    free(path);
    if (router->lock < 0)
        return false;
    const bool locked = flock(router->lock, LOCK_EX | LOCK_NB) == 0;
    errno = EADDRINUSE;
    return locked;
}

// ZeroMQ would take all of these: it wraps a port round, and deletes what lies at an ipc path.
static bool check_endpoint(const char *endpoint, Error *err) {
    struct stat file;
    if (strncmp(endpoint, "tcp://", 6) == 0) {
        const char *port = strrchr(endpoint, ':') + 1;
        const bool is_number = *port && port[strspn(port, "0123456789")] == '\0';
        if (strcmp(port, "*") == 0 || (is_number && strtol(port, NULL, 10) <= UINT16_MAX))
            return true;
    } else if (strncmp(endpoint, "ipc://", 6) == 0) {
        return lstat(endpoint + 6, &file) != 0 || S_ISSOCK(file.st_mode) ||
               FAIL(err, CODE_INVALID_ARGUMENT,
                    "cannot listen on %s: that file exists, and is no socket", endpoint);
    }
    return FAIL(err, CODE_INVALID_ARGUMENT,
                "cannot listen on %s: an endpoint looks like tcp://127.0.0.1:7683 or ipc:///path",
                endpoint);
}

// No one can take the name beforehand, since no one can guess it.
static int bind_socket(void *socket, const char *endpoint) {
    if (strcmp(endpoint, "ipc://@*") != 0)
        return zmq_bind(socket, endpoint);
    uint64_t number;
    memcpy(&number, key_random().bytes, sizeof number);
    char name[40];
    snprintf(name, sizeof name, "ipc://@rouse-%016" PRIx64, number);
    return zmq_bind(socket, name);
}

Router *router_bind(struct event_base *loop, const char *endpoint, const Guard *guard,
                    size_t max_frame_bytes, RouterEvents events, Error *err) {
    if (!check_endpoint(endpoint, err))
        return NULL;
    Router *router = NEW(Router);
    *router = (Router){.context = zmq_ctx_new(), .lock = -1, .events = events};
    router->socket = zmq_socket(router->context, ZMQ_ROUTER);
    socket_set(router->socket, ZMQ_ROUTER_MANDATORY, 1);
    socket_set(router->socket, ZMQ_SNDHWM, 0);
    socket_set(router->socket, ZMQ_RCVHWM, 64);
    socket_set(router->socket, ZMQ_BACKLOG, 4096);
    // A connection that breaks ends with the value from before the bind. By default it would wait
    // for ever to send its queue, if the socket is closed at that moment.
    socket_set(router->socket, ZMQ_LINGER, 100);
    socket_set(router->socket, ZMQ_TCP_MAXRT, guard->silence_ms); // the sweeps see to traffic
    max_frame_bytes += guard->mechanism == ZMQ_CURVE ? CURVE_OVERHEAD : 0;
    zmq_setsockopt(router->socket, ZMQ_MAXMSGSIZE, &(int64_t){(int64_t)max_frame_bytes},
                   sizeof(int64_t));
    router->monitor = socket_monitor(router->context, router->socket,
                                     ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL);

    router->readable = watch(loop, router->socket, on_readable, router);
    router->monitor_readable = watch(loop, router->monitor, on_monitor, router);
    router->again = evtimer_new(loop, on_readable, router);
    router->check = evtimer_new(loop, on_check, router);
    router->sweep = event_new(loop, -1, EV_PERSIST, on_sweep, router);
    event_add(router->sweep, &(struct timeval){1, 0});

    if (!gate_open(&router->gate, guard, router->context, router->socket, err)) {
        router_close(router, 0);
        return NULL;
    }
    if (router->gate.socket)
        router->gate_readable = watch(loop, router->gate.socket, on_gate, router);
    if (!lock_path(router, endpoint) || bind_socket(router->socket, endpoint) != 0) {
        error_set(err, errno == EADDRINUSE ? CODE_ALREADY_EXISTS : CODE_UNAVAILABLE,
                  "cannot listen on %s: %s%s", endpoint, zmq_strerror(errno),
                  errno == EINVAL || errno == ENODEV
                      ? "; an endpoint looks like tcp://127.0.0.1:7683 or ipc:///path"
                      : "");
        router_close(router, 0);
        return NULL;
    }
    size_t size = sizeof router->endpoint;
    zmq_getsockopt(router->socket, ZMQ_LAST_ENDPOINT, router->endpoint, &size);
    return router;
}

void router_close(Router *router, double seconds) {
    if (!router)
        return;
    struct event *events[] = {router->readable, router->monitor_readable, router->again,
                              router->check, router->sweep};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        event_free(events[i]);
    if (router->gate_readable)
        event_free(router->gate_readable);
    while (router->peers)
        peer_free(router, router->peers);
    zmq_socket_monitor(router->socket, NULL, 0);
    zmq_close(router->monitor);
    socket_set(router->socket, ZMQ_LINGER, (int)MIN(seconds * 1e3, 1e9));
    zmq_close(router->socket);
    gate_close(&router->gate);
    // A signal, such as the SIGCHLD of a rank, would leave the context its thread and descriptors.
    while (zmq_ctx_term(router->context) < 0 && errno == EINTR)
        continue;
    if (router->lock >= 0)
        close(router->lock);
    free(router);
}

const char *router_endpoint(const Router *router) {
    return router->endpoint;
}
