//! A member that has been replaced commits nothing.

use std::time::Duration;

use karafka_core::extension::{
    GroupCommit, Pending, StepError, Transact, Transaction, TransactionalProducer, Uncommitted,
};
use karafka_core::prelude::*;
use karafka_core::{ErrorCode, Event, KafkaError, Producer};
use karafka_tests::{Fixture, Gate, Log, until};

use super::{Outputs, copies};
use crate::process::Process;
use crate::support::{Member, Protocol, commit_reaches, millis, under_each_protocol};

/// Longer than a test waits, so that only the group can be what stops a zombie.
const TIMEOUT: Duration = Duration::from_secs(600);

async fn a_process_that_was_frozen_in_a_transaction_adds_no_output_when_it_wakes(protocol: Protocol) {
    let fixture = Fixture::new(1);
    let outputs = Outputs::new(&fixture);
    fixture.fill(0, 10);
    let (to, timeout) = (format!("copy-to={}", outputs.0), format!("transaction-ms={}", TIMEOUT.as_millis()));
    let mut zombie = Process::start(&fixture, protocol, &[&to, &timeout, "delay-ms=2500"]);
    zombie.prints("holding 0 0").await;
    zombie.signal(libc::SIGSTOP);
    let next = Member::start(protocol.app(&fixture), outputs.route(&fixture)).await;
    until("the next owner's commit", || next.journal.commits(0).contains(&10)).await;
    zombie.signal(libc::SIGCONT);
    // The reader gets past the zombie's transaction only once that has ended.
    outputs.assert_once_each(&fixture, 10);
    assert_eq!(copies(&outputs.read(&fixture, "read_uncommitted"), (0, 0)), 2);
    zombie.signal(libc::SIGTERM);
    zombie.exits_cleanly().await;
    next.stop().await;
}
under_each_protocol!(a_process_that_was_frozen_in_a_transaction_adds_no_output_when_it_wakes);

/// Transactions whose offsets wait at a gate, even beyond the end of their app's membership.
#[derive(Clone)]
struct Dawdling {
    maker: Producer,
    gate: Gate,
    offers: Log<Result<(), StepError>>,
}

struct Open(Dawdling, TransactionalProducer, Producer);

impl Transact for Dawdling {
    fn begin(&self) -> Pending<Result<Box<dyn Transaction>, KafkaError>> {
        let this = self.clone();
        Box::pin(async move {
            let mut producer = this.maker.transactional(&format!("dawdling-{:x}", fastrand::u64(..)), TIMEOUT)?;
            producer.init().await?;
            let sender = producer.begin().await?;
            Ok(Box::new(Open(this, producer, sender)) as _)
        })
    }

    fn timeout(&self) -> Duration {
        TIMEOUT
    }
}

impl Transaction for Open {
    fn producer(&self) -> Producer {
        self.2.clone()
    }

    fn commit(self: Box<Self>, commit: GroupCommit) -> Pending<Result<(), Uncommitted>> {
        let Self(Dawdling { gate, offers, .. }, mut producer, _) = *self;
        let task = tokio::spawn(async move {
            gate.pass().await;
            let offered = producer.offer(commit).await;
            offers.push(offered.clone());
            offered.map_err(|error| Uncommitted::Aborted(error.into()))?;
            producer.commit().await.map_err(|error| Uncommitted::Unknown(error.into()))
        });
        Box::pin(async { task.await.unwrap() })
    }

    fn abort(self: Box<Self>) -> Pending<Result<(), KafkaError>> {
        Box::pin(async { Ok(()) })
    }
}

async fn the_group_refuses_an_offset_that_is_offered_after_its_partition_has_moved(protocol: Protocol) {
    let (fixture, gate, offers) = (Fixture::new(2), Gate::default(), Log::default());
    let outputs = Outputs::new(&fixture);
    (0..2).for_each(|partition| fixture.kafka.commit(&fixture.group, &fixture.topic, partition, 0, b"").unwrap());
    fixture.fill_all(1);
    let state = (gate.clone(), offers.clone());
    let route = outputs.route(&fixture).backoff(Backoff::fixed(millis(10))).transaction_source(move |maker| Dawdling {
        maker: maker.clone(),
        gate: state.0.clone(),
        offers: state.1.clone(),
    });
    let slow = Member::start(protocol.app(&fixture).revoke_timeout(millis(200)), route).await;
    until("both transactions to have their offsets", || gate.waiting() == 2).await;
    let next = Member::start(protocol.app(&fixture), outputs.route(&fixture)).await;
    let taken = next.owns(1).await[0];
    commit_reaches(&fixture, taken, 1).await;
    gate.open();
    fixture.caught_up().await;
    outputs.assert_once_each(&fixture, 1);
    let refused = offers.pick(|offer| Some(KafkaError::from(offer.clone().err()?).code()));
    assert!(!refused.is_empty() && refused.iter().all(|code| *code == ErrorCode::ILLEGAL_GENERATION), "{refused:?}");
    slow.stop().await;
    next.stop().await;
}
under_each_protocol!(the_group_refuses_an_offset_that_is_offered_after_its_partition_has_moved);

/// librdkafka lets such a member keep its partition, and reports no loss.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_static_member_that_was_dropped_in_mid_rebalance_goes_on_from_the_groups_commit() {
    let (fixture, joined) = (Fixture::new(2), Gate::default());
    let outputs = Outputs::new(&fixture);
    fixture.fill_all(5);
    let to = format!("copy-to={}", outputs.0);
    let settings = [&to, "group.instance.id=static", "delay-ms=3000", "shutdown-ms=1500"];
    let zombie = Process::start(&fixture, Protocol::Cooperative, &settings);
    zombie.prints("holding 0 0").await;
    zombie.prints("holding 1 0").await;
    // The round that gives this member nothing asks the other for one of its partitions.
    let notice = joined.clone();
    let app = Protocol::Cooperative.app(&fixture).on_event(move |event| {
        if matches!(event, Event::Assigned { .. }) {
            notice.open();
        }
    });
    let next = Member::start(app, outputs.route(&fixture)).await;
    until("the first round", || joined.is_open()).await;
    zombie.signal(libc::SIGSTOP);
    next.owns(2).await;
    fixture.caught_up().await;
    next.stop().await;
    zombie.signal(libc::SIGCONT);
    fixture.fill_all(5);
    fixture.caught_up().await;
    outputs.assert_once_each(&fixture, 10);
}
