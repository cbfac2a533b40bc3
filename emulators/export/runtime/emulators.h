/* Runs an exported emulator from C or C++: physical values in, physical means and standard deviations out.
 *
 * Nothing here prints, exits or keeps global state. Only loading allocates memory. Once an emulator is loaded, any
 * number of threads may query it, predict, step and differentiate with it at once. Positions count from 0.
 */
#ifndef EMULATORS_H
#define EMULATORS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A negative status is an error, after which no result has been written. A positive one is the sum of the flags that
 * any row has. */
enum {
    EMULATOR_OK = 0,
    EMULATOR_OUTSIDE_RANGE = 1, /* An input is outside the training range. The row is predicted all the same. */
    EMULATOR_NOT_FINITE = 2,    /* An input is not finite, off its log scale or no category, or a result overflows. */
    EMULATOR_CANNOT_READ = -1,
    EMULATOR_NOT_WEIGHTS = -2,
    EMULATOR_OTHER_VERSION = -3,
    EMULATOR_DAMAGED = -4,
    EMULATOR_NO_MEMORY = -5,
    EMULATOR_TOO_LARGE = -6,
    EMULATOR_NOT_LOADED = -7,
    EMULATOR_WRONG_SHAPE = -8,
    EMULATOR_FAST_MATH = -9,
    EMULATOR_NOT_DIFFERENTIABLE = -10, /* It has trees. */
    EMULATOR_NO_STATE = -11
};

typedef struct emulator emulator;

typedef struct {
    const char *name, *units; /* UTF-8 */
    double lower, upper;      /* A value outside these flags its row. */
} emulator_input;

/* A scalar has rank 0 and one column of the results. A field has a column for each cell that is not masked. */
typedef struct {
    const char *name, *units;
    double lower, upper; /* The mean never leaves these. They are infinite where there is no bound. */
    int32_t first_column, columns, rank;
    const int32_t *shape; /* (rank) */
    const int32_t *cells; /* (columns): each one's place in the grid, whose last dimension varies fastest */
} emulator_output;

/* A column of the forcing that is the mean of another, its source, from `nearest` steps ago to `furthest`. */
typedef struct {
    int32_t source, nearest, furthest;
} emulator_lag;

/* A matrix in any layout. The steps are in bytes. */
typedef struct {
    void *data;
    int64_t rows, columns, row_step, column_step;
} emulator_array;

/* After an error, *model is NULL. */
int emulator_load(const char *path, emulator **model);
/* From the file's contents, such as another rank has broadcast. They are not needed afterwards. */
int emulator_load_bytes(const void *bytes, size_t size, emulator **model);
void emulator_free(emulator *model);

/* A sentence for any status. */
const char *emulator_message(int status);

/* x is (rows, inputs), and mean and sd are (rows, columns), each row's values together. flags is (rows).
 * sd and flags may be NULL. Without sd, a GP is many times quicker. */
int emulator_predict(const emulator *model, size_t rows, int inputs, const double *x, int columns, double *mean,
                     double *sd, int *flags);
int emulator_predict_float(const emulator *model, size_t rows, int inputs, const float *x, int columns, float *mean,
                           float *sd, int *flags);
/* The same for any layout. real_size is sizeof(double) or sizeof(float). flags holds (rows, 1) of int. */
int emulator_predict_arrays(const emulator *model, int real_size, const emulator_array *x, const emulator_array *mean,
                            const emulator_array *sd, const emulator_array *flags);

/* Which inputs are at fault. input_flags is (rows, inputs), and has the flags that each value gives its row. */
int emulator_check_inputs(const emulator *model, size_t rows, int inputs, const double *x, int *input_flags);
int emulator_check_inputs_float(const emulator *model, size_t rows, int inputs, const float *x, int *input_flags);

/* Derivatives of the mean, row by row, where J is its Jacobian at x. dx is like x, and dmean is like the mean.
 * The Jacobian-vector product sets dmean = J dx, and the vector-Jacobian product sets dx = J' dmean.
 * mean and flags may be NULL. */
int emulator_jvp(const emulator *model, size_t rows, int inputs, const double *x, const double *dx, int columns,
                 double *dmean, double *mean, int *flags);
int emulator_jvp_float(const emulator *model, size_t rows, int inputs, const float *x, const float *dx, int columns,
                       float *dmean, float *mean, int *flags);
int emulator_vjp(const emulator *model, size_t rows, int inputs, const double *x, double *dx, int columns,
                 const double *dmean, double *mean, int *flags);
int emulator_vjp_float(const emulator *model, size_t rows, int inputs, const float *x, float *dx, int columns,
                       const float *dmean, float *mean, int *flags);

/* Advances state (rows, states) in place, under forcing (rows, forcings), which is every other input in its order.
 * mean and sd (rows, columns) have all the step's outputs. They, flags and input_flags (rows, inputs) may be NULL. */
int emulator_step(const emulator *model, size_t rows, int states, double *state, int forcings, const double *forcing,
                  int columns, double *mean, double *sd, int *flags, int *input_flags);
int emulator_step_float(const emulator *model, size_t rows, int states, float *state, int forcings,
                        const float *forcing, int columns, float *mean, float *sd, int *flags, int *input_flags);
/* The tangent linear step advances both state and dstate. dforcing, dmean, mean and flags may be NULL. */
int emulator_step_tangent(const emulator *model, size_t rows, int states, double *state, double *dstate, int forcings,
                          const double *forcing, const double *dforcing, int columns, double *dmean, double *mean,
                          int *flags);
int emulator_step_tangent_float(const emulator *model, size_t rows, int states, float *state, float *dstate,
                                int forcings, const float *forcing, const float *dforcing, int columns, float *dmean,
                                float *mean, int *flags);
/* The adjoint step takes the state from before the step. dstate comes as a gradient in the state after it, and dmean
 * as one in its outputs. Then dstate is the gradient in the state before it, and dforcing is set to that in the
 * forcing. dforcing, dmean, mean and flags may be NULL. */
int emulator_step_adjoint(const emulator *model, size_t rows, int states, const double *state, double *dstate,
                          int forcings, const double *forcing, double *dforcing, int columns, const double *dmean,
                          double *mean, int *flags);
int emulator_step_adjoint_float(const emulator *model, size_t rows, int states, const float *state, float *dstate,
                                int forcings, const float *forcing, float *dforcing, int columns, const float *dmean,
                                float *mean, int *flags);

/* Any of those calls, for any layout. Arrays that it does not take are NULL. With a state it is a step, and x and dx
 * are the forcing and dforcing. */
enum { EMULATOR_PLAIN, EMULATOR_TANGENT, EMULATOR_ADJOINT };
typedef struct {
    const emulator_array *x, *dx, *state, *dstate, *mean, *dmean, *sd, *flags, *input_flags;
} emulator_arrays;
int emulator_call(const emulator *model, int pass, int real_size, const emulator_arrays *arrays);

/* Call this once before each step. It sets the lagged columns of the forcing from the others and from history (rows,
 * histories), which it brings up to date. If `first` is not 0, all earlier steps are taken to have had this forcing. */
int emulator_fill_lags(const emulator *model, size_t rows, int forcings, double *forcing, int histories,
                       double *history, int first);
int emulator_fill_lags_float(const emulator *model, size_t rows, int forcings, float *forcing, int histories,
                             float *history, int first);
int emulator_fill_lags_arrays(const emulator *model, int real_size, const emulator_array *forcing,
                              const emulator_array *history, int first);

/* For a NULL model, counts are 0. Where there is no such input or output, the result is NULL or -1. */
const char *emulator_model_name(const emulator *model);
/* That of the manifest. Keep it in a restart file, to know that a run goes on with the same emulator. */
const char *emulator_fingerprint(const emulator *model);
int emulator_is_differentiable(const emulator *model);
int emulator_input_count(const emulator *model);
int emulator_output_count(const emulator *model);
int emulator_column_count(const emulator *model);
const emulator_input *emulator_input_at(const emulator *model, int position);
const emulator_output *emulator_output_at(const emulator *model, int position);
int emulator_find_input(const emulator *model, const char *name);
int emulator_find_output(const emulator *model, const char *name);
/* The value to give the input at this position for one of its categories, or -1 if it has none of that name. */
int emulator_category_code(const emulator *model, int position, const char *category);
/* A column of the state is one of the outputs, and a column of the forcing is one of the inputs. */
int emulator_state_count(const emulator *model);
int emulator_forcing_count(const emulator *model);
int emulator_state_output(const emulator *model, int position);
int emulator_forcing_input(const emulator *model, int position);
int emulator_find_state(const emulator *model, const char *name);
int emulator_find_forcing(const emulator *model, const char *name);
/* NULL for a column of the forcing that is not lagged, and so is the host's to give. */
const emulator_lag *emulator_lag_at(const emulator *model, int position);
int emulator_history_count(const emulator *model);
/* The length of a step, or 0 with no state. */
int emulator_step_years(const emulator *model);

/* Loading picks the widest vectors that this CPU has. This picks again, with at most `bits`, and returns the width:
 * 128, 256 or 512. Call it before other threads use the model. */
int emulator_limit_vectors(emulator *model, int bits);

#ifdef __cplusplus
}
#endif

#endif
