// A C++ host for any exported emulator. It describes the emulator, or predicts the rows of a table.
//
//   host emulator.weights [rows.csv]
#include <cstdio>

#include "common.hpp"

static void describe(const emulator *model) {
    std::printf("model %s\n", emulator_model_name(model));
    for (int i = 0; const emulator_input *input = emulator_input_at(model, i); i++)
        std::printf("input %s [%s], from %g to %g\n", input->name, input->units, input->lower, input->upper);
    for (int j = 0; const emulator_output *output = emulator_output_at(model, j); j++)
        std::printf("output %s [%s], in columns %d to %d\n", output->name, output->units, output->first_column,
                    output->first_column + output->columns - 1);
}

static void print(const emulator *model, const Prediction &found) {
    for (int j = 0; const emulator_output *output = emulator_output_at(model, j); j++)
        for (int k = 0; k < output->columns; k++) {
            const std::string cell = output->rank ? "[" + std::to_string(output->cells[k]) + "]" : "";
            std::printf("%s%s_mean,%s%s_sd,", output->name, cell.c_str(), output->name, cell.c_str());
        }
    std::printf("flags\n");
    const size_t columns = emulator_column_count(model);
    for (size_t r = 0; r < found.flags.size(); r++) {
        for (size_t i = r * columns; i < (r + 1) * columns; i++)
            std::printf("%.17g,%.17g,", found.mean[i], found.sd[i]);
        std::printf("%d\n", found.flags[r]);
    }
}

int main(int count, char **arguments) try {
    if (count < 2 || count > 3) throw std::runtime_error("Usage: host emulator.weights [rows.csv]");
    const Emulator model = load(arguments[1]);
    if (count == 2)
        describe(model.get());
    else
        print(model.get(), predict(model.get(), Table(arguments[2]).inputs_of(model.get())));
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
