// Paged attention, the same for prefill and decode.
//
// Keys go in splits of fixed positions. Each split gives a query a Partial, and those are
// merged in order, so it does not matter which thread made them or what else was in the bundle.
#include "kernels/cpu/vector/heads.h"
#include "kernels/cpu/vector/split.h"

enum { TASKS_PER_THREAD = 4 };

typedef struct {
    const Cpu *cpu;
    const AttentionOp *op;
    int bundles;
    int splits;     // the most that a bundle has, if each is a task of its own; else 0
    bool adds_bias; // the keys lack theirs
} Attention;

// A bundle's queries, as Split has them.
typedef struct {
    float *keys, *angles; // what they are to be multiplied by
} Queries;

// Turns one query's scores into weights, and starts its partial.
static void weigh(Partial *partial, float *scores, Range keys, float scale) {
    const int begin = keys.begin / SUM_LANES * SUM_LANES, end = ROUND_UP(keys.end, SUM_LANES);
    for (int key = begin; key < keys.begin; key++)
        scores[key] = -INFINITY;
    UNROLL for (int v = 0; v < SUM_VECS; v++) {
        vec_store(&scores[keys.end + v * LANES], vec_of(-INFINITY));
    }
    Vec top = vec_of(-INFINITY);
    for (int key = begin; key < end; key += LANES)
        top = vec_max(vec_load(scores + key), top);
    const float largest = vec_largest(top);
    Vec totals[SUM_VECS] = {0};
    for (int key = begin; key < end; key += SUM_LANES) {
        UNROLL for (int v = 0; v < SUM_VECS; v++) {
            float *at = &scores[key + v * LANES];
            const Vec weight = vec_exp((vec_load(at) - largest) * scale);
            vec_store(at, weight);
            totals[v] += weight;
        }
    }
    partial->largest = largest;
    partial->total = vec_total(totals);
}

// Mixes for queries `first` to first + count - 1.
static void mix_queries(Split *split, int first, int count, Range keys) {
    if (keys.begin >= keys.end)
        return;
    float(*scores)[SCORE_STRIDE] = split->scores;
    char *partials = split->partials;
    split->scores += first;
    split->partials += first * split->partial_bytes;
    split->keys = keys;
    split_mix(split, count);
    split->scores = scores;
    split->partials = partials;
}

// Sheets that the bundle does not see may have no block. They get the nearest that it sees.
static void find_sheets(const char **sheets, const Attention *job, const Bundle *bundle,
                        int split) {
    const int first = bundle->keys[0].begin, last = bundle->keys[bundle->count - 1].end - 1;
    for (int i = 0; i < SPLIT_SHEETS; i++) {
        const int position = MIN(MAX(split * SPLIT + i * SHEET, first), last);
        sheets[i] = (const char *)job->op->cache +
                    sheet_offset(&job->cpu->limits, bundle->table, bundle->kv_head, position);
    }
}

static void find_upcoming(const char **sheets, const Attention *job, const Bundle *bundle,
                          int split) {
    if (split + 1 < splits_of(bundle).end || bundle->index + 1 >= job->bundles) {
        find_sheets(sheets, job, bundle, split + 1);
        return;
    }
    const Bundle next = find_bundle(job->cpu, bundle->index + 1, job->op->window);
    find_sheets(sheets, job, &next, splits_of(&next).begin);
}

// Lays a split of the selected keys out as sheets.
static void gather_sheets(Split *split, const Attention *job, const Bundle *bundle, int start) {
    const Limits *limits = &job->cpu->limits;
    const Selection selection = job->op->selection;
    const int position = job->cpu->work.rows[bundle->row].position, end = split->keys.end;
    const size_t bytes = sheet_bytes(limits);
    for (int key = 0; key < end; key += selection.pool) {
        const int first = selection_position(selection, bundle->row, position, start + key);
        cpu_copy_in_sheets(limits, bundle->gathered + key / SHEET * bytes, key % SHEET,
                           (const char *)job->op->cache +
                               sheet_offset(limits, bundle->table, bundle->kv_head, first),
                           first % SHEET, MIN(selection.pool, end - key));
    }
    for (int i = 0; i < SPLIT_SHEETS; i++)
        split->sheets[i] = split->upcoming[i] = bundle->gathered + i * bytes;
}

// Multiplies each query's scores, or weights, by the scales of a quantized cache's rows.
static void apply_scales(const Split *split, Side side, int count) {
    for (int key = split->keys.begin / LANES * LANES; key < split->keys.end; key += LANES) {
        const Vec scales = split_scales(split, side, key);
        for (int q = 0; q < count; q++)
            vec_store(&split->scores[q][key], vec_load(&split->scores[q][key]) * scales);
    }
}

// The rope table serves as a second set of keys.
static void add_bias_scores(const Split *split, const Cpu *cpu, const float *queries, int count,
                            int start) {
    _Alignas(CACHE_LINE) float scores[TILE_ROWS][SCORE_STRIDE];
    const size_t size = rotated_channels(&cpu->limits.heads);
    Split angles = {DTYPE_F32, .head_size = size, .queries = queries, .scores = scores,
                    .keys = split->keys};
    for (int key = 0; key < split->keys.end; key += SHEET)
        angles.sheets[key / SHEET] = (const char *)(cpu->work.angles + (start + key) * size);
    split_score(&angles, count);
    for (int q = 0; q < count; q++)
        for (int key = split->keys.begin / LANES * LANES; key < split->keys.end; key += LANES)
            vec_store(&split->scores[q][key],
                      vec_load(&split->scores[q][key]) + vec_load(&scores[q][key]));
}

// Makes a partial for each query of the bundle.
static void attend_split(char *partials, const Attention *job, const Bundle *bundle,
                         Queries queries, int index) {
    const Limits *limits = &job->cpu->limits;
    const int count = bundle->count, start = index * SPLIT;
    Range keys[TILE_ROWS] = {0};
    for (int q = 0; q < count; q++)
        keys[q] = overlap((Range){bundle->keys[q].begin - start, bundle->keys[q].end - start},
                          (Range){0, SPLIT});

    _Alignas(CACHE_LINE) float scores[TILE_ROWS][SCORE_STRIDE];
    Split split = {
        .type = cache_codes(limits),
        .layout = sheet_layout(limits),
        .head_size = limits->heads.size,
        .queries = queries.keys,
        .scores = scores,
        .partials = partials,
        .partial_bytes = partial_bytes(limits),
        .keys = {keys[0].begin, keys[count - 1].end},
    };
    if (bundle->gathered) {
        gather_sheets(&split, job, bundle, start);
    } else {
        find_sheets(split.sheets, job, bundle, index);
        find_upcoming(split.upcoming, job, bundle, index);
    }
    split_score(&split, count);
    if (limits->kv_type != KV_FLOATS)
        apply_scales(&split, SIDE_KEYS, count);
    if (job->adds_bias)
        add_bias_scores(&split, job->cpu, queries.angles, count, start);

    memset(partials, 0, count * split.partial_bytes);
    for (int q = 0; q < count; q++)
        if (keys[q].begin < keys[q].end)
            weigh(partial_at(partials, split.partial_bytes, q), scores[q], keys[q], job->op->scale);
    if (limits->kv_type != KV_FLOATS)
        apply_scales(&split, SIDE_VALUES, count);

    // A weight of 0 would not hide a value that is NaN. So the queries go together only over the
    // keys that all of them see, and alone before and after those.
    Range common = overlap(keys[0], keys[count - 1]);
    common.end = MAX(common.begin, common.end);
    for (int q = 0; q < count; q++)
        mix_queries(&split, q, 1, overlap(keys[q], (Range){0, common.begin}));
    mix_queries(&split, 0, count, common);
    for (int q = 0; q < count; q++)
        mix_queries(&split, q, 1, overlap(keys[q], (Range){common.end, SPLIT}));
}

// Adds the next split to what the earlier ones gave.
static void merge(Partial *whole, const Partial *next, const Attention *job) {
    const Limits *limits = &job->cpu->limits;
    if (next->total == 0)
        return;
    if (whole->total == 0) {
        memcpy(whole, next, partial_bytes(limits));
        return;
    }
    const float largest = MAX(whole->largest, next->largest);
    const Vec factors =
        vec_exp((Vec){whole->largest - largest, next->largest - largest} * job->op->scale);
    whole->largest = largest;
    whole->total = whole->total * factors[0] + next->total * factors[1];
    for (int i = 0; i < limits->heads.size; i += LANES)
        vec_store(whole->values + i, vec_load(whole->values + i) * factors[0] +
                                         vec_load(next->values + i) * factors[1]);
}

// A thread's scratch.
typedef struct {
    Queries queries;
    char *whole, *next; // TILE_ROWS partials each
    char *gathered;
} Scratch;

static Scratch scratch_of(const Cpu *cpu, int thread) {
    char *base = cpu_scratch(cpu, thread);
    const size_t bytes = TILE_ROWS * partial_bytes(&cpu->limits);
    return (Scratch){{(float *)base, (float *)(base + bytes)},
                     base + 2 * bytes,
                     base + 3 * bytes,
                     base + 4 * bytes};
}

static const float *query_of(const Attention *job, const Bundle *bundle, int q) {
    return (const float *)job->op->queries + bundle->places[q] * (1 + job->cpu->limits.heads.gated);
}

static void pack_query(float *packed, const float *query, size_t size) {
    for (size_t i = 0; i < size; i++)
        packed[i * TILE_ROWS] = query[i];
}

static void pack_queries(Queries packed, const Attention *job, const Bundle *bundle) {
    const Heads *heads = &job->cpu->limits.heads;
    for (int q = 0; q < bundle->count; q++) {
        pack_query(packed.keys + q, query_of(job, bundle, q), heads->size);
        if (job->adds_bias)
            pack_query(packed.angles + q,
                       bias_queries_of(job->cpu, job->op->queries) + bundle->places[q],
                       rotated_channels(heads));
    }
}

static char *shared_partials(const Cpu *cpu, size_t task) {
    return cpu->work.partials + task * TILE_ROWS * partial_bytes(&cpu->limits);
}

static void attend_shared_split(const void *context, int task, int thread) {
    const Attention *job = context;
    const Bundle bundle = find_bundle(job->cpu, task / job->splits, job->op->window);
    const Range splits = splits_of(&bundle);
    const int split = splits.begin + task % job->splits;
    if (split >= splits.end)
        return;
    const Queries queries = scratch_of(job->cpu, thread).queries;
    pack_queries(queries, job, &bundle);
    attend_split(shared_partials(job->cpu, task), job, &bundle, queries, split);
}

static void write_output(const Attention *job, const Bundle *bundle, int q, const Partial *whole) {
    const Limits *limits = &job->cpu->limits;
    const int size = limits->heads.size;
    const float *bias = limits->kv_type == KV_FLOATS ? NULL : job->op->input->value.bias;
    const float reciprocal = 1 / whole->total;
    for (int i = 0; i < size; i += LANES) {
        Vec output = vec_load(whole->values + i) * reciprocal;
        if (bias)
            output += vec_load_within(bias + (size_t)bundle->kv_head * size, i, size, 0);
        if (limits->heads.gated)
            output /= 1 + vec_exp(-vec_load_within(query_of(job, bundle, q) + size, i, size, 0));
        vec_store_within((float *)job->op->output + bundle->places[q], i, size, output);
    }
}

static void attend(const Attention *job, const Bundle *bundle, Scratch scratch) {
    const Limits *limits = &job->cpu->limits;
    const size_t bytes = partial_bytes(limits);
    if (job->splits == 0)
        pack_queries(scratch.queries, job, bundle);
    for (int q = 0; q < bundle->count; q++)
        partial_at(scratch.whole, bytes, q)->total = 0;

    const Range splits = splits_of(bundle);
    for (int split = splits.begin; split < splits.end; split++) {
        char *next = scratch.next;
        if (job->splits > 0)
            next = shared_partials(job->cpu, bundle->index * job->splits + split - splits.begin);
        else
            attend_split(next, job, bundle, scratch.queries, split);
        for (int q = 0; q < bundle->count; q++)
            merge(partial_at(scratch.whole, bytes, q), partial_at(next, bytes, q), job);
    }
    for (int q = 0; q < bundle->count; q++)
        write_output(job, bundle, q, partial_at(scratch.whole, bytes, q));
}

static void attend_bundle(const void *context, int index, int thread) {
    const Attention *job = context;
    const Bundle bundle = find_bundle(job->cpu, index, job->op->window);
    attend(job, &bundle, scratch_of(job->cpu, thread));
}

// Rows that select their keys share none, so a task is one row's queries of one KV head.
static void attend_selection(const void *context, int index, int thread) {
    const Attention *job = context;
    const Heads *heads = &job->cpu->limits.heads;
    const Row *row = &job->cpu->work.rows[index / heads->kv];
    const Scratch scratch = scratch_of(job->cpu, thread);
    Bundle bundle = {.table = cpu_table(job->cpu, row->slot),
                     .kv_head = index % heads->kv,
                     .row = index / heads->kv};
    if (selection_drops(job->op->selection, row->position))
        bundle.gathered = scratch.gathered;
    const Range own = heads_of(heads, bundle.kv_head);
    for (int first = own.begin; first < own.end; first += TILE_ROWS) {
        bundle.count = MIN(own.end - first, TILE_ROWS);
        for (int q = 0; q < bundle.count; q++) {
            bundle.places[q] = ((size_t)bundle.row * heads->query + first + q) * heads->size;
            bundle.keys[q] = (Range){0, selection_count(job->op->selection, row->position)};
        }
        attend(job, &bundle, scratch);
    }
}

void cpu_attention(Backend *backend, const AttentionOp *op) {
    const Cpu *cpu = cpu_of(backend);
    int bundles = 0, splits = 0;
    bool drops = false;
    for (int s = 0; s < cpu->batch->span_count; s++) {
        const Span *span = &cpu->batch->spans[s];
        for (int h = 0; h < cpu->limits.heads.kv; h++)
            bundles += bundles_of(&cpu->limits.heads, h, span);
        cpu->work.span_ends[s] = bundles;
        drops |= selection_drops(op->selection, span->first_position + span->length - 1);
        splits = MAX(splits, CEIL_DIV(span->first_position + span->length, SPLIT) -
                                 keys_of(span->first_position, op->window).begin / SPLIT);
    }
    if (drops) {
        team_for(cpu->team, cpu->batch->row_count * cpu->limits.heads.kv, attend_selection,
                 &(Attention){cpu, op});
        return;
    }
    Attention job = {cpu, op, bundles, .adds_bias = key_bias_of(cpu, op->input) != NULL};
    if (cpu->threads > 1 && splits > 1 && bundles < TASKS_PER_THREAD * cpu->threads &&
        (size_t)bundles * splits * TILE_ROWS <= SHARED_PARTIALS) {
        job.splits = splits;
        team_for(cpu->team, bundles * splits, attend_shared_split, &job);
    }
    team_for(cpu->team, bundles, attend_bundle, &job);
}
