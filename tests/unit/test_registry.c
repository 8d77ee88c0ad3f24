// The registry, over the CPU back end's memory.
#include "tests/unit/unit.h"
#include "worker/weights/sleep.h"

typedef enum { NOTHING, RESERVE, MAP, REBUILD } Fault;

static Fault fault;
static const Ops *cpu_ops;
static Ops faulty_ops;
static Registry registry;
static Entry *weights[4], *table, *cache;
static Error err;

static void *reserve(Backend *backend, size_t bytes, Error *error) {
    if (fault != RESERVE)
        return cpu_ops->reserve(backend, bytes, error);
    error_set(error, CODE_UNAVAILABLE, "planted");
    return NULL;
}

static bool map(Backend *backend, void *region, size_t bytes, Error *error) {
    return fault == MAP ? FAIL(error, CODE_UNAVAILABLE, "planted")
                        : cpu_ops->map(backend, region, bytes, error);
}

static bool rebuild(const Entry *entry, Backend *backend, Error *error) {
    return fault == REBUILD ? FAIL(error, CODE_UNAVAILABLE, "planted")
                            : backend->ops->fill(backend, entry->data, 42, entry->bytes, error);
}

static int set_up(void **state) {
    (void)state;
    Backend *backend = cpu_open(1, NULL, &err);
    CHECK(backend);
    faulty_ops = *(cpu_ops = backend->ops);
    faulty_ops.reserve = reserve;
    faulty_ops.map = map;
    backend->ops = &faulty_ops;
    fault = NOTHING;

    registry_init(&registry, backend);
    for (int i = 0; i < 4; i++)
        weights[i] = registry_add(&registry, CLASS_WEIGHT, 100 + 200 * i, "w%d", i);
    registry_add(&registry, CLASS_DERIVED, 1, "early");
    table = registry_add(&registry, CLASS_DERIVED, 64, "table");
    table->rebuild = rebuild;
    cache = registry_add(&registry, CLASS_CACHE, 0, "cache");
    cache->block_bytes = 1000;
    registry_size_cache(&registry, 5, 0);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    registry_clear(&registry);
    registry.backend->ops = cpu_ops;
    cpu_ops->close(registry.backend);
    return 0;
}

static void for_all_classes(bool (*action)(Registry *, EntryClass, Error *)) {
    for (EntryClass kind = 0; kind < CLASS_COUNT; kind++)
        assert_ok(action(&registry, kind, &err), &err);
}

static void entries_lie_aligned_in_order_and_keep_their_addresses(void **state) {
    (void)state;
    static const size_t offsets[] = {0, 256, 768, 1280};
    for_all_classes(registry_map);
    const char *base = weights[0]->data, *table_was = table->data;
    assert_int_equal((uintptr_t)base % ENTRY_ALIGNMENT, 0);
    assert_ptr_equal(registry_find(&registry, "w2"), weights[2]);
    assert_null(registry_find(&registry, "w4"));
    assert_true(cache->bytes == 5000 && registry_block_bytes(&registry) == 1000);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 4; i++) {
            assert_ptr_equal(weights[i]->data, base + offsets[i]);
            memset(weights[i]->data, 1, weights[i]->bytes);
        }
        assert_true(table->data == table_was && table_was[63] == 42);
        for_all_classes(registry_unmap);
        for_all_classes(registry_unmap);
        for_all_classes(registry_map);
    }
}

static void assert_lacks(const char *words) {
    assert_refused(registry_check(&registry, &err), &err, CODE_FAILED_PRECONDITION, words);
}

static void the_check_names_what_is_not_valid(void **state) {
    (void)state;
    assert_lacks("7 tensors");
    for_all_classes(registry_map);
    assert_lacks("4 tensors (w0, w1, w2, ...)");
    for (int i = 0; i < 4; i++) {
        registry_set_valid(&registry, weights[i], true);
        registry_set_valid(&registry, weights[i], true);
    }
    for_all_classes(registry_map);
    assert_ok(registry_check(&registry, &err), &err);

    assert_ok(registry_unmap(&registry, CLASS_CACHE, &err), &err);
    assert_lacks("1 tensor (cache)");
    for_all_classes(registry_unmap);
    for_all_classes(registry_map);
    assert_lacks("4 tensors (w0, ");
}

static void a_failed_map_leaves_the_class_unmapped(void **state) {
    (void)state;
    for (fault = RESERVE; fault <= REBUILD; fault++) {
        assert_refused(registry_map(&registry, CLASS_DERIVED, &err), &err, CODE_UNAVAILABLE,
                       fault == REBUILD ? "derived tables: table: planted"
                                        : "derived tables: planted");
        assert_false(registry.regions[CLASS_DERIVED].mapped);
        assert_lacks("7 tensors");
    }
    fault = NOTHING;
    assert_ok(registry_map(&registry, CLASS_DERIVED, &err), &err);
    assert_true(table->valid && *(char *)table->data == 42);
}

static void poison_fills_new_memory_before_tables_are_built(void **state) {
    (void)state;
    registry.poison = true;
    for_all_classes(registry_map);
    assert_int_equal(((uint8_t *)cache->data)[4999], 0xff);
    assert_int_equal(*(uint8_t *)table->data, 42);
}

static size_t copied_out;

static void *pin(Backend *backend, size_t bytes, Error *error) {
    (void)backend, (void)error;
    return xcalloc(bytes, 1);
}

static void unpin(Backend *backend, void *host, size_t bytes) {
    (void)backend, (void)bytes;
    free(host);
}

static bool copy_pinned(Backend *backend, void *to, const void *from, size_t bytes, bool to_device,
                        Error *error) {
    copied_out += to_device ? 0 : bytes;
    return backend->ops->upload(backend, to, from, bytes, error);
}

static bool finish(Backend *backend, Error *error) {
    (void)backend, (void)error;
    return true;
}

static void write_entry(Entry *entry, int byte) {
    memset(entry->data, byte, entry->bytes);
    entry->saved = false;
    registry_set_valid(&registry, entry, true);
}

static bool holds(const Entry *entry, int byte) {
    return entry->valid && ((uint8_t *)entry->data)[0] == byte &&
           ((uint8_t *)entry->data)[entry->bytes - 1] == byte;
}

static void sleep_and_wake(int level) {
    copied_out = 0;
    assert_ok(sleep_reside(&registry, level, true, &err), &err);
    assert_false(registry_check(&registry, &err));
    assert_ok(sleep_reside(&registry, 0, false, &err), &err);
}

static void check_what_sleep_keeps(void) {
    Entry *scale = registry_add(&registry, CLASS_SCALE, 4, "k_scale");
    const bool copies = !registry.backend->is_host;
    registry.poison = true;
    for_all_classes(registry_map);
    write_entry(scale, 7);
    for (int i = 0; i < 4; i++)
        write_entry(weights[i], i);

    sleep_and_wake(1);
    assert_int_equal(copied_out, copies * (2048 + 256));
    sleep_and_wake(1);
    assert_int_equal(copied_out, 0);
    write_entry(weights[1], 9);
    sleep_and_wake(1);
    assert_int_equal(copied_out, copies * 512);
    assert_true(holds(weights[0], 0) && holds(weights[1], 9) && holds(weights[3], 3));
    assert_ok(registry_check(&registry, &err), &err);

    assert_ok(sleep_reside(&registry, 1, true, &err), &err);
    sleep_and_wake(2);
    assert_null(registry.regions[CLASS_WEIGHT].copy);
    assert_true(holds(scale, 7) && holds(table, 42));
    assert_lacks("4 tensors (w0, ");
}

static void sleep_keeps_scales_in_place_on_a_host(void **state) {
    (void)state;
    check_what_sleep_keeps();
}

static void sleep_copies_from_a_device_only_what_has_changed(void **state) {
    (void)state;
    registry.backend->is_host = false;
    faulty_ops.pin = pin;
    faulty_ops.unpin = unpin;
    faulty_ops.copy_pinned = copy_pinned;
    faulty_ops.finish = finish;
    check_what_sleep_keeps();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(entries_lie_aligned_in_order_and_keep_their_addresses,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(the_check_names_what_is_not_valid, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_failed_map_leaves_the_class_unmapped, set_up, tear_down),
        cmocka_unit_test_setup_teardown(poison_fills_new_memory_before_tables_are_built, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(sleep_keeps_scales_in_place_on_a_host, set_up, tear_down),
        cmocka_unit_test_setup_teardown(sleep_copies_from_a_device_only_what_has_changed, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
