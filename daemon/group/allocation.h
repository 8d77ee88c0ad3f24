// The Slurm job that this process is in: its nodes, and their GPUs.
#pragma once

#include "daemon/group/hostfile.h"

// GPUs on a node. Each is 0 if Slurm does not tell.
typedef struct {
    int here;         // that this process has
    int fewest, most; // that the job has, over its nodes
} NodeGpus;

bool allocation_exists(void);

// This host comes first, if it is one of them.
bool allocation_nodes(Hosts *hosts, Error *err);

// Whether srun started several tasks, and this is not the first.
bool allocation_is_later_task(void);

NodeGpus allocation_gpus(void);

// Removes the variables from which srun would take the job's request for GPUs as a step's own.
void allocation_forget_request(void);
