// Holds the CPU's attention over each type of cache against attention in doubles, with no cache.
#include "tests/ops/plan.h"
#include "tests/ops/random.h"
#include "tests/ops/toy.h"

enum { ROWS = 270, CHUNK_ROWS = 135, HIDDEN = 24, MAX_SIZE = 128 };

static float residual_at(int row, int index) {
    return random_value(77, (uint64_t)row * HIDDEN + index);
}

static void normalize(double *x, int count, const Norm *norm) {
    double squares = 0;
    for (int i = 0; i < count; i++)
        squares += x[i] * x[i];
    for (int i = 0; norm->weight && i < count; i++)
        x[i] *= norm->weight[i] / sqrt(squares / count + norm->epsilon);
}

// One head of a projection, or one head's gates.
static void project(double *out, const Toy *toy, Part part, int head, int row) {
    const AttentionInputOp *op = &toy->layers->attention_input;
    const float *bias = (const float *[]){op->query.bias, op->key.bias, op->value.bias}[part];
    const int size = toy->shape.heads.size;
    double x[HIDDEN];
    for (int i = 0; i < HIDDEN; i++)
        x[i] = residual_at(row, i);
    normalize(x, HIDDEN, &op->norm);
    for (int i = 0; i < size; i++) {
        out[i] = bias ? bias[head * size + i] : 0;
        for (int k = 0; k < HIDDEN; k++)
            out[i] += toy_weight(&toy->shape, 0, part, head * size + i, k) * x[k];
    }
}

static void normalize_and_rotate(double *head, const Shape *shape, const Norm *norm, int row) {
    const int half = (shape->heads.size - shape->heads.unrotated) / 2;
    normalize(head, shape->heads.size, norm);
    for (int i = 0; i < half; i++) {
        const double a = head[i], b = head[i + half];
        const double cosine = toy_rope(shape, row, i), sine = toy_rope(shape, row, i + half);
        head[i] = a * cosine - b * sine;
        head[i + half] = b * cosine + a * sine;
    }
}

typedef struct {
    double keys[ROWS][MAX_SIZE], values[ROWS][MAX_SIZE];
} Past;

// Adds the squares of one output's errors, and of the output itself apart from the value bias.
static void judge(double sums[2], const float *actual, const Toy *toy, const Past *past, int head,
                  int row) {
    const Shape *shape = &toy->shape;
    const AttentionInputOp *op = &toy->layers->attention_input;
    const int size = shape->heads.size, parts = 1 + shape->heads.gated;
    double query[MAX_SIZE] = {0}, gates[MAX_SIZE] = {0}, mixed[MAX_SIZE] = {0}, total = 0;
    project(query, toy, PART_QUERY, head * parts, row);
    project(gates, toy, PART_QUERY, head * parts + parts - 1, row);
    normalize_and_rotate(query, shape, &op->query_norm, row);
    for (int key = shape->window ? MAX(0, row + 1 - shape->window) : 0; key <= row; key++) {
        double score = 0;
        for (int i = 0; i < size; i++)
            score += query[i] * (past->keys[key][i] - past->keys[row][i]);
        const double weight = exp(score / sqrt(size));
        total += weight;
        for (int i = 0; i < size; i++)
            mixed[i] += weight * past->values[key][i];
    }
    for (int i = 0; i < size; i++) {
        const double gate = shape->heads.gated ? 1 / (1 + exp(-gates[i])) : 1;
        const double bias =
            shape->biases ? op->value.bias[head / shape->heads.group * size + i] : 0;
        sums[0] += pow(actual[i] - mixed[i] / total * gate, 2);
        sums[1] += pow((mixed[i] / total - bias) * gate, 2);
    }
}

// Runs ROWS rows in two steps. The residual of row `broken` overflows. The caller owns the outputs.
static float *attend(Toy *toy, int broken) {
    const Ops *ops = toy->rig->ops;
    Backend *backend = toy->rig->backend;
    const size_t width = (size_t)toy->shape.heads.query * toy->shape.heads.size;
    float *outputs = NEW_ARRAY(float, ROWS *width);
    Plan *plan = plan_new(&toy->rig->limits, toy->block_count);
    for (int first = 0; first < ROWS; first += CHUNK_ROWS) {
        for (int i = 0; i < CHUNK_ROWS * HIDDEN; i++) {
            const int row = first + i / HIDDEN;
            toy->embed.residual[i] = row == broken ? 1e30F : residual_at(row, i % HIDDEN);
        }
        plan_clear(plan);
        plan_span(plan, 0, CHUNK_ROWS);
        ops->begin_step(backend, plan_batch(plan));
        ops->attention_input(backend, &toy->layers->attention_input);
        ops->attention(backend, &toy->layers->attention);
        rig_end_step(toy->rig);
        rig_wait(toy->rig);
        rig_get(toy->rig, outputs + first * width, toy->layers->attention.output, DTYPE_F32,
                CHUNK_ROWS * width);
    }
    plan_free(plan);
    return outputs;
}

static Toy *open_toy(Shape shape, KvType type) {
    shape.hidden = HIDDEN;
    shape.mlp = shape.vocab = 16;
    shape.kv_type = type;
    return toy_open(rig_cpu(2, NULL), &shape, NULL);
}

// The root mean square of the error, relative to the output's.
static double error_of(Shape shape, KvType type) {
    Toy *toy = open_toy(shape, type);
    const Heads heads = shape.heads;
    float *outputs = attend(toy, -1);
    Past *past = NEW(Past);
    double sums[2] = {0};
    for (int kv = 0; kv < heads.kv; kv++) {
        for (int row = 0; row < ROWS; row++) {
            project(past->keys[row], toy, PART_KEY, kv, row);
            project(past->values[row], toy, PART_VALUE, kv, row);
            normalize_and_rotate(past->keys[row], &shape, &toy->layers->attention_input.key_norm,
                                 row);
            for (int head = kv * heads.group; row % 7 == 3 && head < (kv + 1) * heads.group; head++)
                judge(sums, outputs + ((size_t)row * heads.query + head) * heads.size, toy, past,
                      head, row);
        }
    }
    free(past);
    free(outputs);
    toy_close(toy);
    return sqrt(sums[0] / sums[1]);
}

// Rounding a normal row errs by 2.7% in E4M3, 5.3% in E5M2, 0.7% in INT8 and 9% in NVFP4. Keys and
// values both add that, so twice as much is a fault.
static void expect_rounding_alone(Shape shape) {
    static const double bounds[KV_TYPES] = {2e-4, 0.054, 0.106, 0.014, 0.18};
    for (KvType type = 0; type < KV_TYPES; type++) {
        const double error = error_of(shape, type);
        if (!(error <= bounds[type]))
            test_fail("type %d errs by %g with heads of %d", type, error, shape.heads.size);
    }
}

static void test_shapes(void **state) {
    (void)state;
    expect_rounding_alone((Shape){.heads = {2, 1, 2, 0, 128}});
    expect_rounding_alone((Shape){.heads = {4, 2, 2, 0, 10}, .biases = true, .window = 40});
    expect_rounding_alone((Shape){.heads = {2, 2, 1, 0, 48, 48}, .biases = true, .block_size = 64});
    expect_rounding_alone((Shape){.heads = {3, 1, 3, 0, 64, 48, true}, .biases = true});
    expect_rounding_alone((Shape){.heads = {2, 1, 2, 0, 32, 24, true}, true, .head_norms = true});
}

static void test_outliers_cost_nothing(void **state) {
    (void)state;
    expect_rounding_alone((Shape){.heads = {4, 2, 2, 0, 64}, .biases = true, .key_outlier = 300});
    expect_rounding_alone(
        (Shape){.heads = {2, 1, 2, 0, 64}, .head_norms = true, .key_outlier = 50});
}

static void test_calibrated_scales_never_saturate(void **state) {
    (void)state;
    Shape shape = {.heads = {2, 2, 1, 0, 32}};
    const double uncalibrated = error_of(shape, KV_E4M3);
    for (int i = 0; i < 2; i++) {
        shape.calibrated = i == 0 ? 1e-5F : 0.03F;
        expect_rounding_alone(shape);
        assert_true(error_of(shape, KV_E4M3) != uncalibrated);
    }
}

static void test_a_broken_token_reaches_later_rows_alone(void **state) {
    (void)state;
    enum { BROKEN = 141, WIDTH = 32 };
    for (KvType type = 0; type < KV_TYPES; type++) {
        Toy *toy = open_toy((Shape){.heads = {2, 1, 2, 0, 16}, .biases = true}, type);
        float *outputs = attend(toy, BROKEN);
        for (int i = 0; i < ROWS * WIDTH; i++)
            assert_int_equal(isnan(outputs[i]) != 0, i >= BROKEN * WIDTH);
        free(outputs);
        toy_close(toy);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shapes),
        cmocka_unit_test(test_outliers_cost_nothing),
        cmocka_unit_test(test_calibrated_scales_never_saturate),
        cmocka_unit_test(test_a_broken_token_reaches_later_rows_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
