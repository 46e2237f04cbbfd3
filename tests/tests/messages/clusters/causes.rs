//! A missing ACL is named with its operation and its resource, by errors and by `check`.

use karafka_core::cli::Cli;
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Producer};
use karafka_pro::prelude::*;
use karafka_testing::{Kafka, KafkaTool};
use karafka_tests::{Fixture, Journal, until};
use serde_json::{Value, json};

use super::Copier;
use crate::support::*;

fn as_ann(fixture: &Fixture) -> AppBuilder {
    let app = fixture.app().brokers(fixture.kafka.sasl_brokers().unwrap()).kafka("security.protocol", "SASL_PLAINTEXT");
    app.kafka("sasl.mechanism", "SCRAM-SHA-256").kafka("sasl.username", "ann").kafka("sasl.password", "sesame")
}

fn allow(fixture: &Fixture, operations: &str, resources: &str) {
    let operations = String::from_iter(operations.split(' ').map(|name| format!("--operation {name} ")));
    fixture
        .kafka
        .tool(KafkaTool::Acls, format!("--add --allow-principal User:ann {operations}{resources}").split(' '))
        .unwrap();
}

/// Whether it passed, and what it printed.
async fn check(app: AppBuilder) -> (bool, Value) {
    let mut stdout = Vec::new();
    let exit = Cli::new(app).args(["check", "--json"]).ignore_env().output(&mut stdout, std::io::stderr()).run().await;
    (exit == std::process::ExitCode::SUCCESS, serde_json::from_slice(&stdout).unwrap_or_default())
}

#[track_caller]
fn assert_finds((passed, report): (bool, Value), expected: &[[&str; 3]]) {
    let findings = report["findings"].as_array().unwrap();
    let fits = |(found, words): (&Value, &[&str; 3])| {
        ["level", "resource", "text"].iter().zip(words).all(|(key, word)| found[key].as_str().unwrap().contains(word))
    };
    assert!(findings.len() == expected.len() && findings.iter().zip(expected).all(fits), "{report:#}");
    assert_eq!(passed, expected.iter().all(|[level, ..]| *level == "warning"));
}

async fn complains(journal: &Journal, words: &[&str]) {
    until(&format!("{words:?}"), || {
        complaints(journal).iter().any(|text| words.iter().all(|word| text.contains(word)))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn check_finds_each_missing_acl_and_those_that_it_asks_for_are_enough() {
    let fixture = Fixture::on(Kafka::builder().sasl_user("ann", "sesame").acls().start().unwrap().into(), 1);
    let (copier, letters, topic, group) =
        (Copier::new(&fixture), fixture.another_topic("dlq", 1), &*fixture.topic, &*fixture.group);
    let route = copier.route(&fixture).transactional("shop").dead_letter_queue(DeadLetterQueue::new(&letters));
    let app = as_ann(&fixture).route(route.clone());
    let expected = [
        ["problem", group, "allows Read"],
        ["problem", topic, "allows Read"],
        ["problem", &letters, "allows Write"],
        ["problem", "route", "Write on the transactional ids"],
    ];
    assert_finds(check(app.clone()).await, &expected);
    let admin = app.clone().build().unwrap().admin();
    assert_says(admin.delete_topic(topic).await.unwrap_err(), &[topic, "allows Delete on the topic"]);
    assert_says(admin.members(group).await.unwrap_err(), &[group, "allows Describe on the group"]);

    allow(&fixture, "Describe", &format!("--topic {topic} --topic {} --group {group}", copier.copies));
    allow(&fixture, "Write", &format!("--topic {letters} --transactional-id shop --resource-pattern-type prefixed"));
    assert_finds(
        check(app.clone()).await,
        &[expected[0], expected[1], ["warning", &letters, "DescribeConfigs is refused"]],
    );
    allow(&fixture, "Read", &format!("--topic {topic} --group {group}"));
    assert_finds(check(app).await, &[["warning", &letters, "DescribeConfigs is refused"]]);

    // What a handler sends to is not known before it runs.
    fixture.fill(0, 3);
    let (running, journal) = start(as_ann(&fixture), route.backoff(quickly())).await;
    complains(&journal, &[&copier.copies, "uthorization"]).await;
    let producer = Producer::builder().brokers(format!("SASL_PLAINTEXT://{}", fixture.kafka.sasl_brokers().unwrap()));
    let producer = producer
        .kafka("sasl.mechanism", "SCRAM-SHA-256")
        .kafka("sasl.username", "ann")
        .kafka("sasl.password", "sesame")
        .build()
        .unwrap();
    assert_says(producer.send(Record::to(&copier.copies)).await.unwrap_err(), &[&copier.copies, "allows Write"]);
    let is_unexplained = |text: &&String| {
        text.contains("allows Read") || !text.contains("uthorization") || !text.contains("allows Write")
    };
    assert_eq!(complaints(&journal).iter().find(is_unexplained), None);

    allow(&fixture, "Write", &format!("--topic {}", copier.copies));
    fixture.caught_up().await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn check_finds_topics_that_are_missing_too_small_or_kept_the_wrong_way() {
    let fixture = Fixture::new(2);
    let [small, missing] = ["small", "missing"].map(|name| format!("{}.{name}", fixture.topic));
    fixture
        .kafka
        .create_topic_with(&small, 1, &[("max.message.bytes", "1000"), ("cleanup.policy", "compact")])
        .unwrap();
    let (plain, route) = (fixture.another_topic("plain", 1), accepting(&fixture.topic).0);
    let schedule = fixture.another_topic("schedule", 1);
    let wrong = route.clone().dead_letter_queue(DeadLetterQueue::new(&small)).defer(Defer::to(&plain));
    let expected = [
        ["problem", &small, "it is compacted"],
        ["problem", &small, "its max.message.bytes is 1000"],
        ["problem", &plain, "must be compact"],
        ["problem", &plain, "as many partitions"],
        ["problem", &missing, "does not exist"],
        ["problem", &schedule, "must be compact"],
    ];
    assert_finds(
        check(fixture.app().route(wrong).route(accepting(&missing).0).route(Schedule::on(&schedule).dispatcher()))
            .await,
        &expected,
    );

    let (passed, report) = check(fixture.app().route(route.dead_letter_queue(DeadLetterQueue::new(&plain)))).await;
    let release = karafka_tests::older_release().unwrap_or("4.1".into());
    assert_eq!(
        (passed, report),
        (true, json!({ "clusters": [{ "brokers": fixture.kafka.brokers(), "release": release }], "findings": [] }))
    );
}
