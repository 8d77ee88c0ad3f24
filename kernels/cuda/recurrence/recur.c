// Ops.recur as launches: the sizes that have kernels, the layout of a record, and a step's plan.
#include "kernels/cuda/recurrence/recur.h"

#include <stdlib.h>

enum { USUAL_PROMPTS = 4 }; // in one step of a graph; more of them take turns

bool recurrence_check(const Gpu *gpu, const Recurrence *shape, Error *err) {
    const int keys = shape->key_size, values = shape->value_size;
    if (shape->kind == RECURRENCE_NONE)
        return true;
    if (shape->taps < 2 || shape->taps > MAX_TAPS)
        return FAIL(err, CODE_UNIMPLEMENTED, "a convolution must have 2 to %d taps, not %d",
                    MAX_TAPS, shape->taps);
    if (shape->kind == RECURRENCE_MAMBA2 && keys != 64 && keys != 128 && keys != 256)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA runs Mamba2 with state sizes 64, 128 and 256, not %d", keys);
    if (shape->kind != RECURRENCE_MAMBA2 && keys != 64 && keys != 128)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA runs the delta net with key sizes 64 and 128, not %d", keys);
    if (shape->kind == RECURRENCE_KIMI &&
        (shape->least_log_decay == 0 || shape->least_log_decay < LEAST_LOG_DECAY))
        return FAIL(
            err, CODE_UNIMPLEMENTED,
            "CUDA needs Kimi delta attention's log decay to have a lower bound of %g or more",
            LEAST_LOG_DECAY);
    if (values < 16 || values > MAX_VALUE_SIZE || values % 16 != 0)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA needs a recurrent head's size to be a multiple of 16 up to %d, not %d",
                    MAX_VALUE_SIZE, values);
    if (NORM_HEADS(*shape) * HEAD_LANES(*shape) > MAX_NORM_LANES)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "CUDA runs Mamba2 with up to %d heads of size %d in a group, not %d",
                    MAX_NORM_LANES / HEAD_LANES(*shape), values, shape->heads);
    if (update_shared_bytes(shape) > gpu->queue.shared_limit)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "this GPU has too little shared memory for a recurrent state of %d x %d", keys,
                    values);
    return true;
}

static StateLayout layout_of(const Recurrence *shape) {
    const int keys = shape->groups * shape->key_size, heads = shape->groups * shape->heads;
    StateLayout layout = {.signals = {[SIGNAL_KEY] = 0, [SIGNAL_VALUE] = keys}};
    layout.paces = keys + heads * shape->value_size;
    const int pace = FADES(shape->kind, shape->key_size) + (int)(sizeof(Pace) / sizeof(uint16_t));
    // Whole lines of the cache, as the signals are.
    layout.pending_width = ROUND_UP(layout.paces + heads * pace, 64);
    layout.signals[SIGNAL_QUERY] = layout.pending_width;
    layout.width = layout.pending_width + keys;
    layout.pending_offset = sizeof(float) * heads * shape->key_size * shape->value_size;
    layout.history_offset =
        layout.pending_offset + sizeof(uint16_t) * PENDING_TOKENS * layout.pending_width;
    layout.record_bytes = ROUND_UP(
        layout.history_offset + sizeof(uint16_t) * MAX_TAPS * layout.width, ENTRY_ALIGNMENT);
    return layout;
}

size_t gpu_state_record_bytes(const Backend *backend) {
    return layout_of(&((const Gpu *)backend)->limits.recurrence).record_bytes;
}

size_t recurrence_scratch_bytes(const Limits *limits) {
    return sizeof(uint16_t) * limits->max_rows * layout_of(&limits->recurrence).width;
}

size_t recurrence_plan_bytes(const Limits *limits, int spans, int rows) {
    if (limits->recurrence.groups == 0)
        return 0;
    return sizeof(SpanCounts) + spans * sizeof(Span) +
           (spans + rows / RUN_TOKENS) * sizeof(SpanRun);
}

static int longer_first(const void *a, const void *b) {
    return ((const Span *)b)->length - ((const Span *)a)->length;
}

void recurrence_plan(Gpu *gpu, const Batch *batch, void *host, const void *device) {
    if (gpu->limits.recurrence.groups == 0)
        return;
    SpanCounts counts = {0};
    Span *spans = (Span *)((SpanCounts *)host + 1);
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        spans[span->length == 1 ? counts.lone++ : batch->span_count - ++counts.longer] = *span;
    qsort(spans + counts.lone, counts.longer, sizeof *spans, longer_first);
    SpanRun *runs = (SpanRun *)(spans + batch->span_count);
    for (int i = counts.lone; i < batch->span_count; i++)
        for (int offset = 0; offset < spans[i].length; offset += RUN_TOKENS)
            runs[counts.runs++] = (SpanRun){i, offset};
    *(SpanCounts *)host = gpu->spans = counts;
    gpu->device_spans = device;
}

// A graph must serve any batch with its rows that has, or lacks, longer spans.
static SpanCounts counts_to_launch(const Gpu *gpu) {
    if (!gpu->capturing)
        return gpu->spans;
    const int lone = MIN(gpu->rows, gpu->limits.max_slots);
    const int longer = gpu->spans.longer > 0 ? MIN(lone, USUAL_PROMPTS) : 0;
    return (SpanCounts){lone, longer, longer + gpu->rows / RUN_TOKENS};
}

// The kernels read the wide signals 16 bytes at a time.
static bool is_aligned(const Recurrence *shape, const RecurOp *op) {
    const Signal last = shape->kind == RECURRENCE_KIMI ? SIGNAL_STEP : SIGNAL_GATE;
    int all = op->width;
    for (Signal signal = 0; signal <= last; signal++)
        all |= op->signals[signal].first | op->signals[signal].stride;
    return all % 8 == 0;
}

void gpu_recur(Backend *backend, const RecurOp *op) {
    Gpu *gpu = (Gpu *)backend;
    Queue *queue = &gpu->queue;
    const Recurrence *shape = &gpu->limits.recurrence;
    if (shape->groups == 0 || queue_failed(queue))
        return;
    if (!is_aligned(shape, op)) {
        error_set(&queue->fault, CODE_UNIMPLEMENTED,
                  "CUDA needs a recurrent layer's signals to start at multiples of 8 columns");
        return;
    }
    const RecurArgs args = {
        .type = gpu->limits.type,
        .shape = *shape,
        .layout = layout_of(shape),
        .op = *op,
        .counts = gpu->device_spans,
        .tokens = gpu->workspace.scratch,
        .rows = gpu->rows,
    };
    const SpanCounts counts = counts_to_launch(gpu);
    if (launch_update(queue, &args, counts.lone, counts.longer == 0))
        return;
    if (counts.longer > 0) {
        launch_convolve(queue, &args, counts.runs);
        launch_scan(queue, &args, counts.longer);
        launch_keep(queue, &args, counts.longer);
    }
    launch_finish(queue, &args);
}
