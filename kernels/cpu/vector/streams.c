// The operation between the sublayers of a model with residual streams: loops over the rows, with
// the products between them.
#include "kernels/cpu/spare.h"
#include "kernels/cpu/vector/rows.h"

typedef struct {
    const StreamsOp *op;
    int count, hidden, rank;
    size_t wide, projected; // the widths of the streams, and of their products
    StreamsRoom room;
} Job;

static void spread(const Job *job, int row) {
    const StreamsOp *op = job->op;
    const StreamShares *shares = &op->kept[row];
    const int hidden = job->hidden;
    float *streams = op->streams + row * job->wide, *residual = op->residual + (size_t)row * hidden;
    for (int i = 0; i < hidden; i += LANES) {
        const Vec output = vec_load_within(residual, i, hidden, 0);
        Vec old[MAX_STREAMS] = {0};
        for (int s = 0; s < job->count; s++)
            old[s] = vec_load_within(streams + (size_t)s * hidden, i, hidden, 0);
        for (int s = 0; s < job->count; s++) {
            Vec value = op->spread == SPREAD_COPIES ? output : output * shares->weights[s];
            if (op->spread == SPREAD_ADD)
                value += old[s];
            for (int from = 0; op->spread == SPREAD_MIX && from < job->count; from++)
                value += old[from] * shares->mixing[from][s];
            vec_store_within(streams + (size_t)s * hidden, i, hidden, value);
        }
    }
    memset(residual, 0, hidden * sizeof(float));
}

static void spread_joined(const Job *job, int row) {
    const float *joined = (const float *)job->op->joined + row * (job->hidden + job->wide);
    float *streams = job->op->streams + row * job->wide;
    for (size_t at = 0; at < job->wide; at += job->hidden)
        for (int i = 0; i < job->hidden; i++)
            streams[at + i] = joined[i] + joined[job->hidden + at + i];
    memset(job->op->residual + (size_t)row * job->hidden, 0, job->hidden * sizeof(float));
}

static void add_streams(const Job *job, int row, const float *weights) {
    const int hidden = job->hidden;
    const float *streams = job->op->streams + row * job->wide;
    for (int i = 0; i < hidden; i += LANES) {
        Vec sum = vec_of(0);
        for (int s = 0; s < job->count; s++)
            sum += vec_load_within(streams + (size_t)s * hidden, i, hidden, 0) * weights[s];
        vec_store_within(job->op->input + (size_t)row * hidden, i, hidden, sum);
    }
}

// All that comes before the products.
static void begin_row(const void *context, int row, int thread) {
    (void)thread;
    const Job *job = context;
    const StreamsOp *op = job->op;
    const float *streams = op->streams + row * job->wide;
    float *normed = job->room.normed + row * job->wide;
    if (op->spread == SPREAD_JOINED)
        spread_joined(job, row);
    else if (op->spread != SPREAD_NONE)
        spread(job, row);
    if (op->collapse == COLLAPSE_MEAN) {
        const float share = 1 / (float)job->count;
        add_streams(job, row, (float[MAX_STREAMS]){share, share, share, share});
    }
    if (op->collapse == COLLAPSE_BALANCED)
        row_normalize(normed, streams, NULL, (int)job->wide, op->norm.epsilon);
    for (size_t at = 0; op->collapse == COLLAPSE_GATED && at < job->wide; at += job->hidden)
        row_normalize(normed + at, streams + at, op->norm.weight + at, job->hidden,
                      op->norm.epsilon);
}

static void activate_row(const void *context, int row, int thread) {
    (void)thread;
    const Job *job = context;
    const float *projected = job->room.projected + row * job->projected;
    const float count = (float)job->count;
    for (int i = 0; i < job->rank; i += LANES) {
        const Vec x = vec_load_within(projected, i, job->rank, 0) / count;
        vec_store_within(job->room.inner + (size_t)row * job->rank, i, job->rank,
                         x * vec_sigmoid(x));
    }
    for (int s = 0; job->op->shares.rows > 0 && s < job->count; s++)
        job->op->kept[row].weights[s] = 2 * sigmoid_of(projected[job->op->down.rows + s] / count);
}

static void gate_row(const void *context, int row, int thread) {
    (void)thread;
    const Job *job = context;
    const int hidden = job->hidden;
    for (int i = 0; i < hidden; i += LANES) {
        Vec sum = vec_of(0);
        for (size_t at = row * job->wide; at < (row + 1) * job->wide; at += hidden)
            sum += vec_load_within(job->room.normed + at, i, hidden, 0) *
                   vec_sigmoid(vec_load_within(job->room.gates + at, i, hidden, 0));
        vec_store_within(job->op->input + (size_t)row * hidden, i, hidden, sum / (float)job->count);
    }
}

// Divides each line by its sum + floor. A line's values are `step` apart, and the lines `gap`.
static void divide_lines(float *mixing, int count, size_t step, size_t gap, float floor) {
    for (float *line = mixing; line < mixing + count * gap; line += gap) {
        float sum = 0;
        for (int i = 0; i < count; i++)
            sum += line[i * step];
        for (int i = 0; i < count; i++)
            line[i * step] /= sum + floor;
    }
}

static void balance(StreamShares *shares, const Job *job, const float *logits) {
    const StreamsOp *op = job->op;
    const int count = job->count;
    float mixing[MAX_STREAMS * MAX_STREAMS] = {0};
    for (int from = 0; from < count; from++) {
        const float *own = logits + (size_t)from * count;
        float largest = own[0];
        for (int to = 1; to < count; to++)
            largest = MAX(largest, own[to]);
        for (int to = 0; to < count; to++)
            mixing[from * MAX_STREAMS + to] = exp_of(own[to] - largest);
    }
    divide_lines(mixing, count, 1, MAX_STREAMS, 0);
    for (size_t i = 0; i < COUNT_OF(mixing); i++)
        mixing[i] += op->floor;
    for (int round = 0; round < op->rounds; round++) {
        if (round > 0)
            divide_lines(mixing, count, 1, MAX_STREAMS, op->floor);
        divide_lines(mixing, count, MAX_STREAMS, 1, op->floor);
    }
    memcpy(shares->mixing, mixing, sizeof mixing);
}

static void balance_row(const void *context, int row, int thread) {
    (void)thread;
    const Job *job = context;
    const StreamsOp *op = job->op;
    const int count = job->count;
    float *logits = job->room.projected + row * job->projected, weights[MAX_STREAMS] = {0};
    for (int i = 0; i < (2 + count) * count; i++)
        logits[i] = logits[i] * op->scales[MIN(i / count, 2)] + op->biases[i];
    for (int s = 0; s < count; s++) {
        weights[s] = sigmoid_of(logits[s]) + op->floor;
        op->kept[row].weights[s] = 2 * sigmoid_of(logits[count + s]);
    }
    balance(&op->kept[row], job, logits + (size_t)2 * count);
    add_streams(job, row, weights);
}

void cpu_streams(Backend *backend, const StreamsOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const Limits *limits = &cpu->limits;
    const Streams *shape = &limits->streams;
    const int rows = cpu->batch->row_count;
    const Job job = {op,
                     shape->count,
                     limits->hidden,
                     shape->rank,
                     (size_t)shape->count * limits->hidden,
                     streams_projected(shape),
                     streams_room(limits, cpu->work.spare)};
    const StreamsRoom *room = &job.room;
    team_for(cpu->team, rows, begin_row, &job);
    if (op->collapse == COLLAPSE_GATED) {
        const Matrix parts[] = {op->down, op->shares};
        rows_multiply(cpu, room->projected, job.projected, room->normed, NULL, parts, 2);
        team_for(cpu->team, rows, activate_row, &job);
        rows_multiply(cpu, room->gates, job.wide, room->inner, NULL, &op->up, 1);
        team_for(cpu->team, rows, gate_row, &job);
    } else if (op->collapse == COLLAPSE_BALANCED) {
        rows_multiply(cpu, room->projected, job.projected, room->normed, NULL, &op->shares, 1);
        team_for(cpu->team, rows, balance_row, &job);
    }
}
