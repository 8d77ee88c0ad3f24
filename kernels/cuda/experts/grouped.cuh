// The grouped product: each expert's matrix times the inputs of its uses, with the activation.
//
// A *tile* is eight units of an expert's weights, a *piece* is some of its uses, and a *task* is
// one of each, over all columns. Blocks stay resident and draw tasks. A block's warps have roles:
//
//   the planner       draws the tasks, and announces them with their uses
//   the loaders       copy weights and gather inputs into a ring, which runs on from task to task
//   the multipliers   multiply each stage, and finish the task's outputs
//
// Every sum goes through its columns from first to last, 16 at a time, whatever the size of its
// piece. So a row's bits do not depend on the batch.
#pragma once

#include "kernels/cuda/experts/loader.cuh"
#include "kernels/cuda/experts/multiplier.cuh"
#include "kernels/cuda/experts/planner.cuh"

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    grouped_product(const __grid_constant__ Job job) {
    constexpr bool TIGHT = S::NARROW && S::KIND == WEIGHTS_CHUNKS;
    constexpr int PLANNER = TIGHT ? 24 : 40, LOADER = S::NARROW ? 40 : 56;
    constexpr int MULTIPLIER = TIGHT ? 96 : S::NARROW ? 88 : 208;
    // A claim of more registers than the block was launched with would wait for ever.
    static_assert((PLANNER + LOADER + 2 * MULTIPLIER) * GROUP == 65536 / S::BLOCKS);
    if (shared_address(shared_memory()) % ATOM_BYTES != 0)
        __trap();
    const int warp = uniform(threadIdx.x / WARP);
    if (threadIdx.x == 0) {
        Control<S> &shared = control<S>(job);
        init_buffers(shared.stages, job.cut.stages, GROUP, UNITS);
        init_buffers(shared.announcements, TASKS, 1, FIRST_PLANNER / WARP);
        init_barrier(shared_address(&shared.task_wanted), 1);
    }
    __syncthreads();

    if (warp < UNITS) {
        if constexpr (S::HOPPER)
            claim_registers<MULTIPLIER>();
        run_multiplier<S>(job);
    } else if (warp < FIRST_PLANNER / WARP) {
        if constexpr (S::HOPPER)
            give_up_registers<LOADER>();
        run_loader<S>(job);
    } else {
        if constexpr (S::HOPPER)
            give_up_registers<PLANNER>();
        if (warp == FIRST_PLANNER / WARP)
            run_planner<S>(job);
    }
}

// The uses that the experts with most of the work can expect.
static inline int usual_uses(const GroupedArgs &args) {
    return args.families[ROUTED].input ? args.usual_uses : args.routes.count;
}

// Pieces shrink while that costs no second pass over the weights, or the ring is too short.
template <typename S>
static void cut_ring(Cut &cut, const GroupedArgs &args, int room) {
    constexpr int MIN_STAGES = 3;
    // wgmma reads all the rows that it was compiled for.
    constexpr int LEAST = S::HOPPER ? MIN(S::ROWS, 128) : 32;
    for (int rows = S::ROWS;; rows /= 2) {
        cut.piece_shift = __builtin_ctz(rows);
        cut.slab_bytes = rows * SLAB_BYTES;
        cut.stage_bytes = ROUND_UP(S::SLABS * cut.slab_bytes + UNITS * cut.unit_bytes, ATOM_BYTES);
        cut.stages = MIN(MAX_STAGES, room / cut.stage_bytes);
        if (rows == LEAST || (cut.stages >= MIN_STAGES && usual_uses(args) > rows * 3 / 8))
            return;
    }
}

template <typename S>
static void launch_shape(Queue *queue, const GroupedArgs &args) {
    const Routes &routes = args.routes;
    Job job = {args, args.families[args.families[ROUTED].input ? ROUTED : SHARED].halves->first};
    Cut &cut = job.cut;
    cut.unit_bytes = 2 * STRIP_ROWS * SLAB_BYTES;
    if (S::KIND == WEIGHTS_CHUNKS) {
        cut.chunk = shape_chunk(job.common);
        cut.unit_bytes = 2 * (CHUNK_WIDTH * cut.chunk.form.bits + cut.chunk.side_bytes);
    }
    for (int i = 0; i < FAMILIES; i++)
        if (args.families[i].input)
            cut.tiles[i] = CEIL_DIV(args.families[i].halves->first.rows, UNITS * unit_rows(args));
    cut.prefetched_bytes = (queue->variant.prefetch_kib << 10) / (UNITS * 2 * STRIP_ROWS);
    const int rest = (int)(sizeof(Control<S>) + routes.held * sizeof(unsigned));
    const int limit = (int)(queue->shared_limit + 1024) / S::BLOCKS - 1024; // the driver's KiB
    cut_ring<S>(cut, args, limit - rest);

    const int uses = routes.count * routes.per_token;
    const int most_tasks = CEIL_DIV(routes.count, 1 << cut.piece_shift) * cut.tiles[SHARED] +
                           (MIN(routes.held, uses) + (uses >> cut.piece_shift)) * cut.tiles[ROUTED];
    // Decoding wants all the warps that fit. Floats leave the other half to the next kernel.
    const int resident = queue->processors * (S::KIND == WEIGHTS_FLOATS ? 1 : S::BLOCKS);
    launch(queue, grouped_product<S>,
           {MIN(most_tasks, resident), S::THREADS, (size_t)(cut.stages * cut.stage_bytes + rest)},
           job);
}
