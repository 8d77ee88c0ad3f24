#include "daemon/cli/calibration/maxima.h"

#include <math.h>
#include <string.h>

Maxima maxima_new(void) {
    return (Maxima){json_object(), json_object(), json_object()};
}

void maxima_clear(Maxima *maxima) {
    json_decref(maxima->inputs);
    json_decref(maxima->keys);
    json_decref(maxima->values);
}

// The ranks' lists differ, since their shares do. Rank 0 has a share of every module.
static size_t place_in_pass(const Worker__Done *first, const Worker__Maximum *maximum) {
    size_t i = 0;
    while (i < first->n_maxima && (first->maxima[i]->place != maximum->place ||
                                   strcmp(first->maxima[i]->module, maximum->module) != 0))
        i++;
    return i;
}

static bool check_finite(const Group *group, int ranks, Error *err) {
    static const char *const places[] = {[WORKER__MAXIMUM__PLACE__INPUT] = "the input",
                                         [WORKER__MAXIMUM__PLACE__KEYS] = "a key",
                                         [WORKER__MAXIMUM__PLACE__VALUES] = "a value",
                                         [WORKER__MAXIMUM__PLACE__RESIDUAL] = "the output"};
    size_t earliest = SIZE_MAX;
    for (int rank = 0; rank < ranks; rank++) {
        const Worker__Done *done = group_done(group, rank);
        size_t i = 0;
        while (i < done->n_maxima && isfinite(done->maxima[i]->value))
            i++;
        const size_t place =
            i < done->n_maxima ? place_in_pass(group_done(group, 0), done->maxima[i]) : SIZE_MAX;
        if (place >= earliest)
            continue;
        earliest = place;
        const Worker__Maximum *fault = done->maxima[i];
        error_set(err, CODE_OUT_OF_RANGE,
                  "%s of %s is not finite: a weight is NaN or infinite, or an activation outgrew "
                  "--dtype",
                  places[fault->place & 3], fault->module);
    }
    return earliest == SIZE_MAX;
}

// The number for the maximum's place, which starts at 0.
static json_t *find_number(Maxima *maxima, const Worker__Maximum *maximum) {
    const bool is_input = maximum->place == WORKER__MAXIMUM__PLACE__INPUT;
    json_t *table = is_input                                         ? maxima->inputs
                    : maximum->place == WORKER__MAXIMUM__PLACE__KEYS ? maxima->keys
                                                                     : maxima->values;
    if (!json_object_get(table, maximum->module))
        json_object_set_new(table, maximum->module, is_input ? json_real(0) : json_array());
    json_t *own = json_object_get(table, maximum->module);
    while (json_is_array(own) && json_array_size(own) <= maximum->head)
        json_array_append_new(own, json_real(0));
    return is_input ? own : json_array_get(own, maximum->head);
}

bool maxima_add(Maxima *maxima, const Group *group, int ranks, Error *err) {
    if (!check_finite(group, ranks, err))
        return false;
    for (int rank = 0; rank < ranks; rank++) {
        const Worker__Done *done = group_done(group, rank);
        for (size_t i = 0; i < done->n_maxima; i++) {
            if (done->maxima[i]->place == WORKER__MAXIMUM__PLACE__RESIDUAL)
                continue;
            json_t *number = find_number(maxima, done->maxima[i]);
            json_real_set(number, fmax(json_real_value(number), done->maxima[i]->value));
        }
    }
    return true;
}
