// The largest magnitudes that any rank has seen so far. All of them are finite.
#pragma once

#include <jansson.h>

#include "daemon/group/group.h"

// Objects whose keys are the names of modules, in the order of the forward pass.
typedef struct {
    json_t *inputs;        // of linear modules: a number
    json_t *keys, *values; // of attention: a list, with a number for each KV head
} Maxima;

Maxima maxima_new(void);
void maxima_clear(Maxima *maxima);

// Takes in the ranks' answers to a ReadMaxima, or names the first place that was not finite.
bool maxima_add(Maxima *maxima, const Group *group, int ranks, Error *err);
