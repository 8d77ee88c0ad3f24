#include "kernels/cpu/vector/heads.h"

#include "kernels/cpu/vector/product.h"

static void find_balance(NewHeads *job) {
    const Heads *heads = &job->cpu->limits.heads;
    const float *key = job->op->key_norm.weight, *query = job->op->query_norm.weight;
    const int rotated = rotated_channels(heads);
    for (int i = 0; i < heads->size; i++) {
        const int mate = i < rotated ? (i + rotated / 2) % rotated : i;
        job->balance[i] = key && query ? kv_balance(key[i] * key[i] + key[mate] * key[mate],
                                                    query[i] * query[i] + query[mate] * query[mate])
                                       : 1;
    }
}

// Lays out the rope table as keys are, as far as this batch needs it.
static void extend_angles(Cpu *cpu, const float *rope) {
    const size_t count = rotated_channels(&cpu->limits.heads);
    int end = 0;
    for (int s = 0; s < cpu->batch->span_count; s++)
        end = MAX(end, cpu->batch->spans[s].first_position + cpu->batch->spans[s].length);
    for (; cpu->angle_rows < end; cpu->angle_rows++) {
        const size_t position = cpu->angle_rows;
        float *column = cpu->work.angles + position / SHEET * SHEET * count + position % SHEET;
        for (size_t i = 0; i < count; i++)
            column[i * SHEET] = rope[position * count + i];
    }
}

void heads_prepare(NewHeads *job) {
    if (job->cpu->limits.kv_type != KV_FLOATS)
        find_balance(job);
    if (key_bias_of(job->cpu, job->op))
        extend_angles(job->cpu, job->op->rope);
}

static void normalize(float *head, int size, const Norm *norm) {
    if (!norm->weight)
        return;
    const float scale = product_norm_scale(head, size, norm->epsilon);
    for (int i = 0; i < size; i += LANES)
        vec_store_within(head, i, size,
                         vec_load_within(head, i, size, 0) * scale *
                             vec_load_within(norm->weight, i, size, 0));
}

// As complex numbers, out = head * by; with a `sign` of -1, by is conjugated.
INLINE void turn(float *out, const float *head, const float *by, int half, float sign) {
    for (int i = 0; i < half; i += LANES) {
        const Vec a = vec_load_within(head, i, half, 0);
        const Vec b = vec_load_within(head + half, i, half, 0);
        const Vec cosine = vec_load_within(by, i, half, 0);
        const Vec sine = vec_load_within(by + half, i, half, 0) * sign;
        vec_store_within(out, i, half, a * cosine - b * sine);
        vec_store_within(out + half, i, half, b * cosine + a * sine);
    }
}

// Steps 3 and 4 of kv.h.
static void balance_and_mix(float *head, int size, const float *balance, bool is_key) {
    const int run = kv_mixed_channels(size);
    const float shrink = 1 / sqrtf((float)run);
    for (int i = 0; i < size; i++)
        head[i] = (is_key ? head[i] / balance[i] : head[i] * balance[i]) * shrink;
    for (int step = 1; step < run; step *= 2) {
        for (float *low = head; low < head + size; low += (size_t)2 * step) {
            for (int i = 0; i < step; i++) {
                const float a = low[i], b = low[i + step];
                low[i] = a + b;
                low[i + step] = a - b;
            }
        }
    }
}

static void finish_queries(const NewHeads *job, size_t index, const float *rope) {
    const Limits *limits = &job->cpu->limits;
    const Heads *heads = &limits->heads;
    const size_t size = heads->size;
    const int half = rotated_channels(heads) / 2;
    const float *bias = key_bias_of(job->cpu, job->op);
    for (int h = 0; h < heads->query; h++) {
        float *query = job->queries + (index * heads->query + h) * size * (1 + heads->gated);
        normalize(query, heads->size, &job->op->query_norm);
        turn(query, query, rope, half, 1);
        // Channels that do not rotate would add the same to every score, which changes nothing.
        if (bias)
            turn(bias_queries_of(job->cpu, job->op->queries) +
                     ((job->first + index) * heads->query + h) * size,
                 query, bias + (h + heads->offset) / heads->group * size, half, -1);
        if (limits->kv_type != KV_FLOATS)
            balance_and_mix(query, heads->size, job->balance, false);
    }
}

static void finish_row(const void *context, int index, int thread) {
    (void)thread;
    const NewHeads *job = context;
    const AttentionInputOp *op = job->op;
    const Limits *limits = &job->cpu->limits;
    const Heads *heads = &limits->heads;
    const Row *row = &job->cpu->work.rows[job->first + index];
    const float *rope = op->rope + (size_t)row->position * rotated_channels(heads);
    finish_queries(job, index, rope);
    for (int h = 0; h < heads->kv; h++) {
        const size_t at = ((size_t)index * heads->kv + h) * heads->size;
        float *key = job->keys + at;
        normalize(key, heads->size, &op->key_norm);
        turn(key, key, rope, rotated_channels(heads) / 2, 1);
        if (limits->kv_type != KV_FLOATS)
            balance_and_mix(key, heads->size, job->balance, true);
        char *sheet = (char *)op->cache +
                      sheet_offset(limits, cpu_table(job->cpu, row->slot), h, row->position);
        cpu_store_in_sheet(limits, sheet, SIDE_VALUES, row->position % SHEET, job->values + at,
                           op->value_scales ? op->value_scales[h] : 0);
        cpu_store_in_sheet(limits, sheet, SIDE_KEYS, row->position % SHEET, key,
                           op->key_scales ? op->key_scales[h] : 0);
    }
}

void heads_finish(const NewHeads *job) {
    team_for(job->cpu->team, job->count, finish_row, job);
}
