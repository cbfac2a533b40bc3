/* From latent moments to physical ones, with their slopes: transforms, bounds and the cells of fields. */
#include <math.h>
#include <string.h>

#include "emulators_internal.h"

/* The physical moments, and the slopes of the mean and then of the variance in the latent mean and variance. */
typedef struct {
    double mean, variance, slopes[4];
} undone;

static undone lognormal(double mean, double variance)
{
    const double first = exp(mean + variance / 2), second = first * first * expm1(variance);
    return (undone){first, second, {first, first / 2, 2 * second, 2 * second + first * first}};
}

static undone squared_normal(double mean, double variance)
{
    const double root = mean < 0 ? 0 : mean, square = root * root;
    return (undone){square + variance,
                    variance * (4 * square + 2 * variance),
                    {2 * root, 1, 8 * root * variance, 4 * (square + variance)}};
}

/* By Gauss-Hermite quadrature. */
static undone logit_normal(const emulator *model, double mean, double variance, int with_slopes)
{
    const double sd = sqrt(variance), sd_slope = variance >= 1e-300 ? 0.5 / sd : 0, *weights = model->node_weights;
    double values[MOST_NODES], slopes[MOST_NODES];
    undone found = {0, 0, {0}};
    for (size_t i = 0; i < PADDED(double, model->nodes); i++) values[i] = mean + sd * model->node_places[i];
    model->run->map(SIGMOID, PADDED(double, model->nodes), values, with_slopes ? slopes : NULL);
    for (size_t i = 0; i < model->nodes; i++) found.mean += values[i] * weights[i];
    for (size_t i = 0; i < model->nodes; i++)
        found.variance += (values[i] - found.mean) * (values[i] - found.mean) * weights[i];
    for (size_t i = 0; with_slopes && i < model->nodes; i++) {
        const double by_mean = slopes[i] * weights[i], by_variance = by_mean * model->node_places[i] * sd_slope;
        const double twice = 2 * (values[i] - found.mean);
        found.slopes[0] += by_mean, found.slopes[1] += by_variance;
        found.slopes[2] += twice * by_mean, found.slopes[3] += twice * by_variance;
    }
    return found;
}

void emulator_undo(const emulator *model, const undoing *own, size_t rows, double *mean, double *variance,
                   double *slopes)
{
    const double lower = own->lower, upper = own->upper, unit = own->unit;
    for (size_t r = 0; own->transform != NO_TRANSFORM && r < rows; r++) {
        const undone found = own->transform == LOG_TRANSFORM    ? lognormal(mean[r], variance[r])
                             : own->transform == SQRT_TRANSFORM ? squared_normal(mean[r], variance[r])
                                                                : logit_normal(model, mean[r], variance[r], !!slopes);
        mean[r] = own->origin + unit * found.mean;
        variance[r] = found.variance * (unit * unit);
        const double by_unit = mean[r] < lower || mean[r] > upper ? 0 : unit;
        for (size_t k = 0; slopes && k < 4; k++)
            slopes[k * rows + r] = found.slopes[k] * (k < 2 ? by_unit : unit * unit);
    }
    if (lower == -INFINITY && upper == INFINITY) return;
    for (size_t r = 0; slopes && own->transform == NO_TRANSFORM && r < rows; r++)
        slopes[r] = mean[r] < lower || mean[r] > upper ? 0 : 1;
    for (size_t r = 0; r < rows; r++) mean[r] = clamped(mean[r], lower, upper);
}

static int is_linear(const undoing *own)
{
    return own->transform == NO_TRANSFORM && own->lower == -INFINITY && own->upper == INFINITY;
}

void emulator_carry_undoing(flow at, const undoing *own, const double *slopes, double *dmean, double *dvariance)
{
    if (is_linear(own)) return;
    if (own->transform == NO_TRANSFORM) {
        for (size_t r = 0; r < at.rows; r++) dmean[r] *= slopes[r];
        return;
    }
    const double *to_mean = slopes + (at.adjoint ? 2 : 1) * at.rows;
    const double *from_mean = slopes + (at.adjoint ? 1 : 2) * at.rows;
    for (size_t r = 0; r < at.rows; r++) {
        const double mean = dmean[r], variance = dvariance[r];
        dmean[r] = slopes[r] * mean + to_mean[r] * variance;
        dvariance[r] = from_mean[r] * mean + slopes[3 * at.rows + r] * variance;
    }
}

/* One moment of a field: its loadings, and the scores (rows, scores) and the cells (cells, rows) that they join. */
typedef struct {
    const dense *loadings;
    double *scores, *cells;
} moment;

static void to_cells(tile at, moment own, some_cells some, int start)
{
    dense layer = starting(*own.loadings, start);
    layer.panels += some.first * layer.height, layer.outputs = some.count;
    if (own.cells) emulator_product(at.model, at.rows, &layer, own.scores, layer.inputs, own.cells);
}

/* Adds to the scores, whose rows are padded. */
static void from_cells(tile at, moment own, some_cells some)
{
    if (!own.cells) return;
    double turned[at.rows * some.count];
    dense layer = starting(*own.loadings->transposed, FROM_RESULT);
    layer.panels += some.first * LINE(double), layer.inputs = some.count;
    emulator_by_rows(some.count, at.rows, own.cells, turned);
    at.model->run->product(&layer, at.rows, turned, some.count, own.scores, PADDED(double, layer.outputs));
}

static void through_undoing(flow at, const undoing *own, const double *slopes, some_cells some)
{
    for (size_t i = 0; i < some.count * at.rows; i += at.rows)
        emulator_carry_undoing(at, own, slopes + 4 * i, some.dmean + i, some.dvariance ? some.dvariance + i : NULL);
}

void emulator_expand(const basis *own, tile at, const flow *linear, int wants_variance,
                     void (*visit)(void *, some_cells), void *context)
{
    const size_t scores = own->mean.inputs, cells = own->mean.outputs, step = PADDED(double, scores);
    const size_t first_score = own->first_value * at.rows, size = CELLS_AT_ONCE * at.rows;
    const size_t moments = wants_variance || own->undo.transform != NO_TRANSFORM ? 2 : 1;
    const int tangent = linear && !linear->adjoint, adjoint = linear && linear->adjoint;
    double score_room[2][at.rows * scores], cell_room[2][size], slopes[linear ? 4 * size : 1];
    double dscore_room[2][linear ? at.rows * step : 1], dcell_room[2][linear ? size : 1];
    moment value[2] = {{&own->mean, NULL, NULL}, {&own->variance, NULL, NULL}}, change[2] = {value[0], value[1]};
    for (size_t m = 0; m < moments; m++) {
        value[m].scores = score_room[m], value[m].cells = cell_room[m];
        emulator_by_rows(scores, at.rows, (m ? at.variance : at.mean) + first_score, value[m].scores);
        if (linear) change[m].scores = zeroed(dscore_room[m], at.rows * step), change[m].cells = dcell_room[m];
        if (tangent)
            emulator_by_rows(scores, at.rows, (m ? linear->dvariance : linear->dmean) + first_score, change[m].scores);
    }
    some_cells some = {0, 0, value[0].cells, value[1].cells, change[0].cells, change[1].cells};
    for (; some.first < cells; some.first += CELLS_AT_ONCE) {
        some.count = cells - some.first < CELLS_AT_ONCE ? cells - some.first : CELLS_AT_ONCE;
        for (size_t m = 0; m < moments; m++) to_cells(at, value[m], some, FROM_OFFSETS);
        for (size_t i = 0; !is_linear(&own->undo) && i < some.count * at.rows; i += at.rows)
            emulator_undo(at.model, &own->undo, at.rows, some.mean + i, cell_room[1] + i,
                          linear ? slopes + 4 * i : NULL);
        for (size_t m = 0; tangent && m < moments; m++) to_cells(at, change[m], some, FROM_ZERO);
        for (size_t m = 0; adjoint && m < moments; m++) zeroed(change[m].cells, some.count * at.rows);
        if (tangent) through_undoing(*linear, &own->undo, slopes, some);
        visit(context, some);
        if (adjoint) through_undoing(*linear, &own->undo, slopes, some);
        for (size_t m = 0; adjoint && m < moments; m++) from_cells(at, change[m], some);
    }
    for (size_t m = 0; adjoint && m < moments; m++) {
        double *end = (m ? linear->dvariance : linear->dmean) + first_score;
        for (size_t k = 0; k < scores; k++)
            for (size_t r = 0; r < at.rows; r++) end[k * at.rows + r] += change[m].scores[r * step + k];
    }
}
