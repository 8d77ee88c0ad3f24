#include "daemon/api/http/reader.h"

#include <math.h>

#include "common/number.h"
#include "common/wire.h"

// Fields of OpenAI's and vLLM's that Rouse does not act on, and the one value of each that asks
// for nothing; NULL if none of their values could change a result.
static const struct {
    const char *name, *neutral;
} passed_over[] = {
    {"user"},
    {"metadata"},
    {"store"},
    {"service_tier"},
    {"safety_identifier"},
    {"prompt_cache_key"},
    {"prompt_cache_retention"},
    {"prediction"},
    {"include_obfuscation"},
    {"spaces_between_special_tokens"},
    {"skip_reading_prefix_cache"},
    {"detokenize"},
    {"output_kind"},
    {"skip_clone"},
    {"flat_logprobs"},
    {"guided_decoding_backend"},
    {"response_format", "{\"type\": \"text\"}"},
    {"modalities", "[\"text\"]"},
    {"use_beam_search", "false"},
    {"early_stopping", "false"},
    {"length_penalty", "1"},
    {"do_sample", "true"},
};

static bool is_empty(const json_t *value) {
    if (!json_is_object(value))
        return json_is_null(value) || (json_is_array(value) && json_array_size(value) == 0) ||
               (json_is_string(value) && json_string_length(value) == 0);
    const char *key;
    const json_t *member;
    json_object_foreach ((json_t *)value, key, member) {
        if (!json_is_null(member))
            return false;
    }
    return true;
}

static bool asks_for_nothing(const char *name, const json_t *value) {
    for (size_t i = 0; i < COUNT_OF(passed_over); i++) {
        if (strcmp(passed_over[i].name, name) != 0)
            continue;
        if (!passed_over[i].neutral)
            return true;
        json_t *neutral = json_loads(passed_over[i].neutral, JSON_DECODE_ANY, NULL);
        const bool same = json_is_number(value) && json_is_number(neutral)
                              ? json_number_value(value) == json_number_value(neutral)
                              : json_equal(value, neutral);
        json_decref(neutral);
        if (same)
            return true;
    }
    // An empty schema still demands JSON.
    return strcmp(name, "guided_json") == 0 ? json_is_null(value) : is_empty(value);
}

Reader reader_open(json_t *object, Error *err) {
    return (Reader){{object, err, true}, json_copy(object)};
}

bool reader_close(Reader *reader) {
    const char *name;
    const json_t *value;
    json_object_foreach (reader->unread, name, value) {
        if (reader->fields.ok && !asks_for_nothing(name, value))
            REFUSE(reader, "%.80s is not supported here, and could change the result", name);
    }
    json_decref(reader->unread);
    return reader->fields.ok;
}

json_t *read_value(Reader *reader, const char *name) {
    json_object_del(reader->unread, name);
    return fields_get(&reader->fields, name);
}

json_t *read_object(Reader *reader, const char *name) {
    json_t *value = read_value(reader, name);
    if (value && !json_is_object(value))
        REFUSE(reader, "%s must be an object", name);
    return json_is_object(value) ? value : NULL;
}

bool read_bool(Reader *reader, const char *name, bool fallback) {
    return read_value(reader, name) ? fields_bool(&reader->fields, name, fallback) : fallback;
}

int read_int(Reader *reader, const char *name, int fallback, int min, int max) {
    return read_value(reader, name) ? fields_int(&reader->fields, name, fallback, min, max)
                                    : fallback;
}

Span read_string(Reader *reader, const char *name) {
    const json_t *value = read_value(reader, name);
    return (Span){fields_string(&reader->fields, name, NULL), json_string_length(value)};
}

// A real counts too, if it is whole and no digit of it can have been lost.
static bool get_integer(int64_t *out, const json_t *value) {
    const double real = json_real_value(value);
    const bool exact = json_is_real(value) && fabs(real) < 0x1p53 && real == floor(real);
    *out = exact ? (int64_t)real : json_integer_value(value);
    return exact || json_is_integer(value);
}

void read_id_list(Reader *reader, Tokens *out, const char *name, const json_t *list) {
    if (!json_is_array(list))
        REFUSE(reader, "%s must be a list of token ids", name);
    for (size_t i = 0; reader->fields.ok && i < json_array_size(list); i++) {
        int64_t id;
        if (get_integer(&id, json_array_get(list, i)) && id >= INT32_MIN && id <= INT32_MAX)
            VEC_PUSH(out, (int32_t)id);
        else
            REFUSE(reader, "%s[%zu] is not a token id", name, i);
    }
}

// One string stands for a list of one.
static void read_strings(Reader *reader, ProtobufCBinaryData **out, size_t *count, const char *name,
                         const json_t *value) {
    const size_t size = json_is_array(value) ? json_array_size(value) : 1;
    *out = NEW_ARRAY(ProtobufCBinaryData, size);
    for (size_t i = 0; i < size; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        const Span text = span_of_json(item);
        if (!json_is_string(item))
            REFUSE(reader, "%s must be a string or a list of strings", name);
        else if (text.size > 0) // an empty one is how some clients say "none"
            (*out)[(*count)++] = PROTO_BYTES(xmemdup(text.data, text.size), text.size);
    }
}

static void read_logit_bias(Reader *reader, Rouse__SamplingParams *params) {
    json_t *biases = read_object(reader, "logit_bias"), *value;
    params->logit_bias = NEW_ARRAY(Rouse__LogitBias *, json_object_size(biases));
    const char *key;
    json_object_foreach (biases, key, value) {
        char *end;
        const long id = strtol(key, &end, 10);
        if (end == key || *end || id < INT32_MIN || id > INT32_MAX || !json_is_number(value)) {
            REFUSE(reader, "logit_bias must map token ids to numbers, but has \"%.40s\"", key);
            return;
        }
        Rouse__LogitBias *bias = NEW(Rouse__LogitBias);
        rouse__logit_bias__init(bias);
        PROTO_SET(bias, token_id, (int32_t)id);
        PROTO_SET(bias, bias, (float)json_number_value(value));
        params->logit_bias[params->n_logit_bias++] = bias;
    }
}

// Ranges are left to settings_read.
static void read_described(Reader *reader, void *message, const ProtobufCFieldDescriptor *field) {
    const char *name = field->name;
    const json_t *value = read_value(reader, name);
    void *target = (char *)message + field->offset;
    void *quantity = (char *)message + field->quantifier_offset;
    if (!value)
        return;
    if (field->type == PROTOBUF_C_TYPE_BYTES) {
        read_strings(reader, target, quantity, name, value);
        return;
    }
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        Tokens ids = {0};
        read_id_list(reader, &ids, name, value);
        *(int32_t **)target = ids.items;
        *(size_t *)quantity = ids.count;
        return;
    }
    *(protobuf_c_boolean *)quantity = true;
    if (field->type == PROTOBUF_C_TYPE_BOOL)
        *(protobuf_c_boolean *)target = read_bool(reader, name, false);
    else if (field->type == PROTOBUF_C_TYPE_FLOAT && json_is_number(value))
        *(float *)target = (float)json_number_value(value);
    else if (field->type == PROTOBUF_C_TYPE_FLOAT)
        REFUSE(reader, "%s must be a number", name);
    else if (json_is_boolean(value) && strstr(name, "logprobs")) // vLLM takes these as 0 and 1
        *(int32_t *)target = json_is_true(value);
    else if (field->type == PROTOBUF_C_TYPE_INT32)
        *(int32_t *)target = read_int(reader, name, 0, -INT_MAX, INT_MAX);
    else if (!get_integer(target, value))
        REFUSE(reader, "%s must be a whole number of 64 bits, with a sign", name);
}

void read_sampling(Reader *reader, Rouse__SamplingParams *params) {
    read_logit_bias(reader, params);
    const json_t *allowed = fields_get(&reader->fields, "allowed_token_ids");
    if (json_is_array(allowed) && json_array_size(allowed) == 0)
        REFUSE(reader, "allowed_token_ids is empty, so no token could be sampled");
    const ProtobufCMessageDescriptor *type = params->base.descriptor;
    for (const ProtobufCFieldDescriptor *field = type->fields;
         field < type->fields + type->n_fields; field++)
        if (field->type != PROTOBUF_C_TYPE_ENUM && json_object_get(reader->unread, field->name))
            read_described(reader, params, field);
}
