//! Topics that are declared in code.

use karafka_core::admin::{TopicPlan, TopicSpec};
use karafka_core::prelude::*;
use karafka_tests::Fixture;

use super::{admin, assert_says, idle};

/// Its changes and then its problems, with the fixture's part of each name left out.
fn lines(plan: &TopicPlan, fixture: &Fixture) -> Vec<String> {
    let changes = plan.changes().iter().map(|change| format!("{}: {change}", change.topic()));
    let problems = plan.problems().iter().map(|problem| format!("{}! {problem}", problem.topic()));
    changes.chain(problems).map(|line| line.replace(&fixture.topic, "")).collect()
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_migration_makes_the_cluster_match_and_can_be_repeated() {
    let fixture = Fixture::new(1);
    let (admin, [old, new]) = (admin(&fixture), ["old", "new"].map(|name| format!("{}.{name}", fixture.topic)));
    fixture.kafka.create_topic_with(&old, 1, &[("retention.ms", "60000"), ("max.message.bytes", "5000")]).unwrap();
    let declared = [
        TopicSpec::new(&old, 3).config("retention.ms", 90_000).config("min.cleanable.dirty.ratio", ".250"),
        TopicSpec::new(&new, 2).replication(1).config("cleanup.policy", "compact, delete"),
    ];

    let plan = admin.plan_topics(&declared).await.unwrap();
    let expected = [
        ".old: grow from 1 to 3 partitions",
        ".old: change min.cleanable.dirty.ratio from 0.5 to .250",
        ".old: change retention.ms from 60000 to 90000",
        ".new: create with partitions 2, replication 1, cleanup.policy=compact, delete",
    ];
    assert_eq!(lines(&plan, &fixture), expected);
    assert!(plan.changes()[0].warning().unwrap().contains("keys move"));
    assert_eq!(admin.plan_topics(&declared).await.as_ref(), Ok(&plan), "planning changes nothing");

    assert_eq!(tokio::join!(admin.migrate(&plan), admin.migrate(&plan)), (Ok(()), Ok(())));
    admin.migrate(&plan).await.unwrap();
    assert_eq!(admin.plan_topics(&declared).await, Ok(TopicPlan::default()));
    assert_eq!(fixture.kafka.end_offset(&old, 2).unwrap(), 0);
    assert_eq!(admin.topic_configs(&old).await.unwrap()["max.message.bytes"].value.as_deref(), Some("5000"));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn what_cannot_be_mended_is_reported_and_left_alone() {
    let fixture = Fixture::new(2);
    let [read, letters, declared] = ["read", "letters", "declared"].map(|name| format!("{}.{name}", fixture.topic));
    let app = fixture.app().declare_topic(TopicSpec::new(&fixture.topic, 1).replication(99));
    let app = app.declare_topic(TopicSpec::new(&declared, 1)).route(idle(&declared));
    let app = app.route(idle(&fixture.another_topic("exists", 1)));
    let app = app.route(idle(&read).dead_letter_queue(DeadLetterQueue::new(&letters))).build().unwrap();

    let admin = admin(&fixture);
    admin.migrate(&app.plan_topics(&admin).await.unwrap()).await.unwrap();
    let expected = [
        "! it has 2 partitions, not 1, and Kafka cannot remove any",
        "! its replication factor is 1, not 99, which only a reassignment can change",
        ".letters! a route uses it, and it neither exists nor is declared",
        ".read! a route uses it, and it neither exists nor is declared",
    ];
    assert_eq!(lines(&app.plan_topics(&admin).await.unwrap(), &fixture), expected);
}

#[test]
fn a_declaration_that_kafka_would_refuse_fails_the_build() {
    for (spec, words) in [
        (TopicSpec::new("orders", 2), "topic orders: is declared twice"),
        (TopicSpec::new("a/b", 1), "use ASCII letters"),
        (TopicSpec::new("refunds", 0), "topic refunds: must have from 1"),
        (TopicSpec::new("refunds", 1).replication(0), "at least 1"),
        (TopicSpec::new("refunds", 1).config("", 1), "a config has no name"),
    ] {
        let app = App::builder("shop").brokers("localhost:9092").route(idle("orders"));
        assert_says(app.declare_topic(TopicSpec::new("orders", 1)).declare_topic(spec).build(), words);
    }
}
