// Prefill: a block takes some columns of one head through all the chunks of a span. The matrix
// stays in registers.
//
// Chunks come in stages of up to four, and the next stage is on its way meanwhile. Each warp first
// makes the mix of one chunk, which needs no matrix. Then each takes its own columns through all.
#include "kernels/cuda/recurrence/chunk.cuh"

namespace {

constexpr int MAX_THREADS = MAX_VALUE_SIZE / 16 * WARP;
constexpr int MAX_STAGE_CHUNKS = 4;
constexpr size_t MAX_SHARED = 113 << 10; // two blocks fit a multiprocessor of Hopper's

// Shared memory has a mix for each chunk of a stage, and then two stages of tokens.
struct Job : RecurArgs {
    int parts, columns; // of a head, and of each
    int stage_chunks;
};

} // namespace

// From the span's token number `first` on, in whole chunks. A warp has its scheduler to itself, so
// nothing hides its arithmetic: the stages within a span get by with little.
template <RecurrenceKind KIND, int KEYS>
DEVICE void copy_stage(const Job &job, const char *stage, const Slice &slice, const Span &span,
                       int first) {
    const int row_bytes = SLICE_ROW_BYTES(KIND, KEYS, job.columns), step = job.columns / 4;
    const int rows =
        min(job.stage_chunks * CHUNK_TOKENS, ROUND_UP(span.length - first, CHUNK_TOKENS));
    int row = threadIdx.x / 8;
    uint32_t to = shared_address(stage) + row * row_bytes;
    if (first >= 0 && first + rows <= span.length) {
        const uint16_t *token = token_at(job, span.first_row + first + row);
#pragma unroll 1
        for (; row < rows; row += step, to += step * row_bytes, token += step * job.layout.width)
            copy_slice<KEYS>(to, token, slice, true, true);
    }
#pragma unroll 1
    for (; row < rows; row += step, to += step * row_bytes)
        copy_token<KEYS>(to, job, slice, span, first + row);
    commit_copies();
}

// Where a lane writes its next four values of y. Neighbours trade pairs, so that four lanes write a
// token's 32 bytes at once.
struct Writer {
    uint16_t *to;
    int offset, step; // among the span's tokens; and the places of eight rows
};

DEVICE Writer first_writer(const Job &job, const Span &span, int first, int head, int column) {
    const int width = job.shape.groups * job.shape.heads * job.shape.value_size;
    const int offset = first + square_row(0), own = threadIdx.x % 2 * 8 + threadIdx.x % 4 / 2 * 4;
    return {output_at(job, span.first_row, head) + (offset * width + column + own), offset,
            8 * width};
}

DEVICE void write_chunk(Writer &writer, const Span &span, const Operand &y) {
    const bool odd = threadIdx.x % 2;
    uint32_t others[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        others[i] = __shfl_xor_sync(ALL_LANES, odd ? y.at[i] : y.at[2 + i], 1);
#pragma unroll
    for (int i = 0; i < 2; i++, writer.to += writer.step, writer.offset += 8) {
        const uint2 four = {odd ? others[i] : y.at[i], odd ? y.at[2 + i] : others[i]};
        if ((unsigned)writer.offset < (unsigned)span.length)
            *(uint2 *)writer.to = four;
    }
}

template <RecurrenceKind KIND, int KEYS>
DEVICE void scan_part(const Job &job, const Span &span, int head, int first_column) {
    const int warp = uniform(threadIdx.x / WARP), column = first_column + warp * 16;
    const int row_bytes = SLICE_ROW_BYTES(KIND, KEYS, job.columns),
              chunk_bytes = CHUNK_TOKENS * row_bytes;
    const int stage_tokens = job.stage_chunks * CHUNK_TOKENS;
    const int pending = span.first_position % CHUNK_TOKENS;
    Mix *mixes = (Mix *)shared_memory();
    char *stages = (char *)(mixes + job.stage_chunks);
    const Slice slice = find_slice(job, head, first_column, job.columns, FADES(KIND, KEYS));
    copy_stage<KIND, KEYS>(job, stages, slice, span, -pending);

    const float skip = KIND == RECURRENCE_MAMBA2 ? job.op.skips[head] : 0;
    State<KEYS> state = {};
    if (span.state_from != STATE_EMPTY)
        load_state(state, state_at<KEYS>(job, span.state_from, head, column));
    Writer writer = first_writer(job, span, -pending, head, column);

    // The record gets the matrix from the start of the chunk in which the drafts begin.
    const int kept = (pending + span.length - span.drafts) / CHUNK_TOKENS * CHUNK_TOKENS - pending;
    const auto keep_if_at = [&](int token) {
        if (token == kept && (kept > 0 || span.state_from != span.state_to))
            store_state(state_at<KEYS>(job, span.state_to, head, column), state);
    };

    for (int first = -pending, turn = 0; first < span.length; first += stage_tokens, turn ^= 1) {
        char *stage = stages + turn * job.stage_chunks * chunk_bytes;
        wait_for_copies<0>();
        __syncthreads();
        if (first + stage_tokens < span.length)
            copy_stage<KIND, KEYS>(job, stages + (turn ^ 1) * job.stage_chunks * chunk_bytes, slice,
                                   span, first + stage_tokens);
        const int tokens = min(stage_tokens, span.length - first), whole = tokens / CHUNK_TOKENS;
        for (int c = warp; c * CHUNK_TOKENS < tokens; c += job.columns / 16)
            make_mix<KIND, KEYS>(mixes[c], stage + c * chunk_bytes, row_bytes, skip);
        __syncthreads();

        Rows rows = {shared_address(stage), row_bytes};
#pragma unroll 1
        for (int c = 0; c < whole; c++, rows.start += chunk_bytes) {
            keep_if_at(first + c * CHUNK_TOKENS);
            write_chunk(writer, span, run_chunk<KIND, true>(state, mixes[c], rows, warp * 16));
        }
        if (tokens % CHUNK_TOKENS != 0)
            write_chunk(writer, span, run_chunk<KIND, false>(state, mixes[whole], rows, warp * 16));
    }
    keep_if_at(span.length - (pending + span.length) % CHUNK_TOKENS);
    __syncthreads();
}

template <RecurrenceKind KIND, int KEYS>
static __global__ void __launch_bounds__(MAX_THREADS, 1) scan_heads(const Job job) {
    take_turn();
    const SpanCounts counts = *job.counts;
    const int parts = job.shape.groups * job.shape.heads * job.parts;
    for (int index = blockIdx.x; index < counts.longer * parts; index += gridDim.x) {
        const Span span = all_spans(job)[counts.lone + index / parts];
        const int part = index % parts;
        scan_part<KIND, KEYS>(job, span, part / job.parts, part % job.parts * job.columns);
    }
}

void launch_scan(Queue *queue, const RecurArgs *args, int spans) {
    const Recurrence &shape = args->shape;
    // More than four warps would wait for one multiprocessor's tensor cores and shared memory.
    const int parts = shape.value_size > 64 && shape.value_size % 32 == 0 ? 2 : 1;
    const int columns = shape.value_size / parts;
    const size_t chunk_bytes =
        sizeof(Mix) + 2 * CHUNK_TOKENS * SLICE_ROW_BYTES(shape.kind, shape.key_size, columns);
    const int fit = (int)(MIN(MAX_SHARED, queue->shared_limit) / chunk_bytes);
    const int stage_chunks = MIN(MAX_STAGE_CHUNKS, fit);
    const Grid grid = {striding_blocks(queue, spans * shape.groups * shape.heads * parts),
                       columns / 16 * WARP, stage_chunks * chunk_bytes};
    launch(queue, KERNEL_FOR(scan_heads, shape), grid, Job{*args, parts, columns, stage_chunks});
}
