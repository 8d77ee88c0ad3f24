// A rank's connection to its coordinator. When the connection breaks, or is never made, a thread
// ends the process at once: the main thread may be stuck in a collective that will never complete,
// and an orphan would keep its GPU.
#pragma once

#include "common/status.h"
#include "proto/worker.pb-c.h"

typedef struct Link Link;

Link *link_open(const char *endpoint, int connect_seconds, Error *err);
void link_close(Link *link);

// A report for the length of a block: REPORT(READY, ready, &ready).
#define REPORT(kind, field, value)                                                                 \
    (&(Worker__Report){PROTOBUF_C_MESSAGE_INIT(&worker__report__descriptor),                       \
                       WORKER__REPORT__KIND_##kind,                                                \
                       {.field = (value)}})

// Never blocks.
void link_send(Link *link, const Worker__Report *report);

// Sets *order to the next one, which the caller frees with wire_free; or to NULL if there is none
// and `wait` is false.
bool link_receive(Link *link, Worker__Order **order, bool wait, Error *err);

// The bytes that came with the last order. They may be many, so drop them when they have been read.
ProtobufCBinaryData link_data(Link *link);
void link_drop_data(Link *link);
