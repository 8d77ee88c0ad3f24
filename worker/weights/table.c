#include "worker/weights/table.h"

#include "common/clock.h"
#include "common/log.h"
#include "worker/weights/keeper.h"
#include "worker/weights/table_file.h"

#define CHUNK_BYTES (4 * MIB) // that are converted, or hashed, at a time

enum {
    // A disk is fast only with many reads under way. Each costs the host microseconds to start.
    READ_THREADS = 8,
    FEW_READS = 1024,
    COMPLAINT_SECONDS = 10, // between two in the log
};

typedef struct {
    Table *table;
    const Entry *entry;
    int own; // its place among this rank's parts, or -1
    FilePart source;
    bool is_used, is_sound; // in the read that is under way
} Part;

struct Table {
    NgramReader reader; // first, since it is `self` to its own call
    Backend *backend;
    Placement placement;
    NgramTable view; // with no address
    size_t row_bytes;
    Part *parts;
    int part_count;
    Range own;
    int lookups;
    char *host; // the rows on the host, or the reader's buffers
    size_t host_bytes;
    double next_complaint;
};

static Part *part_of(const Table *table, int32_t id) {
    return &table->parts[table->own.first + id / table->view.part_rows];
}

static size_t offset_of(const Table *table, int32_t id) {
    return (size_t)(id % table->view.part_rows) * table->row_bytes;
}

static size_t part_bytes(const Part *part) {
    return part->own < 0 ? 0 : part->entry->slice.whole.sizes[0] * part->table->row_bytes;
}

// Reading from files.

void table_foresee(const Table *table, const int32_t *ids, int count) {
#pragma omp parallel for num_threads(READ_THREADS) if (count > FEW_READS)
    for (int i = 0; i < count; i++)
        if (ids[i] != NGRAM_NONE)
            file_part_foresee(&part_of(table, ids[i])->source, offset_of(table, ids[i]),
                              table->row_bytes);
}

static void complain(Table *table, const Error *err) {
#pragma omp critical(table_complaint)
    if (clock_seconds() >= table->next_complaint) {
        table->next_complaint = clock_seconds() + COMPLAINT_SECONDS;
        log_error("requests that need these rows of the table of n-grams fail: %s", err->message);
    }
}

// Bytes of all ones are NaN in every type, and so fail only the sequence that asked for the row.
static void read_rows(void *self) {
    Table *table = self;
    const int32_t count = table->reader.ids[0], *ids = table->reader.ids + 1;
    const size_t bytes = table->row_bytes;
    char *rows = table->reader.rows;
    table_foresee(table, ids, count);
#pragma omp parallel for num_threads(READ_THREADS) if (count > FEW_READS)
    for (int i = 0; i < count; i++) {
        Error err;
        if (ids[i] == NGRAM_NONE ||
            file_part_read(rows + i * bytes, &part_of(table, ids[i])->source,
                           offset_of(table, ids[i]), bytes, &err))
            continue;
        memset(rows + i * bytes, 0xff, bytes);
        complain(table, &err);
    }
    for (int i = 0; i < table->own.count; i++)
        table->parts[table->own.first + i].is_used = false;
    for (int i = 0; i < count; i++) {
        if (ids[i] == NGRAM_NONE)
            continue;
        Part *part = part_of(table, ids[i]);
        Error err;
        if (!part->is_used) {
            part->is_used = true;
            part->is_sound = file_part_check(&part->source, &err);
            if (!part->is_sound)
                complain(table, &err);
        }
        if (!part->is_sound)
            memset(rows + i * bytes, 0xff, bytes);
    }
}

// Taking tensors in.

static bool check_part(const Entry *entry, const Tensor *tensor, Error *err) {
    const Table *table = ((const Part *)entry->context)->table;
    if (!entry_check_vector(entry, tensor, err))
        return false;
    if (dtype_size(tensor->type) == 1)
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "tensor %s: a table of n-grams in %.40s is not supported", tensor->name,
                    tensor->type_name);
    if (table->placement != PLACEMENT_FILE)
        return true;
    if (!tensor->data)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "tensor %s can come only from a folder, because of --ngram-table=file",
                    tensor->name);
    return tensor->type == table->view.type ||
           FAIL(err, CODE_INVALID_ARGUMENT,
                "tensor %s has type %.40s, but --ngram-table=file reads %s", tensor->name,
                tensor->type_name, dtype_name(table->view.type));
}

static bool take_host_memory(Table *table, Error *err) {
    Backend *backend = table->backend;
    if (table->host || table->host_bytes == 0)
        return true;
    table->host = backend->is_host ? xcalloc(table->host_bytes, 1)
                                   : backend->ops->pin(backend, table->host_bytes, err);
    if (!table->host)
        return FAIL_IN(err, "keeping %s for the table of n-grams on the host; see --ngram-table",
                       byte_size(table->host_bytes).text);
    if (table->placement == PLACEMENT_FILE)
        table->reader = (NgramReader){read_rows,
                                      (int32_t *)table->host + table->host_bytes / sizeof(int32_t) -
                                          table->lookups - 1,
                                      table->host};
    return true;
}

static bool store_chunk(const Part *part, const Values *values, char *buffers, Error *err) {
    const Table *table = part->table;
    Backend *backend = table->backend;
    const DType type = table->view.type;
    const char *from = values->data;
    if (values->on_device) {
        if (!backend->ops->download(backend, buffers, from,
                                    values->count * dtype_size(values->type), err))
            return false;
        from = buffers;
    }
    if (values->type != type) {
        convert_floats(buffers + CHUNK_BYTES, type, from, values->type, values->count);
        from = buffers + CHUNK_BYTES;
    }
    const size_t offset = values->first * dtype_size(type),
                 bytes = values->count * dtype_size(type);
    if (table->placement == PLACEMENT_DEVICE)
        return backend->ops->upload(backend, (char *)part->entry->data + offset, from, bytes, err);
    memcpy(table->host + part->own * table->view.part_stride + offset, from, bytes);
    return true;
}

static bool store_part(Backend *backend, const Entry *entry, const Values *values, Error *err) {
    (void)backend;
    Part *part = (Part *)entry->context;
    if (!take_host_memory(part->table, err))
        return false;
    if (part->own < 0)
        return true;
    if (part->table->placement == PLACEMENT_FILE)
        return values->first > 0 ||
               file_part_open(&part->source, values->data, &part[-(part->own > 0)].source, err);

    const size_t chunk = CHUNK_BYTES / sizeof(double);
    char *buffers = xcalloc(2, CHUNK_BYTES);
    bool ok = true;
    for (size_t done = 0; ok && done < values->count; done += chunk) {
        const Values some = {values->first + done, MIN(chunk, values->count - done),
                             values->data + done * dtype_size(values->type), values->type,
                             values->on_device};
        ok = store_chunk(part, &some, buffers, err);
    }
    free(buffers);
    return ok;
}

static bool hash_part(XXH128_hash_t *hash, const Entry *entry, Error *err) {
    const Part *part = entry->context;
    const Table *table = part->table;
    const size_t total = part_bytes(part);
    if (table->placement == PLACEMENT_HOST || total == 0) {
        *hash = XXH3_128bits(total ? table->host + part->own * table->view.part_stride : "", total);
        return true;
    }
    char *chunk = xcalloc(CHUNK_BYTES, 1);
    XXH3_state_t *state = XXH3_createState();
    XXH3_128bits_reset(state);
    bool ok = true;
    for (size_t at = 0; ok && at < total; at += CHUNK_BYTES) {
        const size_t bytes = MIN(CHUNK_BYTES, total - at);
        ok = file_part_read(chunk, &part->source, at, bytes, err);
        XXH3_128bits_update(state, chunk, bytes);
    }
    *hash = XXH3_128bits_digest(state);
    XXH3_freeState(state);
    free(chunk);
    return ok && file_part_check(&part->source, err);
}

// Declaring.

static DType type_of(const Survey *survey, const TablePlan *plan) {
    DType type = plan->type;
    for (int whole = 0; survey->checkpoint && whole < 2; whole++) {
        char *name = xprintf("%s%s.weight", plan->module, whole ? "" : ".shard_0");
        const Tensor *tensor = checkpoint_find(survey->checkpoint, name);
        type = tensor && tensor->has_type && tensor->type <= DTYPE_F16 ? tensor->type : type;
        free(name);
    }
    return type;
}

// Off the device, a table costs a sleep nothing, so it is kept as scales are.
static void declare_parts(Table *table, Registry *registry, const TablePlan *plan) {
    static const Keeper on_device = {check_part, store_part},
                        elsewhere = {check_part, store_part, hash_part, .is_required = true};
    const bool is_on_device = table->placement == PLACEMENT_DEVICE;
    const int part_rows = table->view.part_rows;
    for (int i = 0; i < table->part_count; i++) {
        Entry *entry = registry_add(registry, is_on_device ? CLASS_WEIGHT : CLASS_SCALE, 0,
                                    "%s.shard_%d.weight", plan->module, i);
        const int own = i - table->own.first;
        table->parts[i] = (Part){table, entry, own >= 0 && own < table->own.count ? own : -1};
        entry->slice.whole = (Shape){2, {MIN(part_rows, plan->rows - i * part_rows), plan->width}};
        entry->keeper = is_on_device ? &on_device : &elsewhere;
        entry->context = &table->parts[i];
        entry->bytes = is_on_device ? part_bytes(&table->parts[i]) : 0;
    }
    if (plan->rows % part_rows != 0)
        return;
    char *name = xprintf("%s.weight", plan->module); // as transformers' module has it
    Bundle *whole = names_add_bundle(&registry->names, name, (Shape){2, {plan->rows, plan->width}},
                                     (Shape){2, {part_rows, plan->width}});
    for (int i = 0; i < table->part_count; i++)
        VEC_PUSH(&whole->parts, table->parts[i].entry->name);
    free(name);
}

Table *table_new(Registry *registry, const Survey *survey, const TablePlan *plan) {
    const int part_rows = CEIL_DIV(plan->rows, plan->parts),
              parts = CEIL_DIV(plan->rows, part_rows);
    const int first = parts * plan->ranks->rank / plan->ranks->ranks;
    const int end = parts * (plan->ranks->rank + 1) / plan->ranks->ranks;
    const DType type = type_of(survey, plan);
    const size_t row_bytes = plan->width * dtype_size(type);
    const int rows =
        first < end ? (int)MIN((int64_t)end * part_rows, plan->rows) - first * part_rows : 0;
    Table *table = NEW(Table);
    *table = (Table){
        .backend = registry->backend,
        .placement = survey->placement,
        .view = {NULL, type, ROUND_UP(part_rows * row_bytes, ENTRY_ALIGNMENT), part_rows,
                 first * part_rows, rows},
        .row_bytes = row_bytes,
        .parts = NEW_ARRAY(Part, parts),
        .part_count = parts,
        .own = {first, end - first},
        .lookups = plan->lookups,
    };
    if (table->placement == PLACEMENT_HOST)
        table->host_bytes = table->own.count * table->view.part_stride;
    if (table->placement == PLACEMENT_FILE)
        table->host_bytes = ROUND_UP(plan->lookups * row_bytes, ENTRY_ALIGNMENT) +
                            (plan->lookups + 1) * sizeof(int32_t);
    declare_parts(table, registry, plan);
    return table;
}

void table_free(Table *table) {
    Backend *backend = table->backend;
    Error ignored;
    if (backend->is_host) {
        free(table->host);
    } else if (table->host) {
        backend->ops->finish(backend, &ignored);
        backend->ops->unpin(backend, table->host, table->host_bytes);
    }
    for (int i = 0; i < table->part_count; i++)
        file_part_close(&table->parts[i].source);
    free(table->parts);
    free(table);
}

NgramTable table_view(const Table *table) {
    NgramTable view = table->view;
    if (table->own.count > 0 && table->placement != PLACEMENT_FILE)
        view.data = table->placement == PLACEMENT_HOST ? table->host
                                                       : table->parts[table->own.first].entry->data;
    return view;
}

NgramReader *table_reader(Table *table) {
    return table->placement == PLACEMENT_FILE ? &table->reader : NULL;
}

size_t table_own_bytes(const Table *table) {
    return table->view.rows * table->row_bytes;
}
