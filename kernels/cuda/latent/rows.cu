// The work of latent attention that needs no product: folding a layer's weights, gathering the
// input of a low-rank product, and storing the new latents.
#include "kernels/cuda/latent/kernels.h"
#include "kernels/cuda/quantized/weights.cuh"

constexpr int BLOCK_WARPS = FLAT_THREADS / WARP;

// It lets nothing start early, since later kernels may read weights before they wait.
static __global__ void __launch_bounds__(FLAT_THREADS) fold_weights(const FoldArgs args) {
    wait_for_inputs();
    const int head_rows = args.key_size + args.value_size;
    const int row = (int)(flat_index() / (LATENT_SIZE / 8));
    const int col = (int)(flat_index() % (LATENT_SIZE / 8)) * 8;
    if (row >= args.heads * head_rows)
        return;
    const size_t at = (size_t)row * LATENT_SIZE + col;
    const Eight x =
        args.floats ? load_eight(args.type, args.floats + at) : load_weights(args.packed, row, col);
    const int channel = row % head_rows;
    if (channel >= args.key_size) { // V stays where it is
        store_eight(args.type, args.folded + at, x);
        return;
    }
    uint16_t *keys = args.folded + (size_t)(row - channel) * LATENT_SIZE;
#pragma unroll
    for (int i = 0; i < 8; i++)
        keys[(col + i) * args.key_size + channel] = narrow(args.type, x.at[i]);
}

void launch_fold(Queue *queue, const FoldArgs *args) {
    const size_t rows = (size_t)args->heads * (args->key_size + args->value_size);
    launch(queue, fold_weights, flat_grid(rows * LATENT_SIZE / 8), *args);
}

DEVICE void normalize_in_warp(DType type, uint16_t *to, const uint16_t *from, const Norm &norm,
                              int cols) {
    const int first = threadIdx.x % WARP * 8;
    float squares = 0;
#pragma unroll 4
    for (int col = first; norm.weight && col < cols; col += WARP * 8) {
        const Eight x = load_eight(type, from + col);
#pragma unroll
        for (const float value : x.at)
            squares = fmaf(value, value, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares, WARP) / cols + norm.epsilon);
#pragma unroll 2
    for (int col = first; col < cols; col += WARP * 8) {
        Eight x = load_eight(type, from + col);
        if (norm.weight) {
            const Eight weights = load_eight(norm.weight + col);
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.at[i] = x.at[i] * scale * weights.at[i];
        }
        store_eight(type, to + col, x);
    }
}

static __global__ void __launch_bounds__(FLAT_THREADS) gather_rows(const GatherArgs args) {
    hand_on_turn();
    const size_t row = flat_index() / WARP;
    if (row < (size_t)args.count)
        normalize_in_warp(args.type, args.output + row * args.cols,
                          args.input + row * args.input_width, args.norm, args.cols);
}

void launch_gather(Queue *queue, const GatherArgs *args) {
    launch(queue, gather_rows, flat_grid((size_t)args->count * WARP), *args);
}

// A lane has a pair. Their first channels go to the first half, in queries and keys alike.
DEVICE void rotate_in_warp(const LatentArgs &args, uint16_t *to, const uint16_t *from,
                           int position) {
    static_assert(LATENT_ROTATED == 2 * WARP);
    const int lane = threadIdx.x % WARP;
    const float *turn = args.op.rope + (size_t)position * LATENT_ROTATED + lane;
    const float a = widen(args.type, from[args.op.adjacent ? 2 * lane : lane]);
    const float b = widen(args.type, from[args.op.adjacent ? 2 * lane + 1 : WARP + lane]);
    to[lane] = narrow(args.type, fmaf(a, turn[0], -b * turn[WARP]));
    to[WARP + lane] = narrow(args.type, fmaf(b, turn[0], a * turn[WARP]));
}

// A warp has a row's latent, or one of its queries.
static __global__ void __launch_bounds__(FLAT_THREADS) store_latents(const LatentArgs args) {
    hand_on_turn();
    const int warps = args.rotated ? args.heads + 1 : 1, width = LATENT_SIZE + args.rotated;
    const int task = blockIdx.x * BLOCK_WARPS + threadIdx.x / WARP, head = task % warps - 1;
    const size_t row = task / warps;
    if (row >= (size_t)args.count || args.rows[row].block < 0)
        return;
    const Row info = args.rows[row];
    if (head >= 0) {
        const uint16_t *query = (const uint16_t *)args.op.queries + row * args.op.query_width;
        rotate_in_warp(args, args.queries + (row * args.heads + head) * width + LATENT_SIZE,
                       query + (head + 1) * args.head_size - LATENT_ROTATED, info.position);
        return;
    }
    const int shift = args.slots.block_shift;
    const size_t place = ((size_t)info.block << shift) + (info.position & ((1 << shift) - 1));
    const uint16_t *latent = (const uint16_t *)args.op.latents + row * args.op.latent_width;
    uint16_t *stored = (uint16_t *)args.op.cache + place * width;
    normalize_in_warp(args.type, stored, latent, args.op.norm, LATENT_SIZE);
    if (args.rotated)
        rotate_in_warp(args, stored + LATENT_SIZE, latent + LATENT_SIZE, info.position);
}

void launch_store_latents(Queue *queue, const LatentArgs *args) {
    const size_t warps = (size_t)args->count * (args->rotated ? args->heads + 1 : 1);
    launch(queue, store_latents, flat_grid(warps * WARP), *args);
}
