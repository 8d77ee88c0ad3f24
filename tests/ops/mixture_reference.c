// A plain reading of kernels/experts.h in double precision.
#include "tests/ops/mixture.h"

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double swiglu(double gate, double up, double limit) {
    const double most = limit > 0 ? limit : INFINITY, capped = fmin(gate, most);
    return capped * sigmoid(capped) * fmax(-most, fmin(up, most));
}

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void normalize(double *x, int row, int hidden) {
    for (int i = 0; i < hidden; i++)
        x[i] = blend_input(row, i);
    const double scale = 1 / sqrt(dot(x, x, hidden) / hidden + BLEND_EPSILON);
    for (int i = 0; i < hidden; i++)
        x[i] *= scale * blend_norm_weight(i);
}

static int highest(const double *keys, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        best = keys[i] > keys[best] ? i : best;
    return best;
}

// Returns how far the weakest group that stays is ahead of the strongest that goes.
static double keep_groups(double *keys, const Blend *blend) {
    const int size = blend->experts / blend->groups;
    double strengths[MAX_EXPERTS] = {0}, last = 0;
    for (int group = 0; group < blend->groups; group++) {
        strengths[group] = -INFINITY;
        for (int a = group * size; a < (group + 1) * size; a++)
            for (int b = group * size; b < a; b++)
                strengths[group] = fmax(strengths[group], keys[a] + keys[b]);
    }
    for (int i = 0; i < blend->top_groups; i++) {
        const int group = highest(strengths, blend->groups);
        last = strengths[group];
        strengths[group] = -INFINITY;
    }
    for (int group = 0; group < blend->groups; group++)
        for (int i = 0; i < size && strengths[group] != -INFINITY; i++)
            keys[group * size + i] = -INFINITY;
    return last - strengths[highest(strengths, blend->groups)];
}

// Checks a row's choices, and gives each chosen expert its weight.
static void route(double *weights, const Blend *blend, const double *router, const double *x,
                  const uint16_t *chosen, double slack) {
    double scores[MAX_EXPERTS] = {0}, keys[MAX_EXPERTS] = {0}, total = 0, taken = 0;
    const bool soft = blend->scoring == SCORES_SOFTMAX;
    for (size_t e = 0; e < (size_t)blend->experts; e++) {
        const double logit = dot(router + e * blend->hidden, x, blend->hidden);
        total += scores[e] = soft ? exp(logit) : sigmoid(logit);
    }
    for (int e = 0; e < blend->experts; e++) {
        scores[e] /= soft ? total : 1;
        keys[e] = scores[e] + blend_choice_bias(blend, e);
    }
    const bool settled = !blend->groups || keep_groups(keys, blend) > slack;
    for (int i = 0; i < blend->per_token; i++) {
        const int best = highest(keys, blend->experts), own = chosen[i];
        assert_in_range(own, 0, blend->experts - 1);
        const double gap = keys[best] - keys[own];
        if (settled && own != best && !(gap > 0 && gap <= slack * fabs(keys[best])))
            test_fail("choice %d is expert %d, not %d, which is %g ahead", i, own, best, gap);
        keys[own] = -INFINITY;
        taken += weights[own] = scores[own];
    }
    for (int e = 0; e < blend->experts; e++)
        weights[e] *= (soft ? 1 : BLEND_SIGMOID_SCALE) / (blend->renormalizes ? taken : 1);
}

// `weights` is [rows][experts + 1].
static void add_expert(double *sums, const Blend *blend, int expert, const double *inputs,
                       const double *weights, int rows) {
    const size_t hidden = blend_channels(blend, expert);
    const size_t width = expert == blend->experts ? blend->shared_width : blend->width;
    double *matrices[PART_COUNT] = {0}, *inner = NEW_ARRAY(double, width + 1);
    for (size_t row = 0; row < (size_t)rows && width > 0; row++) {
        const double weight = weights[row * (blend->experts + 1) + expert];
        const double *x = inputs + row * hidden;
        if (weight == 0)
            continue;
        for (Part part = 0; part < PART_COUNT && !matrices[part]; part++) {
            matrices[part] = NEW_ARRAY(double, width *hidden);
            blend_weights(matrices[part], blend, expert, part);
        }
        for (size_t i = 0; i < width; i++) {
            const double gate = dot(matrices[PART_GATE] + i * hidden, x, (int)hidden);
            const double up = dot(matrices[PART_UP] + i * hidden, x, (int)hidden);
            inner[i] = blend->ungated ? pow(fmax(up, 0), 2) : swiglu(gate, up, blend->limit);
        }
        for (size_t i = 0; i < hidden; i++)
            sums[row * hidden + i] +=
                weight * dot(matrices[PART_DOWN] + i * width, inner, (int)width);
    }
    for (Part part = 0; part < PART_COUNT; part++)
        free(matrices[part]);
    free(inner);
}

// out += the bottleneck's matrix times each row of `in`.
static void add_projection(double *out, const Blend *blend, bool widening, const double *in,
                           int rows) {
    const size_t outputs = widening ? blend->hidden : blend->bottleneck;
    const size_t cols = widening ? blend->bottleneck : blend->hidden;
    double *matrix = NEW_ARRAY(double, outputs *cols);
    blend_bottleneck_weights(matrix, blend, widening);
    for (size_t i = 0; i < rows * outputs; i++)
        out[i] += dot(matrix + i % outputs * cols, in + i / outputs * cols, (int)cols);
    free(matrix);
}

static void add_routed(double *sums, const Blend *blend, const double *inputs,
                       const double *weights, int rows) {
    const size_t count = (size_t)rows * blend->bottleneck;
    double *narrowed = NEW_ARRAY(double, 2 * count + 1), *outputs = narrowed + count;
    if (count > 0)
        add_projection(narrowed, blend, false, inputs, rows);
    for (int expert = 0; expert < blend->experts; expert++)
        add_expert(count ? outputs : sums, blend, expert, count ? narrowed : inputs, weights, rows);
    if (count > 0)
        add_projection(sums, blend, true, outputs, rows);
    free(narrowed);
}

static double shared_weight(const Blend *blend, const double *x) {
    double logit = 0;
    for (int i = 0; i < blend->hidden; i++)
        logit += blend_shared_gate(blend, i) * x[i];
    return blend->shared_gate ? sigmoid(logit) : 1;
}

static double error_of(const float *actual, const double *added, int row, int hidden) {
    double squares = 0;
    int nans = 0;
    for (int i = 0; i < hidden; i++) {
        squares += pow((double)actual[i] - blend_input(row, i) - added[i], 2);
        nans += isnan(actual[i]) != 0;
    }
    return row == POISONED_ROW ? hidden - nans : sqrt(squares / dot(added, added, hidden));
}

void blend_check(const Blend *blend, int first, int rows, const float *out, const uint16_t *chosen,
                 double slack, double tolerance) {
    const size_t hidden = blend->hidden, experts = blend->experts;
    double *inputs = NEW_ARRAY(double, rows *hidden), *sums = NEW_ARRAY(double, rows *hidden);
    double *weights = NEW_ARRAY(double, rows *(experts + 1));
    double *router = NEW_ARRAY(double, (experts + 1) * hidden);
    for (int i = 0; i < blend->experts * blend->hidden; i++)
        router[i] = blend_router_weight(blend, i / blend->hidden, i % blend->hidden);
    for (int row = 0; row < rows; row++) {
        double *x = inputs + row * hidden, *own = weights + row * (experts + 1);
        if (first + row == POISONED_ROW)
            continue;
        normalize(x, first + row, blend->hidden);
        route(own, blend, router, x, chosen + (size_t)row * blend->per_token, slack);
        own[experts] = shared_weight(blend, x);
    }
    add_routed(sums, blend, inputs, weights, rows);
    add_expert(sums, blend, blend->experts, inputs, weights, rows);
    for (int row = 0; row < rows; row++) {
        const double error =
            error_of(out + row * hidden, sums + row * hidden, first + row, blend->hidden);
        if (!(error <= tolerance))
            test_fail("%d experts of %d x %d in %s, %s: row %d of %d is off by %g", blend->experts,
                      blend->width, blend->hidden, dtype_name(blend->type),
                      blend->format ?: "floats", row, rows, error);
    }
    free(inputs);
    free(sums);
    free(weights);
    free(router);
}
