/* The projection onto budgets, as in models/budgets.py, and its linear pass. Every array here is (values, rows). */
#include <string.h>

#include "emulators_internal.h"

/* One output of an affine form, whose first row is its offsets. Most weights are 0. */
static void apply(const affine *form, size_t output, size_t rows, const double *values, double *restrict result)
{
    for (size_t r = 0; r < rows; r++) result[r] = form->weights[output];
    for (size_t k = 0; k < form->inputs; k++) {
        const double weight = form->weights[(k + 1) * form->outputs + output];
        if (weight != 0)
            for (size_t r = 0; r < rows; r++) result[r] += weight * values[k * rows + r];
    }
}

/* Between the values and the result in a linear pass. */
static void carry_form(const affine *form, flow at, double *values, double *result)
{
    for (size_t k = 0; k < form->inputs; k++)
        for (size_t j = 0; j < form->outputs; j++) {
            const double weight = form->weights[(k + 1) * form->outputs + j];
            if (weight != 0) couple_by(at, values + k * at.rows, weight, result + j * at.rows);
        }
}

/* Unless it is NULL, `slopes` gets those of the move in each of the values. */
static void keep_to_limits(const clip *own, size_t count, size_t rows, double *values, double *slopes)
{
    const affine *limits = &own->limits;
    double limit[TILE_ROWS], kept[TILE_ROWS], *old = values + own->place * rows;
    memcpy(kept, old, rows * sizeof *kept);
    zeroed(slopes, limits->inputs * rows);
    /* The lower limits come last, and so hold where the two cross. */
    for (size_t i = limits->outputs; i--;) {
        const double sign = i < own->lows ? 1 : -1;
        apply(limits, i, rows, values, limit);
        for (size_t k = 0; slopes && k < limits->inputs; k++) {
            const double slope = limits->weights[(k + 1) * limits->outputs + i] - (k == own->place);
            double *column = slopes + k * rows;
            for (size_t r = 0; r < rows; r++) column[r] = sign * limit[r] > sign * kept[r] ? slope : column[r];
        }
        for (size_t r = 0; r < rows; r++) kept[r] = sign * limit[r] > sign * kept[r] ? limit[r] : kept[r];
    }
    for (size_t k = own->place + 1; k < count; k++)
        for (size_t r = 0; r < rows; r++) values[k * rows + r] += (kept[r] - old[r]) * own->direction[k];
    memcpy(old, kept, rows * sizeof *kept);
}

static void carry_clip(const clip *own, size_t count, flow at, const double *slopes, double *values)
{
    double move[TILE_ROWS];
    zeroed(move, at.rows);
    for (size_t k = 0; !at.adjoint && k < own->limits.inputs; k++)
        couple(at, values + k * at.rows, slopes + k * at.rows, move);
    for (size_t k = own->place; k < count; k++) couple_by(at, move, own->direction[k], values + k * at.rows);
    for (size_t k = 0; at.adjoint && k < own->limits.inputs; k++)
        couple(at, values + k * at.rows, slopes + k * at.rows, move);
}

/* The budgets' own values, out of all of them and back. */
static void take_out(const budgeted_part *own, size_t rows, const double *all, double *values)
{
    for (size_t k = 0; k < own->count; k++)
        memcpy(values + k * rows, all + (size_t)own->value[k] * rows, rows * sizeof *all);
}

static void put_back(const budgeted_part *own, size_t rows, const double *values, double *all)
{
    for (size_t k = 0; k < own->count; k++)
        memcpy(all + (size_t)own->value[k] * rows, values + k * rows, rows * sizeof *all);
}

/* The tape has each clip's slopes, and then those of the bounds. */
void emulator_close_budgets(const budgeted_part *own, tile at)
{
    const size_t rows = at.rows, size = (own->count + own->inputs) * rows;
    double before[size], values[size];
    take_out(own, rows, at.mean, before);
    for (size_t k = 0, i = own->count * rows; k < own->inputs; k++)
        for (size_t r = 0; r < rows; r++, i++) before[i] = values[i] = at.x[r * input_step(at) + (size_t)own->input[k]];
    for (size_t k = 0; k < own->count; k++) apply(&own->first, k, rows, before, values + k * rows);
    for (size_t i = 0; i < own->clips; i++)
        keep_to_limits(own->clip + i, own->count, rows, values, at.tape ? at.tape + i * size : NULL);
    for (size_t k = 0; k < own->count; k++) {
        double *mean = at.mean + (size_t)own->value[k] * rows;
        apply(&own->last, k, rows, values, mean);
        double *slopes = at.tape ? at.tape + own->clips * size + k * rows : NULL;
        emulator_undo(at.model, own->bounds + k, rows, mean, NULL, slopes);
    }
    if (!at.variance) return;
    take_out(own, rows, at.variance, before);
    for (size_t k = 0; k < own->count; k++)
        apply(&own->mixing, k, rows, before, at.variance + (size_t)own->value[k] * rows);
}

static void carry_bounds(const budgeted_part *own, flow at, double *after)
{
    const double *slopes = at.tape + own->clips * (own->count + own->inputs) * at.rows;
    for (size_t k = 0, i = 0; k < own->count; k++, i += at.rows)
        emulator_carry_undoing(at, own->bounds + k, slopes + i, after + i, NULL);
}

/* The inputs join both the values before the first form and those after it. */
static void carry_first(const budgeted_part *own, flow at, double *before, double *values)
{
    if (at.adjoint) carry_form(&own->first, at, before, values);
    for (size_t k = 0, i = own->count * at.rows; k < own->inputs; k++, i += at.rows) {
        couple_by(at, at.dx + (size_t)own->input[k] * at.rows, 1, before + i);
        couple_by(at, at.dx + (size_t)own->input[k] * at.rows, 1, values + i);
    }
    if (!at.adjoint) carry_form(&own->first, at, before, values);
}

void emulator_carry_budgets(const budgeted_part *own, flow at)
{
    const size_t size = (own->count + own->inputs) * at.rows;
    double before[size], values[size], after[size];
    double *from = at.adjoint ? after : before, *to = at.adjoint ? before : after;
    zeroed(before, size), zeroed(values, size), zeroed(after, size);
    take_out(own, at.rows, at.dmean, from);
    if (at.adjoint) {
        carry_bounds(own, at, after);
        carry_form(&own->last, at, values, after);
        for (size_t i = own->clips; i--;) carry_clip(own->clip + i, own->count, at, at.tape + i * size, values);
        carry_first(own, at, before, values);
    } else {
        carry_first(own, at, before, values);
        for (size_t i = 0; i < own->clips; i++) carry_clip(own->clip + i, own->count, at, at.tape + i * size, values);
        carry_form(&own->last, at, values, after);
        carry_bounds(own, at, after);
    }
    put_back(own, at.rows, to, at.dmean);
    if (!at.dvariance) return;
    take_out(own, at.rows, at.dvariance, from);
    zeroed(to, size);
    carry_form(&own->mixing, at, before, after);
    put_back(own, at.rows, to, at.dvariance);
}
