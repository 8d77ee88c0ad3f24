#include "worker/layers/rope.h"

#include <math.h>

// The channel, as a real number, that turns `turns` times over the original context.
static double channel_turning(const RopeConfig *rope, int head_size, double turns) {
    return head_size * log(rope->original_length / (2 * M_PI * turns)) / (2 * log(rope->theta));
}

// How much of a channel's frequency is divided by the stretch factor, from 0 to 1.
static double stretched_share(const RopeConfig *rope, int head_size, int channel,
                              double frequency) {
    double share = rope->kind == ROPE_LINEAR;
    if (rope->kind == ROPE_LLAMA3) {
        const double turns = rope->original_length * frequency / (2 * M_PI);
        share = (rope->fast_turns - turns) / (rope->fast_turns - rope->slow_turns);
    } else if (rope->kind == ROPE_YARN) {
        double low = channel_turning(rope, head_size, rope->fast_turns);
        double high = channel_turning(rope, head_size, rope->slow_turns);
        low = fmax(rope->truncate ? floor(low) : low, 0);
        high = fmin(rope->truncate ? ceil(high) : high, head_size - 1);
        share = (channel - low) / (high == low ? 0.001 : high - low);
    }
    return fmin(fmax(share, 0), 1);
}

// Frequencies and angles are rounded to float32, as they were when the models were trained.
static bool rebuild(const Entry *entry, Backend *backend, Error *err) {
    enum { CHUNK = 8192 }; // positions built at a time
    const Trunk *trunk = entry->context;
    const RopeConfig *rope = &trunk->config->rope;
    const int size = trunk->config->head_size - trunk->config->unrotated, half = size / 2;
    const int length = size > 0 ? trunk->limits->max_length : 0;

    float *frequencies = NEW_ARRAY(float, half);
    for (int i = 0; i < half; i++) {
        const double plain = 1 / powf((float)rope->theta, (float)(2 * i) / (float)size);
        const double share = stretched_share(rope, size, i, plain);
        const double divisor = rope->kind == ROPE_DIVIDED ? rope->divisors[i] : 1;
        frequencies[i] = (float)((plain * (1 - share) + plain / rope->factor * share) / divisor);
    }

    float *table = NEW_ARRAY(float, (size_t)CHUNK *size);
    bool ok = true;
    for (int first = 0; ok && first < length; first += CHUNK) {
        const int count = MIN(CHUNK, length - first);
#pragma omp parallel for
        for (int row = 0; row < count; row++) {
            for (int i = 0; i < half; i++) {
                const float angle = (float)(first + row) * frequencies[i];
                table[row * size + i] = cosf(angle) * (float)rope->amplitude;
                table[row * size + half + i] = sinf(angle) * (float)rope->amplitude;
            }
        }
        ok = backend->ops->upload(backend, (float *)entry->data + (size_t)first * size, table,
                                  sizeof(float) * count * size, err);
    }
    free(table);
    free(frequencies);
    return ok;
}

const Entry *rope_declare(const Trunk *trunk) {
    const int size = trunk->config->head_size - trunk->config->unrotated;
    const size_t bytes = sizeof(float) * trunk->limits->max_length * size;
    Entry *entry = registry_add(trunk->registry, CLASS_DERIVED, bytes, "rope");
    entry->rebuild = rebuild;
    entry->context = trunk;
    return entry;
}
