#include "tests/ops/flash.h"

#include <math.h>

#include "tests/ops/random.h"

#define NORM_EPSILON 1e-5F

enum { BLOCK_SIZE = 16, VOCAB = 16, HEAD_ROWS = 97, PART_ROWS = 40 };

// ---- Weights. Each has the next seed.

static float *floats_near(Rig *rig, float mean, size_t count) {
    float *values = NEW_ARRAY(float, count), *data = rig_alloc(rig, count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = mean + random_value(rig->guards.count, i) / 4;
    rig_put(rig, data, DTYPE_F32, values, count);
    free(values);
    return data;
}

static Norm norm_of(Rig *rig, int count) {
    return (Norm){floats_near(rig, 1, count), NORM_EPSILON};
}

// Its rows are rounded up to `multiple` with zeros.
static Matrix matrix_of(Rig *rig, int rows, int cols, int multiple) {
    const size_t count = (size_t)rows * cols;
    float *values = NEW_ARRAY(float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = random_value(rig->guards.count, i) / sqrtf((float)cols);
    Matrix matrix = {NULL, rig->limits.type, ROUND_UP(rows, multiple), cols};
    const size_t bytes = rig->ops->matrix_bytes(rig->backend, matrix.type, matrix.rows, cols);
    matrix.data = rig_alloc(rig, bytes);
    rig_fill(rig, matrix.data, 0, bytes);
    const Patch patch = {0, rows, 0, cols, values, DTYPE_F32, cols * sizeof(float)};
    Error err;
    if (!rig->ops->write_patch(rig->backend, &matrix, &patch, &err))
        test_fail("%s", err.message);
    free(values);
    return matrix;
}

static void *rows_of(Rig *rig, size_t width) {
    return rig_alloc(rig, sizeof(float) * rig->limits.max_rows * width);
}

static void *copy_of(Rig *rig, const void *host, size_t bytes) {
    void *data = rig_alloc(rig, bytes);
    Error err;
    if (!rig->ops->upload(rig->backend, data, host, bytes, &err))
        test_fail("%s", err.message);
    return data;
}

// The second only settles the streams for the table, so the third has nothing to spread.
static void make_junctions(Flash *flash) {
    Rig *rig = flash->rig;
    const Streams *shape = &flash->shape.streams;
    const int hidden = flash->shape.hidden, wide = shape->count * hidden;
    const bool gated = shape->rank > 0;
    const int shares = gated ? shape->count : (2 + shape->count) * shape->count;
    const Spread spread = gated ? SPREAD_ADD : SPREAD_MIX;
    const Collapse collapse = gated ? COLLAPSE_GATED : COLLAPSE_BALANCED;
    const Spread spreads[] = {SPREAD_COPIES, spread, SPREAD_NONE, spread};
    const Collapse collapses[] = {collapse, COLLAPSE_NONE, collapse, COLLAPSE_MEAN};
    StreamsOp op = {rows_of(rig, wide), .kept = rows_of(rig, sizeof(StreamShares) / sizeof(float)),
                    .norm.epsilon = NORM_EPSILON, .rounds = 20, .floor = 1e-6F};
    if (gated) {
        op.norm = norm_of(rig, wide);
        op.down = matrix_of(rig, shape->rank, wide, 16);
        op.up = matrix_of(rig, wide, shape->rank, 1);
    }
    op.shares = matrix_of(rig, shares, wide, 16);
    op.scales = floats_near(rig, 1, 3);
    op.biases = floats_near(rig, 0, shares);
    for (size_t i = 0; i < COUNT_OF(flash->junctions); i++) {
        op.residual = rows_of(rig, hidden);
        op.input = rows_of(rig, hidden);
        op.spread = spreads[i];
        op.collapse = collapses[i];
        flash->junctions[i] = op;
    }
}

static size_t table_row_bytes(const Flash *flash) {
    return flash->shape.ngrams.width * dtype_size(flash->shape.table_type);
}

static void read_rows(void *self) {
    const Flash *flash = self;
    const size_t bytes = table_row_bytes(flash);
    const int32_t *ids = flash->reader.ids + 1;
    for (int i = 0; i < flash->reader.ids[0]; i++)
        if (ids[i] != NGRAM_NONE)
            memcpy((char *)flash->reader.rows + i * bytes, flash->table + ids[i] * bytes, bytes);
}

static size_t most_lookups(const Flash *flash) {
    return (size_t)flash->shape.max_rows * flash->shape.ngrams.taps * flash->shape.ngrams.heads;
}

static size_t reader_bytes(const Flash *flash) {
    return most_lookups(flash) * (table_row_bytes(flash) + sizeof(int32_t)) + sizeof(int32_t);
}

static void make_ngrams(Flash *flash) {
    Rig *rig = flash->rig;
    const Ngrams *shape = &flash->shape.ngrams;
    const int hidden = flash->shape.hidden, wide = flash->shape.streams.count * hidden;
    const int rows = shape->heads * HEAD_ROWS;
    const DType type = flash->shape.table_type;
    NgramHash hash = {{1234567890123457, 98765432109877, 5555555555551, 77777777777}, .eos = 3};
    for (int head = 0; head < shape->heads; head++) {
        hash.sizes[head] = HEAD_ROWS - head;
        hash.offsets[head] = (int64_t)head * HEAD_ROWS;
    }
    flash->table = xcalloc(rows, table_row_bytes(flash));
    for (size_t i = 0; i < (size_t)rows * shape->width; i++)
        convert_floats(flash->table + i * dtype_size(type), type, &(float){random_value(2, i)},
                       DTYPE_F32, 1);
    NgramsOp *op = &flash->ngrams;
    op->streams = flash->junctions[0].streams;
    op->cache = rig_alloc(rig, sizeof(NgramTrace) * BLOCK_SIZE * flash->plan->block_count);
    op->hash = copy_of(rig, &hash, sizeof hash);
    op->table = (NgramTable){copy_of(rig, flash->table, rows * table_row_bytes(flash)),
                             type,
                             PART_ROWS * table_row_bytes(flash),
                             PART_ROWS,
                             0,
                             rows};
    op->key = matrix_of(rig, wide, shape->heads * shape->width, 1);
    op->value = matrix_of(rig, hidden, shape->heads * shape->width, 1);
    op->key_norm = norm_of(rig, wide);
    op->query_norm = norm_of(rig, wide);
    op->convolution_norm = norm_of(rig, wide);
    op->taps = floats_near(rig, 0.5F, (size_t)wide * shape->taps);
    if (!flash->shape.is_fetched)
        return;
    Error err;
    char *room = rig->backend->is_host ? xcalloc(reader_bytes(flash), 1)
                                       : rig->ops->pin(rig->backend, reader_bytes(flash), &err);
    assert_non_null(room);
    flash->reader = (NgramReader){
        read_rows, (int32_t *)(room + most_lookups(flash) * table_row_bytes(flash)), room};
    op->reader = &flash->reader;
    op->table.data = NULL;
}

static const float *make_rope(Flash *flash) {
    const int half = (flash->shape.heads.size - flash->shape.heads.unrotated) / 2;
    const size_t count = (size_t)flash->shape.max_length * 2 * half;
    float *table = NEW_ARRAY(float, count), *row = table;
    for (int position = 0; position < flash->shape.max_length;
         position++, row += (size_t)2 * half) {
        for (int pair = 0; pair < half; pair++) {
            row[pair] = cosf((float)position / (float)(1 + pair * pair));
            row[half + pair] = sinf((float)position / (float)(1 + pair * pair));
        }
    }
    const float *rope = copy_of(flash->rig, table, count * sizeof *table);
    free(table);
    return rope;
}

static void make_index(Flash *flash, const float *rope) {
    Rig *rig = flash->rig;
    const IndexShape *shape = &flash->shape.index;
    const int hidden = flash->shape.hidden, size = shape->size;
    flash->index_bytes = index_block_bytes(&rig->limits) * flash->plan->block_count;
    IndexOp *op = &flash->index;
    op->chosen = rows_of(rig, shape->budget);
    op->cache = rig_alloc(rig, flash->index_bytes);
    op->residual = rows_of(rig, hidden);
    op->norm = norm_of(rig, hidden);
    op->parts[0] = matrix_of(rig, shape->learned ? size : index_projected(shape), hidden, 1);
    op->key_norm = norm_of(rig, size);
    op->query_norm = norm_of(rig, size);
    op->rope = rope;
    if (!shape->learned)
        return;
    op->parts[1] = matrix_of(rig, size, hidden, 1);
    op->parts[2] = matrix_of(rig, shape->heads, hidden, 16);
    op->queries = rows_of(rig, (size_t)shape->heads * size);
    op->key_bias = floats_near(rig, 0, size);
    op->place_biases = floats_near(rig, 0, (size_t)shape->pool * size);
}

static void make_attention(Flash *flash, const float *rope) {
    Rig *rig = flash->rig;
    const Heads *heads = &flash->shape.heads;
    const IndexShape *index = &flash->shape.index;
    const int hidden = flash->shape.hidden, size = heads->size;
    flash->kv_bytes = rig->ops->kv_block_bytes(rig->backend) * flash->plan->block_count;
    AttentionInputOp *input = &flash->attention_input;
    input->queries = rows_of(rig, (size_t)heads->query * query_room(&rig->limits));
    input->cache = rig_alloc(rig, flash->kv_bytes);
    input->residual = flash->index.residual;
    input->query.matrix = matrix_of(rig, heads->query * size * (1 + heads->gated), hidden, 1);
    input->key.matrix = matrix_of(rig, heads->kv * size, hidden, 1);
    input->value.matrix = matrix_of(rig, heads->kv * size, hidden, 1);
    input->value.bias = floats_near(rig, 0, (size_t)heads->kv * size);
    input->query_norm = norm_of(rig, size);
    input->key_norm = norm_of(rig, size);
    input->rope = rope;
    flash->attention = (AttentionOp){rows_of(rig, (size_t)heads->query * size), input->queries,
                                     input->cache, 1.5F / sqrtf((float)size), .input = input};
    flash->attention.selection =
        (Selection){rows_of(rig, index->budget), index->budget, index->pool};
}

static int width_of(const FlashShape *shape, Seen kind) {
    return kind == SEEN_CHOICE      ? shape->index.budget
           : kind == SEEN_ATTENTION ? shape->heads.query * shape->heads.size
                                    : shape->hidden;
}

static float *seen_at(const Flash *flash, Seen kind, size_t sequence, int position) {
    return flash->seen[kind] +
           (sequence * flash->shape.max_length + position) * width_of(&flash->shape, kind);
}

Limits flash_limits(const FlashShape *shape) {
    static const Collective alone = {0, 1};
    return (Limits){
        .type = shape->type,
        .max_rows = shape->max_rows ? shape->max_rows : 160,
        .max_slots = shape->sequences ? shape->sequences : 8,
        .max_length = shape->max_length ? shape->max_length : 320,
        .block_size = BLOCK_SIZE,
        .max_logit_rows = 1,
        .hidden = shape->hidden,
        .vocab = VOCAB,
        .sampled_vocab = VOCAB,
        .vocab_shard = VOCAB,
        .heads = shape->heads,
        .collective = &alone,
        .kv_type = shape->kv_type,
        .streams = shape->streams,
        .index = shape->index,
        .ngrams = shape->ngrams,
    };
}

Flash *flash_open(Backend *backend, const FlashShape *given, bool remembers) {
    const Limits limits = flash_limits(given);
    Flash *flash = NEW(Flash);
    FlashShape *shape = &flash->shape;
    *shape = *given;
    shape->max_rows = limits.max_rows;
    shape->max_length = limits.max_length;
    shape->sequences = limits.max_slots;
    flash->rig = rig_open(backend, &limits);
    flash->plan = plan_new(&limits, shape->sequences * CEIL_DIV(shape->max_length, BLOCK_SIZE));
    make_junctions(flash);
    make_ngrams(flash);
    const float *rope = make_rope(flash);
    make_index(flash, rope);
    make_attention(flash, rope);
    for (Seen kind = 0; remembers && kind < SEEN_COUNT; kind++)
        flash->seen[kind] = xcalloc((size_t)shape->sequences * shape->max_length,
                                    width_of(shape, kind) * sizeof(float));
    return flash;
}

void flash_close(Flash *flash) {
    Backend *backend = flash->rig->backend;
    if (backend->is_host)
        free(flash->reader.rows);
    else if (flash->reader.rows)
        backend->ops->unpin(backend, flash->reader.rows, reader_bytes(flash));
    rig_close(flash->rig);
    plan_free(flash->plan);
    for (Seen kind = 0; kind < SEEN_COUNT; kind++)
        free(flash->seen[kind]);
    free(flash->table);
    free(flash);
}

// ---- Steps

static void put_inputs(Flash *flash, const void *data, DType type, size_t width, uint64_t seed) {
    const Batch *batch = &flash->plan->batch;
    float *values = NEW_ARRAY(float, batch->row_count *width), *next = values;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        for (size_t i = span->first_position * width;
             i < (span->first_position + span->length) * width; i++)
            *next++ = rounded_to(flash->shape.type, random_value(1000 * seed + span->slot, i));
    rig_put(flash->rig, (void *)data, type, values, batch->row_count * width);
    free(values);
}

// One from each of `budget` equal runs of the whole pools; nonsense where it must not be read.
static void put_selection(Flash *flash) {
    const Batch *batch = &flash->plan->batch;
    const Selection selection = flash->attention.selection;
    const size_t count = (size_t)batch->row_count * selection.budget;
    int32_t *pools = NEW_ARRAY(int32_t, count), *next = pools;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        for (int position = span->first_position; position < span->first_position + span->length;
             position++) {
            const int64_t whole = (position + 1) / selection.pool;
            for (int i = 0; i < selection.budget; i++) {
                const int first = (int)(i * whole / selection.budget);
                const int run = (int)((i + 1) * whole / selection.budget) - first;
                *next++ =
                    whole > selection.budget ? first + random_below(position, i, run) : 1 << 24;
            }
        }
    }
    Error err;
    assert_true(flash->rig->ops->upload(flash->rig->backend, (void *)selection.pools, pools,
                                        count * sizeof *pools, &err));
    free(pools);
}

const Batch *flash_prepare(Flash *flash, const int *lengths, int count) {
    const FlashShape *shape = &flash->shape;
    plan_clear(flash->plan);
    for (int slot = 0; slot < count; slot++)
        if (lengths[slot] > 0)
            plan_span(flash->plan, slot, lengths[slot]);
    const Batch *batch = plan_batch(flash->plan);
    for (size_t i = 0; i < COUNT_OF(flash->junctions); i++)
        put_inputs(flash, flash->junctions[i].residual, DTYPE_F32, shape->hidden, 10 + i);
    put_inputs(flash, flash->index.residual, DTYPE_F32, shape->hidden, 1);
    if (shape->index.learned)
        put_inputs(flash, flash->index.queries, flash->rig->backend->activation_type,
                   (size_t)shape->index.heads * shape->index.size, 2);
    put_selection(flash);
    return batch;
}

static void trunk(void *context) {
    const Flash *flash = context;
    Backend *backend = flash->rig->backend;
    for (size_t i = 0; i < COUNT_OF(flash->junctions); i++) {
        backend->ops->streams(backend, &flash->junctions[i]);
        if (flash->junctions[i].collapse == COLLAPSE_NONE)
            backend->ops->ngrams(backend, &flash->ngrams);
    }
    backend->ops->index(backend, &flash->index);
    backend->ops->attention_input(backend, &flash->attention_input);
    backend->ops->attention(backend, &flash->attention);
}

// A choice keeps the bits of its integers.
static void remember(Flash *flash, Seen kind, const void *data, DType type) {
    const Batch *batch = &flash->plan->batch;
    const size_t width = width_of(&flash->shape, kind);
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        const char *from = (const char *)data + span->first_row * width * dtype_size(type);
        float *to = seen_at(flash, kind, span->slot, span->first_position);
        Error err;
        if (kind == SEEN_CHOICE)
            assert_true(flash->rig->ops->download(flash->rig->backend, to, from,
                                                  span->length * width * sizeof(int32_t), &err));
        else
            rig_get(flash->rig, to, from, type, span->length * width);
    }
}

void flash_advance(Flash *flash, const int *lengths, int count) {
    Rig *rig = flash->rig;
    const Batch *batch = flash_prepare(flash, lengths, count);
    rig->ops->begin_step(rig->backend, batch);
    rig->ops->forward(rig->backend, trunk, flash);
    rig_end_step(rig);
    rig_wait(rig);
    remember(flash, SEEN_FIRST, flash->junctions[0].input, DTYPE_F32);
    remember(flash, SEEN_SECOND, flash->junctions[2].input, DTYPE_F32);
    remember(flash, SEEN_MEAN, flash->junctions[3].input, DTYPE_F32);
    remember(flash, SEEN_ATTENTION, flash->attention.output, rig->backend->activation_type);
    remember(flash, SEEN_CHOICE, flash->index.chosen, DTYPE_I32);
}

// ---- Comparing

static double relative_error(const float *actual, const float *expected, int count) {
    double errors = 0, squares = 0;
    for (int i = 0; i < count; i++) {
        errors += pow(actual[i] - expected[i], 2);
        squares += pow(expected[i], 2);
    }
    return sqrt(errors / squares);
}

static double share_missed(const float *actual, const float *expected, int count, uint32_t whole) {
    int found = 0;
    for (int i = 0, other = 0; i < count; i++) {
        const uint32_t pool = bits_of_float(actual[i]);
        if (pool >= whole || (i > 0 && pool <= bits_of_float(actual[i - 1])))
            test_fail("choice %d is pool %u, which is out of order or not below %u", i, pool,
                      whole);
        while (other < count - 1 && bits_of_float(expected[other]) < pool)
            other++;
        found += bits_of_float(expected[other]) == pool;
    }
    return 1 - (double)found / count;
}

void flash_compare(const Flash *actual, const Flash *expected, const double bounds[SEEN_COUNT]) {
    const FlashShape *shape = &actual->shape;
    double missed = 0;
    int choices = 0;
    for (int slot = 0; slot < shape->sequences; slot++) {
        for (int position = 0; position < actual->plan->sequences[slot].length; position++) {
            for (Seen kind = 0; kind < SEEN_CHOICE; kind++) {
                const double error =
                    relative_error(seen_at(actual, kind, slot, position),
                                   seen_at(expected, kind, slot, position), width_of(shape, kind));
                if (!(error <= bounds[kind]))
                    test_fail("output %d of sequence %d at %d is off by %g, above %g", kind, slot,
                              position, error, bounds[kind]);
            }
            const int whole = (position + 1) / shape->index.pool;
            if (whole <= shape->index.budget)
                continue;
            missed += share_missed(seen_at(actual, SEEN_CHOICE, slot, position),
                                   seen_at(expected, SEEN_CHOICE, slot, position),
                                   shape->index.budget, whole);
            choices++;
        }
    }
    if (choices == 0 || missed > bounds[SEEN_CHOICE] * choices)
        test_fail("%d choices miss %g of their pools", choices, missed / choices);
}
