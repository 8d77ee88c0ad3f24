// What the skinny products of 16-bit and of quantized weights share: where a unit's rows are, and
// what becomes of their sums.
#pragma once

#include "kernels/cuda/device.cuh"

// Rows `low` and `high` begin the halves. Only a gate's halves are in different parts.
struct Unit {
    int low_part, high_part;
    int low, high;
};

// What finishing two outputs needs besides their sums: the residual, or the cosine and the sine.
struct Extras {
    float low, high;
};

DEVICE Unit locate(const SkinnyArgs &job, int unit) {
    if (job.kind == SKINNY_GATE)
        return {0, 1, unit * 8, unit * 8};
    if (job.kind == SKINNY_STORE || job.kind == SKINNY_ADD) // a last half may stand in for both
        return {0, 0, unit * 16, min(unit * 16 + 8, job.width - 8)};
    const int size = job.heads.heads.size, per_head = size / 16;
    const HeadPart at = head_part(job.heads.heads, unit >> (__ffs(per_head) - 1));
    const int low = at.head * size + (unit & (per_head - 1)) * 8;
    return {at.part, at.part, low, low + size / 2};
}

// A lane has output `quad` of both halves, for two rows of the input in every eight.
DEVICE int input_row(int i) {
    return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

DEVICE Extras load_extras(const SkinnyArgs &job, const Unit &at, int row, int position) {
    const int index = threadIdx.x % WARP / 4, size = job.heads.heads.size;
    if (job.kind == SKINNY_ADD) {
        const float *before = (const float *)job.output;
        return {before[row * job.width + index + at.low],
                before[row * job.width + index + at.high]};
    }
    if (job.kind != SKINNY_ROTATE)
        return {};
    const float *angles = job.heads.rope + (size_t)position * size + (at.low & (size - 1)) + index;
    return {angles[0], angles[size / 2]};
}

DEVICE Extras load_biases(const SkinnyArgs &job, const Unit &at) {
    const float *low = of_part(job.biases, at.low_part), *high = of_part(job.biases, at.high_part);
    const int index = threadIdx.x % WARP / 4;
    return {low ? low[at.low + index] : -0.0F, high ? high[at.high + index] : -0.0F};
}

// The arithmetic is that of rotate_heads and activate_rows, bit for bit.
template <DType TYPE>
DEVICE void finish(const SkinnyArgs &job, int unit, const Unit &at, int row, float low, float high,
                   Extras biases, Extras extras) {
    const int start = row * job.width + threadIdx.x % WARP / 4;
    if (job.kind == SKINNY_STORE || job.kind == SKINNY_ADD) {
        ((float *)job.output)[start + at.low] = job.kind == SKINNY_ADD ? low + extras.low : low;
        ((float *)job.output)[start + at.high] = job.kind == SKINNY_ADD ? high + extras.high : high;
        return;
    }
    // cuBLASLt would have rounded these.
    low = (job.in_order ? widen(TYPE, narrow(TYPE, low)) : low) + biases.low;
    high = (job.in_order ? widen(TYPE, narrow(TYPE, high)) : high) + biases.high;
    if (job.kind == SKINNY_GATE) {
        ((uint16_t *)job.output)[start + at.low] = narrow(TYPE, swiglu(low, high, job.limit));
        return;
    }
    const int size = job.heads.heads.size, first_channel = at.low & (size - 1);
    if (job.kind == SKINNY_HEADS) {
        uint16_t *out = (uint16_t *)job.output + (start + (unit * 16 & -size) + first_channel);
        out[0] = narrow(TYPE, low);
        out[size / 2] = narrow(TYPE, high);
        return;
    }
    const Row info = job.heads.rows[row];
    if (info.block < 0)
        return;
    const HeadPart head = {at.low_part, at.low >> (__ffs(size) - 1)};
    const int channel = first_channel + threadIdx.x % WARP / 4;
    const bool rotates = head.part < 2;
    *head_destination(job.heads, head, row, info, channel) =
        narrow(TYPE, rotates ? fmaf(low, extras.low, -high * extras.high) : low);
    *head_destination(job.heads, head, row, info, channel + size / 2) =
        narrow(TYPE, rotates ? fmaf(high, extras.low, low * extras.high) : high);
}
