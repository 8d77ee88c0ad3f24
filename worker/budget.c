#include "worker/budget.h"

#include "common/log.h"
#include "worker/layers/kv_cache.h"

#define CPU_CACHE_BYTES (4 * GIB) // for all ranks of a host together
#define CPU_LOGIT_BYTES (32 * MIB)
#define GPU_LOGIT_BYTES GIB

bool budget_open(Budget *budget, const Device *device, Error *err) {
    *budget = (Budget){0};
    Backend *backend = device->backend;
    if (!backend->ops->memory_info(backend, &budget->free_bytes, &budget->total_bytes, err))
        return false;
    budget->free_bytes /= device->sharers;
    budget->total_bytes /= device->sharers;
    return true;
}

static DType choose_type(const Device *device, const Worker__Setup *setup,
                         const ModelConfig *config) {
    DType type;
    if (dtype_parse(&type, setup->dtype))
        return type;
    return device->is_gpu && config->type == DTYPE_F32 ? DTYPE_BF16 : config->type;
}

static Recurrence recurrence_of(const ModelConfig *config, const Shard *shard) {
    const RecurrenceConfig *whole = &config->recurrence;
    if (whole->layers == 0)
        return (Recurrence){RECURRENCE_NONE};
    return (Recurrence){config->family == FAMILY_NEMOTRON_H  ? RECURRENCE_MAMBA2
                        : config->family == FAMILY_GLM5_NEXT ? RECURRENCE_KIMI
                                                             : RECURRENCE_DELTA,
                        shard->groups.count,
                        whole->heads / whole->groups,
                        whole->key_size,
                        whole->value_size,
                        whole->taps,
                        whole->sigmoid_gate,
                        whole->least_log_decay};
}

Limits budget_limits(const Budget *budget, const Device *device, const Worker__Setup *setup,
                     const ModelConfig *config, const Shard *shard) {
    const bool large = device->is_gpu && budget->total_bytes >= 70 * GIB;
    const int usual_rows = large            ? 8192
                           : device->is_gpu ? 2048
                                            : 512,
              usual_slots = large ? 1024 : 256;
    // Each running sequence needs a row in every step.
    const int rows =
        setup->max_rows ? (int)setup->max_rows : MAX(usual_rows, (int)setup->max_slots);
    const int slots = MIN(setup->max_slots ? (int)setup->max_slots : usual_slots, rows);

    const Collective *collective = &device->channel->collective;
    const size_t logit_row_bytes = sizeof(float) * collective->ranks * shard->vocab_shard;
    const int logit_rows =
        (int)((device->is_gpu ? GPU_LOGIT_BYTES : CPU_LOGIT_BYTES) / logit_row_bytes);
    return (Limits){
        .type = choose_type(device, setup, config),
        .max_rows = rows,
        .max_slots = slots,
        .max_length = (int)setup->max_length,
        .block_size = (int)setup->block_size,
        .max_logit_rows = MIN(MIN(logit_rows, rows), MAX(slots, 256)),
        .max_top = (int)setup->max_top,
        .hidden = config->hidden,
        .intermediate = MAX(shard->intermediate.count, shard->shared.own.count),
        .vocab = config->vocab,
        .sampled_vocab = MIN((int)setup->sampled_vocab, config->vocab),
        .vocab_shard = shard->vocab_shard,
        .heads = shard->heads,
        .collective = collective,
        // Taps look at a cache of floats, and latents have no other.
        .kv_type =
            kv_cache_choose(setup->kv_cache_dtype, &config->quantization,
                            !setup->observes && !*setup->fake_kv && config->latent.size == 0),
        .mixture = {config->mixture.layers, config->mixture.experts, config->mixture.per_token,
                    shard->routed.own.count, .has_unrouted = config->family == FAMILY_NEMOTRON_H},
        .recurrence = recurrence_of(config, shard),
        .streams = {config->streams.count, config->streams.rank},
        .index = {config->index.heads, config->index.size, config->index.pool, config->index.budget,
                  config->index.learned},
        .ngrams = {config->ngrams.order, config->ngrams.heads, config->ngrams.width,
                   config->ngrams.taps},
        .latent = {config->latent.size, config->latent.value_size},
        .widest_projected = MAX(config->latent.query_rank, config->recurrence.key_size),
    };
}

static void add_demand(Demand *demand, const Registry *registry) {
    demand->weights +=
        registry_bytes(registry, CLASS_WEIGHT) + registry_bytes(registry, CLASS_SCALE);
    demand->work +=
        registry_bytes(registry, CLASS_DERIVED) + registry_bytes(registry, CLASS_SCRATCH);
    demand->block += registry_block_bytes(registry);
    demand->record += registry_record_bytes(registry);
}

Demand budget_demand(const Registry *target, const Registry *draft) {
    Demand demand = {0};
    add_demand(&demand, target);
    if (draft)
        add_demand(&demand, draft);
    return demand;
}

bool budget_plan_cache(Budget *budget, const Device *device, const Worker__Setup *setup,
                       const Limits *limits, Demand demand, Error *err) {
    const size_t weights = demand.weights;
    const size_t block = demand.block + demand.record; // the least that can run
    // Beside the registry there are kernels, graphs and libraries' buffers, which load at first
    // use.
    const size_t margin = device->is_gpu ? MIN(GIB, budget->total_bytes / 16) : 128 * MIB;
    const size_t rest = demand.work + margin;
    if (weights + rest + block > budget->free_bytes)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED,
                    "the model is too large for %s: this rank needs %s for weights and %s to work "
                    "in, but has %s free; "
                    "use more devices (-tp), or lower --max-model-len and --max-num-batched-tokens",
                    device->name, byte_size(weights).text, byte_size(rest + block).text,
                    byte_size(budget->free_bytes).text);
    budget->spare_bytes = budget->free_bytes - weights - rest;

    if (setup->cache_bytes) {
        budget->cache_bytes = setup->cache_bytes;
    } else if (device->is_gpu) {
        const size_t allowed = (size_t)(setup->memory_fraction * (double)budget->total_bytes);
        if (weights + rest + block > allowed)
            return FAIL(err, CODE_RESOURCE_EXHAUSTED,
                        "--gpu-memory-utilization %g allows %s on %s, but this rank needs %s for "
                        "weights and %s to work in",
                        setup->memory_fraction, byte_size(allowed).text, device->name,
                        byte_size(weights).text, byte_size(rest + block).text);
        budget->cache_bytes = MIN(allowed - weights - rest, budget->spare_bytes);
    } else {
        // The host's memory is not ours alone. Within half of it, one whole context should fit.
        const size_t context =
            demand.record + demand.block * CEIL_DIV(limits->max_length, limits->block_size);
        budget->cache_bytes = MAX(
            MIN(MAX(CPU_CACHE_BYTES / device->sharers, context), budget->spare_bytes / 2), block);
    }
    return true;
}
