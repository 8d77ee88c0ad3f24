#include "worker/weights/trainer.h"

#include "common/log.h"
#include "worker/weights/packing.h"
#include "worker/weights/trainer_group.h"

struct Trainer {
    Backend *backend;
    Patience patience;
    TrainerGroup *group; // NULL once it is lost
    uint32_t rank_offset, world_size, own_ranks;
    Rouse__Packing packing; // the join's
    Rouse__Packing layout;  // what PACKED stands for; PACKED itself if nobody has said
    size_t buffer_bytes;
    bool named_layout; // in the log
};

// Where broadcasts land. It exists only during a call.
typedef struct {
    char *data;
    size_t bytes;
    bool on_host;
} Landing;

// If the card is full, the device can reach pinned host memory just as well, though slowly.
static bool landing_open(Landing *landing, Backend *backend, size_t bytes, Error *err) {
    const Ops *ops = backend->ops;
    *landing = (Landing){.bytes = ROUND_UP(MAX(bytes, 1), backend->page_bytes)};
    landing->data = ops->reserve(backend, landing->bytes, err);
    if (landing->data && ops->map(backend, landing->data, landing->bytes, err))
        return true;
    if (landing->data)
        ops->release(backend, landing->data, landing->bytes);
    landing->on_host = true;
    landing->data = err->code == CODE_INTERNAL ? NULL : ops->pin(backend, landing->bytes, err);
    if (!landing->data)
        return FAIL_IN(err, "neither the GPU nor the host has room for a broadcast of %s",
                       byte_size(bytes).text);
    log_warning("the GPU has no room for a broadcast of %s, so it goes through host memory; lower "
                "--gpu-memory-utilization or packed_buffer_size_bytes for a faster update",
                byte_size(bytes).text);
    return true;
}

// Waits for whatever still reads it. A fault of the device will show again at its next use.
static void landing_close(Landing *landing, Backend *backend) {
    Error ignored;
    if (landing->data && landing->on_host)
        backend->ops->unpin(backend, landing->data, landing->bytes);
    else if (landing->data && backend->ops->unmap(backend, landing->data, landing->bytes, &ignored))
        backend->ops->release(backend, landing->data, landing->bytes);
}

// A broadcast that was sent and not taken would be mistaken for the next update's first.
static void lose(Trainer *trainer, Landing *landing) {
    if (!trainer_group_close(trainer->group))
        landing->data = NULL; // NCCL may yet write there
    trainer->group = NULL;
}

static bool greet(Trainer *trainer, Error *err) {
    Backend *backend = trainer->backend;
    Landing landing;
    // Fresh host memory is zero already.
    const bool ok =
        landing_open(&landing, backend, sizeof(float), err) &&
        (landing.on_host || backend->ops->fill(backend, landing.data, 0, sizeof(float), err)) &&
        backend->ops->finish(backend, err) &&
        trainer_group_greet(trainer->group, (float *)landing.data, err);
    if (!ok)
        lose(trainer, &landing);
    landing_close(&landing, backend);
    return ok;
}

static bool find_id(uint8_t id[NCCL_ID_BYTES], const Rouse__JoinTrainerRequest *request,
                    Patience *patience, Error *err) {
    if (!request->has_nccl_unique_id)
        return tcp_store_meet(id, request->master_address ? request->master_address : "",
                              (int)request->master_port, patience, err);
    if (request->nccl_unique_id.len != NCCL_ID_BYTES)
        return FAIL(err, CODE_INVALID_ARGUMENT, "nccl_unique_id has %zu bytes, not %d",
                    request->nccl_unique_id.len, NCCL_ID_BYTES);
    memcpy(id, request->nccl_unique_id.data, NCCL_ID_BYTES);
    return true;
}

Trainer *trainer_join(const Worker__Join *join, const World *world, Backend *backend,
                      Reporter reporter, Error *err) {
    if (backend->is_host) {
        error_set(
            err, CODE_FAILED_PRECONDITION,
            "NCCL needs a server that runs on a GPU; reload this one from a folder, or stream "
            "the tensors with rouse_client's update_weights");
        return NULL;
    }
    const Rouse__JoinTrainerRequest *request = join->request;
    Trainer *trainer = NEW(Trainer);
    *trainer = (Trainer){
        .backend = backend,
        .patience = {reporter, join->timeout},
        .rank_offset = request->rank_offset,
        .world_size = request->world_size,
        .own_ranks = world->ranks,
        .packing = request->packing,
        .layout = strcmp(join->packed_layout, "plain") == 0     ? ROUSE__PACKING__PACKED_PLAIN
                  : strcmp(join->packed_layout, "aligned") == 0 ? ROUSE__PACKING__PACKED_ALIGNED
                                                                : ROUSE__PACKING__PACKED,
        .buffer_bytes = request->packed_buffer_bytes,
    };
    uint8_t id[NCCL_ID_BYTES];
    patience_renew(&trainer->patience);
    if (find_id(id, request, &trainer->patience, err))
        trainer->group = trainer_group_open(id, (int)request->rank_offset + world->rank,
                                            (int)request->world_size, &trainer->patience, err);
    if (trainer->group && greet(trainer, err))
        return trainer;
    free(trainer);
    return NULL;
}

void trainer_leave(Trainer *trainer) {
    if (trainer)
        trainer_group_close(trainer->group);
    free(trainer);
}

bool trainer_is_lost(const Trainer *trainer) {
    return !trainer->group;
}

// Nothing that vLLM sends names its layout, and NCCL does not notice ends that disagree.
static bool refuse_to_guess(Error *err) {
    return FAIL(err, CODE_FAILED_PRECONDITION,
                "the trainer does not say how it packs its tensors, and a wrong guess would "
                "scramble them; start the server with --packed-layout aligned if the trainer has "
                "vLLM 0.35 or later, and else with --packed-layout plain");
}

bool trainer_check_layout(const Trainer *trainer, const Registry *registry, Error *err) {
    if (trainer->packing != ROUSE__PACKING__PACKED || trainer->layout != ROUSE__PACKING__PACKED)
        return true;
    VEC(size_t) sizes = {0};
    for (const Entry *entry = registry->entries; entry; entry = entry->hh.next) {
        size_t bytes; // the widest that trainers send
        if (entry_is_weight(entry) && shape_bytes(&bytes, &entry->slice.whole, DTYPE_F32))
            VEC_PUSH(&sizes, bytes);
    }
    const bool agree = packing_layouts_agree(
        &(Shipment){trainer->packing, trainer->buffer_bytes, sizes.items, sizes.count});
    VEC_FREE(&sizes);
    return agree || refuse_to_guess(err);
}

static bool choose_layout(Shipment *shipment, Trainer *trainer, Error *err) {
    // Only vLLM before 0.28 joins without a word of packing, and then packs.
    const bool is_old = trainer->packing == ROUSE__PACKING__UNPACKED;
    const Rouse__Packing layout = trainer->layout == ROUSE__PACKING__PACKED && is_old
                                      ? ROUSE__PACKING__PACKED_PLAIN
                                      : trainer->layout;
    const bool is_plain = layout == ROUSE__PACKING__PACKED_PLAIN;
    shipment->packing = is_plain ? ROUSE__PACKING__PACKED_PLAIN : ROUSE__PACKING__PACKED_ALIGNED;
    if (packing_layouts_agree(shipment))
        return true;
    if (layout == ROUSE__PACKING__PACKED)
        return refuse_to_guess(err);
    if (!trainer->named_layout)
        log_info("the packed layout is %s, so the trainer must have vLLM %s",
                 is_plain ? "plain" : "aligned", is_plain ? "0.34 or earlier" : "0.35 or later");
    trainer->named_layout = true;
    return true;
}

// `sizes` gets one for each tensor, and the shipment borrows it.
static bool plan(Shipment *shipment, size_t *sizes, Trainer *trainer,
                 const Rouse__ReceiveTensorsRequest *request, Error *err) {
    *shipment = (Shipment){
        request->has_packing ? request->packing : trainer->packing,
        request->has_packed_buffer_bytes ? request->packed_buffer_bytes : trainer->buffer_bytes,
        sizes,
        request->n_tensors,
    };
    if (request->source >= trainer->world_size ||
        request->source - trainer->rank_offset < trainer->own_ranks)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the source, %u, is not a rank of the trainer",
                    request->source);
    if (shipment->packing < ROUSE__PACKING__UNPACKED || shipment->packing > ROUSE__PACKING__PACKED)
        return FAIL(err, CODE_INVALID_ARGUMENT, "packing %d is unknown", shipment->packing);
    if (shipment->packing != ROUSE__PACKING__UNPACKED && shipment->buffer_bytes < PACKED_ALIGNMENT)
        return FAIL(err, CODE_INVALID_ARGUMENT, "the packed buffer needs %d bytes or more, not %zu",
                    PACKED_ALIGNMENT, shipment->buffer_bytes);
    for (size_t i = 0; i < request->n_tensors; i++)
        if (!packing_tensor_bytes(&sizes[i], request->tensors[i], err))
            return false;
    return shipment->packing != ROUSE__PACKING__PACKED || choose_layout(shipment, trainer, err);
}

static bool unpack(Loader *loader, const Rouse__ReceiveTensorsRequest *request,
                   const Broadcast *broadcast, const char *data, Error *err) {
    for (size_t i = 0; i < broadcast->parcels.count; i++) {
        const Parcel *parcel = &broadcast->parcels.items[i];
        const char *name = request->tensors[parcel->tensor]->name;
        const Piece piece = {name ? name : "", parcel->offset, parcel->bytes,
                             data + parcel->position, true};
        if (!loader_write(loader, &piece, err))
            return false;
    }
    return true;
}

// One buffer is enough: a cast takes a small part of its broadcast's time. And the loader sees only
// broadcasts that have arrived whole, so it never counts bytes that an abort has cut short.
bool trainer_receive(Trainer *trainer, const Rouse__ReceiveTensorsRequest *request, Loader *loader,
                     Error *err) {
    Backend *backend = trainer->backend;
    Patience *patience = &trainer->patience;
    size_t *sizes = NEW_ARRAY(size_t, request->n_tensors);
    Shipment shipment;
    Landing landing = {0};
    bool in_step = plan(&shipment, sizes, trainer, request, err) &&
                   landing_open(&landing, backend, packing_room(&shipment), err);
    patience->done = patience->total = 0;
    for (size_t i = 0; i < request->n_tensors; i++)
        patience->total += sizes[i];

    bool loaded = true;
    Broadcast broadcast = {0};
    while (in_step && packing_next(&broadcast, &shipment)) {
        in_step = trainer_group_receive(trainer->group, landing.data, broadcast.bytes,
                                        (int)request->source, err);
        if (in_step && loader && loaded)
            loaded = unpack(loader, request, &broadcast, landing.data, err) &&
                     backend->ops->finish(backend, err);
        patience->done += broadcast.bytes;
        patience_lasts(patience);
    }
    if (!in_step) {
        lose(trainer, &landing);
        error_prefix(err, "left the trainer's group, which must be joined again");
    }
    landing_close(&landing, backend);
    VEC_FREE(&broadcast.parcels);
    free(sizes);
    return in_step && loaded;
}
