//! Stored pauses of a topic, a partition and a key.

use std::time::Duration;

use karafka_core::ErrorKind;
use karafka_pro::prelude::*;
use karafka_tests::until_eq;
use serde_json::json;

use super::{COMPACT, Shop, items, now};
use crate::cli::run;
use crate::http::support::{HOUR, Service};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_topics_pause_lets_nothing_through_across_rebalances_and_a_restart_of_every_process() {
    let shop = Shop::new(4);
    let (a, b) = (shop.start("a").await, shop.start("b").await);
    a.sees_all(2, "two owners", |it| it["state"] == "idle").await;
    shop.command("pause").await.says(4, &["The plan is to pause", "Add --yes"]);
    shop.command("pause --reason INC-42 --by ann --for 2h --yes").await.says(0, &["2 of 2 processes have confirmed"]);
    shop.fixture.fill_all(3);
    let holds = |it: &serde_json::Value| it["state"] == "paused" && it["remaining"] == 3;

    let c = shop.start("c").await;
    c.sees_all(3, "three owners", holds).await;
    for service in [a, b, c] {
        service.stop().await;
    }
    let d = shop.start("d").await;
    let view = d.sees_all(1, "the last owner", holds).await;
    assert_eq!(shop.handled.all(), []);
    let [pause] = items(&view["pauses"]) else { panic!("{view}") };
    assert_eq!(
        json!([pause["by"], pause["reason"], pause["id"]]),
        json!(["ann", "INC-42", view["partitions"][0]["pause"]])
    );
    assert!((7000.0..7200.0).contains(&(pause["until"].as_f64().unwrap() - now())), "{pause}");
    assert_eq!(
        json!([view["routes"][0]["remaining"], view["routes"][0]["catch_up"]]),
        json!([12, { "state": "held_up" }])
    );
    shop.status("").await.says(0, &["INC-42", "ann", "pause for 2h", "7.1 on karafka", "held up"]);

    // Neither the partition's handle nor a narrower command ends it.
    d.running.handle().partition(shop.topic(), 0).resume().await.unwrap();
    shop.command("resume --partition 0 --yes").await.says(1, &["is paused with all of"]);
    d.sees_all(1, "the pause to hold", holds).await;
    shop.command("resume --yes").await.says(0, &["has ended", "1 of 1 processes"]);
    shop.fixture.caught_up().await;
    assert_eq!(shop.handled.len(), 12);
    shop.command("resume --yes").await.says(0, &["Nothing to do", "is not paused"]);
    d.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_pause_that_was_stored_while_nobody_ran_holds_its_partition_alone_until_its_end() {
    let shop = Shop::new(2);
    shop.fixture.fill_all(2);
    shop.command("pause --partition 1 --yes").await.says(0, &["no process runs the route now"]);
    shop.command("pause --partition 2 --yes").await.says(1, &["there is no partition"]);
    let view = shop.status("--json").await.says(5, &["2 of the partitions won't go on"]).json();
    assert_eq!(json!([view["partitions"][1]["state"], view["routes"][0]["remaining"]]), json!(["no_owner", 4]));

    let a = shop.start("a").await;
    shop.has_handled(0, &[0, 1]).await;
    a.lists("the pause", |it| it["partition"] == 1 && it["state"] == "paused" && it["remaining"] == 2).await;
    assert_eq!(shop.handled_in(1), [0; 0]);
    a.command(&format!("{}/1/pause?for=500ms", shop.topic())).await.did("is paused until 20");
    shop.has_handled(1, &[0, 1]).await;
    assert_eq!(a.get("/fleet").await.json()["pauses"], json!([]));
    let again = a.command(&format!("{}/1/resume", shop.topic())).await.did("is not paused");
    assert_eq!(again["changed"], false);
    a.stop().await;
}

const ORDERS: [(&str, &str); 5] = [("bert", "0"), ("anna", "1"), ("bert", "2"), ("anna", "3"), ("carl", "4")];

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn with_parallel_keys_a_paused_key_waits_alone_also_after_a_restart_and_counts_as_remaining() {
    let shop = Shop::new(1);
    let app = |name| shop.app(name, shop.route().parallel_keys(ParallelKeys::by_key().concurrency(1)));
    shop.command("pause --key anna --yes").await.says(0, &["key anna of"]);
    shop.command("pause --key-hex ff00 --yes").await.says(0, &["key 0xff00 of"]);
    shop.command("pause --key= --yes").await.says(2, &["a key to pause has from 1 to 1024 bytes"]);
    shop.write(0, &ORDERS);
    shop.fixture.write(shop.topic(), [(0, [0xff, 0], "5")]);
    for name in ["a", "b"] {
        let service = Service::start(app(name)).await;
        // A message counts as done a moment before its job has ended.
        let has_settled =
            |it: &serde_json::Value| it["waiting"] == 3 && it["remaining"] == 3 && it["running_jobs"] == 0;
        let status = service.lists("the keys to wait", has_settled).await;
        assert_eq!(json!([status["state"], status["blocker"]["key"]]), json!(["waiting", "anna"]));
        let view = service.get("/fleet").await.json();
        assert_eq!(
            json!([view["trouble"][0]["trouble"], view["routes"][0]["catch_up"]["state"]]),
            json!(["paused", "held_up"])
        );
        let plan = service.command(&format!("{}/0/seek?to=end&preview=true", shop.topic())).await.json();
        assert!(plan["skips"] == 3 && plan["effect"].as_str().unwrap().contains("skips up to 3 messages"), "{plan}");
        service.command(&format!("{}/0/retry?waiting=true", shop.topic())).await.did("all waits");
        service.stop().await;
        assert_eq!(shop.handled_in(0), [0, 2, 4]);
    }
    let lag = run(&app("cli"), "lag --json").await.json();
    assert_eq!(json!([lag["total_lag"], lag["total_remaining"], lag["routes"][0]["remaining"]]), json!([5, 3, 3]));

    let service = Service::start(app("c")).await;
    service.lists("the keys to wait", |it| it["waiting"] == 3).await;
    shop.command("resume --key anna --yes").await.says(0, &["key 0xff00 of", "stays paused"]);
    shop.has_handled(0, &[0, 2, 4, 1, 3]).await;
    service.command(&format!("{}/0/skip?offset=5", shop.topic())).await.did("is skipped");
    shop.fixture.caught_up().await;
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn on_one_lane_the_partition_waits_at_a_paused_key_and_says_so() {
    let shop = Shop::new(1);
    let service = shop.start("a").await;
    service.reaches(0, "idle").await;
    service.post(&format!("/fleet/topics/{}/pause?key=anna", shop.topic())).await.did("1 of 1");
    shop.write(0, &ORDERS);
    let blocker = &service.reaches(0, "paused").await["blocker"];
    assert_eq!(json!([blocker["offset"], blocker["error"]]), json!([1, "an operator has paused its key"]));
    service.command(&format!("{}/0/resume", shop.topic())).await.assert_refusal(409, "refused", "resume the key");
    assert_eq!(shop.handled_in(0), [0]);

    service.post(&format!("/fleet/topics/{}/pause?key=anna&for=300ms", shop.topic())).await.did("1 of 1");
    shop.has_handled(0, &[0, 1, 2, 3, 4]).await;
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn with_deferral_a_paused_key_leaves_the_partition_and_comes_back_in_order() {
    for is_parallel in [false, true] {
        let shop = Shop::new(1);
        let deferred = format!("{}.deferred", shop.topic());
        shop.fixture.kafka.create_topic_with(&deferred, 1, COMPACT).unwrap();
        let route = shop.route().defer(Defer::to(&deferred).after(Duration::from_secs(60)));
        let route = if is_parallel { route.parallel_keys(ParallelKeys::by_key().concurrency(1)) } else { route };
        shop.command("pause --key anna --yes").await.says(0, &[]);
        shop.write(0, &ORDERS);
        let service = Service::start(shop.app("a", route)).await;
        until_eq("the commit", Some(5), || shop.fixture.committed(0)).await;
        service.lists("the key to be deferred", |it| it["deferred"] == 2).await;
        assert_eq!(shop.handled_in(0), [0, 2, 4]);

        shop.command("resume --key anna --yes").await.says(0, &[]);
        // The key was deferred for 30 s, and is due at once.
        let status = service.lists("the partition", |_| true).await;
        assert!(status["next_due_seconds"].as_f64().is_none_or(|wait| wait < 1.0), "{status}");
        shop.has_handled(0, &[0, 2, 4, 1, 3]).await;
        service.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_paused_key_whose_messages_fill_the_memory_budget_is_reported_as_stuck() {
    let shop = Shop::new(1);
    shop.command("pause --key anna --yes").await.says(0, &[]);
    shop.fixture.write(shop.topic(), (0..3000).map(|_| (0, "anna", [b'x'; 1000])));
    let app = shop.app("a", shop.route().parallel_keys(ParallelKeys::by_key())).memory_budget(1 << 20);
    let a = Service::start(app).await;
    let view = a.sees("the report", |view| view["recent_errors"][0]["kind"] == ErrorKind::STUCK.to_string()).await;
    assert!(view["recent_errors"][0]["consequence"].as_str().unwrap().starts_with("resume the key"), "{view}");
    a.sees("the trouble", |view| view["trouble"][0]["trouble"] == "bad" && view["trouble"][0]["state"] == "stuck")
        .await;
    shop.command("resume --key anna --yes").await.says(0, &[]);
    shop.fixture.caught_up().await;
    a.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_resume_ends_a_stored_pause_and_the_handles_too_and_is_listed_if_there_was_none() {
    let shop = Shop::new(1);
    let a = shop.start("a").await;
    a.reaches(0, "idle").await;
    a.running.handle().partition(shop.topic(), 0).pause_for(HOUR).await.unwrap();
    shop.command("pause --partition 0 --yes").await.says(0, &[]);
    shop.fixture.fill(0, 1);
    shop.command("resume --partition 0 --yes").await.says(0, &["has ended"]);
    shop.has_handled(0, &[0]).await;
    let id = a.post(&format!("/fleet/topics/{}/resume", shop.topic())).await.did("is not paused")["id"].take();
    let newest = a.get("/fleet").await.json()["commands"][0].take();
    assert_eq!(json!([newest["id"], newest["answer"]["code"]]), json!([id, "unchanged"]));
    a.stop().await;
}
