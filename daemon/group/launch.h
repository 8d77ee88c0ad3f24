// Starts the ranks as a child process: mpirun, srun, or a lone worker.
#pragma once

#include <sys/types.h>

#include "daemon/group/placement.h"

typedef struct {
    pid_t pid;
    const char *program; // for messages
    bool is_launcher;    // and not the only rank
} Child;

// The worker of this very build: beside this program once installed, and in a folder next door in
// a build tree. The tests put another in its place with ROUSE_WORKER. The caller owns the path.
char *launch_find_worker(Error *err);

// The child has a process group of its own, so a Ctrl-C reaches the coordinator alone, and it ends
// if the coordinator dies. Ranks on other hosts get the variables that they need by name, so no
// value is on a command line.
bool launch_ranks(Child *child, const Placement *placement, const char *coordinator, Error *err);
