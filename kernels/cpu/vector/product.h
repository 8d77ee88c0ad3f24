// Products of a matrix and some rows of the batch. The rows go in blocks, which are packed once
// and cut into tiles. A tile times a panel fits in registers.
#pragma once

#include "kernels/cpu/vector/vector.h"

#define product_next_block ISA_NAME(product_next_block)
#define product_for_tiles ISA_NAME(product_for_tiles)
#define product_multiply ISA_NAME(product_multiply)
#define product_multiply_lines ISA_NAME(product_multiply_lines)
#define product_norm_scale ISA_NAME(product_norm_scale)

// Describes the input. The rest starts as zeros, and belongs to product_next_block.
typedef struct {
    const Cpu *cpu;
    const float *input; // [rows][cols]
    int rows, cols;
    const Norm *norm;  // applied while packing, or NULL
    const Pick *picks; // if not NULL, row i is row picks[i].row of the input
    bool rounds;       // it is also packed in 8 bits, which matrices of integers then use
    int stride;        // from one row to the next, if that is not `cols`

    int first, count; // the rows of the current block
    int tiles;
} Block;

typedef struct {
    const Cpu *cpu;
    const float *packed;          // [chunk][count][CHUNK]
    const RoundedInputs *rounded; // [brick][count], or NULL
    int first, count;             // among the rows of the input
    int index, siblings;          // among the tiles that will use the same panel
} Tile;

// Does the work of one panel for one tile.
typedef void TileTask(const void *context, int panel, const Tile *tile);

// Whether a matrix has codes that are worth rounding its input for. Float32 asks for exactness.
INLINE bool product_rounds(const Cpu *cpu, const Matrix *matrix) {
    return matrix->type == DTYPE_U8 && cpu->limits.type != DTYPE_F32;
}

// Packs the next block into the workspace. False after the last. The cuts depend on `rows` alone.
bool product_next_block(Block *block);

// Runs the task for each of the block's tiles with each of `panels` panels, on all threads.
void product_for_tiles(const Block *block, int panels, TileTask *task, const void *context);

// out[row][output] = the sum of input times weight over columns `begin` to end - 1, in that order.
void product_multiply(float out[][PANEL], const Matrix *matrix, int panel, const Tile *tile,
                      int begin, int end);

// The same for weights that lie in lines, the first of which is column begin's. With `resumes`, the
// sums of float32 weights go on from what `out` holds.
typedef struct {
    float (*out)[PANEL];
    const char *lines;
    const float *packed;
    int begin, end;
    bool resumes;
    bool prefetches;   // even with one row
    const char *ahead; // column k prefetches ahead + k * ahead_step
    size_t ahead_step;
} Multiplication;

void product_multiply_lines(const Multiplication *job, DType type, int rows);

// Fetches a tile's outputs, which lie too far apart for the processor to foresee. `out` is its
// first row.
INLINE void product_prefetch(const float *out, size_t stride, int panel, const Tile *tile) {
    for (int r = 0; r < tile->count; r++) {
        prefetch(out + r * stride + (size_t)panel * PANEL);
        prefetch(out + r * stride + (size_t)panel * PANEL + PANEL / 2);
    }
}

// 1 / sqrt(mean(x^2) + epsilon)
float product_norm_scale(const float *x, int count, float epsilon);
