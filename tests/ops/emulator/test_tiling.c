// The host's plan for attention: whatever the batch, every key of every row is summed exactly once,
// inside the room that was set aside.
#include "kernels/cuda/tiling.h"
#include "tests/ops/random.h"
#include "tests/ops/rig.h"

enum { H100_PROCESSORS = 132, MAX_ROWS = 8192, MAX_SLOTS = 1024, MAX_LENGTH = 131072 };

static const Heads LLAMA_8B = {32, 8, 4, 0, 128};

typedef enum { PLAIN, HOPPER, HOPPER_CODED, DEVICE_KINDS } DeviceKind;

static Tiling open_tiling(Heads heads, int processors, bool deterministic, DeviceKind kind) {
    const Limits limits = {.max_rows = MAX_ROWS,
                           .max_slots = MAX_SLOTS,
                           .max_length = MAX_LENGTH,
                           .heads = heads,
                           .kv_type = kind == HOPPER_CODED ? KV_E4M3 : KV_FLOATS};
    const Variant variant = {kind != PLAIN, kind != PLAIN, .stream_codes = true};
    Tiling tiling;
    assert_true(tiling_init(&tiling, &limits, processors, &variant, deterministic));
    return tiling;
}

static void test_padding(void **state) {
    (void)state;
    int sizes = 0;
    for (int rows = 1, before = 0; rows <= 1000; rows++) {
        const int padded = tiling_padded_rows(rows, 1000);
        assert_in_range(padded, rows, MIN(1000, rows + MAX(7, rows / 4)));
        assert_int_equal(tiling_padded_rows(padded, 1000), padded);
        sizes += padded != before;
        before = padded;
    }
    assert_in_range(sizes, 1, 40);
    assert_int_equal(tiling_padded_rows(1, 1000), 1);
    assert_int_equal(tiling_padded_rows(3, 3), 3);
}

// What the pieces say of one packed row.
typedef struct {
    int shares, pieces, share_sum;
    int first_record, stride;
} Tally;

static void tally_piece(Tally *tallies, bool *records, const Tiling *tiling, const Piece *piece) {
    const int group = tiling->heads.group;
    for (int i = 0; i < piece->count; i++) {
        Tally *tally = &tallies[piece->row * group + piece->first + i];
        const int first_record = piece->record + i - piece->share * piece->count;
        if (tally->pieces++ == 0)
            *tally = (Tally){piece->shares, 1, 0, first_record, piece->count};
        tally->share_sum += piece->share;
        assert_int_equal(tally->shares, piece->shares);
        if (piece->shares == 1)
            continue;
        assert_int_equal(tally->first_record, first_record);
        assert_in_range(piece->record + i, 0, tiling->max_records - 1);
        assert_false(records[piece->record + i]);
        records[piece->record + i] = true;
    }
    const int keys = piece->position + (piece->first + piece->count - 1) / group + 1;
    if (tiling->deterministic && piece->shares > 1)
        assert_int_equal(piece->shares, CEIL_DIV(keys, SEGMENT_KEYS));
}

static void check(Tiling *tiling, const Batch *batch) {
    tiling_plan(tiling, batch);
    const int group = tiling->heads.group, packed = batch->row_count * group;
    Tally *tallies = NEW_ARRAY(Tally, packed);
    bool *records = NEW_ARRAY(bool, tiling->max_records);
    for (TileKind kind = 0; kind < TILE_KINDS; kind++) {
        assert_in_range(tiling->piece_counts[kind], 0, tiling->max_pieces[kind]);
        for (int i = 0; i < tiling->piece_counts[kind]; i++) {
            const Piece *piece = &tiling->pieces[kind][i];
            assert_in_range(piece->count, 1, TILE_ROWS(kind, tiling->heads.size));
            assert_true(i == 0 || piece[-1].chunks >= piece->chunks);
            tally_piece(tallies, records, tiling, piece);
        }
    }
    int split = 0;
    for (int i = 0; i < packed; i++) {
        assert_true(tallies[i].pieces > 0);
        assert_int_equal(tallies[i].pieces, tallies[i].shares);
        assert_int_equal(tallies[i].share_sum, tallies[i].shares * (tallies[i].shares - 1) / 2);
        split += tallies[i].shares > 1;
    }
    assert_int_equal(tiling->merge_count, split);
    assert_in_range(split, 0, tiling->max_merges);
    for (int i = 0; i < split; i++) {
        const Merge *merge = &tiling->merges[i];
        Tally *tally = &tallies[merge->row * group + merge->member];
        assert_int_equal(merge->shares, tally->shares);
        assert_int_equal(merge->record, tally->first_record);
        assert_int_equal(merge->stride, tally->stride);
        tally->shares = 0; // so that a second merge of this row fails
    }
    free(tallies);
    free(records);
}

static Batch random_batch(Span *spans, uint64_t seed) {
    Batch batch = {.spans = spans};
    const int count = 1 << random_below(seed, 0, 11), longest = 1 << random_below(seed, 1, 14);
    for (int i = 0; i < count && batch.row_count < MAX_ROWS; i++) {
        const int wanted =
            random_below(seed + 1, i, 2) ? 1 : 1 + random_below(seed + 2, i, longest);
        const int length = MIN(wanted, MAX_ROWS - batch.row_count);
        const int context = (MAX_LENGTH - length) >> random_below(seed + 3, i, 14);
        spans[batch.span_count++] =
            (Span){i, batch.row_count, length, random_below(seed + 4, i, context + 1)};
        batch.row_count += length;
    }
    return batch;
}

static void test_random_batches(void **state) {
    (void)state;
    const Heads heads[] = {LLAMA_8B,           {9, 3, 3, 0, 64},    {5, 2, 7, 4, 128},
                           {40, 40, 1, 0, 64}, {33, 1, 40, 2, 256}, {48, 2, 24, 0, 128}};
    static Span spans[MAX_SLOTS];
    for (size_t mix = 0; mix < COUNT_OF(heads) * 4 * DEVICE_KINDS; mix++) {
        Tiling tiling = open_tiling(heads[mix / 4 / DEVICE_KINDS], mix % 2 ? H100_PROCESSORS : 3,
                                    mix / 2 % 2, mix / 4 % DEVICE_KINDS);
        for (int i = 0; i < 20; i++) {
            const Batch batch = random_batch(spans, random_bits(mix, i));
            check(&tiling, &batch);
        }
        tiling_free(&tiling);
    }
}

static void plan_decode(Tiling *tiling, int sequences, int length) {
    static Span spans[MAX_SLOTS];
    for (int i = 0; i < sequences; i++)
        spans[i] = (Span){i, i, 1, length - 1};
    check(tiling, &(Batch){.span_count = sequences, .spans = spans, .row_count = sequences});
    assert_int_equal(tiling->piece_counts[TILE_WIDE], 0);
    if (!tiling->warpgroups[TILE_NARROW]) // whose blocks stay, however many pieces there are
        assert_in_range(tiling->piece_counts[TILE_NARROW], 1,
                        tiling_usual_pieces(tiling, TILE_NARROW, sequences));
}

// 66 pieces of 8 KV heads fill an H100 once.
static void test_usual_work_fills_the_device(void **state) {
    (void)state;
    Tiling tiling = open_tiling(LLAMA_8B, H100_PROCESSORS, false, PLAIN);
    plan_decode(&tiling, 1, 1024);
    assert_int_equal(tiling.piece_counts[TILE_NARROW], 16);
    plan_decode(&tiling, 1, 32768);
    assert_in_range(tiling.piece_counts[TILE_NARROW], 60, 66);
    plan_decode(&tiling, 64, 2048);
    assert_in_range(tiling.piece_counts[TILE_NARROW], 240, 264);
    plan_decode(&tiling, 1024, 256);
    assert_int_equal(tiling.merge_count, 0);

    check(&tiling, &(Batch){.span_count = 1, .spans = &(Span){0, 0, 1024, 0}, .row_count = 1024});
    assert_int_equal(tiling.merge_count, 0);
    check(&tiling, &(Batch){.span_count = 1, .spans = &(Span){0, 0, 64, 100000}, .row_count = 64});
    assert_in_range(tiling.piece_counts[TILE_WIDE], 30, 33);
    tiling_free(&tiling);
}

// Hopper's own kernel takes 33 narrow pieces at once, or 16 wide ones.
static void test_usual_work_on_hopper(void **state) {
    (void)state;
    static const struct {
        int sequences, length, pieces, deterministic_pieces;
    } cases[] = {
        {1, 500, 1, 1},     {1, 1024, 8, 2},      {1, 32768, 32, 64},
        {64, 2048, 64, 64}, {512, 256, 512, 512},
    };
    for (int deterministic = 0; deterministic < 2; deterministic++) {
        Tiling tiling = open_tiling(LLAMA_8B, H100_PROCESSORS, deterministic, HOPPER);
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            plan_decode(&tiling, cases[i].sequences, cases[i].length);
            assert_int_equal(tiling.piece_counts[TILE_NARROW],
                             deterministic ? cases[i].deterministic_pieces : cases[i].pieces);
        }
        const Span prompt = {0, 0, 8192, 0};
        check(&tiling, &(Batch){.span_count = 1, .spans = &prompt, .row_count = 8192});
        assert_int_equal(tiling.piece_counts[TILE_WIDE], 256);
        tiling_free(&tiling);
    }
}

// 66 streamed pieces fill an H100 once. Of 67 sequences, one is left for a last wave.
static void test_usual_work_on_a_quantized_cache(void **state) {
    (void)state;
    static const struct {
        int sequences, length, pieces;
    } cases[] = {
        {1, 300, 1},    {1, 1024, 4},   {1, 32768, 64},    {34, 2048, 34},
        {64, 2048, 64}, {67, 2048, 70}, {1024, 192, 1024},
    };
    Tiling tiling = open_tiling(LLAMA_8B, H100_PROCESSORS, false, HOPPER_CODED);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        plan_decode(&tiling, cases[i].sequences, cases[i].length);
        assert_int_equal(tiling.piece_counts[TILE_NARROW], cases[i].pieces);
    }
    tiling_free(&tiling);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_padding),
        cmocka_unit_test(test_random_batches),
        cmocka_unit_test(test_usual_work_fills_the_device),
        cmocka_unit_test(test_usual_work_on_hopper),
        cmocka_unit_test(test_usual_work_on_a_quantized_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
