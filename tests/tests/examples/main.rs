//! Runs the examples as a user would: as programs.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use karafka_tests::shared_kafka;

static SHOP: LazyLock<PathBuf> = LazyLock::new(|| build("shop"));

/// `cargo test --test examples` builds no example, and one left by an earlier build may be stale.
/// After a whole `cargo test` this finds nothing to do.
fn build(example: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--workspace", "--locked", "--message-format=json-render-diagnostics", "--example", example]);
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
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
    for line in [
        "the payment service is too busy for order 4; attempt 2 follows",
        "for order 4, on attempt 3",
        "ada: orders [1, 4, 7]",
        "dead letter: <order id='0'/>",
        "source_attempts: 1",
    ] {
        assert!(printed.contains(line), "{line:?} is missing from:\n{printed}");
    }
}

#[test]
fn the_shop_runs_with_no_set_up() {
    let printed = output_of(Command::new(&*SHOP).env_remove("KARAFKA_BROKERS"));
    assert!(printed.starts_with("using the embedded broker"), "{printed}");
    assert_tells_the_story(&printed);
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
