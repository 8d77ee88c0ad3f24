// Rings of buffers in shared memory, which some warps fill and others read.
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx_hopper.cuh"

// The barriers of a buffer that one side fills and the other reads.
struct Buffer {
    uint64_t filled, emptied;
};

// A place in a ring of buffers, and the parity of the lap.
struct Cursor {
    int index = 0;
    uint32_t lap = 0;
};

// By one thread.
DEVICE void init_buffers(Buffer *buffers, int count, int writers, int readers) {
    for (int i = 0; i < count; i++) {
        init_barrier(shared_address(&buffers[i].filled), writers);
        init_barrier(shared_address(&buffers[i].emptied), readers);
    }
}

// Returns the cursor as it was.
DEVICE Cursor advance(Cursor &cursor, int count) {
    const Cursor before = cursor;
    if (++cursor.index == count)
        cursor = {0, cursor.lap ^ 1};
    return before;
}

DEVICE void wait_until_filled(const Buffer *ring, Cursor at) {
    wait_for_phase(shared_address(&ring[at.index].filled), at.lap);
}

DEVICE void wait_until_emptied(const Buffer *ring, Cursor at) {
    wait_for_phase(shared_address(&ring[at.index].emptied), at.lap ^ 1);
}

// One arrival, for all that the warp has done so far.
DEVICE void arrive_as_warp(const uint64_t &barrier) {
    __syncwarp();
    if (threadIdx.x % WARP == 0)
        arrive(shared_address(&barrier));
}
