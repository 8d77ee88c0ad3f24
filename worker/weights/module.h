// A whole matrix of the checkpoint.
#pragma once

#include <stdbool.h>

// A table, such as the embedding or a router, is never quantized online.
typedef enum { USE_LINEAR, USE_HEAD, USE_TABLE } ModuleUse;

typedef struct {
    const char *name; // without ".weight"
    int rows, cols;
    ModuleUse use;
    bool has_bias;
} Module;
