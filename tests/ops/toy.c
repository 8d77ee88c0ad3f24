// Makes, shards and runs the toy model.
#include "tests/ops/toy.h"

#include "tests/ops/random.h"

enum { WRITE_ROWS = 192 };

static int inputs_of(const Shape *shape, Part part) {
    return part == PART_OUTPUT ? shape->heads.query * shape->heads.size
           : part == PART_DOWN ? shape->mlp
                               : shape->hidden;
}

float toy_weight(const Shape *shape, int layer, Part part, int row, int col) {
    const int inputs = inputs_of(shape, part);
    const float value = random_value(layer * PART_COUNT + part, (uint64_t)row * inputs + col);
    return rounded_to(shape->type, value / sqrtf((float)inputs));
}

float toy_bias(int layer, Part part, int row) {
    return 0.5F * random_value(2000 + layer * PART_COUNT + part, row);
}

float toy_norm_weight(int layer, NormPlace place, int index) {
    return 1 + 0.2F * random_value(3000 + layer * 8 + place, index);
}

float toy_rope(const Shape *shape, int position, int index) {
    const int half = (shape->heads.size - shape->heads.unrotated) / 2;
    const float angle = (float)position * powf(10000, -(float)(index % half) / (float)half);
    return index < half ? cosf(angle) : sinf(angle);
}

typedef struct {
    int first, count;
} Cut;

// Ranks get whole leaves, in unequal numbers.
static Cut cut(int total, int leaf, int rank, int ranks) {
    const int leaves = CEIL_DIV(total, leaf), first = rank * leaves / ranks * leaf;
    return (Cut){first, MIN((rank + 1) * leaves / ranks * leaf, total) - first};
}

static const float *upload(Toy *toy, float *values, size_t count) {
    float *data = rig_alloc(toy->rig, count * sizeof *data);
    rig_put(toy->rig, data, DTYPE_F32, values, count);
    free(values);
    return data;
}

static float outlier(const Shape *shape, int channel) {
    const int half = (shape->heads.size - shape->heads.unrotated) / 2;
    return channel % shape->heads.size == half - 1 ? shape->key_outlier : 0;
}

static const float *make_scales(Toy *toy, float scale) {
    const int count = toy->rig->limits.heads.kv;
    float *values = NEW_ARRAY(float, count);
    for (int i = 0; i < count; i++)
        values[i] = scale;
    return upload(toy, values, count);
}

// A query's norm undoes the outlier of the key's, so the scores stay moderate.
static Norm make_norm(Toy *toy, int layer, NormPlace place, int count) {
    float *values = NEW_ARRAY(float, count);
    for (int i = 0; i < count; i++)
        values[i] = toy_norm_weight(layer, place, i);
    for (int i = 0; i < count && (place == NORM_KEY || place == NORM_QUERY); i++) {
        const int half = (count - toy->shape.heads.unrotated) / 2;
        const float gain = 1 + outlier(&toy->shape, i < half ? i : i - half);
        values[i] *= place == NORM_KEY ? gain : 1 / gain;
    }
    return (Norm){upload(toy, values, count), TOY_EPSILON};
}

static const float *make_rope(Toy *toy) {
    const size_t size = toy->shape.heads.size - toy->shape.heads.unrotated;
    const size_t count = size * toy->shape.max_length;
    float *values = NEW_ARRAY(float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = toy_rope(&toy->shape, (int)(i / size), (int)(i % size));
    return upload(toy, values, count);
}

// The host's rows are unaligned and spaced out, and the parts come in different types.
static void write_matrix(Toy *toy, const Matrix *matrix, int layer, Part part, Cut rows, Cut cols) {
    const Rig *rig = toy->rig;
    const DType host_type = part % 2 && !toy->shape.repeat_rows ? DTYPE_F32 : matrix->type;
    const size_t stride = cols.count * dtype_size(host_type) + 3;
    char *host = xcalloc(1 + WRITE_ROWS * stride, 1);
    float *row = NEW_ARRAY(float, cols.count);
    for (int first = 0; first < rows.count; first += WRITE_ROWS) {
        const int count = MIN(WRITE_ROWS, rows.count - first);
        for (int r = 0; r < count && (first == 0 || !toy->shape.repeat_rows); r++) {
            for (int c = 0; c < cols.count; c++)
                row[c] =
                    toy_weight(&toy->shape, layer, part, rows.first + first + r, cols.first + c);
            convert_floats(host + 1 + r * stride, host_type, row, DTYPE_F32, cols.count);
        }
        Error err;
        const Patch patch = {first, count, 0, matrix->cols, host + 1, host_type, stride};
        if (!rig->ops->write_patch(rig->backend, matrix, &patch, &err))
            test_fail("%s", err.message);
    }
    free(row);
    free(host);
}

static size_t matrix_room(const Toy *toy, int rows, int cols) {
    const size_t bytes =
        toy->rig->ops->matrix_bytes(toy->rig->backend, toy->shape.type, rows, cols);
    return ROUND_UP(bytes, ENTRY_ALIGNMENT);
}

static char *zeroed(Toy *toy, size_t bytes) {
    char *data = rig_alloc(toy->rig, bytes);
    rig_fill(toy->rig, data, 0, bytes);
    return data;
}

// Makes `count` parts from `first` on, end to end as the registry lays them.
static void make_linears(Toy *toy, Linear *const *linears, int layer, Part first, int count,
                         const Cut *rows, Cut cols) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += matrix_room(toy, rows[i].count, cols.count);
    char *data = zeroed(toy, bytes);
    for (int i = 0; i < count; i++) {
        linears[i]->matrix = (Matrix){data, toy->shape.type, rows[i].count, cols.count};
        data += matrix_room(toy, rows[i].count, cols.count);
        write_matrix(toy, &linears[i]->matrix, layer, first + i, rows[i], cols);
        if (!toy->shape.biases)
            continue;
        float *bias = NEW_ARRAY(float, rows[i].count);
        for (int r = 0; r < rows[i].count; r++)
            bias[r] =
                toy_bias(layer, first + i, rows[i].first + r) +
                (first + i == PART_KEY && !toy->shape.head_norms ? outlier(&toy->shape, r) : 0);
        linears[i]->bias = upload(toy, bias, rows[i].count);
    }
}

// This rank's channels.
typedef struct {
    Cut queries, kv, mlp, vocab;
} Shard;

// `layer` comes with its buffers.
static void make_layer(Toy *toy, Layer *layer, int index, const Shard *shard) {
    const Shape *shape = &toy->shape;
    const Cut hidden = {0, shape->hidden};
    AttentionInputOp *input = &layer->attention_input;
    layer->attention.cache = input->cache =
        rig_alloc(toy->rig, toy->block_count * toy->rig->ops->kv_block_bytes(toy->rig->backend));
    input->norm = make_norm(toy, index, NORM_ATTENTION, shape->hidden);
    if (shape->head_norms) {
        input->query_norm = make_norm(toy, index, NORM_QUERY, shape->heads.size);
        input->key_norm = make_norm(toy, index, NORM_KEY, shape->heads.size);
    }
    if (shape->calibrated > 0) {
        input->key_scales = make_scales(toy, shape->calibrated);
        input->value_scales = make_scales(toy, 2 * shape->calibrated);
    }
    layer->attention.input = input;
    const int parts = 1 + shape->heads.gated;
    make_linears(
        toy, (Linear *[]){&input->query, &input->key, &input->value}, index, PART_QUERY, 3,
        (Cut[]){{parts * shard->queries.first, parts * shard->queries.count}, shard->kv, shard->kv},
        hidden);
    make_linears(toy, (Linear *[]){&layer->attention_output.linear}, index, PART_OUTPUT, 1, &hidden,
                 shard->queries);
    GatedInputOp *gated = &layer->gated_input;
    gated->norm = make_norm(toy, index, NORM_MLP, shape->hidden);
    make_linears(toy, (Linear *[]){&gated->gate, &gated->up}, index, PART_GATE, 2,
                 (Cut[]){shard->mlp, shard->mlp}, hidden);
    make_linears(toy, (Linear *[]){&layer->mlp_output.linear}, index, PART_DOWN, 1, &hidden,
                 shard->mlp);
}

static Shape with_defaults(Shape shape) {
    shape.layers = shape.layers ?: 1;
    shape.mlp_leaf = shape.mlp_leaf ?: 64;
    shape.block_size = shape.block_size ?: 16;
    shape.max_rows = shape.max_rows ?: 256;
    shape.max_slots = shape.max_slots ?: 40;
    shape.max_length = shape.max_length ?: 1024;
    shape.max_logit_rows = shape.max_logit_rows ?: shape.max_rows;
    shape.cache_tokens = shape.cache_tokens ?: 4096;
    return shape;
}

static Limits shard_limits(Shard *shard, const Shape *shape, const Collective *collective) {
    const int rank = collective->rank, ranks = collective->ranks;
    const int size = shape->heads.size, group = shape->heads.group;
    const Cut heads = cut(shape->heads.query, 1, rank, ranks);
    const int start = heads.first + shape->heads.offset;
    const int kv = (start + heads.count - 1) / group - start / group + 1;
    const int vocab_shard = ROUND_UP(CEIL_DIV(shape->vocab, ranks), 16);
    *shard = (Shard){
        .queries = {heads.first * size, heads.count * size},
        .kv = {start / group * size, kv * size},
        .mlp = cut(shape->mlp, shape->mlp_leaf, rank, ranks),
        .vocab = {rank * vocab_shard, MIN(vocab_shard, shape->vocab - rank * vocab_shard)},
    };
    return (Limits){
        .type = shape->type,
        .max_rows = shape->max_rows,
        .max_slots = shape->max_slots,
        .max_length = shape->max_length,
        .block_size = shape->block_size,
        .max_logit_rows = shape->max_logit_rows,
        .max_top = 8,
        .hidden = shape->hidden,
        .intermediate = shard->mlp.count,
        .vocab = shape->vocab,
        .sampled_vocab = shape->vocab,
        .vocab_shard = vocab_shard,
        .heads = {heads.count, kv, group, start % group, size, shape->heads.unrotated,
                  shape->heads.gated},
        .collective = collective,
        .kv_type = shape->kv_type,
    };
}

void *toy_rows(Toy *toy, DType type, int width) {
    return rig_alloc(toy->rig, dtype_size(type) * width * toy->shape.max_rows);
}

Toy *toy_open(Backend *backend, const Shape *shape, const Collective *collective) {
    static const Collective alone = {.ranks = 1};
    Toy *toy = NEW(Toy);
    toy->shape = with_defaults(*shape);
    shape = &toy->shape;
    Shard shard;
    const Limits limits = shard_limits(&shard, shape, collective ?: &alone);
    toy->rig = rig_open(backend, &limits);
    toy->block_count = shape->cache_tokens / shape->block_size + shape->max_slots;

    float *residual = toy_rows(toy, DTYPE_F32, shape->hidden);
    void *queries =
        toy_rows(toy, backend->activation_type, limits.heads.query * query_room(&limits));
    void *attended = toy_rows(toy, backend->activation_type, shard.queries.count);
    void *gated = toy_rows(toy, backend->activation_type, shard.mlp.count);
    const Layer wiring = {
        .attention_input = {.queries = queries, .residual = residual, .rope = make_rope(toy)},
        .attention = {attended, queries, NULL, 1 / sqrtf((float)shape->heads.size), shape->window},
        .attention_output = {residual, attended, .leaf = shape->heads.size},
        .gated_input = {gated, residual, .limit = shape->limit},
        .mlp_output = {residual, gated, .leaf = shape->mlp_leaf},
    };
    toy->layers = NEW_ARRAY(Layer, shape->layers);
    for (int i = 0; i < shape->layers; i++) {
        toy->layers[i] = wiring;
        make_layer(toy, &toy->layers[i], i, &shard);
    }

    const Matrix table = {zeroed(toy, matrix_room(toy, limits.vocab_shard, shape->hidden)),
                          shape->type, limits.vocab_shard, shape->hidden};
    write_matrix(toy, &table, 0, PART_TABLE, shard.vocab, (Cut){0, shape->hidden});
    toy->embed = (EmbedOp){residual, table};
    const size_t logits = (size_t)shape->max_logit_rows * limits.collective->ranks * table.rows;
    toy->head = (HeadOp){rig_alloc(toy->rig, logits * sizeof(float)), residual,
                         make_norm(toy, 0, NORM_FINAL, shape->hidden), table};
    return toy;
}

void toy_close(Toy *toy) {
    rig_close(toy->rig);
    free(toy->layers);
    free(toy);
}

static void trunk(void *context) {
    const Toy *toy = context;
    Backend *backend = toy->rig->backend;
    const Ops *ops = backend->ops;
    ops->embed(backend, &toy->embed);
    for (const Layer *layer = toy->layers; layer < toy->layers + toy->shape.layers; layer++) {
        ops->attention_input(backend, &layer->attention_input);
        ops->attention(backend, &layer->attention);
        ops->project_add(backend, &layer->attention_output);
        ops->gated_input(backend, &layer->gated_input);
        ops->project_add(backend, &layer->mlp_output);
    }
}

void toy_step(Toy *toy, const Batch *batch, bool sample) {
    Backend *backend = toy->rig->backend;
    const Ops *ops = backend->ops;
    ops->begin_step(backend, batch);
    ops->forward(backend, trunk, toy);
    HeadOp head = toy->head;
    for (; head.first < batch->pick_count; head.first += head.count) {
        head.count = MIN(batch->pick_count - head.first, toy->shape.max_logit_rows);
        ops->head(backend, &head);
        if (sample)
            ops->sample(backend, &(SampleOp){head.logits, head.first, head.count});
    }
    rig_end_step(toy->rig);
}
