package emulators;

import com.sun.jna.IntegerType;
import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.PointerByReference;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.ReadWriteLock;
import java.util.concurrent.locks.ReentrantReadWriteLock;
import java.util.function.IntFunction;
import java.util.function.ToIntFunction;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/**
 * Runs an exported emulator from Java: physical values in, physical means and standard deviations out.
 *
 * <p>It needs Java 11, JNA, and the runtime's shared library in {@code jna.library.path}. A matrix is an array of rows,
 * and positions count from 0. Any number of threads may use one emulator at once.
 */
public final class Emulator implements AutoCloseable {
    /** A flag: an input is outside the training range. The row is predicted all the same. */
    public static final int OUTSIDE_RANGE = 1;
    /** A flag: an input is not finite, off its log scale or no category, or a result overflows. */
    public static final int NOT_FINITE = 2;

    /** The runtime refused, and wrote nothing. */
    public static final class EmulatorException extends RuntimeException {
        private static final long serialVersionUID = 1;
        /** One of the negative statuses of emulators.h. */
        public final int status;

        private EmulatorException(int status) {
            super(C.emulator_message(status));
            this.status = status;
        }
    }

    /** An input, with the range beyond which its row is flagged; or an output, with the bounds of its mean. */
    public static class Variable {
        public final String name, units;
        public final double lower, upper;

        private Variable(Pointer own) {
            name = own.getPointer(0).getString(0, UTF8);
            units = own.getPointer(POINTER).getString(0, UTF8);
            lower = own.getDouble(2 * POINTER);
            upper = own.getDouble(2 * POINTER + 8);
        }
    }

    /** A scalar has one column of the results. A field has one for each cell that is not masked. */
    public static final class Output extends Variable {
        public final int firstColumn, columns;
        /** A field's grid, and each column's place in it, with the last dimension varying fastest. */
        public final int[] shape, cells;

        private Output(Pointer own) {
            super(own);
            int counts = 2 * POINTER + 16, arrays = counts + 8 + POINTER, rank = own.getInt(counts + 8);
            firstColumn = own.getInt(counts);
            columns = own.getInt(counts + 4);
            shape = rank == 0 ? new int[0] : own.getPointer(arrays).getIntArray(0, rank);
            cells = rank == 0 ? new int[0] : own.getPointer(arrays + POINTER).getIntArray(0, columns);
        }
    }

    /** What a call gives. Matrices that it does not give are null. */
    public static final class Result {
        /** The first three are (rows, columns). dx is like x, or like the forcing. */
        public final double[][] mean, sd, dmean, dx;
        /** Each row's flags. */
        public final int[] flags;
        /** The flags that any row has, so 0 where all is well. */
        public final int status;

        private Result(int status, int[] flags, Matrix mean, Matrix sd, Matrix dmean, Matrix dx) {
            this.status = status;
            this.flags = flags;
            this.mean = mean.toRows();
            this.sd = sd.toRows();
            this.dmean = dmean.toRows();
            this.dx = dx.toRows();
        }
    }

    /** The model's name, and the manifest's fingerprint. Keep that in a restart file. */
    public final String name, fingerprint;
    public final List<Variable> inputs;
    public final List<Output> outputs;
    /** The names of the columns of a step's state and forcing. */
    public final List<String> state, forcing;
    /** The widths of the results and of {@link #fillLags}' history, and the length of a step. */
    public final int columnCount, historyCount, stepYears;
    public final boolean differentiable;

    private static final String UTF8 = "UTF-8";
    private static final int POINTER = Native.POINTER_SIZE;
    private static final Calls C = Native.load("emulators", Calls.class, Map.of(Library.OPTION_STRING_ENCODING, UTF8));
    private static final Matrix NONE = new Matrix(0, 0, null);
    private final ReadWriteLock lock = new ReentrantReadWriteLock();
    private Pointer handle;

    public static Emulator load(Path weights) throws IOException {
        return load(Files.readAllBytes(weights));
    }

    /** From the file's contents, such as a resource of the host's jar. */
    public static Emulator load(byte[] weights) {
        PointerByReference model = new PointerByReference();
        checked(C.emulator_load_bytes(weights, new Size(weights.length), model));
        return new Emulator(model.getValue());
    }

    private Emulator(Pointer model) {
        handle = model;
        name = C.emulator_model_name(model);
        fingerprint = C.emulator_fingerprint(model);
        inputs = listOf(C.emulator_input_count(model), i -> new Variable(C.emulator_input_at(model, i)));
        outputs = listOf(C.emulator_output_count(model), j -> new Output(C.emulator_output_at(model, j)));
        state = listOf(C.emulator_state_count(model), k -> outputs.get(C.emulator_state_output(model, k)).name);
        forcing = listOf(C.emulator_forcing_count(model), k -> inputs.get(C.emulator_forcing_input(model, k)).name);
        columnCount = C.emulator_column_count(model);
        historyCount = C.emulator_history_count(model);
        stepYears = C.emulator_step_years(model);
        differentiable = C.emulator_is_differentiable(model) != 0;
    }

    /** Frees the weights, once any calls in other threads have ended. Later calls throw IllegalStateException. */
    @Override
    public void close() {
        lock.writeLock().lock();
        try {
            C.emulator_free(handle);
            handle = null;
        } finally {
            lock.writeLock().unlock();
        }
    }

    /** A column of x. Like the next three, this throws IllegalArgumentException for an unknown name. */
    public int findInput(String input) {
        return find("input", input, listOf(inputs.size(), i -> inputs.get(i).name));
    }

    public Output findOutput(String output) {
        return outputs.get(find("output", output, listOf(outputs.size(), j -> outputs.get(j).name)));
    }

    public int findState(String output) {
        return find("state", output, state);
    }

    public int findForcing(String input) {
        return find("forcing", input, forcing);
    }

    /** The value to give an input for one of its categories. */
    public int categoryCode(String input, String category) {
        int code = whileOpen(model -> C.emulator_category_code(model, findInput(input), category));
        if (code < 0) throw new IllegalArgumentException("The input " + input + " has no category " + category + ".");
        return code;
    }

    /** Whether a column of the forcing is one that {@link #fillLags} sets. */
    public boolean isLagged(String input) {
        return whileOpen(model -> C.emulator_lag_at(model, findForcing(input)) == null ? 0 : 1) != 0;
    }

    /** Gives the mean and sd at x (rows, inputs). */
    public Result predict(double[][] x) {
        return predict(x, true);
    }

    /** Without the sd, a GP is many times quicker. */
    public Result predict(double[][] x, boolean withSd) {
        Matrix at = Matrix.of("x", x, x.length, inputs.size()), mean = like(at), sd = withSd ? like(at) : NONE;
        int[] flags = new int[at.rows];
        int status = call(model -> C.emulator_predict(model, at.size(), at.columns, at.values, columnCount, mean.values,
                sd.values, flags));
        return new Result(status, flags, mean, sd, NONE, NONE);
    }

    /** Which inputs are at fault: (rows, inputs) of the flags that each value gives its row. */
    public int[][] checkInputs(double[][] x) {
        Matrix at = Matrix.of("x", x, x.length, inputs.size());
        int[] flags = new int[at.values.length];
        call(model -> C.emulator_check_inputs(model, at.size(), at.columns, at.values, flags));
        int[][] rows = new int[at.rows][at.columns];
        for (int r = 0; r < at.rows; r++) System.arraycopy(flags, r * at.columns, rows[r], 0, at.columns);
        return rows;
    }

    /** The Jacobian-vector product gives dmean = J dx, where J is the Jacobian of the mean at x. */
    public Result jvp(double[][] x, double[][] dx) {
        Matrix at = Matrix.of("x", x, x.length, inputs.size()), change = Matrix.of("dx", dx, at.rows, at.columns);
        Matrix mean = like(at), dmean = like(at);
        int[] flags = new int[at.rows];
        int status = call(model -> C.emulator_jvp(model, at.size(), at.columns, at.values, change.values, columnCount,
                dmean.values, mean.values, flags));
        return new Result(status, flags, mean, NONE, dmean, NONE);
    }

    /** The vector-Jacobian product gives dx = J' dmean. */
    public Result vjp(double[][] x, double[][] dmean) {
        Matrix at = Matrix.of("x", x, x.length, inputs.size()), seed = Matrix.of("dmean", dmean, at.rows, columnCount);
        Matrix mean = like(at), dx = new Matrix(at.rows, at.columns);
        int[] flags = new int[at.rows];
        int status = call(model -> C.emulator_vjp(model, at.size(), at.columns, at.values, dx.values, columnCount,
                seed.values, mean.values, flags));
        return new Result(status, flags, mean, NONE, NONE, dx);
    }

    /** Advances the state in place, and gives the mean and sd of all the step's outputs. */
    public Result step(double[][] state, double[][] forcing) {
        return step(state, forcing, true);
    }

    public Result step(double[][] state, double[][] forcing, boolean withSd) {
        Matrix pools = stateOf("state", state, state.length), x = forcingOf("forcing", forcing, pools.rows);
        Matrix mean = like(x), sd = withSd ? like(x) : NONE;
        int[] flags = new int[x.rows];
        int status = call(model -> C.emulator_step(model, x.size(), pools.columns, pools.values, x.columns, x.values,
                columnCount, mean.values, sd.values, flags, null));
        pools.copyTo(state);
        return new Result(status, flags, mean, sd, NONE, NONE);
    }

    /** The tangent linear step advances both state and dstate in place, and gives dmean. dforcing may be null. */
    public Result stepTangent(double[][] state, double[][] forcing, double[][] dstate, double[][] dforcing) {
        Matrix pools = stateOf("state", state, state.length), x = forcingOf("forcing", forcing, pools.rows);
        Matrix change = stateOf("dstate", dstate, x.rows), mean = like(x), dmean = like(x);
        Matrix dx = dforcing == null ? NONE : forcingOf("dforcing", dforcing, x.rows);
        int[] flags = new int[x.rows];
        int status = call(model -> C.emulator_step_tangent(model, x.size(), pools.columns, pools.values, change.values,
                x.columns, x.values, dx.values, columnCount, dmean.values, mean.values, flags));
        pools.copyTo(state);
        change.copyTo(dstate);
        return new Result(status, flags, mean, NONE, dmean, NONE);
    }

    /**
     * The adjoint step takes the state from before the step. dstate comes as a gradient in the state after it, and
     * dmean, which may be null, as one in its outputs. Then dstate is the gradient in the state before it, and the
     * result's dx is that in the forcing.
     */
    public Result stepAdjoint(double[][] state, double[][] forcing, double[][] dstate, double[][] dmean) {
        Matrix pools = stateOf("state", state, state.length), x = forcingOf("forcing", forcing, pools.rows);
        Matrix gradient = stateOf("dstate", dstate, x.rows), mean = like(x), dx = new Matrix(x.rows, x.columns);
        Matrix seed = dmean == null ? NONE : Matrix.of("dmean", dmean, x.rows, columnCount);
        int[] flags = new int[x.rows];
        int status = call(model -> C.emulator_step_adjoint(model, x.size(), pools.columns, pools.values,
                gradient.values, x.columns, x.values, dx.values, columnCount, seed.values, mean.values, flags));
        gradient.copyTo(dstate);
        return new Result(status, flags, mean, NONE, NONE, dx);
    }

    /**
     * Call this once before each step. It sets the lagged columns of the forcing, and brings history (rows,
     * historyCount) up to date. If {@code first}, all earlier steps are taken to have had this forcing.
     */
    public void fillLags(double[][] forcing, double[][] history, boolean first) {
        Matrix x = forcingOf("forcing", forcing, forcing.length);
        Matrix past = Matrix.of("history", history, x.rows, historyCount);
        call(model -> C.emulator_fill_lags(model, x.size(), x.columns, x.values, past.columns, past.values,
                first ? 1 : 0));
        x.copyTo(forcing);
        past.copyTo(history);
    }

    private Matrix stateOf(String what, double[][] given, int rows) {
        if (state.isEmpty()) throw new EmulatorException(Calls.NO_STATE);
        return Matrix.of(what, given, rows, state.size());
    }

    private Matrix forcingOf(String what, double[][] given, int rows) {
        return Matrix.of(what, given, rows, forcing.size());
    }

    /** Room for the results of these rows. */
    private Matrix like(Matrix x) {
        return new Matrix(x.rows, columnCount);
    }

    private int call(ToIntFunction<Pointer> routine) {
        return checked(whileOpen(routine));
    }

    private int whileOpen(ToIntFunction<Pointer> routine) {
        lock.readLock().lock();
        try {
            if (handle == null) throw new IllegalStateException("This emulator is closed.");
            return routine.applyAsInt(handle);
        } finally {
            lock.readLock().unlock();
        }
    }

    private static int checked(int status) {
        if (status < 0) throw new EmulatorException(status);
        return status;
    }

    private static int find(String kind, String name, List<String> names) {
        if (names.contains(name)) return names.indexOf(name);
        throw new IllegalArgumentException("The emulator has no " + kind + " " + name + ". It has " + names + ".");
    }

    private static <T> List<T> listOf(int count, IntFunction<T> at) {
        return IntStream.range(0, count).mapToObj(at).collect(Collectors.toUnmodifiableList());
    }

    /** Rows as C takes them, one after another. */
    private static final class Matrix {
        final int rows, columns;
        final double[] values;

        Matrix(int rows, int columns, double[] values) {
            this.rows = rows;
            this.columns = columns;
            this.values = values;
        }

        Matrix(int rows, int columns) {
            this(rows, columns, new double[Math.multiplyExact(rows, columns)]);
        }

        static Matrix of(String what, double[][] given, int rows, int columns) {
            if (given.length != rows)
                throw new IllegalArgumentException(what + " has " + given.length + " rows, and needs " + rows + ".");
            Matrix flat = new Matrix(rows, columns);
            for (int r = 0; r < rows; r++) {
                int width = given[r].length;
                if (width != columns)
                    throw new IllegalArgumentException(
                            "Row " + r + " of " + what + " has " + width + " values, and needs " + columns + ".");
                System.arraycopy(given[r], 0, flat.values, r * columns, columns);
            }
            return flat;
        }

        double[][] copyTo(double[][] own) {
            for (int r = 0; r < rows; r++) System.arraycopy(values, r * columns, own[r], 0, columns);
            return own;
        }

        double[][] toRows() {
            return values == null ? null : copyTo(new double[rows][columns]);
        }

        Size size() {
            return new Size(rows);
        }
    }

    /** C's size_t. It is public only for JNA. */
    public static final class Size extends IntegerType {
        private static final long serialVersionUID = 1;

        public Size() {
            this(0);
        }

        Size(long value) {
            super(Native.SIZE_T_SIZE, value, true);
        }
    }

    /** From emulators.h. */
    private interface Calls extends Library {
        int NO_STATE = -11;

        int emulator_load_bytes(byte[] bytes, Size size, PointerByReference model);
        void emulator_free(Pointer model);
        String emulator_message(int status);
        String emulator_model_name(Pointer model);
        String emulator_fingerprint(Pointer model);
        int emulator_is_differentiable(Pointer model);
        int emulator_input_count(Pointer model);
        int emulator_output_count(Pointer model);
        int emulator_column_count(Pointer model);
        int emulator_state_count(Pointer model);
        int emulator_forcing_count(Pointer model);
        int emulator_history_count(Pointer model);
        int emulator_step_years(Pointer model);
        Pointer emulator_input_at(Pointer model, int position);
        Pointer emulator_output_at(Pointer model, int position);
        Pointer emulator_lag_at(Pointer model, int position);
        int emulator_state_output(Pointer model, int position);
        int emulator_forcing_input(Pointer model, int position);
        int emulator_category_code(Pointer model, int position, String category);
        int emulator_predict(Pointer model, Size rows, int inputs, double[] x, int columns, double[] mean, double[] sd,
                int[] flags);
        int emulator_check_inputs(Pointer model, Size rows, int inputs, double[] x, int[] inputFlags);
        int emulator_jvp(Pointer model, Size rows, int inputs, double[] x, double[] dx, int columns, double[] dmean,
                double[] mean, int[] flags);
        int emulator_vjp(Pointer model, Size rows, int inputs, double[] x, double[] dx, int columns, double[] dmean,
                double[] mean, int[] flags);
        int emulator_step(Pointer model, Size rows, int states, double[] state, int forcings, double[] forcing,
                int columns, double[] mean, double[] sd, int[] flags, int[] inputFlags);
        int emulator_step_tangent(Pointer model, Size rows, int states, double[] state, double[] dstate, int forcings,
                double[] forcing, double[] dforcing, int columns, double[] dmean, double[] mean, int[] flags);
        int emulator_step_adjoint(Pointer model, Size rows, int states, double[] state, double[] dstate, int forcings,
                double[] forcing, double[] dforcing, int columns, double[] dmean, double[] mean, int[] flags);
        int emulator_fill_lags(Pointer model, Size rows, int forcings, double[] forcing, int histories,
                double[] history, int first);
    }
}
