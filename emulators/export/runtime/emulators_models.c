/* Each kind of model, from a tile of scaled inputs to standardised means and variances, and its linear pass. */
#include <math.h>
#include <string.h>

#include "emulators_internal.h"

enum { WALKERS = 16 };

void emulator_product(const emulator *model, size_t rows, const dense *layer, const double *x, size_t x_step,
                      double *result)
{
    const size_t step = PADDED(double, layer->outputs);
    ON_STACK(double, y, rows * step);
    model->run->product(layer, rows, x, x_step, y, step);
    for (size_t j = 0; j < layer->outputs; j++)
        for (size_t r = 0; r < rows; r++) result[j * rows + r] = y[r * step + j];
}

void emulator_by_rows(size_t count, size_t rows, const double *values, double *result)
{
    for (size_t j = 0; j < count; j++)
        for (size_t r = 0; r < rows; r++) result[r * count + j] = values[j * rows + r];
}

/* Unless it is NULL, `gradient` has `factor` times that of the sum added to it. Its rows are padded, like x's. */
static void sum_of_squares(tile at, const squares *form, const double *x, size_t x_step, double start, double *result,
                           double factor, double *gradient)
{
    double sums[TILE_ROWS][LINE(double)];
    ON_STACK(double, y, TILE_ROWS * BAND);
    memset(sums, 0, at.rows * sizeof *sums);
    for (const dense *band = form->bands; band < form->bands + form->count; band++) {
        at.model->run->product(band, at.rows, x, x_step, y, BAND);
        for (size_t r = 0; r < at.rows; r++)
            for (size_t j = 0; j < band->outputs; j += LINE(double))
                for (size_t i = 0; i < LINE(double); i++) sums[r][i] += y[r * BAND + j + i] * y[r * BAND + j + i];
        if (!gradient) continue;
        for (size_t r = 0; r < at.rows; r++)
            for (size_t j = 0; j < band->outputs; j++) y[r * BAND + j] *= 2 * factor;
        const dense back = starting(*band->transposed, FROM_RESULT);
        at.model->run->product(&back, at.rows, y, BAND, gradient, x_step);
    }
    for (size_t r = 0; r < at.rows; r++) {
        result[r] = start;
        for (size_t i = 0; i < LINE(double); i++) result[r] += sums[r][i];
    }
}

static void linear(const linear_part *own, tile at)
{
    emulator_product(at.model, at.rows, &own->mean, at.x, input_step(at), at.mean);
    for (size_t j = 0; at.variance && j < at.values; j++)
        for (size_t r = 0; r < at.rows; r++) at.variance[j * at.rows + r] = own->variance[j];
}

static void carry_linear(const linear_part *own, flow at)
{
    const dense layer = at.adjoint ? *own->mean.transposed : starting(own->mean, FROM_ZERO);
    const size_t step = PADDED(double, layer.outputs);
    double given[at.rows * layer.inputs], *end = at.adjoint ? at.dx : at.dmean;
    ON_STACK(double, y, at.rows * step);
    emulator_by_rows(layer.inputs, at.rows, at.adjoint ? at.dmean : at.dx, given);
    at.model->run->product(&layer, at.rows, given, layer.inputs, y, step);
    for (size_t j = 0; j < layer.outputs; j++)
        for (size_t r = 0; r < at.rows; r++) end[j * at.rows + r] += y[r * step + j];
}

/* Where each output is a model of its own, the tape starts with the Jacobian: (values, 1 or 2, inputs, rows). This is
 * the gradient of one value's mean, which that of its variance follows. */
static double *gradient_of(tile at, size_t value)
{
    return at.tape + value * (at.variance ? 2 : 1) * at.inputs * at.rows;
}

static void carry_jacobian(flow at)
{
    const double *slopes = at.tape;
    for (size_t j = 0; j < at.values * at.rows; j += at.rows)
        for (int moment = 0; moment < (at.dvariance ? 2 : 1); moment++)
            for (size_t i = 0; i < at.inputs; i++, slopes += at.rows)
                couple(at, at.dx + i * at.rows, slopes, (moment ? at.dvariance : at.dmean) + j);
}

/* From a gradient in a GP's features, with `given_step` between its rows, to one in the inputs. `work` may be it. */
static void gp_gradient(const process *one, tile at, const double *given, size_t given_step, const double *slopes,
                        double *work, double *gradient)
{
    const size_t runs = one->distances.outputs, step = PADDED(double, runs + at.inputs);
    double extended[(at.inputs + 1) * at.rows], *length = extended + at.inputs * at.rows;
    for (size_t r = 0; r < at.rows; r++)
        for (size_t n = 0; n < runs; n++) work[r * step + n] = given[r * given_step + n] * slopes[r * step + n];
    emulator_product(at.model, at.rows, one->distances.transposed, work, step, extended);
    for (size_t i = 0; i < at.inputs; i++)
        for (size_t r = 0; r < at.rows; r++) {
            const double by_length = 2 * at.x[r * input_step(at) + i] * one->metric[i] * length[r];
            gradient[i * at.rows + r] = extended[i * at.rows + r] + by_length + given[r * given_step + runs + i];
        }
}

/* Always in double precision: a nearly noiseless GP's weights are huge, and cancel. */
static void gp(const gp_part *own, tile at)
{
    const size_t inputs = at.inputs, step = PADDED(double, own->runs + inputs);
    double extended[at.rows][inputs + 1], explained[TILE_ROWS], trend[TILE_ROWS];
    /* After the Jacobian, the tape has room for the kernel's slopes, and for a gradient in its features. */
    double *slopes = at.tape ? ALIGNED(gradient_of(at, at.values)) : NULL;
    double *work = at.tape ? slopes + at.rows * step : NULL;
    ON_STACK(double, features, at.rows * step);
    zeroed(at.mean, at.values * at.rows), zeroed(at.variance, at.values * at.rows);
    if (at.tape && own->count < at.values) zeroed(at.tape, (size_t)(slopes - at.tape));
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
            double *row = features + r * step;
            at.model->run->map(own->kernel, PADDED(double, own->runs), row, slopes ? slopes + r * step : NULL);
            memcpy(row + own->runs, extended[r], inputs * sizeof(double));
        }
        emulator_product(at.model, at.rows, &one->mean, features, step, at.mean + one->output * at.rows);
        if (at.tape) gp_gradient(one, at, one->weights, 0, slopes, work, gradient_of(at, one->output));
        if (!at.variance) continue;
        zeroed(work, at.rows * step);
        sum_of_squares(at, &one->explained, features, step, 0, explained, -one->amplitude, work);
        sum_of_squares(at, &one->trend, features, step, 0, trend, one->amplitude, work);
        for (size_t r = 0; r < at.rows; r++) {
            const double left = 1 - (explained[r] - trend[r]);
            at.variance[one->output * at.rows + r] = one->amplitude * (clamped(left, 0, INFINITY) + one->nugget);
            if (work && left < 0) zeroed(work + r * step, step);
        }
        if (at.tape) gp_gradient(one, at, work, step, slopes, work, gradient_of(at, one->output) + inputs * at.rows);
    }
}

/* A net's tape has each member's own. Then, with a variance, its slopes in each member's mean and in a log variance. */
static size_t variance_tape(const net_part *own, size_t rows) { return own->count * own->member_tape * rows; }

/* The members' mean and disagreement are gathered by Welford's updates, in which nothing cancels. */
static void net(const net_part *own, tile at)
{
    const size_t values = at.values, size = values * at.rows;
    double raw[2 * size], spread[size], *slopes = at.tape && at.variance ? at.tape + variance_tape(own, at.rows) : NULL;
    ON_STACK(double, expected, PADDED(double, size));
    zeroed(expected, PADDED(double, size)), zeroed(spread, size), zeroed(at.mean, size);
    for (size_t m = 0; m < own->count; m++) {
        const double share = 1.0 / (double)(m + 1);
        double *tape = at.tape ? at.tape + m * own->member_tape * at.rows : NULL;
        at.model->run->member[at.in_float](own, own->members + m, at.rows, at.x, raw, tape);
        for (size_t i = 0; i < size; i++) {
            const double step = raw[i] - at.mean[i];
            at.mean[i] += step * share;
            spread[i] += step * (raw[i] - at.mean[i]);
            expected[i] += (raw[size + i] - expected[i]) * share;
        }
        if (slopes) memcpy(slopes + m * size, raw, size * sizeof *raw);
    }
    if (!at.variance) return;
    for (size_t i = 0; slopes && i < size; i++)
        slopes[own->count * size + i] = fabs(expected[i]) <= own->most_log_variance ? 1.0 / (double)own->count : 0;
    for (size_t i = 0; i < size; i++)
        expected[i] = clamped(expected[i], -own->most_log_variance, own->most_log_variance);
    at.model->run->map(EXPONENTIAL, PADDED(double, size), expected, NULL);
    for (size_t j = 0; j < values; j++) {
        const double floor = own->factors[j], by_expected = own->factors[values + j];
        const double by_spread = own->count > 1 ? own->factors[2 * values + j] / (double)(own->count - 1) : 0;
        for (size_t i = j * at.rows; i < (j + 1) * at.rows; i++)
            at.variance[i] = floor + by_expected * expected[i] + by_spread * spread[i];
        for (size_t i = j * at.rows; slopes && i < (j + 1) * at.rows; i++) {
            for (size_t m = 0; m < own->count; m++)
                slopes[m * size + i] = 2 * by_spread * (slopes[m * size + i] - at.mean[i]);
            slopes[own->count * size + i] *= by_expected * expected[i];
        }
    }
}

static void carry_net(const net_part *own, flow at)
{
    const size_t size = at.values * at.rows;
    const double *slopes = at.tape + variance_tape(own, at.rows);
    double raw[2 * size];
    flow each = at, all = at;
    all.rows = size;
    for (size_t m = 0; m < own->count; m++, each.tape += own->member_tape * at.rows) {
        zeroed(raw, 2 * size);
        if (!at.adjoint) at.model->run->carry_member[at.in_float](own, own->members + m, each, raw);
        couple_by(all, raw, 1.0 / (double)own->count, at.dmean);
        if (at.dvariance) couple(all, raw, slopes + m * size, at.dvariance);
        if (at.dvariance) couple(all, raw + size, slopes + own->count * size, at.dvariance);
        if (at.adjoint) at.model->run->carry_member[at.in_float](own, own->members + m, each, raw);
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
    emulator_product(at.model, at.rows, &own->trend, at.x, input_step(at), at.mean);
    for (size_t forest = 0; forest < own->forests; forest++) {
        memset(sums, 0, sizeof sums);
        memset(squared, 0, sizeof squared);
        sum_forest(own, own->roots + forest * own->trees, at, x, sums, squared);
        for (size_t j = 0; j < at.values; j++) {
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

static int is_spare(const mars_part *own, size_t f) { return own->slopes[f] == 0 && own->offsets[f] == 1; }

/* One factor of a MARS term, for each row. */
static void mars_factor(const mars_part *own, tile at, size_t f, const double *columns, double *restrict factor)
{
    const double *x = columns + (size_t)own->inputs[f] * at.rows, least = own->hinged[f] ? 0 : -INFINITY;
    const double slope = own->slopes[f], offset = own->offsets[f];
    for (size_t r = 0; r < at.rows; r++) {
        const double line = x[r] * slope + offset;
        factor[r] = line < least ? least : line;
    }
}

/* Adds a term's gradient, times `weight` and times each row's share. Its factors are (degree, rows), from the f-th. */
static void mars_gradient(const mars_part *own, tile at, size_t f, const double *factors, double weight,
                          const double *shares, double *restrict gradient)
{
    for (size_t k = 0; k < own->degree; k++) {
        const double slope = weight * own->slopes[f + k], least = own->hinged[f + k] ? 0 : -INFINITY, *others = shares;
        double product[TILE_ROWS], *own_input = gradient + (size_t)own->inputs[f + k] * at.rows;
        if (slope == 0) continue;
        for (size_t other = 0; other < own->degree; other++) {
            if (other == k || is_spare(own, f + other)) continue;
            for (size_t r = 0; r < at.rows; r++) product[r] = others[r] * factors[other * at.rows + r];
            others = product;
        }
        for (size_t r = 0; r < at.rows; r++) {
            const double active = slope * others[r];
            own_input[r] += factors[k * at.rows + r] > least ? active : 0;
        }
    }
}

static void mars(const mars_part *own, tile at)
{
    const size_t step = PADDED(double, own->terms), term_size = own->degree * at.rows;
    double columns[at.inputs * at.rows], terms[at.rows * step], room[term_size], ones[TILE_ROWS];
    /* After the Jacobian, the tape has room for one output's factors, and for a gradient in its terms. */
    double *kept = at.tape ? gradient_of(at, at.values) : NULL, *by_term = kept ? kept + own->terms * term_size : NULL;
    for (size_t i = 0; i < at.inputs; i++)
        for (size_t r = 0; r < at.rows; r++) columns[i * at.rows + r] = at.x[r * input_step(at) + i];
    for (size_t r = 0; r < at.rows; r++) ones[r] = 1;
    if (at.tape) zeroed(at.tape, (size_t)(kept - at.tape));
    for (size_t j = 0; j < at.values; j++) {
        const size_t first = j * own->terms * own->degree;
        for (size_t t = 0, f = first; t < own->terms; t++, f += own->degree) {
            double *factors = kept ? kept + t * term_size : room, term[TILE_ROWS];
            for (size_t k = 0; k < own->degree; k++) mars_factor(own, at, f + k, columns, factors + k * at.rows);
            memcpy(term, factors, at.rows * sizeof *term);
            for (size_t k = 1; k < own->degree; k++)
                for (size_t r = 0; r < at.rows; r++) term[r] *= factors[k * at.rows + r];
            for (size_t r = 0; r < at.rows; r++) terms[r * step + t] = term[r];
            if (kept) mars_gradient(own, at, f, factors, own->weights[j][t], ones, gradient_of(at, j));
        }
        emulator_product(at.model, at.rows, own->mean + j, terms, step, at.mean + j * at.rows);
        if (!at.variance) continue;
        zeroed(by_term, at.rows * step);
        sum_of_squares(at, own->leverage + j, terms, step, own->floor[j], at.variance + j * at.rows, 1, by_term);
        for (size_t t = 0; kept && t < own->terms; t++) {
            double shares[TILE_ROWS], *gradient = gradient_of(at, j) + at.inputs * at.rows;
            for (size_t r = 0; r < at.rows; r++) shares[r] = by_term[r * step + t];
            mars_gradient(own, at, first + t * own->degree, kept + t * term_size, 1, shares, gradient);
        }
    }
}

void emulator_evaluate_model(const part *predictor, tile at)
{
    switch (predictor->kind) {
    case LINEAR_PART: linear(&predictor->as.linear, at); break;
    case GP_PART: gp(&predictor->as.gp, at); break;
    case NET_PART: net(&predictor->as.net, at); break;
    case TREES_PART: trees(&predictor->as.trees, at); break;
    case MARS_PART: mars(&predictor->as.mars, at); break;
    }
}

void emulator_carry_model(const part *predictor, flow at)
{
    switch (predictor->kind) {
    case LINEAR_PART: carry_linear(&predictor->as.linear, at); break;
    case NET_PART: carry_net(&predictor->as.net, at); break;
    case GP_PART:
    case MARS_PART: carry_jacobian(at); break;
    }
}
