// The attention of folded queries over the cache of latents.
#pragma once

#include "kernels/cpu/latents.h"
#include "kernels/cpu/vector/vector.h"

#define latent_attend ISA_NAME(latent_attend)

// A head's place in Workspace.folded_queries, for a row that counts from the block's first.
static inline float *folded_query(const Cpu *cpu, size_t row, int head) {
    return cpu->work.folded_queries +
           (row * cpu->limits.heads.query + head) * latent_row(&cpu->limits);
}

static inline char *cached_latent(const Cpu *cpu, void *cache, int slot, int position) {
    const Limits *limits = &cpu->limits;
    const size_t block = cpu_table(cpu, slot)[position / limits->block_size];
    return (char *)cache + (block * limits->block_size + position % limits->block_size) *
                               latent_row(limits) * dtype_size(limits->type);
}

// Replaces each folded query of a block of rows by its weighted mean of the latents.
void latent_attend(const Cpu *cpu, const LatentAttentionOp *op, int first, int count);
