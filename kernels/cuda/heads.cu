// Takes the heads of a fused projection to where attention reads them: adds the biases, normalizes,
// rotates, and for a quantized cache does all that kernels/kv.h lays down.
//
// A thread has sixteen channels of one head. At first they are two runs of eight that rotate into
// each other. For a quantized cache the threads then trade them for sixteen neighbours, a block.
#include "kernels/cuda/codes.cuh"

namespace {

enum { QUERY, KEY, VALUE, GATES }; // as HeadPart.part

// Where a thread works.
struct Seat {
    bool real; // the others stay for the shuffles
    int row, fused_head;
    Row info;
    HeadPart head;
    int index;     // among its head's threads
    int low, high; // the first channels of its runs
    bool rotates;
};

struct Runs {
    Eight low, high;
};

constexpr int MAX_SIZE = 256, PADDED_BLOCK = KV_BLOCK + 4;

struct Shared {
    float balances[2][MAX_SIZE]; // what a query's and a key's channels are multiplied by
    float blocks[FLAT_THREADS][PADDED_BLOCK];
};

} // namespace

DEVICE int rotated_half(const Heads &heads) {
    return (heads.size - heads.unrotated) / 2;
}

DEVICE Seat find_seat(const RotateArgs &args) {
    const Heads &heads = args.output.heads;
    const unsigned threads = heads.size / 16, fused_heads = FUSED_HEADS(heads);
    const unsigned flat = (unsigned)flat_index(), head = flat >> (__ffs(threads) - 1);
    Seat at;
    at.real = head / fused_heads < (unsigned)args.count;
    at.row = at.real ? head / fused_heads : 0;
    at.fused_head = head % fused_heads;
    at.info = args.output.rows[at.row];
    at.real = at.real && at.info.block >= 0;
    if (heads.gated && at.fused_head < 2 * heads.query)
        at.head = {at.fused_head % 2 ? GATES : QUERY, at.fused_head / 2};
    else
        at.head = head_part(heads, at.fused_head - heads.gated * heads.query);
    at.index = flat & (threads - 1);
    at.rotates = at.index * 8 < rotated_half(heads);
    at.low = at.index * (at.rotates ? 8 : 16);
    at.high = at.low + (at.rotates ? rotated_half(heads) : 8);
    return at;
}

DEVICE Runs load_runs(const float *head, const Seat &at) {
    return {load_eight(head + at.low), load_eight(head + at.high)};
}

DEVICE void multiply(Runs &x, const Runs &by) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        x.low.at[i] *= by.low.at[i];
        x.high.at[i] *= by.high.at[i];
    }
}

// As complex numbers, x times `by`; with a `sign` of -1, by is conjugated.
DEVICE Runs turned(const Runs &x, const Runs &by, float sign) {
    Runs out;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float a = x.low.at[i], b = x.high.at[i], sine = sign * by.high.at[i];
        out.low.at[i] = fmaf(a, by.low.at[i], -b * sine);
        out.high.at[i] = fmaf(b, by.low.at[i], a * sine);
    }
    return out;
}

DEVICE Runs load_head(const RotateArgs &args, const Seat &at) {
    const Heads &heads = args.output.heads;
    const uint16_t *from =
        args.fused + ((size_t)at.row * FUSED_HEADS(heads) + at.fused_head) * heads.size;
    Runs x = {load_eight(args.type, from + at.low), load_eight(args.type, from + at.high)};
    const bool in_cache = at.head.part == KEY || at.head.part == VALUE;
    const float *bias = of_part(args.biases, in_cache ? at.head.part : QUERY);
    const int first = (in_cache ? at.head.head : at.fused_head) * heads.size;
    add_bias(x.low, bias, first + at.low);
    add_bias(x.high, bias, first + at.high);

    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        squares += fmaf(x.low.at[i], x.low.at[i], x.high.at[i] * x.high.at[i]);
    squares = sum_lanes(squares, heads.size / 16);
    if (at.head.part > KEY)
        return x;

    const Norm norm = at.head.part == QUERY ? args.query_norm : args.key_norm;
    if (norm.weight) {
        const float scale = 1 / sqrtf(squares / heads.size + norm.epsilon);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            x.low.at[i] *= scale;
            x.high.at[i] *= scale;
        }
        multiply(x, load_runs(norm.weight, at));
    }
    if (!at.rotates || !at.real)
        return x;
    const size_t angles = (size_t)at.info.position * 2 * rotated_half(heads);
    return turned(x, load_runs(args.output.rope + angles, at), 1);
}

// Of a query, or of what goes with it, in its plane.
DEVICE size_t query_offset(const Heads &heads, const Seat &at) {
    return ((size_t)at.row * heads.query + at.head.head) * heads.size;
}

DEVICE void store_floats(const RotateArgs &args, const Seat &at, int channel, const Eight &x) {
    store_eight(args.type,
                at.head.part == GATES
                    ? args.gates + query_offset(args.output.heads, at) + channel
                    : head_destination(args.output, at.head, at.row, at.info, channel),
                x);
}

static __global__ void __launch_bounds__(FLAT_THREADS) rotate_heads(const RotateArgs args) {
    hand_on_turn();
    const Seat at = find_seat(args);
    const Runs x = load_head(args, at);
    if (at.real) {
        store_floats(args, at, at.low, x.low);
        store_floats(args, at, at.high, x.high);
    }
}

// ---- A quantized cache

// They include the division that keeps the mix's lengths.
DEVICE void find_balances(Shared &shared, const RotateArgs &args) {
    const Heads &heads = args.output.heads;
    const float *key = args.key_norm.weight, *query = args.query_norm.weight;
    const int i = threadIdx.x, half = rotated_half(heads);
    if (i >= heads.size)
        return;
    const int mate = i < half ? i + half : i < 2 * half ? i - half : i;
    const float balance = key && query ? kv_balance(key[i] * key[i] + key[mate] * key[mate],
                                                    query[i] * query[i] + query[mate] * query[mate])
                                       : 1;
    const float shrink = 1 / sqrtf((float)heads.size);
    shared.balances[QUERY][i] = shrink * balance;
    shared.balances[KEY][i] = shrink / balance;
}

// Its product with a row of the rope table is that of the query with the rotated bias. Channels
// that do not rotate would add the same to every score, which changes nothing.
DEVICE void store_bias_query(const RotateArgs &args, const Seat &at, const Runs &query) {
    const Heads &heads = args.output.heads;
    const float *bias = args.key_bias + (at.head.head + heads.offset) / heads.group * heads.size;
    Runs out = at.rotates ? turned(query, load_runs(bias, at), -1) : Runs{};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        out.low.at[i] *= 1 / DRIFT_GAIN;
        out.high.at[i] *= 1 / DRIFT_GAIN;
    }
    uint16_t *to = args.bias_queries + query_offset(heads, at);
    store_eight(DTYPE_F16, to + at.low, out.low);
    store_eight(DTYPE_F16, to + at.high, out.high);
}

DEVICE void trade_for_block(float (&block)[KV_BLOCK], Shared &shared, const Seat &at,
                            const Runs &x) {
    float(*head)[PADDED_BLOCK] = shared.blocks + (threadIdx.x - at.index);
    store_eight(head[at.low / KV_BLOCK] + at.low % KV_BLOCK, x.low);
    store_eight(head[at.high / KV_BLOCK] + at.high % KV_BLOCK, x.high);
    __syncwarp();
    const Eight first = load_eight(head[at.index]), second = load_eight(head[at.index] + 8);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        block[i] = first.at[i];
        block[8 + i] = second.at[i];
    }
}

// Multiplies a head by Hadamard's matrix, if it is `wanted`.
DEVICE void mix(float (&block)[KV_BLOCK], int threads, bool wanted) {
    if (wanted) {
#pragma unroll
        for (int i = 0; i < 4 * KV_BLOCK / 2; i++) {
            const int step = 1 << i / 8, low = i % 8 / step * 2 * step + i % step;
            const float a = block[low], b = block[low + step];
            block[low] = a + b;
            block[low + step] = a - b;
        }
    }
    for (int step = 1; step < threads; step *= 2) {
        const float sign = threadIdx.x & step ? -1 : 1;
#pragma unroll
        for (float &own : block) {
            const float other = __shfl_xor_sync(ALL_LANES, own, step);
            own = wanted ? fmaf(own, sign, other) : own;
        }
    }
}

// Compares the bits, among which NaN's are the largest.
DEVICE float largest_magnitude(const float (&block)[KV_BLOCK], int threads) {
    uint32_t largest = 0;
#pragma unroll
    for (const float value : block)
        largest = max(largest, __float_as_uint(value) & 0x7fffffff);
    for (int step = 1; step < threads; step *= 2)
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    return __uint_as_float(largest);
}

template <KvType KV>
DEVICE uint4 byte_codes(const float (&block)[KV_BLOCK]) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < KV_BLOCK; i++)
        words[i / 4] |= (uint32_t)kv_byte(KV, block[i]) << code_shift(8, i);
    return {words[0], words[1], words[2], words[3]};
}

DEVICE void store_nibbles(uint2 *codes, uint8_t *factor, const float (&block)[KV_BLOCK]) {
    const float largest = largest_magnitude(block, 1);
    float least = 0;
#pragma unroll 1
    for (int level = 6; level >= 4; level -= 2) {
        const uint8_t code = kv_block_factor(largest, (float)level);
        const float tried = e4m3_to_float(code);
        uint32_t words[2] = {};
        float error = 0;
#pragma unroll
        for (int i = 0; i < KV_BLOCK; i++) {
            words[i / 8] |= (uint32_t)online_e2m1(block[i] / tried) << code_shift(4, i);
            error += kv_block_error(block[i], tried);
        }
        if (level == 6 || error < least) {
            *codes = {words[0], words[1]};
            *factor = code;
        }
        least = error;
    }
}

DEVICE void store_codes(const RotateArgs &args, const Seat &at, float (&block)[KV_BLOCK],
                        float largest) {
    const HeadOutput &out = args.output;
    const KvType type = args.kv_type;
    const int size = out.heads.size, stride = KEY_BYTES(type, size) / 2;
    const int index = at.info.position & ((1 << out.block_shift) - 1), row = index % 16;
    char *part =
        (char *)(out.cache +
                 cache_offset(at.info.block, at.head.head, out.heads.kv, stride, out.block_shift) +
                 (((at.head.part - KEY) << out.block_shift) + index - row) * stride);

    const float *calibrated = at.head.part == KEY ? args.key_scales : args.value_scales;
    const float scale = kv_row_scale(type, largest, calibrated ? calibrated[at.head.head] : 0);
    if (at.index == 0)
        *(uint16_t *)(part + scale_at(type, size, row)) =
            narrow(DTYPE_BF16, scale * level_unit(type));
#pragma unroll
    for (float &value : block)
        value /= scale;
    char *codes = part + codes_at(type, size, row, at.index);
    if (type == KV_E4M3)
        *(uint4 *)codes = byte_codes<KV_E4M3>(block);
    else if (type == KV_E5M2)
        *(uint4 *)codes = byte_codes<KV_E5M2>(block);
    else if (type == KV_INT8)
        *(uint4 *)codes = byte_codes<KV_INT8>(block);
    else
        store_nibbles((uint2 *)codes, (uint8_t *)part + factor_at(size, row, at.index), block);
}

static __global__ void __launch_bounds__(FLAT_THREADS) quantize_heads(const RotateArgs args) {
    Shared &shared = *(Shared *)shared_memory();
    let_next_start();
    find_balances(shared, args);
    __syncthreads();
    wait_for_inputs();

    const Seat at = find_seat(args);
    const int part = at.head.part, threads = args.output.heads.size / KV_BLOCK;
    Runs x = load_head(args, at);
    if (at.real && part == QUERY && args.key_bias)
        store_bias_query(args, at, x);
    if (part <= KEY)
        multiply(x, load_runs(shared.balances[part], at));
    float block[KV_BLOCK];
    trade_for_block(block, shared, at, x);
    mix(block, threads, part <= KEY);
    const float largest = largest_magnitude(block, threads);
    if (!at.real)
        return;
    if (part == KEY || part == VALUE) {
        store_codes(args, at, block, largest);
        return;
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        x.low.at[i] = block[i];
        x.high.at[i] = block[8 + i];
    }
    store_floats(args, at, at.index * KV_BLOCK, x.low);
    store_floats(args, at, at.index * KV_BLOCK + 8, x.high);
}

void launch_rotate(Queue *queue, const RotateArgs *args) {
    const Heads &heads = args->output.heads;
    const bool coded = args->kv_type != KV_FLOATS;
    Grid grid = flat_grid((size_t)args->count * FUSED_HEADS(heads) * heads.size / 16);
    grid.shared_bytes = coded ? sizeof(Shared) : 0;
    launch(queue, coded ? quantize_heads : rotate_heads, grid, *args);
}
