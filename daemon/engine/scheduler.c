// The scheduling policy: decoding first, then prefill and admission in the order of service, with
// preemption from the other end of that order. The first sequence is never preempted and always
// fits alone, so there is always progress.
#include "daemon/engine/scheduler.h"

#include <assert.h>
#include <utlist.h>

#include "common/number.h"

// The state of one call of scheduler_plan.
typedef struct {
    Plan *plan;
    int budget; // rows left
    int spare;  // of those, what decoding may have beyond one for each sequence
    int batch;  // sequences that were running
    bool admitting;
    int reserved; // blocks that an admission must leave to the sequences before it

    // Sequences whose room is still held by steps in flight. They stand aside, with their cached
    // prefixes, so that those behind them can preempt at the same time.
    VEC(Sequence *) promised;
    int promised_rows;
} Round;

void scheduler_init(Scheduler *scheduler, const EngineConfig *config) {
    // With no more sequences than rows, decoding never uses up a budget that a prefill needs.
    *scheduler = (Scheduler){
        .config = *config,
        .speculation = speculation_start(&config->speculation),
        .key_maker = key_maker_new(),
        .slot_count = MIN(config->max_slots, config->max_rows),
    };
    pool_init(&scheduler->pool, config->blocks);
    records_init(&scheduler->records, config, scheduler->key_maker);
    if (config->records > 0)
        scheduler->slot_count = MIN(scheduler->slot_count, config->records);
    for (int slot = scheduler->slot_count - 1; slot >= 0; slot--)
        VEC_PUSH(&scheduler->free_slots, slot);
}

void scheduler_clear(Scheduler *scheduler) {
    pool_clear(&scheduler->pool);
    records_clear(&scheduler->records);
    key_maker_free(scheduler->key_maker);
    VEC_FREE(&scheduler->waiting);
    VEC_FREE(&scheduler->held);
    VEC_FREE(&scheduler->free_slots);
}

// ---- A sequence's blocks

static int blocks_for(const Scheduler *scheduler, int rows) {
    return (int)CEIL_DIV((int64_t)rows, scheduler->config.block_size);
}

static int table_rows(const Scheduler *scheduler, const Sequence *sequence) {
    return (int)sequence->table.count * scheduler->config.block_size;
}

// The blocks that are free, or will be once the steps in flight have returned.
static int blocks_in_sight(const Scheduler *scheduler) {
    return scheduler->pool.free + scheduler->pool.draining;
}

// Blocks past the last snapshot are of no use: the state needs their rows computed again. Where
// they end, the sequence parts from an earlier one, and so might the next.
static void step_back_to_snapshot(Scheduler *scheduler, Sequence *sequence) {
    const size_t reach = records_reach(&scheduler->records, sequence, (int)sequence->table.count);
    sequence->fork = table_rows(scheduler, sequence);
    while (sequence->table.count > reach) {
        const int id = sequence->table.items[--sequence->table.count];
        pool_retire(&scheduler->pool, id);
        pool_release(&scheduler->pool, id);
    }
}

// Starts the table with what the prefix cache has. One row at least is left to compute, since only
// a computed row has logits.
static void share_prefix(Scheduler *scheduler, Sequence *sequence) {
    const Request *request = sequence->request;
    const int rows = MIN(sequence_known_rows(sequence) - 1, request_first_unscored(request));
    const int limit = MIN(rows / scheduler->config.block_size, request->cacheable_blocks);
    for (int i = 0; i < limit; i++) {
        const int id = pool_find(&scheduler->pool, sequence_key(sequence, i, scheduler->key_maker));
        if (id == NO_BLOCK)
            break;
        pool_share(&scheduler->pool, id);
        VEC_PUSH(&sequence->table, id);
    }
    if (records_exist(&scheduler->records))
        step_back_to_snapshot(scheduler, sequence);
}

// A block may be published as soon as its rows are planned and its tokens known. Whoever finds it
// reads it in the same step or a later one, and by then it is written.
static void publish_blocks(Scheduler *scheduler, Sequence *sequence) {
    const int rows = MIN(sequence->planned, sequence_length(sequence));
    const int full = MIN(rows / scheduler->config.block_size, sequence->request->cacheable_blocks);
    for (; sequence->published < full; sequence->published++)
        pool_publish(&scheduler->pool, sequence->table.items[sequence->published],
                     sequence_key(sequence, sequence->published, scheduler->key_maker));
}

static void retire_blocks(Scheduler *scheduler, const Sequence *sequence) {
    for (size_t i = 0; i < sequence->table.count; i++)
        pool_retire(&scheduler->pool, sequence->table.items[i]);
}

// Last block first, so that a cached prefix is evicted from its end.
static void release_blocks(Scheduler *scheduler, Sequence *sequence) {
    for (size_t i = sequence->table.count; i-- > 0;)
        pool_release(&scheduler->pool, sequence->table.items[i]);
    VEC_FREE(&sequence->table);
}

static void unshare_prefix(Scheduler *scheduler, Sequence *sequence) {
    retire_blocks(scheduler, sequence);
    release_blocks(scheduler, sequence);
}

void scheduler_distrust(Scheduler *scheduler, Sequence *sequence) {
    for (size_t i = 0; i < sequence->table.count; i++)
        pool_forget(&scheduler->pool, sequence->table.items[i]);
    if (records_exist(&scheduler->records))
        records_distrust(&scheduler->records, sequence);
}

// A recurrent state is from before the drafts, and takes the right ones in with the next step.
void scheduler_accept(Scheduler *scheduler, Sequence *sequence, int drafts, int accepted) {
    speculation_learn(&scheduler->speculation, sequence, drafts, accepted);
    sequence->verified = sequence->planned + accepted;
    if (!records_exist(&scheduler->records))
        sequence->planned = sequence->verified;
    publish_blocks(scheduler, sequence);
}

void scheduler_append(Scheduler *scheduler, Sequence *sequence, int32_t token) {
    VEC_PUSH(&sequence->output, token);
    if (sequence->state != SEQUENCE_RUNNING)
        publish_blocks(scheduler, sequence);
}

// ---- A sequence's states

// Gives back the slot, the blocks and the record of a sequence that neither runs nor is in flight.
static void vacate_if_idle(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->state == SEQUENCE_RUNNING || sequence->steps_in_flight > 0 ||
        sequence->slot == NO_SLOT)
        return;
    release_blocks(scheduler, sequence);
    records_release(&scheduler->records, sequence);
    VEC_PUSH(&scheduler->free_slots, sequence->slot);
    sequence->slot = NO_SLOT;
    sequence->planned = sequence->verified = sequence->published = 0;
    sequence->request->slots_held--;
}

static void stop_running(Scheduler *scheduler, Sequence *sequence, SequenceState state) {
    DL_DELETE(scheduler->running, sequence);
    scheduler->running_count--;
    sequence->state = state;
    publish_blocks(scheduler, sequence);
    retire_blocks(scheduler, sequence);
    vacate_if_idle(scheduler, sequence);
}

static Sequence *last_running(const Scheduler *scheduler) {
    return scheduler->running ? scheduler->running->prev : NULL;
}

static void requeue(Scheduler *scheduler, Sequence *victim) {
    assert(victim);
    stop_running(scheduler, victim, SEQUENCE_WAITING);
    queue_add(&scheduler->waiting, victim);
}

static void preempt_last(Scheduler *scheduler) {
    requeue(scheduler, last_running(scheduler));
    scheduler->preemptions++;
}

void scheduler_requeue_all(Scheduler *scheduler) {
    while (scheduler->running)
        requeue(scheduler, last_running(scheduler));
}

void scheduler_retry_plainly(Scheduler *scheduler, Sequence *sequence) {
    sequence->shuns_drafts = true;
    if (sequence->state == SEQUENCE_RUNNING)
        requeue(scheduler, sequence);
}

static WaitQueue *queue_for(Scheduler *scheduler, const Sequence *sequence) {
    const bool held = scheduler->gate != GATE_OPEN && !sequence->request->scheduled;
    return held ? &scheduler->held : &scheduler->waiting;
}

void scheduler_set_gate(Scheduler *scheduler, Gate gate) {
    const bool moves = (gate == GATE_OPEN) != (scheduler->gate == GATE_OPEN);
    scheduler->gate = gate;
    if (!moves)
        return;
    WaitQueue *source = gate == GATE_OPEN ? &scheduler->held : &scheduler->waiting, all = *source;
    *source = (WaitQueue){0};
    for (size_t i = 0; i < all.count; i++)
        queue_add(queue_for(scheduler, all.items[i]), all.items[i]);
    VEC_FREE(&all);
    scheduler->blocked = NULL;
}

void scheduler_add(Scheduler *scheduler, Sequence *sequence) {
    sequence->state = SEQUENCE_WAITING;
    queue_add(queue_for(scheduler, sequence), sequence);
}

void scheduler_end(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->state == SEQUENCE_WAITING)
        queue_remove(queue_for(scheduler, sequence), sequence);
    else if (sequence->state == SEQUENCE_RUNNING)
        stop_running(scheduler, sequence, SEQUENCE_ENDED);
    else if (sequence->state == SEQUENCE_FINISHING)
        scheduler->finishing_count--;
    sequence->state = SEQUENCE_ENDED;
    if (scheduler->blocked == sequence)
        scheduler->blocked = NULL;
}

void scheduler_returned(Scheduler *scheduler, Sequence *sequence) {
    sequence->steps_in_flight--;
    vacate_if_idle(scheduler, sequence);
}

void scheduler_lost(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->state == SEQUENCE_FINISHING) {
        scheduler->finishing_count--;
        scheduler_add(scheduler, sequence);
    }
    scheduler_returned(scheduler, sequence);
}

// ---- Running

// A sequence with one new row to go counts as decoding, wherever that row's token comes from.
static bool is_decoding(const Sequence *sequence) {
    return sequence_known_rows(sequence) - sequence_next_row(sequence) <= 1;
}

// Never true in prefill, because admission gives a sequence the blocks for all its known rows.
static bool needs_block(const Scheduler *scheduler, const Sequence *sequence) {
    return sequence_next_row(sequence) == table_rows(scheduler, sequence);
}

static bool lacks_state(const Scheduler *scheduler, const Sequence *sequence) {
    return records_exist(&scheduler->records) && !records_are_ready(&scheduler->records, sequence);
}

// Plans so many rows, or fewer if a snapshot lies among them.
static void run(Scheduler *scheduler, Round *round, Sequence *sequence, int rows) {
    assert(rows > 0 && rows <= round->budget);
    if (records_exist(&scheduler->records))
        rows = records_add_span(&scheduler->records, round->plan, sequence, rows);
    else
        plan_add_span(round->plan, sequence, rows);
    round->budget -= rows;
    // Decoding sequences take turns, or a batch that began together would hash all in one step.
    if (rows > 1 || sequence->output.count == 0 ||
        (sequence->planned + sequence->slot) % scheduler->config.block_size == 0)
        publish_blocks(scheduler, sequence);
    // Its room is as good as free now, and nobody need be preempted for want of it.
    if (sequence->planned == sequence->request->max_rows) {
        stop_running(scheduler, sequence, SEQUENCE_FINISHING);
        scheduler->finishing_count++;
    }
}

// Preempts until a block is in sight for each sequence that needs one.
static void make_room_to_decode(Scheduler *scheduler) {
    if (blocks_in_sight(scheduler) >= scheduler->running_count)
        return;
    int needed = 0;
    for (const Sequence *sequence = scheduler->running; sequence; sequence = sequence->next)
        needed += needs_block(scheduler, sequence);
    while (needed > blocks_in_sight(scheduler)) {
        needed -= needs_block(scheduler, last_running(scheduler));
        preempt_last(scheduler);
    }
}

static void add_block(Scheduler *scheduler, Round *round, Sequence *sequence) {
    const int id = pool_take(&scheduler->pool);
    VEC_PUSH(&sequence->table, id);
    plan_add_block(round->plan, sequence->slot, id);
}

// Drafts get only the blocks that no sequence can need in this round.
static void add_drafts(Scheduler *scheduler, Round *round, Sequence *sequence,
                       const int32_t *drafts, int count) {
    count = MIN(count, round->spare);
    while (table_rows(scheduler, sequence) < sequence->planned + count &&
           scheduler->pool.free > round->batch)
        add_block(scheduler, round, sequence);
    count = MIN(count, table_rows(scheduler, sequence) - sequence->planned);
    if (count == 0)
        return;
    plan_add_drafts(round->plan, drafts, count);
    round->spare -= count;
    round->budget -= count;
}

// A span is the drafts that a recurrent state has yet to take in, the new row, and new drafts.
static void decode(Scheduler *scheduler, Round *round, Sequence *sequence) {
    const int first = sequence->planned, row = sequence_next_row(sequence);
    int32_t drafts[MAX_DRAFTS];
    const int count =
        speculation_is_on(&scheduler->speculation, round->batch) && !sequence->shuns_drafts
            ? speculation_propose(&scheduler->speculation, drafts, sequence, round->batch)
            : 0;
    const int behind = MIN(row - first, round->spare);
    round->spare -= behind;
    run(scheduler, round, sequence, behind + 1);
    if (count > 0 && sequence->planned > row)
        add_drafts(scheduler, round, sequence, drafts, count);
}

bool scheduler_wants_drafts(Scheduler *scheduler) {
    Speculation *speculation = &scheduler->speculation;
    const int batch = scheduler->running_count;
    if (!speculation_is_on(speculation, batch) || !speculation_needs_ranks(speculation))
        return false;
    int32_t drafts[MAX_DRAFTS];
    for (Sequence *sequence = scheduler->running; sequence; sequence = sequence->next)
        if (is_decoding(sequence) && !sequence->shuns_drafts &&
            speculation_propose(speculation, drafts, sequence, batch) > 0)
            return true;
    return false;
}

static void plan_decodes(Scheduler *scheduler, Round *round) {
    Sequence *sequence, *next;
    DL_FOREACH_SAFE (scheduler->running, sequence, next) {
        if (!is_decoding(sequence))
            continue;
        if (!plan_can_follow(sequence) || lacks_state(scheduler, sequence)) {
            round->admitting &= !needs_block(scheduler, sequence);
            continue;
        }
        if (needs_block(scheduler, sequence)) {
            if (scheduler->pool.free == 0) {
                // It sits this step out, and no newcomer may take the block that it waits for.
                round->admitting = false;
                continue;
            }
            add_block(scheduler, round, sequence);
        }
        decode(scheduler, round, sequence);
    }
}

// ---- Admission

static bool may_preempt(const Sequence *sequence, const Sequence *victim) {
    return victim && victim->request->priority > sequence->request->priority;
}

static int slots_in_sight(const Scheduler *scheduler, const Round *round) {
    return scheduler->slot_count - scheduler->running_count - (int)round->promised.count;
}

// Whether preempting all that it may could give the sequence a slot and so many blocks. Shared
// blocks make this hopeful, never the reverse.
static bool could_fit(const Scheduler *scheduler, const Round *round, const Sequence *sequence,
                      int blocks) {
    int slots = slots_in_sight(scheduler, round);
    blocks -= blocks_in_sight(scheduler);
    for (const Sequence *victim = last_running(scheduler); slots < 1 || blocks > 0;
         victim = victim == scheduler->running ? NULL : victim->prev) {
        if (!may_preempt(sequence, victim))
            return false;
        slots++;
        blocks -= (int)victim->table.count;
    }
    return true;
}

// Puts the sequence, whose table holds its cached prefix, into the running list after `previous`.
static void admit(Scheduler *scheduler, Round *round, Sequence *sequence, Sequence *previous) {
    Request *request = sequence->request;
    sequence->published = (int)sequence->table.count;
    sequence->planned = table_rows(scheduler, sequence);
    while (table_rows(scheduler, sequence) < sequence_known_rows(sequence))
        VEC_PUSH(&sequence->table, pool_take(&scheduler->pool));
    sequence->slot = scheduler->free_slots.items[--scheduler->free_slots.count];
    request->slots_held++;
    if (records_exist(&scheduler->records))
        records_resume(&scheduler->records, sequence);
    plan_admit(round->plan, sequence);

    queue_remove(&scheduler->waiting, sequence);
    sequence->state = SEQUENCE_RUNNING;
    DL_APPEND_ELEM(scheduler->running, previous, sequence);
    scheduler->running_count++;
    scheduler->blocked = NULL;

    if (!request->scheduled) {
        request->scheduled = true;
        request->scheduled_at = scheduler->now;
        request->cached_tokens = sequence->planned;
        scheduler->prompt_tokens += request->prompt_length;
        scheduler->cached_tokens += request->cached_tokens;
    }
}

// Tries to admit the head of the queue. Failing that, it either sets the head aside or ends this
// round's admissions: nobody overtakes.
static bool try_admit(Scheduler *scheduler, Round *round, Sequence *head, Sequence *previous) {
    // A newcomer would be the first victim of those before it, so it leaves one block for each
    // that will grow, and for itself.
    const int rows = sequence_known_rows(head), blocks = blocks_for(scheduler, rows);
    const int spare = round->reserved + (blocks < blocks_for(scheduler, head->request->max_rows));
    const int known_need = head == scheduler->blocked ? scheduler->blocked_needs : 0;
    if (head->steps_in_flight > 0 || !could_fit(scheduler, round, head, known_need + spare) ||
        records_are_awaited(&scheduler->records, head)) {
        round->admitting = false;
        return false;
    }

    const int in_sight = blocks_in_sight(scheduler);
    share_prefix(scheduler, head);
    const int fresh = blocks - (int)head->table.count, need = fresh + spare;
    if (round->promised.count == 0) {
        scheduler->blocked = head;
        scheduler->blocked_needs = fresh + in_sight - blocks_in_sight(scheduler);
    }
    if (could_fit(scheduler, round, head, need))
        while ((slots_in_sight(scheduler, round) < 1 || blocks_in_sight(scheduler) < need) &&
               may_preempt(head, last_running(scheduler)))
            preempt_last(scheduler);

    if (round->promised.count == 0 && scheduler->free_slots.count > 0 &&
        scheduler->pool.free >= need) {
        admit(scheduler, round, head, previous);
        return true;
    }

    // Looking ahead stops at one step's worth of rows, which is all that could start together.
    round->promised_rows += rows - table_rows(scheduler, head);
    round->admitting = slots_in_sight(scheduler, round) >= 1 &&
                       blocks_in_sight(scheduler) >= need && round->promised_rows < round->budget &&
                       may_preempt(head, last_running(scheduler));
    round->reserved = need;
    queue_remove(&scheduler->waiting, head);
    VEC_PUSH(&round->promised, head);
    return false;
}

// Walks the running list and the queue as one, in the order of service. A sequence gets rows only
// when those before it have planned their whole prompts, which it then finds in the cache. With
// recurrent state, that holds only of those that it has a prefix in common with.
static void plan_prefills(Scheduler *scheduler, Round *round) {
    Sequence *previous = NULL; // the last running sequence that has had its turn
    for (;;) {
        Sequence *sequence = previous ? previous->next : scheduler->running;
        Sequence *head = round->admitting ? queue_first(&scheduler->waiting) : NULL;
        if (head && (!sequence || sequence_precedes(head, sequence))) {
            if (!try_admit(scheduler, round, head, previous))
                continue;
            sequence = head;
        }
        if (!sequence)
            return;
        if ((sequence == head || !is_decoding(sequence)) && !lacks_state(scheduler, sequence)) {
            const int rows = sequence_known_rows(sequence) - sequence->planned;
            run(scheduler, round, sequence, MIN(rows, round->budget));
            if (round->budget == 0)
                return;
        }
        if (sequence->state == SEQUENCE_RUNNING) {
            round->reserved += table_rows(scheduler, sequence) < sequence->request->max_rows;
            previous = sequence;
            if (records_exist(&scheduler->records))
                records_end_turn(&scheduler->records, sequence);
        }
    }
}

void scheduler_plan(Scheduler *scheduler, Plan *plan) {
    Round round = {
        .plan = plan,
        .budget = scheduler->config.max_rows,
        .spare = (scheduler->config.max_rows - scheduler->running_count) / 2,
        .batch = scheduler->running_count,
        .admitting = true,
    };
    make_room_to_decode(scheduler);
    plan_decodes(scheduler, &round);
    plan_prefills(scheduler, &round);

    for (size_t i = round.promised.count; i-- > 0;) {
        unshare_prefix(scheduler, round.promised.items[i]);
        queue_add(&scheduler->waiting, round.promised.items[i]);
    }
    VEC_FREE(&round.promised);
    records_end_round(&scheduler->records);
}
