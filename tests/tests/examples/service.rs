//! The `service` example, and through it the command line in a process of its own.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use karafka_testing::EmbeddedBroker;
use karafka_tests::{Log, Writer, eventually, until, until_eq};
use rdkafka::producer::BaseRecord;
use serde_json::Value;

use crate::build;
use crate::process::Server;

static SERVICE: LazyLock<PathBuf> = LazyLock::new(|| build("service"));

fn service(args: &[&str]) -> Command {
    let mut command = Command::new(&*SERVICE);
    command.args(args).env_remove("KARAFKA_BROKERS").env_remove("RUST_LOG");
    command
}

/// The status and the body of the answer.
pub(crate) fn get(url: &str) -> (u16, String) {
    let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
    let mut response = agent.get(url).call().unwrap();
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
}

pub(crate) async fn logged_address(log: &Log<String>) -> String {
    let address = |line: &String| Some(line.split_once("serving HTTP at ")?.1.trim().to_owned());
    eventually("the address in the log", async || log.pick(address).pop()).await
}

#[tokio::test]
async fn with_no_set_up_it_serves_handles_its_own_traffic_and_ends_on_sigterm() {
    let mut server = Server::start(&mut service(&["server", "--http", "127.0.0.1:0"]));
    let site = logged_address(&server.log).await;
    assert!(server.has_logged("using the embedded broker"));

    until_eq("readiness", 200, || get(&format!("{site}/readyz")).0).await;
    until("commits in both topics", || {
        let status: Value = serde_json::from_str(&get(&format!("{site}/status")).1).unwrap();
        let partitions = status["partitions"].as_array().unwrap();
        ["service.orders", "service.shipments"]
            .iter()
            .all(|topic| partitions.iter().any(|row| row["topic"] == *topic && row["committed"].as_i64() > Some(0)))
    })
    .await;
    until("a retry", || server.has_logged("too busy for order 7")).await;
    until("a dead letter", || server.has_logged("goes to service.orders.dlq")).await;
    assert!(get(&format!("{site}/metrics")).1.contains("karafka_"));
    assert_eq!(server.terminate().await, Some(0), "{:#?}", server.log.all());
}

#[tokio::test]
async fn on_brokers_from_the_environment_it_makes_no_traffic_and_logs_as_rust_log_says() {
    let broker = EmbeddedBroker::start().unwrap();
    for topic in ["service.orders", "service.orders.dlq", "service.shipments"] {
        broker.create_topic(topic, 1).unwrap();
    }
    let writer = Writer::new(&broker.brokers(), &[]);
    writer.send(BaseRecord::to("service.orders").payload(&b"no order"[..]));
    writer.flush();

    let mut command = service(&["server", "--http", "127.0.0.1:0"]);
    let mut server = Server::start(command.env("KARAFKA_BROKERS", broker.brokers()).env("RUST_LOG", "warn"));
    until_eq("the commit", Some(1), || broker.committed("service", "service.orders", 0).unwrap()).await;
    until("a warning", || server.has_logged("service.orders.dlq")).await;
    assert_eq!(server.terminate().await, Some(0), "{:#?}", server.log.all());
    assert_eq!(broker.end_offset("service.orders", 0).unwrap(), 1);
    assert!(server.has_logged("service.fleet does not exist"), "{:#?}", server.log.all());
    assert!(!server.has_logged("INFO"), "{:#?}", server.log.all());
}

#[tokio::test]
async fn the_demo_has_three_members_and_dead_letters_that_a_replay_gets_through() {
    let mut command = service(&["demo", "--http", "127.0.0.1:0"]);
    let (printed, stdout) = std::io::pipe().unwrap();
    let mut demo = Server::start(command.stdout(stdout));
    drop(command);
    let site = logged_address(&demo.log).await;
    let mut lines = BufReader::new(printed).lines().map(Result::unwrap);
    let brokers = lines.find_map(|line| Some(line.split_once("--brokers ")?.1.split_once(',')?.0.to_owned())).unwrap();
    until("three members with partitions, and a dead letter", || {
        let fleet: Value = serde_json::from_str(&get(&format!("{site}/fleet")).1).unwrap();
        let owners = fleet["processes"].as_array().unwrap().iter().filter(|it| it["partitions"] != 0);
        owners.count() == 3 && fleet["recent_dead_letters"][0].is_object()
    })
    .await;

    let replay = ["dlq", "replay", "--topic", "service.orders", "--limit", "1", "--yes", "--brokers", &brokers];
    let replayed = || String::from_utf8(service(&replay).output().unwrap().stdout).unwrap().contains("Replayed 1 of 1");
    until("the customer's address", replayed).await;
    assert_eq!(demo.terminate().await, Some(0), "{:#?}", demo.log.all());
    assert_eq!(lines.next(), None, "the members, which share its output, have ended too");
}

#[test]
fn only_the_server_makes_a_broker_of_its_own() {
    let output = service(&["dlq", "list"]).output().unwrap();
    assert!(
        output.status.code() == Some(3) && String::from_utf8_lossy(&output.stderr).contains("brokers"),
        "{output:?}"
    );
}

#[test]
fn an_option_wins_over_the_environment() {
    let mut info = service(&["info", "--json", "--brokers", "localhost:9", "--set", "concurrency=3"]);
    info.env("KARAFKA_CONCURRENCY", "2").env("KARAFKA_COMMIT_INTERVAL", "7s");
    let info: Value = serde_json::from_slice(&info.output().unwrap().stdout).unwrap();
    assert_eq!([&info["settings"]["concurrency"], &info["settings"]["commit_interval"]], ["3", "7s"]);
}

#[test]
fn closed_pipes_change_no_exit_code() {
    for (args, code) in [
        (&["info", "--brokers", "localhost:9"][..], 0),
        (&["--help"], 0),
        (&["sever"], 2),
        (&["info", "--set", "colour=red"], 3),
    ] {
        let closed = || std::io::pipe().unwrap().1;
        let status = service(args).env("RUST_LOG", "trace").stdout(closed()).stderr(closed()).status().unwrap();
        assert_eq!(status.code(), Some(code), "{args:?}");
    }
}
