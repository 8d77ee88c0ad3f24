// What server.c, which keeps the connections, shares with exchange.c, which answers on them.
#pragma once

#include <event2/bufferevent.h>

#include "common/log.h"
#include "daemon/api/http/server.h"

// For a connection that neither sends a request nor reads its reply.
static const struct timeval patience = {600, 0};

struct HttpServer {
    struct event_base *loop;
    const HttpOptions *options;
    const Route *routes;
    void *context;
    char *url;
    int descriptor;
    struct evhttp *http;
    struct evconnlistener *listener;

    struct evbuffer *scratch;
    LogQuota refusals;
    int connections;
    size_t arriving, held, unsent; // bytes, of all connections
    VEC(Exchange *) by_descriptor;

    Exchange *waiting; // a list of the streams that have events for the next round of writes
    int waiting_count;
    int round_size, round_left; // streams
    struct event *next_round;
    double next_round_at;
};

// A connection has one exchange at a time, so this lives as long as the connection does.
struct Exchange {
    HttpServer *server;
    struct bufferevent *socket;
    struct evhttp_connection *connection;
    int descriptor;
    bool is_surplus;
    bool is_stranger;    // it needs a key, and has shown none yet
    struct event *watch; // for the client's leaving, while it waits for us

    struct evhttp_request *request; // NULL between exchanges
    size_t arrived, held;           // its shares of the server's
    bool streaming, chunked, has_sent, overflowed;
    Text events;           // that wait for the next round
    Exchange *prev, *next; // in the server's list, if there are any
    void (*abandon)(void *context);
    void *context;
};

// libevent's callback for a request that has arrived whole.
void exchange_begin(struct evhttp_request *request, void *context);

// Forgets the exchange, whether it has ended or its connection has closed.
void exchange_reset(Exchange *self);

void exchange_log_refusal(Exchange *self, const Error *cause);

// The callback of `next_round`.
void exchanges_write(evutil_socket_t unused, short what, void *context);
