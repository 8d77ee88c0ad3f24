// Each head's rows through a small matrix of its own. A warp works alone, and loads its operands
// straight into registers: a lane's eight neighbouring columns serve as its share of two products,
// which is sound since rows and weights are shuffled alike. Every size of tile sums in that order.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/latent/kernels.h"

constexpr int PRODUCT_WARPS = 2, STEP_COLS = 32;

DEVICE uint16_t *head_row(const HeadRows &rows, int row, int head) {
    return rows.data + (size_t)row * rows.row_stride + head * rows.head_stride;
}

// A warp has 16 DOWN rows, and 8 ACROSS outputs.
template <DType TYPE, int DOWN, int ACROSS>
static __global__ void __launch_bounds__(PRODUCT_WARPS *WARP)
    multiply_heads(const HeadProductArgs args) {
    const int quad = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
    const int task = blockIdx.x * PRODUCT_WARPS + threadIdx.x / WARP;
    const int across = args.outputs / (8 * ACROSS), down = CEIL_DIV(args.count, 16 * DOWN);
    const int first_output = task % across * 8 * ACROSS, head = task / across / down;
    const int first_row = task / across % down * 16 * DOWN;
    const uint16_t *weights = args.weights + (size_t)head * args.weight_stride +
                              (first_output + quad) * args.cols + member * 8;
    for (int col = 0; ACROSS == 1 && head < args.heads && col < args.cols; col += STEP_COLS)
        prefetch(weights + col);
    hand_on_turn();
    if (head >= args.heads)
        return;

    const uint16_t *inputs[2 * DOWN];
#pragma unroll
    for (int i = 0; i < 2 * DOWN; i++)
        inputs[i] =
            head_row(args.input, min(first_row + 8 * i + quad, args.count - 1), head) + member * 8;
    float sums[DOWN][ACROSS][4] = {};
#pragma unroll ACROSS == 1 ? 8 : 2 // steps whose loads are under way together
    for (int col = 0; col < args.cols; col += STEP_COLS) {
        uint4 x[2 * DOWN];
#pragma unroll
        for (int i = 0; i < 2 * DOWN; i++)
            x[i] = *(const uint4 *)(inputs[i] + col);
#pragma unroll
        for (int j = 0; j < ACROSS; j++) {
            const uint4 w = *(const uint4 *)(weights + j * 8 * args.cols + col);
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
                const uint4 upper = x[2 * i], lower = x[2 * i + 1];
                mma<TYPE>(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
                mma<TYPE>(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, w.z, w.w);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * DOWN; i++) {
        const int row = first_row + 8 * i + quad;
        uint32_t *pairs = (uint32_t *)(head_row(args.output, row, head) + first_output) + member;
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
            if (row < args.count)
                pairs[4 * j] = pack(TYPE, sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]);
    }
}

template <int DOWN, int ACROSS>
static void launch_tiles(Queue *queue, const HeadProductArgs &args) {
    const int warps = args.heads * CEIL_DIV(args.count, 16 * DOWN) * (args.outputs / (8 * ACROSS));
    launch(queue,
           args.type == DTYPE_BF16 ? multiply_heads<DTYPE_BF16, DOWN, ACROSS>
                                   : multiply_heads<DTYPE_F16, DOWN, ACROSS>,
           {CEIL_DIV(warps, PRODUCT_WARPS), PRODUCT_WARPS * WARP}, args);
}

// A few rows are bound by the time that one warp takes, and many by the loads.
void launch_head_product(Queue *queue, const HeadProductArgs *args) {
    if (args->count > 64 && args->outputs % 64 == 0)
        launch_tiles<2, 8>(queue, *args);
    else
        launch_tiles<1, 1>(queue, *args);
}
