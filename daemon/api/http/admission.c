#include "daemon/api/http/admission.h"

#include <string.h>

#include "common/number.h"

static bool is_good_bearer(const HttpOptions *options, const char *value) {
    static const char scheme[] = "Bearer ";
    value += strspn(value, " \t");
    if (strncasecmp(value, scheme, strlen(scheme)) != 0)
        return false;
    const Key key = key_of_password(value + strlen(scheme), strlen(value) - strlen(scheme));
    return keys_contain(&options->keys, &key);
}

// libevent takes whole lines out of the buffer, so the start of one that was cut is still there.
bool shows_key(const HttpOptions *options, struct evbuffer *input, size_t fresh) {
    static const char name[] = "Authorization:";
    if (fresh == 0)
        return false;
    const size_t all = evbuffer_get_length(input), size = MIN(all, fresh + MAX_API_KEY_BYTES + 64);
    struct evbuffer_ptr start;
    evbuffer_ptr_set(input, &start, all - size, EVBUFFER_PTR_SET);
    char *text = xcalloc(size + 1, 1);
    evbuffer_copyout_from(input, &start, text, size);
    bool found = false;
    for (char *line = text, *end; (end = strchr(line, '\n')); line = end + 1) {
        *end = '\0';
        found |= end >= text + size - fresh && strncasecmp(line, name, strlen(name)) == 0 &&
                 is_good_bearer(options, line + strlen(name));
    }
    free(text);
    return found;
}

void ask_for_key(const HttpOptions *options, Error *err) {
    error_set(err, CODE_UNAUTHENTICATED,
              options->keys.count > 0
                  ? "this server needs its --api-key, as `Authorization: Bearer KEY`"
                  : "this server has an --rpc-key, so its HTTP routes are closed until it is "
                    "started with --api-key or --no-auth");
}

static bool has_suffix(const char *name, size_t length, const char *suffix) {
    const size_t size = strlen(suffix);
    return length >= size && strncasecmp(name + length - size, suffix, size) == 0;
}

// Whether "host:port" is an address, or has a name that no one can register. The owner of any other
// can point it at this machine, and a browser then lets their page read the replies.
static bool is_safe_host(const HttpOptions *options, const char *authority) {
    const size_t length = strcspn(authority, ":");
    const char *own = options->address.host;
    return *authority == '[' || !memchr(authority, '.', length) ||
           strspn(authority, "0123456789.") == length ||
           has_suffix(authority, length, ".localhost") ||
           has_suffix(authority, length, ".internal") ||
           (strlen(own) == length && has_suffix(authority, length, own));
}

// A page elsewhere may well be at a bare address, so an origin has to be this machine.
static bool is_local_origin(const char *origin) {
    struct evhttp_uri *uri = evhttp_uri_parse(origin);
    const char *host = uri ? evhttp_uri_get_host(uri) : NULL;
    const bool local = host && (strcmp(host, "localhost") == 0 || strcmp(host, "127.0.0.1") == 0 ||
                                strcmp(host, "[::1]") == 0);
    if (uri)
        evhttp_uri_free(uri);
    return local;
}

bool admits(const HttpOptions *options, struct evhttp_request *request, const Route *route,
            Error *err) {
    const struct evkeyvalq *headers = evhttp_request_get_input_headers(request);
    const char *bearer = evhttp_find_header(headers, "Authorization");
    const char *host = evhttp_find_header(headers, "Host");
    const char *origin = evhttp_find_header(headers, "Origin"); // on every POST from a page
    if (route->path && strcmp(route->path, "/health") == 0)
        return true;
    if (options->needs_key && !(bearer && is_good_bearer(options, bearer))) {
        ask_for_key(options, err);
        return false;
    }
    if (route->controls && origin)
        return FAIL(err, CODE_PERMISSION_DENIED, "this route takes no request from a web page");
    if (options->needs_key || options->any_host || options->address.path)
        return true;
    if (origin && !is_local_origin(origin))
        return FAIL(err, CODE_PERMISSION_DENIED,
                    "without --api-key or --no-auth, this server takes no request from a web page "
                    "of another site");
    return !host || is_safe_host(options, host) ||
           FAIL(err, CODE_PERMISSION_DENIED,
                "the Host header names another machine; behind a proxy, start this server with "
                "--api-key or --no-auth");
}
