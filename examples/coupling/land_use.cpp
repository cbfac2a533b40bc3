// The coupling that Natel et al. propose for LPJ-GUESS and a land-use model. Every five years, each stand's owner asks
// for a century of carbon stocks and fluxes under each choice of clear-cut year, and takes the most valuable.
//
//   land_use emulator.weights drivers.csv outlooks.csv
#include <array>
#include <cmath>
#include <cstdio>

#include "common.hpp"

constexpr int INTERVAL = 5, HORIZON = 100, NEVER = 0;
// Made-up economics: a kilogram of carbon is worth this much as timber, and as carbon kept out of the air.
constexpr double TIMBER_PRICE = 1.0, CARBON_PRICE = 0.3, DISCOUNT_RATE = 0.02;
constexpr std::array OUTPUTS{"VegC", "SoilC", "LitterC", "GPP", "NPP", "Rh"};
constexpr std::array STOCKS_BEFORE{"vegc_init", "soilc_init", "litterc_init"};

using Carbon = std::array<double, OUTPUTS.size()>;

// What the emulator must be told of a stand's past: the year in which it was cut, and its stocks the year before.
struct Stand {
    int cut;
    std::array<double, STOCKS_BEFORE.size()> stocks;
};

struct Year {
    Carbon carbon;
    bool flagged;
};

static Stand cleared(int year, const Carbon &before) { return {year, {before[0], before[1], before[2]}}; }

static double total_stock(const Carbon &carbon) { return carbon[0] + carbon[1] + carbon[2]; }

class Forests {
  public:
    int first_year, last_year, cells;

    Forests(const std::string &weights, const Table &table)
        : model(load(weights)), drivers(table.inputs_of(model.get())), inputs(emulator_input_count(model.get())) {
        const size_t year = table.column("year");
        first_year = int(table.rows.at(0)[year]);
        last_year = int(table.rows.back()[year]);
        const int years = last_year - first_year + 1, rows = int(table.rows.size());
        for (int r = 0; r < rows; r++)
            if (years < 10 || table.rows[r][year] != first_year + r % years)
                throw std::runtime_error("The drivers must come cell by cell, each with the same ten or more years.");
        cells = rows / years;
        age = found(emulator_find_input, "time_since_disturbance");
        for (size_t k = 0; k < STOCKS_BEFORE.size(); k++) stocks[k] = found(emulator_find_input, STOCKS_BEFORE[k]);
        for (size_t k = 0; k < OUTPUTS.size(); k++)
            columns[k] = emulator_output_at(model.get(), found(emulator_find_output, OUTPUTS[k]))->first_column;
    }

    Stand at_start(int cell) const {
        const double *row = drivers_of(cell, first_year);
        return {first_year - int(row[age]), {row[stocks[0]], row[stocks[1]], row[stocks[2]]}};
    }

    // The years from `first` to `last` of a stand that is left to grow, in one call of the emulator.
    std::vector<Year> grow(int cell, const Stand &stand, int first, int last) const {
        std::vector<double> x;
        for (int year = first; year <= last; year++) {
            double *row = &*x.insert(x.end(), drivers_of(cell, year), drivers_of(cell, year) + inputs);
            row[age] = year - stand.cut;
            for (size_t k = 0; k < stocks.size(); k++) row[stocks[k]] = stand.stocks[k];
        }
        const Prediction predicted = predict(model.get(), x);
        std::vector<Year> years(predicted.flags.size());
        for (size_t r = 0; r < years.size(); r++) {
            for (size_t k = 0; k < columns.size(); k++)
                years[r].carbon[k] = predicted.mean[r * emulator_column_count(model.get()) + columns[k]];
            years[r].flagged = predicted.flags[r] != EMULATOR_OK;
        }
        return years;
    }

  private:
    Emulator model;
    std::vector<double> drivers;
    int inputs, age;
    std::array<int, STOCKS_BEFORE.size()> stocks;
    std::array<int, OUTPUTS.size()> columns;

    int found(int (*find)(const emulator *, const char *), const char *name) const {
        const int position = find(model.get(), name);
        if (position < 0) throw std::runtime_error(std::string("The emulator has no ") + name + ".");
        return position;
    }

    // After the scenario's end, its last ten years repeat.
    const double *drivers_of(int cell, int year) const {
        while (year > last_year) year -= 10;
        return &drivers.at(size_t(cell * (last_year - first_year + 1) + year - first_year) * inputs);
    }
};

// One choice of clear-cut year, and the century that follows from it.
struct Outlook {
    int cut;
    double value = 0, timber = 0;
    Carbon mean{};
    int flagged_years = 0;
};

// `years` is the stand left alone, from last year to the horizon.
static Outlook look_ahead(const Forests &forests, int cell, int now, std::vector<Year> years, int cut) {
    Outlook outlook{cut};
    if (cut != NEVER) {
        const Carbon before = years[cut - now].carbon;
        const auto regrowth = forests.grow(cell, cleared(cut, before), cut + 1, now + HORIZON);
        std::copy(regrowth.begin(), regrowth.end(), years.begin() + (cut - now) + 2);
        outlook.timber = before[0];
        outlook.value = TIMBER_PRICE * outlook.timber * std::exp(-DISCOUNT_RATE * (cut - now));
    }
    for (int ahead = 1; ahead <= HORIZON; ahead++) {
        const Year &year = years[ahead + 1];
        const double stored = total_stock(year.carbon) - total_stock(years[ahead].carbon);
        outlook.value += CARBON_PRICE * stored * std::exp(-DISCOUNT_RATE * ahead);
        for (size_t k = 0; k < OUTPUTS.size(); k++) outlook.mean[k] += year.carbon[k] / HORIZON;
        outlook.flagged_years += year.flagged;
    }
    return outlook;
}

int main(int count, char **arguments) try {
    if (count != 4) throw std::runtime_error("Usage: land_use emulator.weights drivers.csv outlooks.csv");
    const Forests forests(arguments[1], Table(arguments[2]));
    std::vector<Stand> stands;
    for (int cell = 0; cell < forests.cells; cell++) stands.push_back(forests.at_start(cell));
    std::ofstream log;
    log.exceptions(std::ios::failbit | std::ios::badbit);
    log.open(arguments[3]);
    log.precision(12);
    log << "year,cell,last_cut,cut,value,timber,flagged_years";
    for (const char *name : OUTPUTS) log << ',' << name;

    std::printf("year,stands_cut,mean_age,mean_VegC\n");
    for (int now = forests.first_year + INTERVAL; now <= forests.last_year; now += INTERVAL) {
        int stands_cut = 0;
        double ages = 0, vegetation = 0;
        for (int cell = 0; cell < forests.cells; cell++) {
            const auto standing = forests.grow(cell, stands[cell], now - 1, now + HORIZON);
            std::vector<Outlook> outlooks{look_ahead(forests, cell, now, standing, NEVER)};
            for (int cut = now; cut < now + HORIZON; cut += INTERVAL)
                outlooks.push_back(look_ahead(forests, cell, now, standing, cut));
            const Outlook *best = &outlooks[0];
            for (const Outlook &one : outlooks) {
                if (one.value > best->value) best = &one;
                log << '\n' << now << ',' << cell << ',' << stands[cell].cut << ',' << one.cut << ',' << one.value;
                log << ',' << one.timber << ',' << one.flagged_years;
                for (double mean : one.mean) log << ',' << mean;
            }
            ages += now - stands[cell].cut;
            vegetation += standing[1].carbon[0];
            // In the paper's plan the full model now runs the next five years, and its stocks would be used here.
            if (best->cut == now) {
                stands[cell] = cleared(now, standing[0].carbon);
                stands_cut++;
            }
        }
        std::printf("%d,%d,%.1f,%.3f\n", now, stands_cut, ages / forests.cells, vegetation / forests.cells);
    }
    log << std::endl;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
