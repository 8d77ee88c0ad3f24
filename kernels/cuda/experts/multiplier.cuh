// The two warpgroups that multiply. Each warp has one unit as the first operand, in registers, and
// all of the piece's inputs as the second, so few uses waste little. A lane ends with output `quad`
// of both strips, for two uses in every eight.
//
// A warpgroup waits for its products before it goes on to the next stage. The two fall out of step
// by themselves, and then one loads or decodes its weights while the other has the tensor cores.
#pragma once

#include "kernels/cuda/experts/unit.cuh"

// How wgmma finds a slab's rows: the 128-byte swizzle, an atom to each eight rows, and the address.
DEVICE uint64_t slab_descriptor(uint32_t address) {
    return 1ULL << 62 | (uint64_t)(ATOM_BYTES / 16) << 32 | (1 << 16 | address / 16 % 0x4000);
}

// For the first EIGHTS eights of the uses. One instruction takes up to 16, and is at its best
// from 8.
template <typename S, int EIGHTS>
DEVICE void multiply_as_group(float (&sums)[EIGHTS][4], uint32_t (&weights)[4 * S::SLABS][4],
                              uint32_t inputs, int slab_bytes) {
    constexpr int REST = EIGHTS <= 16 ? 0 : EIGHTS < 32 ? 12 : 16, FIRST = EIGHTS - REST;
    pin(weights);
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4 * S::SLABS; step++) {
        const uint64_t from = slab_descriptor(inputs + step / 4 * slab_bytes) + step % 4 * 2;
        tile_product<S::TYPE, 0, FIRST>(sums, weights[step], from);
        if constexpr (REST > 0)
            tile_product<S::TYPE, FIRST, REST>(sums, weights[step], from + FIRST * ATOM_BYTES / 16);
    }
    commit_products();
    wait_for_products<0>();
    pin(sums);
    pin(weights);
}

// With mma.sync, for 32 uses at a time, whose four sums do not wait for each other.
template <typename S>
DEVICE void multiply_as_warp(float (&sums)[S::EIGHTS][4],
                             const uint32_t (&weights)[4 * S::SLABS][4], uint32_t inputs,
                             int slab_bytes, int count) {
    inputs += swizzled(threadIdx.x % 8, threadIdx.x % WARP / 8, SLAB_WIDTH) * 16;
#pragma unroll
    for (int first = 0; first < S::EIGHTS; first += 4) {
        if (first * 8 >= count)
            break;
#pragma unroll
        for (int pair = 0; pair < 2 * S::SLABS; pair++) { // of steps
            uint32_t b[4][4];
#pragma unroll
            for (int n = 0; n < 4; n++)
                load_matrices(b[n], (inputs ^ pair % 2 * 64) + pair / 2 * slab_bytes +
                                        (first + n) * ATOM_BYTES);
#pragma unroll
            for (int i = 0; i < 8; i++)
                mma<S::TYPE>(sums[first + i % 4], weights[2 * pair + i / 4], b[i % 4][i / 4 * 2],
                             b[i % 4][i / 4 * 2 + 1]);
        }
    }
}

template <typename S, int EIGHTS>
DEVICE void multiply_stages(float (&sums)[EIGHTS][4], const Job &job, const Task<S> &task,
                            int count, Cursor &ring) {
    Buffer *const stages = control<S>(job).stages;
    const int cols = uniform(job.families[task.family].halves->first.cols);
    [[maybe_unused]] const SidePlaces places = find_places(job.cut.chunk, job.common);
#pragma unroll 1
    for (int left = cols; left > 0; left -= S::STAGE_COLS) {
        const Cursor at = advance(ring, job.cut.stages);
        char *stage = shared_memory() + at.index * job.cut.stage_bytes;
        char *unit = stage + unit_offset<S>(job, threadIdx.x / WARP);
        wait_until_filled(stages, at);
        if constexpr (S::HOPPER)
            publish_to_async(); // the loaders' copies, which they do not wait for
        uint32_t weights[4 * S::SLABS][4];
        if constexpr (S::KIND == WEIGHTS_ANY)
            fetch_unit<S>(job, task, unit, left);
        if constexpr (S::KIND == WEIGHTS_CHUNKS)
            load_chunk<S::TYPE>(weights, job, places, unit);
        else
            load_floats(weights, unit);
        if constexpr (S::HOPPER)
            multiply_as_group<S, EIGHTS>(sums, weights, shared_address(stage), job.cut.slab_bytes);
        else
            multiply_as_warp<S>(sums, weights, shared_address(stage), job.cut.slab_bytes, count);
        arrive_as_warp(stages[at.index].emptied);
    }
}

DEVICE float activate(Finish finish, float value) {
    return finish != FINISH_SQUARE ? value : value < 0 ? 0 : value * value;
}

// A warpgroup turns its sums round in shared memory, so that it stores each use's outputs whole.
template <typename S, int EIGHTS>
DEVICE void finish_task(const float (&sums)[EIGHTS][4], const Job &job, const Task<S> &task) {
    const Family &family = job.families[task.family];
    const int count = uniform(task.count);
    const int group = uniform(threadIdx.x / GROUP), own = threadIdx.x % GROUP;
    const int rows = family.halves->first.rows, vector = own % 8 * 8;
    const int output = strip_row(job, task.tile, group * UNITS / 2, 0) + vector;
    const bool stores = vector < UNITS / 2 * unit_rows(job) && output < rows;
    auto *const staged = control<S>(job).outputs[group];
    uint16_t *const to = &staged[own % 4 * 2][own / WARP * unit_rows(job) + own % WARP / 4];
#pragma unroll
    for (int first = 0; first < 8 * EIGHTS; first += S::PASS_ROWS) {
        if (first >= count)
            break;
        meet_at(1 + group, GROUP); // the pass before has been read
        const auto each_use = [&](auto put) {
#pragma unroll
            for (int i = 0; i < S::PASS_ROWS / 4; i++) {
                const float(&four)[4] = sums[first / 8 + i / 2];
                put(to + (i / 2 * 8 + i % 2) * OUTPUT_STRIDE, four[i % 2], four[2 + i % 2]);
            }
        };
        if (job.finish == FINISH_GATE)
            each_use([&](uint16_t *at, float gate, float up) {
                *at = narrow(S::TYPE, swiglu(gate, up, job.limit));
            });
        else
            each_use([&](uint16_t *at, float low, float high) {
                const uint32_t both =
                    pack(S::TYPE, activate(job.finish, low), activate(job.finish, high));
                at[0] = (uint16_t)both;
                at[STRIP_ROWS] = (uint16_t)(both >> 16);
            });
        meet_at(1 + group, GROUP);
#pragma unroll
        for (int i = 0; i < S::PASS_ROWS; i += GROUP / 8) {
            const int row = i + own / 8;
            if (stores && first + row < count)
                *(uint4 *)(family.output + (size_t)task.uses[first + row] * rows + output) =
                    *(const uint4 *)&staged[row][vector];
        }
    }
}

// wgmma's width is a constant, so there is code for each. Code that decodes is long, and has few.
template <typename S>
constexpr int EIGHTS_STEP = !S::HOPPER || S::NARROW || S::KIND == WEIGHTS_ANY ? S::EIGHTS
                            : S::KIND == WEIGHTS_CHUNKS                       ? 8
                                                                              : 4;

// If the widths shared their sums, or the code that finishes them, ptxas would serialize wgmma.
template <typename S, int EIGHTS = EIGHTS_STEP<S>>
DEVICE void run_task(const Job &job, const Task<S> &task, int count, Cursor &ring) {
    if constexpr (EIGHTS < S::EIGHTS)
        if (count > 8 * EIGHTS)
            return run_task<S, EIGHTS + EIGHTS_STEP<S>>(job, task, count, ring);
    float sums[EIGHTS][4] = {};
    multiply_stages<S>(sums, job, task, count, ring);
    finish_task<S>(sums, job, task);
}

// It stores nothing before its first stage has come, and so needs no wait for the kernel ahead.
template <typename S>
DEVICE void run_multiplier(const Job &job) {
    Cursor ring;
    each_task<S>(job,
                 [&](const Task<S> &task) { run_task<S>(job, task, uniform(task.count), ring); });
}
