// A table of n-grams around its products. Rows are hashed here, since the host does not know a
// decoding step's tokens. A tap whose token is not in the batch looks that token's rows up again.
#include "kernels/cuda/streams/rows.cuh"

DEVICE NgramTrace &trace_at(const NgramArgs &args, int slot, int position) {
    const int shift = args.slots.block_shift;
    const size_t block =
        args.slots.tables[(size_t)slot * args.slots.table_width + (position >> shift)];
    return args.cache[(block << shift) + (position & ((1 << shift) - 1))];
}

// The row of the batch that has the token of a tap, or -1.
DEVICE int row_of_tap(const NgramArgs &args, int row, int tap) {
    const int earlier = row - tap * args.shape.order;
    return earlier >= 0 && args.rows[earlier].slot == args.rows[row].slot ? earlier : -1;
}

ENCODING_INLINE int lookups_of(const NgramArgs &args) {
    return args.shape.taps * args.count * args.shape.heads;
}

static __global__ void __launch_bounds__(FLAT_THREADS) keep_tokens(const NgramArgs args) {
    take_turn();
    const int i = (int)flat_index();
    if (i < args.count && args.rows[i].block >= 0)
        trace_at(args, args.rows[i].slot, args.rows[i].position).token = args.rows[i].token;
}

static __global__ void __launch_bounds__(FLAT_THREADS) hash_tokens(const NgramArgs args) {
    take_turn();
    const int i = (int)flat_index(), heads = args.shape.heads;
    if (i >= lookups_of(args))
        return;
    if (i == 0)
        args.ids[0] = lookups_of(args);
    const int tap = i / heads / args.count, own = i / heads % args.count;
    const Row row = args.rows[own];
    const int position = row.position - tap * args.shape.order;
    int32_t id = NGRAM_NONE;
    if (row.block >= 0 && position >= 0 && (tap == 0 || row_of_tap(args, own, tap) < 0)) {
        int32_t recent[MAX_NGRAM_ORDER];
#pragma unroll
        for (int back = 0; back < MAX_NGRAM_ORDER; back++)
            recent[back] =
                back <= position ? trace_at(args, row.slot, position - back).token : NGRAM_NONE;
        id = ngram_own_row(&args.table, ngram_row(args.hash, &args.shape, i % heads, recent));
    }
    args.ids[1 + i] = id;
}

void launch_ngram_ids(Queue *queue, const NgramArgs *args) {
    launch(queue, keep_tokens, flat_grid(args->count), *args);
    launch(queue, hash_tokens, flat_grid(lookups_of(*args)), *args);
}

// The table may be the host's memory, which is read across the bus as it is needed.
static __global__ void __launch_bounds__(FLAT_THREADS) gather_rows(const NgramArgs args) {
    take_turn();
    const int width = args.shape.width;
    const size_t lookup = flat_index() / (width / 8), col = flat_index() % (width / 8) * 8;
    if (lookup >= (size_t)lookups_of(args))
        return;
    const int32_t id = args.ids[1 + lookup];
    const bool floats = args.table.type == DTYPE_F32;
    const size_t bytes = width * (floats ? sizeof(float) : sizeof(uint16_t));
    Eight x = {};
    if (id != NGRAM_NONE) {
        const char *row =
            args.table.data +
            (args.is_fetched ? lookup * bytes : ngram_row_offset(&args.table, id, bytes));
        x = floats ? load_eight((const float *)row + col)
                   : load_eight(args.table.type, (const uint16_t *)row + col);
    }
    store_eight(args.type, args.embedded + lookup * width + col, x);
}

void launch_ngram_gather(Queue *queue, const NgramArgs *args) {
    launch(queue, gather_rows, flat_grid((size_t)lookups_of(*args) * args->shape.width / 8), *args);
}

// A block has one stream of a row.
static __global__ void __launch_bounds__(ROW_THREADS) weigh_values(const NgramArgs args) {
    enum { KEY, QUERY, VALUE, PRODUCT, SUMS };
    take_turn();
    const int hidden = args.hidden, own = blockIdx.x / args.stream_count;
    const int stream = blockIdx.x % args.stream_count;
    const Row row = args.rows[own];
    if (row.block < 0)
        return;
    float sums[SUMS] = {};
    for (int col = 8 * threadIdx.x; col < hidden; col += 8 * row_threads(hidden)) {
        const size_t at = (size_t)blockIdx.x * hidden + col, place = (size_t)stream * hidden + col;
        const Eight key = load_eight(args.type, args.keys + at),
                    query = load_eight(args.streams + at);
        const Eight value = load_eight(args.type, args.values + (size_t)own * hidden + col);
        add_products(sums[KEY], key, key);
        add_products(sums[QUERY], query, query);
        add_products(sums[VALUE], value, value);
        add_products(sums[PRODUCT], times(key, load_eight(args.key_norm.weight + place)),
                     times(query, load_eight(args.query_norm.weight + place)));
    }
    sum_block(sums, hidden);
    if (threadIdx.x > 0)
        return;
    const float product = sums[PRODUCT] * norm_scale(sums[KEY], hidden, args.key_norm.epsilon) *
                          norm_scale(sums[QUERY], hidden, args.query_norm.epsilon);
    const float gate = logistic(ngram_gate_logit(product / sqrtf((float)hidden)));
    args.gates[blockIdx.x] = gate;
    trace_at(args, row.slot, row.position).scales[stream] =
        gate * norm_scale(gate * gate * sums[VALUE], hidden, args.convolution_norm.epsilon);
}

static __global__ void __launch_bounds__(FLAT_THREADS) add_values(const NgramArgs args) {
    take_turn();
    const int hidden = args.hidden, taps = args.shape.taps;
    const int index = (int)(flat_index() / (hidden / 8)),
              col = (int)(flat_index() % (hidden / 8)) * 8;
    const int own = index / args.stream_count, stream = index % args.stream_count;
    if (own >= args.count || args.rows[own].block < 0)
        return;
    const Row row = args.rows[own];
    const size_t place = (size_t)stream * hidden + col;
    Eight sums = {}, value = {};
    for (int tap = min(taps - 1, row.position / args.shape.order); tap >= 0; tap--) {
        const int earlier = row_of_tap(args, own, tap);
        const size_t source = earlier >= 0 ? earlier : tap * args.count + own;
        value = load_eight(args.type, args.values + source * hidden + col);
        Eight weights;
#pragma unroll
        for (int i = 0; i < 8; i++)
            weights.at[i] = args.taps[(place + i) * taps + taps - 1 - tap];
        add_scaled(sums, times(value, weights),
                   trace_at(args, row.slot, row.position - tap * args.shape.order).scales[stream]);
    }
    sums = times(sums, load_eight(args.convolution_norm.weight + place));
    float *at = args.streams + (size_t)index * hidden + col;
    Eight x = load_eight(at);
#pragma unroll
    for (int i = 0; i < 8; i++) // `value` is by now the token's own
        x.at[i] += fmaf(value.at[i], args.gates[index], silu(sums.at[i]));
    store_eight(at, x);
}

void launch_ngram_add(Queue *queue, const NgramArgs *args) {
    const int streams = args->count * args->stream_count;
    launch(queue, weigh_values, row_grid(streams, args->hidden, 4), *args);
    launch(queue, add_values, flat_grid((size_t)streams * args->hidden / 8), *args);
}
