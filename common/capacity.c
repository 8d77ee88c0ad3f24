#include "common/capacity.h"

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
static uint64_t fair_records(const CacheNeeds *needs, const RankRoom *rank) {
    const uint64_t record = rank->record_bytes, cache = rank->cache_bytes;
    if (record == 0)
        return UINT64_MAX;
    const uint64_t context = rank->block_bytes * CEIL_DIV(needs->max_length, needs->block_size);
    const uint64_t usual = MIN(context, rank->block_bytes * (USUAL_TOKENS / needs->block_size));
    const uint64_t sequences = cache / (usual + record + record / SEQUENCES_A_SNAPSHOT);
    const uint64_t fair =
        MAX(sequences + sequences / SEQUENCES_A_SNAPSHOT, (uint64_t)needs->chosen_slots);
    return MAX(MIN(fair, what_fits(cache, MIN(context, cache / 2), record)), 1);
}

static int count_records(const CacheNeeds *needs) {
    if (needs->chosen_records)
        return needs->chosen_records;
    const int slots = needs->max_slots;
    uint64_t records = slots + (needs->prefix_caching ? MAX(slots, FEWEST_SNAPSHOTS) : 1);
    for (int i = 0; i < needs->rank_count; i++)
        records = MIN(records, fair_records(needs, &needs->ranks[i]));
    return (int)records;
}

static int count_slots(const CacheNeeds *needs, int records) {
    const bool spares = needs->prefix_caching && !needs->chosen_slots;
    return MIN(needs->max_slots, records - (spares ? records / (SEQUENCES_A_SNAPSHOT + 1) : 0));
}

static int count_blocks(const CacheNeeds *needs, int records, int slots) {
    if (needs->chosen_blocks)
        return needs->chosen_blocks;
    uint64_t blocks = UINT64_MAX;
    for (const RankRoom *rank = needs->ranks; rank < needs->ranks + needs->rank_count; rank++)
        blocks = MIN(blocks,
                     what_fits(rank->cache_bytes, records * rank->record_bytes, rank->block_bytes));
    if (!needs->chosen_bytes || blocks == UINT64_MAX)
        blocks = MIN(blocks, (uint64_t)slots * CEIL_DIV(needs->max_length, needs->block_size));
    return (int)MIN(blocks, (uint64_t)INT_MAX / needs->block_size);
}

static bool check_rank(const Capacity *capacity, const CacheNeeds *needs, int index, Error *err) {
    const RankRoom *rank = &needs->ranks[index];
    const uint64_t states = capacity->records * rank->record_bytes;
    const uint64_t total = capacity->blocks * rank->block_bytes + states;
    const bool lacks_block =
        !needs->chosen_blocks && states + rank->block_bytes > rank->cache_bytes;
    if (lacks_block && states == 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "--kv-cache-memory-bytes is less than one block, which takes %s",
                    byte_size(rank->block_bytes).text);
    if (lacks_block)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED,
                    "rank %d has %s for its cache, but needs %s for recurrent state (%d of %s) and "
                    "%s for a KV block; raise --kv-cache-memory-bytes%s",
                    index, byte_size(rank->cache_bytes).text, byte_size(states).text,
                    capacity->records, byte_size(rank->record_bytes).text,
                    byte_size(rank->block_bytes).text,
                    needs->chosen_records ? ", or lower --num-state-records" : "");
    return total <= rank->spare_bytes ||
           FAIL(err, CODE_RESOURCE_EXHAUSTED,
                "a KV cache of %s%s is too large for rank %d, which has %s left",
                byte_size(total).text, states ? ", with its recurrent state," : "", index,
                byte_size(rank->spare_bytes).text);
}

bool capacity_plan(Capacity *capacity, const CacheNeeds *needs, Error *err) {
    const int records = needs->has_state ? count_records(needs) : 0;
    const int slots = needs->has_state ? count_slots(needs, records) : needs->max_slots;
    *capacity = (Capacity){count_blocks(needs, records, slots), records, slots};
    for (int i = 0; i < needs->rank_count; i++)
        if (!check_rank(capacity, needs, i, err))
            return false;
    return true;
}
