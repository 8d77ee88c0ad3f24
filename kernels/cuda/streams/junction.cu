// The work on residual streams around its products. Memory bounds it, so the streams are spread
// and normalized by one kernel, whose second pass finds them in the cache.
#include "kernels/cuda/streams/rows.cuh"

DEVICE size_t stream_offset(const JunctionArgs &args, size_t row, int stream, int col) {
    return (row * args.shape.count + stream) * args.hidden + col;
}

DEVICE Eight load_joined(const JunctionArgs &args, size_t row, int part, int col) {
    return load_eight(args.type,
                      args.joined + (row * (1 + args.shape.count) + part) * args.hidden + col);
}

DEVICE void spread_eight(Eight (&streams)[MAX_STREAMS], const JunctionArgs &args, int row,
                         int col) {
    float *residual = args.residual + (size_t)row * args.hidden + col;
    const StreamShares &shares = args.kept[row];
    const bool joins = args.spread == SPREAD_JOINED, begins = joins || args.spread == SPREAD_COPIES;
    Eight old[MAX_STREAMS] = {};
#pragma unroll
    for (int s = 0; s < MAX_STREAMS; s++) {
        if (s < args.shape.count && args.spread != SPREAD_COPIES)
            old[s] = joins ? load_joined(args, row, 1 + s, col)
                           : load_eight(args.streams + stream_offset(args, row, s, col));
        streams[s] = old[s];
    }
    if (args.spread == SPREAD_NONE)
        return;
    const Eight output = joins ? load_joined(args, row, 0, col) : load_eight(residual);
    store_eight(residual, Eight{});
#pragma unroll
    for (int s = 0; s < MAX_STREAMS; s++) {
        if (s >= args.shape.count)
            continue;
        if (args.spread == SPREAD_MIX) {
            streams[s] = {};
#pragma unroll
            for (int from = 0; from < MAX_STREAMS; from++)
                add_scaled(streams[s], old[from], shares.mixing[from][s]);
        }
        add_scaled(streams[s], output, begins ? 1 : shares.weights[s]);
        store_eight(args.streams + stream_offset(args, row, s, col), streams[s]);
    }
}

static __global__ void __launch_bounds__(ROW_THREADS) spread_rows(const JunctionArgs args) {
    hand_on_turn();
    const int row = blockIdx.x, step = 8 * row_threads(args.hidden), count = args.shape.count;
    float squares[MAX_STREAMS] = {};
    for (int col = 8 * threadIdx.x; col < args.hidden; col += step) {
        Eight streams[MAX_STREAMS], mean = {};
        spread_eight(streams, args, row, col);
#pragma unroll
        for (int s = 0; s < MAX_STREAMS; s++) {
            add_products(squares[s], streams[s], streams[s]);
            add_scaled(mean, streams[s], 1 / (float)count);
        }
        if (args.collapse == COLLAPSE_MEAN)
            store_eight(args.input + (size_t)row * args.hidden + col, mean);
    }
    if (args.collapse != COLLAPSE_GATED && args.collapse != COLLAPSE_BALANCED)
        return;

    sum_block(squares, args.hidden);
    const bool apart = args.collapse == COLLAPSE_GATED;
    const float all = squares[0] + squares[1] + squares[2] + squares[3];
#pragma unroll
    for (int s = 0; s < MAX_STREAMS; s++) {
        const float scale = norm_scale(
            apart ? squares[s] : all, apart ? args.hidden : count * args.hidden, args.norm.epsilon);
        for (int col = 8 * threadIdx.x; s < count && col < args.hidden; col += step) {
            const size_t at = stream_offset(args, row, s, col);
            Eight x = {};
            add_scaled(x, load_eight(args.streams + at), scale);
            if (apart)
                x = times(x, load_eight(args.norm.weight + stream_offset(args, 0, s, col)));
            store_eight(args.type, args.normed + at, x);
        }
    }
}

void launch_spread(Queue *queue, const JunctionArgs *args) {
    launch(queue, spread_rows, row_grid(args->rows, args->hidden, MAX_STREAMS), *args);
}

// ---- Gated

// A row has a thread for each eight of the inner values, and one more for its shares.
static __global__ void __launch_bounds__(FLAT_THREADS) activate_inner(const JunctionArgs args) {
    hand_on_turn();
    const int rank = args.shape.rank, threads = rank / 8 + 1;
    const size_t row = flat_index() / threads;
    const int col = (int)(flat_index() % threads) * 8;
    if (row >= (size_t)args.rows || (col == rank && !args.has_shares))
        return;
    const uint16_t *projected = (const uint16_t *)args.projected + row * args.projected_width;
    Eight x = load_eight(args.type, projected + (col < rank ? col : ROUND_UP(rank, 16)));
    if (col == rank) {
#pragma unroll
        for (int s = 0; s < MAX_STREAMS; s++)
            args.kept[row].weights[s] = 2 * logistic(x.at[s] / args.shape.count);
        return;
    }
#pragma unroll
    for (float &value : x.at)
        value = silu(value / args.shape.count);
    store_eight(args.type, args.inner + row * rank + col, x);
}

void launch_inner(Queue *queue, const JunctionArgs *args) {
    launch(queue, activate_inner, flat_grid((size_t)args->rows * (args->shape.rank / 8 + 1)),
           *args);
}

static __global__ void __launch_bounds__(FLAT_THREADS) collapse_gated(const JunctionArgs args) {
    hand_on_turn();
    const size_t row = flat_index() / (args.hidden / 8);
    const int col = (int)(flat_index() % (args.hidden / 8)) * 8;
    if (row >= (size_t)args.rows)
        return;
    Eight sum = {};
#pragma unroll
    for (int s = 0; s < MAX_STREAMS; s++) {
        if (s >= args.shape.count)
            continue;
        const size_t at = stream_offset(args, row, s, col);
        Eight gates = load_eight(args.type, args.gates + at);
#pragma unroll
        for (float &gate : gates.at)
            gate = logistic(gate);
        add_scaled(sum, times(gates, load_eight(args.type, args.normed + at)),
                   1 / (float)args.shape.count);
    }
    store_eight(args.input + row * args.hidden + col, sum);
}

void launch_gated_collapse(Queue *queue, const JunctionArgs *args) {
    launch(queue, collapse_gated, flat_grid((size_t)args->rows * args->hidden / 8), *args);
}

// ---- Balanced

DEVICE float logit_at(const JunctionArgs &args, int row, int index) {
    const float product =
        ((const float *)args.projected)[(size_t)row * args.projected_width + index];
    return fmaf(product, args.scales[min(index / args.shape.count, 2)], args.biases[index]);
}

// Lane 4 from + to has that place of the mixing matrix, or 0 outside it.
DEVICE void balance(const JunctionArgs &args, int row) {
    const int count = args.shape.count, from = threadIdx.x % 16 / 4, to = threadIdx.x % 4;
    const bool inside = from < count && to < count;
    const float logit = inside ? logit_at(args, row, (2 + from) * count + to) : -INFINITY;
    float value = fast_exp2(LOG2_E * (logit - max_lanes(logit, 4)));
    const float total = sum_lanes(value, 4);
    value = inside ? value / total + args.floor : 0;
    for (int round = 0; round < args.rounds; round++) {
        const float across = sum_lanes(value, 4);
        value = inside && round > 0 ? __fdividef(value, across + args.floor) : value;
        float down = value + __shfl_xor_sync(ALL_LANES, value, 4);
        down += __shfl_xor_sync(ALL_LANES, down, 8);
        value = inside ? __fdividef(value, down + args.floor) : 0;
    }
    if (threadIdx.x < 16)
        args.kept[row].mixing[from][to] = value;
    if ((int)threadIdx.x < count)
        args.kept[row].weights[to] = 2 * logistic(logit_at(args, row, count + to));
}

// A row's first block balances its matrix meanwhile, with one warp.
static __global__ void __launch_bounds__(FLAT_THREADS) collapse_balanced(const JunctionArgs args) {
    hand_on_turn();
    const int blocks = CEIL_DIV(args.hidden / 8 + WARP, FLAT_THREADS), row = blockIdx.x / blocks;
    const int col = 8 * (int)(blockIdx.x % blocks * FLAT_THREADS + threadIdx.x - WARP);
    if (col < 0)
        balance(args, row);
    if (col < 0 || col >= args.hidden)
        return;
    Eight sum = {};
#pragma unroll
    for (int s = 0; s < MAX_STREAMS; s++)
        if (s < args.shape.count)
            add_scaled(sum, load_eight(args.streams + stream_offset(args, row, s, col)),
                       logistic(logit_at(args, row, s)) + args.floor);
    store_eight(args.input + (size_t)row * args.hidden + col, sum);
}

void launch_balanced_collapse(Queue *queue, const JunctionArgs *args) {
    const int blocks = CEIL_DIV(args->hidden / 8 + WARP, FLAT_THREADS);
    launch(queue, collapse_balanced, {args->rows * blocks, FLAT_THREADS}, *args);
}
