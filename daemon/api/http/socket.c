#include "daemon/api/http/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/clock.h"
#include "daemon/api/http/errors.h"

enum { SOCKET_TYPE = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK };

static int fail_to_bind(int descriptor, const char *where, Error *err) {
    error_set(err, errno == EADDRINUSE ? CODE_ALREADY_EXISTS : CODE_UNAVAILABLE,
              "cannot listen for HTTP on %s: %s", where, strerror(errno));
    close(descriptor);
    return -1;
}

static bool is_stale_socket(const struct sockaddr_un *name) {
    struct stat file;
    const int probe = socket(AF_UNIX, SOCKET_TYPE, 0);
    const bool stale = lstat(name->sun_path, &file) == 0 && S_ISSOCK(file.st_mode) &&
                       connect(probe, (const struct sockaddr *)name, sizeof *name) != 0 &&
                       errno == ECONNREFUSED;
    close(probe);
    return stale;
}

static int reserve_path(const char *path, char **url, Error *err) {
    struct sockaddr_un name = {AF_UNIX};
    if (!*path || strlen(path) >= sizeof name.sun_path) {
        error_set(err, CODE_INVALID_ARGUMENT, "--uds must have from 1 to %zu bytes",
                  sizeof name.sun_path - 1);
        return -1;
    }
    memcpy(name.sun_path, path, strlen(path));
    if (is_stale_socket(&name))
        unlink(path);
    const int descriptor = socket(AF_UNIX, SOCKET_TYPE, 0);
    if (bind(descriptor, (struct sockaddr *)&name, sizeof name) != 0)
        return fail_to_bind(descriptor, path, err);
    *url = xprintf("unix:%s", path);
    return descriptor;
}

// Two sockets with SO_REUSEADDR may share a port until one listens. So it is set beforehand only
// if it must be, for the closed connections of an earlier server.
static bool bind_port(int descriptor, const struct addrinfo *found) {
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)); // is inherited
    if (bind(descriptor, found->ai_addr, found->ai_addrlen) == 0)
        return true;
    evutil_make_listen_socket_reuseable(descriptor);
    return bind(descriptor, found->ai_addr, found->ai_addrlen) == 0;
}

int socket_reserve(const Address *address, char **url, Error *err) {
    if (address->path)
        return reserve_path(address->path, url, err);

    // A name such as localhost stands for its IPv4 address, and nothing at all for every one.
    const char *host = *address->host ? address->host : "0.0.0.0";
    const bool six = strchr(host, ':');
    const struct addrinfo hints = {.ai_family = six ? AF_INET6 : AF_INET,
                                   .ai_socktype = SOCK_STREAM};
    char port[16], where[320];
    snprintf(port, sizeof port, "%d", address->port);
    snprintf(where, sizeof where, "%.256s, port %s", host, port);
    struct addrinfo *found;
    const int fault = getaddrinfo(host, port, &hints, &found);
    if (fault) {
        error_set(err, CODE_INVALID_ARGUMENT, "--host %s: %s", host, gai_strerror(fault));
        return -1;
    }
    int descriptor = socket(found->ai_family, SOCKET_TYPE, 0);
    if (descriptor >= 0 && bind_port(descriptor, found)) {
        getsockname(descriptor, found->ai_addr, &found->ai_addrlen);
        getnameinfo(found->ai_addr, found->ai_addrlen, NULL, 0, port, sizeof port, NI_NUMERICSERV);
        *url = xprintf("http://%s%s%s:%s", six ? "[" : "", host, six ? "]" : "", port);
    } else {
        descriptor = fail_to_bind(descriptor, where, err);
    }
    freeaddrinfo(found);
    return descriptor;
}

bool socket_is_local(int descriptor) {
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } name = {0};
    getsockname(descriptor, &name.any, &(socklen_t){sizeof name});
    if (name.any.sa_family == AF_INET)
        return ntohl(name.four.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    if (name.any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&name.six.sin6_addr);
    return name.any.sa_family == AF_UNIX;
}

enum { LINGER_SECONDS = 10, MAX_LINGERING = 64 };

// The oldest makes way for the newest, so that a flood of refusals holds few descriptors.
typedef struct {
    struct event *readable; // NULL if the place is free
    double until;
} Lingering;

static Lingering lingering[MAX_LINGERING];

static void stop_lingering(Lingering *place) {
    if (!place->readable)
        return;
    const int descriptor = event_get_fd(place->readable);
    event_free(place->readable);
    close(descriptor);
    place->readable = NULL;
}

static void discard(evutil_socket_t descriptor, short what, void *context) {
    (void)what;
    Lingering *place = context;
    char unused[1 << 16];
    if (read(descriptor, unused, sizeof unused) <= 0 || clock_seconds() > place->until)
        stop_lingering(place);
}

void socket_turn_away(struct event_base *loop, int descriptor, int status, const char *message) {
    Text body = {0};
    put_error(&body, status, message);
    dprintf(descriptor,
            "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
            "%sConnection: close\r\n\r\n%.*s",
            status, body.count, status == 401 ? "WWW-Authenticate: Bearer\r\n" : "",
            (int)body.count, body.items);
    VEC_FREE(&body);
    shutdown(descriptor, SHUT_WR);

    static size_t turn;
    Lingering *place = &lingering[turn++ % MAX_LINGERING];
    stop_lingering(place);
    const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return;
    place->readable = event_new(loop, copy, EV_READ | EV_PERSIST, discard, place);
    place->until = clock_seconds() + LINGER_SECONDS;
    event_add(place->readable, &(struct timeval){LINGER_SECONDS, 0});
}
