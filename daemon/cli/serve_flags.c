#include "daemon/cli/serve_flags.h"

#include <jansson.h>

#include "common/number.h"
#include "daemon/cli/speculative_config.h"
#include "daemon/cli/vllm_flags.h"

enum { DEFAULT_PORT = 8000, UNSET = -1 };

// The values of flags that are words here, and something else in the options.
typedef struct {
    const char *launcher, *load_format, *logprobs_mode, *generation_config;
    const char *tool_parser, *reasoning_parser, *fake_quant;
    json_t *quantization;
    bool quiet;
} Words;

static void interpret(ServeOptions *options, const Words *words) {
    options->dummy_weights = strcmp(words->load_format, "dummy") == 0;
    options->model_sampling_defaults = strcmp(words->generation_config, "auto") == 0;
    options->split_reasoning = words->reasoning_parser != NULL;
    options->log_stats = !words->quiet;
    options->tool_form = strcmp(words->tool_parser, "auto") == 0     ? TOOLS_ANY
                         : strcmp(words->tool_parser, "hermes") == 0 ? TOOLS_HERMES
                                                                     : TOOLS_LLAMA3_JSON;
    options->logprobs_mode = ROUSE__LOGPROBS_MODE__RAW;
    while (strcmp(logprobs_mode_name(options->logprobs_mode), words->logprobs_mode) != 0)
        options->logprobs_mode++;
    static const char *const launchers[] = {[LAUNCHER_AUTO] = "auto",
                                            [LAUNCHER_MPIRUN] = "mpirun",
                                            [LAUNCHER_SRUN] = "srun",
                                            [LAUNCHER_NONE] = "none"};
    while (strcmp(launchers[options->group.launcher], words->launcher) != 0)
        options->group.launcher++;
    if (options->group.max_restarts < 0)
        options->group.max_restarts = options->group.launcher == LAUNCHER_NONE ? 0 : 10;
}

bool quantizes_cache(const ServeOptions *options) {
    const char *type = options->kv_cache_dtype;
    return strncmp(type, "fp8", 3) == 0 || strcmp(type, "int8") == 0 || strcmp(type, "nvfp4") == 0;
}

// A list such as "nvfp4,kv=fp8". A format alone stands for the weights and the activations.
static void read_fake_quant(ServeOptions *options, const char *scheme, const char *command) {
    char *list = xstrdup(scheme);
    for (char *rest = list; rest;) {
        char *format = strsep(&rest, ",");
        const char *part = strchr(format, '=') ? strsep(&format, "=") : NULL;
        const char *known = strcmp(format, "fp8") == 0     ? "fp8"
                            : strcmp(format, "nvfp4") == 0 ? "nvfp4"
                                                           : NULL;
        const bool weights = !part || strcmp(part, "weights") == 0,
                   activations = !part || strcmp(part, "activations") == 0,
                   kv = part && strcmp(part, "kv") == 0;
        if (!known || !(weights || activations || kv))
            usage_error(command,
                        "--fake-quant is \"%s\", but must be fp8, nvfp4, or a list such as "
                        "weights=nvfp4,activations=fp8,kv=fp8",
                        scheme);
        options->fake_weights = weights ? known : options->fake_weights;
        options->fake_activations = activations ? known : options->fake_activations;
        options->fake_kv = kv ? known : options->fake_kv;
    }
    free(list);
    if (*options->fake_kv && quantizes_cache(options))
        usage_error(command, "--fake-quant and --kv-cache-dtype would both round the KV cache");
}

// Names go into JSON and into the labels of metrics.
static void check_name(const char *name, const char *command) {
    if (!*name || utf8_valid_prefix(span_of(name)) < strlen(name))
        usage_error(command, "a model's name must be UTF-8, and not empty");
}

static void fill_in(ServeFlags *server, const char *command) {
    ServeOptions *options = &server->options;
    if (!options->model)
        usage_error(command, "which MODEL? Give a folder or a Hugging Face name");
    if (options->block_size & (options->block_size - 1))
        usage_error(command, "--block-size is %d, but must be a power of two", options->block_size);
    if (options->max_length == 0 || options->max_length == 1)
        usage_error(command, "--max-model-len must be at least 2, or auto");

    if (server->names.count == 0)
        VEC_PUSH(&server->names, options->model);
    check_name(options->model, command);
    for (size_t i = 0; i < server->names.count; i++)
        check_name(server->names.items[i], command);
    options->names = server->names.items;
    options->name_count = server->names.count;

    Address *address = &server->http.address;
    server->http_chosen = address->port != UNSET || address->path;
    server->rpc_chosen = server->rpc != NULL;
    address->port = address->port == UNSET ? DEFAULT_PORT : address->port;
    server->rpc = server->rpc ? server->rpc : DEFAULT_RPC_ENDPOINT;
}

static void read_flags(ServeFlags *server, const Command *own, bool serves, int argc, char **argv) {
    ServeOptions *options = &server->options;
    *options = (ServeOptions){
        .config_overrides = "",
        .quantization = "",
        .group = {.ranks = 1, .timeout = 300, .start_timeout = 300, .max_restarts = -1},
        .device = "auto",
        .dtype = "auto",
        .kv_cache_dtype = "auto",
        .ngram_table = "host",
        .fake_weights = "",
        .fake_activations = "",
        .fake_kv = "",
        .max_length = -1,
        .block_size = 16,
        .snapshot_interval = 1024,
        .memory_fraction = 0.9,
        .prefix_caching = true,
        .overlap = true,
        .max_logprobs = serves ? 20 : 0,
        .max_open_samples = 1 << 17,
        .shutdown_timeout = 30,
        .transfer_timeout = 300,
        .packed_layout = "auto",
    };
    server->http = (HttpOptions){{"127.0.0.1", UNSET}, .max_connections = 10000};
    Words words = {"auto", "auto", "raw_logprobs", "auto", "auto"};
    const Flag of_model[] = {
        {"model", FLAG_STRING, &options->model, "MODEL", "the same as the operand"},
        {"revision", FLAG_STRING, &options->revision, "NAME",
         "a branch, tag or commit on Hugging Face (main)"},
        {"load-format", FLAG_CHOICE, &words.load_format, "auto|safetensors|gguf|dummy",
         "dummy needs only config.json, and makes up the weights"},
        {"seed", FLAG_LONG, &options->seed, "N", "of the dummy weights (0)"},
        {"hf-overrides", FLAG_STRING, &options->config_overrides, "JSON",
         "fields that replace those of config.json"},
        {"tokenizer", FLAG_STRING, &options->tokenizer, "MODEL",
         "where the tokenizer and the chat template come from (MODEL)"},
        {"skip-tokenizer-init", FLAG_SWITCH, &options->skip_tokenizer, NULL,
         "serve token ids only"},
        {"chat-template", FLAG_STRING, &options->chat_template, "FILE",
         "a Jinja template, or its text, in place of the model's"},
        {"default-chat-template-kwargs", FLAG_STRING, &options->chat_template_kwargs, "JSON",
         "variables for the template, which a request's own replace"},
        {"tensor-parallel-size", FLAG_INT, &options->group.ranks, "N",
         "ranks, up to the model's query heads (1)", 1, 1024, "-tp"},
        {"enable-expert-parallel", FLAG_SWITCH, &options->expert_parallel, NULL,
         "give each rank whole experts, not a slice of every one", .alias = "-ep"},
        {"launcher", FLAG_CHOICE, &words.launcher, "auto|mpirun|srun|none",
         "auto starts one rank directly and more with mpirun; none leaves it to you"},
        {"hostfile", FLAG_STRING, &options->group.hostfile, "FILE",
         "the hosts for mpirun, such as \"node1 slots=8\" (this one, or a Slurm job's)"},
        {"worker-endpoint", FLAG_STRING, &options->group.endpoint, "ENDPOINT",
         "where ranks connect (a socket of this host, or a free port if some are on others)"},
        {"rank-timeout", FLAG_NUMBER, &options->group.timeout, "SECONDS",
         "for how long the ranks may leave an order unanswered (300)", 0.1, 1e7},
        {"start-timeout", FLAG_NUMBER, &options->group.start_timeout, "SECONDS",
         "the same while they start, if it is longer (300)", 0.1, 1e7},
        {"max-restarts", FLAG_INT, &options->group.max_restarts, "N",
         "how often failed ranks are started again (10; 0 with --launcher none)", 0, 1e9},
        {"device", FLAG_CHOICE, &options->device, "auto|cuda|cpu",
         "auto takes GPUs if there are any"},
        {"dtype", FLAG_CHOICE, &options->dtype, "auto|bfloat16|float16|float32|half|float",
         "of the weights and the KV cache; auto follows the checkpoint"},
        {"kv-cache-dtype", FLAG_CHOICE, &options->kv_cache_dtype,
         "auto|fp8|fp8_e4m3|fp8_e5m2|int8|nvfp4|bfloat16|float16|float32|none",
         "auto follows the checkpoint; the last four keep floats of --dtype"},
        {"ngram-table", FLAG_CHOICE, &options->ngram_table, "host|device|file",
         "where a model's table of n-grams lies"},
        {"quantization", FLAG_STRING, &options->quantization, "SCHEME",
         "for a 16-bit checkpoint: fp8, fp8_per_tensor, fp8_per_channel, fp8_per_block, "
         "int8_per_channel_weight_only or mxfp4",
         .alias = "-q"},
        {"quantization-config", FLAG_JSON, &words.quantization, "JSON",
         "its linear scheme, layers to ignore, and targets"},
        {"fake-quant", FLAG_STRING, &words.fake_quant, "SCHEME",
         "round as a format would, on 16-bit kernels: fp8, nvfp4, or a list such as "
         "weights=nvfp4,activations=fp8,kv=fp8"},
        {"threads", FLAG_INT, &options->threads, "N", "for each rank (its share of the cores)", 1,
         1024},
        {"enforce-eager", FLAG_SWITCH, &options->eager, NULL, "capture no CUDA graphs"},
        {"deterministic", FLAG_SWITCH, &options->deterministic, NULL,
         "on CUDA, give the same bits in any batch, as the CPU always does"},
        {"max-model-len", FLAG_SIZE, &options->max_length, "N",
         "tokens in a sequence, such as 32K (the model's context)", -1, 1 << 26},
        {"max-num-seqs", FLAG_INT, &options->max_slots, "N",
         "sequences that run at once (1024 on a GPU of 70 GiB or more, else 256)", 1, 16384},
        {"max-num-batched-tokens", FLAG_SIZE, &options->max_rows, "N",
         "tokens in a step (8192 on such a GPU, 2048 on others, 512 on a CPU)", 1, 131072},
        {"block-size", FLAG_INT, &options->block_size, "N",
         "tokens in a KV block: 16, 32, 64, 128 or 256 (16)", 16, 256},
        {"gpu-memory-utilization", FLAG_NUMBER, &options->memory_fraction, "SHARE",
         "of each GPU's memory that this server may use (0.9)", 0.001, 1},
        {"kv-cache-memory-bytes", FLAG_SIZE, &options->cache_bytes, "N",
         "each rank's KV cache, such as 8G, whatever the share says", 1, 1e15},
        {"num-gpu-blocks-override", FLAG_INT, &options->blocks, "N",
         "the KV cache in blocks, on any device", 1, 1 << 22},
        {"num-state-records", FLAG_INT, &options->records, "N",
         "records of recurrent state, for sequences and snapshots (a share of the cache)", 1,
         1 << 20},
        {"state-snapshot-interval", FLAG_INT, &options->snapshot_interval, "N",
         "tokens between the snapshots of recurrent state in the prefix cache (1024)", 1, 1 << 26},
        {"enable-prefix-caching", FLAG_SWITCH, &options->prefix_caching, NULL,
         "on, unless --no-enable-prefix-caching"},
        {"async-scheduling", FLAG_SWITCH, &options->overlap, NULL,
         "overlap steps; on, unless --no-async-scheduling"},
    };
    const Flag of_server[] = {
        {"speculative-config", FLAG_JSON, &server->speculative_config, "JSON",
         "check guessed tokens along with each step, such as {\"method\": \"ngram\"} (off)",
         .alias = "-sc"},
        {"served-model-name", FLAG_WORDS, &server->names, "NAME...",
         "what requests may call the model; replies use the first (MODEL)"},
        {"generation-config", FLAG_CHOICE, &words.generation_config, "auto|vllm",
         "vllm ignores the sampling defaults of generation_config.json"},
        {"override-generation-config", FLAG_STRING, &options->generation_overrides, "JSON",
         "sampling defaults that replace those"},
        {"tool-call-parser", FLAG_CHOICE, &words.tool_parser, "auto|hermes|llama3_json",
         "how the model writes tool calls; auto follows the template"},
        {"reasoning-parser", FLAG_CHOICE, &words.reasoning_parser, "qwen3|deepseek_r1",
         "split <think> ... </think> from the content (off)"},
        {"host", FLAG_STRING, &server->http.address.host, "ADDRESS",
         "where HTTP clients connect; 0.0.0.0, with a key, lets other hosts in (127.0.0.1)"},
        {"port", FLAG_INT, &server->http.address.port, "N", "for HTTP; 0 takes a free one (8000)",
         0, 65535},
        {"uds", FLAG_STRING, &server->http.address.path, "PATH",
         "a Unix socket, in place of those two"},
        {"api-key", FLAG_WORDS, &server->keys.api_keys, "KEY...",
         "every route but /health, and the RPC, need one of these ($VLLM_API_KEY)"},
        {"api-key-file", FLAG_STRING, &server->keys.api_key_file, "FILE",
         "more such keys, one on a line"},
        {"rpc-key", FLAG_STRING, &server->keys.key_file, "FILE",
         "the server's NAME.key_secret, which puts the RPC under CURVE ($ROUSE_RPC_KEY)"},
        {"rpc-allow", FLAG_STRINGS, &server->keys.allowed, "PATH",
         "a client's NAME.key, or a folder of them; it may be repeated"},
        {"no-auth", FLAG_SWITCH, &server->keys.no_auth, NULL,
         "leave a listener that has no key of its own open, even to other hosts"},
        {"max-connections", FLAG_INT, &server->http.max_connections, "N",
         "over HTTP, at once (10000)", 1, 1 << 20},
        {"max-open-seqs", FLAG_INT, &options->max_open_samples, "N",
         "sequences that may run or wait (131072)", 1, 1 << 24},
        {"return-tokens-as-token-ids", FLAG_SWITCH, &options->tokens_as_ids, NULL,
         "spell the tokens of logprobs as token_id:N"},
        {"enable-prompt-tokens-details", FLAG_SWITCH, &options->report_cached_tokens, NULL,
         "report cached tokens in usage"},
        {"enable-return-routed-experts", FLAG_SWITCH, &options->return_experts, NULL,
         "HTTP replies that are not streamed carry routed_experts, unasked"},
        {"disable-log-stats", FLAG_SWITCH, &words.quiet, NULL, "log no throughput"},
        {"rpc", FLAG_STRING, &server->rpc, "ENDPOINT",
         "where ZeroMQ clients connect; port 0 takes a free one (" DEFAULT_RPC_ENDPOINT ")"},
        {"ready-file", FLAG_STRING, &server->ready_file, "PATH",
         "gets the endpoints and the pid, as JSON, once the server is ready"},
        {"shutdown-timeout", FLAG_NUMBER, &options->shutdown_timeout, "SECONDS",
         "for how long a stop waits for open requests (30)", 0, 1e7},
        {"weight-transfer-timeout", FLAG_NUMBER, &options->transfer_timeout, "SECONDS",
         "for how long a trainer may be silent while it joins or updates (300)", 0.1, 1e7},
        {"packed-layout", FLAG_CHOICE, &options->packed_layout, "auto|aligned|plain",
         "how the trainer's vLLM packs tensors into NCCL broadcasts; auto never guesses"},
        {"max-logprobs", FLAG_INT, &options->max_logprobs, "N",
         "the most top logprobs that a request may ask for; -1 is 1024 (20)", -1,
         MAX_LOGPROBS_LIMIT},
        {"logprobs-mode", FLAG_CHOICE, &words.logprobs_mode,
         "raw_logprobs|processed_logprobs|raw_logits|processed_logits",
         "for requests that do not say (raw_logprobs)"},
    };
    VEC(Flag) flags = {0};
    for (const Flag *flag = own->flags; flag->name; flag++)
        VEC_PUSH(&flags, *flag);
    VEC_APPEND(&flags, of_model, COUNT_OF(of_model));
    VEC_APPEND(&flags, of_server, serves ? COUNT_OF(of_server) : 0);
    VEC_PUSH(&flags, (Flag){0});
    flags_parse(&(Command){own->usage, own->summary, flags.items, &options->model, vllm_flags},
                argc, argv);
    VEC_FREE(&flags);
    interpret(options, &words);
    server->quantization_config = json_dumps(words.quantization, 0);
    options->quantization_config = server->quantization_config ? server->quantization_config : "";
    json_decref(words.quantization);
    options->speculation = speculative_config_read(server->speculative_config, argv[0]);
    if (words.fake_quant)
        read_fake_quant(options, words.fake_quant, argv[0]);
    fill_in(server, argv[0]);
}

void serve_flags_read(ServeFlags *server, int argc, char **argv) {
    const Flag flags[] = {
        {"device-memory", FLAG_SIZE, &server->device_bytes, "N",
         "plan for GPUs of this size, such as 80G, in place of this host's devices", 1, 1e15},
        {0},
    };
    const Command inspect = {
        "inspect MODEL [FLAGS]",
        "Shows what `rouse serve` would make of MODEL with these flags, without loading it.",
        flags};
    const Command serve = {"serve MODEL [FLAGS]",
                           "Serves MODEL, a folder or a Hugging Face name, over HTTP and ZeroMQ.",
                           flags + 1};
    read_flags(server, strcmp(argv[0], "inspect") == 0 ? &inspect : &serve, true, argc, argv);
}

void model_flags_read(ServeFlags *server, const Command *own, int argc, char **argv) {
    read_flags(server, own, false, argc, argv);
}

void serve_flags_clear(ServeFlags *flags) {
    free(flags->quantization_config);
    json_decref(flags->speculative_config);
    VEC_FREE(&flags->names);
    VEC_FREE(&flags->keys.api_keys);
    VEC_FREE(&flags->keys.allowed);
    VEC_FREE(&flags->http.keys);
    VEC_FREE(&flags->rpc_guard.allowed);
}
