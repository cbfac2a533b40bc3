/* Each kind of predictor that wraps others, and its linear pass. A wrapper's own tape follows those of its parts. */
#include <math.h>
#include <string.h>

#include "emulators_internal.h"

static double *tape_after(tile at, const part *inner) { return at.tape ? at.tape + inner->tape * at.rows : NULL; }

/* A tangent goes through the inner part before the wrapper's own work, and an adjoint after it. */
static void carry_if_tangent(const part *inner, flow at)
{
    if (!at.adjoint) emulator_carry(inner, at);
}

static void carry_if_adjoint(const part *inner, flow at)
{
    if (at.adjoint) emulator_carry(inner, at);
}

/* The same pass, with room of its own for `values` means and perhaps as many variances. */
static flow inner_flow(flow at, size_t values, int needs_variance, double *room)
{
    const size_t size = values * at.rows;
    at.dmean = zeroed(room, size);
    at.dvariance = at.dvariance || needs_variance ? zeroed(room + size, size) : NULL;
    return at;
}

static void couple_values(flow at, flow inner, size_t from, size_t to)
{
    couple_by(at, inner.dmean + from * at.rows, 1, at.dmean + to * at.rows);
    if (at.dvariance) couple_by(at, inner.dvariance + from * at.rows, 1, at.dvariance + to * at.rows);
}

static void copy_values(tile at, tile inner, size_t from, size_t to)
{
    const size_t bytes = at.rows * sizeof(double);
    memcpy(at.mean + to * at.rows, inner.mean + from * at.rows, bytes);
    if (at.variance) memcpy(at.variance + to * at.rows, inner.variance + from * at.rows, bytes);
}

/* The parts' errors go together, so it is their standard deviations that are averaged. After each part's tape comes
 * the variance's slope in that part's. */
static void blend(const blend_part *own, tile at)
{
    const size_t values = at.values, size = values * at.rows, own_tape = PADDED(double, values) * at.rows;
    double mean[size], variance[size];
    tile each = at;
    each.mean = mean, each.variance = at.variance ? variance : NULL;
    zeroed(at.mean, size), zeroed(at.variance, size);
    for (size_t p = 0; p < own->count; p++) {
        double *slopes = tape_after(each, own->parts + p);
        emulator_evaluate(own->parts + p, each);
        for (size_t j = 0; j < values; j++) {
            const double weight = own->weights[p * values + j];
            for (size_t i = j * at.rows; i < (j + 1) * at.rows; i++) at.mean[i] += weight * mean[i];
            for (size_t i = j * at.rows; at.variance && i < (j + 1) * at.rows; i++) {
                const double sd = sqrt(variance[i]);
                at.variance[i] += weight * sd;
                if (slopes) slopes[i] = sd > 0 ? own->factor[j] * weight / sd : 0;
            }
        }
        if (slopes) each.tape = slopes + own_tape;
    }
    if (!at.variance) return;
    for (size_t p = 0; at.tape && p < own->count; p++) {
        double *slopes = tape_after(at, own->parts + p);
        for (size_t i = 0; i < size; i++) slopes[i] *= at.variance[i];
        at.tape = slopes + own_tape;
    }
    for (size_t j = 0; j < values; j++)
        for (size_t i = j * at.rows; i < (j + 1) * at.rows; i++) at.variance[i] *= at.variance[i] * own->factor[j];
}

static void carry_blend(const blend_part *own, flow at)
{
    double room[2 * at.values * at.rows];
    for (size_t p = 0; p < own->count; p++) {
        const flow each = inner_flow(at, at.values, 0, room);
        const double *slopes = at.tape + own->parts[p].tape * at.rows;
        carry_if_tangent(own->parts + p, each);
        for (size_t j = 0, i = 0; j < at.values; j++, i += at.rows) {
            couple_by(at, each.dmean + i, own->weights[p * at.values + j], at.dmean + i);
            if (at.dvariance) couple(at, each.dvariance + i, slopes + i, at.dvariance + i);
        }
        carry_if_adjoint(own->parts + p, each);
        at.tape = slopes + PADDED(double, at.values) * at.rows;
    }
}

/* One of the inner part's inputs on its scale, before it is centred. */
static double straightened(const scaled_part *own, size_t i, double value)
{
    switch (own->scales[i]) {
    case LOG_SCALE: return value > 0 ? log(value) : NAN;
    case SWITCH_SCALE: return rint(value);
    case CATEGORY_SCALE: return is_code(value, own->last_codes[i]) ? rint(value) == own->codes[i] : NAN;
    default: return value;
    }
}

/* `nothing` is 0, or NaN for a row that is unusable: 0 times a value is NaN unless the value is finite. */
static void scale_inputs(const scaled_part *own, tile at, double *x, double *restrict nothing)
{
    const size_t columns = own->inner->inputs, step = PADDED(float, columns);
    const double *restrict centre = own->input_centre, *restrict gain = own->input_gain;
    if (own->are_straight) memcpy(x, at.x, at.rows * step * sizeof *x);
    for (size_t r = 0; !own->are_straight && r < at.rows; r++)
        for (size_t i = 0; i < step; i++)
            x[r * step + i] = i < columns ? straightened(own, i, at.x[r * input_step(at) + (size_t)own->owners[i]]) : 0;
    for (size_t r = 0; r < at.rows; r++, x += step) {
        double sums[4] = {0};
        for (size_t i = 0; i < columns; i += 4)
            for (size_t k = 0; k < 4; k++) x[i + k] = (x[i + k] - centre[i + k]) * gain[i + k], sums[k] += 0 * x[i + k];
        nothing[r] = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    }
}

/* Its tape has the slopes of the inner part's inputs, and then those of each value's undoing. */
static size_t undoing_tape(const scaled_part *own, size_t rows, size_t value)
{
    return (own->inner->inputs + value * (own->transforms ? 4 : 1)) * rows;
}

static void scaled(const scaled_part *own, tile at)
{
    const size_t columns = own->inner->inputs, step = PADDED(float, columns);
    const int adds_variance = own->transforms && !at.variance;
    /* Adding `nothing` spoils just the rows that are unusable. */
    double nothing[TILE_ROWS], variance[adds_variance ? at.values * at.rows : 1];
    double *slopes = tape_after(at, own->inner);
    ON_STACK(double, x, at.rows * step);
    scale_inputs(own, at, x, nothing);
    for (size_t i = 0; slopes && i < columns; i++) {
        const double gain = own->scales[i] == LINEAR_SCALE || own->scales[i] == LOG_SCALE ? own->input_gain[i] : 0;
        for (size_t r = 0; r < at.rows; r++) slopes[i * at.rows + r] = gain + nothing[r];
        for (size_t r = 0; own->scales[i] == LOG_SCALE && r < at.rows; r++)
            slopes[i * at.rows + r] /= at.x[r * input_step(at) + (size_t)own->owners[i]];
    }
    at.x = x, at.variance = adds_variance ? variance : at.variance;
    emulator_evaluate(own->inner, at);
    for (size_t j = 0; j < at.values; j++) {
        const double centre = own->centre[j], scale = own->scale[j];
        double *mean = at.mean + j * at.rows, *spread = at.variance ? at.variance + j * at.rows : NULL;
        for (size_t r = 0; r < at.rows; r++) mean[r] = centre + mean[r] * scale + nothing[r];
        for (size_t r = 0; spread && r < at.rows; r++) spread[r] = spread[r] * (scale * scale) + nothing[r];
        double *own_slopes = slopes ? slopes + undoing_tape(own, at.rows, j) : NULL;
        emulator_undo(at.model, own->undo + j, at.rows, mean, spread, own_slopes);
    }
}

static void carry_scaled(const scaled_part *own, flow at)
{
    const size_t columns = own->inner->inputs, size = at.values * at.rows;
    const int adds_variance = own->transforms && !at.dvariance;
    const double *slopes = at.tape + own->inner->tape * at.rows;
    double dx[columns * at.rows], dvariance[adds_variance ? size : 1];
    flow inner = at;
    inner.dx = zeroed(dx, columns * at.rows), inner.dvariance = adds_variance ? zeroed(dvariance, size) : at.dvariance;
    for (size_t i = 0; !at.adjoint && i < columns; i++)
        couple(at, at.dx + (size_t)own->owners[i] * at.rows, slopes + i * at.rows, dx + i * at.rows);
    carry_if_tangent(own->inner, inner);
    for (size_t j = 0; j < at.values; j++) {
        const double scale = own->scale[j], *own_slopes = slopes + undoing_tape(own, at.rows, j);
        double *mean = inner.dmean + j * at.rows, *spread = inner.dvariance ? inner.dvariance + j * at.rows : NULL;
        if (at.adjoint) emulator_carry_undoing(at, own->undo + j, own_slopes, mean, spread);
        for (size_t r = 0; r < at.rows; r++) mean[r] *= scale;
        for (size_t r = 0; spread && r < at.rows; r++) spread[r] *= scale * scale;
        if (!at.adjoint) emulator_carry_undoing(at, own->undo + j, own_slopes, mean, spread);
    }
    carry_if_adjoint(own->inner, inner);
    for (size_t i = 0; at.adjoint && i < columns; i++)
        couple(at, at.dx + (size_t)own->owners[i] * at.rows, slopes + i * at.rows, dx + i * at.rows);
}

static void run_piece(const piece *own, tile at)
{
    const size_t inputs = own->source->inputs, step = PADDED(float, inputs), size = own->source->values * at.rows;
    double mean[size], variance[size];
    ON_STACK(double, x, at.rows * step);
    zeroed(x, at.rows * step);
    for (size_t r = 0; r < at.rows; r++)
        for (size_t i = 0; i < inputs; i++) x[r * step + i] = at.x[r * input_step(at) + (size_t)own->inputs[i]];
    tile inner = at;
    inner.x = x, inner.mean = mean, inner.variance = at.variance ? variance : NULL;
    emulator_evaluate(own->source, inner);
    for (size_t j = 0; j < own->count; j++) copy_values(at, inner, (size_t)own->taken[j], (size_t)own->places[j]);
}

static void carry_piece(const piece *own, flow at)
{
    const size_t inputs = own->source->inputs;
    double dx[inputs * at.rows], room[2 * own->source->values * at.rows];
    flow inner = inner_flow(at, own->source->values, 0, room);
    inner.dx = zeroed(dx, inputs * at.rows);
    for (size_t i = 0; !at.adjoint && i < inputs; i++)
        couple_by(at, at.dx + (size_t)own->inputs[i] * at.rows, 1, dx + i * at.rows);
    carry_if_tangent(own->source, inner);
    for (size_t j = 0; j < own->count; j++) couple_values(at, inner, (size_t)own->taken[j], (size_t)own->places[j]);
    carry_if_adjoint(own->source, inner);
    for (size_t i = 0; at.adjoint && i < inputs; i++)
        couple_by(at, at.dx + (size_t)own->inputs[i] * at.rows, 1, dx + i * at.rows);
}

static void combined(const combined_part *own, tile at)
{
    for (const piece *one = own->pieces; one < own->pieces + own->count; one++) {
        run_piece(one, at);
        at.tape = tape_after(at, one->source);
    }
}

static void carry_combined(const combined_part *own, flow at)
{
    for (const piece *one = own->pieces; one < own->pieces + own->count; one++) {
        carry_piece(one, at);
        at.tape += one->source->tape * at.rows;
    }
}

/* A sum is linear in its terms, so making it is the same as its tangent. `mean` and `variance` are the sum's own. */
typedef struct {
    flow at;
    int of_changes;
    const double *weights;
    double factor, *mean, *variance;
} adding;

static void add_cells(void *context, some_cells some)
{
    const adding *own = context;
    double *mean = own->of_changes ? some.dmean : some.mean;
    double *variance = own->of_changes ? some.dvariance : some.variance;
    for (size_t j = 0, i = 0; j < some.count; j++, i += own->at.rows) {
        const double weight = own->weights[some.first + j];
        couple_by(own->at, mean + i, weight, own->mean);
        if (own->variance) couple_by(own->at, variance + i, own->factor * weight * weight, own->variance);
    }
}

/* `terms` has what is added: the values of the tile `inner`, or else their changes. */
static void add_total(const total *own, tile inner, flow terms, double *mean, double *variance)
{
    adding sum = {terms, terms.dmean != inner.mean, NULL, own->factor, mean, variance};
    for (size_t k = 0; k < own->terms; k++) {
        const size_t i = (size_t)own->columns[k] * terms.rows;
        couple_by(terms, terms.dmean + i, own->slopes[k], mean);
        if (variance) couple_by(terms, terms.dvariance + i, own->factor * own->slopes[own->terms + k], variance);
    }
    for (const cell_sum *one = own->cells; one < own->cells + own->fields; one++) {
        sum.weights = one->weights;
        emulator_expand(&one->field, inner, sum.of_changes ? &terms : NULL, variance != NULL, add_cells, &sum);
    }
}

/* Its tape has the inner part's moments, from which the linear pass makes any cells again. */
static void summed(const summed_part *own, tile at)
{
    const size_t values = own->inner->values, size = values * at.rows;
    double room[at.tape ? 1 : 2 * size];
    tile inner = at;
    inner.mean = at.tape ? tape_after(at, own->inner) : room;
    inner.variance = at.variance || own->transforms ? inner.mean + size : NULL;
    emulator_evaluate(own->inner, inner);
    for (size_t j = 0; j < values; j++) copy_values(at, inner, j, j < own->scalars ? j : j + own->count);
    const flow terms = {.rows = at.rows, .dmean = inner.mean, .dvariance = inner.variance};
    for (size_t k = 0, i = own->scalars * at.rows; k < own->count; k++, i += at.rows) {
        const total *one = own->totals + k;
        for (size_t r = 0; r < at.rows; r++) at.mean[i + r] = one->offset;
        for (size_t r = 0; at.variance && r < at.rows; r++) at.variance[i + r] = one->factor * one->residual;
        add_total(one, inner, terms, at.mean + i, at.variance ? at.variance + i : NULL);
    }
}

static void carry_summed(const summed_part *own, flow at)
{
    const size_t values = own->inner->values, size = values * at.rows;
    double room[2 * size], *kept = (double *)at.tape + own->inner->tape * at.rows;
    const flow inner = inner_flow(at, values, own->transforms, room);
    const tile recorded = {.model = at.model, .rows = at.rows, .mean = kept, .variance = kept + size};
    carry_if_tangent(own->inner, inner);
    for (size_t j = 0; j < values; j++) couple_values(at, inner, j, j < own->scalars ? j : j + own->count);
    for (size_t k = 0, i = own->scalars * at.rows; k < own->count; k++, i += at.rows)
        add_total(own->totals + k, recorded, inner, at.dmean + i, at.dvariance ? at.dvariance + i : NULL);
    carry_if_adjoint(own->inner, inner);
}

static void stepped(const stepped_part *own, tile at)
{
    double *slopes = tape_after(at, own->inner);
    emulator_evaluate(own->inner, at);
    for (size_t k = 0; k < own->count; k++) {
        double *mean = at.mean + (size_t)own->values[k] * at.rows;
        for (size_t r = 0; r < at.rows; r++) mean[r] += at.x[r * input_step(at) + (size_t)own->inputs[k]];
        emulator_undo(at.model, own->bounds + k, at.rows, mean, NULL, slopes ? slopes + k * at.rows : NULL);
    }
}

static void carry_stepped(const stepped_part *own, flow at)
{
    const double *slopes = at.tape + own->inner->tape * at.rows;
    carry_if_tangent(own->inner, at);
    for (size_t k = 0; k < own->count; k++) {
        double *mean = at.dmean + (size_t)own->values[k] * at.rows;
        if (at.adjoint) emulator_carry_undoing(at, own->bounds + k, slopes + k * at.rows, mean, NULL);
        couple_by(at, at.dx + (size_t)own->inputs[k] * at.rows, 1, mean);
        if (!at.adjoint) emulator_carry_undoing(at, own->bounds + k, slopes + k * at.rows, mean, NULL);
    }
    carry_if_adjoint(own->inner, at);
}

static void budgeted(const budgeted_part *own, tile at)
{
    emulator_evaluate(own->inner, at);
    at.tape = tape_after(at, own->inner);
    emulator_close_budgets(own, at);
}

static void carry_budgeted(const budgeted_part *own, flow at)
{
    flow closing = at;
    closing.tape += own->inner->tape * at.rows;
    carry_if_tangent(own->inner, at);
    emulator_carry_budgets(own, closing);
    carry_if_adjoint(own->inner, at);
}

void emulator_evaluate(const part *predictor, tile at)
{
    at.inputs = predictor->inputs, at.values = predictor->values;
    switch (predictor->kind) {
    case BLEND_PART: blend(&predictor->as.blend, at); break;
    case SCALED_PART: scaled(&predictor->as.scaled, at); break;
    case COMBINED_PART: combined(&predictor->as.combined, at); break;
    case SUMMED_PART: summed(&predictor->as.summed, at); break;
    case STEPPED_PART: stepped(&predictor->as.stepped, at); break;
    case BUDGETED_PART: budgeted(&predictor->as.budgeted, at); break;
    default: emulator_evaluate_model(predictor, at);
    }
}

void emulator_carry(const part *predictor, flow at)
{
    at.inputs = predictor->inputs, at.values = predictor->values;
    switch (predictor->kind) {
    case BLEND_PART: carry_blend(&predictor->as.blend, at); break;
    case SCALED_PART: carry_scaled(&predictor->as.scaled, at); break;
    case COMBINED_PART: carry_combined(&predictor->as.combined, at); break;
    case SUMMED_PART: carry_summed(&predictor->as.summed, at); break;
    case STEPPED_PART: carry_stepped(&predictor->as.stepped, at); break;
    case BUDGETED_PART: carry_budgeted(&predictor->as.budgeted, at); break;
    default: emulator_carry_model(predictor, at);
    }
}
