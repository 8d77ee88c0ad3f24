// One chunk of tokens on the tensor cores. A warp holds 16 columns of a head's matrix S in its
// sums. Let g[t] be the product of the decays up to token t, and D[t][s] = g[t] / g[s] for s <= t.
// With the tokens as the rows of Q, K and V, and their weights in the diagonal matrix W:
//
//   Mamba2     U = W V
//   delta net  U = (1 + L)^-1 W (V - g K S), where L = W (D * K K^T) below the diagonal
//   both       Y = g Q S + (D * Q K^T) U
//              S = g[last] S + K^T (D[last] U)
//
// Kimi's g is a vector over the key's channels, and D no matrix. So the tokens take g in first:
// with Q' = Q g, K' = K g and K" = K / g, L is W K' K"^T, the scores are Q' K"^T, and
// S = g[last] (S + K"^T U). A power of two moves from K" to Q' and K', to keep all three in range.
//
// A token's row of Y depends on no later token, so those that have yet to come are zeros.
#pragma once

#include "kernels/cuda/recurrence/tokens.cuh"

// ---- Squares of 16 x 16 across a warp

struct Operand { // bfloat16, as mma's first operand
    uint32_t at[4];
};

struct Square { // its sums, for the left and the right half
    float at[2][4];
};

DEVICE int square_row(int i) {
    return threadIdx.x % WARP / 4 + i / 2 * 8;
}

DEVICE int square_col(int half, int i) {
    return half * 8 + threadIdx.x % 4 * 2 + i % 2;
}

// sums += a b^T
DEVICE void add_product(Square &sums, const Operand &a, const Operand &b) {
    mma<DTYPE_BF16>(sums.at[0], a.at, b.at[0], b.at[2]);
    mma<DTYPE_BF16>(sums.at[1], a.at, b.at[1], b.at[3]);
}

DEVICE Operand narrowed(const Square &square) {
    Operand out;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float *pair = &square.at[i / 2][i % 2 * 2];
        out.at[i] = pack(DTYPE_BF16, pair[0], pair[1]);
    }
    return out;
}

DEVICE Square widened(const Operand &operand) {
    Square out;
#pragma unroll
    for (int i = 0; i < 8; i++)
        out.at[i / 4][i % 4] = widen(DTYPE_BF16, (uint16_t)(operand.at[i / 2] >> i % 2 * 16));
    return out;
}

DEVICE Square times_columns(Square square, const float *factors) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const float2 pair = *(const float2 *)(factors + square_col(i / 4, 0));
        square.at[i / 4][i % 4] *= pair.x;
        square.at[i / 4][i % 4 + 1] *= pair.y;
    }
    return square;
}

// Sixteen rows in shared memory, from which a warp loads squares.
struct Rows {
    uint32_t start;
    int row_bytes;
};

// The second operand of a product wants its middle registers the other way round. Loading them so
// spares the moves.
enum Role { FIRST, SECOND };

template <Role ROLE, bool TRANSPOSED = false>
DEVICE Operand load_square(const Rows &rows, int place) {
    const int lane = threadIdx.x % WARP, low = lane / 8 % 2, high = lane / 16;
    const bool down_first = (ROLE == FIRST) != TRANSPOSED;
    const uint32_t from = rows.start + ((down_first ? low : high) * 8 + lane % 8) * rows.row_bytes +
                          (down_first ? high : low) * 16 + place * 2;
    uint32_t out[4];
    if (TRANSPOSED)
        load_matrices_transposed(out, from);
    else
        load_matrices(out, from);
    return {{out[0], out[ROLE == FIRST ? 1 : 2], out[ROLE == FIRST ? 2 : 1], out[3]}};
}

// ---- Tokens in shared memory: the query, the key, the block's values, any fades and the pace.
// That makes a row an odd number of vectors, which spreads a square over all banks.

#define SLICE_ROW_BYTES(kind, keys, columns)                                                       \
    (2 * (2 * (keys) + (columns) + FADES(kind, keys)) + (int)sizeof(Pace))

// Where a block's share of a head is in a token.
struct Slice {
    int query, key, values, pace;
    int columns, fades; // how many there are; `pace` is where the fades begin
};

DEVICE Slice find_slice(const RecurArgs &args, int head, int first_column, int columns, int fades) {
    const int *starts = args.layout.signals;
    const int group_start = head / args.shape.heads * args.shape.key_size;
    return {starts[SIGNAL_QUERY] + group_start,
            starts[SIGNAL_KEY] + group_start,
            starts[SIGNAL_VALUE] + head * args.shape.value_size + first_column,
            args.layout.paces + head * (fades + PACE_PLACES),
            columns,
            fades};
}

// Eight threads start to copy a token. What is not wanted becomes zeros.
template <int KEYS>
DEVICE void copy_slice(uint32_t to, const uint16_t *token, const Slice &slice, bool wants_query,
                       bool wants_rest) {
    const int own = threadIdx.x % 8 * 8;
#pragma unroll
    for (int i = 0; i < KEYS; i += 64) {
        copy_async(to + 2 * (own + i), token + (slice.query + own) + i, wants_query);
        copy_async(to + 2 * (KEYS + own + i), token + (slice.key + own) + i, wants_rest);
    }
#pragma unroll
    for (int i = 0; i < MAX_VALUE_SIZE; i += 64)
        if (own + i < slice.columns)
            copy_async(to + 2 * (2 * KEYS + own + i), token + (slice.values + own) + i, wants_rest);
    to += 2 * (2 * KEYS + slice.columns);
#pragma unroll
    for (int i = 0; i < KEYS; i += 64)
        if (slice.fades > 0)
            copy_async(to + 2 * (own + i), token + (slice.pace + own) + i, wants_rest);
    if (own == 0)
        copy_async(to + 2 * slice.fades, token + slice.pace + slice.fades, wants_rest);
}

// The same for a span's token number `offset`. One before the span is pending in its record, and
// one past its length is zeros.
template <int KEYS>
DEVICE void copy_token(uint32_t to, const RecurArgs &args, const Slice &slice, const Span &span,
                       int offset) {
    const bool is_new = offset >= 0 && offset < span.length;
    const bool is_pending = offset < 0 && span.state_from != STATE_EMPTY;
    const int slot = (span.first_position + offset) & (CHUNK_TOKENS - 1);
    const uint16_t *token = is_pending ? pending_at(args, span.state_from, slot)
                                       : token_at(args, is_new ? span.first_row + offset : 0);
    copy_slice<KEYS>(to, token, slice, is_new, is_new || is_pending);
}

// ---- What a chunk's tokens do to each other. One warp works it out for all of the head's.

constexpr float FADE_SHIFT = 58; // half of the bits that a chunk can fade by

struct Mix {
    uint4 scores[WARP]; // the operand D * Q K^T; Mamba2's takes in W and the skip
    float gains[CHUNK_TOKENS], carries[CHUNK_TOKENS]; // g and D[last]; Mamba2's carries take in W
    uint16_t solver[CHUNK_TOKENS][CHUNK_TOKENS + 8];  // (1 + L)^-1 W
    float fades[STRIP];                               // Kimi's g[last], for each channel
    // On the way there.
    float logs[CHUNK_TOKENS], weights[CHUNK_TOKENS], lower[CHUNK_TOKENS][CHUNK_TOKENS + 4];
};

template <RecurrenceKind KIND>
DEVICE void add_up_decays(Mix &mix, const char *tokens, int row_bytes) {
    const int t = threadIdx.x % CHUNK_TOKENS;
    const float2 pace = *(const float2 *)(tokens + (t + 1) * row_bytes - sizeof(Pace));
    float log = pace.x;
#pragma unroll
    for (int distance = 1; distance < CHUNK_TOKENS; distance *= 2) {
        const float before = __shfl_sync(ALL_LANES, log, (t - distance) & (CHUNK_TOKENS - 1));
        log += t >= distance ? before : 0;
    }
    const float carry = fast_exp2(__shfl_sync(ALL_LANES, log, CHUNK_TOKENS - 1) - log);
    if (threadIdx.x % WARP < CHUNK_TOKENS) {
        mix.logs[t] = log;
        mix.weights[t] = pace.y;
        mix.gains[t] = fast_exp2(KIND == RECURRENCE_KIMI ? -FADE_SHIFT : log);
        mix.carries[t] = KIND == RECURRENCE_MAMBA2 ? carry * pace.y : carry;
    }
    __syncwarp();
}

// Where Kimi's K" is in a token. For the others it is the key.
template <RecurrenceKind KIND, int KEYS>
DEVICE int written_keys(int row_bytes) {
    return KIND == RECURRENCE_KIMI ? (row_bytes - (int)sizeof(Pace)) / 2 - KEYS : KEYS;
}

DEVICE uint2 scale_four(uint2 bits, const Four &factors) {
    const Four x = widen_four(DTYPE_BF16, bits);
    return {pack(DTYPE_BF16, x.at[0] * factors.at[0], x.at[1] * factors.at[1]),
            pack(DTYPE_BF16, x.at[2] * factors.at[2], x.at[3] * factors.at[3])};
}

// Puts Q' and K' in the place of the query and the key, and K" in that of the fades.
template <int KEYS>
DEVICE void take_in_fades(Mix &mix, char *tokens, int row_bytes) {
    const int channel = threadIdx.x % WARP * 4;
    Four logs = {{FADE_SHIFT, FADE_SHIFT, FADE_SHIFT, FADE_SHIFT}}, gains = {}, losses = {};
#pragma unroll 2
    for (int t = 0; t < CHUNK_TOKENS && channel < KEYS; t++) {
        uint2 *query = (uint2 *)(tokens + t * row_bytes) + channel / 4, *key = query + KEYS / 4;
        uint2 *fades = query + written_keys<RECURRENCE_KIMI, KEYS>(row_bytes) / 4;
        const Four own = widen_four(DTYPE_F16, *fades);
        const uint2 query_bits = *query, key_bits = *key;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            logs.at[i] += own.at[i];
            gains.at[i] = fast_exp2(logs.at[i]);
            losses.at[i] = fast_exp2(-logs.at[i]);
        }
        *query = scale_four(query_bits, gains);
        *key = scale_four(key_bits, gains);
        *fades = scale_four(key_bits, losses);
    }
    *(float4 *)&mix.fades[channel] = {gains.at[0], gains.at[1], gains.at[2], gains.at[3]};
    __syncwarp();
}

// Forward substitution, with a column in each lane. `overlaps` is L below its diagonal.
DEVICE void solve(Mix &mix, const Square &overlaps) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const float *pair = &overlaps.at[i / 4][i % 4];
        *(float2 *)&mix.lower[square_row(i % 4)][square_col(i / 4, 0)] = {pair[0], pair[1]};
    }
    __syncwarp();
    const int own = threadIdx.x % CHUNK_TOKENS;
    const float weight = mix.weights[own];
    float column[CHUNK_TOKENS];
#pragma unroll
    for (int t = 0; t < CHUNK_TOKENS; t++) {
        column[t] = t == own ? weight : 0;
#pragma unroll
        for (int first = 0; first < t; first += 4) {
            const float4 four = *(const float4 *)&mix.lower[t][first];
            const float lower[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (first + i < t)
                    column[t] = fmaf(-lower[i], column[first + i], column[t]);
        }
    }
    if (threadIdx.x % WARP < CHUNK_TOKENS) {
#pragma unroll
        for (int t = 0; t < CHUNK_TOKENS; t++)
            mix.solver[t][own] = narrow(DTYPE_BF16, column[t]);
    }
}

template <RecurrenceKind KIND, int KEYS>
DEVICE void make_mix(Mix &mix, char *tokens, int row_bytes, float skip) {
    if (KIND == RECURRENCE_KIMI)
        take_in_fades<KEYS>(mix, tokens, row_bytes);
    const Rows rows = {shared_address(tokens), row_bytes};
    Square scores = {}, overlaps = {};
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
        const Operand keys = load_square<SECOND>(rows, written_keys<KIND, KEYS>(row_bytes) + key);
        add_product(scores, load_square<FIRST>(rows, key), keys);
        if (KIND != RECURRENCE_MAMBA2)
            add_product(overlaps, load_square<FIRST>(rows, KEYS + key), keys);
    }
    add_up_decays<KIND>(mix, tokens, row_bytes);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int t = square_row(i % 4), s = square_col(i / 4, i % 4);
        const float decay = fast_exp2(mix.logs[t] - mix.logs[s]);
        float score = scores.at[i / 4][i % 4] * decay;
        if (KIND == RECURRENCE_MAMBA2)
            score = fmaf(score, mix.weights[s], s == t ? skip : 0);
        scores.at[i / 4][i % 4] = s <= t ? score : 0;
        overlaps.at[i / 4][i % 4] *= decay * mix.weights[t];
    }
    const Operand out = narrowed(scores);
    mix.scores[threadIdx.x % WARP] = {out.at[0], out.at[1], out.at[2], out.at[3]};
    if (KIND != RECURRENCE_MAMBA2)
        solve(mix, overlaps);
}

// ---- The matrix

// A warp's columns of S, transposed.
template <int KEYS>
struct State {
    Square at[KEYS / 16];
};

// A lane's vectors of that are WARP apart, in a record and in shared memory.
template <int KEYS>
DEVICE float4 *state_at(const RecurArgs &args, int record, int head, int column) {
    const int columns = head * args.shape.value_size + column;
    return (float4 *)record_at(args, record) + columns * (KEYS / 4) + threadIdx.x % WARP;
}

template <int KEYS>
DEVICE void load_state(State<KEYS> &state, const float4 *from) {
#pragma unroll
    for (int i = 0; i < KEYS / 8; i++) {
        const float4 four = from[i * WARP];
        float *to = state.at[i / 2].at[i % 2];
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
}

template <int KEYS>
DEVICE void store_state(float4 *to, const State<KEYS> &state) {
#pragma unroll
    for (int i = 0; i < KEYS / 8; i++) {
        const float *from = state.at[i / 2].at[i % 2];
        to[i * WARP] = {from[0], from[1], from[2], from[3]};
    }
}

// Takes sixteen keys of the state to the chunk's end. `carried` is D[last] U, transposed.
template <RecurrenceKind KIND, int KEYS>
DEVICE void carry(Square &state, const Mix &mix, const Rows &rows, int key, float gain,
                  const Operand &carried) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        state.at[i / 4][i % 4] *= gain;
    add_product(state, carried,
                load_square<SECOND, true>(rows, written_keys<KIND, KEYS>(rows.row_bytes) + key));
    if (KIND == RECURRENCE_KIMI)
        state = times_columns(state, mix.fades + key);
}

// The delta net's U, from V and K S. All three are transposed.
DEVICE Square solve_changes(const Mix &mix, Square values, const Square &recalled) {
    const Square decayed = times_columns(recalled, mix.gains);
#pragma unroll
    for (int i = 0; i < 8; i++)
        values.at[i / 4][i % 4] -= decayed.at[i / 4][i % 4];
    const Rows solver = {shared_address(mix.solver), sizeof mix.solver[0]};
    Square changes = {};
    add_product(changes, narrowed(values), load_square<SECOND>(solver, 0));
    return changes;
}

// Returns Y for the warp's columns, which start at `column` of the block's. The state moves on only
// if the chunk is WHOLE. Mamba2's does so while it is read, which fills the waits of the sum Q S.
template <RecurrenceKind KIND, bool WHOLE, int KEYS>
DEVICE Operand run_chunk(State<KEYS> &state, const Mix &mix, const Rows &rows, int column) {
    const float gain = mix.gains[CHUNK_TOKENS - 1];
    Operand changes = load_square<SECOND, true>(rows, 2 * KEYS + column);
    const Square values = widened(changes);
    Operand carried = narrowed(times_columns(values, mix.carries));
    Square outputs = {}, recalled = {};
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
        const Operand part = narrowed(state.at[i]);
        if (KIND != RECURRENCE_MAMBA2)
            add_product(recalled, part, load_square<SECOND>(rows, KEYS + 16 * i));
        add_product(outputs, load_square<FIRST>(rows, 16 * i), part);
        if (KIND == RECURRENCE_MAMBA2 && WHOLE)
            carry<KIND, KEYS>(state.at[i], mix, rows, 16 * i, gain, carried);
    }
    if (KIND != RECURRENCE_MAMBA2) {
        const Square solved = solve_changes(mix, values, recalled);
        changes = narrowed(solved);
        carried = narrowed(times_columns(solved, mix.carries));
    }

#pragma unroll
    for (int i = 0; i < 8; i++)
        outputs.at[i / 4][i % 4] *= mix.gains[square_row(i % 4)];
    const uint4 scores = mix.scores[threadIdx.x % WARP];
    add_product(outputs, {{scores.x, scores.y, scores.z, scores.w}}, changes);
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++)
        if (KIND != RECURRENCE_MAMBA2 && WHOLE)
            carry<KIND, KEYS>(state.at[i], mix, rows, 16 * i, gain, carried);
    return narrowed(outputs);
}

// The instance of a kernel template for a shape that configure has admitted.
#define KERNEL_FOR(kernel, shape)                                                                  \
    ((shape).kind == RECURRENCE_DELTA                                                              \
         ? ((shape).key_size == 64 ? kernel<RECURRENCE_DELTA, 64> : kernel<RECURRENCE_DELTA, 128>) \
     : (shape).kind == RECURRENCE_KIMI                                                             \
         ? ((shape).key_size == 64 ? kernel<RECURRENCE_KIMI, 64> : kernel<RECURRENCE_KIMI, 128>)   \
     : (shape).key_size == 64  ? kernel<RECURRENCE_MAMBA2, 64>                                     \
     : (shape).key_size == 128 ? kernel<RECURRENCE_MAMBA2, 128>                                    \
                               : kernel<RECURRENCE_MAMBA2, 256>)
