// Paged causal attention with mma.sync, for any GPU and head size, over the pieces of tiling.h.
// One kernel serves prefill and decoding, at two widths, so that both round alike.
//
// The codes of a quantized cache land in the ring, where the warp that copied them expands them.
#include "kernels/cuda/softmax.cuh"

namespace {

constexpr int STAGES = 3; // keys and values go through one ring in turns

template <DType TYPE_, int SIZE_, TileKind KIND_, bool CODED_>
struct Shape {
    static constexpr DType TYPE = TYPE_;
    static constexpr TileKind KIND = KIND_;
    static constexpr bool CODED = CODED_;
    static constexpr int SIZE = SIZE_, KEYS = CHUNK_KEYS(SIZE), ROWS = TILE_ROWS(KIND, SIZE);
    static constexpr int THREADS = KIND == TILE_NARROW ? WARP : 4 * WARP;
    static constexpr int BANDS = ROWS / 16 / (THREADS / WARP); // of 16 rows, in each warp
    static constexpr int VECTORS = SIZE / 8;                   // of 16 bytes, in a row
    static constexpr int ROW_BYTES = SIZE * 2, STAGE_BYTES = KEYS * ROW_BYTES;

    struct Shared {
        uint4 queries[ROWS * VECTORS]; // and in the end, the outputs
        uint4 ring[STAGES][KEYS * VECTORS];
        int heads[ROWS];      // row * query heads + head, or -1 where the tile has no head
        uint8_t tokens[ROWS]; // counted from the tile's first
        // What is needed only now and then is kept out of the registers.
        Keys keys;
        Chunks chunks;
        int first_position, kv_head;
        int record; // of the first row and this KV head, or -1 if the tile is not split
    };
};

} // namespace

// From a lane's swizzled address in a row's first 16 channels, that in its k-th.
DEVICE uint32_t along_row(uint32_t address, int k) {
    return (address ^ k % 4 * 32) + k / 4 * ATOM_BYTES;
}

template <typename S>
DEVICE int row_of(int index) {
    const unsigned thread = S::CODED ? thread_anew() : threadIdx.x; // which is short of registers
    return thread / WARP * S::BANDS * 16 + index * 8 + thread % WARP / 4;
}

// Keys that no row sees are read as zeros.
template <typename S, bool ALL_SEEN>
DEVICE void copy_chunk(uint32_t stage, const AttentionArgs &args, const Keys &keys, int first) {
    constexpr int AT_ONCE = S::THREADS / S::VECTORS; // rows
    const uint16_t *from[S::KEYS / 16];
#pragma unroll
    for (int i = 0; i < S::KEYS / 16; i++)
        from[i] = sixteen_keys<S>(args, keys, first + i * 16, ALL_SEEN);
    const unsigned ahead = first + swizzled_row(threadIdx.x, S::SIZE) - keys.begin;
    const unsigned seen = keys.end - keys.begin;
#pragma unroll
    for (int i = 0; i < S::KEYS; i += AT_ONCE)
        copy_async(stage + threadIdx.x * 16 + i * S::ROW_BYTES, from[i / 16] + i % 16 * S::SIZE,
                   ALL_SEEN || ahead + swizzled_row(i * S::VECTORS, S::SIZE) < seen);
}

// Calls do_part(its first key within the chunk) for each part that is this warp's.
template <typename S, typename Do>
DEVICE void each_part(Do do_part) {
#pragma unroll 1
    for (int key = thread_anew() / WARP * 16; key < S::KEYS; key += S::THREADS / WARP * 16)
        do_part(key);
}

template <typename S>
DEVICE void copy_codes(uint32_t stage, const AttentionArgs &args, const Keys &keys, int first) {
    each_part<S>([&](int key) {
        const uint16_t *from = sixteen_keys<S>(args, keys, first + key, false);
        const uint32_t to = stage + key * S::ROW_BYTES + landing_offset(args.kv_type, S::SIZE);
        const bool seen = first + key < keys.end && first + key + 16 > keys.begin;
#pragma unroll 1
        for (int i = thread_anew() % WARP; i < 2 * cache_stride<S>(args); i += WARP)
            copy_async(to + i * 16, from + i * 8, seen);
    });
}

// Starts to copy a chunk's keys or values, if it is `wanted`. It commits a group either way.
template <typename S>
DEVICE void fetch(uint32_t stage, const AttentionArgs &args, Keys keys, int chunk, bool values,
                  bool wanted) {
    const int first = chunk * S::KEYS;
    keys.cache += values ? cache_stride<S>(args) << args.slots.block_shift : 0;
    keys.cache += S::CODED ? 0 : threadIdx.x * 8;
    if (wanted && S::CODED)
        copy_codes<S>(stage, args, keys, first);
    else if (wanted && first >= keys.begin && first + S::KEYS <= keys.end)
        copy_chunk<S, true>(stage, args, keys, first);
    else if (wanted)
        copy_chunk<S, false>(stage, args, keys, first);
    commit_copies();
}

// Finishes this warp's share of the older of the two stages that are on their way.
template <typename S>
DEVICE void receive(uint32_t stage, const AttentionArgs &args, const Keys &keys, int chunk) {
    wait_for_copies<1>();
    if constexpr (S::CODED) {
        __syncwarp();
        each_part<S>([&](int key) {
            const int first = chunk * S::KEYS + key;
            expand_part<S::TYPE, S::SIZE>(shared_pointer(stage) + key * S::ROW_BYTES, args.kv_type,
                                          keys.begin - first, keys.end - first);
        });
    }
}

// Shared memory has no room for these operands, so they come straight from the L1 cache. In both, a
// lane has four neighbouring channels.
template <typename S>
DEVICE void add_bias_scores(float (&scores)[S::BANDS][S::KEYS / 8][4], const AttentionArgs &args,
                            const typename S::Shared &shared, int first_key) {
    const Keys &keys = shared.keys;
    const unsigned thread = thread_anew();
#pragma unroll 1
    for (int channel = thread % 4 * 4; channel < args.rotated; channel += 16) {
        uint32_t query[S::BANDS][4];
#pragma unroll
        for (int r = 0; r < S::BANDS * 2; r++) {
            const int head = shared.heads[row_of<S>(r)];
            const uint16_t *from = args.bias_queries + (size_t)max(head, 0) * S::SIZE + channel;
            const uint2 four = head < 0 ? uint2{0, 0} : *(const uint2 *)from;
            query[r / 2][r % 2] = four.x;
            query[r / 2][2 + r % 2] = four.y;
        }
        const float4 base = rope_of(args, keys, base_key(args, keys), channel);
#pragma unroll
        for (int n = 0; n < S::KEYS / 8; n++) {
            const int key = first_key + n * 8 + thread % WARP / 4;
            const uint2 drift = drift_of(rope_of(args, keys, key, channel), base);
#pragma unroll
            for (int band = 0; band < S::BANDS; band++)
                mma<DTYPE_F16>(scores[band][n], query[band], drift.x, drift.y);
        }
    }
}

template <typename S>
DEVICE void score(float (&scores)[S::BANDS][S::KEYS / 8][4], uint32_t queries, uint32_t stage) {
    const int lane = threadIdx.x % WARP;
    queries += swizzled(threadIdx.x / WARP * S::BANDS * 16 + lane % 16, lane / 16, S::SIZE) * 16;
    stage += swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2, S::SIZE) * 16;
#pragma unroll
    for (int k = 0; k < S::SIZE / 16; k++) {
        uint32_t query[S::BANDS][4];
#pragma unroll
        for (int band = 0; band < S::BANDS; band++)
            load_matrices(query[band], along_row(queries, k) + band * 16 * S::ROW_BYTES);
#pragma unroll
        for (int n = 0; n < S::KEYS / 16; n++) {
            uint32_t key[4];
            load_matrices(key, along_row(stage, k) + n * 16 * S::ROW_BYTES);
#pragma unroll
            for (int band = 0; band < S::BANDS; band++) {
                mma<S::TYPE>(scores[band][2 * n], query[band], key[0], key[1]);
                mma<S::TYPE>(scores[band][2 * n + 1], query[band], key[2], key[3]);
            }
        }
    }
}

template <typename S>
DEVICE void add_values(Running<S> &rows, const uint32_t (&weights)[S::BANDS][S::KEYS / 16][4],
                       uint32_t stage) {
    stage += swizzled(threadIdx.x % 16, threadIdx.x % WARP / 16, S::SIZE) * 16;
#pragma unroll
    for (int k = 0; k < S::KEYS / 16; k++) {
#pragma unroll
        for (int n = 0; n < S::SIZE / 16; n++) {
            uint32_t value[4];
            load_matrices_transposed(value, along_row(stage, n) + k * 16 * S::ROW_BYTES);
#pragma unroll
            for (int band = 0; band < S::BANDS; band++) {
                mma<S::TYPE>(rows.output[band][2 * n], weights[band][k], value[0], value[1]);
                mma<S::TYPE>(rows.output[band][2 * n + 1], weights[band][k], value[2], value[3]);
            }
        }
    }
}

template <typename S>
DEVICE void fold_record(Running<S> &rows, int r, const float *record) {
    const float2 *pairs = (const float2 *)record + threadIdx.x % 4;
    const float2 scale = pairs[S::SIZE / 2];
    const Fold by = fold_of(scale.x, rows.largest[r]);
    rows.largest[r] = by.largest;
    rows.sum[r] = fold(by, scale.y, rows.sum[r]);
#pragma unroll
    for (int n = 0; n < S::SIZE / 8; n++) {
        const float2 earlier = pairs[n * 4];
        float(&output)[4] = rows.output[r / 2][n];
        output[r % 2 * 2] = fold(by, earlier.x, output[r % 2 * 2]);
        output[r % 2 * 2 + 1] = fold(by, earlier.y, output[r % 2 * 2 + 1]);
    }
}

// Goes through the warp's own rows of shared memory, so as to store whole vectors.
template <typename S>
DEVICE void store_outputs(const AttentionArgs &args, Running<S> &rows, typename S::Shared &shared) {
#pragma unroll
    for (int r = 0; r < S::BANDS * 2; r++) {
        finish_row<S>(args, rows, r, shared.heads[row_of<S>(r)], shared.kv_head);
#pragma unroll
        for (int n = 0; n < S::SIZE / 8; n++) {
            const float(&sums)[4] = rows.output[r / 2][n];
            ((uint32_t *)&shared.queries[swizzled(row_of<S>(r), n, S::SIZE)])[threadIdx.x % 4] =
                pack(S::TYPE, sums[r % 2 * 2], sums[r % 2 * 2 + 1]);
        }
    }
    __syncwarp();
#pragma unroll 4
    for (int first = 0; first < S::BANDS * 16 * S::VECTORS; first += WARP) {
        const unsigned i = first + threadIdx.x % WARP;
        const int row = threadIdx.x / WARP * S::BANDS * 16 + i / S::VECTORS;
        if (shared.heads[row] >= 0)
            ((uint4 *)args.output)[(size_t)shared.heads[row] * S::VECTORS + i % S::VECTORS] =
                shared.queries[swizzled(row, i % S::VECTORS, S::SIZE)];
    }
}

template <typename S>
DEVICE void describe(typename S::Shared &shared, const AttentionArgs &args, const Piece &piece,
                     int kv_head) {
    const Heads &heads = args.heads;
    const int first_position = position_of(heads, piece, 0);
    if (threadIdx.x < S::ROWS) {
        shared.heads[threadIdx.x] = head_of(heads, piece, kv_head, threadIdx.x);
        shared.tokens[threadIdx.x] =
            (uint8_t)(position_of(heads, piece, threadIdx.x) - first_position);
    }
    if (threadIdx.x == 0) {
        shared.first_position = first_position;
        shared.kv_head = kv_head;
        shared.keys = keys_of(args, piece, kv_head, cache_stride<S>(args));
        shared.chunks = chunks_of<S>(args, piece, shared.keys);
        shared.record = piece.shares > 1 ? piece.record * heads.kv + kv_head : -1;
    }
}

template <typename S>
DEVICE void attend(const AttentionArgs &args, const Piece &piece, int kv_head) {
    typename S::Shared &shared = *(typename S::Shared *)shared_memory();
    const Keys &keys = shared.keys;
    describe<S>(shared, args, piece, kv_head);
    __syncthreads();

    constexpr int SEGMENT = SEGMENT_KEYS / S::KEYS;
    const int &end = shared.chunks.end;
    int chunk = shared.chunks.begin;
    if (S::THREADS == WARP && !S::CODED && chunk < end) {
#pragma unroll
        for (int first = 0; first < S::KEYS * S::SIZE / 64; first += WARP) {
            const int line = first + threadIdx.x; // of 128 bytes
            const int key = chunk * S::KEYS + line * 64 / S::SIZE / 16 * 16;
            const uint16_t *from =
                sixteen_keys<S>(args, keys, key, false) + line * 64 % (16 * S::SIZE);
            prefetch(from);
            prefetch(from + (S::SIZE << args.slots.block_shift));
        }
    }
    take_turn();

    const uint32_t queries = shared_address(shared.queries), ring = shared_address(shared.ring);
#pragma unroll 4
    for (int first = 0; first < S::ROWS * S::VECTORS; first += S::THREADS) {
        const unsigned i = first + threadIdx.x;
        const int head = shared.heads[i / S::VECTORS];
        copy_async(queries + swizzled(i / S::VECTORS, i % S::VECTORS, S::SIZE) * 16,
                   args.queries + (size_t)max(head, 0) * S::SIZE + i % S::VECTORS * 8, head >= 0);
    }
    // `stage` holds what is needed next, and the one before it is free after each barrier.
    uint32_t stage = ring;
    const auto next = [ring](uint32_t at) {
        return at == ring + (STAGES - 1) * S::STAGE_BYTES ? ring : at + S::STAGE_BYTES;
    };
    fetch<S>(stage, args, keys, chunk, false, chunk < end);
    fetch<S>(next(stage), args, keys, chunk, true, chunk < end);

    Running<S> rows;
    for (;;) {
        rows = {};
#pragma unroll
        for (int r = 0; r < S::BANDS * 2; r++)
            rows.largest[r] = NO_SCORE;

        const int stop = args.deterministic ? min(end, (chunk / SEGMENT + 1) * SEGMENT) : end;
        for (; chunk < stop; chunk++) {
            receive<S>(stage, args, keys, chunk);
            __syncthreads();
            fetch<S>(next(next(stage)), args, keys, chunk + 1, false, chunk + 1 < end);
            if (S::CODED) // early, while the scores take no registers
                receive<S>(next(stage), args, keys, chunk);
            float scores[S::BANDS][S::KEYS / 8][4] = {};
            score<S>(scores, queries, stage);
            const int first_key = chunk * S::KEYS;
            if (S::CODED && args.bias_queries)
                add_bias_scores<S>(scores, args, shared, first_key);
            if (first_key + S::KEYS - 1 > shared.first_position ||
                first_key < keys.end - args.window) {
                const int age = shared.first_position - first_key;
#pragma unroll
                for (int r = 0; r < S::BANDS * 2; r++)
                    mask_row<S>(scores, r, age + shared.tokens[row_of<S>(r)], args.window);
            }
            uint32_t weights[S::BANDS][S::KEYS / 16][4];
#pragma unroll
            for (int r = 0; r < S::BANDS * 2; r++) {
                const float shrink = weigh_row<S>(scores, rows, r, args.scale * LOG2_E);
                pack_row<S>(weights, scores, r);
                scale_row<S>(rows, r, shrink);
            }

            if (!S::CODED)
                receive<S>(next(stage), args, keys, chunk);
            __syncthreads();
            fetch<S>(stage, args, keys, chunk + 1, true, chunk + 1 < end);
            add_values<S>(rows, weights, next(stage));
            stage = next(next(stage));
        }
#pragma unroll
        for (int r = 0; r < S::BANDS * 2; r++) {
            rows.sum[r] = sum_lanes(rows.sum[r], 4);
            const int head = shared.heads[row_of<S>(r)];
            if (head < 0 || !args.deterministic)
                continue;
            float *total = args.totals + (size_t)head * RECORD_FLOATS(S::SIZE);
            if (chunk > (shared.chunks.begin / SEGMENT + 1) * SEGMENT) // this is not the first
                fold_record<S>(rows, r, total);
            if (chunk < end)
                store_record<S>(total, rows, r);
        }
        if (chunk >= end)
            break;
    }

    wait_for_copies<0>();
    __syncthreads();
    if (shared.record < 0) {
        store_outputs<S>(args, rows, shared);
    } else {
#pragma unroll
        for (int r = 0; r < S::BANDS * 2; r++) {
            const size_t record = shared.record + row_of<S>(r) * args.heads.kv;
            if (shared.heads[row_of<S>(r)] >= 0)
                store_record<S>(args.records + record * RECORD_FLOATS(S::SIZE), rows, r);
        }
    }
    __syncthreads();
}

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, 2) attend_pieces(const AttentionArgs args) {
    const int kv = args.heads.kv;
    for (int i = blockIdx.x; i < args.tiling->piece_counts[S::KIND] * kv; i += gridDim.x)
        attend<S>(args, args.tiling->pieces[S::KIND][i / kv], i % kv);
}

template <DType TYPE, int SIZE, TileKind KIND>
static void launch_shape(Queue *queue, const AttentionArgs &args, int blocks) {
    using S = Shape<TYPE, SIZE, KIND, false>;
    launch(queue,
           args.kv_type == KV_FLOATS ? attend_pieces<S>
                                     : attend_pieces<Shape<TYPE, SIZE, KIND, true>>,
           {blocks, S::THREADS, sizeof(typename S::Shared)}, args);
}

template <DType TYPE, TileKind KIND>
static void launch_size(Queue *queue, const AttentionArgs &args, int blocks) {
    if (args.heads.size == 64)
        launch_shape<TYPE, 64, KIND>(queue, args, blocks);
    else if (args.heads.size == 128)
        launch_shape<TYPE, 128, KIND>(queue, args, blocks);
    else
        launch_shape<TYPE, 256, KIND>(queue, args, blocks);
}

template <DType TYPE>
static void launch_kind(Queue *queue, const AttentionArgs &args, TileKind kind, int blocks) {
    if (kind == TILE_NARROW)
        launch_size<TYPE, TILE_NARROW>(queue, args, blocks);
    else
        launch_size<TYPE, TILE_WIDE>(queue, args, blocks);
}

void launch_attention(Queue *queue, const AttentionArgs *args, TileKind kind, int blocks) {
    if (args->type == DTYPE_BF16)
        launch_kind<DTYPE_BF16>(queue, *args, kind, blocks);
    else
        launch_kind<DTYPE_F16>(queue, *args, kind, blocks);
}

// A thread folds two channels of a row's records, in order, as a whole tile folds its segments.
static __global__ void __launch_bounds__(FLAT_THREADS, 2) merge_records(const AttentionArgs args) {
    constexpr int AT_ONCE = 16; // records whose loads are on their way together
    let_next_start();           // so that the next product's weights load during attention
    const Heads &heads = args.heads;
    const int pairs = heads.size / 2, count = args.tiling->merge_count * heads.kv * pairs;
    const Merge *merges = args.tiling->merges;
    if ((int)flat_index() >= count) // and leaves its room to that product
        return;
    wait_for_inputs();

    for (int i = (int)flat_index(); i < count; i += gridDim.x * FLAT_THREADS) {
        const Merge merge = merges[i / pairs / heads.kv];
        const int kv_head = i / pairs % heads.kv, head = query_head(heads, kv_head, merge.member);
        if (head < 0)
            continue;
        const int record_pairs = RECORD_FLOATS(heads.size) / 2;
        const float2 *record = (const float2 *)args.records +
                               ((size_t)merge.record * heads.kv + kv_head) * record_pairs;
        const int stride = merge.stride * heads.kv * record_pairs;
        Folded total;
        for (int first = 0; first < merge.shares; first += AT_ONCE) {
            float2 scales[AT_ONCE], outputs[AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++) {
                const bool real = first + k < merge.shares;
                scales[k] = real ? record[(first + k) * stride + pairs] : float2{NO_SCORE, 0};
                outputs[k] = real ? record[(first + k) * stride + i % pairs] : float2{0, 0};
            }
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                fold_pair(total, scales[k], outputs[k]);
        }
        store_pair(args, merge.row * heads.query + head, kv_head, i % pairs, total);
    }
}

void launch_merge(Queue *queue, const AttentionArgs *args) {
    launch(queue, merge_records, {queue->processors, FLAT_THREADS, 0}, *args);
}
