#include "tests/ops/latent_layer.h"

#include <math.h>

#include "tests/ops/random.h"

#define NORM_EPSILON 1e-5F

enum { QUERY_RANK = 128, BLOCK_SIZE = 16 };

// ---- Parameters and inputs. A row of input has the low-rank query, the latent and the rotated
// key.

static int input_width(const LatentShape *shape) {
    return QUERY_RANK + shape->size + shape->rotated;
}

static float input_of(const LatentShape *shape, int sequence, int position, int col) {
    return rounded_to(shape->type, random_value(10 + sequence, position * 0x100000000U + col));
}

static float norm_weight(int col) {
    return 1 + random_value(1, col) / 4;
}

static float angle_of(int position, int pair) {
    return (float)position / (float)(1 + pair * pair);
}

// Sharp enough that a few keys stand out.
static float score_scale(const LatentShape *shape) {
    return 1.5F / sqrtf(shape->key_size + shape->rotated);
}

// One from each of `budget` equal runs of the whole pools.
static int chosen_pool(const LatentShape *shape, int position, int choice) {
    const int64_t whole = (position + 1) / shape->pool;
    const int first = (int)(choice * whole / shape->budget);
    return first +
           random_below(position, choice, (int)((choice + 1) * whole / shape->budget) - first);
}

static bool selects(const LatentShape *shape, int position) {
    return shape->budget > 0 && (position + 1) / shape->pool > shape->budget;
}

// ---- The reference

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

// The product of a matrix and the normalized columns of a token from `first` on.
static void expand(double *out, const LatentShape *shape, const Coded *coded, int sequence,
                   int position, int first) {
    const int cols = coded->matrix.cols;
    double *x = NEW_ARRAY(double, cols);
    for (int i = 0; i < cols; i++)
        x[i] = input_of(shape, sequence, position, first + i);
    const double scale = 1 / sqrt(dot(x, x, cols) / cols + NORM_EPSILON);
    for (int i = 0; i < cols; i++)
        x[i] *= scale * norm_weight(first + i);
    for (int row = 0; row < coded->matrix.rows; row++)
        out[row] = dot(coded->weights + (size_t)row * cols, x, cols);
    free(x);
}

static void rotate(double *x, const LatentShape *shape, int position) {
    for (int pair = 0; pair < shape->rotated / 2; pair++) {
        double *a = &x[shape->adjacent ? 2 * pair : pair];
        double *b = a + (shape->adjacent ? 1 : shape->rotated / 2);
        const double angle = angle_of(position, pair), turned = *a * cos(angle) - *b * sin(angle);
        *b = *b * cos(angle) + *a * sin(angle);
        *a = turned;
    }
}

static bool sees(const LatentShape *shape, int position, int key) {
    if (!selects(shape, position) || key / shape->pool == (position + 1) / shape->pool)
        return true;
    for (int choice = 0; choice < shape->budget; choice++)
        if (chosen_pool(shape, position, choice) == key / shape->pool)
            return true;
    return false;
}

// A row of `tokens` has each head's key and value, and then the rotated key.
static void attend(double *out, const LatentShape *shape, const double *query, const double *tokens,
                   size_t head, int position) {
    const size_t each = shape->key_size + shape->value_size, heads = shape->heads * each;
    double total = 0;
    memset(out, 0, shape->value_size * sizeof *out);
    for (int key = 0; key <= position; key++, tokens += heads + shape->rotated) {
        if (!sees(shape, position, key))
            continue;
        const double score = dot(query, tokens + head * each, shape->key_size) +
                             dot(query + shape->key_size, tokens + heads, shape->rotated);
        const double weight = exp(score * score_scale(shape));
        total += weight;
        for (int i = 0; i < shape->value_size; i++)
            out[i] += weight * tokens[head * each + shape->key_size + i];
    }
    for (int i = 0; i < shape->value_size; i++)
        out[i] /= total;
}

static float *outputs_at(const LatentLayer *layer, size_t sequence, int position) {
    return layer->outputs + (sequence * layer->shape.max_length + position) * layer->width;
}

static double relative_error(const float *actual, const double *expected, int count) {
    double squares = 0;
    for (int i = 0; i < count; i++)
        squares += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    return sqrt(squares / dot(expected, expected, count));
}

static void check_sequence(const LatentLayer *layer, int sequence, double bound) {
    const LatentShape *shape = &layer->shape;
    const int length = layer->plan->sequences[sequence].length;
    const size_t expanded = layer->expansion.matrix.rows, width = expanded + shape->rotated;
    double *tokens = NEW_ARRAY(double, length *width), *expected = NEW_ARRAY(double, layer->width);
    double *queries = NEW_ARRAY(double, layer->queries.matrix.rows);
    for (int position = 0; position < length; position++) {
        double *token = tokens + position * width;
        expand(token, shape, &layer->expansion, sequence, position, QUERY_RANK);
        for (int i = 0; i < shape->rotated; i++)
            token[expanded + i] = input_of(shape, sequence, position, QUERY_RANK + shape->size + i);
        rotate(token + expanded, shape, position);
        expand(queries, shape, &layer->queries, sequence, position, 0);
        for (size_t head = 0; head < (size_t)shape->heads; head++) {
            double *query = queries + head * (shape->key_size + shape->rotated);
            rotate(query + shape->key_size, shape, position);
            attend(expected + head * shape->value_size, shape, query, tokens, head, position);
        }
        const double error =
            relative_error(outputs_at(layer, sequence, position), expected, layer->width);
        if (!(error <= bound))
            test_fail("sequence %d, token %d is off by %g, more than %g", sequence, position, error,
                      bound);
    }
    free(tokens);
    free(expected);
    free(queries);
}

void latent_layer_check(const LatentLayer *layer, double bound) {
    assert_true(layer->steps > 0);
    for (int sequence = 0; sequence < layer->shape.sequences; sequence++)
        check_sequence(layer, sequence, bound);
}

void latent_layer_check_bits(const LatentLayer *part, const LatentLayer *whole) {
    for (int s = 0; s < part->shape.sequences; s++) {
        assert_true(part->plan->sequences[s].length <= whole->plan->sequences[s].length);
        for (int position = 0; position < part->plan->sequences[s].length; position++)
            if (memcmp((const void *)outputs_at(part, s, position),
                       (const void *)outputs_at(whole, s, position),
                       part->width * sizeof(float)) != 0)
                test_fail("the bits of sequence %d differ at token %d", s, position);
    }
}

// ---- The layer

static LatentShape with_defaults(LatentShape shape) {
    shape.max_rows = shape.max_rows ? shape.max_rows : 320;
    shape.max_length = shape.max_length ? shape.max_length : 640;
    shape.sequences = shape.sequences ? shape.sequences : 8;
    return shape;
}

Limits latent_layer_limits(const LatentShape *shape) {
    static const Collective alone = {0, 1};
    const LatentShape full = with_defaults(*shape);
    return (Limits){
        .type = full.type,
        .max_rows = full.max_rows,
        .max_slots = full.sequences,
        .max_length = full.max_length,
        .block_size = BLOCK_SIZE,
        .max_logit_rows = 1,
        .hidden = 64,
        .vocab = 16,
        .sampled_vocab = 16,
        .vocab_shard = 16,
        .heads = {full.heads, 1, full.heads, 0, full.key_size + full.rotated, full.key_size},
        .collective = &alone,
        .latent = {full.size, full.value_size},
        .widest_projected = QUERY_RANK,
    };
}

// Frees the values.
static const float *put_floats(Rig *rig, float *values, size_t count) {
    float *data = rig_alloc(rig, count * sizeof *data);
    rig_put(rig, data, DTYPE_F32, values, count);
    free(values);
    return data;
}

static Norm make_norm(Rig *rig, int first, int count) {
    float *weights = NEW_ARRAY(float, count);
    for (int i = 0; i < count; i++)
        weights[i] = norm_weight(first + i);
    return (Norm){put_floats(rig, weights, count), NORM_EPSILON};
}

static const float *make_rope(Rig *rig, const LatentShape *shape) {
    const size_t count = (size_t)shape->max_length * shape->rotated;
    const int half = shape->rotated / 2;
    float *table = NEW_ARRAY(float, count), *row = table;
    for (int position = 0; position < shape->max_length; position++, row += shape->rotated) {
        for (int pair = 0; pair < half; pair++) {
            row[pair] = cosf(angle_of(position, pair));
            row[half + pair] = sinf(angle_of(position, pair));
        }
    }
    return put_floats(rig, table, count);
}

static Coded make_matrix(Rig *rig, const LatentShape *shape, int head_rows, int cols) {
    const Encoding *encoding = encoding_named(shape->format);
    return coded_make(
        rig,
        (Matrix){NULL, shape->type, shape->heads * head_rows, cols, *encoding, .whole_cols = cols},
        cols);
}

LatentLayer *latent_layer_open(Backend *backend, const LatentShape *given) {
    const Limits limits = latent_layer_limits(given);
    LatentLayer *layer = NEW(LatentLayer);
    *layer = (LatentLayer){with_defaults(*given), rig_open(backend, &limits)};
    const LatentShape *shape = &layer->shape;
    Rig *rig = layer->rig;
    const int blocks = shape->sequences * CEIL_DIV(shape->max_length, BLOCK_SIZE);
    layer->plan = plan_new(&limits, blocks);
    layer->queries = make_matrix(rig, shape, limits.heads.size, QUERY_RANK);
    layer->expansion = make_matrix(rig, shape, shape->key_size + shape->value_size, shape->size);
    coded_attach(rig);
    layer->width = shape->heads * shape->value_size;
    layer->outputs = NEW_ARRAY(float, (size_t)shape->sequences * shape->max_length * layer->width);
    layer->cache_bytes = dtype_size(shape->type) * blocks * BLOCK_SIZE * latent_row(&limits);

    const size_t value = dtype_size(backend->activation_type), rows = shape->max_rows;
    const int query_width = MAX(layer->queries.matrix.rows, layer->width);
    char *input = rig_alloc(rig, rows * input_width(shape) * value);
    void *queries = rig_alloc(rig, rows * query_width * value);
    layer->projection = (ProjectOp){queries,
                                    query_width,
                                    input,
                                    input_width(shape),
                                    make_norm(rig, 0, QUERY_RANK),
                                    layer->queries.matrix};
    layer->op = (LatentAttentionOp){
        .output = queries,
        .queries = queries,
        .latents = input + QUERY_RANK * value,
        .query_width = query_width,
        .latent_width = input_width(shape),
        .norm = make_norm(rig, QUERY_RANK, shape->size),
        .rope = make_rope(rig, shape),
        .adjacent = shape->adjacent,
        .folded = rig_alloc(rig, shape->heads * folded_head_bytes(backend, &limits)),
        .cache = rig_alloc(rig, layer->cache_bytes),
        .scale = score_scale(shape),
    };
    if (shape->budget > 0)
        layer->op.selection = (Selection){rig_alloc(rig, rows * shape->budget * sizeof(int32_t)),
                                          shape->budget, shape->pool};
    return layer;
}

void latent_layer_close(LatentLayer *layer) {
    rig_close(layer->rig);
    plan_free(layer->plan);
    free(layer->queries.weights);
    free(layer->expansion.weights);
    free(layer->outputs);
    free(layer);
}

// Padding rows are NaN, and lists that should not be read are far out of range.
static void put_inputs(const LatentLayer *layer, const Batch *batch) {
    const LatentShape *shape = &layer->shape;
    Rig *rig = layer->rig;
    const size_t floats = (size_t)shape->max_rows * input_width(shape);
    const size_t choices = (size_t)shape->max_rows * shape->budget;
    float *inputs = NEW_ARRAY(float, floats), *input = inputs;
    int32_t *lists = NEW_ARRAY(int32_t, choices), *list = lists;
    memset(inputs, 0xff, floats * sizeof *inputs);
    memset(lists, 0x07, choices * sizeof *lists);
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        for (int i = 0; i < span->length; i++, list += shape->budget) {
            const int position = span->first_position + i;
            for (int col = 0; col < input_width(shape); col++)
                *input++ = input_of(shape, span->slot, position, col);
            for (int choice = 0; selects(shape, position) && choice < shape->budget; choice++)
                list[choice] = chosen_pool(shape, position, choice);
        }
    }
    rig_put(rig, (void *)layer->projection.input, rig->backend->activation_type, inputs, floats);
    Error err;
    if (choices > 0 && !rig->ops->upload(rig->backend, (void *)layer->op.selection.pools, lists,
                                         choices * sizeof *lists, &err))
        test_fail("%s", err.message);
    free(inputs);
    free(lists);
}

static void trunk(void *context) {
    const LatentLayer *layer = context;
    layer->rig->ops->project(layer->rig->backend, &layer->projection);
    layer->rig->ops->latent_attention(layer->rig->backend, &layer->op);
}

const Batch *latent_layer_begin(LatentLayer *layer, const int *lengths, int count) {
    Rig *rig = layer->rig;
    plan_clear(layer->plan);
    for (int slot = 0; slot < count; slot++)
        if (lengths[slot] > 0)
            plan_span(layer->plan, slot, lengths[slot]);
    const Batch *batch = plan_batch(layer->plan);
    put_inputs(layer, batch);
    rig->ops->begin_step(rig->backend, batch);
    if (layer->steps++ == 0)
        rig->ops->fold(rig->backend, &(FoldOp){(void *)layer->op.folded, layer->expansion.matrix});
    return batch;
}

void latent_layer_advance(LatentLayer *layer, const int *lengths, int count) {
    Rig *rig = layer->rig;
    const DType type = rig->backend->activation_type;
    const Batch *batch = latent_layer_begin(layer, lengths, count);
    rig->ops->forward(rig->backend, trunk, layer);
    rig_end_step(rig);
    rig_wait(rig);
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        rig_get(rig, outputs_at(layer, span->slot, span->first_position),
                (char *)layer->op.output + dtype_size(type) * span->first_row * layer->width, type,
                (size_t)span->length * layer->width);
}
