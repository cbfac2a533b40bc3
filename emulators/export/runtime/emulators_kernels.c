/* The kernels for each width of vector, and the choice among them.
 *
 * A cluster's login and compute nodes often differ, so the CPU is asked when the weights are loaded, not when this is
 * compiled. Vectors run across outputs and each sum keeps its order, so a row's result does not depend on its batch.
 */
#include <math.h>
#include <string.h>

#include "emulators_internal.h"

#if defined(__GNUC__) && !defined(EMULATOR_PLAIN_C)
#define HAS_VECTORS
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 12")
#if defined(__x86_64__) && !defined(__NVCOMPILER) && !defined(__INTEL_COMPILER)
#define HAS_WIDE_VECTORS
#endif
#else
#define INLINE static inline
#define APART static
#define UNROLLED
#endif

#define LOG2_E 1.4426950408889634
#define LN_2 0.6931471805599453

/* Chebyshev fits to 2^f on [-1/2, 1/2], highest power first. Their errors are 8e-8 and 3e-18. */
static const float POWERS_float[] = {0.0013390863f, 0.009676032f, 0.05550357f, 0.24022107f, 0.6931472f, 1.0f};
static const double POWERS_double[] = {
    4.4558179083360645e-10, 7.074194297288521e-09,  1.0178057087733941e-07, 1.3215432535912375e-06,
    1.5252733841556773e-05, 0.00015403530463724353, 0.001333355814640647,   0.009618129107587256,
    0.055504108664821625,   0.24022650695910158,    0.6931471805599453,     1.0};

#define JOINED(name, type, bits) name##_##type##_##bits
#define EXPANDED(name, type, bits) JOINED(name, type, bits)
#define OWN(name) EXPANDED(name, real, BITS)
#define BOTH(name, bits) {name##_double_##bits, name##_float_##bits}
#define KERNELS(bits) {bits, product_double_##bits, map_double_##bits, BOTH(member, bits), BOTH(carry_member, bits)}

/* BLOCK_ROWS rows of BLOCK_VECTORS sums fill most of the vector registers. */
#define BITS 128
#define BLOCK_VECTORS 2
#define TARGET
#include "emulators_kernels.inc"

#ifdef HAS_WIDE_VECTORS
#define BITS 256
#define BLOCK_VECTORS 2
#define TARGET __attribute__((target("avx2,fma")))
#include "emulators_kernels.inc"

#define BITS 512
#define BLOCK_VECTORS 4
#ifdef __clang__
#define TARGET __attribute__((target("avx512f,fma"), min_vector_width(512)))
#else
#define TARGET __attribute__((target("avx512f,fma")))
#endif
#include "emulators_kernels.inc"
#endif

static const kernels *widest(int bits)
{
    static const kernels narrow = KERNELS(128);
#ifdef HAS_WIDE_VECTORS
    static const kernels avx2 = KERNELS(256), avx512 = KERNELS(512);
    __builtin_cpu_init();
    if (bits >= 512 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("fma")) return &avx512;
    if (bits >= 256 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &avx2;
#endif
    (void)bits;
    return &narrow;
}

int emulator_limit_vectors(emulator *model, int bits)
{
    if (!model) return EMULATOR_NOT_LOADED;
    model->run = widest(bits);
    return model->run->bits;
}
