// The work before and after the experts' products: each row's choices, and its weighted sum.
#include "kernels/cuda/experts/kernels.h"
#include "kernels/cuda/experts/ptx_tiles.cuh"

#include "kernels/cuda/device.cuh"

namespace {

constexpr int WARPS = FLAT_THREADS / WARP;
static_assert(MAX_EXPERTS_PER_TOKEN <= WARP, "each choice has a lane");

// A warp's row in shared memory. Lane l has experts l, l + 32, and so on.
struct Ballot {
    float *scores, *keys; // [experts]
    float *strengths;     // [groups]
};

struct Candidate {
    uint32_t key; // ordered as the float is; 0 for none
    int expert;
};

} // namespace

static __host__ __device__ int ballot_floats(const RouteArgs &args) {
    return 2 * args.experts + args.router.groups;
}

static __host__ __device__ int choosing_blocks(const RouteArgs &args) {
    return args.logits ? CEIL_DIV(args.routes.count, WARPS) : 0;
}

DEVICE float sigmoid(float x) {
    return 1 / (1 + fast_exp2(-LOG2_E * x));
}

// Returns whether all logits were finite, and all keys numbers.
DEVICE bool score(const RouteArgs &args, const Ballot &ballot, int row) {
    const Router &router = args.router;
    const int lane = threadIdx.x % WARP;
    const float *logits = args.logits + (size_t)row * router.matrix.rows;
    const bool soft = router.scoring == SCORES_SOFTMAX;
    float largest = -INFINITY, total = 0;
    bool sound = true;
#pragma unroll 4
    for (int i = lane; i < args.experts; i += WARP) {
        const float logit = logits[i], bias = router.choice_bias ? router.choice_bias[i] : 0;
        ballot.scores[i] = logit;
        ballot.keys[i] = bias;
        largest = fmaxf(largest, logit);
        sound &= fabsf(logit) < INFINITY && fabsf(bias) <= INFINITY;
    }
    largest = max_lanes(largest, WARP);
    for (int i = lane; i < args.experts; i += WARP) {
        const float logit = ballot.scores[i];
        total += ballot.scores[i] = soft ? fast_exp2((logit - largest) * LOG2_E) : sigmoid(logit);
    }
    const float factor = soft ? 1 / sum_lanes(total, WARP) : 1;
    for (int i = lane; i < args.experts; i += WARP)
        ballot.keys[i] += ballot.scores[i] *= factor;
    __syncwarp();
    return __ballot_sync(ALL_LANES, sound) == ALL_LANES;
}

DEVICE void drop_weak_groups(const RouteArgs &args, const Ballot &ballot) {
    const int groups = args.router.groups, size = args.experts / groups;
    for (int group = threadIdx.x % WARP; group < groups; group += WARP) {
        float best = -INFINITY, second = -INFINITY;
        for (int i = group * size; i < (group + 1) * size; i++) {
            second = fmaxf(second, fminf(best, ballot.keys[i]));
            best = fmaxf(best, ballot.keys[i]);
        }
        ballot.strengths[group] = best + second;
    }
    __syncwarp();
    for (int group = threadIdx.x % WARP; group < groups; group += WARP) {
        const float own = ballot.strengths[group];
        int stronger = 0;
        for (int i = 0; i < groups; i++)
            stronger += i < group ? ballot.strengths[i] >= own : ballot.strengths[i] > own;
        for (int i = 0; i < size && stronger >= args.router.top_groups; i++)
            ballot.keys[group * size + i] = -INFINITY;
    }
    __syncwarp();
}

// An expert that was taken has a key of all ones, which is ordered as 0.
DEVICE Candidate best_of_lane(const Ballot &ballot, int experts) {
    Candidate best = {0, 0};
#pragma unroll 4
    for (int i = threadIdx.x % WARP; i < experts; i += WARP) {
        const uint32_t bits = __float_as_uint(ballot.keys[i]);
        const uint32_t key = bits >> 31 ? ~bits : bits | 1U << 31;
        best = key > best.key ? Candidate{key, i} : best;
    }
    return best;
}

// Lane i gets the i-th best.
DEVICE int take_best(const RouteArgs &args, const Ballot &ballot) {
    const int lane = threadIdx.x % WARP;
    int own = 0;
    for (int i = 0; i < args.routes.per_token; i++) {
        const Candidate best = best_of_lane(ballot, args.experts);
        const uint32_t key = largest_in_warp(best.key);
        const int expert = (int)~largest_in_warp(best.key == key ? ~best.expert : 0);
        own = lane == i ? expert : own;
        if (expert % WARP == lane)
            ballot.keys[expert] = __uint_as_float(~0U);
    }
    return own;
}

// With one warp. A row whose logits are not finite takes the first experts, with weights of NaN.
DEVICE void choose(const RouteArgs &args, int row) {
    const Routes &routes = args.routes;
    const int lane = threadIdx.x % WARP, use = row * routes.per_token + lane;
    float *own = (float *)shared_memory() + threadIdx.x / WARP * ballot_floats(args);
    const Ballot ballot = {own, own + args.experts, own + 2 * args.experts};
    const bool is_padding = args.rows[row].block < 0;
    int expert = lane;
    float weight = NAN;
    if (score(args, ballot, row)) {
        if (args.router.top_groups < args.router.groups)
            drop_weak_groups(args, ballot);
        expert = take_best(args, ballot);
        weight = lane < routes.per_token ? ballot.scores[expert] : 0;
        const float total = sum_lanes(weight, WARP);
        weight = weight / (args.router.renormalizes ? total + 1e-20F : 1) * args.router.scale;
    }
    if (lane >= routes.per_token)
        return;
    const int local = expert - routes.first;
    const bool held = !is_padding && local >= 0 && local < routes.held;
    routes.weights[use] = held ? weight : 0;
    args.report[(size_t)row * args.report_stride + lane] = (uint16_t)expert;
    if (held)
        routes.lists[local * routes.count + atomicAdd(&routes.counters->uses[local].value, 1U)] =
            use;
}

// With a whole block.
DEVICE void prepare(const RouteArgs &args, int row) {
    const int hidden = args.input.hidden;
    uint16_t *normed = args.normed + (size_t)row * hidden;
    float *sums = (float *)shared_memory();
    if (args.normalizes)
        normalize_row(args.type, normed, args.input, row, sums);
    if (!args.shared_gate)
        return;
    __syncthreads();
    float logit = 0;
    for (int col = threadIdx.x * 8; col < hidden; col += FLAT_THREADS * 8) {
        const Eight x = load_eight(args.type, normed + col);
        const Eight gate = load_eight(args.shared_gate + col);
#pragma unroll
        for (int i = 0; i < 8; i++)
            logit = fmaf(x.at[i], gate.at[i], logit);
    }
    logit = sum_lanes(logit, WARP);
    if (threadIdx.x % WARP == 0)
        sums[threadIdx.x / WARP] = logit;
    __syncthreads();
    logit = sum_lanes(sums[threadIdx.x % WARPS], WARPS);
    if (threadIdx.x == 0)
        args.routes.shared_weights[row] = sigmoid(logit);
}

// The first blocks choose and the others prepare, since neither needs the other.
static __global__ void __launch_bounds__(FLAT_THREADS) route_rows(const RouteArgs args) {
    hand_on_turn();
    const int row = blockIdx.x * WARPS + threadIdx.x / WARP;
    if ((int)blockIdx.x >= choosing_blocks(args))
        prepare(args, blockIdx.x - choosing_blocks(args));
    else if (row < args.routes.count)
        choose(args, row);
}

void launch_route(Queue *queue, const RouteArgs *args) {
    const int preparing = args->normalizes || args->shared_gate ? args->routes.count : 0;
    const size_t floats = (size_t)WARPS * MAX(ballot_floats(*args), 1);
    launch(queue, route_rows,
           {choosing_blocks(*args) + preparing, FLAT_THREADS, floats * sizeof(float)}, *args);
}

// An output whose weight is 0 may never have been written.
DEVICE uint4 load_output(const CombineArgs &args, const uint16_t *outputs, size_t use, int col,
                         float weight) {
    return weight != 0 ? *(const uint4 *)(outputs + use * args.hidden + col) : uint4{};
}

template <DType TYPE>
DEVICE void add_output(Eight &sum, const uint4 &output, float weight) {
    const Eight wide = load_eight(TYPE, (const uint16_t *)&output);
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum.at[i] = fmaf(wide.at[i], weight, sum.at[i]);
}

// A thread has eight columns, and adds the shared expert and then the choices in their order.
template <DType TYPE>
static __global__ void __launch_bounds__(FLAT_THREADS) combine_rows(const CombineArgs args) {
    constexpr int BATCH = 8; // loads that are under way together
    hand_on_turn();
    const Routes &routes = args.routes;
    const unsigned index = (unsigned)flat_index(), eights = args.hidden / 8;
    for (int i = index; i < routes.held; i += gridDim.x * FLAT_THREADS)
        routes.counters->uses[i].value = 0;
    if (index < GROUPED_LAUNCHES)
        routes.counters->drawn[index].value = 0;
    const int row = index / eights, col = index % eights * 8;
    if (row >= routes.count)
        return;

    const size_t place = (size_t)row * args.hidden + col;
    const Eight before = args.adds ? load_eight(args.residual + place) : Eight{};
    Eight sum = {};
    if (args.shared_outputs)
        add_output<TYPE>(sum, load_output(args, args.shared_outputs, row, col, 1),
                         routes.shared_weights ? routes.shared_weights[row] : 1);
    for (int first = 0; first < routes.per_token; first += BATCH) {
        const int use = row * routes.per_token + first;
        float weights[BATCH];
        uint4 outputs[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            weights[i] = first + i < routes.per_token ? routes.weights[use + i] : 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            outputs[i] = load_output(args, args.outputs, use + i, col, weights[i]);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            add_output<TYPE>(sum, outputs[i], weights[i]);
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum.at[i] += before.at[i];
    if (args.rounded)
        store_eight(TYPE, args.rounded + place, sum);
    else
        store_eight(args.residual + place, sum);
}

void launch_combine(Queue *queue, const CombineArgs *args) {
    launch(queue, args->type == DTYPE_BF16 ? combine_rows<DTYPE_BF16> : combine_rows<DTYPE_F16>,
           flat_grid((size_t)args->routes.count * args->hidden / 8), *args);
}
