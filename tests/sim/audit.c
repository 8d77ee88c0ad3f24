// The invariants of the engine's insides.
#include "tests/sim/audit.h"

#include "daemon/engine/engine_state.h"
#include "tests/sim/check.h"

typedef struct {
    int holders, users;
    int writers; // holders for which the block is not full yet
    int index;   // its place in its holders' tables
    bool listed_free;
} BlockTally;

typedef struct {
    BlockTally *blocks, *records;
    const Sequence **slots; // the holder of each
    int states[SEQUENCE_ENDED + 1];
} Tally;

static void tally_table(Tally *tally, const Scheduler *scheduler, const Sequence *sequence) {
    const int size = scheduler->config.block_size;
    CHECK(sequence->planned <= (int)sequence->table.count * size);
    CHECK(((int)sequence->table.count - 1) * size < sequence->request->max_rows);
    for (int i = 0; i < (int)sequence->table.count; i++) {
        BlockTally *block = &tally->blocks[sequence->table.items[i]];
        CHECK(block->holders == 0 || block->index == i);
        block->index = i;
        block->holders++;
        block->users += sequence->state == SEQUENCE_RUNNING;
        block->writers += (i + 1) * size > sequence->planned;
    }
}

// A record is written in place only by its one holder, and those who share one are at one position.
static void tally_record(Tally *tally, const Scheduler *scheduler, const Sequence *sequence) {
    CHECK((sequence->record != NO_RECORD) ==
          (scheduler->config.records > 0 && sequence->planned > 0));
    if (sequence->record == NO_RECORD)
        return;
    BlockTally *record = &tally->records[sequence->record];
    CHECK(record->holders == 0 || record->index == sequence->planned);
    record->index = sequence->planned;
    record->users = ++record->holders;
    record->writers += sequence->planned % scheduler->config.block_size != 0;
}

static void tally_sequences(Tally *tally, const Engine *engine, const Rank *rank) {
    for (const Request *request = engine->requests; request; request = request->next) {
        int slots = 0;
        for (int i = 0; i < request->sequence_count; i++) {
            const Sequence *sequence = &request->sequences[i];
            tally->states[sequence->state]++;
            CHECK(request->listener || sequence->state == SEQUENCE_ENDED);
            if (sequence->slot == NO_SLOT) {
                CHECK(sequence->state == SEQUENCE_WAITING || sequence->state == SEQUENCE_ENDED);
                CHECK(sequence->table.count == 0 && sequence->steps_in_flight == 0);
                CHECK(sequence->record == NO_RECORD);
                continue;
            }
            CHECK(sequence->state == SEQUENCE_RUNNING || rank_uses_slot(rank, sequence->slot));
            CHECK(sequence->planned <= request->max_rows);
            CHECK(!tally->slots[sequence->slot]);
            tally->slots[sequence->slot] = sequence;
            slots++;
            tally_table(tally, &engine->scheduler, sequence);
            tally_record(tally, &engine->scheduler, sequence);
        }
        CHECK(slots == request->slots_held);
        CHECK(request->listener || slots > 0);
    }
}

// Every span in flight still has its slot and each of its blocks.
static void audit_flights(const Tally *tally, const Rank *rank) {
    for (size_t i = 0; i < rank->jobs.count; i++)
        for (size_t j = 0; j < rank->jobs.items[i].spans.count; j++) {
            const Work *work = &rank->jobs.items[i].spans.items[j];
            const Sequence *sequence = tally->slots[work->slot];
            CHECK(sequence && sequence->request->sampling.seed + sequence->sample == work->seed);
            CHECK(work->table.count <= sequence->table.count);
            for (size_t k = 0; k < work->table.count; k++)
                CHECK(work->table.items[k] == sequence->table.items[k]);
        }
}

// Returns how many are held.
static int audit_pool(BlockTally *tallies, const BlockPool *pool) {
    int held = 0, listed = 0, draining = 0, findable = 0;
    for (const Block *block = pool->free_list; block; block = block->next) {
        CHECK(++listed <= pool->count);
        tallies[block - pool->blocks].listed_free = true;
    }
    for (int id = 0; id < pool->count; id++) {
        const Block *block = &pool->blocks[id];
        const BlockTally *counted = &tallies[id];
        CHECK(block->holders == counted->holders && block->users == counted->users);
        CHECK(counted->listed_free == (counted->holders == 0));
        CHECK(counted->writers == 0 || (counted->holders == 1 && !block->findable));
        CHECK(!block->findable || pool_find(pool, &block->key) == id);
        draining += counted->holders > 0 && counted->users == 0;
        findable += block->findable;
        held += counted->holders > 0;
    }
    CHECK(listed == pool->free && draining == pool->draining && findable == pool->findable);
    for (size_t i = 0; i <= pool->bucket_mask; i++)
        for (const Block *block = pool->buckets[i]; block; block = block->next_in_bucket)
            CHECK(block->findable && --findable >= 0);
    return held;
}

static void audit_heap(const WaitQueue *queue) {
    for (size_t i = 0; i < queue->count; i++) {
        CHECK(queue->items[i]->state == SEQUENCE_WAITING && queue->items[i]->queue_index == i);
        CHECK(i == 0 || sequence_precedes(queue->items[(i - 1) / 2], queue->items[i]));
    }
}

static void audit_queues(const Tally *tally, const Scheduler *scheduler) {
    int running = 0;
    for (const Sequence *sequence = scheduler->running; sequence; sequence = sequence->next) {
        CHECK(sequence->state == SEQUENCE_RUNNING);
        CHECK(!sequence->next || sequence_precedes(sequence, sequence->next));
        running++;
    }
    CHECK(running == scheduler->running_count && running == tally->states[SEQUENCE_RUNNING]);

    audit_heap(&scheduler->waiting);
    audit_heap(&scheduler->held);
    CHECK(scheduler->gate != GATE_OPEN || scheduler->held.count == 0);
    CHECK(!scheduler->blocked || scheduler->blocked->state == SEQUENCE_WAITING);

    int slots = (int)scheduler->free_slots.count;
    for (size_t i = 0; i < scheduler->free_slots.count; i++)
        CHECK(!tally->slots[scheduler->free_slots.items[i]]);
    for (int i = 0; i < scheduler->config.max_slots; i++)
        slots += tally->slots[i] != NULL;
    CHECK(slots == scheduler->slot_count);
}

void audit(const Engine *engine, const Rank *rank) {
    const Scheduler *scheduler = &engine->scheduler;
    Tally tally = {
        .blocks = NEW_ARRAY(BlockTally, scheduler->config.blocks),
        .records = NEW_ARRAY(BlockTally, scheduler->config.records),
        .slots = NEW_ARRAY(const Sequence *, scheduler->config.max_slots),
    };
    tally_sequences(&tally, engine, rank);
    audit_flights(&tally, rank);
    audit_queues(&tally, scheduler);

    const EngineStats stats = engine_stats(engine);
    CHECK(stats.used_blocks == audit_pool(tally.blocks, &scheduler->pool));
    CHECK(stats.used_records == audit_pool(tally.records, &scheduler->records.pool));
    CHECK(stats.waiting == tally.states[SEQUENCE_WAITING]);
    CHECK(stats.running == tally.states[SEQUENCE_RUNNING] + tally.states[SEQUENCE_FINISHING]);
    CHECK(stats.steps == rank->steps && stats.steps_in_flight == (int)rank->jobs.count);
    free(tally.blocks);
    free(tally.records);
    free(tally.slots);
}
