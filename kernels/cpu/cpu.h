// The state of the CPU back end, and the functions that its files share.
#pragma once

#include "kernels/cpu/experts.h"
#include "kernels/cpu/layout.h"
#include "kernels/cpu/team.h"
#include "kernels/ops.h"

enum {
    HUGE_PAGE_BYTES = 2 << 20,
    SHARED_PARTIALS = 8192, // room for attention to spread the splits of few queries over threads
};

// What the back end remembers of a sequence, apart from the arrays of the workspace.
typedef struct {
    Sampling sampling;
    int32_t last_token;
    int bias_count;
    bool has_marks;   // else the slot's marks are never touched, and take no memory
    bool has_allowed; // only ids with MARK_ALLOWED may be sampled
} Slot;

typedef struct {
    int32_t id;
    float value;
} LogitBias;

typedef struct {
    int32_t token, slot, position;
} Row;

typedef struct {
    Slot *slots;            // [max_slots]
    int32_t *tables;        // [max_slots][table_length]
    LogitBias *biases;      // [max_slots][MAX_LOGIT_BIASES]
    uint32_t *marks;        // [max_slots][vocab]
    Row *rows;              // [max_rows]
    float *packed;          // [BLOCK_ROWS][widest input], as product.h lays it out
    RoundedInputs *rounded; // [BLOCK_ROWS][bricks of the widest input], likewise
    float *new_kv;          // [2][BLOCK_ROWS][heads.kv][heads.size]: keys and values on their way
    float *taps;            // [groups][taps][record_channels]: those of the current layer
    float *scan_tokens;     // [groups][BLOCK_ROWS][token_floats]
    FixedSums *sums;        // [BLOCK_ROWS][panels of hidden], only with several ranks
    int *span_ends;         // [max_slots]: attention's plan
    char *partials;         // SHARED_PARTIALS of partial_bytes
    float *angles;          // the rope table as [sheet][angle][SHEET], only with a quantized cache
    char *scratch;          // [threads][scratch_bytes]
    float *folded_queries;  // [BLOCK_ROWS][heads.query][latent_row]
    float *latent_partials; // LATENT_PARTIALS of latent_partial_floats
    char *spare;            // see spare.h
    ExpertsWork experts;
} Workspace;

// A step's Results, while they are being written.
typedef struct {
    int32_t *tokens;
    float *logprobs;
    uint32_t *ranks;
    int32_t *top_ids;
    float *top_logprobs;
    uint16_t *experts;
} Outcome;

typedef struct {
    Backend backend;
    Ops ops;
    Team *team;
    bool is_sibling; // and so borrows the team
    int threads;
    bool has_vnni;           // AVX-512's instruction for sums of products of bytes
    bool lone_rows_prefetch; // measured: it speeds them up on Intel, and slows them down on AMD
    Limits limits;
    int rank, ranks;
    int table_length;
    size_t scratch_bytes;
    Workspace work;
    int angle_rows;     // positions that work.angles has so far
    const Batch *batch; // between begin_step and end_step
    Outcome outcomes[STEPS_IN_FLIGHT];
    uint64_t steps_ended, steps_polled;
    Results results[STEPS_IN_FLIGHT];
} Cpu;

static inline Cpu *cpu_of(Backend *backend) {
    return (Cpu *)backend;
}

static inline int32_t *cpu_table(const Cpu *cpu, int slot) {
    return cpu->work.tables + (size_t)slot * cpu->table_length;
}

static inline LogitBias *cpu_biases(const Cpu *cpu, int slot) {
    return cpu->work.biases + (size_t)slot * MAX_LOGIT_BIASES;
}

static inline uint32_t *cpu_marks(const Cpu *cpu, int slot) {
    return cpu->work.marks + (size_t)slot * cpu->limits.vocab;
}

static inline void *cpu_scratch(const Cpu *cpu, int thread) {
    return cpu->work.scratch + thread * cpu->scratch_bytes;
}

// Writes a token's key or value into its sheet, rounded as the cache's type asks. `calibrated` is
// kv_row_scale's.
void cpu_store_in_sheet(const Limits *limits, char *sheet, Side side, int place, const float *row,
                        float calibrated);

// Copies `count` tokens of a sheet, from `first` on, to those of another from `place` on.
void cpu_copy_in_sheets(const Limits *limits, char *to, int place, const char *from, int first,
                        int count);

// Writes one row of a plane, from the values that write_plane takes.
void cpu_store_plane_row(const Matrix *matrix, Plane plane, int row, const void *values);

// The weights of one row: of any matrix, and of a quantized one. Both are slow.
void cpu_read_row(float *out, const Matrix *matrix, int row);
void cpu_decode_row(float *out, const Matrix *matrix, int row);

static inline float cpu_float_at(const void *at, DType type) {
    return type == DTYPE_F32    ? *(const float *)at
           : type == DTYPE_BF16 ? bf16_to_float(*(const uint16_t *)at)
                                : f16_to_float(*(const uint16_t *)at);
}

// Each of these fills its file's entries of the table.
void cpu_install_memory(Ops *ops);
void cpu_install_matrices(Ops *ops);
void cpu_install_planes(Ops *ops);
void cpu_install_prediction(Ops *ops);
void cpu_install_quantizer(Ops *ops);
void cpu_install_steps(Ops *ops);
void cpu_install_taps(Ops *ops);

// These do so for the files that are compiled once for each instruction set.
void cpu_install_vector_avx512(Ops *ops);
void cpu_install_vector_avx2(Ops *ops);
void cpu_install_vector_portable(Ops *ops);
