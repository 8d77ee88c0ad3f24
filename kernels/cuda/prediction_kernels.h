// The kernels of prediction.cu.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/prediction.h"

#ifdef __cplusplus
extern "C" {
#endif

// The step's rows, and how their final states lie.
typedef struct {
    DType type;
    const Row *rows;
    Slots slots;
    int hidden, width;
} KeptLayout;

typedef struct {
    KeepOp op;
    KeptLayout layout;
    const Pick *picks; // if the operation looks ahead; else NULL
    int count;         // of those, or else of the rows
} KeepArgs;

typedef struct {
    JoinOp op;
    KeptLayout layout;
    int count;
} JoinArgs;

void launch_keep_states(Queue *queue, const KeepArgs *args);
void launch_join_states(Queue *queue, const JoinArgs *args);

#ifdef __cplusplus
}
#endif
