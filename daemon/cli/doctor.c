// rouse doctor: starts ranks as `rouse serve` would, and has them check their hosts and their sums.
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/flags.h"
#include "daemon/group/group.h"

typedef enum { STARTING, CONNECTING, SUMMING } Stage;

typedef struct {
    GroupOptions options;
    struct event_base *loop;
    Group *group;
    Stage stage;
    double started;
    int faults;
} Doctor;

static void show(Doctor *doctor, Worker__Finding__Grade grade, const char *topic, const char *host,
                 const char *text, const char *remedy) {
    const bool is_fault = grade == WORKER__FINDING__GRADE__FAULT;
    doctor->faults += is_fault;
    printf("%-5s  %-10s  %s%s%s\n",
           is_fault                                ? "FAULT"
           : grade == WORKER__FINDING__GRADE__NOTE ? "note"
                                                   : "ok",
           topic, host, *host ? ": " : "", text);
    if (*remedy)
        printf("%19sto mend: %s\n", "", remedy);
    fflush(stdout);
}

static void show_finding(Doctor *doctor, int rank, const Worker__Finding *finding) {
    const bool of_all = strcmp(finding->topic, "all-reduce") == 0;
    show(doctor, finding->grade, finding->topic,
         of_all ? "" : group_hello(doctor->group, rank)->host, finding->text, finding->remedy);
}

static const char *remedy_for(const Doctor *doctor, const Error *cause) {
    const bool by_srun = doctor->options.launcher == LAUNCHER_SRUN;
    const bool is_late = cause->code == CODE_DEADLINE_EXCEEDED;
    if (strstr(cause->message, "cannot run"))
        return by_srun ? "put Slurm's commands on PATH"
                       : "install Open MPI (openmpi-bin), or load its module";
    if (!is_late && cause->code != CODE_UNAVAILABLE && cause->code != CODE_INTERNAL &&
        cause->code != CODE_DATA_LOSS)
        return ""; // a refusal tells its own
    if (doctor->stage != STARTING)
        return "run again with NCCL_DEBUG=INFO. Between hosts, name the network that they share in "
               "NCCL_SOCKET_IFNAME and OMPI_MCA_btl_tcp_if_include, and open it in the firewall. "
               "Inside a host, NCCL_P2P_DISABLE=1 tells whether PCI ACS or the IOMMU is to blame";
    if (is_late)
        return "the hosts must reach each other on any TCP port; if they have several networks, "
               "name the shared one in --worker-endpoint, OMPI_MCA_oob_tcp_if_include and "
               "OMPI_MCA_btl_tcp_if_include";
    return by_srun ? "`srun --mpi=list` must offer pmix, or else use mpirun; every node needs "
                     "rouse-worker under the same path"
                   : "every host needs rouse-worker under the same path; outside Slurm, `ssh HOST "
                     "which orted` (or prted) must work without a question; and MPI needs a "
                     "network between them, which OMPI_MCA_btl_tcp_if_include can name";
}

static void show_failure(Doctor *doctor, const Error *cause) {
    static const char *const topics[] = {"launch", "connect", "all-reduce"};
    show(doctor, WORKER__FINDING__GRADE__FAULT, topics[doctor->stage], "", cause->message,
         remedy_for(doctor, cause));
}

static void on_failure(void *context, const Error *cause) {
    Doctor *doctor = context;
    show_failure(doctor, cause);
    group_stop(doctor->group);
}

// Whether an earlier rank of the same host has said it.
static bool is_repeat(const Group *group, int rank, const Worker__Finding *finding) {
    for (int other = 0; other < rank; other++) {
        const Worker__Loaded *loaded = group_loaded(group, other);
        if (strcmp(group_hello(group, other)->host, group_hello(group, rank)->host) == 0)
            for (size_t i = 0; i < loaded->n_findings; i++)
                if (strcmp(loaded->findings[i]->text, finding->text) == 0)
                    return true;
    }
    return false;
}

static void on_surveyed(void *context) {
    Doctor *doctor = context;
    const int ranks = doctor->options.ranks;
    char *text = xprintf("%d rank%s of build %s came in %.1f s, through %s", ranks,
                         ranks > 1 ? "s" : "", group_hello(doctor->group, 0)->build,
                         clock_seconds() - doctor->started, group_endpoint(doctor->group));
    show(doctor, WORKER__FINDING__GRADE__FINE, "launch", "", text, "");
    free(text);
    for (int rank = 0; rank < ranks; rank++) {
        const Worker__Loaded *loaded = group_loaded(doctor->group, rank);
        for (size_t i = 0; i < loaded->n_findings; i++)
            if (!is_repeat(doctor->group, rank, loaded->findings[i]))
                show_finding(doctor, rank, loaded->findings[i]);
    }
    doctor->stage = CONNECTING;
    if (doctor->faults > 0)
        group_stop(doctor->group);
    else
        group_allocate(doctor->group, 0, 0);
}

static void on_connected(void *context) {
    Doctor *doctor = context;
    Worker__Examine examine = WORKER__EXAMINE__INIT;
    doctor->stage = SUMMING;
    group_chore(doctor->group, ORDER(EXAMINE, examine, &examine), NULL);
}

static void on_examined(void *context) {
    Doctor *doctor = context;
    for (int rank = 0; rank < doctor->options.ranks; rank++) {
        const Worker__Done *done = group_done(doctor->group, rank);
        for (size_t i = 0; i < done->n_findings; i++)
            show_finding(doctor, rank, done->findings[i]);
    }
    group_stop(doctor->group);
}

static void on_stopped(void *context) {
    event_base_loopbreak(((Doctor *)context)->loop);
}

static void read_flags(GroupOptions *options, const char **device, int argc, char **argv) {
    const char *launcher = "mpirun";
    const Flag flags[] = {
        {"tensor-parallel-size", FLAG_INT, &options->ranks, "N", "ranks (1)", 1, 1024, "-tp"},
        {"device", FLAG_CHOICE, device, "auto|cuda|cpu", "with cuda, lacking a GPU is a fault"},
        {"launcher", FLAG_CHOICE, &launcher, "auto|mpirun|srun|none",
         "auto is mpirun, even for one rank"},
        {"hostfile", FLAG_STRING, &options->hostfile, "FILE", "the hosts for mpirun"},
        {"worker-endpoint", FLAG_STRING, &options->endpoint, "ENDPOINT", "where ranks connect"},
        {"rank-timeout", FLAG_NUMBER, &options->timeout, "SECONDS", "for each of the stages (60)",
         0.1, 1e7},
        {0},
    };
    flags_parse(&(Command){"doctor [FLAGS]",
                           "Checks the driver, CUDA, NCCL, MPI and an all-reduce on ranks that "
                           "start as a server's do, and says what to mend.",
                           flags},
                argc, argv);
    options->launcher = strcmp(launcher, "srun") == 0   ? LAUNCHER_SRUN
                        : strcmp(launcher, "none") == 0 ? LAUNCHER_NONE
                                                        : LAUNCHER_MPIRUN;
}

int command_doctor(int argc, char **argv) {
    Doctor doctor = {{.ranks = 1, .timeout = 60}, .started = clock_seconds()};
    const char *device = "auto";
    read_flags(&doctor.options, &device, argc, argv);
    signal(SIGPIPE, SIG_IGN);
    Worker__Setup setup = WORKER__SETUP__INIT;
    setup.device = (char *)device;
    setup.checkup = true;

    const GroupEvents events = {.loaded = on_surveyed,
                                .ready = on_connected,
                                .done = on_examined,
                                .failed = on_failure,
                                .stopped = on_stopped,
                                .context = &doctor};
    Error err;
    doctor.loop = event_base_new();
    doctor.group = group_new(doctor.loop, &doctor.options, events, &err);
    if (doctor.group && group_launch(doctor.group, &err)) {
        group_load(doctor.group, &setup);
        event_base_dispatch(doctor.loop);
    } else {
        show_failure(&doctor, &err);
    }
    group_free(doctor.group);
    event_base_free(doctor.loop);
    return doctor.faults > 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
