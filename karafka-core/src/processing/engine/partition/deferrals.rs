//! Calls a partition's [`DeferredStore`], which may be a user's code and may panic, and remembers which messages it has.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Wake;
use std::time::{Instant, SystemTime};

use crate::model::commit_metadata::Fence;
use crate::model::failure::Failure;
use crate::model::message::{Message, Offset};
use crate::model::time::Now;
use crate::processing::engine::env::Env;
use crate::processing::engine::failure_policy::Blame;
use crate::routing::extension::{
    Deferral, Deferred, DeferredStore, StoreContext, StoreEvent, StoreLimits, StoreStatus,
};
use crate::routing::handler::{AssignmentId, Mailbox, Note, Scope};

/// Has the listener poll the store. Wakes that come before it has done so are one.
struct Alarm {
    assignment: AssignmentId,
    mailbox: Mailbox,
    is_ringing: AtomicBool,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if !self.is_ringing.swap(true, SeqCst) {
            self.mailbox.post(Note::Wake(self.assignment));
        }
    }
}

/// How far the store's fence has come.
#[derive(Default)]
struct Fencing {
    /// The one in the last commit that was sent.
    sent: Option<Fence>,
    committed: Option<Fence>,
}

pub(crate) struct Deferrals {
    /// The error is a panic of the store's. The app then stops.
    store: Result<Box<dyn DeferredStore>, Failure>,
    alarm: Arc<Alarm>,
    /// As of the last poll.
    status: StoreStatus,
    room: usize,
    fencing: Fencing,
    /// When the last of the guarded messages returns that it took only to make room.
    guarded_until: Option<Instant>,
    /// Messages that were last deferred for a failure in the route's current outage.
    of_outage: BTreeSet<Offset>,
    /// Messages that the store has taken and not stored yet. They are in the ledger, and not with the scheduler.
    unstored: BTreeSet<Offset>,
    /// Messages that the store has given back.
    due: BTreeSet<Offset>,
    /// Deferred messages that the scheduler still has, and will offer once more.
    still_listed: BTreeSet<Offset>,
}

impl Deferrals {
    pub(crate) fn open(deferral: &dyn Deferral, scope: &Arc<Scope>, last_fence: Option<Fence>, env: &mut Env) -> Self {
        let mailbox = scope.services.mailbox.clone();
        let alarm = Arc::new(Alarm { assignment: scope.id, mailbox, is_ringing: AtomicBool::new(false) });
        let (waker, writer) = (Arc::clone(&alarm).into(), NonZeroU32::MIN.saturating_add(env.random.u32(..)));
        let context = StoreContext { scope: Arc::clone(scope), source: env.source.clone(), waker, writer, last_fence };
        let (status, room, fencing, guarded_until, of_outage, unstored, due, still_listed) = Default::default();
        let store = Failure::catch(|| deferral.open(context));
        Self { store, alarm, status, room, fencing, guarded_until, of_outage, unstored, due, still_listed }
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut dyn DeferredStore) -> T) -> Option<T> {
        let store = self.store.as_deref_mut().ok()?;
        Failure::catch(|| call(store)).map_err(|panic| self.store = Err(panic)).ok()
    }

    pub(crate) fn fault(&self) -> Option<&Failure> {
        self.store.as_ref().err()
    }

    #[inline]
    pub(crate) fn status(&self) -> &StoreStatus {
        &self.status
    }

    pub(crate) fn refresh_status(&mut self) {
        self.status = self.call(|store| store.status()).unwrap_or_default();
    }

    pub(crate) fn committed_fence(&self) -> Option<Fence> {
        self.fencing.committed
    }

    pub(crate) fn awaits_fence(&self) -> bool {
        self.status.fence.is_some_and(|fence| self.fencing.committed != Some(fence))
    }

    pub(crate) fn commit_sent(&mut self) {
        self.fencing.sent = self.status.fence;
    }

    pub(crate) fn commit_acknowledged(&mut self) {
        self.fencing.committed = self.fencing.sent;
    }

    pub(crate) fn await_guarded(&mut self, until: Instant) {
        self.guarded_until = self.guarded_until.max(Some(until));
    }

    pub(crate) fn guarded_until(&self) -> Option<Instant> {
        self.guarded_until
    }

    pub(crate) fn note_blame(&mut self, deferred: &[Offset], blame: Blame) {
        match blame {
            Blame::Outage { .. } => self.of_outage.extend(deferred),
            Blame::Message => deferred.iter().for_each(|offset| _ = self.of_outage.remove(offset)),
        }
    }

    pub(crate) fn outage_ended(&mut self) {
        self.of_outage.clear();
    }

    /// A store may lose a message without finishing it, so its own count has the last word.
    pub(crate) fn has_outage_messages(&self) -> bool {
        !self.of_outage.is_empty() && self.status.messages > 0
    }

    /// Whether the messages that it has given back leave no room for others.
    pub(crate) fn is_crowded(&self) -> bool {
        self.room == 0
    }

    /// Whether it has messages that are in memory.
    pub(crate) fn holds_messages(&self) -> bool {
        !self.unstored.is_empty() || !self.due.is_empty()
    }

    pub(crate) fn first_unstored(&self) -> Option<Offset> {
        self.unstored.first().copied()
    }

    pub(crate) fn is_unstored(&self, offset: Offset) -> bool {
        self.unstored.contains(&offset)
    }

    /// Leaves out events about messages that the store shouldn't have.
    pub(crate) fn poll(&mut self, limits: &StoreLimits<'_>) -> Option<StoreEvent> {
        self.alarm.is_ringing.store(false, SeqCst);
        self.room = limits.room;
        loop {
            let event = self.call(|store| store.poll(limits))??;
            match &event {
                StoreEvent::Stored(offset) if self.unstored.remove(offset) => return Some(event),
                StoreEvent::Stored(_) => {}
                StoreEvent::Due(Deferred { message, .. }) => {
                    let offset = message.offset();
                    if (self.unstored.remove(&offset) || limits.allows(offset)) && self.due.insert(offset) {
                        return Some(event);
                    }
                    self.store = Err(format!("it gave back offset {offset}, which may not run now").into());
                }
            }
        }
    }

    /// Whether this is the scheduler's last offer of a message that was deferred.
    #[inline]
    pub(crate) fn take_listed(&mut self, offset: Offset) -> bool {
        self.still_listed.remove(&offset)
    }

    /// `is_recalled` says that the message is from the store, and not from the partition.
    #[inline]
    pub(crate) fn intercept(&mut self, message: &Message, is_recalled: bool, now: Now) -> bool {
        // After a fault nothing may run, since nobody knows what it would overtake.
        let is_taken = self.call(|store| store.intercept(message, now)).unwrap_or(true);
        if is_taken {
            self.taken(message.offset(), is_recalled);
        }
        is_taken
    }

    pub(crate) fn defer(&mut self, deferred: Deferred, due: SystemTime, is_recalled: bool) {
        self.still_listed.insert(deferred.message.offset());
        self.taken(deferred.message.offset(), is_recalled);
        self.call(|store| store.defer(deferred, due));
    }

    fn taken(&mut self, offset: Offset, is_recalled: bool) {
        self.due.remove(&offset);
        self.unstored.extend((!is_recalled).then_some(offset));
    }

    /// Returns whether the message is one that the store had given back.
    #[inline]
    pub(crate) fn finish(&mut self, offset: Offset) -> bool {
        self.of_outage.remove(&offset);
        self.due.remove(&offset) && self.call(|store| store.finish(offset)).is_some()
    }

    pub(crate) fn reset(&mut self) {
        self.of_outage.retain(|offset| !self.unstored.contains(offset));
        (self.unstored, self.due, self.still_listed) = Default::default();
        self.call(|store| store.reset());
    }

    pub(crate) fn make_due(&mut self, offset: Option<Offset>, now: Now) -> Result<bool, Offset> {
        self.call(|store| store.make_due(offset, now)).unwrap_or(Ok(false))
    }

    pub(crate) fn leave(&mut self) {
        self.call(|store| store.leave());
    }
}
