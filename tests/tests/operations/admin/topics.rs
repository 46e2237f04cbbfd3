//! Topics, their configs and their watermarks.

use karafka_core::admin::{Admin, AdminError, ConfigChange, TopicSpec};
use karafka_tests::Fixture;

use super::{admin, assert_says};

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_topic_is_created_grown_and_deleted_and_each_change_shows_at_once() {
    let fixture = Fixture::new(1);
    let (admin, name) = (admin(&fixture), format!("{}.new", fixture.topic));
    let spec = TopicSpec::new(&name, 2).replication(1);
    admin.create_topic(&spec).await.unwrap();
    assert!(admin.topics().await.unwrap().iter().any(|topic| *topic == *name));
    assert_eq!(admin.create_topic(&spec).await, Err(AdminError::TopicExists((&name).into())));

    admin.grow_topic(&name, 3).await.unwrap();
    let described = admin.describe_topic(&name).await.unwrap();
    assert_eq!(Vec::from_iter(described.partitions.iter().map(|info| info.partition.get())), [0, 1, 2]);
    for info in described.partitions {
        assert_eq!((Vec::from_iter(info.leader), info.in_sync), (info.replicas.clone(), info.replicas));
    }
    fixture.write(&name, [(2, "key", "value")]);
    assert_eq!(admin.watermarks(&name).await.unwrap()[2].end, 1);
    assert_says(admin.grow_topic(&name, 2).await, "3 partition");

    admin.delete_topic(&name).await.unwrap();
    assert!(!admin.topics().await.unwrap().iter().any(|topic| *topic == *name));
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn every_call_names_a_topic_that_is_missing_and_none_creates_it() {
    let fixture = Fixture::new(1);
    let (admin, name) = (admin(&fixture), format!("{}.missing", fixture.topic));
    let errors = [
        admin.describe_topic(&name).await.err(),
        admin.watermarks(&name).await.err(),
        admin.lag(&fixture.group, [&fixture.topic, &name]).await.err(),
        admin.grow_topic(&name, 2).await.err(),
        admin.topic_configs(&name).await.err(),
        admin.alter_topic_configs(&name, &[ConfigChange::set("retention.ms", 1)]).await.err(),
        admin.delete_topic(&name).await.err(),
    ];
    assert_eq!(errors.to_vec(), vec![Some(AdminError::UnknownTopic(name.into())); 7]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn changing_one_config_leaves_the_others() {
    let fixture = Fixture::new(1);
    let (admin, name) = (admin(&fixture), format!("{}.new", fixture.topic));
    let spec = TopicSpec::new(&name, 1).config("retention.ms", 60_000).config("max.message.bytes", 5000);
    admin.create_topic(&spec).await.unwrap();
    let changes = [ConfigChange::set("cleanup.policy", "compact"), ConfigChange::unset("retention.ms")];
    admin.alter_topic_configs(&name, &changes).await.unwrap();
    admin.alter_topic_configs(&name, &[]).await.unwrap();
    let twice = [ConfigChange::unset("cleanup.policy"), ConfigChange::unset("cleanup.policy")];
    assert_says(admin.alter_topic_configs(&name, &twice).await, "Duplicate");

    let half_wrong = [ConfigChange::set("max.message.bytes", 1), ConfigChange::set("retension.ms", 1)];
    assert_says(admin.alter_topic_configs(&name, &half_wrong).await, "retension.ms");
    let configs = admin.topic_configs(&name).await.unwrap();
    let own = |name: &str| configs[name].value.as_deref().filter(|_| configs[name].overridden);
    assert_eq!(["cleanup.policy", "max.message.bytes", "retention.ms"].map(own), [Some("compact"), Some("5000"), None]);
    assert_eq!(configs["retention.ms"], admin.topic_configs(&fixture.topic).await.unwrap()["retention.ms"]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn the_brokers_reason_to_refuse_a_topic_is_passed_on() {
    let fixture = Fixture::new(1);
    let (admin, spec) = (admin(&fixture), TopicSpec::new(format!("{}.new", fixture.topic), 1));
    assert_says(
        admin.create_topic(&spec.clone().replication(99)).await,
        if karafka_tests::older_release().is_some() { " 99 " } else { "replication factor of 99" },
    );
    assert_says(admin.create_topic(&spec.config("retention.ms", "a week")).await, "a week");
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn many_calls_at_once_from_clones_each_get_their_own_answer() {
    let fixture = Fixture::new(2);
    fixture.fill(1, 5);
    fixture.kafka.delete_records(&fixture.topic, 1, 2).unwrap();
    let (admin, other) = (admin(&fixture), fixture.another_topic("other", 1));
    let ask = |topic: &String| {
        let (admin, topic) = (admin.clone(), topic.clone());
        tokio::spawn(async move { admin.watermarks(topic).await.unwrap() })
    };
    let calls: Vec<_> = [&fixture.topic, &other].into_iter().cycle().take(20).map(ask).collect();
    for (call, expected) in calls.into_iter().zip([&[(0, 0), (2, 5)][..], &[(0, 0)]].into_iter().cycle()) {
        assert_eq!(Vec::from_iter(call.await.unwrap().iter().map(|row| (row.start.get(), row.end.get()))), expected);
    }
}

#[tokio::test]
async fn bad_input_is_refused_before_anything_connects() {
    assert_says(Admin::builder().build(), "brokers: none is given");
    let broker = karafka_testing::EmbeddedBroker::start().unwrap();
    broker.set_down().unwrap();
    let builder = Admin::builder().brokers(broker.brokers());
    assert_says(builder.clone().kafka("isolation.level", "sometimes").build(), "isolation.level");

    let admin = builder.kafka("sasl.password", "hunter2").build().unwrap();
    assert!(!format!("{admin:?}").contains("hunter2"));
    assert_says(admin.delete_topic("a b").await, "use ASCII letters");
    assert_says(admin.create_topic(&TopicSpec::new("orders", 0)).await, "from 1 to 100,000 partitions");
    assert_says(admin.grow_topic("orders", u32::MAX).await, "out of expected range");
    assert_says(admin.alter_topic_configs("orders", &[ConfigChange::set("a\0", 1)]).await, "NUL");
    assert_says(admin.delete_group(" ").await, "must not be empty");
}
