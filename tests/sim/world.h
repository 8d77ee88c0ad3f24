// An engine between its clients and a fake rank. Each event is followed by an audit, and each
// output is held against the oracle's.
#pragma once

#include "tests/sim/rank.h"

// What a run came across, so that a test can tell that it tested something.
#define SIGHTS(X)                                                                                  \
    X(REFUSAL, "refused requests")                                                                 \
    X(OVERLAP, "tokens fed before they were known")                                                \
    X(DISCARD, "spans in flight behind a stop")                                                    \
    X(PREEMPTION, "preemptions")                                                                   \
    X(PREEMPTION_IN_FLIGHT, "preemptions in flight")                                               \
    X(RESUMED_SCORING, "resumptions amid prompt scores")                                           \
    X(RESUMED_PENALTY, "resumptions with a penalty")                                               \
    X(RESUMED_BAD_WORDS, "resumptions with bad words")                                             \
    X(BAN_IN_FLIGHT, "bans decided by a token in flight")                                          \
    X(HIT, "cache hits")                                                                           \
    X(HIT_IN_FLIGHT, "hits on blocks in flight")                                                   \
    X(HIT_ON_OUTPUT, "hits on generated tokens")                                                   \
    X(EVICTION, "evictions")                                                                       \
    X(FORK, "forks with caching off")                                                              \
    X(SNAPSHOT_HIT, "resumptions from a snapshot")                                                 \
    X(SNAPSHOT_ON_OUTPUT, "those among generated tokens")                                          \
    X(SNAPSHOT_AWAITED, "admissions that waited a step for their state")                           \
    X(SNAPSHOT_SHARED, "snapshots read twice in a step")                                           \
    X(SNAPSHOT_GIVEN_UP, "snapshots overwritten for want of a record")                             \
    X(STATE_NOT_FINITE, "non-finite states")                                                       \
    X(ROUTES_HIT, "cache hits with routed experts")                                                \
    X(RESUMED_ROUTES, "resumptions with routed experts")                                           \
    X(CANCEL_WAITING, "cancellations in the queue")                                                \
    X(CANCEL_IN_FLIGHT, "cancellations in flight")                                                 \
    X(HELD, "requests held at the gate")                                                           \
    X(DROPPED_RUNNING, "caches dropped under running sequences")                                   \
    X(RESTART, "steps lost with their ranks")                                                      \
    X(DRAFT_ACCEPTED, "drafts accepted")                                                           \
    X(DRAFT_REJECTED, "drafts rejected")                                                           \
    X(DRAFT_OVERLAP, "drafts after a token in flight")                                             \
    X(DRAFT_TAKEN_IN, "drafts taken into a state")                                                 \
    X(DRAFT_BY_RANKS, "drafts left to the ranks")                                                  \
    X(HALT, "stops by the listener")                                                               \
    X(STOP_ID, "stops by id")                                                                      \
    X(NOT_FINITE, "non-finite ends")                                                               \
    X(NONE_ALLOWED, "ends with no token allowed")

#define SIGHT_CONSTANT(name, text) SAW_##name,
typedef enum { SIGHTS(SIGHT_CONSTANT) SIGHT_COUNT } Sight;

enum { NO_HALT = -1 };

typedef struct World World;

typedef struct {
    Transcript expected;
    RouteList routes;
    size_t heard, routes_heard;
    int admissions;
    Finish finish;
    bool ended;
} Sample;

typedef VEC(void *) Loans;

typedef struct {
    World *world;
    int id;
    Request *request; // NULL once released
    Loans loans;      // what the engine borrows until then
    Tokens prompt;
    int salt;
    int logprobs, prompt_logprobs;
    int32_t halt_token; // the listener stops a sample at this token
    int first_route;
    bool reports_routes, has_bad_words, may_be_not_finite;

    Transcript scores;
    size_t scores_heard;
    VEC(Sample) samples;
    int samples_left;
    int cached_tokens;
    uint64_t rows;                  // computed for it
    uint64_t first_step, last_step; // that admitted it, and with a span of it; 0 if none
} Client;

struct World {
    EngineConfig config;
    Engine *engine;
    Rank rank;
    VEC(Client *) clients;
    Error refusal; // the last one
    bool trace, completing;
    bool drafts_are_random; // those that the ranks make
    uint64_t prompt_tokens, cached_tokens, generated_tokens;
    uint64_t sights[SIGHT_COUNT];
};

World *world_new(const EngineConfig *config, int vocab);
void world_free(World *world);

// The seed that world_submit will give to the next request.
uint64_t world_next_seed(const World *world, int salt);

// Adds a request, or returns NULL if the engine rightly refuses it. The wish's seed and cache_salt
// are replaced; salt 0 is none. The world owns the client.
Client *world_submit(World *world, const RequestSpec *wish, int salt, int32_t halt_token);
void world_release(World *world, Client *client);

// Sends the rank one step, if the engine has one.
bool world_schedule(World *world);

// Returns the oldest step in flight, if there is one.
bool world_complete(World *world);

// Replaces the rank, whose steps in flight never return.
void world_restart(World *world);

// Sends all that the engine has, then returns one step. False if there was none.
bool world_turn(World *world);

// Runs until idle, and checks that every sample has ended and every block and record is back.
void world_drain(World *world);
