/* Reading a weights file, and checking its header and its checksum. */
#include <fenv.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulators_internal.h"

/* The header is the signature, the format (4 bytes), the contents' CRC-32 (4) and their length (8). */
static const unsigned char SIGNATURE[8] = {0x89, 'E', 'M', 'U', '\r', '\n', 0x1a, '\n'};
enum { FORMAT = 2, HEADER_BYTES = 24 };

/* As zlib's, eight bytes at a time. */
static uint32_t crc32_of(const unsigned char *bytes, size_t size)
{
    uint32_t table[8][256], crc = 0xffffffffu;
    for (uint32_t i = 0; i < 256; i++) {
        uint32_t value = i;
        for (int bit = 0; bit < 64; bit++) {
            value = value >> 1 ^ (value & 1 ? 0xedb88320u : 0);
            table[bit / 8][i] = value;
        }
    }
    for (; size >= 8; size -= 8, bytes += 8) {
        const uint64_t word = long_word_at(bytes) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= table[7 - i][word >> 8 * i & 0xff];
    }
    for (; size; size--) crc = crc >> 8 ^ table[0][(crc ^ *bytes++) & 0xff];
    return ~crc;
}

/* `size` is that of the whole file. */
static int check_header(const unsigned char *header, size_t size)
{
    if (memcmp(header, SIGNATURE, size < 4 ? size : 4)) return EMULATOR_NOT_WEIGHTS;
    if (size < HEADER_BYTES || memcmp(header, SIGNATURE, sizeof SIGNATURE)) return EMULATOR_DAMAGED;
    if (word_at(header + 8) < 1 || word_at(header + 8) > FORMAT) return EMULATOR_OTHER_VERSION;
    return long_word_at(header + 16) == size - HEADER_BYTES ? EMULATOR_OK : EMULATOR_DAMAGED;
}

/* A compiler that may reorder sums cancels the rounding in two_to, and most do not say so in any macro. */
static int check_arithmetic(const kernels *run)
{
    double values[LINE(double)] = {1};
    run->map(EXPONENTIAL, LINE(double), values, NULL);
    return fabs(values[0] - 2.718281828459045) < 1e-9 ? EMULATOR_OK : EMULATOR_FAST_MATH;
}

int emulator_load_bytes(const void *bytes, size_t size, emulator **model)
{
    if (!model) return EMULATOR_NOT_LOADED;
    *model = NULL;
    if (!bytes) return EMULATOR_CANNOT_READ;
    int status = check_header(bytes, size);
    if (status) return status;
    const unsigned char *header = bytes, *contents = header + HEADER_BYTES;
    const uint32_t checksum = word_at(header + 12);
    if (crc32_of(contents, size - HEADER_BYTES) != checksum) return EMULATOR_DAMAGED;

    emulator *made = calloc(1, sizeof *made);
    if (!made) return EMULATOR_NO_MEMORY;
    fenv_t environment;
    feholdexcept(&environment);
    emulator_limit_vectors(made, 512);
    status = check_arithmetic(made->run);
    if (!status) status = emulator_parse(contents, size - HEADER_BYTES, (int)word_at(header + 8), checksum, made);
    fesetenv(&environment);
    if (status) {
        emulator_free(made);
        return status;
    }
    *model = made;
    return EMULATOR_OK;
}

/* The header is checked first, so that some other large file is never read into memory. */
static int load_file(FILE *file, emulator **model)
{
    unsigned char header[HEADER_BYTES];
    const size_t found = fread(header, 1, sizeof header, file);
    if (ferror(file) || fseek(file, 0, SEEK_END)) return EMULATOR_CANNOT_READ;
    const long end = ftell(file);
    if (end < 0 || fseek(file, 0, SEEK_SET)) return EMULATOR_CANNOT_READ;
    const size_t size = found < sizeof header ? found : (size_t)end;
    int status = check_header(header, size);
    if (status) return status;
    unsigned char *bytes = malloc(size);
    if (!bytes) return EMULATOR_NO_MEMORY;
    status = fread(bytes, 1, size, file) == size ? emulator_load_bytes(bytes, size, model) : EMULATOR_CANNOT_READ;
    free(bytes);
    return status;
}

int emulator_load(const char *path, emulator **model)
{
    if (!model) return EMULATOR_NOT_LOADED;
    *model = NULL;
    FILE *file = path ? fopen(path, "rb") : NULL;
    if (!file) return EMULATOR_CANNOT_READ;
    const int status = load_file(file, model);
    fclose(file);
    return status;
}

void emulator_free(emulator *model)
{
    for (void *block = model ? model->allocations : NULL, *earlier; block; block = earlier) {
        earlier = *(void **)block;
        free(block);
    }
    free(model);
}
