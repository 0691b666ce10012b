package segmentd.example;

import com.google.gson.Gson;
import com.google.gson.reflect.TypeToken;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.MetadataUtils;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import segmentd.v1.LookupServiceGrpc;
import segmentd.v1.Segmentd.LookupRequest;

/** Asks a fleet for one account. Make one, and share it among threads. */
public final class Client implements AutoCloseable {
    private static final Duration CONNECT_DEADLINE = Duration.ofSeconds(2);

    private final ManagedChannel channel;
    private final LookupServiceGrpc.LookupServiceBlockingStub service;
    private final String account;
    private final Duration deadline;

    /** Waits briefly for a replica, so that the first lookup need not. It succeeds without one. */
    public Client(String target, String account, String token, Duration deadline) throws IOException {
        this.account = account;
        this.deadline = deadline;
        channel = Grpc.newChannelBuilder(target, InsecureChannelCredentials.create())
                .defaultServiceConfig(serviceConfig())
                .keepAliveTime(10, TimeUnit.SECONDS)
                .keepAliveTimeout(2, TimeUnit.SECONDS)
                .build();
        var headers = new Metadata();
        if (!token.isEmpty()) {
            headers.put(Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER), "Bearer " + token);
        }
        service = LookupServiceGrpc.newBlockingStub(channel)
                .withInterceptors(MetadataUtils.newAttachHeadersInterceptor(headers));
        try {
            // A JVM's first call also loads classes, which takes longer than an ad can wait.
            lookup(List.of("cookie:warm-up"), CONNECT_DEADLINE);
        } catch (StatusRuntimeException error) {
            System.err.println("no replica has answered yet: " + error.getMessage());
        }
    }

    /** Returns each of a listener's segments as FEED:SEGMENT_ID within the deadline, or throws. */
    public List<String> lookup(List<String> ids) throws StatusRuntimeException {
        return lookup(ids, deadline);
    }

    @Override
    public void close() {
        channel.shutdownNow();
    }

    private List<String> lookup(List<String> ids, Duration within) {
        var request = LookupRequest.newBuilder().setAccount(account).addAllIds(ids).build();
        var answer = service.withDeadlineAfter(within).lookup(request);
        // Without one of its feeds, a listener would seem to be outside the segments that a campaign excludes.
        if (answer.getUnavailableFeedsCount() > 0) {
            var why = "feeds are unavailable: " + answer.getUnavailableFeedsList();
            throw Status.DATA_LOSS.withDescription(why).asRuntimeException();
        }
        return answer.getFeedsList().stream()
                .flatMap(feed -> feed.getSegmentIdsList().stream().map(id -> feed.getFeed() + ":" + id))
                .toList();
    }

    private static Map<String, Object> serviceConfig() throws IOException {
        try (var file = Client.class.getResourceAsStream("/grpc-service-config.json")) {
            var json = new String(file.readAllBytes(), StandardCharsets.UTF_8);
            return new Gson().fromJson(json, new TypeToken<Map<String, Object>>() {});
        }
    }
}
