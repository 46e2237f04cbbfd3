//! The command line's `server` inside this process, apart from other tests because it takes the
//! process's signals and its metrics recorder.

use std::io;
use std::net::TcpListener;
use std::process::ExitCode;

use karafka_core::cli::Cli;
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Handle};
use karafka_testing::EmbeddedBroker;
use karafka_tests::{Gate, Log, Writer, eventually, until};
use rdkafka::producer::BaseRecord;
use tokio::task::JoinHandle;

use crate::service::{get, logged_address};

#[derive(Clone, Default)]
struct Lines(Log<String>);

impl io::Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.push(String::from_utf8_lossy(bytes).into_owned());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// With one message in each topic.
fn broker_with(topics: &[&str]) -> EmbeddedBroker {
    let broker = EmbeddedBroker::start().unwrap();
    let writer = Writer::new(&broker.brokers(), &[]);
    for topic in topics {
        broker.create_topic(topic, 1).unwrap();
        writer.send(BaseRecord::to(topic).payload(&b"one"[..]));
    }
    writer.flush();
    broker
}

fn server(app: AppBuilder, options: &str, stderr: Lines) -> Cli<'static> {
    Cli::new(app).args(["server"].into_iter().chain(options.split_whitespace())).ignore_env().output(io::sink(), stderr)
}

async fn start(cli: Cli<'static>) -> (Handle, JoinHandle<ExitCode>) {
    let (started, handle) = tokio::sync::oneshot::channel();
    let ended = tokio::spawn(cli.on_start(|handle| drop(started.send(handle))).run());
    (handle.await.expect("the app starts"), ended)
}

fn idle(topic: &str) -> Route {
    Route::each(topic, |_: Message, _: Context| async { Ok(()) })
}

#[tokio::test]
async fn only_the_chosen_routes_run_and_settings_for_the_others_are_no_error() {
    let broker = broker_with(&["orders", "refunds"]);
    let app = App::builder("shop").brokers(broker.brokers()).route(idle("orders")).route(idle("refunds"));
    let app = app.route(idle("orders").consumer_group("audit"));
    let options = "--consumer-group shop --exclude-topic refunds --set routes.refunds.max_messages=5";
    let (handle, ended) = start(server(app, options, Lines::default())).await;

    until("the commit", || broker.committed("shop", "orders", 0).unwrap() == Some(1)).await;
    let owned: Vec<_> = handle.status().await.partitions.iter().map(|row| row.partition.to_string()).collect();
    assert_eq!(owned, ["orders/0"]);
    handle.stop();
    assert_eq!(ended.await.unwrap(), ExitCode::SUCCESS);
    assert_eq!(broker.committed("audit", "orders", 0).unwrap(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn http_answers_until_the_stop_is_over() {
    let (log, gate, broker) = (Lines::default(), Gate::default(), broker_with(&["orders"]));
    let writer = log.clone();
    tracing_subscriber::fmt().with_writer(move || writer.clone()).init();
    let held = Route::each_with("orders", gate.clone(), |gate: Gate, _: Message, _: Context| async move {
        gate.pass().await;
        Ok(())
    });
    let app = App::builder("shop").brokers(broker.brokers()).route(held);
    let (handle, ended) = start(server(app, "--set http.address=127.0.0.1:0", Lines::default())).await;
    let site = logged_address(&log.0).await;

    until("the handler's call", || gate.waiting() == 1).await;
    handle.stop();
    let (status, body) = get(&format!("{site}/readyz"));
    assert!(status == 503 && body.contains("stopping"), "{status} {body}");
    assert_eq!(get(&format!("{site}/livez")).0, 200);
    gate.open();
    assert_eq!(ended.await.unwrap(), ExitCode::SUCCESS);
    assert_eq!(broker.committed("shop", "orders", 0).unwrap(), Some(1));
}

#[tokio::test]
async fn a_port_that_is_taken_fails_the_start() {
    let (taken, broker, stderr) = (TcpListener::bind("127.0.0.1:0").unwrap(), broker_with(&[]), Lines::default());
    let app = App::builder("shop").brokers(broker.brokers()).route(idle("orders"));
    let address = taken.local_addr().unwrap();
    assert_eq!(server(app, &format!("--http {address}"), stderr.clone()).run().await, ExitCode::from(1));
    assert!(stderr.0.all().concat().contains(&format!("cannot listen for HTTP on {address}")));
}

#[tokio::test]
async fn a_fatal_failure_ends_it_with_its_text_escaped() {
    let (broker, stderr) = (broker_with(&["orders"]), Lines::default());
    let fatal = |_: Message, _: Context| async { Err(Failure::fatal("the ledger\x1b[2J is\ngone")) };
    let app = App::builder("shop").brokers(broker.brokers()).route(Route::each("orders", fatal));
    let ended = tokio::spawn(server(app, "", stderr.clone()).run());
    eventually("the end", async || ended.is_finished().then_some(())).await;
    assert_eq!(ended.await.unwrap(), ExitCode::from(1));
    let printed = stderr.0.all().concat();
    assert!(printed.contains(r"the ledger\u{1b}[2J is\ngone"), "{printed}");
}
