//! The commands that read and change a cluster.

use karafka_core::admin::TopicSpec;
use karafka_tests::Fixture;
use serde_json::json;

use super::{run, run_with};
use crate::admin::idle;

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn migrate_prints_its_plan_and_changes_nothing_without_yes() {
    let fixture = Fixture::new(1);
    let (old, new) = (&fixture.topic, &format!("{}.new", fixture.topic));
    let app =
        fixture.app().route(idle(old)).declare_topic(TopicSpec::new(old, 2)).declare_topic(TopicSpec::new(new, 1));

    let plan = run(&app, "topics plan").await.ended(0, "");
    assert!(plan.stdout.contains("warning: keys move"), "{plan:?}");
    let plan = plan.printed(&format!("{old} grow from 1 to 2 partitions"));
    assert_eq!(run(&app, "topics migrate").await.ended(4, "--yes").stdout, plan.stdout);
    let unconfirmed = run(&app, "topics migrate --json").await.ended(4, "--yes").json();
    let create =
        json!({"action": "create", "topic": new, "partitions": 1, "replication": null, "configs": {}, "warning": null});
    assert_eq!((&unconfirmed["applied"], &unconfirmed["changes"][1]), (&json!(false), &create));

    let applied = run(&app, "topics migrate --yes --json").await.ended(0, "").json();
    assert_eq!((&applied["applied"], &applied["changes"]), (&json!(true), &unconfirmed["changes"]));
    fixture.write(new, [(0, "key", "value")]);
    run(&app, "topics migrate").await.ended(0, "").printed("The cluster has every topic as it is declared.");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn what_migrate_cannot_mend_is_code_5_and_what_the_broker_refuses_is_code_1() {
    let fixture = Fixture::new(2);
    let (old, new) = (&fixture.topic, &format!("{}.new", fixture.topic));
    let app = fixture.app().route(idle(old)).declare_topic(TopicSpec::new(old, 1));
    let refused = app.clone().declare_topic(TopicSpec::new(new, 1).replication(99));
    assert_eq!(run(&refused, "topics migrate --yes --json").await.ended(1, "99").json()["applied"], false);

    let app = app.declare_topic(TopicSpec::new(new, 1));
    run(&app, "topics migrate --yes").await.ended(5, "cannot fix").printed("The changes were made.");
    let problem = json!({"problem": "too_many_partitions", "topic": old, "actual": 2, "declared": 1});
    let plan = run(&app, "topics plan --json").await.ended(5, "cannot fix").json();
    assert_eq!(plan, json!({"applied": false, "changes": [], "problems": [problem]}));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn lag_shows_each_partition_even_if_another_routes_topic_is_missing() {
    let fixture = Fixture::new(2);
    let Fixture { kafka, topic, group, .. } = &fixture;
    fixture.fill_all(10);
    kafka.commit(group, topic, 0, 4, b"").unwrap();
    let app = fixture.app().route(idle(topic));
    run(&app, "lag")
        .await
        .ended(0, "")
        .printed(&format!("{group} {topic} 0 0 4 10 6 6"))
        .printed(&format!("{group} {topic} 1 0 - 10 - -"))
        .printed("Total lag: 6, and 10 in partitions with no commit");

    let missing = format!("{topic}.missing");
    let lag = run(&app.route(idle(&missing)), "lag --json").await.ended(5, &missing).json();
    let row = json!({"consumer_group": group, "topic": topic, "partition": 0, "start": 0, "committed": 4, "end": 10, "lag": 6, "remaining": 6});
    assert_eq!(
        [&lag["partitions"][0], &lag["total_lag"], &lag["missing_topics"]],
        [&row, &json!(6), &json!([missing])]
    );
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn offsets_reset_prints_its_plan_and_moves_only_with_yes() {
    let fixture = Fixture::new(2);
    let Fixture { topic, group, .. } = &fixture;
    fixture.fill_all(10);
    let app = fixture.app().route(idle(topic));
    let reset = async |options: &str| run(&app, &format!("offsets reset --topic {topic} {options}")).await;
    let commits = || [fixture.committed(0), fixture.committed(1)];

    reset("--shift 1 --yes").await.ended(1, "no commit");
    reset("--to-end").await.ended(4, "--yes").printed(&format!("{group} {topic} 1 - 10 first commit 0"));
    assert_eq!(commits(), [None, None]);
    for (options, expected) in [
        ("--to-end", [10, 10]),
        ("--to-offset 4 --partition 1", [10, 4]),
        ("--shift -3", [7, 1]),
        ("--to-time 2999-01-01T00:00:00Z --partition 0,1", [10, 10]),
        ("--to-start --partition 0", [0, 10]),
    ] {
        reset(&format!("{options} --yes")).await.ended(0, "").printed("The offsets were moved.");
        assert_eq!(commits(), expected.map(Some), "{options}");
    }
    reset("--to-offset 3")
        .await
        .printed(&format!("{group} {topic} 0 0 3 skips 3 7"))
        .printed(&format!("{group} {topic} 1 10 3 repeats 7 7"));
    reset("--to-offset 11 --yes").await.ended(1, "the log runs from 0 to 10");
    reset("--to-end --partition 2 --yes").await.ended(1, "there is no partition");

    let args = ["offsets", "reset", "--topic", topic, "--partition", "1", "--to-time", "1h ago", "--yes", "--json"];
    let moves = json!([{"topic": topic, "partition": 1, "from": 10, "to": 0, "lag": 10}]);
    assert_eq!(
        run_with(&app, &args).await.ended(0, "").json(),
        json!({"applied": true, "consumer_group": group, "moves": moves})
    );
    assert_eq!(commits(), [Some(0), Some(0)]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_group_with_members_gets_a_warning_with_the_plan_and_is_not_moved() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 2);
    let app = fixture.app().route(idle(&fixture.topic));
    let running = app.clone().build().unwrap().start().await.unwrap();
    fixture.caught_up().await;

    let reset = format!("offsets reset --topic {} --to-start --json", fixture.topic);
    run(&app, &reset).await.ended(4, "still has members");
    assert_eq!(run(&app, &format!("{reset} --yes")).await.ended(1, "still has members").json()["applied"], false);
    assert_eq!(fixture.committed(0), Some(2));
    running.stop().await.unwrap();
}
