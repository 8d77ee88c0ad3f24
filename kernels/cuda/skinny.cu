// Products of up to 32 rows, whose time is that of reading the weights once. The rotation,
// activation or addition after the product happens in the same kernel, and for one or two rows so
// does the norm before it.
//
// A unit is sixteen weight rows, in two halves of eight whose outputs are needed together: a gate
// and its up, or the two channels that rotate into each other. One block on each multiprocessor
// takes up to four units in each round. Four of its warps stream them through a ring of stages, and
// each of the others multiplies one. A stage has a few slabs of 64 columns for each unit, and then
// as many for the input.
//
// The ring fills before the kernel waits for its inputs, and what follows is fetched into the L2
// cache, so the memory stays busy between kernels. A block takes under half of a multiprocessor,
// which leaves the rest to the next kernel.
#include <type_traits>

#include "kernels/cuda/skinny.cuh"

namespace {

constexpr int TEAM = 4, THREADS = 2 * TEAM * WARP; // warps that load, and warps that multiply
constexpr int SLAB_COLS = 64, SLAB_ROW_BYTES = 128, SLAB_BYTES = 16 * SLAB_ROW_BYTES;
constexpr int MAX_SLABS = 8; // of weights, in a stage
constexpr int MIN_STAGES = 4, MAX_STAGES = 8;
constexpr int MAX_SHARED = 110 << 10, MAX_HELD = 33 << 10;
constexpr int HELD_PADDING = 8; // puts neighbouring rows of a held input on different banks

// The shortest stages fit the 99 KiB that every GPU has, whether the input is held or streamed.
static_assert(MIN_STAGES * MAX_SLABS * SLAB_BYTES + MAX_HELD <= 99 << 10);
static_assert(MIN_STAGES * (MAX_SLABS * SLAB_BYTES + 2 * MAX_SKINNY_ROWS * SLAB_ROW_BYTES) <=
              99 << 10);
static_assert(THREADS == FLAT_THREADS, "the norm must sum as norm_rows does");

// How the launch cuts the work. Shared memory has the ring, then an input that the kernel
// normalizes itself, and then the norm's sums.
struct Cut {
    int units, abreast; // in all, and in each round of a block
    int slabs;          // of each unit in a stage: 2, 4 or 8
    int stages, stage_bytes, ring_bytes;
    int held_cols;       // whole stages, filled up with zeros
    int prefetched_cols; // of the first round, beyond the ring
};

struct Job : SkinnyArgs {
    Cut cut;
};

// A stage's place in the block's work, and in the ring.
struct Cursor {
    int unit, col;
    int offset;
};

struct Loader {
    Cursor at;                                                    // the stage to fill next
    const uint16_t *weights[TEAM], *inputs[MAX_SKINNY_ROWS / 16]; // NULL where there is no row
    uint32_t weights_to, inputs_to;                               // in the first stage
};

template <int VALUE>
using Constant = std::integral_constant<int, VALUE>;

} // namespace

DEVICE Cursor first_stage(const Job &job) {
    return {(int)blockIdx.x * job.cut.abreast, 0, 0};
}

DEVICE void advance(const Job &job, Cursor &at) {
    at.offset += job.cut.stage_bytes;
    at.offset = at.offset == job.cut.ring_bytes ? 0 : at.offset;
    at.col += job.cut.slabs * SLAB_COLS;
    if (at.col >= job.cols)
        at = {at.unit + (int)gridDim.x * job.cut.abreast, 0, at.offset};
}

// A warp works alone, so nothing hides its arithmetic. A stage is therefore straight code.
template <typename Do>
DEVICE void with_slabs(const Job &job, Do do_stage) {
    if (job.cut.slabs == 2)
        do_stage(Constant<2>());
    else if (job.cut.slabs == 4)
        do_stage(Constant<4>());
    else
        do_stage(Constant<8>());
}

DEVICE int input_offset(const Job &job) {
    return job.cut.abreast * job.cut.slabs * SLAB_BYTES;
}

// ---- The loaders. Eight threads copy a row of a slab, so each thread has one row of each unit.

DEVICE int loader_row() {
    return threadIdx.x / 8 - TEAM * WARP / 8;
}

DEVICE void find_weights(const Job &job, Loader &loader) {
#pragma unroll
    for (int i = 0; i < TEAM; i++) {
        loader.weights[i] = nullptr;
        if (i < job.cut.abreast && loader.at.unit + i < job.cut.units) {
            const Unit at = locate(job, loader.at.unit + i);
            const bool low = loader_row() < 8;
            loader.weights[i] = of_part(job.weights, low ? at.low_part : at.high_part) +
                                (size_t)((low ? at.low : at.high) + loader_row() % 8) * job.cols;
        }
    }
}

template <int SLABS>
DEVICE void copy_row(const Job &job, uint32_t to, int slab_bytes, const uint16_t *row, int col) {
    if (!row)
        return;
    col += threadIdx.x % 8 * 8;
#pragma unroll
    for (int i = 0; i < SLABS; i++)
        copy_async(to + i * slab_bytes, row + col + i * SLAB_COLS, i * SLAB_COLS < job.cols - col);
}

template <int SLABS>
DEVICE void copy_weights(const Job &job, const Loader &loader) {
#pragma unroll
    for (int i = 0; i < MAX_SLABS / SLABS; i++)
        copy_row<SLABS>(job, loader.weights_to + loader.at.offset + i * SLABS * SLAB_BYTES,
                        SLAB_BYTES, loader.weights[i], loader.at.col);
}

template <int SLABS>
DEVICE void copy_input(const Job &job, const Loader &loader, const Cursor &at) {
#pragma unroll
    for (int i = 0; i < MAX_SKINNY_ROWS / 16; i++)
        copy_row<SLABS>(job, loader.inputs_to + at.offset + i * SLAB_BYTES,
                        job.count * SLAB_ROW_BYTES, loader.inputs[i], at.col);
}

// Past the last stage it commits an empty group, which keeps the count that the waits go by.
DEVICE void fill_stage(const Job &job, Loader &loader, bool with_input) {
    if (loader.at.unit < job.cut.units) {
        if (loader.at.col == 0)
            find_weights(job, loader);
        with_slabs(job, [&](auto slabs) {
            copy_weights<slabs.value>(job, loader);
            if (with_input)
                copy_input<slabs.value>(job, loader, loader.at);
        });
        advance(job, loader.at);
        // Any sooner, and the next kernel's reads would compete instead of filling the gap.
        if (loader.at.unit >= job.cut.units)
            let_next_start();
    }
    commit_copies();
}

DEVICE void fill_ring(const Job &job, Loader &loader) {
    loader.at = first_stage(job);
    loader.weights_to =
        shared_address(shared_memory()) + swizzled(loader_row(), threadIdx.x % 8, SLAB_COLS) * 16;
    loader.inputs_to = loader.weights_to + input_offset(job);
#pragma unroll
    for (int i = 0; i < MAX_SKINNY_ROWS / 16; i++)
        if (job.input && i * 16 + loader_row() < job.count)
            loader.inputs[i] = job.input + (i * 16 + loader_row()) * job.cols;
#pragma unroll 1
    for (int i = 0; i < job.cut.stages; i++)
        fill_stage(job, loader, false);

    const int cols = min(job.cut.prefetched_cols, job.cols - loader.at.col);
    if (loader.at.col == 0 || cols == 0 || threadIdx.x % 8 != 0)
        return;
#pragma unroll
    for (const uint16_t *row : loader.weights)
        if (row)
            prefetch_bulk(row + loader.at.col, cols * 2);
}

template <int STAGES = MIN_STAGES>
DEVICE void wait_for_stage(int stages) {
    if (stages == STAGES)
        wait_for_copies<STAGES - 2>();
    else if constexpr (STAGES < MAX_STAGES)
        wait_for_stage<STAGES + 1>(stages);
}

DEVICE void run_loader(const Job &job, Loader &loader) {
    if (job.input) {
        Cursor at = first_stage(job);
#pragma unroll 1
        for (int i = 0; i < job.cut.stages && at.unit < job.cut.units; i++, advance(job, at))
            with_slabs(job, [&](auto slabs) { copy_input<slabs.value>(job, loader, at); });
        commit_copies();
        wait_for_copies<0>();
    }
    // At each barrier one stage has come, and the one before it has been used.
    bool first = true;
    for (Cursor at = first_stage(job); at.unit < job.cut.units; advance(job, at), first = false) {
        wait_for_stage(job.cut.stages);
        meet_at(0, THREADS);
        if (!first)
            fill_stage(job, loader, true);
    }
    wait_for_copies<0>();
}

// ---- The multipliers. The weights are mma's 16 x 16 operand, and eight rows of input the other.

// Where a lane points ldmatrix, in the first slab of the first stage.
template <int EIGHTS>
struct Sources {
    uint32_t weights, inputs[EIGHTS][2];
};

template <int EIGHTS>
DEVICE Sources<EIGHTS> find_sources(const Job &job, int own) {
    const int lane = threadIdx.x % WARP;
    const uint32_t ring = shared_address(shared_memory());
    Sources<EIGHTS> from;
    from.weights =
        ring + own * job.cut.slabs * SLAB_BYTES + swizzled(lane % 16, lane / 16, SLAB_COLS) * 16;
#pragma unroll
    for (int i = 0; i < EIGHTS * 2; i++) {
        const int row = min(i / 2 * 8 + lane % 8, job.count - 1), vector = i % 2 * 4 + lane / 8;
        from.inputs[i / 2][i % 2] =
            job.input ? ring + input_offset(job) + swizzled(row, vector, SLAB_COLS) * 16
                      : ring + job.cut.ring_bytes + row * (job.cut.held_cols + HELD_PADDING) * 2 +
                            vector * 16;
    }
    return from;
}

// Each mma waits for the one before it in its sum. With several CHAINS, sums take columns in turns.
template <DType TYPE, int SLABS, int CHAINS, int EIGHTS, int SUMS>
DEVICE void multiply_stage(float (&sums)[SUMS][4], const Job &job, const Sources<EIGHTS> &from,
                           const Cursor &at) {
    const int input_start = job.input ? at.offset : at.col * 2;
    const int input_step = (job.input ? job.count : 1) * SLAB_ROW_BYTES;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
        uint32_t a[4][4], b[EIGHTS][2][4];
#pragma unroll
        for (int k = 0; k < 4; k++)
            load_matrices(a[k], (from.weights ^ k * 32) + at.offset + slab * SLAB_BYTES);
#pragma unroll
        for (int i = 0; i < EIGHTS * 2; i++)
            load_matrices(b[i / 2][i % 2],
                          from.inputs[i / 2][i % 2] + input_start + slab * input_step);
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int n = 0; n < EIGHTS; n++)
                mma<TYPE>(sums[n + k % CHAINS], a[k], b[n][k / 2][k % 2 * 2],
                          b[n][k / 2][k % 2 * 2 + 1]);
    }
}

template <DType TYPE, int EIGHTS>
DEVICE void run_multiplier(const Job &job, int lanes_position) {
    const Cut &cut = job.cut;
    const int own = uniform(threadIdx.x / WARP);
    const Sources<EIGHTS> from = find_sources<EIGHTS>(job, own);
    constexpr int CHAINS = EIGHTS == 1 ? 4 : 1; // more rows are several sums as it is
    for (Cursor at = first_stage(job); at.unit < cut.units;) {
        const int unit = at.unit + own;
        const bool works = own < cut.abreast && unit < cut.units;
        const Unit place = locate(job, unit);

        // These loads are on their way during the whole round.
        const Extras biases = works ? load_biases(job, place) : Extras{};
        Extras extras[EIGHTS * 2] = {};
#pragma unroll
        for (int i = 0; i < EIGHTS * 2; i++) {
            const int position = __shfl_sync(ALL_LANES, lanes_position, input_row(i));
            if (works && input_row(i) < job.count)
                extras[i] = load_extras(job, place, input_row(i), position);
        }

        float sums[EIGHTS * CHAINS][4] = {};
        do {
            meet_at(0, THREADS);
            if (works && (CHAINS == 1 || job.in_order))
                with_slabs(job, [&](auto slabs) {
                    multiply_stage<TYPE, slabs.value, 1>(sums, job, from, at);
                });
            else if (works)
                with_slabs(job, [&](auto slabs) {
                    multiply_stage<TYPE, slabs.value, CHAINS>(sums, job, from, at);
                });
            advance(job, at);
        } while (at.col != 0);
#pragma unroll
        for (int i = 4; i < CHAINS * 4; i++)
            sums[0][i % 4] += job.in_order ? -0.0F : sums[i / 4][i % 4];
#pragma unroll
        for (int i = 0; i < EIGHTS * 2; i++)
            if (works && input_row(i) < job.count)
                finish<TYPE>(job, unit, place, input_row(i), sums[i / 2][i % 2],
                             sums[i / 2][2 + i % 2], biases, extras[i]);
    }
}

template <DType TYPE>
DEVICE void hold_input(const Job &job) {
    uint16_t *held = (uint16_t *)(shared_memory() + job.cut.ring_bytes);
    const int stride = job.cut.held_cols + HELD_PADDING;
    float *sums = (float *)(held + job.count * stride);
#pragma unroll 1
    for (int row = 0; row < job.count; row++, held += stride, sums += THREADS / WARP) {
        if (job.cols + (int)threadIdx.x * 8 < job.cut.held_cols)
            ((uint4 *)(held + job.cols))[threadIdx.x] = {0, 0, 0, 0};
        normalize_row(TYPE, held, job.normed, row, sums);
    }
}

template <DType TYPE, int EIGHTS>
static __global__ void __launch_bounds__(THREADS, 2) skinny_product(const Job job) {
    const bool loads = uniform(threadIdx.x / WARP) >= TEAM;
    Loader loader = {};
    if (loads)
        fill_ring(job, loader);
    else if (!job.input && (int)(blockIdx.x * TEAM * WARP + threadIdx.x) * 8 < job.cols)
        prefetch(job.normed.norm.weight + (blockIdx.x * TEAM * WARP + threadIdx.x) * 8);
    wait_for_inputs();

    // Each lane finds the position of one row, while the norm's loads are under way.
    const int lane = threadIdx.x % WARP;
    const int position =
        job.kind == SKINNY_ROTATE && lane < job.count ? job.heads.rows[lane].position : 0;
    if (EIGHTS == 1 && !job.input)
        hold_input<TYPE>(job);
    if (loads)
        run_loader(job, loader);
    else
        run_multiplier<TYPE, EIGHTS>(job, position);
}

// ---- The launch

static int held_bytes(int count, int cols) {
    const int held_cols = ROUND_UP(cols, MAX_SLABS * SLAB_COLS);
    return count * ((held_cols + HELD_PADDING) * 2 + THREADS / WARP * (int)sizeof(float));
}

// Every block repeats the norm, so for more rows a kernel of its own is quicker.
bool skinny_normalizes(int count, int cols) {
    return count <= 2 && held_bytes(count, cols) <= MAX_HELD;
}

// As many as leave the busiest block within a tenth of its least possible work. More of them share
// each load of the input, and keep more sums under way.
static int units_abreast(int units, int processors) {
    int abreast = TEAM;
    while (CEIL_DIV(units, abreast * processors) * abreast * 10 > CEIL_DIV(units, processors) * 11)
        abreast--;
    return abreast;
}

static Cut cut_work(const Queue *queue, const SkinnyArgs &args, int held) {
    Cut cut;
    const int outputs = args.outputs ? args.outputs : args.width;
    cut.units = args.kind == SKINNY_GATE ? outputs / 8 : CEIL_DIV(outputs, 16);
    cut.abreast = units_abreast(cut.units, queue->processors);
    const int room = MIN(MAX_SHARED, (int)queue->shared_limit) - held;
    const int slab_bytes =
        cut.abreast * SLAB_BYTES + (args.input ? args.count * SLAB_ROW_BYTES : 0);
    // Long stages have fewer barriers. Short ones leave less of the ring idle while they are used.
    cut.slabs = MAX_SLABS;
    while (cut.slabs > 2 &&
           (cut.slabs * cut.abreast > MAX_SLABS || cut.slabs * slab_bytes * MIN_STAGES > room ||
            cut.slabs * SLAB_COLS > args.cols))
        cut.slabs /= 2;
    cut.stage_bytes = cut.slabs * slab_bytes;
    cut.stages = MIN(MAX_STAGES, room / cut.stage_bytes);
    cut.ring_bytes = cut.stages * cut.stage_bytes;
    cut.held_cols = ROUND_UP(args.cols, cut.slabs * SLAB_COLS);
    cut.prefetched_cols = (queue->variant.prefetch_kib << 10) / (cut.abreast * 16 * 2) / 64 * 64;
    return cut;
}

template <DType TYPE>
static auto kernel_for(int eights) {
    return eights == 1   ? skinny_product<TYPE, 1>
           : eights == 2 ? skinny_product<TYPE, 2>
                         : skinny_product<TYPE, 4>;
}

void launch_skinny(Queue *queue, const SkinnyArgs *args) {
    const int eights = args->count <= 8 ? 1 : args->count <= 16 ? 2 : 4;
    const int held = args->input ? 0 : held_bytes(args->count, args->cols);
    const Cut cut = cut_work(queue, *args, held);
    // As few blocks as finish in the same number of rounds, so that they all end together.
    const int rounds = CEIL_DIV(cut.units, cut.abreast * queue->processors);
    const Grid grid = {CEIL_DIV(cut.units, cut.abreast * rounds), THREADS,
                       (size_t)(cut.ring_bytes + held)};
    launch(queue,
           args->type == DTYPE_BF16 ? kernel_for<DTYPE_BF16>(eights)
                                    : kernel_for<DTYPE_F16>(eights),
           grid, Job{*args, cut});
}
