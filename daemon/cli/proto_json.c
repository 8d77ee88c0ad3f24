#include "daemon/cli/proto_json.h"

#include <inttypes.h>
#include <string.h>

// Routed experts are the only bytes that are not text.
static json_t *experts_json(const ProtobufCBinaryData *bytes) {
    json_t *ids = json_array();
    for (size_t i = 0; i + 1 < bytes->len; i += 2)
        json_array_append_new(ids, json_integer(bytes->data[i] | bytes->data[i + 1] << 8));
    return ids;
}

// Element `i` of the values at `at`; NULL where JSON cannot say it.
static json_t *value_json(const ProtobufCFieldDescriptor *field, const void *at, size_t i) {
    switch (field->type) {
    case PROTOBUF_C_TYPE_INT32:
        return json_integer(((const int32_t *)at)[i]);
    case PROTOBUF_C_TYPE_UINT32:
        return json_integer(((const uint32_t *)at)[i]);
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_UINT64:
        return json_integer(((const int64_t *)at)[i]);
    case PROTOBUF_C_TYPE_FIXED64: // a hash, of which a JSON number would lose digits
        return json_sprintf("%016" PRIx64, ((const uint64_t *)at)[i]);
    case PROTOBUF_C_TYPE_FLOAT:
        return json_real(((const float *)at)[i]);
    case PROTOBUF_C_TYPE_BOOL:
        return json_boolean(((const protobuf_c_boolean *)at)[i]);
    case PROTOBUF_C_TYPE_ENUM: {
        const ProtobufCEnumValue *value =
            protobuf_c_enum_descriptor_get_value(field->descriptor, ((const int *)at)[i]);
        return value ? json_string(value->name) : json_integer(((const int *)at)[i]);
    }
    case PROTOBUF_C_TYPE_STRING:
        return json_string(((char *const *)at)[i]);
    case PROTOBUF_C_TYPE_BYTES: {
        const ProtobufCBinaryData *bytes = (const ProtobufCBinaryData *)at + i;
        if (strstr(field->name, "routed_experts"))
            return experts_json(bytes);
        return json_stringn(bytes->len ? (const char *)bytes->data : "", bytes->len);
    }
    case PROTOBUF_C_TYPE_MESSAGE:
        return message_json(((ProtobufCMessage *const *)at)[i]);
    default:
        return NULL;
    }
}

static json_t *or_null(json_t *value) {
    return value ? value : json_null();
}

json_t *message_json(const ProtobufCMessage *message) {
    json_t *object = json_object();
    for (unsigned f = 0; f < message->descriptor->n_fields; f++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[f];
        const void *at = (const char *)message + field->offset;
        const void *quantifier = (const char *)message + field->quantifier_offset;
        const bool is_pointer =
            field->type == PROTOBUF_C_TYPE_STRING || field->type == PROTOBUF_C_TYPE_MESSAGE;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            json_t *array = json_array();
            for (size_t i = 0; i < *(const size_t *)quantifier; i++)
                json_array_append_new(array, or_null(value_json(field, *(void *const *)at, i)));
            json_object_set_new(object, field->name, array);
        } else if (is_pointer ? *(void *const *)at != NULL
                              : *(const protobuf_c_boolean *)quantifier) {
            json_object_set_new(object, field->name, or_null(value_json(field, at, 0)));
        }
    }
    return object;
}

void print_as_json(const ProtobufCMessage *message) {
    json_t *object = message_json(message);
    json_dumpf(object, stdout, FLOAT_DIGITS);
    putchar('\n');
    json_decref(object);
}
