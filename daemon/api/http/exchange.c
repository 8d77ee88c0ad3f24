// One request and its reply: finding the route, watching the client, and sending.
#include <poll.h>
#include <sys/socket.h>
#include <utlist.h>

#include "common/clock.h"
#include "common/number.h"
#include "daemon/api/http/admission.h"
#include "daemon/api/http/errors.h"
#include "daemon/api/http/server_state.h"
#include "daemon/text/unicode.h"

// A stream fails when its client has left this much unread: alone, or with all clients together
// past the second mark. At twice that mark, new work is refused.
#define MAX_UNSENT_BYTES (64 * MIB)
#define CROWDED_BYTES GIB
#define MAX_UNSENT_BYTES_IF_CROWDED MIB
// Of all replies that are being gathered. Past it, any that is larger than a MiB fails.
#define MAX_HELD_BYTES (4 * GIB)

enum { WRITES_IN_A_TURN = 32 };

// Replies.

static void forget_events(Exchange *self) {
    if (self->events.count == 0)
        return;
    self->events.count = 0;
    DL_DELETE(self->server->waiting, self);
    self->server->waiting_count--;
}

// Moves the events that wait into the server's scratch buffer.
static void take_events(Exchange *self) {
    if (self->events.count > 0)
        evbuffer_add(self->server->scratch, self->events.items, self->events.count);
    forget_events(self);
}

void exchange_reset(Exchange *self) {
    forget_events(self);
    VEC_FREE(&self->events);
    event_del(self->watch);
    self->server->held -= self->held;
    self->held = 0;
    self->request = NULL;
    self->abandon = NULL;
    self->streaming = self->has_sent = self->overflowed = false;
}

static void end_exchange(Exchange *self) {
    exchange_reset(self);
    bufferevent_set_timeouts(self->socket, &patience, &patience);
}

bool exchange_hold(Exchange *self, size_t bytes, Error *err) {
    self->server->held += bytes - self->held;
    self->held = bytes;
    return bytes <= MIB || self->server->held <= MAX_HELD_BYTES ||
           FAIL(err, CODE_RESOURCE_EXHAUSTED, "unfinished replies take %zu MiB, which is the limit",
                MAX_HELD_BYTES / MIB);
}

static void free_body(const void *data, size_t size, void *unused) {
    (void)size, (void)unused;
    free((void *)data);
}

static void send_reply(Exchange *self, int status, const char *content_type, Text *body) {
    struct evhttp_request *request = self->request;
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", content_type);
    if (body->count > 0 && evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add_reference(evhttp_request_get_output_buffer(request), body->items, body->count,
                               free_body, NULL);
    else
        free(body->items);
    *body = (Text){0};
    evhttp_send_reply(request, status, status == 429 ? "Too Many Requests" : NULL, NULL);
    end_exchange(self);
}

void exchange_reply(Exchange *self, const char *content_type, Text *body) {
    send_reply(self, HTTP_OK, content_type, body);
}

void exchange_reply_json(Exchange *self, Text *body) {
    send_reply(self, HTTP_OK, "application/json", body);
}

void exchange_refuse(Exchange *self, int status, const char *message) {
    Text body = {0};
    put_error(&body, status, message);
    if (!self->streaming) {
        send_reply(self, status, "application/json", &body);
        return;
    }
    take_events(self);
    evbuffer_add_printf(self->server->scratch, "data: %.*s\n\n", (int)body.count, body.items);
    VEC_FREE(&body);
    exchange_close_stream(self);
}

void exchange_fail(Exchange *self, const Error *cause) {
    exchange_refuse(self, http_status_of(cause->code), cause->message);
}

void exchange_open_stream(Exchange *self) {
    struct evkeyvalq *headers = evhttp_request_get_output_headers(self->request);
    evhttp_add_header(headers, "Content-Type", "text/event-stream; charset=utf-8");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    // For HTTP/1.0 with keep-alive, libevent would promise an empty body.
    struct evkeyvalq *asked = evhttp_request_get_input_headers(self->request);
    const char *connection = evhttp_find_header(asked, "Connection");
    if (connection && strcasecmp(connection, "keep-alive") == 0)
        evhttp_remove_header(asked, "Connection");
    evhttp_send_reply_start(self->request, HTTP_OK, NULL);
    self->streaming = true;
    self->chunked = evhttp_find_header(headers, "Transfer-Encoding") != NULL;
}

static void write_events(Exchange *self) {
    take_events(self);
    evhttp_send_reply_chunk(self->request, self->server->scratch);
}

// libevent would ask epoll before each write and after it. So when nothing is queued for the
// socket, the chunk goes straight to it. What it does not take is left to libevent, as is any
// error.
static void write_events_at_once(Exchange *self) {
    struct evbuffer *output = bufferevent_get_output(self->socket);
    if (!self->chunked || evbuffer_get_length(output) > 0) {
        write_events(self);
        return;
    }
    char size[24];
    struct iovec pieces[] = {{size, snprintf(size, sizeof size, "%zx\r\n", self->events.count)},
                             {self->events.items, self->events.count},
                             {"\r\n", 2}};
    const struct msghdr chunk = {.msg_iov = pieces, .msg_iovlen = COUNT_OF(pieces)};
    const ssize_t outcome = sendmsg(self->descriptor, &chunk, MSG_DONTWAIT | MSG_NOSIGNAL);
    size_t sent = MAX(outcome, 0);
    for (const struct iovec *piece = pieces; piece < pieces + COUNT_OF(pieces); piece++) {
        if (sent < piece->iov_len)
            evbuffer_add(output, (const char *)piece->iov_base + sent, piece->iov_len - sent);
        sent -= MIN(sent, piece->iov_len);
    }
    forget_events(self);
}

static void schedule_round(HttpServer *server) {
    const struct timeval rest = timeval_of(MAX(server->next_round_at - clock_seconds(), 0));
    evtimer_add(server->next_round, &rest);
}

// A write to a socket costs far more than a token does. So each round of writes is followed by a
// rest in proportion to its size, in which events gather. Below 20,000 events a second the rest is
// over before the next step is, and delays nothing. A round takes several turns of the loop, so
// that a step's result never waits for all of it.
void exchanges_write(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    const double rest_per_write = 50e-6, longest_rest = 50e-3;
    HttpServer *server = context;
    if (server->round_left == 0)
        server->round_left = server->round_size = server->waiting_count;
    for (int i = 0; i < WRITES_IN_A_TURN && server->round_left > 0 && server->waiting; i++) {
        write_events_at_once(server->waiting);
        server->round_left--;
    }
    if (!server->waiting)
        server->round_left = 0;
    if (server->round_left == 0)
        server->next_round_at =
            clock_seconds() + MIN(server->round_size * rest_per_write, longest_rest);
    if (server->waiting)
        schedule_round(server);
}

static void join_next_round(Exchange *self) {
    HttpServer *server = self->server;
    if (!server->waiting) {
        server->round_left = 0;
        schedule_round(server);
    }
    DL_APPEND(server->waiting, self);
    server->waiting_count++;
}

static void watch_for_overflow(Exchange *self) {
    const size_t unsent = evbuffer_get_length(bufferevent_get_output(self->socket));
    const bool crowded = self->server->unsent > CROWDED_BYTES;
    if (unsent > (crowded ? MAX_UNSENT_BYTES_IF_CROWDED : MAX_UNSENT_BYTES)) {
        self->overflowed = true;
        event_active(self->watch, EV_TIMEOUT, 0);
    }
}

void exchange_send(Exchange *self, const Text *events) {
    if (self->events.count == 0 && events->count > 0) {
        watch_for_overflow(self);
        join_next_round(self);
    }
    text_append(&self->events, span_of_text(events));
    if (!self->has_sent || self->events.count > MIB) // a first token never waits
        write_events(self);
    self->has_sent = true;
}

void exchange_close_stream(Exchange *self) {
    struct evhttp_request *request = self->request;
    take_events(self);
    evbuffer_add_printf(self->server->scratch, "data: [DONE]\n\n");
    write_events(self);
    end_exchange(self);
    evhttp_send_reply_end(request);
}

// Requests.

struct evhttp_request *exchange_request(const Exchange *self) {
    return self->request;
}

void exchange_on_abandon(Exchange *self, void (*abandon)(void *context), void *context) {
    self->abandon = abandon;
    self->context = context;
}

// libevent does not read while a request is open, so it would miss the client's leaving.
static void on_watch(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Exchange *self = context;
    struct pollfd state = {self->descriptor, POLLRDHUP};
    if (self->overflowed) {
        self->abandon(self->context);
        exchange_refuse(self, 429, "the client has left too much of its stream unread");
    } else if (poll(&state, 1, 0) > 0) {
        evhttp_connection_free(self->connection);
    } else { // the next request has come early, and keeps the socket readable
        event_assign(self->watch, self->server->loop, -1, 0, on_watch, self);
        event_add(self->watch, &(struct timeval){0, 10000});
    }
}

void exchange_log_refusal(Exchange *self, const Error *cause) {
    char *address;
    ev_uint16_t port;
    evhttp_connection_get_peer(self->connection, &address, &port);
    if (log_allows(&self->server->refusals))
        log_warning("refused an HTTP request from %s: %s", address, cause->message);
}

static void dispatch(Exchange *self) {
    HttpServer *server = self->server;
    struct evkeyvalq *headers = evhttp_request_get_output_headers(self->request);
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(self->request));
    const enum evhttp_cmd_type given = evhttp_request_get_command(self->request);
    const enum evhttp_cmd_type method = given == EVHTTP_REQ_HEAD ? EVHTTP_REQ_GET : given;
    path = path ? path : "";
    const Route *route = server->routes;
    while (route->path && strcmp(route->path, path) != 0)
        route++;

    Error err;
    if (!admits(server->options, self->request, route, &err)) {
        if (err.code == CODE_UNAUTHENTICATED)
            evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
        exchange_log_refusal(self, &err);
        exchange_fail(self, &err);
    } else if (!route->path) {
        error_set(&err, CODE_NOT_FOUND, "this server has no route %.200s", path);
        exchange_fail(self, &err);
    } else if (method != route->method) {
        const bool get = route->method == EVHTTP_REQ_GET;
        evhttp_add_header(headers, "Allow", get ? "GET, HEAD" : "POST");
        exchange_refuse(self, HTTP_BADMETHOD,
                        get ? "this route takes GET" : "this route takes POST");
    } else if (method == EVHTTP_REQ_POST && server->unsent > 2 * CROWDED_BYTES) {
        exchange_refuse(self, 429, "clients have left too many replies unread");
    } else {
        route->start(self, server->context);
    }
}

void exchange_begin(struct evhttp_request *request, void *context) {
    HttpServer *server = context;
    struct bufferevent *socket =
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    Exchange *self = server->by_descriptor.items[bufferevent_getfd(socket)];
    self->request = request;
    server->arriving -= self->arrived;
    self->arrived = 0;
    event_del(self->watch);
    bufferevent_set_timeouts(socket, NULL, &patience);
    event_assign(self->watch, server->loop, self->descriptor, EV_READ, on_watch, self);
    dispatch(self);
    if (self->request)
        event_add(self->watch, NULL);
}
