// A C++ host for any exported emulator. It describes the emulator, or predicts the rows of a table.
//
//   host emulator.weights [rows.csv]
#include <algorithm>
#include <cstdio>
#include <fstream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "emulators.h"

using Emulator = std::unique_ptr<emulator, decltype(&emulator_free)>;

static Emulator load(const std::string &path) {
    emulator *model = nullptr;
    if (int status = emulator_load(path.c_str(), &model))
        throw std::runtime_error(path + ": " + emulator_message(status));
    return {model, emulator_free};
}

struct Prediction {
    std::vector<double> mean, sd;  // (rows, columns)
    std::vector<int> flags;
};

// x is (rows, inputs).
static Prediction predict(const emulator *model, const std::vector<double> &x) {
    const int inputs = emulator_input_count(model), columns = emulator_column_count(model);
    const size_t rows = x.size() / inputs;
    Prediction p{std::vector<double>(rows * columns), std::vector<double>(rows * columns), std::vector<int>(rows)};
    int status = emulator_predict(model, rows, inputs, x.data(), columns, p.mean.data(), p.sd.data(), p.flags.data());
    if (status < 0) throw std::runtime_error(emulator_message(status));
    return p;
}

// A header of names, and then only numbers, with commas between them.
struct Table {
    std::vector<std::string> names;
    std::vector<std::vector<double>> rows;

    explicit Table(const std::string &path) {
        std::ifstream file(path);
        std::string line, cell;
        if (!std::getline(file, line)) throw std::runtime_error("Cannot read " + path + ".");
        for (std::istringstream cells(line.substr(0, line.find('\r'))); std::getline(cells, cell, ',');)
            names.push_back(cell);
        while (std::getline(file >> std::ws, line)) {
            auto &row = rows.emplace_back();
            for (std::istringstream cells(line); std::getline(cells, cell, ',');) {
                size_t used = 0;
                try {
                    row.push_back(std::stod(cell, &used));
                } catch (const std::logic_error &) {
                }
                if (!used || cell.find_first_not_of(" \r", used) != std::string::npos)
                    throw std::runtime_error(path + " has '" + cell + "', which is not a number.");
            }
            if (row.size() != names.size()) throw std::runtime_error(path + " has rows of different lengths.");
        }
    }

    size_t column(const std::string &name) const {
        auto found = std::find(names.begin(), names.end(), name);
        if (found == names.end()) throw std::runtime_error("The table has no column " + name + ".");
        return found - names.begin();
    }

    // (rows, inputs), matched to the emulator's inputs by name.
    std::vector<double> inputs_of(const emulator *model) const {
        const int inputs = emulator_input_count(model);
        std::vector<double> x(rows.size() * inputs);
        for (int i = 0; i < inputs; i++) {
            const size_t from = column(emulator_input_at(model, i)->name);
            for (size_t r = 0; r < rows.size(); r++) x[r * inputs + i] = rows[r][from];
        }
        return x;
    }
};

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
