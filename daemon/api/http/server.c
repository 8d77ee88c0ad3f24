// The HTTP server's connections, from accepting to closing, and the limits on what they bring in.
#include <errno.h>
#include <event2/listener.h>
#include <unistd.h>

#include "common/log.h"
#include "common/number.h"
#include "daemon/api/http/admission.h"
#include "daemon/api/http/server_state.h"

#define MAX_BODY_BYTES (64 * MIB)
#define MAX_HEADER_BYTES (64 << 10)
#define MAX_STRANGERS_BODY_BYTES ((size_t)64 << 10)
// Of all bodies that are arriving. Past it, any that is larger than a MiB is refused.
#define MAX_ARRIVING_BYTES GIB

// Counts what is unsent. And libevent answers a request that it cannot read with a page of HTML,
// without asking us, so this sees its status line go by and gets in first.
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *context) {
    Exchange *self = context;
    self->server->unsent += change->n_added - change->n_deleted;
    if (self->request || change->orig_size > 0)
        return;
    char line[sizeof "HTTP/1.1 400"] = "";
    evbuffer_copyout(output, line, sizeof line - 1);
    int status = (int)strtol(line + strlen("HTTP/1.1 "), NULL, 10);
    if (status < 400)
        return;
    Error err;
    if (status == HTTP_ENTITYTOOLARGE && self->is_stranger) {
        status = 401;
        ask_for_key(self->server->options, &err);
        exchange_log_refusal(self, &err);
    } else if (status == HTTP_ENTITYTOOLARGE) {
        error_set(&err, CODE_OUT_OF_RANGE, "the body is larger than the limit of %zu MiB",
                  MAX_BODY_BYTES / MIB);
    } else {
        error_set(&err, CODE_INVALID_ARGUMENT,
                  "the request is not HTTP that this server reads, or has over %d bytes of headers",
                  MAX_HEADER_BYTES);
    }
    socket_turn_away(self->server->loop, self->descriptor, status, err.message);
}

static void turn_away(Exchange *self, const char *message) {
    socket_turn_away(self->server->loop, self->descriptor, 429, message);
    bufferevent_disable(self->socket, EV_READ | EV_WRITE);
    evhttp_connection_free(self->connection);
}

static void on_too_much_input(evutil_socket_t unused, short what, void *self) {
    (void)unused, (void)what;
    turn_away(self, "too many large bodies are arriving at once");
}

static void limit_input(Exchange *self, bool is_stranger) {
    const size_t body = is_stranger ? MAX_STRANGERS_BODY_BYTES : MAX_BODY_BYTES;
    self->is_stranger = is_stranger;
    evhttp_connection_set_max_body_size(self->connection, (ev_ssize_t)body);
    bufferevent_setwatermark(self->socket, EV_READ, 0, body + (is_stranger ? body : MIB));
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context) {
    Exchange *self = context;
    if (self->is_stranger && shows_key(self->server->options, input, change->n_added))
        limit_input(self, false);
    self->arrived += change->n_added;
    self->server->arriving += change->n_added;
    if (self->request || self->arrived <= MIB || self->server->arriving <= MAX_ARRIVING_BYTES)
        return;
    event_del(self->watch);
    event_assign(self->watch, self->server->loop, -1, 0, on_too_much_input, self);
    event_active(self->watch, EV_TIMEOUT, 0);
}

static void on_close(struct evhttp_connection *connection, void *context) {
    (void)connection;
    Exchange *self = context;
    if (self->abandon)
        self->abandon(self->context);
    if (self->request && !evhttp_request_get_connection(self->request))
        evhttp_request_free(self->request); // libevent has let go of it
    struct evbuffer *output = bufferevent_get_output(self->socket);
    evbuffer_remove_cb(output, on_output, self);
    self->server->unsent -= evbuffer_get_length(output);
    evbuffer_remove_cb(bufferevent_get_input(self->socket), on_input, self);
    self->server->arriving -= self->arrived;
    exchange_reset(self);
    self->server->connections--;
    event_free(self->watch);
    free(self);
}

// Runs before anything is read from the connection.
static void adopt(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    Exchange *self = context;
    HttpServer *server = self->server;
    // libevent 2.1 tells of a connection only as the argument of its socket's callbacks.
    void *connection;
    bufferevent_getcb(self->socket, NULL, NULL, NULL, &connection);
    self->connection = connection;
    self->descriptor = bufferevent_getfd(self->socket);
    if (self->is_surplus)
        evconnlistener_enable(server->listener);
    if (bufferevent_decref(self->socket)) { // libevent has given up on it already
        server->connections--;
        event_free(self->watch);
        free(self);
        return;
    }
    VEC_RESERVE(&server->by_descriptor, (size_t)self->descriptor + 1);
    server->by_descriptor.items[self->descriptor] = self;
    evhttp_connection_set_closecb(self->connection, on_close, self);
    evbuffer_add_cb(bufferevent_get_output(self->socket), on_output, self);
    evbuffer_add_cb(bufferevent_get_input(self->socket), on_input, self);
    limit_input(self, server->options->needs_key);
    bufferevent_set_max_single_write(self->socket, MIB);

    if (self->is_surplus) {
        Error err;
        error_set(&err, CODE_RESOURCE_EXHAUSTED,
                  "%d connections are open, which is the limit (--max-connections)",
                  server->options->max_connections);
        turn_away(self, err.message);
    }
}

static struct bufferevent *on_connection(struct event_base *loop, void *context) {
    HttpServer *server = context;
    Exchange *self = NEW(Exchange);
    *self = (Exchange){server, bufferevent_socket_new(loop, -1, 0)};
    // Those past the limit are taken one at a time, or a burst could use up all descriptors.
    self->is_surplus = ++server->connections > server->options->max_connections;
    if (self->is_surplus)
        evconnlistener_disable(server->listener);
    bufferevent_incref(self->socket);
    self->watch = evtimer_new(loop, adopt, self);
    event_active(self->watch, EV_TIMEOUT, 0);
    return self->socket;
}

static void resume_accepting(evutil_socket_t unused, short what, void *listener) {
    (void)unused, (void)what;
    evconnlistener_enable(listener);
}

// Without a pause, a process that is out of descriptors would spin.
static void on_accept_error(struct evconnlistener *listener, void *unused) {
    (void)unused;
    log_warning("cannot accept an HTTP connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &(struct timeval){1, 0});
}

HttpServer *http_new(struct event_base *loop, const HttpOptions *options, const Route *routes,
                     void *context, Error *err) {
    char *url;
    const int descriptor = socket_reserve(&options->address, &url, err);
    if (descriptor < 0)
        return NULL;
    HttpServer *server = NEW(HttpServer);
    *server = (HttpServer){loop, options,    routes,           context,
                           url,  descriptor, evhttp_new(loop), .scratch = evbuffer_new()};
    server->next_round = evtimer_new(loop, exchanges_write, server);
    evhttp_set_bevcb(server->http, on_connection, server);
    evhttp_set_gencb(server->http, exchange_begin, server);
    evhttp_set_allowed_methods(server->http, UINT16_MAX);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_timeout_tv(server->http, &patience);
    return server;
}

bool http_start(HttpServer *server, Error *err) {
    evutil_make_listen_socket_reuseable(server->descriptor); // so that the next server can bind
    server->listener = evconnlistener_new(server->loop, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC,
                                          SOMAXCONN, server->descriptor);
    if (!server->listener)
        return FAIL(err, CODE_UNAVAILABLE, "cannot listen on %s: %s", server->url, strerror(errno));
    evconnlistener_set_error_cb(server->listener, on_accept_error);
    evhttp_bind_listener(server->http, server->listener);
    return true;
}

void http_free(HttpServer *server) {
    if (!server)
        return;
    evhttp_free(server->http);
    event_free(server->next_round);
    close(server->descriptor);
    if (server->options->address.path)
        unlink(server->options->address.path);
    evbuffer_free(server->scratch);
    VEC_FREE(&server->by_descriptor);
    free(server->url);
    free(server);
}

const char *http_url(const HttpServer *server) {
    return server->url;
}

bool http_is_local(const HttpServer *server) {
    return socket_is_local(server->descriptor);
}

size_t http_unsent_bytes(const HttpServer *server) {
    return server->unsent;
}
