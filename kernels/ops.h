// The table of operations: all that a model may ask of a device. kernels/cpu and kernels/cuda each
// fill it. Operations are coarse so that a back end can fuse them, and they know no model family.
//
// A step goes like this, on every rank alike:
//
//   begin_step(batch)
//   forward(trunk)      where trunk calls embed, then for each sublayer
//                           attention_input, attention, project_add
//                       or  gated_input, project_add
//                       or  project_input, recur, project_add
//                       or  project_input, project, latent_attention, project_add
//                       or  experts
//                       Sparse attention begins with index. With residual streams, `streams` goes
//                       between each two sublayers, and ngrams may be one.
//   head, sample        for one slice of the picks after another
//   end_step()          and later, poll_step() for the results
//
// No operation takes a row count: each works on the rows of the batch last begun, which a back end
// may pad up to Limits.max_rows. They may run asynchronously, in order. They return nothing; the
// first fault is kept, and end_step or poll_step reports it.
//
// Pointers are device addresses unless marked "host". Entries of the registry are aligned to
// ENTRY_ALIGNMENT. Memory that nothing has written yet may hold NaN, which must never reach a
// result: this goes for the workspace, for padding rows, and for the unused rows of a KV block.
#pragma once

#include "common/number.h"
#include "common/status.h"
#include "kernels/batch.h"
#include "kernels/kv.h"
#include "kernels/selection.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    ENTRY_ALIGNMENT = 256,
    IPC_HANDLE_BYTES = 64,
    STEPS_IN_FLIGHT = 2, // steps that may be begun before the oldest is polled
};

// A weight matrix of `rows` outputs by `cols` inputs. Its layout in memory is the back end's own.
typedef struct {
    void *data; // the floats, or the codes
    DType type; // of floats; else F8_E4M3 or U8
    int rows, cols;

    // The rest matters only if it is quantized.
    Encoding encoding;
    void *planes[PLANE_COUNT]; // the first is `data`; NULL where there is none
    int first_row, first_col;  // in the whole tensor
    int whole_cols;
} Matrix;

// The columns of a whole tensor's plane that a matrix holds: for each row, those that its own
// columns use. A scattered matrix may use any.
typedef struct {
    int first, count;
    DType type;
} PlaneColumns;

static inline PlaneColumns plane_columns(const Matrix *matrix, Plane plane) {
    const Encoding *encoding = &matrix->encoding;
    const bool is_float = plane == PLANE_SCALES || plane == PLANE_MINS;
    const int width = plane == PLANE_CODES ? 1 : is_float ? encoding->span : encoding->group;
    const bool all = plane != PLANE_CODES && encoding_has(encoding, PLANE_GROUPS);
    const int first = all ? 0 : matrix->first_col / width;
    const int end = all ? matrix->whole_cols : matrix->first_col + matrix->cols;
    const PlaneColumns columns = {first, CEIL_DIV(end, width) - first,
                                  is_float ? encoding->scale_type : DTYPE_U8};
    return columns;
}

// Values for a rectangle of a matrix: whole rows, or a part of one row.
typedef struct {
    int row, rows, col, cols;
    const void *data; // row i is `cols` values at data + i * stride
    DType type;       // any float type
    size_t stride;    // bytes
    bool on_device;   // and aligned to its type; else on the host, and perhaps unaligned
} Patch;

// y = matrix x + bias. Fused layers are lists of these, so each part keeps its own type. The
// parts of a list are declared one after another, so they lie end to end where their sizes are
// multiples of ENTRY_ALIGNMENT, and a back end that finds so may treat them as one matrix.
typedef struct {
    Matrix matrix;
    const float *bias; // [rows], or NULL
} Linear;

// y = weight x / sqrt(mean(x^2) + epsilon), in float32. With no weight, y = x.
typedef struct {
    const float *weight;
    float epsilon;
} Norm;

// This rank's attention heads. Shards are cut between query heads, so a rank's first and last
// groups may be partial: local query head h reads local KV head (h + offset) / group.
typedef struct {
    int query, kv;
    int group, offset;
    int size;      // channels per head; even
    int unrotated; // the last channels, perhaps all, that position does not turn; even
    bool gated;    // each query head is followed by as many gates, whose sigmoids weigh its output
} Heads;

// The sizes of latent attention, which then takes the place of all other attention; or all 0. All
// are multiples of 16, as are Heads.size and Heads.unrotated, which are those of a query.
typedef struct {
    int size;       // of a token's latent
    int value_size; // of a head's output
} Latent;

typedef enum {
    RECURRENCE_NONE,
    RECURRENCE_MAMBA2,
    RECURRENCE_DELTA,
    RECURRENCE_KIMI
} RecurrenceKind;

// This rank's share of each recurrent layer: whole groups of heads that share a key and a query.
typedef struct {
    RecurrenceKind kind;
    int groups; // perhaps 0
    int heads;  // in a group
    int key_size, value_size;
    int taps;              // of the convolutions: 2 to 4
    bool sigmoid_gate;     // on the output, in place of SiLU
    float least_log_decay; // Kimi's; or 0 for no bound
} Recurrence;

// The sizes of the layers of experts; all 0 without any.
typedef struct {
    int layers;             // that have a router
    int experts, per_token; // of the whole model
    int width;              // this rank's share of a routed expert's inner width
    bool has_unrouted;      // a layer may be its shared expert alone
} Mixture;

// The sizes of a residual of several streams; all 0 for a plain one.
typedef struct {
    int count;
    int rank; // of the gate on them, if they have one
} Streams;

// The sizes of sparse attention's index; all 0 without one.
typedef struct {
    int heads, size;
    int pool, budget; // as in Selection
    bool learned;
} IndexShape;

// The sizes of the tables of n-grams; all 0 without any.
typedef struct {
    int order;        // the most tokens in an n-gram
    int heads, width; // a token reads a row of `width` values for each head
    int taps;
} Ngrams;

// Sums and gathers across the ranks, in place, ordered with the back end's other work.
typedef struct Collective {
    int rank, ranks;
    void (*sum)(const struct Collective *self, void *data, size_t count, DType type);
    // `data` is [ranks][count], of which each rank has filled its own row.
    void (*gather)(const struct Collective *self, float *data, size_t count);
} Collective;

// The sizes that a back end must be ready for. They hold for its whole life.
typedef struct {
    DType type;         // of the matrices, and of a KV cache of floats
    int max_rows;       // tokens in a step, and so spans and picks too
    int max_slots;      // live sequences
    int max_length;     // tokens in a sequence
    int block_size;     // tokens in a KV block: a power of two from 16 to 256
    int max_logit_rows; // picks in one call of head and sample
    int max_top;        // the largest Pick.top; at most `vocab` and MAX_TOP_LOGPROBS
    int hidden;         // width of the residual
    int intermediate;   // this rank's share of the widest MLP or shared expert
    int vocab;          // ids that have a logit
    int sampled_vocab;  // ids from here on are padding: in the softmax of raw logprobs, never
                        // sampled
    int vocab_shard;    // rows of the embedding and the head on each rank: a multiple of 16.
                        // Rank r has ids from r * vocab_shard; rows past `vocab` hold zeros.
    Heads heads;
    const Collective *collective; // host, borrowed; never called when it has one rank
    KvType kv_type;
    Mixture mixture;
    Recurrence recurrence;
    Latent latent;
    int widest_projected; // the most columns that a ProjectOp's matrix has
    Streams streams;
    IndexShape index;
    Ngrams ngrams;
} Limits;

// The activations that each query head needs in AttentionInputOp.queries.
static inline int query_room(const Limits *limits) {
    return limits->heads.size * (1 + limits->heads.gated + (limits->kv_type != KV_FLOATS));
}

// Activations are row-major and dense: `float` where so typed, else Backend.activation_type.

// residual[row] = table[token of row], summed across the ranks.
typedef struct {
    float *residual; // [rows][hidden]
    Matrix table;    // [vocab_shard][hidden]
} EmbedOp;

// Normalizes the residual, projects it to queries, keys and values, normalizes each query and key
// head if asked, rotates them by position, and stores the keys and values in the cache. kv.h says
// what more a quantized cache takes.
typedef struct {
    // Room for [rows][heads.query][query_room]. With no gates and a cache of floats, it gets just
    // the queries; else it is in the back end's own layout.
    void *queries;
    void *cache; // this layer's blocks, of kv_block_bytes each, in the back end's own layout
    const float *residual;
    Norm norm;
    Linear query, key, value;
    Norm query_norm, key_norm; // [heads.size]; a NULL weight skips them
    // [max_length][n], where n = heads.size - heads.unrotated: for each position the cosines, then
    // the sines, of the n/2 angles. Channel i is paired with channel i + n/2.
    const float *rope;
    const float *key_scales, *value_scales; // [heads.kv]: kv_row_scale's `calibrated`; or NULL
} AttentionInputOp;

// Causal attention of each row over its sequence's keys, which are all in the cache by now.
typedef struct {
    void *output; // [rows][heads.query][heads.size]
    const void *queries;
    const void *cache;
    float scale;
    int window; // a row sees this many keys at most, its own among them; 0 for all
    const AttentionInputOp *input; // host: what came before; needed only for a quantized cache
    Selection selection; // not with a window, or with a key bias that a quantized cache lacks
} AttentionOp;

// The bias that a quantized cache's keys lack, or NULL.
static inline const float *bias_left_out(const AttentionInputOp *op) {
    return op->key_norm.weight ? NULL : op->key.bias;
}

// output = silu(gate x) * (up x), where x is the normalized residual. The project_add that follows
// may finish this work, and need not write `output` if that is its own input.
typedef struct {
    void *output; // [rows][gate.matrix.rows]
    const float *residual;
    Norm norm;
    Linear gate, up;
    float limit; // unless 0, gate x is capped at this, and up x kept within it on both sides
} GatedInputOp;

// residual += bias + the sum over ranks of matrix input. Each rank holds some of the columns, and
// the whole bias. The model cuts the columns into leaves, and ranks get whole leaves; only the
// model's last leaf can be short. A back end that sums each leaf by itself, and joins the leaves
// associatively, gives the same bits for every rank count.
typedef struct {
    float *residual;
    const void *input; // [rows][linear.matrix.cols]
    Linear linear;
    int leaf; // columns in a leaf
} ProjectAddOp;

// logits[i] = matrix (normalized residual of pick first + i), gathered from all ranks.
typedef struct {
    float *logits; // [count][ranks * vocab_shard]
    const float *residual;
    Norm norm;
    Matrix matrix; // [vocab_shard][hidden]
    int first, count;
} HeadOp;

// Samples or scores picks first to first + count, as kernels/sampling.h lays down. A sampled token
// becomes its slot's last token, and counts in the slot's penalties.
typedef struct {
    float *logits; // as HeadOp left them; overwritten
    int first, count;
} SampleOp;

typedef struct ExpertsOp ExpertsOp;           // in experts.h
typedef struct ProjectInputOp ProjectInputOp; // in recurrence.h
typedef struct RecurOp RecurOp;
typedef struct ProjectOp ProjectOp; // in latent.h
typedef struct FoldOp FoldOp;
typedef struct LatentAttentionOp LatentAttentionOp;
typedef struct StreamsOp StreamsOp; // in streams.h
typedef struct IndexOp IndexOp;     // in index.h
typedef struct NgramsOp NgramsOp;   // in ngrams.h
typedef struct KeepOp KeepOp;       // in prediction.h
typedef struct JoinOp JoinOp;
typedef struct TapOp TapOp; // in taps.h
typedef struct CacheTapOp CacheTapOp;

typedef struct Ops Ops;

// A back end's own state begins with this.
typedef struct {
    const Ops *ops;
    size_t page_bytes;     // regions are reserved and mapped in multiples of this
    DType activation_type; // set by configure
    void *stream;          // the cudaStream_t that collectives must use; NULL on a CPU
    char description[96];  // the processor, for people
    bool is_host;          // the device's memory is the host's
    int graphs_captured;   // so far
} Backend;

struct Ops {
    void (*close)(Backend *backend);
    // Another back end on the same stream or threads, for a second model. It is configured by
    // itself and has its own workspace, slots and steps. Close it first.
    Backend *(*open_sibling)(Backend *backend, Error *err);

    // Memory. A region keeps its address while it is unmapped, so captured graphs stay valid. It is
    // mapped and unmapped whole; unmapping waits for the device, and loses the contents.
    bool (*memory_info)(Backend *backend, size_t *free_bytes, size_t *total_bytes, Error *err);
    void *(*reserve)(Backend *backend, size_t bytes, Error *err);
    bool (*map)(Backend *backend, void *region, size_t bytes, Error *err);
    bool (*unmap)(Backend *backend, void *region, size_t bytes, Error *err);
    void (*release)(Backend *backend, void *region, size_t bytes); // of an unmapped region

    // Copies, for use between steps. They are ordered with all other work, and are done with the
    // host's memory when they return.
    bool (*fill)(Backend *backend, void *data, uint8_t byte, size_t bytes, Error *err);
    bool (*upload)(Backend *backend, void *data, const void *host, size_t bytes, Error *err);
    bool (*download)(Backend *backend, void *host, const void *data, size_t bytes, Error *err);

    // Only a back end that is not the host has these.
    // Host memory that the device copies to and from at full speed.
    void *(*pin)(Backend *backend, size_t bytes, Error *err);
    void (*unpin)(Backend *backend, void *host, size_t bytes);
    // Starts a copy between the device and such memory, in either direction.
    bool (*copy_pinned)(Backend *backend, void *to, const void *from, size_t bytes, bool to_device,
                        Error *err);
    bool (*finish)(Backend *backend, Error *err); // waits for all that was started
    // Another process's allocation, by its IPC_HANDLE_BYTES. A bad handle does the device no harm,
    // and is never CODE_INTERNAL. Closing waits for the device.
    void *(*open_shared)(Backend *backend, const void *handle, size_t *bytes, Error *err);
    void (*close_shared)(Backend *backend, void *data);

    // Matrices. write_patch casts as convert_floats does, and lays out. A matrix is filled with
    // zero bytes before its first write, and rows never written are zeros. Where patches can be on
    // the device, a float32 matrix of one row is a plain vector, and they are read asynchronously.
    size_t (*matrix_bytes)(const Backend *backend, DType type, int rows, int cols);
    bool (*write_patch)(Backend *backend, const Matrix *matrix, const Patch *patch, Error *err);

    // Quantized matrices. Each is admitted once, after configure and before workspace_bytes, with
    // no addresses yet; one that the back end has no kernel for is refused. `leaf` is
    // ProjectAddOp's if it will be used there, else 0. The planes up to PLANE_ZEROS are laid out by
    // the back end, each aligned to ENTRY_ALIGNMENT, and filled with zero bytes before their first
    // write.
    bool (*admit)(Backend *backend, const Matrix *matrix, int leaf, Error *err);
    size_t (*plane_bytes)(const Backend *backend, const Matrix *matrix, Plane plane);
    // The patch is on the host, has whole rows of plane_columns, and is of their type.
    bool (*write_plane)(Backend *backend, const Matrix *matrix, Plane plane, const Patch *patch,
                        Error *err);
    // Fills all planes of the first `rows` rows from the whole tensor of floats, as encoding.h lays
    // down. Scales are those of the whole tensor's blocks, so they do not depend on the rank count.
    // A weight that is not finite is CODE_INVALID_ARGUMENT.
    bool (*quantize)(Backend *backend, const Matrix *matrix, int rows, const Patch *whole,
                     Error *err);

    // Set-up. configure is called once, and refuses sizes that the back end has no kernel for.
    // All the device memory that a back end needs for itself (slots, the batch, temporaries) is the
    // workspace, which the registry owns. attach is called whenever that was mapped anew, always
    // with the same address; it forgets all slots.
    bool (*configure)(Backend *backend, const Limits *limits, Error *err);
    size_t (*workspace_bytes)(const Backend *backend);
    size_t (*kv_block_bytes)(const Backend *backend);     // one block of one layer, keys and values
    size_t (*state_record_bytes)(const Backend *backend); // one record of one recurrent layer
    bool (*attach)(Backend *backend, void *workspace, Error *err);

    // Steps. The batch is on the host, has been validated, and stays valid until end_step.
    void (*begin_step)(Backend *backend, const Batch *batch);
    // Calls trunk(context), or replays what an earlier call did. So `trunk` must issue the same
    // operations with the same arguments every time.
    void (*forward)(Backend *backend, void (*trunk)(void *context), void *context);
    bool (*end_step)(Backend *backend, Error *err);
    // Never waits. Sets *results to those of the oldest step not yet polled, or to NULL if it is
    // still running. They are on the host, and stay valid until the next begin_step.
    bool (*poll_step)(Backend *backend, const Results **results, Error *err);

    void (*embed)(Backend *backend, const EmbedOp *op);
    void (*attention_input)(Backend *backend, const AttentionInputOp *op);
    void (*attention)(Backend *backend, const AttentionOp *op);
    void (*gated_input)(Backend *backend, const GatedInputOp *op);
    void (*project_add)(Backend *backend, const ProjectAddOp *op);
    void (*experts)(Backend *backend, const ExpertsOp *op);
    void (*project_input)(Backend *backend, const ProjectInputOp *op);
    void (*recur)(Backend *backend, const RecurOp *op);
    void (*project)(Backend *backend, const ProjectOp *op);
    void (*fold)(Backend *backend, const FoldOp *op);
    void (*latent_attention)(Backend *backend, const LatentAttentionOp *op);
    void (*streams)(Backend *backend, const StreamsOp *op);
    void (*index)(Backend *backend, const IndexOp *op);
    void (*ngrams)(Backend *backend, const NgramsOp *op);
    void (*keep)(Backend *backend, const KeepOp *op);
    void (*join)(Backend *backend, const JoinOp *op);
    void (*tap)(Backend *backend, const TapOp *op);
    void (*tap_cache)(Backend *backend, const CacheTapOp *op);
    void (*head)(Backend *backend, const HeadOp *op);
    void (*sample)(Backend *backend, const SampleOp *op);
};

// `isa` is "avx512", "avx2" or "portable", or NULL for the best that the processor has.
Backend *cpu_open(int threads, const char *isa, Error *err);

typedef struct {
    int device;
    bool eager;         // capture no graphs
    bool deterministic; // keep the order of every sum independent of the batch
} CudaOptions;

// Without a driver, a GPU or CUDA in the build, the count is 0 and `why` says which.
int cuda_device_count(Error *why);
Backend *cuda_open(const CudaOptions *options, Error *err);

#ifdef __cplusplus
}
#endif
