// project_add: a product whose sum crosses ranks, and so is made in fixed point.
#include "kernels/cpu/vector/fixed.h"
#include "kernels/cpu/vector/product.h"

typedef struct {
    const ProjectAddOp *op;
    const Block *block;
} Projection;

static void add_to_residual(const ProjectAddOp *op, int row, int panel, const FixedSums *sums) {
    const int width = op->linear.matrix.rows;
    add_fixed_sums(op->residual + (size_t)row * width, width, panel, sums, op->linear.bias);
}

// This rank's sums for a row of the block, by panel.
static FixedSums *shared_sums(const Projection *job, int row) {
    return job->block->cpu->work.sums + (size_t)row * panel_count(job->op->linear.matrix.rows);
}

static void project_tile(const void *context, int panel, const Tile *tile) {
    const Projection *job = context;
    const Matrix *matrix = &job->op->linear.matrix;
    const int leaf_cols = job->op->leaf;
    const uint64_t offset = fixed_offset(CEIL_DIV(matrix->cols, leaf_cols));
    product_prefetch(job->op->residual + (size_t)tile->first * matrix->rows, matrix->rows, panel,
                     tile);
    RunningSums running[TILE_ROWS];
    unsigned faulty_rows = 0;
    for (int r = 0; r < tile->count; r++) {
        UNROLL for (int i = 0; i < PANEL / WIDE_LANES; i++) {
            running[r].values[i] = (WideBits){0} + offset;
        }
    }
    for (int col = 0; col < matrix->cols; col += leaf_cols) {
        _Alignas(Vec) float leaves[TILE_ROWS][PANEL];
        product_multiply(leaves, matrix, panel, tile, col, MIN(col + leaf_cols, matrix->cols));
        for (int r = 0; r < tile->count; r++)
            if (!add_leaf(&running[r], leaves[r]))
                faulty_rows |= 1U << r;
    }
    const bool alone = job->block->cpu->ranks == 1;
    for (int r = 0; r < tile->count; r++) {
        FixedSums own;
        FixedSums *sums =
            alone ? &own : shared_sums(job, tile->first - job->block->first + r) + panel;
        sums->faults = faulty_rows >> r & 1;
        if (sums->faults) // garbage could overflow the collective's signed sum
            memset(sums->values, 0, sizeof sums->values);
        else
            memcpy(sums->values, running[r].values, sizeof sums->values);
        if (alone)
            add_to_residual(job->op, tile->first + r, panel, sums);
    }
}

static void finish_row(const void *context, int row, int thread) {
    (void)thread;
    const Projection *job = context;
    for (int panel = 0; panel < panel_count(job->op->linear.matrix.rows); panel++)
        add_to_residual(job->op, job->block->first + row, panel, shared_sums(job, row) + panel);
}

void cpu_project_add(Backend *backend, const ProjectAddOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const Collective *collective = cpu->limits.collective;
    const int panels = panel_count(op->linear.matrix.rows);
    Block block = {cpu, op->input, cpu->batch->row_count, op->linear.matrix.cols};
    // Inputs are rounded by the brick, which must then be the same for any rank count.
    block.rounds = product_rounds(cpu, &op->linear.matrix) && op->leaf % BRICK == 0;
    const Projection job = {op, &block};
    while (product_next_block(&block)) {
        product_for_tiles(&block, panels, project_tile, &job);
        if (cpu->ranks > 1) {
            const size_t bytes = sizeof(FixedSums) * block.count * panels;
            collective->sum(collective, cpu->work.sums, bytes / sizeof(int64_t), DTYPE_I64);
            team_for(cpu->team, block.count, finish_row, &job);
        }
    }
}
