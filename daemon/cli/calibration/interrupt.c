#include "daemon/cli/calibration/interrupt.h"

#include <signal.h>
#include <stdatomic.h>

#include "common/number.h"

static atomic_int caught;

static void note(int number) {
    caught = number;
}

void interrupt_catch(void) {
    const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction before;
        if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN) // nohup
            sigaction(numbers[i], &(struct sigaction){.sa_handler = note}, NULL);
    }
    // Then these are errors of a write.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

bool interrupt_check(Error *err) {
    return !caught || FAIL(err, CODE_CANCELLED, "stopped by a signal (%s)", strsignal(caught));
}
