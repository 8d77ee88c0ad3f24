// Seeded random matrices in each encoding, and their weights by a plain reading of encoding.h in
// double precision, which shares no code with the kernels.
#pragma once

#include "tests/ops/rig.h"

typedef struct {
    const char *name;
    Encoding encoding;
    double bits; // for each weight in a checkpoint with long rows
} Format;

extern const Format FORMATS[];
extern const int FORMAT_COUNT;

// One of those, or "16-bit".
const Encoding *encoding_named(const char *name);

typedef struct {
    Matrix matrix;
    double *weights; // [rows][cols]; the caller frees them
} Coded;

// The input scale of matrices that have one. It leaves room for inputs up to 56.
#define CODED_INPUT_SCALE 0.125F

// Admits a matrix of this shape and encoding, and gives it planes of zero bytes.
Matrix coded_admit(Rig *rig, Matrix matrix);

// The same, and writes it. Its outputs are about as large as its inputs.
Coded coded_make(Rig *rig, Matrix shape, uint64_t seed);

// Its two halves: writes the planes of a quantized matrix, and gives a weight of the whole tensor.
void coded_write(Rig *rig, const Matrix *matrix, uint64_t seed);
double coded_weight(const Matrix *matrix, uint64_t seed, int row, int col);

// Gives the back end the workspace that the admitted matrices need.
void coded_attach(Rig *rig);
