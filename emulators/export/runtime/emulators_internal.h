/* A loaded emulator, as the runtime's own files share it. Hosts need only emulators.h. */
#ifndef EMULATORS_INTERNAL_H
#define EMULATORS_INTERNAL_H

#include <math.h>
#include <string.h>

#include "emulators.h"

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Compile the emulators runtime without -ffast-math or -Ofast: they break its exponentials and its NaN checks."
#endif

/* Rows are taken a tile at a time, and a tile's working values lie on the stack. It is cut to fit TILE_BYTES, unless
 * one row needs more. A row that would need more than EMULATOR_MOST_STACK is refused. */
#ifndef EMULATOR_MOST_STACK
#define EMULATOR_MOST_STACK (1024 * 1024)
#endif
enum { TILE_BYTES = 256 * 1024, TILE_ROWS = 48, BLOCK_ROWS = 6, BAND = 32, CELLS_AT_ONCE = 64, MOST_NODES = 128 };

/* Kernels work on whole cache lines, so the rows that they write are padded to such. */
enum { LINE_BYTES = 64 };
#define LINE(type) (LINE_BYTES / sizeof(type))
#define PADDED(type, count) (((size_t)(count) + LINE(type) - 1) / LINE(type) * LINE(type))
#define ALIGNED(start) ((void *)((char *)(start) + (-(uintptr_t)(start) & (LINE_BYTES - 1))))
#define ON_STACK(type, name, count)          \
    type name##_room[(count) + LINE(type)];  \
    type *name = ALIGNED(name##_room)

/* A little-endian whole number, on a host of either byte order. */
static inline uint32_t word_at(const unsigned char *bytes)
{
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

static inline uint64_t long_word_at(const unsigned char *bytes)
{
    return word_at(bytes) | (uint64_t)word_at(bytes + 4) << 32;
}

/* These numbers are part of the weights format. */
enum { SILU, TANH, RELU, MATERN52, MATERN32, RBF, EXPONENTIAL, SIGMOID };
enum { LINEAR_SCALE, LOG_SCALE, SWITCH_SCALE, CATEGORY_SCALE };
enum { NO_TRANSFORM, LOG_TRANSFORM, SQRT_TRANSFORM, LOGIT_TRANSFORM };
enum { LINEAR_PART, GP_PART, NET_PART, TREES_PART, MARS_PART, BLEND_PART };
enum { SCALED_PART = BLEND_PART + 1, COMBINED_PART, SUMMED_PART, STEPPED_PART, BUDGETED_PART };

/* y = x W + b. Each panel holds one line of outputs, in `height` rows: first b, then a row of W for each input. */
typedef struct dense {
    size_t inputs, outputs, height;
    enum { FROM_OFFSETS, FROM_ZERO, FROM_RESULT } start; /* In place of b, the sum may start from 0 or from y. */
    const double *panels;
    const float *float_panels;      /* Only nets have these. */
    const struct dense *transposed; /* For adjoints. It starts from zero. */
} dense;

static inline dense starting(dense layer, int start)
{
    layer.start = start;
    return layer;
}

/* |x W + b|^2, as bands of at most BAND outputs. A band of a triangular W takes only the first inputs. */
typedef struct {
    size_t count;
    dense *bands;
} squares;

typedef struct {
    dense mean;
    double *variance;
} linear_part;

/* One output's GP. Its mean and variance are functions of a row's correlations with the runs, then its inputs. */
typedef struct {
    size_t output;
    double amplitude, nugget, *metric, *weights; /* The last are those of `mean`. */
    dense distances, mean;
    squares explained, trend;
} process;

typedef struct {
    int kernel;
    size_t runs, count;
    process *processes;
} gp_part;

typedef struct {
    double *warp; /* (1 + powers, padded inputs): the slope, then the curve from its highest power */
    float *float_warp;
    dense *layers;
} member;

typedef struct {
    int activation;
    size_t inputs, count, depth, powers, widest, member_tape;
    double most_log_variance, *middle, *gain, *factors; /* factors: (3, outputs) */
    member *members;
} net_part;

/* A leaf is its own left child, and its threshold is infinite. */
typedef struct {
    float threshold;
    int32_t feature, left, leaf;
} node;

typedef struct {
    size_t forests, trees, width;
    node *nodes;
    int32_t *roots, *places; /* Each output's place among the forests' values. */
    float *values;
    dense trend;
    double *scale, *floor, *factor;
} trees_part;

typedef struct {
    size_t terms, degree;
    int32_t *inputs, *hinged; /* (outputs, terms, degree), as are the slopes and offsets */
    double *slopes, *offsets, *floor;
    dense *mean; /* (outputs) */
    double **weights; /* Those of each `mean`. */
    squares *leverage;
} mars_part;

typedef struct part part;

typedef struct {
    size_t count;
    part *parts;
    double *weights, *factor;
} blend_part;

/* From a latent mean and variance to physical ones: a transform is undone, and the mean is bounded. */
typedef struct {
    int transform;
    double origin, unit, lower, upper;
} undoing;

/* Each of the inner part's inputs is one of ours, its owner, on some scale. A category's marks one code. */
typedef struct {
    part *inner;
    int transforms, are_straight; /* The second says that the inputs are just ours, on linear scales. */
    int32_t *owners, *scales, *codes, *last_codes;
    double *input_centre, *input_gain, *centre, *scale;
    undoing *undo;
} scaled_part;

/* A source is run on some of the inputs, and some of its values are taken to their places. */
typedef struct {
    const part *source;
    size_t count;
    int32_t *inputs, *taken, *places;
} piece;

typedef struct {
    size_t count;
    piece *pieces;
} combined_part;

/* A field's cells, from the scores that start at `first_value`. */
typedef struct {
    undoing undo;
    size_t first_value;
    dense mean, variance;
} basis;

typedef struct {
    basis field;
    double *weights;
} cell_sum;

/* A derived output: a linear form in the inner part's values, and sums over the cells of fields that are not linear. */
typedef struct {
    size_t terms, fields;
    int32_t *columns;
    double *slopes; /* (2, terms), for the mean and the variance */
    double offset, residual, factor;
    cell_sum *cells;
} total;

/* The sums come between the inner part's scalars and its scores. */
typedef struct {
    part *inner;
    int transforms;
    size_t scalars, count;
    total *totals;
} summed_part;

/* The inner part gives each state's change, which is added to one of the inputs and then bounded. */
typedef struct {
    part *inner;
    size_t count;
    int32_t *inputs, *values;
    undoing *bounds;
} stepped_part;

/* A small y = x W + b, as (1 + inputs, outputs) with b first. */
typedef struct {
    size_t inputs, outputs;
    const double *weights;
} affine;

/* Keeps one value above the first `lows` of its limits and below the rest. Later values move along `direction`. */
typedef struct {
    size_t place, lows;
    affine limits;
    double *direction;
} clip;

/* The forms take `count` of the inner part's values, and then some of the inputs. */
typedef struct {
    part *inner;
    size_t count, inputs, clips;
    int32_t *value, *input;
    undoing *bounds;
    affine first, last, mixing;
    clip *clip;
} budgeted_part;

/* One of Python's predictors. `stack` and `tape` count the doubles that it needs for each row. */
struct part {
    int kind;
    size_t inputs, values;
    uint64_t stack, tape;
    union {
        linear_part linear;
        gp_part gp;
        net_part net;
        trees_part trees;
        mars_part mars;
        blend_part blend;
        scaled_part scaled;
        combined_part combined;
        summed_part summed;
        stepped_part stepped;
        budgeted_part budgeted;
    } as;
};

/* How an output follows from the predictor's values. A scalar is just the one at `field.first_value`. */
typedef struct {
    basis field;
    double float_lower, float_upper;
} recipe;

/* A tile of rows on its way through a part. x is (rows, inputs), with its rows padded as floats would be. mean and
 * variance are (values, rows), and variance may be NULL. With a tape, the part records its slopes there. */
typedef struct {
    const emulator *model;
    int in_float;
    size_t rows, inputs, values;
    const double *x;
    double *mean, *variance, *tape;
} tile;

/* The linear pass over a tile's tape. dx is (inputs, rows), and the others are (values, rows). dvariance is NULL where
 * the tile's variance was. A tangent reads dx and fills the others, which come as zeros. An adjoint adds to dx, and
 * may spoil the others. Each part has one function for both, so that each is the exact transpose of the other. */
typedef struct {
    const emulator *model;
    int in_float, adjoint;
    size_t rows, inputs, values;
    double *dx, *dmean, *dvariance;
    const double *tape;
} flow;

/* The arithmetic, compiled once for each width of vector. Steps count elements. Pairs are for doubles and floats. */
typedef struct {
    int bits;
    void (*product)(const dense *, size_t rows, const double *x, size_t x_step, double *y, size_t y_step);
    /* In place. Slopes may be NULL. */
    void (*map)(int function, size_t padded_count, double *values, double *slopes);
    /* One member's means and log variances, into (2 outputs, rows); and the linear pass between dx and those. */
    void (*member[2])(const net_part *, const member *, size_t rows, const double *x, double *raw, void *tape);
    void (*carry_member[2])(const net_part *, const member *, flow at, double *raw);
} kernels;

/* An input's categories, by their codes. */
typedef struct {
    size_t count;
    const char **names;
} category_list;

struct emulator {
    const kernels *run;
    void *allocations; /* Each starts with the address of the one before. */
    const char *name, *fingerprint;
    size_t inputs, outputs, columns, states, step_years, nodes;
    size_t tile_rows, taped_rows; /* The second is 0 if one row's tape is too large. */
    int needs_variance, has_trees;
    emulator_input *input;
    int32_t *scales;
    category_list *categories;
    int32_t *state_outputs, *step_inputs; /* The second has the positions of the state, then those of the forcing. */
    emulator_lag *lags;     /* (forcings), with a source of -1 for those that are not lagged */
    size_t *history_starts; /* (forcings + 1): where each one's earlier values lie in a row of the history */
    double *node_places, *node_weights;
    emulator_output *output;
    recipe *recipes;
    part predictor;
};

static inline char *address(const emulator_array *array, size_t row, size_t column)
{
    return (char *)array->data + ((int64_t)row * array->row_step + (int64_t)column * array->column_step);
}

/* An array that is NULL fits. */
static inline int fits(const emulator_array *array, int64_t rows, size_t columns)
{
    return !array || (array->rows == rows && array->columns == (int64_t)columns && (array->data || !rows || !columns));
}

static inline int is_real_size(int size) { return size == sizeof(float) || size == sizeof(double); }

/* A host's array of `rows` rows, each with its values together. */
#define ROWS_OF(data, width) \
    (&(emulator_array){(void *)(data), (int64_t)rows, width, (width) * (int64_t)sizeof *(data), sizeof *(data)})

static inline size_t input_step(tile at) { return PADDED(float, at.inputs); }

/* A NaN stays one. */
static inline double clamped(double x, double low, double high) { return x < low ? low : x > high ? high : x; }

/* Whether a value is the position of a category. */
static inline int is_code(double value, double last)
{
    return fabs(value - rint(value)) < 0x1p-20 && rint(value) >= 0 && rint(value) <= last;
}

static inline double *zeroed(double *values, size_t count)
{
    return values ? memset(values, 0, count * sizeof *values) : NULL;
}

/* In a linear pass, `after` depends on `before` by this slope, or by one slope for each row. */
static inline void couple_by(flow at, double *before, double slope, double *after)
{
    double *restrict to = at.adjoint ? before : after;
    const double *restrict from = at.adjoint ? after : before;
    for (size_t r = 0; r < at.rows; r++) to[r] += slope * from[r];
}

static inline void couple(flow at, double *before, const double *slopes, double *after)
{
    double *restrict to = at.adjoint ? before : after;
    const double *restrict from = at.adjoint ? after : before;
    for (size_t r = 0; r < at.rows; r++) to[r] += slopes[r] * from[r];
}

/* Some of a field's cells, each (count, rows). Those of the linear pass are NULL without one. */
typedef struct {
    size_t first, count;
    double *mean, *variance, *dmean, *dvariance;
} some_cells;

/* Builds an emulator from the contents that follow the header. After an error, `model` must still be freed. */
int emulator_parse(const unsigned char *contents, size_t size, int format, uint32_t checksum, emulator *model);

/* For any part; and for one that wraps no other. */
void emulator_evaluate(const part *predictor, tile at);
void emulator_carry(const part *predictor, flow at);
void emulator_evaluate_model(const part *predictor, tile at);
void emulator_carry_model(const part *predictor, flow at);
/* In place, on the inner part's values. The tape is the projection's own. */
void emulator_close_budgets(const budgeted_part *own, tile at);
void emulator_carry_budgets(const budgeted_part *own, flow at);

/* A product into (outputs, rows). */
void emulator_product(const emulator *model, size_t rows, const dense *layer, const double *x, size_t x_step,
                      double *result);
/* (count, rows) to (rows, count). */
void emulator_by_rows(size_t count, size_t rows, const double *values, double *result);

/* In place, for one column. `slopes` is (4, rows), or NULL; the second function is its linear pass. */
void emulator_undo(const emulator *model, const undoing *own, size_t rows, double *mean, double *variance,
                   double *slopes);
void emulator_carry_undoing(flow at, const undoing *own, const double *slopes, double *dmean, double *dvariance);
/* Shows a field's cells to `visit`, a few at a time. With a linear pass over the tile's values, a tangent shows the
 * cells' changes too, and for an adjoint `visit` adds to those, which come as zeros. */
void emulator_expand(const basis *own, tile at, const flow *linear, int wants_variance,
                     void (*visit)(void *, some_cells), void *context);

#endif
