#include "worker/weights/loader.h"

#include "worker/weights/keeper.h"
#include "worker/weights/unpack.h"

struct Arrival {
    char *name;          // as the entries spell it
    Entry *entry;        // NULL for a tensor that is taken and ignored
    const Entry *filler; // of one that fills nothing, but whose values are yet to be checked
    bool refused;        // it can never be written
    Tensor tensor;       // as announced, with no data
    size_t received;
    char *gathered; // the pieces so far, of a tensor that is taken whole
    // A stream cannot be read twice, so tied tensors are compared by what each leaves in the entry.
    bool has_twin_hash;
    XXH128_hash_t twin_hash;
    UT_hash_handle hh;
};

TensorName loader_respell(const Loader *loader, const char *name) {
    return names_respell(&loader->registry->names, name);
}

static bool is_alias(const Loader *loader, const char *name) {
    return loader->alias.name && strcmp(loader_respell(loader, name).text, loader->alias.name) == 0;
}

static Entry *entry_for(const Loader *loader, const char *name) {
    const TensorName plain = loader_respell(loader, name);
    Entry *entry = registry_find(loader->registry,
                                 is_alias(loader, name) ? loader->alias.original : plain.text);
    return entry && entry_is_tensor(entry) ? entry : NULL;
}

// Old checkpoints carry rope tables, which are derived here from the config. Of attention's scales
// only a quantized cache's have a use, and it does without them.
static bool is_known_extra(const Loader *loader, const Tensor *tensor) {
    static const char *const endings[] = {"k_scale",       "v_scale",      "q_scale",
                                          "kv_scale",      "output_scale", "prob_output_scale",
                                          "k_zero_point",  "v_zero_point", "q_zero_point",
                                          "k_bias",        "v_bias",       "k_global_scale",
                                          "v_global_scale"};
    const bool in_attention =
        strstr(tensor->name, ".self_attn.") || strstr(tensor->name, ".mixer.");
    for (size_t i = 0; in_attention && i < COUNT_OF(endings); i++)
        if (strcmp(strrchr(tensor->name, '.') + 1, endings[i]) == 0)
            return true;
    return strstr(tensor->name, ".rotary_emb.") ||
           names_is_extra(&loader->registry->names, tensor->name);
}

static bool check_tensor(const Entry *entry, const Tensor *tensor, Error *err) {
    const Intake *intake = entry->intake;
    if (entry->keeper)
        return entry->keeper->check(entry, tensor, err);
    return intake ? source_check(intake->source, &intake->weights[0]->matrix.encoding, tensor, err)
                  : entry_check_vector(entry, tensor, err);
}

// The entry of a tensor that a format has, but that fills nothing.
static const Entry *find_filler(const Loader *loader, const Tensor *tensor) {
    const Entry *entry = registry_find(loader->registry, loader_respell(loader, tensor->name).text);
    return entry && entry->intake && !source_fills(entry->intake->source) ? entry : NULL;
}

static bool is_quantized(const Entry *entry) {
    return entry && entry->intake && entry->intake->source->reading != READ_FLOATS;
}

bool loader_takes_whole(const Loader *loader, const char *name) {
    const Bundle *bundle = names_find_bundle(&loader->registry->names, name);
    return is_quantized(entry_for(loader, bundle ? bundle->parts.items[0] : name));
}

static int by_text(const void *left, const void *right) {
    return strcmp(left, right);
}

// `names` is sorted.
static void list_lacking(NameList *lacking, const Loader *loader, const TensorName *names,
                         size_t count) {
    for (const Entry *entry = loader->registry->entries; entry; entry = entry->hh.next) {
        const bool needed = entry_is_required(entry) || (entry_is_tensor(entry) && !entry->valid);
        if (!needed || bsearch(entry->name, names, count, sizeof *names, by_text))
            continue;
        if (!loader->alias.name || entry != entry_for(loader, loader->alias.name) ||
            !bsearch(loader->alias.name, names, count, sizeof *names, by_text))
            name_list_add(lacking, entry->name);
    }
}

static bool check_list(const Loader *loader, const Tensor *tensors, size_t count, bool whole,
                       Error *err) {
    NameList unread = {0}, lacking = {0}, repeated = {0};
    for (size_t i = 0; i < count; i++) {
        const Entry *entry = entry_for(loader, tensors[i].name);
        entry = entry ? entry : find_filler(loader, &tensors[i]);
        if (entry && !check_tensor(entry, &tensors[i], err))
            return false;
        if (!entry && !is_known_extra(loader, &tensors[i]))
            name_list_add(&unread, tensors[i].name);
    }
    TensorName *names = NEW_ARRAY(TensorName, count);
    for (size_t i = 0; i < count; i++)
        names[i] = loader_respell(loader, tensors[i].name);
    qsort(names, count, sizeof *names, by_text);
    for (size_t i = 1; i < count; i++)
        if (strcmp(names[i - 1].text, names[i].text) == 0)
            name_list_add(&repeated, names[i].text);
    const char *repeated_text = name_list_text(&repeated);
    if (whole)
        list_lacking(&lacking, loader, names, count);
    free(names);

    const char *source = whole ? "checkpoint" : "update";
    if (lacking.count > 0 && unread.count > 0)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "the checkpoint lacks %s, and has %s that the model does not read",
                    name_list_text(&lacking), name_list_text(&unread));
    if (lacking.count > 0)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the checkpoint lacks %s",
                    name_list_text(&lacking));
    if (unread.count > 0)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the %s has %s that the model does not read",
                    source, name_list_text(&unread));
    return repeated.count == 0 ||
           FAIL(err, CODE_INVALID_ARGUMENT, "the %s has %s more than once", source, repeated_text);
}

bool loader_check(const Loader *loader, const Tensor *tensors, size_t count, bool whole,
                  Error *err) {
    Tensors parts = {0};
    const bool ok = names_unbundle(&parts, &loader->registry->names, tensors, count, err) &&
                    check_list(loader, parts.items, parts.count, whole, err);
    VEC_FREE(&parts);
    return ok;
}

static Arrival *find_arrival(const Loader *loader, const char *name) {
    const TensorName plain = loader_respell(loader, name);
    Arrival *arrival;
    HASH_FIND_STR(loader->arrivals, plain.text, arrival);
    return arrival;
}

void loader_expect(Loader *loader, const Tensor *tensors, size_t count) {
    Tensors parts = {0};
    Error ignored;
    names_unbundle(&parts, &loader->registry->names, tensors, count, &ignored);
    for (size_t i = 0; i < parts.count; i++) {
        const Tensor *tensor = &parts.items[i];
        Entry *entry = entry_for(loader, tensor->name);
        const Entry *filler = find_filler(loader, tensor);
        if (!entry && !filler && !is_known_extra(loader, tensor))
            continue;
        Arrival *arrival = find_arrival(loader, tensor->name);
        if (!arrival) {
            arrival = NEW(Arrival);
            *arrival = (Arrival){.name = xstrdup(loader_respell(loader, tensor->name).text),
                                 .entry = entry};
            HASH_ADD_KEYPTR(hh, loader->arrivals, arrival->name, strlen(arrival->name), arrival);
        }
        arrival->refused =
            (entry || filler) && !check_tensor(entry ? entry : filler, tensor, &ignored);
        arrival->filler = filler && filler->intake->source->reading != READ_NOTHING ? filler : NULL;
        arrival->tensor = *tensor;
        arrival->tensor.name = arrival->tensor.type_name = arrival->name;
        arrival->tensor.data = NULL;
        arrival->received = 0;
    }
    VEC_FREE(&parts);
}

static bool is_complete(const Arrival *arrival) {
    return !arrival->refused && arrival->received == arrival->tensor.bytes;
}

// The same entry under its other name, if the update has announced that too.
static Arrival *twin_of(const Loader *loader, const Arrival *arrival) {
    if (is_alias(loader, arrival->name))
        return find_arrival(loader, loader->alias.original);
    if (loader->alias.name && strcmp(arrival->name, loader->alias.original) == 0)
        return find_arrival(loader, loader->alias.name);
    return NULL;
}

bool loader_refuse_alias(const Loader *loader, Error *err) {
    return FAIL(err, CODE_INVALID_ARGUMENT,
                "config.json ties %s to %s, but the two differ; to use both, pass --hf-overrides "
                "'{\"tie_word_embeddings\": false}'",
                loader->alias.name, loader->alias.original);
}

static bool begin_tensor(Loader *loader, Arrival *arrival, Error *err) {
    Registry *registry = loader->registry;
    Entry *entry = arrival->entry;
    const Arrival *twin = twin_of(loader, arrival);
    if (twin && twin->received > 0 && !is_complete(twin))
        return FAIL(err, CODE_INVALID_ARGUMENT, "it is tied to %s, whose pieces must end first",
                    twin->name);
    arrival->has_twin_hash = twin && is_complete(twin) && entry->valid;
    if (arrival->has_twin_hash && !entry_hash(&arrival->twin_hash, registry, entry, err))
        return false;

    // A valid entry's padding is zero already.
    const bool fresh = !entry->valid;
    loader->touched = true;
    loader->touched_scales |=
        entry_scales_weights(entry) && (!entry->keeper || entry->keeper->is_required);
    registry_set_valid(registry, entry, false);
    return !fresh ||
           registry->backend->ops->fill(registry->backend, entry->data, 0, entry->bytes, err);
}

static bool end_tensor(Loader *loader, Arrival *arrival, Error *err) {
    if (arrival->has_twin_hash) {
        XXH128_hash_t hash;
        if (!entry_hash(&hash, loader->registry, arrival->entry, err))
            return false;
        arrival->refused = !XXH128_isEqual(hash, arrival->twin_hash);
        if (arrival->refused)
            return loader_refuse_alias(loader, err);
    }
    registry_set_valid(loader->registry, arrival->entry, true);
    return true;
}

// Scales and transposed codes need the whole tensor. One that comes in pieces waits on the host.
static bool gather(Backend *backend, Arrival *arrival, const Piece *piece, Error *err) {
    const Entry *entry = arrival->filler ? arrival->filler : arrival->entry;
    const Intake *intake = entry->intake;
    Tensor tensor = arrival->tensor;
    const bool readable = !piece->on_device || intake->source->reading == READ_ONLINE;
    const bool in_place = piece->bytes == tensor.bytes && readable;
    if (!in_place) {
        if (piece->offset == 0) {
            free(arrival->gathered);
            arrival->gathered = malloc(tensor.bytes);
        }
        if (!arrival->gathered)
            return FAIL(err, CODE_RESOURCE_EXHAUSTED, "the host has no room for its %zu bytes",
                        tensor.bytes);
        char *to = arrival->gathered + piece->offset;
        if (!piece->on_device)
            memcpy(to, piece->data, piece->bytes);
        else if (!backend->ops->download(backend, to, piece->data, piece->bytes, err))
            return false;
        if (piece->offset + piece->bytes < tensor.bytes)
            return true;
    }
    tensor.data = in_place ? piece->data : arrival->gathered;
    const bool ok = check_tensor(entry, &tensor, err) &&
                    (arrival->filler || unpack_tensor(backend, intake, &tensor, piece->stride,
                                                      in_place && piece->on_device, err));
    free(arrival->gathered);
    arrival->gathered = NULL;
    return ok;
}

static bool write_piece(Loader *loader, Arrival *arrival, const Piece *piece, Error *err) {
    if (!arrival || arrival->refused)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the update has not announced it");
    if (piece->offset != arrival->received ||
        piece->bytes > arrival->tensor.bytes - arrival->received)
        return FAIL(err, CODE_INVALID_ARGUMENT,
                    "got %zu bytes at offset %zu, when %zu of its %zu bytes had come", piece->bytes,
                    piece->offset, arrival->received, arrival->tensor.bytes);
    Backend *backend = loader->registry->backend;
    if (arrival->filler && piece->bytes > 0 && !gather(backend, arrival, piece, err))
        return false;
    Entry *entry = arrival->entry;
    if (!entry || piece->bytes == 0) {
        arrival->received += piece->bytes;
        return true;
    }
    const size_t size = arrival->tensor.blocks ? 1 : dtype_size(arrival->tensor.type);
    if (piece->bytes % size != 0 || (piece->on_device && (uintptr_t)piece->data % size != 0))
        return FAIL(err, CODE_INVALID_ARGUMENT, "a piece is not aligned to its %s values",
                    dtype_name(arrival->tensor.type));
    if (!loader->registry->regions[entry->kind].mapped)
        return FAIL(err, CODE_FAILED_PRECONDITION, "the weights are asleep");

    if (piece->offset == 0 && !begin_tensor(loader, arrival, err))
        return false;
    entry->saved = false;
    const Values values = {piece->offset / size,         piece->bytes / size, piece->data,
                           arrival->tensor.type,         piece->on_device,    piece->stride,
                           arrival->tensor.bytes == size};
    if (!(is_quantized(entry) ? gather(backend, arrival, piece, err)
                              : entry_store(backend, entry, &values, err)))
        return false;
    arrival->received += piece->bytes;
    return !is_complete(arrival) || end_tensor(loader, arrival, err);
}

// Hands each part its share of the piece.
static bool write_bundle(Loader *loader, const Bundle *bundle, const Piece *piece, Error *err) {
    const Arrival *first = find_arrival(loader, bundle->parts.items[0]);
    if (!first || first->refused)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the update has not announced it");
    const size_t size = first->tensor.bytes, step = bundle->repeats ? 0 : size;
    const size_t total = size + step * (bundle->parts.count - 1);
    if (piece->offset > total || piece->bytes > total - piece->offset)
        return FAIL(err, CODE_INVALID_ARGUMENT, "got %zu bytes at offset %zu, but it has only %zu",
                    piece->bytes, piece->offset, total);
    for (size_t i = 0; i < bundle->parts.count; i++) {
        const size_t begin = MAX(i * step, piece->offset);
        const size_t end = MIN(i * step + size, piece->offset + piece->bytes);
        if (begin >= end)
            continue;
        const Piece share = {bundle->parts.items[i], begin - i * step, end - begin,
                             (const char *)piece->data + (begin - piece->offset), piece->on_device};
        if (!write_piece(loader, find_arrival(loader, share.name), &share, err))
            return FAIL_IN(err, "its part %s", share.name);
    }
    return true;
}

bool loader_write(Loader *loader, const Piece *piece, Error *err) {
    const Bundle *bundle = names_find_bundle(&loader->registry->names, piece->name);
    return (bundle ? write_bundle(loader, bundle, piece, err)
                   : write_piece(loader, find_arrival(loader, piece->name), piece, err)) ||
           FAIL_IN(err, "tensor %.200s", piece->name);
}

void loader_rewind(Loader *loader) {
    for (const Bundle *bundle = loader->registry->names.bundles; bundle; bundle = bundle->hh.next) {
        const Arrival *last = find_arrival(loader, bundle->parts.items[bundle->parts.count - 1]);
        for (size_t i = 0; last && !is_complete(last) && i < bundle->parts.count; i++) {
            Arrival *part = find_arrival(loader, bundle->parts.items[i]);
            if (part)
                part->received = 0;
        }
    }
    for (Arrival *arrival = loader->arrivals; arrival; arrival = arrival->hh.next)
        if (!is_complete(arrival))
            arrival->received = 0;
}

void loader_tally(const Loader *loader, NameList *written, NameList *owed) {
    for (const Arrival *arrival = loader->arrivals; arrival; arrival = arrival->hh.next) {
        const Arrival *twin = twin_of(loader, arrival);
        if (arrival->filler && !is_complete(arrival))
            name_list_add(owed, arrival->name);
        if (!arrival->entry || (twin && is_alias(loader, arrival->name)))
            continue;
        const bool complete = is_complete(arrival) && (!twin || is_complete(twin));
        name_list_add(complete ? written : owed, arrival->entry->name);
    }
}

void loader_close(Loader *loader, bool spoil_owed, bool spoil_written) {
    Arrival *arrival = loader->arrivals;
    HASH_CLEAR(hh, loader->arrivals);
    while (arrival) {
        Arrival *next = arrival->hh.next;
        if (arrival->entry && (is_complete(arrival) ? spoil_written : spoil_owed))
            registry_set_valid(loader->registry, arrival->entry, false);
        if (arrival->filler && !is_complete(arrival) &&
            spoil_owed) { // the codes may mean other weights
            const Entry *codes = arrival->filler->intake->weights[0]->planes[PLANE_CODES].entry;
            registry_set_valid(loader->registry, registry_find(loader->registry, codes->name),
                               false);
        }
        if (arrival->entry && arrival->entry->only_drafts) // half written, it only drafts worse
            registry_set_valid(loader->registry, arrival->entry, true);
        free(arrival->gathered);
        free(arrival->name);
        free(arrival);
        arrival = next;
    }
    loader->touched = loader->touched_scales = false;
}
