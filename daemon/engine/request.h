// A request, and the sequences that produce its samples. What the samples have in common, above
// all the prompt and its prefix keys, is kept once, in the request.
#pragma once

#include <limits.h>

#include "common/alloc.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/prefix_key.h"

typedef VEC(PrefixKey) PrefixKeys;

typedef enum {
    SEQUENCE_WAITING, // in the queue: new, or preempted
    SEQUENCE_RUNNING,
    SEQUENCE_FINISHING, // its last row is in flight
    SEQUENCE_ENDED,
} SequenceState;

enum {
    NO_SLOT = -1,
    NO_RECORD = -1,
    PUBLISH_NOTHING = INT_MAX, // as Sequence.published, until it gives up its blocks
};

// What speculation.c has learnt of a sequence. It starts as zeros.
typedef struct {
    float hit_rate; // of its recent drafts
    int seen;       // its length when it was last looked at
    int source;     // n-grams: the position that token number `seen` should repeat; 0 for none
    int pause,
        resume_at; // the ranks' drafts: tokens between two tries, and the length for the next
} Hunch;

// Row i of the cache holds the keys and values of token i. In any state, a sequence keeps its slot,
// its blocks and its record while it has steps in flight.
typedef struct Sequence {
    Request *request;
    int sample;
    SequenceState state;
    int steps_in_flight;
    int slot;
    int planned;   // rows that are computed, or will be by the steps in flight; drafts aside
    int verified;  // rows up to the last right draft; a recurrent state has yet to take those in
    int published; // leading blocks that came from the prefix cache or were offered to it
    VEC(int) table;
    Tokens output;
    PrefixKeys keys;              // of the blocks that follow the prompt's full ones
    struct Sequence *prev, *next; // while running
    int record;                   // of its recurrent state after the planned rows, or NO_RECORD
    bool snapshot_due;            // of that

    // Decoding seldom reads the rest.
    int fork;           // rows that it had in common with cached blocks when it was admitted
    size_t queue_index; // while waiting
    Hunch hunch;
    bool shuns_drafts; // since a span with some gave NaN
} Sequence;

enum { NO_ROUTES = -1 };

struct Request {
    // What every step reads lies together.
    int prompt_length;
    int max_tokens;
    int max_rows; // that a sample computes at most
    int logprobs, prompt_logprobs;
    int cacheable_blocks; // how many leading blocks of a sample go through the prefix cache
    int scores_planned;   // rows of the prompt whose scores have been asked for
    int first_route;      // the first position whose experts each sample reports, or NO_ROUTES
    Listener *listener;   // NULL once the handle is released
    void *owner;
    const int32_t *stop_ids; // borrowed, as are the bad words and the lists in `sampling`
    const Tokens *bad_words;
    size_t stop_count, bad_word_count;

    int priority;
    int min_tokens;
    uint64_t arrival; // counts from 1
    int32_t *prompt;
    Worker__Admission sampling;

    int block_size;
    PrefixKey root;
    PrefixKeys keys; // of the prompt's full blocks, as far as they have been needed
    bool scheduled;
    double scheduled_at;
    int cached_tokens;

    int samples;
    int sequence_count; // `samples`, or 1 if nothing is to be sampled
    int slots_held;
    Sequence *sequences;
    Request *prev, *next; // among the engine's requests
};

// Finds how many tokens a sample may generate, and refuses a request that could never finish.
bool request_fit(int *max_tokens, const RequestSpec *spec, const EngineConfig *config, Error *err);

// Fails as request_fit does.
Request *request_new(const RequestSpec *spec, const EngineConfig *config, uint64_t arrival,
                     KeyMaker *maker, Error *err);
void request_free(Request *request);

bool request_lists_stop(const Request *request, int32_t token); // it has at least one stop id

// A model's stop ids lie close together, so few tokens need a search.
static inline bool request_stops_at(const Request *request, int32_t token) {
    return request->stop_count > 0 && token >= request->stop_ids[0] &&
           token <= request->stop_ids[request->stop_count - 1] &&
           request_lists_stop(request, token);
}

// Rows of the prompt from this one on have a score to report, and must be computed for it.
static inline int request_first_unscored(const Request *request) {
    const bool scoring = request->prompt_logprobs != LOGPROBS_NONE &&
                         request->scores_planned < request->prompt_length - 1;
    return scoring ? request->scores_planned : request->max_rows;
}

// The prompt's rows that can come from the cache: whole blocks, with a row left to give logits.
static inline int request_shared_rows(const Request *request) {
    return (request->prompt_length - 1) / request->block_size * request->block_size;
}

// The tokens that are known here, which a token in flight is not.
static inline int sequence_length(const Sequence *sequence) {
    return sequence->request->prompt_length + (int)sequence->output.count;
}

static inline int32_t sequence_token(const Sequence *sequence, int position) {
    const Request *request = sequence->request;
    return position < request->prompt_length
               ? request->prompt[position]
               : sequence->output.items[position - request->prompt_length];
}

// The first row that no step has computed, or will.
static inline int sequence_next_row(const Sequence *sequence) {
    return sequence->verified > sequence->planned ? sequence->verified : sequence->planned;
}

// The rows to compute before anything new is learnt.
static inline int sequence_known_rows(const Sequence *sequence) {
    const int length = sequence_length(sequence);
    return length < sequence->request->max_rows ? length : sequence->request->max_rows;
}

// The order of service.
static inline bool sequence_precedes(const Sequence *a, const Sequence *b) {
    if (a->request == b->request)
        return a->sample < b->sample;
    if (a->request->priority != b->request->priority)
        return a->request->priority < b->request->priority;
    return a->request->arrival < b->request->arrival;
}

void sequence_copy_tokens(int32_t *out, const Sequence *sequence, int first, int count);

// The key of a block whose tokens are all known. Each is hashed once, when it is first asked for.
// The pointer is good until the next call.
const PrefixKey *sequence_key(Sequence *sequence, int block, KeyMaker *maker);
