import emulators.Emulator;
import java.io.IOException;
import java.io.PrintWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;

/**
 * The coupling that Natel et al. propose for LPJ-GUESS and a land-use model. Every five years, each stand's owner asks
 * for a century of carbon stocks under each choice of clear-cut year, and takes the most valuable.
 *
 * <pre>java LandUse emulator.weights drivers.csv outlooks.csv</pre>
 */
public final class LandUse {
    static final int INTERVAL = 5, HORIZON = 100, CHOICES = HORIZON / INTERVAL + 1, NEVER = 0;
    /** The share of the felled carbon that stays behind as litter, as in the simulator. */
    static final double SLASH = 0.4;
    /** Made-up economics: a kilogram of carbon is worth this much as timber, and as carbon kept out of the air. */
    static final double TIMBER_PRICE = 1.0, CARBON_PRICE = 0.3, DISCOUNT_RATE = 0.02;

    /** One choice of clear-cut year, and the century that follows from it. */
    static final class Outlook {
        int cut, flaggedYears;
        double value, timber, meanVegetation;
    }

    final Emulator forest;
    final int vegetation, litter, firstYear, lastYear;
    /** (cell, pool), at the end of the latest year. */
    final double[][] stands;
    /** (year, cell, forcing) */
    final double[][][] drivers;

    /** The table's lines have a cell, a year and the drivers, which are matched to the emulator's by name. */
    LandUse(Emulator forest, List<String> lines) {
        this.forest = forest;
        vegetation = forest.findState("VegC");
        litter = forest.findState("LitterC");
        List<String> names = List.of(lines.get(0).split(","));
        double[][] rows = lines.stream().skip(1)
                .map(line -> Arrays.stream(line.split(",")).mapToDouble(Double::parseDouble).toArray())
                .toArray(double[][]::new);
        firstYear = (int) rows[0][1];
        lastYear = (int) rows[rows.length - 1][1];
        int years = lastYear - firstYear + 1;
        for (int r = 0; r < rows.length; r++)
            if (years < 10 || rows[r][1] != firstYear + r % years)
                throw new IllegalArgumentException("The drivers must come cell by cell, for ten or more years.");
        stands = new double[rows.length / years][];
        drivers = new double[years][stands.length][];
        for (int r = 0; r < rows.length; r++) {
            drivers[r % years][r / years] = pick(rows[r], names, forest.forcing, "%s");
            if (r % years == 0) stands[r / years] = pick(rows[r], names, forest.state, "previous(%s)");
        }
    }

    static double[] pick(double[] row, List<String> names, List<String> wanted, String form) {
        return wanted.stream().map(name -> String.format(form, name)).mapToDouble(name -> {
            if (!names.contains(name)) throw new IllegalArgumentException("The drivers lack " + name + ".");
            return row[names.indexOf(name)];
        }).toArray();
    }

    /** After the scenario's end, its last ten years repeat. */
    double[][] driversOf(int year) {
        while (year > lastYear) year -= 10;
        return drivers[year - firstYear];
    }

    /** Clears a stand, and returns its timber. */
    double fell(double[] pools) {
        double felled = pools[vegetation];
        pools[vegetation] = 0;
        pools[litter] += SLASH * felled;
        return (1 - SLASH) * felled;
    }

    /** Steps a copy of the stand for each choice, all in one batch. */
    Outlook[] lookAhead(int cell, int now) {
        Outlook[] outlooks = new Outlook[CHOICES];
        double[][] state = new double[CHOICES][], forcing = new double[CHOICES][];
        for (int k = 0; k < CHOICES; k++) {
            outlooks[k] = new Outlook();
            outlooks[k].cut = k == 0 ? NEVER : now + (k - 1) * INTERVAL;
            state[k] = stands[cell].clone();
        }
        for (int year = now; year < now + HORIZON; year++) {
            double discount = Math.exp(-DISCOUNT_RATE * (year - now));
            for (int k = 0; k < CHOICES; k++) {
                outlooks[k].value -= discount * CARBON_PRICE * Arrays.stream(state[k]).sum();
                if (outlooks[k].cut != year) continue;
                outlooks[k].timber = fell(state[k]);
                outlooks[k].value += discount * TIMBER_PRICE * outlooks[k].timber;
            }
            Arrays.fill(forcing, driversOf(year + 1)[cell]);
            int[] flags = forest.step(state, forcing, false).flags;
            for (int k = 0; k < CHOICES; k++) {
                outlooks[k].value += discount * CARBON_PRICE * Arrays.stream(state[k]).sum();
                outlooks[k].meanVegetation += state[k][vegetation] / HORIZON;
                if (flags[k] != 0) outlooks[k].flaggedYears++;
            }
        }
        return outlooks;
    }

    void run(PrintWriter log) {
        log.println("year,cell,cut,value,timber,VegC,flagged_years");
        System.out.println("year,stands_cut,mean_VegC");
        for (int year = firstYear; year <= lastYear; year++) {
            // In the paper's plan the full model runs these years, and its stocks would be used here.
            forest.step(stands, driversOf(year), false);
            if (year == firstYear || (year - firstYear) % INTERVAL != 0) continue;
            double standing = Arrays.stream(stands).mapToDouble(pools -> pools[vegetation]).sum() / stands.length;
            int standsCut = 0;
            for (int cell = 0; cell < stands.length; cell++) {
                Outlook best = null;
                for (Outlook outlook : lookAhead(cell, year)) {
                    if (best == null || outlook.value > best.value) best = outlook;
                    log.printf(Locale.ROOT, "%d,%d,%d,%s,%s,%s,%d%n", year, cell, outlook.cut, outlook.value,
                            outlook.timber, outlook.meanVegetation, outlook.flaggedYears);
                }
                if (best.cut != year) continue;
                fell(stands[cell]);
                standsCut++;
            }
            System.out.printf(Locale.ROOT, "%d,%d,%.6f%n", year, standsCut, standing);
        }
    }

    public static void main(String[] paths) throws IOException {
        if (paths.length != 3) throw new IllegalArgumentException("Give emulator.weights drivers.csv outlooks.csv.");
        try (Emulator forest = Emulator.load(Path.of(paths[0]))) {
            LandUse model = new LandUse(forest, Files.readAllLines(Path.of(paths[1])));
            try (PrintWriter log = new PrintWriter(Files.newBufferedWriter(Path.of(paths[2])))) {
                model.run(log);
                if (log.checkError()) throw new IOException("Could not write " + paths[2] + ".");
            }
        }
    }
}
