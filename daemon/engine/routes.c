#include "daemon/engine/routes.h"

#include <string.h>

Routes routes_start(const EngineConfig *config) {
    const int blocks = config->route_bytes > 0 ? config->blocks : 0;
    return (Routes){config->route_bytes, blocks, config->block_size, NEW_ARRAY(uint8_t *, blocks)};
}

void routes_clear(Routes *self) {
    for (int id = 0; id < self->blocks; id++)
        free(self->rows[id]);
    free(self->rows);
    VEC_FREE(&self->gathered);
}

static uint8_t *row_at(Routes *self, const Sequence *sequence, int position) {
    uint8_t **block = &self->rows[sequence->table.items[position / self->block_size]];
    if (!*block)
        *block = xcalloc(self->block_size, self->row_bytes);
    return *block + position % self->block_size * self->row_bytes;
}

void routes_keep(Routes *self, const Plan *plan, const Worker__StepResult *result) {
    for (size_t i = 0; i < plan->routed.count; i++) {
        const RoutedSpan *span = &plan->routed.items[i];
        for (int row = 0; row < span->rows; row++)
            memcpy(row_at(self, span->sequence, span->first_position + row),
                   result->experts.data + (span->first_row + row) * self->row_bytes,
                   self->row_bytes);
    }
}

void routes_attach(Routes *self, Output *output, const Sequence *sequence, int first, int end) {
    self->gathered.count = 0;
    for (int position = first; position < end; position++)
        VEC_APPEND(&self->gathered, row_at(self, sequence, position), self->row_bytes);
    output->routes = self->gathered.items;
    output->route_bytes = self->gathered.count;
}
