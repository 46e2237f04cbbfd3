//! The ledger and collapse against a naive model. The test decides how and when each call ends,
//! and after each step the calls that run and the commit must be the model's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::sample::Index;
use tokio::sync::oneshot;

use crate::support::*;

const LANES: u16 = 3;

#[derive(Clone, Copy, Debug)]
enum Outcome {
    Success,
    /// Success, after asking for a collapse up to this far beyond the message.
    Request(i64),
    Retryable,
    Permanent,
}

#[derive(Clone, Debug)]
enum Step {
    Send { hole: u32, lane: u16 },
    End(Index, Outcome),
    WaitOutBackoff,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let hole = prop_oneof![3 => Just(0), 2 => 1..4_u32, 1 => Just(1_000_000)];
    let outcome = prop_oneof![
        12 => Just(Outcome::Success),
        1 => (0..10_i64).prop_map(Outcome::Request),
        1 => Just(Outcome::Retryable),
        2 => Just(Outcome::Permanent),
    ];
    let step = prop_oneof![
        4 => (hole, 0..LANES).prop_map(|(hole, lane)| Step::Send { hole, lane }),
        5 => (any::<Index>(), outcome).prop_map(|(which, outcome)| Step::End(which, outcome)),
        1 => Just(Step::WaitOutBackoff),
    ];
    prop::collection::vec(step, 1..150)
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Mode {
    #[default]
    Spread,
    Gathering,
    Collapsed,
}

#[derive(Debug, Default)]
struct Model {
    max_ahead: usize,
    /// Each message's lane, by offset.
    log: BTreeMap<i64, u16>,
    end: i64,
    done: BTreeSet<i64>,
    dead: Vec<i64>,
    /// By offset: the lane, and whether it runs collapsed.
    running: BTreeMap<i64, (u16, bool)>,
    mode: Mode,
    backing_off: bool,
    highest_started: i64,
    collapsed_until: i64,
}

impl Model {
    fn commit(&self) -> i64 {
        self.log.keys().copied().find(|offset| !self.done.contains(offset)).unwrap_or(self.end)
    }

    fn collapse(&mut self, until: i64) {
        self.collapsed_until = self.collapsed_until.max(until);
        if self.mode == Mode::Spread {
            self.mode = Mode::Gathering;
        }
    }

    fn end_call(&mut self, offset: i64, outcome: Outcome) {
        let (_, collapsed) = self.running.remove(&offset).unwrap();
        match outcome {
            Outcome::Success | Outcome::Request(_) => _ = self.done.insert(offset),
            Outcome::Permanent if collapsed => {
                self.done.insert(offset);
                self.dead.push(offset);
            }
            Outcome::Permanent | Outcome::Retryable => self.backing_off = true,
        }
        match outcome {
            Outcome::Request(ahead) if offset + ahead >= self.commit() => self.collapse(offset + ahead),
            Outcome::Permanent | Outcome::Retryable => self.collapse(self.highest_started),
            _ => {}
        }
    }

    fn start_calls(&mut self) {
        let first = self.commit();
        if self.mode != Mode::Spread && self.running.is_empty() && !self.backing_off {
            self.mode = if first > self.collapsed_until { Mode::Spread } else { Mode::Collapsed };
            // What was done before a collapse no longer counts towards `max_ahead`.
            self.log.retain(|offset, _| !self.done.contains(offset));
            if self.mode == Mode::Collapsed && first < self.end {
                self.running.insert(first, (0, true));
            }
        }
        for (offset, lane) in self.log.range(first..).take(self.max_ahead).filter(|_| self.mode == Mode::Spread) {
            if !self.done.contains(offset) && self.running.values().all(|(busy, _)| busy != lane) {
                self.running.insert(*offset, (*lane, false));
            }
        }
        self.highest_started = self.running.keys().copied().fold(self.highest_started, i64::max);
    }
}

type Waiting = Arc<Mutex<BTreeMap<i64, (Context, oneshot::Sender<Outcome>)>>>;

async fn obey(waiting: Waiting, message: Message, ctx: Context) -> Result<(), Failure> {
    let ((tell, told), offset) = (oneshot::channel(), message.offset().get());
    waiting.lock().insert(offset, (ctx.clone(), tell));
    match told.await? {
        Outcome::Success => {}
        Outcome::Request(ahead) => ctx.collapse_until(offset + ahead),
        Outcome::Retryable => fail_if(true)?,
        Outcome::Permanent => fail_if(true).permanent()?,
    }
    Ok(())
}

async fn compare(steps: Vec<Step>, max_ahead: usize) -> Result<(), TestCaseError> {
    let (waiting, mut model) = (Waiting::default(), Model { max_ahead, ..Model::default() });
    let route = Route::each_with(TOPIC, Arc::clone(&waiting), obey).max_messages(1).backoff(Backoff::fixed(BACKOFF));
    let route = route.dead_letter_queue(DeadLetterQueue::new("dlq"));
    let harness = Harness::new(route.virtual_partitions(by_digit(LANES.into()).max_ahead(max_ahead))).await;
    for step in steps {
        match step {
            Step::Send { hole, lane } => {
                harness.skip_offsets(0, hole);
                let offset = harness.send(Record::to(TOPIC).key(lane.to_string())).await.offset().get();
                model.log.insert(offset, lane);
                model.end = offset + 1;
            }
            Step::End(..) if model.running.is_empty() => {}
            Step::End(which, outcome) => {
                let offset = *model.running.keys().nth(which.index(model.running.len())).unwrap();
                waiting.lock().remove(&offset).unwrap().1.send(outcome).unwrap();
                harness.settle().await;
                model.end_call(offset, outcome);
            }
            Step::WaitOutBackoff => {
                harness.advance(BACKOFF).await;
                model.backing_off = false;
            }
        }
        model.start_calls();
        let seen = |ctx: &Context| (ctx.lane().id().get(), ctx.is_collapsed());
        let running: BTreeMap<_, _> = waiting.lock().iter().map(|(offset, (ctx, _))| (*offset, seen(ctx))).collect();
        prop_assert_eq!(&running, &model.running, "{:?}", model);
        prop_assert_eq!(harness.committed(0), Some(model.commit().into()), "{:?}", model);
    }
    harness.assert_dead_lettered(0, model.dead);
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn calls_and_commits_are_those_of_a_naive_model(steps in steps(), max_ahead in prop_oneof![1..8_usize, Just(1000)]) {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(compare(steps, max_ahead))?;
    }
}
