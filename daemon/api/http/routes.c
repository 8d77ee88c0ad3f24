// The table of routes, and those that only describe the server.
#include "daemon/api/http/routes.h"

#include <time.h>

#include "daemon/api/json_out.h"
#include "daemon/api/service.h"

static void reply_with_text(Exchange *exchange, const char *json) {
    Text out = {0};
    put_json(&out, json);
    exchange_reply_json(exchange, &out);
}

void reply_with(Exchange *exchange, json_t *value) {
    char *text = json_dumps(value, JSON_COMPACT | JSON_REAL_PRECISION(15));
    reply_with_text(exchange, text);
    free(text);
    json_decref(value);
}

static void answer_probe(Exchange *exchange, bool is_well, const Error *err) {
    if (is_well)
        exchange_reply(exchange, "text/plain", &(Text){0});
    else
        exchange_fail(exchange, err);
}

static void health(Exchange *exchange, void *service) {
    Error err;
    answer_probe(exchange, service_is_healthy(service, &err), &err);
}

// Whoever kills a server that fails this should not kill one that is mending itself.
static void liveness(Exchange *exchange, void *service) {
    Error err;
    answer_probe(exchange, service_is_serving(service, &err), &err);
}

static void version(Exchange *exchange, void *service) {
    (void)service;
    reply_with(exchange, json_pack("{ss}", "version", ROUSE_VERSION));
}

static void models(Exchange *exchange, void *context) {
    const Service *service = context;
    const ServeOptions *options = service->options;
    json_t *list = json_array();
    for (size_t i = 0; i < options->name_count; i++)
        json_array_append_new(list,
                              json_pack("{ss ss sI ss ss sn si s[]}", "id", options->names[i],
                                        "object", "model", "created", (json_int_t)time(NULL),
                                        "owned_by", "rouse", "root", options->model, "parent",
                                        "max_model_len", service->model.max_length, "permission"));
    reply_with(exchange, json_pack("{ss so}", "object", "list", "data", list));
}

static void tokenizer_info(Exchange *exchange, void *context) {
    const Service *service = context;
    Error err;
    if (served_model_has_text(&service->model, &err))
        reply_with_text(exchange, service->model.tokenizer_info);
    else
        exchange_fail(exchange, &err);
}

// The part of vLLM's configuration that has a meaning here, under its names.
static json_t *describe_config(const Service *service) {
    const ServeOptions *options = service->options;
    const EngineConfig *sizes = &service->sizes;
    json_t *model = json_pack(
        "{ss ss ss+ si si ss sb}", "model", options->model, "served_model_name", options->names[0],
        "dtype", "torch.", group_loaded(service->group, 0)->dtype, "max_model_len",
        sizes->max_length, "max_logprobs", service->model.max_logprobs, "logprobs_mode",
        logprobs_mode_name(options->logprobs_mode), "return_sampling_mask", false);
    json_t *cache = json_pack("{si si sb sf}", "block_size", sizes->block_size, "num_gpu_blocks",
                              sizes->blocks, "enable_prefix_caching", sizes->prefix_caching,
                              "gpu_memory_utilization", options->memory_fraction);
    json_t *parallel = json_pack("{si si si si}", "tensor_parallel_size", options->group.ranks,
                                 "pipeline_parallel_size", 1, "data_parallel_size", 1, "world_size",
                                 options->group.ranks);
    json_t *scheduler = json_pack("{si si}", "max_num_seqs", sizes->max_slots,
                                  "max_num_batched_tokens", sizes->max_rows);
    return json_pack("{so so so so s{ss} sn}", "model_config", model, "cache_config", cache,
                     "parallel_config", parallel, "scheduler_config", scheduler,
                     "weight_transfer_config", "backend", "nccl", "lora_config");
}

static void server_info(Exchange *exchange, void *service) {
    reply_with(exchange, json_pack("{so s{} s{ss}}", "vllm_config", describe_config(service),
                                   "vllm_env", "system_env", "rouse_version", ROUSE_VERSION));
}

static void world_size(Exchange *exchange, void *context) {
    const Service *service = context;
    reply_with(exchange, json_pack("{si}", "world_size", service->options->group.ranks));
}

static void metrics(Exchange *exchange, void *context) {
    const Service *service = context;
    const EngineStats stats = engine_stats(service->generator.engine);
    Text page = {0};
    metrics_write(&page, &service->generator.metrics, &stats, &service->sizes,
                  service->generator.lifecycle, service->options->names[0]);
    exchange_reply(exchange, "text/plain; version=0.0.4; charset=utf-8", &page);
}

const Route http_routes[] = {
    {EVHTTP_REQ_POST, "/v1/completions", route_completions},
    {EVHTTP_REQ_POST, "/v1/chat/completions", route_chat},
    {EVHTTP_REQ_POST, "/inference/v1/generate", route_tokens},
    {EVHTTP_REQ_POST, "/tokenize", route_tokenize},
    {EVHTTP_REQ_POST, "/detokenize", route_detokenize},
    {EVHTTP_REQ_GET, "/v1/models", models},
    {EVHTTP_REQ_GET, "/tokenizer_info", tokenizer_info},
    {EVHTTP_REQ_GET, "/health", health},
    {EVHTTP_REQ_GET, "/ping", health},
    {EVHTTP_REQ_GET, "/liveness", liveness},
    {EVHTTP_REQ_GET, "/version", version},
    {EVHTTP_REQ_GET, "/server_info", server_info},
    {EVHTTP_REQ_GET, "/metrics", metrics},
    {EVHTTP_REQ_GET, "/get_world_size", world_size},
    {EVHTTP_REQ_GET, "/is_sleeping", route_is_sleeping},
    {EVHTTP_REQ_GET, "/is_paused", route_is_paused},
    {EVHTTP_REQ_GET, "/weight_info", route_weight_info},
    {EVHTTP_REQ_POST, "/sleep", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/release_kv_cache_memory", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/wake_up", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/pause", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/resume", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/abort_requests", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/inference/v1/abort_requests", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/reset_prefix_cache", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/collective_rpc", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/weight_checker", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/update_weight_version", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/init_weight_transfer_engine", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/shutdown_weight_transfer_engine", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/start_weight_update", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/update_weights", route_control, .controls = true},
    {EVHTTP_REQ_POST, "/finish_weight_update", route_control, .controls = true},
    {0},
};
