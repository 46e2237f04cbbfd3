//! A running route's concurrency and throttle.

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::{Gate, until_eq};
use serde_json::json;

use super::Shop;
use crate::http::support::{HOUR, Service};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn concurrency_is_raised_above_the_codes_and_a_new_process_has_the_limit_from_its_first_job() {
    let (shop, gate) = (Shop::new(1), Gate::default());
    shop.fixture.fill(0, 50);
    let app = |name, gate: &Gate| {
        let route = Route::each_with(shop.topic(), gate.clone(), |gate: Gate, _, _| async move {
            gate.pass().await;
            Ok(())
        });
        shop.app(name, route.parallel_keys(ParallelKeys::by_key().concurrency(3)))
    };
    let a = Service::start(app("a", &gate)).await;
    until_eq("the code's concurrency", 3, || gate.waiting()).await;
    shop.command("limit --concurrency 10 --yes").await.says(0, &["concurrency of", "is 10", "1 of 1"]);
    until_eq("the operator's concurrency", 10, || gate.waiting()).await;
    a.lists("no more jobs than that", |it| it["running_jobs"] == 10).await;
    shop.command("limit --concurrency 2 --yes").await.says(0, &[]);
    a.running.handle().quiet();
    a.reaches(0, "leaving").await;
    gate.open();
    a.stop().await;

    let gate = Gate::default();
    let b = Service::start(app("b", &gate)).await;
    until_eq("the stored concurrency", 2, || gate.waiting()).await;
    assert_eq!(b.lists("the partition", |_| true).await["running_jobs"], 2);
    shop.command("limit --concurrency default --yes").await.says(0, &["is the route's own"]);
    until_eq("the code's concurrency again", 3, || gate.waiting()).await;
    gate.open();
    shop.fixture.caught_up().await;
    b.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_throttle_is_added_to_a_route_without_one_and_takes_the_place_of_the_codes() {
    let shop = Shop::new(3);
    let a = shop.start("a").await;
    a.sees_all(1, "its partitions", |it| it["state"] == "idle").await;
    let limit = format!("/fleet/topics/{}/limit", shop.topic());
    a.post(&format!("{limit}?throttle=1/h")).await.did("its throttle is 1/1h");
    a.post(&format!("{limit}?concurrency=2")).await.did("is 2 and its throttle is 1/1h");
    shop.fixture.fill_all(10);
    let view = a.sees_all(1, "the throttle to hold", |it| it["held_bytes"].as_u64() > Some(0)).await;
    assert_eq!(
        (shop.handled.len(), &view["routes"][0]["limits"]["throttle"]),
        (0, &json!({ "count": 1, "per_seconds": 3600.0 }))
    );
    a.post(&format!("{limit}?throttle=default")).await.did("its throttle is the route's own");
    shop.fixture.caught_up().await;
    a.stop().await;

    shop.fixture.fill_all(10);
    let b = Service::start(shop.app("b", shop.route().throttle_route(2, HOUR))).await;
    b.sees_all(1, "the code's throttle", |it| it["state"] == "held").await;
    assert_eq!(shop.handled.len(), 32);
    b.post(&format!("{limit}?throttle=200/s")).await.did("200/1s");
    shop.fixture.caught_up().await;
    assert_eq!(shop.handled.len(), 60);

    for (query, says) in [("", "give a concurrency"), ("?throttle=100", "100/s"), ("?concurrency=0", "from 1 to 65535")]
    {
        b.post(&format!("{limit}{query}")).await.assert_refusal(400, "bad_request", says);
    }
    b.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stop_does_not_wait_for_the_throttle_to_close_holes_that_its_commit_cannot_describe() {
    let (shop, gate) = (Shop::new(1), Gate::default());
    shop.write(0, &[("anna", "0"), ("anna", "1"), ("bert", "2")]);
    let handle = |gate: Gate, message: Message, _| async move {
        if message.offset() == 0 {
            gate.pass().await;
        }
        Ok(())
    };
    let route = Route::each_with(shop.topic(), gate.clone(), handle).max_messages(1);
    let app = shop.app("a", route.parallel_keys(ParallelKeys::by_key().metadata_limit(0))).shutdown_timeout(HOUR);
    let a = Service::start(app).await;
    a.lists("bert's message", |it| it["remaining"] == 2).await;
    shop.command("limit --throttle 1/h --yes").await.says(0, &[]);
    gate.open();
    a.lists("anna's first message", |it| it["remaining"] == 1).await;
    let handle = a.running.handle();
    handle.quiet();
    a.reaches(0, "quiet").await;
    let errors = handle.recent_errors();
    assert!(errors.iter().any(|it| it.error.contains("an operator's throttle holds")), "{errors:?}");
    a.stop().await;
}
