// Reads a list of hosts, as Open MPI, MPICH, PBS and DeepSpeed write it.
#pragma once

#include "common/alloc.h"

typedef struct {
    char name[256]; // with "user@" before it, if the file says so
    int port;       // of ssh, or 0
    int ranks;
} Host;

typedef VEC(Host) Hosts;

// Gives the hosts that get some of the `ranks`, in the file's order. The caller frees them, after
// a failure too.
bool hostfile_read(Hosts *hosts, const char *path, int ranks, Error *err);

// Gives each host at most `most` ranks, or with 0 an even share, and drops those that get none.
void hosts_share_out(Hosts *hosts, int ranks, int most);

// Without its user.
const char *host_name(const Host *host);
