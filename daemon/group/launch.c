#include "daemon/group/launch.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/number.h"
#include "daemon/group/allocation.h"

char *launch_find_worker(Error *err) {
    const char *chosen = getenv("ROUSE_WORKER");
    if (chosen)
        return xstrdup(chosen);
    char *self = realpath("/proc/self/exe", NULL), *found = NULL;
    const char *folder = dirname(self);
    const char *places[] = {"rouse-worker", "../worker/rouse-worker"};
    for (size_t i = 0; !found && i < COUNT_OF(places); i++) {
        char *path = xprintf("%s/%s", folder, places[i]);
        found = realpath(path, NULL);
        free(path);
    }
    if (!found)
        error_set(err, CODE_NOT_FOUND, "rouse-worker is not beside rouse, in %s", folder);
    free(self);
    return found;
}

typedef VEC(char *) Words; // owned

static void add_words(Words *words, const char *const *more, size_t count) {
    for (size_t i = 0; i < count; i++)
        VEC_PUSH(words, xstrdup(more[i]));
}

#define ADD_WORDS(words, ...)                                                                      \
    add_words(words, (const char *[]){__VA_ARGS__}, COUNT_OF(((const char *[]){__VA_ARGS__})))

// A setting in the user's environment wins.
static void prefer(Words *words, const char *setting, const char *value) {
    char variable[64];
    snprintf(variable, sizeof variable, "OMPI_MCA_%s", setting);
    if (!getenv(variable))
        ADD_WORDS(words, "--mca", setting, value);
}

// A job on one host needs no ssh, no network and none of Slurm's other nodes, and should listen on
// loopback alone. The coordinator reports its faults, where only mpirun would know another host's.
static void keep_mpi_local(Words *words) {
    ADD_WORDS(words, "--quiet");
    if (OPEN_MPI_MAJOR < 5) // the later launcher has no such component, and needs none
        prefer(words, "plm", "isolated");
    if (getenv("SLURM_JOB_ID"))
        prefer(words, "ras", "^slurm");
    prefer(words, "pml", "ob1");
    prefer(words, "btl", "self,vader");
    prefer(words, "oob_tcp_if_include", "lo");
}

static void forward_variables(Words *words) {
    static const char *const starts[] = {"ROUSE_JOB_SECRET=",
                                         "ROUSE_CPU_",
                                         "ROUSE_CUDA_",
                                         "ROUSE_POISON_",
                                         "ROUSE_SHARE_",
                                         "NCCL_",
                                         "CUDA_",
                                         "UCX_",
                                         "FI_",
                                         "OMP_",
                                         "LD_LIBRARY_PATH="};
    for (char **variable = environ; *variable; variable++) {
        bool wanted = false;
        for (size_t i = 0; i < COUNT_OF(starts); i++)
            wanted |= strncmp(*variable, starts[i], strlen(starts[i])) == 0;
        char *name = xprintf("%.*s", (int)strcspn(*variable, "="), *variable);
        // Slurm gives each node its own choice of GPUs.
        if (wanted && !(getenv("SLURM_JOB_ID") && strcmp(name, "CUDA_VISIBLE_DEVICES") == 0))
            ADD_WORDS(words, "-x", name);
        free(name);
    }
}

// In an allocation mpirun takes Slurm's count of tasks for a host's slots, whatever a file says.
// It does follow a file that has a line for each rank.
static bool is_listed_by_rank(const Placement *placement) {
    return allocation_exists() && !placement->from_slurm;
}

static bool write_slots(int file, const Host *host) {
    return dprintf(file, "%s slots=%d", host->name, host->ranks) > 0 &&
           (host->port ? dprintf(file, " port=%d\n", host->port) : dprintf(file, "\n")) > 0;
}

static bool write_ranks(int file, const Host *host) {
    bool ok = true;
    for (int i = 0; ok && i < host->ranks; i++)
        ok = dprintf(file, "%s\n", host_name(host)) > 0;
    return ok;
}

// mpirun gets a clean copy of the hosts, which lives for as long as the descriptor.
static bool write_hostfile(int *file, const Placement *placement, Error *err) {
    *file = memfd_create("hostfile", MFD_CLOEXEC);
    bool ok = *file >= 0;
    const Hosts *hosts = &placement->hosts;
    for (const Host *host = hosts->items; ok && host < hosts->items + hosts->count; host++)
        ok = is_listed_by_rank(placement) ? write_ranks(*file, host) : write_slots(*file, host);
    return ok || FAIL(err, CODE_RESOURCE_EXHAUSTED, "cannot list the hosts: %s", strerror(errno));
}

// mpirun starts its daemons as a step.
static void spread_over_allocation(Words *words, const Placement *placement) {
    ADD_WORDS(words, "--map-by");
    VEC_PUSH(words, is_listed_by_rank(placement)
                        ? xstrdup("seq")
                        : xprintf("ppr:%d:node", placement->hosts.items[0].ranks));
    char flags[64] = "--overlap --export=ALL";
    if (placement->step_gpus > 0)
        snprintf(flags + strlen(flags), 32, " --gres=gpu:%d", placement->step_gpus);
    prefer(words, "plm_slurm_args", flags);
}

static void spread_mpi(Words *words, const Placement *placement, int hostfile) {
    ADD_WORDS(words, "--hostfile");
    VEC_PUSH(words, xprintf("/proc/self/fd/%d", hostfile));
    if (allocation_exists())
        spread_over_allocation(words, placement);
    // mpirun and its daemons notice a host that has vanished in 8 s, where they would take minutes.
    prefer(words, "oob_tcp_keepalive_time", "2");
    prefer(words, "oob_tcp_keepalive_intvl", "1");
    prefer(words, "oob_tcp_keepalive_probes", "6");
    forward_variables(words);
}

static void add_mpirun(Words *words, const Placement *placement, int hostfile) {
    // The ranks share out the cores themselves.
    ADD_WORDS(words, "mpirun", "--oversubscribe", "--bind-to", "none", "-n");
    VEC_PUSH(words, xprintf("%d", placement->ranks));
    if (geteuid() == 0)
        ADD_WORDS(words, "--allow-run-as-root");
    if (OPEN_MPI_MAJOR < 5) // which would wait a second before each signal that ends a failed job
        prefer(words, "odls_base_sigkill_timeout", "0");
    if (placement->is_remote)
        spread_mpi(words, placement, hostfile);
    else
        keep_mpi_local(words);
}

// The step shares its nodes: with the step that the coordinator may run in, with the user's
// others, and with the last launch, whose ranks Slurm may still be clearing away.
static void add_srun(Words *words, const Placement *placement) {
    ADD_WORDS(words, "srun", "--kill-on-bad-exit=1", "--export=ALL", "--cpu-bind=none");
    if (strcmp(getenv("SLURM_MPI_TYPE") ?: "none", "none") == 0) // as salloc's shell has it
        ADD_WORDS(words, "--mpi=pmix");
    VEC_PUSH(words, xprintf("--ntasks=%d", placement->ranks));
    if (!placement->from_slurm)
        return;
    const Hosts *hosts = &placement->hosts;
    ADD_WORDS(words, "--overlap", "--overcommit", "--distribution=block");
    ADD_WORDS(words, "--mem=0"); // all of the job's, which may have fewer cores than ranks
    if (placement->step_gpus > 0)
        VEC_PUSH(words, xprintf("--gres=gpu:%d", placement->step_gpus));
    VEC_PUSH(words, xprintf("--nodes=%zu", hosts->count));
    VEC_PUSH(words, xprintf("--ntasks-per-node=%d", hosts->items[0].ranks));
    char *list = xprintf("--nodelist=%s", hosts->items[0].name);
    for (size_t i = 1; i < hosts->count; i++) {
        char *longer = xprintf("%s,%s", list, hosts->items[i].name);
        free(list);
        list = longer;
    }
    VEC_PUSH(words, list);
}

// Runs between fork and exec in a threaded process, so it allocates nothing.
static _Noreturn void become(const Child *child, const Words *words, int hostfile, pid_t parent,
                             int report) {
    signal(SIGTERM, SIG_DFL);
    signal(SIGPIPE, SIG_DFL);
    setpgid(0, 0);
    // Without a terminal, an ssh that wants a password fails, where it would wait unseen.
    const int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (terminal >= 0)
        ioctl(terminal, TIOCNOTTY);
    // A launcher has ranks and files to clear away. A lone rank has none, and may be frozen.
    prctl(PR_SET_PDEATHSIG, child->is_launcher ? SIGTERM : SIGKILL);
    if (hostfile >= 0)
        fcntl(hostfile, F_SETFD, 0);
    if (getppid() == parent && dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >= 0)
        execvp(words->items[0], words->items);
    const int cause = errno;
    _exit(write(report, &cause, sizeof cause) < 0 ? 126 : 127);
}

static bool spawn(Child *child, const Words *words, int hostfile, Error *err) {
    int report[2], cause = 0; // the pipe closes on a good exec, and carries errno after a bad one
    if (pipe2(report, O_CLOEXEC) != 0)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED, "cannot make a pipe: %s", strerror(errno));
    const pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become(child, words, hostfile, parent, report[1]);
    if (pid < 0)
        cause = errno;
    close(report[1]);
    if (pid > 0 && read(report[0], &cause, sizeof cause) > 0)
        waitpid(pid, NULL, 0);
    close(report[0]);
    if (cause != 0)
        return FAIL(err, CODE_FAILED_PRECONDITION, "cannot run %s: %s", words->items[0],
                    strerror(cause));
    child->pid = pid;
    return true;
}

bool launch_ranks(Child *child, const Placement *placement, const char *coordinator, Error *err) {
    char *worker = launch_find_worker(err);
    if (!worker)
        return false;
    const bool by_srun = placement->launcher == LAUNCHER_SRUN;
    child->is_launcher = by_srun || placement_uses_mpirun(placement);
    child->program = by_srun ? "srun" : child->is_launcher ? "mpirun" : "rouse-worker";

    int hostfile = -1;
    bool ok = by_srun || !placement->is_remote || write_hostfile(&hostfile, placement, err);
    Words words = {0};
    if (by_srun)
        add_srun(&words, placement);
    else if (child->is_launcher)
        add_mpirun(&words, placement, hostfile);
    ADD_WORDS(&words, worker, "--coordinator", coordinator);
    if (!child->is_launcher)
        ADD_WORDS(&words, "--single");
    VEC_PUSH(&words, NULL);
    ok = ok && spawn(child, &words, hostfile, err);

    if (hostfile >= 0)
        close(hostfile);
    for (size_t i = 0; i < words.count; i++)
        free(words.items[i]);
    VEC_FREE(&words);
    free(worker);
    return ok;
}
