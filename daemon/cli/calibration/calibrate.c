// rouse calibrate: sends samples through a model, and writes it again with the scales that fit
// their largest activations.
#include <sys/stat.h>

#include "common/log.h"
#include "daemon/cli/calibration/export.h"
#include "daemon/cli/calibration/interrupt.h"
#include "daemon/cli/calibration/trial.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/serve_flags.h"

// The maxima are read after so many samples, so a fault that never reaches the logits is found
// soon.
enum { ROUND_SAMPLES = 64 };

typedef struct {
    ServeFlags flags;
    DataOptions data_options;
    const char *out;
    Scheme scheme;
    bool scheme_chosen; // or else it is all that the model can take

    Draft draft;
    Data data;
    Trial trial;
    Checkpoint *checkpoint;
    Passages passages;
    Maxima maxima;
} Calibration;

static bool is(const char *word, const char *other) {
    return strcmp(word, other) == 0;
}

// The two flags that would quantize a server say what to write.
static void read_scheme(Calibration *self, const char *command) {
    const ServeOptions *options = &self->flags.options;
    const char *weights = options->quantization, *kv = options->kv_cache_dtype;
    Scheme *scheme = &self->scheme;
    self->scheme_chosen = *weights || !is(kv, "auto");
    if (is(weights, "fp8") || is(weights, "fp8_per_tensor") || !self->scheme_chosen)
        scheme->weights = WEIGHTS_PER_TENSOR;
    else if (is(weights, "fp8_per_channel"))
        scheme->weights = WEIGHTS_PER_CHANNEL;
    else if (*weights)
        usage_error(command, "--quantization must be fp8, fp8_per_tensor or fp8_per_channel");
    if (is(kv, "fp8") || is(kv, "fp8_e4m3") || !self->scheme_chosen)
        scheme->kv = SCALES_FP8;
    else if (is(kv, "nvfp4"))
        scheme->kv = SCALES_NVFP4;
    else if (is(kv, "fp8_e5m2") || is(kv, "int8"))
        usage_error(command, "a KV cache of %s takes no calibration; serve with that flag", kv);

    if (scheme->weights == WEIGHTS_KEPT && scheme->kv == SCALES_KEPT)
        usage_error(command, "that leaves nothing to calibrate; add --quantization fp8");
    if (scheme->kv_per_head && scheme->kv != SCALES_FP8)
        usage_error(command, "--kv-scales head needs --kv-cache-dtype fp8");
    if (scheme->ignore.count > 0 && scheme->weights == WEIGHTS_KEPT)
        usage_error(command, "--ignore needs --quantization");
}

static void read_flags(Calibration *self, int argc, char **argv) {
    self->data_options = (DataOptions){.count = 512, .length = 512};
    const char *kv_scales = "tensor";
    const Flag own[] = {
        DATA_FLAGS(&self->data_options, "512"),
        {"out", FLAG_STRING, &self->out, "DIR", "the new checkpoint, which must not exist yet"},
        {"kv-scales", FLAG_CHOICE, &kv_scales, "tensor|head",
         "one FP8 scale for all of a layer's keys, or one for each KV head (tensor)"},
        {"ignore", FLAG_WORDS, &self->scheme.ignore, "GLOB...",
         "modules whose weights stay as they are, such as '*.down_proj'"},
        {0},
    };
    const Command command = {
        "calibrate MODEL --data FILE --out DIR [FLAGS]",
        "Writes MODEL again, with scales from the samples' largest activations.\n"
        "--quantization fp8|fp8_per_channel asks for FP8 weights and static input scales, and\n"
        "--kv-cache-dtype fp8|nvfp4 for KV scales. With neither, it writes both for fp8.",
        own};
    model_flags_read(&self->flags, &command, argc, argv);
    ServeOptions *options = &self->flags.options;
    if (!self->data_options.path || !self->out || !*self->out)
        usage_error(argv[0], "it needs --data FILE and --out DIR");
    if (options->dummy_weights || *options->fake_weights || *options->fake_activations ||
        *options->fake_kv)
        usage_error(argv[0], "it observes the real model, with no dummy weights or --fake-quant");
    if (*options->quantization_config)
        usage_error(argv[0], "it takes --ignore in place of --quantization-config");
    self->scheme.kv_per_head = is(kv_scales, "head");
    read_scheme(self, argv[0]);
    options->quantization = "";
    options->kv_cache_dtype = "none";
    options->observes = true;
    options->log_stats = false;
}

static bool open_original(Calibration *self, const ServedModel *model, Error *err) {
    const char *dir = hub_folder(model->files);
    const QuantConfig *declared = &model->config.quantization;
    struct stat info;
    if (stat(dir, &info) != 0 || !S_ISDIR(info.st_mode))
        return FAIL(err, CODE_UNIMPLEMENTED,
                    "a GGUF file has no place for scales, and its KV cache needs none; serve it "
                    "with --kv-cache-dtype");
    if (declared->has_weights && self->scheme.weights != WEIGHTS_KEPT) {
        if (self->scheme_chosen)
            return FAIL(err, CODE_INVALID_ARGUMENT,
                        "--quantization is for 16-bit checkpoints, but this one is quantized "
                        "already (%s)",
                        quant_method_name(declared->method));
        self->scheme.weights = WEIGHTS_KEPT;
    }
    if (*self->flags.options.config_overrides)
        log_warning("--hf-overrides is not written down, so the result needs that flag too");
    self->checkpoint = checkpoint_open(dir, err);
    return self->checkpoint != NULL;
}

// Where the logits were not finite, the maxima may tell why.
static bool observe_round(Calibration *self, size_t first, size_t count, Error *err) {
    Trial *trial = &self->trial;
    const bool ran = trial_run(trial, &self->passages, first, count, NULL, NULL, err);
    if (!ran && err->code != CODE_OUT_OF_RANGE)
        return false;
    Error later;
    const bool read = trial_read_maxima(trial, &later);
    if (read &&
        maxima_add(&self->maxima, trial->service->group, self->flags.options.group.ranks, &later))
        return ran;
    if (ran) {
        *err = later;
    } else if (read) {
        const Error symptom = *err;
        error_set(err, later.code, "%s, because %s", symptom.message, later.message);
    }
    return false;
}

static bool observe(Calibration *self, Error *err) {
    const size_t count = self->passages.list.count;
    if (!trial_read_maxima(&self->trial, err)) // those of the ranks' warm-up
        return false;
    self->trial.progress = progress_start_counting("calibrating", self->passages.tokens, "tokens");
    for (size_t first = 0; first < count; first += ROUND_SAMPLES)
        if (!observe_round(self, first, MIN(count - first, ROUND_SAMPLES), err))
            return false;
    progress_finish(&self->trial.progress);
    return true;
}

static bool calibrate(Calibration *self, Error *err) {
    if (!draft_open(&self->draft, self->out, err) ||
        !data_read(&self->data, &self->data_options, err) ||
        !trial_start(&self->trial, &self->flags.options, err))
        return false;
    const ServedModel *model = &self->trial.service->model;
    if (!open_original(self, model, err) ||
        !data_encode(&self->passages, &self->data, model, err) || !observe(self, err))
        return false;
    trial_stop(&self->trial);
    const Original original = {hub_folder(model->files), self->checkpoint,
                               &model->config.quantization};
    return export_model(&self->draft, &original, &self->scheme, &self->maxima, err) &&
           draft_publish(&self->draft, err);
}

int command_calibrate(int argc, char **argv) {
    Calibration self = {0};
    read_flags(&self, argc, argv);
    interrupt_catch();
    self.maxima = maxima_new();
    Error err;
    const bool ok = calibrate(&self, &err);
    if (ok)
        log_info("wrote %s", self.draft.target);
    else
        log_error("%s; nothing was written", err.message);

    draft_clear(&self.draft);
    trial_clear(&self.trial);
    checkpoint_close(self.checkpoint);
    maxima_clear(&self.maxima);
    passages_clear(&self.passages);
    data_clear(&self.data);
    VEC_FREE(&self.scheme.ignore);
    serve_flags_clear(&self.flags);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
