#include "daemon/group/allocation.h"

#include <limits.h>
#include <stdio.h>

#include "common/number.h"

#define INTERACTIVE_STEP "4294967290" // salloc's shell, at sites that put it on a node

static int number_in(const char *text) {
    return text ? (int)MIN(MAX(strtol(text, NULL, 10), 0), 1 << 16) : 0;
}

bool allocation_exists(void) {
    return getenv("SLURM_JOB_ID") && getenv("SLURM_JOB_NODELIST");
}

// Inside a step, such as `srun -N1 rouse serve`, the job's other nodes are someone else's.
static bool is_in_step(void) {
    return getenv("SLURM_STEP_NODELIST") &&
           strcmp(getenv("SLURM_STEP_ID") ?: "", INTERACTIVE_STEP) != 0;
}

bool allocation_is_later_task(void) {
    return is_in_step() && number_in(getenv("SLURM_PROCID")) > 0;
}

static bool has_only_this_node(void) {
    return getenv("SLURMD_NODENAME") &&
           number_in(getenv(is_in_step() ? "SLURM_STEP_NUM_NODES" : "SLURM_JOB_NUM_NODES")) <= 1;
}

bool allocation_nodes(Hosts *hosts, Error *err) {
    const char *here = getenv("SLURMD_NODENAME");
    Host host = {0};
    if (here) {
        snprintf(host.name, sizeof host.name, "%s", here);
        VEC_PUSH(hosts, host);
    }
    if (has_only_this_node())
        return true;
    const char *command = is_in_step() ? "scontrol show hostnames \"$SLURM_STEP_NODELIST\""
                                       : "scontrol show hostnames \"$SLURM_JOB_NODELIST\"";
    FILE *names = popen(command, "re"); // NOLINT(cert-env33-c): the command is a constant
    while (names && fscanf(names, "%255s", host.name) == 1)
        if (!here || strcmp(host.name, here) != 0)
            VEC_PUSH(hosts, host);
    return (names && pclose(names) == 0 && hosts->count > 0) ||
           FAIL(err, CODE_FAILED_PRECONDITION,
                "`scontrol show hostnames` cannot list the nodes of this Slurm job; put scontrol "
                "on PATH, or give --hostfile");
}

// `resources` is such as "gpu:a100:2(IDX:0,2),nic:1(IDX:0)".
static int count_gpus(char *resources) {
    int count = 0;
    for (char *item; (item = strsep(&resources, ",("));)
        if (strncmp(item, "gpu:", 4) == 0)
            count += number_in(strrchr(item, ':') + 1);
    return count;
}

NodeGpus allocation_gpus(void) {
    const int here = number_in(getenv("SLURM_GPUS_ON_NODE"));
    if (has_only_this_node())
        return (NodeGpus){here, here, here};
    // NOLINTNEXTLINE(cert-env33-c): the command is a constant
    FILE *details = popen("scontrol --details show job \"$SLURM_JOB_ID\" 2>/dev/null", "re");
    char *heading = xprintf("JobId=%s ", getenv("SLURM_JOB_ID")), *line = NULL;
    NodeGpus gpus = {here, INT_MAX, 0};
    bool is_ours = false; // an array's number shows all of its jobs
    for (size_t room = 0; details && getline(&line, &room, details) > 0;) {
        if (strstr(line, "JobId=") == line)
            is_ours = strstr(line, heading) == line;
        char *resources = strstr(line, " GRES=");
        if (is_ours && resources && strstr(line, " CPU_IDs=")) {
            const int count = count_gpus(resources + strlen(" GRES="));
            gpus.fewest = MIN(gpus.fewest, count);
            gpus.most = MAX(gpus.most, count);
        }
    }
    if (details)
        pclose(details);
    free(heading);
    free(line);
    return gpus.most > 0 ? gpus : (NodeGpus){here, here, here};
}

void allocation_forget_request(void) {
    static const char *const names[] = {
        "SLURM_GPUS",          "SLURM_GPUS_PER_NODE",  "SLURM_GPUS_PER_SOCKET",
        "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES",
        "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND",       "SLURM_TRES_BIND"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        unsetenv(names[i]);
}
