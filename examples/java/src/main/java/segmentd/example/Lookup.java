package segmentd.example;

import io.grpc.StatusRuntimeException;
import java.io.IOException;
import java.time.Duration;
import java.util.List;

/**
 * Prints a listener's segments, as an ad server would ask for them.
 *
 * <pre>
 * mvn package
 * java -jar target/lookup.jar 127.0.0.1:50051 12345 gaid:3a97dafe-b3ed-4cf2-ad37-42b5dcff6e20
 * </pre>
 *
 * It reads SEGMENTD_TOKEN, and SEGMENTD_DEADLINE_MS (default 100).
 */
public final class Lookup {
    private Lookup() {}

    static void main(String[] args) throws IOException {
        if (args.length < 3) {
            System.err.println("usage: lookup TARGET ACCOUNT ID...");
            System.exit(1);
        }
        var token = System.getenv().getOrDefault("SEGMENTD_TOKEN", "");
        var deadline = Duration.ofMillis(Long.parseLong(System.getenv().getOrDefault("SEGMENTD_DEADLINE_MS", "100")));
        try (var client = new Client(args[0], args[1], token, deadline)) {
            client.lookup(List.of(args).subList(2, args.length)).forEach(IO::println);
        } catch (StatusRuntimeException error) {
            // Nothing is known of the listener, so no campaign that names a segment may run, even to exclude it.
            System.err.println("serving an untargeted ad: " + error.getMessage());
        }
    }
}
