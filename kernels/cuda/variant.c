#include "kernels/cuda/variant.h"

#include <stdlib.h>
#include <string.h>

#include "common/number.h"

static bool apply(Variant *variant, const char *text, int length, Error *err) {
    const struct {
        const char *name;
        int *value, least, most;
    } settings[] = {
        {"wgmma_prefill=", &variant->wgmma_prefill, 0, 1},
        {"wgmma_decode=", &variant->wgmma_decode, 0, 1},
        {"stream_codes=", &variant->stream_codes, 0, 1},
        {"chain=", &variant->chain, 0, 1},
        {"skinny_rows=", &variant->skinny_rows, 0, MAX_SKINNY_ROWS},
        {"prefetch_kib=", &variant->prefetch_kib, 0, 1024},
        {"check_order=", &variant->check_order, 0, 1},
        {"sampler_blocks=", &variant->sampler_blocks, 0, MAX_CLUSTER},
        {"streamed_rows=", &variant->streamed_rows, 0, 1 << 20},
        {"fp8_products=", &variant->fp8_products, 0, 1},
        {"decoded_kib=", &variant->decoded_kib, 1, 1 << 20},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        const char *name = settings[i].name;
        if (strncmp(text, name, strlen(name)) != 0)
            continue;
        char *end;
        const long value = strtol(text + strlen(name), &end, 10);
        if (end == text + strlen(name) || end != text + length || value < settings[i].least ||
            value > settings[i].most)
            return FAIL(err, CODE_INVALID_ARGUMENT,
                        "ROUSE_CUDA_VARIANT has \"%.*s\", which needs a number from %d to %d",
                        length, text, settings[i].least, settings[i].most);
        *settings[i].value = (int)value;
        return true;
    }
    return FAIL(err, CODE_INVALID_ARGUMENT,
                "ROUSE_CUDA_VARIANT has \"%.*s\", which is no NAME=NUMBER of docs/cuda.md", length,
                text);
}

bool variant_read(Variant *variant, Error *err) {
    *variant = (Variant){
        .wgmma_prefill = 1,
        .wgmma_decode = 1,
        .stream_codes = 1,
        .chain = 1,
        .skinny_rows = MAX_SKINNY_ROWS,
        .prefetch_kib = 96,
        .check_order = 1,
        .streamed_rows = 128,
        .fp8_products = 1,
        .decoded_kib = 128 << 10,
    };
    for (const char *text = getenv("ROUSE_CUDA_VARIANT"); text && *text;) {
        const int length = (int)strcspn(text, ",");
        if (!apply(variant, text, length, err))
            return false;
        text += length + (text[length] == ',');
    }
    return true;
}
