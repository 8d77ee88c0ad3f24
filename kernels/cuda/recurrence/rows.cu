// The kernels around the scan. Each is one pass over its rows, and is bound by memory.
#include "kernels/cuda/recurrence/tokens.cuh"

constexpr int WARPS = FLAT_THREADS / WARP;

// ---- Making tokens. A warp takes a run through one strip of a group's channels, or its paces.

constexpr int TOKENS_AT_ONCE = 8; // whose loads are under way together

#define STRIPS_OF(channels) CEIL_DIV(channels, STRIP)
#define GROUP_TASKS(shape)                                                                         \
    (2 * STRIPS_OF((shape).key_size) + STRIPS_OF((shape).heads * (shape).value_size) + 1)

DEVICE void convolve_run(const RecurArgs &args, const Span &span, int first, int end,
                         const Channels &at) {
    constexpr int PAST = MAX_TAPS - 1;
    const Filter filter = load_filter(args, at);
    Four inputs[MAX_TAPS];
    uint2 bits[PAST + TOKENS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < PAST; i++)
        bits[i] = load_input(args, span, first - PAST + i, at);
    const uint16_t *from = input_at(args, span.first_row + first) + at.column;
    uint16_t *to = token_at(args, span.first_row + first) + at.place;
#pragma unroll 1
    for (int left = end - first; left > 0; left -= TOKENS_AT_ONCE) {
#pragma unroll
        for (int i = 0; i < TOKENS_AT_ONCE; i++, from += args.op.width)
            bits[PAST + i] = at.present && i < left ? *(const uint2 *)from : uint2{0, 0};
#pragma unroll
        for (int i = 0; i < PAST + TOKENS_AT_ONCE; i++) {
#pragma unroll
            for (int tap = 0; tap < PAST; tap++)
                inputs[tap] = i > 0 ? inputs[tap + 1] : Four{};
            inputs[PAST] = widen_four(args.type, bits[i]);
            if (i < PAST)
                continue;
            const uint2 out = convolve(args.shape, at.signal, filter, inputs);
            if (at.present && i - PAST < left)
                *(uint2 *)to = out;
            to += args.layout.width;
        }
#pragma unroll
        for (int i = 0; i < PAST; i++)
            bits[i] = bits[TOKENS_AT_ONCE + i];
    }
}

DEVICE void pace_run(const RecurArgs &args, const Span &span, int first, int end, int group) {
    const int heads = args.shape.heads;
    for (int i = threadIdx.x % WARP; i < (end - first) * heads; i += WARP) {
        const int row = span.first_row + first + i / heads, head = group * heads + i % heads;
        ((float4 *)(token_at(args, row) + args.layout.paces))[head] =
            pace_of(args, load_rates(args, head), row, group, i % heads);
    }
}

DEVICE void fade_run(const RecurArgs &args, const Span &span, int first, int end, int head) {
    const ChannelRates rates = load_channel_rates(args, head);
    const int place = args.layout.paces + head * (args.shape.key_size + PACE_PLACES);
    for (int row = span.first_row + first; row < span.first_row + end; row++)
        store_fades(token_at(args, row) + place, args, rates, row, head);
}

static __global__ void __launch_bounds__(FLAT_THREADS, 3) convolve_runs(const RecurArgs args) {
    take_turn();
    const Recurrence &shape = args.shape;
    const SpanCounts counts = *args.counts;
    const SpanRun *runs = (const SpanRun *)(all_spans(args) + counts.lone + counts.longer);
    const int tasks = GROUP_TASKS(shape), key_strips = STRIPS_OF(shape.key_size);
    for (int index = blockIdx.x * WARPS + uniform(threadIdx.x / WARP);
         index < counts.runs * shape.groups * tasks; index += gridDim.x * WARPS) {
        const int task = index % tasks, group = index / tasks % shape.groups;
        const SpanRun run = runs[index / tasks / shape.groups];
        const Span span = all_spans(args)[run.span];
        const int end = min(run.offset + RUN_TOKENS, span.length);
        const int signal = min(task / key_strips, (int)SIGNAL_VALUE);
        if (task == tasks - 1 && shape.kind == RECURRENCE_KIMI)
            fade_run(args, span, run.offset, end, group);
        else if (task == tasks - 1)
            pace_run(args, span, run.offset, end, group);
        else
            convolve_run(args, span, run.offset, end,
                         find_channels(args, signal, group, (task - signal * key_strips) * STRIP,
                                       group_channels(shape, signal)));
    }
}

void launch_convolve(Queue *queue, const RecurArgs *args, int runs) {
    const int warps = runs * args->shape.groups * GROUP_TASKS(args->shape);
    launch(queue, convolve_runs, {striding_blocks(queue, CEIL_DIV(warps, WARPS)), FLAT_THREADS},
           *args);
}

// ---- Keeping a span's last tokens and inputs, with a block for each. All heads of a group read
// the old ones, so this waits until the scan is over.

constexpr int KEPT_ROWS = PENDING_TOKENS + MAX_TAPS - 1;

// Zeros, if `from` is NULL.
DEVICE void copy_places(uint16_t *to, const uint16_t *from, int count) {
    for (int i = threadIdx.x; to != from && i < count / 8; i += FLAT_THREADS)
        ((uint4 *)to)[i] = from ? ((const uint4 *)from)[i] : uint4{0, 0, 0, 0};
}

DEVICE void keep_pending(const RecurArgs &args, const Span &span, int slot) {
    const int pending = (span.first_position + span.length) % CHUNK_TOKENS;
    const int offset = span.length - pending + slot;
    if (slot >= pending)
        return;
    const uint16_t *from = offset >= 0 ? token_at(args, span.first_row + offset)
                           : span.state_from != STATE_EMPTY
                               ? pending_at(args, span.state_from, slot)
                               : nullptr;
    copy_places(pending_at(args, span.state_to, slot), from, args.layout.pending_width);
}

DEVICE void keep_history(const RecurArgs &args, const Span &span, int age) {
    const int offset = span.length - age, position = span.first_position + offset;
    uint16_t *to = history_at(args, span.state_to, position);
    if (offset < 0) {
        const bool is_empty = span.state_from == STATE_EMPTY;
        copy_places(to, is_empty ? nullptr : history_at(args, span.state_from, position),
                    args.layout.width);
        return;
    }
    const uint16_t *input = input_at(args, span.first_row + offset);
#pragma unroll
    for (int signal = 0; signal < CONVOLVED_SIGNALS; signal++) {
        const int channels = group_channels(args.shape, signal);
        for (int i = threadIdx.x * 8; i < args.shape.groups * channels; i += FLAT_THREADS * 8)
            *(uint4 *)(to + args.layout.signals[signal] + i) =
                *(const uint4 *)(input +
                                 column_of(args.op.signals[signal], i / channels, i % channels));
    }
}

static __global__ void __launch_bounds__(FLAT_THREADS, 4) keep_rows(const RecurArgs args) {
    take_turn();
    const SpanCounts counts = *args.counts;
    for (int index = blockIdx.x; index < counts.longer * KEPT_ROWS; index += gridDim.x) {
        Span span = all_spans(args)[counts.lone + index / KEPT_ROWS];
        span.length -= span.drafts;
        const int row = index % KEPT_ROWS;
        if (row < PENDING_TOKENS)
            keep_pending(args, span, row);
        else
            keep_history(args, span, row - PENDING_TOKENS + 1);
    }
}

void launch_keep(Queue *queue, const RecurArgs *args, int spans) {
    launch(queue, keep_rows, {striding_blocks(queue, spans * KEPT_ROWS), FLAT_THREADS}, *args);
}

// ---- The gate and the norm. A block has the heads of a whole number of norms.

static_assert(MAX_NORM_LANES == FLAT_THREADS);

#define BLOCK_HEADS(shape)                                                                         \
    (FLAT_THREADS / HEAD_LANES(shape) / NORM_HEADS(shape) * NORM_HEADS(shape))

static __global__ void __launch_bounds__(FLAT_THREADS) finish_heads(const RecurArgs args) {
    const Recurrence &shape = args.shape;
    const int own = threadIdx.x / HEAD_LANES(shape), value = threadIdx.x % HEAD_LANES(shape) * 8;
    const int heads = shape.groups * shape.heads, index = blockIdx.x * BLOCK_HEADS(shape) + own;
    const int row = index / heads, head = index % heads;
    const bool present = own < BLOCK_HEADS(shape) && row < args.rows && value < shape.value_size;
    const Eight weights = present ? load_norm_weights(args, head, value) : Eight{};
    hand_on_turn();

    uint16_t *place = output_at(args, row, head) + value;
    Eight y = {}, gates = {};
    if (present) {
        y = load_eight(DTYPE_BF16, place);
        gates = load_eight(args.type, gates_at(args, row, head) + value);
    }
    float *head_squares = (float *)shared_memory();
    const float own_squares = apply_gates(shape, y, gates);
    if (value == 0)
        head_squares[own] = own_squares;
    __syncthreads();
    if (!present)
        return;
    float squares = 0;
    for (int i = 0; i < NORM_HEADS(shape); i++)
        squares += head_squares[own - own % NORM_HEADS(shape) + i];
    store_normalized(args, place, y, weights, squares);
}

void launch_finish(Queue *queue, const RecurArgs *args) {
    const Recurrence &shape = args->shape;
    const Grid grid = {CEIL_DIV(args->rows * shape.groups * shape.heads, BLOCK_HEADS(shape)),
                       FLAT_THREADS, FLAT_THREADS / 8 * sizeof(float)};
    launch(queue, finish_heads, grid, *args);
}
