//! Commits whose answers a test writes itself, on the bare state machine.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use karafka_core::driver::{
    Action, Drained, Driver, Machine, Notice, ProducerBackend, Receipt, RequestId, TopicDescription,
};
use karafka_core::prelude::*;
use karafka_core::{Commit, ErrorCode, KafkaError, Now};

struct Nowhere;

impl ProducerBackend for Nowhere {
    fn send(&self, _: Record, _: Receipt) {}
}

fn now() -> Now {
    Now::new(tokio::time::Instant::now().into_std(), SystemTime::UNIX_EPOCH)
}

fn orders() -> TopicPartition {
    TopicPartition::new("orders", 0)
}

fn answer(machine: &mut Machine, request: RequestId, found: Result<i64, ErrorCode>) {
    let result =
        found.map(|offset| vec![(orders(), Ok(Some(Commit::new(offset.into()).with_leader_epoch(Some(0.into())))))]);
    machine.notify(Notice::Answer { request, result: result.map_err(|code| KafkaError::new(code, "refused")) }, now());
}

/// Lets one message arrive, and runs until the machine asks for a commit, or for `limit`.
async fn next_commit(machine: &mut Machine, arrives: i64, limit: Duration) -> Option<(RequestId, i64)> {
    let deadline = now().instant() + limit;
    machine.notify(Notice::Readable(orders()), now());
    while now().instant() < deadline {
        match machine.poll(now()) {
            Some(Action::Commit { request, commits, .. }) => return Some((request, commits[0].1.offset().get())),
            Some(Action::FindCommitted { request, .. }) => answer(machine, request, Ok(0)),
            Some(Action::Fetch { .. }) => machine.notify(Notice::Readable(orders()), now()),
            Some(Action::Drain { .. }) => {
                let mut drained = Drained::default();
                drained.messages.push(Message::builder(orders(), arrives.into()).build());
                machine.notify(Notice::Drained(drained), now());
            }
            _ => tokio::time::sleep(Duration::from_millis(1)).await,
        }
    }
    None
}

/// Assigns the partition, and acknowledges the commit with which every assignment begins.
async fn assign(machine: &mut Machine) {
    let topics = [(orders().topic().clone(), Ok(Some(TopicDescription::new(None, 1))))].into();
    machine.notify(Notice::Described { cluster: None, topics }, now());
    machine.notify(Notice::Assigned(vec![orders()]), now());
    let (request, offset) = next_commit(machine, 0, Duration::from_millis(400)).await.unwrap();
    assert_eq!(offset, 0);
    answer(machine, request, Ok(0));
}

/// A broker that is stuck for a while stores the requests of a broken connection when it gets to
/// them, over whatever came on the new one.
#[tokio::test(start_paused = true)]
async fn nothing_newer_follows_a_commit_that_timed_out_until_its_copies_have_landed() {
    let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) });
    let app = App::builder("shop").route(route).commit_interval(Duration::from_millis(20));
    let machine = &mut Driver::new(Arc::new(Nowhere), || {}).machines(app, now()).unwrap().remove(0);
    assign(machine).await;
    let short = Duration::from_millis(400);

    let (request, first) = next_commit(machine, 0, short).await.unwrap();
    answer(machine, request, Err(ErrorCode::TIMED_OUT));
    let (request, again) = next_commit(machine, 1, short).await.unwrap();
    answer(machine, request, Ok(again));
    assert_eq!((first, again), (1, 1));
    assert_eq!(next_commit(machine, 2, short).await, None);

    let (request, later) = next_commit(machine, 3, short).await.unwrap();
    answer(machine, request, Err(ErrorCode::new(-1)));
    let (_, after_a_refusal) = next_commit(machine, 4, short).await.unwrap();
    assert_eq!((later, after_a_refusal), (4, 5));
}

/// A machine whose handler hangs on offset 0, which it has been given.
async fn busy_machine() -> Machine {
    let route = Route::each("orders", |_: Message, _: Context| std::future::pending());
    let mut machine =
        Driver::new(Arc::new(Nowhere), || {}).machines(App::builder("shop").route(route), now()).unwrap().remove(0);
    assign(&mut machine).await;
    assert_eq!(next_commit(&mut machine, 0, Duration::from_millis(400)).await, None);
    machine
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_recreated_during_a_revocation_gets_a_last_commit_of_zero() {
    let machine = &mut busy_machine().await;
    machine.notify(Notice::Revoked { partitions: vec![orders()], lost: false }, now());
    machine.notify(Notice::Recreated(vec![orders()]), now());
    let (request, offset) = next_commit(machine, 0, Duration::from_millis(400)).await.unwrap();
    assert_eq!(offset, 0);
    answer(machine, request, Ok(0));
    assert!(std::iter::from_fn(|| machine.poll(now())).any(|action| matches!(action, Action::Release)));
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_recreated_during_a_stop_does_not_put_its_deadline_off() {
    let machine = &mut busy_machine().await;
    machine.stop();
    assert_eq!(next_commit(machine, 0, Duration::from_secs(10)).await, None);
    machine.notify(Notice::Recreated(vec![orders()]), now());
    // The commit of 0 is never answered.
    let deadline = now().instant() + Duration::from_secs(15);
    while !matches!(machine.poll(now()), Some(Action::Close { .. })) {
        assert!(now().instant() < deadline, "the stop has outlasted its 25 s");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_was_taken_on_trust_is_checked_once_the_topics_id_is_known() {
    let describe = |machine: &mut Machine, id: Option<u128>| {
        let topics = [(orders().topic().clone(), Ok(Some(TopicDescription::new(id.map(Into::into), 1))))].into();
        machine.notify(Notice::Described { cluster: None, topics }, now());
    };
    let start = |id, found: Commit| {
        let app = App::builder("shop").route(Route::each("orders", |_: Message, _: Context| async { Ok(()) }));
        let mut machine = Driver::new(Arc::new(Nowhere), || {}).machines(app, now()).unwrap().remove(0);
        describe(&mut machine, id);
        machine.notify(Notice::Assigned(vec![orders()]), now());
        let Some(Action::FindCommitted { request, .. }) = machine.poll(now()) else { panic!("it asks for the commit") };
        machine.notify(Notice::Answer { request, result: Ok(vec![(orders(), Ok(Some(found)))]) }, now());
        machine
    };
    let commit = |machine: &mut Machine| {
        let sent = |action| {
            if let Action::Commit { request, mut commits, .. } = action {
                Some((request, commits.remove(0).1))
            } else {
                None
            }
        };
        let (request, commit) = std::iter::from_fn(|| machine.poll(now())).find_map(sent)?;
        answer(machine, request, Ok(0));
        Some(commit)
    };
    let of_the_old_topic =
        commit(&mut start(Some(1), Commit::new(50.into()).with_leader_epoch(Some(0.into())))).unwrap();
    for (id, goes_on_from) in [(1, None), (2, Some(0))] {
        let machine = &mut start(None, of_the_old_topic.clone());
        assert_eq!(commit(machine).unwrap().offset(), 50);
        describe(machine, Some(id));
        assert_eq!(commit(machine).map(|commit| commit.offset().get()), goes_on_from);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_commit_that_finds_the_assignment_lost_revokes_the_partition() {
    let (sender, mut contexts) = tokio::sync::mpsc::unbounded_channel();
    let route = Route::each_with("orders", sender, async |sender, message: Message, ctx: Context| {
        ctx.mark_as_consumed(&message)?;
        let reply = ctx.commit();
        _ = sender.send((ctx, reply));
        std::future::pending().await
    });
    let app = App::builder("shop").route(route);
    let machine = &mut Driver::new(Arc::new(Nowhere), || {}).machines(app, now()).unwrap().remove(0);
    assign(machine).await;
    let (request, _) = next_commit(machine, 0, Duration::from_millis(400)).await.unwrap();
    let (ctx, reply) = contexts.recv().await.unwrap();
    assert!(!ctx.is_revoked());
    let assignment_lost = ErrorCode::new(-142);
    answer(machine, request, Err(assignment_lost));
    assert!(ctx.is_revoked());
    assert!(matches!(reply.await, Err(karafka_core::CommandError::NotOwner(_))));
}
