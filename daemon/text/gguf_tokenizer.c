#include "daemon/text/gguf_tokenizer.h"

#include "common/checkpoint/fields.h"
#include "common/checkpoint/gguf.h"
#include "common/log.h"
#include "daemon/text/gguf_words.h"
#include "daemon/text/json_fields.h"
#include "daemon/text/json_stages.h"
#include "daemon/text/tokenizer_parts.h"

#define KEY(name) "tokenizer.ggml." name
#define ADVICE "; --tokenizer can name the original model's"
#define SPACE_MARK "\u2581"

enum { MAX_PIECE = 1024 }; // bytes of a token that is tried at each of its cuts

typedef enum {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED, // it only fills a padding row of the model
    TOKEN_BYTE,
} TokenType;

typedef struct {
    Tokenizer *tokenizer;
    const Gguf *gguf;
    Fields keys;
    int count;        // of tokens
    TokenType *types; // [count]
    // What the kind of tokenizer assumes where the file is silent.
    bool add_bos;
    int bos_id, eos_id;
} Reader;

// `key` has a value for each token, or none at all.
static json_t *read_column(const Reader *reader, const char *key, Error *err) {
    json_t *list = gguf_list(reader->gguf, key, err);
    const size_t size = json_array_size(list);
    if (size == 0 || size == (size_t)reader->count)
        return list;
    error_set(err, CODE_INVALID_ARGUMENT, "%s has %zu items for %d tokens", key, size,
              reader->count);
    json_decref(list);
    return NULL;
}

static bool add_token(Reader *reader, int id, const json_t *token, const json_t *type, Error *err) {
    Vocabulary *vocabulary = &reader->tokenizer->bpe.vocabulary;
    const json_int_t number = type ? json_integer_value(type) : TOKEN_NORMAL;
    if (number < TOKEN_NORMAL || number > TOKEN_BYTE)
        return FAIL(err, CODE_INVALID_ARGUMENT, "its token_type is not from 1 to 6");
    const Span spelling = span_of_json(token);
    if (!json_is_string(token) || utf8_valid_prefix(spelling) < spelling.size)
        return FAIL(err, CODE_INVALID_ARGUMENT, "it is not text in UTF-8");
    reader->types[id] = spelling.size > 0 ? (TokenType)number : TOKEN_UNUSED;
    if (reader->types[id] == TOKEN_UNUSED)
        return true;
    const int32_t twin = vocabulary_find(vocabulary, spelling);
    if (twin != NO_TOKEN)
        return FAIL(err, CODE_INVALID_ARGUMENT, "it is the same as token %d", twin);
    return vocabulary_add(vocabulary, spelling, id, err);
}

static bool read_tokens(Reader *reader, Error *err) {
    json_t *tokens = gguf_list(reader->gguf, KEY("tokens"), err);
    if (!tokens)
        return false;
    reader->count = (int)json_array_size(tokens);
    reader->types = NEW_ARRAY(TokenType, reader->count);
    json_t *types = read_column(reader, KEY("token_type"), err);
    bool ok = types != NULL;
    for (int id = 0; ok && id < reader->count; id++)
        ok = add_token(reader, id, json_array_get(tokens, id), json_array_get(types, id), err) ||
             FAIL_IN(err, KEY("tokens") "[%d]", id);
    json_decref(tokens);
    json_decref(types);
    return ok && (reader->tokenizer->bpe.vocabulary.token_count > 0 ||
                  FAIL(err, CODE_INVALID_ARGUMENT, KEY("tokens") " is missing or empty"));
}

// NO_TOKEN if neither the file nor the fallback names one.
static int32_t read_id(Reader *reader, const char *key, int fallback) {
    // Old files have the largest 32-bit number for none.
    const bool none = json_integer_value(fields_get(&reader->keys, key)) == UINT32_MAX;
    const int id =
        none ? NO_TOKEN : fields_int(&reader->keys, key, fallback, -1, reader->count - 1);
    return vocabulary_has(&reader->tokenizer->bpe.vocabulary, id) ? id : NO_TOKEN;
}

// Takes `stages`, which are spelled as in tokenizer.json.
static bool set_stages(Reader *reader, json_t *stages, Error *err) {
    const bool ok = json_stages_read(reader->tokenizer, stages, err);
    json_decref(stages);
    return ok;
}

// Byte-level BPE

static bool check_single_bytes(const Reader *reader, Error *err) {
    for (int32_t id = 0; id < reader->count; id++) {
        if (reader->types[id] != TOKEN_NORMAL)
            continue;
        const Span spelling = vocabulary_spelling(&reader->tokenizer->bpe.vocabulary, id);
        size_t first_ends = 0;
        utf8_next(spelling, &first_ends);
        if (first_ends < spelling.size)
            return FAIL(err, CODE_INVALID_ARGUMENT,
                        KEY("merges") " is missing, but token %d needs one", id);
    }
    return true;
}

// A merge is "a b", where a may itself be a space.
static bool read_merges(Reader *reader, Error *err) {
    json_t *merges = gguf_list(reader->gguf, KEY("merges"), err);
    bool ok = merges && (json_array_size(merges) > 0 || check_single_bytes(reader, err));
    for (size_t i = 0; ok && i < json_array_size(merges); i++) {
        const Span line = span_of_json(json_array_get(merges, i));
        const char *space = line.size > 1 ? memchr(line.data + 1, ' ', line.size - 1) : NULL;
        const size_t at = space ? (size_t)(space - line.data) : 0;
        ok = space ? bpe_add_merge(&reader->tokenizer->bpe, span_slice(line, 0, at),
                                   span_slice(line, at + 1, line.size), err)
                   : FAIL(err, CODE_INVALID_ARGUMENT, "expected two tokens");
        if (!ok)
            error_prefix(err, KEY("merges") "[%zu]", i);
    }
    json_decref(merges);
    return ok;
}

static bool read_byte_level(Reader *reader, Error *err) {
    const char *name = fields_string(&reader->keys, KEY("pre"), NULL);
    const WordRule *rule = name ? gguf_word_rule(name) : NULL;
    if (!name)
        return FIELDS_FAIL(&reader->keys, CODE_INVALID_ARGUMENT,
                           KEY("pre") " is missing, so the file does not tell how to cut "
                                      "words" ADVICE);
    if (!rule)
        return FAIL(err, CODE_UNIMPLEMENTED, KEY("pre") " \"%.80s\" is not supported" ADVICE, name);
    reader->tokenizer->bpe.ignore_merges = rule->ignore_merges;
    reader->add_bos = rule->add_bos;

    json_t *cuts = json_array();
    for (size_t i = 0; i < MAX_WORD_PATTERNS && rule->patterns[i]; i++)
        json_array_append_new(cuts, json_pack("{ss ss s{ss}}", "type", "Split", "behavior",
                                              "Isolated", "pattern", "Regex", rule->patterns[i]));
    json_array_append_new(cuts, json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space",
                                          false, "use_regex", false));
    json_t *stages = json_pack("{s{ss so} s{ss}}", "pre_tokenizer", "type", "Sequence",
                               "pretokenizers", cuts, "decoder", "type", "ByteLevel");
    if (fields_bool(&reader->keys, KEY("normalizer.nfc"), rule->nfc))
        json_object_set_new(stages, "normalizer", json_pack("{ss}", "type", "NFC"));
    return set_stages(reader, stages, err) && reader->keys.ok && read_merges(reader, err);
}

// SentencePiece

typedef struct {
    double score;
    int32_t id;
} Piece;

static int best_first(const void *left, const void *right) {
    const Piece *a = left, *b = right;
    return a->score != b->score ? (a->score > b->score ? -1 : 1) : a->id - b->id;
}

static bool is_piece(const Reader *reader, int32_t id) {
    return id != NO_TOKEN &&
           (reader->types[id] == TOKEN_NORMAL || reader->types[id] == TOKEN_USER_DEFINED);
}

// Any two neighbours merge if they spell a token, so each cut of a token is a merge.
static bool add_cuts(Reader *reader, int32_t id, int32_t rank, Error *err) {
    Bpe *bpe = &reader->tokenizer->bpe;
    const Span whole = vocabulary_spelling(&bpe->vocabulary, id);
    if (whole.size > MAX_PIECE)
        return FAIL(err, CODE_INVALID_ARGUMENT, "token %d has %zu bytes, and the limit is %d", id,
                    whole.size, MAX_PIECE);
    for (size_t at = 1; at < whole.size; at++) {
        const int32_t left = vocabulary_find(&bpe->vocabulary, span_slice(whole, 0, at));
        const int32_t right =
            is_piece(reader, left)
                ? vocabulary_find(&bpe->vocabulary, span_slice(whole, at, whole.size))
                : NO_TOKEN;
        if (is_piece(reader, right))
            bpe_set_merge(bpe, left, right, id, rank);
    }
    return true;
}

// The best score merges first, and of equal ones the leftmost: those share a rank.
static bool add_pieces(Reader *reader, Piece *pieces, int count, Error *err) {
    qsort(pieces, (size_t)count, sizeof *pieces, best_first);
    const bool scored = count < 2 || pieces[0].score != pieces[count - 1].score;
    if (!scored)
        log_warning("the GGUF's tokens have no scores, so their order stands in for those" ADVICE);
    for (int i = 0, rank = 0; i < count; i++) {
        rank += i > 0 && (!scored || pieces[i].score != pieces[i - 1].score);
        if (!add_cuts(reader, pieces[i].id, rank, err))
            return false;
    }
    return true;
}

static bool read_scores(Reader *reader, Error *err) {
    json_t *scores = read_column(reader, KEY("scores"), err);
    Piece *pieces = NEW_ARRAY(Piece, reader->count);
    int count = 0;
    bool ok = scores != NULL;
    for (int32_t id = 0; ok && id < reader->count; id++) {
        const json_t *score = json_array_get(scores, id);
        if (!is_piece(reader, id))
            continue;
        ok = !score || json_is_number(score) ||
             FAIL(err, CODE_INVALID_ARGUMENT, KEY("scores") "[%d] is not a finite number", id);
        pieces[count++] = (Piece){json_number_value(score), id};
    }
    ok = ok && add_pieces(reader, pieces, count, err);
    free(pieces);
    json_decref(scores);
    return ok;
}

// A space is put before the text, and by default also after each added token.
static json_t *sentencepiece_stages(Reader *reader) {
    const bool prefix = fields_bool(&reader->keys, KEY("add_space_prefix"), true);
    const char *scheme =
        prefix ? fields_string(&reader->keys, KEY("metaspace.prepend_scheme"), "always") : "never";
    json_t *decoders =
        json_pack("[{ss s{ss} ss} {ss} {ss} {ss ss si}]", "type", "Replace", "pattern", "String",
                  SPACE_MARK, "content", " ", "type", "ByteFallback", "type", "Fuse", "type",
                  "Strip", "content", " ", "start", strcmp(scheme, "never") != 0);
    json_t *stages =
        json_pack("{s{ss so} s{ss ss sb so}}", "decoder", "type", "Sequence", "decoders", decoders,
                  "pre_tokenizer", "type", "Metaspace", "replacement", SPACE_MARK, "split", false,
                  "prepend_scheme", json_string_nocheck(scheme));
    // Metaspace would not put one before a space that is already there.
    if (strcmp(scheme, "always") == 0)
        json_object_set_new(stages, "normalizer",
                            json_pack("{ss ss}", "type", "Prepend", "prepend", SPACE_MARK));
    return stages;
}

static bool read_sentencepiece(Reader *reader, Error *err) {
    Bpe *bpe = &reader->tokenizer->bpe;
    reader->add_bos = true;
    reader->bos_id = 1;
    reader->eos_id = 2;
    bpe->byte_fallback = bpe->fuse_unknown = true;
    const int32_t unknown = read_id(reader, KEY("unknown_token_id"), 0);
    if (unknown != NO_TOKEN) {
        const Span spelling = vocabulary_spelling(&bpe->vocabulary, unknown);
        bpe->unknown = xprintf("%.*s", (int)spelling.size, spelling.data);
    }
    return set_stages(reader, sentencepiece_stages(reader), err) && reader->keys.ok &&
           read_scores(reader, err);
}

// Special tokens

static int32_t read_special(Reader *reader, const char *key, int fallback) {
    const int32_t id = read_id(reader, key, fallback);
    if (id != NO_TOKEN)
        reader->types[id] = TOKEN_CONTROL;
    return id;
}

static void add_around(Reader *reader, Tokens *side, const char *key, int fallback) {
    const int32_t id = read_special(reader, key, fallback);
    if (id != NO_TOKEN)
        VEC_PUSH(side, id);
    else
        FIELDS_FAIL(&reader->keys, CODE_INVALID_ARGUMENT,
                    "%s names no token, but one is to be added to each text", key);
}

// GGUF does not record which added tokens take the white space after them. Phi-3's all do, but for
// three, and its chat template counts on that.
static bool strips_right(Reader *reader, Span spelling) {
    static const char *const plain[] = {"<unk>", "<s>", "<|endoftext|>"};
    for (size_t i = 0; i < COUNT_OF(plain); i++)
        if (spelling.size == strlen(plain[i]) && span_starts_with(spelling, span_of(plain[i])))
            return false;
    return strcmp(fields_string(&reader->keys, "general.architecture", ""), "phi3") == 0 &&
           strcmp(fields_string(&reader->keys, KEY("model"), ""), "llama") == 0;
}

static bool read_special_tokens(Reader *reader, Error *err) {
    Tokenizer *tokenizer = reader->tokenizer;
    tokenizer->eos_id = read_special(reader, KEY("eos_token_id"), reader->eos_id);
    read_special(reader, KEY("eot_token_id"), NO_TOKEN);
    read_special(reader, KEY("eom_token_id"), NO_TOKEN);
    if (fields_bool(&reader->keys, KEY("add_bos_token"), reader->add_bos))
        add_around(reader, &tokenizer->prefix, KEY("bos_token_id"), reader->bos_id);
    if (fields_bool(&reader->keys, KEY("add_eos_token"), false))
        add_around(reader, &tokenizer->suffix, KEY("eos_token_id"), reader->eos_id);

    bool ok = reader->keys.ok;
    for (int32_t id = 0, same_id; ok && id < reader->count; id++) {
        const TokenType type = reader->types[id];
        const bool special = type == TOKEN_CONTROL || type == TOKEN_UNKNOWN;
        if (!special && type != TOKEN_USER_DEFINED)
            continue;
        const Span spelling = vocabulary_spelling(&tokenizer->bpe.vocabulary, id);
        const AddedOptions options = {.special = special, .rstrip = strips_right(reader, spelling)};
        ok = tokenizer_add_token(tokenizer, &same_id, spelling, options, err) && reader->keys.ok;
    }
    return ok;
}

static void refuse_unsupported(Reader *reader, bool byte_level) {
    static const char *const switches[] = {KEY("remove_extra_whitespaces"),
                                           KEY("normalizer.lowercase"),
                                           KEY("normalizer.strip_accents")};
    static const char *const lists[] = {KEY("precompiled_charsmap"), KEY("suppress_tokens")};
    const char *found = NULL;
    for (size_t i = 0; i < COUNT_OF(switches); i++)
        found = fields_bool(&reader->keys, switches[i], false) ? switches[i] : found;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        found = gguf_list_size(reader->gguf, lists[i]) > 0 ? lists[i] : found;
    const char *of_other_kind = byte_level ? KEY("add_space_prefix") : KEY("normalizer.nfc");
    found = fields_bool(&reader->keys, of_other_kind, false) ? of_other_kind : found;
    if (found)
        FIELDS_FAIL(&reader->keys, CODE_UNIMPLEMENTED, "%s is not supported" ADVICE, found);
}

static bool read_tokenizer(Reader *reader, Error *err) {
    const char *model = fields_string(&reader->keys, KEY("model"), "none");
    const bool byte_level = strcmp(model, "gpt2") == 0;
    if (strcmp(model, "none") == 0 || strcmp(model, "no_vocab") == 0)
        FIELDS_FAIL(&reader->keys, CODE_NOT_FOUND, "it has no tokenizer");
    if (!byte_level && strcmp(model, "llama") != 0)
        FIELDS_FAIL(&reader->keys, CODE_UNIMPLEMENTED,
                    KEY("model") " \"%.80s\" is not supported (llama, gpt2)" ADVICE, model);
    refuse_unsupported(reader, byte_level);
    return reader->keys.ok && read_tokens(reader, err) &&
           (byte_level ? read_byte_level(reader, err) : read_sentencepiece(reader, err)) &&
           read_special_tokens(reader, err) && tokenizer_finish(reader->tokenizer, err);
}

bool gguf_tokenizer_read(Tokenizer *tokenizer, const char *file, Error *err) {
    Gguf *gguf = gguf_open(file, err);
    if (!gguf) {
        if (err->code == CODE_NOT_FOUND) // a missing part does not make it one with no tokenizer
            err->code = CODE_DATA_LOSS;
        return false;
    }
    Reader reader = {
        tokenizer, gguf, {gguf->metadata, err, true}, .bos_id = NO_TOKEN, .eos_id = NO_TOKEN};
    const bool ok = (read_tokenizer(&reader, err) || FAIL_IN(err, "%s", file)) &&
                    gguf_check_unchanged(gguf, err);
    free(reader.types);
    gguf_close(gguf);
    return ok;
}
