// rouse-worker: one rank. It obeys the coordinator's orders in turn, and decides nothing.
#include <getopt.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/build_id.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/wire.h"
#include "worker/checkup.h"
#include "worker/inspect.h"
#include "worker/link.h"
#include "worker/runner.h"

static const char usage[] =
    "usage: rouse-worker --coordinator ENDPOINT [--connect-timeout SECONDS] [--single]\n"
    "\n"
    "One rank of a Rouse server. `rouse serve` starts these itself, unless it is given\n"
    "--launcher none; then start them with mpirun or srun.\n"
    "\n"
    "  --coordinator ENDPOINT     the server's --worker-endpoint\n"
    "  --connect-timeout SECONDS  how long to wait for the server to be there (60)\n"
    "  --single                   be the only rank, and do not start MPI\n";

typedef enum { AWAITS_SETUP, AWAITS_ALLOCATE, AWAITS_STEP, TOLD_TO_EXIT } Phase;

typedef struct {
    World world;
    Link *link;
    Runner *runner;
    Phase phase;
    double reported; // when progress was last sent
} Worker;

static void say_hello(Worker *worker) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    Worker__Hello hello = WORKER__HELLO__INIT;
    hello.version = ROUSE_VERSION;
    hello.rank = worker->world.rank;
    hello.ranks = worker->world.ranks;
    hello.host = host;
    BuildId build = build_id_of("/proc/self/exe");
    hello.build = build.text;
    hello.pid = getpid();
    link_send(worker->link, REPORT(HELLO, hello, &hello));
}

static void report_progress(void *context, size_t done_bytes, size_t total_bytes) {
    Worker *worker = context;
    if (done_bytes < total_bytes && clock_seconds() - worker->reported < 0.05)
        return;
    worker->reported = clock_seconds();
    Worker__Progress progress = WORKER__PROGRESS__INIT;
    progress.done_bytes = done_bytes;
    progress.total_bytes = total_bytes;
    link_send(worker->link, REPORT(PROGRESS, progress, &progress));
}

static bool obey(Worker *worker, const Worker__Order *order, Error *err) {
    if (order->kind_case == WORKER__ORDER__KIND_STEP && worker->phase == AWAITS_STEP)
        return runner_launch(worker->runner, order->step, err);

    if (order->kind_case == WORKER__ORDER__KIND_SETUP && order->setup->checkup) {
        if (!checkup_run(&worker->world, order->setup, worker->link, err))
            return false;
        worker->phase = TOLD_TO_EXIT;
        return true;
    }
    if (order->kind_case == WORKER__ORDER__KIND_SETUP && worker->phase == AWAITS_SETUP) {
        Worker__Loaded loaded;
        if (!runner_load(worker->runner, &loaded, &worker->world, order->setup,
                         (Reporter){report_progress, worker}, err))
            return false;
        link_send(worker->link, REPORT(LOADED, loaded, &loaded));
        worker->phase = AWAITS_ALLOCATE;
        return true;
    }
    if (order->kind_case == WORKER__ORDER__KIND_ALLOCATE && worker->phase == AWAITS_ALLOCATE) {
        if (!runner_allocate(worker->runner, (int)order->allocate->blocks,
                             (int)order->allocate->records, err))
            return false;
        Worker__Ready ready = WORKER__READY__INIT;
        link_send(worker->link, REPORT(READY, ready, &ready));
        worker->phase = AWAITS_STEP;
        return true;
    }
    if (order->kind_case == WORKER__ORDER__KIND_PING) {
        report_progress(worker, 0, 0);
        return true;
    }
    if (order->kind_case == WORKER__ORDER__KIND_EXIT) {
        worker->phase = TOLD_TO_EXIT;
        return !*order->exit->refusal ||
               FAIL(err, CODE_FAILED_PRECONDITION, "%s", order->exit->refusal);
    }
    if (worker->phase != AWAITS_STEP || runner_steps_in_flight(worker->runner) > 0)
        return FAIL(err, CODE_INTERNAL, "order %d is unknown, or out of turn", order->kind_case);

    Worker__Done *done = runner_do_chore(worker->runner, order, link_data(worker->link));
    link_drop_data(worker->link);
    if (done->failure && done->failure->code == CODE_INTERNAL)
        return FAIL(err, CODE_INTERNAL, "%s", done->failure->message);
    link_send(worker->link, REPORT(DONE, done, done));
    return true;
}

// While the device works, the rank looks in turn for its results and for the next plan. With
// nothing in flight it sleeps on the socket.
static bool serve(Worker *worker, Error *err) {
    while (worker->phase != TOLD_TO_EXIT) {
        bool done = false;
        if (runner_steps_in_flight(worker->runner) > 0) {
            Worker__StepResult result;
            if (!runner_poll(worker->runner, &result, &done, err))
                return false;
            if (done)
                link_send(worker->link, REPORT(RESULT, result, &result));
        }
        Worker__Order *order = NULL;
        const bool idle = runner_steps_in_flight(worker->runner) == 0;
        if (runner_can_launch(worker->runner) && !link_receive(worker->link, &order, idle, err))
            return false;
        const bool ok = !order || obey(worker, order, err);
        if (!order && !done)
            sched_yield();
        wire_free(order);
        if (!ok)
            return false;
    }
    return true;
}

// Nothing is torn down after a failure, because that could wait for a rank that is gone. The rank
// stays until it is dismissed, so the coordinator hears the cause before it sees an exit.
static _Noreturn void give_up(Worker *worker, Error *err) {
    if (worker->phase == TOLD_TO_EXIT) {
        log_error("the coordinator refused this rank: %s", err->message);
        _exit(EXIT_FAILURE);
    }
    Worker__Failure failure = WORKER__FAILURE__INIT;
    failure.code = err->code;
    failure.message = err->message;
    link_send(worker->link, REPORT(FAILURE, failure, &failure));
    Worker__Order *order;
    while (link_receive(worker->link, &order, true, err) &&
           order->kind_case != WORKER__ORDER__KIND_EXIT)
        wire_free(order);
    _exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"coordinator", required_argument, NULL, 'c'},
        {"connect-timeout", required_argument, NULL, 't'},
        {"single", no_argument, NULL, 's'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    if (argc == 2 && strcmp(argv[1], "--inspect") == 0)
        return inspect_main();
    const char *endpoint = NULL;
    long connect_seconds = 60;
    bool single = false, understood = true;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        char *end = "";
        if (option == 'h')
            return fputs(usage, stdout) < 0;
        if (option == 'c')
            endpoint = optarg;
        else if (option == 't')
            connect_seconds = strtol(optarg, &end, 10);
        single |= option == 's';
        understood &= option != '?' && !*end;
    }
    if (!understood || !endpoint || optind < argc || connect_seconds < 1 ||
        connect_seconds > 86400) {
        fputs(usage, stderr);
        return 2;
    }

    open_standard_descriptors();
    // mpirun and Slurm pass this on to every rank, but it is meant for the coordinator.
    signal(SIGUSR1, SIG_IGN);
    Worker worker = {.runner = runner_new()};
    world_join(&worker.world, single);
    log_set_name("rank %d", worker.world.rank);
    Error err;
    worker.link = link_open(endpoint, (int)connect_seconds, &err);
    if (!worker.link) {
        log_error("%s", err.message);
        _exit(EXIT_FAILURE);
    }
    say_hello(&worker);
    if (!serve(&worker, &err))
        give_up(&worker, &err);

    runner_free(worker.runner);
    world_leave(&worker.world);
    link_close(worker.link);
    return EXIT_SUCCESS;
}
