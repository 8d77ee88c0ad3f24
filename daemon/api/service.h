// The server's life, from finding the model to the last rank's exit. It joins the engine to the
// group of ranks, and is what the front ends talk to.
#pragma once

#include "daemon/api/control/control.h"
#include "daemon/api/pool.h"

typedef struct {
    const ServeOptions *options;
    struct event_base *loop;
    Rouse__State state;
    bool failed;
    ServedModel model; // usable once the state has been SERVING
    Pool *pool;        // takes jobs through service_submit
    Generator generator;
    Control *control; // takes commands through service_command
    Group *group;
    EngineConfig sizes; // zeros until the ranks have loaded
    const char *http_url;
    double stop_deadline; // until when clients may go on reading their last replies

    // Called once, when the first request can be served; false stops the server.
    bool (*on_ready)(void *context, Error *err);
    void *context;

    // Private.
    Job startup;
    Error startup_fault;
    atomic_bool cancel_startup;
    Worker__Setup setup;
    struct event *drain_deadline;
    bool draining;
    struct event *relaunch;
    int failed_launches;  // in a row
    struct event *report; // of throughput
    EngineStats reported;
    double reported_at;
} Service;

// The service breaks the loop when it has stopped.
Service *service_new(struct event_base *loop, const ServeOptions *options, Error *err);
void service_start(Service *service);

// Ends the pool's last jobs, which may still reply. Then the front ends can be closed.
void service_join(Service *service);
void service_free(Service *service);

// Refuses new requests from here on. With `drain`, open ones get --shutdown-timeout to finish.
void service_stop(Service *service, bool drain);

// Fails with CODE_UNAVAILABLE while the server starts or stops.
bool service_is_serving(const Service *service, Error *err);

// Fails too while its ranks are restarted, or seem stuck.
bool service_is_healthy(const Service *service, Error *err);

// As service_is_serving, for a request that has been accepted: it may go on while the server
// drains.
bool service_is_working(const Service *service, Error *err);

// Accepts a request, by starting its job on the pool. Its `done` must ask service_is_working first,
// since a server that stops drops its jobs.
bool service_submit(Service *service, Job *job, Error *err);

// Accepts a Control command, as control_submit does.
ControlCommand *service_command(Service *service, void *request, zmq_msg_t *data, CommandSink sink,
                                Error *err);
