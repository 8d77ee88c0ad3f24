// rouse serve: puts the server together, and runs its loop.
#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "daemon/api/http/routes.h"
#include "daemon/api/methods.h"
#include "daemon/api/service.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/serve_flags.h"

typedef struct {
    ServeFlags flags;
    double started;
    struct event_base *loop;
    Service *service;
    RpcServer *rpc;
    HttpServer *http;
} Server;

// Each client takes a descriptor, and the usual soft limit is 1,024. HTTP gets three quarters of
// those that the server can spare, because ZeroMQ does not survive running out.
static void make_room_for_clients(HttpOptions *http) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    const rlim_t wanted = MAX((rlim_t)http->max_connections * 2, 1 << 16);
    limit.rlim_cur = MAX(limit.rlim_cur, MIN(limit.rlim_max, wanted));
    setrlimit(RLIMIT_NOFILE, &limit);
    const rlim_t own = 128, share = (MAX(limit.rlim_cur, own + 4) - own) / 4 * 3;
    if ((rlim_t)http->max_connections > share) {
        http->max_connections = (int)share;
        log_warning("only %d HTTP connections can be open at once; raise `ulimit -Hn` for more",
                    http->max_connections);
    }
}

// An address that stands for every interface leads another host nowhere, so this one's name does.
static json_t *published(const char *endpoint) {
    const char *start = strstr(endpoint, "://0.0.0.0:") ?: strstr(endpoint, "://[::]:");
    char host[HOST_NAME_MAX + 1] = "";
    if (!start || gethostname(host, sizeof host - 1) != 0)
        return json_string(endpoint);
    return json_sprintf("%.*s://%s%s", (int)(start - endpoint), endpoint, host,
                        strrchr(endpoint, ':'));
}

// The file appears whole, so a script can wait for it and then read it. Without `publish`, this
// only finds out whether it could.
static bool write_ready_file(const Server *server, bool publish, Error *err) {
    const char *path = server->flags.ready_file;
    if (!path)
        return true;
    json_t *content = json_pack("{so so si}", "rpc", published(rpc_endpoint(server->rpc)), "http",
                                published(http_url(server->http)), "pid", (int)getpid());
    char *draft = xprintf("%s.%d", path, (int)getpid());
    const bool ok =
        (json_dump_file(content, draft, 0) == 0 && (!publish || rename(draft, path) == 0)) ||
        FAIL(err, CODE_UNAVAILABLE, "--ready-file %s: %s", path, strerror(errno));
    unlink(draft);
    free(draft);
    json_decref(content);
    return ok;
}

static void remove_ready_file(const Server *server) {
    if (server->flags.ready_file)
        unlink(server->flags.ready_file);
}

static bool on_ready(void *context, Error *err) {
    Server *server = context;
    if (!http_start(server->http, err))
        return false;
    log_info("ready after %.1f s, serving on %s and %s", clock_seconds() - server->started,
             http_url(server->http), rpc_endpoint(server->rpc));
    return write_ready_file(server, true, err);
}

// Whoever runs several servers on a host gives each an endpoint of the kind that they use, and
// should not have to think of the other kind.
static bool may_move(bool chosen, bool other_chosen, const Error *err) {
    const bool moves = !chosen && other_chosen && err->code == CODE_ALREADY_EXISTS;
    if (moves)
        log_warning("%s; taking a free port", err->message);
    return moves;
}

// The endpoints are taken first, so that a busy port fails before anything is loaded.
static bool open_front_ends(Server *server, Error *err) {
    ServeFlags *flags = &server->flags;
    Service *service = server->service;
    const Guard *guard = &flags->rpc_guard;
    static const Method *const services[] = {inference_methods, control_methods, NULL};
    server->rpc = rpc_listen(server->loop, flags->rpc, guard, services, service, err);
    if (!server->rpc && may_move(flags->rpc_chosen, flags->http_chosen, err))
        server->rpc = rpc_listen(server->loop, "tcp://127.0.0.1:*", guard, services, service, err);
    if (!server->rpc)
        return false;
    server->http = http_new(server->loop, &flags->http, http_routes, service, err);
    if (!server->http && may_move(flags->http_chosen, flags->rpc_chosen, err)) {
        flags->http.address.port = 0;
        server->http = http_new(server->loop, &flags->http, http_routes, service, err);
    }
    if (!server->http)
        return false;
    service->http_url = http_url(server->http);
    return server_keys_check(&flags->keys, server->http, &flags->http, rpc_endpoint(server->rpc),
                             guard, err) &&
           write_ready_file(server, false, err);
}

// All but Ctrl-C let open requests finish.
static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)what;
    log_info("stopping: %s", strsignal(number));
    service_stop(context, number != SIGINT);
}

static bool is_ignored(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

// For how long clients may still read their last replies, since the ranks were gone.
static double grace_left(const Server *server, double since) {
    return MAX(server->service->stop_deadline, since + 1) - clock_seconds();
}

// Returns the seconds of grace that are left.
static double run(Server *server) {
    const int numbers[] = {SIGINT, SIGTERM, SIGUSR1, SIGHUP};
    struct event *signals[COUNT_OF(numbers)];
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        signals[i] = evsignal_new(server->loop, numbers[i], on_signal, server->service);
        if (numbers[i] != SIGHUP || !is_ignored(SIGHUP)) // as it is under nohup
            evsignal_add(signals[i], NULL);
    }
    remove_ready_file(server); // of a server that was killed
    log_info("listening on %s", rpc_endpoint(server->rpc));
    server->service->on_ready = on_ready;
    server->service->context = server;
    service_start(server->service);
    event_base_dispatch(server->loop);

    remove_ready_file(server);
    service_join(server->service);
    const double stopped = clock_seconds();
    while (http_unsent_bytes(server->http) > 0 && grace_left(server, stopped) > 0)
        event_base_loop(server->loop, EVLOOP_ONCE); // the routers' sweeps wake it each second
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        event_free(signals[i]);
    return MAX(grace_left(server, stopped), 1);
}

int command_serve(int argc, char **argv) {
    Server server = {.started = clock_seconds()};
    serve_flags_read(&server.flags, argc, argv);
    make_room_for_clients(&server.flags.http);
    signal(SIGPIPE, SIG_IGN);

    Error err;
    server.loop = event_base_new();
    if (server_keys_load(&server.flags.keys, &server.flags.http, &server.flags.rpc_guard, &err))
        server.service = service_new(server.loop, &server.flags.options, &err);
    const bool opened = server.service && open_front_ends(&server, &err);
    if (!opened)
        log_error("%s", err.message);
    const double grace = opened ? run(&server) : 0;
    const bool ok = opened && !server.service->failed;

    http_free(server.http);
    rpc_close(server.rpc,
              grace); // late, so that a client that sees it close knows the ranks are gone
    if (server.service)
        service_free(server.service);
    event_base_free(server.loop);
    serve_flags_clear(&server.flags);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
