// Hopper's asynchronous units, as hopper.cpp plays them, and what that needs of simt.cpp.
#pragma once

#include <stdint.h>

#include <functional>
#include <vector>

#include "common/number.h"

namespace emulator {

constexpr int LANES = 32;
constexpr uint32_t SHARED_BASE = 1024; // as on a GPU, where the first KiB is reserved

// Eight sums at once, since the emulated products take much of the tests' time.
using Floats = float __attribute__((vector_size(32), aligned(4), may_alias));
#define VECTORIZED __attribute__((target_clones("avx2", "default")))

// One lane's operands of wgmma.mma_async.m64nNk16.
struct Wgmma {
    DType type;
    int n;
    bool add, transpose_b;
    float *d;
    const uint32_t *a; // or NULL, if it has a descriptor
    uint64_t a_descriptor, b_descriptor;
};

// One of cp.async's, with no source for zeros.
struct SmallCopy {
    char *to;
    const void *from;
};

void init_barrier(uint32_t barrier, int arrivals);
void arrive_expecting(uint32_t barrier, int bytes);
void arrive_after_copies(uint32_t barrier);
void wait_for_phase(uint32_t barrier, uint32_t parity);
void copy_bulk(uint32_t shared, const void *global, int bytes, uint32_t barrier);
void publish_to_async();
void begin_products();
void start_product(const Wgmma &operands);
void commit_products();
void wait_for_products(int pending);
void end_hopper_block();

// simt.cpp
size_t hopper_shared_bytes();                         // aborts on any other GPU
size_t shared_offset(uint32_t address, size_t bytes); // aborts if out of bounds
void hand_over_copies(std::vector<SmallCopy> &to);    // all of the thread's

// Once all lanes have called this, the scheduler asks one lane's condition until it is true.
void wait_as_warp(const std::function<bool()> &condition);

} // namespace emulator
