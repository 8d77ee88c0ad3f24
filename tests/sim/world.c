// The events of a simulation, and what must hold of each as seen from outside the engine.
#include "tests/sim/world.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/number.h"
#include "daemon/engine/engine_state.h"
#include "tests/sim/audit.h"
#include "tests/sim/check.h"

static void end_loans(Loans *loans) {
    for (size_t i = 0; i < loans->count; i++)
        free(loans->items[i]);
    VEC_FREE(loans);
}

#define TRACE(world, ...) ((world)->trace ? (void)fprintf(stderr, __VA_ARGS__) : (void)0)

World *world_new(const EngineConfig *config, int vocab) {
    World *world = NEW(World);
    world->config = *config;
    world->engine = engine_new(config);
    rank_init(&world->rank, config, vocab);
    return world;
}

void world_free(World *world) {
    engine_free(world->engine);
    rank_clear(&world->rank);
    for (size_t i = 0; i < world->clients.count; i++) {
        Client *client = world->clients.items[i];
        for (size_t j = 0; j < client->samples.count; j++) {
            VEC_FREE(&client->samples.items[j].expected);
            VEC_FREE(&client->samples.items[j].routes);
        }
        VEC_FREE(&client->samples);
        VEC_FREE(&client->scores);
        end_loans(&client->loans);
        VEC_FREE(&client->prompt);
        free(client);
    }
    VEC_FREE(&world->clients);
    free(world);
}

static void audit_world(const World *world) {
    audit(world->engine, &world->rank);
    const EngineStats stats = engine_stats(world->engine);
    CHECK(stats.prompt_tokens == world->prompt_tokens);
    CHECK(stats.cached_tokens == world->cached_tokens);
    CHECK(stats.generated_tokens == world->generated_tokens);
}

// ---- Clients

static void compare(const Output *output, const Expected *expected, int top) {
    CHECK(output->kind == expected->kind && output->finish == expected->finish);
    if (output->kind == OUTPUT_END)
        return;
    CHECK(output->token == expected->token && output->top_count == MAX(top, 0));
    if (top == LOGPROBS_NONE)
        return;
    CHECK(output->logprob == model_logprob(expected->logits, -1));
    CHECK(output->rank == (uint32_t)model_number(expected->logits, -1));
    for (int i = 0; i < top; i++) {
        CHECK(output->top_ids[i] == model_number(expected->logits, i));
        CHECK(output->top_logprobs[i] == model_logprob(expected->logits, i));
    }
}

// By each output, the routes of every token before it have been heard.
static void compare_routes(const Client *client, Sample *sample, const Output *output) {
    const bool has_routes = output->kind == OUTPUT_TOKEN || output->finish == FINISH_LENGTH;
    const int tokens = (int)(client->prompt.count + sample->heard) - (output->kind == OUTPUT_END);
    const size_t due = client->reports_routes && has_routes
                           ? (size_t)MAX(tokens - 1 - client->first_route, 0)
                           : sample->routes_heard;
    CHECK(output->route_bytes == (due - sample->routes_heard) * sizeof(Route));
    CHECK(output->route_bytes == 0 ||
          memcmp(output->routes, sample->routes.items + sample->routes_heard,
                 output->route_bytes) == 0);
    sample->routes_heard = due;
}

static void hear_shared_routes(const Client *client, const Output *output) {
    for (size_t i = 0; i < client->samples.count; i++) {
        Sample *sample = &client->samples.items[i];
        CHECK(sample->heard == 0 && sample->routes_heard == 0);
        sample->routes_heard = output->route_bytes / sizeof(Route);
        CHECK(sample->routes_heard > 0 && sample->routes_heard <= sample->routes.count);
        CHECK(memcmp(output->routes, sample->routes.items, output->route_bytes) == 0);
    }
}

static bool hear(void *owner, const Output *output) {
    Client *client = owner;
    World *world = client->world;
    TRACE(world, "  client %d.%d hears kind %d, token %d, finish %d\n", client->id, output->sample,
          output->kind, output->token, output->finish);
    CHECK(world->completing && client->request);
    if (output->kind == OUTPUT_PROMPT_SCORE) {
        CHECK(client->scores_heard < client->scores.count);
        CHECK(client->samples_left == (int)client->samples.count);
        compare(output, &client->scores.items[client->scores_heard++], client->prompt_logprobs);
        return output->token % 2; // which must make no difference
    }
    if (output->kind == OUTPUT_PROMPT_ROUTES) {
        hear_shared_routes(client, output);
        return false; // likewise
    }

    CHECK(output->sample >= 0 && output->sample < (int)client->samples.count);
    Sample *sample = &client->samples.items[output->sample];
    CHECK(!sample->ended);
    if (output->finish == FINISH_NOT_FINITE) {
        CHECK(output->kind == OUTPUT_END && client->may_be_not_finite);
    } else {
        CHECK(client->scores_heard == client->scores.count);
        compare(output, &sample->expected.items[sample->heard++], client->logprobs);
        compare_routes(client, sample, output);
    }
    const bool halt = output->kind == OUTPUT_TOKEN && output->token == client->halt_token;
    sample->finish = output->finish;
    sample->ended = halt || output->finish != FINISH_NONE;
    client->samples_left -= sample->ended;
    world->generated_tokens += output->kind == OUTPUT_TOKEN;
    world->sights[SAW_HALT] += halt;
    world->sights[SAW_STOP_ID] += output->finish == FINISH_STOP_ID;
    world->sights[SAW_NOT_FINITE] += output->finish == FINISH_NOT_FINITE;
    world->sights[SAW_NONE_ALLOWED] += output->finish == FINISH_NONE_ALLOWED;
    return !halt;
}

// How many tokens a sample may generate, or -1 if the request must be refused.
static int allowed_tokens(const EngineConfig *config, const RequestSpec *spec) {
    const int longest = MIN(config->max_length, config->blocks * config->block_size + 1);
    const int room = longest - (int)spec->prompt_length;
    if (spec->reports_routes &&
        (config->route_bytes == 0 || spec->first_route > (int)spec->prompt_length))
        return -1;
    if (spec->max_tokens != MAX_TOKENS_UNSET)
        return spec->max_tokens <= room ? spec->max_tokens : -1;
    return room >= 1 && room >= spec->min_tokens ? room : -1;
}

uint64_t world_next_seed(const World *world, int salt) {
    const int id = (int)world->clients.count;
    // With caching off, requests share nothing: as if each had a salt of its own.
    return seed_pack(world->config.prefix_caching ? salt : id, id);
}

static void *lend(Loans *loans, const void *items, size_t bytes) {
    void *copy = bytes > 0 ? xmemdup(items, bytes) : NULL;
    VEC_PUSH(loans, copy);
    return copy;
}

static int compare_ids(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static size_t sort_distinct(int32_t *ids, size_t count) {
    qsort(ids, count, sizeof *ids, compare_ids);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (kept == 0 || ids[i] != ids[kept - 1])
            ids[kept++] = ids[i];
    return kept;
}

// The copies go at the release, so the sanitizer would see the engine use them any later.
static Loans lend_lists(RequestSpec *spec, Worker__Admission *sampling) {
    Loans loans = {0};
    const size_t id = sizeof(int32_t);
    sampling->bias_ids = lend(&loans, sampling->bias_ids, sampling->n_bias_ids * id);
    sampling->bias_values =
        lend(&loans, sampling->bias_values, sampling->n_bias_ids * sizeof(float));
    sampling->allowed_ids = lend(&loans, sampling->allowed_ids, sampling->n_allowed_ids * id);
    int32_t *stop_ids = lend(&loans, spec->stop_ids, spec->stop_count * id);
    if (stop_ids)
        spec->stop_count = sort_distinct(stop_ids, spec->stop_count);
    Tokens *words = lend(&loans, spec->bad_words, spec->bad_word_count * sizeof *words);
    for (size_t i = 0; words && i < spec->bad_word_count; i++)
        words[i].items = lend(&loans, words[i].items, words[i].count * id);
    spec->stop_ids = stop_ids;
    spec->bad_words = words;
    return loans;
}

Client *world_submit(World *world, const RequestSpec *wish, int salt, int32_t halt_token) {
    const int id = (int)world->clients.count;
    char salt_text[16];
    Worker__Admission sampling = *wish->sampling;
    RequestSpec spec = *wish;
    spec.sampling = &sampling;
    spec.cache_salt = salt > 0 ? salt_text : NULL;
    spec.cache_salt_size = salt > 0 ? snprintf(salt_text, sizeof salt_text, "%d", salt) : 0;
    sampling.seed = world_next_seed(world, salt);

    Loans loans = lend_lists(&spec, &sampling);

    Client *client = NEW(Client);
    Request *request = engine_add(world->engine, &spec, hear, client, &world->refusal);
    const int max_tokens = allowed_tokens(&world->config, &spec);
    TRACE(world, "client %d: prompt %zu, salt %d, priority %d, n %d, max_tokens %d%s\n", id,
          spec.prompt_length, salt, spec.priority, spec.samples, spec.max_tokens,
          request ? "" : ": refused");
    if (!request) {
        free(client);
        end_loans(&loans);
        CHECK(max_tokens < 0 && world->refusal.code == CODE_INVALID_ARGUMENT);
        world->sights[SAW_REFUSAL]++;
        audit_world(world);
        return NULL;
    }
    *client = (Client){
        .world = world,
        .id = id,
        .request = request,
        .loans = loans,
        .salt = salt,
        .logprobs = spec.logprobs,
        .prompt_logprobs = spec.prompt_logprobs,
        .halt_token = halt_token,
        .first_route = spec.first_route,
        .reports_routes = spec.reports_routes,
        .has_bad_words = spec.bad_word_count > 0,
        .scores = oracle_scores(&spec),
        .samples_left = spec.samples,
    };
    VEC_PUSH(&world->clients, client);
    CHECK(max_tokens >= 0);
    VEC_APPEND(&client->prompt, spec.prompt, spec.prompt_length);
    for (int i = 0; i < spec.samples; i++) {
        const Transcript expected = oracle_sample(&spec, i, max_tokens, world->rank.vocab);
        VEC_PUSH(&client->samples, (Sample){expected, oracle_routes(&spec, &expected)});
    }
    audit_world(world);
    return client;
}

void world_release(World *world, Client *client) {
    TRACE(world, "client %d leaves, with %d samples to go\n", client->id, client->samples_left);
    if (client->samples_left > 0) {
        world->sights[SAW_CANCEL_WAITING] += client->first_step == 0;
        world->sights[SAW_CANCEL_IN_FLIGHT] +=
            client->last_step > world->rank.steps - world->rank.jobs.count;
    }
    CHECK(request_cached_tokens(client->request) == client->cached_tokens);
    engine_release(world->engine, client->request);
    client->request = NULL;
    end_loans(&client->loans);
    audit_world(world);
}

// ---- Steps

static Client *client_of(const World *world, uint64_t seed) {
    CHECK((size_t)seed_client(seed) < world->clients.count);
    return world->clients.items[seed_client(seed)];
}

static void observe_admission(World *world, const Worker__Admission *admission) {
    Client *client = client_of(world, admission->seed);
    Sample *sample = &client->samples.items[seed_sample(admission->seed)];
    const bool hit = admission->length > 0;
    if (client->first_step == 0) {
        client->first_step = world->rank.steps;
        client->cached_tokens = (int)admission->length;
        CHECK(!hit || (world->config.prefix_caching && client->scores.count == 0));
        world->prompt_tokens += client->prompt.count;
        world->cached_tokens += admission->length;
        world->sights[SAW_HIT] += hit;
    }
    const bool has_state = world->config.records > 0;
    world->sights[SAW_SNAPSHOT_HIT] += has_state && hit;
    world->sights[SAW_SNAPSHOT_ON_OUTPUT] += has_state && admission->length > client->prompt.count;
    world->sights[SAW_SNAPSHOT_AWAITED] += !rank_uses_slot(&world->rank, (int)admission->slot);
    world->sights[SAW_ROUTES_HIT] += client->reports_routes && hit;
    if (sample->admissions++ == 0) {
        world->sights[SAW_FORK] += hit && !world->config.prefix_caching;
        return;
    }
    world->sights[SAW_HIT_ON_OUTPUT] += admission->length > client->prompt.count;
    world->sights[SAW_RESUMED_PENALTY] += admission->n_history > admission->prompt_length;
    world->sights[SAW_RESUMED_BAD_WORDS] += client->has_bad_words && sample->heard > 0;
    world->sights[SAW_RESUMED_ROUTES] += client->reports_routes && sample->heard > 0;
    world->sights[SAW_RESUMED_SCORING] +=
        client->scores_heard > 0 && client->scores_heard < client->scores.count;
}

static void observe_span(World *world, const Work *work) {
    Client *client = client_of(world, work->seed);
    TRACE(world, "  client %d.%d in slot %d: rows %d+%d, blocks", client->id,
          seed_sample(work->seed), work->slot, work->first_position, work->length);
    for (size_t i = 0; world->trace && i < work->table.count; i++)
        TRACE(world, " %d%s", work->table.items[i], i + 1 < work->table.count ? "" : "\n");
    if (world->config.records > 0)
        TRACE(world, "    from record %d to %d\n", work->state_from, work->state_to);
    CHECK(client->request && !client->samples.items[seed_sample(work->seed)].ended);
    const int known =
        (int)(client->prompt.count + client->samples.items[seed_sample(work->seed)].heard);
    world->sights[SAW_DRAFT_OVERLAP] += work->drafts > 0 && work->first_position == known;
    world->sights[SAW_DRAFT_TAKEN_IN] += work->drafts > 0 && work->length - work->drafts > 1;
    client->rows += work->length;
    client->last_step = world->rank.steps;
}

// Looks at the blocks of a step, given which were findable before it was planned.
static void observe_blocks(World *world, const Job *job, const bool *was_findable) {
    const int size = world->config.block_size;
    for (size_t i = 0; i < job->spans.count; i++) {
        const Work *work = &job->spans.items[i];
        const int first_written = work->first_position / size;
        if (work->first_position % size == 0)
            world->sights[SAW_EVICTION] += was_findable[work->table.items[first_written]];
        for (size_t j = 0; j < i && first_written > 0; j++)
            world->sights[SAW_HIT_IN_FLIGHT] +=
                job->spans.items[j].first_position == 0 &&
                job->spans.items[j].table.items[0] == work->table.items[0];
    }
}

static void observe_states(World *world, const Job *job, const bool *was_findable) {
    for (size_t i = 0; world->config.records > 0 && i < job->spans.count; i++) {
        const Work *work = &job->spans.items[i];
        if (work->state_from == -1)
            continue;
        world->sights[SAW_SNAPSHOT_GIVEN_UP] +=
            work->state_from == work->state_to && was_findable[work->state_from];
        world->sights[SAW_SNAPSHOT_SHARED] += i > 0 && work[-1].state_from == work->state_from;
    }
}

static bool *list_findable(const BlockPool *pool) {
    bool *findable = NEW_ARRAY(bool, pool->count);
    for (int id = 0; id < pool->count; id++)
        findable[id] = pool->blocks[id].findable;
    return findable;
}

static int count_preempted_in_flight(const World *world) {
    const WaitQueue *queue = &world->engine->scheduler.waiting;
    int count = 0;
    for (size_t i = 0; i < queue->count; i++)
        count += queue->items[i]->steps_in_flight > 0;
    return count;
}

// Stands in for a draft model, which is mostly right for some clients and seldom for others.
static void make_drafts(World *world, const Worker__Step *step) {
    const Plan *plan = &world->engine->plans[(step->id - 1) % world->config.max_steps];
    bool drafted = false, overlaps = world->rank.jobs.count > 0;
    int32_t *token = step->tokens;
    for (size_t i = 0; i < step->n_span_slots; i++) {
        const Sequence *sequence = plan->spans.items[i].sequence;
        const Client *client = sequence->request->owner;
        const Transcript *expected = &client->samples.items[sequence->sample].expected;
        size_t next = sequence->output.count;
        for (uint32_t row = 0; row < step->span_lengths[i]; row++, token++) {
            overlaps |= *token == PLAN_LAST_SAMPLED;
            if (*token != PLAN_DRAFT)
                continue;
            const uint64_t luck = fold(step->id, token - step->tokens);
            const bool knows = !world->drafts_are_random && next < expected->count &&
                               (luck >> 32) % 5 < 4U - client->id % 4;
            *token = knows ? expected->items[next++].token : (int32_t)(luck % world->rank.vocab);
            world->sights[SAW_DRAFT_BY_RANKS]++;
            drafted = true;
        }
    }
    CHECK(!drafted || !overlaps);
}

bool world_schedule(World *world) {
    bool *was_findable = list_findable(&world->engine->scheduler.pool);
    bool *was_snapshot = list_findable(&world->engine->scheduler.records.pool);
    const int draining = count_preempted_in_flight(world);

    const Worker__Step *step = engine_schedule(world->engine);
    if (step) {
        TRACE(world, "step %" PRIu64 " leaves\n", step->id);
        make_drafts(world, step);
        const Job *job = rank_receive(&world->rank, step);
        for (size_t i = 0; i < step->n_admissions; i++)
            observe_admission(world, step->admissions[i]);
        for (size_t i = 0; i < job->spans.count; i++)
            observe_span(world, &job->spans.items[i]);
        for (size_t i = 0; i < step->n_tokens; i++)
            world->sights[SAW_OVERLAP] += step->tokens[i] == -1;
        observe_blocks(world, job, was_findable);
        observe_states(world, job, was_snapshot);
    }
    free(was_findable);
    free(was_snapshot);

    const EngineStats stats = engine_stats(world->engine);
    const Gate gate = world->engine->scheduler.gate;
    CHECK(gate != GATE_OPEN || stats.steps_in_flight > 0 || stats.running + stats.waiting == 0);
    world->sights[SAW_PREEMPTION] = stats.preemptions;
    world->sights[SAW_PREEMPTION_IN_FLIGHT] += count_preempted_in_flight(world) - draining;
    audit_world(world);
    return step != NULL;
}

// Nothing that a span with non-finite logits has read may be found again.
static void check_distrusted(World *world, const Work *work) {
    const Scheduler *scheduler = &world->engine->scheduler;
    for (size_t i = 0; i < work->table.count; i++)
        CHECK(!scheduler->pool.blocks[work->table.items[i]].findable);
    // The engine drops a token that was in flight behind a stop, and so knows no key for it.
    const Client *client = client_of(world, work->seed);
    const int known =
        (int)(client->prompt.count + client->samples.items[seed_sample(work->seed)].heard);
    for (int id = 0; id < world->config.records; id++)
        CHECK(!scheduler->records.pool.blocks[id].findable || !world->rank.states[id].not_finite ||
              world->rank.states[id].length >= known ||
              !rank_state_leads_to(&world->rank, id, work));
    world->sights[SAW_STATE_NOT_FINITE] += work->spoiled_from != INT_MAX;
}

bool world_complete(World *world) {
    if (world->rank.jobs.count == 0)
        return false;
    const Job *job = &world->rank.jobs.items[0];
    if (!job->executed)
        rank_execute(&world->rank);
    world->sights[SAW_BAN_IN_FLIGHT] = world->rank.conditions_met;
    TRACE(world, "step %" PRIu64 " returns\n", job->step->id);
    for (size_t i = 0; i < job->spans.count; i++) {
        const Work *work = &job->spans.items[i];
        Client *client = client_of(world, work->seed);
        client->may_be_not_finite |= work->not_finite;
        world->sights[SAW_DISCARD] += client->samples.items[seed_sample(work->seed)].ended;
    }

    for (size_t i = 0; i < job->result.n_tokens; i++)
        world->sights[SAW_DRAFT_REJECTED] += job->result.tokens[i] == RESULT_REJECTED;

    Error err;
    world->completing = true;
    CHECK(engine_complete(world->engine, &job->result, &err));
    world->completing = false;

    for (size_t i = 0; i < job->spans.count; i++)
        if (job->spans.items[i].not_finite)
            check_distrusted(world, &job->spans.items[i]);
    rank_acknowledge(&world->rank);
    const DraftCounts drafts = engine_stats(world->engine).drafts;
    world->sights[SAW_DRAFT_ACCEPTED] = 0;
    for (int i = 0; i < MAX_DRAFTS; i++)
        world->sights[SAW_DRAFT_ACCEPTED] += drafts.accepted[i];
    CHECK(drafts.tokens == world->sights[SAW_DRAFT_ACCEPTED] + world->sights[SAW_DRAFT_REJECTED]);
    audit_world(world);
    return true;
}

void world_restart(World *world) {
    TRACE(world, "the rank is lost, with %zu steps\n", world->rank.jobs.count);
    world->sights[SAW_RESTART] += world->rank.jobs.count;
    engine_abandon_steps(world->engine);
    rank_restart(&world->rank);
    CHECK(engine_stats(world->engine).used_blocks == 0);
    audit_world(world);
}

bool world_turn(World *world) {
    while (world_schedule(world))
        continue;
    return world_complete(world);
}

void world_drain(World *world) {
    // Even one row at a time, with one recomputation each and a wait for every step in flight.
    size_t patience = world->config.max_steps;
    for (size_t i = 0; i < world->clients.count; i++) {
        const Client *client = world->clients.items[i];
        for (size_t j = 0; j < client->samples.count; j++)
            patience += 2 * (client->prompt.count + client->samples.items[j].expected.count) +
                        world->config.max_steps;
    }
    while (world_turn(world))
        CHECK(patience-- > 0);
    for (size_t i = 0; i < world->clients.count; i++)
        CHECK(!world->clients.items[i]->request || world->clients.items[i]->samples_left == 0);
    const EngineStats stats = engine_stats(world->engine);
    CHECK(stats.used_blocks == 0 && stats.used_records == 0);
}
