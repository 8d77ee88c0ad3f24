// From the residual to each row's experts and their weights.
#include "kernels/cpu/vector/router.h"

static size_t logit_stride(const Cpu *cpu) {
    return (size_t)panel_count(cpu->limits.mixture.experts) * PANEL;
}

static Vec sigmoid(Vec x) {
    return 1 / (1 + vec_exp(-x));
}

// In place. The row has room for whole panels.
static void score(float *row, int count, Scoring scoring) {
    if (scoring == SCORES_SIGMOID) {
        for (int i = 0; i < count; i += LANES)
            vec_store(row + i, sigmoid(vec_load(row + i)));
        return;
    }
    Vec top = vec_of(-INFINITY), sums[SUM_VECS] = {0};
    for (int i = 0; i < count; i += LANES)
        top = vec_max(vec_load_within(row, i, count, -INFINITY), top);
    const float largest = vec_largest(top);
    for (int i = 0; i < count; i += LANES) {
        const Vec power = vec_exp(vec_load_within(row, i, count, -INFINITY) - largest);
        sums[i / LANES % SUM_VECS] += power;
        vec_store(row + i, power);
    }
    const float total = vec_total(sums);
    for (int i = 0; i < count; i += LANES)
        vec_store(row + i, vec_load(row + i) / total);
}

// The places of the `wanted` highest keys: highest first, and among equals the lowest place first.
static void find_highest(int *places, int wanted, const float *keys, int count) {
    for (int i = 0; i < count; i++) {
        int at = MIN(i, wanted);
        for (; at > 0 && keys[i] > keys[places[at - 1]]; at--)
            if (at < wanted)
                places[at] = places[at - 1];
        if (at < wanted)
            places[at] = i;
    }
}

static void drop_weak_groups(float *keys, int count, const Router *router) {
    const int size = count / router->groups;
    float strengths[MAX_EXPERTS] = {0};
    for (int group = 0; group < router->groups; group++) {
        const float *members = keys + (size_t)group * size;
        int best[2] = {0};
        find_highest(best, 2, members, size);
        strengths[group] = members[best[0]] + members[best[1]];
    }
    int order[MAX_EXPERTS] = {0};
    find_highest(order, router->groups, strengths, router->groups);
    for (int rank = router->top_groups; rank < router->groups; rank++)
        for (int i = 0; i < size; i++)
            keys[order[rank] * size + i] = -INFINITY;
}

static void choose(Choice *choices, float *logits, const Router *router, const Mixture *mixture) {
    const int count = mixture->experts;
    bool sound = true;
    for (int i = 0; i < count; i++)
        sound &= isfinite(logits[i]) != 0;
    score(logits, count, router->scoring);
    float keys[MAX_EXPERTS] = {0};
    for (int i = 0; i < count; i++) {
        keys[i] = logits[i] + (router->choice_bias ? router->choice_bias[i] : 0);
        sound &= !isnan(keys[i]);
    }
    if (!sound) {
        for (int i = 0; i < mixture->per_token; i++)
            choices[i] = (Choice){i, NAN};
        return;
    }
    if (router->top_groups < router->groups)
        drop_weak_groups(keys, count, router);
    int best[MAX_EXPERTS_PER_TOKEN] = {0};
    find_highest(best, mixture->per_token, keys, count);
    float total = 0;
    for (int i = 0; i < mixture->per_token; i++)
        total += logits[best[i]];
    const float divisor = router->renormalizes ? total + 1e-20F : 1;
    for (int i = 0; i < mixture->per_token; i++)
        choices[i] = (Choice){best[i], logits[best[i]] / divisor * router->scale};
}

static float shared_weight(const ExpertsOp *op, const float *x, int count, float norm_scale) {
    if (!op->shared_gate)
        return 1;
    Vec sums[SUM_VECS] = {0};
    for (int i = 0; i < count; i += LANES) {
        const Vec normed = experts_normed(op, x, i, count, norm_scale);
        Vec *sum = &sums[i / LANES % SUM_VECS];
        *sum = vec_fma(normed, vec_load_within(op->shared_gate, i, count, 0), *sum);
    }
    return sigmoid(vec_of(vec_total(sums)))[0];
}

typedef struct {
    const Round *round;
    const Block *block;
} Routing;

static void find_logits(const void *context, int panel, const Tile *tile) {
    const Routing *job = context;
    const Matrix *matrix = &job->round->op->router.matrix;
    _Alignas(Vec) float sums[TILE_ROWS][PANEL];
    product_multiply(sums, matrix, panel, tile, 0, matrix->cols);
    for (int r = 0; r < tile->count; r++) {
        const size_t row = tile->first - job->block->first + r;
        memcpy(tile->cpu->work.experts.logits + row * logit_stride(tile->cpu) +
                   (size_t)panel * PANEL,
               sums[r], sizeof sums[r]);
    }
}

static void route_row(const void *context, int index, int thread) {
    (void)thread;
    const Routing *job = context;
    const Round *round = job->round;
    const Cpu *cpu = round->cpu;
    const ExpertsOp *op = round->op;
    const Mixture *mixture = &cpu->limits.mixture;
    const ExpertsWork *work = &cpu->work.experts;
    const size_t row = job->block->first + index;
    const int hidden = cpu->limits.hidden;
    const float *x = round->input + row * hidden;
    Choice *choices = work->choices + row * round->choices;
    work->norm_scales[row] = product_norm_scale(x, hidden, op->norm.epsilon);
    choices[round->choices - 1] =
        (Choice){mixture->experts, shared_weight(op, x, hidden, work->norm_scales[row])};
    if (op->layer < 0)
        return;
    choose(choices, work->logits + index * logit_stride(cpu), &op->router, mixture);
    if (cpu->batch->reports_experts) {
        uint16_t *report =
            cpu->outcomes[cpu->steps_ended % STEPS_IN_FLIGHT].experts +
            ((round->first + row) * mixture->layers + op->layer) * mixture->per_token;
        for (int i = 0; i < mixture->per_token; i++)
            report[i] = choices[i].expert;
    }
}

void router_choose(const Round *round) {
    const Cpu *cpu = round->cpu;
    Block block = {cpu, round->input, round->count, cpu->limits.hidden, &round->op->norm};
    const Routing job = {round, &block};
    if (round->op->layer < 0) {
        team_for(cpu->team, round->count, route_row, &job);
        return;
    }
    while (product_next_block(&block)) {
        product_for_tiles(&block, panel_count(cpu->limits.mixture.experts), find_logits, &job);
        team_for(cpu->team, block.count, route_row, &job);
    }
}
