// Whether the skinny kernel may stand in for cuBLASLt in deterministic mode.
//
// Asked to, the kernel adds a row's columns 16 at a time, first to last, on the tensor cores. That
// is what a library kernel does when it splits no sum, but NVIDIA does not promise it. So for each
// shape, both multiply the same random rows once, and their bits are compared.
#include <stdlib.h>

#include "kernels/cuda/gpu.h"
#include "kernels/sampling.h"

enum {
    LIBRARY_ROWS = 2 * MAX_SKINNY_ROWS, // so that it picks a kernel for the sizes that it will get
    COMPARED_ROWS = 8,
};

static size_t widest_input(const Limits *limits) {
    const Recurrence *shape = &limits->recurrence;
    const int mixed = MAX(limits->heads.query * MAX(limits->heads.size, limits->latent.value_size),
                          shape->groups * shape->heads * shape->value_size);
    const int joined = MAX(MAX(limits->streams.count * limits->hidden, limits->streams.rank),
                           limits->ngrams.heads * limits->ngrams.width);
    return MAX(MAX(MAX(limits->hidden, limits->intermediate), joined),
               MAX(mixed, limits->widest_projected));
}

static size_t widest_output(const Limits *limits) {
    const Recurrence *shape = &limits->recurrence;
    const int heads = FUSED_HEADS(limits->heads) * limits->heads.size;
    const int signals =
        2 * shape->groups * (shape->key_size + shape->heads * (shape->value_size + 1));
    const int mixed = MAX(heads, signals + 16 * MAX_INPUT_PARTS);
    const int mlp = MAX(2 * limits->intermediate, ROUND_UP(limits->mixture.experts, 16));
    return MAX(MAX(mixed, mlp),
               MAX(MAX(limits->streams.count, 1) * limits->hidden, limits->vocab_shard));
}

size_t gpu_trial_bytes(const Limits *limits) {
    return LIBRARY_ROWS *
           (widest_input(limits) * sizeof(uint16_t) + widest_output(limits) * sizeof(float));
}

// Fills the first COMPARED_ROWS rows with values from -1 to 1. `host` is room for twice as many.
static bool put_random(Gpu *gpu, void *rows, DType type, int width, float *host) {
    const size_t count = (size_t)COMPARED_ROWS * width;
    for (size_t i = 0; i < count; i++)
        host[i] = (float)sampling_bits(width, (int32_t)i) * 0x1p-31F - 1;
    convert_floats(host + count, type, host, DTYPE_F32, count);
    return gpu_upload(&gpu->base, rows, host + count, count * dtype_size(type), &gpu->queue.fault);
}

static bool try_both(Gpu *gpu, Product product, float *host, char *expected) {
    const Matrix *matrix = &product.matrix;
    const size_t count = (size_t)COMPARED_ROWS * matrix->rows;
    const size_t bytes = count * dtype_size(product.output_type);
    Error *fault = &gpu->queue.fault;
    char *input = gpu->workspace.product_scratch;
    product.input = input;
    product.output = input + LIBRARY_ROWS * widest_input(&gpu->limits) * sizeof(uint16_t);
    product.output_stride = matrix->rows;
    product.count = LIBRARY_ROWS;
    if (!put_random(gpu, input, matrix->type, matrix->cols, host) ||
        !put_random(gpu, product.output, product.output_type, matrix->rows, host))
        return false;
    products_run(gpu->products, &gpu->queue, &product, NULL);
    if (!gpu_download(&gpu->base, expected, product.output, bytes, fault) ||
        !put_random(gpu, product.output, DTYPE_F32, matrix->rows, host))
        return false;

    const SkinnyArgs args = {
        .type = matrix->type,
        .kind = product.add ? SKINNY_ADD : SKINNY_STORE,
        .count = COMPARED_ROWS,
        .cols = matrix->cols,
        .input = product.input,
        .weights = {matrix->data},
        .output = product.output,
        .width = matrix->rows,
        .in_order = true,
    };
    launch_skinny(&gpu->queue, &args);
    if (!gpu_download(&gpu->base, host, product.output, count * sizeof *host, fault))
        return false;
    convert_floats(host + count, product.output_type, host, DTYPE_F32, count);
    return memcmp(host + count, (const void *)expected, bytes) == 0;
}

bool gpu_sums_agree(Gpu *gpu, const Matrix *matrix, DType output_type, bool add) {
    if (!gpu->queue.variant.check_order)
        return true;
    for (const Trial *trial = gpu->trials; trial < gpu->trials + gpu->trial_count; trial++)
        if (trial->rows == matrix->rows && trial->cols == matrix->cols &&
            trial->output_type == output_type && trial->add == add)
            return trial->agree;
    if (gpu->trial_count == MAX_TRIALS || gpu->capturing || queue_failed(&gpu->queue) ||
        (size_t)matrix->rows > widest_output(&gpu->limits))
        return false;

    const size_t count = (size_t)COMPARED_ROWS * MAX(matrix->rows, matrix->cols);
    float *host = calloc(3 * count, sizeof *host);
    if (!host)
        return false;
    const Product product = {.output_type = output_type, .matrix = *matrix, .add = add};
    const bool agree = try_both(gpu, product, host, (char *)(host + 2 * count));
    free(host);
    gpu->trials[gpu->trial_count++] = (Trial){matrix->rows, matrix->cols, output_type, add, agree};
    return agree;
}
