//! The tests of the project that `tests/install` makes from the README. `PROGRAMS` is the folder with
//! the README's program as it was built with `core` alone, with `pro`, and `bare` of default features.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use karafka_core::prelude::*;
use karafka_testing::{EmbeddedBroker, Harness};

const NOT_TEXT: &[u8] = b"\xff";

/// Dropping it kills the process.
struct Program {
    child: Child,
    log: PathBuf,
}

impl Program {
    fn start(name: &str, broker: &EmbeddedBroker, protocol: &str) -> Self {
        let program = Path::new(&std::env::var_os("PROGRAMS").expect("tests/install sets it")).join(name);
        let log = program.with_extension(protocol);
        let mut command = Command::new(program);
        command.env("BROKERS", broker.brokers()).env("PROTOCOL", protocol).stderr(File::create(&log).unwrap());
        Self { child: command.spawn().unwrap(), log }
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(90);
        while !holds(self) {
            assert!(Instant::now() < deadline, "waited in vain for {what}:\n{}", self.log());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn ended(&mut self) -> ExitStatus {
        self.until("the end", |program| program.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// With an order that is long enough to be compressed, and one that can't be decoded.
async fn broker_with_orders(compression: &str) -> EmbeddedBroker {
    let broker = EmbeddedBroker::start().unwrap();
    for topic in ["orders", "orders.dlq", "invoices", "unused"] {
        broker.create_topic(topic, 1).unwrap();
    }
    let orders = [Record::to("orders").payload("tea ".repeat(1000)), Record::to("orders").payload(NOT_TEXT)];
    let app = App::builder("writer").brokers(broker.brokers()).producer_kafka("compression.type", compression);
    let writer = app.route(Route::each("unused", crate::charge)).build().unwrap().start().await.unwrap();
    writer.handle().producer().send_all(orders).await.unwrap();
    broker
}

async fn assert_does_its_work(name: &str, compression: &str) {
    let broker = broker_with_orders(compression).await;
    let mut program = Program::start(name, &broker, "plaintext");
    program.until("the commit", |_| broker.committed("shop", "orders", 0).unwrap() == Some(2));
    assert_eq!(["invoices", "orders.dlq"].map(|topic| broker.end_offset(topic, 0).unwrap()), [1, 1]);

    Command::new("sh").arg("-c").arg(format!("kill -TERM {}", program.child.id())).status().unwrap();
    assert!(program.ended().success(), "{}", program.log());
}

#[tokio::test]
async fn the_harness_runs_the_handler() {
    let route = Route::each("orders", crate::charge).dead_letter_queue(DeadLetterQueue::new("orders.dlq"));
    let harness = Harness::new(route).await;
    harness.send_all([Record::to("orders").payload("tea"), Record::to("orders").payload(NOT_TEXT)]).await;
    harness.assert_produced("invoices", ["tea"]);
    harness.assert_dead_lettered(0, [1]);
    harness.assert_committed(0, 2);
}

#[tokio::test]
async fn the_program_works_on_core_alone() {
    assert_does_its_work("core", "zstd").await;
}

#[tokio::test]
async fn the_program_works_with_pro() {
    assert_does_its_work("pro", "zstd").await;
}

#[tokio::test]
async fn without_default_features_it_reads_gzip_and_names_the_features_for_tls_and_zstd() {
    assert_does_its_work("bare", "gzip").await;

    let broker = broker_with_orders("zstd").await;
    let mut secured = Program::start("bare", &broker, "ssl");
    assert!(!secured.ended().success());
    assert!(secured.log().contains("the Cargo feature `tls`"), "{}", secured.log());

    let mut reading = Program::start("bare", &broker, "plaintext");
    reading.until("the advice", |program| program.log().contains("the Cargo feature `zstd`"));
    assert_eq!(broker.committed("shop", "orders", 0).unwrap().unwrap_or(0), 0, "it skips nothing");
}
