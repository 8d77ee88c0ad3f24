#include "daemon/api/served_model.h"

#include <inttypes.h>

#include "common/checkpoint/model_files.h"
#include "common/log.h"
#include "daemon/api/draft_model.h"

bool served_model_open(ServedModel *model, const ServeOptions *options, const atomic_bool *cancel,
                       Error *err) {
    // The tokenizer's come first, because a GGUF model's files are its weights too.
    if (options->tokenizer && !options->skip_tokenizer &&
        strcmp(options->tokenizer, options->model) != 0 &&
        !(model->tokenizer_files = hub_open_tokenizer(options->tokenizer, cancel, err)))
        return FAIL_IN(err, "--tokenizer");
    model->files = hub_open(options->model, options->revision, cancel, err);
    if (!model->files)
        return false;
    const char *folder = hub_folder(model->files);
    const ModelConfig *config = &model->config;
    if (!config_load(&model->config, folder, options->config_overrides, err) ||
        !generation_config_load(&model->generation, folder, options->config_overrides,
                                options->model_sampling_defaults, err))
        return false;
    if (options->generation_overrides &&
        !generation_config_override(&model->generation, options->generation_overrides, err))
        return FAIL_IN(err, "--override-generation-config");

    if (options->group.ranks > config->heads)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "--tensor-parallel-size %d is more than the model's %d query heads",
                    options->group.ranks, config->heads);
    if (options->max_length > config->max_length)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "--max-model-len %" PRId64
                    " is more than the model's context of %d; to go past that, raise "
                    "max_position_embeddings or set rope_scaling with --hf-overrides",
                    options->max_length, config->max_length);
    model->max_length = options->max_length > 0 ? (int)options->max_length : config->max_length;
    model->max_logprobs =
        MIN(options->max_logprobs < 0 ? MAX_LOGPROBS_LIMIT : options->max_logprobs, config->vocab);
    model->sampled_vocab = config->vocab;
    model->logprobs_mode = options->logprobs_mode;
    const SpeculationOptions *drafts = &options->speculation;
    return !drafts->model ||
           (model->draft_files = hub_open(drafts->model, drafts->revision, cancel, err)) ||
           FAIL_IN(err, "the draft model");
}

static bool has_special_markers(const Tokenizer *tokenizer) {
    static const char markers[] = "<think></think><tool_call></tool_call>";
    Tokens ids = {0};
    Text shown = {0};
    if (tokenizer_encode(tokenizer, &ids, markers, strlen(markers), false, &(Error){0}))
        tokenizer_decode(tokenizer, &shown, ids.items, ids.count, true);
    const bool hidden = shown.count < strlen(markers);
    VEC_FREE(&ids);
    VEC_FREE(&shown);
    return hidden;
}

static const char *text_path(const ServedModel *model) {
    return hub_folder(model->tokenizer_files ? model->tokenizer_files : model->files);
}

// As transformers holds it, where a special token is its text and not an object around that.
static char *describe_tokenizer(const ServedModel *model) {
    json_t *file = model_file_read(text_path(model), "tokenizer_config.json", &(Error){0});
    json_t *info = file ? file : json_object(), *value;
    const char *key;
    json_object_foreach (info, key, value) {
        if (json_is_string(json_object_get(value, "content")))
            json_object_set(info, key, json_object_get(value, "content"));
    }
    const Span eos = tokenizer_spelling(model->tokenizer, tokenizer_eos_id(model->tokenizer));
    if (eos.size > 0)
        json_object_set_new(info, "eos_token", json_stringn(eos.data, eos.size));
    const char *source = chat_template_source(model->chat);
    json_object_set_new(info, "chat_template", source ? json_string(source) : json_null());
    char *text = json_dumps(info, JSON_COMPACT);
    json_decref(info);
    return text;
}

static bool complete_text(ServedModel *model, const ServeOptions *options, Error *err) {
    model->sampled_vocab = MIN(tokenizer_size(model->tokenizer), model->config.vocab);
    if (tokenizer_eos_id(model->tokenizer) >= 0)
        VEC_PUSH(&model->generation.eos_ids, tokenizer_eos_id(model->tokenizer));
    model->chat = chat_template_open(text_path(model), options->chat_template,
                                     options->chat_template_kwargs, err);
    if (!model->chat)
        return false;
    model->tool_form =
        options->tool_form == TOOLS_ANY ? chat_template_tool_form(model->chat) : options->tool_form;
    model->has_special_markers = has_special_markers(model->tokenizer);
    model->tokenizer_info = describe_tokenizer(model);
    return true;
}

static bool load_tokenizer(ServedModel *model, Error *err) {
    model->tokenizer = tokenizer_load(text_path(model), err);
    if (model->tokenizer)
        return true;
    if (model->tokenizer_files)
        return FAIL_IN(err, "--tokenizer");
    if (err->code != CODE_NOT_FOUND)
        return false;
    log_warning("the model has no tokenizer, so requests must use token ids");
    return true;
}

bool served_model_complete(ServedModel *model, const ServeOptions *options, Error *err) {
    if (!options->skip_tokenizer && !load_tokenizer(model, err))
        return false;
    if (model->tokenizer && !complete_text(model, options, err))
        return false;
    HubModel *draft = model->draft_files;
    if (draft && !(draft_model_check(hub_folder(draft), &model->config, model->tokenizer, err) &&
                   (options->dummy_weights || hub_fetch_weights(draft, err))))
        return FAIL_IN(err, "the draft model");
    return options->dummy_weights || hub_fetch_weights(model->files, err);
}

void served_model_clear(ServedModel *model) {
    chat_template_close(model->chat);
    free(model->tokenizer_info);
    tokenizer_free(model->tokenizer);
    generation_config_clear(&model->generation);
    config_clear(&model->config);
    hub_close(model->tokenizer_files);
    hub_close(model->draft_files);
    hub_close(model->files);
}

bool served_model_has_text(const ServedModel *model, Error *err) {
    return model->tokenizer ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "this server has no tokenizer, so it takes and gives token ids only");
}

bool served_model_decode(const ServedModel *model, Text *out, const char *field, const int32_t *ids,
                         size_t count, bool skip_special_tokens, Error *err) {
    enum { MAX_MIB = 64 };
    if (!served_model_has_text(model, err) ||
        !served_model_check_ids(model, field, ids, count, err))
        return false;
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += tokenizer_bytes(model->tokenizer, ids[i]).size;
    if (bytes > MAX_MIB * MIB)
        return FAIL(err, CODE_INVALID_ARGUMENT, "%s has %zu bytes of text, and the limit is %d MiB",
                    field, bytes, MAX_MIB);
    tokenizer_decode(model->tokenizer, out, ids, count, skip_special_tokens);
    return true;
}

bool served_model_check_ids(const ServedModel *model, const char *field, const int32_t *ids,
                            size_t count, Error *err) {
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= model->config.vocab)
            return FAIL(err, CODE_INVALID_ARGUMENT,
                        "%s has the id %d, but the model's ids are 0 to %d", field, ids[i],
                        model->config.vocab - 1);
    return true;
}
