// The taps as launches.
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/tap_kernels.h"

void gpu_tap(Backend *backend, const TapOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Collective *collective = gpu->limits.collective;
    if (op->width % 8 != 0 && !queue_failed(&gpu->queue))
        error_set(&gpu->queue.fault, CODE_UNIMPLEMENTED,
                  "CUDA taps rows whose width is a multiple of 8, not %d", op->width);
    if (queue_failed(&gpu->queue))
        return;
    if (gpu->put_off.fused)
        launch_activate(&gpu->queue, &gpu->put_off);
    gpu->put_off.fused = NULL;

    const TapArgs args = {*op, gpu->workspace.rows, gpu->rows, op->split ? collective->rank : 0,
                          op->split ? collective->ranks : 1};
    launch_measure(&gpu->queue, &args);
    if (op->rounding == ROUNDING_NONE)
        return;
    if (args.ranks > 1)
        collective->gather(collective, (float *)op->row_maxima, gpu->rows);
    if (op->width > 0)
        launch_round(&gpu->queue, &args);
}

void gpu_tap_cache(Backend *backend, const CacheTapOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const HeadOutput layout = {.cache = op->cache,
                               .rows = gpu->workspace.rows,
                               .heads = gpu->limits.heads,
                               .block_shift = gpu->workspace.slots.block_shift};
    launch_cache_tap(&gpu->queue, &(CacheTapArgs){*op, gpu->limits.type, layout, gpu->rows});
}
