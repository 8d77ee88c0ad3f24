// Folded queries attend to the cache of latents, in prefill and in decoding, densely or by a list.
//
// A query's 512 sums do not fit in one warp, so the four warps of a block share the channels. Each
// keeps its quarter of the queries in registers, scores a chunk of 16 keys over that quarter, and
// leaves the outcome in shared memory. After the chunk's one barrier, all four add those up, work
// out the same weights, and mix their own quarter of the latents. So a key is read from the cache
// once for all heads of the block, and serves as the value too.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/latent/kernels.h"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int CHUNK = 16, STAGES = 4;
constexpr int OWN_CHANNELS = LATENT_SIZE / WARPS, OWN_SQUARES = OWN_CHANNELS / 16;
// An odd number of vectors, which spreads a square over all banks.
constexpr int KEY_ROW_BYTES = 2 * (LATENT_SIZE + LATENT_ROTATED) + 16;
constexpr int STAGE_BYTES = CHUNK * KEY_ROW_BYTES, RING_BYTES = STAGES * STAGE_BYTES;
constexpr int EXCHANGE_VECTORS = 2 * THREADS; // of one tile's scores, for one chunk

static_assert(LATENT_ROTATED == WARPS * 16);

// The keys of one sequence that a block takes, by their numbers in the list of its last row.
struct Keys {
    int slot, row, position;
    int begin, end; // the first is a multiple of CHUNK
};

// A warp's share of 16 queries. A lane has two of them, as mma lays them out.
template <bool ROTATES>
struct Tile {
    uint32_t queries[OWN_SQUARES + ROTATES][4];
    float sums[2 * OWN_SQUARES][4];
    float largest[2], total[2]; // the first in powers of two, the second over this lane's keys
    int ends[2];                // of the keys that they see; 0 for a query that takes no part
};

} // namespace

// It depends on the batch only through `parts`, which deterministic mode fixes.
DEVICE int part_length(const LatentArgs &args, int keys) {
    return max(args.shortest_part, ROUND_UP(CEIL_DIV(keys, args.parts), CHUNK));
}

// ---- The ring. Eight threads copy a key.

// The row of the cache that this thread copies for a chunk, or -1.
DEVICE int find_key(const LatentArgs &args, const Keys &keys, int chunk) {
    const int key = chunk * CHUNK + thread_anew() / 8, shift = args.slots.block_shift;
    if (key >= keys.end)
        return -1;
    const int position = selection_position(args.op.selection, keys.row, keys.position, key);
    const int32_t *table = args.slots.tables + (size_t)keys.slot * args.slots.table_width;
    return (table[position >> shift] << shift) + (position & ((1 << shift) - 1));
}

DEVICE uint32_t stage_address(unsigned chunk) {
    return shared_address(shared_memory()) + chunk % STAGES * STAGE_BYTES;
}

// Keys past the end are zeros, as a weight of 0 would not hide a NaN.
template <bool ROTATES>
DEVICE void copy_chunk(const LatentArgs &args, const Keys &keys, int chunk, int key) {
    const unsigned thread = thread_anew();
    const uint32_t to = stage_address(chunk) + thread / 8 * KEY_ROW_BYTES + thread % 8 * 16;
    const uint16_t *from = (const uint16_t *)args.op.cache + thread % 8 * 8 +
                           (size_t)max(key, 0) * (LATENT_SIZE + ROTATES * LATENT_ROTATED);
    if (chunk * CHUNK < keys.end) {
#pragma unroll
        for (int i = 0; i < LATENT_SIZE / 64 + ROTATES; i++)
            copy_async(to + i * 128, from + i * 64, key >= 0);
    }
    commit_copies();
}

// ---- A chunk

// The first channel of one of the warp's squares. The last is among the rotated ones.
DEVICE int square_channel(int square) {
    const int warp = threadIdx.x / WARP;
    return square < OWN_SQUARES ? warp * OWN_CHANNELS + square * 16 : LATENT_SIZE + warp * 16;
}

DEVICE uint32_t square_address(int chunk, int square) {
    const int lane = threadIdx.x % WARP;
    return stage_address(chunk) + lane % 16 * KEY_ROW_BYTES + lane / 16 * 16 +
           square_channel(square) * 2;
}

// Chunks take turns in two places, so that a warp may run ahead into the next.
template <int TILES>
DEVICE float4 *exchange_of(unsigned chunk, int tile) {
    return (float4 *)(shared_memory() + RING_BYTES) + (chunk % 2 * TILES + tile) * EXCHANGE_VECTORS;
}

template <DType TYPE, int TILES, bool ROTATES>
DEVICE void score_chunk(const Tile<ROTATES> (&tiles)[TILES], int chunk) {
    float scores[TILES][2][4] = {};
#pragma unroll
    for (int square = 0; square < OWN_SQUARES + ROTATES; square++) {
        uint32_t keys[4];
        load_matrices(keys, square_address(chunk, square));
#pragma unroll
        for (int t = 0; t < TILES; t++) {
            mma<TYPE>(scores[t][0], tiles[t].queries[square], keys[0], keys[2]);
            mma<TYPE>(scores[t][1], tiles[t].queries[square], keys[1], keys[3]);
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) { // a vector has one query's four
        const float(&own)[2][4] = scores[i / 2];
        const int at = i % 2 * 2;
        exchange_of<TILES>(chunk, i / 2)[i % 2 * THREADS + threadIdx.x] = {
            own[0][at], own[0][at + 1], own[1][at], own[1][at + 1]};
    }
}

// Makes the weights of a chunk whose first key is `first`, and shrinks what came before to match.
template <DType TYPE, bool ROTATES>
DEVICE void weigh_chunk(uint32_t (&weights)[4], Tile<ROTATES> &tile, const float4 *exchange,
                        int first, float scale) {
    float shrinks[2];
#pragma unroll
    for (int q = 0; q < 2; q++) {
        float scores[4] = {};
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            const float4 four = exchange[q * THREADS + warp * WARP + threadIdx.x % WARP];
            scores[0] += four.x, scores[1] += four.y, scores[2] += four.z, scores[3] += four.w;
        }
        float largest = tile.largest[q];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int key = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
            scores[i] = key < tile.ends[q] ? scores[i] * scale : -INFINITY;
            largest = fmaxf(largest, scores[i]);
        }
        largest = max_lanes(largest, 4);
        shrinks[q] = fast_exp2(tile.largest[q] - largest);
        tile.largest[q] = largest;
        tile.total[q] *= shrinks[q];
#pragma unroll
        for (float &score : scores) {
            score = fast_exp2(score - largest);
            tile.total[q] += score;
        }
        weights[q] = pack(TYPE, scores[0], scores[1]);
        weights[2 + q] = pack(TYPE, scores[2], scores[3]);
    }
    if (!__ballot_sync(ALL_LANES, shrinks[0] != 1 || shrinks[1] != 1))
        return;
#pragma unroll
    for (int i = 0; i < 2 * OWN_SQUARES * 4; i++)
        tile.sums[i / 4][i % 4] *= shrinks[i % 4 / 2];
}

template <DType TYPE, int TILES, bool ROTATES>
DEVICE void mix_chunk(Tile<ROTATES> (&tiles)[TILES], int chunk, float scale) {
    uint32_t weights[TILES][4];
#pragma unroll
    for (int t = 0; t < TILES; t++)
        weigh_chunk<TYPE>(weights[t], tiles[t], exchange_of<TILES>(chunk, t), chunk * CHUNK, scale);
#pragma unroll
    for (int square = 0; square < OWN_SQUARES; square++) {
        uint32_t values[4];
        load_matrices_transposed(values, square_address(chunk, square));
#pragma unroll
        for (int t = 0; t < TILES; t++) {
            mma<TYPE>(tiles[t].sums[2 * square], weights[t], values[0], values[1]);
            mma<TYPE>(tiles[t].sums[2 * square + 1], weights[t], values[2], values[3]);
        }
    }
}

template <DType TYPE, int TILES, bool ROTATES>
DEVICE void attend_keys(Tile<ROTATES> (&tiles)[TILES], const LatentArgs &args, const Keys &keys) {
    const int first = keys.begin / CHUNK;
    int found[STAGES];
#pragma unroll
    for (int i = 0; i < STAGES; i++)
        found[i] = find_key(args, keys, first + i);
#pragma unroll
    for (int i = 0; i < STAGES - 1; i++)
        copy_chunk<ROTATES>(args, keys, first + i, found[i]);
    int next = found[STAGES - 1]; // looked up a turn before it is copied
    wait_for_copies<STAGES - 2>();
    __syncthreads();
#pragma unroll 1
    for (int chunk = first; chunk * CHUNK < keys.end; chunk++) {
        score_chunk<TYPE>(tiles, chunk);
        wait_for_copies<STAGES - 3>();
        __syncthreads(); // the next chunk is here, and all are done with the last
        copy_chunk<ROTATES>(args, keys, chunk + STAGES - 1, next);
        next = find_key(args, keys, chunk + STAGES);
        mix_chunk<TYPE>(tiles, chunk, args.op.scale * LOG2_E);
    }
}

// ---- A block. Queries are numbered by row, and then by head.

// Of a lane's two in the tile that starts with query `first`.
DEVICE int own_query(int first, int q) {
    return first + q * 8 + thread_anew() % WARP / 4;
}

template <bool ROTATES>
DEVICE uint32_t *query_pairs(const LatentArgs &args, size_t query) {
    return (uint32_t *)(args.queries + query * (LATENT_SIZE + ROTATES * LATENT_ROTATED)) +
           threadIdx.x % 4;
}

// Queries past the row of `keys` take no part.
template <bool ROTATES>
DEVICE void begin_tile(Tile<ROTATES> &tile, const LatentArgs &args, const Keys &keys, int first) {
    tile = {};
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int query = own_query(first, q);
        tile.largest[q] = -0x1p127F;
        if (query / args.heads > keys.row)
            continue;
        const int position = keys.position - (keys.row - query / args.heads);
        tile.ends[q] = min(keys.end, selection_count(args.op.selection, position));
#pragma unroll
        for (int square = 0; square < OWN_SQUARES + ROTATES; square++) {
            const uint32_t *pairs = query_pairs<ROTATES>(args, query) + square_channel(square) / 2;
            tile.queries[square][q] = pairs[0];
            tile.queries[square][2 + q] = pairs[4];
        }
    }
}

DEVICE float *record_of(const LatentArgs &args, int query, int part) {
    const size_t index = (size_t)(query - args.first * args.heads) * args.parts + part;
    return args.records + index * LATENT_RECORD_FLOATS;
}

// A warp overwrites only those channels of a query that it alone has read.
template <DType TYPE, bool ROTATES>
DEVICE void end_tile(const Tile<ROTATES> &tile, const LatentArgs &args, int first, int part) {
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const float total = sum_lanes(tile.total[q], 4), reciprocal = 1 / total;
        if (tile.ends[q] == 0)
            continue;
        if (args.parts == 1) {
            uint32_t *mean =
                query_pairs<ROTATES>(args, own_query(first, q)) + square_channel(0) / 2;
#pragma unroll
            for (int i = 0; i < 2 * OWN_SQUARES; i++)
                mean[4 * i] = pack(TYPE, tile.sums[i][2 * q] * reciprocal,
                                   tile.sums[i][2 * q + 1] * reciprocal);
            continue;
        }
        float *record = record_of(args, own_query(first, q), part);
        float2 *sums = (float2 *)(record + square_channel(0)) + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 2 * OWN_SQUARES; i++)
            sums[4 * i] = {tile.sums[i][2 * q], tile.sums[i][2 * q + 1]};
        if (threadIdx.x < WARP && threadIdx.x % 4 == 0)
            *(float2 *)(record + LATENT_SIZE) = {tile.largest[q], total};
    }
}

// The block of row `next` leaves it to the one before, if they are of one sequence and of one run
// of block_rows.
DEVICE bool follows(const LatentArgs &args, int next) {
    return next % args.block_rows != 0 && next < args.first + args.count &&
           args.rows[next].block >= 0 && args.rows[next].slot == args.rows[next - 1].slot;
}

// Blocks are numbered from the last rows to the first, so a prompt's longest work starts first.
template <DType TYPE, int TILES, bool ROTATES>
static __global__ void __launch_bounds__(THREADS, 2) attend_latents(const LatentArgs args) {
    take_turn();
    const int groups = CEIL_DIV(args.heads, TILES * LATENT_TILE);
    const int index = gridDim.x - 1 - blockIdx.x, part = index / groups % args.parts;
    int row = args.first + index / groups / args.parts;
    if (args.rows[row].block < 0 || follows(args, row))
        return;
    const int first = row * args.heads + index % groups * TILES * LATENT_TILE;
    while (follows(args, row + 1))
        row++;
    const Row last = args.rows[row];
    const int count = selection_count(args.op.selection, last.position);
    const int length = part_length(args, count);
    const Keys keys = {last.slot, row, last.position, part * length,
                       min(count, (part + 1) * length)};
    if (keys.begin >= keys.end)
        return;

    Tile<ROTATES> tiles[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++)
        begin_tile(tiles[t], args, keys, first + t * LATENT_TILE);
    attend_keys<TYPE>(tiles, args, keys);
#pragma unroll
    for (int t = 0; t < TILES; t++)
        end_tile<TYPE>(tiles[t], args, first + t * LATENT_TILE, part);
}

// A block has a query, and joins its parts in order.
static __global__ void __launch_bounds__(LATENT_SIZE / 4) merge_latents(const LatentArgs args) {
    hand_on_turn();
    const int query = args.first * args.heads + blockIdx.x;
    const Row row = args.rows[query / args.heads];
    if (row.block < 0)
        return;
    const int keys = selection_count(args.op.selection, row.position);
    const int parts = CEIL_DIV(keys, part_length(args, keys));
    float largest = -INFINITY, total = 0;
    for (int part = threadIdx.x % WARP; part < parts; part += WARP)
        largest = fmaxf(largest, record_of(args, query, part)[LATENT_SIZE]);
    largest = max_lanes(largest, WARP);
    float4 sums = {};
#pragma unroll 8
    for (int part = 0; part < parts; part++) {
        const float *record = record_of(args, query, part);
        const float4 four = ((const float4 *)record)[threadIdx.x];
        const float weight = fast_exp2(record[LATENT_SIZE] - largest);
        total = fmaf(record[LATENT_SIZE + 1], weight, total);
        sums = {fmaf(four.x, weight, sums.x), fmaf(four.y, weight, sums.y),
                fmaf(four.z, weight, sums.z), fmaf(four.w, weight, sums.w)};
    }
    const float scale = 1 / total;
    ((uint2 *)(args.queries + (size_t)query * (LATENT_SIZE + args.rotated)))[threadIdx.x] = {
        pack(args.type, sums.x * scale, sums.y * scale),
        pack(args.type, sums.z * scale, sums.w * scale)};
}

template <DType TYPE>
static auto kernel_for(const LatentArgs &args) {
    if (args.tiles == 1)
        return args.rotated ? attend_latents<TYPE, 1, true> : attend_latents<TYPE, 1, false>;
    return args.rotated ? attend_latents<TYPE, 2, true> : attend_latents<TYPE, 2, false>;
}

void launch_latent_attention(Queue *queue, const LatentArgs *args) {
    const int blocks = args->count * args->parts * CEIL_DIV(args->heads, args->tiles * LATENT_TILE);
    launch(queue,
           args->type == DTYPE_BF16 ? kernel_for<DTYPE_BF16>(*args) : kernel_for<DTYPE_F16>(*args),
           {blocks, THREADS, RING_BYTES + 2 * sizeof(float4) * args->tiles * EXCHANGE_VECTORS},
           *args);
    if (args->parts > 1)
        launch(queue, merge_latents, {args->count * args->heads, LATENT_SIZE / 4}, *args);
}
