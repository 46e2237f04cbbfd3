//! Arguments, settings, output and exit codes.

use std::io;
use std::process::ExitCode;

use karafka_core::AppBuilder;
use karafka_core::admin::TopicSpec;
use karafka_core::cli::Cli;
use karafka_core::prelude::*;
use karafka_testing::EmbeddedBroker;
use serde_json::json;

use super::{run, run_with};
use crate::admin::idle;

/// With a broker of its own that has its topics.
fn shop() -> (EmbeddedBroker, AppBuilder) {
    let broker = EmbeddedBroker::start().unwrap();
    for topic in ["orders", "refunds"] {
        broker.create_topic(topic, 1).unwrap();
    }
    let app = App::builder("shop")
        .brokers(broker.brokers())
        .declare_topic(TopicSpec::new("orders", 6).config("retention.ms", 1000))
        .route(idle("orders").dead_letter_queue(DeadLetterQueue::new("orders.dlq")))
        .route(idle("refunds").subscription_group("slow"))
        .route(idle("orders").consumer_group("audit"));
    (broker, app)
}

#[tokio::test]
async fn help_is_a_result_and_wrong_arguments_are_code_2() {
    let (_broker, app) = shop();
    for command in ["", "server", "info", "lag", "topics plan", "topics migrate", "offsets reset"] {
        let help = run(&app, &format!("{command} --help")).await.ended(0, "");
        assert!(help.stdout.contains("--brokers") && help.stderr.is_empty(), "{help:?}");
    }
    for (args, words) in [
        ("", "Usage"),
        ("sever", "'server'"),
        ("server --http 8080x", "an IP address and a port"),
        ("lag --timeout 5", "needs a unit"),
        ("offsets reset --topic refunds", "--to-start"),
        ("offsets reset --topic refunds --to-start --to-end", "cannot be used with"),
        ("offsets reset --topic refunds --to-time 2025-03-01T14:30", "its zone"),
        ("offsets reset --topic refunds --to-offset=-1", "--to-offset"),
        ("offsets reset --topic orders --to-start", "audit, shop; pick one with --consumer-group"),
        ("offsets reset --topic orders,refunds --consumer-group audit --to-start", "no route for topic \"refunds\""),
        ("server --topic odrers", "did you mean \"orders\"?"),
        ("server --exclude-consumer-group adit", "did you mean \"audit\"?"),
        ("server --subscription-group express", "the routes have default, slow"),
        ("server --topic refunds --consumer-group audit", "leave no route"),
    ] {
        assert_eq!(run(&app, args).await.ended(2, words).stdout, "", "{args}");
    }
}

#[tokio::test]
async fn invalid_settings_are_code_3_and_all_named() {
    let (_broker, app) = shop();
    run(&app, "info --set concurency=2 --config missing.toml").await.ended(3, "concurrency").ended(3, "missing.toml");
    let ran = run(&App::builder("shop").route(idle("orders")), "lag").await;
    ran.ended(3, "brokers: none is given").ended(3, "Set brokers with KARAFKA_BROKERS, with --set brokers=");
}

#[tokio::test]
async fn a_cluster_that_does_not_answer_is_code_1_with_nothing_on_standard_output() {
    let (broker, app) = shop();
    broker.set_down().unwrap();
    for command in ["lag", "topics migrate --yes", "offsets reset --topic refunds --to-end --yes"] {
        assert_eq!(run(&app, &format!("{command} --json --timeout 200ms")).await.ended(1, "within 200ms").stdout, "");
    }
}

#[tokio::test]
async fn info_shows_routes_topics_and_the_settings_from_every_source_but_no_secret() {
    let (broker, app) = shop();
    broker.set_down().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let [toml, properties] = ["karafka.toml", "client.properties"].map(|name| folder.path().join(name));
    std::fs::write(&toml, "concurrency = 2\ncommit_interval = '3s'\nbrokers = 'localhost:1'").unwrap();
    std::fs::write(&properties, "client.rack=north\nsasl.password=hunter2").unwrap();
    let (toml, properties) = (toml.to_str().unwrap(), properties.to_str().unwrap());
    let mut args = vec!["--config", toml, "info", "--properties", properties];
    args.extend(["--set", "concurrency=4", "--set", "http.token=hunter2-hunter2", "--brokers", "localhost:2"]);

    let text = run_with(&app, &args).await.ended(0, "");
    assert!(!text.stdout.contains("hunter2"), "{text:?}");
    text.printed("orders shop default orders.dlq")
        .printed("refunds shop slow -")
        .printed("orders partitions 6, retention.ms=1000")
        .printed("brokers localhost:2")
        .printed("concurrency 4")
        .printed("commit_interval 3s")
        .printed("kafka.client.rack north");

    args.push("--json");
    let info = run_with(&app, &args).await.ended(0, "").json();
    let audit = json!({"topic": "orders", "consumer_group": "audit", "subscription_group": "default",
        "dead_letter_queue": null, "matching": null, "assigned_partitions": null});
    assert_eq!(info["routes"][2], audit);
    assert_eq!(info["declared_topics"][0]["configs"], json!({"retention.ms": "1000"}));
    assert_eq!(info["settings"]["kafka.sasl.password"], "[hidden]");
    assert!(!run(&app, "info --set hunter2").await.ended(2, "KEY=VALUE").stderr.contains("hunter2"));
}

#[tokio::test]
async fn routes_are_chosen_by_topic_consumer_group_and_subscription_group() {
    let (_broker, app) = shop();
    for (options, expected) in [
        ("", "shop:orders shop:refunds audit:orders"),
        ("--topic orders", "shop:orders audit:orders"),
        ("--topic orders,refunds --consumer-group shop", "shop:orders shop:refunds"),
        ("--subscription-group slow", "shop:refunds"),
        ("--exclude-topic orders", "shop:refunds"),
        ("--exclude-consumer-group shop", "audit:orders"),
        ("--consumer-group shop --consumer-group audit --exclude-subscription-group slow", "shop:orders audit:orders"),
    ] {
        let lag = run(&app, &format!("lag --json {options}")).await.ended(0, "").json();
        let rows = lag["partitions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| format!("{}:{}", row["consumer_group"], row["topic"]));
        assert_eq!(Vec::from_iter(rows).join(" ").replace('"', ""), expected, "{options}");
    }
}

#[tokio::test]
async fn text_that_would_steer_a_terminal_is_escaped_everywhere() {
    let (_broker, app) = shop();
    let nasty = "a\x1b[2J\u{9b}\u{202e}\r";
    let app = app.declare_topic(TopicSpec::new("notes", 1).config("note", nasty));
    let json = run(&app, "info --json").await;
    assert_eq!(json.json()["declared_topics"][1]["configs"]["note"], nasty);
    let others =
        [run(&app, "info").await, run_with(&app, &[nasty]).await, run_with(&app, &["lag", "--topic", nasty]).await];
    for ran in others.iter().chain([&json]) {
        let printed = format!("{}{}", ran.stdout, ran.stderr);
        assert!(printed.contains("202e") && !printed.contains(['\x1b', '\u{9b}', '\u{202e}', '\r']), "{ran:?}");
    }
}

#[tokio::test]
async fn output_that_cannot_be_written_fails_unless_the_reader_has_left() {
    struct Failing(io::ErrorKind);

    impl io::Write for Failing {
        fn write(&mut self, _: &[u8]) -> io::Result<usize> {
            Err(self.0.into())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let (_broker, app) = shop();
    for (kind, code) in [(io::ErrorKind::BrokenPipe, 0), (io::ErrorKind::StorageFull, 1)] {
        let cli = Cli::new(app.clone()).args(["info"]).ignore_env().output(Failing(kind), Failing(kind));
        assert_eq!(cli.run().await, ExitCode::from(code), "{kind}");
    }
}

#[tokio::test]
async fn a_declared_topic_that_is_used_only_on_another_cluster_is_not_planned_here() {
    let (here, there) = (EmbeddedBroker::start().unwrap(), EmbeddedBroker::start().unwrap());
    let app = App::builder("shop").brokers(here.brokers()).declare_topic(TopicSpec::new("far", 1));
    let consumed = app.clone().route(idle("far").kafka("bootstrap.servers", there.brokers()));
    let lettered = idle("orders").dead_letter_queue(DeadLetterQueue::new("far"));
    let produced = app.route(lettered).producer_kafka("bootstrap.servers", there.brokers());
    for app in [consumed, produced] {
        let refused = run(&app, "topics migrate --yes").await.ended(1, "far is declared");
        assert!(refused.stdout.is_empty() && refused.stderr.contains("uses other brokers"), "{refused:?}");
    }
}
