/* The runtime as R's `.C` calls it, for emulators.R: every argument is a pointer, and so none needs R's headers.
 * A handle is a raw vector of 8 bytes that holds the emulator's address. */
#include "emulators_internal.h"

static emulator *model_of(const unsigned char *handle)
{
    emulator *model;
    memcpy(&model, handle, sizeof model);
    return model;
}

void emulator_r_load(const unsigned char *bytes, const double *size, unsigned char *handle, int *status)
{
    emulator *model;
    *status = emulator_load_bytes(bytes, (size_t)*size, &model);
    memcpy(handle, &model, sizeof model);
}

void emulator_r_free(const unsigned char *handle) { emulator_free(model_of(handle)); }

void emulator_r_message(const int *status, const char **text) { *text = emulator_message(*status); }

void emulator_r_describe(const unsigned char *handle, const char **texts, int *numbers)
{
    const emulator *model = model_of(handle);
    const int own[] = {emulator_input_count(model), emulator_output_count(model), emulator_history_count(model),
                       emulator_step_years(model), emulator_is_differentiable(model)};
    texts[0] = emulator_model_name(model), texts[1] = emulator_fingerprint(model);
    memcpy(numbers, own, sizeof own);
}

/* The numbers are its count of categories, its column of the forcing from 1 or else 0, and whether it is lagged. */
void emulator_r_input(const unsigned char *handle, const int *position, const char **texts, double *range, int *numbers)
{
    const emulator *model = model_of(handle);
    const emulator_input *input = emulator_input_at(model, *position);
    const int forcing = emulator_find_forcing(model, input->name);
    texts[0] = input->name, texts[1] = input->units;
    range[0] = input->lower, range[1] = input->upper;
    numbers[0] = (int)model->categories[*position].count, numbers[1] = forcing + 1;
    numbers[2] = emulator_lag_at(model, forcing) != NULL;
}

void emulator_r_categories(const unsigned char *handle, const int *position, const char **texts)
{
    const category_list own = model_of(handle)->categories[*position];
    for (size_t k = 0; k < own.count; k++) texts[k] = own.names[k];
}

/* The numbers are its columns, its rank, and its column of the state from 1, or 0. */
void emulator_r_output(const unsigned char *handle, const int *position, const char **texts, double *range,
                       int *numbers)
{
    const emulator_output *output = emulator_output_at(model_of(handle), *position);
    texts[0] = output->name, texts[1] = output->units;
    range[0] = output->lower, range[1] = output->upper;
    numbers[0] = output->columns, numbers[1] = output->rank;
    numbers[2] = emulator_find_state(model_of(handle), output->name) + 1;
}

/* Both are in R's order, which is Fortran's. */
void emulator_r_field(const unsigned char *handle, const int *position, int *shape, int *cells)
{
    const emulator_output *output = emulator_output_at(model_of(handle), *position);
    for (int k = 0; k < output->rank; k++) shape[k] = output->shape[output->rank - 1 - k];
    for (int k = 0; k < output->columns; k++) cells[k] = output->cells[k] + 1;
}

/* R's matrices lie column by column. One that is left out has a width of -1. */
#define MATRIX(data, width) \
    ((width) < 0 ? NULL : &(emulator_array){data, *rows, width, sizeof *(data), *rows * (int64_t)sizeof *(data)})

void emulator_r_call(const unsigned char *handle, const int *pass, const int *rows, const int *widths, double *x,
                     double *dx, double *state, double *dstate, double *mean, double *dmean, double *sd, int *flags,
                     int *input_flags, int *status)
{
    const emulator_arrays arrays = {
        .x = MATRIX(x, widths[0]), .dx = MATRIX(dx, widths[1]), .state = MATRIX(state, widths[2]),
        .dstate = MATRIX(dstate, widths[3]), .mean = MATRIX(mean, widths[4]), .dmean = MATRIX(dmean, widths[5]),
        .sd = MATRIX(sd, widths[6]), .flags = MATRIX(flags, widths[7]), .input_flags = MATRIX(input_flags, widths[8])};
    *status = emulator_call(model_of(handle), *pass, sizeof *x, &arrays);
}

void emulator_r_fill_lags(const unsigned char *handle, const int *rows, const int *widths, double *forcing,
                          double *history, const int *first, int *status)
{
    *status = emulator_fill_lags_arrays(model_of(handle), sizeof *forcing, MATRIX(forcing, widths[0]),
                                        MATRIX(history, widths[1]), *first);
}
