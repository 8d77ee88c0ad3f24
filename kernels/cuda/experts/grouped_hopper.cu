// The grouped product with wgmma. Few uses take a narrow kernel, of which two blocks fit a
// multiprocessor: its time is that of reading the weights, and of the gaps between kernels.
#include "kernels/cuda/experts/grouped.cuh"

// Up to this average, hardly any expert has more uses than one narrow piece holds.
constexpr int FEW_USES = 12;

template <DType TYPE>
static void launch_type(Queue *queue, const GroupedArgs &args) {
    const bool few = args.routes.count <= 32 || usual_uses(args) <= FEW_USES;
    if (args.kind == WEIGHTS_ANY)
        launch_shape<Shape<TYPE, WEIGHTS_ANY, 128, true>>(queue, args);
    else if (args.kind == WEIGHTS_CHUNKS && few)
        launch_shape<Shape<TYPE, WEIGHTS_CHUNKS, 32, true>>(queue, args);
    else if (args.kind == WEIGHTS_CHUNKS)
        launch_shape<Shape<TYPE, WEIGHTS_CHUNKS, 128, true>>(queue, args);
    else if (few)
        launch_shape<Shape<TYPE, WEIGHTS_FLOATS, 32, true>>(queue, args);
    else
        launch_shape<Shape<TYPE, WEIGHTS_FLOATS, 256, true>>(queue, args);
}

void launch_hopper_grouped(Queue *queue, const GroupedArgs *args) {
    if (args->type == DTYPE_BF16)
        launch_type<DTYPE_BF16>(queue, *args);
    else
        launch_type<DTYPE_F16>(queue, *args);
}
