package peers;

import java.nio.file.Files;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Produced;

/** The benchmark's driver for Kafka Streams. */
public final class ExactlyOnce {
    public static void main(String[] args) throws Exception {
        Run run = Run.parse(args, "forward:.+");
        var began = new AtomicReference<Run.Clocks>();
        var ended = new CompletableFuture<Run.Clocks>();
        var handled = new AtomicLong();
        var bytes = Serdes.ByteArray();
        var topology = new StreamsBuilder();
        topology.stream(run.topic(), Consumed.with(bytes, bytes))
                .peek((key, value) -> {
                    if (began.get() == null) {
                        began.compareAndSet(null, Run.clocks());
                    }
                    if (handled.incrementAndGet() == run.messages()) {
                        ended.complete(Run.clocks());
                    }
                })
                .to(run.work().substring("forward:".length()), Produced.with(bytes, bytes));
        var state = Files.createTempDirectory("kafka-streams");
        var settings = new StreamsConfig(Map.of(
                "bootstrap.servers", run.brokers(),
                "application.id", run.group(),
                "processing.guarantee", "exactly_once_v2",
                "num.stream.threads", run.concurrency(),
                "state.dir", state.toString(),
                // The system then sizes the sockets' buffers.
                "receive.buffer.bytes", -1,
                "send.buffer.bytes", -1,
                // As librdkafka's. The default is 16 KiB.
                "producer.batch.size", 1_000_000));
        try (var streams = new KafkaStreams(topology.build(), settings)) {
            streams.setUncaughtExceptionHandler(error -> {
                ended.completeExceptionally(error);
                return StreamThreadExceptionResponse.SHUTDOWN_CLIENT;
            });
            streams.start();
            ended.get();
        } finally {
            Utils.delete(state.toFile());
        }
        Run.report(handled.get(), began.get(), ended.get());
    }
}
