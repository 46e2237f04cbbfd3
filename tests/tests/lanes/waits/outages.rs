//! An outage costs few calls and no good message, and bad messages don't pass for one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use karafka_core::ErrorKind;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;

use super::{DAY, MINUTE, Service};
use crate::support::*;

fn with_letters(route: Route, retries: u32) -> Route {
    route.backoff(Backoff::default()).dead_letter_queue(DeadLetterQueue::new("dlq").max_retries(retries))
}

fn calling(service: &Service, failure: Failure) -> impl Fn() -> Result<(), Failure> + Clone + Send + Sync + 'static {
    let service = service.clone();
    move || if service.is_down() { Err(failure.clone()) } else { Ok(()) }
}

#[tokio::test]
async fn two_minutes_cost_5000_keys_under_1000_calls_and_no_dead_letter() {
    let (calls, service, count) = (Calls::default(), Service::default(), Arc::new(AtomicUsize::new(0)));
    let billing = service.clone();
    let route = calls.route(move |_, _| {
        let (billing, call) = (billing.clone(), count.fetch_add(1, SeqCst));
        async move {
            tokio::time::sleep(millis(5)).await;
            fail_if(billing.is_down() || call.is_multiple_of(50))
        }
    });
    let harness = Harness::new(with_letters(route.parallel_keys(ParallelKeys::by_key()), 5)).await;
    let began = harness.now();
    harness.send_all(distinct(5000)).await;
    harness.advance(2 * MINUTE).await;
    assert!(calls.len() <= 1000, "{} calls", calls.len());
    let [outage] = &harness.outages()[..] else { panic!("{:?}", harness.outages()) };
    assert_eq!(
        (outage.route.as_str(), outage.error.as_str(), outage.recovering),
        (TOPIC, "the database is away", false)
    );
    assert!(outage.since < began + SECOND && outage.next_probe.is_some_and(|wait| wait <= SECOND), "{outage:?}");

    service.mend();
    harness.advance(MINUTE).await;
    harness.assert_committed(0, 5000);
    assert_eq!((harness.dead_letters().len(), harness.outages().len()), (0, 0));
    assert_eq!(harness.errors_of(ErrorKind::OUTAGE).len(), 1);
}

struct Blocking<F>(F);

impl<F: Fn() -> Result<(), Failure> + Send + 'static> BlockingConsumer for Blocking<F> {
    fn consume(&mut self, _: &Batch, _: &Context) -> Result<(), Failure> {
        self.0()
    }
}

/// Each form of handler, with each way of scheduling.
fn routes(call: impl Fn() -> Result<(), Failure> + Clone + Send + Sync + 'static) -> Vec<(String, Route)> {
    let (each, batch, blocking) = (call.clone(), call.clone(), call);
    let forms = [
        ("each", Route::each(TOPIC, move |_: Message, _: Context| std::future::ready(each()))),
        ("batch", Route::batch(TOPIC, move |_: Batch, _: Context| std::future::ready(batch()))),
        ("blocking", Route::blocking_consumer(TOPIC, move |_: Lane| Ok(Blocking(blocking.clone())))),
    ];
    let scheduled = |(form, route): (&str, Route)| {
        [
            (format!("{form} on one lane"), route.clone()),
            (format!("{form} on lanes"), route.clone().virtual_partitions(VirtualPartitions::by_key())),
            (format!("{form} with parallel keys"), route.parallel_keys(ParallelKeys::by_key())),
        ]
    };
    forms.into_iter().flat_map(scheduled).collect()
}

#[tokio::test]
async fn every_form_loses_at_most_ten_to_the_dead_letter_queue_and_none_if_it_says_unavailable() {
    let cases = [(Failure::retryable("500"), 10), (Failure::unavailable("503"), 0)];
    for ((failure, most), index) in cases.iter().flat_map(|case| (0..9).map(move |index| (case, index))) {
        let service = Service::default();
        let (name, route) = routes(calling(&service, failure.clone())).swap_remove(index);
        let harness = Harness::builder(app(with_letters(route, 0))).partitions(3).start().await.unwrap();
        harness.send_all(distinct(300)).await;
        harness.advance(2 * MINUTE).await;
        assert_eq!(harness.outages().len(), 1, "{name}");
        service.mend();
        harness.advance(MINUTE).await;
        assert!(harness.dead_letters().len() <= *most, "{name}, {failure}: {}", harness.dead_letters().len());
        let committed: i64 = (0..3).map(|partition| harness.committed(partition).unwrap().get()).sum();
        assert_eq!((committed, harness.outages().len()), (300, 0), "{name}, {failure}");
    }
}

#[tokio::test]
async fn a_lone_bad_message_gets_exactly_its_retries() {
    for parallel in [false, true] {
        let calls = Calls::default();
        let route = with_letters(calls.route(|offset, _| std::future::ready(fail_if(offset == 3))), 12);
        let harness = Harness::new(if parallel { route.parallel_keys(ParallelKeys::by_key()) } else { route }).await;
        harness.send_all(distinct(4)).await;
        harness.advance(9 * MINUTE).await;
        assert_eq!(calls.attempts(3), Vec::from_iter(1..=13));
        harness.assert_dead_lettered(0, [3]);
        assert!(harness.errors_of(ErrorKind::OUTAGE).is_empty());
    }
}

#[tokio::test]
async fn a_run_of_bad_messages_holds_up_no_good_key_and_is_dead_lettered() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| std::future::ready(fail_if(offset < 60)));
    let harness = Harness::new(with_letters(route.parallel_keys(ParallelKeys::by_key().concurrency(4)), 2)).await;
    harness.send_all(distinct(1000)).await;
    harness.advance(5 * SECOND).await;
    assert_eq!(calls.done(), Vec::from_iter(60..1000));
    harness.advance(MINUTE).await;
    harness.assert_committed(0, 1000);
    assert_eq!((harness.dead_letters().len(), harness.outages().len()), (60, 0));
}

#[tokio::test]
async fn a_backoff_that_may_grow_to_hours_ends_soon_after_the_outage() {
    for failure in [Failure::retryable("500"), Failure::unavailable("503")] {
        let service = Service::default();
        let call = calling(&service, failure);
        let route = with_letters(Calls::default().route(move |_, _| std::future::ready(call())), 5);
        let harness = Harness::new(route.backoff(Backoff::exponential(SECOND, 6 * HOUR))).await;
        harness.send_all(distinct(100)).await;
        harness.advance(HOUR).await;
        service.mend();
        harness.advance(MINUTE).await;
        harness.assert_committed(0, 100);
    }
}

#[tokio::test]
async fn deferred_messages_that_come_due_in_an_outage_are_probes_too() {
    let (calls, service) = (Calls::default(), Service::default());
    let billing = service.clone();
    // Every other message succeeds, so the first failures are no outage.
    let route = calls.route(move |offset, _| std::future::ready(fail_if(offset % 2 == 0 && billing.is_down())));
    let route = route.backoff(Backoff::fixed(HOUR)).parallel_keys(ParallelKeys::by_key().concurrency(1));
    let harness = Harness::new(route.defer(Defer::to("deferred"))).await;
    harness.send_all(distinct(6000)).await;
    harness.advance(MINUTE).await;
    assert_eq!((calls.len(), harness.status(0).unwrap().deferred), (6000, 3000));
    harness.advance(HOUR + MINUTE).await;
    assert!(calls.len() < 6500, "{}", calls.len());
    service.mend();
    harness.advance(HOUR + MINUTE).await;
    assert_eq!(calls.done().len(), 6000);
}

#[tokio::test]
async fn calls_ramp_up_after_the_first_success() {
    let (calls, service) = (Calls::default(), Service::default());
    let call = calling(&service, Failure::unavailable("503"));
    let route = calls.route(move |_, _| {
        let result = call();
        async move {
            work(u32::from(result.is_ok())).await;
            result
        }
    });
    let harness = Harness::new(route.parallel_keys(ParallelKeys::by_key().concurrency(200))).await;
    harness.send_all(distinct(5000)).await;
    harness.advance(MINUTE).await;
    service.mend();
    harness.advance(2 * SECOND).await;
    assert!((1..20).contains(&calls.running().len()), "{}", calls.running().len());
    harness.advance(10 * SECOND).await;
    assert_eq!(calls.running().len(), 200);
}

#[tokio::test]
async fn an_outage_lasts_while_its_messages_are_deferred() {
    let (soon, by_default) = (Defer::to("deferred").after(10 * SECOND), Defer::to("deferred"));
    let waits = [(Backoff::exponential(SECOND, HOUR), soon), (Backoff::fixed(7 * MINUTE), by_default)];
    for (backoff, defer) in waits {
        for (failure, messages) in [(Failure::unavailable("503"), 1), (Failure::retryable("500"), 12)] {
            let (calls, service, case) = (Calls::default(), Service::default(), format!("{backoff:?}, {failure}"));
            let call = calling(&service, failure);
            let route = calls.route(move |_, _| std::future::ready(call())).parallel_keys(ParallelKeys::by_key());
            let harness = Harness::new(route.backoff(backoff).defer(defer.clone())).await;
            harness.send_all(distinct(messages)).await;
            harness.advance(HOUR).await;

            assert!(harness.status(0).unwrap().deferred > 0, "{case}");
            let [outage] = &harness.outages()[..] else { panic!("{case}: {:?}", harness.outages()) };
            assert!(outage.age > HOUR - MINUTE && !outage.recovering, "{case}: {outage:?}");
            assert!(outage.next_probe.is_some_and(|wait| wait <= 7 * MINUTE), "{case}: {outage:?}");
            assert_eq!(harness.errors_of(ErrorKind::OUTAGE).len(), 1, "{case}");

            service.mend();
            harness.advance(8 * MINUTE).await;
            assert_eq!((calls.done().len(), harness.outages().len()), (messages, 0), "{case}");
        }
    }
}

/// Offset 0 has met an outage, and is deferred for an hour. The others get what `call` returns.
async fn after_a_deferred_outage(calls: &Calls, call: fn(i64) -> Result<(), Failure>) -> Harness {
    let route = calls.route(move |offset, _| {
        std::future::ready(if offset == 0 { Err(Failure::unavailable("503")) } else { call(offset) })
    });
    let harness = Harness::new(with_letters(route, 0).backoff(Backoff::fixed(HOUR)).defer(Defer::to("deferred"))).await;
    harness.send(Record::to(TOPIC).key("first")).await;
    harness.advance(10 * SECOND).await;
    assert_eq!((harness.status(0).unwrap().deferred, harness.outages().len()), (1, 1));
    harness
}

#[tokio::test]
async fn a_deferred_outage_slows_nothing_and_ends_with_its_last_message() {
    let calls = Calls::default();
    let harness = after_a_deferred_outage(&calls, |_| Err(Failure::retry_after(DAY))).await;
    harness.send_all(distinct(100)).await;
    assert_eq!((calls.len(), harness.outages().len()), (101, 1));
    harness.partition(0).skip(0).await.unwrap();
    harness.settle().await;
    assert_eq!((harness.status(0).unwrap().deferred, harness.outages().len()), (100, 0));
}

#[tokio::test]
async fn a_deferred_outage_guards_no_bad_message_and_ends_with_a_success() {
    let calls = Calls::default();
    let harness = after_a_deferred_outage(&calls, |offset| fail_if(offset == 1)).await;
    harness.send_all(distinct(100)).await;
    harness.assert_dead_lettered(0, [1]);
    harness.assert_committed(0, 101);
    harness.advance(10 * SECOND).await;
    assert_eq!((harness.status(0).unwrap().deferred, harness.outages().len()), (1, 0));
}

#[tokio::test]
async fn a_deferred_outage_outlasts_a_seek_and_prolongs_no_later_one() {
    let call = |offset| if offset == 2 { Err(Failure::unavailable("503")) } else { Ok(()) };
    let harness = after_a_deferred_outage(&Calls::default(), call).await;
    harness.partition(0).seek(karafka_core::Offset::new(0)).await.unwrap();
    harness.advance(MINUTE).await;
    assert_eq!(harness.outages().len(), 1);

    for (key, outages) in [("succeeds", 0), ("fails", 1)] {
        harness.send(Record::to(TOPIC).key(key)).await;
        harness.advance(MINUTE).await;
        assert_eq!(harness.outages().len(), outages, "{key}");
    }
    harness.partition(0).skip(2).await.unwrap();
    harness.settle().await;
    assert_eq!((harness.status(0).unwrap().deferred, harness.outages().len()), (1, 0));
}

#[tokio::test]
async fn calls_that_start_in_a_deferred_outage_and_hang_do_not_widen_the_ramp() {
    let calls = Calls::default();
    let route = calls.route(|offset, _| async move {
        match offset {
            0 | 101 => return Err(Failure::unavailable("503")),
            1..=100 => tokio::time::sleep(MINUTE).await,
            _ => work(1).await,
        }
        Ok(())
    });
    let route = route.backoff(Backoff::fixed(HOUR)).parallel_keys(ParallelKeys::by_key().concurrency(200));
    let harness = Harness::new(route.defer(Defer::to("deferred"))).await;
    harness.send(Record::to(TOPIC).key("first")).await;
    harness.advance(10 * SECOND).await;
    harness.send_all(distinct(102)).await;
    harness.advance(20 * SECOND).await;
    assert_eq!((calls.done(), calls.running().len(), harness.outages().len()), (vec![102], 100, 0));
}
