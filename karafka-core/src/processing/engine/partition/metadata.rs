//! The metadata of a partition's commits: what this owner writes of the offsets that are done
//! beyond the commit, and what it inherited from the owner before.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::ledger::Ledger;
use super::scheduler::Scheduler;
use super::waiting_keys::{self, KeyIndex, KeyScan};
use crate::model::commit_metadata::{CrashRecord, Draft, FenceNote, Notes, Origin, WaitingKeys};
use crate::model::message::{Commit, LeaderEpoch, Offset};
use crate::model::protocol::Drained;
use crate::processing::engine::offset_set::OffsetSet;
use crate::routing::handler::{OffsetMetadata, Scope};

/// How long commits must leave a finished message out before that is reported. Behind running
/// jobs it happens all the time, and a stop closes those holes.
const REPORT_OMISSION_AFTER: Duration = Duration::from_secs(5);

/// What the commit that an assignment found says is done beyond its offset.
#[derive(Clone)]
pub(crate) struct Inherited {
    pub(crate) offset: Offset,
    pub(crate) done: OffsetSet,
    pub(crate) waiting: Option<WaitingKeys>,
}

impl Inherited {
    pub(crate) fn encode(&self, draft: &Draft<'_>, room: usize) -> Commit {
        let waiting = self.waiting.as_ref().and_then(|keys| draft.with_waiting(keys, room));
        waiting.unwrap_or_else(|| draft.with_done(self.done.ranges(), room).0)
    }
}

/// Finished messages that commits have no room to list.
struct Omission {
    from: Offset,
    /// One of those messages, and since when it has been left out.
    sample: Offset,
    since: Instant,
    is_reported: bool,
}

pub(crate) enum ScanResult {
    Continues,
    Done(OffsetSet),
    /// The key function or the log has changed since the commit was written.
    Mismatch,
}

#[derive(Default)]
pub(crate) struct CommitMetadata {
    origin: Origin,
    first_partitions: Option<i32>,
    /// The last owner's, until the store has one of its own.
    fence: Option<FenceNote>,
    /// Kept for as long as all of it still holds.
    inherited: Option<Inherited>,
    /// Set while inherited waiting keys are turned back into offsets. The ledger is empty meanwhile.
    scan: Option<KeyScan>,
    keys: KeyIndex,
    /// The highest message that was dropped or skipped before earlier ones of its key. Naming
    /// waiting keys assumes that this never happens.
    out_of_order: Option<Offset>,
    omission: Option<Omission>,
    /// The message that the user's text was stored with, unless the partition has moved since.
    text_at: Option<Offset>,
}

impl CommitMetadata {
    pub(crate) fn notes(&self, crashes: &CrashRecord) -> Notes {
        Notes {
            origin: self.origin,
            first_partitions: self.first_partitions,
            crashes: crashes.clone(),
            fence: self.fence,
        }
    }

    pub(crate) fn fence(&self) -> Option<FenceNote> {
        self.fence
    }

    pub(crate) fn set_fence(&mut self, fence: Option<FenceNote>) {
        self.fence = fence;
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    pub(crate) fn set_origin(&mut self, origin: Origin) {
        self.origin = origin;
    }

    pub(crate) fn set_first_partitions(&mut self, count: Option<i32>) {
        self.first_partitions = count;
    }

    pub(crate) fn inherited_at(&self, offset: Offset) -> Option<&Inherited> {
        self.inherited.as_ref().filter(|inherited| inherited.offset == offset)
    }

    pub(crate) fn set_inherited(&mut self, inherited: Option<Inherited>) {
        self.inherited = inherited;
    }

    /// Starts afresh, and returns what is done already. Only a start `at_commit` inherits anything.
    pub(crate) fn restart(&mut self, at_commit: bool) -> OffsetSet {
        self.inherited.take_if(|_| !at_commit);
        self.scan = self.inherited.as_ref().and_then(|found| Some(KeyScan::new(found.offset, found.waiting.clone()?)));
        (self.keys, self.out_of_order, self.omission) = Default::default();
        self.inherited.as_ref().map(|inherited| inherited.done.clone()).unwrap_or_default()
    }

    pub(crate) fn partition_moved(&mut self) {
        self.text_at = None;
    }

    /// The log no longer has the messages that were read.
    pub(crate) fn forget_messages(&mut self) {
        (self.inherited, self.keys) = Default::default();
    }

    pub(crate) fn finished_out_of_order(&mut self, offset: Option<Offset>) {
        self.out_of_order = self.out_of_order.max(offset);
    }

    /// Makes a mark's text the partition's, unless a later message has stored one.
    #[inline]
    pub(crate) fn adopt(&mut self, metadata: Option<OffsetMetadata>, scope: &Scope) {
        let Some(OffsetMetadata { offset, text }) = metadata else { return };
        if Some(offset) >= self.text_at && text.len() <= scope.metadata_capacity.load(SeqCst) {
            (self.text_at, *scope.text.lock()) = (Some(offset), text);
        }
    }

    /// Describes what is done beyond `offset` in `limit` bytes. Also returns where the description
    /// stops, if it is incomplete. With a `by_key` scheduler it may name the waiting keys instead.
    pub(crate) fn describe(
        &mut self,
        draft: &Draft<'_>,
        offset: Offset,
        limit: usize,
        ledger: &Ledger,
        by_key: Option<&mut Scheduler>,
    ) -> (Commit, Option<Offset>) {
        let (listed, cut_at) = draft.with_done(ledger.done_ranges(offset), limit);
        let Some(scheduler) = by_key.filter(|_| cut_at.is_some() && self.out_of_order < Some(offset)) else {
            self.keys = KeyIndex::default();
            return (listed, cut_at);
        };
        let key_at = |offset| scheduler.key_of(ledger.get(offset)?).map(waiting_keys::hash);
        let keys = self.keys.describe(offset, ledger.done_ranges(offset), draft.most_keys(limit), key_at);
        let rest = ledger.done_ranges(keys.until).any(|range| range.end > keys.until).then_some(keys.until);
        let by_keys = draft.with_waiting(&keys, limit).filter(|_| Some(keys.until) > cut_at);
        by_keys.map_or((listed, cut_at), |commit| (commit, rest))
    }

    /// The next offset to fetch, while a scan is under way.
    #[inline]
    pub(crate) fn scan_position(&self) -> Option<Offset> {
        self.scan.as_ref().map(KeyScan::next)
    }

    /// Feeds a drain to the scan. `epoch` is the leader epoch of the inherited commit.
    pub(crate) fn scan(
        &mut self,
        drained: &Drained,
        epoch: Option<LeaderEpoch>,
        scheduler: &mut Scheduler,
    ) -> ScanResult {
        let Some(mut scan) = self.scan.take() else { return ScanResult::Continues };
        let mut later_epochs = drained.epochs.iter().filter(|(_, new)| epoch.is_some_and(|ours| *new > ours));
        let is_intact = !drained.out_of_range && !later_epochs.any(|(first, _)| scan.covers(*first));
        for message in &drained.messages {
            scan.read(message.offset(), || waiting_keys::hash(scheduler.key_of(message).flatten()));
        }
        drained.end.into_iter().for_each(|end| scan.skip_to(end));
        if is_intact && !scan.is_over() && drained.end.is_none() {
            self.scan = Some(scan);
            return ScanResult::Continues;
        }
        let Some((done, keys)) = scan.finish().filter(|_| is_intact) else {
            self.forget_messages();
            return ScanResult::Mismatch;
        };
        self.keys = keys;
        ScanResult::Done(done)
    }

    /// Tracks the finished messages, first and last, that the next commit leaves out. Returns the
    /// [complaint](Self::omission), once, when that has gone on for too long.
    pub(crate) fn track_omission(&mut self, omitted: Option<(Offset, Offset)>, now: Instant) -> Option<String> {
        self.omission.take_if(|known| omitted.is_none_or(|(from, _)| known.sample < from));
        let (from, sample) = omitted?;
        let known = self.omission.get_or_insert(Omission { from, sample, since: now, is_reported: false });
        known.from = from;
        let is_news = now - known.since >= REPORT_OMISSION_AFTER && !std::mem::replace(&mut known.is_reported, true);
        is_news.then(|| self.omission())?
    }

    pub(crate) fn omission(&self) -> Option<String> {
        let from = self.omission.as_ref().filter(|omission| omission.is_reported)?.from;
        Some(format!("the commit metadata has no room for done offsets from {from} on, so the next owner repeats them"))
    }
}
