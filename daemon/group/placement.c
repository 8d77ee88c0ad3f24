#include "daemon/group/placement.h"

#include <arpa/inet.h>
#include <limits.h>
#include <netdb.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "common/log.h"
#include "common/number.h"
#include "daemon/group/allocation.h"

#define ANY_ADDRESS "tcp://0.0.0.0:"

// Slurm.

// As few nodes as have the GPUs, since a sum is much quicker inside a node.
static bool share_out_nodes(Placement *self, NodeGpus gpus, Error *err) {
    if (!allocation_nodes(&self->hosts, err))
        return false;
    self->from_slurm = true;
    if (self->ranks <= gpus.here)
        self->step_gpus = gpus.here;
    const int even = CEIL_DIV(self->ranks, (int)self->hosts.count);
    // Slurm cannot be relied on to give a step another count on each node.
    if (even > self->step_gpus && gpus.fewest < gpus.most)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "this Slurm job has from %d to %d GPUs on a node, but %d ranks need %d on "
                    "each of its %zu; ask for them with --gpus-per-node",
                    gpus.fewest, gpus.most, self->ranks, even, self->hosts.count);
    hosts_share_out(&self->hosts, self->ranks, MAX(self->step_gpus, even));
    // Servers that each keep to a node are replicas. Those that span nodes would share GPUs.
    return self->hosts.count == 1 || !allocation_is_later_task() ||
           FAIL(err, CODE_FAILED_PRECONDITION,
                "srun has started this command on each task, but the first starts the ranks of "
                "all nodes by itself; leave srun out");
}

// A step would inherit the job's request: a total that its fewer nodes lack, or a GPU for each
// task, which hides the others from it. So it makes its own, by the node.
static bool place_in_allocation(Placement *self, Error *err) {
    const NodeGpus gpus = allocation_gpus();
    self->step_gpus = gpus.here ? MIN(gpus.here, gpus.fewest) : gpus.fewest;
    if (self->hosts.count == 0 && !share_out_nodes(self, gpus, err))
        return false;
    if (self->step_gpus > 0)
        allocation_forget_request();
    return true;
}

// Addresses.

typedef struct {
    bool exists, leaves_host;
    struct in_addr source;
} Route;

static bool is_loopback(struct in_addr address) {
    return ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

// Connecting a datagram socket asks the kernel for the route, and sends nothing.
static Route route_to(const char *host) {
    const struct addrinfo hints = {.ai_family = AF_INET, .ai_socktype = SOCK_DGRAM};
    struct addrinfo *found;
    if (getaddrinfo(host, "9", &hints, &found) != 0)
        return (Route){0};
    const struct in_addr target = ((struct sockaddr_in *)found->ai_addr)->sin_addr;
    struct sockaddr_in source = {0};
    socklen_t size = sizeof source;
    const int probe = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const bool exists = probe >= 0 && connect(probe, found->ai_addr, found->ai_addrlen) == 0 &&
                        getsockname(probe, (struct sockaddr *)&source, &size) == 0;
    if (probe >= 0)
        close(probe);
    freeaddrinfo(found);
    return (Route){exists, !is_loopback(target) && target.s_addr != source.sin_addr.s_addr,
                   source.sin_addr};
}

static bool names_this_host(const char *name, const char *own) {
    const char *node = getenv("SLURMD_NODENAME");
    const size_t length = strcspn(own, ".");
    return strcasecmp(name, own) == 0 || (node && strcmp(name, node) == 0) ||
           (strlen(name) == length && strncasecmp(name, own, length) == 0);
}

// The address is that of the interface which leads to the ranks. The host's own name is the last
// resort: it often stands for 127.0.1.1, or for a network that the other nodes are not on.
static void find_address(Placement *self, bool must) {
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, sizeof own - 1);
    Route route = {0};
    for (size_t i = 0; i < self->hosts.count && !(route.exists && route.leaves_host); i++) {
        const char *name = host_name(&self->hosts.items[i]);
        if (!names_this_host(name, own)) {
            route = route_to(name);
            self->is_remote |= !route.exists || route.leaves_host;
        }
    }
    if (!self->is_remote && !must)
        route = (Route){true, false, {htonl(INADDR_LOOPBACK)}};
    else if (!route.exists || !route.leaves_host)
        route = route_to(own);
    if (route.exists && !(self->is_remote && is_loopback(route.source)))
        inet_ntop(AF_INET, &route.source, self->address, sizeof self->address);
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool choose_endpoint(Placement *self, const char *given, Error *err) {
    const bool is_any =
        given && (starts_with(given, ANY_ADDRESS) || starts_with(given, "tcp://*:"));
    find_address(self, is_any && self->launcher == LAUNCHER_NONE);
    // srun outside an allocation may still choose this host, as on a cluster of one.
    const bool is_private =
        given && (starts_with(given, "ipc://") || starts_with(given, "tcp://127.") ||
                  starts_with(given, "tcp://lo:"));
    if (is_private && self->is_remote && self->hosts.count > 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "ranks on other hosts cannot reach --worker-endpoint %s; leave it out, or "
                    "give an address of this host that they can",
                    given);
    if (!*self->address && self->is_remote && (!given || is_any))
        return FAIL(
            err, CODE_FAILED_PRECONDITION,
            "cannot tell at which address other hosts reach this one: %sits own name "
            "stands for no address beyond loopback; give --worker-endpoint tcp://ADDRESS:0",
            self->hosts.count ? "none of theirs resolves to one that it has a route to, and " : "");
    // Inside a host nobody can listen in, so weights need not be encrypted on their way.
    self->endpoint = given || !self->is_remote ? xstrdup(given ? given : "ipc://@*")
                                               : xprintf("tcp://%s:*", self->address);
    return true;
}

static void log_hosts(const Hosts *hosts) {
    char list[512] = "";
    for (size_t i = 0, used = 0; i < hosts->count && used < sizeof list; i++)
        used += snprintf(list + used, sizeof list - used, "%s%d on %s", i ? ", " : "",
                         hosts->items[i].ranks, host_name(&hosts->items[i]));
    log_info("ranks: %s", list);
}

bool placement_choose(Placement *self, Launcher launcher, int ranks, const char *hostfile,
                      const char *endpoint, Error *err) {
    *self = (Placement){launcher, ranks};
    const bool in_allocation = allocation_exists();
    if (hostfile && (launcher == LAUNCHER_SRUN || launcher == LAUNCHER_NONE))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "--hostfile is for mpirun, and cannot go with --launcher srun or none");
    if (hostfile && !hostfile_read(&self->hosts, hostfile, ranks, err))
        return false;
    if (in_allocation && launcher != LAUNCHER_NONE && !place_in_allocation(self, err))
        return false;
    self->is_remote = launcher == LAUNCHER_SRUN && !in_allocation;
    if (!choose_endpoint(self, endpoint, err))
        return false;
    if (placement_uses_mpirun(self) && getenv("OMPI_COMM_WORLD_SIZE"))
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "rouse starts its ranks with mpirun, which cannot run under another mpirun; "
                    "run rouse by itself, with -tp and --hostfile, or give --launcher none");
    if (self->is_remote && self->hosts.count > 0)
        log_hosts(&self->hosts);
    return true;
}

bool placement_uses_mpirun(const Placement *self) {
    return self->launcher == LAUNCHER_MPIRUN ||
           (self->launcher == LAUNCHER_AUTO && (self->ranks > 1 || self->is_remote));
}

void placement_clear(Placement *self) {
    VEC_FREE(&self->hosts);
    free(self->endpoint);
}

char *placement_bound(Placement *self, const char *bound) {
    // The user's ranks know one endpoint. Ours get a new one if they can, which no straggler knows.
    if (self->launcher == LAUNCHER_NONE) {
        free(self->endpoint);
        self->endpoint = xstrdup(bound);
    }
    return starts_with(bound, ANY_ADDRESS) && *self->address
               ? xprintf("tcp://%s:%s", self->address, bound + strlen(ANY_ADDRESS))
               : xstrdup(bound);
}
