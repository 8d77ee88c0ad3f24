#include "tests/ops/mixer.h"

#include <math.h>

#include "tests/ops/coded.h"
#include "tests/ops/random.h"

#define NORM_EPSILON 1e-5F

// ---- The whole model's parameters and inputs. Channels and heads count from its first group.

typedef enum { TAPS, BIASES, RATES, STEP_BIASES, SKIPS, NORM_WEIGHTS } Parameter;

static float parameter(Parameter which, Signal signal, size_t index) {
    const float value = random_value(100 + 10 * which + signal, index);
    // Some heads remember hundreds of tokens, and some forget all at once.
    static const float rates[] = {-4, 0, -1.5F, 4, -6};
    return which == RATES          ? rates[index % COUNT_OF(rates)] + value / 8
           : which == NORM_WEIGHTS ? 1 + value / 4
           : which == TAPS         ? value / 2
                                   : value;
}

static int channels_of(const Recurrence *shape, Signal signal) {
    if (signal == SIGNAL_STRENGTH && shape->kind == RECURRENCE_MAMBA2)
        return 0;
    if (signal == SIGNAL_STEP)
        return recurrence_steps(shape);
    return signal <= SIGNAL_KEY    ? shape->key_size
           : signal <= SIGNAL_GATE ? shape->heads * shape->value_size
                                   : shape->heads;
}

static float input_of(DType type, int sequence, int position, Signal signal, size_t channel) {
    if (position < 0)
        return 0;
    const float value =
        random_value(1000 + sequence * SIGNAL_COUNT + signal, position * 0x100000000U + channel);
    return rounded_to(type, signal == SIGNAL_STEP ? 3 * value : value);
}

// ---- The reference

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void scale(double *x, int count, double factor) {
    for (int i = 0; i < count; i++)
        x[i] *= factor;
}

static void read_signal(double *out, const MixerPlan *plan, int sequence, int position, int group,
                        Signal signal) {
    const int channels = channels_of(&plan->shape, signal), taps = plan->shape.taps;
    for (int c = 0; c < channels; c++) {
        const size_t channel = (size_t)group * channels + c;
        if (signal >= CONVOLVED_SIGNALS) {
            out[c] = input_of(plan->type, sequence, position, signal, channel);
            continue;
        }
        double sum = plan->shape.kind == RECURRENCE_MAMBA2 ? parameter(BIASES, signal, channel) : 0;
        for (int age = 0; age < taps; age++)
            sum += (double)parameter(TAPS, signal, channel * taps + taps - 1 - age) *
                   input_of(plan->type, sequence, position - age, signal, channel);
        out[c] = sum * sigmoid(sum);
    }
}

static double step_of(const Recurrence *shape, double *const signals[], int group, int member,
                      int channel) {
    const int own = shape->kind == RECURRENCE_KIMI ? channel : member;
    return signals[SIGNAL_STEP][own] +
           parameter(STEP_BIASES, 0, group * recurrence_steps(shape) + own);
}

// `matrix` is S transposed.
static void step_head(double *y, double *matrix, const Recurrence *shape, double *const signals[],
                      int group, int member) {
    const int keys = shape->key_size, head = group * shape->heads + member;
    const double *q = signals[SIGNAL_QUERY], *k = signals[SIGNAL_KEY];
    const double t = log1p(exp(step_of(shape, signals, group, member, 0)));
    for (int i = 0; i < keys; i++) {
        const double step = step_of(shape, signals, group, member, i);
        const double rate = exp((double)parameter(RATES, 0, head)), least = shape->least_log_decay;
        const double decay =
            exp(least < 0 ? least * sigmoid(rate * step) : -rate * log1p(exp(step)));
        for (int j = 0; j < shape->value_size; j++)
            matrix[j * keys + i] *= decay;
    }
    for (int j = 0; j < shape->value_size; j++) {
        double *column = matrix + (size_t)j * keys;
        const double v = signals[SIGNAL_VALUE][member * shape->value_size + j];
        const bool is_mamba = shape->kind == RECURRENCE_MAMBA2;
        const double change =
            is_mamba ? t * v
                     : sigmoid(signals[SIGNAL_STRENGTH][member]) * (v - dot(column, k, keys));
        for (int i = 0; i < keys; i++)
            column[i] += k[i] * change;
        y[j] = dot(column, q, keys) + (is_mamba ? parameter(SKIPS, 0, head) * v : 0);
    }
}

static void normalize(double *y, int count, size_t first_weight) {
    scale(y, count, 1 / sqrt(dot(y, y, count) / count + NORM_EPSILON));
    for (int i = 0; i < count; i++)
        y[i] *= parameter(NORM_WEIGHTS, 0, first_weight + i);
}

static void step_group(double *y, double *matrices, const Recurrence *shape,
                       double *const signals[], int group) {
    const int keys = shape->key_size, values = shape->value_size, width = shape->heads * values;
    double *q = signals[SIGNAL_QUERY], *k = signals[SIGNAL_KEY];
    if (shape->kind != RECURRENCE_MAMBA2) {
        scale(q, keys, 1 / sqrt(dot(q, q, keys) + 1e-6) / sqrt(keys));
        scale(k, keys, 1 / sqrt(dot(k, k, keys) + 1e-6));
    }
    for (int h = 0; h < shape->heads; h++) {
        double *own = y + (size_t)h * values;
        step_head(own, matrices + (size_t)h * keys * values, shape, signals, group, h);
        if (shape->kind != RECURRENCE_MAMBA2)
            normalize(own, values, 0);
    }
    for (int i = 0; i < width; i++)
        y[i] *=
            (shape->sigmoid_gate ? 1 : signals[SIGNAL_GATE][i]) * sigmoid(signals[SIGNAL_GATE][i]);
    if (shape->kind == RECURRENCE_MAMBA2)
        normalize(y, width, (size_t)group * width);
}

// [length][width], for the caller to free.
static double *expected_outputs(const MixerPlan *plan, int sequence, int length) {
    const Recurrence *shape = &plan->shape;
    const size_t width = channels_of(shape, SIGNAL_VALUE);
    double *outputs = NEW_ARRAY(double, width * shape->groups * length);
    double *signals[SIGNAL_COUNT];
    for (Signal signal = 0; signal < SIGNAL_COUNT; signal++)
        signals[signal] = NEW_ARRAY(double, width + shape->key_size);
    for (int g = 0; g < shape->groups; g++) {
        const int group = plan->first_group + g;
        double *matrices = NEW_ARRAY(double, shape->key_size *width);
        for (int position = 0; position < length; position++) {
            for (Signal signal = 0; signal < SIGNAL_COUNT; signal++)
                read_signal(signals[signal], plan, sequence, position, group, signal);
            step_group(outputs + (position * shape->groups + g) * width, matrices, shape, signals,
                       group);
        }
        free(matrices);
    }
    for (Signal signal = 0; signal < SIGNAL_COUNT; signal++)
        free(signals[signal]);
    return outputs;
}

// ---- The layer

static MixerPlan with_defaults(MixerPlan plan) {
    plan.max_rows = plan.max_rows ? plan.max_rows : 256;
    plan.max_length = plan.max_length ? plan.max_length : 512;
    plan.sequences = plan.sequences ? plan.sequences : 8;
    plan.hidden = plan.hidden ? plan.hidden : 128;
    return plan;
}

Limits mixer_limits(const MixerPlan *plan) {
    static const Collective alone = {0, 1};
    const MixerPlan full = with_defaults(*plan);
    return (Limits){
        .type = full.type,
        .max_rows = full.max_rows,
        .max_slots = full.sequences,
        .max_length = full.max_length,
        .block_size = 16,
        .max_logit_rows = 1,
        .hidden = full.hidden,
        .vocab = 16,
        .sampled_vocab = 16,
        .vocab_shard = 16,
        .heads = {.query = 1, .kv = 1, .group = 1, .size = 64},
        .collective = &alone,
        .recurrence = full.shape,
    };
}

static const float *put_parameter(Rig *rig, Parameter which, Signal signal, size_t first,
                                  size_t count) {
    float *values = NEW_ARRAY(float, count), *data = rig_alloc(rig, count * sizeof *data);
    for (size_t i = 0; i < count; i++)
        values[i] = parameter(which, signal, first + i);
    rig_put(rig, data, DTYPE_F32, values, count);
    free(values);
    return data;
}

// This rank's share of a parameter with `each` values for a group. An interleaved
// layer's are aligned to a float alone.
static const float *put_groups(const Mixer *mixer, Parameter which, Signal signal, size_t each) {
    const size_t first = mixer->plan.first_group * each, count = mixer->plan.shape.groups * each;
    const size_t lead = mixer->plan.interleaved;
    return put_parameter(mixer->rig, which, signal, first - lead, count + lead) + lead;
}

// The wide signals come first, and then those of one value a head.
static void lay_out_input(RecurOp *op, const MixerPlan *plan) {
    const Recurrence *shape = &plan->shape;
    const Signal parts[] = {
        SIGNAL_QUERY, shape->kind == RECURRENCE_KIMI ? SIGNAL_STRENGTH : SIGNAL_STEP, SIGNAL_COUNT};
    for (int part = 0; part < 2; part++) {
        int stride = 0, used = 0;
        for (Signal signal = parts[part]; signal < parts[part + 1]; signal++)
            stride += channels_of(shape, signal);
        for (Signal signal = parts[part]; signal < parts[part + 1]; signal++) {
            const int channels = channels_of(shape, signal);
            op->signals[signal] = plan->interleaved
                                      ? (Columns){op->width + used, stride}
                                      : (Columns){op->width + used * shape->groups, channels};
            used += channels;
        }
        op->width += ROUND_UP(stride * shape->groups, 16);
    }
}

Mixer *mixer_open(Backend *backend, const MixerPlan *given) {
    const Limits limits = mixer_limits(given);
    Mixer *mixer = NEW(Mixer);
    *mixer = (Mixer){with_defaults(*given), rig_open(backend, &limits)};
    const MixerPlan *plan = &mixer->plan;
    const Recurrence *shape = &plan->shape;
    const bool is_mamba = shape->kind == RECURRENCE_MAMBA2;
    const size_t values = channels_of(shape, SIGNAL_VALUE);
    const size_t column_bytes = plan->max_rows * dtype_size(backend->activation_type);
    mixer->width = shape->groups * (int)values;
    mixer->outputs = NEW_ARRAY(float, (size_t)plan->sequences * plan->max_length * mixer->width);

    RecurOp *op = &mixer->op;
    lay_out_input(op, plan);
    op->input = rig_alloc(mixer->rig, op->width * column_bytes);
    op->output = rig_alloc(mixer->rig, mixer->width * column_bytes);
    op->states =
        rig_alloc(mixer->rig, backend->ops->state_record_bytes(backend) * 2 * plan->sequences);
    for (Signal signal = 0; signal < CONVOLVED_SIGNALS; signal++) {
        const size_t channels = channels_of(shape, signal);
        op->convolutions[signal] =
            (Convolution){put_groups(mixer, TAPS, signal, channels * shape->taps),
                          is_mamba ? put_groups(mixer, BIASES, signal, channels) : NULL};
    }
    op->rates = put_groups(mixer, RATES, 0, shape->heads);
    op->step_biases = put_groups(mixer, STEP_BIASES, 0, recurrence_steps(shape));
    op->skips = is_mamba ? put_groups(mixer, SKIPS, 0, shape->heads) : NULL;
    op->norm = (Norm){is_mamba ? put_groups(mixer, NORM_WEIGHTS, 0, values)
                               : put_parameter(mixer->rig, NORM_WEIGHTS, 0, 0, shape->value_size),
                      NORM_EPSILON};
    return mixer;
}

void mixer_close(Mixer *mixer) {
    rig_close(mixer->rig);
    free(mixer->outputs);
    free(mixer);
}

float *mixer_outputs(const Mixer *mixer, int sequence) {
    return mixer->outputs + (size_t)sequence * mixer->plan.max_length * mixer->width;
}

// What no signal has is NaN.
void mixer_put_inputs(const Mixer *mixer, const Stretch *stretches, int count) {
    const MixerPlan *plan = &mixer->plan;
    const size_t floats = (size_t)plan->max_rows * mixer->op.width;
    float *inputs = NEW_ARRAY(float, floats), *row = inputs;
    memset(inputs, 0xff, floats * sizeof *inputs);
    for (const Stretch *s = stretches; s < stretches + count; s++) {
        for (int i = 0; i < s->length; i++, row += mixer->op.width) {
            for (Signal signal = 0; signal < SIGNAL_COUNT; signal++) {
                const int channels = channels_of(&plan->shape, signal);
                const Columns *at = &mixer->op.signals[signal];
                for (int c = 0; c < channels * plan->shape.groups; c++)
                    row[at->first + c / channels * at->stride + c % channels] =
                        input_of(plan->type, s->sequence, s->position + i, signal,
                                 (size_t)plan->first_group * channels + c);
            }
        }
    }
    rig_put(mixer->rig, (void *)mixer->op.input, mixer->rig->backend->activation_type, inputs,
            floats);
    free(inputs);
}

static void run_step(Rig *rig, const Span *spans, int count, void (*trunk)(void *), void *context) {
    const int rows = spans[count - 1].first_row + spans[count - 1].length;
    int32_t *tokens = NEW_ARRAY(int32_t, rows);
    const Batch batch = {.span_count = count, .spans = spans, .row_count = rows, .tokens = tokens};
    rig->ops->begin_step(rig->backend, &batch);
    rig->ops->forward(rig->backend, trunk, context);
    rig_end_step(rig);
    rig_wait(rig);
    free(tokens);
}

static void recur(void *context) {
    const Mixer *mixer = context;
    mixer->rig->ops->recur(mixer->rig->backend, &mixer->op);
}

void mixer_step(Mixer *mixer, const Stretch *stretches, int count) {
    const DType type = mixer->rig->backend->activation_type;
    const size_t width = mixer->width;
    Span spans[MIXER_SEQUENCES] = {0};
    for (int i = 0, row = 0; i < count; row += stretches[i++].length) {
        const Stretch *s = &stretches[i];
        spans[i] = (Span){i, row, s->length, s->position, s->from, s->to};
    }
    mixer_put_inputs(mixer, stretches, count);
    rig_fill(mixer->rig, mixer->op.output, 0xff, mixer->plan.max_rows * width * dtype_size(type));
    run_step(mixer->rig, spans, count, recur, mixer);
    for (int i = 0; i < count; i++) {
        const Stretch *s = &stretches[i];
        rig_get(mixer->rig, mixer_outputs(mixer, s->sequence) + s->position * width,
                (char *)mixer->op.output + spans[i].first_row * width * dtype_size(type), type,
                s->length * width);
        mixer->lengths[s->sequence] = s->position + s->length;
        mixer->records[s->sequence] = s->to;
    }
    mixer->steps++;
}

void mixer_advance(Mixer *mixer, const int *lengths, int count) {
    Stretch stretches[MIXER_SEQUENCES];
    int used = 0;
    for (int i = 0; i < count; i++) {
        const int position = mixer->lengths[i];
        const int from = position > 0 ? mixer->records[i] : STATE_EMPTY;
        const int to = position > 0 ? from ^ ((mixer->steps + i) % 3 == 0) : 2 * i;
        if (lengths[i] > 0)
            stretches[used++] = (Stretch){i, position, lengths[i], from, to};
    }
    if (used > 0)
        mixer_step(mixer, stretches, used);
}

void mixer_advance_at_random(Mixer *mixer, int count, int length, uint64_t seed) {
    static const int longest[] = {1, 1, 2, 5, 20, 90};
    for (int draw = 0, left = 1; left > 0;) {
        int lengths[MIXER_SEQUENCES] = {0}, room = mixer->plan.max_rows;
        left = 0;
        for (int i = 0; i < count; i++, draw += 2) {
            const int most = longest[random_below(seed, draw, COUNT_OF(longest))];
            const int wanted = random_below(seed, draw + 1, most + 1);
            lengths[i] = MIN(wanted, MIN(room, length - mixer->lengths[i]));
            room -= lengths[i];
            left += length - mixer->lengths[i];
        }
        mixer_advance(mixer, lengths, count);
    }
}

// ---- The checks

static double check_row(const float *actual, const double *expected, int width, double bound,
                        int sequence, int position) {
    const double size = sqrt(dot(expected, expected, width) / width);
    assert_true(size > 1e-3);
    double squares = 0;
    for (int i = 0; i < width; i++) {
        const double error = fabs(actual[i] - expected[i]);
        if (!(error <= 10 * bound * (fabs(expected[i]) + size)))
            test_fail("sequence %d, token %d, column %d is %g, not %g", sequence, position, i,
                      actual[i], expected[i]);
        squares += error * error;
    }
    const double error = sqrt(squares / width) / size;
    if (error > bound)
        test_fail("sequence %d, token %d is off by %g, more than %g", sequence, position, error,
                  bound);
    return error;
}

double mixer_check(const Mixer *mixer, double bound) {
    double sum = 0;
    int rows = 0;
    for (int s = 0; s < mixer->plan.sequences; s++) {
        double *expected = expected_outputs(&mixer->plan, s, mixer->lengths[s]);
        for (int position = 0; position < mixer->lengths[s]; position++) {
            const size_t at = (size_t)position * mixer->width;
            sum += check_row(mixer_outputs(mixer, s) + at, expected + at, mixer->width, bound, s,
                             position);
            rows++;
        }
        free(expected);
    }
    assert_true(rows > 0);
    return sum / rows;
}

void mixer_check_bits(const Mixer *part, const Mixer *whole) {
    const size_t offset = (size_t)(part->plan.first_group - whole->plan.first_group) *
                          channels_of(&whole->plan.shape, SIGNAL_VALUE);
    for (int s = 0; s < part->plan.sequences; s++) {
        assert_true(part->lengths[s] <= whole->lengths[s]);
        for (size_t position = 0; position < (size_t)part->lengths[s]; position++) {
            const void *own = mixer_outputs(part, s) + position * part->width;
            const void *other = mixer_outputs(whole, s) + position * whole->width + offset;
            if (memcmp(own, other, part->width * sizeof(float)) != 0)
                test_fail("the bits of sequence %d differ at token %zu", s, position);
        }
    }
}

// ---- project_input

typedef struct {
    Rig *rig;
    ProjectInputOp op;
} Projection;

static void project_input(void *context) {
    const Projection *projection = context;
    projection->rig->ops->project_input(projection->rig->backend, &projection->op);
}

// Matrices of floats lie end to end in `room`, as the registry has them.
static Coded make_part(Rig *rig, const char *format, int rows, char **room, uint64_t seed) {
    const int cols = rig->limits.hidden;
    Matrix matrix = {*room, rig->limits.type,        rows,
                     cols,  *encoding_named(format), .whole_cols = cols};
    if (matrix.encoding.codes != CODES_NONE)
        return coded_make(rig, matrix, seed);
    const size_t count = (size_t)rows * cols;
    const size_t bytes = rig->ops->matrix_bytes(rig->backend, matrix.type, rows, cols);
    const Coded coded = {matrix, NEW_ARRAY(double, count)};
    float *values = NEW_ARRAY(float, count);
    for (size_t i = 0; i < count; i++)
        coded.weights[i] = values[i] = rounded_to(matrix.type, random_value(seed, i) / sqrtf(cols));
    const Patch patch = {0, rows, 0, cols, values, DTYPE_F32, cols * sizeof *values};
    Error err;
    rig_fill(rig, matrix.data, 0, bytes);
    assert_true(rig->ops->write_patch(rig->backend, &matrix, &patch, &err));
    free(values);
    *room += bytes;
    return coded;
}

static void check_projected_rows(Projection *projection, const double *weights, int width, int rows,
                                 double bound) {
    Rig *rig = projection->rig;
    const size_t cols = rig->limits.hidden;
    float *residual = NEW_ARRAY(float, rows *cols), *actual = NEW_ARRAY(float, (size_t)rows *width);
    double *normed = NEW_ARRAY(double, cols), *expected = NEW_ARRAY(double, width);
    for (size_t i = 0; i < rows * cols; i++)
        residual[i] = 3 * random_value(rows, i);
    rig_put(rig, (void *)projection->op.residual, DTYPE_F32, residual, rows * cols);
    run_step(rig, &(Span){.length = rows, .state_from = STATE_EMPTY}, 1, project_input, projection);
    rig_get(rig, actual, projection->op.output, rig->backend->activation_type,
            (size_t)rows * width);
    for (int row = 0; row < rows; row++) {
        for (size_t i = 0; i < cols; i++)
            normed[i] = residual[row * cols + i];
        normalize(normed, (int)cols, 0);
        for (int i = 0; i < width; i++)
            expected[i] = dot(weights + i * cols, normed, (int)cols);
        check_row(actual + (size_t)row * width, expected, width, bound, 0, row);
    }
    free(residual);
    free(actual);
    free(normed);
    free(expected);
}

void mixer_check_projection(Backend *backend, DType type, const char *const *formats,
                            const int *row_counts, double bound) {
    static const int part_rows[MAX_INPUT_PARTS] = {80, 16, 48, 64, 16, 32};
    enum { WIDEST = 256 };
    const MixerPlan plan = {{RECURRENCE_DELTA, 1, 1, 64, 64, 4}, type};
    const Limits limits = mixer_limits(&plan);
    Rig *rig = rig_open(backend, &limits);
    const size_t cols = limits.hidden, rows = limits.max_rows;
    Projection projection = {rig};
    ProjectInputOp *op = &projection.op;
    op->output = rig_alloc(rig, rows * WIDEST * dtype_size(backend->activation_type));
    op->residual = rig_alloc(rig, rows * cols * sizeof(float));
    op->norm = (Norm){put_parameter(rig, NORM_WEIGHTS, 0, 0, cols), NORM_EPSILON};
    char *room = rig_alloc(rig, 2 * cols * WIDEST * sizeof(float));
    double *weights = NEW_ARRAY(double, WIDEST *cols);
    int width = 0;
    for (; formats[op->count]; width += part_rows[op->count++]) {
        const Coded part =
            make_part(rig, formats[op->count], part_rows[op->count], &room, op->count);
        op->parts[op->count] = part.matrix;
        memcpy(weights + width * cols, part.weights, part.matrix.rows * cols * sizeof *weights);
        free(part.weights);
    }
    coded_attach(rig);
    for (; *row_counts; row_counts++)
        check_projected_rows(&projection, weights, width, *row_counts, bound);
    free(weights);
    rig_close(rig);
}
