#include "daemon/cli/calibration/data.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include "common/log.h"
#include "daemon/api/json_in.h"
#include "daemon/api/rpc.h"
#include "daemon/cli/calibration/interrupt.h"
#include "daemon/cli/lines.h"

// A text is read no further than its samples can reach.
enum { MAX_TOKEN_BYTES = 16 };
#define MAX_TEXT_BYTES (128 * MIB)

// Reading.

static Span trimmed(Span text) {
    while (text.size > 0 && text.data[0] && strchr(" \t\r\n", text.data[0]))
        text = span_slice(text, 1, text.size);
    return text;
}

// Passes over `mark` and the spaces after it, if the text begins with it.
static bool skip(Span *text, char mark) {
    if (text->size == 0 || text->data[0] != mark)
        return false;
    *text = trimmed(span_slice(*text, 1, text->size));
    return true;
}

// Prose may begin with a bracket, but not with a quote or the line's end after that.
static bool is_json(const char *path, Span first_line) {
    if (fnmatch("*.@(jsonl|ndjson|json)", path, FNM_EXTMATCH | FNM_CASEFOLD) == 0)
        return true;
    Span rest = trimmed(first_line);
    const bool opens_array = skip(&rest, '['), opens_object = skip(&rest, '{');
    return rest.size == 0 ? opens_array || opens_object : opens_object && skip(&rest, '"');
}

// Names the two usual forms of JSON that have no record on each line.
static bool check_layout(Span first_line, Error *err) {
    Span rest = trimmed(first_line);
    if (skip(&rest, '[') && (rest.size == 0 || skip(&rest, '{') || skip(&rest, '"')))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "it is a JSON array, but must have one record on each line, as jq -c '.[]' "
                    "prints them");
    return !skip(&rest, '{') || rest.size > 0 ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "it is indented JSON, but must have one record on each line, as jq -c prints them");
}

static json_t *find_field(json_t *record, const char *chosen, Error *err) {
    static const char *const usual[] = {"prompt_token_ids", "input_ids", "messages", "text",
                                        "prompt"};
    json_t *found = NULL;
    for (size_t i = 0; (!found || json_is_null(found)) && i < COUNT_OF(usual); i++)
        found = json_object_get(record, chosen ? chosen : usual[i]) ?: found;
    if (found)
        return found;
    Text names = {0};
    for (void *at = json_object_iter(record); at; at = json_object_iter_next(record, at)) {
        text_append(&names, span_of(names.count ? ", " : ""));
        text_append(&names, span_of(json_object_iter_key(at)));
    }
    error_set(err, CODE_INVALID_ARGUMENT,
              "it has no field %.100s; its fields are [%.*s], of which --data-field names one",
              chosen ? chosen : "text, prompt, messages, input_ids or prompt_token_ids",
              (int)MIN(names.count, 300), span_of_text(&names).data);
    VEC_FREE(&names);
    return NULL;
}

static bool is_empty(const json_t *value) {
    return json_is_null(value) || (json_is_array(value) && json_array_size(value) == 0) ||
           (json_is_string(value) && trimmed(span_of_json(value)).size == 0);
}

// A conversation that awaits the assistant is rendered as its prompt would be.
static json_t *chat_request(json_t *record, json_t *messages) {
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const char *role = json_string_value(json_object_get(last, "role"));
    json_t *tools = json_object_get(record, "tools");
    return json_pack("{sO sO* sb}", "messages", messages, "tools",
                     json_is_null(tools) ? NULL : tools, "add_generation_prompt",
                     !role || strcmp(role, "assistant") != 0);
}

static bool add_record(Data *data, size_t line, json_t *record, Error *err) {
    if (!json_is_string(record) && !json_is_object(record))
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "it must be an object or a string: JSON Lines has one record on each line");
    json_t *value = json_is_string(record) ? record : find_field(record, data->options.field, err);
    if (!value)
        return false;
    if (is_empty(value))
        data->empty_records++;
    else if (json_is_string(value) || json_is_integer(json_array_get(value, 0)))
        VEC_PUSH(&data->records, (Record){line, json_incref(value)});
    else if (json_is_object(json_array_get(value, 0)))
        VEC_PUSH(&data->records, (Record){line, chat_request(record, value)});
    else
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "its sample must be a string, a list of ids or a list of messages");
    return true;
}

static bool add_json_line(Data *data, size_t number, Span line, Error *err) {
    json_error_t fault;
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    json_t *record = json_loadb(line.data, line.size, flags, &fault);
    if (!record && json_error_code(&fault) == json_error_numeric_overflow) // a hash, perhaps
        record = json_loadb(line.data, line.size, flags | JSON_DECODE_INT_AS_REAL, &fault);
    if (!record)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "it is not one whole JSON value, as JSON Lines needs: at column %d: %s",
                    fault.column, fault.text);
    const bool ok = add_record(data, number, record, err);
    json_decref(record);
    return ok;
}

static size_t wanted_text(const DataOptions *options) {
    return MIN((size_t)options->count * options->length * MAX_TOKEN_BYTES, MAX_TEXT_BYTES);
}

// `gap` is the number of line ends since the last line that was not blank.
static void add_text_line(Data *data, size_t gap, Span line) {
    const size_t wanted = wanted_text(&data->options);
    for (; data->text.count > 0 && data->text.count < wanted && gap > 0; gap--)
        VEC_PUSH(&data->text, '\n');
    const Span head = span_slice(line, 0, MIN(line.size, wanted - data->text.count));
    text_append(&data->text, span_slice(head, 0, utf8_valid_prefix(head)));
}

static bool has_enough(const Data *data) {
    const size_t longest_character = 4;
    return data->records.count == (size_t)data->options.count ||
           data->text.count + longest_character > wanted_text(&data->options);
}

static bool check_line(const Line *line, Error *err) {
    if (line->too_long)
        return FAIL(err, CODE_RESOURCE_EXHAUSTED, "it is over the limit of %zu MiB",
                    MAX_REQUEST_BYTES / MIB);
    return (utf8_valid_prefix((Span){line->text, line->size}) == line->size &&
            !memchr(line->text, '\0', line->size)) ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "it is not UTF-8 text; save the file as text or JSON Lines, in UTF-8");
}

static bool read_lines(Data *data, LineReader *reader, Error *err) {
    bool json = data->options.field != NULL;
    for (size_t last = 0; !has_enough(data);) {
        Line line;
        if (!lines_take(reader, &line)) {
            if (reader->ended)
                return true;
            if (!lines_read(reader, err) || !interrupt_check(err))
                return false;
            continue;
        }
        const Span text = {line.text, line.size};
        json |= last == 0 && is_json(data->options.path, text);
        if (json && last == 0 && !check_layout(text, err))
            return false;
        if (!check_line(&line, err) || (json && !add_json_line(data, reader->number, text, err)))
            return FAIL_IN(err, "line %zu", reader->number);
        if (!json)
            add_text_line(data, reader->number - last, text);
        last = reader->number;
    }
    return true;
}

bool data_read(Data *data, const DataOptions *options, Error *err) {
    data->options = *options;
    const char *path = options->path;
    LineReader reader = {strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY)};
    bool ok = (reader.descriptor >= 0 || FAIL(err, CODE_NOT_FOUND, "%s", strerror(errno))) &&
              read_lines(data, &reader, err);
    if (ok && data->records.count == 0 && data->text.count == 0)
        ok = FAIL(err, CODE_INVALID_ARGUMENT, "it has no samples%s",
                  data->empty_records ? " but empty ones" : "");
    if (ok && data->empty_records > 0)
        log_warning("passed over %zu empty records of %s", data->empty_records, path);
    if (reader.descriptor >= 0)
        close(reader.descriptor);
    VEC_FREE(&reader.buffer);
    return ok || FAIL_IN(err, "--data %s", path);
}

void data_clear(Data *data) {
    for (size_t i = 0; i < data->records.count; i++)
        json_decref(data->records.items[i].content);
    VEC_FREE(&data->records);
    VEC_FREE(&data->text);
}

// Encoding.

static bool encode(Tokens *ids, Span text, bool add_special_tokens, const ServedModel *model,
                   Error *err) {
    if (!model->tokenizer)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "the model has no tokenizer; give --tokenizer, or records of input_ids");
    return tokenizer_encode(model->tokenizer, ids, text.data, text.size, add_special_tokens, err);
}

static bool encode_chat(Tokens *ids, const json_t *request, const ServedModel *model, Error *err) {
    char *json = json_dumps(request, JSON_COMPACT);
    Text text = {0};
    const bool ok =
        (!model->chat || chat_template_render(model->chat, &text, span_of(json), err)) &&
        encode(ids, span_of_text(&text), false, model, err);
    VEC_FREE(&text);
    free(json);
    return ok;
}

static bool encode_record(Tokens *ids, const json_t *content, const ServedModel *model,
                          Error *err) {
    if (json_is_string(content))
        return encode(ids, span_of_json(content), true, model, err);
    if (json_is_object(content))
        return encode_chat(ids, content, model, err);
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *id = json_array_get(content, i);
        if (!json_is_integer(id) || json_integer_value(id) != (int32_t)json_integer_value(id))
            return FAIL(err, CODE_INVALID_ARGUMENT, "item %zu of its list is not a token id", i);
        VEC_PUSH(ids, (int32_t)json_integer_value(id));
    }
    return true;
}

static Passage *add_passage(Passages *passages, size_t line) {
    VEC_PUSH(&passages->list, (Passage){.line = line});
    return &passages->list.items[passages->list.count - 1];
}

static bool encode_records(Passages *passages, const Data *data, size_t length,
                           const ServedModel *model, Error *err) {
    size_t cut = 0;
    Tokens ids = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < data->records.count; i++) {
        const Record *record = &data->records.items[i];
        ids.count = 0;
        ok = (encode_record(&ids, record->content, model, err) &&
              served_model_check_ids(model, "it", ids.items, ids.count, err) &&
              (ids.count > 0 || FAIL(err, CODE_INVALID_ARGUMENT, "it has no tokens"))) ||
             FAIL_IN(err, "line %zu", record->line);
        ok = interrupt_check(err) && ok;
        cut += ids.count > length;
        Passage *passage = add_passage(passages, record->line);
        VEC_APPEND(&passage->ids, ids.items, MIN(ids.count, length));
    }
    VEC_FREE(&ids);
    if (ok && cut > 0)
        log_info("%zu samples are cut to their first %zu tokens", cut, length);
    return ok;
}

// Each piece begins with the special tokens that a prompt would. Models keep their largest
// activations there.
static bool encode_text(Passages *passages, const Data *data, size_t length,
                        const ServedModel *model, Error *err) {
    Tokens ids = {0}, marks = {0};
    const bool ok = encode(&ids, span_of_text(&data->text), true, model, err) &&
                    encode(&marks, span_of(""), true, model, err) &&
                    served_model_check_ids(model, "it", ids.items, ids.count, err);
    size_t opening = 0;
    while (opening < MIN(MIN(marks.count, ids.count), length - 1) &&
           ids.items[opening] == marks.items[opening])
        opening++;
    for (size_t at = opening;
         ok && at < ids.count && passages->list.count < (size_t)data->options.count;
         at += length - opening) {
        Passage *passage = add_passage(passages, 0);
        VEC_APPEND(&passage->ids, ids.items, opening);
        VEC_APPEND(&passage->ids, ids.items + at, MIN(length - opening, ids.count - at));
    }
    VEC_FREE(&ids);
    VEC_FREE(&marks);
    return ok && (passages->list.count > 0 || FAIL(err, CODE_INVALID_ARGUMENT, "it has no tokens"));
}

bool data_encode(Passages *passages, const Data *data, const ServedModel *model, Error *err) {
    const size_t length = MIN(data->options.length, model->max_length - 1); // one more is sampled
    const bool has_records = data->records.count > 0;
    if (!(has_records ? encode_records : encode_text)(passages, data, length, model, err))
        return FAIL_IN(err, "--data %s", data->options.path);
    for (size_t i = 0; i < passages->list.count; i++)
        passages->tokens += passages->list.items[i].ids.count;
    log_info("%zu samples of up to %zu tokens, %zu in all, from %s", passages->list.count, length,
             passages->tokens, has_records ? "JSON Lines" : "plain text");
    return true;
}

void passages_clear(Passages *passages) {
    for (size_t i = 0; i < passages->list.count; i++)
        VEC_FREE(&passages->list.items[i].ids);
    VEC_FREE(&passages->list);
}
