// Packs rows, shares panels among threads, and multiplies a tile by a panel.
#include "kernels/cpu/vector/product.h"

#include "kernels/cpu/vector/quantized.h"

enum {
    HALF = PANEL / 2,
    STRIPS = HALF / LANES, // a strip is one vector from each half of a line
    STREAM_AHEAD = 8192,   // bytes between a lone tile's reads and its prefetches
    TASKS_PER_THREAD = 4,
};

float product_norm_scale(const float *x, int count, float epsilon) {
    Vec sums[SUM_VECS] = {0};
    for (int i = 0; i < count; i += SUM_LANES) {
        UNROLL for (int v = 0; v < SUM_VECS; v++) {
            const Vec value = vec_load_within(x, i + v * LANES, count, 0);
            sums[v] = vec_fma(value, value, sums[v]);
        }
    }
    const float squares = vec_total(sums);
    // An overflow would give a scale of 0, and so a row of zeros that looks healthy.
    return isinf(squares) ? NAN : 1 / sqrtf(squares / count + epsilon);
}

// Tiles are of nearly equal size: 16 rows are 8 and 8, not 12 and 4.
static Tile tile_of(const Block *block, int index) {
    const int begin = index * block->count / block->tiles;
    const int end = (index + 1) * block->count / block->tiles;
    const Workspace *work = &block->cpu->work;
    return (Tile){
        .cpu = block->cpu,
        .packed = work->packed + begin * ROUND_UP((size_t)block->cols, CHUNK),
        .rounded =
            block->rounds ? work->rounded + begin * CEIL_DIV((size_t)block->cols, BRICK) : NULL,
        .first = block->first + begin,
        .count = end - begin,
    };
}

static void pack_tile(const void *context, int index, int thread) {
    (void)thread;
    const Block *block = context;
    const Tile tile = tile_of(block, index);
    const Norm *norm = block->norm && block->norm->weight ? block->norm : NULL;
    const int cols = block->cols;
    for (int r = 0; r < tile.count; r++) {
        const size_t row = block->picks ? block->picks[tile.first + r].row : tile.first + r;
        const float *x = block->input + row * (block->stride ? block->stride : cols);
        const float scale = norm ? product_norm_scale(x, cols, norm->epsilon) : 1;
        for (int col = 0; col < ROUND_UP(cols, BRICK); col += LANES) {
            Vec value = vec_load_within(x, col, cols, 0);
            if (norm)
                value = value * scale * vec_load_within(norm->weight, col, cols, 0);
            const size_t chunk = (size_t)col / CHUNK * tile.count + r;
            vec_store((float *)tile.packed + chunk * CHUNK + (size_t)col % CHUNK, value);
        }
    }
    if (tile.rounded)
        quantized_round_inputs(&tile, cols);
}

bool product_next_block(Block *block) {
    block->first += block->count;
    const int left = block->rows - block->first;
    if (left == 0)
        return false;
    const int even_share = CEIL_DIV(left, CEIL_DIV(left, BLOCK_ROWS));
    block->count = MIN(left, ROUND_UP(even_share, MAX_TILE_ROWS));
    block->tiles = CEIL_DIV(block->count, TILE_ROWS);
    team_for(block->cpu->team, block->tiles, pack_tile, block);
    return true;
}

typedef struct {
    const Block *block;
    int panels, groups; // a task takes one panel, and one group of the tiles
    TileTask *task;
    const void *context;
} Sweep;

static void sweep_panel(const void *context, int index, int thread) {
    (void)thread;
    const Sweep *sweep = context;
    const int group = index / sweep->panels, tiles = sweep->block->tiles;
    const int begin = group * tiles / sweep->groups, end = (group + 1) * tiles / sweep->groups;
    for (int t = begin; t < end; t++) {
        Tile tile = tile_of(sweep->block, t);
        tile.index = t - begin;
        tile.siblings = end - begin;
        sweep->task(sweep->context, index % sweep->panels, &tile);
    }
}

void product_for_tiles(const Block *block, int panels, TileTask *task, const void *context) {
    if (panels == 0)
        return;
    // Tiles are shared out too only where there are too few panels to keep all threads busy.
    const int groups = MIN(block->tiles, CEIL_DIV(TASKS_PER_THREAD * block->cpu->threads, panels));
    const Sweep sweep = {block, panels, groups, task, context};
    team_for(block->cpu->team, panels * groups, sweep_panel, &sweep);
}

INLINE void load_strip(Vec weights[2], DType type, const char *line, size_t strip) {
    if (type == DTYPE_BF16) {
        const Bits pairs = (Bits)vec_load(line + strip * sizeof(Vec));
        weights[0] = (Vec)(pairs << 16);
        weights[1] = (Vec)(pairs & 0xffff0000);
    } else {
        weights[0] = vec_load_as(type, line, strip * LANES);
        weights[1] = vec_load_as(type, line, strip * LANES + HALF);
    }
}

INLINE void multiply_strips(const Multiplication *job, DType type, int rows, int first_strip,
                            int strips) {
    Vec sums[TILE_ROWS][2]; // [strip][row], flattened
    UNROLL for (int i = 0; i < strips * rows; i++) {
        sums[i][0] = sums[i][1] = vec_of(0);
        if (type == DTYPE_F32 && job->resumes) {
            const float *from = &job->out[i % rows][(size_t)(first_strip + i / rows) * LANES];
            sums[i][0] = vec_load(from);
            sums[i][1] = vec_load(from + HALF);
        }
    }
    const bool prefetches = rows > 1 || job->prefetches;
    const size_t ahead_step = job->ahead_step;
    const char *ahead = job->ahead + job->begin * ahead_step;
    const char *line = job->lines;
    for (size_t col = job->begin; col < (size_t)job->end;) {
        const size_t count = MIN(job->end - col, CHUNK - col % CHUNK);
        const float *x = job->packed + col / CHUNK * rows * CHUNK + col % CHUNK;
        for (const float *end = x + count; x < end; x++) {
            if (prefetches)
                prefetch(ahead);
            if (prefetches && type == DTYPE_F32)
                prefetch(ahead + line_bytes(type) / 2);
            UNROLL for (int s = 0; s < strips; s++) {
                Vec weights[2];
                load_strip(weights, type, line, first_strip + s);
                UNROLL for (int r = 0; r < rows; r++) {
                    const Vec input = vec_of(x[(size_t)r * CHUNK]);
                    Vec *sum = sums[s * rows + r];
                    sum[0] = vec_fma(input, weights[0], sum[0]);
                    sum[1] = vec_fma(input, weights[1], sum[1]);
                }
            }
            ahead += ahead_step;
            line += line_bytes(type);
        }
        col += count;
    }
    float(*out)[PANEL] = job->out;
    UNROLL for (int i = 0; i < strips * rows; i++) {
        const int output = (first_strip + i / rows) * LANES;
        vec_store(&out[i % rows][output], sums[i][0]);
        vec_store(&out[i % rows][output + HALF], sums[i][1]);
    }
}

KERNEL void multiply(const Multiplication *job, DType type, int rows) {
    const int strips = rows * STRIPS <= TILE_ROWS ? STRIPS : 1; // all at once if registers allow
    for (int strip = 0; strip < STRIPS; strip += strips)
        multiply_strips(job, type, rows, strip, strips);
}

SPECIALIZE(multiply, WEIGHT_TYPES);

void product_multiply_lines(const Multiplication *job, DType type, int rows) {
    multiply_variants[type][rows](job);
}

void product_multiply(float out[][PANEL], const Matrix *matrix, int panel, const Tile *tile,
                      int begin, int end) {
    if (matrix->type == DTYPE_U8) {
        if (tile->rounded && quantized_suits_integers(&matrix->encoding))
            quantized_multiply_integers(out, matrix, panel, tile, begin, end);
        else
            quantized_multiply_decoded(out, matrix, panel, tile, begin, end);
        return;
    }
    const size_t line = line_bytes(matrix->type);
    const char *lines = panel_at(matrix, panel);
    Multiplication job = {out,          lines + begin * line,
                          tile->packed, begin,
                          end,          .prefetches = tile->cpu->lone_rows_prefetch};
    if (tile->siblings == 1) {
        job.ahead = lines + STREAM_AHEAD;
        job.ahead_step = line;
    } else {
        // Each tile fetches its share of the next panel, so memory is as steadily busy as the core.
        job.ahead_step = CEIL_DIV(line, tile->siblings);
        job.ahead = panel_at(matrix, panel + 1) + job.ahead_step * tile->index * matrix->cols;
    }
    if (matrix->type == DTYPE_F8_E4M3)
        quantized_multiply_fp8(&job, matrix, panel, tile->count);
    else
        product_multiply_lines(&job, matrix->type, tile->count);
}
