//! Races inside librdkafka, made certain. It numbers each operation on a partition, and drops one
//! that reaches its main thread after a later one. Its debug log has a line between the numbering
//! and the sending, where these tests hold a thread up.
//!
//! They have a process to themselves, since they need the global subscriber.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use karafka_core::prelude::*;
use karafka_core::{Client, ClientBuilder, TopicPartition};
use karafka_tests::{Fixture, Log, TIMEOUT, until, until_eq};
use parking_lot::Mutex;

/// Holds the first thread that logs `at` until another logs `until`, or for `at_most`.
struct Trap {
    at: String,
    until: String,
    at_most: Duration,
    sprung: AtomicBool,
    released: AtomicBool,
}

static TRAPS: Mutex<Vec<Arc<Trap>>> = Mutex::new(Vec::new());

impl Trap {
    fn set(at: String, until: String, at_most: Duration) -> Arc<Self> {
        static SUBSCRIBER: Once = Once::new();
        SUBSCRIBER.call_once(|| tracing_subscriber::fmt().with_env_filter("librdkafka").with_writer(|| Lines).init());
        let trap = Arc::new(Self { at, until, at_most, sprung: false.into(), released: false.into() });
        TRAPS.lock().push(Arc::clone(&trap));
        trap
    }

    /// For our next resume of partition 0, until the pause with which a rebalance begins is done.
    fn overtake_resume(topic: &str) -> Arc<Self> {
        Self::set(format!("Resume {topic} [0] (v"), format!("Pause {topic} [0]: at"), TIMEOUT)
    }

    fn see(&self, line: &str) {
        if line.contains(&self.until) && self.sprung.load(SeqCst) {
            self.released.store(true, SeqCst);
        } else if line.contains(&self.at) && !self.sprung.swap(true, SeqCst) {
            let deadline = Instant::now() + self.at_most;
            while !self.released.load(SeqCst) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}

struct Lines;

impl io::Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (line, traps) = (String::from_utf8_lossy(bytes), TRAPS.lock().clone());
        traps.iter().for_each(|trap| trap.see(&line));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn member(fixture: &Fixture) -> ClientBuilder {
    let client = Client::builder(&fixture.group).brokers(fixture.kafka.brokers()).topic(&fixture.topic);
    client.kafka("heartbeat.interval.ms", 100).max_wait_time(Duration::from_millis(20))
}

async fn next_offset(client: &Client) -> Offset {
    karafka_tests::eventually("a message", async || client.batch_poll(|| false).unwrap().first().map(Message::offset))
        .await
}

/// Starts a rebalance once the trap holds the resume. The one partition stays with its owner.
async fn join_when_sprung(fixture: &Fixture, trap: &Trap) -> Client {
    until("the resume", || trap.sprung.load(SeqCst)).await;
    let second = member(fixture).build().unwrap();
    until("the rebalance", || second.events_poll().is_ok() && trap.released.load(SeqCst)).await;
    second
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_client_gets_messages_though_it_is_steered_while_librdkafka_starts_the_partition() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 1);
    let (topic, partition) = (&fixture.topic, TopicPartition::new(&fixture.topic, 0));
    // The start may be part of a call that holds the client, and then nothing can overtake it.
    let (start, pause) = (format!("Start consuming {topic} [0]"), format!("Pause {topic} [0] (v"));
    let trap = Trap::set(start, pause, Duration::from_millis(500));
    let client = member(&fixture).kafka("debug", "topic").build().unwrap();
    until("the start", || client.events_poll().is_ok() && trap.sprung.load(SeqCst)).await;
    client.pause(&partition, None).unwrap();
    client.resume(&partition).unwrap();
    assert_eq!(next_offset(&client).await, 0);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_client_gets_messages_though_a_rebalance_overtakes_its_resume() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 1);
    let partition = TopicPartition::new(&fixture.topic, 0);
    let client = Arc::new(member(&fixture).kafka("debug", "topic").build().unwrap());
    assert_eq!(next_offset(&client).await, 0);
    client.pause(&partition, None).unwrap();

    let (trap, resuming) = (Trap::overtake_resume(&fixture.topic), Arc::clone(&client));
    let resume = std::thread::spawn(move || resuming.resume(&partition));
    let _second = join_when_sprung(&fixture, &trap).await;
    resume.join().unwrap().unwrap();
    fixture.fill(0, 1);
    assert_eq!(next_offset(&client).await, 1);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn an_app_gets_messages_though_a_rebalance_overtakes_its_resume() {
    let (fixture, handled) = (Fixture::new(1), Log::default());
    fixture.fill(0, 1);
    let route = Route::each_with(&fixture.topic, handled.clone(), async |handled: Log<i64>, message: Message, _| {
        handled.push(message.offset().get());
        Ok(())
    });
    let running = fixture.app().consumer_kafka("debug", "topic").route(route).build().unwrap().start().await.unwrap();
    fixture.caught_up().await;
    let partition = running.handle().partition(&fixture.topic, 0);
    let paused = Trap::set(format!("Pause {} [0]: at", fixture.topic), "\0".into(), Duration::ZERO);
    partition.pause().await.unwrap();
    until("the pause", || paused.sprung.load(SeqCst)).await;

    let trap = Trap::overtake_resume(&fixture.topic);
    let (resumed, _second) = tokio::join!(partition.resume(), join_when_sprung(&fixture, &trap));
    resumed.unwrap();
    fixture.fill(0, 1);
    until_eq("both messages", vec![0, 1], || handled.all()).await;
    running.stop().await.unwrap();
}
