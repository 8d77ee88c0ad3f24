// Writes tensors as safetensors files, and if they are several, their index.
#pragma once

#include "common/alloc.h"
#include "common/checkpoint/tensor.h"
#include "daemon/cli/calibration/draft.h"

typedef struct {
    char *name;            // owned
    const char *type_name; // as safetensors spells it
    Shape shape;
    size_t bytes;
    // With a source and no floats, it is a copy; with floats alone, it is those. With both, it is
    // the source's matrix in E4M3, and the floats are the scales of its rows.
    const Tensor *source;
    float *floats; // owned
} OutTensor;

typedef VEC(OutTensor) OutTensors;

bool shards_write(Draft *draft, const OutTensors *tensors, Error *err);
void out_tensors_clear(OutTensors *tensors);

// One row of a matrix of any float type.
static inline void tensor_read_row(float *out, const Tensor *matrix, int64_t row) {
    const size_t cols = matrix->shape.sizes[1];
    convert_floats(out, DTYPE_F32,
                   (const char *)matrix->data + row * cols * dtype_size(matrix->type), matrix->type,
                   cols);
}
