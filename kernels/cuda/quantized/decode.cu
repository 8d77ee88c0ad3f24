// Any admitted matrix as floats, eight columns to a thread: for the embedding, and for cuBLASLt.
#include "kernels/cuda/quantized/weights.cuh"

// Two warps take a slab, so that both their loads and their stores are whole lines.
static __global__ void __launch_bounds__(FLAT_THREADS) decode_rows(const DecodeArgs args) {
    take_turn();
    const unsigned cols = args.matrix.cols, slabs = CEIL_DIV(cols, SLAB_WIDTH);
    const unsigned i = (unsigned)flat_index(), slab = i / 64;
    const unsigned row = slab / slabs * STRIP_ROWS + i / 8 % STRIP_ROWS;
    const unsigned col = slab % slabs * SLAB_WIDTH + i % 8 * 8;
    if (row < (unsigned)args.rows && col < cols)
        store_eight(args.type, args.output + (size_t)row * cols + col,
                    load_weights(args.matrix, args.row + row, col));
}

void launch_decode(Queue *queue, const DecodeArgs *args) {
    launch(queue, decode_rows,
           flat_grid((size_t)args->rows * ROUND_UP(args->matrix.cols, SLAB_WIDTH) / 8), *args);
}

static __global__ void __launch_bounds__(FLAT_THREADS) embed_packed(const PackedEmbedArgs args) {
    take_turn();
    const EmbedArgs &embed = args.embed;
    const unsigned i = (unsigned)flat_index(), eights = embed.hidden / 8;
    if (i / eights >= (unsigned)embed.count)
        return;
    const int id = embed.rows[i / eights].token - embed.first_id;
    Eight x = {};
    if (id >= 0 && id < embed.ids)
        x = load_weights(args.table, id, i % eights * 8);
    store_eight(embed.residual + (size_t)i * 8, x);
}

void launch_packed_embed(Queue *queue, const PackedEmbedArgs *args) {
    launch(queue, embed_packed, flat_grid((size_t)args->embed.count * args->embed.hidden / 8),
           *args);
}
