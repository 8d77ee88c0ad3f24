// Packs a batch and its plan into pinned memory, to reach the device in one copy. The packet's
// pointers are already those that its parts will have on the device.
#include <assert.h>

#include "kernels/cuda/recurrence/recur.h"

enum {
    PART_ALIGNMENT = 16,
    ALIGNMENT_SLACK = 16 * PART_ALIGNMENT, // for all the parts of an admission, or of a step
    USUAL_CHANGES = 4 << 20,               // bytes of admissions and updates, at the least
    SMALL_PACKET = 64 << 10,
};

typedef struct {
    char *host, *device;
    size_t used;
} Packet;

// How many of a batch's changes have been packed.
typedef struct {
    int admissions, updates;
} Progress;

static size_t admission_bytes(size_t biases, size_t ids) {
    return sizeof(Admission) + biases * (sizeof(int32_t) + sizeof(float)) + ids * sizeof(int32_t) +
           ALIGNMENT_SLACK;
}

static size_t change_room(const Limits *limits) {
    return USUAL_CHANGES +
           admission_bytes(MAX_LOGIT_BIASES, 2 * (size_t)limits->vocab + limits->max_length);
}

size_t gpu_packet_bytes(const Limits *limits, const Tiling *tiling) {
    const size_t pieces = (size_t)tiling->max_pieces[TILE_NARROW] + tiling->max_pieces[TILE_WIDE];
    const size_t bytes = sizeof(DeviceTiling) + change_room(limits) + ALIGNMENT_SLACK +
                         limits->max_rows * (sizeof(SentRow) + sizeof(Pick)) +
                         limits->max_slots * sizeof(Ban) * MAX_BANS + pieces * sizeof(Piece) +
                         tiling->max_merges * sizeof(Merge) +
                         recurrence_plan_bytes(limits, limits->max_slots, limits->max_rows);
    return ROUND_UP(bytes, ENTRY_ALIGNMENT);
}

// The next `bytes` of the packet, on the host.
static void *take(Packet *packet, size_t bytes) {
    void *part = packet->host + packet->used;
    packet->used += ROUND_UP(bytes, PART_ALIGNMENT);
    return part;
}

static const void *device_address(const Packet *packet, const void *part) {
    return packet->device + ((const char *)part - packet->host);
}

static const void *put(Packet *packet, const void *items, int count, size_t size) {
    void *part = take(packet, count * size);
    if (count > 0)
        memcpy(part, items, count * size);
    return device_address(packet, part);
}

#define PUT(packet, items, count) put(packet, items, count, sizeof *(items))

// Packs as many of the remaining changes as there is room for, which is at least one.
static ChangeArgs pack_changes(Packet *packet, Progress *done, const Gpu *gpu, const Batch *batch) {
    ChangeArgs args = {.slots = gpu->workspace.slots};
    size_t room = change_room(&gpu->limits);
    for (int i = done->admissions; i < batch->admission_count; i++) {
        const Admission *a = &batch->admissions[i];
        const size_t bytes = admission_bytes(a->bias_count, (size_t)a->allowed_count +
                                                                a->stop_count + a->history_count);
        if (bytes > room)
            break;
        room -= bytes;
        args.admission_count++;
    }
    assert(args.admission_count > 0 || done->admissions == batch->admission_count);

    Admission *packed = take(packet, args.admission_count * sizeof *packed);
    args.admissions = device_address(packet, packed);
    for (int i = 0; i < args.admission_count; i++) {
        Admission a = batch->admissions[done->admissions++];
        a.bias_ids = PUT(packet, a.bias_ids, a.bias_count);
        a.bias_values = PUT(packet, a.bias_values, a.bias_count);
        a.allowed_ids = PUT(packet, a.allowed_ids, a.allowed_count);
        a.stop_ids = PUT(packet, a.stop_ids, a.stop_count);
        a.history = PUT(packet, a.history, a.history_count);
        packed[i] = a;
    }

    args.update_count = MIN(batch->update_count - done->updates, (int)(room / sizeof(BlockUpdate)));
    if (args.update_count > 0)
        args.updates = PUT(packet, batch->updates + done->updates, args.update_count);
    done->updates += args.update_count;
    return args;
}

static const SentRow *pack_rows(Packet *packet, const Batch *batch) {
    SentRow *rows = take(packet, batch->row_count * sizeof *rows);
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        for (int i = 0, row = span->first_row; i < span->length; i++, row++)
            rows[row] = (SentRow){batch->tokens[row], span->slot, span->first_position + i};
    return device_address(packet, rows);
}

static DeviceTiling pack_tiling(Packet *packet, const Tiling *tiling) {
    DeviceTiling packed = {
        .merges = PUT(packet, tiling->merges, tiling->merge_count),
        .merge_count = tiling->merge_count,
    };
    for (int kind = 0; kind < TILE_KINDS; kind++) {
        packed.pieces[kind] = PUT(packet, tiling->pieces[kind], tiling->piece_counts[kind]);
        packed.piece_counts[kind] = tiling->piece_counts[kind];
    }
    return packed;
}

static void send_packet(Gpu *gpu, const Packet *packet, const ChangeArgs *changes) {
    Queue *queue = &gpu->queue;
    assert(packet->used <= gpu->packet_bytes);
    // A kernel reads a small one from the host sooner than the stream could turn to a copy engine.
    const CastArgs copy = {packet->device, packet->host,
                           DTYPE_F32,      DTYPE_F32,
                           .rows = 1,      .cols = (int)(packet->used / sizeof(float))};
    if (packet->used <= SMALL_PACKET)
        launch_cast(queue, &copy);
    else
        queue_check(queue,
                    cudaMemcpyAsync(packet->device, packet->host, packet->used,
                                    cudaMemcpyHostToDevice, queue->stream),
                    "sending a batch");
    launch_changes(queue, changes);
}

void gpu_send_batch(Gpu *gpu, const Batch *batch, const Pinned *pinned) {
    Packet packet = {.host = pinned->host, .device = gpu->workspace.packet};
    DeviceTiling *tiling = take(&packet, sizeof *tiling);
    void *spans =
        take(&packet, recurrence_plan_bytes(&gpu->limits, batch->span_count, batch->row_count));
    recurrence_plan(gpu, batch, spans, device_address(&packet, spans));
    const size_t start = packet.used;

    // Megabytes of id lists in one batch are rare enough to be sent ahead, and waited for.
    Progress done = {0};
    ChangeArgs changes = pack_changes(&packet, &done, gpu, batch);
    while (done.admissions < batch->admission_count || done.updates < batch->update_count) {
        send_packet(gpu, &packet, &changes);
        queue_check(&gpu->queue, cudaStreamSynchronize(gpu->queue.stream), "sending a batch");
        packet.used = start;
        changes = pack_changes(&packet, &done, gpu, batch);
    }

    const RowsArgs rows = {
        .rows = gpu->workspace.rows,
        .sent = pack_rows(&packet, batch),
        .slots = gpu->workspace.slots,
        .count = batch->row_count,
        .padded = gpu->rows,
    };
    gpu->picks = PUT(&packet, batch->picks, batch->pick_count);
    gpu->bans = PUT(&packet, batch->bans, batch->ban_count);
    *tiling = pack_tiling(&packet, &gpu->tiling);
    send_packet(gpu, &packet, &changes);
    launch_rows(&gpu->queue, &rows);
}
