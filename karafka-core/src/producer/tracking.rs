//! Tracks each send until it is acknowledged, or until its failure has been seen or reported.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Pending;
use crate::model::error::{ErrorCode, KafkaError};

/// A sender with fewer unawaited bytes than this is never rejected, so one that floods can't fail the others.
const ALWAYS_ALLOWED: usize = 2 << 20;

/// Numbers one tracker's calls of `send` and `send_all`, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SendId(u64);

/// An event in a send's life. `Acknowledged` or `Failed` always comes before `Seen`.
pub(crate) enum Update {
    Acknowledged,
    Failed(KafkaError),
    /// The sender has been given the failure.
    Seen,
    /// The sender has dropped the future without an outcome.
    Dropped,
}

/// Takes responsibility for the sends of a [`Producer`](super::Producer) that their sender doesn't await.
pub(crate) trait Tracker: Send + Sync + 'static {
    /// Starts tracking a send of `bytes`, and says whether the budget has room for it. `None` declines to track it.
    fn register(&self, bytes: usize) -> Option<(SendId, Result<(), KafkaError>)>;

    fn update(&self, id: SendId, update: Update);

    /// Whether it would track a send now.
    fn is_tracking(&self) -> bool {
        true
    }

    /// As [`Producer::flush`](super::Producer::flush).
    fn flush(self: Arc<Self>) -> Pending<Result<(), KafkaError>>;
}

/// One send's link to its tracker.
#[derive(Clone, derive_more::Debug)]
pub(super) struct Ticket {
    #[debug(skip)]
    pub(super) tracker: Arc<dyn Tracker>,
    pub(super) id: SendId,
}

impl Ticket {
    pub(super) fn update(self, update: Update) {
        self.tracker.update(self.id, update);
    }
}

/// Limits the bytes of an app's unacknowledged records that nobody awaits. `send` can't block, so beyond the limit it
/// fails.
pub(crate) struct UnawaitedBudget {
    limit: usize,
    used: AtomicUsize,
}

impl UnawaitedBudget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }
}

/// How a failed send ends.
pub(crate) enum Resolution<T> {
    /// The sender has seen the failure. The send stays outstanding until it is [removed](Outstanding::remove).
    Seen,
    /// The sender dropped the future, so it will never see the failure.
    Unseen(KafkaError, T),
}

/// The sends that are unacknowledged, or whose failure is not handled yet. `T` is the tracker's data for each.
pub(crate) struct Outstanding<T> {
    sends: BTreeMap<SendId, Entry<T>>,
    next: SendId,
    unacknowledged_bytes: usize,
    unawaited_bytes: usize,
    budget: Arc<UnawaitedBudget>,
}

struct Entry<T> {
    bytes: usize,
    state: State,
    origin: T,
}

enum State {
    /// Unacknowledged, and the sender still has the future.
    Held,
    Unawaited,
    /// The sender still has the future.
    Failed(KafkaError),
    Seen,
}

impl<T> Outstanding<T> {
    pub(crate) fn new(budget: Arc<UnawaitedBudget>) -> Self {
        Self { sends: BTreeMap::new(), next: SendId::default(), unacknowledged_bytes: 0, unawaited_bytes: 0, budget }
    }

    pub(crate) fn add(&mut self, bytes: usize, origin: T) -> (SendId, Result<(), KafkaError>) {
        let id = self.next;
        self.next.0 += 1;
        self.sends.insert(id, Entry { bytes, state: State::Held, origin });
        self.unacknowledged_bytes += bytes;
        if self.unawaited_bytes < ALWAYS_ALLOWED || self.budget.used.load(Relaxed) < self.budget.limit {
            return (id, Ok(()));
        }
        let why = format!(
            "{} MiB of records that nobody awaits are unacknowledged; await sends before making more, or raise \
             memory_budget()",
            self.budget.limit >> 20
        );
        (id, Err(KafkaError::new(ErrorCode::QUEUE_FULL, why)))
    }

    pub(crate) fn update(&mut self, id: SendId, update: Update) -> Option<Resolution<T>> {
        let entry = self.sends.get_mut(&id)?;
        if matches!(update, Update::Acknowledged | Update::Failed(_)) {
            self.unacknowledged_bytes -= entry.bytes;
            if matches!(entry.state, State::Unawaited) {
                self.unawaited_bytes -= entry.bytes;
                self.budget.used.fetch_sub(entry.bytes, Relaxed);
            }
        }
        match (update, &entry.state) {
            (Update::Acknowledged, _) => self.remove(id),
            (Update::Failed(error), State::Held) => entry.state = State::Failed(error),
            (Update::Dropped, State::Held) => {
                entry.state = State::Unawaited;
                self.unawaited_bytes += entry.bytes;
                self.budget.used.fetch_add(entry.bytes, Relaxed);
            }
            (Update::Seen, State::Failed(_)) => {
                entry.state = State::Seen;
                return Some(Resolution::Seen);
            }
            (Update::Failed(error), _) => return Some(Resolution::Unseen(error, self.sends.remove(&id)?.origin)),
            (Update::Dropped, State::Failed(error)) => {
                let error = error.clone();
                return Some(Resolution::Unseen(error, self.sends.remove(&id)?.origin));
            }
            (Update::Seen | Update::Dropped, _) => {}
        }
        None
    }

    /// Forgets a send that the broker has answered.
    pub(crate) fn remove(&mut self, id: SendId) {
        self.sends.remove(&id);
    }

    /// The id that the next send gets.
    pub(crate) fn next_id(&self) -> SendId {
        self.next
    }

    pub(crate) fn unacknowledged_bytes(&self) -> usize {
        self.unacknowledged_bytes
    }

    /// The ids in a range, which may be empty or inverted.
    pub(crate) fn ids(&self, range: Range<SendId>) -> impl Iterator<Item = SendId> {
        self.entries(range).map(|(id, _)| *id)
    }

    pub(crate) fn any_unacknowledged(&self, range: Range<SendId>) -> bool {
        self.entries(range).any(|(_, entry)| matches!(entry.state, State::Held | State::Unawaited))
    }

    /// The first failure that the sender could still look at.
    pub(crate) fn unseen_failure(&self, range: Range<SendId>) -> Option<&KafkaError> {
        self.entries(range)
            .find_map(|(_, entry)| if let State::Failed(error) = &entry.state { Some(error) } else { None })
    }

    fn entries(&self, range: Range<SendId>) -> impl Iterator<Item = (&SendId, &Entry<T>)> {
        self.sends.range(range.start..range.end.max(range.start))
    }
}
