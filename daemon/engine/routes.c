#include "daemon/engine/routes.h"

#include <string.h>

Routes routes_start(const EngineConfig *config) {
    return (Routes){config->route_bytes, config->blocks, config->block_size};
}

void routes_clear(Routes *self) {
    free(self->rows);
    VEC_FREE(&self->gathered);
}

static uint8_t *row_at(const Routes *self, const Sequence *sequence, int position) {
    const size_t block = sequence->table.items[position / self->block_size];
    return self->rows + (block * self->block_size + position % self->block_size) * self->row_bytes;
}

void routes_keep(Routes *self, const Plan *plan, const Worker__StepResult *result) {
    if (plan->routed.count > 0 && !self->rows)
        self->rows = xcalloc((size_t)self->blocks * self->block_size, self->row_bytes);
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
