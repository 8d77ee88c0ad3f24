// What the attention kernels share: which keys a piece has, and the running softmax, in base 2.
//
// Keys come in chunks that start at multiples of S::KEYS. A chunk or a record in which a row sees
// no key leaves that row's bits as they were, so a row does not depend on the rest of its tile.
//
// A warp has S::BANDS bands of 16 rows. A quad of lanes holds rows `quad` and `quad + 8` of each,
// and each of its members holds two neighbouring columns of every 8. Row `r` of a lane is the upper
// (even) or lower (odd) one of band r / 2.
#pragma once

#include "kernels/cuda/codes.cuh"

constexpr float NO_SCORE = -1e30F; // finite, so that the difference of two is no NaN

// The keys that some row of the tile sees. The others may be stale or gone.
struct Keys {
    const int32_t *table;
    const uint16_t *cache; // from this KV head's part of block 0 on
    int begin, end;
};

struct Chunks {
    int begin, end; // perhaps none, under a window
};

// A warp's unfinished rows.
template <typename S>
struct Running {
    float output[S::BANDS][S::SIZE / 8][4];
    float largest[S::BANDS * 2], sum[S::BANDS * 2];
};

// What to multiply two unfinished rows by, to put them on a common scale.
struct Fold {
    float largest, earlier, later;
};

DEVICE Fold fold_of(float earlier, float later) {
    const float largest = fmaxf(earlier, later);
    return {largest, fast_exp2(earlier - largest), fast_exp2(later - largest)};
}

DEVICE float fold(const Fold &by, float earlier, float later) {
    return fmaf(earlier, by.earlier, later * by.later);
}

// Two channels of an unfinished row.
struct Folded {
    float largest = NO_SCORE, sum = 0;
    float2 output = {0, 0};
};

// `scale` is the later row's largest score and its sum.
DEVICE void fold_pair(Folded &total, float2 scale, float2 output) {
    const Fold by = fold_of(total.largest, scale.x);
    total.largest = by.largest;
    total.sum = fold(by, total.sum, scale.y);
    total.output = {fold(by, total.output.x, output.x), fold(by, total.output.y, output.y)};
}

// The query head at a place in a KV head's group, or -1 if another rank has it.
DEVICE int query_head(const Heads &heads, int kv_head, int member) {
    const int head = kv_head * heads.group + member - heads.offset;
    return head >= 0 && head < heads.query ? head : -1;
}

// Rows past the piece's last stand at that one's position.
DEVICE int position_of(const Heads &heads, const Piece &piece, int row) {
    return piece.position + (unsigned)(piece.first + min(row, piece.count - 1)) / heads.group;
}

// A row's place among the batch's queries and outputs, in heads, or -1 if it has none.
DEVICE int head_of(const Heads &heads, const Piece &piece, int kv_head, int row) {
    const unsigned packed = piece.first + row;
    const int head = query_head(heads, kv_head, packed % heads.group);
    const int token = piece.row + packed / heads.group;
    return row < piece.count && head >= 0 ? token * heads.query + head : -1;
}

template <typename S>
DEVICE int cache_stride(const AttentionArgs &args) {
    return S::CODED ? KEY_BYTES(args.kv_type, S::SIZE) / 2 : S::SIZE;
}

DEVICE Keys keys_of(const AttentionArgs &args, const Piece &piece, int kv_head, int stride) {
    const Heads &heads = args.heads;
    return {args.slots.tables + (size_t)piece.slot * args.slots.table_width,
            args.cache + cache_offset(0, kv_head, heads.kv, stride, args.slots.block_shift),
            max(0, position_of(heads, piece, 0) + 1 - args.window),
            position_of(heads, piece, piece.count) + 1};
}

template <typename S>
DEVICE Chunks chunks_of(const AttentionArgs &args, const Piece &piece, const Keys &keys) {
    const Chunks all = {keys.begin / S::KEYS, CEIL_DIV(keys.end, S::KEYS)};
    if (piece.shares == 1)
        return all;
    const int length =
        args.deterministic ? SEGMENT_KEYS / S::KEYS : CEIL_DIV(all.end - all.begin, piece.shares);
    const int start = (args.deterministic ? 0 : all.begin) + piece.share * length;
    return {max(all.begin, start), min(all.end, start + length)};
}

// Sixteen keys from a multiple of 16 on lie together, in one block.
DEVICE const uint16_t *keys_in_block(const AttentionArgs &args, const Keys &keys, unsigned block,
                                     int first, int stride) {
    const unsigned shift = args.slots.block_shift, index = first & ((1U << shift) - 1);
    const unsigned block_values = args.heads.kv * 2 * stride << shift;
    return keys.cache + index * stride + (size_t)block * block_values;
}

// Unless they are known to be `seen`, their place in the table may not exist.
template <typename S>
DEVICE const uint16_t *sixteen_keys(const AttentionArgs &args, const Keys &keys, int first,
                                    bool seen) {
    seen = seen || (first < keys.end && first + 16 > keys.begin);
    const unsigned block = seen ? keys.table[(unsigned)first >> args.slots.block_shift] : 0;
    return keys_in_block(args, keys, block, first, cache_stride<S>(args));
}

// Four channels of a key's row of the rope table. A key past the last stands at that one.
DEVICE float4 rope_of(const AttentionArgs &args, const Keys &keys, int key, int channel) {
    return *(const float4 *)(args.rope + (size_t)min(key, keys.end - 1) * args.rotated + channel);
}

// The key that drifts are taken from. The nearest keys matter most, and so should drift least, but
// in deterministic mode the choice cannot depend on the tile.
DEVICE int base_key(const AttentionArgs &args, const Keys &keys) {
    return args.deterministic ? 0 : keys.end - 1;
}

// `age` is the row's position less that of the chunk's first key.
template <typename S>
DEVICE void mask_row(float (&scores)[S::BANDS][S::KEYS / 8][4], int r, unsigned age, int window) {
    age -= threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < S::KEYS / 4; i++) // a later key's age wraps around
        if (age - (i / 2 * 8 + i % 2) >= (unsigned)window)
            scores[r / 2][i / 2][r % 2 * 2 + i % 2] = -INFINITY;
}

// Turns a row's scores into weights, and returns the factor by which its output has to shrink.
template <typename S>
DEVICE float weigh_row(float (&scores)[S::BANDS][S::KEYS / 8][4], Running<S> &rows, int r,
                       float scale) {
    const int band = r / 2, at = r % 2 * 2;
    float largest = -INFINITY;
#pragma unroll
    for (int n = 0; n < S::KEYS / 8; n++)
        largest = fmaxf(largest, fmaxf(scores[band][n][at], scores[band][n][at + 1]));
    largest = fmaxf(rows.largest[r], max_lanes(largest, 4) * scale);
    const float shrink = fast_exp2(rows.largest[r] - largest);
    rows.largest[r] = largest;

    rows.sum[r] *= shrink;
#pragma unroll
    for (int n = 0; n < S::KEYS / 8; n++) {
        float(&four)[4] = scores[band][n];
        four[at] = fast_exp2(fmaf(four[at], scale, -largest));
        four[at + 1] = fast_exp2(fmaf(four[at + 1], scale, -largest));
        rows.sum[r] += four[at] + four[at + 1];
    }
    return shrink;
}

// Rounds a row's weights, and lays them out as the first operand of a product.
template <typename S>
DEVICE void pack_row(uint32_t (&packed)[S::BANDS][S::KEYS / 16][4],
                     const float (&weights)[S::BANDS][S::KEYS / 8][4], int r) {
#pragma unroll
    for (int n = 0; n < S::KEYS / 8; n++)
        packed[r / 2][n / 2][n % 2 * 2 + r % 2] =
            pack(S::TYPE, weights[r / 2][n][r % 2 * 2], weights[r / 2][n][r % 2 * 2 + 1]);
}

template <typename S>
DEVICE void scale_row(Running<S> &rows, int r, float factor) {
#pragma unroll
    for (int n = 0; n < S::SIZE / 8; n++) {
        rows.output[r / 2][n][r % 2 * 2] *= factor;
        rows.output[r / 2][n][r % 2 * 2 + 1] *= factor;
    }
}

// A lane reads back only what it wrote itself, which is why a record has its scale four times.
template <typename S>
DEVICE void store_record(float *record, const Running<S> &rows, int r) {
    float2 *pairs = (float2 *)record + threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < S::SIZE / 8; n++)
        pairs[n * 4] = {rows.output[r / 2][n][r % 2 * 2], rows.output[r / 2][n][r % 2 * 2 + 1]};
    pairs[S::SIZE / 2] = {rows.largest[r], rows.sum[r]};
}

// ---- A finished row is divided by its sum, gets the bias that the values lack, and is gated.

DEVICE void add_value_bias(float &low, float &high, const float *bias) {
    const float2 pair = *(const float2 *)bias;
    low += pair.x;
    high += pair.y;
}

DEVICE void apply_gates(float &low, float &high, DType type, const uint16_t *gates) {
    const uint32_t pair = *(const uint32_t *)gates;
    low = __fdividef(low, 1 + fast_exp2(-LOG2_E * widen(type, (uint16_t)pair)));
    high = __fdividef(high, 1 + fast_exp2(-LOG2_E * widen(type, (uint16_t)(pair >> 16))));
}

// `head` is from head_of.
template <typename S>
DEVICE void finish_row(const AttentionArgs &args, Running<S> &rows, int r, int head, int kv_head) {
    float(&output)[S::SIZE / 8][4] = rows.output[r / 2];
    const int at = r % 2 * 2, channel = threadIdx.x % 4 * 2;
    scale_row<S>(rows, r, 1 / rows.sum[r]);
    if (S::CODED && args.value_bias) {
        const float *bias = args.value_bias + kv_head * S::SIZE + channel;
#pragma unroll
        for (int n = 0; n < S::SIZE / 8; n++)
            add_value_bias(output[n][at], output[n][at + 1], bias + n * 8);
    }
    if (args.gates && head >= 0) {
        const uint16_t *gates = args.gates + (size_t)head * S::SIZE + channel;
#pragma unroll
        for (int n = 0; n < S::SIZE / 8; n++)
            apply_gates(output[n][at], output[n][at + 1], S::TYPE, gates + n * 8);
    }
}

// The same bits for a row's pair number `pair`, which it also stores.
DEVICE void store_pair(const AttentionArgs &args, int head, int kv_head, int pair,
                       const Folded &total) {
    const size_t at = (size_t)head * args.heads.size + 2 * pair;
    const float scale = 1 / total.sum;
    float low = total.output.x * scale, high = total.output.y * scale;
    if (args.value_bias)
        add_value_bias(low, high, args.value_bias + kv_head * args.heads.size + 2 * pair);
    if (args.gates)
        apply_gates(low, high, args.type, args.gates + at);
    *(uint32_t *)(args.output + at) = pack(args.type, low, high);
}
