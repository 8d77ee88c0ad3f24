#include "worker/layers/ngrams.h"

#include "worker/weights/keeper.h"
#include "worker/weights/table.h"

typedef struct {
    Sublayer base;
    NgramHash hash;
    const Entry *device_hash, *traces;
    Table *table;
    const Weight *key, *value;
    const Entry *key_norm, *query_norm, *convolution_norm, *taps;
    VEC(int32_t) foreseen;
} NgramLayer;

static void run(const Sublayer *base, const Trunk *trunk, Backend *backend) {
    const NgramLayer *self = (const NgramLayer *)base;
    const NgramsOp op = {
        .streams = trunk->streams->data,
        .cache = self->traces->data,
        .hash = self->device_hash->data,
        .table = table_view(self->table),
        .reader = table_reader(self->table),
        .key = weight_matrix(self->key),
        .value = weight_matrix(self->value),
        .key_norm = norm_of(trunk, self->key_norm),
        .query_norm = norm_of(trunk, self->query_norm),
        .convolution_norm = norm_of(trunk, self->convolution_norm),
        .taps = floats_of(self->taps),
    };
    backend->ops->ngrams(backend, &op);
}

// The host knows the tokens of prompts, so the disk can fetch their rows during the step before.
static void foresee(Sublayer *base, const Trunk *trunk, const Batch *batch) {
    NgramLayer *self = (NgramLayer *)base;
    const Ngrams *shape = &trunk->limits->ngrams;
    const NgramTable view = table_view(self->table);
    self->foreseen.count = 0;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        int32_t recent[MAX_NGRAM_ORDER] = {NGRAM_NONE, NGRAM_NONE, NGRAM_NONE, NGRAM_NONE};
        for (int i = 0, known = span->first_position ? 0 : shape->order; i < span->length; i++) {
            const int32_t token = batch->tokens[span->first_row + i];
            memmove(recent + 1, recent, sizeof recent - sizeof *recent);
            recent[0] = MAX(token, NGRAM_NONE);
            known = token < 0 ? 0 : known + 1;
            for (int head = 0; known >= shape->order && head < shape->heads; head++)
                VEC_PUSH(&self->foreseen,
                         ngram_own_row(&view, ngram_row(&self->hash, shape, head, recent)));
        }
    }
    table_foresee(self->table, self->foreseen.items, (int)self->foreseen.count);
}

static void close_layer(Sublayer *base) {
    NgramLayer *self = (NgramLayer *)base;
    table_free(self->table);
    VEC_FREE(&self->foreseen);
}

// The hash, as a new model draws it.

static bool is_prime(int64_t number) {
    for (int64_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0)
            return false;
    return true;
}

// Number `index` of the generator SplitMix64, counted from 1.
static uint64_t splitmix(uint64_t seed, uint64_t index) {
    uint64_t x = seed + index * 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

// `earlier` tables come before it, and have the smaller primes. Returns the table's rows.
static int64_t draw_hash(NgramHash *hash, const ModelConfig *config, int earlier) {
    const NgramConfig *ngrams = &config->ngrams;
    const uint64_t seed = ngrams->seed + 10007U * earlier, bound = INT64_MAX / config->vocab / 2;
    hash->eos = ngrams->eos;
    for (int i = 0; i < ngrams->order; i++)
        hash->multipliers[i] = (int64_t)(splitmix(seed, i + 2) % bound * 2 + 1);
    int64_t prime = ngrams->head_rows, rows = 0;
    for (int head = -earlier * ngrams->heads; head < ngrams->heads; head++, prime++) {
        while (!is_prime(prime))
            prime++;
        if (head < 0)
            continue;
        hash->sizes[head] = prime;
        hash->offsets[head] = rows;
        rows += prime;
    }
    return ROUND_UP(rows, ngrams->row_multiple);
}

// A checkpoint has the hash too. The first one's counts, and every later one must agree with it.

static bool same_constants(const Entry *entry, const Values *values, Error *err) {
    return memcmp((const int64_t *)entry->context + values->first, values->data,
                  values->count * sizeof(int64_t)) == 0 ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "it differs from the served model's; start a new server for it");
}

static bool check_constants(const Entry *entry, const Tensor *tensor, Error *err) {
    const Source source = {.reading = READ_FLOATS,
                           .shape = entry->slice.whole,
                           .type = DTYPE_I64,
                           .plane = PLANE_SCALES};
    const Values values = {0, entry->slice.whole.sizes[0], tensor->data};
    return source_check(&source, &(Encoding){0}, tensor, err) &&
           (!tensor->data || same_constants(entry, &values, err) ||
            FAIL_IN(err, "tensor %s", tensor->name));
}

static bool store_constants(Backend *backend, const Entry *entry, const Values *values,
                            Error *err) {
    int64_t copy[MAX_NGRAM_HEADS];
    Values on_host = *values;
    if (values->on_device)
        on_host.data = (const char *)copy;
    return (!values->on_device || backend->ops->download(backend, copy, values->data,
                                                         values->count * sizeof *copy, err)) &&
           same_constants(entry, &on_host, err);
}

static void declare_constants(int64_t *values, int count, Trunk *trunk, ModuleName name) {
    static const Keeper keeper = {check_constants, store_constants};
    const Checkpoint *checkpoint = trunk->survey->checkpoint;
    const Tensor *tensor = checkpoint ? checkpoint_find(checkpoint, name.text) : NULL;
    if (tensor && tensor->type == DTYPE_I64 && tensor->bytes == count * sizeof *values)
        memcpy(values, tensor->data, tensor->bytes);
    Entry *entry = registry_add(trunk->registry, CLASS_SCALE, 0, "%s", name.text);
    entry->slice.whole = (Shape){1, {count}};
    entry->keeper = &keeper;
    entry->context = values;
    registry_set_valid(trunk->registry, entry, true);
}

static bool stays_in_table(const NgramHash *hash, const ModelConfig *config, int64_t rows) {
    bool ok = true;
    for (int i = 0; i < config->ngrams.order; i++)
        ok &= hash->multipliers[i] >= 0 && hash->multipliers[i] <= INT64_MAX / config->vocab;
    for (int i = 0; i < config->ngrams.heads; i++)
        ok &= hash->sizes[i] > 0 && hash->offsets[i] >= 0 &&
              hash->sizes[i] <= rows - hash->offsets[i];
    return ok;
}

static bool upload_hash(const Entry *entry, Backend *backend, Error *err) {
    return backend->ops->upload(backend, entry->data, entry->context, entry->bytes, err);
}

// Returns the table's rows.
static int declare_hash(NgramLayer *self, Trunk *trunk, Place place) {
    const ModelConfig *config = trunk->config;
    int earlier = 0;
    for (int layer = 0; layer < place.layer; layer++)
        earlier += config->kinds[layer].has_ngrams;
    NgramHash *hash = &self->hash;
    const int64_t rows = draw_hash(hash, config, earlier);
    const ModuleName module = module_in(trunk, place, ".ple_embedding");
    declare_constants(hash->multipliers, config->ngrams.order, trunk,
                      module_in(trunk, place, ".ple_embedding.layer_multipliers"));
    declare_constants(hash->sizes, config->ngrams.heads, trunk,
                      module_in(trunk, place, ".ple_embedding.ngram_heads_vocab_sizes"));
    declare_constants(hash->offsets, config->ngrams.heads, trunk,
                      module_in(trunk, place, ".ple_embedding.ngram_heads_offsets"));
    if (trunk->fault.code == CODE_OK && !stays_in_table(hash, config, rows))
        error_set(&trunk->fault, CODE_INVALID_ARGUMENT,
                  "the multipliers, sizes and offsets of %s do not fit its table of %lld rows",
                  module.text, (long long)rows);
    if (trunk->fault.code == CODE_OK && rows > INT32_MAX / 2)
        error_set(&trunk->fault, CODE_UNIMPLEMENTED, "the table of %s has more than %d rows",
                  module.text, INT32_MAX / 2);
    Entry *entry =
        registry_add(trunk->registry, CLASS_DERIVED, sizeof *hash, "ngrams.hash.%d", place.layer);
    entry->rebuild = upload_hash;
    entry->context = hash;
    self->device_hash = entry;
    return (int)MIN(rows, INT32_MAX / 2);
}

Sublayer *ngrams_new(Trunk *trunk, int layer) {
    const ModelConfig *config = trunk->config;
    const NgramConfig *ngrams = &config->ngrams;
    const Limits *limits = trunk->limits;
    const Place place = {layer, .block = "ple"};
    const int hidden = config->hidden, wide = config->streams.count * hidden;
    const int embedded = ngrams->heads * ngrams->width;
    NgramLayer *self = NEW(NgramLayer);
    self->base =
        (Sublayer){run, .foresee = trunk->survey->placement == PLACEMENT_FILE ? foresee : NULL,
                   .close = close_layer};
    if (!trunk->registry->backend->ops->ngrams && trunk->fault.code == CODE_OK)
        error_set(&trunk->fault, CODE_UNIMPLEMENTED, "this device has no kernels for n-grams");

    const ModuleName table = module_in(trunk, place, ".ple_embedding.ngram_embedding");
    const TablePlan plan = {table.text,        declare_hash(self, trunk, place),
                            ngrams->width,     ngrams->parts,
                            config->type,      limits->max_rows * ngrams->taps * ngrams->heads,
                            limits->collective};
    self->table = table_new(trunk->registry, trunk->survey, &plan);
    trunk->table_bytes += table_own_bytes(self->table);

    const ModuleName key = module_in(trunk, place, ".key_proj");
    const ModuleName value = module_in(trunk, place, ".value_proj");
    self->key = declare_whole_matrix(trunk, &(Module){key.text, wide, embedded, USE_TABLE}, 1);
    self->value =
        declare_whole_matrix(trunk, &(Module){value.text, hidden, embedded, USE_TABLE}, 1);
    self->key_norm = declare_norm(trunk, module_in(trunk, place, ".norm_key").text, wide);
    self->query_norm = declare_norm(trunk, module_in(trunk, place, ".norm_query").text, wide);
    self->convolution_norm = declare_norm(trunk, module_in(trunk, place, ".norm_conv").text, wide);
    self->taps =
        declare_vector(trunk, module_in(trunk, place, ".conv1d.weight").text,
                       (Shape){3, {wide, 1, ngrams->taps}}, (Range){0, wide * ngrams->taps});
    Entry *traces = registry_add(trunk->registry, CLASS_CACHE, 0, "ngrams.traces.%d", layer);
    traces->block_bytes = limits->block_size * sizeof(NgramTrace);
    self->traces = traces;
    return &self->base;
}
