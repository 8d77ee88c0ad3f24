// The part of NCCL that the ranks use among themselves, for the emulated GPU: each collective is
// queued on the emulator's stream, or captured into its graph, and MPI moves the values when its
// turn comes.
#include <assert.h>
#include <mpi.h>
#include <nccl.h>
#include <stdbool.h>
#include <string.h>

#include "tests/e2e/drivers/nccl_to_trainer.h"
#include "tests/ops/emulator/emulator.h"

typedef struct {
    bool gathers;
    void *data;
    int count;
    MPI_Datatype type;
} Transfer;

static const ncclUniqueId the_id = {"an id that every rank must have been given"};

static void run(void *argument) {
    const Transfer *t = argument;
    if (t->gathers)
        MPI_Allgather(MPI_IN_PLACE, 0, t->type, t->data, t->count, t->type, MPI_COMM_WORLD);
    else
        MPI_Allreduce(MPI_IN_PLACE, t->data, t->count, t->type, MPI_SUM, MPI_COMM_WORLD);
}

static ncclResult_t enqueue(bool gathers, void *data, size_t count, ncclDataType_t type,
                            cudaStream_t stream) {
    assert(type == ncclFloat32 || type == ncclInt64);
    const Transfer transfer = {gathers, data, (int)count,
                               type == ncclInt64 ? MPI_INT64_T : MPI_FLOAT};
    emulator_enqueue(stream, run, &transfer, sizeof transfer);
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    assert(comm && op == ncclSum && sendbuff == recvbuff);
    if (is_trainer_comm(comm)) {
        assert(datatype == ncclFloat32);
        return trainer_comm_sum(recvbuff, count, stream);
    }
    return enqueue(false, recvbuff, count, datatype, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    assert(sendbuff == (float *)recvbuff + *(int *)comm * sendcount);
    return enqueue(true, recvbuff, sendcount, datatype, stream);
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    *uniqueId = the_id;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    static int own_rank;
    own_rank = rank;
    *comm = (ncclComm_t)&own_rank;
    return rank < nranks && strcmp(commId.internal, the_id.internal) == 0 ? ncclSuccess
                                                                          : ncclInvalidArgument;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    assert(comm);
    *asyncError = is_trainer_comm(comm) ? trainer_comm_state() : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    assert(!is_trainer_comm(comm)); // it would wait for the trainer
    return comm ? ncclSuccess : ncclInvalidArgument;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclSuccess ? "no error" : "invalid argument";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "";
}
