// Enforces a Guard on a listening ZeroMQ socket. ZeroMQ runs the handshake, and asks the gate about
// each key that was proved (its RFC 27). With no gate, CURVE would let in any key at all.
#pragma once

#include "common/keys.h"
#include "common/log.h"

typedef struct {
    void *socket; // where the questions arrive; NULL if the guard lets in anyone
    Keys allowed;
    LogQuota refusals;
} Gate;

// Before `listener` binds; it must be the only listener of its context.
bool gate_open(Gate *gate, const Guard *guard, void *context, void *listener, Error *err);
void gate_close(Gate *gate);

// Answers all questions that wait. `endpoint` is for the log.
void gate_answer(Gate *gate, const char *endpoint);

// Logs a ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL, of a peer that never got as far as the gate.
void gate_note_failure(Gate *gate, const char *endpoint, int cause);
