// Requests and replies over libevent's HTTP server, with what that lacks: a limit on connections,
// errors in JSON, word of a client that has left, and a bound on what one leaves unread. This file
// knows no route.
#pragma once

#include <event2/buffer.h>
#include <event2/http.h>

#include "common/keys.h"
#include "daemon/api/http/socket.h"

enum { MAX_API_KEY_BYTES = 4096 };

typedef struct HttpServer HttpServer;
typedef struct Exchange Exchange; // a request and its reply

typedef struct {
    enum evhttp_cmd_type method;
    const char *path; // NULL ends a list
    // Sooner or later it ends the exchange, unless that is abandoned first.
    void (*start)(Exchange *exchange, void *context);
    bool controls; // it changes the server, so it is not for web pages
} Route;

typedef struct {
    Address address;
    int max_connections;
    bool needs_key; // on every route but /health
    Keys keys;
    bool any_host; // without a key, requests may call this host by any name
} HttpOptions;

// Takes the address, but accepts no connection until http_start. `options` is borrowed.
HttpServer *http_new(struct event_base *loop, const HttpOptions *options, const Route *routes,
                     void *context, Error *err);
bool http_start(HttpServer *server, Error *err);
void http_free(HttpServer *server); // accepts NULL

const char *http_url(const HttpServer *server);
bool http_is_local(const HttpServer *server); // on loopback, or a Unix socket
size_t http_unsent_bytes(const HttpServer *server);

// For the headers, the query and the body. Replies go through the functions below.
struct evhttp_request *exchange_request(const Exchange *self);

// `abandon` is called, and the exchange is gone, if its client leaves or stops reading. That never
// happens from within one of these functions.
void exchange_on_abandon(Exchange *self, void (*abandon)(void *context), void *context);

// Notes how large the reply has grown so far. Fails if all replies together take too much.
bool exchange_hold(Exchange *self, size_t bytes, Error *err);

// Each of these ends the exchange. A body is taken, and left empty.
void exchange_reply(Exchange *self, const char *content_type, Text *body);
void exchange_reply_json(Exchange *self, Text *body);
void exchange_fail(Exchange *self, const Error *cause); // in a stream, as its last event
void exchange_refuse(Exchange *self, int status, const char *message);

// Server-sent events. Closing the stream sends [DONE], and ends the exchange.
void exchange_open_stream(Exchange *self);
void exchange_send(Exchange *self, const Text *events);
void exchange_close_stream(Exchange *self);
