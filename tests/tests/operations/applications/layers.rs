//! Layers around every form of handler.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use karafka_core::prelude::*;
use karafka_core::{Call, ErrorKind, Layer, Next};
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::{Fixture, Log};
use tokio::time::{Instant, sleep};
use tower::limit::{ConcurrencyLimitLayer, RateLimitLayer};
use tower::timeout::TimeoutLayer;

use super::{SECOND, TOPIC};

/// Notes each message's text, and fails for good on `bad`.
#[derive(Clone, Default)]
struct Notes(Log<String>);

impl Notes {
    fn take(&self, messages: &[Message]) -> Result<(), Failure> {
        messages.iter().for_each(|message| self.0.push(message.text().unwrap().to_owned()));
        if messages[0].text()? == "bad" { Err(Failure::permanent("it is bad")) } else { Ok(()) }
    }

    fn every_form(&self) -> [Route; 5] {
        let [blocking, instance] = [self.clone(), self.clone()];
        [
            Route::each_with(TOPIC, self.clone(), async |notes: Self, message, _| notes.take(&[message])),
            Route::each_blocking(TOPIC, move |message, _| blocking.take(&[message])),
            Route::batch_with(TOPIC, self.clone(), async |notes: Self, batch: Batch, _| notes.take(&batch)),
            Route::consumer_with(TOPIC, self.clone(), async |notes, _| Ok(notes)),
            Route::blocking_consumer(TOPIC, move |_| Ok(instance.clone())),
        ]
        .map(|route| route.max_messages(1))
    }

    fn drain(&self, from: &mut usize) -> String {
        self.0.all()[std::mem::replace(from, self.0.len())..].join(" ")
    }
}

impl Consumer for Notes {
    async fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
        self.take(batch)
    }
}

impl BlockingConsumer for Notes {
    fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
        self.take(batch)
    }
}

struct Named(&'static str, Notes);

impl Layer for Named {
    async fn call(&self, call: Call, next: Next) -> Result<(), Failure> {
        self.1.0.push(format!("{}(", self.0));
        let result = next.run(call).await;
        self.1.0.push(if result.is_ok() { ")" } else { "!)" }.into());
        result
    }
}

fn texts(texts: &str) -> Vec<Record> {
    texts.split(' ').map(|text| Record::to(TOPIC).payload(text)).collect()
}

#[tokio::test]
async fn the_apps_layers_are_outside_the_routes_and_all_see_the_result() {
    let (notes, mut seen) = (Notes::default(), 0);
    for route in notes.every_form() {
        let named = |name| Named(name, notes.clone());
        let route = route.layer(named("c")).layer(named("d")).dead_letter_queue(DeadLetterQueue::new("dlq"));
        let harness = Harness::builder(App::builder("shop").layer(named("a")).route(route).layer(named("b")))
            .start()
            .await
            .unwrap();
        harness.send_all(texts("good bad")).await;
        assert_eq!(notes.drain(&mut seen), "a( b( c( d( good ) ) ) ) a( b( c( d( bad !) !) !) !)");
        harness.assert_committed(0, 2);
        harness.assert_dead_lettered(0, [1]);
    }
}

#[tokio::test]
async fn only_the_outermost_result_counts() {
    let judge = async |call: Call, next: Next| match (call.messages()[0].text()?, call.context().attempt()) {
        ("seen", _) => Ok(()),
        ("bad", _) => next.run(call).await.or(Ok(())),
        (_, 1) => next.run(call).await.and(Err("the audit failed".into())),
        _ => next.run(call).await,
    };
    let (notes, mut seen) = (Notes::default(), 0);
    for route in notes.every_form() {
        let harness = Harness::new(route.layer(judge).backoff(Backoff::fixed(SECOND))).await;
        harness.send_all(texts("seen bad audited")).await;
        harness.assert_committed(0, 2);
        harness.advance(2 * SECOND).await;
        harness.assert_committed(0, 3);
        assert_eq!(notes.drain(&mut seen), "bad audited audited");
    }
}

#[tokio::test]
async fn towers_layers_fit_and_a_failure_keeps_its_kind_through_them() {
    let began = Log::default();
    let route = Route::each_with(TOPIC, began.clone(), async |began: Log<Instant>, message: Message, ctx: Context| {
        began.push(Instant::now());
        sleep(if message.text()? == "slow" && ctx.attempt() == 1 { 60 * SECOND } else { SECOND / 10 }).await;
        Notes::default().take(&[message])
    });
    let route = route
        .layer(RateLimitLayer::new(2, SECOND))
        .layer(ConcurrencyLimitLayer::new(1))
        .layer(TimeoutLayer::new(5 * SECOND));
    let harness =
        Harness::new(route.parallel_keys(ParallelKeys::unordered()).dead_letter_queue(DeadLetterQueue::new("dlq")))
            .await;
    harness.send_all(texts("a b c bad slow")).await;
    harness.advance(20 * SECOND).await;
    harness.assert_committed(0, 5);
    harness.assert_dead_lettered(0, [3]);
    let tenths = Vec::from_iter(began.all().iter().map(|at| (*at - began.all()[0]).as_millis() / 100));
    assert_eq!(tenths[..4], [0, 1, 10, 11], "one at a time, and two a second");
    assert!(harness.errors_of(ErrorKind::HANDLER).iter().any(|error| error.to_string().contains("request timed out")));
}

async fn ignore_failures(call: Call, next: Next) -> Result<(), Failure> {
    _ = tokio::time::timeout(SECOND, next.run(call)).await;
    Ok(())
}

#[tokio::test]
async fn no_layer_can_pass_over_a_consumer_that_could_not_be_created() {
    let (notes, is_up) = (Notes::default(), Arc::new(AtomicBool::new(false)));
    let open = async |(notes, is_up): (Notes, Arc<AtomicBool>), _| {
        if is_up.load(SeqCst) { Ok(notes) } else { Err("no database".into()) }
    };
    let harness =
        Harness::new(Route::consumer_with(TOPIC, (notes.clone(), Arc::clone(&is_up)), open).layer(ignore_failures))
            .await;
    harness.send_all(texts("order")).await;
    harness.advance(60 * SECOND).await;
    harness.assert_committed(0, 0);
    is_up.store(true, SeqCst);
    harness.advance(60 * SECOND).await;
    assert_eq!(notes.0.all(), ["order"]);
}

/// Writes its buffer on `flush`, and hangs once on `hang`.
struct Buffer(Vec<Message>, Notes, Arc<AtomicBool>);

impl Consumer for Buffer {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        self.0.extend(batch.iter().cloned());
        match batch[0].text()? {
            "hang" if !self.2.swap(true, SeqCst) => std::future::pending().await,
            "flush" => self.1.take(&std::mem::take(&mut self.0)).and_then(|()| Ok(ctx.mark_as_consumed(&batch[0])?)),
            _ => Ok(()),
        }
    }
}

#[tokio::test]
async fn a_buffer_that_a_layer_has_cancelled_is_read_again() {
    let state = (Notes::default(), Arc::default());
    let route = Route::consumer_with(TOPIC, state.clone(), async |(notes, has_hung), _| {
        Ok(Buffer(Vec::new(), notes, has_hung))
    });
    let harness = Harness::new(route.manual_offsets().max_messages(1).layer(ignore_failures)).await;
    harness.send_all(texts("first hang flush")).await;
    harness.advance(60 * SECOND).await;
    harness.assert_committed(0, 3);
    assert_eq!(state.0.0.all(), ["first", "hang", "flush"]);
}

#[tokio::test]
async fn a_schedules_dispatcher_is_outside_the_apps_layers() {
    let (schedule, refuse) = (Schedule::on("schedule"), async |_: Call, _: Next| Err(Failure::permanent("no tenant")));
    let harness =
        Harness::builder(App::builder("shop").layer(refuse).route(schedule.dispatcher())).start().await.unwrap();
    schedule.send_at(harness.producer(), "one", harness.now(), Record::to("mail").payload("hello")).await.unwrap();
    harness.advance(SECOND).await;
    harness.assert_produced("mail", ["hello"]);
}

async fn try_twice(call: Call, next: Next) -> Result<(), Failure> {
    if tokio::time::timeout(SECOND, next.run(call.clone())).await.is_ok_and(|result| result.is_ok()) {
        return Ok(());
    }
    next.run(call).await
}

/// Loses its buffer in the first flush.
struct Uploader(Vec<Message>, Notes, Arc<AtomicBool>);

impl Consumer for Uploader {
    async fn consume(&mut self, batch: &Batch, ctx: &Context) -> Result<(), Failure> {
        self.0.extend(batch.iter().cloned());
        if batch[0].text()? != "flush" {
            return Ok(());
        }
        let buffer = std::mem::take(&mut self.0);
        if !self.2.swap(true, SeqCst) {
            return Err("the upload failed".into());
        }
        self.1.take(&buffer).and_then(|()| Ok(ctx.mark_as_consumed(&batch[0])?))
    }
}

#[tokio::test]
async fn a_buffer_whose_flush_failed_is_read_again_whatever_a_layer_does() {
    for layer in [|route: Route| route.layer(ignore_failures), |route: Route| route.layer(try_twice)] {
        let state = (Notes::default(), Arc::default());
        let open = async |(notes, has_failed), _| Ok(Uploader(Vec::new(), notes, has_failed));
        let harness =
            Harness::new(layer(Route::consumer_with(TOPIC, state.clone(), open).manual_offsets().max_messages(1)))
                .await;
        harness.send_all(texts("first flush")).await;
        harness.advance(60 * SECOND).await;
        harness.assert_committed(0, 2);
        assert_eq!(state.0.0.all(), ["first", "flush"]);
    }
}

#[tokio::test]
async fn a_transaction_commits_nothing_that_a_failed_call_has_sent() {
    for layer in [|route: Route| route.layer(ignore_failures), |route: Route| route.layer(try_twice)] {
        let route = Route::each_with(
            TOPIC,
            Arc::new(AtomicBool::new(false)),
            async |has_failed: Arc<AtomicBool>, _, ctx: Context| {
                ctx.producer().send(Record::to("out").payload("head")).await?;
                if !has_failed.swap(true, SeqCst) {
                    return Err("the lookup failed".into());
                }
                Ok(_ = ctx.producer().send(Record::to("out").payload("tail")).await?)
            },
        );
        let harness = Harness::new(layer(route.transactional(Transactions::new("shop")))).await;
        harness.send_all(texts("order")).await;
        harness.advance(60 * SECOND).await;
        harness.assert_produced("out", ["head", "tail"]);
    }
}

#[tokio::test]
async fn a_retry_after_a_cancelled_consumer_ends_the_job() {
    let for_ever = async |call: Call, next: Next| {
        while !tokio::time::timeout(SECOND, next.run(call.clone())).await.is_ok_and(|result| result.is_ok()) {}
        Ok(())
    };
    let route = Route::consumer_with(TOPIC, Arc::default(), async |has_hung, _| {
        Ok(Buffer(Vec::new(), Notes::default(), has_hung))
    });
    let harness = Harness::new(route.layer(for_ever)).await;
    harness.send_all(texts("hang")).await;
    harness.advance(60 * SECOND).await;
    harness.assert_committed(0, 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_message_whose_blocking_call_a_layer_has_cancelled_is_not_done() {
    let (fixture, began, (release, released)) = (Fixture::new(1), Log::default(), std::sync::mpsc::channel::<()>());
    fixture.fill(0, 2);
    let (seen, released) = (began.clone(), std::sync::Mutex::new(released));
    let route = Route::each_blocking(&fixture.topic, move |message: Message, ctx: Context| {
        seen.push(message.offset().get());
        if message.offset().get() == 0 && ctx.attempt() == 1 {
            _ = released.lock().unwrap().recv();
        }
        Ok(())
    });
    let running = fixture.app().route(route.layer(ignore_failures)).build().unwrap().start().await.unwrap();
    fixture.caught_up().await;
    drop(release);
    running.stop().await.unwrap();
    assert_eq!(began.all(), [0, 0, 1]);
}

#[tokio::test]
async fn a_stop_does_not_wait_for_the_calls_that_a_rate_limit_holds() {
    let notes = Notes::default();
    let [route, ..] = notes.every_form();
    let harness =
        Harness::new(route.layer(RateLimitLayer::new(2, 3600 * SECOND)).parallel_keys(ParallelKeys::unordered())).await;
    harness.send_all(texts("a b c d e f")).await;
    let began = Instant::now();
    harness.stop().await.unwrap();
    assert_eq!((began.elapsed().as_secs(), notes.0.len()), (0, 2));
    harness.assert_committed(0, 2);
}

#[tokio::test]
async fn a_transaction_commits_one_calls_records_though_a_layer_repeats_a_call_that_succeeded() {
    let has_failed = Arc::new(AtomicBool::new(false));
    let audit = move |call: Call, next: Next| {
        let has_failed = Arc::clone(&has_failed);
        async move {
            next.run(call).await.and(if has_failed.swap(true, SeqCst) {
                Ok(())
            } else {
                Err("the audit failed".into())
            })
        }
    };
    let send = async |_, ctx: Context| Ok(_ = ctx.producer().send(Record::to("out").payload("once")).await?);
    let harness = Harness::new(Route::each(TOPIC, send).transactional("shop").layer(try_twice).layer(audit)).await;
    harness.send_all(texts("order")).await;
    harness.advance(60 * SECOND).await;
    harness.assert_produced("out", ["once"]);
}

#[tokio::test]
async fn a_message_is_not_done_while_a_call_that_a_layer_has_spawned_is_running() {
    let detach =
        async |call: Call, next: Next| Ok(_ = tokio::time::timeout(SECOND, tokio::spawn(next.run(call))).await);
    let harness = Harness::new(Route::each(TOPIC, async |_, _| std::future::pending().await).layer(detach)).await;
    harness.send_all(texts("slow")).await;
    harness.advance(10 * SECOND).await;
    harness.assert_committed(0, 0);
}
