/* Uses and damages each weights file, under the sanitizers: stress RANDOM_CHANGES WEIGHTS...
 * Everything is compiled with malloc and calloc renamed, so that they can be counted and made to fail. */
#define _POSIX_C_SOURCE 200809L
#undef malloc
#undef calloc
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulators.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s, line %d: %s\n", path, __LINE__, #condition), exit(1)))

enum { HEADER = 24, ROWS = 55, ODD_ROWS = 6 };
static const char *path;
static long allocations, failing = -1, refused, accepted;

void *counted_malloc(size_t size) { return allocations++ == failing ? NULL : malloc(size); }
void *counted_calloc(size_t count, size_t size) { return allocations++ == failing ? NULL : calloc(count, size); }

static uint32_t next_random(void)
{
    static uint64_t state = 1;
    return (uint32_t)((state = state * 6364136223846793005u + 1442695040888963407u) >> 32);
}

static void put_word(unsigned char *at, uint32_t word)
{
    for (int i = 0; i < 4; i++) at[i] = (unsigned char)(word >> 8 * i);
}

static uint32_t crc32_of(const unsigned char *bytes, size_t size)
{
    static uint32_t table[256];
    uint32_t crc = 0xffffffffu;
    for (uint32_t i = 0; !table[255]; i++) {
        table[i] = i;
        for (int bit = 0; bit < 8; bit++) table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xedb88320u : 0);
    }
    while (size--) crc = crc >> 8 ^ table[(crc ^ *bytes++) & 0xff];
    return ~crc;
}

typedef struct {
    double *mean, *sd;
    int flags[ROWS];
} result;

static double value_of(const emulator *model, size_t row, int position)
{
    const double odd[ODD_ROWS] = {NAN, INFINITY, -1e38, 9.97e36, -9999, 0};
    const emulator_input *input = emulator_input_at(model, position);
    const double share = (double)((row * 37 + (size_t)position * 11) % 50 + 1) / 51;
    if (row >= ROWS - ODD_ROWS && position == 0) return odd[row - (ROWS - ODD_ROWS)];
    const double value = input->lower + share * (input->upper - input->lower);
    return emulator_category_code(model, position, "on") < 0 ? value : rint(value);
}

/* Rows from `first` on. The last ODD_ROWS are what a host should never pass. Each array has exactly its size. */
static result predicted(const emulator *model, int in_float, size_t first, size_t rows, int with_sd)
{
    const int inputs = emulator_input_count(model), columns = emulator_column_count(model);
    const size_t size = rows * (size_t)columns;
    double *x = malloc(rows * inputs * sizeof *x);
    float *x32 = malloc(rows * inputs * sizeof *x32), *mean32 = malloc(size * 4), *sd32 = malloc(size * 4);
    result found = {malloc(size * 8), calloc(size, 8), {0}};
    for (size_t r = first; r < first + rows; r++)
        for (int i = 0; i < inputs; i++)
            x32[(r - first) * inputs + i] = (float)(x[(r - first) * inputs + i] = value_of(model, r, i));
    const long before = allocations;
    feclearexcept(FE_ALL_EXCEPT);
    const int status = in_float
        ? emulator_predict_float(model, rows, inputs, x32, columns, mean32, with_sd ? sd32 : NULL, found.flags)
        : emulator_predict(model, rows, inputs, x, columns, found.mean, with_sd ? found.sd : NULL, found.flags);
    CHECK(!fetestexcept(FE_ALL_EXCEPT) && status >= 0 && allocations == before);
    for (size_t i = 0; in_float && i < size; i++) found.mean[i] = mean32[i], found.sd[i] = with_sd ? sd32[i] : 0;
    for (size_t i = 0; i < size; i++)
        CHECK(found.flags[i / columns] & EMULATOR_NOT_FINITE || (isfinite(found.mean[i]) && found.sd[i] >= 0));
    free(x), free(x32), free(mean32), free(sd32);
    return found;
}

static void discard(result found) { free(found.mean), free(found.sd); }

/* Of exactly its size, by columns, and filled with small numbers. */
static emulator_array filled(size_t rows, int columns, int size)
{
    const size_t count = rows * (size_t)columns;
    void *data = malloc(count * (size_t)size + !count);
    for (size_t i = 0; size == 4 && i < count; i++) ((float *)data)[i] = (float)(i % 7) - 3;
    for (size_t i = 0; size == 8 && i < count; i++) ((double *)data)[i] = (double)(i % 7) - 3;
    return (emulator_array){data, (int64_t)rows, columns, size, (int64_t)rows * size};
}

static void set_column(const emulator *model, emulator_array array, int column, size_t first, int input)
{
    for (int64_t r = 0, i = column * array.rows; r < array.rows; r++, i++) {
        const double value = value_of(model, first + (size_t)r, input);
        if (array.row_step == 4) ((float *)array.data)[i] = (float)value;
        if (array.row_step == 8) ((double *)array.data)[i] = value;
    }
}

/* Makes every kind of call that the emulator allows, on rows from `first` on. Returns a checksum of the results. */
static uint32_t every_call(const emulator *model, int in_float, size_t first, size_t rows)
{
    const int size = in_float ? 4 : 8, inputs = emulator_input_count(model), columns = emulator_column_count(model);
    const int histories = emulator_history_count(model);
    const long before = allocations;
    uint32_t checksum = 0;
    for (int kind = 0; kind < (emulator_state_count(model) ? 6 : 3); kind++) {
        const int pass = kind % 3, states = kind < 3 ? 0 : emulator_state_count(model), others = inputs - states;
        const emulator_array all[] = {
            filled(rows, others, size),  filled(rows, others, size),  filled(rows, states, size),
            filled(rows, states, size),  filled(rows, columns, size), filled(rows, columns, size),
            filled(rows, inputs, 4),     filled(rows, histories < 1000 ? histories : 0, size)};
        for (int i = 0; i < others; i++)
            set_column(model, all[0], i, first, states ? emulator_forcing_input(model, i) : i);
        for (int i = 0; i < states; i++) set_column(model, all[2], i, first, others + i);
        const emulator_arrays arrays = {.x = all, .dx = pass ? all + 1 : NULL, .state = states ? all + 2 : NULL,
                                        .dstate = states && pass ? all + 3 : NULL, .mean = all + 4,
                                        .dmean = pass ? all + 5 : NULL, .sd = pass ? NULL : all + 5,
                                        .input_flags = all + 6};
        feclearexcept(FE_ALL_EXCEPT);
        CHECK(!states || histories >= 1000 || !emulator_fill_lags_arrays(model, size, all, all + 7, pass));
        const int status = emulator_call(model, pass, size, &arrays);
        CHECK(!fetestexcept(FE_ALL_EXCEPT) && allocations == before);
        CHECK(pass && !emulator_is_differentiable(model) ? status == EMULATOR_NOT_DIFFERENTIABLE : status >= 0);
        for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
            checksum = 31 * checksum + crc32_of(all[i].data, (size_t)(all[i].columns * all[i].column_step));
            free(all[i].data);
        }
    }
    return checksum;
}

typedef struct {
    const emulator *model;
    int in_float;
    uint32_t checksum;
} job;

static void *repeat_calls(void *given)
{
    const job *own = given;
    for (int i = 0; i < 3; i++) CHECK(every_call(own->model, own->in_float, 0, ROWS) == own->checksum);
    return NULL;
}

/* Each has no more stack than the manual asks for, with a margin for the sanitizers' own. */
static void on_threads(const emulator *model, int in_float)
{
    job own = {model, in_float, every_call(model, in_float, 0, ROWS)};
    pthread_t threads[3];
    pthread_attr_t attributes;
    CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, 400 * 1024));
    for (int i = 0; i < 3; i++) CHECK(!pthread_create(threads + i, &attributes, repeat_calls, &own));
    for (int i = 0; i < 3; i++) CHECK(!pthread_join(threads[i], NULL));
}

static void use(emulator *model, int in_float)
{
    const size_t columns = (size_t)emulator_column_count(model), sound = (ROWS - ODD_ROWS) * columns;
    const int widest = emulator_limit_vectors(model, 512);
    const result usual = predicted(model, in_float, 0, ROWS, 1);
    for (int r = 0; r < ROWS - ODD_ROWS; r++) CHECK(usual.flags[r] == EMULATOR_OK);
    CHECK(usual.flags[ROWS - ODD_ROWS] == EMULATOR_NOT_FINITE && isnan(usual.mean[sound]) && isnan(usual.sd[sound]));
    for (int r = ROWS - ODD_ROWS + 1; r < ROWS - 1; r++) CHECK(usual.flags[r] & EMULATOR_OUTSIDE_RANGE);
    for (int bits = 128; bits <= widest; bits *= 2) {
        CHECK(emulator_limit_vectors(model, bits) == bits);
        const result all = predicted(model, in_float, 0, ROWS, 1), means = predicted(model, in_float, 0, ROWS, 0);
        CHECK(!memcmp(all.mean, means.mean, sound * 8));
        /* Only the narrowest vectors lack the fused multiply-add. */
        const double tolerance = bits > 128 ? 0 : in_float ? 1e-4 : 1e-8;
        for (size_t i = 0; i < sound; i++)
            CHECK(fabs(all.mean[i] - usual.mean[i]) + fabs(all.sd[i] - usual.sd[i]) <=
                  tolerance * (1 + fabs(all.mean[i])));
        for (size_t rows = 1; rows < 20; rows += 3) {
            const result some = predicted(model, in_float, rows, rows, 1);
            CHECK(!memcmp(some.mean, all.mean + rows * columns, rows * columns * 8));
            CHECK(!memcmp(some.sd, all.sd + rows * columns, rows * columns * 8));
            discard(some);
        }
        discard(all), discard(means);
        on_threads(model, in_float);
    }
    discard(usual);
}

/* Loads a copy of exactly this size, with `count` bytes at `place` replaced. If `sealed`, its header is made valid. */
static int load_changed(const unsigned char *bytes, size_t size, size_t place, const void *change, size_t count,
                        int sealed)
{
    unsigned char *copy = memcpy(malloc(size + !size), bytes, size);
    memcpy(copy + place, change, count);
    if (sealed) put_word(copy + 12, crc32_of(copy + HEADER, size - HEADER));
    if (sealed) put_word(copy + 16, (uint32_t)(size - HEADER));
    emulator *model;
    const int status = emulator_load_bytes(copy, size, &model);
    free(copy);
    CHECK(status ? status < 0 && status != EMULATOR_NO_MEMORY && !model : model != NULL);
    if (model) discard(predicted(model, (int)(accepted++ % 2), ROWS - 7, 7, 1));
    if (model) every_call(model, (int)(accepted % 2), ROWS - 7, 7);
    refused += !model;
    emulator_free(model);
    return status;
}

static void damage(const unsigned char *bytes, size_t size, long random_changes)
{
    for (size_t place = 0; place < size; place += place < 2 * HEADER ? 1 : 1 + next_random() % (size / 20)) {
        const unsigned char flipped = bytes[place] ^ 1 << next_random() % 8;
        CHECK(load_changed(bytes, place, 0, "", 0, 0) < 0);
        CHECK(place < HEADER || load_changed(bytes, place, 0, "", 0, 1) == EMULATOR_DAMAGED);
        CHECK(load_changed(bytes, size, place, &flipped, 1, 0) < 0);
    }
    /* Under a valid checksum: whatever looks like a count or an index, and then anything at all. */
    for (size_t place = HEADER; place + 4 <= size; place++)
        if (bytes[place] && !(bytes[place + 1] | bytes[place + 2] | bytes[place + 3])) {
            const uint32_t own = bytes[place], others[] = {own + 1, own - 1, 0, own * 64, 0x7fffffff, 0xffffffff};
            unsigned char word[4];
            put_word(word, others[next_random() % 6]);
            load_changed(bytes, size, place, word, 4, 1);
        }
    while (random_changes--) {
        unsigned char word[4];
        put_word(word, next_random() % 3 ? next_random() >> next_random() % 32 : 0x7fe00000u + (next_random() << 20));
        load_changed(bytes, size, HEADER + next_random() % (size - HEADER - 3), word, 1 + next_random() % 4, 1);
    }
}

int main(int count, char **arguments)
{
    for (int i = 2; i < count; i++) {
        emulator *model;
        path = arguments[i];
        for (failing = 0; allocations = 0, emulator_load(path, &model) == EMULATOR_NO_MEMORY; failing++) CHECK(!model);
        CHECK(model && failing == allocations);
        failing = -1;
        use(model, 0), use(model, 1);
        const int inputs = emulator_input_count(model);
        CHECK(emulator_predict(model, 1, inputs, NULL, 1, NULL, NULL, NULL) == EMULATOR_WRONG_SHAPE);
        CHECK(!emulator_input_at(model, -1) && !emulator_output_at(NULL, 0) && emulator_find_input(model, NULL) == -1);
        emulator_free(model);

        static unsigned char bytes[1 << 20];
        FILE *file = fopen(path, "rb");
        const size_t size = fread(bytes, 1, sizeof bytes, file);
        CHECK(!fclose(file) && load_changed(bytes, size, 0, "", 0, 1) == EMULATOR_OK);
        CHECK(load_changed(bytes, size + 1, 0, "", 0, 1) == EMULATOR_DAMAGED);
        damage(bytes, size, atol(arguments[1]));
    }
    printf("%ld %ld\n", refused, accepted);
    return 0;
}
