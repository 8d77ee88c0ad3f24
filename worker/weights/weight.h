// A rank's share of one matrix of the model. Its planes lie in the entries of the tensors that fill
// them. A tensor that is fused on disk fills several weights.
#pragma once

#include "worker/weights/format.h"
#include "worker/weights/registry.h"

typedef struct {
    char *module;
    Format format;
    Matrix matrix; // with no addresses
    int rows;      // that the tensor fills; the rest are zeros
    int leaf;      // see Ops.admit
    struct {
        const Entry *entry;
        size_t offset;
    } planes[PLANE_COUNT];
} Weight;

enum { MAX_FUSED = 5 }; // Mamba's in_proj

// What becomes of a matrix's tensor.
struct Intake {
    const Source *source; // lies in the first weight
    const Weight *weights[MAX_FUSED];
    int count;
};

// Which part of a module a weight holds.
typedef struct {
    Range rows, cols;
    int stored_rows; // rows.count, or more for padding
    int leaf;        // see Ops.admit
} Share;

// Declares entries for the format's tensors, or grows them. The weight must outlive them.
Weight *weight_new(Registry *registry, const Module *module, const Format *format, Share share,
                   Error *err);
void weight_free(Weight *weight);

// Lets another back end than the registry's multiply by it too.
bool weight_admit(const Weight *weight, Backend *backend, Error *err);

static inline Matrix weight_matrix(const Weight *weight) {
    Matrix matrix = weight->matrix;
    for (int plane = 0; plane < PLANE_COUNT; plane++)
        if (weight->planes[plane].entry)
            matrix.planes[plane] =
                (char *)weight->planes[plane].entry->data + weight->planes[plane].offset;
    matrix.data = matrix.planes[PLANE_CODES];
    return matrix;
}
