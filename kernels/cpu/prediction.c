// The operations of a prediction layer, in plain C: beside its products they take little time.
#include "kernels/prediction.h"

#include "kernels/cpu/cpu.h"

typedef struct {
    const Cpu *cpu;
    const void *op;
} Job;

typedef struct {
    const char *values;
    DType type;
    const float *weight;
    float scale;
} Normalized;

static Normalized normalized(const void *values, DType type, int width, Norm norm) {
    const size_t size = dtype_size(type);
    float squares = 0;
    for (int i = 0; i < width; i++) {
        const float value = cpu_float_at((const char *)values + i * size, type);
        squares += value * value;
    }
    return (Normalized){values, type, norm.weight,
                        1 / sqrtf(squares / (float)width + norm.epsilon)};
}

static float value_of(const Normalized *row, int col) {
    const size_t size = row->type == DTYPE_F32 ? sizeof(float) : sizeof(uint16_t);
    const float value = cpu_float_at(row->values + col * size, row->type);
    return row->weight ? value * row->scale * row->weight[col] : value;
}

static size_t state_offset(const Cpu *cpu, int slot, int position, int width) {
    const Limits *limits = &cpu->limits;
    const size_t block = cpu_table(cpu, slot)[position / limits->block_size];
    return (block * limits->block_size + position % limits->block_size) * width *
           dtype_size(limits->type);
}

static void keep_row(const void *context, int index, int thread) {
    (void)thread;
    const Cpu *cpu = ((const Job *)context)->cpu;
    const KeepOp *op = ((const Job *)context)->op;
    const DType type = cpu->limits.type;
    const int width = op->width;
    const size_t at = op->looks_ahead ? cpu->batch->picks[index].row : index;
    const Row row = cpu->work.rows[at];
    const Normalized final = normalized(op->residual + at * width, DTYPE_F32, width, op->norm);
    void *state =
        (char *)op->states + state_offset(cpu, row.slot, row.position + op->looks_ahead, width);
    for (int col = 0; col < width; col++) {
        const float value = value_of(&final, col);
        if (type == DTYPE_F32)
            ((float *)state)[col] = value;
        else
            ((uint16_t *)state)[col] =
                type == DTYPE_BF16 ? float_to_bf16(value) : float_to_f16(value);
    }
}

static void keep(Backend *backend, const KeepOp *op) {
    const Cpu *cpu = cpu_of(backend);
    team_for(cpu->team, op->looks_ahead ? cpu->batch->pick_count : cpu->batch->row_count, keep_row,
             &(Job){cpu, op});
}

static void join_row(const void *context, int index, int thread) {
    (void)thread;
    const Cpu *cpu = ((const Job *)context)->cpu;
    const JoinOp *op = ((const Job *)context)->op;
    const int hidden = cpu->limits.hidden;
    const Row row = cpu->work.rows[index];
    float *residual = op->residual + (size_t)index * hidden;
    const Normalized halves[] = {
        normalized(residual, DTYPE_F32, hidden, op->embedding_norm),
        normalized((const char *)op->states + state_offset(cpu, row.slot, row.position, op->width),
                   cpu->limits.type, op->width, op->state_norm),
    };
    float *out = (float *)op->output + (size_t)index * op->count;
    for (int col = op->first; col < op->first + op->count; col++)
        *out++ = col < hidden ? value_of(&halves[0], col) : value_of(&halves[1], col - hidden);
    memset(residual, 0, hidden * sizeof *residual);
}

static void join(Backend *backend, const JoinOp *op) {
    const Cpu *cpu = cpu_of(backend);
    team_for(cpu->team, cpu->batch->row_count, join_row, &(Job){cpu, op});
}

void cpu_install_prediction(Ops *ops) {
    ops->keep = keep;
    ops->join = join;
}
