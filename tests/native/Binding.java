import emulators.Emulator;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.concurrent.Callable;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/** Makes every call of the Java binding on a folder's tables. It prints lines of NAME=TEXT, as binding.R does. */
public final class Binding {
    static Path folder;

    static double[][] read(String name) throws IOException {
        return Files.readAllLines(folder.resolve(name + ".csv")).stream().skip(1)
                .map(line -> Arrays.stream(line.split(",")).mapToDouble(Double::parseDouble).toArray())
                .toArray(double[][]::new);
    }

    static void show(String name, Object value) {
        String text = Arrays.deepToString(new Object[] {value});
        System.out.println(name + "=" + text.replace("[", "").replace("]", ""));
    }

    static void fails(String name, Callable<?> call) {
        try {
            show(name, call.call());
        } catch (Exception error) {
            show(name, error.getClass().getSimpleName() + ": " + error.getMessage());
        }
    }

    static Emulator load(String name) throws IOException {
        return Emulator.load(folder.resolve(name + ".weights"));
    }

    public static void main(String[] arguments) throws Exception {
        folder = Path.of(arguments[0]);
        Emulator maps = load("maps"), pools = load("pools"), schemes = load("schemes");
        double[][] x = read("x"), bad = read("bad");
        show("fingerprint", maps.fingerprint);
        show("inputs", schemes.inputs.stream().map(input -> input.name).collect(Collectors.toList()));
        Emulator.Output heat = maps.findOutput("heat");
        show("units", heat.units);
        double[] map = new double[heat.shape[0] * heat.shape[1]];
        Emulator.Result result = maps.predict(x);
        for (int k = 0; k < heat.columns; k++) map[heat.cells[k]] = result.mean[0][heat.firstColumn + k];
        show("map", map);
        show("mean", result.mean);
        show("sd", result.sd);
        show("jvp", maps.jvp(x, read("dx")).dmean);
        show("vjp", maps.vjp(x, read("dmean")).dx);
        show("flags", maps.predict(bad, false).flags);
        show("input_flags", maps.checkInputs(bad));
        show("no_rows", maps.predict(new double[0][]).mean.length);
        show("category", schemes.predict(new double[][] {{0.5, schemes.categoryCode("scheme", "jarvis"), 0.2}}).mean);

        double[][] state = read("state"), forcing = read("forcing"), dstate = read("dstate");
        show("adjoint_dforcing", pools.stepAdjoint(state, forcing, dstate, read("dfluxes")).dx);
        show("adjoint_dstate", dstate);
        dstate = read("dstate");
        show("tangent_dmean", pools.stepTangent(state, forcing, dstate, read("dforcing")).dmean);
        show("tangent_dstate", dstate);
        show("tangent_state", state);
        show("step_sd", pools.step(read("state"), forcing).sd);
        state = read("state");
        double[][] history = new double[state.length][pools.historyCount], rain = read("rain");
        for (int year = 0; year < rain.length; year++) {
            for (int cell = 0; cell < state.length; cell++) forcing[cell][pools.findForcing("rain")] = rain[year][cell];
            pools.fillLags(forcing, history, year == 0);
            pools.step(state, forcing, false);
        }
        show("rollout", state);
        show("lagged", pools.forcing.stream().filter(pools::isLagged).collect(Collectors.toList()));

        fails("damaged", () -> load("damaged"));
        fails("missing", () -> load("missing"));
        fails("shape", () -> maps.predict(new double[][] {{1, 2, 3}, {1, 2}}));
        fails("rows", () -> maps.jvp(x, bad));
        fails("name", () -> maps.findInput("d"));
        fails("word", () -> schemes.categoryCode("scheme", "eller"));
        fails("no_state", () -> maps.step(x, x));
        fails("trees", () -> schemes.jvp(x, x));

        // Closing waits for the calls in other threads, each of which is then either right or refused.
        show("threads", IntStream.range(0, 400).parallel().allMatch(i -> {
            if (i == 150) maps.close();
            try {
                return Arrays.deepEquals(maps.predict(x).mean, result.mean);
            } catch (IllegalStateException closed) {
                return true;
            }
        }));
        maps.close();
        fails("closed", () -> maps.predict(x));
    }
}
