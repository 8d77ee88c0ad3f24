// Decides on which hosts the ranks run, and at which address they reach the coordinator.
#pragma once

#include <netinet/in.h>

#include "daemon/group/hostfile.h"

typedef enum {
    LAUNCHER_AUTO, // one rank on this host directly, and anything else with mpirun
    LAUNCHER_MPIRUN,
    LAUNCHER_SRUN,
    LAUNCHER_NONE, // the user starts the ranks
} Launcher;

typedef struct {
    Launcher launcher;
    int ranks;
    Hosts hosts;     // empty if nothing names them
    bool from_slurm; // they are those of an allocation, and all but the last have as many ranks
    int step_gpus;   // that a Slurm step asks for on each node, or 0
    bool is_remote;  // a rank may run on another host
    char address[INET_ADDRSTRLEN]; // this host's, as the ranks see it
    char *endpoint;                // owned; the one to listen on
} Placement;

// `hostfile` and `endpoint` are the user's, or NULL. Clear the placement after a failure too.
bool placement_choose(Placement *self, Launcher launcher, int ranks, const char *hostfile,
                      const char *endpoint, Error *err);
void placement_clear(Placement *self);

bool placement_uses_mpirun(const Placement *self);

// Notes what binding the endpoint gave, and returns what a rank connects to. The caller owns it.
char *placement_bound(Placement *self, const char *bound);
