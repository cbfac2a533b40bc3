/* Lagged and running-mean forcing, from a history that the host keeps. */
#include <fenv.h>

#include "emulators_internal.h"

static double get(const emulator_array *array, int in_float, size_t row, size_t column)
{
    return in_float ? *(const float *)address(array, row, column) : *(const double *)address(array, row, column);
}

static void put(const emulator_array *array, int in_float, size_t row, size_t column, double value)
{
    if (in_float)
        *(float *)address(array, row, column) = (float)value;
    else
        *(double *)address(array, row, column) = value;
}

/* A source's history has its value of one step ago first. */
static void fill_row(const emulator *model, int in_float, const emulator_array *forcing, const emulator_array *history,
                     int first, size_t r)
{
    const size_t forcings = model->inputs - model->states, *starts = model->history_starts;
    for (size_t i = 0; first && i < forcings; i++)
        for (size_t k = starts[i]; k < starts[i + 1]; k++) put(history, in_float, r, k, get(forcing, in_float, r, i));
    for (size_t i = 0; i < forcings; i++) {
        const emulator_lag own = model->lags[i];
        if (own.source < 0) continue;
        double sum = own.nearest ? 0 : get(forcing, in_float, r, (size_t)own.source);
        for (size_t back = own.nearest ? (size_t)own.nearest : 1; back <= (size_t)own.furthest; back++)
            sum += get(history, in_float, r, starts[own.source] + back - 1);
        put(forcing, in_float, r, i, sum / (1.0 + own.furthest - own.nearest));
    }
    for (size_t i = 0; i < forcings; i++)
        for (size_t k = starts[i + 1]; k-- > starts[i];) {
            const double newer = k > starts[i] ? get(history, in_float, r, k - 1) : get(forcing, in_float, r, i);
            put(history, in_float, r, k, newer);
        }
}

int emulator_fill_lags_arrays(const emulator *model, int real_size, const emulator_array *forcing,
                              const emulator_array *history, int first)
{
    if (!model) return EMULATOR_NOT_LOADED;
    if (!model->states) return EMULATOR_NO_STATE;
    if (!is_real_size(real_size) || !forcing || !history || forcing->rows < 0 ||
        !fits(forcing, forcing->rows, model->inputs - model->states) ||
        !fits(history, forcing->rows, (size_t)emulator_history_count(model)))
        return EMULATOR_WRONG_SHAPE;
    fenv_t environment;
    feholdexcept(&environment);
    for (size_t r = 0; r < (size_t)forcing->rows; r++)
        fill_row(model, real_size == sizeof(float), forcing, history, first, r);
    fesetenv(&environment);
    return EMULATOR_OK;
}

int emulator_fill_lags(const emulator *model, size_t rows, int forcings, double *forcing, int histories,
                       double *history, int first)
{
    return emulator_fill_lags_arrays(model, sizeof *forcing, ROWS_OF(forcing, forcings), ROWS_OF(history, histories),
                                     first);
}

int emulator_fill_lags_float(const emulator *model, size_t rows, int forcings, float *forcing, int histories,
                             float *history, int first)
{
    return emulator_fill_lags_arrays(model, sizeof *forcing, ROWS_OF(forcing, forcings), ROWS_OF(history, histories),
                                     first);
}
