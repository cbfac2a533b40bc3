/* The projection onto budgets, as in models/budgets.py. Every array here is (values, rows). */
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

static void keep_to_limits(const clip *own, size_t count, size_t rows, double *values)
{
    double limit[TILE_ROWS], kept[TILE_ROWS], *old = values + own->place * rows;
    memcpy(kept, old, rows * sizeof *kept);
    /* The lower limits come last, and so hold where the two cross. */
    for (size_t i = own->limits.outputs; i--;) {
        const double sign = i < own->lows ? 1 : -1;
        apply(&own->limits, i, rows, values, limit);
        for (size_t r = 0; r < rows; r++) kept[r] = sign * limit[r] > sign * kept[r] ? limit[r] : kept[r];
    }
    for (size_t k = own->place + 1; k < count; k++)
        for (size_t r = 0; r < rows; r++) values[k * rows + r] += (kept[r] - old[r]) * own->direction[k];
    memcpy(old, kept, rows * sizeof *kept);
}

static void clamp(size_t rows, double *values, double lower, double upper)
{
    for (size_t r = 0; r < rows; r++) values[r] = values[r] < lower ? lower : values[r] > upper ? upper : values[r];
}

void emulator_close_budgets(tile at, const double *given)
{
    const budgets *own = &at.model->budgets;
    const size_t rows = at.rows, size = (own->count + own->inputs) * rows;
    double before[size], values[size];
    for (size_t k = 0; k < own->count; k++) {
        memcpy(before + k * rows, at.mean + (size_t)own->value[k] * rows, rows * sizeof *before);
        clamp(rows, before + k * rows, own->lower[k], own->upper[k]);
    }
    for (size_t i = own->count * rows; i < size; i++) before[i] = values[i] = given[i - own->count * rows];
    for (size_t k = 0; k < own->count; k++) apply(&own->first, k, rows, before, values + k * rows);
    for (size_t i = 0; i < own->clips; i++) keep_to_limits(own->clip + i, own->count, rows, values);
    for (size_t k = 0; k < own->count; k++) {
        apply(&own->last, k, rows, values, at.mean + (size_t)own->value[k] * rows);
        clamp(rows, at.mean + (size_t)own->value[k] * rows, own->lower[k], own->upper[k]);
    }
    if (!at.variance) return;
    for (size_t k = 0; k < own->count; k++)
        memcpy(before + k * rows, at.variance + (size_t)own->value[k] * rows, rows * sizeof *before);
    for (size_t k = 0; k < own->count; k++)
        apply(&own->mixing, k, rows, before, at.variance + (size_t)own->value[k] * rows);
}
