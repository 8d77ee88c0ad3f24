// How one matrix of the model is stored: in which tensors of the checkpoint, and in what encoding
// on the device. The tensors that are there decide it, since ignore lists are often wrong.
#pragma once

#include "common/checkpoint/config.h"
#include "common/checkpoint/safetensors.h"
#include "kernels/encoding.h"
#include "worker/weights/online.h"

typedef enum {
    READ_FLOATS,  // a matrix of any float type, which is cast
    READ_ROUNDED, // the same, which is first rounded as Source.rounding says
    READ_ONLINE,  // the same, which is quantized into all planes
    READ_BLOCKS,  // GGUF's, into all planes
    READ_BYTES,   // one for each value of a plane; signed ones get 128 added
    READ_BITS,    // values of Encoding.bits, in little-endian streams
    READ_SCALES,
    READ_GROUPS,
    READ_INPUT_SCALE,

    // The rest fill nothing. The last three are only checked, to be what Rouse takes them for.
    READ_NOTHING,
    READ_ZEROS,
    READ_MIDPOINTS,      // the zeros of a symmetric GPTQ, in either version
    READ_ORDERED_GROUPS, // column k is in group k / Encoding.group
} Reading;

typedef struct {
    const char *suffix; // of the tensor's name, after the module's; static
    Reading reading;
    Plane plane;
    Shape shape;
    DType type; // that it must have; DTYPE_COUNT for any float type
    BlockType blocks;
    bool is_scale;   // it outlives a sleep, and an update may lack it
    bool transposed; // it is [column][row]
    // Of READ_BITS:
    bool along_rows;  // a stream has one value of each row, and not of each column
    bool interleaved; // a word has the values 0, 2, 4, 6, 1, 3, 5, 7
    // Of READ_SCALES:
    bool is_divisor;
    // Of READ_ROUNDED:
    CodeKind rounding;
} Source;

enum { MAX_SOURCES = 10 };

typedef struct {
    Encoding encoding;
    DType type; // see Matrix
    Source sources[MAX_SOURCES];
    int source_count;
    char name[64]; // for people
} Format;

// Where a table of n-grams lies.
typedef enum { PLACEMENT_DEVICE, PLACEMENT_HOST, PLACEMENT_FILE } Placement;

// All that decides the formats of a model. It borrows.
typedef struct {
    const Checkpoint *checkpoint; // NULL if its tensors are to be guessed from `declared`
    const QuantConfig *declared;
    const Online *online;
    DType type; // of matrices that stay floats
    Placement placement;
} Survey;

bool format_find(Format *format, const Survey *survey, const Module *module, Error *err);

// Whether the tensor has the source's type and shape. If it has its data, also those of its values
// that are quick to check.
bool source_check(const Source *source, const Encoding *encoding, const Tensor *tensor, Error *err);

static inline bool source_takes_floats(const Source *source) {
    return source->reading <= READ_ONLINE;
}

static inline bool source_fills(const Source *source) {
    return source->reading < READ_NOTHING;
}
