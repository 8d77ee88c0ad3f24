// Draws and runs a history. Each turns on only some kinds of traffic, so that histories differ in
// more than their details.
#include "tests/sim/history.h"

#include <assert.h>
#include <stdio.h>

#include "common/number.h"
#include "daemon/engine/engine_state.h"
#include "tests/sim/check.h"

typedef struct {
    uint64_t random;
    World *world;
    int longest; // sequence that fits
    // Percentages of the requests, or of the events.
    int priorities, samples, salts, scores, penalties, bad_words, stops, routes, cancels, arrivals;
} History;

// From `low` to `high`, both included. One draw to a statement keeps their order the same under
// every compiler.
static int draw(History *history, int low, int high) {
    return low + (int)(fold(history->random++, 0) % (uint64_t)(high - low + 1));
}

static bool chance(History *history, int percent) {
    return draw(history, 0, 99) < percent;
}

static int draw_rate(History *history, int most) {
    return chance(history, 40) ? 0 : draw(history, 1, most);
}

static EngineConfig draw_config(History *history) {
    static const int block_sizes[] = {1, 2, 3, 4, 4, 8, 16};
    EngineConfig config = {0};
    config.block_size = block_sizes[draw(history, 0, 6)];
    config.blocks = draw(history, 1, chance(history, 70) ? 16 : 48);
    config.max_slots = draw(history, 1, 8);
    config.max_rows = draw(history, 1, chance(history, 50) ? 12 : 64);
    config.max_length = draw(history, 2, 64);
    config.max_steps = chance(history, 30) ? 1 : chance(history, 90) ? 2 : 3;
    config.prefix_caching = chance(history, 70);
    config.records = chance(history, 50) ? 0 : draw(history, 1, chance(history, 50) ? 6 : 24);
    config.snapshot_interval = draw(history, 1, 24);
    config.route_bytes = chance(history, 50) ? sizeof(Route) : 0;
    if (chance(history, 50)) {
        SpeculationConfig *speculation = &config.speculation;
        speculation->drafts = draw(history, 1, 6);
        speculation->max_batch = draw(history, 1, 12);
        speculation->longest_match = chance(history, 50) ? draw(history, 1, 4) : 0;
        if (speculation->longest_match > 0)
            speculation->shortest_match = draw(history, 1, speculation->longest_match);
    }
    return config;
}

// Often the start of an earlier conversation, its answer included, with new tokens after it.
static Tokens draw_prompt(History *history) {
    const World *world = history->world;
    Tokens prompt = {0};
    if (world->clients.count > 0 && chance(history, 70)) {
        const Client *earlier =
            world->clients.items[draw(history, 0, (int)world->clients.count - 1)];
        const Transcript *answer = &earlier->samples.items[0].expected;
        VEC_APPEND(&prompt, earlier->prompt.items, earlier->prompt.count);
        if (chance(history, 30))
            return prompt;
        for (size_t i = 0; i < answer->count; i++)
            VEC_PUSH(&prompt, answer->items[i].token);
    }
    const size_t length =
        draw(history, 1, chance(history, 70) ? history->longest / 2 : history->longest + 1);
    if (prompt.count > 0 && chance(history, 20))
        prompt.items[draw(history, 0, (int)prompt.count - 1)] = 0;
    while (prompt.count < length)
        VEC_PUSH(&prompt, draw(history, 0, world->rank.vocab - 1));
    prompt.count = length;
    return prompt;
}

static int32_t *draw_ids(History *history, size_t count) {
    int32_t *ids = NEW_ARRAY(int32_t, count);
    for (size_t i = 0; i < count; i++)
        ids[i] = draw(history, 0, history->world->rank.vocab - 1);
    return ids;
}

static Worker__Admission draw_sampling(History *history) {
    Worker__Admission sampling = WORKER__ADMISSION__INIT;
    sampling.temperature = chance(history, 60);
    sampling.repetition_penalty = 1;
    if (chance(history, history->penalties)) {
        float *penalties[] = {&sampling.presence_penalty, &sampling.frequency_penalty,
                              &sampling.repetition_penalty};
        *penalties[draw(history, 0, 2)] = 0.5F;
    }
    if (chance(history, 15)) {
        sampling.top_k = draw(history, 0, 9);
        sampling.top_p = 0.75F;
        sampling.min_p = 0.25F;
        sampling.processed_logprobs = chance(history, 50);
        sampling.report_logits = chance(history, 50);
        sampling.n_bias_ids = sampling.n_bias_values = 1;
        sampling.bias_ids = draw_ids(history, 1);
        sampling.bias_values = NEW(float);
        *sampling.bias_values = (float)draw(history, -9, 9);
        sampling.n_allowed_ids = draw(history, 0, 2);
        sampling.allowed_ids = draw_ids(history, sampling.n_allowed_ids);
    }
    return sampling;
}

// Mostly a piece of what a sample would say under the spec so far, so that the word matters. The
// piece may start in the prompt, and must then make no difference.
static Tokens draw_bad_word(History *history, const RequestSpec *spec) {
    const int vocab = history->world->rank.vocab, length = draw(history, 1, 5);
    Transcript answer = oracle_sample(spec, draw(history, 0, spec->samples - 1), 12, vocab);
    assert(spec->prompt);
    Tokens word = {0};
    for (int at = draw(history, -1, (int)answer.count - 1); (int)word.count < length; at++)
        VEC_PUSH(&word, at < 0                   ? spec->prompt[spec->prompt_length - 1]
                        : at < (int)answer.count ? answer.items[at].token
                                                 : draw(history, 0, vocab - 1));
    VEC_FREE(&answer);
    return word;
}

static void arrive(History *history) {
    Tokens prompt = draw_prompt(history);
    Worker__Admission sampling = draw_sampling(history);
    RequestSpec spec = {.prompt = prompt.items, .prompt_length = prompt.count};
    spec.sampling = &sampling;
    spec.priority = chance(history, history->priorities) ? draw(history, -2, 2) : 0;
    spec.samples = chance(history, history->samples) ? draw(history, 2, 6) : 1;
    spec.logprobs = draw(history, LOGPROBS_NONE, 2);
    spec.prompt_logprobs = chance(history, history->scores) ? draw(history, 0, 2) : LOGPROBS_NONE;
    spec.reports_routes = chance(history, history->routes);
    spec.first_route = chance(history, 70) ? 0 : draw(history, 0, (int)prompt.count + 1);

    const int room = MAX(history->longest - (int)prompt.count, 0);
    spec.max_tokens = chance(history, 15)   ? MAX_TOKENS_UNSET
                      : chance(history, 10) ? 0
                                            : draw(history, 1, room + 1);
    if (chance(history, 25))
        spec.min_tokens = draw(history, 0, spec.max_tokens < 0 ? room + 1 : spec.max_tokens);
    spec.stop_count = chance(history, history->stops) ? draw(history, 1, 3) : 0;
    int32_t *stop_ids = draw_ids(history, spec.stop_count);
    spec.stop_ids = stop_ids;

    const int salt = chance(history, history->salts) ? draw(history, 1, 2) : 0;
    sampling.seed = world_next_seed(history->world, salt);
    Tokens bad_words[6] = {0};
    spec.bad_words = bad_words;
    const size_t words =
        chance(history, history->bad_words) ? draw(history, 1, COUNT_OF(bad_words)) : 0;
    for (; spec.bad_word_count < words; spec.bad_word_count++)
        bad_words[spec.bad_word_count] = draw_bad_word(history, &spec);
    world_submit(history->world, &spec, salt, chance(history, history->stops / 2) ? 1 : NO_HALT);

    // The sanitizer objects if the engine has kept any of these.
    VEC_FREE(&prompt);
    free(stop_ids);
    for (size_t i = 0; i < words; i++)
        VEC_FREE(&bad_words[i]);
    free(sampling.bias_ids);
    free(sampling.bias_values);
    free(sampling.allowed_ids);
}

// Picks a recent client, who leaves if it is done and perhaps if it is not.
static void depart(History *history) {
    World *world = history->world;
    const int count = (int)world->clients.count;
    if (count == 0)
        return;
    Client *client = world->clients.items[draw(history, MAX(count - 8, 0), count - 1)];
    if (client->request && (client->samples_left == 0 || chance(history, history->cancels)))
        world_release(world, client);
}

// As a control command does: it stops the steps one way or the other, and empties the cache.
static void interrupt(History *history) {
    World *world = history->world;
    Engine *engine = world->engine;
    const Gate gate = chance(history, 50) ? GATE_DRAINING : GATE_SHUT;
    const EngineStats before = engine_stats(engine);
    engine_set_gate(engine, gate);
    if (chance(history, 50))
        arrive(history);
    while (world_turn(world))
        if (chance(history, 10))
            depart(history);
    const EngineStats after = engine_stats(engine);
    CHECK(after.prompt_tokens == before.prompt_tokens); // no request has begun
    CHECK(gate == GATE_SHUT ? after.steps == before.steps : engine_is_drained(engine));
    world->sights[SAW_HELD] += engine->scheduler.held.count;

    if (chance(history, 50)) {
        engine_forget_prefixes(engine);
    } else {
        engine_drop_cache(engine);
        CHECK(engine_stats(engine).used_blocks == 0 && engine_stats(engine).used_records == 0);
        world->sights[SAW_DROPPED_RUNNING] += after.running;
    }
    CHECK(engine->scheduler.pool.findable == 0 && engine_stats(engine).snapshots == 0);
    engine_set_gate(engine, GATE_OPEN);
}

static void run_traffic(History *history) {
    World *world = history->world;
    const int spoils = chance(history, 25) ? draw(history, 1, 10) : 0;
    const int interruptions = chance(history, 25) ? draw(history, 1, 10) : 0;
    for (int requests = draw(history, 1, 20); requests > 0;) {
        if (chance(history, history->arrivals)) {
            for (int burst = chance(history, 25) ? 3 : 1; burst > 0; burst--, requests--)
                arrive(history);
        } else if (chance(history, 10)) {
            depart(history);
        } else if (chance(history, interruptions)) {
            interrupt(history);
        } else if (chance(history, interruptions)) {
            world_restart(world);
        } else if (chance(history, spoils)) {
            world->rank.spoiled_row = world->rank.rows + draw(history, 1, 8);
            world->rank.spoils_state = world->config.records > 0 && chance(history, 70);
        } else if (chance(history, 30)) {
            rank_execute(&world->rank);
        } else {
            world_complete(world);
        }
        // The daemon may take several events before it plans.
        while (chance(history, 85) && world_schedule(world))
            continue;
    }
}

void history_run(uint64_t sights[SIGHT_COUNT], uint64_t seed, bool trace) {
    History history = {.random = fold(seed, 1)};
    const EngineConfig config = draw_config(&history);
    // With few tokens, n-grams repeat.
    const int vocab = draw(&history, 2, config.speculation.longest_match > 0 ? 4 : 24);
    World *world = history.world = world_new(&config, vocab);
    world->trace = trace;
    if (trace)
        fprintf(stderr,
                "%d blocks of %d, %d slots, %d rows, length %d, %d steps, caching %d, "
                "%d records, a snapshot every %d\n",
                config.blocks, config.block_size, config.max_slots, config.max_rows,
                config.max_length, config.max_steps, config.prefix_caching, config.records,
                config.snapshot_interval);
    history.longest = MIN(config.max_length, config.blocks * config.block_size + 1);
    history.priorities = draw_rate(&history, 90);
    history.samples = draw_rate(&history, 60);
    history.salts = draw_rate(&history, 60);
    history.scores = draw_rate(&history, 70);
    history.penalties = draw_rate(&history, 70);
    history.bad_words = draw_rate(&history, 70);
    history.stops = draw_rate(&history, 90);
    history.routes = draw_rate(&history, config.route_bytes > 0 ? 100 : 3);
    history.cancels = draw_rate(&history, 80);
    history.arrivals = draw(&history, 3, 30);
    // A prompt is seldom preempted halfway unless its prefill is slow and priorities abound.
    if (config.max_rows <= 8 && chance(&history, 30))
        history.priorities = history.scores = 90;

    run_traffic(&history);
    // Now and then the engine is freed in the middle of its work.
    if (chance(&history, 97)) {
        world_drain(world);
        for (size_t i = 0; i < world->clients.count; i++)
            if (world->clients.items[i]->request)
                world_release(world, world->clients.items[i]);
        CHECK(!world->engine->requests);
    }
    for (int i = 0; i < SIGHT_COUNT; i++)
        sights[i] += world->sights[i];
    world_free(world);
}
