// Which cores and memory a rank gets, on machines that hwloc reads from a description.
#include <stdio.h>
#include <stdlib.h>

#include "tests/unit/unit.h"
#include "worker/cores.h"

// Four NUMA nodes of four cores. Core c has the processors c and c + 16, as Linux numbers them.
// The GPU on bus 0xN0 + i hangs on node N.
enum { NODES = 4, CORES = 4, GPUS = 2 };

static void open_object(FILE *xml, const char *type, int index, unsigned processors,
                        unsigned nodes) {
    fprintf(xml,
            "<object type=\"%s\" os_index=\"%d\" cpuset=\"0x%08x\" complete_cpuset=\"0x%08x\" "
            "nodeset=\"0x%08x\" complete_nodeset=\"0x%08x\">\n",
            type, index, processors, processors, nodes, nodes);
}

static void describe_node(FILE *xml, int node) {
    const unsigned processors = 0x000f000fu << node * CORES, own = 1u << node;
    open_object(xml, "Package", node, processors, own);
    open_object(xml, "NUMANode", node, processors, own);
    fputs("</object>\n", xml);
    for (int core = node * CORES; core < (node + 1) * CORES; core++) {
        open_object(xml, "Core", core, 0x00010001u << core, own);
        for (int processor = core; processor < 32; processor += 16) {
            open_object(xml, "PU", processor, 1u << processor, own);
            fputs("</object>\n", xml);
        }
        fputs("</object>\n", xml);
    }
    for (int gpu = 0; gpu < GPUS; gpu++)
        fprintf(xml,
                "<object type=\"PCIDev\" pci_busid=\"0000:%d%d:00.0\" "
                "pci_type=\"0302 [10de:2330] [10de:16c1] a1\"/>\n",
                node, gpu);
    fputs("</object>\n", xml);
}

static int load_machine(void **state) {
    char *text;
    size_t bytes;
    FILE *xml = open_memstream(&text, &bytes);
    fputs("<topology version=\"2.0\">\n", xml);
    open_object(xml, "Machine", 0, ~0u, (1u << NODES) - 1);
    for (int node = 0; node < NODES; node++)
        describe_node(xml, node);
    fputs("</object>\n</topology>\n", xml);
    fclose(xml);
    hwloc_topology_t topology;
    const int failed = hwloc_topology_init(&topology) ||
                       hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE,
                                                      HWLOC_TYPE_FILTER_KEEP_IMPORTANT) ||
                       hwloc_topology_set_xmlbuffer(topology, text, (int)bytes + 1) ||
                       hwloc_topology_load(topology);
    free(text);
    *state = topology;
    return failed;
}

static int free_machine(void **state) {
    hwloc_topology_destroy(*state);
    return 0;
}

typedef struct {
    const char *pool;
    int rank, ranks;
    const char *buses; // two digits and a space for each rank, or NULL on the CPU
    const char *processors, *memory;
    int cores;
} Case;

static void check(hwloc_topology_t topology, const Case *one, bool pin) {
    PciAddress gpus[8];
    for (size_t i = 0; one->buses && i < (size_t)one->ranks; i++)
        snprintf(gpus[i].text, sizeof gpus[i].text, "0000:%.2s:00.0", one->buses + 3 * i);
    hwloc_cpuset_t pool = hwloc_bitmap_alloc();
    hwloc_bitmap_list_sscanf(pool, one->pool);
    Seat seat = {hwloc_bitmap_alloc(), hwloc_bitmap_alloc()};
    cores_choose(&seat, topology, pool,
                 &(World){.local_rank = one->rank, .local_ranks = one->ranks},
                 one->buses ? gpus : NULL, pin);
    char text[64];
    hwloc_bitmap_list_snprintf(text, sizeof text, seat.processors);
    assert_string_equal(text, one->processors);
    hwloc_bitmap_list_snprintf(text, sizeof text, seat.memory);
    assert_string_equal(text, one->memory);
    assert_int_equal(seat.cores, one->cores);
    hwloc_bitmap_free(seat.processors);
    hwloc_bitmap_free(seat.memory);
    hwloc_bitmap_free(pool);
}

static void a_rank_sits_near_its_gpu(void **state) {
    static const Case cases[] = {
        {"0-31", 0, 1, "20", "8-11,24-27", "2", 4},
        // The GPUs need not be numbered in the order of the nodes.
        {"0-31", 0, 8, "30 31 10 11 20 21 00 01", "12-15,28-31", "3", 2},
        {"0-31", 7, 8, "30 31 10 11 20 21 00 01", "0-3,16-19", "0", 2},
        {"0-31", 2, 3, "00 01 10", "4-7,20-23", "1", 4},
        {"2-6", 1, 2, "00 10", "4-6", "1", 3},
        {"0,4", 1, 2, "00 10", "4", "1", 1},
        // The job has no core there, or too few.
        {"0-7", 0, 1, "30", "0-7", "3", 8},
        {"3-11", 0, 2, "00 01", "3-11", "0", 4},
        // The machine does not tell where the GPU is.
        {"0-31", 1, 2, "7E 7F", "0-31", "", 8},
    };
    for (EACH(one, cases))
        check(*state, one, true);
}

static void cpu_ranks_get_whole_cores_of_their_own(void **state) {
    static const Case cases[] = {
        {"0-31", 1, 2, NULL, "8-15,24-31", "", 8},
        {"0-31", 2, 3, NULL, "10-14,26-30", "", 5},
        {"2-5,18", 0, 2, NULL, "2-3,18", "", 2},
        {"0,16", 1, 2, NULL, "", "", 0},
    };
    for (EACH(one, cases))
        check(*state, one, true);
    check(*state, &(Case){"0-31", 1, 2, NULL, "", "", 8}, false);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_sits_near_its_gpu),
        cmocka_unit_test(cpu_ranks_get_whole_cores_of_their_own),
    };
    return cmocka_run_group_tests(tests, load_machine, free_machine);
}
