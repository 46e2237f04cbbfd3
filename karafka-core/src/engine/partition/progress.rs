//! What a commit says is done beyond its offset, and what the next owner makes of that.

use std::time::{Duration, Instant};

use super::Owned;
use crate::commit_metadata::{self, Draft, Metadata, Notes, Origin, WaitingKeys};
use crate::engine::crashes::CrashWatch;
use crate::engine::env::Env;
use crate::engine::ledger::Ledger;
use crate::engine::offset_set::OffsetSet;
use crate::engine::waiting_keys::{self, KeyIndex, KeyScan};
use crate::events::{ErrorKind, PositionCause};
use crate::handler::OffsetMetadata;
use crate::message::{Commit, Offset};
use crate::protocol::Drained;

/// For how long a finished message must be left out of commits before that is reported. Behind running
/// jobs it happens all the time, and a stop closes those holes.
const UNDESCRIBED_PATIENCE: Duration = Duration::from_secs(5);

/// The commit that an assignment found.
#[derive(Clone)]
pub(super) struct Inherited {
    /// Its offset and its leader epoch.
    pub(super) position: Commit,
    pub(super) cause: PositionCause,
    pub(super) done: OffsetSet,
    pub(super) waiting: Option<WaitingKeys>,
}

#[derive(Default)]
pub(super) struct Progress {
    origin: Origin,
    pub(super) first_partitions: Option<i32>,
    /// Kept for as long as all that it says still holds.
    pub(super) inherited: Option<Inherited>,
    /// Set while the inherited waiting keys are being checked. The ledger is empty meanwhile.
    scan: Option<KeyScan>,
    keys: KeyIndex,
    /// The highest message that was given up on before its turn. It breaks the rule that all after
    /// a key's first unfinished message are unfinished too.
    pub(super) out_of_turn: Option<Offset>,
    undescribed: Option<Undescribed>,
}

/// Finished messages that commits have no room for.
struct Undescribed {
    /// Where the last commit's description ended.
    from: Offset,
    /// One of them, and since when it has been left out.
    witness: Offset,
    since: Instant,
    is_reported: bool,
}

impl Undescribed {
    fn text(&self) -> String {
        let from = self.from;
        format!("the commit has no room to say what is done from offset {from} on, so the next owner would repeat that")
    }
}

impl Progress {
    pub(super) fn is_scanning(&self) -> bool {
        self.scan.is_some()
    }

    /// For a ledger that starts afresh at `offset`, with these keys to check first.
    pub(super) fn restart(&mut self, offset: Offset, waiting: Option<WaitingKeys>) {
        self.scan = waiting.map(|keys| KeyScan::new(offset, keys));
        (self.keys, self.out_of_turn, self.undescribed) = Default::default();
    }

    /// The log no longer has the messages that were read.
    pub(super) fn forget(&mut self) {
        (self.inherited, self.keys) = Default::default();
    }

    /// Says so if commits have long been leaving finished messages out.
    pub(super) fn complaint(&self) -> Option<String> {
        self.undescribed.as_ref().filter(|undescribed| undescribed.is_reported).map(Undescribed::text)
    }

    pub(super) fn set_origin(&mut self, origin: Origin) {
        self.origin = origin;
    }
}

impl Owned {
    /// The next offset to fetch.
    pub(super) fn fetch_position(&self) -> Offset {
        self.progress.scan.as_ref().map_or_else(|| self.ledger.frontier(), KeyScan::next)
    }

    /// Returns false if what it has read and committed belongs to an earlier topic of this name.
    pub(in crate::engine) fn confirm_origin(&mut self, origin: Origin) -> bool {
        let is_same = !self.progress.origin.is_other_topic(origin);
        if is_same {
            self.progress.origin = origin;
        }
        is_same
    }

    fn notes(&self) -> Notes {
        let Progress { origin, first_partitions, .. } = self.progress;
        Notes { origin, first_partitions, crashes: self.crashes.record().clone() }
    }

    /// The commit that says all that is done, as far as `limit` bytes of metadata allow; and the
    /// offset from which it leaves done ones out, if it does.
    pub(super) fn describe(&mut self, limit: usize, env: &Env) -> (Commit, Option<Offset>) {
        let (offset, room) = (self.done_until(), env.routes[self.route].metadata_room);
        let (partition, text, limit) = (self.scope.partition(), self.scope.text.lock().clone(), limit.min(room));
        let draft = Draft::new(partition, offset, &self.notes(), &text, room);
        // A transaction's commit describes nothing beyond itself.
        let inherited = self.progress.inherited.as_ref().filter(|_| !self.is_transactional());
        let inherited = inherited.filter(|found| found.position.offset() == offset);
        let (commit, cut_at) = match inherited.filter(|_| limit == 0 || self.progress.scan.is_some()) {
            // What this owner can't or needn't describe itself is passed on as it came.
            Some(found) => {
                let room = if self.commits.is_too_large() { 0 } else { room };
                let waiting = found.waiting.as_ref().and_then(|keys| draft.with_waiting(keys, room));
                (waiting.unwrap_or_else(|| draft.with_done(found.done.ranges(), room).0), Some(offset))
            }
            None if limit == 0 => (draft.plain(), Some(offset)),
            None => match draft.with_done(self.ledger.done_ranges(offset), limit) {
                (commit, Some(cut_at)) if self.orders_by_key() && self.progress.out_of_turn < Some(offset) => {
                    let (ledger, scheduler) = (&self.ledger, &mut self.scheduler);
                    let key_at = |offset| {
                        let message = ledger.get(offset)?;
                        scheduler.call(|scheduler| scheduler.key_of(message)).map(waiting_keys::hash)
                    };
                    let keys =
                        self.progress.keys.describe(offset, ledger.done_ranges(offset), draft.most_keys(limit), key_at);
                    let rest = ledger.done_ranges(keys.until).any(|range| range.end > keys.until).then_some(keys.until);
                    let shorter = draft.with_waiting(&keys, limit).filter(|_| keys.until > cut_at);
                    shorter.map_or((commit, Some(cut_at)), |commit| (commit, rest))
                }
                listed => {
                    self.progress.keys = KeyIndex::default();
                    listed
                }
            },
        };
        (commit.with_leader_epoch(self.epoch), cut_at)
    }

    fn orders_by_key(&self) -> bool {
        self.scope.route.strategy().is_some_and(|strategy| strategy.orders_by_key())
    }

    /// A commit that describes no offsets beyond it, with the text of `remark` or else the current one.
    pub(super) fn commit_at(&self, offset: Offset, remark: Option<&OffsetMetadata>, env: &Env) -> Commit {
        let current = self.scope.text.lock();
        let text = remark.map_or(&*current, |remark| &remark.text);
        let draft = Draft::new(self.partition(), offset, &self.notes(), text, env.routes[self.route].metadata_room);
        draft.plain().with_leader_epoch(self.epoch)
    }

    /// Takes in the commit that an assignment found. `origin` is that of the topic as it is now.
    pub(super) fn inherit(&mut self, commit: Commit, origin: Origin, env: &mut Env) {
        let offset = commit.offset();
        let mut metadata = commit_metadata::decode(self.partition(), &commit).unwrap_or_else(|cause| {
            let error = self.error(ErrorKind::METADATA, cause).with_offset(offset);
            env.source.report(error.with_consequence("whatever was done beyond this offset comes again"));
            Metadata::default()
        });
        let mut position = Commit::new(offset).with_leader_epoch(commit.leader_epoch());
        if metadata.notes.origin.is_other_topic(origin) {
            let (position, cause) = (Commit::new(Offset::new(0)), PositionCause::OutOfRange);
            self.progress.inherited = Some(Inherited { position, cause, done: OffsetSet::default(), waiting: None });
            return;
        }
        if metadata.notes.origin.is_other_cluster(origin) {
            // Only the offset was translated.
            (metadata, position) = (Metadata { text: metadata.text, ..Metadata::default() }, Commit::new(offset));
        }
        *self.scope.text.lock() = metadata.text.into();
        // A transactional route also looks its own commit up, to settle an unknown outcome.
        if !self.positioned {
            self.progress.origin = origin.or(metadata.notes.origin);
            self.progress.first_partitions = metadata.notes.first_partitions;
            self.crashes = CrashWatch::after(metadata.notes.crashes);
            self.report_crashes(offset, env);
        }
        let mut done = OffsetSet::default();
        done.extend(metadata.done);
        let text = self.scope.text.lock().clone();
        let draft = Draft::new(self.scope.partition(), offset, &Notes::default(), &text, usize::MAX);
        let waiting = metadata.waiting.as_ref().and_then(|keys| draft.with_waiting(keys, usize::MAX));
        // In today's form, so that a commit which says the same counts as no new work.
        self.commits.found(waiting.unwrap_or_else(|| draft.with_done(done.ranges(), usize::MAX).0));
        self.progress.inherited =
            Some(Inherited { position, cause: PositionCause::Commit, done, waiting: metadata.waiting });
    }

    /// Takes a drain while the inherited waiting keys are being checked.
    pub(super) fn scan(&mut self, drained: Drained, env: &Env) {
        let Some(mut scan) = self.progress.scan.take() else { return };
        let mut later_epochs = drained.epochs.iter().filter(|(_, epoch)| self.epoch.is_some_and(|ours| *epoch > ours));
        let is_intact = !drained.out_of_range && !later_epochs.any(|(first, _)| scan.covers(*first));
        for message in &drained.messages {
            let key = || waiting_keys::hash(self.scheduler.call(|scheduler| scheduler.key_of(message)).flatten());
            scan.read(message.offset(), key);
        }
        drained.end.into_iter().for_each(|end| scan.skip_to(end));
        if is_intact && !scan.is_over() && drained.end.is_none() {
            return self.progress.scan = Some(scan);
        }
        self.moved = true;
        let offset = self.ledger.frontier();
        if let Some((done, keys)) = scan.finish().filter(|_| is_intact) {
            return (self.ledger, self.progress.keys) = (Ledger::new(offset, done), keys);
        }
        self.progress.forget();
        let cause = "the commit names keys that wait, and the key function or the log has changed since";
        let error = self.error(ErrorKind::METADATA, cause).with_offset(offset);
        env.source.report(error.with_consequence("whatever was done beyond this offset comes again"));
    }

    /// Takes note of where the next commit stops describing what is done.
    pub(super) fn note_undescribed(&mut self, cut_at: Option<Offset>, env: &Env) {
        let (now, is_wanted) = (env.instant(), env.routes[self.route].metadata_limit > 0 && !self.troubles.is_empty());
        let Some((from, witness)) = cut_at.zip(self.highest_handled).filter(|(from, last)| is_wanted && from <= last)
        else {
            return self.progress.undescribed = None;
        };
        self.progress.undescribed.take_if(|known| known.witness < from);
        let known =
            self.progress.undescribed.get_or_insert(Undescribed { from, witness, since: now, is_reported: false });
        known.from = from;
        if now - known.since >= UNDESCRIBED_PATIENCE && !std::mem::replace(&mut known.is_reported, true) {
            let cause = known.text();
            env.source
                .report(self.error(ErrorKind::METADATA, cause).with_consequence("deal with the messages that wait"));
        }
    }
}
