#include "daemon/cli/client.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/number.h"
#include "daemon/cli/terminal.h"

#define CONNECT_SECONDS 2.0
#define HANDSHAKE_SECONDS 10.0 // with a server that has greeted, and may be busy
#define UNARY_SECONDS 30.0     // how long a silent server is given, where the user set no deadline

static long milliseconds_until(double time) {
    return isinf(time) ? -1 : (long)ceil(MAX(time - clock_seconds(), 0) * 1e3);
}

static bool fail_unanswered(const Client *client, Error *err) {
    return FAIL(err, CODE_UNAVAILABLE,
                "no server answers at %s; start one with `rouse serve`, or name another with --rpc",
                client->endpoint);
}

static bool connect_to(const Client *client, void *socket, Error *err) {
    return zmq_connect(socket, client->endpoint) == 0 ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "--rpc %s: %s; an endpoint looks like " DEFAULT_RPC_ENDPOINT, client->endpoint,
                zmq_strerror(errno));
}

// ZeroMQ hangs up on the wrong kind of key without a word, as a tunnel does that has no server at
// its end. So the client first reads the server's greeting (RFC 23), which names the kind.
static bool ask_mechanism(Client *client, int *mechanism, double end, Error *err) {
    static const uint8_t opening[] = {0xff, [9] = 0x7f, 3};
    enum { NAME = 12, NAME_END = 32 };
    void *raw = zmq_socket(client->context, ZMQ_STREAM);
    socket_set(raw, ZMQ_LINGER, 0);
    const bool connected = connect_to(client, raw, err);
    char id[256], greeting[NAME_END + 1] = "";
    int size = 0;
    while (connected && size < NAME_END && clock_seconds() < end) {
        socket_set(raw, ZMQ_RCVTIMEO, (int)milliseconds_until(end));
        const int id_size = zmq_recv(raw, id, sizeof id, 0);
        if (id_size < 0)
            continue;
        const int more = zmq_recv(raw, greeting + size, NAME_END - size, 0);
        // The server speaks first. What was sent to a dead tunnel would wait, and reach it too.
        if (size == 0 && more > 0 && zmq_send(raw, id, id_size, ZMQ_SNDMORE | ZMQ_DONTWAIT) >= 0)
            zmq_send(raw, opening, sizeof opening, ZMQ_DONTWAIT);
        size = more > 0 ? size + more : 0; // nothing, when a connection begins or ends
    }
    zmq_close(raw);
    *mechanism = strcmp(greeting + NAME, "CURVE") == 0   ? ZMQ_CURVE
                 : strcmp(greeting + NAME, "PLAIN") == 0 ? ZMQ_PLAIN
                                                         : ZMQ_NULL;
    return connected && ((size >= NAME_END && *greeting == '\xff') || fail_unanswered(client, err));
}

static bool await_handshake(Client *client, int mechanism, double end, Error *err) {
    while (clock_seconds() < end) {
        socket_set(client->monitor, ZMQ_RCVTIMEO, (int)milliseconds_until(end));
        int value;
        const int event = socket_next_event(client->monitor, &value, 0);
        if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED)
            return true;
        if (event == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH)
            return FAIL(
                err, CODE_UNAUTHENTICATED, "the server at %s refused this %s", client->endpoint,
                mechanism == ZMQ_CURVE ? "--rpc-key; its --rpc-allow must list the public key"
                                       : "API key");
        if (event == ZMQ_EVENT_DISCONNECTED && mechanism == ZMQ_CURVE)
            return FAIL(err, CODE_UNAUTHENTICATED,
                        "the server at %s does not have the key that was expected of it; name its "
                        "public key with --rpc-server-key",
                        client->endpoint);
    }
    return fail_unanswered(client, err);
}

static bool await_serving(Client *client, double end, Error *err) {
    for (;; usleep(50000)) {
        Rouse__StatusReply *status = client_status(client, err);
        if (!status)
            return false;
        const bool starting = status->state == ROUSE__STATE__STARTING,
                   serving = status->state == ROUSE__STATE__SERVING;
        wire_free(status);
        if (!starting)
            return serving || FAIL(err, CODE_UNAVAILABLE, "the server is stopping");
        if (client->wait == 0)
            return FAIL(err, CODE_UNAVAILABLE, "the server is still starting; --wait waits for it");
        if (clock_seconds() > end)
            return FAIL(err, CODE_DEADLINE_EXCEEDED, "the server is still starting after %g s",
                        client->wait);
    }
}

// ZeroMQ's threads block signals only once they run. Until then one of them could take a Ctrl-C
// that the command means to read, and end the program.
static void open_socket(Client *client) {
    sigset_t all, usual;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &usual);
    client->context = zmq_ctx_new();
    client->socket = zmq_socket(client->context, ZMQ_DEALER);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

bool client_connect(Client *client, Error *err) {
    const double end = clock_seconds() + client->wait;
    client->endpoint = client->endpoint ? client->endpoint : DEFAULT_RPC_ENDPOINT;
    open_socket(client);
    socket_set(client->socket, ZMQ_LINGER, 0);
    socket_set(client->socket, ZMQ_SNDHWM, 0);
    socket_set(client->socket, ZMQ_RCVHWM, 0);
    client->monitor = socket_monitor(client->context, client->socket,
                                     ZMQ_EVENT_HANDSHAKE_SUCCEEDED |
                                         ZMQ_EVENT_HANDSHAKE_FAILED_AUTH | ZMQ_EVENT_DISCONNECTED);
    int mechanism;
    Pass pass;
    return client_keys_load(&client->keys, err) &&
           ask_mechanism(client, &mechanism, MAX(end, clock_seconds() + CONNECT_SECONDS), err) &&
           client_keys_choose(&client->keys, &pass, mechanism, client->endpoint, err) &&
           pass_present(&pass, client->socket, err) && connect_to(client, client->socket, err) &&
           await_handshake(client, mechanism, MAX(end, clock_seconds() + HANDSHAKE_SECONDS), err) &&
           (client->wait == 0 || await_serving(client, end, err));
}

bool client_check_serving(Client *client, Error *err) {
    return await_serving(client, 0, err);
}

static void disconnect(Client *client) {
    if (client->context) {
        zmq_socket_monitor(client->socket, NULL, 0);
        zmq_close(client->monitor);
        zmq_close(client->socket);
        zmq_ctx_term(client->context);
    }
    VEC_FREE(&client->deadlines);
    client->oldest = 0;
}

static void read_events(Client *client) {
    for (int event, value; (event = socket_next_event(client->monitor, &value, ZMQ_DONTWAIT));)
        client->lost |= event == ZMQ_EVENT_DISCONNECTED;
}

// ZeroMQ would reconnect by itself, but then hand the new server what was queued for the old one.
bool client_reconnect(Client *client, Error *err) {
    read_events(client);
    if (client->lost) {
        disconnect(client);
        client->wait = 0;
        client->lost = !client_connect(client, err);
    }
    return !client->lost;
}

int client_finish(Client *client, bool ok, const Error *err) {
    disconnect(client);
    const bool written = fflush(stdout) == 0 && !ferror(stdout);
    if (!ok)
        print_error(err);
    else if (!written)
        fputs("rouse: cannot write to standard output\n", stderr);
    return ok && written ? EXIT_SUCCESS : EXIT_FAILURE;
}

uint64_t client_start(Client *client, const char *method, const ProtobufCMessage *request,
                      Error *err) {
    Rouse__CallHeader header = ROUSE__CALL_HEADER__INIT;
    PROTO_SET(&header, call_id, client->last_id + 1);
    header.method = (char *)method;
    if (client->timeout > 0)
        PROTO_SET(&header, timeout_ms, (uint64_t)ceil(client->timeout * 1e3));
    if (protobuf_c_message_get_packed_size(request) > MAX_REQUEST_BYTES)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED, "the request is over the limit of %zu MiB",
                    MAX_REQUEST_BYTES / MIB);
    if (!wire_send(client->socket, &header.base, ZMQ_SNDMORE) ||
        !wire_send(client->socket, request, 0))
        return FAIL(err, CODE_UNAVAILABLE, "cannot send: %s", zmq_strerror(errno));
    VEC_PUSH(&client->deadlines,
             client->timeout > 0 ? clock_seconds() + client->timeout : INFINITY);
    return ++client->last_id;
}

// NULL unless the call is open.
static double *deadline_of(const Client *client, uint64_t call_id) {
    const uint64_t age = client->last_id - call_id;
    if (age >= client->deadlines.count)
        return NULL;
    double *deadline = &client->deadlines.items[client->deadlines.count - 1 - age];
    return *deadline > 0 ? deadline : NULL;
}

// Returns false if the call was over already.
static bool forget(Client *client, uint64_t call_id) {
    double *deadline = deadline_of(client, call_id), *all = client->deadlines.items;
    if (!deadline)
        return false;
    *deadline = 0;
    while (client->oldest < client->deadlines.count && all[client->oldest] == 0)
        client->oldest++;
    if (2 * client->oldest > client->deadlines.count) {
        client->deadlines.count -= client->oldest;
        memmove(all, all + client->oldest, client->deadlines.count * sizeof *all);
        client->oldest = 0;
    }
    return true;
}

void client_cancel(Client *client, uint64_t call_id) {
    Rouse__CallHeader header = ROUSE__CALL_HEADER__INIT;
    PROTO_SET(&header, call_id, call_id);
    PROTO_SET(&header, cancel, true);
    if (forget(client, call_id))
        wire_send(client->socket, &header.base, ZMQ_DONTWAIT);
}

// Reads the message that waits. A keep-alive, or a cancelled call's message, leaves `reply` empty.
static bool read_message(Client *client, Reply *reply, const ProtobufCMessageDescriptor *type,
                         Error *err) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    zmq_msg_recv(&frame, client->socket, 0);
    Rouse__ReplyHeader *header = wire_unpack(&rouse__reply_header__descriptor, zmq_msg_data(&frame),
                                             zmq_msg_size(&frame), err);
    const bool has_body = zmq_msg_more(&frame) && zmq_msg_recv(&frame, client->socket, 0) >= 0;
    bool ok = header != NULL;
    if (ok && (header->call_id == 0 || deadline_of(client, header->call_id))) {
        ok = header->code == ROUSE__CODE__OK ||
             FAIL(err, (Code)header->code, "%s", header->message ? header->message : "");
        if (ok && has_body) {
            reply->body = wire_unpack(type, zmq_msg_data(&frame), zmq_msg_size(&frame), err);
            ok = reply->body != NULL;
        }
        reply->call_id = header->call_id;
        reply->last = header->has_code || !ok;
        if (header->has_code)
            forget(client, header->call_id);
        else if (!ok)
            client_cancel(client, header->call_id);
    }
    wire_free(header);
    zmq_msg_close(&frame);
    return ok;
}

// Replies that wait are read before deadlines are looked at: a server that sends keeps the time
// itself, and a reader that was slow loses nothing that came in time.
static bool receive(Client *client, Reply *reply, const ProtobufCMessageDescriptor *type,
                    double end, int descriptor, Error *err) {
    *reply = (Reply){0};
    while (reply->call_id == 0) {
        // All calls have one timeout, so the oldest is the first to be due.
        const size_t since_oldest = client->deadlines.count - client->oldest;
        const double due = since_oldest > 0 ? client->deadlines.items[client->oldest] : INFINITY;
        zmq_pollitem_t items[] = {{.socket = client->socket, .events = ZMQ_POLLIN},
                                  {.socket = client->monitor, .events = ZMQ_POLLIN},
                                  {.fd = descriptor, .events = ZMQ_POLLIN}};
        zmq_poll(items, descriptor < 0 ? 2 : 3,
                 client->lost ? 0 : milliseconds_until(MIN(end, due)));
        if (items[2].revents && !client->lost)
            break;
        if (items[0].revents) {
            if (!read_message(client, reply, type, err))
                return false;
        } else if (client->lost) { // only now, when its last replies have been read
            return FAIL(err, CODE_UNAVAILABLE, "the server at %s went away", client->endpoint);
        } else if (items[1].revents) {
            read_events(client);
        } else if (clock_seconds() >= due) {
            *reply = (Reply){client->last_id + 1 - since_oldest, .last = true};
            client_cancel(client, reply->call_id);
            return FAIL(err, CODE_DEADLINE_EXCEEDED, "the server at %s did not finish within %g s",
                        client->endpoint, client->timeout);
        } else if (clock_seconds() >= end) {
            break;
        }
    }
    return true;
}

bool client_receive(Client *client, Reply *reply, const ProtobufCMessageDescriptor *type,
                    double seconds, Error *err) {
    return receive(client, reply, type, seconds < 0 ? INFINITY : clock_seconds() + seconds, -1,
                   err);
}

bool client_receive_or_wake(Client *client, Reply *reply, const ProtobufCMessageDescriptor *type,
                            int descriptor, Error *err) {
    return receive(client, reply, type, INFINITY, descriptor, err);
}

void *client_call(Client *client, const char *method, const ProtobufCMessage *request,
                  const ProtobufCMessageDescriptor *reply_type, Error *err) {
    const double seconds = client->timeout > 0 ? client->timeout : UNARY_SECONDS;
    Reply reply;
    if (!client_start(client, method, request, err) ||
        !client_receive(client, &reply, reply_type, seconds, err))
        return NULL;
    if (!reply.body)
        error_set(err, CODE_DEADLINE_EXCEEDED, "the server at %s did not answer within %g s",
                  client->endpoint, seconds);
    return reply.body;
}

Rouse__StatusReply *client_status(Client *client, Error *err) {
    const Rouse__StatusRequest request = ROUSE__STATUS_REQUEST__INIT;
    return client_call(client, METHOD_PATH("Status"), &request.base,
                       &rouse__status_reply__descriptor, err);
}

bool client_await_close(Client *client, Error *err) {
    const double end = client->timeout > 0 ? clock_seconds() + client->timeout : INFINITY;
    for (; !client->lost; read_events(client)) {
        zmq_pollitem_t monitor = {.socket = client->monitor, .events = ZMQ_POLLIN};
        if (zmq_poll(&monitor, 1, milliseconds_until(end)) == 0)
            return FAIL(err, CODE_DEADLINE_EXCEEDED,
                        "the server at %s is still stopping after %g s", client->endpoint,
                        client->timeout);
    }
    return true;
}
