package peers;

import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.BinaryDecoder;
import org.apache.avro.io.DecoderFactory;

/** The benchmark's driver for Apache Kafka's Java client. */
public final class PollLoop {
    public static final class Order {
        public long id;
        public String customer;
        public String note;
        public List<Item> items;
    }

    public static final class Item {
        public String sku;
        public int quantity;
        public long cents;
    }

    private static final ObjectReader ORDERS = new ObjectMapper().readerFor(Order.class);

    /** What the work adds to, so that the compiler keeps it. */
    static long sink;

    public static void main(String[] args) throws IOException {
        Run run = Run.parse(args, "nothing|json|avro:.+");
        Work work = work(run.work());
        Run.Clocks began = null;
        Run.Clocks ended;
        long handled = 0;
        try (var consumer = run.consumer(Map.of("max.partition.fetch.bytes", 8 << 20))) {
            consumer.subscribe(List.of(run.topic()));
            while (handled < run.messages()) {
                var records = consumer.poll(Duration.ofMillis(100));
                if (handled == 0) {
                    began = Run.clocks();
                }
                for (var record : records) {
                    sink += work.on(record.value());
                }
                handled += records.count();
            }
            ended = Run.clocks();
            consumer.commitSync();
        }
        Run.report(handled, began, ended);
    }

    private interface Work {
        int on(ByteBuffer value) throws IOException;
    }

    private static Work work(String name) {
        return switch (name) {
            case "nothing" -> ByteBuffer::remaining;
            case "json" -> value -> {
                Order order = ORDERS.readValue(value.array(), value.arrayOffset() + value.position(), value.remaining());
                return order.items.size();
            };
            default -> new Avro(new Schema.Parser().parse(name.substring("avro:".length())));
        };
    }

    /** It skips the prefix, where a registry's client would look the schema up. */
    private static final class Avro implements Work {
        private static final int PREFIX = 5;
        private final GenericDatumReader<GenericRecord> reader;
        private BinaryDecoder decoder;

        Avro(Schema schema) {
            reader = new GenericDatumReader<>(schema);
            reader.getData().setFastReaderEnabled(true);
        }

        @Override
        public int on(ByteBuffer value) throws IOException {
            int start = value.arrayOffset() + value.position() + PREFIX;
            decoder = DecoderFactory.get().binaryDecoder(value.array(), start, value.remaining() - PREFIX, decoder);
            return ((List<?>) reader.read(null, decoder).get("items")).size();
        }
    }
}
