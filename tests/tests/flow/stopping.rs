//! Stops and quiets, by signal and by call.

use std::time::Instant;

use karafka_core::prelude::*;
use karafka_core::{CommandError, ErrorKind, PartitionState, Phase, RunError};
use karafka_tests::{Entry, Fixture, Gate, until, until_eq};

use crate::process::Process;
use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, millis, offsets, revocations, under_each_protocol};

async fn members_that_start_together_and_are_stopped_in_mid_rebalance_all_exit_cleanly(protocol: Protocol) {
    let fixture = Fixture::new(10);
    fixture.fill_all(2000);
    let start = |_| Process::start(&fixture, protocol, &["delay-ms=10", "shutdown-ms=20000"]);
    let mut processes: Vec<_> = (0..5).map(start).collect();
    for process in &processes {
        process.prints("started").await;
    }
    for process in &processes {
        process.signal(libc::SIGTERM);
        // Each signal meets the group at another point of its rebalancing.
        tokio::time::sleep(millis(fastrand::u64(..400))).await;
    }
    let signalled = Instant::now();
    for process in &mut processes {
        process.exits_cleanly().await;
    }
    assert!(signalled.elapsed() < millis(15_000), "a stop waited for its deadline");
    for partition in 0..10 {
        let mut handled: Vec<_> = processes.iter().flat_map(|process| process.handled(partition)).collect();
        handled.sort_unstable();
        assert_eq!(handled, offsets(0..fixture.committed(partition).unwrap_or(0)));
    }
}
under_each_protocol!(members_that_start_together_and_are_stopped_in_mid_rebalance_all_exit_cleanly);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn two_signals_stop_a_long_batch_after_the_current_message() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 500);
    let mut process = Process::start(&fixture, Protocol::Cooperative, &["delay-ms=200", "commit-ms=3600000"]);
    process.prints("began 0 2").await;
    process.signal(libc::SIGTERM);
    process.prints("Stopping").await;
    process.signal(libc::SIGTERM);
    process.exits_cleanly().await;

    let output = process.output.all();
    let after_the_signal = output.iter().skip_while(|line| *line != "Stopping");
    // A call may begin in the moment between the event and the job's being told.
    assert!(after_the_signal.filter(|line| line.starts_with("began")).count() <= 1, "{output:?}");
    let seen = Seen::default();
    let next = Member::start(fixture.app(), seen.route(&fixture.topic)).await;
    fixture.caught_up().await;
    next.stop().await;
    assert_eq!([process.handled(0), seen.of(0)].concat(), offsets(0..500));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_blocked_handler_cannot_hold_up_the_exit() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let settings = ["hang-at=5", "shutdown-ms=3000", "commit-ms=3600000"];
    let mut process = Process::start(&fixture, Protocol::Cooperative, &settings);
    process.prints("began 0 5").await;
    let signalled = Instant::now();
    process.signal(libc::SIGINT);
    let (status, errors) = process.exit().await;
    assert!(signalled.elapsed() < millis(5000), "it took {:?}", signalled.elapsed());
    assert!(status.success() && errors.contains("cancelled lane 0 at offset 5"), "{status}: {errors}");
    assert_eq!(fixture.committed(0), Some(5));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn sigtstp_makes_a_process_quiet() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 500);
    let mut process = Process::start(&fixture, Protocol::Cooperative, &["delay-ms=100", "commit-ms=3600000"]);
    process.prints("began 0 1").await;
    process.signal(libc::SIGTSTP);
    process.prints("Quiet").await;
    let committed = fixture.committed(0).unwrap();
    process.signal(libc::SIGTERM);
    process.exits_cleanly().await;
    assert_eq!(process.handled(0), offsets(0..committed));
}

async fn a_quiet_member_commits_and_stays_in_the_group_without_working(protocol: Protocol) {
    let fixture = Fixture::new(2);
    fixture.fill_all(20);
    let (seen, gate) = (Seen::default(), Gate::default());
    let app = protocol.app(&fixture).commit_interval(HOUR);
    let member = Member::start(app, seen.gated_route(&fixture.topic, 5, &gate)).await;
    until("both handlers", || gate.waiting() == 2).await;
    member.handle.quiet();
    member.reaches(1, PartitionState::Leaving).await;
    assert_eq!(member.handle.phase(), Phase::Quieting);
    gate.open();
    until_eq("the phase", Phase::Quiet, || member.handle.phase()).await;
    assert_eq!([0, 1].map(|partition| fixture.committed(partition)), [Some(6); 2]);
    assert!(revocations(&member.journal).is_empty());
    let health = member.handle.health().await;
    assert!(health.live && !health.ready, "{health:?}");

    // It takes part in rebalances, and leaves alone what they give it.
    let guest = Member::start(protocol.app(&fixture), Seen::default().route(&fixture.topic)).await;
    let moved = guest.owns(1).await[0];
    commit_reaches(&fixture, moved, 20).await;
    guest.stop().await;
    fixture.fill(moved, 5);
    member.owns(2).await;
    member.reaches(moved, PartitionState::Quiet).await;
    let journal = member.stop().await;

    seen.assert_once_each(2, 6);
    assert_eq!([moved, 1 - moved].map(|partition| fixture.committed(partition)), [Some(20), Some(6)]);
    let phases = journal.pick(|entry| if let Entry::Phase(phase) = entry { Some(*phase) } else { None });
    assert_eq!(phases, [Phase::Quieting, Phase::Quiet, Phase::Stopping, Phase::Stopped]);
}
under_each_protocol!(a_quiet_member_commits_and_stays_in_the_group_without_working);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stop_ends_a_quiet_that_waits_for_a_hung_handler() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let gate = Gate::default();
    let app = fixture.app().shutdown_timeout(millis(3000)).commit_interval(HOUR);
    let member = Member::start(app, Seen::default().gated_route(&fixture.topic, 5, &gate)).await;
    until("the handler to hang", || gate.waiting() == 1).await;
    member.handle.quiet();
    member.reaches(0, PartitionState::Leaving).await;
    assert_eq!(member.stop().await.errors(ErrorKind::ABANDONED).len(), 1);
    until("the handler to be cancelled", || gate.waiting() == 0).await;
    assert_eq!(fixture.committed(0), Some(5));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn dropping_the_running_app_commits_and_leaves_a_harmless_handle() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let seen = Seen::default();
    let Member { running, handle, .. } =
        Member::start(fixture.app().commit_interval(HOUR), seen.route(&fixture.topic)).await;
    until_eq("the messages", 10, || seen.len()).await;
    drop(running);
    handle.stopped().await.unwrap();

    assert_eq!((handle.phase(), fixture.committed(0)), (Phase::Stopped, Some(10)));
    assert_eq!(handle.status().await.partitions, []);
    assert!(!handle.health().await.live);
    assert_eq!(handle.partition(&fixture.topic, 0).pause().await, Err(CommandError::Stopped));
    assert!(handle.producer().send(Record::to(&fixture.topic).payload("late")).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_fatal_failure_stops_every_subscription_group_and_commits_what_came_before() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let other =
        Seen::default().route(&fixture.another_topic("other", 1)).consumer_group(format!("{}-2", fixture.group));
    let route = Route::each(&fixture.topic, |message: Message, _| async move {
        if message.offset() == 5 { Err(Failure::fatal("the schema is wrong")) } else { Ok(()) }
    });
    let member = Member::start(fixture.app().commit_interval(HOUR).route(other), route).await;
    let error = member.handle.stopped().await.unwrap_err();
    assert!(error.to_string().contains("offset 5: the schema is wrong"), "{error}");
    let RunError::Fatal(event) = error else { panic!("expected a fatal error") };
    assert_eq!((event.kind(), event.offset()), (karafka_core::ErrorKind::HANDLER, Some(Offset::new(5))));
    assert_eq!((member.handle.phase(), fixture.committed(0)), (Phase::Stopped, Some(5)));
}
