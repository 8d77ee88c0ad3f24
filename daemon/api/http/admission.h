// Which requests may reach a route: those with a key, where one is needed, and none that a web page
// of some other site has made a browser send.
#pragma once

#include "daemon/api/http/server.h"

bool admits(const HttpOptions *options, struct evhttp_request *request, const Route *route,
            Error *err);

// The error for a request without a good key.
void ask_for_key(const HttpOptions *options, Error *err);

// libevent shows a request only once it has read the body. This looks at the raw input instead, for
// a header with a good key that ends in the last `fresh` bytes. It only decides how much is read.
bool shows_key(const HttpOptions *options, struct evbuffer *input, size_t fresh);
