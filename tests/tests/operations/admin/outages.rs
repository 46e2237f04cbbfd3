//! Calls to a cluster that is away, slow, limited or locked.

use std::time::Duration;

use karafka_core::admin::{Admin, AdminError, OffsetReset, TopicSpec};
use karafka_core::prelude::*;
use karafka_testing::EmbeddedBroker;
use karafka_tests::{Fixture, TIMEOUT, eventually};
use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use super::{admin, assert_says, idle};

const BRIEF: Duration = Duration::from_millis(400);

fn embedded() -> (EmbeddedBroker, Admin) {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("orders", 1).unwrap();
    let admin = Admin::builder().brokers(broker.brokers()).build().unwrap().with_timeout(TIMEOUT);
    (broker, admin)
}

/// librdkafka aborts the process if a coordinator comes back to a request that has timed out.
#[tokio::test]
async fn calls_end_in_an_outage_and_are_not_carried_out_after_it() {
    let (broker, admin) = embedded();
    let plan = admin.plan_reset("shop", &[OffsetReset::to("orders", 0)]).await.unwrap();
    broker.set_down().unwrap();

    let hasty = admin.with_timeout(BRIEF);
    let errors = tokio::join!(
        async { hasty.apply_reset(&plan).await.err() },
        async { hasty.group_lag("shop").await.err() },
        async { hasty.members("shop").await.err() },
        async { hasty.delete_group("shop").await.err() },
        async { hasty.topics().await.err() },
        async { hasty.watermarks("orders").await.err() },
    );
    for error in <[_; 6]>::from(errors) {
        assert!(matches!(error, Some(AdminError::Unreachable(_) | AdminError::TimedOut(_))), "{error:?}");
    }
    assert!(tokio::time::timeout(BRIEF, admin.apply_reset(&plan)).await.is_err(), "this one is cancelled");

    // One that is still waiting when the broker returns gets its answer.
    let (lag, ()) = tokio::join!(admin.lag("shop", ["orders"]), async { broker.set_up().unwrap() });
    assert_eq!(lag.unwrap()[0].committed, None);
    admin.apply_reset(&plan).await.unwrap();
    assert_eq!(broker.committed("shop", "orders", 0).unwrap(), Some(0));
}

#[tokio::test]
async fn an_error_tells_a_broker_that_is_away_from_one_that_is_slow() {
    let (broker, admin) = embedded();
    admin.watermarks("orders").await.unwrap();
    broker.set_latency(TIMEOUT).unwrap();
    let slow = admin.with_timeout(BRIEF).watermarks("orders").await;
    assert!(matches!(slow, Err(AdminError::TimedOut(_))), "{slow:?}");
    assert_says(slow, "cannot read the watermarks of topic orders: not done within 400ms");

    broker.set_down().unwrap();
    let away = admin.with_timeout(Duration::from_secs(2)).watermarks("orders").await;
    assert!(matches!(away, Err(AdminError::Unreachable(_))), "{away:?}");
    assert_says(away.clone(), &format!("no answer from the brokers at {}", broker.brokers()));
    assert_says(away, "Connection refused");
}

#[tokio::test]
async fn a_lost_connection_is_not_blamed_once_a_broker_has_answered_again() {
    let cluster = MockCluster::new(1).unwrap();
    let refusals = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_COORDINATOR_LOAD_IN_PROGRESS; 1000];
    cluster.request_errors(RDKafkaApiKey::OffsetFetch, &refusals);
    cluster.broker_down(1).unwrap();
    let admin = Admin::builder().brokers(cluster.bootstrap_servers()).build().unwrap();
    let (patient, hasty) = (admin.with_timeout(Duration::from_secs(4)), admin.with_timeout(BRIEF / 4));
    let come_back = async {
        // Once a later call has met the outage, so has the first.
        let is_away = async || matches!(hasty.topics().await, Err(AdminError::Unreachable(_))).then_some(());
        eventually("the outage to show", is_away).await;
        cluster.broker_up(1).unwrap();
    };
    let (loading, ()) = tokio::join!(patient.group_lag("shop"), come_back);
    assert!(matches!(loading, Err(AdminError::TimedOut(_))), "{loading:?}");
    assert_says(loading, "Coordinator load in progress");
}

#[tokio::test]
async fn a_broker_that_lacks_a_request_says_so() {
    let (_broker, admin) = embedded();
    for error in [admin.create_topic(&TopicSpec::new("refunds", 1)).await, admin.delete_group("shop").await] {
        assert_says(error, "not supported by broker");
    }
    assert_eq!(admin.topics().await.unwrap(), ["orders"]);
}

#[tokio::test]
async fn the_apps_token_provider_is_asked_and_its_failure_ends_the_call() {
    let (broker, _) = embedded();
    let app = App::builder("shop").brokers(broker.brokers()).route(idle("orders"));
    let app = app.kafka("security.protocol", "SASL_PLAINTEXT").kafka("sasl.mechanism", "OAUTHBEARER");
    let admin = app.oauth(|| async { Err("the vault is sealed".into()) }).build().unwrap().admin();
    let refused = admin.with_timeout(TIMEOUT).topics().await;
    assert!(matches!(refused, Err(AdminError::Authentication(_))), "{refused:?}");
    assert_says(refused, "the vault is sealed");
}

/// Each client is then destroyed with its request in another state.
#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn calls_may_be_given_up_at_any_moment() {
    let fixture = Fixture::new(2);
    let (admin, Fixture { topic, group, .. }) = (admin(&fixture), &fixture);
    let plan = admin.plan_reset(group, &[OffsetReset::to(topic, 0)]).await.unwrap();
    let absent = format!("{group}.absent");
    for micros in (0..20_000).step_by(1000) {
        let hasty = admin.with_timeout(Duration::from_micros(micros));
        let errors = tokio::join!(
            async { hasty.apply_reset(&plan).await.err() },
            async { hasty.group_lag(group).await.err() },
            async { hasty.delete_group(&absent).await.err() },
            async { hasty.topic_configs(topic).await.err() },
            async { hasty.watermarks(topic).await.err() },
        );
        for error in <[_; 5]>::from(errors).into_iter().flatten() {
            assert!(matches!(error, AdminError::TimedOut(_) | AdminError::UnknownGroup(_)), "{error:?}");
        }
    }
    admin.apply_reset(&plan).await.unwrap();
    assert_eq!(fixture.committed(1), Some(0));
}
