// The kernels between the products. Memory bounds them all, so each thread moves 16 bytes at a
// time, and each row is treated alike wherever it stands in the batch.
#include "kernels/cuda/device.cuh"

// A thread's eight columns, in a grid over [count][width].
struct Place {
    size_t row;
    int col;
};

static Grid grid_of_eights(int count, int width) {
    return flat_grid((size_t)count * width / 8);
}

DEVICE Place place_of_eight(int width) {
    const unsigned i = (unsigned)flat_index(), eights = width / 8;
    return {i / eights, (int)(i % eights * 8)};
}

static __global__ void __launch_bounds__(FLAT_THREADS) embed_rows(const EmbedArgs args) {
    hand_on_turn();
    const Place at = place_of_eight(args.hidden);
    if (at.row >= (size_t)args.count)
        return;
    const int id = args.rows[at.row].token - args.first_id;
    Eight x = {};
    if (id >= 0 && id < args.ids)
        x = load_eight(args.type, args.table + (size_t)id * args.hidden + at.col);
    store_eight(args.residual + at.row * args.hidden + at.col, x);
}

void launch_embed(Queue *queue, const EmbedArgs *args) {
    launch(queue, embed_rows, grid_of_eights(args->count, args->hidden), *args);
}

static __global__ void __launch_bounds__(FLAT_THREADS) norm_rows(const NormArgs args) {
    hand_on_turn();
    normalize_row(args.type, args.output + (size_t)blockIdx.x * args.input.hidden, args.input,
                  blockIdx.x, (float *)shared_memory());
}

void launch_norm(Queue *queue, const NormArgs *args) {
    launch(queue, norm_rows, {args->count, FLAT_THREADS, FLAT_THREADS / WARP * sizeof(float)},
           *args);
}

static __global__ void __launch_bounds__(FLAT_THREADS) activate_rows(const ActivateArgs args) {
    take_turn();
    const Place at = place_of_eight(args.width);
    if (at.row >= (size_t)args.count)
        return;
    const uint16_t *from = args.fused + at.row * 2 * args.width + at.col;
    Eight gate = load_eight(args.type, from), up = load_eight(args.type, from + args.width);
    add_bias(gate, args.gate_bias, at.col);
    add_bias(up, args.up_bias, at.col);
#pragma unroll
    for (int i = 0; i < 8; i++)
        up.at[i] = swiglu(gate.at[i], up.at[i], args.limit);
    store_eight(args.type, args.output + at.row * args.width + at.col, up);
}

void launch_activate(Queue *queue, const ActivateArgs *args) {
    launch(queue, activate_rows, grid_of_eights(args->count, args->width), *args);
}

static __global__ void __launch_bounds__(FLAT_THREADS) bias_rows(const BiasArgs args) {
    take_turn();
    const Place at = place_of_eight(args.width);
    if (at.row >= (size_t)args.count)
        return;
    float *values = args.values + at.row * args.width + at.col;
    Eight x = load_eight(values);
    add_bias(x, args.bias, at.col);
    store_eight(values, x);
}

void launch_bias(Queue *queue, const BiasArgs *args) {
    launch(queue, bias_rows, grid_of_eights(args->count, args->width), *args);
}

// An integer counts 2^-24ths above its low byte. That byte counts the terms that were not finite or
// too large, and any of those makes the sum NaN.
static __global__ void __launch_bounds__(FLAT_THREADS) convert_fixed(const FixedArgs args) {
    take_turn();
    const size_t i = flat_index();
    if (i >= args.count)
        return;
    if (args.to_fixed) {
        const float x = args.floats[i];
        args.fixed[i] = fabsf(x) < 0x1p23F ? llrintf(x * 0x1p24F) * 256 : 1;
    } else {
        const int64_t sum = args.fixed[i];
        args.floats[i] = sum & 255 ? NAN : (float)sum * 0x1p-32F;
    }
}

void launch_fixed(Queue *queue, const FixedArgs *args) {
    launch(queue, convert_fixed, flat_grid(args->count), *args);
}

static __global__ void __launch_bounds__(FLAT_THREADS) join_shards(const InterleaveArgs args) {
    take_turn();
    const Place at = place_of_eight(args.ranks * args.shard);
    if (at.row >= (size_t)args.count)
        return;
    const size_t rank = at.col / args.shard;
    const float *from = args.shards + (rank * args.count + at.row) * args.shard;
    store_eight(args.logits + at.row * args.ranks * args.shard + at.col,
                load_eight(from + at.col % args.shard));
}

void launch_interleave(Queue *queue, const InterleaveArgs *args) {
    launch(queue, join_shards, grid_of_eights(args->count, args->ranks * args->shard), *args);
}
