import ai.onnxruntime.OnnxJavaType;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import ai.onnxruntime.TensorInfo;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;

/** Predicts one row with an exported emulator: {@code Predict emulator.onnx NAME=VALUE ...}. */
public final class Predict {
    public static void main(String[] arguments) throws OrtException {
        if (arguments.length == 0) {
            stop("usage: Predict emulator.onnx NAME=VALUE ...");
        }
        OrtEnvironment environment = OrtEnvironment.getEnvironment();
        // A real host opens the session once, and its threads share it.
        try (OrtSession.SessionOptions options = new OrtSession.SessionOptions();
                OrtSession session = environment.createSession(arguments[0], options)) {
            if (((TensorInfo) session.getInputInfo().get("x").getInfo()).type != OnnxJavaType.DOUBLE) {
                stop("This host passes doubles. Export with dtype=float64.");
            }
            Map<String, String> metadata = session.getMetadata().getCustomMetadata();
            List<String> inputs = List.of(metadata.get("input_names").split("\n"));
            String[] outputs = metadata.get("output_names").split("\n");

            double[][] rows = {row(inputs, arguments)};
            try (OnnxTensor x = OnnxTensor.createTensor(environment, rows);
                    OrtSession.Result result = session.run(Map.of("x", x))) {
                double[][] mean = (double[][]) result.get("mean").orElseThrow().getValue();
                double[][] sd = (double[][]) result.get("sd").orElseThrow().getValue();
                for (int j = 0; j < outputs.length; j++) {
                    System.out.printf(Locale.ROOT, "%s: %.12g, sd %.6g%n", outputs[j], mean[0][j], sd[0][j]);
                }
            }
        }
    }

    /** The values in the emulator's order, whatever order they were given in. */
    private static double[] row(List<String> inputs, String[] arguments) {
        Map<String, Double> given = new HashMap<>();
        for (int i = 1; i < arguments.length; i++) {
            int equals = arguments[i].lastIndexOf('=');
            try {
                given.put(arguments[i].substring(0, equals), Double.valueOf(arguments[i].substring(equals + 1)));
            } catch (IndexOutOfBoundsException | NumberFormatException error) {
                stop("Write NAME=NUMBER, not " + arguments[i]);
            }
        }
        if (!given.keySet().equals(Set.copyOf(inputs))) {
            stop("Give a value for each of " + String.join(", ", inputs) + ", and for nothing else.");
        }
        return inputs.stream().mapToDouble(given::get).toArray();
    }

    private static void stop(String message) {
        System.err.println(message);
        System.exit(1);
    }
}
