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
TARGET INLINE void OWN(block)(size_t rows, size_t vectors, const dense *layer, size_t first, const real *x,
                              size_t x_step, real *y, size_t y_step)
{
    const size_t inputs = layer->inputs, panel_step = layer->height * LINE(real);
    const real *w = layer->PANELS + PLACE(first, panel_step);
    vector sum[BLOCK_ROWS][8];
#define START(value)                                                       \
    UNROLLED for (size_t r = 0; r < rows; r++)                             \
        UNROLLED for (size_t v = 0; v < vectors; v++) sum[r][v] = (value)
    if (layer->start == FROM_OFFSETS) {
        START(*(const vector *)(w + PLACE(v, panel_step)));
    } else if (layer->start == FROM_RESULT) {
        START(*(const vector *)(y + r * y_step + v * LANES));
    } else {
        START((vector){0});
    }
#undef START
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
            OWN(block)(height, width, layer, v, x + r * x_step, x_step, y + r * y_step + v * LANES, y_step)

TARGET APART void OWN(product)(const dense *layer, size_t rows, const real *x, size_t x_step, real *y, size_t y_step)
{
    const size_t vectors = PADDED(real, layer->outputs) / LANES;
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

/* Each function also gives its slope, which costs nothing where that is not used. */
TARGET INLINE real OWN(sigmoid)(real x, real most, real *slope)
{
    const real value = 1 / (1 + OWN(two_to)((real)-LOG2_E * x, most));
    *slope = value * (1 - value);
    return value;
}

TARGET INLINE real OWN(silu)(real x, real most, real *slope)
{
    const real gate = OWN(sigmoid)(x, most, slope);
    *slope = gate + x * *slope;
    return x * gate;
}

TARGET INLINE real OWN(tanh)(real x, real most, real *slope)
{
    const real value = 1 - 2 / (1 + OWN(two_to)((real)(2 * LOG2_E) * x, most));
    *slope = 1 - value * value;
    return value;
}

#ifndef ONLY_NETS
/* s is the squared distance, stretched so that the kernel is a polynomial times 2^-sqrt(s). */
TARGET INLINE real OWN(matern)(real s, int five_halves, real most, real *slope)
{
    s = OWN(clamped)(s, 1e-30, 1e4);
    const real distance = sqrt(s), decay = OWN(two_to)(-distance, most), line = 1 + LN_2 * distance;
    *slope = (five_halves ? -LN_2 * LN_2 / 6 * line : -LN_2 * LN_2 / 2) * decay;
    return (five_halves ? line + LN_2 * LN_2 / 3 * s : line) * decay;
}

TARGET INLINE real OWN(rbf)(real s, real most, real *slope)
{
    const real value = OWN(two_to)(-OWN(clamped)(s, 0, 100), most);
    *slope = -LN_2 * value;
    return value;
}
#endif

/* The count is a whole number of lines, so no value takes a scalar path that might round in another way. */
#define LOOP(expression, then)                                       \
    for (size_t i = 0; i < count / LINE(real) * LINE(real); i++) {   \
        const real x = values[i];                                    \
        real slope;                                                  \
        values[i] = (expression);                                    \
        then slope;                                                  \
    }
#define EACH(expression)                        \
    if (slopes) LOOP(expression, slopes[i] =)   \
    else LOOP(expression, (void))               \
    break

TARGET APART void OWN(map)(int function, size_t count, real *restrict values, real *restrict slopes)
{
    /* Were it a constant, GCC would work out the clamped cases apart, in seven instructions where two will do. */
    static const volatile real most_exponent = MOST_EXPONENT;
    const real most = most_exponent;
    switch (function) {
    case SILU: EACH(OWN(silu)(x, most, &slope));
    case TANH: EACH(OWN(tanh)(x, most, &slope));
    case RELU: EACH((slope = x > 0 ? 1 : 0, x < 0 ? 0 : x));
#ifndef ONLY_NETS
    case MATERN52: EACH(OWN(matern)(x, 1, most, &slope));
    case MATERN32: EACH(OWN(matern)(x, 0, most, &slope));
    case RBF: EACH(OWN(rbf)(x, most, &slope));
    case EXPONENTIAL: EACH(slope = OWN(two_to)(LOG2_E * x, most));
    case SIGMOID: EACH(OWN(sigmoid)(x, most, &slope));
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

/* The slope of that view, from the row as `warp` has ranged it. */
TARGET INLINE void OWN(warp_slope)(const net_part *net, const real *warp, const real *ranged, real *restrict slope)
{
    const size_t step = PADDED(float, net->inputs);
    for (size_t i = 0; i < step; i += LANES) {
        vector sum = {0};
        for (size_t p = 1; p < net->powers; p++)
            sum = sum * *(const vector *)(ranged + i) +
                  *(const vector *)(warp + p * step + i) * (real)(net->powers - p);
        *(vector *)(slope + i) = sum;
    }
    for (size_t i = 0; i < step; i++) {
        const real curved = slope[i] + warp[i], straight = warp[i];
        slope[i] = (real)net->gain[i] * (ranged[i] * ranged[i] <= 1 ? curved : straight);
    }
}

/* The tape has the slopes of whatever each layer is given, one layer after another, in rows that are padded. */
TARGET static void OWN(member)(const net_part *net, const member *own, size_t rows, const double *x, double *raw,
                               void *tape)
{
    size_t step = PADDED(float, net->inputs);
    real *slopes = tape;
    ON_STACK(real, from, rows * PADDED(float, net->widest));
    ON_STACK(real, to, rows * PADDED(float, net->widest));
    for (size_t r = 0; r < rows; r++) {
        OWN(warp)(net, own->WARP, x + r * step, to, from + r * step);
        if (slopes) OWN(warp_slope)(net, own->WARP, to, slopes + r * step);
    }
    for (size_t i = 0; i < net->depth; i++) {
        const size_t next_step = PADDED(real, own->layers[i].outputs);
        if (slopes) slopes += rows * step;
        OWN(product)(own->layers + i, rows, from, step, to, next_step);
        if (i + 1 < net->depth) OWN(map)(net->activation, rows * next_step, to, slopes);
        real *spare = from;
        from = to, to = spare, step = next_step;
    }
    const size_t width = own->layers[net->depth - 1].outputs;
    for (size_t j = 0; j < width; j++)
        for (size_t r = 0; r < rows; r++) raw[j * rows + r] = from[r * step + j];
}

/* Multiplies what a layer is given by its slopes. */
TARGET INLINE void OWN(through_slopes)(size_t rows, size_t width, const real *slopes, size_t slope_step, real *values)
{
    const size_t step = PADDED(real, width);
    for (size_t r = 0; r < rows; r++)
        for (size_t i = 0; i < step; i += LANES)
            *(vector *)(values + r * step + i) *= *(const vector *)(slopes + r * slope_step + i);
}

TARGET static void OWN(carry_member)(const net_part *net, const member *own, flow at, double *raw)
{
    const size_t rows = at.rows, first_step = PADDED(float, net->inputs);
    const size_t given = at.adjoint ? 2 * at.values : at.inputs, wanted = at.adjoint ? at.inputs : 2 * at.values;
    const double *start = at.adjoint ? raw : at.dx;
    const real *slopes = (const void *)at.tape;
    size_t step = PADDED(real, given);
    ON_STACK(real, from, rows * PADDED(float, net->widest));
    ON_STACK(real, to, rows * PADDED(float, net->widest));
    memset(from, 0, rows * step * sizeof *from);
    for (size_t j = 0; j < given; j++)
        for (size_t r = 0; r < rows; r++) from[r * step + j] = (real)start[j * rows + r];
    for (size_t i = 0; at.adjoint && i < net->depth; i++)
        slopes += rows * (i ? PADDED(real, own->layers[i].inputs) : first_step);
    for (size_t n = 0; n < net->depth; n++) {
        const size_t i = at.adjoint ? net->depth - 1 - n : n, width = own->layers[i].inputs;
        const size_t slope_step = i ? PADDED(real, width) : first_step;
        const dense layer = at.adjoint ? *own->layers[i].transposed : starting(own->layers[i], FROM_ZERO);
        if (!at.adjoint) OWN(through_slopes)(rows, width, slopes, slope_step, from);
        OWN(product)(&layer, rows, from, step, to, PADDED(real, layer.outputs));
        slopes = at.adjoint ? slopes - rows * slope_step : slopes + rows * slope_step;
        if (at.adjoint) OWN(through_slopes)(rows, width, slopes, slope_step, to);
        real *spare = from;
        from = to, to = spare, step = PADDED(real, layer.outputs);
    }
    double *end = at.adjoint ? at.dx : raw;
    for (size_t j = 0; j < wanted; j++)
        for (size_t r = 0; r < rows; r++) end[j * rows + r] += from[r * step + j];
}

#undef vector
#undef LANES
#undef PLACE
#undef BLOCKS
#undef LOOP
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
