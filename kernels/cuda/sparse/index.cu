// Sparse attention's index: the keys of tokens and of pools, the scores on tensor cores, and each
// row's choice. The grids do not depend on the context's length, so graphs can hold them.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/sparse/kernels.h"

constexpr int WARPS = FLAT_THREADS / WARP;

// ---- Keys. A warp has one head, of which each lane has these channels.

constexpr int OWN = MAX_CUDA_INDEX_SIZE / WARP;

struct Head {
    float at[OWN]; // zeros past the end
};

DEVICE int channel_of(int i) {
    return i * WARP + threadIdx.x % WARP;
}

DEVICE Head load_head(const IndexArgs &args, const uint16_t *from) {
    Head head;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        head.at[i] = channel_of(i) < args.shape.size ? widen(args.type, from[channel_of(i)]) : 0;
    return head;
}

DEVICE void store_head(const IndexArgs &args, uint16_t *to, const Head &head) {
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (channel_of(i) < args.shape.size)
            to[channel_of(i)] = narrow(args.type, head.at[i]);
}

// With a bias, the head is centred first.
DEVICE void normalize(Head &head, int size, const Norm &norm, const float *bias) {
    float sum = 0, squares = 0;
#pragma unroll
    for (const float value : head.at)
        sum += value;
    const float mean = bias ? sum_lanes(sum, WARP) / size : 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        head.at[i] -= channel_of(i) < size ? mean : 0;
        squares = fmaf(head.at[i], head.at[i], squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares, WARP) / size + norm.epsilon);
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (channel_of(i) < size)
            head.at[i] = fmaf(head.at[i] * scale, norm.weight[channel_of(i)],
                              bias ? bias[channel_of(i)] : 0);
}

DEVICE void rotate(Head &head, const IndexArgs &args, int position) {
    float *all = (float *)shared_memory() + threadIdx.x / WARP * MAX_CUDA_INDEX_SIZE;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        all[channel_of(i)] = head.at[i];
    __syncwarp();
    const int half = args.rotated / 2;
    const float *cosines = args.rope + (size_t)position * args.rotated, *sines = cosines + half;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        const int channel = channel_of(i), angle = channel < half ? channel : channel - half;
        if (channel < args.rotated)
            head.at[i] = fmaf(channel < half ? -all[channel + half] : all[angle], sines[angle],
                              head.at[i] * cosines[angle]);
    }
}

DEVICE uint16_t *token_at(const IndexArgs &args, int block, int position) {
    return args.cache +
           index_token_offset(&args.shape, 1 << args.slots.block_shift, block, position);
}

DEVICE uint16_t *pool_at(const IndexArgs &args, int block, int position) {
    return args.cache +
           index_pool_offset(&args.shape, 1 << args.slots.block_shift, block, position);
}

ENCODING_INLINE int heads_of_token(const IndexShape &shape) {
    return shape.learned ? 2 : shape.heads + 1;
}

static __global__ void __launch_bounds__(FLAT_THREADS) store_tokens(const IndexArgs args) {
    take_turn();
    const IndexShape &shape = args.shape;
    const int warp = (int)(flat_index() / WARP), own = warp / heads_of_token(shape);
    const int part = warp % heads_of_token(shape);
    if (own >= args.count || args.rows[own].block < 0)
        return;
    const Row row = args.rows[own];
    Head head =
        load_head(args, args.projected + (size_t)own * index_projected(&shape) + part * shape.size);
    uint16_t *to =
        token_at(args, row.block, row.position) + (shape.learned ? part * shape.size : 0);
    if (shape.learned && part == 0)
        normalize(head, shape.size, args.key_norm, args.key_bias);
    if (!shape.learned && part < shape.heads) {
        normalize(head, shape.size, args.query_norm, nullptr);
        rotate(head, args, row.position);
        to = args.queries + ((size_t)own * shape.heads + part) * shape.size;
    }
    store_head(args, to, head);
}

// The logits of a token's weights in its pool, to base 2.
DEVICE Head load_logits(const IndexArgs &args, const uint16_t *token, int place) {
    const int size = args.shape.size;
    if (!args.shape.learned)
        return {};
    Head logits = load_head(args, token + size);
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (channel_of(i) < size)
            logits.at[i] =
                (logits.at[i] + args.place_biases[place * size + channel_of(i)]) * LOG2_E;
    return logits;
}

static __global__ void __launch_bounds__(FLAT_THREADS) store_pools(const IndexArgs args) {
    take_turn();
    const int own = (int)(flat_index() / WARP), pool = args.shape.pool;
    if (own >= args.count)
        return;
    const Row row = args.rows[own];
    if (row.block < 0 || (row.position + 1) % pool != 0)
        return;
    const int first = row.position + 1 - pool;
    Head largest = load_logits(args, token_at(args, row.block, first), 0), totals = {}, key = {};
    for (int place = 0; place < pool; place++) {
        const uint16_t *token = token_at(args, row.block, first + place);
        const Head own_key = load_head(args, token), logits = load_logits(args, token, place);
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const float top = fmaxf(largest.at[i], logits.at[i]);
            const float fade = fast_exp2(largest.at[i] - top),
                        weight = fast_exp2(logits.at[i] - top);
            largest.at[i] = top;
            totals.at[i] = fmaf(totals.at[i], fade, weight);
            key.at[i] = fmaf(key.at[i], fade, weight * own_key.at[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < OWN; i++)
        key.at[i] /= totals.at[i];
    if (!args.shape.learned) {
        normalize(key, args.shape.size, args.key_norm, nullptr);
        rotate(key, args, first);
    }
    store_head(args, pool_at(args, row.block, first), key);
}

void launch_index_keys(Queue *queue, const IndexArgs *args) {
    const size_t shared = sizeof(float) * WARPS * MAX_CUDA_INDEX_SIZE;
    const int heads = args->count * heads_of_token(args->shape);
    launch(queue, store_tokens, {CEIL_DIV(heads, WARPS), FLAT_THREADS, shared}, *args);
    launch(queue, store_pools, {CEIL_DIV(args->count, WARPS), FLAT_THREADS, shared}, *args);
}

// ---- Scores. A warp multiplies 16 pools by 8 heads at a time. A product does not depend on the
// order of its channels, so each lane loads 16 bytes straight into both fragments.

constexpr int STEPS = MAX_CUDA_INDEX_SIZE / 32;

struct Fragments {
    uint4 at[STEPS];
};

DEVICE Fragments load_fragments(const uint16_t *head, int size, bool wanted) {
    Fragments out = {};
#pragma unroll
    for (int k = 0; k < STEPS; k++)
        if (wanted && 32 * k < size)
            out.at[k] = ((const uint4 *)head)[4 * k + threadIdx.x % 4];
    return out;
}

// The pools that a row must score: none if it takes them all.
DEVICE int pools_to_score(const IndexArgs &args, const Row &row) {
    const int pools = (row.position + 1) / args.shape.pool;
    return row.block >= 0 && pools > args.shape.budget ? pools : 0;
}

DEVICE Fragments load_pool(const IndexArgs &args, int slot, int pool, int pools) {
    const int position = min(pool, pools - 1) * args.shape.pool;
    const int32_t *table = args.slots.tables + (size_t)slot * args.slots.table_width;
    return load_fragments(pool_at(args, table[position >> args.slots.block_shift], position),
                          args.shape.size, true);
}

template <DType TYPE>
DEVICE void score_row(const IndexArgs &args, int own, int first_pool, int pools,
                      const Fragments (&keys)[2]) {
    const IndexShape &shape = args.shape;
    const int lane = threadIdx.x % WARP;
    const uint16_t *weights =
        args.projected + (size_t)own * index_projected(&shape) + 2 * shape.size;
    float scores[2] = {};
    for (int first = 0; first < shape.heads; first += 8) {
        const int head = first + lane / 4;
        const Fragments query =
            load_fragments(args.queries + ((size_t)own * shape.heads + head) * shape.size,
                           shape.size, head < shape.heads);
        float products[4] = {};
#pragma unroll
        for (int k = 0; k < STEPS; k++) {
            const uint4 low = keys[0].at[k], high = keys[1].at[k];
            if (32 * k >= shape.size)
                continue;
            mma<TYPE>(products, {low.x, high.x, low.y, high.y}, query.at[k].x, query.at[k].y);
            mma<TYPE>(products, {low.z, high.z, low.w, high.w}, query.at[k].z, query.at[k].w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float weight =
                shape.learned ? widen(TYPE, weights[first + lane % 4 * 2 + i % 2]) : 1;
            scores[i / 2] = fmaf(products[i] < 0 ? 0 : products[i], weight, scores[i / 2]);
        }
    }
    const float low = sum_lanes(scores[0], 4), high = sum_lanes(scores[1], 4);
    const int pool = first_pool + lane / 4 + lane % 4 * 8;
    if (lane % 4 < 2 && pool < pools)
        args.orders[(size_t)(own - args.first) * args.max_pools + pool] =
            index_order(__float_as_uint(lane % 4 ? high : low));
}

// The blocks of a group take turns over its pools. A sequence's rows go from the last to the first,
// so the keys that one has loaded serve those before it.
template <DType TYPE>
static __global__ void __launch_bounds__(FLAT_THREADS) score_pools(const IndexArgs args) {
    take_turn();
    const int groups = CEIL_DIV(args.count, args.group), blocks = gridDim.x / groups;
    const int begin = args.first + blockIdx.x / blocks * args.group;
    const int end = min(begin + args.group, args.first + args.count);
    int most = 0;
    for (int own = begin; own < end; own++)
        most = max(most, pools_to_score(args, args.rows[own]));
    const int warp = blockIdx.x % blocks * WARPS + threadIdx.x / WARP;
    for (int first = warp * SCORED_POOLS; first < most; first += blocks * WARPS * SCORED_POOLS) {
        Fragments keys[2] = {};
        for (int own = end - 1, loaded = -1; own >= begin; own--) {
            const Row row = args.rows[own];
            const int pools = pools_to_score(args, row), pool = first + threadIdx.x % WARP / 4;
            if (first >= pools)
                continue;
            if (row.slot != loaded) {
                keys[0] = load_pool(args, row.slot, pool, pools);
                keys[1] = load_pool(args, row.slot, pool + 8, pools);
                loaded = row.slot;
            }
            score_row<TYPE>(args, own, first, pools, keys);
        }
    }
}

// ---- The choice. A block has a row.

constexpr int CHOICE_THREADS = 512, CHOICE_WARPS = CHOICE_THREADS / WARP;

// Orders above `lowest` are chosen, and the first `equals` of those that equal it.
struct Threshold {
    uint32_t lowest;
    int equals;
};

struct ChoiceShared {
    unsigned counts[256];
    Threshold threshold;
    int above[CHOICE_WARPS], equal[CHOICE_WARPS];
};

// One warp finds the digit at which the counts, from the top down, reach what is wanted.
DEVICE void find_digit(ChoiceShared &shared, Threshold known, int shift) {
    const int lane = threadIdx.x;
    int own = 0;
    for (int digit = 8 * lane; digit < 8 * lane + 8; digit++)
        own += shared.counts[digit];
    int from_here = own;
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int more = __shfl_sync(ALL_LANES, from_here, min(lane + distance, WARP - 1));
        from_here += lane + distance < WARP ? more : 0;
    }
    int wanted = known.equals - (from_here - own);
    if (wanted <= 0 || wanted > own)
        return;
    uint32_t digit = 8 * lane + 7;
    for (; (int)shared.counts[digit] < wanted; digit--)
        wanted -= shared.counts[digit];
    shared.threshold = {known.lowest | digit << shift, wanted};
}

DEVICE Threshold find_threshold(ChoiceShared &shared, const uint32_t *orders, int pools,
                                int budget) {
    Threshold threshold = {0, budget};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < 256)
            shared.counts[threadIdx.x] = 0;
        __syncthreads();
        const uint32_t known = 0xffffff00U << shift;
#pragma unroll 4
        for (int i = threadIdx.x; i < pools; i += CHOICE_THREADS) {
            const uint32_t order = orders[i];
            if ((order & known) == threshold.lowest)
                atomicAdd(&shared.counts[order >> shift & 255], 1U);
        }
        __syncthreads();
        if (threadIdx.x < WARP)
            find_digit(shared, threshold, shift);
        __syncthreads();
        threshold = shared.threshold;
    }
    return threshold;
}

// Each warp has a run of the pools. It counts them, and once it knows what the warps before it
// have, goes over them again to write.
static __global__ void __launch_bounds__(CHOICE_THREADS) choose_pools(const IndexArgs args) {
    take_turn();
    ChoiceShared &shared = *(ChoiceShared *)shared_memory();
    const int own = args.first + blockIdx.x, pools = pools_to_score(args, args.rows[own]);
    if (pools == 0)
        return;
    const uint32_t *orders = args.orders + (size_t)blockIdx.x * args.max_pools;
    const Threshold threshold = find_threshold(shared, orders, pools, args.shape.budget);

    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int run = ROUND_UP(CEIL_DIV(pools, CHOICE_WARPS), WARP),
              end = min(pools, (warp + 1) * run);
    int above = 0, equal = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (int first = warp * run; first < end; first += WARP) {
            const int i = first + lane;
            const uint32_t order = i < end ? orders[i] : 0;
            const bool is_above = order > threshold.lowest;
            const bool is_equal = i < end && order == threshold.lowest;
            const unsigned aboves = __ballot_sync(ALL_LANES, is_above);
            const unsigned equals = __ballot_sync(ALL_LANES, is_equal), earlier = (1U << lane) - 1;
            const int equal_before = equal + __popc(equals & earlier);
            if (pass == 1 && (is_above || (is_equal && equal_before < threshold.equals)))
                args.chosen[(size_t)own * args.shape.budget + above + __popc(aboves & earlier) +
                            min(equal_before, threshold.equals)] = i;
            above += __popc(aboves);
            equal += __popc(equals);
        }
        if (pass == 1)
            return;
        if (lane == 0) {
            shared.above[warp] = above;
            shared.equal[warp] = equal;
        }
        __syncthreads();
        above = equal = 0;
        for (int before = 0; before < warp; before++) {
            above += shared.above[before];
            equal += shared.equal[before];
        }
    }
}

void launch_index_choice(Queue *queue, const IndexArgs *args) {
    const int groups = CEIL_DIV(args->count, args->group);
    const int blocks = MIN(CEIL_DIV(8 * queue->processors, groups),
                           CEIL_DIV(args->max_pools, WARPS * SCORED_POOLS));
    launch(queue, args->type == DTYPE_BF16 ? score_pools<DTYPE_BF16> : score_pools<DTYPE_F16>,
           {groups * blocks, FLAT_THREADS}, *args);
    launch(queue, choose_pools, {args->count, CHOICE_THREADS, sizeof(ChoiceShared)}, *args);
}
