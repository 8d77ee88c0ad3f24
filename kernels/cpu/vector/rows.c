#include "kernels/cpu/vector/rows.h"

typedef struct {
    float *out;
    size_t width;
    const Matrix *parts;
} Products;

static void multiply_tile(const void *context, int panel, const Tile *tile) {
    const Products *job = context;
    const Matrix *part = job->parts;
    float *out = job->out + tile->first * job->width;
    for (; panel >= panel_count(part->rows); part++) {
        panel -= panel_count(part->rows);
        out += part->rows;
    }
    _Alignas(Vec) float sums[TILE_ROWS][PANEL];
    product_prefetch(out, job->width, panel, tile);
    product_multiply(sums, part, panel, tile, 0, part->cols);
    for (int r = 0; r < tile->count; r++, out += job->width)
        for (int i = 0; i < PANEL; i += LANES)
            vec_store_within(out, panel * PANEL + i, part->rows, vec_load(&sums[r][i]));
}

// NOLINTNEXTLINE(readability-non-const-parameter): the tiles write it
void rows_multiply(const Cpu *cpu, float *out, size_t width, const float *input, const Norm *norm,
                   const Matrix *parts, int count) {
    Block block = {cpu, input, cpu->batch->row_count, parts[0].cols, norm};
    const Products job = {out, width, parts};
    int panels = 0;
    for (int i = 0; i < count; i++) {
        panels += panel_count(parts[i].rows);
        block.rounds |= product_rounds(cpu, &parts[i]);
    }
    while (panels > 0 && product_next_block(&block))
        product_for_tiles(&block, panels, multiply_tile, &job);
}
