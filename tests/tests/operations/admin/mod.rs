//! The admin API.

mod groups;
mod migration;
mod outages;
mod topics;

use karafka_core::admin::{Admin, AdminError, OffsetReset, TopicPlan, TopicSpec};
use karafka_core::prelude::*;
use karafka_testing::EmbeddedBroker;
use karafka_tests::{Fixture, TIMEOUT};

fn admin(fixture: &Fixture) -> Admin {
    Admin::builder().brokers(fixture.kafka.brokers()).build().unwrap().with_timeout(TIMEOUT)
}

/// A route whose handler does nothing.
pub(crate) fn idle(topic: &str) -> Route {
    Route::each(topic, |_: Message, _: Context| async { Ok(()) })
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, words: &str) {
    let said = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(said.contains(words), "{words:?} is missing from: {said}");
}

/// Programs spawn these calls, so a future that is no longer `Send` would break them.
#[tokio::test]
async fn every_call_can_be_spawned() {
    let broker = EmbeddedBroker::start().unwrap();
    let admin = Admin::builder().brokers(broker.brokers()).build().unwrap();
    let calls = tokio::spawn(async move {
        // Each is refused for its name, before anything is sent.
        let (specs, resets) = ([TopicSpec::new("", 1)], [OffsetReset::shift("", 1)]);
        let refusals = [
            admin.describe_topic("").await.err(),
            admin.create_topic(&specs[0]).await.err(),
            admin.delete_topic("").await.err(),
            admin.grow_topic("", 2).await.err(),
            admin.watermarks("").await.err(),
            admin.topic_configs("").await.err(),
            admin.alter_topic_configs("", &[]).await.err(),
            admin.lag("shop", [""]).await.err(),
            admin.group_lag("").await.err(),
            admin.members("").await.err(),
            admin.delete_group("").await.err(),
            admin.reset_offsets("shop", &resets).await.err(),
            admin.plan_topics(&specs).await.err(),
        ];
        assert!(refusals.iter().all(|error| matches!(error, Some(AdminError::Invalid(_)))), "{refusals:?}");
        admin.apply_reset(&admin.plan_reset("shop", &[]).await?).await?;
        admin.migrate(&TopicPlan::default()).await?;
        admin.topics().await
    });
    assert_eq!(calls.await.unwrap(), Ok(Vec::new()));
}
