// The scheduler and the block table, as a state machine with no I/O and no clock. Requests and
// step results go in; step plans and tokens come out. The daemon drives it, and so does the
// simulator in tests/sim.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/alloc.h"
#include "proto/worker.pb-c.h"

typedef struct Engine Engine;
typedef struct Request Request;

enum { MAX_DRAFTS = 16 };

typedef struct {
    int drafts;    // the most that a sequence has checked in a step; 0 turns speculation off
    int max_batch; // with more sequences running, none has any
    // Drafts are what followed an earlier occurrence of the last tokens, so many of which must
    // match. If these are 0, the ranks make the drafts.
    int shortest_match, longest_match;
} SpeculationConfig;

typedef struct {
    int blocks, block_size; // the KV pool
    int max_slots;          // sequences that may run at once
    int max_rows;           // the token budget of a step
    int max_length;         // tokens in a sequence, prompt and output together
    int max_steps;          // steps in flight: 2 overlaps them, 1 does not
    bool prefix_caching;
    int records;           // of recurrent state; 0 for a model that has none
    int snapshot_interval; // tokens between its snapshots
    size_t route_bytes;    // of one token's routed experts; 0 for a model that has none
    SpeculationConfig speculation;
} EngineConfig;

enum {
    MAX_TOKENS_UNSET = -1, // run until the context or the cache is full
    LOGPROBS_NONE = -1,
};

// A request whose values have been checked. The engine copies the prompt, and borrows the lists of
// ids, biases and bad words until engine_release: a batch's requests share them, and they can be
// long.
typedef struct {
    const int32_t *prompt;
    size_t prompt_length; // at least 1
    const void *cache_salt;
    size_t cache_salt_size;
    int priority;   // lower runs first; among equals, the earlier arrival
    int samples;    // at least 1
    int max_tokens; // 0 only scores the prompt; or MAX_TOKENS_UNSET
    int min_tokens;
    const int32_t
        *stop_ids; // every id that ends a sample, rising and distinct; masked below min_tokens
    size_t stop_count;
    const Tokens *bad_words; // a sample's output never completes one of these; none is empty
    size_t bad_word_count;
    int logprobs, prompt_logprobs; // how many likeliest tokens to report, or LOGPROBS_NONE
    bool reports_routes;           // only if the model has experts
    int first_route;               // the position that they start from

    // Temperature to allowed_ids, and report_logits, as the ranks take them; sample i gets seed +
    // i. The engine fills in the other fields.
    const Worker__Admission *sampling;
} RequestSpec;

enum { MAX_BAD_WORDS = 256, MAX_BAD_WORD_TOKENS = 1024 }; // in a request; in a word

typedef enum {
    OUTPUT_PROMPT_SCORE,  // once for each prompt token from the second on, in order, before any
                          // other
    OUTPUT_PROMPT_ROUTES, // once at most, before any token: the routes that all samples start with
    OUTPUT_TOKEN,
    OUTPUT_END, // a sample ends without a token
} OutputKind;

typedef enum {
    FINISH_NONE,
    FINISH_STOP_ID,      // with OUTPUT_TOKEN, whose token is the stop id
    FINISH_LENGTH,       // with OUTPUT_TOKEN, or with OUTPUT_END when max_tokens is 0
    FINISH_NOT_FINITE,   // with OUTPUT_END: the logits held a NaN or an infinity
    FINISH_NONE_ALLOWED, // with OUTPUT_END: the request's masks left no token
    FINISH_ABORT,        // with OUTPUT_END; never the engine's, but its owner's
} Finish;

// Borrowed for the length of the listener's call.
typedef struct {
    OutputKind kind;
    int sample;
    Finish finish; // anything but FINISH_NONE makes this the sample's last output
    int32_t token;
    float logprob;
    uint32_t rank;
    int top_count;
    const int32_t *top_ids;
    const float *top_logprobs;
    // If they were asked for, the routed experts of the tokens read since the last that were
    // reported, as StepResult.experts has them.
    const uint8_t *routes;
    size_t route_bytes;
} Output;

// Hears a request's outputs, only from within engine_complete, and must not call the engine.
// Returning false for an OUTPUT_TOKEN ends that sample, as a stop string does.
typedef bool Listener(void *owner, const Output *output);

typedef struct {
    uint64_t spans, tokens;        // that had drafts, and that were drafted
    uint64_t accepted[MAX_DRAFTS]; // by a draft's place in its span
} DraftCounts;

typedef struct {
    int running, waiting; // sequences
    int used_blocks;      // held by sequences or by steps in flight
    int used_records;     // likewise
    int snapshots;        // records that the prefix cache can find, whether used or not
    int steps_in_flight;
    // Totals. A request's prompt counts once, when it is first scheduled.
    uint64_t steps, prompt_tokens, cached_tokens, generated_tokens, preemptions;
    DraftCounts drafts;
} EngineStats;

Engine *engine_new(const EngineConfig *config);
void engine_free(Engine *engine); // with any requests that are left

// Queues a request. One that could never finish, because it outgrows the context or the whole
// cache, is refused with CODE_INVALID_ARGUMENT. So is one that asks for routes that it cannot have.
Request *engine_add(Engine *engine, const RequestSpec *spec, Listener *listener, void *owner,
                    Error *err);

// Whether engine_add would take it. The prompt's tokens and the sampling are not read.
bool engine_fits(const Engine *engine, const RequestSpec *spec, Error *err);

// Gives up the handle, which every request needs in the end, and cancels the samples that still
// run. The listener hears no more. Blocks go back when the steps that name them have returned.
void engine_release(Engine *engine, Request *request);

// Prompt tokens that the request found in the prefix cache when it was first scheduled.
int request_cached_tokens(const Request *request);

bool request_has_begun(const Request *request); // it has been scheduled

// The engine only stamps requests with the time that it was last told, and decides nothing by it.
void engine_set_time(Engine *engine, double now);
double request_scheduled_at(const Request *request); // the first time

// Plans the next step, or returns NULL if there is nothing to do until the next event. Call it
// until it does, after every event. The plan is valid until the engine is next called.
const Worker__Step *engine_schedule(Engine *engine);

// Takes the result of the oldest step in flight, once every rank has acknowledged it. A result
// that does not fit that step is an error, and changes nothing.
bool engine_complete(Engine *engine, const Worker__StepResult *result, Error *err);

// Which requests are scheduled. The others keep their place, and their blocks if they have any.
typedef enum {
    GATE_OPEN,
    GATE_DRAINING, // only those that have begun
    GATE_SHUT,
} Gate;

void engine_set_gate(Engine *engine, Gate gate);

// With the gate not open: whether every request that has begun has also ended.
bool engine_is_drained(const Engine *engine);

// Nothing that has been computed so far will be found in the prefix cache again, nor anything that
// running sequences compute on top of it. New weights call for this.
void engine_forget_prefixes(Engine *engine);

// The same, and running sequences will compute their KV again. No step may be in flight.
void engine_drop_cache(Engine *engine);

// The ranks are lost, with their cache and the steps in flight. Every sequence will go on from the
// tokens that it has so far.
void engine_abandon_steps(Engine *engine);

EngineStats engine_stats(const Engine *engine);
