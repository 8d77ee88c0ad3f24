#include "worker/layers/shard.h"

static Range share(int total, int rank, int ranks) {
    const int each = total / ranks, extra = total % ranks;
    return (Range){rank * each + MIN(rank, extra), each + (rank < extra)};
}

// 128 columns, which is also the usual block of quantized weights; fewer only where that would give
// fewer leaves than there can be ranks.
static int mlp_leaf(const ModelConfig *config) {
    int leaf = 128;
    while (leaf > 1 && CEIL_DIV(config->intermediate, leaf) < config->heads)
        leaf /= 2;
    return leaf;
}

static Cut cut(int width, int leaf, int rank, int ranks) {
    const Range leaves = share(CEIL_DIV(width, leaf), rank, ranks);
    const int first = MIN(leaves.first * leaf, width);
    return (Cut){{first, MIN(leaves.count * leaf, width - first)}, leaf};
}

// Experts are narrow, so smaller leaves share them out more evenly.
static Cut cut_expert(int width, int rank, int ranks) {
    return cut(width, width >= 2048 ? 128 : width >= 256 ? 64 : 32, rank, ranks);
}

bool shard_plan(Shard *shard, const ModelConfig *config, int rank, int ranks, bool deals_experts,
                Error *err) {
    const int leaf = mlp_leaf(config), leaves = CEIL_DIV(config->intermediate, leaf);
    if (ranks > config->heads || (leaves > 0 && ranks > leaves))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "%d ranks are too many: the model has %d query heads and an MLP of %d", ranks,
                    config->heads, config->intermediate);

    const int group = config->heads / config->kv_heads;
    const Range query = share(config->heads, rank, ranks);
    const int first_kv = query.first / group, last_kv = (query.first + query.count - 1) / group;

    const MixtureConfig *mixture = &config->mixture;
    const int vocab_shard = ROUND_UP(CEIL_DIV(config->vocab, ranks), 16);
    const int first_id = MIN(rank * vocab_shard, config->vocab);

    *shard = (Shard){
        .heads = {query.count, last_kv - first_kv + 1, group, query.first % group,
                  config->head_size, config->unrotated, config->gated_attention},
        .query_heads = query,
        .kv_heads = {first_kv, last_kv - first_kv + 1},
        .intermediate = cut(config->intermediate, leaf, rank, ranks).own,
        .mlp_leaf = leaf,
        .vocab = {first_id, MIN(vocab_shard, config->vocab - first_id)},
        .vocab_shard = vocab_shard,
        .experts =
            deals_experts ? share(mixture->experts, rank, ranks) : (Range){0, mixture->experts},
        .routed = deals_experts ? cut_expert(mixture->width, 0, 1)
                                : cut_expert(mixture->width, rank, ranks),
        .shared = cut_expert(mixture->shared_width, rank, ranks),
        .groups = share(config->recurrence.groups, rank, ranks),
    };
    return true;
}
