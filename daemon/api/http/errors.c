#include "daemon/api/http/errors.h"

#include "common/number.h"
#include "daemon/api/json_out.h"

int http_status_of(Code code) {
    switch (code) {
    case CODE_INVALID_ARGUMENT:
    case CODE_OUT_OF_RANGE:
    case CODE_UNIMPLEMENTED:
        return 400;
    case CODE_UNAUTHENTICATED:
        return 401;
    case CODE_PERMISSION_DENIED:
        return 403;
    case CODE_NOT_FOUND:
        return 404;
    case CODE_RESOURCE_EXHAUSTED:
        return 429;
    case CODE_FAILED_PRECONDITION:
    case CODE_UNAVAILABLE:
        return 503;
    default:
        return 500;
    }
}

int http_control_status_of(Code code) {
    switch (code) {
    case CODE_NOT_FOUND:
    case CODE_DATA_LOSS:
        return 400;
    case CODE_FAILED_PRECONDITION:
    case CODE_ABORTED:
        return 409;
    case CODE_RESOURCE_EXHAUSTED:
        return 503;
    case CODE_DEADLINE_EXCEEDED:
        return 504;
    default:
        return http_status_of(code);
    }
}

static const char *type_of(int status) {
    switch (status) {
    case 401:
        return "AuthenticationError";
    case 403:
        return "PermissionDeniedError";
    case 404:
        return "NotFoundError";
    case 409:
        return "ConflictError";
    case 429:
        return "RateLimitError";
    case 501:
        return "NotImplementedError";
    case 503:
        return "ServiceUnavailableError";
    default:
        return status < 500 ? "BadRequestError" : "InternalServerError";
    }
}

static Span field_named_by(const char *message) {
    static const char *const sequels[] = {" is ", " has ", " must ", ":", "[", "."};
    const size_t length = strspn(message, "abcdefghijklmnopqrstuvwxyz_");
    for (size_t i = 0; i < COUNT_OF(sequels); i++)
        if (span_starts_with(span_of(message + length), span_of(sequels[i])))
            return (Span){message, length};
    return span_of("");
}

void put_error(Text *out, int status, const char *message) {
    const Span field = field_named_by(message);
    put_open(out, '{');
    PUT_FIELD(out, "error", open, '{');
    PUT_FIELD(out, "message", string, span_of(message));
    PUT_FIELD(out, "type", string, span_of(type_of(status)));
    if (status < 500 && field.size > 0)
        PUT_FIELD(out, "param", string, field);
    else
        PUT_FIELD(out, "param", json, "null");
    PUT_FIELD(out, "code", int, status);
    VEC_APPEND(out, "}}", 2);
}
