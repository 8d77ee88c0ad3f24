// There are no fewer records than slots, and between rounds a slot holds one at most. So when a
// round begins, a record is free for any sequence that has none to itself.
#include "daemon/engine/records.h"

#include <assert.h>
#include <string.h>

#include "common/number.h"

void records_init(Records *self, const EngineConfig *config, KeyMaker *key_maker) {
    assert(config->records == 0 || config->snapshot_interval > 0);
    *self = (Records){
        .key_maker = key_maker,
        .block_size = config->block_size,
        .interval =
            (int)CEIL_DIV(config->snapshot_interval, config->block_size) * config->block_size,
        .round = 1,
        .written_in = NEW_ARRAY(uint64_t, config->records),
    };
    pool_init(&self->pool, config->records);
}

void records_clear(Records *self) {
    pool_clear(&self->pool);
    free(self->written_in);
    VEC_FREE(&self->read);
    VEC_FREE(&self->cut_short);
}

// ---- Finding snapshots

static int snapshot_after(const Records *self, Sequence *sequence, int blocks) {
    return pool_find(&self->pool, sequence_key(sequence, blocks - 1, self->key_maker));
}

int records_reach(const Records *self, Sequence *sequence, int blocks) {
    while (blocks > 0 && snapshot_after(self, sequence, blocks) == NO_BLOCK)
        blocks--;
    return blocks;
}

void records_resume(Records *self, Sequence *sequence) {
    if (sequence->planned == 0)
        return;
    sequence->record = snapshot_after(self, sequence, sequence->planned / self->block_size);
    pool_share(&self->pool, sequence->record);
}

void records_distrust(Records *self, Sequence *sequence) {
    const int rows = MIN(sequence->planned, sequence_length(sequence));
    const int blocks = MIN(rows / self->block_size, sequence->request->cacheable_blocks);
    for (int i = 1; i <= blocks; i++) {
        const int id = snapshot_after(self, sequence, i);
        if (id != NO_BLOCK)
            pool_forget(&self->pool, id);
    }
}

// ---- Making them

// Whether the state after so many rows could be found again.
static bool is_cacheable(const Records *self, const Sequence *sequence, int rows) {
    return rows / self->block_size <= sequence->request->cacheable_blocks &&
           sequence->published != PUBLISH_NOTHING;
}

static bool passes_interval(const Records *self, int first, int end) {
    return end / self->interval > first / self->interval;
}

// A span leaves the state at its end alone, so it ends where a snapshot is wanted. An interval is
// not worth a step of its own, and only trims a chunk that the budget has cut anyway. Drafts
// that are taken in would step over it, so they stop there.
static int span_end(const Records *self, const Sequence *sequence, int rows) {
    const int first = sequence->planned,
              stops[] = {sequence->fork, request_shared_rows(sequence->request)};
    const int interval = first - first % self->interval + self->interval;
    int end = first + rows;
    if (interval < end && interval <= sequence->verified && is_cacheable(self, sequence, interval))
        end = interval;
    for (size_t i = 0; i < COUNT_OF(stops); i++)
        if (first < stops[i] && stops[i] < end && is_cacheable(self, sequence, stops[i]))
            end = stops[i];
    if (end < sequence_known_rows(sequence) && passes_interval(self, first, end) &&
        is_cacheable(self, sequence, end))
        end -= end % self->block_size;
    return end;
}

static bool wants_snapshot(const Records *self, const Sequence *sequence, int first, int end) {
    return end % self->block_size == 0 &&
           (passes_interval(self, first, end) || end == sequence->fork ||
            end == request_shared_rows(sequence->request));
}

// The key needs the last token that was read, which in decoding is known a step later.
static void publish_if_due(Records *self, Sequence *sequence) {
    const int rows = sequence->planned;
    if (!sequence->snapshot_due || rows > sequence_length(sequence))
        return;
    sequence->snapshot_due = false;
    if (is_cacheable(self, sequence, rows))
        pool_publish(&self->pool, sequence->record,
                     sequence_key(sequence, rows / self->block_size - 1, self->key_maker));
}

// ---- Spans

static bool is_sole_holder(const Records *self, const Sequence *sequence) {
    return sequence->record != NO_RECORD && self->pool.blocks[sequence->record].holders == 1;
}

// A step cannot read what another of its spans writes.
bool records_are_ready(const Records *self, const Sequence *sequence) {
    if (sequence->record != NO_RECORD && self->written_in[sequence->record] == self->round)
        return false;
    return self->pool.free > 0 || is_sole_holder(self, sequence);
}

// With no record to spare, a snapshot is given up rather than waited for.
static int record_to_write(Records *self, const Sequence *sequence) {
    const int held = sequence->record;
    if (is_sole_holder(self, sequence) &&
        (!self->pool.blocks[held].findable || self->pool.free == 0)) {
        pool_forget(&self->pool, held);
        return held;
    }
    if (held != NO_RECORD)
        VEC_PUSH(&self->read, held);
    return pool_take(&self->pool);
}

int records_add_span(Records *self, Plan *plan, Sequence *sequence, int rows) {
    publish_if_due(self, sequence);
    const int first = sequence->planned, end = span_end(self, sequence, rows);
    const int from = sequence->record, to = record_to_write(self, sequence);
    plan_add_span(plan, sequence, end - first);
    plan_add_states(plan, from, to);
    self->written_in[to] = self->round;
    sequence->record = to;
    sequence->snapshot_due = wants_snapshot(self, sequence, first, end);
    publish_if_due(self, sequence);
    return end - first;
}

// Whether a whole block from this one on lies before the sequence's last known row.
static bool could_share(const Records *self, const Sequence *sequence, int block) {
    const int end = (block + 1) * self->block_size;
    return end < sequence_known_rows(sequence) && is_cacheable(self, sequence, end);
}

void records_end_turn(Records *self, Sequence *sequence) {
    if (could_share(self, sequence, sequence->planned / self->block_size))
        VEC_PUSH(&self->cut_short, sequence);
}

bool records_are_awaited(const Records *self, Sequence *waiting) {
    for (size_t i = 0; i < self->cut_short.count; i++) {
        Sequence *ahead = self->cut_short.items[i];
        const int block = ahead->planned / self->block_size;
        if (!could_share(self, waiting, block))
            continue;
        const PrefixKey next = *sequence_key(ahead, block, self->key_maker);
        if (memcmp(&next, sequence_key(waiting, block, self->key_maker), sizeof next) == 0)
            return true;
    }
    return false;
}

// ---- Letting go

static void let_go(Records *self, int id) {
    pool_retire(&self->pool, id);
    pool_release(&self->pool, id);
}

// The ranks run steps in order, so the next may write a record that this one reads.
void records_end_round(Records *self) {
    for (size_t i = 0; i < self->read.count; i++)
        let_go(self, self->read.items[i]);
    self->read.count = self->cut_short.count = 0;
    self->round++;
}

void records_release(Records *self, Sequence *sequence) {
    if (sequence->record != NO_RECORD)
        let_go(self, sequence->record);
    sequence->record = NO_RECORD;
    sequence->snapshot_due = false;
}
