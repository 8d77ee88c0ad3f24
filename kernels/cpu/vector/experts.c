// A mixture of experts. Rows are grouped by expert, and all the groups of a wave share three loops:
// packing, the products up, and the products down. Each leaf of each expert is weighed by itself
// and added in fixed point, so it does not matter which rank holds it.
#include "kernels/cpu/vector/fixed.h"
#include "kernels/cpu/vector/quantized.h"
#include "kernels/cpu/vector/router.h"
#include "kernels/recurrence.h"

typedef enum { INPUTS, INNER } Stage; // which of ExpertsWork's packed rows

// Rows of a wave that use one expert.
typedef struct {
    const Experts *experts;
    int index;                   // in their stacks
    int first, count;            // among the wave's rows
    int first_tile, first_panel; // the counts of the groups before it
} Group;

// A round's rows on their way through some experts: the residual's, or the bottleneck's.
typedef struct {
    const Round *round;
    const float *inputs;
    bool normalizes;
    float *outputs; // that are added to
    int width;      // of both
} Pass;

typedef struct {
    const Round *round;
    const Pass *pass;
    const ExpertUse *uses; // one for each row
    Group groups[BLOCK_ROWS];
    int count, rows, tiles, panels;
    int widths[2]; // the room of a row, at each stage
} Wave;

static int tile_count(const Group *group) {
    return CEIL_DIV(group->count, TILE_ROWS);
}

static bool rounds_at(const Round *round, const Experts *experts, Stage stage) {
    const Cpu *cpu = round->cpu;
    if (stage == INNER) // bricks must be the same for any rank count
        return product_rounds(cpu, &experts->down.first) && experts->leaf % BRICK == 0;
    return product_rounds(cpu, &experts->up.first) ||
           (round->op->gated && product_rounds(cpu, &experts->gate.first));
}

static Tile tile_of(const Wave *wave, const Group *group, int index, Stage stage) {
    const Cpu *cpu = wave->round->cpu;
    const int tiles = tile_count(group), begin = index * group->count / tiles;
    const size_t first = group->first + begin, width = wave->widths[stage];
    return (Tile){
        .cpu = cpu,
        .packed = cpu->work.experts.packed[stage] + first * ROUND_UP(width, CHUNK),
        .rounded = rounds_at(wave->round, group->experts, stage)
                       ? cpu->work.experts.rounded[stage] + first * CEIL_DIV(width, BRICK)
                       : NULL,
        .first = (int)first,
        .count = (index + 1) * group->count / tiles - begin,
        .index = index,
        .siblings = tiles,
    };
}

static float *packed_at(const Tile *tile, int row, size_t col) {
    return (float *)tile->packed + (col / CHUNK * tile->count + row) * CHUNK + col % CHUNK;
}

static void pack_inputs(const void *context, int index, int thread) {
    (void)thread;
    const Wave *wave = context;
    const Round *round = wave->round;
    const Group *group = &wave->groups[wave->count - 1];
    while (group->first_tile > index)
        group--;
    const Tile tile = tile_of(wave, group, index - group->first_tile, INPUTS);
    const int cols = wave->widths[INPUTS];
    for (int r = 0; r < tile.count; r++) {
        const size_t row = wave->uses[tile.first + r].row;
        const float *x = wave->pass->inputs + row * cols;
        const float scale = round->cpu->work.experts.norm_scales[row];
        for (int col = 0; col < ROUND_UP(cols, BRICK); col += LANES)
            vec_store(packed_at(&tile, r, col), wave->pass->normalizes
                                                    ? experts_normed(round->op, x, col, cols, scale)
                                                    : vec_load_within(x, col, cols, 0));
    }
    if (tile.rounded)
        quantized_round_inputs(&tile, cols);
}

// A panel of outputs is a brick of the next product's inputs, so it is packed at once.
static void multiply_up(const void *context, int index, int thread) {
    (void)thread;
    _Static_assert((int)PANEL == (int)BRICK, "a panel is packed as one brick");
    const Wave *wave = context;
    const Group *group = &wave->groups[wave->count - 1];
    while (group->first_panel > index)
        group--;
    const int panel = index - group->first_panel;
    const bool gated = wave->round->op->gated;
    const Matrix up = stacked_matrix(&group->experts->up, group->index);
    const Matrix gate = gated ? stacked_matrix(&group->experts->gate, group->index) : up;
    for (int t = 0; t < tile_count(group); t++) {
        const Tile tile = tile_of(wave, group, t, INPUTS), inner = tile_of(wave, group, t, INNER);
        _Alignas(Vec) float gates[TILE_ROWS][PANEL], ups[TILE_ROWS][PANEL];
        if (gated)
            product_multiply(gates, &gate, panel, &tile, 0, gate.cols);
        product_multiply(ups, &up, panel, &tile, 0, up.cols);
        for (int r = 0; r < tile.count; r++) {
            float *out = packed_at(&inner, r, (size_t)panel * PANEL);
            for (int i = 0; i < PANEL; i += LANES) {
                const Vec value = vec_load_within(ups[r], i, up.rows - panel * PANEL, 0);
                const Vec other = gated ? vec_load(&gates[r][i]) : vec_max(vec_of(0), value);
                vec_store(out + i,
                          gated ? vec_swiglu(other, value, wave->round->op->limit) : other * other);
            }
            if (inner.rounded)
                quantized_round_brick(
                    (RoundedInputs *)inner.rounded + (size_t)panel * inner.count + r, out);
        }
    }
}

static FixedSums *sums_of(const Round *round, int panel) {
    return round->cpu->work.experts.sums + (size_t)panel * round->count;
}

static void add_tile(const Wave *wave, const Matrix *down, int leaf, int panel, const Tile *tile) {
    const ExpertUse *uses = wave->uses + tile->first;
    FixedSums *sums = sums_of(wave->round, panel);
    RunningSums running[TILE_ROWS];
    unsigned faulty_rows = 0;
    for (int r = 0; r < tile->count; r++)
        memcpy(&running[r], sums[uses[r].row].values, sizeof running[r]);
    for (int col = 0; col < down->cols; col += leaf) {
        _Alignas(Vec) float leaves[TILE_ROWS][PANEL];
        product_multiply(leaves, down, panel, tile, col, MIN(col + leaf, down->cols));
        for (int r = 0; r < tile->count; r++) {
            EACH_VEC(v) {
                float *values = &leaves[r][v * LANES];
                vec_store(values, vec_load(values) * uses[r].weight);
            }
            if (!add_leaf(&running[r], leaves[r]))
                faulty_rows |= 1U << r;
        }
    }
    const uint64_t offset = fixed_offset(CEIL_DIV(down->cols, leaf));
    for (int r = 0; r < tile->count; r++) {
        FixedSums *own = &sums[uses[r].row];
        UNROLL for (int i = 0; i < PANEL / WIDE_LANES; i++) {
            running[r].values[i] += offset;
        }
        own->faults |= faulty_rows >> r & 1;
        if (own->faults) // garbage could overflow the collective's signed sum
            memset(own->values, 0, sizeof own->values);
        else
            memcpy(own->values, &running[r], sizeof own->values);
    }
}

// One task takes a panel through all the groups, so no two write the same sums.
static void multiply_down(const void *context, int panel, int thread) {
    (void)thread;
    const Wave *wave = context;
    for (const Group *group = wave->groups; group < wave->groups + wave->count; group++) {
        const Matrix down = stacked_matrix(&group->experts->down, group->index);
        for (int t = 0; t < tile_count(group); t++) {
            const Tile tile = tile_of(wave, group, t, INNER);
            add_tile(wave, &down, group->experts->leaf, panel, &tile);
        }
    }
}

// Runs the wave, and empties it.
static void run_wave(Wave *wave) {
    const Cpu *cpu = wave->round->cpu;
    if (wave->count == 0)
        return;
    team_for(cpu->team, wave->tiles, pack_inputs, wave);
    team_for(cpu->team, wave->panels, multiply_up, wave);
    team_for(cpu->team, panel_count(wave->pass->width), multiply_down, wave);
    wave->uses += wave->rows;
    wave->count = wave->rows = wave->tiles = wave->panels = 0;
}

// A group is cut only if no wave could hold it, since each piece reads the weights again.
static void add_group(Wave *wave, const Experts *experts, int index, int rows) {
    while (rows > 0) {
        const int count = MIN(rows, BLOCK_ROWS);
        if (wave->rows + count > BLOCK_ROWS)
            run_wave(wave);
        Group *group = &wave->groups[wave->count++];
        *group = (Group){experts, index, wave->rows, count, wave->tiles, wave->panels};
        wave->rows += count;
        wave->tiles += tile_count(group);
        wave->panels += panel_count(experts->up.first.rows);
        rows -= count;
    }
}

// This rank's number for an expert: the routed ones, and then the shared one. -1 if it lacks it.
static int local_expert(const Round *round, int expert) {
    const ExpertsOp *op = round->op;
    if (expert == round->cpu->limits.mixture.experts)
        return op->shared.count > 0 ? op->routed.count : -1;
    expert -= op->routed.first;
    return expert >= 0 && expert < op->routed.count ? expert : -1;
}

// Sorts the uses by expert, and says where those of each end.
static void sort_uses(int ends[MAX_EXPERTS + 1], const Round *round) {
    const ExpertsWork *work = &round->cpu->work.experts;
    const int choices = round->count * round->choices, experts = round->op->routed.count + 1;
    memset(ends, 0, experts * sizeof *ends);
    for (int i = 0; i < choices; i++) {
        const int expert = local_expert(round, work->choices[i].expert);
        if (expert >= 0 && expert + 1 < experts)
            ends[expert + 1]++;
    }
    for (int expert = 1; expert < experts; expert++)
        ends[expert] += ends[expert - 1];
    for (int i = 0; i < choices; i++) {
        const int expert = local_expert(round, work->choices[i].expert);
        if (expert >= 0)
            work->uses[ends[expert]++] = (ExpertUse){i / round->choices, work->choices[i].weight};
    }
}

static void clear_panel(const void *context, int panel, int thread) {
    (void)thread;
    const Round *round = context;
    memset(sums_of(round, panel), 0, round->count * sizeof(FixedSums));
}

static void finish_panel(const void *context, int panel, int thread) {
    (void)thread;
    const Pass *pass = context;
    for (size_t row = 0; row < (size_t)pass->round->count; row++)
        add_fixed_sums(pass->outputs + row * pass->width, pass->width, panel,
                       sums_of(pass->round, panel) + row, NULL);
}

// Takes this rank's experts `first` to end - 1, whose uses end at `ends`, and sums over the ranks.
static void run_pass(const Pass *pass, const int *ends, int first, int end) {
    const Round *round = pass->round;
    const Cpu *cpu = round->cpu;
    const Limits *limits = &cpu->limits;
    const ExpertsOp *op = round->op;
    const int panels = panel_count(pass->width);
    team_for(cpu->team, panels, clear_panel, round);
    int begin = first > 0 ? ends[first - 1] : 0;
    Wave wave = {round, pass, cpu->work.experts.uses + begin,
                 .widths = {pass->width, MAX(limits->intermediate, limits->mixture.width)}};
    for (int expert = first; expert < end; begin = ends[expert++]) {
        if (expert < op->routed.count)
            add_group(&wave, &op->routed, expert, ends[expert] - begin);
        else
            add_group(&wave, &op->shared, 0, ends[expert] - begin);
    }
    run_wave(&wave);
    if (cpu->ranks > 1) {
        const size_t bytes = sizeof(FixedSums) * round->count * panels;
        limits->collective->sum(limits->collective, cpu->work.experts.sums, bytes / sizeof(int64_t),
                                DTYPE_I64);
    }
    team_for(cpu->team, panels, finish_panel, pass);
}

static void run_round(const Round *round) {
    const ExpertsOp *op = round->op;
    const Bottleneck *neck = &op->bottleneck;
    int ends[MAX_EXPERTS + 1];
    router_choose(round);
    sort_uses(ends, round);
    if (neck->inputs) {
        const int width = neck->narrowing.rows;
        const size_t offset = (size_t)round->first * width;
        const Pass narrow = {round, (const float *)neck->inputs + offset, false,
                             (float *)neck->outputs + offset, width};
        memset(narrow.outputs, 0, sizeof(float) * round->count * width);
        run_pass(&narrow, ends, 0, op->routed.count);
    }
    const Pass wide = {round, round->input, true, round->residual, round->cpu->limits.hidden};
    run_pass(&wide, ends, neck->inputs ? op->routed.count : 0, op->routed.count + 1);
}

// Every rank does all of this product, so it needs no leaves.
static void widen_tile(const void *context, int panel, const Tile *tile) {
    const ExpertsOp *op = context;
    const Matrix *matrix = &op->bottleneck.widening;
    _Alignas(Vec) float sums[TILE_ROWS][PANEL];
    product_multiply(sums, matrix, panel, tile, 0, matrix->cols);
    for (int r = 0; r < tile->count; r++) {
        float *row = op->residual + (size_t)(tile->first + r) * matrix->rows;
        for (int i = 0, col = panel * PANEL; i < PANEL; i += LANES, col += LANES)
            vec_store_within(row, col, matrix->rows,
                             vec_load_within(row, col, matrix->rows, 0) + vec_load(&sums[r][i]));
    }
}

void cpu_experts(Backend *backend, const ExpertsOp *op) {
    const Cpu *cpu = cpu_of(backend);
    const Limits *limits = &cpu->limits;
    const Bottleneck *neck = &op->bottleneck;
    const int rows = cpu->batch->row_count;
    const float *input = op->input ? op->input : op->residual;
    if (neck->inputs)
        cpu_project_input(backend,
                          &(ProjectInputOp){neck->inputs, input, op->norm, {neck->narrowing}, 1});
    Round round = {cpu, op, .choices = op->layer < 0 ? 1 : limits->mixture.per_token + 1};
    for (; round.first < rows; round.first += round.count) {
        const int left = rows - round.first;
        round.count = CEIL_DIV(left, CEIL_DIV(left, experts_round_rows(limits)));
        round.residual = op->residual + (size_t)round.first * limits->hidden;
        round.input = input + (size_t)round.first * limits->hidden;
        run_round(&round);
    }
    if (!neck->inputs)
        return;
    Block block = {cpu, neck->outputs, rows, neck->widening.cols,
                   .rounds = product_rounds(cpu, &neck->widening)};
    while (product_next_block(&block))
        product_for_tiles(&block, panel_count(limits->hidden), widen_tile, op);
}
