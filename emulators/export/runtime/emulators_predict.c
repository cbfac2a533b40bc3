/* From the host's arrays to the predictor and back, for predictions, steps and their derivatives. */
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "emulators_internal.h"

/* One tile of a call: its rows, from `first` on, and the output that is being handed over. */
typedef struct {
    const emulator *model;
    emulator_arrays host;
    int pass, in_float;
    size_t first, rows, output;
    int flags[TILE_ROWS];
} batch;

static inline void get_column(const batch *call, const emulator_array *array, size_t column, double *restrict values)
{
    const char *start = address(array, call->first, column);
    const int64_t rows = (int64_t)call->rows, step = array->row_step;
    if (call->in_float)
        for (int64_t r = 0; r < rows; r++) values[r] = *(const float *)(start + r * step);
    else
        for (int64_t r = 0; r < rows; r++) values[r] = *(const double *)(start + r * step);
}

/* Here and below, an array that is NULL is passed over. */
static void add_column(const batch *call, const emulator_array *array, size_t column, double *restrict sums)
{
    double values[TILE_ROWS];
    if (!array) return;
    get_column(call, array, column, values);
    for (size_t r = 0; r < call->rows; r++) sums[r] += values[r];
}

static void put_column(batch *call, const emulator_array *array, size_t column, double *restrict values)
{
    if (!array) return;
    char *start = address(array, call->first, column);
    const int64_t rows = (int64_t)call->rows, step = array->row_step;
    const double largest = call->in_float ? FLT_MAX : DBL_MAX;
    for (int64_t r = 0; r < rows; r++)
        if (!(fabs(values[r]) <= largest)) values[r] *= INFINITY, call->flags[r] |= EMULATOR_NOT_FINITE;
    if (call->in_float)
        for (int64_t r = 0; r < rows; r++) *(float *)(start + r * step) = (float)values[r];
    else
        for (int64_t r = 0; r < rows; r++) *(double *)(start + r * step) = values[r];
}

/* Where the host keeps the k-th input, and its change. A step has the state first, and then the forcing. */
typedef struct {
    size_t input, column;
    const emulator_array *value, *change;
} place;

static place place_of(const batch *call, size_t k)
{
    if (!call->host.state) return (place){k, k, call->host.x, call->host.dx};
    const size_t input = (size_t)call->model->step_inputs[k], states = call->model->states;
    if (k < states) return (place){input, k, call->host.state, call->host.dstate};
    return (place){input, k - states, call->host.x, call->host.dx};
}

static int is_usable(const emulator *model, size_t input, double value)
{
    if (model->scales[input] == CATEGORY_SCALE) return is_code(value, (double)model->categories[input].count - 1);
    return isfinite(value) && (model->scales[input] != LOG_SCALE || value > 0);
}

static void get_inputs(batch *call, double *restrict x)
{
    const emulator *model = call->model;
    const size_t rows = call->rows, step = PADDED(float, model->inputs);
    /* As numbers, so that the loops vectorise. 0 times a value is NaN unless the value is finite. */
    double values[TILE_ROWS], outside[TILE_ROWS], nothing[TILE_ROWS];
    zeroed(x, rows * step), zeroed(outside, rows), zeroed(nothing, rows);
    for (size_t k = 0; k < model->inputs; k++) {
        const place at = place_of(call, k);
        const emulator_input *input = model->input + at.input;
        /* A training value that the host has rounded to a float is still in range. */
        const double lower = call->in_float ? (float)input->lower : input->lower;
        const double upper = call->in_float ? (float)input->upper : input->upper;
        get_column(call, at.value, at.column, values);
        for (size_t r = 0; r < rows; r++) {
            outside[r] = values[r] < lower || values[r] > upper ? 1 : outside[r];
            x[r * step + at.input] = values[r], nothing[r] += 0 * values[r];
        }
        for (size_t r = 0; call->host.input_flags && r < rows; r++) {
            const int flags = (values[r] < lower || values[r] > upper ? EMULATOR_OUTSIDE_RANGE : 0) |
                              (is_usable(model, at.input, values[r]) ? 0 : EMULATOR_NOT_FINITE);
            *(int *)address(call->host.input_flags, call->first + r, at.input) = flags;
            call->flags[r] |= flags;
        }
    }
    for (size_t r = 0; r < rows; r++)
        call->flags[r] |= (outside[r] != 0 ? EMULATOR_OUTSIDE_RANGE : 0) | (nothing[r] != 0 ? EMULATOR_NOT_FINITE : 0);
}

static void put_mean(batch *call, const emulator_array *array, size_t column, double *mean)
{
    const double lower = call->model->recipes[call->output].float_lower;
    const double upper = call->model->recipes[call->output].float_upper;
    for (size_t r = 0; array && call->in_float && r < call->rows; r++) mean[r] = clamped(mean[r], lower, upper);
    put_column(call, array, column, mean);
}

/* Hands over some columns of the current output. An adjoint takes their changes instead of giving them. */
static void hand_over(void *context, some_cells some)
{
    batch *call = context;
    size_t column = (size_t)call->model->output[call->output].first_column + some.first;
    for (size_t i = 0; i < some.count * call->rows; i += call->rows, column++) {
        put_mean(call, call->host.mean, column, some.mean + i);
        if (call->pass == EMULATOR_TANGENT) put_column(call, call->host.dmean, column, some.dmean + i);
        if (call->pass == EMULATOR_ADJOINT) add_column(call, call->host.dmean, column, some.dmean + i);
        if (!call->host.sd) continue;
        for (size_t r = i; r < i + call->rows; r++) some.variance[r] = sqrt(some.variance[r]);
        put_column(call, call->host.sd, column, some.variance + i);
    }
}

static void hand_over_outputs(batch *call, tile at, const flow *linear)
{
    const emulator *model = call->model;
    for (size_t k = 0; call->host.state && k < model->states; k++) {
        call->output = (size_t)model->state_outputs[k];
        const size_t i = model->recipes[call->output].field.first_value * at.rows;
        if (call->pass != EMULATOR_ADJOINT) put_mean(call, call->host.state, k, at.mean + i);
        if (call->pass == EMULATOR_TANGENT) put_column(call, call->host.dstate, k, linear->dmean + i);
        if (call->pass == EMULATOR_ADJOINT) add_column(call, call->host.dstate, k, linear->dmean + i);
    }
    if (!call->host.mean && !call->host.sd && !call->host.dmean) return;
    for (call->output = 0; call->output < model->outputs; call->output++) {
        const basis *field = &model->recipes[call->output].field;
        const size_t i = field->first_value * at.rows;
        double *variance = at.variance ? at.variance + i : NULL;
        if (model->output[call->output].rank)
            emulator_expand(field, at, linear, call->host.sd != NULL, hand_over, call);
        else
            hand_over(call, (some_cells){0, 1, at.mean + i, variance, linear ? linear->dmean + i : NULL, NULL});
    }
}

static void differentiate(batch *call, tile at)
{
    const emulator *model = call->model;
    const size_t rows = at.rows, size = model->predictor.values * rows;
    double dx[model->inputs * rows], dmean[size], dvariance[size];
    ON_STACK(double, tape, model->predictor.tape * rows);
    const flow linear = {.model = model, .in_float = at.in_float, .adjoint = call->pass == EMULATOR_ADJOINT,
                         .rows = rows, .dx = zeroed(dx, model->inputs * rows), .dmean = zeroed(dmean, size),
                         .dvariance = at.variance ? zeroed(dvariance, size) : NULL, .tape = tape};
    at.tape = tape;
    emulator_evaluate(&model->predictor, at);
    for (size_t k = 0; !linear.adjoint && k < model->inputs; k++) {
        const place own = place_of(call, k);
        add_column(call, own.change, own.column, dx + own.input * rows);
    }
    if (!linear.adjoint) emulator_carry(&model->predictor, linear);
    hand_over_outputs(call, at, &linear);
    if (linear.adjoint) emulator_carry(&model->predictor, linear);
    for (size_t k = 0; linear.adjoint && k < model->inputs; k++) {
        const place own = place_of(call, k);
        put_column(call, own.change, own.column, dx + own.input * rows);
    }
}

/* All of a tile's inputs are read before any result is written, so the state can be both. */
static void run_tile(batch *call)
{
    const emulator *model = call->model;
    double mean[model->predictor.values * call->rows], variance[model->predictor.values * call->rows];
    ON_STACK(double, x, call->rows * PADDED(float, model->inputs));
    const tile at = {.model = model, .in_float = call->in_float, .rows = call->rows, .x = x, .mean = mean,
                     .variance = call->host.sd || model->needs_variance ? variance : NULL};
    get_inputs(call, x);
    if (call->pass != EMULATOR_PLAIN) {
        differentiate(call, at);
    } else if (call->host.state || call->host.mean || call->host.sd) {
        emulator_evaluate(&model->predictor, at);
        hand_over_outputs(call, at, NULL);
    }
}

static int has_right_arrays(const emulator *model, int pass, emulator_arrays host)
{
    const int plain = pass == EMULATOR_PLAIN;
    if (!host.x || host.x->rows < 0 || (plain ? host.dx || host.dstate || host.dmean : host.sd != NULL)) return 0;
    if (host.state && !plain && !host.dstate) return 0;
    if (!host.state && (host.dstate || !(plain ? host.mean || host.input_flags : host.dx && host.dmean))) return 0;
    const int64_t rows = host.x->rows;
    const size_t states = host.state ? model->states : 0, others = model->inputs - states;
    return fits(host.x, rows, others) && fits(host.dx, rows, others) && fits(host.state, rows, states) &&
           fits(host.dstate, rows, states) && fits(host.mean, rows, model->columns) &&
           fits(host.dmean, rows, model->columns) && fits(host.sd, rows, model->columns) && fits(host.flags, rows, 1) &&
           fits(host.input_flags, rows, model->inputs);
}

int emulator_call(const emulator *model, int pass, int real_size, const emulator_arrays *arrays)
{
    if (!model) return EMULATOR_NOT_LOADED;
    if (arrays && arrays->state && !model->states) return EMULATOR_NO_STATE;
    if (!is_real_size(real_size) || pass < EMULATOR_PLAIN || pass > EMULATOR_ADJOINT || !arrays ||
        !has_right_arrays(model, pass, *arrays))
        return EMULATOR_WRONG_SHAPE;
    if (pass != EMULATOR_PLAIN && model->has_trees) return EMULATOR_NOT_DIFFERENTIABLE;
    const size_t most = pass == EMULATOR_PLAIN ? model->tile_rows : model->taped_rows, all = (size_t)arrays->x->rows;
    if (!most) return EMULATOR_TOO_LARGE;

    /* Climate models often trap on invalid operations and overflow. Here those flag a row, and leave no trace. */
    fenv_t environment;
    feholdexcept(&environment);
    batch call = {.model = model, .host = *arrays, .pass = pass, .in_float = real_size == sizeof(float)};
    int status = EMULATOR_OK;
    for (; call.first < all; call.first += most) {
        call.rows = all - call.first < most ? all - call.first : most;
        run_tile(&call);
        for (size_t r = 0; r < call.rows; r++) {
            if (arrays->flags) *(int *)address(arrays->flags, call.first + r, 0) = call.flags[r];
            status |= call.flags[r], call.flags[r] = 0;
        }
    }
    fesetenv(&environment);
    return status;
}

int emulator_predict_arrays(const emulator *model, int real_size, const emulator_array *x, const emulator_array *mean,
                            const emulator_array *sd, const emulator_array *flags)
{
    const emulator_arrays arrays = {.x = x, .mean = mean, .sd = sd, .flags = flags};
    return emulator_call(model, EMULATOR_PLAIN, real_size, &arrays);
}

/* The calls for arrays that have each row's values together, for one type of real. */
#define ANY(data, width) ((data) ? ROWS_OF(data, width) : NULL)
#define CALL(pass, real, ...) \
    return emulator_call(model, pass, sizeof(real), &(emulator_arrays){.flags = ANY(flags, 1), __VA_ARGS__})
#define CALLS(real, suffix)                                                                                            \
    int emulator_predict##suffix(const emulator *model, size_t rows, int inputs, const real *x, int columns,           \
                                 real *mean, real *sd, int *flags)                                                     \
    {                                                                                                                  \
        CALL(EMULATOR_PLAIN, real, .x = ROWS_OF(x, inputs), .mean = ROWS_OF(mean, columns), .sd = ANY(sd, columns));   \
    }                                                                                                                  \
    int emulator_check_inputs##suffix(const emulator *model, size_t rows, int inputs, const real *x, int *input_flags) \
    {                                                                                                                  \
        const emulator_arrays arrays = {.x = ROWS_OF(x, inputs), .input_flags = ROWS_OF(input_flags, inputs)};         \
        return emulator_call(model, EMULATOR_PLAIN, sizeof(real), &arrays);                                            \
    }                                                                                                                  \
    int emulator_jvp##suffix(const emulator *model, size_t rows, int inputs, const real *x, const real *dx,            \
                             int columns, real *dmean, real *mean, int *flags)                                         \
    {                                                                                                                  \
        CALL(EMULATOR_TANGENT, real, .x = ROWS_OF(x, inputs), .dx = ROWS_OF(dx, inputs),                               \
             .dmean = ROWS_OF(dmean, columns), .mean = ANY(mean, columns));                                            \
    }                                                                                                                  \
    int emulator_vjp##suffix(const emulator *model, size_t rows, int inputs, const real *x, real *dx, int columns,     \
                             const real *dmean, real *mean, int *flags)                                                \
    {                                                                                                                  \
        CALL(EMULATOR_ADJOINT, real, .x = ROWS_OF(x, inputs), .dx = ROWS_OF(dx, inputs),                               \
             .dmean = ROWS_OF(dmean, columns), .mean = ANY(mean, columns));                                            \
    }                                                                                                                  \
    int emulator_step##suffix(const emulator *model, size_t rows, int states, real *state, int forcings,               \
                              const real *forcing, int columns, real *mean, real *sd, int *flags, int *input_flags)    \
    {                                                                                                                  \
        CALL(EMULATOR_PLAIN, real, .state = ROWS_OF(state, states), .x = ROWS_OF(forcing, forcings),                   \
             .mean = ANY(mean, columns), .sd = ANY(sd, columns),                                                       \
             .input_flags = ANY(input_flags, (int64_t)states + forcings));                                             \
    }                                                                                                                  \
    int emulator_step_tangent##suffix(const emulator *model, size_t rows, int states, real *state, real *dstate,       \
                                      int forcings, const real *forcing, const real *dforcing, int columns,            \
                                      real *dmean, real *mean, int *flags)                                             \
    {                                                                                                                  \
        CALL(EMULATOR_TANGENT, real, LINEAR_STEP);                                                                     \
    }                                                                                                                  \
    int emulator_step_adjoint##suffix(const emulator *model, size_t rows, int states, const real *state, real *dstate, \
                                      int forcings, const real *forcing, real *dforcing, int columns,                  \
                                      const real *dmean, real *mean, int *flags)                                       \
    {                                                                                                                  \
        CALL(EMULATOR_ADJOINT, real, LINEAR_STEP);                                                                     \
    }
#define LINEAR_STEP                                                                                          \
    .state = ROWS_OF(state, states), .dstate = ROWS_OF(dstate, states), .x = ROWS_OF(forcing, forcings),     \
    .dx = ANY(dforcing, forcings), .dmean = ANY(dmean, columns), .mean = ANY(mean, columns)

CALLS(double, )
CALLS(float, _float)
