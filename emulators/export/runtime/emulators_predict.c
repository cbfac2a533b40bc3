/* From the host's arrays to the predictor and back: ranges, scaling, fields, transforms and bounds. */
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "emulators_internal.h"

/* One call's arrays, moved along to the tile's first row. sd's data is NULL where it is not wanted. */
typedef struct {
    emulator_array x, mean, sd;
    int flags[TILE_ROWS], unusable[TILE_ROWS];
    const component *places; /* While a source is run: where its inputs and columns are in those arrays. */
} batch;

static char *address(const emulator_array *array, size_t row, size_t column)
{
    return (char *)array->data + ((int64_t)row * array->row_step + (int64_t)column * array->column_step);
}

static void get_column(tile at, const emulator_array *array, size_t column, double *restrict values)
{
    if (at.in_float)
        for (size_t r = 0; r < at.rows; r++) values[r] = *(const float *)address(array, r, column);
    else
        for (size_t r = 0; r < at.rows; r++) values[r] = *(const double *)address(array, r, column);
}

static void put_column(tile at, batch *host, emulator_array array, size_t column, double *restrict values)
{
    const double largest = at.in_float ? FLT_MAX : DBL_MAX;
    for (size_t r = 0; r < at.rows; r++)
        if (host->unusable[r] || !(fabs(values[r]) <= largest)) {
            values[r] = host->unusable[r] ? NAN : values[r] * INFINITY;
            host->flags[r] |= EMULATOR_NOT_FINITE;
        }
    if (at.in_float)
        for (size_t r = 0; r < at.rows; r++) *(float *)address(&array, r, column) = (float)values[r];
    else
        for (size_t r = 0; r < at.rows; r++) *(double *)address(&array, r, column) = values[r];
}

/* The one-hot coding of a column. A value that is no category's code leaves NaN in `nothing`. */
static void mark_categories(tile at, const category_list *own, const double *values, double *x, double *nothing)
{
    for (size_t r = 0; r < at.rows; r++, x += PADDED(float, at.model->features)) {
        const double code = rint(values[r]);
        if (!(fabs(values[r] - code) < 0x1p-20 && code >= 0 && code < (double)own->count)) nothing[r] = NAN;
        for (size_t k = 0; k < own->features; k++) x[k] = code == own->marked[k] ? 0.5 : -0.5;
    }
}

static void scale_inputs(tile at, batch *host, double *restrict x)
{
    const emulator *model = at.model;
    const size_t step = PADDED(float, model->features);
    /* As numbers, so that the loops vectorise. 0 times a value is NaN unless the value is finite. */
    double values[TILE_ROWS], outside[TILE_ROWS], nothing[TILE_ROWS];
    memset(x, 0, at.rows * step * sizeof *x);
    for (size_t r = 0; r < at.rows; r++) outside[r] = nothing[r] = 0;
    for (size_t i = 0, feature = 0; i < model->inputs; feature += model->categories[i++].features) {
        /* A training value that the host has rounded to a float is still in range. */
        const double lower = at.in_float ? (float)model->input[i].lower : model->input[i].lower;
        const double upper = at.in_float ? (float)model->input[i].upper : model->input[i].upper;
        const double centre = model->input_centre[i], gain = model->input_gain[i];
        get_column(at, &host->x, host->places ? (size_t)host->places->inputs[i] : i, values);
        for (size_t r = 0; r < at.rows; r++) outside[r] = values[r] < lower || values[r] > upper ? 1 : outside[r];
        if (model->scales[i] == CATEGORY_SCALE) {
            mark_categories(at, model->categories + i, values, x + feature, nothing);
            continue;
        }
        if (model->scales[i] == LOG_SCALE)
            for (size_t r = 0; r < at.rows; r++) values[r] = values[r] > 0 ? log(values[r]) : NAN;
        if (model->scales[i] == SWITCH_SCALE)
            for (size_t r = 0; r < at.rows; r++) values[r] = rint(values[r]);
        for (size_t r = 0; r < at.rows; r++) {
            const double scaled = (values[r] - centre) * gain;
            x[r * step + feature] = scaled;
            nothing[r] += 0 * scaled;
        }
    }
    for (size_t r = 0; r < at.rows; r++) {
        host->flags[r] |= outside[r] ? EMULATOR_OUTSIDE_RANGE : EMULATOR_OK;
        host->unusable[r] = nothing[r] != 0;
    }
}

static void lognormal(double *mean, double *variance)
{
    *mean = exp(*mean + *variance / 2);
    *variance = *mean * *mean * expm1(*variance);
}

static void squared_normal(double *mean, double *variance)
{
    const double square = *mean < 0 ? 0 : *mean * *mean;
    *mean = square + *variance;
    *variance *= 4 * square + 2 * *variance;
}

/* By Gauss-Hermite quadrature. */
static void logit_normal(const emulator *model, double *mean, double *variance)
{
    const double sd = sqrt(*variance);
    double values[MOST_NODES], first = 0, second = 0;
    for (size_t i = 0; i < PADDED(double, model->nodes); i++) values[i] = *mean + sd * model->node_places[i];
    model->run->map(SIGMOID, PADDED(double, model->nodes), values);
    for (size_t i = 0; i < model->nodes; i++) first += values[i] * model->node_weights[i];
    for (size_t i = 0; i < model->nodes; i++)
        second += (values[i] - first) * (values[i] - first) * model->node_weights[i];
    *mean = first, *variance = second;
}

static void undo_transform(tile at, const recipe *own, double *mean, double *variance)
{
    for (size_t r = 0; own->transform != NO_TRANSFORM && r < at.rows; r++) {
        if (own->transform == LOG_TRANSFORM) lognormal(mean + r, variance + r);
        if (own->transform == SQRT_TRANSFORM) squared_normal(mean + r, variance + r);
        if (own->transform == LOGIT_TRANSFORM) logit_normal(at.model, mean + r, variance + r);
        mean[r] = own->origin + own->unit * mean[r];
        variance[r] *= own->unit * own->unit;
    }
}

/* Bounds one column's mean, and hands it to the host. A scalar's transform is undone already. */
static void finish(tile at, batch *host, size_t output, size_t column, double *mean, double *variance)
{
    if (host->places && host->places->columns[column] < 0) return;
    if (host->places) column = (size_t)host->places->columns[column];
    const recipe *own = at.model->recipes + output;
    const double lower = at.in_float ? own->float_lower : at.model->output[output].lower;
    const double upper = at.in_float ? own->float_upper : at.model->output[output].upper;
    if (at.model->output[output].rank) undo_transform(at, own, mean, variance);
    for (size_t r = 0; r < at.rows; r++) mean[r] = mean[r] < lower ? lower : mean[r] > upper ? upper : mean[r];
    put_column(at, host, host->mean, column, mean);
    if (!host->sd.data) return;
    for (size_t r = 0; r < at.rows; r++) variance[r] = sqrt(variance[r]);
    put_column(at, host, host->sd, column, variance);
}

/* The cells from `first` on, as a layer of their own. */
static dense some_cells(dense layer, size_t first)
{
    layer.panels += first * (layer.inputs + 1);
    layer.outputs = layer.outputs - first < CELLS_AT_ONCE ? layer.outputs - first : CELLS_AT_ONCE;
    return layer;
}

static void finish_field(tile at, batch *host, size_t output)
{
    const recipe *own = at.model->recipes + output;
    const size_t scores = own->mean.inputs, start = (size_t)at.model->output[output].first_column;
    double score_mean[at.rows * scores], score_variance[at.rows * scores];
    double mean[CELLS_AT_ONCE * at.rows], variance[CELLS_AT_ONCE * at.rows];
    for (size_t k = 0, i = own->first_value * at.rows; k < scores; k++)
        for (size_t r = 0; r < at.rows; r++, i++) {
            score_mean[r * scores + k] = at.mean[i];
            score_variance[r * scores + k] = at.variance ? at.variance[i] : 0;
        }
    for (size_t first = 0; first < own->mean.outputs; first += CELLS_AT_ONCE) {
        const dense means = some_cells(own->mean, first), variances = some_cells(own->variance, first);
        emulator_product(at, &means, score_mean, scores, mean);
        if (at.variance) emulator_product(at, &variances, score_variance, scores, variance);
        for (size_t j = 0; j < means.outputs; j++)
            finish(at, host, output, start + first + j, mean + j * at.rows, variance + j * at.rows);
    }
}

static void close_budgets(tile at, const batch *host)
{
    const budgets *own = &at.model->budgets;
    double given[1 + own->inputs * at.rows];
    for (size_t k = 0; k < own->inputs; k++) {
        const int32_t input = host->places ? host->places->inputs[own->input[k]] : own->input[k];
        get_column(at, &host->x, (size_t)input, given + k * at.rows);
    }
    emulator_close_budgets(at, given);
}

static void predict_tile(const emulator *model, int in_float, size_t rows, batch *host)
{
    double mean[model->values * rows], variance[model->values * rows];
    ON_STACK(double, x, rows * PADDED(float, model->features));
    /* Once a transform is undone, the mean depends on the variance. */
    const tile at = {model, in_float, rows, x, mean, host->sd.data || model->needs_variance ? variance : NULL};
    scale_inputs(at, host, x);
    emulator_evaluate(&model->predictor, at);
    for (size_t j = 0; j < model->values; j++) {
        const double centre = model->centre[j], scale = model->scale[j];
        for (size_t i = j * rows; i < (j + 1) * rows; i++) mean[i] = centre + mean[i] * scale;
        for (size_t i = j * rows; at.variance && i < (j + 1) * rows; i++) variance[i] *= scale * scale;
    }
    for (size_t j = 0; j < model->outputs; j++) {
        const size_t first = model->recipes[j].first_value * rows;
        if (!model->output[j].rank) undo_transform(at, model->recipes + j, mean + first, variance + first);
    }
    if (model->budgets.count) close_budgets(at, host);
    for (size_t j = 0; j < model->outputs; j++) {
        const size_t first = model->recipes[j].first_value * rows;
        if (model->output[j].rank)
            finish_field(at, host, j);
        else
            finish(at, host, j, (size_t)model->output[j].first_column, mean + first, variance + first);
    }
}

static int has_shape(const emulator_array *array, int64_t rows, size_t columns)
{
    return array && array->rows == rows && array->columns == (int64_t)columns && (array->data || !rows);
}

int emulator_predict_arrays(const emulator *model, int real_size, const emulator_array *x, const emulator_array *mean,
                            const emulator_array *sd, const emulator_array *flags)
{
    if (!model) return EMULATOR_NOT_LOADED;
    const int in_float = real_size == sizeof(float);
    if ((!in_float && real_size != sizeof(double)) || !x || x->rows < 0 || !has_shape(x, x->rows, model->inputs) ||
        !has_shape(mean, x->rows, model->columns) || (sd && !has_shape(sd, x->rows, model->columns)) ||
        (flags && !has_shape(flags, x->rows, 1)))
        return EMULATOR_WRONG_SHAPE;

    /* Climate models often trap on invalid operations and overflow. Here those flag a row, and leave no trace. */
    fenv_t environment;
    feholdexcept(&environment);
    batch host;
    host.x = *x, host.mean = *mean, host.sd = sd ? *sd : *mean, host.places = NULL;
    int status = EMULATOR_OK;
    for (size_t first = 0, total = (size_t)x->rows; first < total; first += model->tile_rows) {
        const size_t rows = total - first < model->tile_rows ? total - first : model->tile_rows;
        host.x.data = address(x, first, 0), host.mean.data = address(mean, first, 0);
        host.sd.data = sd ? address(sd, first, 0) : NULL;
        memset(host.flags, 0, sizeof host.flags);
        if (!model->components) predict_tile(model, in_float, rows, &host);
        for (size_t i = 0; i < model->components; i++) {
            emulator source = *model->component[i].source;
            source.run = model->run, host.places = model->component + i;
            predict_tile(&source, in_float, rows, &host);
        }
        for (size_t r = 0; r < rows; r++) {
            status |= host.flags[r];
            if (flags) *(int *)address(flags, first + r, 0) = host.flags[r];
        }
    }
    fesetenv(&environment);
    return status;
}

static emulator_array by_rows(const void *data, size_t rows, int columns, int size)
{
    return (emulator_array){(void *)data, (int64_t)rows, columns, (int64_t)columns * size, size};
}

static int predict_rows(const emulator *model, int size, size_t rows, int inputs, const void *x, int columns,
                        void *mean, void *sd, int *flags)
{
    const emulator_array arrays[] = {by_rows(x, rows, inputs, size), by_rows(mean, rows, columns, size),
                                     by_rows(sd, rows, columns, size), by_rows(flags, rows, 1, sizeof(int))};
    return emulator_predict_arrays(model, size, arrays, arrays + 1, sd ? arrays + 2 : NULL, flags ? arrays + 3 : NULL);
}

int emulator_predict(const emulator *model, size_t rows, int inputs, const double *x, int columns, double *mean,
                     double *sd, int *flags)
{
    return predict_rows(model, sizeof(double), rows, inputs, x, columns, mean, sd, flags);
}

int emulator_predict_float(const emulator *model, size_t rows, int inputs, const float *x, int columns, float *mean,
                           float *sd, int *flags)
{
    return predict_rows(model, sizeof(float), rows, inputs, x, columns, mean, sd, flags);
}
