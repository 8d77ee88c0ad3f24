#include "daemon/group/group.h"

#include <assert.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/number.h"
#include "common/progress.h"
#include "common/router.h"
#include "daemon/group/roll.h"

// A group runs steps, or else does one chore.
typedef enum { JOINING, LOADING, ALLOCATING, RUNNING, AT_CHORE, FAILED, STOPPING, STOPPED } Phase;

enum { PINGS_IN_A_TIMEOUT = 4 };

typedef struct {
    int index;
    Worker__Report *hello, *loaded; // these outlive a launch
    Peer *peer;                     // NULL before its hello, and once it is gone
    Worker__Report *done;
    size_t done_bytes, total_bytes;
    bool has_joined, has_loaded, ready;
    int pings;             // that it has not answered
    uint64_t acknowledged; // the last step
    uint64_t checksums[GROUP_MAX_STEPS];
} Rank;

struct Group {
    GroupOptions options;
    GroupEvents events;
    struct event_base *loop;
    Router *router; // NULL from when the group is abandoned until it is launched again
    char *endpoint; // owned; the router's last
    Placement placement;
    BuildId build; // that every rank must have, also after a restart
    Phase phase;
    Rank *ranks;
    Child child; // pid 0 when there is none
    int signals_sent;
    const Worker__Setup *setup;
    Progress progress;
    uint64_t sent, completed;                 // steps
    Worker__Report *results[GROUP_MAX_STEPS]; // rank 0's, until the others have answered too
    struct event *silence, *child_exit, *escalate, *ping, *hang_up;
    double silence_due;
    bool lost_a_rank, orderly; // the second: it was stopped with nothing wrong
    bool was_killed;
};

static void fail(Group *group, const Error *cause) {
    if (group->phase >= FAILED)
        return;
    group->phase = FAILED;
    group->events.failed(group->events.context, cause);
}

static void fail_rank(Group *group, const Rank *rank, Error *cause) {
    error_prefix(cause, "rank %d (pid %u on %s)", rank->index, rank->hello->hello->pid,
                 rank->hello->hello->host);
    fail(group, cause);
}

static bool owes_answer(const Group *group, const Rank *rank) {
    switch (group->phase) {
    case JOINING:
        return !rank->has_joined;
    case LOADING:
        return !rank->has_loaded;
    case ALLOCATING:
        return !rank->ready;
    case RUNNING:
        return rank->acknowledged == group->completed && group->completed < group->sent;
    case AT_CHORE:
        return !rank->done;
    default:
        return false;
    }
}

static const Rank *first_debtor(const Group *group) {
    for (int i = 0; i < group->options.ranks; i++)
        if (owes_answer(group, &group->ranks[i]))
            return &group->ranks[i];
    return NULL;
}

// MPI, CUDA and NCCL take far longer to start than a step does, and say nothing meanwhile.
static bool is_start_timed(const Group *group) {
    return group->phase < RUNNING && group->options.start_timeout >= group->options.timeout;
}

static double silence_allowed(const Group *group) {
    return is_start_timed(group) ? group->options.start_timeout : group->options.timeout;
}

// Ranks that the user starts may take as long as they like to come, the first time.
static void restart_silence(Group *group) {
    if (first_debtor(group) &&
        (group->phase != JOINING || group->child.pid || group->ranks[0].loaded)) {
        const struct timeval timeout = timeval_of(silence_allowed(group));
        evtimer_add(group->silence, &timeout);
        group->silence_due = clock_seconds() + silence_allowed(group);
    } else {
        evtimer_del(group->silence);
    }
}

static void on_silence(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    static const char *const tasks[] = {"started", "loaded", "mapped its cache", "finished a step",
                                        "carried out a command"};
    Group *group = context;
    // If the coordinator was stopped too, as in a suspended job, the ranks have had no time yet.
    // The timer is then late; or early, if it was set by the loop's clock of before the pause.
    const double late = clock_seconds() - group->silence_due;
    if (!first_debtor(group) || late > 1 || late < -0.05) {
        restart_silence(group);
        return;
    }
    // One stuck rank holds up all that share a sum with it, so any of these may be the cause.
    char debtors[256] = "";
    int count = 0;
    for (int i = 0; i < group->options.ranks; i++) {
        const size_t used = strlen(debtors);
        if (owes_answer(group, &group->ranks[i]))
            snprintf(debtors + used, sizeof debtors - used, "%s%d", count++ ? ", " : "", i);
    }
    Error cause;
    error_set(&cause, CODE_DEADLINE_EXCEEDED,
              "%s %s %s not %s, and no rank has answered for %g s (--%s-timeout)",
              count > 1 ? "ranks" : "rank", debtors, count > 1 ? "have" : "has",
              tasks[group->phase], silence_allowed(group),
              is_start_timed(group) ? "start" : "rank");
    fail(group, &cause);
}

static void broadcast(Group *group, const Worker__Order *order) {
    for (int i = 0; i < group->options.ranks; i++)
        if (group->ranks[i].peer)
            router_send(group->router, group->ranks[i].peer, &order->base, NULL);
}

// Idle ranks owe nothing, so a frozen one would go unnoticed until the next request. Pings are
// counted and not timed, so a suspended job loses no more than one.
static void on_ping(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Group *group = context;
    if (group->phase != RUNNING || first_debtor(group))
        return;
    for (Rank *rank = group->ranks; rank < group->ranks + group->options.ranks; rank++) {
        if (rank->pings++ < PINGS_IN_A_TIMEOUT)
            continue;
        Error cause;
        error_set(&cause, CODE_DEADLINE_EXCEEDED, "it has not answered for %g s (--rank-timeout)",
                  group->options.timeout);
        fail_rank(group, rank, &cause);
        return;
    }
    Worker__Ping ping = WORKER__PING__INIT;
    broadcast(group, ORDER(PING, ping, &ping));
}

bool group_is_responsive(const Group *group, Error *err) {
    const double half = group->options.timeout / 2;
    const Rank *late = group->silence_due - clock_seconds() < half ? first_debtor(group) : NULL;
    for (int i = 0; !late && i < group->options.ranks; i++)
        late = group->ranks[i].pings > PINGS_IN_A_TIMEOUT / 2 ? &group->ranks[i] : NULL;
    return !late ||
           FAIL(err, CODE_UNAVAILABLE, "rank %d has not answered for over %g s", late->index, half);
}

static void dismiss(Group *group, Peer *peer, const char *refusal) {
    Worker__Exit exit = WORKER__EXIT__INIT;
    exit.refusal = (char *)refusal;
    router_send(group->router, peer, &ORDER(EXIT, exit, &exit)->base, NULL);
}

static void load_if_all_here(Group *group) {
    if (group->phase == JOINING && group->setup && !first_debtor(group)) {
        group->phase = LOADING;
        group->progress = progress_start("loading weights", 0, 0);
        broadcast(group, ORDER(SETUP, setup, (Worker__Setup *)group->setup));
    }
    restart_silence(group);
}

static bool may_join(Group *group, const Worker__Hello *hello, Error *err) {
    if (!roll_check_hello(hello, group->options.ranks, &group->build, err))
        return false;
    if (group->ranks[hello->rank].has_joined)
        return FAIL(err, CODE_ALREADY_EXISTS, "the group has a rank %u already", hello->rank);
    return true;
}

// Takes the report if the rank may join.
static void on_hello(Group *group, Peer *peer, Worker__Report **report) {
    const Worker__Hello *hello = (*report)->hello;
    Error err;
    if (!may_join(group, hello, &err)) {
        dismiss(group, peer, err.message);
        error_prefix(&err, "refused rank %u (pid %u on %.64s)", hello->rank, hello->pid,
                     hello->host);
        if (group->phase == JOINING && first_debtor(group))
            fail(group, &err); // the job that it belongs to is the one we wait for
        else
            log_warning("%s", err.message);
        return;
    }
    Rank *rank = &group->ranks[hello->rank];
    rank->peer = peer;
    rank->has_joined = true;
    wire_free(rank->hello);
    rank->hello = *report;
    *report = NULL;
    peer_set_data(peer, rank);
    if (group->phase >= FAILED)
        dismiss(group, peer, "");
    load_if_all_here(group);
}

static void on_progress(Group *group, Rank *rank, const Worker__Progress *progress) {
    rank->done_bytes = progress->done_bytes;
    rank->total_bytes = progress->total_bytes;
    size_t done = 0, total = 0;
    for (int i = 0; i < group->options.ranks; i++) {
        done += group->ranks[i].done_bytes;
        total += group->ranks[i].total_bytes ? group->ranks[i].total_bytes : rank->total_bytes;
    }
    progress_update(&group->progress, done, total);
}

static bool complete_steps(Group *group, Error *err) {
    while (group->phase == RUNNING && group->completed < group->sent && !first_debtor(group)) {
        const uint64_t id = ++group->completed, place = id % GROUP_MAX_STEPS;
        for (int i = 1; i < group->options.ranks; i++)
            if (group->ranks[i].checksums[place] != group->ranks[0].checksums[place])
                return FAIL(err, CODE_DATA_LOSS,
                            "ranks 0 and %d sampled different tokens in step %" PRIu64, i, id);
        Worker__Report *report = group->results[place];
        group->results[place] = NULL;
        group->events.result(group->events.context, report->result);
        wire_free(report);
    }
    return true;
}

// Takes the report if it is to be kept.
static bool on_report(Group *group, Rank *rank, Worker__Report **owned, Error *err) {
    Worker__Report *report = *owned;
    const Worker__Report__KindCase kind = report->kind_case;
    rank->pings = 0;
    if (kind == WORKER__REPORT__KIND_RESULT && group->phase == RUNNING &&
        report->result->id == rank->acknowledged + 1 && report->result->id <= group->sent) {
        const uint64_t place = ++rank->acknowledged % GROUP_MAX_STEPS;
        rank->checksums[place] = report->result->checksum;
        if (rank->index == 0) {
            group->results[place] = report;
            *owned = NULL;
        }
        if (!complete_steps(group, err))
            fail(group, err);
    } else if (kind == WORKER__REPORT__KIND_PROGRESS) { // in a chore, only a sign of life
        if (group->phase == LOADING)
            on_progress(group, rank, report->progress);
    } else if (kind == WORKER__REPORT__KIND_LOADED && group->phase == LOADING &&
               !rank->has_loaded) {
        rank->has_loaded = true;
        wire_free(rank->loaded);
        rank->loaded = report;
        *owned = NULL;
        if (!first_debtor(group)) {
            if (!group->setup->checkup)
                progress_finish(&group->progress);
            group->events.loaded(group->events.context);
        }
    } else if (kind == WORKER__REPORT__KIND_READY && group->phase == ALLOCATING) {
        rank->ready = true;
        if (!first_debtor(group)) {
            group->phase = RUNNING;
            group->events.ready(group->events.context);
        }
    } else if (kind == WORKER__REPORT__KIND_DONE && group->phase == AT_CHORE && !rank->done) {
        rank->done = report;
        *owned = NULL;
        if (!first_debtor(group)) {
            group->phase = RUNNING;
            group->events.done(group->events.context);
        }
    } else if (kind == WORKER__REPORT__KIND_FAILURE) {
        return FAIL(err, (Code)report->failure->code, "%s", report->failure->message);
    } else {
        return FAIL(err, CODE_INTERNAL, "report %d is unknown, or out of turn", kind);
    }
    restart_silence(group);
    return true;
}

static void on_message(void *context, Peer *peer, zmq_msg_t *frames, int count) {
    (void)count;
    Group *group = context;
    Rank *rank = peer_data(peer);
    Error err;
    Worker__Report *report =
        wire_unpack(&worker__report__descriptor, zmq_msg_data(frames), zmq_msg_size(frames), &err);
    if (rank && (!report || !on_report(group, rank, &report, &err)))
        fail_rank(group, rank, &err);
    else if (!rank && report && report->kind_case == WORKER__REPORT__KIND_HELLO)
        on_hello(group, peer, &report);
    else if (!rank)
        log_warning("ignored a message to the ranks' endpoint that came from no rank");
    wire_free(report);
}

static void finish_stopping(Group *group) {
    group->phase = STOPPED;
    evtimer_del(group->escalate);
    group->events.stopped(group->events.context);
}

static void stop_if_all_gone(Group *group) {
    bool left = group->child.pid != 0;
    for (int i = 0; i < group->options.ranks; i++)
        left |= group->ranks[i].peer != NULL;
    if (group->phase == STOPPING && !left && !evtimer_pending(group->hang_up, NULL))
        finish_stopping(group);
}

static void on_gone(void *context, Peer *peer) {
    Group *group = context;
    Rank *rank = peer_data(peer);
    rank->peer = NULL;
    group->lost_a_rank = true;
    Error cause;
    error_set(&cause, CODE_UNAVAILABLE, "it has died, or its connection broke");
    fail_rank(group, rank, &cause);
    stop_if_all_gone(group);
}

static void on_child_exit(evutil_socket_t signal_number, short what, void *context) {
    (void)signal_number, (void)what;
    Group *group = context;
    int status;
    if (!group->child.pid || waitpid(group->child.pid, &status, WNOHANG) <= 0)
        return;
    Error cause;
    const char *who = group->options.ranks == 1 ? "rank 0" : "the ranks";
    if (WIFSIGNALED(status))
        error_set(&cause, CODE_UNAVAILABLE, "lost %s: %s was ended by signal %d (%s)", who,
                  group->child.program, WTERMSIG(status), strsignal(WTERMSIG(status)));
    else
        error_set(&cause, CODE_UNAVAILABLE, "lost %s: %s ended with status %d", who,
                  group->child.program, WEXITSTATUS(status));
    group->child.pid = 0;
    group->was_killed = group->child.is_launcher && group->signals_sent == 0 &&
                        WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (group->phase == STOPPING && group->signals_sent == 0 && group->orderly && status != 0)
        log_warning("%s", cause.message);
    fail(group, &cause);
    stop_if_all_gone(group);
}

// SIGTERM, then SIGKILL; and ranks that are not ours to kill end when the socket closes.
static void on_escalate(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Group *group = context;
    if (!group->child.pid || group->signals_sent == 2) {
        group->child.pid = 0;
        finish_stopping(group);
        return;
    }
    kill(group->child.pid, group->signals_sent++ == 0 ? SIGTERM : SIGKILL);
    event_add(group->escalate, &(struct timeval){3, 0});
}

// It cannot be done from within one of the router's events.
static void on_hang_up(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    Group *group = context;
    router_close(group->router, 0);
    group->router = NULL;
    for (int i = 0; i < group->options.ranks; i++)
        group->ranks[i].peer = NULL;
    stop_if_all_gone(group);
}

// Each launch of ours has a secret of its own, so a straggler of the last one is a stranger too.
static bool listen_for_ranks(Group *group, Error *err) {
    const char *endpoint = group->placement.endpoint;
    if (group->options.launcher != LAUNCHER_NONE)
        job_renew_secret();
    Guard guard;
    if (!job_guard(&guard, endpoint, err))
        return false;
    guard.silence_ms = JOB_SILENCE_MS;
    group->router = router_bind(group->loop, endpoint, &guard, GIB,
                                (RouterEvents){on_message, on_gone, group}, err);
    VEC_FREE(&guard.allowed);
    if (!group->router)
        return false;
    free(group->endpoint);
    group->endpoint = placement_bound(&group->placement, router_endpoint(group->router));
    return true;
}

static void forget_launch(Group *group) {
    for (Rank *rank = group->ranks; rank < group->ranks + group->options.ranks; rank++) {
        wire_free(rank->done);
        *rank = (Rank){rank->index, rank->hello, rank->loaded, .acknowledged = group->sent};
    }
    for (int i = 0; i < GROUP_MAX_STEPS; i++) {
        wire_free(group->results[i]);
        group->results[i] = NULL;
    }
    group->phase = JOINING;
    group->completed = group->sent;
    group->setup = NULL;
    group->signals_sent = 0;
    group->lost_a_rank = false;
}

Group *group_new(struct event_base *loop, const GroupOptions *options, GroupEvents events,
                 Error *err) {
    Group *group = NEW(Group);
    *group = (Group){*options, events, loop, .ranks = NEW_ARRAY(Rank, options->ranks)};
    for (int i = 0; i < options->ranks; i++)
        group->ranks[i].index = i;
    group->build = roll_own_build();
    group->silence = evtimer_new(loop, on_silence, group);
    group->escalate = evtimer_new(loop, on_escalate, group);
    group->child_exit = evsignal_new(loop, SIGCHLD, on_child_exit, group);
    evsignal_add(group->child_exit, NULL);
    group->hang_up = evtimer_new(loop, on_hang_up, group);
    group->ping = event_new(loop, -1, EV_PERSIST, on_ping, group);
    const struct timeval interval = timeval_of(options->timeout / PINGS_IN_A_TIMEOUT);
    event_add(group->ping, &interval);
    if (placement_choose(&group->placement, options->launcher, options->ranks, options->hostfile,
                         options->endpoint, err) &&
        listen_for_ranks(group, err))
        return group;
    group_free(group);
    return NULL;
}

void group_free(Group *group) {
    if (!group)
        return;
    router_close(group->router, 1);
    event_free(group->silence);
    event_free(group->escalate);
    event_free(group->child_exit);
    event_free(group->hang_up);
    event_free(group->ping);
    forget_launch(group);
    for (int i = 0; i < group->options.ranks; i++) {
        wire_free(group->ranks[i].hello);
        wire_free(group->ranks[i].loaded);
    }
    placement_clear(&group->placement);
    free(group->endpoint);
    free(group->ranks);
    free(group);
}

bool group_launch(Group *group, Error *err) {
    const GroupOptions *options = &group->options;
    if (!group->router) {
        forget_launch(group);
        if (!listen_for_ranks(group, err))
            return false;
    }
    if (options->launcher == LAUNCHER_NONE) {
        log_info("waiting for the ranks: mpirun -n %d -x %s rouse-worker --coordinator %s",
                 options->ranks, JOB_SECRET_VARIABLE, group_endpoint(group));
        return true;
    }
    if (!launch_ranks(&group->child, &group->placement, group_endpoint(group), err))
        return false;
    restart_silence(group);
    return true;
}

void group_load(Group *group, const Worker__Setup *setup) {
    group->setup = setup;
    load_if_all_here(group);
}

void group_allocate(Group *group, int blocks, int records) {
    Worker__Allocate allocate = WORKER__ALLOCATE__INIT;
    allocate.blocks = blocks;
    allocate.records = records;
    group->phase = ALLOCATING;
    broadcast(group, ORDER(ALLOCATE, allocate, &allocate));
}

void group_step(Group *group, const Worker__Step *step) {
    assert(step->id == group->sent + 1 && group->sent - group->completed < GROUP_MAX_STEPS);
    broadcast(group, ORDER(STEP, step, (Worker__Step *)step));
    if (group->sent++ == group->completed)
        restart_silence(group);
}

void group_chore(Group *group, const Worker__Order *order, zmq_msg_t *data) {
    assert(group->phase == RUNNING && group->sent == group->completed);
    group->phase = AT_CHORE;
    for (Rank *rank = group->ranks; rank < group->ranks + group->options.ranks; rank++) {
        if (data)
            router_send_data(group->router, rank->peer, &order->base, data);
        else
            router_send(group->router, rank->peer, &order->base, NULL);
        wire_free(rank->done);
        rank->done = NULL;
    }
    restart_silence(group);
}

const Worker__Done *group_done(const Group *group, int rank) {
    return group->ranks[rank].done->done;
}

void group_stop(Group *group) {
    if (group->phase == STOPPED) // it was abandoned
        finish_stopping(group);
    if (group->phase >= STOPPING)
        return;
    // Ranks that are loading, or wait for a dead one, would not read the order for a long time.
    // But mpirun ends a job that has lost a rank, and may crash if it is signalled meanwhile.
    group->orderly = group->phase == RUNNING;
    const double patience = group->orderly ? 5 : group->lost_a_rank ? 3 : 0.2;
    group->phase = STOPPING;
    evtimer_del(group->silence);
    for (int i = 0; i < group->options.ranks; i++)
        if (group->ranks[i].peer)
            dismiss(group, group->ranks[i].peer, "");
    const struct timeval timeout = timeval_of(patience);
    event_add(group->escalate, &timeout);
    stop_if_all_gone(group);
}

void group_abandon(Group *group) {
    group->phase = STOPPING;
    evtimer_del(group->silence);
    evtimer_add(group->hang_up, &(struct timeval){0});
    // A launcher ends by itself when its ranks do. A lone rank may be frozen.
    if (group->child.pid && !group->child.is_launcher)
        kill(group->child.pid, SIGKILL);
    event_add(group->escalate, &(struct timeval){3, 0});
}

bool group_was_killed(const Group *group) {
    return group->was_killed;
}

const char *group_endpoint(const Group *group) {
    return group->endpoint;
}

const Worker__Hello *group_hello(const Group *group, int rank) {
    return group->ranks[rank].hello ? group->ranks[rank].hello->hello : NULL;
}

const Worker__Loaded *group_loaded(const Group *group, int rank) {
    return group->ranks[rank].loaded ? group->ranks[rank].loaded->loaded : NULL;
}
