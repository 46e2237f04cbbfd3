package peers;

import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;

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
        Run run = Run.parse(args, "nothing|json");
        boolean decodes = run.work().equals("json");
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
                    sink += decodes ? decode(record.value()).items.size() : record.value().remaining();
                }
                handled += records.count();
            }
            ended = Run.clocks();
            consumer.commitSync();
        }
        Run.report(handled, began, ended);
    }

    private static Order decode(ByteBuffer value) throws IOException {
        return ORDERS.readValue(value.array(), value.arrayOffset() + value.position(), value.remaining());
    }
}
