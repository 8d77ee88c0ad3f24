#include "worker/chores.h"

#include "common/checkpoint/model_files.h"
#include "common/wire.h"
#include "worker/layers/taps.h"
#include "worker/weights/dummy.h"
#include "worker/weights/entry_io.h"
#include "worker/weights/folder.h"
#include "worker/weights/sleep.h"

// A Done, and all that it points to.
typedef struct {
    Worker__Done done;
    Error err;
    Worker__Failure failure;
    NameList missing, owed;
    Worker__Names missing_names, owed_names;
    Rouse__RankMemory memory;
    XXH128_canonical_t *hashes;
} Answer;

struct Chores {
    Loader *loader;
    Registry *registry;
    Backend *backend;
    const World *world;
    const ModelConfig *config;
    char *config_overrides;
    uint64_t seed;
    Drafter *drafter;
    Trainer *trainer;
    struct { // a trainer's buffer. Opening takes a while, so it stays open for its whole update.
        uint8_t handle[IPC_HANDLE_BYTES];
        uint8_t *data;
        size_t bytes;
    } shared;
    Answer answer;
};

Chores *chores_new(Loader *loader, Drafter *drafter, const World *world, const ModelConfig *config,
                   const Worker__Setup *setup) {
    Chores *chores = NEW(Chores);
    *chores = (Chores){loader,      loader->registry, loader->registry->backend,
                       world,       config,           xstrdup(setup->config_overrides),
                       setup->seed, drafter};
    return chores;
}

static void clear_answer(Answer *answer) {
    free(answer->done.names);
    free(answer->done.hashes);
    free(answer->hashes);
    *answer = (Answer){.done = WORKER__DONE__INIT};
}

static void close_shared(Chores *chores) {
    if (chores->shared.data)
        chores->backend->ops->close_shared(chores->backend, chores->shared.data);
    chores->shared.data = NULL;
}

static void leave_trainer(Chores *chores) {
    trainer_leave(chores->trainer);
    chores->trainer = NULL;
}

void chores_free(Chores *chores) {
    if (!chores)
        return;
    leave_trainer(chores);
    close_shared(chores);
    clear_answer(&chores->answer);
    free(chores->config_overrides);
    free(chores);
}

static bool measure(Footprint *footprint, const Chores *chores, Error *err) {
    const Registry *draft = drafter_registry(chores->drafter);
    if (!sleep_measure(footprint, chores->registry, err))
        return false;
    if (draft && !chores->backend->is_host)
        footprint->own += sleep_mapped_bytes(draft);
    return true;
}

// `before` is the rank's own memory at the start of the chore.
static bool report_memory(Chores *chores, size_t before, Error *err) {
    Footprint now;
    if (!measure(&now, chores, err))
        return false;
    uint64_t addresses = 0;
    for (const Entry *entry = chores->registry->entries; entry; entry = entry->hh.next)
        addresses = XXH3_64bits_withSeed(&entry->data, sizeof entry->data, addresses);

    Rouse__RankMemory *memory = chores->answer.done.memory = &chores->answer.memory;
    *memory = (Rouse__RankMemory)ROUSE__RANK_MEMORY__INIT;
    PROTO_SET(memory, rank, chores->world->rank);
    PROTO_SET(memory, freed_bytes, before - MIN(before, now.own));
    PROTO_SET(memory, remaining_bytes, now.used);
    PROTO_SET(memory, graphs_captured,
              chores->backend->graphs_captured +
                  (chores->drafter ? chores->drafter->device.backend->graphs_captured : 0));
    PROTO_SET(memory, addresses, addresses);
    return true;
}

// No update brings a draft model, so it sleeps at level 1 at most.
static bool save(Chores *chores, int level, Error *err) {
    Registry *draft = drafter_registry(chores->drafter);
    return sleep_prepare(chores->registry, level, err) && (!draft || sleep_prepare(draft, 1, err));
}

static bool reside(Chores *chores, const Worker__Reside *order, Error *err) {
    close_shared(chores);
    if (order->weights_level == 2)
        loader_rewind(chores->loader);
    Registry *draft = drafter_registry(chores->drafter);
    Footprint before;
    return measure(&before, chores, err) &&
           (!draft || sleep_reside(draft, order->weights_level > 0, order->cache_asleep, err)) &&
           sleep_reside(chores->registry, (int)order->weights_level, order->cache_asleep, err) &&
           report_memory(chores, before.own, err);
}

static bool digest(Chores *chores, Error *err) {
    const Registry *registry = chores->registry;
    const Reporter *reporter = &chores->loader->reporter;
    const size_t most = HASH_COUNT(registry->entries);
    Worker__Done *done = &chores->answer.done;
    done->names = NEW_ARRAY(char *, most);
    done->hashes = NEW_ARRAY(ProtobufCBinaryData, most);
    XXH128_canonical_t *bytes = chores->answer.hashes = NEW_ARRAY(XXH128_canonical_t, most);
    for (const Entry *entry = registry->entries; entry; entry = entry->hh.next) {
        if (!entry_is_tensor(entry))
            continue;
        XXH128_hash_t hash = {0};
        if (entry->valid && !entry_hash(&hash, registry, entry, err))
            return false;
        XXH128_canonicalFromHash(bytes, hash);
        done->names[done->n_names++] = entry->name;
        done->hashes[done->n_hashes++] = PROTO_BYTES(bytes++, entry->valid ? sizeof *bytes : 0);
        reporter->report(reporter->context, 0, 1);
    }
    return report_memory(chores, 0, err);
}

static void discard_weights(Chores *chores, bool scales) {
    loader_rewind(chores->loader);
    for (Entry *entry = chores->registry->entries; entry; entry = entry->hh.next)
        if (entry->kind == CLASS_WEIGHT || (scales && entry_scales_weights(entry)))
            registry_set_valid(chores->registry, entry, false);
}

// Tensors can fit and still be another model's. A folder of bare weights is taken on trust.
static bool check_config(const Chores *chores, const char *dir, Error *err) {
    if (!model_has_config(dir))
        return true;
    ModelConfig theirs = {0};
    const bool ok = config_load(&theirs, dir, chores->config_overrides, err);
    const char *difference = ok ? config_difference(chores->config, &theirs) : NULL;
    config_clear(&theirs);
    if (!difference)
        return ok;
    error_set(err, CODE_INVALID_ARGUMENT,
              "it differs from the served model's in its %s; start a new server for it",
              difference);
    return model_file_blame(dir, "config.json", err);
}

// The result borrows the list's strings. A shape that no tensor can have fits no entry.
static Tensor *read_list(const Worker__Tensors *order) {
    Tensor *tensors = NEW_ARRAY(Tensor, order->n_list);
    for (size_t i = 0; i < order->n_list; i++) {
        const Rouse__TensorInfo *info = order->list[i];
        Tensor *tensor = &tensors[i];
        tensor->name = info->name ? info->name : "";
        tensor->type_name = info->dtype ? info->dtype : "none";
        tensor->has_type = dtype_parse_any(&tensor->type, tensor->type_name);
        tensor->shape.dimensions = (int)MIN(info->n_shape, MAX_DIMENSIONS);
        for (int axis = 0; axis < tensor->shape.dimensions; axis++)
            tensor->shape.sizes[axis] = info->shape[axis];
        shape_bytes(&tensor->bytes, &tensor->shape, tensor->type);
    }
    return tensors;
}

static bool check(Chores *chores, const Worker__Tensors *order, Error *err) {
    if (*order->folder)
        return folder_check(&chores->answer.done.fingerprint, chores->loader, order->folder, err) &&
               check_config(chores, order->folder, err);
    Tensor *tensors = read_list(order);
    const bool ok = loader_check(chores->loader, tensors, order->n_list, false, err);
    free(tensors);
    return ok;
}

static bool expect(Chores *chores, const Worker__Tensors *order, Error *err) {
    if (order->dummy)
        return dummy_load(chores->loader, chores->seed, err);
    if (*order->folder) {
        drafter_reload(chores->drafter, chores->loader->reporter);
        return folder_load(&chores->answer.done.fingerprint, chores->loader, order->folder, err);
    }
    Tensor *tensors = read_list(order);
    loader_expect(chores->loader, tensors, order->n_list);
    free(tensors);
    return true;
}

static bool open_shared(Chores *chores, ProtobufCBinaryData handle, Error *err) {
    Backend *backend = chores->backend;
    if (backend->is_host)
        return FAIL(err, CODE_FAILED_PRECONDITION, "CUDA IPC needs a server that runs on a GPU");
    if (handle.len != IPC_HANDLE_BYTES)
        return FAIL(err, CODE_INVALID_ARGUMENT, "cuda_ipc_handle has %zu bytes, not %d", handle.len,
                    IPC_HANDLE_BYTES);
    if (chores->shared.data && memcmp(chores->shared.handle, handle.data, handle.len) == 0)
        return true;
    close_shared(chores);
    memcpy(chores->shared.handle, handle.data, handle.len);
    chores->shared.data =
        backend->ops->open_shared(backend, handle.data, &chores->shared.bytes, err);
    return chores->shared.data != NULL;
}

static bool write_pieces(Chores *chores, const Rouse__WriteTensorsRequest *order,
                         ProtobufCBinaryData buffer, Error *err) {
    const bool on_device = order->has_cuda_ipc_handle;
    if (on_device && !open_shared(chores, order->cuda_ipc_handle, err))
        return false;
    if (on_device)
        buffer = PROTO_BYTES(chores->shared.data, chores->shared.bytes);
    bool ok = true;
    for (size_t i = 0; ok && i < order->n_pieces; i++) {
        const Rouse__Piece *given = order->pieces[i];
        const char *name = given->name ? given->name : "";
        if (given->position > buffer.len || given->size > buffer.len - given->position)
            ok = FAIL(err, CODE_INVALID_ARGUMENT,
                      "tensor %.200s: a piece lies outside the buffer of %zu bytes", name,
                      buffer.len);
        else
            ok = loader_write(chores->loader,
                              &(Piece){name, given->offset, given->size,
                                       buffer.data + given->position, on_device},
                              err);
    }
    // The trainer fills its buffer again as soon as it has the answer.
    return (!on_device || chores->backend->ops->finish(chores->backend, err)) && ok;
}

static bool receive(Chores *chores, const Worker__Receive *order, Error *err) {
    if (!chores->trainer)
        return FAIL(err, CODE_FAILED_PRECONDITION, "no trainer has been joined");
    if (trainer_receive(chores->trainer, order->request, order->discard ? NULL : chores->loader,
                        err))
        return true;
    if (trainer_is_lost(chores->trainer))
        leave_trainer(chores);
    return false;
}

static bool carry_out(Chores *chores, const Worker__Order *order, ProtobufCBinaryData data,
                      Error *err) {
    switch (order->kind_case) {
    case WORKER__ORDER__KIND_SAVE:
        return save(chores, (int)order->save->level, err);
    case WORKER__ORDER__KIND_RESIDE:
        return reside(chores, order->reside, err);
    case WORKER__ORDER__KIND_DIGEST:
        return digest(chores, err);
    case WORKER__ORDER__KIND_READ_MAXIMA:
        return taps_take_maxima(chores->registry, &chores->answer.done, err);
    case WORKER__ORDER__KIND_DISCARD:
        discard_weights(chores, order->discard->scales);
        return true;
    case WORKER__ORDER__KIND_CHECK:
        return check(chores, order->check, err);
    case WORKER__ORDER__KIND_EXPECT:
        return expect(chores, order->expect, err);
    case WORKER__ORDER__KIND_WRITE:
        return write_pieces(chores, order->write, data, err);
    case WORKER__ORDER__KIND_JOIN:
        leave_trainer(chores);
        chores->trainer = trainer_join(order->join, chores->world, chores->backend,
                                       chores->loader->reporter, err);
        return chores->trainer && trainer_check_layout(chores->trainer, chores->registry, err);
    case WORKER__ORDER__KIND_LEAVE:
        leave_trainer(chores);
        return true;
    case WORKER__ORDER__KIND_RECEIVE:
        return receive(chores, order->receive, err);
    case WORKER__ORDER__KIND_CLOSE:
        close_shared(chores);
        return chores->backend->is_host || chores->backend->ops->finish(chores->backend, err);
    default:
        return FAIL(err, CODE_INTERNAL, "order %d is unknown, or out of turn", order->kind_case);
    }
}

static Worker__Names *names_of(Worker__Names *names, NameList *list) {
    *names = (Worker__Names)WORKER__NAMES__INIT;
    names->count = list->count;
    names->text = (char *)name_list_text(list);
    return names;
}

Worker__Done *chores_run(Chores *chores, const Worker__Order *order, ProtobufCBinaryData data) {
    Answer *answer = &chores->answer;
    Worker__Done *done = &answer->done;
    clear_answer(answer);
    if (!carry_out(chores, order, data, &answer->err)) {
        answer->failure = (Worker__Failure)WORKER__FAILURE__INIT;
        answer->failure.code = answer->err.code;
        answer->failure.message = answer->err.message;
        done->failure = &answer->failure;
    }

    NameList written = {0};
    loader_tally(chores->loader, &written, &answer->owed);
    done->written = written.count;
    done->owed = names_of(&answer->owed_names, &answer->owed);
    done->touched = chores->loader->touched;
    done->touched_scales = chores->loader->touched_scales;
    if (order->kind_case == WORKER__ORDER__KIND_CLOSE) // only now, for the answer tells of it
        loader_close(chores->loader, order->close->spoil_owed, order->close->spoil_written);

    for (const Entry *entry = chores->registry->entries; entry; entry = entry->hh.next) {
        done->tensors += entry_is_tensor(entry);
        if (entry_is_tensor(entry) && !entry->valid)
            name_list_add(&answer->missing, entry->name);
    }
    done->missing = names_of(&answer->missing_names, &answer->missing);
    done->has_trainer = chores->trainer != NULL;
    return done;
}
