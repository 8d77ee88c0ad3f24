// Keeps final states, and joins them with embeddings. A block has a row.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/prediction_kernels.h"

constexpr int WARPS = FLAT_THREADS / WARP;

DEVICE size_t state_offset(const KeptLayout &layout, int block, int position) {
    const int shift = layout.slots.block_shift;
    return (((size_t)block << shift) + (position & ((1 << shift) - 1))) * layout.width;
}

static __global__ void __launch_bounds__(FLAT_THREADS) keep_states(const KeepArgs args) {
    take_turn();
    const KeptLayout &layout = args.layout;
    Row row = layout.rows[args.picks ? args.picks[blockIdx.x].row : blockIdx.x];
    if (args.picks) {
        const Slots &slots = layout.slots;
        const int32_t *table =
            slots.tables + (size_t)args.picks[blockIdx.x].slot * slots.table_width;
        row.position++;
        row.block = table[row.position >> slots.block_shift];
    }
    if (row.block >= 0)
        normalize_row(layout.type,
                      (uint16_t *)args.op.states + state_offset(layout, row.block, row.position),
                      {args.op.residual, args.picks, args.op.norm, layout.width}, blockIdx.x,
                      (float *)shared_memory());
}

void launch_keep_states(Queue *queue, const KeepArgs *args) {
    launch(queue, keep_states, {args->count, FLAT_THREADS, WARPS * sizeof(float)}, *args);
}

DEVICE float squares_of(const Eight &x) {
    float sum = 0;
#pragma unroll
    for (const float value : x.at)
        sum = fmaf(value, value, sum);
    return sum;
}

// What normalizes a row, from each thread's share of its squares. `sums` has a float for each warp.
DEVICE float scale_of(float squares, const Norm &norm, int width, float *sums) {
    squares = sum_lanes(squares, WARP);
    if (threadIdx.x % WARP == 0)
        sums[threadIdx.x / WARP] = squares;
    __syncthreads();
    float total = 0;
    for (int i = 0; i < WARPS; i++)
        total += sums[i];
    return 1 / sqrtf(total / width + norm.epsilon);
}

// `col` counts over both halves.
DEVICE void store_if_own(const JoinArgs &args, int col, Eight x, float scale,
                         const float *weights) {
    const JoinOp &op = args.op;
    if (col < op.first || col >= op.first + op.count)
        return;
    const Eight weight = load_eight(weights);
#pragma unroll
    for (int i = 0; i < 8; i++)
        x.at[i] *= scale * weight.at[i];
    store_eight(args.layout.type,
                (uint16_t *)op.output + (size_t)blockIdx.x * op.count + (col - op.first), x);
}

static __global__ void __launch_bounds__(FLAT_THREADS) join_states(const JoinArgs args) {
    take_turn();
    const JoinOp &op = args.op;
    const DType type = args.layout.type;
    const int hidden = args.layout.hidden, first = 8 * threadIdx.x, step = 8 * FLAT_THREADS;
    const Row row = args.layout.rows[blockIdx.x];
    const bool real = row.block >= 0;
    float *embedding = op.residual + (size_t)blockIdx.x * hidden;
    const uint16_t *state = (const uint16_t *)op.states +
                            (real ? state_offset(args.layout, row.block, row.position) : 0);

    float embedding_squares = 0, state_squares = 0;
    for (int col = first; real && col < hidden; col += step)
        embedding_squares += squares_of(load_eight(embedding + col));
    for (int col = first; real && col < op.width; col += step)
        state_squares += squares_of(load_eight(type, state + col));
    float *sums = (float *)shared_memory();
    const float embedding_scale = scale_of(embedding_squares, op.embedding_norm, hidden, sums);
    const float state_scale = scale_of(state_squares, op.state_norm, op.width, sums + WARPS);
    for (int col = first; col < hidden; col += step) {
        store_if_own(args, col, load_eight(embedding + col), embedding_scale,
                     op.embedding_norm.weight + col);
        store_eight(embedding + col, Eight{});
    }
    for (int col = first; col < op.width; col += step)
        store_if_own(args, hidden + col, real ? load_eight(type, state + col) : Eight{},
                     state_scale, op.state_norm.weight + col);
}

void launch_join_states(Queue *queue, const JoinArgs *args) {
    launch(queue, join_states, {args->count, FLAT_THREADS, sizeof(float) * 2 * WARPS}, *args);
}
