package peers;

import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelConsumerOptions.ProcessingOrder;
import io.confluent.parallelconsumer.reactor.ReactorProcessor;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;
import reactor.core.publisher.Mono;
import reactor.core.scheduler.Schedulers;

/** The benchmark's driver for Confluent's Parallel Consumer. */
public final class ParallelKeys {
    public static void main(String[] args) throws Exception {
        Run run = Run.parse(args, "wait:\\d+");
        Duration wait = Duration.ofMillis(Long.parseLong(run.work().substring("wait:".length())));
        var options = ParallelConsumerOptions.<ByteBuffer, ByteBuffer>builder()
                .consumer(run.consumer(Map.of("enable.auto.commit", false)))
                .ordering(ProcessingOrder.KEY)
                .maxConcurrency(run.concurrency())
                // The default buffer is so small that the workers wait for the poller.
                .messageBufferSize(20 * run.concurrency())
                .build();
        var began = new AtomicReference<Run.Clocks>();
        var ended = new CompletableFuture<Run.Clocks>();
        var handled = new AtomicLong();
        // The Reactor engine waits on timers, where the core engine needs a thread for each message.
        // The function never blocks, so it needs no scheduler of its own.
        var processor = new ReactorProcessor<>(options, Schedulers::immediate);
        processor.subscribe(List.of(run.topic()));
        processor.react(context -> {
            if (began.get() == null) {
                began.compareAndSet(null, Run.clocks());
            }
            return Mono.delay(wait).doOnNext(tick -> {
                if (handled.incrementAndGet() == run.messages()) {
                    ended.complete(Run.clocks());
                }
            });
        });
        ended.join();
        // Closing doesn't wait for the Reactor engine's last results, which would go uncommitted.
        while (processor.workRemaining() > 0) {
            Thread.sleep(10);
        }
        processor.closeDrainFirst();
        Run.report(handled.get(), began.get(), ended.join());
    }
}
