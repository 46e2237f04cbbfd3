//! A fleet's topic that is missing, away or full of other records.

use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, ErrorKind};
use karafka_pro::prelude::*;
use karafka_testing::Proxy;
use karafka_tests::eventually;
use serde_json::json;

use super::{COMPACT, Shop, items, now};
use crate::cli::run;
use crate::http::support::Service;

async fn has_problem(service: &Service, is_ready: bool, says: &str) {
    let look =
        async || Some(service.running.handle().health().await).filter(|it| it.problems.join("\n").contains(says));
    let health = eventually(says, look).await;
    assert_eq!((health.live, health.ready), (true, is_ready), "{health:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn without_it_the_app_works_and_says_so_until_a_migration_makes_it_and_its_pauses_outlast_a_deletion() {
    let shop = Shop::without_fleet_topic(3);
    shop.fixture.fill_all(1);
    let a = shop.start("a").await;
    shop.fixture.caught_up().await;
    has_problem(&a, true, "does not exist; `topics migrate` creates it").await;
    assert_eq!(a.running.handle().recent_errors()[0].kind, ErrorKind::FLEET);
    a.command(&format!("{}/0/pause", shop.topic())).await.assert_refusal(503, "fleet_unavailable", "does not exist");
    shop.status("").await.says(1, &["does not exist"]);

    let (deferred, schedule) = (format!("{}.deferred", shop.topic()), format!("{}.schedule", shop.topic()));
    let app = shop.app("cli", shop.route().defer(Defer::to(&deferred))).route(Schedule::on(&schedule).dispatcher());
    run(&app, "check").await.says(5, &[&shop.fleet]);
    let ran = run(&app, "topics migrate --yes")
        .await
        .printed(&format!("{deferred} create with partitions 3, cleanup.policy=compact"));
    ran.printed(&format!("{schedule} create with partitions 4, cleanup.policy=compact")).says(0, &[&shop.fleet]);
    run(&app, "check").await.says(0, &[]);
    run(&app, "topics plan").await.says(0, &["every topic as it is declared"]);

    a.sees("the topic", |view| view["is_complete"] == true && view["problems"] == json!([])).await;
    a.post(&format!("/fleet/topics/{}/pause", shop.topic())).await.did("is paused");
    shop.fixture.kafka.delete_topic(&shop.fleet).unwrap();
    has_problem(&a, true, "does not exist").await;
    shop.fixture.fill(0, 1);
    a.lists("the known pause to hold", |it| it["state"] == "paused" && it["remaining"] == 1).await;
    shop.fixture.kafka.create_topic_with(&shop.fleet, 3, COMPACT).unwrap();
    eventually("its report", async || shop.status("").await.stdout.contains("a:").then_some(())).await;
    a.sees("the pause to be written back", |view| view["is_complete"] == true && items(&view["pauses"]).len() == 1)
        .await;
    assert_eq!(shop.handled_in(0), [0]);
    shop.command("resume --yes").await.says(0, &["has ended"]);
    shop.has_handled(0, &[0, 1]).await;
    run(&app, "topics migrate --yes").await.says(0, &[]);
    a.stop().await;
    let status = shop.status("").await.stdout;
    let row = Vec::from_iter(status.lines().find(|row| row.starts_with("a:")).unwrap().split_whitespace());
    assert!(row.ends_with(&["stopped", "-", "-", "0.0", "-"]), "{status}");
}

/// The fleet's topic is on the producer's cluster.
fn through(proxy: &Proxy, app: AppBuilder) -> AppBuilder {
    app.producer_kafka("bootstrap.servers", proxy.brokers())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn while_it_is_away_a_running_process_goes_on_and_a_new_one_waits_outside_the_group() {
    let shop = Shop::new(2);
    let proxy = Proxy::start(shop.fixture.kafka.brokers()).unwrap();
    let a = Service::start(through(&proxy, shop.app("a", shop.route()))).await;
    a.sees_all(1, "its partitions", |it| it["state"] == "idle").await;
    shop.command("pause --partition 1 --yes").await.says(0, &["1 of 1"]);

    proxy.black_hole();
    let b = Service::start(through(&proxy, shop.app("b", shop.route()))).await;
    let never = Service::start(through(&proxy, shop.app("never", shop.route()))).await;
    shop.fixture.fill_all(2);
    shop.write(0, &[("anna", "later")]);
    shop.has_handled(0, &[0, 1]).await;
    has_problem(&a, true, "cannot read the fleet's topic").await;
    has_problem(&b, false, "joins its groups once it has read the stored pauses: cannot read").await;
    never.stop().await;
    let admin = shop.app("cli", shop.route()).build().unwrap().admin();
    assert_eq!(admin.members(&shop.fixture.group).await.unwrap().len(), 1);
    a.command(&format!("{}/0/skip?offset=2", shop.topic())).await.did("is skipped");

    proxy.heal();
    proxy.reset();
    b.sees_all(2, "b to join", |it| it["state"] == if it["partition"] == 1 { "paused" } else { "idle" }).await;
    assert_eq!(shop.handled_in(1), [0; 0]);
    a.stop().await;
    b.stop().await;

    proxy.black_hole();
    let eager =
        shop.app("eager", shop.route()).fleet(shop.settings("eager").start_anyway_after(Duration::from_millis(100)));
    let eager = Service::start(through(&proxy, eager)).await;
    shop.has_handled(1, &[0, 1]).await;
    let errors = eager.running.handle().recent_errors();
    assert!(errors.iter().any(|it| it.error.contains("the stored pauses could not be read")), "{errors:?}");
    eager.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn records_that_are_foreign_damaged_absurd_or_of_a_later_release_hide_no_pause_and_are_named() {
    let shop = Shop::without_fleet_topic(2);
    shop.fixture.kafka.create_topic(&shop.fleet, 2).unwrap();
    shop.fixture.write(&shop.fleet, (0..20_000).map(|n| (n % 2, format!("order-{n}"), [0xff; 50])));
    let (group, topic) = (&shop.fixture.group, shop.topic());
    let pause = json!({ "consumer_group": group, "topic": topic, "partition": 1, "until": 1e300, "time": -5, "by": "ann", "ticket": 7 });
    let throttle = json!({ "count": u32::MAX, "per_seconds": 0 });
    let limits = json!({ "consumer_group": group, "route": topic, "throttle": throttle, "time": 0, "by": "ann" });
    let records = [("2:pause:a", json!({})), ("1:pause:b", json!("?")), ("1:pause:c", pause), ("1:limits:d", limits)];
    shop.post(0, records.map(|(key, value)| (key.to_owned(), value)));
    let partition =
        json!({ "partition": 0, "state": "dreaming", "remaining": u64::MAX, "committed": i64::MIN, "end": i64::MAX });
    let mut topics = json!({ "other": { "partition_count": -1, "partitions": [partition, partition] } });
    (0..5).for_each(|number| topics[format!("vast-{number}")] = json!({ "partition_count": i32::MAX }));
    let route =
        json!({ "route": "other", "consumer_group": "other", "rate": 1e308, "drain": 1e-300, "topics": topics });
    let report =
        json!({ "process": { "id": "x", "reported": now() }, "interval_seconds": 1e300, "routes": [route, route] });
    shop.post(1, [("1:report:x".into(), report)]);

    shop.fixture.fill_all(2);
    let a = shop.start("a").await;
    shop.has_handled(0, &[0, 1]).await;
    a.lists("the pause", |it| it["state"] == "paused" && it["remaining"] == 2).await;
    has_problem(&a, true, "must have cleanup.policy=compact").await;
    let view = a.sees("the reports", |view| view["is_complete"] == true).await;
    assert!(view["matching"].as_u64() < Some(100_010), "{}", view["matching"]);
    for says in
        ["not the fleet's, and 10000 were passed over", "of a later release, and 1", "karafka:fleet:1:pause:b of"]
    {
        assert!(
            items(&view["problems"]).iter().any(|it| it.as_str().unwrap().contains(says)),
            "{says} in {}",
            view["problems"]
        );
    }
    shop.status("--partitions").await.says(5, &["is damaged", "other/0"]);

    run(&shop.app("cli", shop.route()), "topics migrate --yes").await.says(0, &["cleanup.policy"]);
    let handle = a.running.handle();
    eventually("the advice to have helped", async || handle.health().await.problems.is_empty().then_some(())).await;
    a.stop().await;
}

#[test]
fn it_must_be_a_topic_of_its_own_and_its_settings_are_checked() {
    let route =
        Route::each("orders", |_: Message, _: Context| async { Ok(()) }).dead_letter_queue(DeadLetterQueue::new("dlq"));
    for (key, value, says) in [
        ("fleet.topic", "dlq", "needs a topic of its own"),
        ("fleet.topic", "no topic", "use ASCII letters"),
        ("fleet.report_interval", "1ms", "from 100ms to 1m"),
        ("fleet.process_name", "a\nb", "no control character"),
        ("fleet.topics", "x", "did you mean fleet.topic?"),
    ] {
        let app = App::builder("shop").brokers("localhost:9").route(route.clone());
        let error =
            app.settings(karafka_core::settings::Settings::new().set(key, value)).build().unwrap_err().to_string();
        assert!(error.contains(says), "{error}");
    }
}
