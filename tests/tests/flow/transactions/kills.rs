//! The proof: processes are killed inside their transactions, and Kafka's own client reads the result.

use std::collections::BTreeMap;

use karafka_testing::KafkaTool;
use karafka_tests::{Fixture, Gate, Writer, until};
use rdkafka::producer::BaseRecord;

use super::{Outputs, Place, assert_once_each, copies, place};
use crate::process::Process;
use crate::support::{Protocol, millis};

const KILLS: usize = 30;
const PROCESSES: usize = 3;
const PARTITIONS: i32 = 6;
/// For each partition: far more than is written in the time that the kills take.
const MOST_MESSAGES: i64 = 50_000;

/// The first message of each job whose records the process had in an open transaction, by its last words.
fn holding(process: &Process) -> Vec<Place> {
    let steps = process.output.pick(|line| {
        let (step, rest) = line.split_once(' ')?;
        place(rest).map(|(partition, offset)| (partition, (step == "holding").then_some(offset)))
    });
    BTreeMap::from_iter(steps).into_iter().filter_map(|(partition, offset)| Some((partition, offset?))).collect()
}

/// Writes steadily until `enough` opens, and returns how many messages each partition got.
async fn feed(brokers: String, topic: String, enough: Gate) -> i64 {
    let (writer, mut count) = (Writer::new(&brokers, &[]), 0);
    while !enough.is_open() && count < MOST_MESSAGES {
        (0..PARTITIONS).for_each(|partition| writer.send(BaseRecord::to(&topic).partition(partition)));
        writer.poll();
        count += 1;
        tokio::time::sleep(millis(20)).await;
    }
    writer.flush();
    count
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn through_30_kills_the_java_client_reads_each_output_exactly_once() {
    let (fixture, enough) = (Fixture::new(PARTITIONS), Gate::default());
    let outputs = Outputs::new(&fixture);
    let feeder = tokio::spawn(feed(fixture.kafka.brokers(), fixture.topic.clone(), enough.clone()));
    let to = format!("copy-to={}", outputs.0);
    let settings = [&to, "delay-ms=40", "transaction-ms=2000", "session.timeout.ms=1000"];
    let start = || Process::start(&fixture, Protocol::Cooperative, &settings);
    let mut processes: Vec<_> = (0..PROCESSES).map(|_| start()).collect();

    // A kill counts if a transaction was sure to be open. The process's others are at any stage.
    let (mut hits, mut cut_short) = (0, Vec::new());
    while hits < KILLS {
        let victim = &mut processes[fastrand::usize(..PROCESSES)];
        let lines = victim.output.len() + fastrand::usize(2..12);
        until("the victim to be at work", || victim.output.len() > lines && !holding(victim).is_empty()).await;
        victim.signal(libc::SIGKILL);
        victim.exit().await;
        hits += usize::from(!holding(victim).is_empty());
        cut_short.extend(holding(victim));
        *victim = start();
    }
    enough.open();
    let count = feeder.await.unwrap();
    fixture.caught_up().await;
    drop(processes);

    // A repeat would push an end out of what is read, and a loss would leave the reader waiting.
    let (end, total) = (outputs.end(&fixture), (count * i64::from(PARTITIONS) + 2).to_string());
    let arguments = ["--topic", &outputs.0, "--from-beginning", "--isolation-level", "read_committed"];
    let limits = ["--max-messages", &total, "--timeout-ms", "60000"];
    let printed = fixture.kafka.tool(KafkaTool::ConsoleConsumer, arguments.into_iter().chain(limits)).unwrap();
    assert_once_each(&Vec::from_iter(printed.lines().filter_map(place)), PARTITIONS, count);
    assert_eq!(printed.lines().filter(|line| *line == end).count(), 2);

    let all = outputs.read(&fixture, "read_uncommitted");
    assert_eq!(cut_short.iter().find(|first| copies(&all, **first) < 2), None, "a killed job left no aborted record");
    let (inputs, open) = (count as usize * PARTITIONS as usize, cut_short.len());
    println!(
        "{inputs} messages, {open} transactions cut short by {hits} kills, {} aborted records",
        all.len() - inputs
    );
}
