// The grouped product with mma.sync, for every GPU.
#include "kernels/cuda/experts/grouped.cuh"

template <DType TYPE>
static void launch_type(Queue *queue, const GroupedArgs &args) {
    if (args.kind == WEIGHTS_FLOATS)
        launch_shape<Shape<TYPE, WEIGHTS_FLOATS, 128, false>>(queue, args);
    else if (args.kind == WEIGHTS_CHUNKS)
        launch_shape<Shape<TYPE, WEIGHTS_CHUNKS, 64, false>>(queue, args);
    else
        launch_shape<Shape<TYPE, WEIGHTS_ANY, 32, false>>(queue, args);
}

void launch_grouped(Queue *queue, const GroupedArgs *args) {
    if (args->type == DTYPE_BF16)
        launch_type<DTYPE_BF16>(queue, *args);
    else
        launch_type<DTYPE_F16>(queue, *args);
}
