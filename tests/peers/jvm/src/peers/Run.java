package peers;

import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;

/** A driver's arguments, which tests/peers/build describes, its consumer and its report. */
record Run(String brokers, String topic, String group, long messages, String work, int concurrency) {
    private static final OperatingSystemMXBean SYSTEM =
            ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

    record Clocks(long nanos, long cpuNanos) {}

    /** Exits unless WORK matches the pattern {@code works}. */
    static Run parse(String[] args, String works) {
        String count = "[1-9]\\d*";
        if (args.length != 6 || !args[3].matches(count) || !args[4].matches(works) || !args[5].matches(count)) {
            System.err.println("arguments: BROKERS TOPIC GROUP MESSAGES " + works + " CONCURRENCY");
            System.exit(2);
        }
        return new Run(args[0], args[1], args[2], Long.parseLong(args[3]), args[4], Integer.parseInt(args[5]));
    }

    static Clocks clocks() {
        return new Clocks(System.nanoTime(), SYSTEM.getProcessCpuTime());
    }

    /** Its keys and values are views of the fetched bytes, not copies. */
    KafkaConsumer<ByteBuffer, ByteBuffer> consumer(Map<String, Object> more) {
        var settings = new HashMap<String, Object>(Map.of(
                "bootstrap.servers", brokers,
                "group.id", group,
                "auto.offset.reset", "earliest",
                "max.poll.records", 10_000,
                // The system then sizes the socket's buffer, which is otherwise fixed at 64 KiB.
                "receive.buffer.bytes", -1,
                // librdkafka doesn't check them by default either.
                "check.crcs", false));
        settings.putAll(more);
        return new KafkaConsumer<>(settings, new ByteBufferDeserializer(), new ByteBufferDeserializer());
    }

    static void report(long handled, Clocks began, Clocks ended) throws IOException {
        String peak = Files.readAllLines(Path.of("/proc/self/status")).stream()
                .filter(line -> line.startsWith("VmHWM:"))
                .findFirst()
                .orElseThrow();
        System.out.printf(
                Locale.ROOT,
                "{\"handled\":%d,\"seconds\":%f,\"cpu_seconds\":%f,\"peak_resident_bytes\":%d}%n",
                handled,
                (ended.nanos - began.nanos) / 1e9,
                (ended.cpuNanos - began.cpuNanos) / 1e9,
                Long.parseLong(peak.replaceAll("\\D", "")) * 1024);
    }
}
