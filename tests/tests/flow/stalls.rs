//! Every partition catches up, and none holds up another.

use std::sync::Arc;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind, PartitionState, Phase};
use karafka_testing::Kafka;
use karafka_tests::{Fixture, Gate, Log, Writer, eventually, until, until_eq};
use rdkafka::producer::BaseRecord;

use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, millis, offsets, revocations, under_each_protocol};

/// Puts off, beyond a test's patience, whatever would get a forgotten partition going by chance.
fn without_timers(app: AppBuilder) -> AppBuilder {
    let app = app.commit_interval(HOUR).statistics_interval(HOUR);
    app.consumer_kafka("topic.metadata.refresh.interval.ms", 715_827)
}

/// With such a refresh interval, a member would never get a partition.
#[test]
fn times_that_overflow_in_librdkafka_are_refused() {
    for (name, most) in [
        ("topic.metadata.refresh.interval.ms", 715_827),
        ("metadata.max.age.ms", 2_147_483),
        ("reconnect.backoff.max.ms", 2_147_483),
    ] {
        let app = |value| App::builder("shop").brokers("127.0.0.1:1").kafka(name, value);
        assert!(app(most).route(Seen::default().route("orders")).build().is_ok(), "{name}");
        let error = app(most + 1).route(Seen::default().route("orders")).build().unwrap_err().to_string();
        assert!(error.contains(name) && error.contains(&format!("at most {most}")), "{error}");
    }
}

async fn a_pause_does_not_outlast_the_assignment(protocol: Protocol) {
    let fixture = Fixture::new(2);
    fixture.fill_all(1);
    let seen = Seen::default();
    let route = Route::each_with(&fixture.topic, seen.clone(), |seen, message: Message, ctx| async move {
        seen.note(&message);
        ctx.mark_as_consumed(&message)?;
        Ok(ctx.pause(HOUR)?)
    });
    let resident = Member::start(without_timers(protocol.app(&fixture)), route).await;
    resident.reaches(0, PartitionState::Paused).await;
    resident.reaches(1, PartitionState::Paused).await;
    let guest = Member::start(protocol.app(&fixture), Seen::default().route(&fixture.topic)).await;
    let moved = guest.owns(1).await[0];
    guest.stop().await;

    fixture.fill(moved, 1);
    until_eq("the new message", vec![0, 1], || seen.of(moved)).await;
    resident.stop().await;
}
under_each_protocol!(a_pause_does_not_outlast_the_assignment);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn each_fresh_start_reads_all_of_500_partitions() {
    let fixture = Fixture::new(500);
    fixture.fill_all(1);
    for protocol in Protocol::ALL {
        let (seen, group) = (Seen::default(), format!("{}-{protocol:?}", fixture.group));
        let member = Member::start(protocol.app(&fixture), seen.route(&fixture.topic).consumer_group(&group)).await;
        until_eq("every message", 500, || seen.len()).await;
        member.stop().await;
        seen.assert_once_each(500, 1);
        let commits = fixture.kafka.committed_offsets(&group, &fixture.topic).unwrap();
        assert_eq!(commits.into_values().collect::<Vec<_>>(), [1; 500]);
    }
    fixture.kafka.delete_topic(&fixture.topic).unwrap();
}

async fn steady_traffic_is_all_committed_while_a_member_comes_and_goes(protocol: Protocol) {
    let fixture = Fixture::new(6);
    let (seen, enough) = (Seen::default(), Gate::default());
    let (writer, topic, done) = (Writer::new(&fixture.kafka.brokers(), &[]), fixture.topic.clone(), enough.clone());
    let traffic = tokio::spawn(async move {
        let mut rounds = 0;
        while !done.is_open() {
            (0..6).for_each(|partition| writer.send(BaseRecord::to(&topic).partition(partition).payload(&[0][..])));
            rounds += 1;
            tokio::time::sleep(millis(10)).await;
        }
        writer.flush();
        rounds
    });
    let resident = Member::start(protocol.app(&fixture), seen.route(&fixture.topic)).await;
    resident.owns(6).await;
    for visit in 0..20 {
        let guest = Member::start(protocol.app(&fixture), seen.route(&fixture.topic)).await;
        // Every other visit ends in the middle of the rebalance that it causes.
        if visit % 2 == 0 {
            guest.owns(3).await;
        } else {
            let before = revocations(&resident.journal).len();
            until("a rebalance", || revocations(&resident.journal).len() > before || !guest.journal.is_empty()).await;
        }
        guest.stop().await;
    }
    enough.open();
    let rounds = traffic.await.unwrap();
    fixture.caught_up().await;
    resident.stop().await;
    seen.assert_once_each(6, rounds);
}
under_each_protocol!(steady_traffic_is_all_committed_while_a_member_comes_and_goes);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn each_burst_after_a_lull_is_handled_without_a_later_one_to_wake_the_listener() {
    let fixture = Fixture::new(2);
    let (seen, reports) = (Seen::default(), Log::default());
    let counter = reports.clone();
    let app = without_timers(fixture.app()).statistics_interval(millis(100)).on_event(move |event| {
        if matches!(event, karafka_core::Event::Statistics { .. }) {
            counter.push(());
        }
    });
    let member = Member::start(app, seen.route(&fixture.topic)).await;
    for burst in 1..=6 {
        let lull_ends = reports.len() + 4;
        until("a lull", || reports.len() >= lull_ends).await;
        fixture.fill_all(3);
        until_eq("the burst", burst * 6, || seen.len()).await;
    }
    member.stop().await;
    seen.assert_once_each(2, 18);
}

async fn a_message_that_outlasts_the_poll_interval_costs_no_membership(protocol: Protocol) {
    let fixture = Fixture::new(2);
    let other_topic = fixture.another_topic("blocking", 1);
    fixture.fill(0, 100);
    fixture.write(&other_topic, [(0, "key", "value")]);
    let (seen, blocked, gate) = (Seen::default(), Seen::default(), Gate::default());
    let state = (blocked.clone(), gate.clone());
    let blocking = Route::each_blocking(&other_topic, move |message, _| {
        state.0.note(&message);
        state.1.pass_blocking();
        Ok(())
    });
    let app = protocol.impatient_app(&fixture).route(blocking);
    let member = Member::start(app, seen.gated_route(&fixture.topic, 99, &gate)).await;
    until("both slow calls", || gate.waiting() == 2).await;
    // The length of the calls is what is tested: it is well over the poll interval of 3 s.
    tokio::time::sleep(millis(5000)).await;
    fixture.fill(1, 10);
    commit_reaches(&fixture, 1, 10).await;
    gate.open();
    fixture.caught_up().await;

    assert!(revocations(&member.journal).is_empty());
    member.stop().await;
    assert_eq!((seen.of(0), blocked.of(0)), (offsets(0..100), vec![0]));
}
under_each_protocol!(a_message_that_outlasts_the_poll_interval_costs_no_membership);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_hang_and_a_panic_are_retried_and_then_dead_lettered() {
    for blocks in [false, true] {
        let fixture = Fixture::new(1);
        fixture.fill(0, 12);
        let (seen, gate, letters) = (Seen::default(), Gate::default(), fixture.another_topic("dlq", 1));
        let (noted, held) = (seen.clone(), gate.clone());
        let hangs = move |message: &Message| {
            noted.note(message);
            assert_ne!(message.offset(), 9, "a bug");
            (message.offset() == 7).then(|| held.clone())
        };
        let route = if blocks {
            Route::each_blocking(&fixture.topic, move |message, _| {
                hangs(&message).inspect(|gate| gate.pass_blocking());
                Ok(())
            })
        } else {
            Route::each_with(&fixture.topic, hangs, |hangs, message: Message, _| async move {
                if let Some(gate) = hangs(&message) {
                    gate.pass().await;
                }
                Ok(())
            })
        };
        let route = route.timeout(millis(500)).backoff(Backoff::fixed(millis(10)));
        let route = route.dead_letter_queue(DeadLetterQueue::new(&letters).max_retries(1));
        let member = Member::start(fixture.app(), route).await;
        fixture.caught_up().await;
        let errors = member.stop().await.errors(ErrorKind::HANDLER);
        gate.open();

        assert_eq!(seen.of(0), [0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 9, 10, 11]);
        assert_eq!(fixture.kafka.end_offset(&letters, 0).unwrap(), 2);
        assert_eq!(errors.len(), 4);
        for (error, (offset, cause)) in
            errors.iter().zip([(7, "timed out"), (7, "timed out"), (9, "a bug"), (9, "a bug")])
        {
            assert!(error.offset() == Some(Offset::new(offset)) && error.to_string().contains(cause), "{error}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_blocking_handler_that_keeps_timing_out_leaves_at_most_16_threads() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 3);
    let gate = Gate::default();
    let held = gate.clone();
    let route = Route::each_blocking(&fixture.topic, move |_, _| {
        held.pass_blocking();
        Ok(())
    });
    let member = Member::start(fixture.app(), route.timeout(millis(50)).backoff(Backoff::fixed(millis(10)))).await;
    until("16 calls that hang", || gate.waiting() >= 16).await;
    let errors = || [ErrorKind::HANDLER, ErrorKind::HOOK].map(|kind| member.journal.errors(kind)).concat();
    let before = errors().len();
    until("five more attempts", || errors().len() >= before + 5).await;
    assert_eq!(gate.waiting(), 16);
    assert!(errors().iter().any(|error| error.to_string().contains("16 calls that timed out have still not returned")));

    gate.open();
    fixture.caught_up().await;
    member.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stuck_topic_with_a_backlog_beyond_the_budget_does_not_hold_up_another() {
    let fixture = Fixture::new(4);
    let fast_topic = fixture.another_topic("fast", 1);
    fixture.write(&fixture.topic, (0..8000).map(|n| (n % 4, "key", [b'x'; 1000])));
    let (slow, fast, gate) = (Seen::default(), Seen::default(), Gate::default());
    let app = without_timers(fixture.app()).memory_budget(1 << 20).route(fast.route(&fast_topic));
    let member = Member::start(app, slow.gated_route(&fixture.topic, 0, &gate)).await;
    until("the slow topic to be stuck", || gate.waiting() == 4).await;
    for count in 1..=5 {
        fixture.write(&fast_topic, [(0, "key", "value")]);
        until_eq("the fast message", count, || fast.len()).await;
    }
    gate.open();
    until_eq("the backlog", 8000, || slow.len()).await;
    member.stop().await;
    slow.assert_once_each(4, 2000);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn under_a_tiny_budget_every_partition_gets_turns() {
    let fixture = Fixture::new(24);
    fixture.write(&fixture.topic, (0..24 * 200).map(|n| (n / 200, "key", [b'x'; 500])));
    let (seen, hurry) = (Seen::default(), Gate::default());
    let state = (seen.clone(), hurry.clone());
    let route = Route::batch_with(&fixture.topic, state, |(seen, hurry), batch: Batch, _| async move {
        for message in &batch {
            seen.note(message);
            if !hurry.is_open() {
                tokio::time::sleep(millis(50)).await;
            }
        }
        Ok(())
    });
    let member = Member::start(fixture.app().memory_budget(64 << 10), route).await;
    let counts = || (0..24).map(|partition| seen.of(partition).len());
    until("three messages of each partition", || counts().all(|count| count >= 3)).await;
    assert!(counts().all(|count| count < 200), "one partition ended before another had its turn");
    hurry.open();
    fixture.caught_up().await;
    member.stop().await;
    seen.assert_once_each(24, 200);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn members_go_on_after_an_outage_that_outlasts_their_session() {
    let kafka = Arc::new(Kafka::start().unwrap());
    let mut groups = Vec::new();
    for protocol in Protocol::ALL {
        let (fixture, seen, gate) = (Fixture::on(Arc::clone(&kafka), 2), Seen::default(), Gate::default());
        fixture.fill_all(100);
        let member = Member::start(protocol.impatient_app(&fixture), seen.gated_route(&fixture.topic, 50, &gate)).await;
        commit_reaches(&fixture, 0, 50).await;
        commit_reaches(&fixture, 1, 50).await;
        groups.push((fixture, seen, gate, member));
    }
    // This one keeps its session, and has neither traffic nor statistics to tell it that the broker is back.
    let idle = Fixture::on(Arc::clone(&kafka), 1);
    let app = idle.app().statistics_interval(millis(0)).consumer_kafka("session.timeout.ms", 120_000);
    let idler = Member::start(app, Seen::default().route(&idle.topic)).await;
    idler.reaches(0, PartitionState::Idle).await;

    kafka.kill_broker(0).unwrap();
    groups.iter().for_each(|(_, _, gate, _)| gate.open());
    until("a session to end", || revocations(&groups[0].3.journal).contains(&true)).await;
    for member in groups.iter().map(|(.., member)| member).chain([&idler]) {
        let health =
            eventually("the outage to show", async || Some(member.handle.health().await).filter(|it| !it.ready));
        assert!(health.await.live);
    }

    kafka.start_broker(0).unwrap();
    for (fixture, seen, _, member) in groups {
        fixture.fill_all(10);
        fixture.caught_up().await;
        eventually("readiness", async || member.handle.health().await.ready.then_some(())).await;
        assert_eq!(member.handle.phase(), Phase::Running);
        let journal = member.stop().await;
        assert!(journal.errors(ErrorKind::OUT_OF_RANGE).is_empty());
        for partition in 0..2 {
            let mut all = seen.of(partition);
            assert!(all[50..].iter().all(|offset| *offset >= 50), "a repeat from before the commit: {all:?}");
            all.sort_unstable();
            all.dedup();
            assert_eq!(all, offsets(0..110));
        }
    }
    eventually("the idle member's readiness", async || idler.handle.health().await.ready.then_some(())).await;
    idler.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_kip_848_member_whose_heartbeat_timed_out_joins_again_without_repeats() {
    let kafka = Arc::new(Kafka::start().unwrap());
    let mut groups = Vec::new();
    for instance in [None, Some("static-1")] {
        let (fixture, seen) = (Fixture::on(Arc::clone(&kafka), 2), Seen::default());
        fixture.fill_all(10);
        let app = instance.into_iter().fold(fixture.app_of_kip_848(), |app, id| app.kafka("group.instance.id", id));
        let member = Member::start(app, seen.route(&fixture.topic)).await;
        fixture.caught_up().await;
        groups.push((revocations(&member.journal).len(), fixture, seen, member));
    }

    // librdkafka looks for requests that have timed out once a second.
    kafka.freeze_broker(0, millis(2500)).unwrap();
    for (before, fixture, seen, member) in groups {
        until("it gives its partitions up", || revocations(&member.journal).len() >= before + 2).await;
        fixture.fill_all(10);
        fixture.caught_up().await;
        seen.assert_once_each(2, 20);
        assert!(!revocations(&member.stop().await).contains(&true));
    }
}
