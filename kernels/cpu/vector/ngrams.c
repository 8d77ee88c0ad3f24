// Adds a table of n-grams to the streams. A tap whose token is not in the batch looks that token's
// rows up again, and projects them as it did then.
#include "kernels/cpu/spare.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    const Cpu *cpu;
    const NgramsOp *op;
    const Ngrams *shape;
    int rows, hidden, streams;
    NgramsRoom room;
} Job;

static NgramTrace *trace_at(const Job *job, int slot, int position) {
    const int size = job->cpu->limits.block_size;
    return job->op->cache + (size_t)cpu_table(job->cpu, slot)[position / size] * size +
           position % size;
}

// The row of the batch that has the token of a tap, or -1.
static int row_of_tap(const Job *job, int row, int tap) {
    const Row *rows = job->cpu->work.rows;
    const int earlier = row - tap * job->shape->order;
    return earlier >= 0 && rows[earlier].slot == rows[row].slot ? earlier : -1;
}

static void hash_row(const void *context, int index, int thread) {
    (void)thread;
    const Job *job = context;
    const int tap = index / job->rows, heads = job->shape->heads;
    const Row *row = &job->cpu->work.rows[index % job->rows];
    const int position = row->position - tap * job->shape->order;
    const bool needed = tap == 0 || (position >= 0 && row_of_tap(job, index % job->rows, tap) < 0);
    int32_t recent[MAX_NGRAM_ORDER];
    for (int back = 0; back < MAX_NGRAM_ORDER; back++)
        recent[back] =
            back <= position ? trace_at(job, row->slot, position - back)->token : NGRAM_NONE;
    for (int head = 0; head < heads; head++)
        job->room.ids[index * heads + head] =
            needed
                ? ngram_own_row(&job->op->table, ngram_row(job->op->hash, job->shape, head, recent))
                : NGRAM_NONE;
}

static void gather_row(const void *context, int index, int thread) {
    (void)thread;
    const Job *job = context;
    const NgramsOp *op = job->op;
    const size_t width = job->shape->width, bytes = width * dtype_size(op->table.type);
    for (int i = index * job->shape->heads; i < (index + 1) * job->shape->heads; i++) {
        const int32_t id = job->room.ids[i];
        float *out = job->room.embedded + i * width;
        if (id == NGRAM_NONE)
            memset(out, 0, width * sizeof(float));
        else
            convert_floats(out, DTYPE_F32,
                           op->reader ? (const char *)op->reader->rows + i * bytes
                                      : op->table.data + ngram_row_offset(&op->table, id, bytes),
                           op->table.type, width);
    }
}

static void gate_row(const void *context, int index, int thread) {
    const Job *job = context;
    const NgramsOp *op = job->op;
    const Row *row = &job->cpu->work.rows[index];
    const int hidden = job->hidden;
    const float *value = job->room.values + (size_t)index * hidden;
    const float mean_square = row_dot(value, value, hidden) / (float)hidden;
    float *query = cpu_scratch(job->cpu, thread);
    for (int s = 0; s < job->streams; s++) {
        const size_t own = (size_t)s * hidden, at = (size_t)index * job->streams * hidden + own;
        float *key = job->room.keys + at;
        row_normalize(key, key, op->key_norm.weight + own, hidden, op->key_norm.epsilon);
        row_normalize(query, op->streams + at, op->query_norm.weight + own, hidden,
                      op->query_norm.epsilon);
        const float gate =
            sigmoid_of(ngram_gate_logit(row_dot(key, query, hidden) / sqrtf((float)hidden)));
        job->room.gates[index * job->streams + s] = gate;
        trace_at(job, row->slot, row->position)->scales[s] =
            gate / sqrtf(gate * gate * mean_square + op->convolution_norm.epsilon);
    }
}

static void add_to_stream(const void *context, int index, int thread) {
    const Job *job = context;
    const NgramsOp *op = job->op;
    const int hidden = job->hidden, taps = job->shape->taps;
    const int own = index / job->streams, s = index % job->streams;
    const Row *row = &job->cpu->work.rows[own];
    float *sums = cpu_scratch(job->cpu, thread);
    memset(sums, 0, hidden * sizeof(float));
    for (int tap = MIN(taps - 1, row->position / job->shape->order); tap >= 0; tap--) {
        const int earlier = row_of_tap(job, own, tap);
        const float *value =
            job->room.values + (size_t)(earlier >= 0 ? earlier : tap * job->rows + own) * hidden;
        const float scale =
            trace_at(job, row->slot, row->position - tap * job->shape->order)->scales[s];
        const float *weights = op->taps + (size_t)s * hidden * taps + (taps - 1 - tap);
        for (size_t i = 0; i < (size_t)hidden; i++)
            sums[i] += value[i] * scale * weights[i * taps];
    }
    float *stream = op->streams + (size_t)index * hidden;
    const float *value = job->room.values + (size_t)own * hidden;
    const float *norm = op->convolution_norm.weight + (size_t)s * hidden;
    for (int i = 0; i < hidden; i += LANES) {
        const Vec x = vec_load_within(sums, i, hidden, 0) * vec_load_within(norm, i, hidden, 0);
        const Vec gated = vec_load_within(value, i, hidden, 0) * job->room.gates[index];
        vec_store_within(stream, i, hidden,
                         vec_load_within(stream, i, hidden, 0) + (gated + x * vec_sigmoid(x)));
    }
}

void cpu_ngrams(Backend *backend, const NgramsOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const Limits *limits = &cpu->limits;
    const Ngrams *shape = &limits->ngrams;
    const int rows = cpu->batch->row_count, lookups = shape->taps * rows;
    const size_t width = (size_t)shape->heads * shape->width, hidden = limits->hidden;
    Job job = {cpu,
               op,
               shape,
               rows,
               limits->hidden,
               limits->streams.count,
               ngrams_room(limits, cpu->work.spare)};
    NgramsRoom *room = &job.room;
    for (const Row *row = cpu->work.rows; row < cpu->work.rows + rows; row++)
        trace_at(&job, row->slot, row->position)->token = row->token;
    if (op->reader) {
        op->reader->ids[0] = lookups * shape->heads;
        room->ids = op->reader->ids + 1;
    }
    team_for(cpu->team, lookups, hash_row, &job);
    if (op->reader)
        op->reader->read(op->reader);
    team_for(cpu->team, lookups, gather_row, &job);
    if (cpu->ranks > 1) // all ranks but one add zeros, so the order does not matter
        limits->collective->sum(limits->collective, room->embedded, lookups * width, DTYPE_F32);

    rows_multiply(cpu, room->keys, job.streams * hidden, room->embedded, NULL, &op->key, 1);
    for (size_t first = 0; first < (size_t)lookups; first += rows)
        rows_multiply(cpu, room->values + first * hidden, hidden, room->embedded + first * width,
                      NULL, &op->value, 1);
    team_for(cpu->team, rows, gate_row, &job);
    team_for(cpu->team, rows * job.streams, add_to_stream, &job);
}
