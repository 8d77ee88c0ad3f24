// Sparse attention's index, in three loops over the rows: one stores their keys, one makes the keys
// of the pools that they finish, and one scores and chooses.
#include "kernels/index.h"

#include "kernels/cpu/vector/rows.h"

typedef struct {
    const Cpu *cpu;
    const IndexOp *op;
    const IndexShape *shape;
    float *projected;
    size_t width;
} Job;

static char *cached(const Job *job, int slot, int position, bool pooled) {
    const Limits *limits = &job->cpu->limits;
    const int block = cpu_table(job->cpu, slot)[position / limits->block_size];
    const size_t offset = (pooled ? index_pool_offset : index_token_offset)(
        job->shape, limits->block_size, block, position);
    return (char *)job->op->cache + offset * dtype_size(limits->type);
}

static void load(float *out, const char *from, DType type, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        vec_store(out + i, vec_load_as(type, from, i));
    for (; i < count; i++)
        out[i] = cpu_float_at(from + i * dtype_size(type), type);
}

static void normalize_and_turn(const Job *job, float *head, const Norm *norm, int position) {
    const Heads *heads = &job->cpu->limits.heads;
    const int half = (heads->size - heads->unrotated) / 2;
    const float *cosines = job->op->rope + (size_t)position * 2 * half, *sines = cosines + half;
    row_normalize(head, head, norm->weight, job->shape->size, norm->epsilon);
    for (int i = 0; i < half; i++) {
        const float a = head[i], b = head[half + i];
        head[i] = a * cosines[i] - b * sines[i];
        head[half + i] = b * cosines[i] + a * sines[i];
    }
}

static void centre_and_normalize(float *key, const IndexOp *op, int size) {
    float sum = 0;
    for (int i = 0; i < size; i++)
        sum += key[i];
    for (int i = 0; i < size; i++)
        key[i] -= sum / (float)size;
    row_normalize(key, key, op->key_norm.weight, size, op->key_norm.epsilon);
    for (int i = 0; i < size; i++)
        key[i] += op->key_bias[i];
}

static void store_token(const void *context, int index, int thread) {
    (void)thread;
    const Job *job = context;
    const IndexShape *shape = job->shape;
    const Row *row = &job->cpu->work.rows[index];
    float *values = job->projected + index * job->width;
    if (shape->learned)
        centre_and_normalize(values, job->op, shape->size);
    for (int head = 0; !shape->learned && head < shape->heads; head++, values += shape->size)
        normalize_and_turn(job, values, &job->op->query_norm, row->position);
    convert_floats(cached(job, row->slot, row->position, false), job->cpu->limits.type, values,
                   DTYPE_F32, index_token_width(shape));
}

static float pool_channel(const Job *job, float tokens[][2 * MAX_INDEX_SIZE], int channel) {
    const IndexShape *shape = job->shape;
    float logits[MAX_POOL] = {0}, largest = -INFINITY, total = 0, sum = 0;
    for (int t = 0; shape->learned && t < shape->pool; t++) {
        logits[t] =
            tokens[t][shape->size + channel] + job->op->place_biases[t * shape->size + channel];
        largest = MAX(largest, logits[t]);
    }
    for (int t = 0; t < shape->pool; t++) {
        const float weight = shape->learned ? exp_of(logits[t] - largest) : 1;
        total += weight;
        sum += weight * tokens[t][channel];
    }
    return sum / total;
}

static void store_pool(const void *context, int index, int thread) {
    (void)thread;
    const Job *job = context;
    const IndexShape *shape = job->shape;
    const DType type = job->cpu->limits.type;
    const Row *row = &job->cpu->work.rows[index];
    const int first = row->position + 1 - shape->pool;
    if ((row->position + 1) % shape->pool != 0)
        return;
    float tokens[MAX_POOL][2 * MAX_INDEX_SIZE] = {0}, key[MAX_INDEX_SIZE] = {0};
    for (int t = 0; t < shape->pool; t++)
        load(tokens[t], cached(job, row->slot, first + t, false), type, index_token_width(shape));
    for (int channel = 0; channel < shape->size; channel++)
        key[channel] = pool_channel(job, tokens, channel);
    if (!shape->learned)
        normalize_and_turn(job, key, &job->op->key_norm, first);
    convert_floats(cached(job, row->slot, first, true), type, key, DTYPE_F32, shape->size);
}

static void score_pools(uint32_t *orders, const Job *job, int index, int pools) {
    const IndexShape *shape = job->shape;
    const size_t size = shape->size;
    const float *projected = job->projected + index * job->width;
    const float *queries =
        shape->learned ? (const float *)job->op->queries + size * index * shape->heads : projected;
    const int slot = job->cpu->work.rows[index].slot;
    for (int pool = 0; pool < pools; pool++) {
        float key[MAX_INDEX_SIZE], score = 0;
        load(key, cached(job, slot, pool * shape->pool, true), job->cpu->limits.type, shape->size);
        for (int head = 0; head < shape->heads; head++) {
            const float product = row_dot(queries + head * size, key, shape->size);
            score +=
                (product < 0 ? 0 : product) * (shape->learned ? projected[2 * size + head] : 1);
        }
        orders[pool] = index_order(bits_of_float(score));
    }
}

// Finds the lowest order that is chosen a byte at a time, and with it how many that equal it are.
static void choose_highest(int32_t *chosen, const uint32_t *orders, int count, int wanted) {
    uint32_t lowest = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int counts[256] = {0};
        for (int i = 0; i < count; i++)
            counts[orders[i] >> shift & 255] += (orders[i] & known) == lowest;
        uint32_t digit = 255;
        for (; digit > 0 && counts[digit] < wanted; digit--)
            wanted -= counts[digit];
        lowest |= digit << shift;
        known |= 255U << shift;
    }
    for (int i = 0; i < count; i++)
        if (orders[i] > lowest || (orders[i] == lowest && wanted-- > 0))
            *chosen++ = i;
}

static void choose(const void *context, int index, int thread) {
    const Job *job = context;
    const int budget = job->shape->budget;
    const int pools = (job->cpu->work.rows[index].position + 1) / job->shape->pool;
    if (pools <= budget)
        return;
    uint32_t *orders = cpu_scratch(job->cpu, thread);
    score_pools(orders, job, index, pools);
    choose_highest(job->op->chosen + (size_t)index * budget, orders, pools, budget);
}

void cpu_index(Backend *backend, const IndexOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const IndexShape *shape = &cpu->limits.index;
    const Job job = {cpu, op, shape, (float *)cpu->work.spare, index_projected(shape)};
    rows_multiply(cpu, job.projected, job.width, op->residual, &op->norm, op->parts,
                  shape->learned ? 3 : 1);
    team_for(cpu->team, cpu->batch->row_count, store_token, &job);
    team_for(cpu->team, cpu->batch->row_count, store_pool, &job);
    team_for(cpu->team, cpu->batch->row_count, choose, &job);
}
