// The operations that are compiled once for each instruction set, under a name for each.
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector/simd.h"

#define cpu_attention_input ISA_NAME(cpu_attention_input)
#define cpu_attention ISA_NAME(cpu_attention)
#define cpu_gated_input ISA_NAME(cpu_gated_input)
#define cpu_project_add ISA_NAME(cpu_project_add)
#define cpu_experts ISA_NAME(cpu_experts)
#define cpu_project_input ISA_NAME(cpu_project_input)
#define cpu_recur ISA_NAME(cpu_recur)
#define cpu_project ISA_NAME(cpu_project)
#define cpu_fold ISA_NAME(cpu_fold)
#define cpu_latent_attention ISA_NAME(cpu_latent_attention)
#define cpu_streams ISA_NAME(cpu_streams)
#define cpu_index ISA_NAME(cpu_index)
#define cpu_ngrams ISA_NAME(cpu_ngrams)
#define cpu_head ISA_NAME(cpu_head)
#define cpu_sample ISA_NAME(cpu_sample)

void cpu_attention_input(Backend *backend, const AttentionInputOp *op);
void cpu_attention(Backend *backend, const AttentionOp *op);
void cpu_gated_input(Backend *backend, const GatedInputOp *op);
void cpu_project_add(Backend *backend, const ProjectAddOp *op);
void cpu_experts(Backend *backend, const ExpertsOp *op);
void cpu_project_input(Backend *backend, const ProjectInputOp *op);
void cpu_recur(Backend *backend, const RecurOp *op);
void cpu_project(Backend *backend, const ProjectOp *op);
void cpu_fold(Backend *backend, const FoldOp *op);
void cpu_latent_attention(Backend *backend, const LatentAttentionOp *op);
void cpu_streams(Backend *backend, const StreamsOp *op);
void cpu_index(Backend *backend, const IndexOp *op);
void cpu_ngrams(Backend *backend, const NgramsOp *op);
void cpu_head(Backend *backend, const HeadOp *op);
void cpu_sample(Backend *backend, const SampleOp *op);
