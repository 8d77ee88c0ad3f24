#include "daemon/cli/calibration/trial.h"

#include "daemon/api/control/command.h"
#include "daemon/cli/calibration/interrupt.h"

// One turn of the loop, unless there is no point in waiting any more.
static bool turn(Trial *trial, Error *err) {
    if (!interrupt_check(err))
        return false;
    if (trial->service->failed) // and has logged why
        return FAIL(err, CODE_ABORTED, "%s could not be run", trial->service->options->model);
    event_base_loop(trial->loop, EVLOOP_ONCE);
    return true;
}

// It only ends a turn, so that a signal is seen soon.
static void on_tick(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what, (void)context;
}

static bool on_ready(void *context, Error *err) {
    (void)context, (void)err;
    return true;
}

bool trial_start(Trial *trial, const ServeOptions *options, Error *err) {
    trial->loop = event_base_new();
    trial->tick = event_new(trial->loop, -1, EV_PERSIST, on_tick, NULL);
    event_add(trial->tick, &(struct timeval){0, 100000});
    trial->service = service_new(trial->loop, options, err);
    if (!trial->service)
        return false;
    trial->service->on_ready = on_ready;
    service_start(trial->service);
    while (trial->service->state != ROUSE__STATE__SERVING)
        if (!turn(trial, err))
            return false;
    return true;
}

void trial_stop(Trial *trial) {
    if (!trial->service)
        return;
    service_stop(trial->service, false);
    while (!event_base_got_break(trial->loop))
        event_base_loop(trial->loop, EVLOOP_ONCE);
}

void trial_clear(Trial *trial) {
    trial_stop(trial);
    if (trial->service)
        service_free(trial->service);
    if (trial->loop) {
        event_free(trial->tick);
        event_base_free(trial->loop);
    }
    *trial = (Trial){0};
}

// Running passages.

typedef struct Flight Flight;

typedef struct {
    Scorer *scorer;
    void *context;
    size_t open, tokens_done;
    const Flight *broken; // the first
} Run;

struct Flight {
    Run *run;
    const Passage *passage;
    size_t next_score;
    Request *handle;
};

static bool hear(void *owner, const Output *output) {
    Flight *flight = owner;
    Run *run = flight->run;
    if (output->kind == OUTPUT_PROMPT_SCORE) {
        run->scorer(run->context, flight->next_score++, output);
    } else if (output->finish == FINISH_NOT_FINITE) {
        run->broken = run->broken ?: flight;
    } else if (output->finish != FINISH_NONE) {
        run->open--;
        run->tokens_done += flight->passage->ids.count;
    }
    return true;
}

static bool blame(const Passages *passages, const Passage *passage, Error *err) {
    return passage->line ? FAIL_IN(err, "line %zu", passage->line)
                         : FAIL_IN(err, "sample %td", passage - passages->list.items + 1);
}

static bool launch(Trial *trial, Flight *flight, Error *err) {
    Worker__Admission greedy = WORKER__ADMISSION__INIT;
    greedy.top_p = greedy.repetition_penalty = 1;
    const bool scores = flight->run->scorer != NULL;
    const RequestSpec spec = {
        .prompt = flight->passage->ids.items,
        .prompt_length = flight->passage->ids.count,
        .samples = 1,
        .max_tokens = scores ? 0 : 1,
        .logprobs = LOGPROBS_NONE,
        .prompt_logprobs = scores ? trial->service->model.max_logprobs : LOGPROBS_NONE,
        .sampling = &greedy,
    };
    flight->handle = engine_add(trial->service->generator.engine, &spec, hear, flight, err);
    return flight->handle != NULL;
}

bool trial_run(Trial *trial, const Passages *passages, size_t first, size_t count, Scorer *scorer,
               void *context, Error *err) {
    const Generator *generator = &trial->service->generator;
    Run run = {scorer, context, count, trial->progress.done};
    Flight *flights = NEW_ARRAY(Flight, count);
    bool ok = true;
    for (size_t i = 0, scores = 0; ok && i < count; i++) {
        flights[i] = (Flight){&run, &passages->list.items[first + i], scores};
        scores += flights[i].passage->ids.count - 1;
        ok = launch(trial, &flights[i], err) || blame(passages, flights[i].passage, err);
    }
    event_active(generator->changed, 0, 0);
    while (ok && run.open > 0 && !run.broken) {
        ok = turn(trial, err);
        progress_update(&trial->progress, run.tokens_done, trial->progress.total);
    }
    if (ok && run.broken) {
        error_set(err, CODE_OUT_OF_RANGE, "the logits are not finite");
        ok = blame(passages, run.broken->passage, err);
    }
    for (size_t i = 0; i < count && flights[i].handle; i++)
        engine_release(generator->engine, flights[i].handle);
    free(flights);
    return ok;
}

// Reading maxima.

static void order_maxima(ControlCommand *self) {
    Worker__ReadMaxima read = WORKER__READ_MAXIMA__INIT;
    command_order(self, ORDER(READ_MAXIMA, read_maxima, &read), command_end);
}

typedef struct {
    bool has_come;
    Error end;
} Answer;

static void take_answer(void *context, const Rouse__ControlReply *reply, const Error *end) {
    (void)reply;
    *(Answer *)context = (Answer){true, *end};
}

bool trial_read_maxima(Trial *trial, Error *err) {
    if (trial->service->failed)
        return turn(trial, err);
    Answer answer = {0};
    ControlCommand *command = control_add_own(trial->service->control, order_maxima);
    command->sink = (CommandSink){take_answer, &answer};
    while (!answer.has_come || trial->service->failed) {
        if (!turn(trial, err)) {
            trial_stop(trial); // which ends the command
            return false;
        }
    }
    if (answer.end.code != CODE_OK)
        *err = answer.end;
    return answer.end.code == CODE_OK;
}
