// The taps, in plain C: beside the products they take little time.
#include "kernels/taps.h"

#include "kernels/cpu/cpu.h"

// One row of values, which need not lie together.
typedef struct {
    char *first;
    DType type;
    size_t stride; // bytes
    int count;
} Run;

static Run part_of(Run run, int first, int count) {
    return (Run){run.first + first * run.stride, run.type, run.stride,
                 MIN(count, run.count - first)};
}

static Magnitude largest_of(Run run) {
    Magnitude largest = 0;
    for (int i = 0; i < run.count; i++)
        largest = tap_larger(largest, cpu_float_at(run.first + i * run.stride, run.type));
    return largest;
}

static void round_run(Run run, Rounding rounding, float scale) {
    for (int first = 0; first < run.count; first += TAP_BLOCK) {
        const Run block = part_of(run, first, TAP_BLOCK);
        const float unit = tap_unit(rounding, scale, largest_of(block));
        for (int i = 0; i < block.count; i++) {
            void *at = block.first + i * block.stride;
            const float value = tap_round(rounding, cpu_float_at(at, run.type), unit);
            if (run.type == DTYPE_F32)
                *(float *)at = value;
            else
                *(uint16_t *)at =
                    run.type == DTYPE_BF16 ? float_to_bf16(value) : float_to_f16(value);
        }
    }
}

typedef struct {
    const TapOp *op;
    int rows;
    int rank, ranks; // among those that share a row
} Tap;

static Run row_of(const TapOp *op, int row) {
    return (Run){(char *)op->values + sizeof(float) * row * op->width, DTYPE_F32, sizeof(float),
                 op->width};
}

static void normalize(float *out, const float *x, int width, const Norm *norm) {
    double squares = 0;
    for (int i = 0; i < width; i++)
        squares += (double)x[i] * x[i];
    // As in the products, squares that outgrow float32 are a fault.
    const float scale =
        isinf((float)squares) ? NAN : 1 / sqrtf((float)(squares / width) + norm->epsilon);
    for (int i = 0; i < width; i++)
        out[i] = norm->weight ? x[i] * scale * norm->weight[i] : x[i];
}

static void measure_row(const void *context, int row, int thread) {
    (void)thread;
    const Tap *job = context;
    const TapOp *op = job->op;
    const size_t start = (size_t)row * op->width;
    if (op->residual)
        normalize((float *)op->values + start, op->residual + start, op->width, &op->norm);
    op->row_maxima[job->rank * job->rows + row] = largest_of(row_of(op, row));
}

static void round_row(const void *context, int row, int thread) {
    (void)thread;
    const Tap *job = context;
    const TapOp *op = job->op;
    Magnitude largest = 0;
    for (int rank = 0; rank < job->ranks; rank++)
        largest = MAX(largest, op->row_maxima[rank * job->rows + row]);
    round_run(row_of(op, row), op->rounding,
              tap_row_scale(largest, op->calibrated ? *op->calibrated : 0));
}

static void tap(Backend *backend, const TapOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const Tap job = {op, cpu->batch->row_count, op->split ? cpu->rank : 0,
                     op->split ? cpu->ranks : 1};
    team_for(cpu->team, job.rows, measure_row, &job);
    for (int row = 0; op->largest && row < job.rows; row++)
        *op->largest = MAX(*op->largest, op->row_maxima[job.rank * job.rows + row]);
    if (op->rounding == ROUNDING_NONE)
        return;
    if (job.ranks > 1)
        cpu->limits.collective->gather(cpu->limits.collective, (float *)op->row_maxima, job.rows);
    team_for(cpu->team, job.rows, round_row, &job);
}

typedef struct {
    const Cpu *cpu;
    const CacheTapOp *op;
} CacheTap;

static Run cached_row(const CacheTap *job, const Row *row, int head, bool is_key) {
    const Limits *limits = &job->cpu->limits;
    const size_t element = dtype_size(limits->type), size = limits->heads.size;
    const size_t place = row->position % SHEET;
    char *sheet = (char *)job->op->cache +
                  sheet_offset(limits, cpu_table(job->cpu, row->slot), head, row->position);
    return (Run){sheet + (is_key ? SHEET * size + place : place * size) * element, limits->type,
                 is_key ? SHEET * element : element, limits->heads.size};
}

// `index` is that of CacheTapOp.largest.
static void tap_head(const void *context, int index, int thread) {
    (void)thread;
    const CacheTap *job = context;
    const CacheTapOp *op = job->op;
    const int heads = job->cpu->limits.heads.kv, head = index % heads;
    const bool is_key = index < heads;
    const float *scales = is_key ? op->key_scales : op->value_scales;
    for (int row = 0; row < job->cpu->batch->row_count; row++) {
        const Run run = cached_row(job, &job->cpu->work.rows[row], head, is_key);
        const Magnitude largest = largest_of(run);
        if (op->largest && largest > op->largest[index])
            op->largest[index] = largest;
        if (op->rounding != ROUNDING_NONE)
            round_run(run, op->rounding, tap_row_scale(largest, scales ? scales[head] : 0));
    }
}

static void tap_cache(Backend *backend, const CacheTapOp *op) {
    const Cpu *cpu = cpu_of(backend);
    team_for(cpu->team, 2 * cpu->limits.heads.kv, tap_head, &(CacheTap){cpu, op});
}

void cpu_install_taps(Ops *ops) {
    ops->tap = tap;
    ops->tap_cache = tap_cache;
}
