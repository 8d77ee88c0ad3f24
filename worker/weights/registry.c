#include "worker/weights/registry.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/log.h"
#include "worker/weights/name_list.h"

static const char *const class_names[CLASS_COUNT] = {"weights", "scales", "derived tables",
                                                     "scratch space", "KV cache"};

void registry_init(Registry *registry, Backend *backend) {
    *registry = (Registry){.backend = backend, .poison = getenv("ROUSE_POISON_MEMORY") != NULL};
}

void registry_clear(Registry *registry) {
    for (EntryClass kind = 0; kind < CLASS_COUNT; kind++) {
        Error ignored;
        registry_drop_copy(registry, kind);
        if (registry->regions[kind].base && registry_unmap(registry, kind, &ignored))
            registry->backend->ops->release(registry->backend, registry->regions[kind].base,
                                            registry->regions[kind].bytes);
    }
    names_clear(&registry->names);
    Entry *entry = registry->entries;
    HASH_CLEAR(hh, registry->entries);
    while (entry) {
        Entry *next = entry->hh.next;
        free(entry->name);
        free(entry->intake);
        free(entry);
        entry = next;
    }
}

Entry *registry_add(Registry *registry, EntryClass kind, size_t bytes, const char *name_format,
                    ...) {
    char name[256];
    va_list args;
    va_start(args, name_format);
    vsnprintf(name, sizeof name, name_format, args);
    va_end(args);
    assert(!registry->regions[kind].base && !registry_find(registry, name));

    Entry *entry = NEW(Entry);
    *entry = (Entry){.name = xstrdup(name), .kind = kind, .bytes = bytes};
    HASH_ADD_KEYPTR(hh, registry->entries, entry->name, strlen(entry->name), entry);
    registry->invalid++;
    return entry;
}

Entry *registry_find(const Registry *registry, const char *name) {
    Entry *entry;
    HASH_FIND_STR(registry->entries, name, entry);
    return entry;
}

size_t registry_bytes(const Registry *registry, EntryClass kind) {
    size_t bytes = 0;
    bool any = false;
    for (const Entry *entry = registry->entries; entry; entry = entry->hh.next)
        if (entry->kind == kind)
            bytes += ROUND_UP(entry->bytes, ENTRY_ALIGNMENT), any = true;
    // Entries that are all empty on this rank need addresses all the same.
    return ROUND_UP(MAX(bytes, (size_t)any), registry->backend->page_bytes);
}

size_t registry_block_bytes(const Registry *registry) {
    size_t bytes = 0;
    for (const Entry *entry = registry->entries; entry; entry = entry->hh.next)
        bytes += entry->block_bytes;
    return bytes;
}

size_t registry_record_bytes(const Registry *registry) {
    size_t bytes = 0;
    for (const Entry *entry = registry->entries; entry; entry = entry->hh.next)
        bytes += entry->record_bytes;
    return bytes;
}

void registry_size_cache(Registry *registry, size_t blocks, size_t records) {
    assert(!registry->regions[CLASS_CACHE].base);
    for (Entry *entry = registry->entries; entry; entry = entry->hh.next)
        if (entry->kind == CLASS_CACHE)
            entry->bytes = blocks * entry->block_bytes + records * entry->record_bytes;
}

static bool reserve(Registry *registry, EntryClass kind, Error *err) {
    const size_t bytes = registry_bytes(registry, kind);
    char *address = registry->backend->ops->reserve(registry->backend, bytes, err);
    if (!address)
        return false;
    registry->regions[kind].base = address;
    registry->regions[kind].bytes = bytes;
    for (Entry *entry = registry->entries; entry; entry = entry->hh.next) {
        if (entry->kind == kind) {
            entry->data = address;
            address += ROUND_UP(entry->bytes, ENTRY_ALIGNMENT);
        }
    }
    return true;
}

// Copies the saved entries to the device, or the others to the host. Neighbours go in one copy.
static bool transfer(Registry *registry, EntryClass kind, bool to_device, Error *err) {
    Backend *backend = registry->backend;
    const Region *region = &registry->regions[kind];
    size_t start = 0, end = 0; // of the run that is not yet copied
    for (const Entry *entry = registry->entries;; entry = entry->hh.next) {
        if (entry && (entry->kind != kind || entry->saved != to_device))
            continue;
        const size_t offset = entry ? (size_t)((char *)entry->data - region->base) : SIZE_MAX;
        if (offset != end) {
            char *device = region->base + start, *host = region->copy + start;
            if (end > start &&
                !backend->ops->copy_pinned(backend, to_device ? device : host,
                                           to_device ? host : device, end - start, to_device, err))
                return false;
            start = offset;
        }
        if (!entry)
            return backend->ops->finish(backend, err);
        end = offset + ROUND_UP(entry->bytes, ENTRY_ALIGNMENT);
    }
}

bool registry_save(Registry *registry, EntryClass kind, Error *err) {
    Region *region = &registry->regions[kind];
    if (!region->mapped)
        return true;
    if (!region->copy)
        region->copy = registry->backend->ops->pin(registry->backend, region->bytes, err);
    if (!region->copy || !transfer(registry, kind, false, err))
        return FAIL_IN(err, "keeping %s of %s on the host", byte_size(region->bytes).text,
                       class_names[kind]);
    for (Entry *entry = registry->entries; entry; entry = entry->hh.next)
        entry->saved |= entry->kind == kind;
    return true;
}

void registry_drop_copy(Registry *registry, EntryClass kind) {
    Region *region = &registry->regions[kind];
    if (!region->copy)
        return;
    registry->backend->ops->unpin(registry->backend, region->copy, region->bytes);
    region->copy = NULL;
    for (Entry *entry = registry->entries; entry; entry = entry->hh.next) {
        if (entry->kind == kind) {
            entry->saved = false;
            registry_set_valid(registry, entry, entry->valid && region->mapped);
        }
    }
}

static bool prepare_entries(Registry *registry, EntryClass kind, bool is_first, Error *err) {
    Backend *backend = registry->backend;
    if (registry->poison && !backend->ops->fill(backend, registry->regions[kind].base, 0xff,
                                                registry->regions[kind].bytes, err))
        return false;
    if (registry->regions[kind].copy && !transfer(registry, kind, true, err))
        return false;
    for (Entry *entry = registry->entries; entry; entry = entry->hh.next) {
        if (entry->kind == kind && is_first && entry->slice.form == VECTOR_SCALES &&
            !backend->ops->fill(backend, entry->data, 0, entry->bytes, err))
            return false;
        if (entry->kind != kind || entry_is_tensor(entry))
            continue;
        if (entry->rebuild && !entry->rebuild(entry, backend, err))
            return FAIL_IN(err, "%s", entry->name);
        registry_set_valid(registry, entry, true);
    }
    return true;
}

bool registry_map(Registry *registry, EntryClass kind, Error *err) {
    Backend *backend = registry->backend;
    if (registry->regions[kind].mapped || registry_bytes(registry, kind) == 0)
        return true;
    const bool is_first = !registry->regions[kind].base;
    registry->regions[kind].mapped = (!is_first || reserve(registry, kind, err)) &&
                                     backend->ops->map(backend, registry->regions[kind].base,
                                                       registry->regions[kind].bytes, err);
    if (registry->regions[kind].mapped && prepare_entries(registry, kind, is_first, err))
        return true;
    Error ignored;
    registry_unmap(registry, kind, &ignored);
    return FAIL_IN(err, "mapping %s for the %s", byte_size(registry_bytes(registry, kind)).text,
                   class_names[kind]);
}

bool registry_unmap(Registry *registry, EntryClass kind, Error *err) {
    Backend *backend = registry->backend;
    if (!registry->regions[kind].mapped)
        return true;
    for (Entry *entry = registry->entries; entry; entry = entry->hh.next)
        if (entry->kind == kind && !entry->saved)
            registry_set_valid(registry, entry, false);
    if (!backend->ops->unmap(backend, registry->regions[kind].base, registry->regions[kind].bytes,
                             err))
        return FAIL_IN(err, "unmapping the %s", class_names[kind]);
    registry->regions[kind].mapped = false;
    return true;
}

void registry_set_valid(Registry *registry, Entry *entry, bool valid) {
    if (entry->valid != valid)
        registry->invalid = valid ? registry->invalid - 1 : registry->invalid + 1;
    registry->fillings += valid && !entry->valid;
    entry->valid = valid;
}

bool registry_check(const Registry *registry, Error *err) {
    bool offloaded = false;
    for (EntryClass kind = 0; kind < CLASS_COUNT; kind++)
        offloaded |= registry->regions[kind].copy && !registry->regions[kind].mapped;
    if (registry->invalid == 0 && !offloaded)
        return true;
    NameList missing = {0};
    for (const Entry *entry = registry->entries; entry; entry = entry->hh.next)
        if (!entry->valid || !registry->regions[entry->kind].mapped)
            name_list_add(&missing, entry->name);
    return FAIL(err, CODE_FAILED_PRECONDITION, "the device lacks %s", name_list_text(&missing));
}
