//! What `/status` says, and what it doesn't.

use karafka_core::prelude::*;
use karafka_tests::{Fixture, eventually};
use serde_json::json;

use super::support::{HOSTILE, HOUR, Service, orders, shop};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_stuck_partition_has_its_offsets_its_error_and_the_remedy() {
    let fixture = Fixture::new(1);
    fixture.fill(0, 10);
    let route = Route::each(&fixture.topic, |message: Message, _| async move {
        if message.offset() == 4 { Err(Failure::permanent("poison")) } else { Ok(()) }
    });
    let service = Service::start(fixture.app().route(route.backoff(Backoff::fixed(HOUR)))).await;
    let stuck = service.lists("the lag of a stuck partition", |at| at["state"] == "stuck" && at["lag"] == 6).await;
    let (blocker, status) = (&stuck["blocker"], service.get("/status").await.json());
    service.stop().await;

    let place = json!([stuck["consumer_group"], stuck["topic"], stuck["partition"], stuck["committed"], stuck["end"]]);
    assert_eq!(place, json!([fixture.group, fixture.topic, 0, 4, 10]));
    let culprit = json!([blocker["offset"], blocker["key"], blocker["lane"], blocker["attempts"], blocker["error"]]);
    assert_eq!(culprit, json!([4, "key-4", 0, 1, "poison"]));
    assert!(blocker["remedy"].as_str().unwrap().contains("dead_letter_queue"));
    assert!(blocker["age_seconds"].is_f64() && stuck["lag_seconds"].as_f64() > Some(0.0), "{stuck}");
    assert!(blocker["next_retry_seconds"].as_f64() > Some(1800.0), "{stuck}");

    assert_eq!(json!([status["phase"], status["commands"], status["health"]["live"]]), json!(["running", true, true]));
    let errors = status["recent_errors"].as_array().unwrap();
    let error = errors.iter().find(|error| error["kind"] == "partition.stuck").unwrap();
    let report = json!([error["consumer_group"], error["topic"], error["partition"], error["offset"], error["error"]]);
    assert_eq!(report, json!([fixture.group, fixture.topic, 0, 4, "poison"]));
    assert_eq!(error["consequence"], blocker["remedy"]);
    assert!(error["last_seen"].as_f64().unwrap() <= status["time"].as_f64().unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_are_one_recent_error_with_a_count() {
    let (_broker, app) = shop(1);
    let service =
        Service::start(app.route(orders().backoff(Backoff::fixed(std::time::Duration::from_millis(1))))).await;
    service.write(0, &[("anna", "later")]).await;
    let counted = async || {
        let mut errors = service.get("/status").await.json()["recent_errors"].as_array()?.clone();
        errors.retain(|error| error["kind"] == "handler.error");
        (errors.first()?["count"].as_u64()? >= 30).then_some(errors)
    };
    let errors = eventually("30 attempts", counted).await;
    service.stop().await;

    let [error] = &errors[..] else { panic!("{errors:?}") };
    assert_eq!(error["error"], "the database is away");
    assert!(error["first_seen"].as_f64() < error["last_seen"].as_f64(), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn hostile_keys_and_errors_come_back_as_json_strings_of_bounded_length() {
    let (_broker, app) = shop(2);
    let service = Service::start(app.route(orders())).await;
    service.write(0, &[(HOSTILE, "bad")]).await;
    service.write(1, &[(&"k".repeat(200_000), "bad")]).await;
    let blocker = service.reaches(0, "stuck").await["blocker"].take();
    service.reaches(1, "stuck").await;
    let status = service.get("/status").await;
    service.stop().await;

    assert_eq!(json!([blocker["key"], blocker["error"]]), json!([HOSTILE, format!("no customer {HOSTILE}")]));
    assert!(status.text.len() < 20_000 && !status.text.contains(['\x1b', '\n']), "{}", status.text);
    assert_eq!(status.headers["x-content-type-options"], "nosniff");
    assert!(status.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_route_shows_a_payload_even_one_that_cannot_be_decoded() {
    let (_broker, app) = shop(2);
    let route = Route::each("orders", |message: Message, _| async move { message.json::<Vec<u8>>().map(drop) });
    let service = Service::start(app.route(route.backoff(Backoff::fixed(HOUR)))).await;
    service.write(0, &[("anna", "card of secrets")]).await;
    service.write(1, &[("bert", r#"["card of secrets"]"#)]).await;
    for partition in 0..2 {
        let error = service.reaches(partition, "stuck").await["blocker"]["error"].take();
        assert!(error.as_str().unwrap().starts_with("cannot read the value as JSON"), "{error}");
    }
    for path in ["/", "/status", "/livez", "/readyz", "/metrics"] {
        let text = service.get(path).await.text;
        assert!(!text.contains("of secrets"), "{path}: {text}");
    }
    service.stop().await;
}
