// Decoding over a quantized cache, on any GPU. Its time is that of reading the codes once.
//
// A block takes a narrow piece, and its warps take sixteen keys each, in turns. A warp streams its
// own parts through a ring of its own, so there is no barrier until the warps join their rows. The
// codes become levels in registers, on their way into mma, and are never rounded: a key's scale
// multiplies its scores, and a value's its weights.
//
// ldmatrix hands a lane whole words of codes, so the lane's channels are not those that mma
// expects. The queries are laid out to match, and so are the outputs: see channel_of.
#include "kernels/cuda/softmax.cuh"

namespace {

template <DType TYPE_, int SIZE_, KvType KV_>
struct Shape {
    static constexpr DType TYPE = TYPE_;
    static constexpr KvType KV = KV_;
    static constexpr int SIZE = SIZE_, KEYS = 16, BANDS = 1;
    static constexpr int WARPS = STREAM_WARPS(SIZE), THREADS = WARPS * WARP;
    static constexpr int PAIRS = KV == KV_NVFP4 ? 4 : 2; // in a word
    static constexpr int VECTORS = SIZE / 8 / PAIRS;     // in a row
    static constexpr int CODE_BYTES = KEYS * VECTORS * 16, PART_BYTES = KEYS * KEY_BYTES(KV, SIZE);

    // A stage has the keys' part, then the values'. A block's rings take about 50 KB.
    static constexpr int STAGE_BYTES = 2 * PART_BYTES;
    static constexpr int STAGES = MIN(8, 50000 / WARPS / STAGE_BYTES);
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;
    static_assert(STAGES >= 3 && RING_BYTES >= 16 * RECORD_FLOATS(SIZE) * sizeof(float));

    // Operands of mma are [step][lane].
    struct Shared {
        uint4 queries[SIZE / 16][WARP];
        uint4 rings[WARPS][RING_BYTES / 16]; // and in the end, each warp's records
    };

    // Follows that, if the keys' bias is left out. A step is eight angles: cosines, then sines.
    struct BiasShared {
        uint4 queries[SIZE / 16][WARP];
        uint4 drifts[SIZE / 16][WARP]; // of the first sixteen positions, as turns from position 0
        uint4 angles[WARPS][SIZE / 4]; // of a warp's first key: two rounded, then what they lack
    };
};

// The sixteen keys that a warp fetches next.
struct Fetcher {
    int chunk, end;
    unsigned block;
    uint32_t stage, ring;
};

// Two angles of a row of the rope table, for each of a lane's turns.
template <typename S>
struct Angles {
    float2 cosines[CEIL_DIV(S::SIZE, 4 * WARP)], sines[CEIL_DIV(S::SIZE, 4 * WARP)];
};

} // namespace

template <typename S>
DEVICE typename S::Shared &shared() {
    return *(typename S::Shared *)shared_memory();
}

template <typename S>
DEVICE typename S::BiasShared &bias_shared() {
    return *(typename S::BiasShared *)(&shared<S>() + 1);
}

// The first of the lane's two channels in its pair number `pair` of a row.
template <typename S>
DEVICE int channel_of(int pair) {
    return (pair / S::PAIRS * 4 + threadIdx.x % 4) * 2 * S::PAIRS + pair % S::PAIRS * 2;
}

// ---- The ring

template <typename S>
DEVICE uint32_t next_stage(uint32_t stage, uint32_t ring) {
    return stage == ring + S::RING_BYTES - S::STAGE_BYTES ? ring : stage + S::STAGE_BYTES;
}

template <typename S>
DEVICE void find_block(Fetcher &next, const AttentionArgs &args, const Keys &keys) {
    if (next.chunk < next.end)
        next.block = keys.table[next.chunk * S::KEYS >> args.slots.block_shift];
}

template <typename S>
DEVICE const char *keys_part(const Fetcher &next, const AttentionArgs &args, const Keys &keys) {
    return (const char *)keys_in_block(args, keys, next.block, next.chunk * S::KEYS,
                                       S::PART_BYTES / 32);
}

// Past the last chunk it commits an empty group, which keeps the count that the waits go by. The
// codes of keys that no row sees are read as zeros.
template <typename S>
DEVICE void fetch(Fetcher &next, const AttentionArgs &args, const Keys &keys) {
    const int lane = threadIdx.x % WARP;
    if (next.chunk < next.end) {
        const char *from = keys_part<S>(next, args, keys) + lane * 16;
        const unsigned ahead = next.chunk * S::KEYS + lane % 8 - keys.begin;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const uint32_t to = next.stage + side * S::PART_BYTES + lane * 16;
#pragma unroll
            for (int at = 0; at < S::CODE_BYTES; at += WARP * 16) {
                const int later = at + lane * 16 >= S::CODE_BYTES / 2 ? 8 : 0;
                copy_async(to + at, from + at, ahead + later < (unsigned)(keys.end - keys.begin));
            }
            if (S::CODE_BYTES + lane * 16 < S::PART_BYTES)
                copy_async(to + S::CODE_BYTES, from + S::CODE_BYTES, true);
            from += S::PART_BYTES / S::KEYS << args.slots.block_shift;
        }
    }
    commit_copies();
    next.chunk += S::WARPS;
    next.stage = next_stage<S>(next.stage, next.ring);
    find_block<S>(next, args, keys);
}

// ---- The products

// Of four matrices, the first and third are of rows 0 to 7, and the last two of the next vector.
template <typename S>
DEVICE uint32_t matrix_address(const char *part, int vector) {
    const int lane = threadIdx.x % WARP;
    return shared_address(part) + lane / 8 % 2 * (S::CODE_BYTES / 2) + lane / 16 * 128 +
           lane % 8 * 16 + vector * 128;
}

// Those of block `block` of a vector, for two rows.
template <typename S>
DEVICE uint32_t load_factors(const char *part, int row, int other_row, int vector, int block) {
    if constexpr (S::KV != KV_NVFP4)
        return 0;
    const auto four = [&](int r) {
        return *(const uint32_t *)(part + factor_at(S::SIZE, r, vector / 2 * 4));
    };
    return factors_of<S::TYPE>(
        pick_bytes(four(row), four(other_row), (vector % 2 * 2 + block) * 0x101 + 0x400));
}

template <typename S>
DEVICE void score(float (&scores)[2][4], const char *part) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int first = 0; first < S::VECTORS; first += 2) {
        uint32_t words[4];
        load_matrices(words, matrix_address<S>(part, first));
#pragma unroll
        for (int m = 0; m < 4; m++) {
            const int vector = first + m / 2, key = m % 2 * 8 + lane / 4;
            const uint32_t factors = load_factors<S>(part, key, key, vector, lane % 4 / 2);
#pragma unroll
            for (int pair = 0; pair < S::PAIRS; pair += 2) {
                const uint4 query = shared<S>().queries[(vector * S::PAIRS + pair) / 2][lane];
                mma<S::TYPE>(scores[m % 2], {query.x, query.y, query.z, query.w},
                             levels_of<S::TYPE, S::KV>(words[m], pair, factors),
                             levels_of<S::TYPE, S::KV>(words[m], pair + 1, factors));
            }
        }
    }
}

// Transposed, a word has the same channels of two keys in its halves.
template <typename S>
DEVICE void add_values(Running<S> &rows, const uint32_t (&weights)[4], const char *part) {
    const int key = threadIdx.x % 4 * 2, block = threadIdx.x % WARP / 16;
#pragma unroll
    for (int first = 0; first < S::VECTORS; first += 2) {
        uint32_t words[4];
        load_matrices_transposed(words, matrix_address<S>(part, first));
#pragma unroll
        for (int m = 0; m < 4; m += 2) {
            const int vector = first + m / 2;
            const uint32_t early = load_factors<S>(part, key, key + 1, vector, block);
            const uint32_t late = load_factors<S>(part, key + 8, key + 9, vector, block);
#pragma unroll
            for (int pair = 0; pair < S::PAIRS; pair++)
                mma<S::TYPE>(rows.output[0][vector * S::PAIRS + pair], weights,
                             levels_of<S::TYPE, S::KV>(words[m], pair, early),
                             levels_of<S::TYPE, S::KV>(words[m + 1], pair, late));
        }
    }
}

// Multiplies each column by its key's scale. Those outside `begin` to `end` may have any.
template <typename S>
DEVICE void scale_columns(float (&scores)[2][4], const char *part, int begin, int end) {
#pragma unroll
    for (int n = 0; n < 2; n++) {
        const int key = n * 8 + threadIdx.x % 4 * 2;
        const uint32_t pair = *(const uint32_t *)(part + scale_at(S::KV, S::SIZE, key));
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const bool seen = key + i >= begin && key + i < end;
            const float scale = seen ? __uint_as_float(i ? pair & 0xffff0000 : pair << 16) : 0;
            scores[n][i] *= scale;
            scores[n][2 + i] *= scale;
        }
    }
}

// ---- The bias that the keys lack. Reading a row of the rope table for each key would take twice
// the bytes of the codes. So a warp reads its first key's, and turns that on by the first sixteen.

template <typename S>
DEVICE void hold_bias(const AttentionArgs &args, const int (&heads)[2], const Keys &keys) {
    const int lane = threadIdx.x % WARP, half = args.rotated / 2;
    const float gain = DRIFT_GAIN / args.rope[0]; // the table may have an amplitude
    for (int step = threadIdx.x / WARP; step < half / 8; step += S::WARPS) {
        uint32_t queries[4], drifts[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int angle = step * 8 + lane % 4 * 2;
            const uint16_t *query = args.bias_queries + (size_t)max(heads[i % 2], 0) * S::SIZE;
            queries[i] = heads[i % 2] < 0 ? 0 : *(const uint32_t *)(query + i / 2 * half + angle);
            const float *first = args.rope + i % 2 * half + angle;
            const int position = min(i / 2 * 8 + lane / 4, keys.end - 1);
            const float2 from = *(const float2 *)first;
            const float2 to = *(const float2 *)(first + position * args.rotated);
            drifts[i] = pack(DTYPE_F16, (to.x - from.x) * gain, (to.y - from.y) * gain);
        }
        bias_shared<S>().queries[step][lane] = {queries[0], queries[1], queries[2], queries[3]};
        bias_shared<S>().drifts[step][lane] = {drifts[0], drifts[1], drifts[2], drifts[3]};
    }
}

template <typename S>
DEVICE Angles<S> load_angles(const AttentionArgs &args, int position) {
    const float2 *row = (const float2 *)(args.rope + (size_t)position * args.rotated);
    Angles<S> angles;
#pragma unroll
    for (int i = 0; i * WARP < S::SIZE / 4; i++) {
        const int pair = min(i * WARP + (int)threadIdx.x % WARP, args.rotated / 4 - 1);
        angles.cosines[i] = row[pair];
        angles.sines[i] = row[args.rotated / 4 + pair];
    }
    return angles;
}

DEVICE uint32_t rounding_lost(float2 exact, uint32_t rounded) {
    return pack(DTYPE_F16, exact.x - widen(DTYPE_F16, (uint16_t)rounded),
                exact.y - widen(DTYPE_F16, (uint16_t)(rounded >> 16)));
}

// The first key's share can be thousands, so its angles are taken to 22 bits: even columns get
// their rounded values, and odd ones the rest. The other keys' drifts from it are small.
template <typename S>
DEVICE void add_bias_scores(float (&scores)[2][4], const Angles<S> &angles, int steps) {
    typename S::BiasShared &bias = bias_shared<S>();
    const int lane = threadIdx.x % WARP;
    uint4 *own = bias.angles[threadIdx.x / WARP];
#pragma unroll
    for (int i = 0; i * WARP < S::SIZE / 4; i++) {
        const float2 cosines = angles.cosines[i], sines = angles.sines[i];
        const uint32_t c = pack(DTYPE_F16, cosines.x, cosines.y);
        const uint32_t s = pack(DTYPE_F16, sines.x, sines.y);
        if (i * WARP + lane < S::SIZE / 4)
            own[i * WARP + lane] = {c, s, rounding_lost(cosines, c), rounding_lost(sines, s)};
    }
    __syncwarp();
    float first[4] = {};
#pragma unroll 2
    for (int step = 0; step < steps; step++) {
        const uint4 query = bias.queries[step][lane], drifts = bias.drifts[step][lane];
        const uint4 turn = own[step * 4 + lane % 4];
        const uint32_t a[4] = {query.x, query.y, query.z, query.w};
        mma<DTYPE_F16>(first, a, lane / 4 % 2 ? turn.z : turn.x, lane / 4 % 2 ? turn.w : turn.y);
#pragma unroll
        for (int n = 0; n < 2; n++) {
            const uint32_t c = n ? drifts.z : drifts.x, s = n ? drifts.w : drifts.y;
            mma<DTYPE_F16>(
                scores[n], a,
                fma_pair<DTYPE_F16>(turn.x, c, multiply_pairs<DTYPE_F16>(turn.y ^ 0x80008000, s)),
                fma_pair<DTYPE_F16>(turn.y, c, multiply_pairs<DTYPE_F16>(turn.x, s)));
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        scores[i / 4][i % 4] =
            fmaf(first[i & 2] + first[(i & 2) + 1], DRIFT_GAIN, scores[i / 4][i % 4]);
}

// ---- A piece

template <typename S>
DEVICE void hold_queries(const AttentionArgs &args, const int (&heads)[2]) {
#pragma unroll
    for (int first = 0; first < S::SIZE / 16; first += S::WARPS) {
        const int step = first + threadIdx.x / WARP;
        uint2 rows[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint16_t *query = args.queries + (size_t)max(heads[r], 0) * S::SIZE;
            rows[r] =
                heads[r] < 0 ? uint2{0, 0} : *(const uint2 *)(query + channel_of<S>(2 * step));
        }
        shared<S>().queries[step][threadIdx.x % WARP] = {rows[0].x, rows[1].x, rows[0].y,
                                                         rows[1].y};
    }
}

template <typename S>
DEVICE void sum_chunks(Running<S> &rows, Fetcher &next, const AttentionArgs &args,
                       const Piece &piece, const Keys &keys) {
    const int lane = threadIdx.x % WARP, last_clear = position_of(args.heads, piece, 0);
    const int positions[2] = {position_of(args.heads, piece, lane / 4),
                              position_of(args.heads, piece, lane / 4 + 8)};
    uint32_t stage = next.ring;
#pragma unroll 1
    for (int chunk = next.chunk - (S::STAGES - 1) * S::WARPS; chunk < next.end; chunk += S::WARPS) {
        const int first = chunk * S::KEYS;
        __syncwarp();
        fetch<S>(next, args, keys);
        const Angles<S> angles = args.bias_queries ? load_angles<S>(args, first) : Angles<S>{};
        wait_for_copies<S::STAGES - 1>();
        __syncwarp();
        const char *part = shared_pointer(stage);
        stage = next_stage<S>(stage, next.ring);

        float scores[1][2][4] = {};
        score<S>(scores[0], part);
        scale_columns<S>(scores[0], part, 0, S::KEYS);
        if (args.bias_queries)
            add_bias_scores<S>(scores[0], angles, args.rotated / 16);
        if (first + S::KEYS - 1 > last_clear || first < keys.end - args.window) {
            mask_row<S>(scores, 0, positions[0] - first, args.window);
            mask_row<S>(scores, 1, positions[1] - first, args.window);
        }
        const float upper = weigh_row<S>(scores, rows, 0, args.scale * LOG2_E);
        const float lower = weigh_row<S>(scores, rows, 1, args.scale * LOG2_E);
        if (__ballot_sync(ALL_LANES, upper != 1 || lower != 1)) { // seldom, after the first keys
            scale_row<S>(rows, 0, upper);
            scale_row<S>(rows, 1, lower);
        }

        part += S::PART_BYTES;
        scale_columns<S>(scores[0], part, keys.begin - first, keys.end - first);
        uint32_t weights[1][1][4];
        pack_row<S>(weights, scores, 0);
        pack_row<S>(weights, scores, 1);
        add_values<S>(rows, weights[0][0], part);
    }
    wait_for_copies<0>();
}

template <typename S>
DEVICE float2 *warps_record(int warp, int row) {
    return (float2 *)shared<S>().rings[warp] + row * RECORD_FLOATS(S::SIZE) / 2;
}

template <typename S>
DEVICE void leave_records(const Running<S> &rows, int count) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int row = r * 8 + threadIdx.x % WARP / 4;
        const float sum = sum_lanes(rows.sum[r], 4);
        if (row >= count)
            continue;
        float2 *record = warps_record<S>(threadIdx.x / WARP, row);
#pragma unroll
        for (int pair = 0; pair < S::SIZE / 8; pair++)
            record[channel_of<S>(pair) / 2] = {rows.output[0][pair][2 * r],
                                               rows.output[0][pair][2 * r + 1]};
        record[S::SIZE / 2 + threadIdx.x % 4] = {rows.largest[r], sum};
    }
}

template <typename S>
DEVICE void join_warps(const AttentionArgs &args, const Piece &piece, int kv_head) {
    constexpr int PAIRS = S::SIZE / 2;
    for (unsigned i = threadIdx.x; i < (unsigned)piece.count * PAIRS; i += S::THREADS) {
        const int row = i / PAIRS, pair = i % PAIRS;
        const int head = head_of(args.heads, piece, kv_head, row);
        if (head < 0)
            continue;
        Folded total;
#pragma unroll
        for (int warp = 0; warp < S::WARPS; warp++)
            fold_pair(total, warps_record<S>(warp, row)[PAIRS], warps_record<S>(warp, row)[pair]);
        if (piece.shares == 1) {
            store_pair(args, head, kv_head, pair, total);
            continue;
        }
        const size_t index = (size_t)(piece.record + row) * args.heads.kv + kv_head;
        float2 *record = (float2 *)(args.records + index * RECORD_FLOATS(S::SIZE));
        record[pair] = total.output;
        if (pair == 0)
            record[PAIRS] = {total.largest, total.sum};
    }
}

template <typename S>
DEVICE void attend(const AttentionArgs &args, const Piece &piece, int kv_head) {
    const int lane = threadIdx.x % WARP, warp = uniform(threadIdx.x / WARP);
    const Keys keys = keys_of(args, piece, kv_head, S::PART_BYTES / 32);
    const Chunks chunks = chunks_of<S>(args, piece, keys);
    const uint32_t ring = shared_address(shared<S>().rings[warp]);
    Fetcher next = {chunks.begin + warp, chunks.end, 0, ring, ring};

    // A lane looks up each of the first stages, and has the L2 cache fetch it meanwhile.
    Fetcher early = next;
    early.chunk += min(lane, S::STAGES - 1) * S::WARPS;
    find_block<S>(early, args, keys);
    if (lane < S::STAGES && early.chunk < early.end) {
        const char *part = keys_part<S>(early, args, keys);
        prefetch_bulk(part, S::PART_BYTES);
        prefetch_bulk(part + (S::PART_BYTES / S::KEYS << args.slots.block_shift), S::PART_BYTES);
    }
    take_turn();
#pragma unroll 1
    for (int i = 0; i < S::STAGES - 1; i++) {
        next.block = __shfl_sync(ALL_LANES, early.block, i);
        fetch<S>(next, args, keys);
    }

    const int heads[2] = {head_of(args.heads, piece, kv_head, lane / 4),
                          head_of(args.heads, piece, kv_head, lane / 4 + 8)};
    hold_queries<S>(args, heads);
    if (args.bias_queries)
        hold_bias<S>(args, heads, keys);
    __syncthreads();

    Running<S> rows = {};
    rows.largest[0] = rows.largest[1] = NO_SCORE;
    sum_chunks<S>(rows, next, args, piece, keys);
    __syncwarp();
    leave_records<S>(rows, piece.count);
    __syncthreads();
    join_warps<S>(args, piece, kv_head);
    __syncthreads();
}

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, STREAM_BLOCKS(S::SIZE))
    attend_to_codes(const AttentionArgs args) {
    const int kv = args.heads.kv;
    for (int i = blockIdx.x; i < args.tiling->piece_counts[TILE_NARROW] * kv; i += gridDim.x)
        attend<S>(args, args.tiling->pieces[TILE_NARROW][i / kv], i % kv);
}

template <DType TYPE, int SIZE, KvType KV>
static void launch_shape(Queue *queue, const AttentionArgs &args, int blocks) {
    using S = Shape<TYPE, SIZE, KV>;
    const size_t bytes =
        sizeof(typename S::Shared) + (args.bias_queries ? sizeof(typename S::BiasShared) : 0);
    launch(queue, attend_to_codes<S>, {blocks, S::THREADS, bytes}, args);
}

template <DType TYPE, int SIZE>
static auto launcher_for(KvType type) {
    return type == KV_E4M3   ? launch_shape<TYPE, SIZE, KV_E4M3>
           : type == KV_E5M2 ? launch_shape<TYPE, SIZE, KV_E5M2>
           : type == KV_INT8 ? launch_shape<TYPE, SIZE, KV_INT8>
                             : launch_shape<TYPE, SIZE, KV_NVFP4>;
}

template <DType TYPE>
static auto launcher_for(const AttentionArgs &args) {
    return args.heads.size == 64    ? launcher_for<TYPE, 64>(args.kv_type)
           : args.heads.size == 128 ? launcher_for<TYPE, 128>(args.kv_type)
                                    : launcher_for<TYPE, 256>(args.kv_type);
}

void launch_streamed_attention(Queue *queue, const AttentionArgs *args, int blocks) {
    const auto launcher =
        args->type == DTYPE_BF16 ? launcher_for<DTYPE_BF16>(*args) : launcher_for<DTYPE_F16>(*args);
    launcher(queue, *args, blocks);
}
