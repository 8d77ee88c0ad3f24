#include "daemon/api/setup.h"

void setup_describe(Worker__Setup *setup, const ServeOptions *options, const ServedModel *model) {
    worker__setup__init(setup);
    setup->model_dir = (char *)hub_folder(model->files);
    setup->config_overrides = (char *)options->config_overrides;
    setup->quantization = (char *)options->quantization;
    setup->quantization_config = (char *)options->quantization_config;
    setup->device = (char *)options->device;
    setup->dtype = (char *)options->dtype;
    setup->kv_cache_dtype = (char *)options->kv_cache_dtype;
    setup->ngram_table = (char *)options->ngram_table;
    setup->fake_weights = (char *)options->fake_weights;
    setup->fake_activations = (char *)options->fake_activations;
    setup->fake_kv = (char *)options->fake_kv;
    setup->observes = options->observes;
    setup->expert_parallel = options->expert_parallel;
    setup->dummy_weights = options->dummy_weights;
    setup->seed = options->seed;
    setup->threads = options->threads;
    setup->max_length = model->max_length;
    setup->max_rows = options->max_rows;
    setup->max_slots = options->max_slots;
    setup->block_size = options->block_size;
    setup->max_top = model->max_logprobs;
    setup->sampled_vocab = model->sampled_vocab;
    setup->memory_fraction = options->memory_fraction;
    setup->cache_bytes = options->cache_bytes;
    setup->eager = options->eager;
    setup->deterministic = options->deterministic;

    const SpeculationOptions *speculation = &options->speculation;
    setup->draft_method = (char *)speculation->method;
    setup->max_drafts = speculation->sizes.drafts;
    setup->max_draft_spans = speculation_sizes(speculation, true).max_batch;
    if (model->draft_files)
        setup->draft_dir = (char *)hub_folder(model->draft_files);
    setup->draft_quantization = (char *)speculation->quantization;
}
