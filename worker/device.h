// Chooses and opens this rank's device, with the channel to the other ranks.
#pragma once

#include "proto/worker.pb-c.h"
#include "worker/collective/channel.h"
#include "worker/cores.h"

typedef struct {
    Backend *backend;
    Channel *channel;
    bool is_gpu;
    char name[24];   // "cpu" or "cuda:0"
    int sharers;     // ranks that draw on this device's memory, this one included
    CoreShare share; // of the host's cores
} Device;

// Every rank must call this. After a failure too, `device` is fit to be closed.
bool device_open(Device *device, const World *world, const Worker__Setup *setup, Error *err);
void device_close(Device *device);
