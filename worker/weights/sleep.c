#include "worker/weights/sleep.h"

#include <malloc.h>
#include <stdio.h>
#include <unistd.h>

// Where the device is the host, what sleep keeps on the host simply stays in place.
static bool is_kept(EntryClass kind, int level) {
    return kind == CLASS_SCALE || (kind == CLASS_WEIGHT && level < 2);
}

bool sleep_prepare(Registry *registry, int level, Error *err) {
    for (EntryClass kind = 0; kind < CLASS_COUNT; kind++)
        if (!registry->backend->is_host && is_kept(kind, level) &&
            !registry_save(registry, kind, err))
            return false;
    return true;
}

bool sleep_reside(Registry *registry, int weights_level, bool cache_asleep, Error *err) {
    if (weights_level > 0 && !sleep_prepare(registry, weights_level, err))
        return false;
    for (EntryClass kind = 0; kind < CLASS_COUNT; kind++) {
        const bool asleep = kind <= CLASS_SCALE ? weights_level > 0 : cache_asleep;
        const bool kept = is_kept(kind, weights_level);
        if (asleep && kept && registry->backend->is_host)
            continue;
        if (!(asleep ? registry_unmap : registry_map)(registry, kind, err))
            return false;
        if (asleep && !kept)
            registry_drop_copy(registry, kind);
    }
    malloc_trim(0); // what loading has left in the heap
    return true;
}

static bool resident_bytes(size_t *bytes, Error *err) {
    char line[128] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    const char *resident = file && fgets(line, sizeof line, file) ? strchr(line, ' ') : NULL;
    if (file)
        fclose(file);
    if (!resident)
        return FAIL(err, CODE_UNAVAILABLE, "cannot read /proc/self/statm");
    *bytes = strtoull(resident, NULL, 10) * (size_t)sysconf(_SC_PAGESIZE);
    return true;
}

size_t sleep_mapped_bytes(const Registry *registry) {
    size_t bytes = 0;
    for (EntryClass kind = 0; kind < CLASS_COUNT; kind++)
        bytes += registry->regions[kind].mapped ? registry->regions[kind].bytes : 0;
    return bytes;
}

bool sleep_measure(Footprint *footprint, const Registry *registry, Error *err) {
    Backend *backend = registry->backend;
    *footprint = (Footprint){0};
    if (backend->is_host) {
        const bool ok = resident_bytes(&footprint->own, err);
        footprint->used = footprint->own;
        return ok;
    }
    size_t free_bytes, total_bytes;
    if (!backend->ops->memory_info(backend, &free_bytes, &total_bytes, err))
        return false;
    footprint->used = total_bytes - free_bytes;
    footprint->own = sleep_mapped_bytes(registry);
    return true;
}
