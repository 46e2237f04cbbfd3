//! Which route gets which topic.

use karafka_core::AppBuilder;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;

use super::noting;
use crate::support::{app, sorted};

/// Makes the topics, sends each one message, and returns who got what.
async fn deliveries(app: AppBuilder, seen: &Log<String>, topics: &[&str]) -> Vec<String> {
    let harness = Harness::builder(app).start().await.unwrap();
    for topic in topics {
        harness.create_topic(*topic).await;
        harness.send(Record::to(*topic).payload("x")).await;
    }
    assert!(harness.errors().is_empty(), "{:?}", harness.errors());
    sorted(seen.all())
}

#[tokio::test]
async fn a_pattern_must_match_the_whole_name() {
    let seen = Log::default();
    let route = noting("all", &seen).matching(TopicPattern::new(r"logs|(?i)events\..+").except(r".+\.retry"));
    let topics = ["all", "logs", "logs2", "blogs", "Events.a", "events.", "old.events.a", "events.a.retry"];
    assert_eq!(deliveries(app(route), &seen, &topics).await, ["all Events.a x", "all logs x"]);
}

#[tokio::test]
async fn a_named_route_wins_over_patterns_and_of_those_the_first() {
    let seen = Log::default();
    let app = app(noting("first", &seen).matching(r"events\.a.*"))
        .route(noting("second", &seen).matching(r"events\..+").subscription_group("apart"))
        .route(noting("events.ab", &seen).subscription_group("further"))
        .route(noting("events.c", &seen));
    let got = deliveries(app, &seen, &["events.a", "events.ab", "events.b", "events.c"]).await;
    assert_eq!(got, ["events.ab events.ab x", "events.c events.c x", "first events.a x", "second events.b x"]);
}

#[tokio::test]
async fn routes_of_other_consumer_groups_take_nothing_from_a_pattern() {
    let seen = Log::default();
    let app = app(noting("orders", &seen))
        .route(noting("any", &seen).matching(".+"))
        .route(noting("audit", &seen).matching(".+").consumer_group("audit"));
    let got = deliveries(app, &seen, &["orders", "refunds"]).await;
    assert_eq!(got, ["any refunds x", "audit orders x", "audit refunds x", "orders orders x"]);
}

#[tokio::test]
async fn no_pattern_takes_a_dead_letter_topic_or_one_of_kafkas_own() {
    let seen = Log::default();
    let other = noting("orders", &seen).consumer_group("other").dead_letter_queue(DeadLetterQueue::new("orders.dlq"));
    let app = app(noting("any", &seen).matching(".+").dead_letter_queue(DeadLetterQueue::new("any.dlq"))).route(other);
    let got = deliveries(app, &seen, &["any.dlq", "orders.dlq", "__consumer_offsets", "_mine"]).await;
    assert_eq!(got, ["any _mine x"]);
}

#[tokio::test]
async fn a_dead_letter_topic_that_a_setting_gives_is_left_out_too() {
    let seen = Log::default();
    let settings = karafka_core::settings::Settings::new().set("routes.any.dead_letter_queue", "late.dlq");
    let app = app(noting("any", &seen).matching(".+")).settings(settings);
    assert_eq!(deliveries(app, &seen, &["late.dlq", "late"]).await, ["any late x"]);
}
