//! Brokers and members that die, freeze or never answer.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Instant;

use karafka_core::prelude::*;
use karafka_core::{ErrorKind, Phase};
use karafka_testing::Kafka;
use karafka_tests::{Fixture, Gate, eventually, until, until_eq};

use crate::process::Process;
use crate::support::{HOUR, Member, Protocol, Seen, commit_reaches, millis, offsets, under_each_protocol};

/// Processes of each protocol with progress that isn't committed, and 2 s for a stop.
async fn with_progress_to_commit(fixtures: &[Fixture; 3]) -> Vec<Process> {
    let mut processes = Vec::new();
    for (protocol, fixture) in Protocol::ALL.into_iter().zip(fixtures) {
        fixture.fill(0, 10);
        let process = Process::start(fixture, protocol, &["commit-ms=3600000", "shutdown-ms=2000"]);
        process.prints("handled 0 9").await;
        processes.push(process);
    }
    processes
}

async fn exit_in_time_saying_that_the_last_commit_failed(processes: Vec<Process>) {
    let signalled = Instant::now();
    processes.iter().for_each(|process| process.signal(libc::SIGTERM));
    for mut process in processes {
        let (status, errors) = process.exit().await;
        assert!(signalled.elapsed() < millis(4000), "it took {:?}", signalled.elapsed());
        assert_eq!(status.code(), Some(1), "{errors}");
        assert!(
            errors.lines().any(|line| line.starts_with("Error") && line.contains("last commit failed")),
            "{errors}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn with_the_broker_frozen_or_gone_a_process_exits_in_time_and_says_that_the_last_commit_failed() {
    let kafka = Arc::new(Kafka::start().unwrap());
    // A broker that has just thawed may refuse new topics.
    let [first, second] = [(); 2].map(|()| Protocol::ALL.map(|_| Fixture::on(Arc::clone(&kafka), 1)));
    let processes = with_progress_to_commit(&first).await;
    let frozen = Arc::clone(&kafka);
    let thaw = tokio::task::spawn_blocking(move || frozen.freeze_broker(0, millis(5000)));
    let unanswered = async || {
        let (kafka, topic) = (Arc::clone(&kafka), first[0].topic.clone());
        tokio::time::timeout(millis(300), tokio::task::spawn_blocking(move || kafka.end_offset(&topic, 0))).await.err()
    };
    eventually("the broker to fall silent", unanswered).await;
    exit_in_time_saying_that_the_last_commit_failed(processes).await;
    thaw.await.unwrap().unwrap();

    let processes = with_progress_to_commit(&second).await;
    kafka.kill_broker(0).unwrap();
    exit_in_time_saying_that_the_last_commit_failed(processes).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_app_that_has_never_reached_a_broker_stops_without_waiting_for_its_deadline() {
    // It takes connections, and answers nothing.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    for protocol in ["classic", "consumer"] {
        let app = App::builder("shop").brokers(silent.local_addr().unwrap().to_string()).shutdown_timeout(HOUR);
        let member =
            Member::start(app.consumer_kafka("group.protocol", protocol), Seen::default().route("orders")).await;
        assert!(!member.handle.health().await.ready);
        member.handle.stop();
        until_eq("the phase", Phase::Stopped, || member.handle.phase()).await;
        member.stop().await;
    }
}

async fn a_process_that_wakes_after_its_session_moves_no_commit_back_and_joins_again(protocol: Protocol) {
    let fixture = Fixture::new(1);
    fixture.fill(0, 1000);
    let mut sleeper = Process::start(&fixture, protocol, &["delay-ms=100"]);
    sleeper.prints("handled 0 3").await;
    sleeper.signal(libc::SIGSTOP);
    let seen = Seen::default();
    let heir = Member::start(protocol.impatient_app(&fixture), seen.route(&fixture.topic)).await;
    fixture.caught_up().await;
    heir.stop().await;
    let (frozen_at, taken_from) = (sleeper.handled(0).len() as i64, seen.of(0)[0]);
    assert!(taken_from <= frozen_at && seen.of(0) == offsets(taken_from..1000));

    fixture.fill(0, 2);
    sleeper.signal(libc::SIGCONT);
    until("the new messages", || {
        assert!(fixture.committed(0) >= Some(1000), "the commit went back");
        fixture.committed(0) == Some(1002)
    })
    .await;
    sleeper.signal(libc::SIGTERM);
    sleeper.exits_cleanly().await;
    // It goes on with its old batch only until it hears of the loss.
    let (old, new): (Vec<_>, Vec<_>) = sleeper.handled(0).into_iter().partition(|offset| *offset < 1000);
    assert!(old.len() < 500 && old.is_sorted_by(|a, b| a < b), "{old:?}");
    assert_eq!(new, [1000, 1001]);
}
under_each_protocol!(a_process_that_wakes_after_its_session_moves_no_commit_back_and_joins_again);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn when_the_coordinator_and_the_leader_move_nothing_is_repeated_and_no_commit_goes_back() {
    let kafka = Arc::new(Kafka::builder().brokers(2).config("offsets.topic.num.partitions", "2").start().unwrap());
    let (topic, mut groups) = (Fixture::on(Arc::clone(&kafka), 2), Vec::new());
    topic.fill_all(100);
    for protocol in Protocol::ALL {
        // Names that differ by one in their last character have different coordinators.
        for last in ['a', 'b'] {
            let (kafka, group) = (Arc::clone(&kafka), format!("{protocol:?}-{last}"));
            let fixture = Fixture { kafka, group, topic: topic.topic.clone(), partitions: 2 };
            let (seen, gate) = (Seen::default(), Gate::default());
            let member = Member::start(protocol.app(&fixture), seen.gated_route(&fixture.topic, 50, &gate)).await;
            groups.push((fixture, seen, gate, member));
        }
    }
    for (fixture, ..) in &groups {
        commit_reaches(fixture, 0, 50).await;
        commit_reaches(fixture, 1, 50).await;
    }

    kafka.stop_broker(0).unwrap();
    groups.iter().for_each(|(_, _, gate, _)| gate.open());
    topic.fill_all(10);
    for (fixture, seen, _, member) in groups {
        fixture.caught_up().await;
        let journal = member.stop().await;
        seen.assert_once_each(2, 110);
        assert!(journal.commits(0).is_sorted() && journal.commits(1).is_sorted());
        assert!(journal.errors(ErrorKind::OUT_OF_RANGE).is_empty());
    }
}
