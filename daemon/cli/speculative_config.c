#include "daemon/cli/speculative_config.h"

#include "common/log.h"
#include "common/number.h"
#include "daemon/cli/flags.h"

enum { USUAL_DRAFTS = 4, USUAL_SHORTEST_MATCH = 2, USUAL_LONGEST_MATCH = 5, MAX_MATCH = 256 };

// These say how vLLM runs its drafts, and cannot change a result here.
static const char *const passed_over[] = {"draft_tensor_parallel_size",
                                          "max_model_len",
                                          "enforce_eager",
                                          "disable_padded_drafter_batch",
                                          "disable_logprobs",
                                          "draft_sample_method",
                                          "rejection_sample_method",
                                          "attention_backend",
                                          "moe_backend",
                                          "code_revision",
                                          "use_local_argmax_reduction",
                                          "index_share_for_mtp_iteration",
                                          "num_speculative_tokens_per_batch_size"};

typedef struct {
    json_t *json;
    json_t *unread; // a shallow copy
    const char *command;
} Reader;

static json_t *take(Reader *reader, const char *key) {
    json_object_del(reader->unread, key);
    json_t *value = json_object_get(reader->json, key);
    return json_is_null(value) ? NULL : value;
}

static const char *take_text(Reader *reader, const char *key) {
    const json_t *value = take(reader, key);
    if (value && json_string_length(value) == 0)
        usage_error(reader->command, "--speculative-config: %s must be a string, and not empty",
                    key);
    return json_string_value(value);
}

static int take_count(Reader *reader, const char *key, int most, int otherwise) {
    const json_t *value = take(reader, key);
    const json_int_t count = json_integer_value(value);
    if (value && (count < 1 || count > most))
        usage_error(reader->command, "--speculative-config: %s must be an integer from 1 to %d",
                    key, most);
    return value ? (int)count : otherwise;
}

static bool is_ngram(const char *name) {
    return strcmp(name, "ngram") == 0 || strcmp(name, "[ngram]") == 0 ||
           strcmp(name, "ngram_gpu") == 0;
}

// vLLM once had a name for each family's prediction layer, such as qwen3_next_mtp.
static const char *choose_method(const char *method, const char *model, const char *command) {
    if (!method && !model)
        usage_error(command, "--speculative-config needs a method or a model");
    if (is_ngram(method ? method : model))
        return "ngram";
    const char *suffix = method ? strrchr(method, '_') : NULL;
    if (method && strcmp(suffix ? suffix + 1 : method, "mtp") == 0)
        return "mtp";
    if (method && strcmp(method, "draft_model") != 0)
        usage_error(
            command,
            "--speculative-config: the method is \"%s\", but must be ngram, draft_model or mtp",
            method);
    if (!model)
        usage_error(command, "--speculative-config: draft_model needs a model");
    return "draft_model";
}

static void read_matches(SpeculationConfig *sizes, Reader *reader) {
    const int least = take_count(reader, "prompt_lookup_min", MAX_MATCH, 0);
    const int most =
        take_count(reader, "prompt_lookup_max", MAX_MATCH, MAX(least, USUAL_LONGEST_MATCH));
    if (least > most)
        usage_error(reader->command,
                    "--speculative-config: prompt_lookup_min is above prompt_lookup_max");
    sizes->shortest_match = least > 0 ? least : MIN(USUAL_SHORTEST_MATCH, most);
    sizes->longest_match = most;
}

SpeculationOptions speculative_config_read(json_t *json, const char *command) {
    SpeculationOptions options = {.method = "", .quantization = ""};
    if (!json)
        return options;
    Reader reader = {json, json_copy(json), command};
    const char *model = take_text(&reader, "model");
    options.method = choose_method(take_text(&reader, "method"), model, command);
    options.sizes.drafts = take_count(&reader, "num_speculative_tokens", MAX_DRAFTS, USUAL_DRAFTS);
    options.sizes.max_batch = take_count(&reader, "disable_by_batch_size", 1024, 0);
    if (is_ngram(options.method))
        read_matches(&options.sizes, &reader);
    if (strcmp(options.method, "draft_model") == 0) {
        const char *quantization = take_text(&reader, "quantization");
        options.model = model;
        options.revision = take_text(&reader, "revision");
        options.quantization = quantization ? quantization : "";
    } else if (model && !is_ngram(model)) {
        log_warning("--speculative-config: the method %s has no use for a model", options.method);
    }
    for (size_t i = 0; i < COUNT_OF(passed_over); i++)
        if (take(&reader, passed_over[i]))
            log_info("--speculative-config: %s makes no difference here", passed_over[i]);

    const char *key;
    json_t *value;
    json_object_foreach (reader.unread, key, value) {
        if (!json_is_null(value))
            usage_error(command, "--speculative-config: the method %s has no setting \"%s\"",
                        options.method, key);
    }
    json_decref(reader.unread);
    return options;
}
