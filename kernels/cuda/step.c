// A step from its batch to its results. All of it is queued on one stream, and the host never
// waits: it learns from an event that the results have reached pinned memory. The sampler
// writes them there itself, since a copy would make the stream wait for another engine.
#include <assert.h>

#include "kernels/cuda/experts/mixture.h"

size_t gpu_results_bytes(int picks, size_t tops) {
    return (3 * (size_t)picks + 2 * tops) * sizeof(int32_t);
}

// Those of the step last begun, which lie end to end after its packet.
static Results current_results(const Gpu *gpu) {
    const Flight *flight = &gpu->flights[(gpu->begun - 1) % STEPS_IN_FLIGHT];
    const int32_t *words = (const int32_t *)(flight->pinned.host + gpu->packet_bytes);
    const size_t picks = gpu->pick_count;
    return (Results){
        .tokens = words,
        .logprobs = (const float *)(words + picks),
        .ranks = (const uint32_t *)(words + 2 * picks),
        .top_ids = words + 3 * picks,
        .top_logprobs = (const float *)(words + 3 * picks + gpu->top_count),
        .experts = (const uint16_t *)(words + 3 * picks + 2 * (size_t)gpu->top_count),
    };
}

void gpu_begin_step(Backend *backend, const Batch *batch) {
    Gpu *gpu = gpu_enter(backend);
    if (queue_failed(&gpu->queue))
        return;
    assert(gpu->begun - gpu->polled < STEPS_IN_FLIGHT);
    const Flight *flight = &gpu->flights[gpu->begun++ % STEPS_IN_FLIGHT];
    gpu->rows = tiling_padded_rows(batch->row_count, gpu->limits.max_rows);
    gpu->last_position = 0;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        gpu->last_position = MAX(gpu->last_position, span->first_position + span->length - 1);
    gpu->pick_count = batch->pick_count;
    gpu->top_count = batch->top_count;
    gpu->max_depth = batch->max_depth;
    gpu->picks_at_depth = batch->max_depth > 0 ? batch->span_count : batch->pick_count;
    gpu->report_bytes =
        mixture_report_bytes(&gpu->limits, batch->reports_experts ? batch->row_count : 0);
    tiling_plan(&gpu->tiling, batch);
    gpu_send_batch(gpu, batch, &flight->pinned);
}

static void capture(Gpu *gpu, Graph *graph, void (*trunk)(void *context), void *context) {
    Queue *queue = &gpu->queue;
    // NCCL's own threads go on calling CUDA meanwhile.
    if (!queue_check(queue, cudaStreamBeginCapture(queue->stream, cudaStreamCaptureModeThreadLocal),
                     "capturing a graph"))
        return;
    gpu->capturing = true;
    trunk(context);
    gpu->capturing = false;
    cudaGraph_t captured = NULL;
    if (queue_check(queue, cudaStreamEndCapture(queue->stream, &captured), "capturing a graph"))
        queue_check(queue, cudaGraphInstantiateWithFlags(&graph->executable, captured, 0),
                    "instantiating a graph");
    if (captured)
        cudaGraphDestroy(captured);
    gpu->base.graphs_captured++;
}

// A bit for each kind of work that has kernels of its own.
static int mix_of_step(const Gpu *gpu) {
    const Tiling *tiling = &gpu->tiling;
    return (tiling->piece_counts[TILE_NARROW] > 0) | (tiling->piece_counts[TILE_WIDE] > 0) << 1 |
           (tiling->merge_count > 0) << 2 | (gpu->spans.longer > 0) << 3;
}

void gpu_forward(Backend *backend, void (*trunk)(void *context), void *context) {
    Gpu *gpu = (Gpu *)backend;
    Queue *queue = &gpu->queue;
    if (queue_failed(queue))
        return;
    if (gpu->options.eager || gpu->rows > MAX_GRAPH_ROWS) {
        trunk(context);
        return;
    }
    Graph *graph = &gpu->graphs[gpu->rows][mix_of_step(gpu)];
    if (!graph->seen) {
        graph->seen = true;
        trunk(context);
        return;
    }
    if (!graph->executable)
        capture(gpu, graph, trunk, context);
    if (!queue_failed(queue))
        queue_check(queue, cudaGraphLaunch(graph->executable, queue->stream), "launching a graph");
}

void gpu_drop_graphs(Gpu *gpu) {
    for (int rows = 0; rows <= MAX_GRAPH_ROWS; rows++) {
        for (int i = 0; i < GRAPH_MIXES; i++) {
            Graph *graph = &gpu->graphs[rows][i];
            if (graph->executable)
                cudaGraphExecDestroy(graph->executable);
            *graph = (Graph){0};
        }
    }
}

void gpu_sample(Backend *backend, const SampleOp *op) {
    Gpu *gpu = (Gpu *)backend;
    const Limits *limits = &gpu->limits;
    const Results results = current_results(gpu);
    SampleArgs args = {
        .logits = op->logits,
        .picks = gpu->picks + op->first,
        .bans = gpu->bans,
        .rows = gpu->workspace.rows,
        .slots = gpu->workspace.slots,
        .count = op->count,
        .stride = limits->collective->ranks * limits->vocab_shard,
        .vocab = limits->vocab,
        .sampled_vocab = limits->sampled_vocab,
        .tokens = (int32_t *)results.tokens + op->first,
        .logprobs = (float *)results.logprobs + op->first,
        .ranks = (uint32_t *)results.ranks + op->first,
        .top_ids = (int32_t *)results.top_ids,
        .top_logprobs = (float *)results.top_logprobs,
        .at_once = MIN(op->count, gpu->picks_at_depth),
    };
    for (; args.depth <= gpu->max_depth; args.depth++)
        launch_sample(&gpu->queue, &args);
}

static bool report_fault(const Queue *queue, Error *err) {
    if (queue_failed(queue))
        *err = queue->fault;
    return !queue_failed(queue);
}

bool gpu_end_step(Backend *backend, Error *err) {
    Gpu *gpu = (Gpu *)backend;
    Queue *queue = &gpu->queue;
    if (!report_fault(queue, err))
        return false;
    Flight *flight = &gpu->flights[gpu->ended++ % STEPS_IN_FLIGHT];
    flight->results = current_results(gpu);
    if (gpu->report_bytes > 0) // a graph could not write to each step's own place
        queue_check(queue,
                    cudaMemcpyAsync((void *)flight->results.experts, gpu->workspace.chosen,
                                    gpu->report_bytes, cudaMemcpyDeviceToHost, queue->stream),
                    "reporting the chosen experts");
    queue_check(queue, cudaEventRecord(flight->pinned.done, queue->stream), "ending a step");
    return report_fault(queue, err);
}

bool gpu_poll_step(Backend *backend, const Results **results, Error *err) {
    Gpu *gpu = gpu_enter(backend);
    *results = NULL;
    if (gpu->polled < gpu->ended) {
        const Flight *flight = &gpu->flights[gpu->polled % STEPS_IN_FLIGHT];
        const cudaError_t status = cudaEventQuery(flight->pinned.done);
        if (status != cudaErrorNotReady && queue_check(&gpu->queue, status, "running a step")) {
            *results = &flight->results;
            gpu->polled++;
        }
    }
    return report_fault(&gpu->queue, err);
}
