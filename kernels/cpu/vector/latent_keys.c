// All heads of a row see the same keys, so the lanes of a vector are heads, and no sum crosses
// lanes. A row's keys go in splits that start at multiples of SPLIT in its list of them. Each split
// has its own softmax, and those are merged in order.
#include "kernels/cpu/vector/latent_keys.h"

enum { AT_ONCE = 8, TASKS_PER_THREAD = 4 };

// As latent_partial_floats has it.
typedef struct {
    Vec largest, total;
    Vec latent[];
} Mix;

typedef struct {
    const Cpu *cpu;
    const LatentAttentionOp *op;
    int first;  // of the block's rows
    int groups; // of LANES heads, in a row
    int splits; // the most that a row has, if each is a task of its own; else 0
} Job;

// Some heads of one row, and the scratch of the thread that has them.
typedef struct {
    const Job *job;
    int row, first_head, heads, keys;
    Vec *queries, *scores;
    float *run; // [LATENT_RUN][latent_row]
    Mix *whole, *next;
} Group;

static int keys_of_row(const Job *job, int row) {
    return selection_count(job->op->selection, job->cpu->work.rows[row].position);
}

static Group group_of(const Job *job, int index, int thread) {
    const Limits *limits = &job->cpu->limits;
    Group group = {job, job->first + index / job->groups, index % job->groups * LANES};
    group.heads = MIN(LANES, limits->heads.query - group.first_head);
    group.keys = keys_of_row(job, group.row);
    group.queries = cpu_scratch(job->cpu, thread);
    group.scores = group.queries + latent_row(limits);
    group.run = (float *)(group.scores + SPLIT);
    group.whole = (Mix *)(group.run + (size_t)LATENT_RUN * latent_row(limits));
    group.next = (Mix *)((float *)group.whole + latent_partial_floats(limits));
    return group;
}

static float *query_of(const Group *group, int lane) {
    return folded_query(group->job->cpu, group->row - group->job->first, group->first_head + lane);
}

static void pack_queries(const Group *group) {
    const int width = latent_row(&group->job->cpu->limits);
    memset(group->queries, 0, width * sizeof(Vec));
    for (int lane = 0; lane < group->heads; lane++) {
        const float *query = query_of(group, lane);
        for (int i = 0; i < width; i++)
            group->queries[i][lane] = query[i];
    }
}

// Widens `count` keys from number `first` on, with zeros up to a multiple of AT_ONCE.
static void fetch_run(const Group *group, int first, int count) {
    const Cpu *cpu = group->job->cpu;
    const LatentAttentionOp *op = group->job->op;
    const Row *row = &cpu->work.rows[group->row];
    const size_t width = latent_row(&cpu->limits);
    const DType type = cpu->limits.type;
    for (int key = 0; key < count; key++) {
        const int position =
            selection_position(op->selection, group->row, row->position, first + key);
        const char *from = cached_latent(cpu, op->cache, row->slot, position);
        float *to = group->run + key * width;
        for (size_t i = 0; i < width; i += LANES)
            vec_store(to + i, vec_load_as(type, from, i));
    }
    memset(group->run + count * width, 0,
           (ROUND_UP(count, AT_ONCE) - count) * width * sizeof(float));
}

// out[i] += numbers[i * across + j * along] vectors[j], for j in order. It serves both products.
INLINE void add_products(Vec out[AT_ONCE], const float *numbers, size_t across, size_t along,
                         const Vec *vectors, int count) {
    Vec sums[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
        sums[i] = out[i];
    }
    for (int j = 0; j < count; j++, numbers += along) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            sums[i] = vec_fma(vec_of(numbers[i * across]), vectors[j], sums[i]);
        }
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
        out[i] = sums[i];
    }
}

static void weigh(Mix *mix, Vec *scores, int count, float scale) {
    mix->largest = vec_of(-INFINITY);
    mix->total = vec_of(0);
    for (int key = 0; key < count; key++)
        mix->largest = vec_max(scores[key], mix->largest);
    for (int key = 0; key < count; key++) {
        scores[key] = vec_exp((scores[key] - mix->largest) * scale);
        mix->total += scores[key];
    }
}

static void attend_split(Mix *mix, const Group *group, int split) {
    const Limits *limits = &group->job->cpu->limits;
    const int width = latent_row(limits), start = split * SPLIT;
    const int count = MIN(SPLIT, group->keys - start);
    memset(group->scores, 0, ROUND_UP((size_t)count, AT_ONCE) * sizeof(Vec));
    for (int done = 0; done < count; done += LATENT_RUN) {
        const int run = MIN(LATENT_RUN, count - done);
        fetch_run(group, start + done, run);
        for (int key = 0; key < run; key += AT_ONCE)
            add_products(group->scores + done + key, group->run + (size_t)key * width, width, 1,
                         group->queries, width);
    }
    weigh(mix, group->scores, count, group->job->op->scale);
    memset(mix->latent, 0, limits->latent.size * sizeof(Vec));
    for (int done = 0; done < count; done += LATENT_RUN) {
        const int run = MIN(LATENT_RUN, count - done);
        fetch_run(group, start + done, run);
        for (int i = 0; i < limits->latent.size; i += AT_ONCE)
            add_products(mix->latent + i, group->run + i, 1, width, group->scores + done, run);
    }
}

static void merge(Mix *whole, const Mix *next, int size, float scale) {
    const Vec largest = vec_max(whole->largest, next->largest);
    const Vec earlier = vec_exp((whole->largest - largest) * scale);
    const Vec later = vec_exp((next->largest - largest) * scale);
    whole->largest = largest;
    whole->total = whole->total * earlier + next->total * later;
    for (int i = 0; i < size; i++)
        whole->latent[i] = whole->latent[i] * earlier + next->latent[i] * later;
}

static Mix *shared_mix(const Cpu *cpu, size_t task) {
    return (Mix *)(cpu->work.latent_partials + task * latent_partial_floats(&cpu->limits));
}

static void attend_shared_split(const void *context, int task, int thread) {
    const Job *job = context;
    const Group group = group_of(job, task / job->splits, thread);
    if (task % job->splits * SPLIT >= group.keys)
        return;
    pack_queries(&group);
    attend_split(shared_mix(job->cpu, task), &group, task % job->splits);
}

static void attend_group(const void *context, int index, int thread) {
    const Job *job = context;
    const Group group = group_of(job, index, thread);
    const int size = job->cpu->limits.latent.size;
    const bool shared = job->splits > 0;
    const size_t first_task = (size_t)index * job->splits;
    Mix *whole = shared ? shared_mix(job->cpu, first_task) : group.whole;
    if (!shared) {
        pack_queries(&group);
        attend_split(whole, &group, 0);
    }
    for (int split = 1; split * SPLIT < group.keys; split++) {
        if (!shared)
            attend_split(group.next, &group, split);
        merge(whole, shared ? shared_mix(job->cpu, first_task + split) : group.next, size,
              job->op->scale);
    }
    for (int lane = 0; lane < group.heads; lane++) {
        float *mean = query_of(&group, lane);
        const float reciprocal = 1 / whole->total[lane];
        for (int i = 0; i < size; i++)
            mean[i] = whole->latent[i][lane] * reciprocal;
    }
}

void latent_attend(const Cpu *cpu, const LatentAttentionOp *op, int first, int count) {
    Job job = {cpu, op, first, CEIL_DIV(cpu->limits.heads.query, LANES)};
    const int groups = count * job.groups;
    int splits = 0;
    for (int row = first; row < first + count; row++)
        splits = MAX(splits, CEIL_DIV(keys_of_row(&job, row), SPLIT));
    if (cpu->threads > 1 && splits > 1 && groups < TASKS_PER_THREAD * cpu->threads &&
        splits <= LATENT_PARTIALS / groups) {
        job.splits = splits;
        team_for(cpu->team, groups * splits, attend_shared_split, &job);
    }
    team_for(cpu->team, groups, attend_group, &job);
}
