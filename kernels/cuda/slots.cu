// Applies a step's changes to the slots, and works out each row's token and place in the cache.
#include "kernels/cuda/device.cuh"
#include "kernels/sampling.h"

DEVICE void admit(const Slots &slots, const Admission &admission) {
    Slot &slot = slots.slots[admission.slot];
    const bool marked = admission.allowed_count > 0 || admission.stop_count > 0 ||
                        sampling_has_penalty(&admission.sampling);
    if (threadIdx.x == 0) {
        slot.sampling = admission.sampling;
        slot.last_token = 0;
        slot.marked = marked;
        slot.restricted = admission.allowed_count > 0;
        slot.bias_count = admission.bias_count;
    }
    for (int i = threadIdx.x; i < admission.bias_count; i += FLAT_THREADS) {
        slot.bias_ids[i] = admission.bias_ids[i];
        slot.bias_values[i] = admission.bias_values[i];
    }
    if (!marked)
        return;

    uint32_t *marks = slots.marks + (size_t)admission.slot * slots.marks_width;
    for (int i = threadIdx.x; i < slots.marks_width / 4; i += FLAT_THREADS)
        ((uint4 *)marks)[i] = {0, 0, 0, 0};
    __syncthreads();
    for (int i = threadIdx.x; i < admission.allowed_count; i += FLAT_THREADS)
        atomicOr(&marks[admission.allowed_ids[i]], MARK_ALLOWED);
    for (int i = threadIdx.x; i < admission.stop_count; i += FLAT_THREADS)
        atomicOr(&marks[admission.stop_ids[i]], MARK_STOP);
    for (int i = threadIdx.x; i < admission.history_count; i += FLAT_THREADS) {
        if (i < admission.prompt_length)
            atomicOr(&marks[admission.history[i]], MARK_IN_PROMPT);
        else
            atomicAdd(&marks[admission.history[i]], 1U);
    }
}

// A block for each admission, then a thread for each update.
static __global__ void __launch_bounds__(FLAT_THREADS) change_slots(const ChangeArgs args) {
    take_turn();
    const int block = (int)blockIdx.x - args.admission_count;
    if (block < 0) {
        admit(args.slots, args.admissions[blockIdx.x]);
        return;
    }
    const int i = block * FLAT_THREADS + threadIdx.x;
    if (i < args.update_count) {
        const BlockUpdate update = args.updates[i];
        args.slots.tables[(size_t)update.slot * args.slots.table_width + update.index] =
            update.block;
    }
}

void launch_changes(Queue *queue, const ChangeArgs *args) {
    Grid grid = flat_grid(args->update_count);
    grid.blocks += args->admission_count;
    launch(queue, change_slots, grid, *args);
}

// This lets nothing start until it has waited, so the tables are final for every later kernel.
static __global__ void __launch_bounds__(FLAT_THREADS) resolve_rows(const RowsArgs args) {
    take_turn();
    const int i = (int)flat_index();
    if (i < args.count) {
        const Slots &slots = args.slots;
        const SentRow row = args.sent[i];
        const int32_t *table = slots.tables + (size_t)row.slot * slots.table_width;
        const bool sampled = row.token == TOKEN_LAST_SAMPLED;
        args.rows[i] = {sampled ? slots.slots[row.slot].last_token : row.token, row.position,
                        table[row.position >> slots.block_shift], row.slot};
    } else if (i < args.padded) {
        args.rows[i] = {-1, 0, -1};
    }
}

void launch_rows(Queue *queue, const RowsArgs *args) {
    launch(queue, resolve_rows, flat_grid(args->padded), *args);
}
