// fold, and the work of latent_attention before and after the keys. Once all latents are
// stored, the batch goes in blocks of rows.
#include "kernels/cpu/vector/latent_keys.h"
#include "kernels/cpu/vector/product.h"

// A head's K^T, or its V.
static Matrix folded_matrix(const Cpu *cpu, const void *folded, int head, Side side) {
    const Limits *limits = &cpu->limits;
    char *keys = (char *)folded + head * folded_head_bytes(&cpu->backend, limits);
    return side == SIDE_KEYS
               ? (Matrix){keys, limits->type, limits->latent.size, limits->heads.unrotated}
               : (Matrix){keys + folded_key_bytes(&cpu->backend, limits), limits->type,
                          limits->latent.value_size, limits->latent.size};
}

typedef struct {
    const Cpu *cpu;
    const FoldOp *op;
} Folding;

static void set_weight(const Matrix *matrix, int row, int col, float weight) {
    char *at = panel_at(matrix, row / PANEL) + col * line_bytes(matrix->type) +
               place_in_line(matrix->type, row) * dtype_size(matrix->type);
    if (matrix->type == DTYPE_F32)
        *(float *)at = weight;
    else
        *(uint16_t *)at = matrix->type == DTYPE_BF16 ? float_to_bf16(weight) : float_to_f16(weight);
}

static void fold_head(const void *context, int head, int thread) {
    const Folding *job = context;
    const Matrix keys = folded_matrix(job->cpu, job->op->folded, head, SIDE_KEYS);
    const Matrix values = folded_matrix(job->cpu, job->op->folded, head, SIDE_VALUES);
    const int rows = keys.cols + values.rows;
    float *weights = cpu_scratch(job->cpu, thread);
    memset(keys.data, 0, folded_head_bytes(&job->cpu->backend, &job->cpu->limits));
    for (int row = 0; row < rows; row++) {
        cpu_read_row(weights, &job->op->expansion, head * rows + row);
        for (int i = 0; i < values.cols; i++) {
            if (row < keys.cols)
                set_weight(&keys, i, row, weights[i]);
            else
                set_weight(&values, row - keys.cols, i, weights[i]);
        }
    }
}

void cpu_fold(Backend *backend, const FoldOp *op) {
    const Cpu *cpu = cpu_of(backend);
    team_for(cpu->team, cpu->limits.heads.query, fold_head, &(Folding){cpu, op});
}

typedef struct {
    const Cpu *cpu;
    const LatentAttentionOp *op;
    int first, count; // the block's rows
} Job;

// Leaves the pairs' first channels in the first half, as both queries and keys then have them.
static void rotate(float *out, const float *channels, const Job *job, int position) {
    const Heads *heads = &job->cpu->limits.heads;
    const size_t half = (heads->size - heads->unrotated) / 2;
    const size_t step = job->op->adjacent ? 2 : 1, mate = job->op->adjacent ? 1 : half;
    for (size_t i = 0; i < half; i++) {
        const float *turn = job->op->rope + 2 * half * position + i;
        const float a = channels[i * step], b = channels[i * step + mate];
        out[i] = a * turn[0] - b * turn[half];
        out[half + i] = b * turn[0] + a * turn[half];
    }
}

static const float *query_at(const Job *job, size_t row, size_t head) {
    return (const float *)job->op->queries + row * job->op->query_width +
           head * job->cpu->limits.heads.size;
}

static void store_row(const void *context, int index, int thread) {
    const Job *job = context;
    const LatentAttentionOp *op = job->op;
    const Limits *limits = &job->cpu->limits;
    const int size = limits->latent.size;
    const Row *row = &job->cpu->work.rows[index];
    const float *latent = (const float *)op->latents + (size_t)index * op->latent_width;
    float *stored = cpu_scratch(job->cpu, thread);
    const float scale = product_norm_scale(latent, size, op->norm.epsilon);
    for (int i = 0; i < size; i += LANES)
        vec_store(stored + i, vec_load(latent + i) * scale * vec_load(op->norm.weight + i));
    rotate(stored + size, latent + size, job, row->position);
    convert_floats(cached_latent(job->cpu, op->cache, row->slot, row->position), limits->type,
                   stored, DTYPE_F32, latent_row(limits));
}

static void rotate_queries(const void *context, int index, int thread) {
    (void)thread;
    const Job *job = context;
    const Limits *limits = &job->cpu->limits;
    const int row = job->first + index;
    for (int head = 0; head < limits->heads.query; head++)
        rotate(folded_query(job->cpu, index, head) + limits->latent.size,
               query_at(job, row, head) + limits->heads.unrotated, job,
               job->cpu->work.rows[row].position);
}

// A task takes one tile of the block's rows through one head's matrix.
typedef struct {
    const Job *job;
    Side side;
    const float *input; // these two are the first head's, in the block's first row
    float *output;
    size_t input_strides[2], output_strides[2]; // to the next row, and to the next head
} HeadProduct;

static void multiply_head(const void *context, int index, int thread) {
    const HeadProduct *product = context;
    const Job *job = product->job;
    const int tiles = CEIL_DIV(job->count, TILE_ROWS), head = index / tiles;
    const int first = index % tiles * TILE_ROWS;
    const Matrix matrix = folded_matrix(job->cpu, job->op->folded, head, product->side);
    float *packed = cpu_scratch(job->cpu, thread);
    const Tile tile = {job->cpu, packed, .count = MIN(TILE_ROWS, job->count - first),
                       .siblings = 1};
    const size_t *in = product->input_strides, *out = product->output_strides;
    for (int col = 0; col < matrix.cols; col += CHUNK)
        for (int r = 0; r < tile.count; r++, packed += CHUNK)
            memcpy(packed, product->input + (first + r) * in[0] + head * in[1] + col,
                   MIN(CHUNK, matrix.cols - col) * sizeof *packed);
    for (int panel = 0; panel < panel_count(matrix.rows); panel++) {
        _Alignas(Vec) float sums[TILE_ROWS][PANEL];
        product_multiply(sums, &matrix, panel, &tile, 0, matrix.cols);
        for (int r = 0; r < tile.count; r++)
            for (int i = 0; i < PANEL; i += LANES)
                vec_store_within(product->output + (first + r) * out[0] + head * out[1],
                                 panel * PANEL + i, matrix.rows, vec_load(&sums[r][i]));
    }
}

static void multiply_heads(const HeadProduct *product) {
    const Job *job = product->job;
    team_for(job->cpu->team, job->cpu->limits.heads.query * CEIL_DIV(job->count, TILE_ROWS),
             multiply_head, product);
}

void cpu_latent_attention(Backend *backend, const LatentAttentionOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const Limits *limits = &cpu->limits;
    const size_t heads = limits->heads.query, row = latent_row(limits);
    const size_t values = limits->latent.value_size;
    float *folded = cpu->work.folded_queries;
    Job job = {cpu, op};
    team_for(cpu->team, cpu->batch->row_count, store_row, &job);
    for (; job.first < cpu->batch->row_count; job.first += job.count) {
        job.count = MIN(BLOCK_ROWS, cpu->batch->row_count - job.first);
        team_for(cpu->team, job.count, rotate_queries, &job);
        multiply_heads(&(HeadProduct){&job,
                                      SIDE_KEYS,
                                      query_at(&job, job.first, 0),
                                      folded,
                                      {op->query_width, limits->heads.size},
                                      {heads * row, row}});
        latent_attend(cpu, op, job.first, job.count);
        float *output = (float *)op->output + job.first * heads * values;
        multiply_heads(&(HeadProduct){
            &job, SIDE_VALUES, folded, output, {heads * row, row}, {heads * values, values}});
    }
}
