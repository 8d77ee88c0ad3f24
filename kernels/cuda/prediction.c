// The operations of a prediction layer as launches.
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/prediction_kernels.h"

static KeptLayout layout_of(const Gpu *gpu, int width) {
    return (KeptLayout){gpu->limits.type, gpu->workspace.rows, gpu->workspace.slots,
                        gpu->limits.hidden, width};
}

void gpu_keep(Backend *backend, const KeepOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const KeepArgs args = {*op, layout_of(gpu, op->width), op->looks_ahead ? gpu->picks : NULL,
                           op->looks_ahead ? gpu->pick_count : gpu->rows};
    launch_keep_states(&gpu->queue, &args);
}

void gpu_join(Backend *backend, const JoinOp *op) {
    Gpu *gpu = (Gpu *)backend;
    launch_join_states(&gpu->queue, &(JoinArgs){*op, layout_of(gpu, op->width), gpu->rows});
}
