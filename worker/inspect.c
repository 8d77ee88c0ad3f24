#include "worker/inspect.h"

#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/capacity.h"
#include "common/log.h"
#include "common/wire.h"
#include "worker/drafts/drafter.h"
#include "worker/layers/kv_cache.h"
#include "worker/weights/folder.h"

// An imagined GPU has the CPU's layouts, whose sizes are nearly the same.
static bool open_device(Device *device, Budget *budget, const Worker__Inspection *order,
                        Error *err) {
    const Worker__Setup *setup = order->setup;
    const bool imagined = order->device_bytes > 0;
    Error why = {0};
    const int gpus = imagined || strcmp(setup->device, "cpu") == 0 ? 0 : cuda_device_count(&why);
    if (!imagined && gpus == 0 && strcmp(setup->device, "cuda") == 0)
        return FAIL(err, CODE_FAILED_PRECONDITION,
                    "--device cuda: %s; --device-memory plans for another host's GPUs",
                    why.message);
    device->is_gpu = imagined || gpus > 0;
    device->sharers = device->is_gpu ? 1 : (int)order->ranks;
    snprintf(device->name, sizeof device->name, device->is_gpu ? "a GPU" : "the CPU");
    device->backend = gpus > 0
                          ? cuda_open(&(CudaOptions){0, setup->eager, setup->deterministic}, err)
                          : cpu_open(1, NULL, err);
    *budget = (Budget){order->device_bytes, order->device_bytes};
    return device->backend && (imagined || budget_open(budget, device, err));
}

static bool has_weights(const char *dir, bool is_remote) {
    Error err;
    Checkpoint *checkpoint = checkpoint_open(dir, &err);
    checkpoint_close(checkpoint);
    if (checkpoint || err.code != CODE_NOT_FOUND)
        return true;
    // A folder that has some of its shards lacks the others, and that is a fault.
    glob_t found = {0};
    const bool some = !is_remote && chdir(dir) == 0 && glob("*.safetensors", 0, NULL, &found) == 0;
    globfree(&found);
    return some;
}

static WeightsAtHand weights_in(const char *dir, bool is_remote, const Worker__Setup *setup) {
    return setup->dummy_weights          ? WEIGHTS_MADE_UP
           : has_weights(dir, is_remote) ? WEIGHTS_ON_DISK
                                         : WEIGHTS_GUESSED;
}

static void print_layers(const ModelConfig *config) {
    const MixtureConfig *mixture = &config->mixture;
    if (mixture->layers == 0 && config->recurrence.layers == 0)
        return;
    int attending = 0, dense = 0;
    for (int i = 0; i < config->layers; i++) {
        attending += config->kinds[i].mixer == MIXER_ATTENTION;
        dense += config->kinds[i].feed == FEED_MLP;
    }
    printf("layers    %d with attention, %d recurrent; %d with an MLP, %d with experts\n",
           attending, config->recurrence.layers, dense, mixture->layers);
    if (mixture->layers > 0)
        printf("experts   %d of %d for each token, %d wide%s\n", mixture->per_token,
               mixture->experts, mixture->width, mixture->shared_width ? ", and a shared one" : "");
}

static void print_model(const Blueprint *plan, WeightsAtHand weights) {
    const ModelConfig *config = &plan->config;
    printf("family    %s: %d layers of width %d, %d heads and ", family_name(config->family),
           config->layers, config->hidden, config->heads);
    if (config->latent.size > 0)
        printf("a latent of %d", config->latent.size);
    else
        printf("%d KV heads of %d", config->kv_heads, config->head_size);
    printf(", %d token ids\n", config->vocab);
    print_layers(config);
    if (config->quantization.method != METHOD_NONE)
        printf("method    %s\n", quant_method_name(config->quantization.method));
    char *formats = blueprint_formats(plan->model, "\n          ", true);
    printf("formats   %s\n", formats);
    free(formats);
    if (weights == WEIGHTS_GUESSED)
        puts("          (from config.json alone: the weights are not here, and were not checked)");
}

static void print_drafter(const Drafter *drafter) {
    const ModelConfig *config = drafter->model->trunk.config;
    char *formats = blueprint_formats(drafter->model, "; ", true);
    if (drafter->is_layer)
        printf("drafts    its prediction layer, in %s\n", formats);
    else
        printf("drafts    %s: %d layers of width %d, in %s\n", family_name(config->family),
               config->layers, config->hidden, formats);
    free(formats);
}

static void ignore_progress(void *context, size_t done, size_t total) {
    (void)context, (void)done, (void)total;
}

static bool plan_rank(RankRoom *room, Blueprint *plan, Drafter *drafter, const Device *device,
                      Budget *budget, const Worker__Setup *setup, WeightsAtHand weights,
                      Error *err) {
    const int rank = device->channel->collective.rank;
    const Demand demand = budget_demand(&plan->registry, drafter_registry(drafter));
    if (rank == 0)
        print_model(plan, weights);
    if (rank == 0 && drafter)
        print_drafter(drafter);
    printf("rank %-4d %s of weights and %s to work in, on %s with %s free\n", rank,
           byte_size(demand.weights).text, byte_size(demand.work).text, device->name,
           byte_size(budget->free_bytes).text);
    static const char *const places[] = {"among those weights", "in the host's memory",
                                         "left in their files"};
    if (plan->config.ngrams.layers > 0)
        printf("          %s of n-grams, %s (--ngram-table)\n",
               byte_size(plan->model->trunk.table_bytes).text, places[plan->placement]);
    const Loader loader = {&plan->registry, plan->model->alias, {ignore_progress}};
    uint64_t fingerprint;
    if (rank == 0 && weights == WEIGHTS_ON_DISK &&
        !folder_check(&fingerprint, &loader, setup->model_dir, err))
        return false;
    if (rank == 0 && !drafter_check(drafter, loader.reporter, err))
        return false;
    if (!budget_plan_cache(budget, device, setup, &plan->limits, demand, err))
        return false;
    *room = (RankRoom){demand.block, demand.record, budget->cache_bytes, budget->spare_bytes};
    return true;
}

static bool plan_cache(const CacheNeeds *needs, const char *type, Error *err) {
    Capacity capacity;
    if (!capacity_plan(&capacity, needs, err))
        return false;
    printf("KV cache  %d tokens would fit, in %s; the context is %d\n",
           capacity.blocks * needs->block_size, type, needs->max_length);
    if (!needs->has_state)
        return true;
    uint64_t bytes = 0;
    for (int rank = 0; rank < needs->rank_count; rank++)
        bytes += needs->ranks[rank].record_bytes;
    printf("state     %d records of %s over all ranks, for %d sequences at once and snapshots\n",
           capacity.records, byte_size(bytes).text, capacity.max_slots);
    return true;
}

static bool inspect(const Worker__Inspection *order, Error *err) {
    const Worker__Setup *setup = order->setup;
    const WeightsAtHand weights = weights_in(setup->model_dir, order->is_remote, setup);
    const WeightsAtHand draft_weights =
        *setup->draft_dir ? weights_in(setup->draft_dir, true, setup) : weights;
    RankRoom *rooms = NEW_ARRAY(RankRoom, order->ranks);
    CacheNeeds needs = {
        .ranks = rooms,
        .rank_count = (int)order->ranks,
        .block_size = (int)setup->block_size,
        .max_length = (int)setup->max_length,
        .prefix_caching = order->prefix_caching,
        .chosen_blocks = (int)order->blocks,
        .chosen_records = (int)order->records,
        .chosen_slots = (int)setup->max_slots,
        .chosen_bytes = setup->cache_bytes,
    };
    bool ok = true;
    for (int rank = 0; ok && rank < needs.rank_count; rank++) {
        Channel channel = {.collective = {rank, needs.rank_count}};
        Device device = {.channel = &channel};
        Budget budget;
        Blueprint plan = {0};
        Drafter *drafter = NULL;
        ok = open_device(&device, &budget, order, err) &&
             blueprint_draw(&plan, &device, &budget, setup, weights, err) &&
             drafter_open(&drafter, &plan, &device, &budget, setup, draft_weights, err) &&
             plan_rank(&rooms[rank], &plan, drafter, &device, &budget, setup, weights, err);
        if (ok && rank == needs.rank_count - 1) {
            needs.max_slots = plan.limits.max_slots;
            needs.has_state = plan.config.recurrence.layers > 0;
            ok = plan_cache(&needs, kv_cache_name(&plan.limits), err);
        }
        drafter_free(drafter);
        blueprint_clear(&plan);
        if (device.backend)
            device.backend->ops->close(device.backend);
    }
    free(rooms);
    return ok;
}

int inspect_main(void) {
    const off_t size = lseek(STDIN_FILENO, 0, SEEK_END);
    const void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, STDIN_FILENO, 0);
    Error err;
    Worker__Inspection *order =
        bytes == MAP_FAILED ? NULL
                            : wire_unpack(&worker__inspection__descriptor, bytes, size, &err);
    const bool ok = order && order->setup
                        ? inspect(order, &err)
                        : FAIL(&err, CODE_INVALID_ARGUMENT, "--inspect is for `rouse inspect`");
    fflush(stdout);
    if (!ok)
        log_error("it would not load: %s", err.message);
    wire_free(order);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
