// project_input and recur. The latter takes the batch in blocks of rows, each in three loops: over
// rows for the convolutions, over heads for the scan, and over rows again for the gate and the
// norm.
#include "kernels/recurrence.h"

#include "kernels/cpu/vector/rows.h"
#include "kernels/cpu/vector/scan.h"

void cpu_project_input(Backend *backend, const ProjectInputOp *op) {
    size_t width = op->spare;
    for (int i = 0; i < op->count; i++)
        width += op->parts[i].rows;
    rows_multiply(cpu_of(backend), op->output, width, op->residual, &op->norm, op->parts,
                  op->count);
}

// The part of a span that lies in the block.
typedef struct {
    int first_row, length;
    const float *from; // a record, or NULL for zeros
    float *to;
    int drafts; // rows that follow, and leave no trace in `to`
} Run;

typedef struct {
    const Cpu *cpu;
    const RecurOp *op;
    const Recurrence *shape;
    int first, count; // the block's rows
    int run_count;
    Run runs[BLOCK_ROWS];
    const Run *run_of_row[BLOCK_ROWS];
} Job;

static int channels_of(const Recurrence *shape, Signal signal) {
    return signal < SIGNAL_VALUE ? shape->key_size : shape->heads * shape->value_size;
}

// Where a convolved signal starts among its group's channels.
static size_t first_channel(const Recurrence *shape, Signal signal) {
    return (size_t)signal * shape->key_size;
}

static const float *input_at(const Job *job, int row, int group, Signal signal) {
    const Columns *columns = &job->op->signals[signal];
    return (const float *)job->op->input + (size_t)row * job->op->width + columns->first +
           (size_t)group * columns->stride;
}

static float *output_at(const Job *job, int row, int group) {
    const size_t place = (size_t)row * job->shape->groups + group;
    return (float *)job->op->output + place * channels_of(job->shape, SIGNAL_VALUE);
}

static float *token_at(const Job *job, int row, int group) {
    const size_t place = (size_t)group * job->count + row - job->first;
    return job->cpu->work.scan_tokens + place * token_floats(job->shape);
}

static float *taps_at(const Job *job, int group, int tap, Signal signal) {
    const Recurrence *shape = job->shape;
    return job->cpu->work.taps + (group * shape->taps + tap) * record_channels(shape) +
           first_channel(shape, signal);
}

// Where the input of `age` tokens before a run is in a record.
static size_t history_offset(const Recurrence *shape, int group, int age, Signal signal) {
    return record_history_offset(shape, group) + (shape->taps - 1 - age) * record_channels(shape) +
           first_channel(shape, signal);
}

// A signal's input at a row of a run, or a little before the run. NULL stands for zeros.
static const float *signal_at(const Job *job, const Run *run, int row, int group, Signal signal) {
    if (row >= run->first_row)
        return input_at(job, row, group, signal);
    return run->from ? run->from + history_offset(job->shape, group, run->first_row - row, signal)
                     : NULL;
}

INLINE Vec vec_silu(Vec x) {
    return x / (1 + vec_exp(-x));
}

// log(1 + e^x) = max(x, 0) + 2 atanh(z), where z = e / (2 + e) and e = e^-|x|. As z is at most a
// third, the series is short.
static Vec vec_softplus(Vec x) {
    const Vec e = vec_exp(-vec_max(x, -x)), z = e / (2 + e);
    Vec series = vec_of(0);
    for (int odd = 15; odd >= 1; odd -= 2)
        series = vec_fma(series, z * z, vec_of(2.0F / odd));
    return vec_fma(series, z, vec_max(vec_of(0), x));
}

// Turns [channel][tap] into [tap][channel], so that lanes are channels.
static void arrange_taps(const void *context, int group, int thread) {
    (void)thread;
    const Job *job = context;
    const size_t taps = job->shape->taps;
    for (Signal signal = 0; signal < CONVOLVED_SIGNALS; signal++) {
        const size_t channels = channels_of(job->shape, signal);
        const float *from = job->op->convolutions[signal].taps + group * channels * taps;
        for (int tap = 0; tap < job->shape->taps; tap++) {
            float *to = taps_at(job, group, tap, signal);
            for (size_t c = 0; c < channels; c++)
                to[c] = from[c * taps + tap];
        }
    }
}

static void convolve(float *out, const Job *job, int row, int group, Signal signal) {
    const int taps = job->shape->taps, channels = channels_of(job->shape, signal);
    const Run *run = job->run_of_row[row - job->first];
    const float *inputs[MAX_TAPS], *weights[MAX_TAPS];
    for (int tap = 0; tap < taps; tap++) {
        inputs[tap] = signal_at(job, run, row - (taps - 1 - tap), group, signal);
        weights[tap] = taps_at(job, group, tap, signal);
    }
    const float *bias = job->op->convolutions[signal].bias;
    for (int c = 0; c < channels; c += LANES) {
        Vec sum =
            bias ? vec_load_within(bias + (size_t)group * channels, c, channels, 0) : vec_of(0);
        for (int tap = 0; tap < taps; tap++) {
            const Vec x = inputs[tap] ? vec_load_within(inputs[tap], c, channels, 0) : vec_of(0);
            sum = vec_fma(x, vec_load_within(weights[tap], c, channels, 0), sum);
        }
        vec_store_within(out, c, channels, vec_silu(sum));
    }
}

// Gives x this length, or a little less.
static void set_length(float *x, int count, float length) {
    const float scale =
        product_norm_scale(x, count, RECURRENCE_LENGTH_EPSILON / count) * (length / sqrtf(count));
    for (int i = 0; i < count; i += LANES)
        vec_store_within(x, i, count, vec_load_within(x, i, count, 0) * scale);
}

// Kimi's part of a token, which begins at `decays`.
static void fade_channels(float *decays, const float *key, const Job *job, int row, int head) {
    const int size = job->shape->key_size;
    const float least = job->shape->least_log_decay;
    const float *steps = input_at(job, row, head, SIGNAL_STEP);
    const float *biases = job->op->step_biases + (size_t)head * size;
    const Vec rate = vec_exp(vec_of(job->op->rates[head]));
    decays[0] = 1;
    decays[1] = vec_sigmoid(vec_of(*input_at(job, row, head, SIGNAL_STRENGTH)))[0];
    for (int i = 0; i < size; i += LANES) {
        const Vec step = vec_load_within(steps, i, size, 0) + vec_load_within(biases, i, size, 0);
        const Vec fade =
            vec_exp(least < 0 ? least * vec_sigmoid(rate * step) : -rate * vec_softplus(step));
        vec_store_within(decays + 2, i, size, fade);
        vec_store_within(decays + 2 + size, i, size, fade * vec_load_within(key, i, size, 0));
    }
}

// Leaves a token as records.h has it, and its values in the output.
static void prepare_token(const void *context, int index, int thread) {
    (void)thread;
    const Job *job = context;
    const Recurrence *shape = job->shape;
    const int row = job->first + index % job->count, group = index / job->count;
    const int heads = shape->heads;
    float *query = token_at(job, row, group), *key = query + shape->key_size;
    float *decays = key + shape->key_size, *weights = decays + heads;
    convolve(query, job, row, group, SIGNAL_QUERY);
    convolve(key, job, row, group, SIGNAL_KEY);
    convolve(output_at(job, row, group), job, row, group, SIGNAL_VALUE);
    if (shape->kind != RECURRENCE_MAMBA2) {
        set_length(query, shape->key_size, 1 / sqrtf(shape->key_size));
        set_length(key, shape->key_size, 1);
    }
    if (shape->kind == RECURRENCE_KIMI) {
        fade_channels(decays, key, job, row, group);
        return;
    }
    const size_t first_head = (size_t)group * heads;
    for (int h = 0; h < heads; h += LANES) {
        const Vec step =
            vec_softplus(vec_load_within(input_at(job, row, group, SIGNAL_STEP), h, heads, 0) +
                         vec_load_within(job->op->step_biases + first_head, h, heads, 0));
        const Vec rate = vec_exp(vec_load_within(job->op->rates + first_head, h, heads, 0));
        vec_store_within(decays, h, heads, vec_exp(-rate * step));
        Vec weight = step;
        if (shape->kind != RECURRENCE_MAMBA2)
            weight = vec_sigmoid(
                vec_load_within(input_at(job, row, group, SIGNAL_STRENGTH), h, heads, 0));
        vec_store_within(weights, h, heads, weight);
    }
}

// The oldest input goes first, so that a record can take its own place.
static void keep_history(const Job *job, const Run *run, int group) {
    for (int age = job->shape->taps - 1; age >= 1; age--) {
        for (Signal signal = 0; signal < CONVOLVED_SIGNALS; signal++) {
            const float *from =
                signal_at(job, run, run->first_row + run->length - age, group, signal);
            float *to = run->to + history_offset(job->shape, group, age, signal);
            const size_t bytes = channels_of(job->shape, signal) * sizeof *to;
            if (from)
                memcpy(to, from, bytes);
            else
                memset(to, 0, bytes);
        }
    }
}

static void scan_run(const void *context, int index, int thread) {
    const Job *job = context;
    const Recurrence *shape = job->shape;
    const int heads = shape->groups * shape->heads, head = index % heads;
    const int group = head / shape->heads, member = head % shape->heads;
    const Run *run = &job->runs[index / heads];
    const size_t matrix = head * record_matrix_floats(shape);
    Scan scan = {
        .shape = shape,
        .head = member,
        .length = run->length,
        .from = run->from ? run->from + matrix : NULL,
        .to = run->to + matrix,
        .tokens = token_at(job, run->first_row, group),
        .values = output_at(job, run->first_row, group) + (size_t)member * shape->value_size,
        .stride = (size_t)heads * shape->value_size,
        .skip = shape->kind == RECURRENCE_MAMBA2 ? job->op->skips[head] : 0,
    };
    scan_head(&scan);
    if (member == 0)
        keep_history(job, run, group);
    if (run->drafts == 0)
        return;
    scan.tokens += scan.length * token_floats(shape);
    scan.values += scan.length * scan.stride;
    scan.length = run->drafts;
    scan.from = scan.to;
    scan.to = cpu_scratch(job->cpu, thread);
    scan_head(&scan);
}

static void apply_gate(float *y, const float *gates, int count, bool sigmoid) {
    for (int i = 0; i < count; i += LANES) {
        const Vec gate = vec_load_within(gates, i, count, 0);
        vec_store_within(y, i, count,
                         vec_load_within(y, i, count, 0) *
                             (sigmoid ? vec_sigmoid(gate) : vec_silu(gate)));
    }
}

static void normalize(float *y, const float *weight, int count, float epsilon) {
    const float scale = product_norm_scale(y, count, epsilon);
    for (int i = 0; i < count; i += LANES)
        vec_store_within(y, i, count,
                         vec_load_within(y, i, count, 0) * scale *
                             vec_load_within(weight, i, count, 0));
}

static void finish_token(const void *context, int index, int thread) {
    (void)thread;
    const Job *job = context;
    const Recurrence *shape = job->shape;
    const Norm *norm = &job->op->norm;
    const int row = job->first + index / shape->groups, group = index % shape->groups;
    const int width = channels_of(shape, SIGNAL_VALUE);
    float *y = output_at(job, row, group);
    for (int at = 0; shape->kind != RECURRENCE_MAMBA2 && at < width; at += shape->value_size)
        normalize(y + at, norm->weight, shape->value_size, norm->epsilon);
    apply_gate(y, input_at(job, row, group, SIGNAL_GATE), width, shape->sigmoid_gate);
    if (shape->kind == RECURRENCE_MAMBA2)
        normalize(y, norm->weight + (size_t)group * width, width, norm->epsilon);
}

// A span that began in an earlier block goes on from the record that it left there. Drafts leave
// none, so the block ends early rather than part them from the row before them.
static void find_runs(Job *job) {
    const Batch *batch = job->cpu->batch;
    const size_t floats = record_floats(job->shape);
    float *records = job->op->states;
    job->run_count = 0;
    for (int s = 0; s < batch->span_count; s++) {
        const Span *span = &batch->spans[s];
        const int begin = MAX(span->first_row, job->first);
        const int last = span->first_row + span->length - 1, limit = job->first + job->count;
        if (last - span->drafts < limit && limit <= last)
            job->count = last - span->drafts - job->first;
        const int end = MIN(last + 1, job->first + job->count);
        const int drafts = end > last ? span->drafts : 0;
        if (begin >= end)
            continue;
        const int from = begin > span->first_row ? span->state_to : span->state_from;
        Run *run = &job->runs[job->run_count++];
        *run =
            (Run){begin, end - begin - drafts, from == STATE_EMPTY ? NULL : records + from * floats,
                  records + span->state_to * floats, drafts};
        for (int row = begin; row < end; row++)
            job->run_of_row[row - job->first] = run;
    }
}

void cpu_recur(Backend *backend, const RecurOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const Recurrence *shape = &cpu->limits.recurrence;
    if (shape->groups == 0)
        return;
    Job job = {cpu, op, shape};
    team_for(cpu->team, shape->groups, arrange_taps, &job);
    for (; job.first < cpu->batch->row_count; job.first += job.count) {
        job.count = MIN(BLOCK_ROWS, cpu->batch->row_count - job.first);
        find_runs(&job);
        team_for(cpu->team, job.count * shape->groups, prepare_token, &job);
        team_for(cpu->team, job.run_count * shape->groups * shape->heads, scan_run, &job);
        team_for(cpu->team, job.count * shape->groups, finish_token, &job);
    }
}
