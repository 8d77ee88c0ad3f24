#include "daemon/group/roll.h"

#include <stdio.h>
#include <string.h>

BuildId roll_own_build(void) {
    char *worker = launch_find_worker(&(Error){0});
    const BuildId build = worker ? build_id_of(worker) : (BuildId){""};
    free(worker);
    return build;
}

bool roll_check_hello(const Worker__Hello *hello, int ranks, BuildId *build, Error *err) {
    if (strcmp(hello->version, ROUSE_VERSION) != 0)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "it is version %.20s, and the coordinator " ROUSE_VERSION, hello->version);
    if (*build->text && strcmp(hello->build, build->text) != 0)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "its rouse-worker is build %.16s, but this server started with build %s; "
                    "install the same one on every host",
                    hello->build, build->text);
    if (hello->ranks != (uint32_t)ranks || hello->rank >= hello->ranks)
        return FAIL(
            err, CODE_FAILED_PRECONDITION,
            "its MPI job has %u ranks, but --tensor-parallel-size is %d%s", hello->ranks, ranks,
            hello->ranks == 1 ? "; ranks are each alone if srun lacks --mpi=pmix, or mpirun "
                                "is of another MPI than the worker's"
                              : "");
    snprintf(build->text, sizeof build->text, "%s", hello->build);
    return true;
}

bool roll_check_fingerprint(const Group *group, int rank, uint64_t its_own, uint64_t first,
                            Error *err) {
    return its_own == first ||
           FAIL(err, CODE_FAILED_PRECONDITION,
                "rank 0 on %.64s and rank %d on %.64s see different weights in the folder; it was "
                "replaced while they read it, or their hosts have different copies",
                group_hello(group, 0)->host, rank, group_hello(group, rank)->host);
}

bool roll_check_one_host(const Group *group, int ranks, Error *err) {
    const char *first = group_hello(group, 0)->host;
    for (int rank = 1; rank < ranks; rank++)
        if (strcmp(group_hello(group, rank)->host, first) != 0)
            return FAIL(err, CODE_FAILED_PRECONDITION, "rank 0 is on %.64s and rank %d on %.64s",
                        first, rank, group_hello(group, rank)->host);
    return true;
}
