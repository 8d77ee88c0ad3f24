// The warp that draws a block's tasks, and looks up their uses ahead of the loaders.
//
// Tasks are numbered by family and expert, the shared one first since its tasks may be the longest.
// Blocks that work at the same time then read the same inputs and weights, through the L2 cache.
#pragma once

#include "kernels/cuda/experts/block.cuh"

constexpr int BAND = 8; // pieces that take each tile in turns

// Each lane keeps track of a run of experts.
struct Tally {
    unsigned *uses; // in shared memory, of each expert
    int run;
    int before, total; // pieces
};

// The routes may be read before the wait for inputs, and must then not come from the L1 cache.
template <typename T>
DEVICE T read_anew(const T &value) {
    return *(const volatile T *)&value;
}

DEVICE int piece_count(const Job &job, int uses) {
    return (uses + (1 << job.cut.piece_shift) - 1) >> job.cut.piece_shift;
}

template <typename S>
DEVICE Tally tally_uses(const Job &job) {
    const int lane = threadIdx.x % WARP, held = job.cut.tiles[ROUTED] ? job.routes.held : 0;
    Tally tally = {(unsigned *)(&control<S>(job) + 1), CEIL_DIV(held, WARP)};
    int own = 0;
#pragma unroll 4
    for (int i = lane * tally.run; i < min((lane + 1) * tally.run, held); i++)
        own += piece_count(job, tally.uses[i] = read_anew(job.routes.counters->uses[i].value));
    int through = own;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int other = __shfl_sync(ALL_LANES, through, max(lane - distance, 0));
        through += lane >= distance ? other : 0;
    }
    tally.before = through - own;
    tally.total = __shfl_sync(ALL_LANES, through, WARP - 1);
    __syncwarp();
    return tally;
}

// Leaves in `item` its number among that expert's.
DEVICE int find_expert(const Job &job, const Tally &tally, int &item) {
    const int tiles = job.cut.tiles[ROUTED];
    const int owner = __popc(__ballot_sync(ALL_LANES, tally.before * tiles <= item)) - 1;
    item -= __shfl_sync(ALL_LANES, tally.before, owner) * tiles;
    int expert = owner * tally.run;
    for (; item >= piece_count(job, tally.uses[expert]) * tiles; expert++)
        item -= piece_count(job, tally.uses[expert]) * tiles;
    return expert;
}

DEVICE int shared_items(const Job &job) {
    return piece_count(job, job.routes.count) * job.cut.tiles[SHARED];
}

// An expert's pieces are of nearly equal size, in whole steps of the multipliers.
template <typename S>
DEVICE void describe(Task<S> &task, const Job &job, const Tally &tally, int item) {
    const int family = item < shared_items(job) ? SHARED : ROUTED;
    item -= family == ROUTED ? shared_items(job) : 0;
    const int expert = family == ROUTED ? find_expert(job, tally, item) : 0;
    const unsigned uses = family == ROUTED ? tally.uses[expert] : job.routes.count;
    const unsigned pieces = piece_count(job, uses), band_items = BAND * job.cut.tiles[family];
    const unsigned band = item / band_items * BAND, width = min(pieces - band, (unsigned)BAND);
    const unsigned size = ROUND_UP(CEIL_DIV(uses, pieces), 32U);
    const unsigned first = (band + item % band_items % width) * size;
    const int count = (int)min(size, uses - first);
    if (threadIdx.x % WARP == 0) {
        task.family = family;
        task.expert = expert;
        task.tile = (int)(item % band_items / width);
        task.count = count;
    }
    const int32_t *list = job.routes.lists + expert * job.routes.count + first;
#pragma unroll 4
    for (int i = threadIdx.x % WARP; i < count; i += WARP)
        task.uses[i] = family == ROUTED ? read_anew(list[i]) : (int)first + i;
#pragma unroll 1
    for (int i = threadIdx.x % WARP; i < count; i += WARP)
        task.inputs[i] = (unsigned)task.uses[i] / job.families[family].uses_per_input;
}

// Has the L2 cache fetch the start of the tile, while the kernel ahead is still ending.
template <typename S>
DEVICE void prefetch_tile(const Job &job, const Task<S> &task) {
    const int lane = threadIdx.x % WARP;
    const PackedStack &stack = job.families[task.family].halves[0];
    const int row_bytes = stack.first.strip_bytes / STRIP_ROWS;
    const int bytes = min(job.cut.prefetched_bytes, row_bytes) / 16 * 16;
#pragma unroll 1
    for (int strip = lane / STRIP_ROWS; strip < 2 * UNITS; strip += WARP / STRIP_ROWS) {
        const int row = strip_row(job, task.tile, strip / 2, strip % 2);
        if (row < stack.first.rows && bytes > 0)
            prefetch_bulk(strip_at(stack, task.expert, row) +
                              lane % STRIP_ROWS * (has_plain_rows<S>(job) ? row_bytes : bytes),
                          bytes);
    }
}

// A task is drawn only when the loaders near the end of the one before, so no block hoards work.
template <typename S>
DEVICE void run_planner(const Job &job) {
    Control<S> &shared = control<S>(job);
    if (!job.early_routes)
        wait_for_inputs();
    const Tally tally = tally_uses<S>(job);
    const int items = shared_items(job) + tally.total * job.cut.tiles[ROUTED];
#pragma unroll 1
    for (int item = blockIdx.x, done = 0;; done++) {
        const Cursor at = task_cursor(done);
        wait_until_emptied(shared.announcements, at);
        if (item < items)
            describe<S>(shared.tasks[at.index], job, tally, item);
        else if (threadIdx.x % WARP == 0)
            shared.tasks[at.index].count = 0;
        arrive_as_warp(shared.announcements[at.index].filled);
        if (item >= items)
            return;
        if (S::KIND != WEIGHTS_ANY && job.early_routes && done == 0)
            prefetch_tile<S>(job, shared.tasks[0]);
        unsigned drawn = 0;
        if (items > (int)gridDim.x) {
            wait_for_phase(shared_address(&shared.task_wanted), done % 2);
            if (threadIdx.x % WARP == 0)
                drawn = atomicAdd(&job.routes.counters->drawn[job.number].value, 1U);
        }
        item = gridDim.x + __shfl_sync(ALL_LANES, drawn, 0);
    }
}
