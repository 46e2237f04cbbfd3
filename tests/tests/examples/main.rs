//! Runs the examples as a user would: as programs.

mod archiver;
mod checkout;
mod mirror;
mod postgres;
mod process;
mod server;
mod service;
mod webhooks;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use karafka_tests::shared_kafka;

static SHOP: LazyLock<PathBuf> = LazyLock::new(|| build("shop"));

/// `cargo test` builds no example, and one left by an earlier build may be stale. Naming a test too gives the
/// dependencies the features that they have in `cargo test`, so that none is built again.
fn build(example: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--workspace", "--locked", "--message-format=json-render-diagnostics"]);
    cargo.args(["--bin", example, "--test", "examples"]);
    cargo.args(["--profile", if cfg!(debug_assertions) { "test" } else { "release" }]);
    let executable = |line: &str| {
        let artifact: serde_json::Value = serde_json::from_str(line).ok()?;
        artifact["executable"].as_str().filter(|_| artifact["target"]["name"] == example).map(PathBuf::from)
    };
    output_of(&mut cargo).lines().find_map(executable).expect("cargo names the example's program")
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().expect("the program starts");
    let printed = String::from_utf8_lossy(&output.stdout).into_owned() + &String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} ended with {}:\n{printed}", output.status);
    printed
}

fn assert_tells_the_story(printed: &str) {
    let lines = [
        "the payment service is too busy for order 4; attempt 2 follows",
        "for order 4, on attempt 3",
        "ada: orders [1, 4, 7]",
        "dead letter: <order id='0'/>",
        "source_attempts: 1",
    ];
    assert_prints(printed, &lines);
}

#[test]
fn eight_lanes_ship_faster_than_one_and_collapse_for_a_failure() {
    let lines = [
        "on 1 lane: 160 parcels, up to 1 at once",
        "on 8 lanes: 160 parcels",
        "times as fast",
        "the printer jammed on parcel 40",
        "collapsed at parcel",
        "spread again at parcel",
    ];
    assert_prints(&run_with_no_set_up(&build("shipping")), &lines);
}

fn assert_prints(printed: &str, lines: &[&str]) {
    for line in lines {
        assert!(printed.contains(line), "{line:?} is missing from:\n{printed}");
    }
}

fn run_with_no_set_up(program: &Path) -> String {
    let printed = output_of(Command::new(program).env_remove("KARAFKA_BROKERS"));
    assert!(printed.starts_with("using the embedded broker"), "{printed}");
    printed
}

#[test]
fn the_shop_runs_with_no_set_up() {
    assert_tells_the_story(&run_with_no_set_up(&SHOP));
}

#[test]
fn a_partitioner_a_filter_and_an_observer_of_ones_own_need_only_core() {
    assert!(!include_str!("../../../examples/extensions/Cargo.toml").contains("karafka-pro"));
    let lines = ["lane 0: [1, 2, 3]", "lane 1: [4, 5]", "3 duplicates were dropped", "lag: 0"];
    assert_prints(&run_with_no_set_up(&build("extensions")), &lines);
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn the_shop_runs_twice_on_one_cluster_and_kafkas_own_tool_shows_no_lag() {
    let kafka = shared_kafka();
    for _ in 0..2 {
        let printed = output_of(Command::new(&*SHOP).env("KARAFKA_BROKERS", kafka.brokers()));
        assert_tells_the_story(&printed);
        let group = printed.lines().find_map(|line| line.strip_prefix("consumer group: ")).expect("it names its group");

        let described = kafka.describe_group(group).unwrap();
        assert_eq!(described.total_lag(), Some(0), "{}", described.output);
        let orders = described.partitions.iter().filter(|row| row.topic.ends_with(".orders"));
        assert_eq!(orders.filter_map(|row| row.offset).sum::<i64>(), 10, "{}", described.output);
    }
}
