// Rounds a key or a value to the cache's type, and lays it into its sheet.
#include "kernels/cpu/cpu.h"

// array[i * stride] = values[i]
static void store_floats(DType type, void *array, size_t stride, const float *values,
                         size_t count) {
    if (type == DTYPE_F32)
        for (size_t i = 0; i < count; i++)
            ((float *)array)[i * stride] = values[i];
    else if (type == DTYPE_BF16)
        for (size_t i = 0; i < count; i++)
            ((uint16_t *)array)[i * stride] = float_to_bf16(values[i]);
    else
        for (size_t i = 0; i < count; i++)
            ((uint16_t *)array)[i * stride] = float_to_f16(values[i]);
}

// NaN if any value is: its bits are above those of all numbers.
static float largest_magnitude(const float *values, size_t count) {
    uint32_t top = 0;
    for (size_t i = 0; i < count; i++)
        top = MAX(top, bits_of_float(values[i]) & 0x7fffffff);
    return float_of_bits(top);
}

static uint8_t choose_factor(const float block[KV_BLOCK]) {
    const float largest = largest_magnitude(block, KV_BLOCK);
    const uint8_t codes[2] = {kv_block_factor(largest, 6), kv_block_factor(largest, 4)};
    float errors[2] = {0};
    for (int c = 0; c < 2; c++)
        for (int i = 0; i < KV_BLOCK; i++)
            errors[c] += kv_block_error(block[i], e4m3_to_float(codes[c]));
    return codes[errors[1] < errors[0]];
}

static void store_nibbles(uint8_t *codes, size_t stride, uint8_t *factors, const float *row,
                          size_t size, float scale) {
    for (size_t first = 0; first < ROUND_UP(size, PANEL); first += KV_BLOCK, factors += SHEET) {
        float block[KV_BLOCK];
        for (size_t i = 0; i < KV_BLOCK; i++)
            block[i] = first + i < size ? row[first + i] / scale : 0;
        *factors = choose_factor(block);
        const float factor = e4m3_to_float(*factors);
        for (size_t i = 0; i < KV_BLOCK; i++) {
            uint8_t *byte = &codes[nibble_byte(first + i) * stride];
            const uint8_t code = online_e2m1(block[i] / factor);
            *byte = nibble_shift(first) ? *byte | code << 4 : code;
        }
    }
}

void cpu_store_in_sheet(const Limits *limits, char *sheet, Side side, int place, const float *row,
                        float calibrated) {
    const SheetLayout layout = sheet_layout(limits);
    const KvType type = limits->kv_type;
    const size_t size = limits->heads.size, stride = side == SIDE_KEYS ? SHEET : 1;
    const size_t element = type == KV_FLOATS ? dtype_size(limits->type) : 1;
    uint8_t *codes =
        (uint8_t *)sheet + layout.codes[side] + place * (side == SIDE_KEYS ? element : layout.row);
    if (type == KV_FLOATS) {
        store_floats(limits->type, codes, stride, row, size);
        return;
    }
    const float scale = kv_row_scale(type, largest_magnitude(row, size), calibrated);
    ((uint16_t *)(sheet + layout.scales[side]))[place] = float_to_bf16(scale);
    if (type == KV_NVFP4)
        store_nibbles(codes, stride, (uint8_t *)sheet + layout.factors[side] + place, row, size,
                      scale);
    else
        for (size_t i = 0; i < size; i++)
            codes[i * stride] = kv_byte(type, row[i] / scale);
}

// A field of a sheet that is [lines][SHEET] of `size` bytes each.
static void copy_columns(char *to, const char *from, size_t lines, size_t size, int count) {
    for (size_t at = 0; at < lines * SHEET * size; at += SHEET * size)
        memcpy(to + at, from + at, count * size);
}

void cpu_copy_in_sheets(const Limits *limits, char *to, int place, const char *from, int first,
                        int count) {
    const SheetLayout layout = sheet_layout(limits);
    const size_t element = limits->kv_type == KV_FLOATS ? dtype_size(limits->type) : 1;
    memcpy(to + place * layout.row, from + first * layout.row, count * layout.row);
    copy_columns(to + layout.codes[SIDE_KEYS] + place * element,
                 from + layout.codes[SIDE_KEYS] + first * element, layout.row / element, element,
                 count);
    if (limits->kv_type == KV_FLOATS)
        return;
    const size_t scale = sizeof(uint16_t);
    copy_columns(to + layout.scales[0] + place * scale, from + layout.scales[0] + first * scale, 2,
                 scale, count);
    copy_columns(to + layout.factors[0] + place, from + layout.factors[0] + first,
                 (layout.end - layout.factors[0]) / SHEET, 1, count);
}
