// Samples or scores picks as kernels/sampling.h lays down, with a team of blocks for each. That is
// one block if picks are many. If they are few it is a cluster, whose blocks take a slice of the
// ids each.
//
// Nothing is sorted. Top-k, top-p and the likeliest tokens are each a radix selection, and as soon
// as few tokens are left in the running they move to a list in shared memory. Probabilities are
// summed as integers, so neither the order of the atomics nor that of the list nor the size of the
// team changes a bit.
#include "kernels/cuda/device.cuh"
#include "kernels/sampling.h"

namespace {

constexpr int THREADS = 512, WARPS = THREADS / WARP;
constexpr int SHORTEST_SLICE = 4 * THREADS * 4; // one round of loads
constexpr int BINS = 256, LIST = 2048;

// A token's value and id as one number. The smaller key is the larger value, then the lower id.
using Key = unsigned long long;
using Mass = unsigned long long;
constexpr Key NO_KEY = ~0ULL;
constexpr float UNIT_MASS = 0x1p40F; // of the likeliest token

struct Shared {
    uint32_t low[BINS][WARP], high[BINS][WARP]; // a histogram for each lane, so for each bank
    Mass own_bins[BINS], bins[BINS];            // of the block, and of the team
    Key list[LIST];
    Key tops[MAX_TOP_LOGPROBS];
    float unbiased[MAX_LOGIT_BIASES], unbanned[MAX_BANS];
    unsigned long long of_warps[WARPS];
    unsigned listed, top_count;
    Sampling sampling;
};

// A row of logits as one of the stages leaves it. Dropped tokens are -inf.
struct View {
    const float *logits;
    int vocab;
    int first, end;                     // this block's slice
    int unmasked = vocab;               // stage 1: ids from here on are dropped
    const uint32_t *marks = nullptr;    // stages 1 and 3
    uint32_t needed = 0, forbidden = 0; // marks
    float largest = 0, temperature = 0; // stage 5, unless the temperature is 0
    float floor = -INFINITY;            // stages 6 to 8
    bool unshifted = false; // scores still decide what stays, but processed logits are shown
    int listed = -1;        // if not negative, the list has all tokens that matter
};

} // namespace

DEVICE Shared &shared() {
    return *(Shared *)shared_memory();
}

DEVICE int pick_index() {
    return blockIdx.x / cluster_blocks();
}

// The team's first block edits the logits and writes the results.
DEVICE bool leads() {
    return cluster_rank() == 0;
}

DEVICE void sync_team() {
    if (cluster_blocks() > 1)
        sync_cluster();
    else
        __syncthreads();
}

template <typename T>
DEVICE T *leaders(T *own) {
    return cluster_blocks() > 1 ? in_block(own, 0) : own;
}

// Joins what the team's blocks have at one place of their shared memory.
template <typename Join>
DEVICE unsigned long long across_blocks(const unsigned long long *own, Join join) {
    unsigned long long value = *own;
#pragma unroll
    for (int rank = 0; rank < MAX_CLUSTER; rank++)
        if (rank < cluster_blocks() && rank != cluster_rank())
            value = join(value, *in_block(own, rank));
    return value;
}

DEVICE View raw_view(const float *logits, int vocab) {
    const int slice = ROUND_UP(CEIL_DIV(vocab, cluster_blocks()), 4),
              first = cluster_rank() * slice;
    return {logits, vocab, first, min(first + slice, vocab)};
}

DEVICE Key key_of(float value, int id) {
    const uint32_t bits = __float_as_uint(value + 0.0F); // -0 is 0
    return (Key)(bits >> 31 ? bits : bits ^ 0x7fffffff) << 32 | (uint32_t)id;
}

DEVICE float value_of(Key key) {
    const uint32_t bits = (uint32_t)(key >> 32);
    return __uint_as_float(bits >> 31 ? bits : bits ^ 0x7fffffff);
}

DEVICE Mass mass_of(float score) {
    return __float2ull_rn(fast_exp2(score * LOG2_E) * UNIT_MASS);
}

// A penalty can push the largest value to infinity, and that is then still 0 below itself.
DEVICE float below(float value, float largest) {
    return value == largest ? 0 : value - largest;
}

DEVICE float view_value(const View &view, int id, float logit, uint32_t marks) {
    if (id >= view.unmasked || (marks & view.needed) != view.needed || marks & view.forbidden)
        return -INFINITY;
    if (marks)
        logit = sampling_penalize(logit, marks, &shared().sampling);
    const float score =
        view.temperature != 0 ? below(logit, view.largest) / view.temperature : logit;
    if (score < view.floor)
        return -INFINITY;
    return view.unshifted && score != -INFINITY ? logit / view.temperature : score;
}

// Calls visit(id, logit, marks) for every id of the slice, and round() in all lanes together now
// and then.
template <typename Visit, typename Round>
DEVICE void each_logit(const View &view, Visit visit, Round round) {
    constexpr int AT_ONCE = 4, STEP = THREADS * 4; // loads that are on their way together
    for (int first = view.first; first < view.end; first += AT_ONCE * STEP) {
        float4 logits[AT_ONCE] = {};
        uint4 marks[AT_ONCE] = {};
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            const int id = first + k * STEP + threadIdx.x * 4;
            if (id < view.end)
                logits[k] = *(const float4 *)(view.logits + id);
            if (id < view.end && view.marks)
                marks[k] = *(const uint4 *)(view.marks + id);
        }
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            const int id = first + k * STEP + threadIdx.x * 4;
            const float logit[4] = {logits[k].x, logits[k].y, logits[k].z, logits[k].w};
            const uint32_t mark[4] = {marks[k].x, marks[k].y, marks[k].z, marks[k].w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (id + i < view.end)
                    visit(id + i, logit[i], mark[i]);
        }
        round();
    }
}

// Calls visit(id, value) for every token that may matter.
template <typename Visit, typename Round>
DEVICE void each_value(const View &view, Visit visit, Round round) {
    if (view.listed < 0) {
        const auto viewed = [&](int id, float logit, uint32_t marks) {
            visit(id, view_value(view, id, logit, marks));
        };
        each_logit(view, viewed, round);
    }
    for (int i = threadIdx.x; i < view.listed; i += THREADS) {
        const Key key = shared().list[i];
        // The floor may have risen since the scores were listed.
        const bool stays = view.unshifted || value_of(key) >= view.floor;
        visit((int)(uint32_t)key, stays ? value_of(key) : -INFINITY);
    }
}

template <typename Visit>
DEVICE void each_value(const View &view, Visit visit) {
    each_value(view, visit, [] {});
}

template <typename Join>
DEVICE unsigned long long across_team(unsigned long long value, Join join) {
    const auto across_lanes = [join](unsigned long long x, int lanes) {
        for (int distance = 1; distance < lanes; distance *= 2)
            x = join(x, __shfl_xor_sync(ALL_LANES, x, distance));
        return x;
    };
    value = across_lanes(value, WARP);
    sync_team();
    if (threadIdx.x % WARP == 0)
        shared().of_warps[threadIdx.x / WARP] = value;
    sync_team();
    return across_lanes(across_blocks(&shared().of_warps[threadIdx.x % WARPS], join), WARPS);
}

DEVICE Key team_best(Key key) {
    return across_team(key, [](Key a, Key b) { return a < b ? a : b; });
}

DEVICE Mass team_sum(Mass mass) {
    return across_team(mass, [](Mass a, Mass b) { return a + b; });
}

// Shared memory adds only 32 bits at a time by itself.
DEVICE void add_to_bin(int bin, Mass mass) {
    const int lane = threadIdx.x % WARP;
    const uint32_t low = (uint32_t)mass, before = atomicAdd(&shared().low[bin][lane], low);
    const uint32_t high = (uint32_t)(mass >> 32) + (before + low < before);
    if (high)
        atomicAdd(&shared().high[bin][lane], high);
}

// Fills the bins by the byte of the key at `shift`, for the keys from `first` to `last`. It also
// tries to list all the keys up to `last`.
DEVICE void fill_bins(View &view, Key first, Key last, int shift, bool by_mass) {
    Shared &s = shared();
    sync_team();
    for (int i = threadIdx.x; i < BINS * WARP; i += THREADS)
        s.low[i / WARP][i % WARP] = s.high[i / WARP][i % WARP] = 0;
    if (threadIdx.x == 0)
        s.listed = 0;
    __syncthreads();

    bool listing = view.listed < 0 && last != NO_KEY;
    const bool tried = listing;
    each_value(view, [&](int id, float value) {
        const Key key = key_of(value, id);
        if (key > last)
            return;
        if (key >= first)
            add_to_bin((int)(key >> shift) & (BINS - 1), by_mass ? mass_of(value) : 1);
        if (listing) {
            const unsigned place = atomicAdd(&s.listed, 1U);
            listing = place < LIST;
            if (listing)
                s.list[place] = key;
        }
    });
    __syncthreads();
    if (tried && s.listed <= LIST)
        view.listed = (int)s.listed;
    if (threadIdx.x < BINS) {
        Mass sum = 0;
#pragma unroll 4
        for (int i = 0; i < WARP; i++) {
            const int lane = (i + threadIdx.x) % WARP;
            sum += (Mass)s.high[threadIdx.x][lane] << 32 | s.low[threadIdx.x][lane];
        }
        s.own_bins[threadIdx.x] = sum;
    }
    sync_team();
    if (threadIdx.x < BINS)
        s.bins[threadIdx.x] =
            across_blocks(&s.own_bins[threadIdx.x], [](Mass a, Mass b) { return a + b; });
    __syncthreads();
}

// The last key to keep of the `count` likeliest tokens or, if that is 0, of the fewest that hold a
// `share` of the probability. With `keep_ties`, ids are not told apart.
DEVICE Key select(View &view, int count, float share, bool keep_ties) {
    constexpr int PER_LANE = BINS / WARP;
    const int lane = threadIdx.x % WARP;
    Key first = 0, last = NO_KEY;
    Mass goal = count; // still to be found between those
    for (int shift = 56; shift >= (keep_ties ? 32 : 0); shift -= 8) {
        fill_bins(view, first, last, shift, count == 0);

        // Every warp finds the bin in which the running sum reaches the goal.
        const Mass *bins = shared().bins;
        Mass through = 0;
        for (int i = 0; i < PER_LANE; i++)
            through += bins[lane * PER_LANE + i];
        for (int distance = 1; distance < WARP; distance *= 2) {
            const Mass earlier = __shfl_sync(ALL_LANES, through, max(lane - distance, 0));
            through += lane >= distance ? earlier : 0;
        }
        if (shift == 56) {
            const Mass total = __shfl_sync(ALL_LANES, through, WARP - 1);
            if (count == 0)
                goal = (Mass)ceil((double)share * (double)total);
            goal = goal < total ? goal : total;
        }
        const int short_lanes = __popc(__ballot_sync(ALL_LANES, through < goal));
        const Mass before = __shfl_sync(ALL_LANES, through, max(short_lanes - 1, 0));
        goal -= short_lanes > 0 ? before : 0;
        int bin = short_lanes * PER_LANE;
        for (; bins[bin] < goal; bin++)
            goal -= bins[bin];

        first |= (Key)bin << shift;
        last = first | ((1ULL << shift) - 1);
        if (count > 0 && bins[bin] == goal)
            break;
    }
    return last;
}

// Stage 9. The hash alone bounds the noise, and spares nearly all tokens the logarithms.
DEVICE int draw(const View &view, uint64_t noise_key) {
    Key best = NO_KEY;
    float bar = -3e38F; // some token has reached this
    const auto visit = [&](int id, float score) {
        if (score + SAMPLING_MAX_NOISE < bar)
            return;
        const uint32_t bits = sampling_bits(noise_key, id);
        if (score + 0.7F * (__clz((int)bits) + 1) < bar)
            return;
        const float noisy = score + sampling_noise(noise_key, id);
        bar = fmaxf(bar, noisy);
        best = min(best, key_of(noisy, id));
    };
    each_value(view, visit, [&] { bar = max_lanes(bar, WARP); });
    return (int)(uint32_t)team_best(best);
}

// Stages 4 to 9. `best` is the largest value of the view, which is left as the last stage made it.
DEVICE int choose(View &view, Key best, int position) {
    const Sampling &sampling = shared().sampling;
    if (value_of(best) == -INFINITY)
        return TOKEN_NONE_ALLOWED;
    if (sampling_is_greedy(&sampling))
        return (int)(uint32_t)best;

    view.largest = value_of(best);
    view.temperature = sampling.temperature;
    if (sampling.min_p > 0)
        view.floor = logf(sampling.min_p);
#pragma unroll 1
    for (int stage = 7; stage <= 8; stage++) {
        if (stage == 7 ? sampling.top_k <= 0 || sampling.top_k >= view.vocab : sampling.top_p >= 1)
            continue;
        // The last key of the bin that holds -inf is a NaN's, which fmaxf passes over.
        const Key last = select(view, stage == 7 ? sampling.top_k : 0, sampling.top_p, true);
        view.floor = fmaxf(view.floor, value_of(last));
    }
    return draw(view, sampling_key(sampling.seed, position));
}

// The token's logprob and rank, and the likeliest tokens, among the values of a view. With
// `as_logits` the values are reported as they are.
DEVICE void report(const SampleArgs &args, View view, float largest, int token, bool as_logits) {
    const Pick pick = args.picks[pick_index()];
    view.listed = -1;
    view.unshifted = as_logits && view.temperature != 0;
    const float own =
        view_value(view, token, view.logits[token], view.marks ? view.marks[token] : 0);
    Mass mass = 0;
    unsigned likelier = 0;
    each_value(view, [&](int, float value) {
        mass += as_logits ? 0 : mass_of(below(value, largest));
        likelier += value > own;
    });
    const float log_sum = logf((float)team_sum(mass) / UNIT_MASS);
    const auto reported = [&](float value) {
        return as_logits ? value : below(value, largest) - log_sum;
    };
    likelier = (unsigned)team_sum(likelier);
    if (leads() && threadIdx.x == 0) {
        args.logprobs[pick_index()] = reported(own);
        args.ranks[pick_index()] = likelier + 1;
    }
    if (pick.top == 0)
        return;

    Shared &s = shared();
    const Key last = select(view, pick.top, 0, false);
    if (threadIdx.x == 0)
        s.top_count = 0;
    sync_team();
    each_value(view, [&](int id, float value) {
        if (key_of(value, id) <= last)
            leaders(s.tops)[atomicAdd(leaders(&s.top_count), 1U)] = key_of(value, id);
    });
    sync_team();
    for (int mine = threadIdx.x; leads() && mine < pick.top; mine += THREADS) {
        const Key key = s.tops[mine];
        int place = pick.top_offset;
        for (int i = 0; i < pick.top; i++)
            place += s.tops[i] < key;
        args.top_ids[place] = (int32_t)(uint32_t)key;
        args.top_logprobs[place] = reported(value_of(key));
    }
}

// The bias and the bans go into the logits themselves. An id may have a bias and several bans, so
// all that the bans overwrite is saved before anything is written.
DEVICE void edit_logits(float *logits, const Slot &slot, const Ban *bans, int ban_count) {
    static_assert(MAX_BANS <= THREADS, "a thread for each ban");
    const int mine = threadIdx.x;
    if (mine < ban_count)
        shared().unbanned[mine] = logits[bans[mine].id];
    __syncthreads();
    for (int i = mine; i < slot.bias_count; i += THREADS) {
        shared().unbiased[i] = logits[slot.bias_ids[i]];
        logits[slot.bias_ids[i]] += slot.bias_values[i];
    }
    __syncthreads();
    if (mine < ban_count && sampling_ban_holds(bans[mine], slot.last_token))
        logits[bans[mine].id] = -INFINITY;
}

DEVICE void restore_logits(float *logits, const Slot &slot, const Ban *bans, int ban_count) {
    const int mine = threadIdx.x;
    for (int i = mine; i < slot.bias_count; i += THREADS)
        logits[slot.bias_ids[i]] = shared().unbiased[i];
    if (mine < ban_count)
        logits[bans[mine].id] = shared().unbanned[mine];
}

DEVICE void report_nothing(const SampleArgs &args, const Pick &pick) {
    if (threadIdx.x == 0) {
        args.logprobs[pick_index()] = 0;
        args.ranks[pick_index()] = 0;
    }
    for (int i = threadIdx.x; i < pick.top; i += THREADS) {
        args.top_ids[pick.top_offset + i] = 0;
        args.top_logprobs[pick.top_offset + i] = 0;
    }
}

static __global__ void __launch_bounds__(THREADS, 1) sample_picks(const SampleArgs args) {
    take_turn();
    const Pick pick = args.picks[pick_index()];
    Slot &slot = args.slots.slots[pick.slot];
    if (pick.depth != args.depth)
        return;
    if (pick.depth > 0 && args.rows[pick.row].token != args.tokens[pick_index() - 1]) {
        if (leads())
            report_nothing(args, pick);
        if (leads() && threadIdx.x == 0)
            args.tokens[pick_index()] = TOKEN_REJECTED;
        return;
    }
    uint32_t *marks = args.slots.marks + (size_t)pick.slot * args.slots.marks_width;
    float *logits = args.logits + (size_t)pick_index() * args.stride;
    const Sampling &sampling = shared().sampling;
    if (threadIdx.x == 0)
        shared().sampling = slot.sampling;

    // One pass over the raw logits is all that a plain greedy pick needs. NaN counts as infinity.
    View view = raw_view(logits, args.vocab);
    float raw_largest = -INFINITY, best_logit = -INFINITY;
    int best_id = 0;
    const auto survey = [&](int id, float logit, uint32_t) {
        raw_largest = fmaxf(raw_largest, fabsf(logit) < INFINITY ? logit : INFINITY);
        if (logit > best_logit && id < args.sampled_vocab) {
            best_logit = logit;
            best_id = id;
        }
    };
    each_logit(view, survey, [] {});
    raw_largest = value_of(team_best(key_of(raw_largest, 0)));

    int token = raw_largest == INFINITY ? TOKEN_NOT_FINITE : pick.target;
    float largest = raw_largest;
    const bool sampled = pick.target == TARGET_SAMPLE;
    if (sampled && raw_largest != INFINITY) {
        view.unmasked = args.sampled_vocab;
        view.marks = slot.marked ? marks : nullptr;
        view.needed = slot.restricted ? MARK_ALLOWED : 0;
        view.forbidden = pick.position < sampling.min_length ? MARK_STOP : 0;

        const Ban *bans = args.bans + pick.first_ban;
        Key best = key_of(best_logit, best_id);
        if (slot.marked || slot.bias_count > 0 || pick.ban_count > 0) {
            if (leads())
                edit_logits(logits, slot, bans, pick.ban_count);
            sync_team();
            best = NO_KEY;
            each_value(view, [&](int id, float value) { best = min(best, key_of(value, id)); });
        }
        best = team_best(best);
        token = choose(view, best, pick.position);

        if (sampling.processed_logprobs) {
            largest = view.temperature != 0 ? 0 : value_of(best);
        } else {
            view = raw_view(logits, args.vocab);
            if (leads())
                restore_logits(logits, slot, bans, pick.ban_count);
        }
        sync_team();
    }

    if (token >= 0 && pick.top != TOP_NONE)
        report(args, view, largest, token, sampled && sampling.report_logits);
    else if (leads())
        report_nothing(args, pick);
    sync_team(); // and no block ends while another reads its memory
    if (leads() && threadIdx.x == 0) {
        args.tokens[pick_index()] = token;
        if (sampled)
            slot.last_token = max(token, 0);
        if (sampled && token >= 0 && slot.marked)
            marks[token]++;
    }
}

static int team_size(Queue *queue, const SampleArgs &args) {
    if (!queue_has_clusters(queue, (const void *)sample_picks))
        return 1;
    if (queue->variant.sampler_blocks > 0)
        return queue->variant.sampler_blocks;
    // A cluster needs neighbouring multiprocessors, so clusters cannot use them all.
    int blocks = MAX_CLUSTER;
    while (blocks > 1 && (blocks * SHORTEST_SLICE > args.vocab ||
                          blocks * args.at_once > queue->processors * 3 / 4))
        blocks /= 2;
    return blocks;
}

void launch_sample(Queue *queue, const SampleArgs *args) {
    const int team = team_size(queue, *args);
    launch(queue, sample_picks, {args->count * team, THREADS, sizeof(Shared), team}, *args);
}
