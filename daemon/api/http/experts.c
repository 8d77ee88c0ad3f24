#include "daemon/api/http/experts.h"

#include <openssl/evp.h>
#include <stdio.h>

#include "daemon/api/json_out.h"

enum { HEADER_BYTES = 128, MAGIC_BYTES = 10, BASE64_PIECE = 3 << 20 };

static size_t id_bytes(const ModelConfig *config) {
    return config->mixture.experts <= 256 ? 1 : 2;
}

static size_t count_tokens(const ModelConfig *config, size_t bytes) {
    return bytes / (sizeof(uint16_t) * config->mixture.layers * config->mixture.per_token);
}

static size_t file_bytes(const ModelConfig *config, size_t tokens) {
    return tokens * config->layers * config->mixture.per_token * id_bytes(config);
}

size_t experts_text_bytes(const ModelConfig *config, size_t bytes) {
    return bytes > 0 ? file_bytes(config, count_tokens(config, bytes)) * 4 / 3 : 0;
}

// Version 1.0 of the format: a magic word, a length, and a Python dict that spaces pad to a line.
static void write_header(char *file, const ModelConfig *config, size_t tokens) {
    const char magic[MAGIC_BYTES] = {
        '\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0, HEADER_BYTES - MAGIC_BYTES, 0};
    memcpy(file, magic, sizeof magic);
    const int used =
        MAGIC_BYTES + snprintf(file + MAGIC_BYTES, HEADER_BYTES - MAGIC_BYTES,
                               "{'descr': '%s', 'fortran_order': False, 'shape': (%zu, %d, %d), }",
                               id_bytes(config) == 1 ? "|u1" : "<u2", tokens, config->layers,
                               config->mixture.per_token);
    memset(file + used, ' ', HEADER_BYTES - used);
    file[HEADER_BYTES - 1] = '\n';
}

// `out` holds zeros. Returns the end of what was written.
static char *write_tokens(char *out, const ModelConfig *config, Span routes) {
    const size_t size = id_bytes(config), ids = config->mixture.per_token;
    const char *in = routes.data;
    for (size_t token = count_tokens(config, routes.size); token > 0; token--)
        for (int layer = 0; layer < config->layers; layer++, out += ids * size)
            for (size_t i = 0; i < ids && config->kinds[layer].feed == FEED_EXPERTS; i++) {
                memcpy(out + i * size, in, size); // the low byte comes first
                in += sizeof(uint16_t);
            }
    return out;
}

void experts_put(Text *out, const ModelConfig *config, Span prompt, Span own) {
    const size_t tokens = count_tokens(config, prompt.size + own.size);
    const size_t size = HEADER_BYTES + file_bytes(config, tokens);
    char *file = NEW_ARRAY(char, size);
    write_header(file, config, tokens);
    write_tokens(write_tokens(file + HEADER_BYTES, config, prompt), config, own);

    put_json(out, "\"");
    VEC_RESERVE(out, out->count + 4 * CEIL_DIV(size, 3) + 1);
    for (size_t at = 0; at < size; at += BASE64_PIECE)
        out->count +=
            EVP_EncodeBlock((unsigned char *)out->items + out->count, (unsigned char *)file + at,
                            (int)MIN(size - at, BASE64_PIECE));
    VEC_PUSH(out, '"');
    free(file);
}
