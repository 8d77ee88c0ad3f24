// Opens and configures the CPU back end: picks the instruction set and lays out the workspace.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/latents.h"
#include "kernels/cpu/records.h"
#include "kernels/cpu/spare.h"
#include "kernels/recurrence.h"

enum { MAX_THREADS = 1024 };

static void free_outcomes(Cpu *cpu) {
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        Outcome *outcome = &cpu->outcomes[i];
        free(outcome->tokens);
        free(outcome->logprobs);
        free(outcome->ranks);
        free(outcome->top_ids);
        free(outcome->top_logprobs);
        free(outcome->experts);
        *outcome = (Outcome){0};
    }
}

static bool allocate_outcomes(Cpu *cpu, Error *err) {
    const size_t picks = cpu->limits.max_rows, tops = picks * MAX(cpu->limits.max_top, 1);
    const Mixture *mixture = &cpu->limits.mixture;
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        Outcome *outcome = &cpu->outcomes[i];
        outcome->tokens = calloc(picks, sizeof(int32_t));
        outcome->logprobs = calloc(picks, sizeof(float));
        outcome->ranks = calloc(picks, sizeof(uint32_t));
        outcome->top_ids = calloc(tops, sizeof(int32_t));
        outcome->top_logprobs = calloc(tops, sizeof(float));
        outcome->experts =
            calloc(picks * MAX(mixture->layers * mixture->per_token, 1), sizeof(uint16_t));
        if (!outcome->tokens || !outcome->logprobs || !outcome->ranks || !outcome->top_ids ||
            !outcome->top_logprobs || !outcome->experts) {
            free_outcomes(cpu);
            return FAIL(err, CODE_RESOURCE_EXHAUSTED, "no memory for the results of %zu rows",
                        picks);
        }
    }
    return true;
}

static void close_backend(Backend *backend) {
    if (!backend)
        return;
    Cpu *cpu = cpu_of(backend);
    free_outcomes(cpu);
    if (!cpu->is_sibling)
        team_free(cpu->team);
    free(cpu);
}

static Backend *open_sibling(Backend *backend, Error *err) {
    const Cpu *first = cpu_of(backend);
    Cpu *cpu = malloc(sizeof *cpu);
    if (!cpu) {
        error_set(err, CODE_RESOURCE_EXHAUSTED, "the host is out of memory");
        return NULL;
    }
    *cpu = (Cpu){.backend = *backend,
                 .ops = first->ops,
                 .team = first->team,
                 .is_sibling = true,
                 .threads = first->threads,
                 .has_vnni = first->has_vnni,
                 .lone_rows_prefetch = first->lone_rows_prefetch};
    cpu->backend.ops = &cpu->ops;
    return &cpu->backend;
}

static bool check_limits(const Limits *limits, Error *err) {
    const int block = limits->block_size, head = limits->heads.size;
    if (limits->type > DTYPE_F16)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the CPU back end has no kernels for %s",
                    dtype_name(limits->type));
    if (block < SHEET || block > 256 || (block & (block - 1)) != 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "the block size must be a power of two from 16 to 256, not %d", block);
    if (head < 2 || head > MAX_HEAD_SIZE || head % 2 != 0)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the head size must be even and at most %d, not %d",
                    MAX_HEAD_SIZE, head);
    const int taps = limits->recurrence.taps;
    if (limits->recurrence.kind != RECURRENCE_NONE && (taps < 2 || taps > MAX_TAPS))
        return FAIL(err, CODE_UNIMPLEMENTED, "a convolution must have 2 to %d taps, not %d",
                    MAX_TAPS, taps);
    if (limits->max_top > MAX_TOP_LOGPROBS)
        return FAIL(err, CODE_INVALID_ARGUMENT, "at most %d top logprobs can be reported, not %d",
                    MAX_TOP_LOGPROBS, limits->max_top);
    return check_mixture(&limits->mixture, err) && check_latent(limits, err);
}

static bool configure(Backend *backend, const Limits *limits, Error *err) {
    if (!check_limits(limits, err))
        return false;
    Cpu *cpu = cpu_of(backend);
    cpu->limits = *limits;
    cpu->rank = limits->collective ? limits->collective->rank : 0;
    cpu->ranks = limits->collective ? limits->collective->ranks : 1;
    cpu->table_length = CEIL_DIV(limits->max_length, limits->block_size);
    // Attention keeps two sets each of queries and of partials, and a split of selected keys. The
    // sampler and the index keep a row of scores, and n-grams a stream.
    const int pool = limits->index.pool;
    const size_t attention = 4 * partial_bytes(limits) * MAX_TILE_ROWS +
                             (pool > 0 ? (SPLIT / SHEET + 1) * sheet_bytes(limits) : 0);
    const size_t row =
        MAX(MAX(limits->vocab, limits->hidden), pool > 0 ? limits->max_length / pool : 0) *
        sizeof(float);
    const size_t drafts = record_matrix_floats(&limits->recurrence) * sizeof(float);
    const size_t mixers = MAX(latent_scratch_bytes(limits), drafts);
    cpu->scratch_bytes = ROUND_UP(MAX(MAX(attention, row), mixers), ENTRY_ALIGNMENT);
    backend->activation_type = DTYPE_F32;
    return allocate_outcomes(cpu, err);
}

// Hands out consecutive pieces of memory. With no base it only adds up their sizes.
typedef struct {
    char *base;
    size_t used;
} Arena;

static void *take(Arena *arena, size_t count, size_t size) {
    void *piece = arena->base ? arena->base + arena->used : NULL;
    arena->used += ROUND_UP(count * size, ENTRY_ALIGNMENT);
    return piece;
}

static void lay_out_experts(ExpertsWork *work, const Limits *limits, Arena *arena) {
    const Mixture *mixture = &limits->mixture;
    if (mixture->layers == 0 && !mixture->has_unrouted)
        return;
    const size_t rows = experts_round_rows(limits), uses = rows * (mixture->per_token + 1);
    work->norm_scales = take(arena, rows, sizeof(float));
    work->logits =
        take(arena, MIN(rows, BLOCK_ROWS) * panel_count(mixture->experts), PANEL * sizeof(float));
    work->choices = take(arena, uses, sizeof(Choice));
    work->uses = take(arena, uses, sizeof(ExpertUse));
    work->sums = take(arena, rows * panel_count(limits->hidden), sizeof(FixedSums));
    const size_t wave = MIN(uses, BLOCK_ROWS);
    const size_t widths[] = {limits->hidden, MAX(limits->intermediate, mixture->width)};
    for (int i = 0; i < 2; i++) {
        work->packed[i] = take(arena, wave * ROUND_UP(widths[i], CHUNK), sizeof(float));
        work->rounded[i] = take(arena, wave * CEIL_DIV(widths[i], BRICK), sizeof(RoundedInputs));
    }
}

static size_t lay_out(Workspace *work, const Cpu *cpu, void *base) {
    const Limits *limits = &cpu->limits;
    const Heads *heads = &limits->heads;
    const size_t slots = limits->max_slots, block_rows = MIN(BLOCK_ROWS, limits->max_rows);
    const Recurrence *shape = &limits->recurrence;
    const int mixed = MAX(heads->query * MAX(heads->size, limits->latent.value_size),
                          shape->groups * shape->heads * shape->value_size);
    const int widest = MAX(MAX(MAX(limits->hidden, limits->intermediate), spare_widest(limits)),
                           MAX(mixed, limits->widest_projected));
    const size_t sums = cpu->ranks > 1 ? block_rows * panel_count(limits->hidden) : 0;
    Arena arena = {base, 0};
    work->slots = take(&arena, slots, sizeof(Slot));
    work->rows = take(&arena, limits->max_rows, sizeof(Row));
    work->span_ends = take(&arena, slots, sizeof(int));
    work->packed = take(&arena, block_rows * ROUND_UP((size_t)widest, CHUNK), sizeof(float));
    work->rounded = take(&arena, block_rows * CEIL_DIV(widest, BRICK), sizeof(RoundedInputs));
    work->new_kv = take(&arena, 2 * block_rows * heads->kv * heads->size, sizeof(float));
    work->taps = take(&arena, record_channels(shape) * shape->groups * shape->taps, sizeof(float));
    work->scan_tokens =
        take(&arena, block_rows * shape->groups * token_floats(shape), sizeof(float));
    work->sums = take(&arena, sums, sizeof(FixedSums));
    work->partials = take(&arena, SHARED_PARTIALS, partial_bytes(limits));
    work->scratch = take(&arena, cpu->threads, cpu->scratch_bytes);
    work->spare = take(&arena, spare_bytes(limits), 1);
    lay_out_experts(&work->experts, limits, &arena);
    if (limits->latent.size > 0) {
        work->folded_queries =
            take(&arena, block_rows * heads->query * latent_row(limits), sizeof(float));
        work->latent_partials =
            take(&arena, LATENT_PARTIALS * latent_partial_floats(limits), sizeof(float));
    }
    work->tables = take(&arena, slots * cpu->table_length, sizeof(int32_t));
    work->biases = take(&arena, slots * MAX_LOGIT_BIASES, sizeof(LogitBias));
    work->marks = take(&arena, slots * limits->vocab, sizeof(uint32_t));
    const size_t angles = limits->kv_type == KV_FLOATS ? 0 : heads->size - heads->unrotated;
    work->angles =
        take(&arena, ROUND_UP((size_t)limits->max_length, SHEET) * angles, sizeof(float));
    return arena.used;
}

static size_t workspace_bytes(const Backend *backend) {
    return lay_out(&(Workspace){0}, (const Cpu *)backend, NULL);
}

static size_t kv_block_bytes(const Backend *backend) {
    const Limits *limits = &((const Cpu *)backend)->limits;
    return sheet_bytes(limits) * limits->heads.kv * (limits->block_size / SHEET);
}

static size_t state_record_bytes(const Backend *backend) {
    return record_floats(&((const Cpu *)backend)->limits.recurrence) * sizeof(float);
}

static bool attach(Backend *backend, void *workspace, Error *err) {
    (void)err;
    Cpu *cpu = cpu_of(backend);
    char *end = (char *)workspace + lay_out(&cpu->work, cpu, workspace);
    // The arrays of the slots are mostly never touched. Huge pages would make them resident.
    char *sparse = (char *)cpu->work.tables - (uintptr_t)cpu->work.tables % backend->page_bytes;
    madvise(sparse, end - sparse, MADV_NOHUGEPAGE);
    memset(cpu->work.slots, 0, cpu->limits.max_slots * sizeof(Slot));
    cpu->angle_rows = 0;
    return true;
}

typedef struct {
    const char *name;
    void (*install)(Ops *ops);
    bool supported, has_vnni;
} InstructionSet;

static bool choose_instruction_set(InstructionSet *chosen, const char *name, Error *err) {
#ifdef __x86_64__
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#endif
    const InstructionSet best_first[] = {
#ifdef __x86_64__
        {"avx512vnni", cpu_install_vector_avx512, avx512 && __builtin_cpu_supports("avx512vnni"),
         true},
        {"avx512", cpu_install_vector_avx512, avx512},
        // Every processor with these two has F16C as well.
        {"avx2", cpu_install_vector_avx2,
         __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
#else
        {"avx512vnni"},
        {"avx512"},
        {"avx2"},
#endif
        {"portable", cpu_install_vector_portable, true},
    };
    for (size_t i = 0; i < COUNT_OF(best_first); i++) {
        *chosen = best_first[i];
        if (name ? strcmp(name, chosen->name) == 0 : chosen->supported)
            return chosen->supported ||
                   FAIL(err, CODE_FAILED_PRECONDITION, "this processor lacks %s", name);
    }
    return FAIL(err, CODE_INVALID_ARGUMENT,
                "unknown instruction set '%s': there are avx512vnni, avx512, avx2 and portable",
                name);
}

Backend *cpu_open(int threads, const char *isa, Error *err) {
    if (threads < 1 || threads > MAX_THREADS) {
        error_set(err, CODE_INVALID_ARGUMENT, "the thread count must be from 1 to %d, not %d",
                  MAX_THREADS, threads);
        return NULL;
    }
    InstructionSet set;
    if (!choose_instruction_set(&set, isa, err))
        return NULL;
    Cpu *cpu = calloc(1, sizeof *cpu);
    if (cpu)
        cpu->team = team_new(threads);
    if (!cpu || !cpu->team) {
        free(cpu);
        error_set(err, CODE_RESOURCE_EXHAUSTED, "cannot start %d threads", threads);
        return NULL;
    }
    cpu->threads = threads;
    cpu->has_vnni = set.has_vnni;
#ifdef __x86_64__
    cpu->lone_rows_prefetch = __builtin_cpu_is("intel");
#endif
    cpu->ops = (Ops){
        .close = close_backend,
        .open_sibling = open_sibling,
        .configure = configure,
        .workspace_bytes = workspace_bytes,
        .kv_block_bytes = kv_block_bytes,
        .state_record_bytes = state_record_bytes,
        .attach = attach,
    };
    cpu_install_memory(&cpu->ops);
    cpu_install_matrices(&cpu->ops);
    cpu_install_planes(&cpu->ops);
    cpu_install_prediction(&cpu->ops);
    cpu_install_quantizer(&cpu->ops);
    cpu_install_steps(&cpu->ops);
    cpu_install_taps(&cpu->ops);
    set.install(&cpu->ops);

    Backend *backend = &cpu->backend;
    backend->ops = &cpu->ops;
    backend->is_host = true;
    backend->page_bytes = sysconf(_SC_PAGESIZE);
    snprintf(backend->description, sizeof backend->description, "%s, %d thread%s", set.name,
             threads, threads == 1 ? "" : "s");
    return backend;
}
