// What the two C++ examples share: an emulator that frees itself, and a reader of plain tables of numbers.
#pragma once

#include <algorithm>
#include <fstream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "emulators.h"

using Emulator = std::unique_ptr<emulator, decltype(&emulator_free)>;

inline Emulator load(const std::string &path) {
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
inline Prediction predict(const emulator *model, const std::vector<double> &x) {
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
