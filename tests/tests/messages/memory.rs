//! The resident memory of a whole process, against the formula in the manual.
#![cfg(target_os = "linux")]

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use karafka_core::{Event, Offset, PauseReason};
use karafka_tests::{Fixture, Log, TIMEOUT, Writer, until};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use crate::support::*;

const MIB: usize = 1 << 20;
const BUDGET: usize = 8 * MIB;
/// What `fetch.max.bytes` is with that budget.
const FETCH: usize = MIB;

/// A run of the `member` program. Dropping it kills the process.
struct Member(Child);

impl Member {
    /// A figure in bytes from the kernel's account of it.
    fn memory(&self, name: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).expect("the member is running");
        line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().unwrap() * 1024
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // They fail only for a child that has ended.
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Runs a member until its lines add up to `total`, by what `progress` makes of each. Its memory
/// must stay under the ceiling, and not grow from the first half of that to the last quarter.
/// `expansion` is the compression ratio, and more for messages of under 100 bytes.
fn stays_flat(
    fixture: &Fixture,
    settings: &[&str],
    expansion: usize,
    total: usize,
    mut progress: impl FnMut(&str) -> usize,
) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_member"));
    let group = format!("{}.{}", fixture.group, fastrand::u32(..));
    command.args([&fixture.kafka.brokers(), &group, &fixture.topic, &format!("budget={BUDGET}")]).args(settings);
    let mut member =
        Member(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let (output, (sender, lines)) = (BufReader::new(member.0.stdout.take().unwrap()), std::sync::mpsc::sync_channel(0));
    std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));

    let (mut done, mut quarters) = (0, [0; 4]);
    while done < total {
        let step = progress(&lines.recv_timeout(TIMEOUT).expect("the member makes progress"));
        if step > 0 {
            let quarter = &mut quarters[4 * done / total];
            *quarter = member.memory("RssAnon:").max(*quarter);
            done += step;
        }
    }
    let unpacked = 4 * FETCH * expansion;
    let ceiling = 20 * MIB + 3 * BUDGET + unpacked;
    // An unoptimised program's own code is several times that of the build which the formula is for.
    let peak = member.memory("VmHWM:") - member.memory("RssFile:");
    let figures = format!("a peak of {} MiB; by quarter {:?}", peak / MIB, quarters.map(|bytes| bytes / MIB));
    println!("{figures}");
    assert!(peak <= ceiling, "over the ceiling of {} MiB: {figures}", ceiling / MIB);
    // Responses that are being unpacked come and go.
    assert!(quarters[3] <= quarters[0].max(quarters[1]) + BUDGET + unpacked, "it grows: {figures}");
}

/// The partition and the size, if a member's line tells of a batch.
fn batch_of(line: &str) -> Option<(usize, usize)> {
    let (partition, size) = line.strip_prefix("batch ")?.split_once(' ')?;
    partition.parse().ok().zip(size.parse().ok())
}

/// A slow handler works through `count` messages in each partition, but hangs on the first `hung`
/// partitions, whose queues stay full. So the others get to their ends only if turns go round.
fn works_off_a_backlog(fixture: &Fixture, count: usize, hung: usize, delay: Duration, expansion: usize) {
    let settings = [format!("batch-ms={}", delay.as_millis()), format!("hung-partitions={hung}")];
    let mut handled = vec![0; fixture.partitions as usize];
    stays_flat(fixture, &[&settings[0], &settings[1]], expansion, count * (handled.len() - hung), |line| {
        let Some((partition, size)) = batch_of(line) else { return 0 };
        handled[partition] += size;
        if partition < hung { 0 } else { size }
    });
    fixture.kafka.delete_topic(&fixture.topic).unwrap();
    assert!(handled[..hung].iter().all(|size| *size > 0) && handled[hung..].iter().all(|size| *size == count));
}

/// Writes `count` records to each partition, in batches of `batch` bytes before compression.
fn fill<'a>(fixture: &'a Fixture, count: usize, batch: usize, codec: &str, record: impl Fn(Raw<'a>) -> Raw<'a>) {
    let batch = batch.to_string();
    let properties = [("compression.type", codec), ("batch.size", &batch), ("queue.buffering.max.kbytes", "65536")];
    let writer = Writer::new(&fixture.kafka.brokers(), &properties);
    for partition in 0..fixture.partitions {
        (0..count).for_each(|_| writer.send(record(BaseRecord::to(&fixture.topic).partition(partition))));
    }
    writer.flush();
}

type Raw<'a> = BaseRecord<'a, [u8], [u8]>;

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_thousand_partitions_of_small_messages_stay_under_the_ceiling_and_all_get_turns() {
    let (fixture, value) = (Fixture::new(1000), [b'x'; 1000]);
    fill(&fixture, 160, 16_000, "none", |record| record.payload(&value));
    // No handler returns, so each turn ends with a full queue, which must be freed.
    let mut served = BTreeSet::new();
    stays_flat(&fixture, &["batch-ms=0", "hung-partitions=1000"], 1, 1000, |line| {
        batch_of(line).is_some_and(|(partition, _)| served.insert(partition)).into()
    });
    fixture.kafka.delete_topic(&fixture.topic).unwrap();
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_hundred_partitions_of_large_compressed_messages_stay_under_the_ceiling_and_all_get_turns() {
    const RATIO: usize = 16;
    let (fixture, mut value) = (Fixture::new(100), vec![0; 1_000_000]);
    fastrand::fill(&mut value[..1_000_000 / RATIO]);
    fill(&fixture, 8, 1_000_000, "lz4", |record| record.payload(&value));
    works_off_a_backlog(&fixture, 8, 2, Duration::from_millis(20), RATIO);
}

/// librdkafka's limit on a queue counts only values.
#[test]
#[ignore = "needs Java; run tests/run"]
fn huge_keys_and_headers_count_though_their_values_are_empty() {
    let (fixture, bulk) = (Fixture::new(3), vec![b'x'; 100_000]);
    let headers = || OwnedHeaders::new().insert(Header { key: "bulk", value: Some(&bulk) });
    fill(&fixture, 500, 1_000_000, "none", |record| record.key(&bulk).headers(headers()).payload(&[]));
    works_off_a_backlog(&fixture, 500, 1, Duration::from_millis(10), 1);
}

/// A fetch holds far more of these than of any others, and each costs librdkafka the same.
#[test]
#[ignore = "needs Java; run tests/run"]
fn a_million_empty_messages_stay_under_the_ceiling() {
    let fixture = Fixture::new(32);
    fill(&fixture, 32_000, 16_000, "none", |record| record);
    works_off_a_backlog(&fixture, 32_000, 2, Duration::from_millis(5), 100 / 10);
}

fn attempts(line: &str) -> usize {
    usize::from(line == "began 0 0")
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn a_backlog_of_one_stuck_key_among_others_fills_the_budget_and_no_more() {
    let fixture = Fixture::new(1);
    let key = |number: usize| if number.is_multiple_of(10) { 0 } else { number }.to_string();
    fixture.write(&fixture.topic, (0..20_000).map(|number| (0, key(number), [b'x'; 10_000])));
    stays_flat(&fixture, &["fail-at=0", "parallel-keys=8"], 1, 300, attempts);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn memory_stays_flat_while_the_first_of_a_million_messages_fails() {
    let (fixture, reports) = (Fixture::new(1), Log::default());
    fixture.write(&fixture.topic, std::iter::repeat_n((0, "", [b'x'; 50]), 1_000_000));
    stays_flat(&fixture, &["fail-at=0"], 1, 200, attempts);

    let log = reports.clone();
    let app = fixture.app().memory_budget(BUDGET).statistics_interval(Duration::from_millis(50));
    let app = app.on_event(move |event| {
        if let Event::Statistics { statistics, .. } = event {
            statistics.partitions().iter().for_each(|figures| log.push(figures.clone()));
        }
    });
    let (running, _) = start(app, judging(&fixture.topic, |_, _| Err("for ever".into())).0).await;
    let after_attempts = async |attempts| {
        let status = partition_where(&running.handle(), |status| {
            assert!(status.held_bytes <= BUDGET / 2, "{status:?}");
            let full = status.paused == Some(PauseReason::Backoff);
            full && status.blocker.as_ref().is_some_and(|blocker| blocker.attempts >= attempts)
        })
        .await;
        let seen = reports.len();
        until("fresh statistics", || reports.len() > seen).await;
        (status, reports.all().pop().unwrap())
    };
    let (early, _) = after_attempts(50).await;
    let (late, figures) = after_attempts(150).await;
    running.stop().await.unwrap();

    assert_eq!((late.held_bytes, late.committed), (early.held_bytes, Some(Offset::new(0))));
    let most_prefetched = reports.all().iter().map(|figures| figures.prefetched_bytes()).max().unwrap();
    assert!((1..=BUDGET as u64 / 8).contains(&most_prefetched), "{most_prefetched}");
    // Retries run from memory: all that was ever fetched is still held or prefetched.
    assert!(figures.fetched_messages() < 100_000, "{figures:?}");
    assert!(figures.fetched_messages() <= late.unfinished as u64 + figures.prefetched_messages(), "{figures:?}");
}
