/* The kernels for one width of vector. This file includes itself, once for doubles and once for floats. */
#ifndef real

#define real double
#define real_bits uint64_t
#define FRACTION_BITS 52
#define EXPONENT_BIAS 1023
#define MOST_EXPONENT 400
#define POWERS POWERS_double
#define PANELS panels
#define WARP warp
#include "emulators_kernels.inc"

#define real float
#define real_bits uint32_t
#define FRACTION_BITS 23
#define EXPONENT_BIAS 127
#define MOST_EXPONENT 60
#define POWERS POWERS_float
#define PANELS float_panels
#define WARP float_warp
#define ONLY_NETS
#include "emulators_kernels.inc"

#undef ONLY_NETS
#undef BITS
#undef BLOCK_VECTORS
#undef TARGET

#else

#ifdef HAS_VECTORS
typedef real OWN(vector) __attribute__((vector_size(BITS / 8), aligned(sizeof(real)), may_alias));
#else
typedef real OWN(vector);
#endif
#define vector OWN(vector)
#define LANES (sizeof(vector) / sizeof(real))
/* Where the weights of the v-th vector of outputs start. */
#define PLACE(v, panel_step) ((v) * LANES / LINE(real) * (panel_step) + (v) * LANES % LINE(real))

/* `rows` by `vectors` of a product, summed in registers. Both are constants wherever this is inlined. */
TARGET INLINE void OWN(block)(size_t rows, size_t vectors, size_t inputs, const real *w, const real *x, size_t x_step,
                              real *y, size_t y_step)
{
    const size_t panel_step = (inputs + 1) * LINE(real);
    vector sum[BLOCK_ROWS][8];
    UNROLLED for (size_t r = 0; r < rows; r++)
        UNROLLED for (size_t v = 0; v < vectors; v++) sum[r][v] = *(const vector *)(w + PLACE(v, panel_step));
    for (size_t k = 0; k < inputs; k++) {
        w += LINE(real);
        UNROLLED for (size_t r = 0; r < rows; r++)
            UNROLLED for (size_t v = 0; v < vectors; v++)
                sum[r][v] += *(const vector *)(w + PLACE(v, panel_step)) * x[r * x_step + k];
    }
    UNROLLED for (size_t r = 0; r < rows; r++)
        UNROLLED for (size_t v = 0; v < vectors; v++) *(vector *)(y + r * y_step + v * LANES) = sum[r][v];
}

/* Covers rows `from` to `to` with blocks of this shape, from vector v on, for as long as they fit. */
#define BLOCKS(height, width, from, to)                                                                      \
    for (; v + (width) <= vectors; v += (width))                                                             \
        for (size_t r = (from); r < (to); r += (height))                                                     \
            OWN(block)(height, width, inputs, layer->PANELS + PLACE(v, (inputs + 1) * LINE(real)),           \
                       x + r * x_step, x_step, y + r * y_step + v * LANES, y_step)

TARGET APART void OWN(product)(const dense *layer, size_t rows, const real *x, size_t x_step, real *y, size_t y_step)
{
    const size_t inputs = layer->inputs, vectors = PADDED(real, layer->outputs) / LANES;
    const size_t whole = rows - rows % BLOCK_ROWS;
    size_t v = 0;
    BLOCKS(BLOCK_ROWS, BLOCK_VECTORS, 0, whole);
    BLOCKS(BLOCK_ROWS, 1, 0, whole);
    v = 0;
    BLOCKS(1, 8, whole, rows);
    BLOCKS(1, 4, whole, rows);
    BLOCKS(1, 1, whole, rows);
}

TARGET INLINE real OWN(clamped)(real x, real low, real high)
{
    x = low > x ? low : x;
    return high < x ? high : x;
}

/* 2^x with no branch and no call, so that loops over it vectorise. Adding `shift` rounds x to a whole number, and
 * leaves that in the lowest bits. The clamp keeps clear of subnormal numbers, which are slow. */
TARGET INLINE real OWN(two_to)(real x, real most)
{
    const real shift = (real)((real_bits)3 << (FRACTION_BITS - 1)) + EXPONENT_BIAS;
    x = OWN(clamped)(x, -most, most);
    const real shifted = x + shift, fraction = x - (shifted - shift);
    real sum = POWERS[0], power;
    UNROLLED for (size_t i = 1; i < sizeof POWERS / sizeof(real); i++) sum = sum * fraction + POWERS[i];
    real_bits bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits <<= FRACTION_BITS;
    memcpy(&power, &bits, sizeof bits);
    return sum * power;
}

#ifndef ONLY_NETS
/* s is the squared distance, stretched so that the kernel is a polynomial times 2^-sqrt(s). */
TARGET INLINE real OWN(matern)(real s, real quadratic, real most)
{
    s = OWN(clamped)(s, 1e-30, 1e4);
    const real distance = sqrt(s);
    return (1 + LN_2 * distance + quadratic * s) * OWN(two_to)(-distance, most);
}
#endif

/* The count is a whole number of lines, so no value takes a scalar path that might round in another way. */
#define EACH(expression)                                             \
    for (size_t i = 0; i < count / LINE(real) * LINE(real); i++) {   \
        const real x = values[i];                                    \
        values[i] = (expression);                                    \
    }                                                                \
    break

TARGET APART void OWN(map)(int function, size_t count, real *values)
{
    /* Were it a constant, GCC would work out the clamped cases apart, in seven instructions where two will do. */
    static const volatile real most_exponent = MOST_EXPONENT;
    const real most = most_exponent;
    switch (function) {
    case SILU: EACH(x / (1 + OWN(two_to)((real)-LOG2_E * x, most)));
    case TANH: EACH(1 - 2 / (1 + OWN(two_to)((real)(2 * LOG2_E) * x, most)));
    case RELU: EACH(x < 0 ? 0 : x);
#ifndef ONLY_NETS
    case MATERN52: EACH(OWN(matern)(x, LN_2 * LN_2 / 3, most));
    case MATERN32: EACH(OWN(matern)(x, 0, most));
    case RBF: EACH(OWN(two_to)(-OWN(clamped)(x, 0, 100), most));
    case EXPONENTIAL: EACH(OWN(two_to)(LOG2_E * x, most));
    case SIGMOID: EACH(1 / (1 + OWN(two_to)(-LOG2_E * x, most)));
#endif
    }
}

/* A member's view of one row: a polynomial of each input within the training range, and a slope everywhere. */
TARGET INLINE void OWN(warp)(const net_part *net, const real *warp, const double *x, real *restrict ranged,
                             real *restrict view)
{
    const size_t step = PADDED(float, net->inputs);
    for (size_t i = 0; i < step; i++) {
        ranged[i] = (real)((x[i] - net->middle[i]) * net->gain[i]);
        view[i] = OWN(clamped)(ranged[i], -1, 1);
    }
    for (size_t i = 0; i < step; i += LANES) {
        vector sum = *(const vector *)(warp + step + i);
        for (size_t p = 2; p <= net->powers; p++)
            sum = sum * *(vector *)(view + i) + *(const vector *)(warp + p * step + i);
        *(vector *)(view + i) = *(vector *)(ranged + i) * *(const vector *)(warp + i) + sum;
    }
}

TARGET static void OWN(member)(const net_part *net, const member *own, size_t rows, const double *x, double *raw)
{
    size_t step = PADDED(float, net->inputs);
    ON_STACK(real, from, rows * PADDED(float, net->widest));
    ON_STACK(real, to, rows * PADDED(float, net->widest));
    for (size_t r = 0; r < rows; r++) OWN(warp)(net, own->WARP, x + r * step, to, from + r * step);
    for (size_t i = 0; i < net->depth; i++) {
        const size_t next_step = PADDED(real, own->layers[i].outputs);
        OWN(product)(own->layers + i, rows, from, step, to, next_step);
        if (i + 1 < net->depth) OWN(map)(net->activation, rows * next_step, to);
        real *spare = from;
        from = to, to = spare, step = next_step;
    }
    const size_t width = own->layers[net->depth - 1].outputs;
    for (size_t j = 0; j < width; j++)
        for (size_t r = 0; r < rows; r++) raw[j * rows + r] = from[r * step + j];
}

#undef vector
#undef LANES
#undef PLACE
#undef BLOCKS
#undef EACH
#undef real
#undef real_bits
#undef FRACTION_BITS
#undef EXPONENT_BIAS
#undef MOST_EXPONENT
#undef POWERS
#undef PANELS
#undef WARP

#endif
