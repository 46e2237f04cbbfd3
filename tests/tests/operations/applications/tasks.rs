//! The user's tasks beside an app.

use karafka_core::prelude::*;
use karafka_core::{Phase, RunError, Running};
use karafka_testing::EmbeddedBroker;

use super::{SECOND, TOPIC};

async fn start(shutdown_seconds: u32) -> (EmbeddedBroker, Running) {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic(TOPIC, 1).unwrap();
    let app = App::builder("shop").brokers(broker.brokers()).shutdown_timeout(shutdown_seconds * SECOND);
    (broker, app.route(Route::each(TOPIC, async |_, _| Ok(()))).build().unwrap().start().await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_producer_closes_only_after_a_task_that_outlasts_the_consumers() {
    let (broker, running) = start(60).await;
    let app = running.handle();
    running.spawn("done at once", async { Ok(()) });
    running.spawn("drain", async move {
        app.stopping().await;
        while app.phase() != Phase::Stopping {
            tokio::task::yield_now().await;
        }
        while !app.status().await.partitions.is_empty() {}
        tokio::time::sleep(SECOND).await;
        Ok(_ = app.producer().send(Record::to(TOPIC)).await?)
    });
    assert_eq!(running.handle().phase(), Phase::Running);
    running.stop().await.unwrap();
    assert_eq!(broker.end_offset(TOPIC, 0).unwrap(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_task_that_fails_or_panics_stops_the_app_with_its_error() {
    for (panics, says) in [(false, "the port is taken"), (true, "panicked: no port")] {
        let (_broker, running) = start(60).await;
        running.spawn("api", async move { if panics { panic!("no port") } else { Err("the port is taken".into()) } });
        let error = running.handle().stopped().await.unwrap_err();
        assert!(
            matches!(&error, RunError::Task { name, failure } if name == "api" && failure.to_string() == says),
            "{error}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_task_that_ignores_the_stop_is_cancelled_and_named() {
    let ((_broker, running), (alive, dropped)) = (start(5).await, tokio::sync::oneshot::channel::<()>());
    running.spawn("deaf", async move {
        let _alive = alive;
        std::future::pending().await
    });
    let error = running.stop().await.unwrap_err().to_string();
    assert!(error.contains("\"deaf\"") && error.contains("shutdown timeout"), "{error}");
    dropped.await.unwrap_err();
}
