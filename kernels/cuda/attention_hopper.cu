// Paged causal attention on Hopper, with wgmma and bulk copies, for head sizes 64 and 128.
//
// Blocks stay resident and draw pieces from the plan, longest first. A block's warps have roles:
//
//   the copier     draws the pieces, announces them, and streams their keys and values into a ring
//   the gatherer   brings each piece's queries
//   the workers    one warpgroup for decoding and two for prefill, of 64 rows each
//   the expanders  for a quantized cache, one warpgroup that turns codes into 16-bit rows in place
//
// The cache is laid out as wgmma reads shared memory, so 16 keys are one plain copy. The ring runs
// on from piece to piece, in the order of use: keys 0, keys 1, values 0, keys 2, values 1, ...
// A worker weighs one chunk while the tensor cores add the values of the chunk before, and the two
// warpgroups issue their products in turns, so that one's exponentials meet the other's products.
//
// If the keys lack their bias, a stage of the rope table's drifts follows each stage of keys.
//
// Both widths run the same instructions on a row, so that decoding and prefill round alike.
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/softmax.cuh"

namespace {

constexpr int GROUP = 4 * WARP, GROUP_ROWS = 64;
constexpr int MAX_STAGES = 8, TASKS = 3;
constexpr int FEEDER_REGISTERS = 40; // of each thread in the copier's and gatherer's warpgroup
constexpr int EXPANDER_REGISTERS = 56;

// A piece for one KV head. One without rows ends the block.
struct Task {
    Piece piece;
    Keys keys;
    Chunks chunks;
    int kv_head;
};

struct KeyStages {
    Cursor keys, drifts;
};

struct alignas(ATOM_BYTES) Control {
    Buffer stages[MAX_STAGES], announcements[TASKS], queries;
    uint64_t landed[MAX_STAGES]; // the codes, which the expanders wait for
    Task tasks[TASKS];
};

template <DType TYPE_, int SIZE_, TileKind KIND_, bool CODED_, bool BIASED_>
struct Shape {
    static constexpr DType TYPE = TYPE_;
    static constexpr TileKind KIND = KIND_;
    static constexpr bool CODED = CODED_, BIASED = BIASED_;
    static constexpr int SIZE = SIZE_, KEYS = WARPGROUP_KEYS, ROWS = TILE_ROWS(KIND, SIZE);
    static constexpr int BANDS = 1, VECTORS = SIZE / 8, ROW_BYTES = SIZE * 2;
    static constexpr int GROUPS = CEIL_DIV(ROWS, GROUP_ROWS),
                         THREADS = (1 + GROUPS + CODED) * GROUP;
    static constexpr int BLOCKS = WARPGROUP_BLOCKS(KIND, CODED);
    static constexpr int WORKER_REGISTERS = GROUPS == 1 ? 216 : CODED ? 208 : 232;

    // Offsets in shared memory. Deterministic mode keeps the totals of the segments so far: a
    // narrow block in the rows of queries that it has no use for, a wide one in its last stages.
    static constexpr int STAGE_BYTES = KEYS * ROW_BYTES, TOTAL_BYTES = ROWS * SIZE * 4;
    static constexpr int QUERY_BYTES = GROUPS * GROUP_ROWS * ROW_BYTES;
    static constexpr int BIAS_QUERIES = sizeof(Control);
    static constexpr int QUERIES = BIAS_QUERIES + BIASED * QUERY_BYTES,
                         RING = QUERIES + QUERY_BYTES;
    static constexpr int ROOM = (228 << 10) / BLOCKS - 1024; // the driver takes 1 KiB a block
    static constexpr int STAGES = MIN(MAX_STAGES, (ROOM - RING) / STAGE_BYTES);
    static constexpr int BYTES = RING + STAGES * STAGE_BYTES;
    static constexpr int TOTALS = (GROUPS == 1 ? RING : BYTES) - TOTAL_BYTES;
    static constexpr int STAGES_BESIDE_TOTALS =
        GROUPS == 1 ? STAGES : (TOTALS - RING) / STAGE_BYTES;

    static_assert(TOTALS >= QUERIES + ROWS * ROW_BYTES && STAGES_BESIDE_TOTALS >= 3);
    // A claim of more registers than the block was launched with would wait for ever.
    static_assert((FEEDER_REGISTERS + CODED * EXPANDER_REGISTERS + GROUPS * WORKER_REGISTERS) *
                      GROUP <=
                  65536 / BLOCKS / THREADS / 8 * 8 * THREADS);
};

// The scale of a lane's two rows, once a segment has ended.
struct Scales {
    float largest[2] = {NO_SCORE, NO_SCORE}, sum[2] = {0, 0};
};

} // namespace

DEVICE Control &control() {
    return *(Control *)shared_memory();
}

template <typename S>
DEVICE int stage_count(const AttentionArgs &args) {
    return args.deterministic ? S::STAGES_BESIDE_TOTALS : S::STAGES;
}

template <typename S>
DEVICE uint32_t stage_address(Cursor at) {
    return shared_address(shared_memory()) + S::RING + at.index * S::STAGE_BYTES;
}

// ---- The copier

// Fills the next stage with a chunk's keys or values, of which lane i brings the i-th sixteen.
// Keys that are not copied get masked. Such values would still be multiplied, so they are cleared.
template <typename S>
DEVICE void copy_chunk(const AttentionArgs &args, Cursor &ring, const Keys &keys, int chunk,
                       const uint16_t *from, bool values) {
    const int lane = threadIdx.x % WARP, first = chunk * S::KEYS;
    const int begin = max(keys.begin - first, 0) / 16 * 16, end = min(keys.end - first, S::KEYS);
    const Cursor at = advance(ring, stage_count<S>(args));
    wait_until_emptied(control().stages, at);
    if (values && end - begin < S::KEYS) {
        uint4 *stage = (uint4 *)(shared_memory() + S::RING + at.index * S::STAGE_BYTES);
#pragma unroll 4
        for (int i = lane; i < S::KEYS * S::VECTORS; i += WARP)
            if (swizzled_row(i, S::SIZE) < begin || swizzled_row(i, S::SIZE) >= end)
                stage[i] = {0, 0, 0, 0};
        publish_to_async();
        __syncwarp();
    }
    const uint32_t filled = shared_address(&control().stages[at.index].filled);
    if (lane == 0)
        arrive_expecting(filled, (end - begin) * S::ROW_BYTES);
    __syncwarp();

    const uint32_t to = stage_address<S>(at) + lane * 16 * S::ROW_BYTES;
    const int count = lane * 16 < begin ? 0 : min(end - lane * 16, 16);
    from += values ? S::SIZE << args.slots.block_shift : 0;
    if (count >= 8)
        copy_bulk(to, from, count / 8 * 8 * S::ROW_BYTES, filled);
    if (count > 0 && count % 8 != 0) {
#pragma unroll
        for (int atom = 0; atom < S::SIZE / 64; atom++) {
            const int offset = count / 8 * 8 * S::ROW_BYTES + atom * ATOM_BYTES;
            copy_bulk(to + offset, from + offset / 2, count % 8 * 128, filled);
        }
    }
}

// The same for codes. With `from` NULL it only hands the next stage to the expanders.
template <typename S>
DEVICE void copy_codes(const AttentionArgs &args, Cursor &ring, const Keys &keys, int chunk,
                       const uint16_t *from, bool values) {
    const int lane = threadIdx.x % WARP, first = chunk * S::KEYS + lane * 16;
    const int stride = cache_stride<S>(args);
    const bool seen = from && lane < S::KEYS / 16 && first < keys.end && first + 16 > keys.begin;
    const int parts = __popc(__ballot_sync(ALL_LANES, seen));
    const Cursor at = advance(ring, stage_count<S>(args));
    const uint32_t landed = shared_address(&control().landed[at.index]);
    wait_until_emptied(control().stages, at);
    if (lane == 0)
        arrive_expecting(landed, parts * 32 * stride);
    __syncwarp();
    if (seen)
        copy_bulk(stage_address<S>(at) + lane * 16 * S::ROW_BYTES +
                      landing_offset(args.kv_type, S::SIZE),
                  from + (values ? stride << args.slots.block_shift : 0), 32 * stride, landed);
}

template <typename S>
DEVICE void copy_task(const AttentionArgs &args, Cursor &ring, const Task &task) {
    const int lane = threadIdx.x % WARP % (S::KEYS / 16);
    const auto copy = [&](int chunk, const uint16_t *from, bool values) {
        if constexpr (S::CODED)
            copy_codes<S>(args, ring, task.keys, chunk, from, values);
        else
            copy_chunk<S>(args, ring, task.keys, chunk, from, values);
    };
    const uint16_t *from = nullptr;
#pragma unroll 1
    for (int chunk = task.chunks.begin; chunk <= task.chunks.end; chunk++) {
        const uint16_t *before = from;
        if (chunk < task.chunks.end) {
            from = sixteen_keys<S>(args, task.keys, chunk * S::KEYS + lane * 16, false);
            copy(chunk, from, false);
            if (S::BIASED)
                copy(chunk, nullptr, false);
        }
        if (chunk > task.chunks.begin)
            copy(chunk - 1, before, true);
    }
}

// A step of few rows spends most of its attention waiting for the first keys.
template <typename S>
DEVICE void prefetch_task(const AttentionArgs &args, const Task &task) {
    const int first = task.chunks.begin * S::KEYS + threadIdx.x % WARP * 16;
    if (first < min(task.chunks.end * S::KEYS, task.keys.end) && first + 16 > task.keys.begin) {
        const uint16_t *from = sixteen_keys<S>(args, task.keys, first, true);
        const int stride = cache_stride<S>(args);
        prefetch_bulk(from, 32 * stride);
        prefetch_bulk(from + (stride << args.slots.block_shift), 32 * stride);
    }
}

template <typename S>
DEVICE void announce(const AttentionArgs &args, Cursor at, int item, int items) {
    wait_until_emptied(control().announcements, at);
    if (threadIdx.x % WARP == 0) {
        Task &task = control().tasks[at.index];
        task.piece.count = 0;
        if (item < items) {
            task.piece = args.tiling->pieces[S::KIND][item / args.heads.kv];
            task.kv_head = item % args.heads.kv;
            task.keys = keys_of(args, task.piece, task.kv_head, cache_stride<S>(args));
            task.chunks = chunks_of<S>(args, task.piece, task.keys);
        }
    }
    arrive_as_warp(control().announcements[at.index].filled);
}

// One draw follows each item, so the count wraps to 0 at the last, ready for the next launch.
DEVICE int draw_item(const AttentionArgs &args, int items) {
    unsigned drawn = 0;
    if (threadIdx.x % WARP == 0 && items > (int)gridDim.x)
        drawn = atomicInc(&args.tiling->drawn, items - 1);
    return gridDim.x + __shfl_sync(ALL_LANES, drawn, 0);
}

template <typename S>
DEVICE void run_copier(const AttentionArgs &args, int items) {
    Cursor tasks, ring;
    announce<S>(args, tasks, blockIdx.x, items);
    if (S::KIND == TILE_NARROW)
        prefetch_task<S>(args, control().tasks[0]);
    wait_for_inputs();
    for (int item = blockIdx.x; item < items;) {
        copy_task<S>(args, ring, control().tasks[advance(tasks, TASKS).index]);
        item = draw_item(args, items);
        announce<S>(args, tasks, item, items);
    }
}

// ---- The gatherer

// Calls do_task(task, the place of its queries) for all that the copier announces.
template <typename Do>
DEVICE void each_task(Do do_task) {
    wait_for_inputs();
    for (Cursor tasks, queries;;) {
        const Cursor at = advance(tasks, TASKS);
        wait_until_filled(control().announcements, at);
        if (control().tasks[at.index].piece.count == 0)
            return;
        do_task(control().tasks[at.index], advance(queries, 1));
        arrive_as_warp(control().announcements[at.index].emptied);
    }
}

template <typename S>
DEVICE void gather_queries(const AttentionArgs &args, const Task &task, Cursor at) {
    constexpr int BATCH = MIN(S::ROWS, WARP); // rows, of which each lane finds one
    const int lane = threadIdx.x % WARP, vector = lane % S::VECTORS;
    const uint32_t queries = shared_address(shared_memory()) + S::QUERIES;
    wait_until_emptied(&control().queries, at);
#pragma unroll 1
    for (int first = 0; first < S::ROWS; first += BATCH) {
        const int found = head_of(args.heads, task.piece, task.kv_head, first + lane);
#pragma unroll 4
        for (int i = 0; i < BATCH; i += WARP / S::VECTORS) {
            const int row = i + lane / S::VECTORS, head = __shfl_sync(ALL_LANES, found, row);
            const uint32_t to = queries + swizzled(first + row, vector, S::SIZE) * 16;
            const size_t from = (size_t)max(head, 0) * S::SIZE + vector * 8;
            copy_async(to, args.queries + from, head >= 0);
            if (S::BIASED)
                copy_async(to - S::QUERY_BYTES, args.bias_queries + from, head >= 0);
        }
    }
    commit_copies();
    wait_for_copies<0>();
    publish_to_async();
    arrive_as_warp(control().queries.filled);
}

// ---- The expanders. Each warp has a quarter of a stage's rows.

constexpr int EXPANDED_ROWS = WARPGROUP_KEYS / 4;

template <typename S>
DEVICE void expand_codes(char *rows, const AttentionArgs &args, const Keys &keys, int first) {
#pragma unroll 1
    for (int row = 0; row < EXPANDED_ROWS; row += 16)
        expand_part<S::TYPE, S::SIZE>(rows + row * S::ROW_BYTES, args.kv_type,
                                      keys.begin - first - row, keys.end - first - row);
}

template <typename S>
DEVICE void write_drifts(char *rows, const AttentionArgs &args, const Keys &keys, int first) {
    constexpr int LANES = S::SIZE / 4, STEP = WARP / LANES; // lanes of a row, and rows of a load
    constexpr int AT_ONCE = 8;                              // loads on their way together
    // The bias's queries are zeros where nothing rotates, so any finite drift will do there.
    const int channel = threadIdx.x % LANES * 4, source = channel < args.rotated ? channel : 0;
    const float4 base = rope_of(args, keys, base_key(args, keys), source);
#pragma unroll 1
    for (int row = threadIdx.x % WARP / LANES; row < EXPANDED_ROWS; row += AT_ONCE * STEP) {
        float4 angles[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            angles[i] = rope_of(args, keys, first + row + i * STEP, source);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            ((uint2 *)rows)[swizzled(row + i * STEP, channel / 8, S::SIZE) * 2 + channel / 4 % 2] =
                drift_of(angles[i], base);
    }
}

// It goes through the stages as copy_task does.
template <typename S>
DEVICE void expand_task(const AttentionArgs &args, Cursor &ring, const Task &task) {
    enum { KEYS, DRIFTS, VALUES };
    const int row = threadIdx.x % GROUP / WARP * EXPANDED_ROWS;
#pragma unroll 1
    for (int i = 3 * task.chunks.begin; i < 3 * task.chunks.end + 3; i++) {
        const int kind = i % 3, chunk = i / 3 - (kind == VALUES);
        if (chunk < task.chunks.begin || chunk >= task.chunks.end || (kind == DRIFTS && !S::BIASED))
            continue;
        const Cursor at = advance(ring, stage_count<S>(args));
        char *rows = shared_pointer(stage_address<S>(at)) + row * S::ROW_BYTES;
        wait_for_phase(shared_address(&control().landed[at.index]), at.lap);
        if (S::BIASED && kind == DRIFTS)
            write_drifts<S>(rows, args, task.keys, chunk * S::KEYS + row);
        else
            expand_codes<S>(rows, args, task.keys, chunk * S::KEYS + row);
        publish_to_async();
        arrive_as_warp(control().stages[at.index].filled);
    }
}

// ---- The workers

DEVICE int worker_row(int r) {
    return (threadIdx.x - GROUP) / WARP * 16 + r * 8 + threadIdx.x % WARP / 4;
}

// How wgmma finds rows in the swizzled layout. Bit 62 says that an atom is 128 bytes wide. Then
// come the steps to the next eight rows and to the next atom of a row, and the address, all in
// vectors.
template <typename S>
DEVICE uint64_t descriptor(uint32_t address) {
    return 1ULL << 62 | (uint64_t)(8 * S::VECTORS) << 32 |
           (ATOM_BYTES / 16 << 16 | address / 16 % 0x4000);
}

template <typename S, DType TYPE, bool ADD, int K = 0>
DEVICE void score_from(float (&scores)[S::KEYS / 8][4], uint32_t queries, uint32_t keys) {
    constexpr int OFFSET = K / 4 * ATOM_BYTES + K % 4 * 32;
    group_product<TYPE, ADD>(scores, descriptor<S>(queries) + OFFSET / 16,
                             descriptor<S>(keys) + OFFSET / 16);
    if constexpr (K + 1 < S::SIZE / 16)
        score_from<S, TYPE, true, K + 1>(scores, queries, keys);
}

// Waits for the next stage of keys, and for that of their drifts.
template <typename S>
DEVICE KeyStages take_keys(const AttentionArgs &args, Cursor &ring) {
    KeyStages at = {advance(ring, stage_count<S>(args))};
    wait_until_filled(control().stages, at.keys);
    if (S::BIASED) {
        at.drifts = advance(ring, stage_count<S>(args));
        wait_until_filled(control().stages, at.drifts);
    }
    return at;
}

template <typename S>
DEVICE void start_scores(float (&scores)[S::KEYS / 8][4], int group, const KeyStages &at) {
    const uint32_t queries =
        shared_address(shared_memory()) + S::QUERIES + group * GROUP_ROWS * S::ROW_BYTES;
    begin_products();
    score_from<S, S::TYPE, false>(scores, queries, stage_address<S>(at.keys));
    if constexpr (S::BIASED)
        score_from<S, DTYPE_F16, true>(scores, queries - S::QUERY_BYTES,
                                       stage_address<S>(at.drifts));
    commit_products();
}

template <typename S>
DEVICE void start_values(Running<S> &rows, uint32_t (&weights)[S::KEYS / 16][4], Cursor values) {
    wait_until_filled(control().stages, values);
    begin_products();
#pragma unroll
    for (int k = 0; k < S::KEYS / 16; k++)
        group_product<S::TYPE>(rows.output[0], weights[k],
                               descriptor<S>(stage_address<S>(values)) + k * 16 * S::VECTORS);
    commit_products();
}

// Ends a segment, whose outputs are in `rows`: joins it to those before, as merge_records would.
// The result stays in `rows` if it is the `last`. Otherwise it goes to the totals.
template <typename S>
DEVICE void end_segment(Running<S> &rows, Scales &total, const Scales &ended, bool first,
                        bool last) {
    Fold by[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        by[r] = fold_of(total.largest[r], ended.largest[r]);
        total.largest[r] = by[r].largest;
        total.sum[r] = fold(by[r], total.sum[r], sum_lanes(ended.sum[r], 4));
    }
    constexpr int HOLDERS = S::ROWS / 16 * WARP;
    if (threadIdx.x - GROUP >= HOLDERS)
        return;
    float4 *totals = (float4 *)(shared_memory() + S::TOTALS) + (threadIdx.x - GROUP);
#pragma unroll 1
    for (int n = 0; first && n < S::SIZE / 8; n++)
        totals[n * HOLDERS] = {0, 0, 0, 0};
#pragma unroll
    for (int n = 0; n < S::SIZE / 8; n++) {
        float(&own)[4] = rows.output[0][n];
        const float4 before = totals[n * HOLDERS];
        const float4 now = {fold(by[0], before.x, own[0]), fold(by[0], before.y, own[1]),
                            fold(by[1], before.z, own[2]), fold(by[1], before.w, own[3])};
        if (last)
            own[0] = now.x, own[1] = now.y, own[2] = now.z, own[3] = now.w;
        else
            totals[n * HOLDERS] = now, own[0] = own[1] = own[2] = own[3] = 0;
    }
}

// Takes the scale out of the rows, which begin anew.
template <typename S>
DEVICE Scales take_scales(Running<S> &rows) {
    const Scales scales = {{rows.largest[0], rows.largest[1]}, {rows.sum[0], rows.sum[1]}};
    rows.largest[0] = rows.largest[1] = NO_SCORE;
    rows.sum[0] = rows.sum[1] = 0;
    return scales;
}

// Leaves the task's rows in `rows`, with their sums complete in every lane.
template <typename S>
DEVICE void sum_chunks(const AttentionArgs &args, const Task &task, Running<S> &rows, int group,
                       Cursor &ring) {
    Buffer *const stages = control().stages;
    const Chunks chunks = {uniform(task.chunks.begin), uniform(task.chunks.end)};
    const int positions[2] = {position_of(args.heads, task.piece, worker_row(0)),
                              position_of(args.heads, task.piece, worker_row(1))};
    // Every row sees all the keys from the one up to the other.
    const int first_clear = uniform(task.keys.end - args.window);
    const int last_clear = uniform(position_of(args.heads, task.piece, 0));
    float scores[1][S::KEYS / 8][4], shrink[2];
    uint32_t weights[1][S::KEYS / 16][4];

    const auto weigh = [&](int chunk, const KeyStages &at) {
        pin(scores[0]);
        arrive_as_warp(stages[at.keys.index].emptied);
        if (S::BIASED)
            arrive_as_warp(stages[at.drifts.index].emptied);
        if (chunk + 1 == chunks.end)
            arrive_as_warp(control().queries.emptied);
        const int first_key = chunk * S::KEYS;
        if (first_key < first_clear || first_key + S::KEYS - 1 > last_clear) {
            mask_row<S>(scores, 0, positions[0] - first_key, args.window);
            mask_row<S>(scores, 1, positions[1] - first_key, args.window);
        }
        shrink[0] = weigh_row<S>(scores, rows, 0, args.scale * LOG2_E);
        shrink[1] = weigh_row<S>(scores, rows, 1, args.scale * LOG2_E);
        pin(scores[0]);
    };
    const auto pack_weights = [&] {
        pack_row<S>(weights, scores, 0);
        pack_row<S>(weights, scores, 1);
        pin(weights[0]);
        pin(rows.output[0]);
    };
    const auto finish_values = [&](Cursor values) {
        wait_for_products<0>();
        pin(rows.output[0]);
        arrive_as_warp(stages[values.index].emptied);
    };

    KeyStages keys = take_keys<S>(args, ring);
    start_scores<S>(scores[0], group, keys);
    wait_for_products<0>();
    weigh(chunks.begin, keys);
    pack_weights();

    Scales total;
    bool first_segment = true;
#pragma unroll 1
    for (int chunk = chunks.begin + 1; chunk < chunks.end; chunk++) {
        keys = take_keys<S>(args, ring);
        const Cursor values = advance(ring, stage_count<S>(args));
        if (S::GROUPS == 2)
            meet_at(1 + group, 2 * GROUP);
        start_scores<S>(scores[0], group, keys);
        start_values<S>(rows, weights[0], values);
        if (S::GROUPS == 2)
            pass_by(2 - group, 2 * GROUP);

        const bool new_segment = args.deterministic && chunk % (SEGMENT_KEYS / S::KEYS) == 0;
        const Scales ended = new_segment ? take_scales(rows) : Scales{};
        wait_for_products<1>();
        weigh(chunk, keys);
        // This has long been true. But ptxas moves a wait for products to the top of its basic
        // block, ahead of the weighing that they should overlap, and this loop ends that block.
        wait_until_filled(stages, values);
        finish_values(values);
        if (new_segment) {
            end_segment<S>(rows, total, ended, first_segment, false);
            first_segment = false;
        }
        scale_row<S>(rows, 0, shrink[0]);
        scale_row<S>(rows, 1, shrink[1]);
        pack_weights();
    }
    const Cursor values = advance(ring, stage_count<S>(args));
    start_values<S>(rows, weights[0], values);
    finish_values(values);

    if (!first_segment)
        end_segment<S>(rows, total, take_scales(rows), false, true);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        rows.largest[r] = first_segment ? rows.largest[r] : total.largest[r];
        rows.sum[r] = first_segment ? sum_lanes(rows.sum[r], 4) : total.sum[r];
    }
}

// Neighbouring lanes trade halves, so that a quad stores whole sectors of 32 bytes.
template <typename S>
DEVICE void store_row(uint16_t *output, int head, const Running<S> &rows, int r) {
    const int member = threadIdx.x % 4, at = r * 2;
    const bool odd = member % 2;
    uint2 *to = (uint2 *)output + (size_t)max(head, 0) * S::SIZE / 4 + odd * 2 + member / 2;
#pragma unroll
    for (int n = 0; n < S::SIZE / 8; n += 2) {
        const float(&low)[4] = rows.output[0][n], (&high)[4] = rows.output[0][n + 1];
        const uint32_t a = pack(S::TYPE, low[at], low[at + 1]);
        const uint32_t b = pack(S::TYPE, high[at], high[at + 1]);
        const uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? a : b, 1);
        if (head >= 0)
            to[n * 2] = {odd ? traded : a, odd ? b : traded};
    }
}

template <typename S>
DEVICE void attend(const AttentionArgs &args, const Task &task, Cursor queries, int group,
                   Cursor &ring) {
    Running<S> rows = {};
    take_scales(rows);
    wait_until_filled(&control().queries, queries);
    if (uniform(task.chunks.begin < task.chunks.end))
        sum_chunks<S>(args, task, rows, group, ring);
    else
        arrive_as_warp(control().queries.emptied);

#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int head = head_of(args.heads, task.piece, task.kv_head, worker_row(r));
        const size_t record = (task.piece.record + worker_row(r)) * args.heads.kv + task.kv_head;
        if (task.piece.shares == 1) {
            finish_row<S>(args, rows, r, head, task.kv_head);
            store_row<S>(args.output, head, rows, r);
        } else if (head >= 0) {
            store_record<S>(args.records + record * RECORD_FLOATS(S::SIZE), rows, r);
        }
    }
}

template <typename S>
DEVICE void run_worker(const AttentionArgs &args, int group) {
    // Warpgroup g waits for its turn at barrier 1 + g, and the first turn is warpgroup 0's.
    if (S::GROUPS == 2 && group == 1)
        pass_by(1, 2 * GROUP);
    Cursor ring;
    each_task([&](const Task &task, Cursor at) { attend<S>(args, task, at, group, ring); });
    if (S::GROUPS == 2 && group == 0)
        meet_at(1, 2 * GROUP);
}

// ---- The block

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    attend_on_hopper(const AttentionArgs args) {
    let_next_start(); // so that the next product's weights load during attention
    const int items = args.tiling->piece_counts[S::KIND] * args.heads.kv;
    if ((int)blockIdx.x >= items)
        return;
    if (shared_address(shared_memory()) % ATOM_BYTES != 0)
        __trap();
    if (threadIdx.x == 0) {
        init_buffers(control().stages, S::STAGES, S::CODED ? 4 : 1, 4 * S::GROUPS);
        init_buffers(control().announcements, TASKS, 1, 4 * (S::GROUPS + S::CODED) + 1);
        init_buffers(&control().queries, 1, 1, 4 * S::GROUPS);
        for (int i = 0; S::CODED && i < S::STAGES; i++)
            init_barrier(shared_address(&control().landed[i]), 1);
    }
    // The rows that a narrow tile lacks affect no other. As zeros they draw the least power.
    for (int i = S::ROWS * S::VECTORS + threadIdx.x; i < GROUP_ROWS * S::VECTORS; i += S::THREADS) {
        ((uint4 *)(shared_memory() + S::QUERIES))[i] = {0, 0, 0, 0};
        if (S::BIASED)
            ((uint4 *)(shared_memory() + S::BIAS_QUERIES))[i] = {0, 0, 0, 0};
    }
    publish_to_async();
    __syncthreads();

    const int warp = uniform(threadIdx.x / WARP);
    if (warp < 4) {
        give_up_registers<FEEDER_REGISTERS>();
        if (warp == 0)
            run_copier<S>(args, items);
        else if (warp == 1)
            each_task([&](const Task &task, Cursor at) { gather_queries<S>(args, task, at); });
    } else if (S::CODED && warp >= 4 + 4 * S::GROUPS) {
        give_up_registers<EXPANDER_REGISTERS>();
        Cursor ring;
        each_task([&](const Task &task, Cursor) { expand_task<S>(args, ring, task); });
    } else {
        claim_registers<S::WORKER_REGISTERS>();
        run_worker<S>(args, S::GROUPS == 1 ? 0 : warp / 4 - 1);
    }
}

template <typename S>
static void launch_blocks(Queue *queue, const AttentionArgs &args, int blocks) {
    launch(queue, attend_on_hopper<S>,
           {MIN(blocks, queue->processors * S::BLOCKS), S::THREADS, S::BYTES}, args);
}

template <DType TYPE, int SIZE, TileKind KIND>
static void launch_shape(Queue *queue, const AttentionArgs &args, int blocks) {
    if (args.bias_queries)
        launch_blocks<Shape<TYPE, SIZE, KIND, true, true>>(queue, args, blocks);
    else if (args.kv_type != KV_FLOATS)
        launch_blocks<Shape<TYPE, SIZE, KIND, true, false>>(queue, args, blocks);
    else
        launch_blocks<Shape<TYPE, SIZE, KIND, false, false>>(queue, args, blocks);
}

template <DType TYPE>
static void launch_type(Queue *queue, const AttentionArgs &args, TileKind kind, int blocks) {
    const bool small = args.heads.size == 64;
    const auto launcher = kind == TILE_NARROW ? small ? launch_shape<TYPE, 64, TILE_NARROW>
                                                      : launch_shape<TYPE, 128, TILE_NARROW>
                          : small ? launch_shape<TYPE, 64, TILE_WIDE>
                                              : launch_shape<TYPE, 128, TILE_WIDE>;
    launcher(queue, args, blocks);
}

void launch_hopper_attention(Queue *queue, const AttentionArgs *args, TileKind kind, int blocks) {
    if (args->type == DTYPE_BF16)
        launch_type<DTYPE_BF16>(queue, *args, kind, blocks);
    else
        launch_type<DTYPE_F16>(queue, *args, kind, blocks);
}
