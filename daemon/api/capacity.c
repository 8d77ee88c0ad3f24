#include "daemon/api/capacity.h"

#include <limits.h>

#include "common/log.h"
#include "common/number.h"

enum {
    USUAL_TOKENS = 4096,      // in a sequence
    SEQUENCES_A_SNAPSHOT = 4, // that are kept even when every slot is taken
    FEWEST_SNAPSHOTS = 64,    // where memory allows
};

static uint64_t what_fits(uint64_t room, uint64_t taken, uint64_t each) {
    return each == 0 ? UINT64_MAX : room > taken ? (room - taken) / each : 0;
}

// So many that sequences of the usual length would run out of both pools together, or as many as
// the user's sequences need. But a whole context keeps its blocks, up to half of the memory.
static uint64_t fair_records(const EngineConfig *sizes, const ServeOptions *options,
                             const Worker__Loaded *rank) {
    const uint64_t record = rank->record_bytes, cache = rank->cache_bytes;
    if (record == 0)
        return UINT64_MAX;
    const uint64_t context = rank->block_bytes * CEIL_DIV(sizes->max_length, sizes->block_size);
    const uint64_t usual = MIN(context, rank->block_bytes * (USUAL_TOKENS / sizes->block_size));
    const uint64_t sequences = cache / (usual + record + record / SEQUENCES_A_SNAPSHOT);
    const uint64_t fair =
        MAX(sequences + sequences / SEQUENCES_A_SNAPSHOT, (uint64_t)options->max_slots);
    return MAX(MIN(fair, what_fits(cache, MIN(context, cache / 2), record)), 1);
}

static void count_records(EngineConfig *sizes, const ServeOptions *options,
                          const Worker__Loaded *const *ranks) {
    const int slots = sizes->max_slots;
    uint64_t records = slots + (sizes->prefix_caching ? MAX(slots, FEWEST_SNAPSHOTS) : 1);
    for (int rank = 0; rank < options->group.ranks; rank++)
        records = MIN(records, fair_records(sizes, options, ranks[rank]));
    sizes->records = options->records ? options->records : (int)records;
    const bool spares = sizes->prefix_caching && !options->max_slots;
    sizes->max_slots =
        MIN(slots, sizes->records - (spares ? sizes->records / (SEQUENCES_A_SNAPSHOT + 1) : 0));
}

static int count_blocks(const EngineConfig *sizes, const ServeOptions *options,
                        const Worker__Loaded *const *ranks) {
    if (options->blocks)
        return options->blocks;
    uint64_t blocks = UINT64_MAX;
    for (const Worker__Loaded *const *rank = ranks; rank < ranks + options->group.ranks; rank++)
        blocks = MIN(blocks, what_fits((*rank)->cache_bytes, sizes->records * (*rank)->record_bytes,
                                       (*rank)->block_bytes));
    if (!options->cache_bytes || blocks == UINT64_MAX)
        blocks = MIN(blocks,
                     (uint64_t)sizes->max_slots * CEIL_DIV(sizes->max_length, sizes->block_size));
    return (int)MIN(blocks, (uint64_t)INT_MAX / sizes->block_size);
}

static bool check_rank(const EngineConfig *sizes, const ServeOptions *options, int index,
                       const Worker__Loaded *rank, Error *err) {
    const uint64_t states = sizes->records * rank->record_bytes;
    const bool lacks_block = !options->blocks && states + rank->block_bytes > rank->cache_bytes;
    if (lacks_block && states == 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "--kv-cache-memory-bytes is less than one block, which takes %s",
                    byte_size(rank->block_bytes).text);
    if (lacks_block)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED,
                    "rank %d has %s for its cache, but needs %s for recurrent state (%d of %s) and "
                    "%s for a KV block; raise --kv-cache-memory-bytes%s",
                    index, byte_size(rank->cache_bytes).text, byte_size(states).text,
                    sizes->records, byte_size(rank->record_bytes).text,
                    byte_size(rank->block_bytes).text,
                    options->records ? ", or lower --num-state-records" : "");
    return capacity_bytes(sizes, rank) <= rank->spare_bytes ||
           FAIL(err, CODE_RESOURCE_EXHAUSTED,
                "a KV cache of %s%s is too large for rank %d, which has %s left on %s",
                byte_size(capacity_bytes(sizes, rank)).text,
                states ? ", with its recurrent state," : "", index,
                byte_size(rank->spare_bytes).text, rank->device);
}

bool capacity_plan(EngineConfig *sizes, const ServeOptions *options,
                   const Worker__Loaded *const *ranks, Error *err) {
    if (ranks[0]->has_state)
        count_records(sizes, options, ranks);
    sizes->blocks = count_blocks(sizes, options, ranks);
    for (int rank = 0; rank < options->group.ranks; rank++)
        if (!check_rank(sizes, options, rank, ranks[rank], err))
            return false;
    return true;
}
