// The rope table, against LlamaRotaryEmbedding of transformers 5.17.
#include <math.h>

#include "tests/unit/unit.h"
#include "worker/layers/rope.h"

enum { HEAD_SIZE = 8, POSITION = 8200 }; // past the first chunk of the table

static void each_kind_gives_the_cosines_and_sines_of_transformers(void **state) {
    (void)state;
    static const struct {
        RopeConfig rope;
        double row[HEAD_SIZE];
    } cases[] = {
        {{ROPE_PLAIN, 1e4, 1, 1},
         {0.9034, -0.9990, 0.9497, -0.3392, 0.4288, -0.0443, 0.3132, 0.9407}},
        {{ROPE_LINEAR, 1e4, 4, 1},
         {-0.1106, -0.6992, -0.0796, -0.4611, 0.9939, -0.7149, 0.9968, 0.8874}},
        {{ROPE_LLAMA3, 1e4, 8, 1, .original_length = 1024, 1, 4},
         {0.9034, -0.9990, 0.9841, 0.5191, 0.4288, -0.0443, 0.1777, 0.8547}},
        {{ROPE_YARN, 1e4, 4, 1.25, .original_length = 1024, 1, 32, true},
         {1.1292, 0.9127, -1.2342, -0.5763, 0.5360, -0.8541, -0.1983, 1.1092}},
        {{ROPE_YARN, 1e4, 4, 1.25, .original_length = 1024, 1, 32, false},
         {1.1292, -1.1918, -0.7840, -0.5763, 0.5360, 0.3770, -0.9736, 1.1092}},
    };
    Error err;
    Backend *backend = cpu_open(1, NULL, &err);
    CHECK(backend);
    for (EACH(item, cases)) {
        const ModelConfig config = {.head_size = HEAD_SIZE, .rope = item->rope};
        const Limits limits = {.max_length = POSITION + 1};
        Registry registry;
        registry_init(&registry, backend);
        const Trunk trunk = {.config = &config, .limits = &limits, .registry = &registry};
        const Entry *entry = rope_declare(&trunk);
        assert_ok(registry_map(&registry, CLASS_DERIVED, &err), &err);
        const float(*table)[HEAD_SIZE] = entry->data;
        for (int i = 0; i < HEAD_SIZE; i++)
            CHECK(fabs(table[POSITION][i] - item->row[i]) < 3e-4);
        registry_clear(&registry);
    }
    backend->ops->close(backend);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_kind_gives_the_cosines_and_sines_of_transformers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
