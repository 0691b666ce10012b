import io.grpc.StatusRuntimeException;
import java.io.IOException;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import segmentd.example.Client;

/** The Java twin of steady_client.py. The jar of examples/java must be on the class path. */
final class SteadyClient {
    private static final int CALLERS = 8;
    private static final int PAUSE_MS = 5;

    static void main(String[] args) throws IOException {
        var client = new Client(args[0], args[1], "", Duration.ofMillis(Long.parseLong(args[3])));
        Runnable call = () -> IO.println(outcome(client, args[2]));
        var callers = Executors.newScheduledThreadPool(CALLERS);
        for (int i = 0; i < CALLERS; i++) {
            callers.scheduleWithFixedDelay(call, 0, PAUSE_MS, TimeUnit.MILLISECONDS);
        }
        System.in.readAllBytes();
        System.exit(0);
    }

    private static String outcome(Client client, String listener) {
        try {
            return String.join(" ", client.lookup(List.of(listener)).stream().sorted().toList());
        } catch (StatusRuntimeException error) {
            return "failed: " + error.getMessage().replace('\n', ' ');
        }
    }
}
