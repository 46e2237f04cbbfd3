//! Liveness and readiness.

use std::time::Duration;

use karafka_core::http::Http;
use karafka_core::prelude::*;
use karafka_core::{Event, Phase};
use karafka_tests::{Fixture, Gate, until};
use serde_json::json;

use super::support::{HOUR, Service, TOKEN, mount, orders, request, shop};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_hung_handler_fails_liveness_and_is_named_but_retries_do_not() {
    let (fixture, gate) = (Fixture::new(3), Gate::default());
    (0..2).for_each(|partition| fixture.fill(partition, 3));
    let route = Route::each_with(&fixture.topic, gate.clone(), |gate, message: Message, _| async move {
        match (message.partition().get(), message.offset().get()) {
            (0, 1) => return Err("the database is away".into()),
            (1, 1) => return Err(Failure::permanent("poison")),
            (2, 1) => gate.pass().await,
            _ => {}
        }
        Ok(())
    });
    let app = fixture.app().hung_after(Duration::from_millis(500)).route(route.backoff(Backoff::fixed(HOUR)));
    let service = Service::start(app).await;
    service.reaches(0, "retrying").await;
    service.reaches(1, "stuck").await;
    for probe in ["/livez", "/readyz"] {
        let answer = service.get(probe).await;
        let problems = [format!("{}/1 is stuck at offset 1: poison", fixture.topic)];
        assert_eq!((answer.status, answer.json()), (200, json!({ "live": true, "ready": true, "problems": problems })));
    }

    fixture.fill(2, 3);
    let dead = service.answers("/livez", 503).await;
    assert!(dead.text.contains(&format!("{}/2 is hung at offset 1", fixture.topic)), "{dead:?}");
    let public = request("GET", &service.url("/livez"), None).await;
    assert!(public.status == 503 && public.text.contains("/2 is hung at offset 1"), "{public:?}");
    gate.open();
    service.answers("/livez", 200).await;
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_broker_it_is_live_and_says_why_it_is_not_ready() {
    let (broker, app) = shop(1);
    broker.set_down().unwrap();
    let service = Service::start(app.route(orders())).await;
    let unready = service.get("/readyz").await;
    assert!(unready.status == 503 && unready.text.contains("shop/default: "), "{unready:?}");
    assert_eq!(service.get("/livez").await.status, 200);

    broker.set_up().unwrap();
    service.answers("/readyz", 200).await;
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_app_is_not_ready_and_a_stopped_one_is_not_live() {
    let (_broker, app) = shop(1);
    let service = Service::start(app.route(orders())).await;
    let handle = service.running.handle();
    service.answers("/readyz", 200).await;

    handle.quiet();
    let unready = service.get("/readyz").await;
    assert_eq!((unready.status, &unready.json()["problems"]), (503, &json!(["the app is quiet"])));
    assert_eq!(service.get("/livez").await.status, 200);

    handle.stop();
    handle.stopped().await.unwrap();
    let dead = service.get("/livez").await;
    assert_eq!((dead.status, &dead.json()["problems"]), (503, &json!(["the app has stopped"])));
    assert_eq!(service.get("/status").await.json()["phase"], "stopped");
    service.command("orders/0/pause").await.assert_refusal(503, "stopped", "stopped");
}

#[tokio::test]
async fn a_stalled_listener_fails_liveness_and_leaves_no_request_waiting() {
    let ((_broker, app), gate) = (shop(1), Gate::default());
    let stall = gate.clone();
    let app = app.route(orders()).on_event(move |event| {
        if matches!(event, Event::EventsPolled { .. }) {
            stall.pass_blocking();
        }
    });
    let service = Service::start(app).await;
    until("the listener to stall", || gate.waiting() > 0).await;

    // On a paused clock, our own server would give up on each connection before its request came.
    let site = mount(Http::new().token(TOKEN).router(service.running.handle())).await;
    tokio::time::pause();
    let dead = request("GET", &format!("{site}/livez"), None).await;
    let status = request("GET", &format!("{site}/status"), None).await;
    let command = request("POST", &format!("{site}/partitions/orders/0/pause"), Some(&format!("Bearer {TOKEN}"))).await;
    tokio::time::resume();
    gate.open();

    assert!(dead.status == 503 && dead.text.contains("the listener of shop/default has not answered"), "{dead:?}");
    assert_eq!(status.json()["unresponsive"], json!(["shop/default"]));
    command.assert_refusal(504, "timeout", "may still be carried out");
    service.answers("/livez", 200).await;
    // The runtime's clock is now ahead, and past any deadline for waiting on the stop.
    let handle = service.running.handle();
    handle.stop();
    until("the stop", || handle.phase() == Phase::Stopped).await;
    service.stop().await;
}
