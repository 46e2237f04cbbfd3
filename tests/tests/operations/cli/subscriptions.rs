//! The commands, on routes with a pattern or with assigned partitions.

use std::process::ExitCode;

use karafka_core::AppBuilder;
use karafka_core::cli::Cli;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Journal, Log, until, until_eq};
use serde_json::{Value, json};

use super::run;
use crate::admin::idle;

/// The topic and the partition of each entry.
fn places(entries: &Value) -> Vec<String> {
    let place = |entry: &Value| format!("{}/{}", entry["topic"].as_str().unwrap(), entry["partition"]);
    entries.as_array().unwrap().iter().map(place).collect()
}

fn matching(fixture: &Fixture, route: Route) -> AppBuilder {
    fixture.app().route(route.matching(format!(r"{}\..+", fixture.topic)))
}

#[tokio::test]
async fn info_shows_what_a_route_takes_and_selection_goes_by_its_name() {
    let app = App::builder("shop")
        .brokers("127.0.0.1:1")
        .route(idle("events").matching(r"events\..+"))
        .route(idle("orders").assign([2, 0]).consumer_group("shard"));
    run(&app, "info --set routes.events.discovery_interval=3s")
        .await
        .ended(0, "")
        .printed(r"events (matching events\..+) shop default -")
        .printed("orders (assigned 0, 2) shard default -")
        .printed("routes.events.discovery_interval 3s");
    run(&app, "lag --topic events.a").await.ended(2, r#"matched by the route "events""#);
    run(&app, "offsets reset --topic other --to-end").await.ended(2, "no route has the topic");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn lag_offsets_and_the_plan_cover_the_matching_topics_and_the_assigned_partitions() {
    let fixture = Fixture::new(3);
    let [a, b, queue] = ["a", "b", "dlq"].map(|suffix| fixture.another_topic(suffix, 1));
    let events = idle("events").dead_letter_queue(DeadLetterQueue::new(&queue));
    let shard = idle(&fixture.topic).assign([1]).consumer_group(format!("{}-shard", fixture.group));
    let (app, own) = (matching(&fixture, events).route(shard), format!("{}/1", fixture.topic));
    let [a_0, b_0] = [&a, &b].map(|topic| format!("{topic}/0"));

    run(&app, "topics plan").await.ended(0, "").printed("The cluster has every topic as it is declared.");
    assert_eq!(places(&run(&app, "lag --json").await.ended(0, "").json()["partitions"]), [&*a_0, &b_0, &own]);
    for (name, moved) in [("events", vec![&*a_0, &b_0]), (&b, vec![&b_0]), (&fixture.topic, vec![&own])] {
        let reset = run(&app, &format!("offsets reset --topic {name} --to-end --yes --json")).await.ended(0, "");
        assert_eq!(places(&reset.json()["moves"]), moved);
    }
    run(&app, &format!("offsets reset --topic {a}x --to-end")).await.ended(1, "the cluster has no topic");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn the_dead_letters_of_all_a_patterns_topics_are_replayed() {
    let (fixture, seen) = (Fixture::new(1), Log::default());
    let [a, b, queue] = ["a", "b", "dlq"].map(|suffix| fixture.another_topic(suffix, 1));
    let broken = Route::each("events", |_: Message, _: Context| async { Err(Failure::permanent("a bad release")) });
    let mended = Route::each_with("events", seen.clone(), |seen, message: Message, _: Context| async move {
        seen.push(message.topic().to_string());
        Ok(())
    });
    let app = |route: Route| matching(&fixture, route.dead_letter_queue(DeadLetterQueue::new(&queue)));
    let running = app(broken).build().unwrap().start().await.unwrap();
    for (topic, letters) in [(&a, 1), (&b, 2)] {
        fixture.write(topic, [(0, "key", "value")]);
        until_eq("the dead letters", letters, || fixture.kafka.end_offset(&queue, 0).unwrap()).await;
    }
    running.stop().await.unwrap();

    let report = run(&app(mended), "dlq replay --topic events --yes --json").await.ended(0, "").json();
    assert_eq!((&report["routes"][0]["replayed"], seen.all()), (&json!(2), vec![a, b]));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_server_for_the_pattern_alone_leaves_a_named_topic_to_its_own_process() {
    let (fixture, journal, handles) = (Fixture::new(1), Journal::default(), Log::default());
    let [found, named] = ["found", "named"].map(|suffix| fixture.another_topic(suffix, 1));
    let app = matching(&fixture, idle("events")).route(idle(&named)).observer(journal.clone());
    let cli = Cli::new(app).args(["server", "--topic", "events"]).ignore_env().on_start(|handle| handles.push(handle));
    let watch = async {
        until("the assignment", || !journal.assignment().is_empty() && !handles.is_empty()).await;
        let assignment = journal.assignment();
        handles.all()[0].stop();
        assignment
    };
    assert_eq!(tokio::join!(cli.run(), watch), (ExitCode::SUCCESS, vec![TopicPartition::new(found, 0)]));
}
