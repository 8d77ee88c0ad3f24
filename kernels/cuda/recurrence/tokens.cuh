// The work on one token, before and after the matrices. Decoding and prefill share it, and so give
// the same bits.
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/recurrence/kernels.h"

constexpr int STRIP = 4 * WARP; // channels that a warp convolves
constexpr int PACE_PLACES = sizeof(Pace) / sizeof(uint16_t);

// A grid of resident blocks that stride over `count` items. It is large enough for the hardware to
// even out their ends, and small enough that a graph's unneeded blocks cost little.
static inline int striding_blocks(const Queue *queue, int count) {
    return MIN(count, 16 * queue->processors);
}

DEVICE const Span *all_spans(const RecurArgs &args) {
    return (const Span *)(args.counts + 1);
}

DEVICE char *record_at(const RecurArgs &args, int record) {
    return (char *)args.op.states + record * args.layout.record_bytes;
}

DEVICE uint16_t *pending_at(const RecurArgs &args, int record, int slot) {
    return (uint16_t *)(record_at(args, record) + args.layout.pending_offset) +
           slot * args.layout.pending_width;
}

DEVICE uint16_t *history_at(const RecurArgs &args, int record, int position) {
    return (uint16_t *)(record_at(args, record) + args.layout.history_offset) +
           (position & (MAX_TAPS - 1)) * args.layout.width;
}

DEVICE uint16_t *token_at(const RecurArgs &args, int row) {
    return args.tokens + (size_t)row * args.layout.width;
}

DEVICE const uint16_t *input_at(const RecurArgs &args, int row) {
    return (const uint16_t *)args.op.input + (size_t)row * args.op.width;
}

DEVICE uint16_t *output_at(const RecurArgs &args, int row, int head) {
    const Recurrence &shape = args.shape;
    return (uint16_t *)args.op.output +
           ((size_t)row * shape.groups * shape.heads + head) * shape.value_size;
}

DEVICE int column_of(Columns columns, int group, int channel) {
    return columns.first + group * columns.stride + channel;
}

DEVICE int group_channels(const Recurrence &shape, int signal) {
    return signal == SIGNAL_VALUE ? shape.heads * shape.value_size : shape.key_size;
}

// Parameters may be aligned to a float alone, but seldom are.
template <int COUNT>
DEVICE void load_floats(float (&out)[COUNT], const float *from) {
    if ((uintptr_t)from % sizeof(float4) != 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            out[i] = from[i];
        return;
    }
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
        const float4 four = *(const float4 *)(from + i);
        out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
    }
}

// An overflow would give a scale of 0, and so a row of zeros that looks healthy.
DEVICE float inverse_root(float squares) {
    return squares == INFINITY ? NAN : fast_inverse_root(squares);
}

// ---- The convolutions

// A lane's four channels of a strip.
struct Channels {
    int signal;
    bool present; // else the strip has ended, and the lane has zeros
    int index;    // among this rank's channels of the signal
    int column;   // in the input
    int place;    // in a token
};

// `first` and `end` count within the group.
DEVICE Channels find_channels(const RecurArgs &args, int signal, int group, int first, int end) {
    const Columns *all = args.op.signals;
    const Columns columns = signal == SIGNAL_QUERY ? all[SIGNAL_QUERY]
                            : signal == SIGNAL_KEY ? all[SIGNAL_KEY]
                                                   : all[SIGNAL_VALUE];
    const int channel = first + threadIdx.x % WARP * 4;
    const int index = group * group_channels(args.shape, signal) + channel;
    return {signal, channel < end, index, column_of(columns, group, channel),
            of_part(args.layout.signals, signal) + index};
}

// A shorter convolution has zeros for its oldest taps.
struct Filter {
    float taps[4 * MAX_TAPS], biases[4];
};

DEVICE Filter load_filter(const RecurArgs &args, const Channels &at) {
    const Convolution convolution = of_part(args.op.convolutions, at.signal);
    const int count = args.shape.taps, missing = MAX_TAPS - count;
    const float *taps = convolution.taps + at.index * count;
    Filter filter = {};
    if (!at.present)
        return filter;
    if (convolution.bias)
        load_floats(filter.biases, convolution.bias + at.index);
    if (missing == 0) {
        load_floats(filter.taps, taps);
        return filter;
    }
#pragma unroll
    for (int i = 0; i < 4 * MAX_TAPS; i++)
        if (i % MAX_TAPS >= missing)
            filter.taps[i] = taps[i / MAX_TAPS * count + i % MAX_TAPS - missing];
    return filter;
}

// The input at a span's token number `offset`, which may be a little before the span.
DEVICE uint2 load_input(const RecurArgs &args, const Span &span, int offset, const Channels &at) {
    if (!at.present || (offset < 0 && span.state_from == STATE_EMPTY))
        return {0, 0};
    if (offset < 0)
        return *(const uint2 *)(history_at(args, span.state_from, span.first_position + offset) +
                                at.place);
    return *(const uint2 *)(input_at(args, span.first_row + offset) + at.column);
}

struct Four {
    float at[4];
};

DEVICE Four widen_four(DType type, uint2 bits) {
    return {{widen(type, (uint16_t)bits.x), widen(type, (uint16_t)(bits.x >> 16)),
             widen(type, (uint16_t)bits.y), widen(type, (uint16_t)(bits.y >> 16))}};
}

// `inputs` has MAX_TAPS tokens, the oldest first. A delta net's key is one strip.
DEVICE uint2 convolve(const Recurrence &shape, int signal, const Filter &filter,
                      const Four *inputs) {
    float out[4];
#pragma unroll
    for (int c = 0; c < 4; c++) {
        float sum = filter.biases[c];
#pragma unroll
        for (int tap = 0; tap < MAX_TAPS; tap++)
            sum = fmaf(inputs[tap].at[c], filter.taps[c * MAX_TAPS + tap], sum);
        out[c] = silu(sum);
    }
    if (shape.kind != RECURRENCE_MAMBA2 && signal != SIGNAL_VALUE) {
        const float own =
            fmaf(out[0], out[0], out[1] * out[1]) + fmaf(out[2], out[2], out[3] * out[3]);
        const float squares = sum_lanes(own, WARP) + RECURRENCE_LENGTH_EPSILON;
        const float scale =
            inverse_root(signal == SIGNAL_QUERY ? squares * shape.key_size : squares);
#pragma unroll
        for (float &x : out)
            x *= scale;
    }
    return {pack(DTYPE_BF16, out[0], out[1]), pack(DTYPE_BF16, out[2], out[3])};
}

// ---- The paces

struct HeadRates {
    float rate, step_bias;
};

DEVICE HeadRates load_rates(const RecurArgs &args, int head) {
    return {args.op.rates[head], args.op.step_biases[head]};
}

// As a Pace. A decay below 2^-64 might as well be 0, and would cost a chunk's sums of logarithms
// their precision.
DEVICE float4 pace_of(const RecurArgs &args, HeadRates rates, int row, int group, int member) {
    const uint16_t *input = input_at(args, row);
    const Columns *signals = args.op.signals;
    const bool is_delta = args.shape.kind != RECURRENCE_MAMBA2;
    const uint16_t step = input[column_of(signals[SIGNAL_STEP], group, member)];
    const uint16_t strength =
        is_delta ? input[column_of(signals[SIGNAL_STRENGTH], group, member)] : 0;
    const float x = widen(args.type, step) + rates.step_bias;
    const float t = x > 20 ? x : log1pf(fast_exp2(LOG2_E * x));
    const float log_decay = -LOG2_E * fast_exp2(LOG2_E * rates.rate) * t;
    const float sigmoid = __fdividef(1, 1 + fast_exp2(-LOG2_E * widen(args.type, strength)));
    return {log_decay < -64 ? -64 : log_decay, is_delta ? sigmoid : t, 0, 0};
}

// Kimi's, with four channels in each lane of a warp.
struct ChannelRates {
    float rate, step_biases[4];
};

DEVICE ChannelRates load_channel_rates(const RecurArgs &args, int head) {
    const int channel = threadIdx.x % WARP * 4, keys = args.shape.key_size;
    ChannelRates rates = {LOG2_E * fast_exp2(LOG2_E * args.op.rates[head])};
    if (channel < keys)
        load_floats(rates.step_biases, args.op.step_biases + head * keys + channel);
    return rates;
}

// Writes a token's fades, and its pace after them.
DEVICE void store_fades(uint16_t *to, const RecurArgs &args, const ChannelRates &rates, int row,
                        int head) {
    const int channel = threadIdx.x % WARP * 4, keys = args.shape.key_size;
    if (channel >= keys)
        return;
    const uint16_t *input = input_at(args, row);
    const Columns *signals = args.op.signals;
    const float strength = widen(args.type, input[column_of(signals[SIGNAL_STRENGTH], head, 0)]);
    Four logs = widen_four(
        args.type, *(const uint2 *)(input + column_of(signals[SIGNAL_STEP], head, channel)));
#pragma unroll
    for (int i = 0; i < 4; i++)
        logs.at[i] = __fdividef(LOG2_E * args.shape.least_log_decay,
                                1 + fast_exp2(-rates.rate * (logs.at[i] + rates.step_biases[i])));
    *(uint2 *)(to + channel) = {pack(DTYPE_F16, logs.at[0], logs.at[1]),
                                pack(DTYPE_F16, logs.at[2], logs.at[3])};
    if (channel == 0)
        *(float4 *)(to + keys) = {0, __fdividef(1, 1 + fast_exp2(-LOG2_E * strength)), 0, 0};
}

// ---- The gate and the norm. HEAD_LANES lanes have a head, and those past its end have zeros.

DEVICE Eight load_norm_weights(const RecurArgs &args, int head, int value) {
    const bool shared = args.shape.kind != RECURRENCE_MAMBA2;
    Eight weights;
    load_floats(weights.at,
                args.op.norm.weight + (shared ? 0 : head * args.shape.value_size) + value);
    return weights;
}

DEVICE const uint16_t *gates_at(const RecurArgs &args, int row, int head) {
    const Recurrence &shape = args.shape;
    return input_at(args, row) + column_of(args.op.signals[SIGNAL_GATE], head / shape.heads,
                                           head % shape.heads * shape.value_size);
}

// Apart from their load, so that it can be under way for long.
DEVICE Eight widen_eight(DType type, uint4 bits) {
    const Four low = widen_four(type, {bits.x, bits.y}), high = widen_four(type, {bits.z, bits.w});
    return {{low.at[0], low.at[1], low.at[2], low.at[3], high.at[0], high.at[1], high.at[2],
             high.at[3]}};
}

// Gates y, and returns what the head adds to its norm's sum of squares.
DEVICE float apply_gates(const Recurrence &shape, Eight &y, const Eight &gates) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float gate = gates.at[i];
        const float gated =
            y.at[i] * __fdividef(shape.sigmoid_gate ? 1 : gate, 1 + fast_exp2(-LOG2_E * gate));
        const float counted = shape.kind == RECURRENCE_MAMBA2 ? gated : y.at[i];
        squares = fmaf(counted, counted, squares);
        y.at[i] = gated;
    }
    return sum_lanes(squares, HEAD_LANES(shape));
}

// `squares` is the sum, from the first head to the last, of what apply_gates gave.
DEVICE void store_normalized(const RecurArgs &args, uint16_t *to, Eight y, const Eight &weights,
                             float squares) {
    const int count = NORM_HEADS(args.shape) * args.shape.value_size;
    const float scale = inverse_root(__fdividef(squares, count) + args.op.norm.epsilon);
#pragma unroll
    for (int i = 0; i < 8; i++)
        y.at[i] = y.at[i] * scale * weights.at[i];
    store_eight(args.type, to, y);
}
