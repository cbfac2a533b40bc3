/* A loaded emulator, as the runtime's own files share it. Hosts need only emulators.h. */
#ifndef EMULATORS_INTERNAL_H
#define EMULATORS_INTERNAL_H

#include "emulators.h"

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Compile the emulators runtime without -ffast-math or -Ofast: they break its exponentials and its NaN checks."
#endif

/* Rows are taken a tile at a time, and a tile's working values lie on the stack. It is cut to fit TILE_BYTES, unless
 * one row needs more. An emulator that needs more than EMULATOR_MOST_STACK for one row is not loaded. */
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
enum { BUDGETS_MARK = 64 }; /* In place of a part's kind: budgets come first, and then the part. */

/* y = x W + b. Each panel holds one line of outputs: first b, then a row of W for each input. */
typedef struct {
    size_t inputs, outputs;
    const double *panels;
    const float *float_panels; /* Only nets have these. */
} dense;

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
    double amplitude, nugget, *metric;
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
    size_t inputs, count, depth, powers, widest;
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
    squares *leverage;
} mars_part;

typedef struct part part;

typedef struct {
    size_t count;
    part *parts;
    double *weights, *factor;
} blend_part;

struct part {
    int kind;
    union {
        linear_part linear;
        gp_part gp;
        net_part net;
        trees_part trees;
        mars_part mars;
        blend_part blend;
    } as;
};

/* How an output follows from the predictor's values: one of them, or a field's scores. */
typedef struct {
    int transform;
    size_t first_value;
    double origin, unit, float_lower, float_upper;
    dense mean, variance;
} recipe;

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

/* The forms take `count` of the predictor's values, in physical units, and then some of the host's inputs. */
typedef struct {
    size_t count, inputs, clips;
    int32_t *value, *input;
    double *lower, *upper;
    affine first, last, mixing;
    clip *clip;
} budgets;

/* The arithmetic, compiled once for each width of vector. Steps count elements. */
typedef struct {
    int bits;
    void (*product)(const dense *, size_t rows, const double *x, size_t x_step, double *y, size_t y_step);
    void (*map)(int function, size_t padded_count, double *values);
    /* For doubles and for floats: one member's means and log variances, into (2 outputs, rows). */
    void (*member[2])(const net_part *, const member *, size_t rows, const double *x, double *raw);
} kernels;

/* A combined or freed emulator runs each of its sources on some of its inputs, for some of its columns. */
typedef struct {
    const emulator *source;
    int32_t *inputs;  /* For each of the source's, its position in the whole. */
    int32_t *columns; /* Likewise, or -1 for one that is not used. */
} component;

/* An input's categories, by their codes. The predictor has a feature for each of those that are `marked`. */
typedef struct {
    size_t count, features;
    const char **names;
    int32_t *marked;
} category_list;

struct emulator {
    const kernels *run;
    void *allocations; /* Each starts with the address of the one before. */
    const char *name;
    size_t inputs, outputs, columns, values, nodes, tile_rows;
    int needs_variance;
    emulator_input *input;
    int32_t *scales;
    category_list *categories; /* (inputs) */
    size_t features;           /* What the predictor takes: the inputs, with categories in a one-hot coding. */
    double *input_centre, *input_gain, *centre, *scale, *node_places, *node_weights;
    emulator_output *output;
    recipe *recipes;
    part predictor;
    budgets budgets;
    size_t components; /* With any, it has no scaling, recipes or predictor of its own. */
    component *component;
};

/* x is scaled, with its rows padded as floats would be. mean and variance are (values, rows). variance may be NULL. */
typedef struct {
    const emulator *model;
    int in_float;
    size_t rows;
    const double *x;
    double *mean, *variance;
} tile;

/* Builds an emulator from the contents that follow the header. After an error, `model` must still be freed. */
int emulator_parse(const unsigned char *contents, size_t size, emulator *model);
void emulator_evaluate(const part *predictor, tile at);
/* Projects the tile's values, once their transforms are undone. `given` has the budgets' inputs, as (inputs, rows). */
void emulator_close_budgets(tile at, const double *given);
/* A product into (outputs, rows). */
void emulator_product(tile at, const dense *layer, const double *x, size_t x_step, double *result);

#endif
