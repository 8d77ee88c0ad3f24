// Which requests are accepted, what is kept of them, and their tokens and prefix keys.
#include "daemon/engine/request.h"

#include <assert.h>
#include <inttypes.h>

#include "common/number.h"

#define MAX_PROMPT_ROUTE_BYTES GIB

// The last token is never fed to the model, so it needs no row.
static int64_t rows_for(int64_t tokens) {
    return MAX(tokens - 1, 1);
}

// The routes of a prompt go out in one reply.
static bool routes_fit(const RequestSpec *spec, const EngineConfig *config, Error *err) {
    if (config->route_bytes == 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "return_routed_experts needs a mixture of experts, and this model has none");
    if (spec->first_route < 0 || (size_t)spec->first_route > spec->prompt_length)
        return FAIL(
            err, CODE_INVALID_ARGUMENT,
            "routed_experts_prompt_start is %d, but must be from 0 to the prompt's %zu tokens",
            spec->first_route, spec->prompt_length);
    const size_t bytes = (spec->prompt_length - spec->first_route) * config->route_bytes;
    return bytes <= MAX_PROMPT_ROUTE_BYTES ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "the prompt's routed experts come to %zu MiB, and the limit is %zu; raise "
                "routed_experts_prompt_start",
                CEIL_DIV(bytes, MIB), MAX_PROMPT_ROUTE_BYTES / MIB);
}

bool request_fit(int *max_tokens, const RequestSpec *spec, const EngineConfig *config, Error *err) {
    const bool unset = spec->max_tokens == MAX_TOKENS_UNSET;
    const int least = unset ? MAX(spec->min_tokens, 1) : spec->max_tokens;
    const int64_t prompt = (int64_t)spec->prompt_length;
    const int64_t capacity = (int64_t)config->blocks * config->block_size;
    const char *source = !unset ? "max_tokens" : spec->min_tokens > 0 ? "min_tokens" : "at least";

    // LiteLLM and others know this fault by vLLM's words for it.
    if (prompt + least > config->max_length)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "the prompt (%" PRId64 " tokens) and the output (%s %d) come to %" PRId64
                    " tokens, but this model's maximum context length is %d tokens; ask for less, "
                    "or raise --max-model-len",
                    prompt, source, least, prompt + least, config->max_length);
    if (rows_for(prompt + least) > capacity)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "the prompt (%" PRId64 " tokens) and the output (%s %d) need %" PRId64
                    " tokens of KV cache, but the whole cache holds %" PRId64
                    " (%d blocks of %d); ask for less, or raise --kv-cache-memory-bytes",
                    prompt, source, least, rows_for(prompt + least), capacity, config->blocks,
                    config->block_size);
    *max_tokens = unset ? (int)(MIN(config->max_length, capacity + 1) - prompt) : least;
    return !spec->reports_routes || routes_fit(spec, config, err);
}

static int compare_ids(const void *a, const void *b) {
    const int32_t x = *(const int32_t *)a, y = *(const int32_t *)b;
    return (x > y) - (x < y);
}

static void copy_sampling(Worker__Admission *copy, const Worker__Admission *sampling) {
    const Worker__Admission blank = WORKER__ADMISSION__INIT;
    *copy = *sampling;
    copy->base = blank.base;
    copy->n_stop_ids = copy->n_history = copy->min_length = 0;
    copy->stop_ids = copy->history = NULL;
}

Request *request_new(const RequestSpec *spec, const EngineConfig *config, uint64_t arrival,
                     KeyMaker *maker, Error *err) {
    assert(spec->prompt_length > 0 && spec->samples > 0 && spec->bad_word_count <= MAX_BAD_WORDS);
    int max_tokens;
    if (!request_fit(&max_tokens, spec, config, err))
        return NULL;

    Request *request = NEW(Request);
    *request = (Request){
        .priority = spec->priority,
        .arrival = arrival,
        .prompt = xmemdup(spec->prompt, spec->prompt_length * sizeof *spec->prompt),
        .prompt_length = (int)spec->prompt_length,
        .max_tokens = max_tokens,
        .min_tokens = MIN(spec->min_tokens, max_tokens),
        .max_rows = (int)rows_for((int64_t)spec->prompt_length + max_tokens),
        .logprobs = spec->logprobs,
        .prompt_logprobs = spec->prompt_logprobs,
        .first_route = spec->reports_routes ? spec->first_route : NO_ROUTES,
        .stop_ids = spec->stop_ids,
        .bad_words = spec->bad_words,
        .stop_count = spec->stop_count,
        .bad_word_count = spec->bad_word_count,
        .block_size = config->block_size,
        .samples = spec->samples,
        .sequence_count = max_tokens > 0 ? spec->samples : 1,
    };
    copy_sampling(&request->sampling, spec->sampling);

    // Samples share their prompt by finding it in the prefix cache. With caching off they still do,
    // under a root that no other request has.
    if (config->prefix_caching)
        request->cacheable_blocks = INT_MAX;
    else if (request->sequence_count > 1)
        request->cacheable_blocks = request->prompt_length / config->block_size;
    // Only the blocks of requests that report routes have theirs kept.
    const uint64_t scope = !config->prefix_caching ? arrival
                           : spec->reports_routes  ? UINT64_MAX
                                                   : 0;
    request->root = prefix_key_root(maker, scope, spec->cache_salt, spec->cache_salt_size);

    request->sequences = NEW_ARRAY(Sequence, request->sequence_count);
    for (int i = 0; i < request->sequence_count; i++)
        request->sequences[i] =
            (Sequence){.request = request, .sample = i, .slot = NO_SLOT, .record = NO_RECORD};
    return request;
}

void request_free(Request *request) {
    for (int i = 0; i < request->sequence_count; i++) {
        VEC_FREE(&request->sequences[i].table);
        VEC_FREE(&request->sequences[i].output);
        VEC_FREE(&request->sequences[i].keys);
    }
    free(request->sequences);
    VEC_FREE(&request->keys);
    free(request->prompt);
    free(request);
}

double request_scheduled_at(const Request *request) {
    return request->scheduled_at;
}

bool request_has_begun(const Request *request) {
    return request->scheduled;
}

int request_cached_tokens(const Request *request) {
    return request->cached_tokens;
}

bool request_lists_stop(const Request *request, int32_t token) {
    return bsearch(&token, request->stop_ids, request->stop_count, sizeof token, compare_ids);
}

void sequence_copy_tokens(int32_t *out, const Sequence *sequence, int first, int count) {
    assert(first + count <= sequence_length(sequence));
    for (int i = first; i < first + count; i++)
        *out++ = sequence_token(sequence, i);
}

// Where a block's key is kept, or NULL if it has not been made. Block -1 is the root.
static const PrefixKey *known_key(const Sequence *sequence, int block) {
    const Request *request = sequence->request;
    if (block < 0)
        return &request->root;
    if ((size_t)block < request->keys.count)
        return &request->keys.items[block];
    const size_t own = (size_t)block - request->keys.count;
    return own < sequence->keys.count ? &sequence->keys.items[own] : NULL;
}

const PrefixKey *sequence_key(Sequence *sequence, int block, KeyMaker *maker) {
    Request *request = sequence->request;
    const int size = request->block_size;
    while (!known_key(sequence, block)) {
        const int next = (int)(request->keys.count + sequence->keys.count);
        const int first = next * size;
        const PrefixKey *parent = known_key(sequence, next - 1);
        if (first + size <= request->prompt_length) {
            const PrefixKey key = prefix_key_child(maker, parent, request->prompt + first, size);
            VEC_PUSH(&request->keys, key);
        } else {
            int32_t *tokens = NEW_ARRAY(int32_t, size);
            sequence_copy_tokens(tokens, sequence, first, size);
            const PrefixKey key = prefix_key_child(maker, parent, tokens, size);
            VEC_PUSH(&sequence->keys, key);
            free(tokens);
        }
    }
    return known_key(sequence, block);
}
