/* What a host can ask about an emulator, and what each status means. */
#include <string.h>

#include "emulators_internal.h"

const char *emulator_message(int status)
{
    switch (status) {
    case EMULATOR_OK: return "All is well.";
    case EMULATOR_OUTSIDE_RANGE: return "An input is outside the training range, so the emulator extrapolates.";
    case EMULATOR_NOT_FINITE:
        return "An input is NaN, infinite, off its log scale or no category's code, or a result overflows.";
    case EMULATOR_OUTSIDE_RANGE | EMULATOR_NOT_FINITE:
        return "An input is outside the training range, and a result is not finite.";
    case EMULATOR_CANNOT_READ: return "The weights file is missing or cannot be read.";
    case EMULATOR_NOT_WEIGHTS: return "This is not a weights file. `emulators export format=native` writes one.";
    case EMULATOR_OTHER_VERSION: return "The weights are in another format. Build the runtime that came with them.";
    case EMULATOR_DAMAGED: return "The weights file is damaged or incomplete. Copy or export it again.";
    case EMULATOR_NO_MEMORY: return "There is not enough memory for the weights.";
    case EMULATOR_TOO_LARGE:
        return "One row of this emulator needs more stack than EMULATOR_MOST_STACK. Emulate its outputs as a field.";
    case EMULATOR_NOT_LOADED: return "No emulator is loaded.";
    case EMULATOR_WRONG_SHAPE: return "An array is missing, or its rows or columns do not match the emulator's.";
    case EMULATOR_FAST_MATH:
        return "The runtime was compiled with fast maths, which breaks it. Use -fno-fast-math, or -fp-model precise.";
    case EMULATOR_NOT_DIFFERENTIABLE:
        return "This emulator has trees, which have no derivatives. Fit a GP, a net, MARS or a linear model.";
    case EMULATOR_NO_STATE: return "This emulator has no state to step. Fit it with `state`, or call predict.";
    default: return "This is not a status of the emulators runtime.";
    }
}

const char *emulator_model_name(const emulator *model) { return model ? model->name : ""; }

const char *emulator_fingerprint(const emulator *model) { return model ? model->fingerprint : ""; }

int emulator_is_differentiable(const emulator *model) { return model && !model->has_trees; }

int emulator_input_count(const emulator *model) { return model ? (int)model->inputs : 0; }

int emulator_output_count(const emulator *model) { return model ? (int)model->outputs : 0; }

int emulator_column_count(const emulator *model) { return model ? (int)model->columns : 0; }

const emulator_input *emulator_input_at(const emulator *model, int position)
{
    return position >= 0 && position < emulator_input_count(model) ? model->input + position : NULL;
}

const emulator_output *emulator_output_at(const emulator *model, int position)
{
    return position >= 0 && position < emulator_output_count(model) ? model->output + position : NULL;
}

int emulator_find_input(const emulator *model, const char *name)
{
    for (int i = 0; name && i < emulator_input_count(model); i++)
        if (!strcmp(model->input[i].name, name)) return i;
    return -1;
}

int emulator_category_code(const emulator *model, int position, const char *category)
{
    if (!category || !emulator_input_at(model, position)) return -1;
    for (size_t k = 0; k < model->categories[position].count; k++)
        if (!strcmp(model->categories[position].names[k], category)) return (int)k;
    return -1;
}

int emulator_find_output(const emulator *model, const char *name)
{
    for (int i = 0; name && i < emulator_output_count(model); i++)
        if (!strcmp(model->output[i].name, name)) return i;
    return -1;
}

int emulator_state_count(const emulator *model) { return model ? (int)model->states : 0; }

int emulator_forcing_count(const emulator *model) { return emulator_input_count(model) - emulator_state_count(model); }

int emulator_state_output(const emulator *model, int position)
{
    return position >= 0 && position < emulator_state_count(model) ? model->state_outputs[position] : -1;
}

int emulator_forcing_input(const emulator *model, int position)
{
    if (position < 0 || position >= emulator_forcing_count(model)) return -1;
    return model->step_inputs[model->states + (size_t)position];
}

int emulator_find_state(const emulator *model, const char *name)
{
    const int output = emulator_find_output(model, name);
    for (int i = 0; i < emulator_state_count(model); i++)
        if (emulator_state_output(model, i) == output) return i;
    return -1;
}

int emulator_find_forcing(const emulator *model, const char *name)
{
    const int input = emulator_find_input(model, name);
    for (int i = 0; i < emulator_forcing_count(model); i++)
        if (emulator_forcing_input(model, i) == input) return i;
    return -1;
}

const emulator_lag *emulator_lag_at(const emulator *model, int position)
{
    const int is_forcing = emulator_state_count(model) && emulator_forcing_input(model, position) >= 0;
    return is_forcing && model->lags[position].source >= 0 ? model->lags + position : NULL;
}

int emulator_history_count(const emulator *model)
{
    return emulator_state_count(model) ? (int)model->history_starts[emulator_forcing_count(model)] : 0;
}

int emulator_step_years(const emulator *model) { return model ? (int)model->step_years : 0; }
