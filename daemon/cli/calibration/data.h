// The samples of --data: a text that is cut into runs of tokens, or JSON Lines with one on each.
#pragma once

#include <jansson.h>

#include "daemon/api/served_model.h"
#include "daemon/cli/flags.h"

typedef struct {
    const char *path, *field; // the second is NULL for the usual fields
    int count, length;        // at most so many samples, of so many tokens
} DataOptions;

// Part of a table of flags. `usual_count` is the text of the default.
// clang-format off
#define DATA_FLAGS(options, usual_count)                                                           \
    {"data", FLAG_STRING, &(options)->path, "FILE", "text, or JSON Lines; - is standard input"},   \
    {"data-field", FLAG_STRING, &(options)->field, "NAME",                                         \
     "of each record (prompt_token_ids, input_ids, messages, text or prompt)"},                    \
    {"num-samples", FLAG_INT, &(options)->count, "N",                                              \
     "the most to take, from the start of the file (" usual_count ")", 1, 1 << 20},                \
    {"sample-length", FLAG_INT, &(options)->length, "N",                                           \
     "the most tokens in a sample (512)", 2, 1 << 26}
// clang-format on

typedef struct {
    size_t line;
    json_t *content; // a string, a list of ids, or a request for the chat template
} Record;

// What has been read, before there is a tokenizer.
typedef struct {
    DataOptions options;
    VEC(Record) records;
    Text text; // if there are no records
    size_t empty_records;
} Data;

typedef struct {
    Tokens ids;
    size_t line; // 0 for a piece of a text
} Passage;

typedef struct {
    VEC(Passage) list;
    size_t tokens;
} Passages;

// Both outputs start as zeros, and must be cleared after a failure too.
bool data_read(Data *data, const DataOptions *options, Error *err);
bool data_encode(Passages *passages, const Data *data, const ServedModel *model, Error *err);

void data_clear(Data *data);
void passages_clear(Passages *passages);
