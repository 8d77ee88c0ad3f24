#include "daemon/group/launch.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/number.h"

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

typedef VEC(const char *) Words;

#define ADD_WORDS(words, ...)                                                                      \
    VEC_APPEND(words, ((const char *[]){__VA_ARGS__}), COUNT_OF(((const char *[]){__VA_ARGS__})))

// A job on one host needs no ssh and no network, and should listen on loopback alone. A setting in
// the user's environment wins.
static void keep_mpi_local(Words *words) {
    static const char *const settings[][2] = {
#if OPEN_MPI_MAJOR < 5 // whose launcher has no such component, and needs none
        {"plm", "isolated"},
#endif
        {"pml", "ob1"},
        {"btl", "self,vader"},
        {"oob_tcp_if_include", "lo"}
    };
    const char *nodes = getenv("SLURM_JOB_NUM_NODES");
    if (nodes && strcmp(nodes, "1") != 0)
        return;
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        char variable[64];
        snprintf(variable, sizeof variable, "OMPI_MCA_%s", settings[i][0]);
        if (!getenv(variable))
            ADD_WORDS(words, "--mca", settings[i][0], settings[i][1]);
    }
}

// Runs between fork and exec in a threaded process, so it allocates nothing.
static _Noreturn void become(const Words *words, pid_t parent, int report) {
    signal(SIGTERM, SIG_DFL);
    signal(SIGPIPE, SIG_DFL);
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() == parent && dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >= 0)
        execvp(words->items[0], (char *const *)words->items);
    const int cause = errno;
    _exit(write(report, &cause, sizeof cause) < 0 ? 126 : 127);
}

static bool spawn(Child *child, const Words *words, Error *err) {
    int report[2], cause = 0; // the pipe closes on a good exec, and carries errno after a bad one
    if (pipe2(report, O_CLOEXEC) != 0)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED, "cannot make a pipe: %s", strerror(errno));
    const pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become(words, parent, report[1]);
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

bool launch_ranks(Child *child, Launcher launcher, int ranks, const char *coordinator, Error *err) {
    char *worker = launch_find_worker(err);
    if (!worker)
        return false;
    char count[16];
    snprintf(count, sizeof count, "%d", ranks);
    const bool direct = launcher == LAUNCHER_AUTO && ranks == 1;

    Words words = {0};
    if (launcher == LAUNCHER_SRUN) {
        ADD_WORDS(&words, "srun", "--mpi=pmix", "--ntasks", count, "--kill-on-bad-exit=1");
    } else if (!direct) {
        // The ranks share out the cores themselves, and the coordinator reports their faults.
        ADD_WORDS(&words, "mpirun", "-n", count, "--oversubscribe", "--bind-to", "none", "--quiet");
        if (geteuid() == 0)
            ADD_WORDS(&words, "--allow-run-as-root");
#if OPEN_MPI_MAJOR < 5 // which would wait a second before each signal that ends a failed job
        ADD_WORDS(&words, "--mca", "odls_base_sigkill_timeout", "0");
#endif
        keep_mpi_local(&words);
    }
    child->is_launcher = !direct;
    child->program = direct ? "rouse-worker" : words.items[0];
    ADD_WORDS(&words, worker, "--coordinator", coordinator, direct ? "--single" : NULL, NULL);

    const bool ok = spawn(child, &words, err);
    VEC_FREE(&words);
    free(worker);
    return ok;
}
