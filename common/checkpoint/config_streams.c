// Reads the sizes of residual streams, of sparse attention's index, and of tables of n-grams.
#include "common/checkpoint/config_parts.h"

enum { MOST_STREAMS = 4, MOST_POOLED = 16, MOST_INDEX_HEADS = 64, MOST_INDEX_SIZE = 256 };

void config_read_gated_streams(ModelConfig *config, Fields *file) {
    config->streams.count = fields_int(file, "hc_count", 4, 2, MOST_STREAMS);
    config->streams.rank = fields_int(file, "hc_lowrank", 320, 1, MAX_WIDTH);
}

void config_read_balanced_streams(ModelConfig *config, Fields *file) {
    config->streams.count = fields_int(file, "hc_mult", 4, 1, MOST_STREAMS);
    config->streams.rounds = fields_int(file, "hc_sinkhorn_iters", 20, 1, 1000);
    config->streams.floor = (float)fields_number(file, "hc_eps", 1e-6, 0, 1);
}

static void read_pools(IndexConfig *index, Fields *file, const char *pool, int usual_pool,
                       const char *tokens, int usual_tokens) {
    index->pool = fields_int(file, pool, usual_pool, 1, MOST_POOLED);
    if (!file->ok)
        return;
    index->budget = fields_int(file, tokens, usual_tokens, index->pool, MAX_WIDTH) / index->pool;
    if (MOST_POOLED % index->pool != 0)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "%s must be 1, 2, 4, 8 or 16, not %d", pool,
                    index->pool);
}

void config_read_mean_index(ModelConfig *config, Fields *file) {
    IndexConfig *index = &config->index;
    index->heads = fields_int(file, "indexer_n_heads", REQUIRED, 1, MOST_INDEX_HEADS);
    index->size = fields_int(file, "indexer_head_dim", REQUIRED, 2, MOST_INDEX_SIZE);
    fields_int(file, "indexer_kv_heads", 1, 1, 1);
    read_pools(index, file, "indexer_compress_ratio", REQUIRED, "indexer_budget", REQUIRED);
    if (config->head_size - config->unrotated > index->size)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "indexer_head_dim (%d) is less than the %d channels that rotate", index->size,
                    config->head_size - config->unrotated);
}

void config_read_learned_index(ModelConfig *config, Fields *file) {
    IndexConfig *index = &config->index;
    index->learned = true;
    index->heads = fields_int(file, "index_n_heads", 32, 1, MOST_INDEX_HEADS);
    index->size = fields_int(file, "index_head_dim", 128, 2, MOST_INDEX_SIZE);
    read_pools(index, file, "index_kpool", 16, "index_topk", 2048);
    if (index->heads * index->size % 16 != 0)
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED,
                    "index_n_heads times index_head_dim must be a multiple of 16");
    if (!fields_bool(file, "index_kpool_always_select_tail", true))
        FIELDS_FAIL(file, CODE_UNIMPLEMENTED, "index_kpool_always_select_tail must be true");
}

// The list counts from 1.
static void read_ngram_layers(ModelConfig *config, Fields *file) {
    const json_t *list = fields_get(file, "ple_layer_ids");
    if (list && !json_is_array(list))
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT, "ple_layer_ids must be a list");
    for (size_t i = 0; i < json_array_size(list) && file->ok; i++) {
        const json_int_t id = json_integer_value(json_array_get(list, i));
        if (id < 1 || id > config->layers || config->kinds[id - 1].mixer != MIXER_RECURRENT) {
            FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                        "ple_layer_ids[%zu] must be a layer of linear attention, counted from 1",
                        i);
            return;
        }
        config->ngrams.layers += !config->kinds[id - 1].has_ngrams;
        config->kinds[id - 1].has_ngrams = true;
    }
}

void config_read_ngrams(ModelConfig *config, Fields *file) {
    NgramConfig *ngrams = &config->ngrams;
    read_ngram_layers(config, file);
    if (ngrams->layers == 0 || !file->ok)
        return;
    ngrams->order = fields_int(file, "ngram_size", 3, 2, 4);
    ngrams->heads = (ngrams->order - 1) * fields_int(file, "heads_per_ngram", 8, 1, 16);
    ngrams->taps = fields_int(file, "ple_conv_kernel_size", 4, 1, 4);
    ngrams->head_rows = fields_int(file, "ngram_vocab_size_base", 20000000, 2, 40000000);
    ngrams->row_multiple = fields_int(file, "make_ngram_vocab_size_divisible_by", 128, 1, 1 << 16);
    ngrams->parts = fields_int(file, "split_ngram_parts", 512, 1, 4096);
    ngrams->seed = fields_int(file, "seed", 1234, 0, INT_MAX);
    const int width = fields_int(file, "ple_embed_dim", config->hidden, 1, MAX_WIDTH);
    if (!file->ok)
        return;
    ngrams->width = width / ngrams->heads;
    if (width % ngrams->heads != 0)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT,
                    "ple_embed_dim (%d) is not a multiple of the %d heads of n-grams", width,
                    ngrams->heads);

    const json_t *ids = fields_get(file, "eos_token_id");
    const json_t *eos = json_is_array(ids) ? json_array_get(ids, 0) : ids;
    const json_int_t id = json_is_integer(eos) ? json_integer_value(eos) : -1;
    if (id < 0 || id >= config->vocab)
        FIELDS_FAIL(file, CODE_INVALID_ARGUMENT, "ple_layer_ids needs an eos_token_id");
    ngrams->eos = file->ok ? (int)id : 0;
}

const char *config_streams_difference(const ModelConfig *a, const ModelConfig *b) {
    if (a->streams.rounds != b->streams.rounds || a->streams.floor != b->streams.floor)
        return "hc_sinkhorn_iters or hc_eps";
    if (a->index.pool != b->index.pool || a->index.budget != b->index.budget ||
        a->index.heads != b->index.heads)
        return "settings of sparse attention";
    for (int i = 0; i < MIN(a->layers, b->layers); i++)
        if (a->kinds[i].shares_index != b->kinds[i].shares_index)
            return "indexer_types";
    if (a->recurrence.sigmoid_gate != b->recurrence.sigmoid_gate)
        return "output_gate_type";
    return a->ngrams.eos != b->ngrams.eos ? "eos_token_id" : NULL;
}
