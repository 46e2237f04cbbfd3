//! The done offsets in commits, on real Kafka: its limit, other tools, and a killed process.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use karafka_core::ErrorKind;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::{Kafka, KafkaTool, StoredCommit};
use karafka_tests::{Fixture, Gate, Journal, Log, eventually, until, until_eq};

use super::keys;
use crate::support::*;

fn last_commit(fixture: &Fixture) -> Option<StoredCommit> {
    fixture.kafka.committed_with_metadata(&fixture.group, &fixture.topic, 0).unwrap()
}

/// The offsets that a commit says are done beyond it, read as the manual says and with none of the
/// framework's code.
fn described(commit: &StoredCommit) -> BTreeSet<i64> {
    const DIGITS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    let runs = std::str::from_utf8(&commit.metadata).unwrap().split('.').find_map(|field| field.strip_prefix('d'));
    let runs = runs.unwrap_or_default();
    let bits: String = runs.chars().map(|digit| format!("{:06b}", DIGITS.find(digit).unwrap())).collect();
    let (mut rest, mut at, mut is_done, mut done) = (&bits[..], commit.offset, false, BTreeSet::new());
    while let Some(zeros) = rest.find('1') {
        let length = i64::from_str_radix(&rest[zeros..=2 * zeros], 2).unwrap();
        done.extend((at..at + length).filter(|_| is_done));
        (rest, at, is_done) = (&rest[2 * zeros + 1..], at + length, !is_done);
    }
    done
}

/// Runs a member that fails nothing to the partition's end. Returns what it handled, and its events.
async fn finish(fixture: &Fixture) -> (Vec<i64>, Journal) {
    let (calls, journal) = (Calls::default(), Journal::default());
    let route = calls.route_for(&fixture.topic, |_, _| async { Ok(()) }).parallel_keys(keys(100));
    let running = start(fixture.app().route(route).observer(journal.clone())).await;
    fixture.caught_up().await;
    running.stop().await.unwrap();
    (calls.done(), journal)
}

/// Returns the errors of its commits.
async fn hold_back_a_random_half(fixture: &Fixture, limit: usize) -> Vec<String> {
    const COUNT: i64 = 50_000;
    fixture.fill(0, COUNT as usize);
    let mut random = fastrand::Rng::with_seed(5);
    let held = Arc::new(BTreeSet::from_iter((100..COUNT).filter(|_| random.bool())));
    let (calls, journal, gate) = (Calls::default(), Journal::default(), Gate::default());
    let state = (Arc::clone(&held), gate.clone());
    let route = calls.route_for(&fixture.topic, move |message, _| {
        let (held, gate) = state.clone();
        async move {
            // So the offset has to move at a time when there is far too much to describe.
            if message.offset() == 0 {
                gate.pass().await;
            }
            if held.contains(&message.offset().get()) { Err(Failure::retry_after(HOUR)) } else { Ok(()) }
        }
    });
    let running = start(fixture.app().route(route.parallel_keys(keys(100))).observer(journal.clone())).await;
    until_eq("a call for each message", COUNT as usize, || calls.len()).await;
    gate.open();
    until_eq("the plain offset", held.first().copied(), || fixture.committed(0)).await;
    let nearly_full = async || last_commit(fixture).filter(|commit| commit.metadata.len() > limit / 4);
    eventually("a commit that describes what fits", nearly_full).await;
    running.stop().await.unwrap();

    let commit = last_commit(fixture).unwrap();
    let skipped = described(&commit);
    assert!(commit.metadata.len() <= limit && !skipped.is_empty() && skipped.is_disjoint(&held));
    let rest = Vec::from_iter((commit.offset..COUNT).filter(|offset| !skipped.contains(offset)));
    assert!(finish(fixture).await.0 == rest, "the next owner handles all that is not described, once");
    journal.errors(ErrorKind::COMMIT).iter().map(ToString::to_string).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn more_holes_than_the_metadata_can_describe_lose_nothing() {
    assert_eq!(hold_back_a_random_half(&Fixture::new(1), 4096).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_broker_with_a_lower_metadata_limit_still_gets_the_offset() {
    let kafka = Kafka::builder().config("offset.metadata.max.bytes", "128").start().unwrap();
    let errors = hold_back_a_random_half(&Fixture::on(Arc::new(kafka), 1), 128).await;
    assert!((1..=6).contains(&errors.len()), "each refusal halves the size: {errors:?}");
    assert!(errors.iter().all(|error| error.contains("offset.metadata.max.bytes")), "{errors:?}");
}

/// Leaves a commit of offset 5, which says that all of 60 messages are done but every fifth.
async fn leave_holes(fixture: &Fixture) -> StoredCommit {
    fixture.fill(0, 60);
    let calls = Calls::default();
    let route = calls.route_for(&fixture.topic, |message, _| async move {
        let held = message.offset().get() > 0 && message.offset().get() % 5 == 0;
        if held { Err(Failure::retry_after(HOUR)) } else { Ok(()) }
    });
    let running = start(fixture.app().route(route.parallel_keys(keys(8)))).await;
    until_eq("a call for each message", 60, || calls.len()).await;
    running.stop().await.unwrap();
    let commit = last_commit(fixture).unwrap();
    assert_eq!((commit.offset, described(&commit)), (5, (5..60).filter(|offset| offset % 5 != 0).collect()));
    commit
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn foreign_or_damaged_metadata_means_a_replay_from_the_committed_offset() {
    let mut fixture = Fixture::new(1);
    let ours = leave_holes(&fixture).await.metadata;
    assert_eq!(finish(&fixture).await.0, Vec::from_iter((5..60).step_by(5)), "whole, it is believed");
    for (name, offset, metadata, warnings) in [
        ("text", 5, &b"written by another tool"[..], 0),
        ("binary", 5, &[0xff, 0xfe, 1, 0x80, 0, 7], 0),
        ("cut", 5, &ours[..ours.len() - 3], 1),
        ("cut-in-the-head", 5, &ours[..13], 1),
        ("moved", 3, &ours, 1),
    ] {
        fixture.group = format!("{}.{name}", fixture.topic);
        fixture.kafka.commit(&fixture.group, &fixture.topic, 0, offset, metadata).unwrap();
        let (handled, journal) = finish(&fixture).await;
        assert_eq!(handled, Vec::from_iter(offset..60), "{name}");
        assert_eq!(journal.errors(ErrorKind::METADATA).len(), warnings, "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_reset_with_kafkas_own_tool_wins_even_to_the_same_offset() {
    let fixture = Fixture::new(1);
    leave_holes(&fixture).await;
    let reset =
        ["--reset-offsets", "--to-offset", "5", "--execute", "--group", &fixture.group, "--topic", &fixture.topic];
    fixture.kafka.tool(KafkaTool::ConsumerGroups, reset).unwrap();
    assert_eq!(finish(&fixture).await.0, Vec::from_iter(5..60));
}

/// A run of the `member` program. Dropping it kills the process.
struct Process {
    child: Child,
    reader: Option<JoinHandle<()>>,
    handled: Log<i64>,
}

impl Process {
    fn start(fixture: &Fixture, settings: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_member"));
        command.args([&fixture.kafka.brokers(), &fixture.group, &fixture.topic]).args(settings);
        // As a static member, its successor takes over without waiting out the session.
        command.args(["parallel-keys=4", "commit-ms=200", "group.instance.id=one"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (lines, handled) = (BufReader::new(child.stdout.take().unwrap()).lines(), Log::default());
        let log = handled.clone();
        let offsets = lines.map_while(Result::ok).filter_map(|line| line.strip_prefix("handled 0 ")?.parse().ok());
        Self { child, handled, reader: Some(std::thread::spawn(move || offsets.for_each(|offset| log.push(offset)))) }
    }

    /// Sends SIGKILL, and returns all that it handled.
    fn kill(self) -> BTreeSet<i64> {
        let handled = self.handled.clone();
        drop(self);
        handled.all().into_iter().collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // They fail only for a child that has ended.
        let _ = (self.child.kill(), self.child.wait(), self.reader.take().map(JoinHandle::join));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn after_a_kill_behind_one_stuck_key_only_work_since_the_last_commit_repeats() {
    const COUNT: i64 = 5000;
    let fixture = Fixture::new(1);
    fixture.fill(0, COUNT as usize);
    let first = Process::start(&fixture, &["hang-at=3", "delay-ms=5"]);
    until("a commit of much work", || last_commit(&fixture).is_some_and(|commit| described(&commit).len() > 300)).await;
    let before = first.kill();
    let commit = last_commit(&fixture).unwrap();
    assert_eq!(commit.offset, 3);

    let second = Process::start(&fixture, &[]);
    fixture.caught_up().await;
    let after = second.kill();
    assert_eq!(after.first(), Some(&3));
    assert!(after.is_disjoint(&described(&commit)), "committed work was repeated");
    assert!(&before | &after == (0..COUNT).collect(), "messages were lost");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_broker_that_stores_no_metadata_gets_the_offsets_of_every_kind_of_route() {
    let kafka = Arc::new(Kafka::builder().config("offset.metadata.max.bytes", "0").start().unwrap());
    let kinds: [fn(Route) -> Route; 3] =
        [|route| route, |route| route.parallel_keys(keys(4)), |route| route.transactional("bare")];
    for kind in kinds {
        let (fixture, calls, journal) = (Fixture::on(Arc::clone(&kafka), 2), Calls::default(), Journal::default());
        for _ in 0..2 {
            fixture.fill_all(10);
            let route = kind(calls.route_for(&fixture.topic, |_, _| async { Ok(()) }));
            let running = start(fixture.app().route(route).observer(journal.clone())).await;
            fixture.caught_up().await;
            running.stop().await.unwrap();
        }
        assert_eq!(calls.len(), 40);
        let reports: Vec<_> = journal.errors(ErrorKind::METADATA).iter().map(ToString::to_string).collect();
        assert!(reports.len() == 2 && reports[0].contains("stores no metadata"), "once for each process: {reports:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_commit_of_version_one_is_believed_and_written_anew_in_version_two() {
    let (kafka, id) = (karafka_tests::shared_kafka(), fastrand::u64(..));
    // The checksum covers the topic's name.
    let _ = kafka.create_topic("orders", 4);
    let fixture = Fixture { kafka, topic: "orders".into(), group: format!("group-{id:x}"), partitions: 4 };
    fixture.fill(3, 110);
    fixture.kafka.commit(&fixture.group, "orders", 3, 100, b"karafka:1:40313375:kT").unwrap();
    let calls = Calls::default();
    let route = calls.route_for("orders", |_, _| async { Err(Failure::retry_after(HOUR)) });
    let running = start(fixture.app().route(route.parallel_keys(keys(4)).assign([3]))).await;
    until("the messages that are left", || calls.len() >= 3).await;
    running.stop().await.unwrap();
    let commit = fixture.kafka.committed_with_metadata(&fixture.group, "orders", 3).unwrap().unwrap();
    assert!(commit.metadata.starts_with(b"karafka:2:"));
    assert_eq!(described(&commit), (101..105).chain(107..110).collect());
    assert_eq!(sorted(calls.begun())[..3], [100, 105, 106]);
}
