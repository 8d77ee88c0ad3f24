// The operations that multiply normalized rows by whole rows of a matrix: the input of attention,
// the input of a gated MLP, the head, and the second half of a product of low rank.
#include "kernels/cpu/vector/heads.h"
#include "kernels/cpu/vector/product.h"
#include "kernels/latent.h"

typedef float TileSums[TILE_ROWS][PANEL];

static void apply(TileSums sums, const Linear *linear, int panel, const Tile *tile) {
    product_multiply(sums, &linear->matrix, panel, tile, 0, linear->matrix.cols);
    for (int i = 0; linear->bias && i < PANEL; i += LANES) {
        const Vec bias = vec_load_within(linear->bias, panel * PANEL + i, linear->matrix.rows, 0);
        for (int r = 0; r < tile->count; r++)
            vec_store(&sums[r][i], vec_load(&sums[r][i]) + bias);
    }
}

// Writes a panel of the outputs to `out`, which is the tile's first row.
static void project(float *out, size_t stride, const Linear *linear, int panel, const Tile *tile) {
    _Alignas(Vec) TileSums sums;
    product_prefetch(out, stride, panel, tile);
    apply(sums, linear, panel, tile);
    for (int r = 0; r < tile->count; r++)
        for (int i = 0; i < PANEL; i += LANES)
            vec_store_within(out + r * stride, panel * PANEL + i, linear->matrix.rows,
                             vec_load(&sums[r][i]));
}

static Block residual_block(const Cpu *cpu, const float *residual, const Norm *norm) {
    return (Block){cpu, residual, cpu->batch->row_count, cpu->limits.hidden, norm};
}

typedef struct {
    Linear parts[3];
    NewHeads heads;
} AttentionInput;

static void project_qkv(const void *context, int panel, const Tile *tile) {
    const AttentionInput *job = context;
    const NewHeads *heads = &job->heads;
    float *const outputs[] = {heads->queries, heads->keys, heads->values};
    int part = 0;
    for (; part < 2 && panel >= panel_count(job->parts[part].matrix.rows); part++)
        panel -= panel_count(job->parts[part].matrix.rows);
    const size_t width = job->parts[part].matrix.rows;
    project(outputs[part] + (tile->first - heads->first) * width, width, &job->parts[part], panel,
            tile);
}

void cpu_attention_input(Backend *backend, const AttentionInputOp *op) {
    Cpu *cpu = cpu_of(backend);
    const int panels = panel_count(op->query.matrix.rows) + panel_count(op->key.matrix.rows) +
                       panel_count(op->value.matrix.rows);
    AttentionInput job = {{op->query, op->key, op->value}, {cpu, op}};
    if (key_bias_of(cpu, op))
        job.parts[1].bias = NULL;
    if (cpu->limits.kv_type != KV_FLOATS)
        job.parts[2].bias = NULL;
    NewHeads *heads = &job.heads;
    heads_prepare(heads);

    Block block = residual_block(cpu, op->residual, &op->norm);
    block.rounds = product_rounds(cpu, &op->query.matrix) || product_rounds(cpu, &op->key.matrix) ||
                   product_rounds(cpu, &op->value.matrix);
    while (product_next_block(&block)) {
        heads->first = block.first;
        heads->count = block.count;
        heads->queries = (float *)op->queries + (size_t)block.first * op->query.matrix.rows;
        heads->keys = cpu->work.new_kv;
        heads->values = cpu->work.new_kv + (size_t)block.count * op->key.matrix.rows;
        product_for_tiles(&block, panels, project_qkv, &job);
        heads_finish(heads);
    }
}

static void gate_tile(const void *context, int panel, const Tile *tile) {
    const GatedInputOp *op = context;
    _Alignas(Vec) TileSums gates, ups;
    const int width = op->gate.matrix.rows;
    float *out = (float *)op->output + (size_t)tile->first * width;
    product_prefetch(out, width, panel, tile);
    apply(gates, &op->gate, panel, tile);
    apply(ups, &op->up, panel, tile);
    for (int r = 0; r < tile->count; r++, out += width) {
        for (int i = 0; i < PANEL; i += LANES) {
            const Vec gate = vec_load(&gates[r][i]);
            vec_store_within(out, panel * PANEL + i, width,
                             vec_swiglu(gate, vec_load(&ups[r][i]), op->limit));
        }
    }
}

void cpu_gated_input(Backend *backend, const GatedInputOp *op) {
    const Cpu *cpu = cpu_of(backend);
    Block block = residual_block(cpu, op->residual, &op->norm);
    block.rounds = product_rounds(cpu, &op->gate.matrix) || product_rounds(cpu, &op->up.matrix);
    while (product_next_block(&block))
        product_for_tiles(&block, panel_count(op->gate.matrix.rows), gate_tile, op);
}

typedef struct {
    float *shard; // this rank's logits of the first pick
    size_t stride;
    Linear linear;
} Head;

static void head_tile(const void *context, int panel, const Tile *tile) {
    const Head *job = context;
    project(job->shard + tile->first * job->stride, job->stride, &job->linear, panel, tile);
}

void cpu_head(Backend *backend, const HeadOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const size_t shard = cpu->limits.vocab_shard;
    const Head job = {op->logits + cpu->rank * shard, cpu->ranks * shard, {op->matrix}};
    Block block = residual_block(cpu, op->residual, &op->norm);
    block.rounds = product_rounds(cpu, &op->matrix);
    block.rows = op->count;
    block.picks = cpu->batch->picks + op->first;
    while (product_next_block(&block))
        product_for_tiles(&block, panel_count(op->matrix.rows), head_tile, &job);
    const Collective *collective = cpu->limits.collective;
    for (int i = 0; cpu->ranks > 1 && i < op->count; i++)
        collective->gather(collective, op->logits + i * job.stride, shard);
}

static void project_tile(const void *context, int panel, const Tile *tile) {
    const ProjectOp *op = context;
    const size_t width = op->output_width;
    project((float *)op->output + tile->first * width, width, &(Linear){op->matrix}, panel, tile);
}

void cpu_project(Backend *backend, const ProjectOp *op) {
    const Cpu *cpu = cpu_of(backend);
    Block block = {cpu,
                   op->input,
                   cpu->batch->row_count,
                   op->matrix.cols,
                   &op->norm,
                   .rounds = product_rounds(cpu, &op->matrix),
                   .stride = op->input_width};
    while (product_next_block(&block))
        product_for_tiles(&block, panel_count(op->matrix.rows), project_tile, op);
}
