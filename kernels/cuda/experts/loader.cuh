// The warpgroup that fills the ring. Each of its warps copies two units of the tile, and a quarter
// of the piece's inputs. Columns past the end become zeros. Rows past the end keep whatever the
// stage held, which reaches only outputs that are never stored.
#pragma once

#include "kernels/cuda/experts/block.cuh"

constexpr int OWN_UNITS = UNITS * WARP / GROUP;
constexpr int LEAD = 4; // stages before a task's end at which the next is asked for

// A lane's sources in the warp's first unit and the next stage.
struct Sources {
    const char *codes[2], *side;
    int strip_bytes;
    int unit_step, side_unit_step, side_step; // bytes
    unsigned strips;                          // a bit for each that exists
};

// Lanes take turns between the strips, and go through the planes 16 bytes at a time.
template <typename S>
DEVICE void find_side(Sources &from, const Job &job, const Task<S> &task, int unit) {
    const ChunkShape &shape = job.cut.chunk;
    const int half = threadIdx.x % 2, byte = threadIdx.x % WARP / 2 * 16;
    if (byte >= shape.side_bytes)
        return;
    int plane = PLANE_SCALES, within = byte;
#pragma unroll
    for (int next = PLANE_MINS; next < LAID_OUT_PLANES; next++)
        if (byte >= shape.side_at[next])
            plane = next, within = byte - shape.side_at[next];
    const PackedStack &stack = job.families[task.family].halves[half];
    const Side &side = stack.first.sides[plane];
    const int value_bytes = STRIP_ROWS * side.size;
    from.side =
        side_at(side, strip_row(job, task.tile, unit, half), within >> (__ffs(value_bytes) - 1)) +
        (within & (value_bytes - 1)) + task.expert * stack.strides[plane];
    from.side_unit_step = unit_rows(job) / STRIP_ROWS * side.strip_bytes;
    from.side_step = (CHUNK_WIDTH >> side.shift) * side.next_bytes;
}

template <typename S>
DEVICE Sources find_sources(const Job &job, const Task<S> &task, int unit) {
    const PackedStack *halves = job.families[task.family].halves;
    const int lane = threadIdx.x % WARP;
    Sources from = {};
    from.strip_bytes = halves->first.strip_bytes;
    from.unit_step = unit_rows(job) / STRIP_ROWS * from.strip_bytes;
    const int own = has_plain_rows<S>(job)
                        ? lane / 8 * (from.strip_bytes / STRIP_ROWS) + lane % 8 * 16
                        : lane * 16;
#pragma unroll
    for (int half = 0; half < 2; half++)
        from.codes[half] =
            strip_at(halves[half], task.expert, strip_row(job, task.tile, unit, half)) + own;
#pragma unroll
    for (int i = 0; i < 2 * OWN_UNITS; i++)
        from.strips |= (strip_row(job, task.tile, unit + i / 2, i % 2) < halves->first.rows) << i;
    if constexpr (S::KIND == WEIGHTS_CHUNKS)
        find_side<S>(from, job, task, unit);
    return from;
}

// A strip takes two copies of each lane: four rows each, or 512 bytes each. `left` counts columns.
template <typename S>
DEVICE void copy_units(const Job &job, Sources &from, uint32_t to, int left) {
    const int lane = threadIdx.x % WARP;
    const bool plain = has_plain_rows<S>(job);
    const int strip_bytes = CHUNK_WIDTH * (plain ? 8 : job.cut.chunk.form.bits); // in the stage
#pragma unroll
    for (int turn = 0; turn < 2; turn++) {
        const int vector = turn * WARP + lane;
        const int place = (plain ? swizzled(vector / 8, lane % 8, SLAB_WIDTH) : vector) * 16;
        const int further = turn * (plain ? from.strip_bytes / 2 : WARP * 16);
        const int col = plain                        ? lane % 8 * S::STAGE_COLS / 8
                        : vector * 32 >= strip_bytes ? SLAB_WIDTH
                                                     : 0;
#pragma unroll
        for (int i = 0; i < 2 * OWN_UNITS; i++)
            if (from.strips >> i & 1 && vector * 16 < strip_bytes)
                copy_ahead(to + i / 2 * job.cut.unit_bytes + i % 2 * strip_bytes + place,
                           from.codes[i % 2] + (unsigned)(i / 2 * from.unit_step + further),
                           col < left);
    }
    from.codes[0] += plain ? SLAB_BYTES : strip_bytes;
    from.codes[1] += plain ? SLAB_BYTES : strip_bytes;
    if constexpr (S::KIND == WEIGHTS_CHUNKS) {
#pragma unroll
        for (int i = 0; i < OWN_UNITS; i++)
            if (from.strips >> (2 * i + lane % 2) & 1 && lane * 8 < job.cut.chunk.side_bytes)
                copy_async(to + i * job.cut.unit_bytes + 2 * strip_bytes + lane * 16,
                           from.side + (unsigned)(i * from.side_unit_step), true);
        from.side += (unsigned)from.side_step;
    }
}

// Eight threads copy a row of a slab. `input` is at the thread's column of row 0.
template <typename S>
DEVICE void copy_inputs(const Job &job, const Task<S> &task, const uint16_t *input, unsigned cols,
                        uint32_t to, int left) {
    const int first = threadIdx.x % GROUP / 8, count = task.count;
    to += swizzled(first, threadIdx.x % 8, SLAB_WIDTH) * 16;
    left -= threadIdx.x % 8 * 8;
    constexpr int STEP = GROUP / 8,
                  BATCH = S::ROWS == 32 ? 2 : 4; // rows that are looked up together
#pragma unroll 1
    for (int row = first; row < count; row += BATCH * STEP, to += BATCH * STEP * SLAB_BYTES) {
        unsigned sources[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            sources[i] = task.inputs[row + i * STEP];
#pragma unroll
        for (int i = 0; i < BATCH * S::SLABS; i++) {
            const int step = i / S::SLABS * STEP, slab = i % S::SLABS;
            if (row + step < count)
                copy_async(to + step * SLAB_BYTES + slab * job.cut.slab_bytes,
                           input + (size_t)sources[i / S::SLABS] * cols + slab * SLAB_WIDTH,
                           slab * SLAB_WIDTH < left);
        }
    }
}

template <typename S>
DEVICE void load_task(const Job &job, const Task<S> &task, Cursor &ring) {
    Control<S> &shared = control<S>(job);
    const Family &family = job.families[task.family];
    const int unit = threadIdx.x % GROUP / WARP * OWN_UNITS, cols = family.halves->first.cols;
    const uint16_t *input = family.input + threadIdx.x % 8 * 8;
    Sources from = find_sources<S>(job, task, unit);
#pragma unroll 1
    for (int left = cols; left > 0; left -= S::STAGE_COLS, input += S::STAGE_COLS) {
        const bool nears_end =
            left <= LEAD * S::STAGE_COLS && (left == cols || left > (LEAD - 1) * S::STAGE_COLS);
        if (nears_end && threadIdx.x == FIRST_LOADER)
            arrive(shared_address(&shared.task_wanted));
        const Cursor at = advance(ring, job.cut.stages);
        const uint32_t stage = shared_address(shared_memory()) + at.index * job.cut.stage_bytes;
        wait_until_emptied(shared.stages, at);
        if constexpr (S::KIND != WEIGHTS_ANY)
            copy_units<S>(job, from, stage + unit_offset<S>(job, unit), left);
        copy_inputs<S>(job, task, input, cols, stage, left);
        arrive_after_copies(shared_address(&shared.stages[at.index].filled));
    }
}

template <typename S>
DEVICE void run_loader(const Job &job) {
    wait_for_inputs();
    Cursor ring;
    each_task<S>(job, [&](const Task<S> &task) { load_task<S>(job, task, ring); });
    // Only now: the next kernel's reads would compete, and it may count on our having waited.
    let_next_start();
    commit_copies();
    wait_for_copies<0>();
}
