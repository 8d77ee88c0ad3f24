#include "worker/collective/agreement.h"

#include "common/checkpoint/model_files.h"

// Rank 0's object, which the caller owns.
static json_t *broadcast(const World *world, const json_t *own) {
    char *text = world->rank == 0 ? json_dumps(own, JSON_COMPACT) : NULL;
    int bytes = text ? (int)strlen(text) : 0;
    MPI_Bcast(&bytes, 1, MPI_INT, 0, MPI_COMM_WORLD);
    text = text ? text : xcalloc(bytes + 1, 1);
    MPI_Bcast(text, bytes, MPI_CHAR, 0, MPI_COMM_WORLD);
    json_t *first = json_loads(text, JSON_ALLOW_NUL, NULL);
    free(text);
    return first;
}

// A field of `a` that `b` lacks or has another value for, other than a note of who saved it.
static const char *find_difference(json_t *a, const json_t *b) {
    const char *key;
    json_t *value;
    json_object_foreach (a, key, value) {
        const bool is_note = *key == '_' || strcmp(key, "transformers_version") == 0;
        if (!is_note && !json_equal(value, json_object_get(b, key)))
            return key;
    }
    return NULL;
}

bool agreement_check_config(const World *world, const char *dir, const ModelConfig *config,
                            Error *err) {
    if (world->local_ranks == world->ranks)
        return true;
    json_t *own = model_file_read(dir, "config.json", err);
    if (!own)
        return false;
    if (config->quantization.declaration) // which may be from a file beside it
        json_object_set(own, "quantization_config", config->quantization.declaration);
    json_t *first = broadcast(world, own);
    const char *field = find_difference(own, first) ?: find_difference(first, own);
    if (field) {
        error_set(err, CODE_FAILED_PRECONDITION,
                  "%.80s is not as in rank 0's copy; the hosts have different checkpoints", field);
        model_file_blame(dir, "config.json", err);
    }
    json_decref(first);
    json_decref(own);
    return !field;
}
