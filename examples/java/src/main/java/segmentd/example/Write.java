package segmentd.example;

import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.Metadata;
import io.grpc.Status.Code;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.MetadataUtils;
import java.time.Duration;
import java.util.Set;
import segmentd.v1.Segmentd.Change;
import segmentd.v1.Segmentd.WriteRequest;
import segmentd.v1.Segmentd.WriteResponse;
import segmentd.v1.WriteServiceGrpc;

/**
 * Adds a listener to a segment for an hour, as a tracker would.
 *
 * <pre>
 * mvn package
 * java --enable-native-access=ALL-UNNAMED -cp target/lookup.jar segmentd.example.Write \
 *     127.0.0.1:50051 events/site cookie:a-listener visited
 * </pre>
 *
 * In a fleet the target is the loader. It reads SEGMENTD_TOKEN.
 */
public final class Write {
    private static final Duration DEADLINE = Duration.ofSeconds(5);
    private static final long LAST_WAIT_MS = 1600;
    /** It is safe to repeat a write, so one that failed in one of these ways is sent again. */
    private static final Set<Code> PASSING = Set.of(Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED);

    private Write() {}

    static void main(String[] args) throws InterruptedException {
        if (args.length != 4) {
            fail("usage: Write TARGET FEED ID SEGMENT");
        }
        var channel = Grpc.newChannelBuilder(args[0], InsecureChannelCredentials.create()).build();
        var headers = new Metadata();
        var token = System.getenv().getOrDefault("SEGMENTD_TOKEN", "");
        headers.put(Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER), "Bearer " + token);
        var service = WriteServiceGrpc.newBlockingStub(channel)
                .withInterceptors(MetadataUtils.newAttachHeadersInterceptor(headers));
        var change = Change.newBuilder().setId(args[2]).addAdd(args[3]).setTtlS(3600);
        try {
            var answer = write(service, WriteRequest.newBuilder().setFeed(args[1]).addChanges(change).build());
            if (answer.getIgnoredCount() > 0) {
                fail("not written: " + answer.getIgnored(0).getCause());
            }
            IO.println("written at version " + answer.getVersion());
        } catch (StatusRuntimeException error) {
            fail("not written: " + error.getMessage());
        } finally {
            channel.shutdownNow();
        }
    }

    private static WriteResponse write(WriteServiceGrpc.WriteServiceBlockingStub service, WriteRequest request)
            throws InterruptedException {
        for (long waitMs = 100; ; waitMs *= 4) {
            try {
                return service.withDeadlineAfter(DEADLINE).write(request);
            } catch (StatusRuntimeException error) {
                if (waitMs > LAST_WAIT_MS || !PASSING.contains(error.getStatus().getCode())) {
                    throw error;
                }
                Thread.sleep(waitMs);
            }
        }
    }

    private static void fail(String why) {
        System.err.println(why);
        System.exit(1);
    }
}
