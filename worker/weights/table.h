// A table that is too large to be a matrix, and of which a token reads a few rows. It comes in
// parts, "MODULE.shard_N.weight", and each rank keeps a run of those. Its rows are never quantized,
// and have the checkpoint's type wherever they lie.
#pragma once

#include "kernels/ngrams.h"
#include "worker/weights/format.h"
#include "worker/weights/registry.h"

typedef struct {
    const char *module;
    int rows, width;
    int parts;   // at most; all but the last have equally many rows
    DType type;  // if there is no checkpoint to tell
    int lookups; // the most rows that a step reads
    const Collective *ranks;
} TablePlan;

typedef struct Table Table;

// Declares its entries, which it must outlive. It takes no memory until a tensor comes.
Table *table_new(Registry *registry, const Survey *survey, const TablePlan *plan);
void table_free(Table *table);

NgramTable table_view(const Table *table);
NgramReader *table_reader(Table *table); // NULL unless it lies in its files
size_t table_own_bytes(const Table *table);

// Starts to fetch some of this rank's rows from the files, without waiting. NGRAM_NONE is skipped.
void table_foresee(const Table *table, const int32_t *ids, int count);
