// Grouped-query attention over a selection, the same for prefill and decoding. No two rows share
// their keys, so a block is one warp: it has a row's query heads of one KV head as its tile, and
// gathers 16 keys and values at a time through a ring of two stages.
#include "kernels/cuda/codes.cuh"
#include "kernels/cuda/sparse/kernels.h"

struct Tile {
    Row row;
    int own, share;
    int kv_head, first_head, heads; // the last is perhaps 0
    int keys;
};

DEVICE Tile tile_of(const SelectedArgs &args) {
    const Heads &heads = args.dense.heads;
    const int tiles = selected_tiles(&heads), each = tiles / heads.kv;
    const int index = blockIdx.x / args.shares, own = index / tiles, kv_head = index % tiles / each;
    const int start = kv_head * heads.group - heads.offset;
    const int first = max(start, 0) + index % each * SELECTED_HEADS;
    const int end = min(min(start + heads.group, heads.query), first + SELECTED_HEADS);
    const Row row = args.rows[own];
    return {row,
            own,
            (int)(blockIdx.x % args.shares),
            kv_head,
            first,
            row.block < 0 ? 0 : max(end - first, 0),
            selection_count(args.selection, row.position)};
}

// Lane i finds key i % 16 of a chunk: its block times the block size, plus its place; or -1.
DEVICE int locate(const SelectedArgs &args, const Tile &tile, int chunk) {
    const Slots &slots = args.dense.slots;
    const int key = chunk * SELECTED_KEYS + threadIdx.x % SELECTED_KEYS, shift = slots.block_shift;
    if (key >= tile.keys)
        return -1;
    const int position = selection_position(args.selection, tile.own, tile.row.position, key);
    const int block = slots.tables[(size_t)tile.row.slot * slots.table_width + (position >> shift)];
    return block << shift | (position & ((1 << shift) - 1));
}

// The 16 keys of the cache among which one lies. Its values are `stride << block_shift` further on.
DEVICE const uint16_t *part_of(const AttentionArgs &args, int kv_head, int place, int stride) {
    const int shift = args.slots.block_shift;
    return args.cache + cache_offset(place >> shift, kv_head, args.heads.kv, stride, shift) +
           (place & ((1 << shift) - 16)) * stride;
}

template <int SIZE>
DEVICE void gather_floats(char *stage, const AttentionArgs &args, int kv_head, int places) {
#pragma unroll 4
    for (int i = threadIdx.x; i < SELECTED_KEYS * SIZE / 8; i += WARP) {
        const int key = i / (SIZE / 8), vector = i % (SIZE / 8);
        const int found = __shfl_sync(ALL_LANES, places, key), place = max(found, 0);
        const uint16_t *from =
            part_of(args, kv_head, place, SIZE) + swizzled(place % 16, vector, SIZE) * 8;
        const uint32_t to = shared_address(stage) + swizzled(key, vector, SIZE) * 16;
        copy_async(to, from, found >= 0);
        copy_async(to + SELECTED_KEYS * SIZE * 2, from + (SIZE << args.slots.block_shift),
                   found >= 0);
    }
}

// Gives the values that prefill's expansion does. A lane has a block of one key or value at a time.
template <DType TYPE, int SIZE, KvType KV>
DEVICE void gather_codes(char *stage, const AttentionArgs &args, int kv_head, int places) {
    constexpr int STRIDE = KEY_BYTES(KV, SIZE) / 2, PAIRS = KV == KV_NVFP4 ? 4 : 2;
    const int key = threadIdx.x % SELECTED_KEYS, side = threadIdx.x / SELECTED_KEYS;
    const int place = max(places, 0), row = place % 16;
    const char *part = (const char *)(part_of(args, kv_head, place, STRIDE) +
                                      (side * STRIDE << args.slots.block_shift));
    const float stored = widen(DTYPE_BF16, *(const uint16_t *)(part + scale_at(KV, SIZE, row)));
    const uint32_t scale = pack(TYPE, stored, stored);
    uint4 *to = (uint4 *)(stage + side * SELECTED_KEYS * SIZE * 2);
#pragma unroll 4
    for (int block = 0; block < SIZE / KV_BLOCK; block++) {
        const char *at = part + codes_at(KV, SIZE, row, block);
        uint4 codes;
        if constexpr (KV == KV_NVFP4) {
            const uint2 words = *(const uint2 *)at;
            const uint8_t factor = part[factor_at(SIZE, row, block)];
            codes = uint4{words.x, words.y, 0, factors_of<TYPE>(factor * 0x10001U)};
        } else {
            codes = *(const uint4 *)at;
        }
        const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
        uint32_t pairs[8];
#pragma unroll
        for (int p = 0; p < 8; p++)
            pairs[p] = places < 0
                           ? 0
                           : multiply_pairs<TYPE>(
                                 levels_of<TYPE, KV>(words[p / PAIRS], p % PAIRS, words[3]), scale);
        to[swizzled(key, 2 * block, SIZE)] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        to[swizzled(key, 2 * block + 1, SIZE)] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
}

// Keys past the end become zeros, as do their values.
template <DType TYPE, int SIZE>
DEVICE void gather(char *stage, const AttentionArgs &args, int kv_head, int places) {
    if (args.kv_type == KV_FLOATS)
        gather_floats<SIZE>(stage, args, kv_head, places);
    else if (args.kv_type == KV_E4M3)
        gather_codes<TYPE, SIZE, KV_E4M3>(stage, args, kv_head, places);
    else if (args.kv_type == KV_E5M2)
        gather_codes<TYPE, SIZE, KV_E5M2>(stage, args, kv_head, places);
    else if (args.kv_type == KV_INT8)
        gather_codes<TYPE, SIZE, KV_INT8>(stage, args, kv_head, places);
    else
        gather_codes<TYPE, SIZE, KV_NVFP4>(stage, args, kv_head, places);
}

// A lane has two heads, eight apart. Scores are to base 2, and `totals` is the lane's own part.
template <int SIZE>
struct Sums {
    float values[SIZE / 8][4];
    float largest[2], totals[2];
};

template <DType TYPE, int SIZE>
DEVICE void attend(Sums<SIZE> &sums, uint32_t queries, uint32_t keys, int seen, float scale) {
    const int lane = threadIdx.x, low = lane % 8, odd = lane / 8 % 2, high = lane / 16;
    float scores[2][4] = {};
#pragma unroll
    for (int k = 0; k < SIZE / 16; k++) {
        uint32_t a[4], b[4];
        load_matrices(a, queries + swizzled(low + 8 * odd, 2 * k + high, SIZE) * 16);
        load_matrices(b, keys + swizzled(low + 8 * high, 2 * k + odd, SIZE) * 16);
        mma<TYPE>(scores[0], a, b[0], b[1]);
        mma<TYPE>(scores[1], a, b[2], b[3]);
    }
    uint32_t weights[4];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float own[4], largest = sums.largest[h];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int key = i / 2 * 8 + lane % 4 * 2 + i % 2;
            own[i] = key < seen ? scores[i / 2][2 * h + i % 2] * scale : -INFINITY;
            largest = fmaxf(largest, own[i]);
        }
        largest = max_lanes(largest, 4);
        const float fade = fast_exp2(sums.largest[h] - largest);
        sums.largest[h] = largest;
#pragma unroll
        for (float &score : own)
            score = fast_exp2(score - largest);
        sums.totals[h] = fmaf(sums.totals[h], fade, (own[0] + own[1]) + (own[2] + own[3]));
        weights[h] = pack(TYPE, own[0], own[1]);
        weights[2 + h] = pack(TYPE, own[2], own[3]);
#pragma unroll
        for (auto &values : sums.values) {
            values[2 * h] *= fade;
            values[2 * h + 1] *= fade;
        }
    }
    const uint32_t values = keys + SELECTED_KEYS * SIZE * 2;
#pragma unroll
    for (int v = 0; v < SIZE / 8; v += 2) {
        uint32_t b[4];
        load_matrices_transposed(b, values + swizzled(low + 8 * odd, v + high, SIZE) * 16);
        mma<TYPE>(sums.values[v], weights, b[0], b[1]);
        mma<TYPE>(sums.values[v + 1], weights, b[2], b[3]);
    }
}

// Two channels of the output, with what the cache left out and the gates.
DEVICE void finish_pair(const AttentionArgs &args, int row, int head, int channel, float2 pair) {
    const Heads &heads = args.heads;
    const size_t at = ((size_t)row * heads.query + head) * heads.size + channel;
    if (args.value_bias) {
        const float *bias = args.value_bias + (head + heads.offset) / heads.group * heads.size;
        pair = {pair.x + bias[channel], pair.y + bias[channel + 1]};
    }
    if (args.gates) {
        const uint32_t gates = *(const uint32_t *)(args.gates + at);
        pair = {__fdividef(pair.x, 1 + fast_exp2(-LOG2_E * widen(args.type, (uint16_t)gates))),
                __fdividef(pair.y, 1 + fast_exp2(-LOG2_E * widen(args.type, gates >> 16)))};
    }
    *(uint32_t *)(args.output + at) = pack(args.type, pair.x, pair.y);
}

DEVICE float *record_of(const SelectedArgs &args, int row, int head, int share) {
    const Heads &heads = args.dense.heads;
    return args.records +
           (((size_t)row * heads.query + head) * args.shares + share) * RECORD_FLOATS(heads.size);
}

template <int SIZE>
DEVICE void store(const SelectedArgs &args, const Tile &tile, const Sums<SIZE> &sums) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int member = threadIdx.x / 4 + 8 * h, head = tile.first_head + member;
        const float total = sum_lanes(sums.totals[h], 4);
        if (member >= tile.heads)
            continue;
        float *record = record_of(args, tile.own, head, tile.share);
        const float share = args.shares > 1 ? 1 : 1 / total;
#pragma unroll
        for (int v = 0; v < SIZE / 8; v++) {
            const int channel = 8 * v + threadIdx.x % 4 * 2;
            const float2 pair = {sums.values[v][2 * h] * share, sums.values[v][2 * h + 1] * share};
            if (args.shares > 1)
                *(float2 *)(record + channel) = pair;
            else
                finish_pair(args.dense, tile.own, head, channel, pair);
        }
        if (args.shares > 1 && threadIdx.x % 4 == 0)
            *(float2 *)(record + SIZE) = {sums.largest[h], total};
    }
}

template <DType TYPE, int SIZE>
static __global__ void __launch_bounds__(WARP) attend_to_selection(const SelectedArgs args) {
    constexpr int STAGE_BYTES = 2 * SELECTED_KEYS * SIZE * 2;
    take_turn();
    const AttentionArgs &dense = args.dense;
    const Tile tile = tile_of(args);
    if (tile.heads == 0)
        return;
    char *ring = shared_memory();
    const uint32_t queries = shared_address(ring) + 2 * STAGE_BYTES;
    const uint16_t *own =
        dense.queries + ((size_t)tile.own * dense.heads.query + tile.first_head) * SIZE;
    for (int i = threadIdx.x; i < SELECTED_HEADS * SIZE / 8; i += WARP) {
        const bool wanted = i / (SIZE / 8) < tile.heads;
        copy_async(queries + swizzled(i / (SIZE / 8), i % (SIZE / 8), SIZE) * 16,
                   own + (wanted ? 8 * i : 0), wanted);
    }

    const int chunks = CEIL_DIV(tile.keys, SELECTED_KEYS);
    const int begin = chunks * tile.share / args.shares,
              end = chunks * (tile.share + 1) / args.shares;
    Sums<SIZE> sums = {{}, {-INFINITY, -INFINITY}};
    // Each round finds one chunk, fetches the one before, and attends to the one before that.
    int places = locate(args, tile, begin);
    for (int chunk = begin; chunk <= end; chunk++) {
        if (chunk < end)
            gather<TYPE, SIZE>(ring + chunk % 2 * STAGE_BYTES, dense, tile.kv_head, places);
        commit_copies();
        places = locate(args, tile, chunk + 1);
        if (chunk == begin)
            continue;
        wait_for_copies<1>();
        __syncwarp();
        attend<TYPE>(sums, queries, shared_address(ring) + (chunk - 1) % 2 * STAGE_BYTES,
                     tile.keys - (chunk - 1) * SELECTED_KEYS, dense.scale * LOG2_E);
        __syncwarp();
    }
    wait_for_copies<0>();
    store(args, tile, sums);
}

// A thread has two channels of one head. A share with no keys has -infinity as its largest score.
static __global__ void __launch_bounds__(FLAT_THREADS) merge_shares(const SelectedArgs args) {
    hand_on_turn();
    const Heads &heads = args.dense.heads;
    const int index = (int)(flat_index() / (heads.size / 2)), row = index / heads.query;
    const int head = index % heads.query, channel = (int)(flat_index() % (heads.size / 2)) * 2;
    if (row >= args.count || args.rows[row].block < 0)
        return;
    float largest = -INFINITY, total = 0;
#pragma unroll 8
    for (int share = 0; share < args.shares; share++)
        largest = fmaxf(largest, record_of(args, row, head, share)[heads.size]);
    float2 sum = {0, 0};
#pragma unroll 8
    for (int share = 0; share < args.shares; share++) {
        const float *record = record_of(args, row, head, share);
        const float2 pair = *(const float2 *)(record + channel);
        const float2 state = *(const float2 *)(record + heads.size);
        const float fade = fast_exp2(state.x - largest);
        sum = {fmaf(pair.x, fade, sum.x), fmaf(pair.y, fade, sum.y)};
        total = fmaf(state.y, fade, total);
    }
    finish_pair(args.dense, row, head, channel, {sum.x / total, sum.y / total});
}

template <DType TYPE>
static auto kernel_for(int size) {
    return size == 64    ? attend_to_selection<TYPE, 64>
           : size == 128 ? attend_to_selection<TYPE, 128>
                         : attend_to_selection<TYPE, 256>;
}

void launch_selected_attention(Queue *queue, const SelectedArgs *args) {
    const Heads &heads = args->dense.heads;
    const Grid grid = {args->count * selected_tiles(&heads) * args->shares, WARP,
                       (size_t)(4 * SELECTED_KEYS + SELECTED_HEADS) * heads.size * 2};
    launch(queue,
           args->dense.type == DTYPE_BF16 ? kernel_for<DTYPE_BF16>(heads.size)
                                          : kernel_for<DTYPE_F16>(heads.size),
           grid, *args);
    if (args->shares > 1)
        launch(queue, merge_shares, flat_grid((size_t)args->count * heads.query * heads.size / 2),
               *args);
}
