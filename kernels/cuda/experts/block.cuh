// What the warps of a block of the grouped product share. grouped.cuh says how they work together.
#pragma once

#include "kernels/cuda/experts/kernels.h"
#include "kernels/cuda/experts/ptx_tiles.cuh"
#include "kernels/cuda/quantized/chunk.cuh"
#include "kernels/cuda/ring.cuh"

constexpr int GROUP = 4 * WARP; // a warpgroup
constexpr int UNITS = 8;        // of a tile: one for each multiplying warp
constexpr int MAX_STAGES = 8, TASKS = 4;
constexpr int SLAB_BYTES = 128;   // of one row of 16-bit values
constexpr int OUTPUT_STRIDE = 72; // values in a row of finished outputs; it spreads the banks

// The threads: two warpgroups that multiply, one that loads, and a warp that plans.
constexpr int FIRST_LOADER = UNITS * WARP, FIRST_PLANNER = FIRST_LOADER + GROUP;

// What a kernel is compiled for. A piece has up to ROWS uses.
template <DType TYPE_, WeightKind KIND_, int ROWS_, bool HOPPER_>
struct Shape {
    static constexpr DType TYPE = TYPE_;
    static constexpr WeightKind KIND = KIND_;
    static constexpr int ROWS = ROWS_, EIGHTS = ROWS / 8;
    static constexpr bool HOPPER = HOPPER_, NARROW = HOPPER && ROWS == 32;
    static constexpr int SLABS = KIND == WEIGHTS_CHUNKS ? 2 : 1, STAGE_COLS = SLABS * SLAB_WIDTH;
    static constexpr int PASS_ROWS = NARROW ? 16 : 32; // that are finished at once
    // Only whole warpgroups can trade registers.
    static constexpr int THREADS = FIRST_PLANNER + (HOPPER ? GROUP : WARP);
    static constexpr int BLOCKS = NARROW ? 2 : 1;
};

// Shared memory has the ring, Control, and the experts' counts of uses. A stage has the piece's
// inputs, slab by slab, and then the tile's units.
struct Cut {
    ChunkShape chunk;
    int piece_shift;     // log2 of the most uses in a piece
    int tiles[FAMILIES]; // of an expert; 0 if the family is left out
    int slab_bytes, unit_bytes, stage_bytes, stages;
    int prefetched_bytes; // of each row of the first tile
};

struct Job : GroupedArgs {
    Packed common; // one of the matrices, for what they all agree on
    Cut cut;
};

// One tile of one expert, and one piece of its uses. A task with no uses ends the block.
template <typename S>
struct Task {
    int family, expert, tile, count;
    int32_t uses[S::ROWS], inputs[S::ROWS];
};

template <typename S>
struct Control {
    alignas(16) uint16_t outputs[2][S::PASS_ROWS][OUTPUT_STRIDE]; // of each warpgroup
    Buffer stages[MAX_STAGES], announcements[TASKS];
    uint64_t task_wanted;
    Task<S> tasks[TASKS];
};

template <typename S>
DEVICE Control<S> &control(const Job &job) {
    return *(Control<S> *)(shared_memory() + job.cut.stages * job.cut.stage_bytes);
}

DEVICE Cursor task_cursor(unsigned number) {
    return {(int)(number % TASKS), number / TASKS % 2};
}

template <typename S, typename Do>
DEVICE void each_task(const Job &job, Do do_task) {
    Control<S> &shared = control<S>(job);
    for (unsigned number = 0;; number++) {
        const Cursor at = task_cursor(number);
        wait_until_filled(shared.announcements, at);
        if (shared.tasks[at.index].count == 0)
            return;
        do_task(shared.tasks[at.index]);
        arrive_as_warp(shared.announcements[at.index].emptied);
    }
}

// A unit is two strips of eight weight rows: a gate's and its up's, or else neighbours.
static __host__ __device__ __forceinline__ int unit_rows(const GroupedArgs &job) {
    return job.finish == FINISH_GATE ? STRIP_ROWS : 2 * STRIP_ROWS;
}

DEVICE int strip_row(const Job &job, int tile, int unit, int half) {
    return (tile * UNITS + unit) * unit_rows(job) + half * (unit_rows(job) - STRIP_ROWS);
}

DEVICE const char *strip_at(const PackedStack &stack, int expert, int row) {
    return stack.first.codes + expert * stack.strides[PLANE_CODES] +
           (size_t)(row / STRIP_ROWS) * stack.first.strip_bytes;
}

// Floats and FP8 codes lie in plain rows. A stage has 128 bytes of each, swizzled.
template <typename S>
DEVICE bool has_plain_rows(const Job &job) {
    return S::KIND != WEIGHTS_CHUNKS || job.cut.chunk.form.codes == CODES_E4M3;
}

// Where a unit is, from the start of its stage.
template <typename S>
DEVICE int unit_offset(const Job &job, int unit) {
    return S::SLABS * job.cut.slab_bytes + unit * job.cut.unit_bytes;
}
