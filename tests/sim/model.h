// A toy model made of hashes, and the oracle that runs it one token after another with no cache.
//
// It has two layers, as the least that makes a cache row depend on the rows before it. The first
// hashes a token with its position and salt. The second folds the first layer's rows, and so stands
// for the whole prefix. The logits fold the second layer's rows. With recurrent state, a record
// carries that same fold from span to span. A token's routed experts are a part of it.
#pragma once

#include "common/alloc.h"
#include "daemon/engine/engine.h"

// The ranks never learn whose a sequence is, so the simulator tells them through the seed.
static inline uint64_t seed_pack(int salt, int client) {
    return (uint64_t)salt << 40 | (uint64_t)client << 16;
}

static inline int seed_salt(uint64_t seed) {
    return (int)(seed >> 40);
}

static inline int seed_client(uint64_t seed) {
    return (int)(seed >> 16 & 0xffffff);
}

static inline int seed_sample(uint64_t seed) {
    return (int)(seed & 0xffff);
}

static inline uint64_t fold(uint64_t hash, uint64_t value) {
    hash = (hash ^ hash >> 31) * 0xbf58476d1ce4e5b9ULL + value + 0x9e3779b97f4a7c15ULL;
    hash = (hash ^ hash >> 27) * 0x94d049bb133111ebULL;
    return hash ^ hash >> 31;
}

static inline uint64_t model_embed(int salt, int position, int32_t token) {
    return fold(fold(salt, position), token);
}

// What a slot remembers for sampling.
typedef struct {
    const Worker__Admission *settings; // borrowed
    uint64_t history;                  // a hash, or 0 with no penalty
} Sampler;

bool model_has_penalty(const Worker__Admission *settings);
Sampler sampler_start(const Worker__Admission *settings);

// A token below `vocab`, or -2 if the masks leave none. Every setting bears on it, but the seed
// does not at temperature 0.
int32_t sampler_next(Sampler *sampler, uint64_t logits, int position, int vocab,
                     const Tokens *banned);

// The numbers that go with a pick. Index -1 is the token's own, and the others are its tops.
static inline float model_logprob(uint64_t logits, int index) {
    return -(float)(fold(logits, index) >> 44);
}

static inline int32_t model_number(uint64_t logits, int index) {
    return (int32_t)(fold(logits, index) & 0xfffff);
}

typedef struct {
    OutputKind kind;
    Finish finish;
    int32_t token;
    uint64_t logits;
} Expected;

typedef VEC(Expected) Transcript;

Transcript oracle_scores(const RequestSpec *spec);

typedef uint32_t Route; // of one token
typedef VEC(Route) RouteList;

// Of the prompt from `first_route` on, and of the tokens in `outputs`.
RouteList oracle_routes(const RequestSpec *spec, const Transcript *outputs);

// What a sample gives if nothing interrupts it. `max_tokens` replaces the spec's.
Transcript oracle_sample(const RequestSpec *spec, int sample, int max_tokens, int vocab);
