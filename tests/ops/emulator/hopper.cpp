// Mbarriers, bulk copies and wgmma, from the PTX ISA's sections "mbarrier", "cp.async.bulk",
// "Async Proxy", and "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".
//
// All of it happens as late as it may. A copy's target is NaN until a warp waits at its barrier. A
// product's sums are NaN until it is waited for, and only then does it read its operands. It reads
// them through the async proxy, which sees ordinary writes only after a fence.
#include <map>
#include <vector>

#include "tests/ops/emulator/simt.h"

namespace emulator {

namespace {

constexpr int MAX_WARPS = 32, MAX_N = 128;

struct BulkCopy {
    size_t to;
    const void *from;
    int bytes;
};

struct Mbarrier {
    int arrivals, pending;
    int bytes = 0; // expected, and not yet come
    uint32_t phase = 0;
    std::vector<BulkCopy> copies;
    std::vector<SmallCopy> small_copies;
    int late_arrivals = 0; // that follow those
};

struct Started {
    Wgmma operands;
    int group;
};

struct Lane {
    std::vector<Started> products;
    std::map<float *, std::vector<float>> sums; // by the registers that they return to
    int groups = 0;                             // committed
    bool fenced = false;                        // since its last wait
};

struct Units {
    std::map<uint32_t, Mbarrier> barriers;
    std::vector<char> proxy; // shared memory as the async proxy sees it
    Lane warps[MAX_WARPS][LANES];
};

thread_local Units units;

Lane &own_lane() {
    return units.warps[threadIdx.x / LANES][threadIdx.x % LANES];
}

char *proxy() {
    units.proxy.resize(hopper_shared_bytes(), (char)0xff);
    return units.proxy.data();
}

Mbarrier &mbarrier_at(uint32_t address) {
    const auto found = units.barriers.find(address);
    REQUIRE(found != units.barriers.end(), "there is no barrier at %u", address);
    return found->second;
}

void end_phase_if_complete(Mbarrier &barrier) {
    if (barrier.pending == 0 && barrier.bytes == 0) {
        REQUIRE(barrier.copies.empty(), "a phase ended ahead of its copies");
        barrier.pending = barrier.arrivals;
        barrier.phase++;
    }
}

void land_copies(Mbarrier &barrier) {
    for (const BulkCopy &copy : barrier.copies) {
        memcpy(shared_memory + copy.to, copy.from, copy.bytes);
        memcpy(proxy() + copy.to, copy.from, copy.bytes);
        barrier.bytes -= copy.bytes;
    }
    for (const SmallCopy &copy : barrier.small_copies) {
        if (copy.from)
            memcpy(copy.to, copy.from, 16);
        else
            memset(copy.to, 0, 16);
    }
    barrier.pending -= barrier.late_arrivals;
    barrier.late_arrivals = 0;
    barrier.small_copies.clear();
    barrier.copies.clear();
    end_phase_if_complete(barrier);
}

// Reads out[k][i] for 16 k and `count` i, from `first` on along M or N. In bytes, the canonical
// layouts of the 128-byte swizzle are
//
//   K-major   ((8, m), (8, 2)) : ((128, SBO), (2, 16))
//   MN-major  ((8, 8, m), (8, 2)) : ((2, 16, LBO), (128, SBO))
//
// and the swizzle then folds bits 7 to 9 of the address onto bits 4 to 6.
void read_matrix(float (*out)[MAX_N], uint64_t descriptor, bool mn_major, int first, int count,
                 const float *floats) {
    REQUIRE((descriptor & ~0x3fff3fff3fffULL) == 1ULL << 62, "only the 128-byte swizzle is known");
    const auto field = [descriptor](int bit) {
        return (uint32_t)(descriptor >> bit & 0x3fff) << 4;
    };
    const uint32_t start = field(0), leading = field(16), stride = field(32);
    REQUIRE(start % 1024 <= (mn_major ? 0 : 96), "the matrix would need a base offset");
    const char *memory = proxy();
    const auto vector = [memory](uint32_t address) {
        return (const uint16_t *)(memory + shared_offset(address ^ (address >> 7 & 7) << 4, 16));
    };
    for (int run = 0; run < 2 * count; run++) { // of eight values along the major dimension
        const int k = mn_major ? run % 16 : run % 2 * 8, i = mn_major ? run / 16 * 8 : run / 2;
        const int mn = first + i;
        const uint16_t *values =
            vector(mn_major ? start + mn % 64 * 2 + mn / 64 * leading + k % 8 * 128 + k / 8 * stride
                            : start + mn % 8 * 128 + mn / 8 * stride + k * 2);
        for (int j = 0; j < 8 && mn_major; j++)
            out[k][i + j] = floats[values[j]];
        for (int j = 0; j < 8 && !mn_major; j++)
            out[k + j][i] = floats[values[j]];
    }
}

// A warp's 16 rows of one product. Its registers are laid out as in mma.m16n8k16, once for every
// eight columns.
VECTORIZED void multiply(Lane *lanes, int warp, size_t index) {
    const Wgmma &op = lanes->products[index].operands;
    const float *floats = as_floats(op.type);
    float a[16][MAX_N], b[16][MAX_N], product[16][MAX_N];
    read_matrix(b, op.b_descriptor, op.transpose_b, 0, op.n, floats);
    if (!op.a)
        read_matrix(a, op.a_descriptor, false, warp % 4 * 16, 16, floats);
    for (int lane = 0; lane < LANES; lane++) {
        const Wgmma &own = lanes[lane].products[index].operands;
        REQUIRE(own.a_descriptor == op.a_descriptor && own.b_descriptor == op.b_descriptor,
                "the lanes of a warp have different descriptors");
        for (int i = 0; i < 8 && op.a; i++)
            a[lane % 4 * 2 + i % 2 + i / 4 * 8][lane / 4 + i / 2 % 2 * 8] =
                floats[own.a[i / 2] >> i % 2 * 16 & 0xffff];
    }
    for (int col = 0; col < op.n; col += 8) {
        for (int row = 0; row < 16; row++) {
            Floats sums = {};
#pragma GCC unroll 16
            for (int k = 0; k < 16; k++)
                sums += a[k][row] * *(const Floats *)&b[k][col];
            *(Floats *)&product[row][col] = sums;
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        float *sums = lanes[lane].sums[lanes[lane].products[index].operands.d].data();
        if (!op.add)
            std::fill_n(sums, op.n / 2, 0);
        for (int col = lane % 4 * 2; col < op.n; col += 8, sums += 4)
            for (int i = 0; i < 4; i++)
                sums[i] += product[lane / 4 + i / 2 * 8][col + i % 2];
    }
}

// Drops a lane's first `done` products, and gives back the registers that no later one has.
void retire(Lane &lane, size_t done) {
    lane.products.erase(lane.products.begin(), lane.products.begin() + (ptrdiff_t)done);
    for (auto at = lane.sums.begin(); at != lane.sums.end();) {
        float *registers = at->first;
        const auto uses = [registers](const Started &s) { return s.operands.d == registers; };
        if (std::any_of(lane.products.begin(), lane.products.end(), uses)) {
            ++at;
            continue;
        }
        std::copy(at->second.begin(), at->second.end(), registers);
        at = lane.sums.erase(at);
    }
    lane.fenced = false;
}

} // namespace

void init_barrier(uint32_t barrier, int arrivals) {
    REQUIRE(shared_offset(barrier, 8) % 8 == 0, "a bad barrier");
    units.barriers[barrier] = {arrivals, arrivals};
}

void arrive_expecting(uint32_t address, int bytes) {
    Mbarrier &barrier = mbarrier_at(address);
    REQUIRE(barrier.pending > 0 && bytes >= 0 && bytes < 1 << 20, "one arrival too many");
    barrier.bytes += bytes;
    barrier.pending--;
    end_phase_if_complete(barrier);
}

void arrive_after_copies(uint32_t address) {
    Mbarrier &barrier = mbarrier_at(address);
    REQUIRE(barrier.pending > barrier.late_arrivals, "one arrival too many");
    hand_over_copies(barrier.small_copies);
    barrier.late_arrivals++;
}

void wait_for_phase(uint32_t address, uint32_t parity) {
    Mbarrier &barrier = mbarrier_at(address);
    wait_as_warp([&barrier, parity] {
        if (barrier.phase % 2 == parity && (!barrier.copies.empty() || barrier.late_arrivals > 0))
            land_copies(barrier);
        return barrier.phase % 2 != parity;
    });
}

void copy_bulk(uint32_t shared, const void *global, int bytes, uint32_t barrier) {
    REQUIRE(shared % 16 == 0 && (uintptr_t)global % 16 == 0 && bytes % 16 == 0 && bytes > 0,
            "a bulk copy is not aligned");
    const size_t to = shared_offset(shared, bytes);
    memset(shared_memory + to, 0xff, bytes);
    memset(proxy() + to, 0xff, bytes);
    mbarrier_at(barrier).copies.push_back({to, global, bytes});
}

// This shows all of the block's writes, where a GPU promises only those of the fencing threads.
void publish_to_async() {
    wait_as_warp([] { return memcpy(proxy(), shared_memory, hopper_shared_bytes()) != nullptr; });
}

void begin_products() {
    own_lane().fenced = true;
}

void start_product(const Wgmma &operands) {
    Lane &lane = own_lane();
    REQUIRE(lane.fenced, "a product began without a fence");
    float *const d = operands.d, *const end = d + operands.n / 2;
    if (lane.sums.try_emplace(d, d, end).second)
        std::fill(d, end, NAN);
    lane.products.push_back({operands, lane.groups});
}

void commit_products() {
    own_lane().groups++;
}

void wait_for_products(int pending) {
    const int warp = (int)threadIdx.x / LANES;
    wait_as_warp([warp, pending] {
        Lane *lanes = units.warps[warp];
        size_t done = 0;
        while (done < lanes->products.size() &&
               lanes->products[done].group < lanes->groups - pending)
            multiply(lanes, warp, done++);
        for (int lane = 0; lane < LANES; lane++)
            retire(lanes[lane], done);
        return true;
    });
}

void end_hopper_block() {
    if (units.proxy.empty() && units.barriers.empty())
        return;
    for (const auto &[address, barrier] : units.barriers)
        REQUIRE(barrier.copies.empty() && barrier.late_arrivals == 0,
                "a block ended with copies under way");
    for (const auto &lanes : units.warps)
        REQUIRE(lanes->products.empty(), "a block ended with products under way");
    units.barriers.clear();
    units.proxy.clear();
}

} // namespace emulator
