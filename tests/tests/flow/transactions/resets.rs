//! Connections that break, and requests that are never answered.

use std::sync::Arc;

use karafka_core::ErrorKind;
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::{ApiKey, Kafka, Proxy};
use karafka_tests::{Fixture, TIMEOUT, eventually, until};

use super::Outputs;
use crate::support::{Member, millis};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_transactional_route_goes_on_after_each_reset_without_waiting_for_a_timeout() {
    let fixture = Fixture::new(1);
    let (outputs, proxy) = (Outputs::new(&fixture), Proxy::start(fixture.kafka.brokers()).unwrap());
    let route = outputs.route(&fixture).transactional(Transactions::new("test").timeout(9 * TIMEOUT));
    let member = Member::start(fixture.app().brokers(proxy.brokers()), route).await;
    for _ in 0..4 {
        fixture.fill(0, 10);
        fixture.caught_up().await;
        proxy.reset();
    }
    member.stop().await;
    outputs.assert_once_each(&fixture, 40);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn the_other_clients_go_on_after_each_reset() {
    let fixture = Fixture::new(1);
    let (outputs, proxy) = (Outputs::new(&fixture), Proxy::start(fixture.kafka.brokers()).unwrap());
    let copy = async |outputs: Outputs, message: Message, ctx: Context| {
        ctx.producer().send(outputs.record(&message)).await?;
        Ok(())
    };
    let route = Route::each_with(&fixture.topic, outputs.clone(), copy);
    let app = fixture.app().brokers(proxy.brokers()).route(route).build().unwrap();
    let (admin, running) = (app.admin(), app.start().await.unwrap());
    for round in 1..=4_i64 {
        fixture.fill(0, 10);
        fixture.caught_up().await;
        proxy.hold_responses_to(ApiKey::OffsetFetch);
        let interrupt = async {
            until("the admin's request", || proxy.held_responses() > 0).await;
            proxy.reset();
            proxy.heal();
        };
        let (lags, ()) = tokio::join!(admin.group_lag(&fixture.group), interrupt);
        assert_eq!(lags.unwrap()[0].committed, Some(Offset::new(10 * round)));
    }
    running.stop().await.unwrap();
    outputs.assert_once_each(&fixture, 40);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_producer_whose_offsets_get_no_answer_is_replaced_long_before_its_transaction_times_out() {
    let fixture = Fixture::new(1);
    let (outputs, proxy) = (Outputs::new(&fixture), Proxy::start(fixture.kafka.brokers()).unwrap());
    let route = outputs.route(&fixture).transactional(Transactions::new("test").timeout(millis(15_000)));
    let member = Member::start(fixture.app().brokers(proxy.brokers()), route).await;
    fixture.fill(0, 10);
    fixture.caught_up().await;
    proxy.hold_responses_to(ApiKey::TxnOffsetCommit);
    fixture.fill(0, 10);
    let error = eventually("the report", async || member.journal.errors(ErrorKind::TRANSACTION).pop()).await;
    assert!(error.to_string().contains("has not finished a step"), "{error}");
    proxy.heal();
    fixture.caught_up().await;
    member.stop().await;
    outputs.assert_once_each(&fixture, 20);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_transactional_route_goes_on_while_each_broker_in_turn_leaves_the_cluster() {
    let fixture = Fixture::on(Arc::new(Kafka::builder().brokers(3).start().unwrap()), 1);
    let outputs = Outputs::new(&fixture);
    let member = Member::start(fixture.app(), outputs.route(&fixture)).await;
    for broker in 0..3 {
        fixture.fill(0, 10);
        fixture.caught_up().await;
        fixture.kafka.stop_broker(broker).unwrap();
        fixture.fill(0, 10);
        fixture.caught_up().await;
        fixture.kafka.start_broker(broker).unwrap();
    }
    member.stop().await;
    outputs.assert_once_each(&fixture, 60);
}
