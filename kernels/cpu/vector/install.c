// Puts one instruction set's operations into the table.
#include "kernels/cpu/vector/vector.h"

void ISA_NAME(cpu_install_vector)(Ops *ops) {
    ops->attention_input = cpu_attention_input;
    ops->attention = cpu_attention;
    ops->gated_input = cpu_gated_input;
    ops->project_add = cpu_project_add;
    ops->experts = cpu_experts;
    ops->project_input = cpu_project_input;
    ops->recur = cpu_recur;
    ops->project = cpu_project;
    ops->fold = cpu_fold;
    ops->latent_attention = cpu_latent_attention;
    ops->streams = cpu_streams;
    ops->index = cpu_index;
    ops->ngrams = cpu_ngrams;
    ops->head = cpu_head;
    ops->sample = cpu_sample;
}
