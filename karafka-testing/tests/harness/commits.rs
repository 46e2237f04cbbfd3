//! Commits whose answers a test writes itself, on the bare state machine.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use karafka_core::driver::{Action, Drained, Driver, Machine, Notice, Outlet, Receipt, RequestId};
use karafka_core::prelude::*;
use karafka_core::{Commit, ErrorCode, KafkaError, Now};

struct Nowhere;

impl Outlet for Nowhere {
    fn send(&self, _: Record, _: Receipt) {}
}

fn now() -> Now {
    Now::new(tokio::time::Instant::now().into_std(), SystemTime::UNIX_EPOCH)
}

fn orders() -> TopicPartition {
    TopicPartition::new("orders", 0)
}

fn answer(machine: &mut Machine, request: RequestId, found: Result<i64, ErrorCode>) {
    let result = found.map(|offset| vec![(orders(), Ok(Some(Commit::new(offset.into()))))]);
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
                machine.drained(drained);
            }
            _ => tokio::time::sleep(Duration::from_millis(1)).await,
        }
    }
    None
}

/// A broker that is stuck for a while stores the requests of a broken connection when it gets to
/// them, over whatever came on the new one.
#[tokio::test(start_paused = true)]
async fn nothing_newer_follows_a_commit_that_timed_out_until_its_copies_have_landed() {
    let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) });
    let app = App::builder("shop").route(route).commit_interval(Duration::from_millis(20));
    let machine = &mut Driver::new(Arc::new(Nowhere), || {}).machines(app, now()).unwrap().remove(0);
    machine.notify(Notice::Assigned(vec![orders()]), now());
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
