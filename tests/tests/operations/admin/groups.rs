//! Lag, moving offsets and deleting groups.

use std::time::{Duration, SystemTime};

use karafka_core::admin::{Admin, AdminError, OffsetReset, PartitionLag};
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_tests::{Fixture, Log, TIMEOUT, Writer, until, until_eq};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::{admin, assert_says, idle};

fn lags(rows: Result<Vec<PartitionLag>, AdminError>) -> Vec<Option<u64>> {
    rows.unwrap().iter().map(|row| row.lag).collect()
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn lag_counts_what_is_still_in_the_log_beyond_the_commit() {
    let fixture = Fixture::new(4);
    let (admin, Fixture { kafka, topic, group, .. }) = (admin(&fixture), &fixture);
    fixture.fill_all(10);
    assert_eq!(lags(admin.lag(group, [topic]).await), [None; 4]);
    assert_eq!(lags(admin.group_lag(group).await), []);

    for (partition, offset) in [(0, 4), (1, 1), (2, 50)] {
        kafka.commit(group, topic, partition, offset, b"").unwrap();
    }
    kafka.delete_records(topic, 1, 7).unwrap();
    let rows = admin.lag(group, [topic]).await;
    assert_eq!(rows, admin.group_lag(group).await);
    assert_eq!(lags(rows), [Some(6), Some(3), Some(0), None]);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn an_open_transaction_is_lag_only_for_an_app_that_reads_uncommitted() {
    let fixture = Fixture::new(1);
    let Fixture { kafka, topic, group, .. } = &fixture;
    fixture.fill(0, 3);
    kafka.commit(group, topic, 0, 1, b"").unwrap();
    let mut config = ClientConfig::new();
    let producer: BaseProducer =
        config.set("bootstrap.servers", kafka.brokers()).set("transactional.id", group).create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    producer.begin_transaction().unwrap();
    producer.send(BaseRecord::<(), _>::to(topic).payload("open")).unwrap();
    producer.flush(TIMEOUT).unwrap();

    for (level, lag) in [("read_committed", 2), ("read_uncommitted", 3)] {
        let app = fixture.app().consumer_kafka("isolation.level", level).route(idle(topic)).build().unwrap();
        assert_eq!(lags(app.admin().with_timeout(TIMEOUT).lag(group, [topic]).await), [Some(lag)], "{level}");
    }
    producer.abort_transaction(TIMEOUT).unwrap();
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn offsets_move_to_an_end_an_offset_or_a_time_or_by_a_shift() {
    let fixture = Fixture::new(2);
    let (admin, Fixture { kafka, topic, group, .. }) = (admin(&fixture), &fixture);
    let first = SystemTime::now() - Duration::from_secs(3600);
    let minute = |n: u64| first + Duration::from_secs(60 * n);
    let writer = Writer::new(&kafka.brokers(), &[]);
    for (partition, n) in (0..10).map(|n| (0, n)).chain((0..5).map(|n| (1, n))) {
        let stamp = minute(n).duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis();
        writer.send(BaseRecord::to(topic).partition(partition).payload(&b"x"[..]).timestamp(stamp as i64));
    }
    writer.flush();
    kafka.delete_records(topic, 0, 2).unwrap();

    for (reset, expected) in [
        (OffsetReset::shift(topic, 1), [None, None]),
        (OffsetReset::to(topic, SeekTarget::End).partitions([1]), [None, Some(5)]),
        (OffsetReset::to(topic, SeekTarget::Start), [Some(2), Some(0)]),
        (OffsetReset::to(topic, 4), [Some(4), Some(4)]),
        (OffsetReset::shift(topic, 3), [Some(7), Some(5)]),
        (OffsetReset::shift(topic, i64::MIN), [Some(2), Some(0)]),
        (OffsetReset::to(topic, minute(7)), [Some(7), Some(5)]),
        (OffsetReset::to(topic, SystemTime::UNIX_EPOCH), [Some(2), Some(0)]),
    ] {
        admin.reset_offsets(group, std::slice::from_ref(&reset)).await.unwrap();
        assert_eq!([fixture.committed(0), fixture.committed(1)], expected, "{reset:?}");
    }
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_reset_that_does_not_fit_one_partition_moves_none() {
    let fixture = Fixture::new(2);
    let (admin, Fixture { topic, group, .. }) = (admin(&fixture), &fixture);
    fixture.fill(0, 10);
    let moved = admin.reset_offsets(group, &[OffsetReset::to(topic, 4)]).await;
    assert_says(moved, &format!("cannot move {topic}/1 to offset 4: the log runs from 0 to 0"));
    let moved = admin.reset_offsets(group, &[OffsetReset::to(topic, 0).partitions([0, 2])]).await;
    assert_eq!(moved, Err(AdminError::UnknownPartition(TopicPartition::new(topic, 2))));
    assert_eq!(fixture.committed(0), None);
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_reset_to_the_same_offset_wins_over_what_the_commit_records_as_done() {
    let fixture = Fixture::new(1);
    let Fixture { kafka, topic, group, .. } = &fixture;
    fixture.fill(0, 4);
    let handled = Log::default();
    let run = async |stuck: bool, total: usize| {
        let handle = move |handled: Log<i64>, message: Message, _: Context| async move {
            if stuck && message.offset() == 0 {
                return Err("stuck".into());
            }
            handled.push(message.offset().get());
            Ok(())
        };
        let route = Route::each_with(topic, handled.clone(), handle).parallel_keys(ParallelKeys::by_key());
        let running = fixture.app().route(route).build().unwrap().start().await.unwrap();
        until_eq("the calls", total, || handled.len()).await;
        running.stop().await.unwrap();
    };
    let commit = || kafka.committed_with_metadata(group, topic, 0).unwrap().map(|it| (it.offset, it.metadata.len()));

    run(true, 3).await;
    assert!(matches!(commit(), Some((0, 1..))), "{:?}", commit());
    admin(&fixture).reset_offsets(group, &[OffsetReset::shift(topic, 0)]).await.unwrap();
    assert_eq!(commit(), Some((0, 0)));
    run(false, 3 + 4).await;
}

#[tokio::test]
#[ignore = "needs Java; run tests/run"]
async fn a_group_is_moved_or_deleted_only_once_its_members_have_left() {
    for app in [Fixture::app, Fixture::app_of_kip_848] {
        let fixture = Fixture::new(1);
        let Fixture { topic, group, .. } = &fixture;
        fixture.fill(0, 2);
        let app = app(&fixture).kafka("client.id", "till-7").route(idle(topic)).build().unwrap();
        let admin: Admin = app.admin().with_timeout(TIMEOUT);
        assert_eq!(admin.delete_group(group).await, Err(AdminError::UnknownGroup(group.clone())));

        let running = app.start().await.unwrap();
        fixture.caught_up().await;
        let members = admin.members(group).await.unwrap();
        assert_eq!(Vec::from_iter(members.iter().map(|member| member.client_id.as_str())), ["till-7"]);
        let in_use = Some(AdminError::GroupInUse(group.clone()));
        assert_eq!(admin.reset_offsets(group, &[OffsetReset::to(topic, 0)]).await.err(), in_use);
        assert_eq!(admin.delete_group(group).await.err(), in_use);
        assert_eq!(fixture.committed(0), Some(2));

        running.stop().await.unwrap();
        assert_eq!(admin.members(group).await, Ok(Vec::new()));
        admin.delete_group(group).await.unwrap();
        until("the commit to go", || fixture.committed(0).is_none()).await;
    }
}
