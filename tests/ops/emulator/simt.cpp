// Runs a grid, cluster after cluster. Each thread is a fiber, which runs until it needs its warp.
// One warp runs until it has to wait for another, in an order that changes from cluster to cluster,
// so a missing barrier shows as a wrong result. Shared memory starts as NaN, and is NaN again from
// the start of an asynchronous copy until the wait for it.
//
// The layouts of ldmatrix and mma are those of the PTX ISA, under "Warp-level matrix load
// instruction: ldmatrix" and "Matrix Fragments for mma.m16n8k16 with floating point type".
#include "tests/ops/emulator/simt.h"

#include <malloc.h>
#include <stdlib.h>

#include <memory>
#include <vector>

__thread emulator::Index threadIdx, blockIdx, gridDim;

// Saves the callee-saved registers and the stack pointer, and resumes another stack.
extern "C" void emulator_switch(void **save, void *resume);
asm(".pushsection .text\n"
    "emulator_switch:\n"
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi)\n"
    "  mov %rsi, %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  ret\n"
    ".popsection");

namespace emulator {

__thread char *shared_memory;

namespace {

constexpr int MAX_THREADS = 4096, BARRIERS = 16;
constexpr size_t STACK_BYTES = (64 << 10) + 192; // not a power of two, for the cache's sake

// What a lane stops for. A warp may have to wait at the first four.
enum class Stop {
    END,
    MEET,
    CLUSTER,
    UNTIL,
    PASS,
    WARP,
    SHUFFLE,
    BALLOT,
    LOAD,
    LOAD_TRANSPOSED,
    MMA_BF16,
    MMA_F16,
};

struct Copy {
    char *to;
    const void *from; // NULL for zeros
    int group;
};

struct Fiber {
    void *stack;
    Stop stop;
    uint64_t value; // the operands and results of whatever it stopped for
    uint32_t words[2];
    const uint32_t *in;
    void *out;
    const std::function<bool()> *condition;
    int groups; // committed
    std::vector<Copy> copies;
};

struct Barrier {
    int arrived = 0, needed = 0; // threads
    int round = 0;
};

struct Warp {
    Stop stop = Stop::WARP;
    const Barrier *barrier = nullptr; // that it waits at, until this round is over
    int round = 0;
};

struct Block {
    std::unique_ptr<char, void (*)(void *)> shared{
        nullptr, free}; // of exactly its size, for AddressSanitizer
    Barrier barriers[BARRIERS];
    bool ended = false; // in part
};

struct Machine {
    Fiber fibers[MAX_THREADS];
    std::unique_ptr<char[]> stacks{new char[MAX_THREADS * STACK_BYTES]};
    int started = 0; // fibers; they are used again by every cluster
    void *scheduler;
    const std::function<void()> *thread;
    Grid grid;
    std::vector<Block> blocks;
    Barrier cluster_barrier;
    Fiber *running; // the first of the block's
    bool waited, is_hopper, backwards = false;
};

__thread Machine *machine;

Fiber &self() {
    return machine->running[threadIdx.x];
}

// Hands over to the warp's next lane, or after the last one to the scheduler.
void pause(Stop stop) {
    Fiber &fiber = self();
    fiber.stop = stop;
    threadIdx.x += machine->backwards ? -1 : 1;
    const bool last = threadIdx.x % LANES == (machine->backwards ? LANES - 1 : 0);
    emulator_switch(&fiber.stack, last ? machine->scheduler : self().stack);
}

void fiber_main() {
    for (;;) {
        self().groups = 0;
        (*machine->thread)();
        REQUIRE(self().copies.empty(), "a thread ended with copies under way");
        pause(Stop::END);
    }
}

void start_fibers(int count) {
    for (int &i = machine->started; i < count; i++) {
        void **top = (void **)&machine->stacks[(i + 1) * STACK_BYTES];
        top[-1] = nullptr;
        top[-2] = (void *)fiber_main;
        machine->fibers[i].stack = top - 8;
    }
}

char *shared_vector(uint32_t address) {
    REQUIRE(address % 16 == 0, "shared address %u is not aligned", address);
    return shared_memory + shared_offset(address, 16);
}

// Lane 8 m + r has the address of row r of matrix m. Of each matrix, lane 4 r + c receives columns
// 2 c and 2 c + 1 of row r.
void finish_load(Fiber *lanes, bool transposed) {
    for (int m = 0; m < 4; m++) {
        uint16_t matrix[8][8];
        for (int r = 0; r < 8; r++)
            memcpy(matrix[r], shared_vector(lanes[8 * m + r].words[0]), 16);
        for (int lane = 0; lane < LANES; lane++) {
            const int r = lane / 4, c = lane % 4 * 2;
            const uint32_t low = transposed ? matrix[c][r] : matrix[r][c];
            const uint32_t high = transposed ? matrix[c + 1][r] : matrix[r][c + 1];
            ((uint32_t *)lanes[lane].out)[m] = low | high << 16;
        }
    }
}

VECTORIZED void finish_mma(Fiber *lanes, DType type) {
    const float *floats = as_floats(type);
    const auto element = [floats](const uint32_t *registers, int i) {
        return floats[registers[i / 2] >> i % 2 * 16 & 0xffff];
    };
    float a[16][16], b[16][8], product[16][8];
    for (int lane = 0; lane < LANES; lane++) {
        const int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < 8; i++) {
            const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(lanes[lane].in, i);
        }
        for (int i = 0; i < 4; i++)
            b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(lanes[lane].words, i);
    }
    for (int row = 0; row < 16; row++) {
        Floats sums = {};
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++)
            sums += a[row][k] * *(const Floats *)b[k];
        *(Floats *)product[row] = sums;
    }
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 4; i++)
            ((float *)lanes[lane].out)[i] +=
                product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
}

void finish_exchange(Fiber *lanes, Stop stop) {
    uint64_t values[LANES], votes = 0;
    for (int lane = 0; lane < LANES; lane++) {
        values[lane] = lanes[lane].value;
        votes |= values[lane] << lane;
    }
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane].value = stop == Stop::BALLOT ? votes : values[lanes[lane].words[0]];
}

void arrive_at(Barrier &barrier, Warp &warp, int needed) {
    REQUIRE(barrier.arrived == 0 || barrier.needed == needed, "warps disagree on a barrier's size");
    if (warp.stop != Stop::PASS) {
        warp.barrier = &barrier;
        warp.round = barrier.round;
    }
    barrier.needed = needed;
    barrier.arrived += LANES;
    if (barrier.arrived == needed)
        barrier = {0, 0, barrier.round + 1};
}

bool must_wait(const Warp &warp, const Fiber *lanes) {
    if (warp.stop == Stop::UNTIL)
        return !(*lanes->condition)();
    if (warp.stop == Stop::MEET || warp.stop == Stop::CLUSTER)
        return warp.barrier->round == warp.round;
    return warp.stop == Stop::END;
}

// Runs a warp of the current block until it has to wait, and tells whether it got any further.
bool run_warp(Block &block, Warp &warp, int first_thread) {
    Fiber *lanes = machine->running + first_thread;
    bool moved = false;
    for (; !must_wait(warp, lanes); moved = true) {
        threadIdx.x = first_thread + (machine->backwards ? LANES - 1 : 0);
        emulator_switch(&machine->scheduler, self().stack);
        const Stop stop = warp.stop = lanes[0].stop;
        for (int lane = 1; lane < LANES; lane++)
            REQUIRE(lanes[lane].stop == stop, "the lanes of warp %d wait for different things",
                    first_thread / LANES);
        if (stop == Stop::END)
            block.ended = true;
        else if (stop == Stop::MEET || stop == Stop::PASS)
            arrive_at(block.barriers[lanes->words[0]], warp, (int)lanes->words[1]);
        else if (stop == Stop::CLUSTER)
            arrive_at(machine->cluster_barrier, warp,
                      machine->grid.cluster * machine->grid.threads);
        else if (stop == Stop::SHUFFLE || stop == Stop::BALLOT)
            finish_exchange(lanes, stop);
        else if (stop == Stop::LOAD || stop == Stop::LOAD_TRANSPOSED)
            finish_load(lanes, stop == Stop::LOAD_TRANSPOSED);
        else if (stop == Stop::MMA_BF16 || stop == Stop::MMA_F16)
            finish_mma(lanes, stop == Stop::MMA_BF16 ? DTYPE_BF16 : DTYPE_F16);
    }
    return moved;
}

void run_cluster(int first_block) {
    const Grid &grid = machine->grid;
    for (Block &block : machine->blocks) {
        memset(block.shared.get(), 0xff, grid.shared_bytes);
        block.ended = false;
    }
    machine->backwards = !machine->backwards;
    std::vector<Warp> warps(grid.cluster * grid.threads / LANES);
    for (bool moved = true; moved;) {
        moved = false;
        for (size_t turn = 0; turn < warps.size(); turn++) {
            const int i = (int)(machine->backwards ? warps.size() - 1 - turn : turn);
            const int rank = i * LANES / grid.threads;
            blockIdx.x = first_block + rank;
            shared_memory = machine->blocks[rank].shared.get();
            machine->running = machine->fibers + (size_t)rank * grid.threads;
            moved |= run_warp(machine->blocks[rank], warps[i], i * LANES % grid.threads);
        }
    }
    for (size_t i = 0; i < warps.size(); i++)
        REQUIRE(warps[i].stop == Stop::END, "warp %zu waits for ever", i);
    for (const Block &block : machine->blocks)
        for (const Barrier &barrier : block.barriers)
            REQUIRE(barrier.arrived == 0, "a block ended with threads counted at a barrier");
    end_hopper_block();
}

void stop_at_barrier(Stop stop, int number, int threads) {
    REQUIRE(number >= 0 && number < BARRIERS && threads % LANES == 0, "a bad barrier");
    self().words[0] = number;
    self().words[1] = threads;
    pause(stop);
}

} // namespace

const float *as_floats(DType type) {
    static const std::vector<float> tables = [] {
        std::vector<float> values(2 << 16);
        for (size_t i = 0; i < values.size(); i++)
            values[i] = widen(i >> 16 ? DTYPE_F16 : DTYPE_BF16, (uint16_t)i);
        return values;
    }();
    return &tables[type == DTYPE_F16 ? 1 << 16 : 0];
}

bool run_grid(const Grid &grid, bool is_hopper, const std::function<void()> &thread) {
    static thread_local const auto own = std::make_unique<Machine>();
    machine = own.get();
    REQUIRE(grid.cluster * grid.threads <= MAX_THREADS, "the cluster is too large to emulate");
    start_fibers(grid.cluster * grid.threads);
    machine->thread = &thread;
    machine->grid = grid;
    machine->is_hopper = is_hopper;
    machine->waited = false;
    machine->blocks = std::vector<Block>(grid.cluster);
    for (Block &block : machine->blocks)
        block.shared.reset((char *)memalign(SHARED_BASE, grid.shared_bytes));
    gridDim.x = grid.blocks;
    for (int first = grid.blocks - grid.cluster; first >= 0; first -= grid.cluster)
        run_cluster(first);
    return machine->waited;
}

size_t hopper_shared_bytes() {
    REQUIRE(machine->is_hopper && machine->grid.cluster == 1, "this needs Hopper, and no cluster");
    return machine->grid.shared_bytes;
}

size_t shared_offset(uint32_t address, size_t bytes) {
    REQUIRE(address >= SHARED_BASE && address - SHARED_BASE + bytes <= machine->grid.shared_bytes,
            "shared address %u is out of bounds", address);
    return address - SHARED_BASE;
}

void wait_as_warp(const std::function<bool()> &condition) {
    self().condition = &condition;
    pause(Stop::UNTIL);
}

void meet_at(int number, int threads) {
    stop_at_barrier(Stop::MEET, number, threads);
}

void pass_by(int number, int threads) {
    stop_at_barrier(Stop::PASS, number, threads);
}

void sync_block() {
    meet_at(0, machine->grid.threads);
}

int cluster_blocks() {
    return machine->grid.cluster;
}

void sync_cluster() {
    REQUIRE(machine->grid.cluster > 1, "there is no cluster");
    pause(Stop::CLUSTER);
}

void *in_block(const void *shared, int rank) {
    REQUIRE(machine->grid.cluster > 1 && rank < machine->grid.cluster, "there is no such block");
    const Block &block = machine->blocks[rank];
    REQUIRE(!block.ended || block.shared.get() == shared_memory, "block %d may have ended", rank);
    return block.shared.get() + shared_offset(shared_address(shared), 1);
}

void sync_warp() {
    pause(Stop::WARP);
}

uint64_t shuffle(uint64_t value, int from_lane) {
    REQUIRE(from_lane >= 0 && from_lane < LANES, "there is no lane %d", from_lane);
    self().value = value;
    self().words[0] = from_lane;
    pause(Stop::SHUFFLE);
    return self().value;
}

uint32_t ballot(bool vote) {
    self().value = vote;
    pause(Stop::BALLOT);
    return (uint32_t)self().value;
}

void load_matrices(uint32_t *out, uint32_t shared, bool transposed) {
    self().out = out;
    self().words[0] = shared;
    pause(transposed ? Stop::LOAD_TRANSPOSED : Stop::LOAD);
}

void mma(DType type, float *c, const uint32_t *a, uint32_t b0, uint32_t b1) {
    Fiber &fiber = self();
    fiber.out = c;
    fiber.in = a;
    fiber.words[0] = b0;
    fiber.words[1] = b1;
    pause(type == DTYPE_BF16 ? Stop::MMA_BF16 : Stop::MMA_F16);
}

void copy_async(uint32_t shared, const void *global, bool wanted) {
    REQUIRE((uintptr_t)global % 16 == 0, "the source %p of a copy is not aligned", global);
    char *to = shared_vector(shared);
    memset(to, 0xff, 16);
    self().copies.push_back({to, wanted ? global : nullptr, self().groups});
}

void hand_over_copies(std::vector<SmallCopy> &to) {
    for (const Copy &copy : self().copies)
        to.push_back({copy.to, copy.from});
    self().copies.clear();
}

void commit_copies() {
    self().groups++;
}

void wait_for_copies(int pending) {
    std::vector<Copy> &copies = self().copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group < self().groups - pending; ++copy) {
        if (copy->from)
            memcpy(copy->to, copy->from, 16);
        else
            memset(copy->to, 0, 16);
    }
    copies.erase(copies.begin(), copy);
}

void wait_for_inputs() {
    machine->waited = true;
}

uint32_t shared_address(const void *pointer) {
    return (uint32_t)((const char *)pointer - shared_memory) + SHARED_BASE;
}

} // namespace emulator
