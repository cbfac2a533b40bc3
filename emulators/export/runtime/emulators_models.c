/* Each kind of predictor, from a tile of scaled inputs to standardised means and variances. */
#include <math.h>
#include <string.h>

#include "emulators_internal.h"

enum { WALKERS = 16 };

static size_t input_step(tile at) { return PADDED(float, at.model->features); }

static double clamped(double x, double low, double high) { return x < low ? low : x > high ? high : x; }

static void clear(tile at)
{
    memset(at.mean, 0, at.model->values * at.rows * sizeof(double));
    if (at.variance) memset(at.variance, 0, at.model->values * at.rows * sizeof(double));
}

void emulator_product(tile at, const dense *layer, const double *x, size_t x_step, double *result)
{
    const size_t step = PADDED(double, layer->outputs);
    ON_STACK(double, y, at.rows * step);
    at.model->run->product(layer, at.rows, x, x_step, y, step);
    for (size_t j = 0; j < layer->outputs; j++)
        for (size_t r = 0; r < at.rows; r++) result[j * at.rows + r] = y[r * step + j];
}

static void sum_of_squares(tile at, const squares *form, const double *x, size_t x_step, double start, double *result)
{
    double sums[TILE_ROWS][LINE(double)];
    ON_STACK(double, y, TILE_ROWS * BAND);
    memset(sums, 0, at.rows * sizeof *sums);
    for (const dense *band = form->bands; band < form->bands + form->count; band++) {
        at.model->run->product(band, at.rows, x, x_step, y, BAND);
        for (size_t r = 0; r < at.rows; r++)
            for (size_t j = 0; j < band->outputs; j += LINE(double))
                for (size_t i = 0; i < LINE(double); i++) sums[r][i] += y[r * BAND + j + i] * y[r * BAND + j + i];
    }
    for (size_t r = 0; r < at.rows; r++) {
        result[r] = start;
        for (size_t i = 0; i < LINE(double); i++) result[r] += sums[r][i];
    }
}

static void linear(const linear_part *own, tile at)
{
    emulator_product(at, &own->mean, at.x, input_step(at), at.mean);
    for (size_t j = 0; at.variance && j < at.model->values; j++)
        for (size_t r = 0; r < at.rows; r++) at.variance[j * at.rows + r] = own->variance[j];
}

/* Always in double precision: a nearly noiseless GP's weights are huge, and cancel. */
static void gp(const gp_part *own, tile at)
{
    const size_t inputs = at.model->features, step = PADDED(double, own->runs + inputs);
    double extended[at.rows][inputs + 1], explained[TILE_ROWS], trend[TILE_ROWS];
    ON_STACK(double, features, at.rows * step);
    clear(at);
    for (const process *one = own->processes; one < own->processes + own->count; one++) {
        for (size_t r = 0; r < at.rows; r++) {
            const double *x = at.x + r * input_step(at);
            double length = 0;
            for (size_t i = 0; i < inputs; i++) length += x[i] * x[i] * one->metric[i];
            memcpy(extended[r], x, inputs * sizeof(double));
            extended[r][inputs] = length;
        }
        at.model->run->product(&one->distances, at.rows, (double *)extended, inputs + 1, features, step);
        for (size_t r = 0; r < at.rows; r++) {
            at.model->run->map(own->kernel, PADDED(double, own->runs), features + r * step);
            memcpy(features + r * step + own->runs, extended[r], inputs * sizeof(double));
        }
        emulator_product(at, &one->mean, features, step, at.mean + one->output * at.rows);
        if (!at.variance) continue;
        sum_of_squares(at, &one->explained, features, step, 0, explained);
        sum_of_squares(at, &one->trend, features, step, 0, trend);
        for (size_t r = 0; r < at.rows; r++) {
            const double left = clamped(1 - (explained[r] - trend[r]), 0, INFINITY);
            at.variance[one->output * at.rows + r] = one->amplitude * (left + one->nugget);
        }
    }
}

/* The members' mean and disagreement are gathered by Welford's updates, in which nothing cancels. */
static void net(const net_part *own, tile at)
{
    const size_t values = at.model->values, size = values * at.rows;
    double raw[2 * size], spread[size];
    ON_STACK(double, expected, PADDED(double, size));
    memset(expected, 0, PADDED(double, size) * sizeof(double));
    memset(spread, 0, sizeof spread);
    clear(at);
    for (size_t m = 0; m < own->count; m++) {
        const double share = 1.0 / (double)(m + 1);
        at.model->run->member[at.in_float](own, own->members + m, at.rows, at.x, raw);
        for (size_t i = 0; i < size; i++) {
            const double step = raw[i] - at.mean[i];
            at.mean[i] += step * share;
            spread[i] += step * (raw[i] - at.mean[i]);
            expected[i] += (raw[size + i] - expected[i]) * share;
        }
    }
    if (!at.variance) return;
    for (size_t i = 0; i < size; i++)
        expected[i] = clamped(expected[i], -own->most_log_variance, own->most_log_variance);
    at.model->run->map(EXPONENTIAL, PADDED(double, size), expected);
    for (size_t j = 0; j < values; j++) {
        const double floor = own->factors[j], by_expected = own->factors[values + j];
        const double by_spread = own->count > 1 ? own->factors[2 * values + j] / (double)(own->count - 1) : 0;
        for (size_t i = j * at.rows; i < (j + 1) * at.rows; i++)
            at.variance[i] = floor + by_expected * expected[i] + by_spread * spread[i];
    }
}

/* Several walkers step together and without branches, so that their waits for memory overlap. */
static void walk(const node *nodes, int32_t *reached, const float *const *x)
{
    for (int32_t moved = 1; moved;) {
        moved = 0;
        for (int i = 0; i < WALKERS; i++) {
            const node *here = nodes + reached[i];
            const int32_t next = here->left + (x[i][here->feature] > here->threshold);
            moved |= next ^ reached[i];
            reached[i] = next;
        }
    }
}

/* Adds each tree's values, and their squares, to (rows, width). */
static void sum_forest(const trees_part *own, const int32_t *roots, tile at, const float *x, double *sums,
                       double *squared)
{
    for (size_t tree = 0, row = 0; tree < own->trees;) {
        int32_t reached[WALKERS];
        const float *inputs[WALKERS];
        size_t place[WALKERS], count = 0;
        for (; count < WALKERS && tree < own->trees; count++) {
            reached[count] = roots[tree], inputs[count] = x + row * input_step(at), place[count] = row * own->width;
            if (++row == at.rows) row = 0, tree++;
        }
        for (size_t i = count; i < WALKERS; i++) reached[i] = roots[0], inputs[i] = x;
        walk(own->nodes, reached, inputs);
        for (size_t i = 0; i < count; i++)
            for (size_t j = 0; j < own->width; j++) {
                const double value = own->values[(size_t)own->nodes[reached[i]].leaf * own->width + j];
                sums[place[i] + j] += value;
                squared[place[i] + j] += value * value;
            }
    }
}

static void trees(const trees_part *own, tile at)
{
    const size_t size = at.rows * own->width;
    const double count = (double)own->trees;
    double sums[size], squared[size];
    /* The thresholds were found among floats. */
    float x[at.rows * input_step(at)];
    for (size_t i = 0; i < at.rows * input_step(at); i++) x[i] = (float)clamped(at.x[i], -1e30, 1e30);
    emulator_product(at, &own->trend, at.x, input_step(at), at.mean);
    for (size_t forest = 0; forest < own->forests; forest++) {
        memset(sums, 0, sizeof sums);
        memset(squared, 0, sizeof squared);
        sum_forest(own, own->roots + forest * own->trees, at, x, sums, squared);
        for (size_t j = 0; j < at.model->values; j++) {
            const size_t place = (size_t)own->places[j] - forest * own->width;
            for (size_t r = 0; place < own->width && r < at.rows; r++) {
                const double mean = sums[r * own->width + place] / count;
                const double spread = clamped(squared[r * own->width + place] / count - mean * mean, 0, INFINITY);
                at.mean[j * at.rows + r] += own->scale[j] * mean;
                if (at.variance) at.variance[j * at.rows + r] = own->floor[j] + own->factor[j] * spread;
            }
        }
    }
}

static void mars(const mars_part *own, tile at)
{
    double terms[at.rows * own->terms];
    for (size_t j = 0, f = 0; j < at.model->values; j++) {
        for (size_t i = 0; i < at.rows * own->terms; i++) terms[i] = 1;
        for (size_t t = 0; t < own->terms; t++)
            for (size_t degree = 0; degree < own->degree; degree++, f++) {
                const double *x = at.x + own->inputs[f], least = own->hinged[f] ? 0 : -INFINITY;
                for (size_t r = 0; r < at.rows; r++) {
                    const double line = x[r * input_step(at)] * own->slopes[f] + own->offsets[f];
                    terms[r * own->terms + t] *= line < least ? least : line;
                }
            }
        emulator_product(at, own->mean + j, terms, own->terms, at.mean + j * at.rows);
        if (!at.variance) continue;
        sum_of_squares(at, own->leverage + j, terms, own->terms, own->floor[j], at.variance + j * at.rows);
    }
}

/* The parts' errors go together, so it is their standard deviations that are averaged. */
static void blend(const blend_part *own, tile at)
{
    const size_t values = at.model->values;
    double mean[values * at.rows], variance[values * at.rows];
    tile each = at;
    each.mean = mean, each.variance = at.variance ? variance : NULL;
    clear(at);
    for (size_t p = 0; p < own->count; p++) {
        emulator_evaluate(own->parts + p, each);
        for (size_t j = 0; j < values; j++)
            for (size_t i = j * at.rows; i < (j + 1) * at.rows; i++) {
                at.mean[i] += own->weights[p * values + j] * mean[i];
                if (at.variance) at.variance[i] += own->weights[p * values + j] * sqrt(variance[i]);
            }
    }
    for (size_t j = 0; at.variance && j < values; j++)
        for (size_t i = j * at.rows; i < (j + 1) * at.rows; i++) at.variance[i] *= at.variance[i] * own->factor[j];
}

void emulator_evaluate(const part *predictor, tile at)
{
    switch (predictor->kind) {
    case LINEAR_PART: linear(&predictor->as.linear, at); break;
    case GP_PART: gp(&predictor->as.gp, at); break;
    case NET_PART: net(&predictor->as.net, at); break;
    case TREES_PART: trees(&predictor->as.trees, at); break;
    case MARS_PART: mars(&predictor->as.mars, at); break;
    case BLEND_PART: blend(&predictor->as.blend, at); break;
    }
}
