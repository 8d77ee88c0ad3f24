// The skinny product of skinny.cu for quantized weights, with the same units, and the same work
// before and after it.
//
// Decoding takes far more instructions than copying, so here all eight warps do both. A block takes
// some units abreast, and up to four warps share each of them, chunk by chunk in turns. Each warp
// streams its own chunks through a ring of stages. A small input is held whole, and then the warps
// meet only at the end of a round. A larger one comes with the stages.
//
// More than 32 rows take several passes over the weights, each with blocks of its own.
#include "kernels/cuda/quantized/chunk.cuh"
#include "kernels/cuda/skinny.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int MIN_STAGES = 3;
constexpr int HALF_SHARED = 113 << 10, MAX_HELD = 33 << 10;
constexpr int GROUP_BYTES = 16 * sizeof(uint32_t), MAX_TABLES = MAX_SCATTERED_GROUPS * GROUP_BYTES;
constexpr int INPUT_PADDING = 16; // bytes that put neighbouring rows on different banks

static_assert(THREADS == FLAT_THREADS, "the norm must sum as norm_rows does");

// How the launch cuts the work. Shared memory has the ring, a held input, the warps' sums, and
// the tables of scattered units. A
// stage has a chunk for each warp, and then the input unless that is held.
struct Cut {
    ChunkShape chunk;
    int abreast, split_shift; // units in a round, and log2 of the warps for each
    int blocks, pass_rows;    // of one pass
    int stage_cols, round_stages;
    int chunk_bytes, stage_bytes, stages, ring_bytes;
    int fixed_form; // its number among FIXED_FORMS, if it is there
    bool holds;
    int input_stride, sums_at, tables_at, table_bytes; // bytes
    int prefetched_cols;                               // of the first round, beyond the ring
};

struct Job : StreamArgs {
    Packed common; // one of the parts, for what they all agree on
    Cut cut;
};

// The forms that get straight code for up to eight rows: FP8, four bits in groups of 64 or more
// without and with zeros, Q4_0, MXFP4, NVFP4, Q4_K, Q6_K and act-order. Branches would take as long
// as the work.
#define FIXED_FORMS(X)                                                                             \
    X(1, CODES_E4M3, 8, 4, SCALES)                                                                 \
    X(2, CODES_INTEGER, 4, 4, SCALES)                                                              \
    X(3, CODES_INTEGER, 4, 4, SCALES | ZEROS)                                                      \
    X(4, CODES_INTEGER, 4, 2, SCALES)                                                              \
    X(5, CODES_E2M1, 4, 2, FACTORS, FACTORS_E8M0)                                                  \
    X(6, CODES_E2M1, 4, 1, SCALES | FACTORS, FACTORS_E4M3)                                         \
    X(7, CODES_INTEGER, 4, 2, SCALES | MINS | FACTORS | MIN_FACTORS, FACTORS_INT8)                 \
    X(8, CODES_INTEGER, 6, 1, SCALES | FACTORS, FACTORS_INT8)                                      \
    X(9, CODES_INTEGER, 4, 4, SCATTERED)

// What stays the same for a thread.
struct Role {
    int first_row, count; // of the pass
    int own, split;       // which of the round's units the warp works on, and which of its warps
    int chunk_at;         // in a stage
};

// A stage's place in the block's work, and in the ring. `unit` is the first of its round.
struct Cursor {
    int unit, col;
    int offset;
};

// A lane copies up to two vectors of each strip's codes, and one of the sides. From the columns in
// `ends` on, and in a round without a unit, it stores zeros in their place.
struct Loader {
    Cursor at; // the stage to fill next
    const char *codes[2], *side;
    int side_step;
    int ends[2], side_end;
};

} // namespace

DEVICE bool is_fp8(const Job &job) {
    return job.cut.chunk.form.codes == CODES_E4M3;
}

DEVICE Cursor first_stage(const Job &job) {
    return {(int)blockIdx.x % job.cut.blocks * job.cut.abreast, 0, 0};
}

DEVICE void next_stage(const Job &job, Cursor &at) {
    at.offset += job.cut.stage_bytes;
    at.offset = at.offset == job.cut.ring_bytes ? 0 : at.offset;
    at.col += job.cut.stage_cols;
}

// Moves on to the next round if this one is over, and tells whether it was.
DEVICE bool turn_round(const Job &job, Cursor &at) {
    if (at.col < job.skinny.cols)
        return false;
    at = {at.unit + job.cut.blocks * job.cut.abreast, 0, at.offset};
    return true;
}

DEVICE bool has_unit(const Job &job, const Role &role, const Cursor &at) {
    return role.own < job.cut.abreast && at.unit + role.own < job.units;
}

DEVICE int own_unit(const Job &job, const Role &role, const Cursor &at) {
    return job.first_unit + at.unit + role.own;
}

// ---- Loading

DEVICE void find_side(const Job &job, const Unit &unit, int col, Loader &loader) {
    const ChunkShape &shape = job.cut.chunk;
    if (job.common.scattered) {
        const int first = col + threadIdx.x % WARP * 4;
        loader.side = (const char *)(job.parts[unit.low_part].groups + first);
        loader.side_step = job.cut.stage_cols * sizeof(int32_t);
        loader.side_end = job.skinny.cols - first;
        return;
    }
    const int byte = threadIdx.x % WARP / 2 * 16;
    if (byte >= shape.side_bytes)
        return;
    int plane = PLANE_SCALES, within = byte;
#pragma unroll
    for (int next = PLANE_MINS; next < LAID_OUT_PLANES; next++)
        if (byte >= shape.side_at[next])
            plane = next, within = byte - shape.side_at[next];
    const bool high = threadIdx.x % 2;
    const Side &side = job.parts[high ? unit.high_part : unit.low_part].sides[plane];
    const int value_bytes = STRIP_ROWS * side.size;
    const int index = (col >> side.shift) + (within >> (__ffs(value_bytes) - 1));
    loader.side = side_at(side, high ? unit.high : unit.low, index) + (within & (value_bytes - 1));
    loader.side_step = (job.cut.stage_cols >> side.shift) * side.next_bytes;
    loader.side_end = job.skinny.cols - col;
}

DEVICE void find_weights(const Job &job, const Role &role, Loader &loader) {
    loader.ends[0] = loader.ends[1] = loader.side_end = 0;
    // Any sooner, and the next kernel's reads would compete instead of filling the gap.
    if (loader.at.unit >= job.units)
        let_next_start();
    if (!has_unit(job, role, loader.at))
        return;
    const Unit unit = locate(job.skinny, own_unit(job, role, loader.at));
    const int lane = threadIdx.x % WARP, col = role.split * CHUNK_WIDTH;
    const int slab_vectors = SLAB_WIDTH * job.cut.chunk.form.bits / 16;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const Packed &part = job.parts[i ? unit.high_part : unit.low_part];
        const int row = i ? unit.high : unit.low;
        loader.codes[i] = is_fp8(job) ? plain_codes_at(part, row + lane / 4, col + lane % 4 * 16)
                                      : slab_at(part, row, col) + lane * 16;
    }
#pragma unroll
    for (int i = 0; i < 2; i++)
        loader.ends[i] = job.skinny.cols - col - (is_fp8(job) ? lane % 4 * 16 : 0) -
                         (i * WARP + lane >= slab_vectors ? SLAB_WIDTH : 0);
    find_side(job, unit, col, loader);
}

template <typename F>
DEVICE void copy_chunk(const Job &job, const Role &role, const F &form, Loader &loader) {
    const int lane = threadIdx.x % WARP, code_bytes = CHUNK_WIDTH * form.bits;
    const bool plain = form.codes == CODES_E4M3;
    const uint32_t to =
        shared_address(shared_memory()) + role.chunk_at + lane * 16 + loader.at.offset;
#pragma unroll
    for (int i = 0; i < 4; i++)
        if ((i / 2 * WARP + lane) * 16 < code_bytes)
            copy_async(to + i % 2 * code_bytes + i / 2 * WARP * 16,
                       loader.codes[i % 2] + i / 2 * (plain ? SLAB_WIDTH : WARP * 16),
                       loader.at.col < loader.ends[i / 2]);
    if (lane * 8 < job.cut.chunk.side_bytes)
        copy_async(to + 2 * code_bytes, loader.side, loader.at.col < loader.side_end);
    const unsigned step = job.cut.stage_cols * (plain ? 1 : form.bits);
    loader.codes[0] += step;
    loader.codes[1] += step;
    loader.side += (unsigned)loader.side_step;
}

// One stage's columns, with zeros past the end, to byte `to` of shared memory.
DEVICE void copy_input(const Job &job, const Role &role, int to, int first_col) {
    const SkinnyArgs &args = job.skinny;
    const int shift = 4 + job.cut.split_shift, vector = threadIdx.x & ((1 << shift) - 1);
    const int col = first_col + vector * 8, first = threadIdx.x >> shift, step = THREADS >> shift;
    const uint16_t *from = args.input + (size_t)(role.first_row + first) * args.cols + col;
    to += shared_address(shared_memory()) + vector * 16;
#pragma unroll 1
    for (int row = first; row < role.count; row += step, from += step * args.cols)
        copy_async(to + row * job.cut.input_stride, from, col < args.cols);
}

DEVICE int input_in_stage(const Job &job) {
    return WARPS * job.cut.chunk_bytes;
}

// What follows the ring goes to the L2 cache: FP8 by rows, and the others by strips.
DEVICE void prefetch_codes(const Job &job, const Role &role, const Loader &loader) {
    const int cols = min(job.cut.prefetched_cols, job.skinny.cols - loader.at.col);
    if (cols == 0 || role.split != 0 || !has_unit(job, role, loader.at) ||
        threadIdx.x % (is_fp8(job) ? 4 : WARP) != 0)
        return;
    const int bytes = is_fp8(job) ? cols : ROUND_UP(cols, SLAB_WIDTH) * job.cut.chunk.form.bits;
    prefetch_bulk(loader.codes[0], bytes);
    prefetch_bulk(loader.codes[1], bytes);
}

// All stages but one, and none of the input.
DEVICE Loader fill_ring(const Job &job, const Role &role) {
    const char *any = job.common.codes;
    Loader loader = {first_stage(job), {any, any}, any};
#pragma unroll 1
    for (int filled = 0;; filled++) {
        if (turn_round(job, loader.at) || filled == 0)
            find_weights(job, role, loader);
        if (filled == job.cut.stages - 1)
            break;
        copy_chunk(job, role, job.cut.chunk.form, loader);
        commit_copies();
        next_stage(job, loader.at);
    }
    prefetch_codes(job, role, loader);
    return loader;
}

DEVICE uint2 *own_table(const Job &job, const Role &role) {
    return (uint2 *)(shared_memory() + job.cut.tables_at + role.own * job.cut.table_bytes);
}

// A barrier must follow.
template <DType TYPE>
DEVICE void fill_table(const Job &job, const Role &role, const Cursor &at) {
    if (!job.common.scattered || !has_unit(job, role, at))
        return;
    const Unit unit = locate(job.skinny, own_unit(job, role, at));
    const Packed &part = job.parts[unit.low_part];
    const int groups = part.sides[PLANE_SCALES].count, row = threadIdx.x % STRIP_ROWS;
    const int threads = WARP << job.cut.split_shift;
#pragma unroll 2
    for (int group = (threadIdx.x & (threads - 1)) / STRIP_ROWS; group < groups;
         group += threads / STRIP_ROWS)
        own_table(job, role)[table_index(row, group, groups)] = {
            table_word<TYPE>(part, unit.low + row, group),
            table_word<TYPE>(part, unit.high + row, group)};
}

template <DType TYPE>
DEVICE void hold_normed(const Job &job, const Role &role) {
    const SkinnyArgs &args = job.skinny;
    char *held = shared_memory() + job.cut.ring_bytes;
    float *sums = (float *)(shared_memory() + job.cut.sums_at);
#pragma unroll 1
    for (int row = 0; row < role.count; row++, held += job.cut.input_stride, sums += WARPS) {
        const int past = args.cols * 2 + threadIdx.x * 16;
        if (past < job.cut.input_stride)
            *(uint4 *)(held + past) = {0, 0, 0, 0};
        normalize_row(TYPE, (uint16_t *)held, args.normed, row, sums);
    }
}

// All of it if it is held, and else that of the stages in the ring.
DEVICE void copy_first_input(const Job &job, const Role &role) {
    const Cut &cut = job.cut;
    Cursor at = first_stage(job);
#pragma unroll 1
    for (int i = 0; i < (cut.holds ? cut.round_stages : cut.stages - 1); i++) {
        copy_input(job, role,
                   cut.holds ? cut.ring_bytes + at.col * 2 : at.offset + input_in_stage(job),
                   at.col);
        next_stage(job, at);
        turn_round(job, at);
    }
    commit_copies();
    wait_for_copies<0>();
}

// Rings have 8, 6, 4 or 3 stages, since a wait takes a constant.
DEVICE void wait_for_stage(int stages) {
    wait_for_copies<6>();
    if (stages < 8)
        wait_for_copies<4>();
    if (stages < 6)
        wait_for_copies<2>();
    if (stages < 4)
        wait_for_copies<1>();
}

// ---- Multiplying

// Goes on until the multiplying or the loading comes to the end of a round.
template <DType TYPE, int EIGHTS, typename F>
DEVICE void run_stages(float (&sums)[EIGHTS][4], const Job &job, const Role &role, const F &form,
                       Cursor &at, Loader &loader) {
    const Cut &cut = job.cut;
    const bool holds = EIGHTS == 1 && cut.holds, works = has_unit(job, role, at);
    const bool plain = form.codes == CODES_E4M3;
    const SidePlaces places = find_places(cut.chunk, job.common);
    const uint2 *table = own_table(job, role) +
                         table_index(threadIdx.x % WARP / 4, 0, cut.table_bytes / GROUP_BYTES);
    int inputs[EIGHTS];
#pragma unroll
    for (int n = 0; n < EIGHTS; n++)
        inputs[n] = (holds ? cut.ring_bytes : input_in_stage(job)) +
                    min(n * 8 + input_row_to_load(plain), role.count - 1) * cut.input_stride +
                    role.split * CHUNK_WIDTH * 2 + input_offset_to_load(plain);
#pragma unroll 1
    while (max(at.col, loader.at.col) < job.skinny.cols) {
        // After the barrier one stage has come, and the one before it has been used.
        wait_for_stage(cut.stages);
        if (holds) {
            __syncwarp();
        } else {
            __syncthreads();
            if (loader.at.unit < job.units)
                copy_input(job, role, loader.at.offset + input_in_stage(job), loader.at.col);
        }
        copy_chunk(job, role, form, loader);
        commit_copies();
        if (works) {
            const char *codes = shared_memory() + at.offset + role.chunk_at, *rows[EIGHTS];
#pragma unroll
            for (int n = 0; n < EIGHTS; n++)
                rows[n] = shared_memory() + inputs[n] + (holds ? at.col * 2 : at.offset);
            const Chunk chunk = {
                codes, codes + 2 * CHUNK_WIDTH * form.bits, cut.chunk, places, job.common, table};
            multiply_chunk<TYPE>(sums, chunk, form, rows);
        }
        next_stage(job, loader.at);
        next_stage(job, at);
    }
}

template <DType TYPE, int EIGHTS>
DEVICE void run_any_form(float (&sums)[EIGHTS][4], const Job &job, const Role &role, Cursor &at,
                         Loader &loader) {
#define RUN_FIXED(number, ...)                                                                     \
    if (job.cut.fixed_form == (number))                                                            \
        return run_stages<TYPE>(sums, job, role, Fixed<__VA_ARGS__>(), at, loader);
    if constexpr (EIGHTS == 1) {
        FIXED_FORMS(RUN_FIXED)
    }
    run_stages<TYPE>(sums, job, role, job.cut.chunk.form, at, loader);
}

// ---- Finishing. A unit's warps take turns at the lanes' pairs of sums, which input_row numbers.

DEVICE Extras extras_for(const Job &job, const Role &role, const Cursor &at, int pair,
                         int lanes_position) {
    const int row = input_row(pair), position = __shfl_sync(ALL_LANES, lanes_position, row % WARP);
    if (!has_unit(job, role, at) || row >= role.count)
        return {};
    return load_extras(job.skinny, locate(job.skinny, own_unit(job, role, at)),
                       role.first_row + row, position);
}

template <DType TYPE>
DEVICE void store_narrow(const Job &job, const Unit &unit, int row, float low, float high) {
    uint16_t *output =
        (uint16_t *)job.skinny.output + (size_t)row * job.narrow_stride + threadIdx.x % WARP / 4;
    output[unit.low] = narrow(TYPE, low);
    output[unit.high] = narrow(TYPE, high);
}

// The warps' sums are added in the order of the warps. `extras` are those of the first turn.
template <DType TYPE, int EIGHTS>
DEVICE void finish_round(const float (&sums)[EIGHTS][4], const Job &job, const Role &role,
                         const Cursor &at, Extras biases, Extras extras, int lanes_position) {
    const int splits = 1 << job.cut.split_shift, index = own_unit(job, role, at);
    float2 *own = (float2 *)(shared_memory() + job.cut.sums_at) + threadIdx.x;
    __syncthreads(); // the last round's have been read
#pragma unroll
    for (int pair = 0; pair < EIGHTS * 2; pair++)
        own[pair * THREADS] = {sums[pair / 2][pair % 2], sums[pair / 2][2 + pair % 2]};
    __syncthreads();
    if (!has_unit(job, role, at))
        return;
    const Unit unit = locate(job.skinny, index);
#pragma unroll 1
    for (int pair = role.split; pair < EIGHTS * 2; pair += splits) {
        const Extras next = extras_for(job, role, at, pair + splits, lanes_position);
        float low = 0, high = 0;
#pragma unroll
        for (int split = 0; split < 4; split++) {
            if (split < splits) {
                const float2 part = own[pair * THREADS + (split - role.split) * WARP];
                low += part.x, high += part.y;
            }
        }
        const int row = role.first_row + input_row(pair);
        if (input_row(pair) < role.count && job.narrow_stride)
            store_narrow<TYPE>(job, unit, row, low, high);
        else if (input_row(pair) < role.count)
            finish<TYPE>(job.skinny, index, unit, row, low, high, biases, extras);
        extras = next;
    }
}

template <DType TYPE, int EIGHTS>
DEVICE void run_rounds(const Job &job, const Role &role, Loader &loader, int lanes_position) {
    for (Cursor at = first_stage(job); at.unit < job.units;) {
        // These loads are on their way during the whole round.
        const Extras extras = extras_for(job, role, at, role.split, lanes_position);
        Extras biases = {};
        if (has_unit(job, role, at))
            biases = load_biases(job.skinny, locate(job.skinny, own_unit(job, role, at)));
        float sums[EIGHTS][4] = {};
        while (at.col < job.skinny.cols) {
            run_any_form<TYPE>(sums, job, role, at, loader);
            if (turn_round(job, loader.at))
                find_weights(job, role, loader);
        }
        finish_round<TYPE>(sums, job, role, at, biases, extras, lanes_position);
        turn_round(job, at);
        if (job.common.scattered) {
            fill_table<TYPE>(job, role, at);
            __syncthreads();
        }
    }
    wait_for_copies<0>();
}

template <DType TYPE, int EIGHTS>
static __global__ void __launch_bounds__(THREADS, EIGHTS == 4 ? 1 : 2)
    stream_product(const __grid_constant__ Job job) {
    const SkinnyArgs &args = job.skinny;
    const Cut &cut = job.cut;
    const int warp = uniform(threadIdx.x / WARP), lane = threadIdx.x % WARP;
    const int first_row = blockIdx.x / cut.blocks * cut.pass_rows;
    const Role role = {first_row, min(cut.pass_rows, args.count - first_row),
                       warp >> cut.split_shift, warp & ((1 << cut.split_shift) - 1),
                       warp * cut.chunk_bytes};
    Loader loader = fill_ring(job, role);
    fill_table<TYPE>(job, role, first_stage(job));
    if (!args.input && (int)flat_index() * 8 < args.cols)
        prefetch(args.normed.norm.weight + flat_index() * 8);
    wait_for_inputs();

    const int position = args.kind == SKINNY_ROTATE && lane < role.count
                             ? args.heads.rows[first_row + lane].position
                             : 0;
    if (EIGHTS == 1 && !args.input)
        hold_normed<TYPE>(job, role);
    else
        copy_first_input(job, role);
    __syncthreads();
    run_rounds<TYPE, EIGHTS>(job, role, loader, position);
}

// ---- The launch

static int fixed_form_for(const Form &form) {
    const auto is = [&](const Form &fixed) { return memcmp(&fixed, &form, sizeof form) == 0; };
#define FIND_FIXED(number, ...)                                                                    \
    if (is({__VA_ARGS__}))                                                                         \
        return number;
    FIXED_FORMS(FIND_FIXED)
    return 0;
}

static int split_shift_for(int abreast) {
    return abreast <= 2 ? 2 : abreast <= 4 ? 1 : 0;
}

// The cost of a column is a warp's turn at it, and the bytes that the block loads for it. This is
// the only choice that affects the order of a sum.
static int units_abreast(const Queue *queue, const Job &job) {
    const int rows = job.skinny.in_order ? 16 : MIN(job.skinny.count, MAX_SKINNY_ROWS);
    const auto cost = [&](int abreast) {
        return CEIL_DIV(job.units, abreast * queue->processors) *
               ((128 >> split_shift_for(abreast)) +
                2 * (abreast * job.common.encoding.bits + rows));
    };
    int best = 1;
    for (int abreast = 2; abreast <= WARPS && abreast * job.cut.table_bytes <= MAX_TABLES;
         abreast++)
        best = cost(abreast) < cost(best) ? abreast : best;
    return best;
}

static int eights_for(int rows) {
    return rows <= 8 ? 1 : 4;
}

// Returns the bytes that it takes. Where it can, it leaves half of them to the next kernel.
static int share_out_memory(const Queue *queue, const SkinnyArgs &args, Cut &cut) {
    const int cols = cut.stage_cols, eights = eights_for(cut.pass_rows);
    const int held_stride = ROUND_UP(args.cols, cols) * 2 + INPUT_PADDING;
    cut.holds = !args.input || (args.count <= 8 && args.count * held_stride <= MAX_HELD);
    cut.input_stride = cut.holds ? held_stride : cols * 2 + INPUT_PADDING;
    const int input_bytes = cut.pass_rows * cut.input_stride, held = cut.holds ? input_bytes : 0;
    const int sums = eights * THREADS * (int)sizeof(float4);
    const int rest = held + sums + cut.abreast * cut.table_bytes;
    cut.stage_bytes = WARPS * cut.chunk_bytes + input_bytes - held;
    const int limit = (int)queue->shared_limit;
    const bool shares = eights == 1 && rest + 4 * cut.stage_bytes <= HALF_SHARED;
    const int room = shares ? MIN(HALF_SHARED, limit) : limit;
    const int fit = (room - rest) / cut.stage_bytes;
    cut.stages = fit > 4 ? MIN(fit, 8) / 2 * 2 : fit;
    cut.ring_bytes = cut.stages * cut.stage_bytes;
    cut.sums_at = cut.ring_bytes + held;
    cut.tables_at = cut.sums_at + sums;
    return cut.ring_bytes + rest;
}

// Passes of eight rows fit the 99 KiB that every GPU has.
constexpr int MAX_STAGE_WEIGHTS = WARPS * 2 * (CHUNK_WIDTH * 8 + MAX_SIDE_BYTES);
static_assert(MIN_STAGES * MAX_STAGE_WEIGHTS + MAX_HELD + THREADS * 16 <= 99 << 10);
static_assert(MAX_TABLES <= MIN_STAGES * WARPS * 2 * CHUNK_WIDTH * 4, "they have four bits less");
static_assert(MIN_STAGES * 8 * (4 * CHUNK_WIDTH * 2 + INPUT_PADDING) <= MAX_HELD);

template <DType TYPE>
static auto kernel_for(int eights) {
    return eights == 1 ? stream_product<TYPE, 1> : stream_product<TYPE, 4>;
}

void launch_stream(Queue *queue, const StreamArgs *args) {
    const SkinnyArgs &skinny = args->skinny;
    if (args->units == 0)
        return;
    Job job = {*args, args->parts[args->first_part]};
    Cut &cut = job.cut;
    cut.chunk = shape_chunk(job.common);
    cut.fixed_form = fixed_form_for(cut.chunk.form);
    const int code_bytes = CHUNK_WIDTH * cut.chunk.form.bits;
    cut.chunk_bytes = 2 * (code_bytes + cut.chunk.side_bytes);
    cut.table_bytes = job.common.scattered ? job.common.sides[PLANE_SCALES].count * GROUP_BYTES : 0;
    cut.abreast = units_abreast(queue, job);
    cut.split_shift = split_shift_for(cut.abreast);
    cut.stage_cols = CHUNK_WIDTH << cut.split_shift;
    cut.round_stages = CEIL_DIV(skinny.cols, cut.stage_cols);
    // As few blocks as finish in the same number of rounds, so that they all end together.
    const int rounds = CEIL_DIV(job.units, cut.abreast * queue->processors);
    cut.blocks = CEIL_DIV(job.units, cut.abreast * rounds);
    cut.prefetched_cols =
        (queue->variant.prefetch_kib << 10) / (cut.abreast * 2 * code_bytes) * CHUNK_WIDTH;
    cut.pass_rows = MIN(skinny.count, MAX_SKINNY_ROWS);
    int shared_bytes = share_out_memory(queue, skinny, cut);
    while (cut.stages < MIN_STAGES) {
        cut.pass_rows = cut.pass_rows > 16 ? 16 : 8;
        shared_bytes = share_out_memory(queue, skinny, cut);
    }
    const int eights = eights_for(cut.pass_rows);
    launch(
        queue,
        skinny.type == DTYPE_BF16 ? kernel_for<DTYPE_BF16>(eights) : kernel_for<DTYPE_F16>(eights),
        {cut.blocks * CEIL_DIV(skinny.count, cut.pass_rows), THREADS, (size_t)shared_bytes}, job);
}
