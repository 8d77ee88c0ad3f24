// Decoding: one token of one head in a block, from the convolutions to the norm. Its time is that
// of reading the matrix once.
//
// The record and the parameters are on their way before the kernel waits for its input. The heads
// of a group each convolve its query and key, so no block waits for another. Only Mamba2's norm
// joins them, through a cluster.
#include "kernels/cuda/recurrence/chunk.cuh"

namespace {

constexpr int MAX_THREADS = MAX_VALUE_SIZE / 16 * WARP;

struct Job : RecurArgs {
    bool finishes;
};

// Then come the chunk's tokens, and the matrix.
struct Shared {
    Mix mix;
    uint16_t y[MAX_VALUE_SIZE];
    float squares[4];
};

// The block's work.
struct Item {
    Span span;
    int head, group, member;
    int slot; // of the token in its chunk
    Slice slice;
    char *tokens;
    int row_bytes;
};

} // namespace

DEVICE bool moves(const Span &span) {
    return span.state_from != span.state_to;
}

template <int KEYS>
DEVICE void copy_record(const Job &job, const Item &item, float4 *matrix) {
    Span past = item.span;
    past.length = 0;
    for (int slot = threadIdx.x / 8; slot < CHUNK_TOKENS; slot += job.shape.value_size / 4)
        if (slot != item.slot)
            copy_token<KEYS>(shared_address(item.tokens + slot * item.row_bytes), job, item.slice,
                             past, slot - item.slot);
    commit_copies();
    const bool is_empty = past.state_from == STATE_EMPTY;
    const float4 *from = state_at<KEYS>(job, is_empty ? past.state_to : past.state_from, item.head,
                                        threadIdx.x / WARP * 16);
    const uint32_t to = shared_address(matrix);
#pragma unroll
    for (int i = 0; i < KEYS / 8; i++)
        copy_async(to + i * WARP * sizeof *from, from + i * WARP, !is_empty);
    commit_copies();
}

// `to` is the strip's place in the token in shared memory.
DEVICE void convolve_strip(const Job &job, const Item &item, const Channels &at, uint16_t *to) {
    const Span &span = item.span;
    const Filter filter = load_filter(job, at);
    uint2 bits[MAX_TAPS];
#pragma unroll
    for (int i = 0; i < MAX_TAPS - 1; i++)
        bits[i] = load_input(job, span, i - (MAX_TAPS - 1), at);
    wait_for_inputs();
    bits[MAX_TAPS - 1] = load_input(job, span, 0, at);

    Four inputs[MAX_TAPS];
#pragma unroll
    for (int i = 0; i < MAX_TAPS; i++)
        inputs[i] = widen_four(job.type, bits[i]);
    const uint2 out = convolve(job.shape, at.signal, filter, inputs);
    if (at.present)
        ((uint2 *)to)[threadIdx.x % WARP] = out;

    const bool keeps = at.present && (at.signal == SIGNAL_VALUE || item.member == 0);
#pragma unroll
    for (int age = 0; age < MAX_TAPS - 1; age++)
        if (keeps && (age == 0 || moves(span)))
            *(uint2 *)(history_at(job, span.state_to, span.first_position - age) + at.place) =
                bits[MAX_TAPS - 1 - age];
}

// The warps share out the strips of the query and the key, the values, and the pace.
template <RecurrenceKind KIND, int KEYS>
DEVICE void make_token(const Job &job, const Item &item) {
    constexpr int STRIPS = CEIL_DIV(KEYS, STRIP);
    const int values = job.shape.value_size;
    uint16_t *token = (uint16_t *)(item.tokens + item.slot * item.row_bytes);
#pragma unroll 1
    for (int task = uniform(threadIdx.x / WARP); task <= 2 * STRIPS + 1; task += values / 16) {
        if (task == 2 * STRIPS + 1 && KIND == RECURRENCE_KIMI) {
            const ChannelRates rates = load_channel_rates(job, item.head);
            wait_for_inputs();
            store_fades(token + 2 * KEYS + values, job, rates, item.span.first_row, item.head);
            continue;
        }
        if (task == 2 * STRIPS + 1) {
            const HeadRates rates = load_rates(job, item.head);
            wait_for_inputs();
            if (threadIdx.x % WARP == 0)
                *(float4 *)(token + 2 * KEYS + values) =
                    pace_of(job, rates, item.span.first_row, item.group, item.member);
            continue;
        }
        const int signal = task / STRIPS, within = task % STRIPS * STRIP;
        const int first = signal == SIGNAL_VALUE ? item.member * values : within;
        const int end = signal == SIGNAL_VALUE ? first + values : KEYS;
        convolve_strip(job, item, find_channels(job, signal, item.group, first, end),
                       token + signal * KEYS + within);
    }
}

// The new token joins those that are pending. A record that moves takes them all along.
template <int KEYS>
DEVICE void keep_tokens(const Job &job, const Item &item) {
    const Slice &slice = item.slice;
    const int first = moves(item.span) ? 0 : item.slot;
    const int first_place = item.member == 0 ? KEYS : 2 * KEYS, end = 2 * KEYS + slice.columns;
    // The last warps begin, since the first makes the mix.
    const int warps = slice.columns / 16, own = warps - 1 - threadIdx.x / WARP;
    for (int slot = first + own; slot <= item.slot; slot += warps) {
        const uint16_t *from = (const uint16_t *)(item.tokens + slot * item.row_bytes);
        uint16_t *to = pending_at(job, item.span.state_to, slot);
        for (int i = first_place + threadIdx.x % WARP * 8; i <= end + slice.fades; i += WARP * 8) {
            const int place = i < 2 * KEYS ? slice.key + i - KEYS
                              : i < end    ? slice.values + i - 2 * KEYS
                                           : slice.pace + i - end;
            *(uint4 *)(to + place) = *(const uint4 *)(from + i);
        }
    }
}

DEVICE void store_row(uint16_t *to, const Operand &y, int slot) {
    if (square_row(0) != slot % 8)
        return;
    *(uint32_t *)(to + square_col(0, 0)) = slot < 8 ? y.at[0] : y.at[1];
    *(uint32_t *)(to + square_col(1, 0)) = slot < 8 ? y.at[2] : y.at[3];
}

DEVICE bool has_values(const Job &job) {
    return job.finishes && (int)threadIdx.x * 8 < job.shape.value_size;
}

DEVICE void finish_head(const Job &job, const Item &item, Shared &shared, const Eight &gates,
                        const Eight &weights) {
    const int heads = NORM_HEADS(job.shape);
    __syncthreads();
    Eight y = {};
    if (has_values(job))
        y = load_eight(DTYPE_BF16, shared.y + threadIdx.x * 8);
    float squares = apply_gates(job.shape, y, gates);
    if (heads > 1) {
        if (threadIdx.x == 0)
            shared.squares[0] = squares;
        sync_cluster();
        squares = 0;
#pragma unroll
        for (int rank = 0; rank < MAX_CLUSTER; rank++)
            squares += has_values(job) && rank < heads ? *in_block(shared.squares, rank) : 0;
    }
    if (has_values(job))
        store_normalized(job, output_at(job, item.span.first_row, item.head) + threadIdx.x * 8, y,
                         weights, squares);
    if (heads > 1) // no block may end while another reads it
        sync_cluster();
}

template <RecurrenceKind KIND, int KEYS>
DEVICE void update_head(const Job &job, const Item &item, Shared &shared) {
    const Span &span = item.span;
    const int column = uniform(threadIdx.x / WARP) * 16;
    const bool is_whole = item.slot == CHUNK_TOKENS - 1;
    float4 *matrix = (float4 *)(item.tokens + CHUNK_TOKENS * item.row_bytes) + column * (KEYS / 4) +
                     threadIdx.x % WARP;
    copy_record<KEYS>(job, item, matrix);
    const float skip = KIND == RECURRENCE_MAMBA2 ? job.op.skips[item.head] : 0;
    const Eight weights =
        has_values(job) ? load_norm_weights(job, item.head, threadIdx.x * 8) : Eight{};
    make_token<KIND, KEYS>(job, item);
    wait_for_inputs();
    uint4 gates = {0, 0, 0, 0};
    if (has_values(job))
        gates = ((const uint4 *)gates_at(job, span.first_row, item.head))[threadIdx.x];
    wait_for_copies<1>();
    __syncthreads();

    if (KIND == RECURRENCE_KIMI && !is_whole) { // its mix changes the tokens
        keep_tokens<KEYS>(job, item);
        __syncthreads();
    }
    if (column == 0)
        make_mix<KIND, KEYS>(shared.mix, item.tokens, item.row_bytes, skip);
    if (KIND != RECURRENCE_KIMI && !is_whole)
        keep_tokens<KEYS>(job, item);
    wait_for_copies<0>();
    State<KEYS> state;
    load_state(state, matrix);
    __syncthreads();

    const Rows rows = {shared_address(item.tokens), item.row_bytes};
    const Operand y = is_whole ? run_chunk<KIND, true>(state, shared.mix, rows, column)
                               : run_chunk<KIND, false>(state, shared.mix, rows, column);
    store_row((job.finishes ? shared.y : output_at(job, span.first_row, item.head)) + column, y,
              item.slot);
    if (is_whole || moves(span))
        store_state(state_at<KEYS>(job, span.state_to, item.head, column), state);
    if (job.finishes)
        finish_head(job, item, shared, widen_eight(job.type, gates), weights);
    else
        __syncthreads();
}

template <RecurrenceKind KIND, int KEYS>
static __global__ void __launch_bounds__(MAX_THREADS, KEYS <= 128 ? 2 : 1)
    update_heads(const Job job) {
    let_next_start();
    Shared &shared = *(Shared *)shared_memory();
    const Recurrence &shape = job.shape;
    const int heads = shape.groups * shape.heads, count = job.counts->lone * heads;
    for (int index = blockIdx.x; index < count; index += gridDim.x) {
        const Span span = all_spans(job)[index / heads];
        const int head = index % heads;
        const Item item = {span,
                           head,
                           head / shape.heads,
                           head % shape.heads,
                           span.first_position % CHUNK_TOKENS,
                           find_slice(job, head, 0, shape.value_size, FADES(KIND, KEYS)),
                           (char *)(&shared + 1),
                           SLICE_ROW_BYTES(KIND, KEYS, shape.value_size)};
        update_head<KIND, KEYS>(job, item, shared);
    }
    wait_for_inputs(); // with no work too, or the next kernel would not wait for the one before
}

size_t update_shared_bytes(const Recurrence *shape) {
    return sizeof(Shared) +
           CHUNK_TOKENS * SLICE_ROW_BYTES(shape->kind, shape->key_size, shape->value_size) +
           sizeof(float) * shape->key_size * shape->value_size;
}

bool launch_update(Queue *queue, const RecurArgs *args, int spans, bool may_finish) {
    const Recurrence &shape = args->shape;
    const auto kernel = KERNEL_FOR(update_heads, shape);
    const int count = spans * shape.groups * shape.heads, team = NORM_HEADS(shape);
    // A cluster waits for its slowest block. That beats another kernel only while there are few.
    const bool joins = team <= MAX_CLUSTER && count <= 4 * queue->processors &&
                       queue_has_clusters(queue, (const void *)kernel);
    const bool finishes = may_finish && (team == 1 || joins);
    const Grid grid = {striding_blocks(queue, count), shape.value_size / 16 * WARP,
                       update_shared_bytes(&shape), finishes ? team : 1};
    launch(queue, kernel, grid, Job{*args, finishes});
    return finishes;
}
