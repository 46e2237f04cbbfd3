//! A partition's deferred messages by key, and which of them may run. It does no I/O, and keeps no payload of a
//! message that is safely stored.
//!
//! A key's messages go out in runs, one run at a time, and the next only when the last is erased from the topic. So
//! after a crash, whatever comes again is followed by all that came after it.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use karafka_core::{Message, Offset};

use super::format::{Id, KeyHash, Name, Part, Wait};
use crate::compacted::{Millis, Sweep};

/// The most messages of one key that go out together.
const LONGEST_RUN: usize = 500;

/// What every deferred message costs in memory, besides its id.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    wait: Wait,
    /// Where its latest copy is in the deferral topic, or [`UNSTORED`].
    at: Offset,
    /// Whose copy that is.
    writer: NonZeroU32,
    /// The topic may have a postponement of it.
    is_postponed: bool,
}

impl Entry {
    pub(super) fn stored(wait: Wait, at: Offset, writer: NonZeroU32) -> Self {
        Self { wait, at, writer, is_postponed: false }
    }
}

const UNSTORED: Offset = Offset::new(-1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Waiting,
    /// It is due, and on its way to the framework.
    Called,
    /// The framework has it.
    Out,
    /// And has put it in a job.
    Started,
    /// Its tombstone is not acknowledged yet.
    Done,
}

impl Stage {
    fn is_out(self) -> bool {
        matches!(self, Self::Out | Self::Started)
    }
}

/// Whether the topic has a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Copy {
    /// It came while its key's queue was running out, so it only waits in memory for its turn. Otherwise a busy key
    /// would go through the topic for ever.
    None,
    /// A copy has been sent, and may be there even if that failed.
    Sent,
}

/// A message that is doing more than lying in the topic.
struct Active {
    stage: Stage,
    copy: Copy,
    /// Kept until its latest copy is acknowledged.
    content: Option<Message>,
    /// It came from the partition, whose commit waits for it.
    holds_commit: bool,
}

impl Active {
    const STORED: Self = Self { stage: Stage::Waiting, copy: Copy::Sent, content: None, holds_commit: false };
}

/// What the topic should have for a message.
pub(super) enum Wanted<'a> {
    Copy(Name, &'a Message, Wait),
    Postponement(Wait),
    Tombstones(Vec<Name>),
}

/// A message that is due: in memory, or at an offset of the deferral topic.
pub(super) enum Call {
    Here(Message),
    At(Offset),
}

pub(super) struct Index {
    /// This owner.
    writer: NonZeroU32,
    entries: BTreeMap<Id, Entry>,
    /// Records that an entry doesn't name: other owners' copies, and those written under another key function.
    more_records: BTreeMap<Id, BTreeSet<Name>>,
    /// When to look at each key's first message. An entry here may be out of date.
    reviews: BTreeSet<(Millis, KeyHash)>,
    sweep: Sweep<KeyHash>,
    active: BTreeMap<Id, Active>,
    /// How many of a key's messages are not [`Stage::Waiting`], if any.
    busy: HashMap<KeyHash, usize, foldhash::fast::RandomState>,
    out: BTreeMap<Offset, Id>,
    /// The messages whose record must be sent, in order.
    pub(super) writes: VecDeque<Id>,
    /// The messages that the commit may now pass.
    pub(super) stored: VecDeque<Offset>,
    is_leaving: bool,
}

fn span(key: KeyHash, offsets: RangeInclusive<i64>) -> RangeInclusive<Id> {
    let (first, last) = offsets.into_inner();
    Id { key, offset: first.into(), check: 0 }..=Id { key, offset: last.into(), check: u32::MAX }
}

fn all_of(key: KeyHash) -> RangeInclusive<Id> {
    span(key, i64::MIN..=i64::MAX)
}

impl Index {
    pub(super) fn new(writer: NonZeroU32) -> Self {
        let (entries, more_records, reviews, sweep, active, busy, out, writes, stored) = Default::default();
        Self { writer, entries, more_records, reviews, sweep, active, busy, out, writes, stored, is_leaving: false }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn next_review(&self) -> Option<Millis> {
        self.reviews.first().map(|(at, _)| *at)
    }

    /// When [`call`](Self::call) may next have something.
    pub(super) fn next_call(&self) -> Option<Millis> {
        self.next_review().filter(|_| !self.is_leaving)
    }

    fn first_of(&self, key: KeyHash) -> Option<(Id, Entry)> {
        self.entries.range(all_of(key)).next().map(|(id, entry)| (*id, *entry))
    }

    /// The message of the same key that comes just before.
    fn before(&self, id: Id) -> Option<Id> {
        self.entries.range(*all_of(id.key).start()..id).next_back().map(|(id, _)| *id)
    }

    fn stage(&self, id: Id) -> Stage {
        self.active.get(&id).map_or(Stage::Waiting, |active| active.stage)
    }

    /// The stage of the nearest earlier message of its key that isn't done.
    fn stage_ahead(&self, id: Id) -> Option<Stage> {
        let earlier = self.entries.range(*all_of(id.key).start()..id).rev();
        earlier.map(|(earlier, _)| self.stage(*earlier)).find(|stage| *stage != Stage::Done)
    }

    /// Whether all that come before it have gone out.
    pub(super) fn is_next(&self, id: Id) -> bool {
        self.stage_ahead(id).is_none_or(Stage::is_out)
    }

    /// Has a key looked at when its first message is due, and not before `earliest`.
    fn review(&mut self, key: KeyHash, earliest: Millis) {
        self.reviews.extend(self.first_of(key).map(|(_, first)| (first.wait.due.max(earliest), key)));
    }

    /// Takes in a message that an earlier owner has stored, with the names of all its records.
    pub(super) fn load(&mut self, id: Id, mut entry: Entry, names: impl Iterator<Item = Name>) {
        for name in names.filter(|name| *name != id.name(Part::Copy(entry.writer))) {
            if name == id.name(Part::Postponement) {
                entry.is_postponed = true;
            } else {
                self.more_records.entry(id).or_default().insert(name);
            }
        }
        self.entries.insert(id, entry);
        // Messages are loaded in offset order.
        if self.before(id).is_none() {
            self.review(id.key, Millis(0));
        }
    }

    /// Corrects where a message's copy is, or forgets the message if it has none. Returns false if it is in use.
    pub(super) fn relocate(&mut self, id: Id, at: Option<Offset>, now: Millis) -> bool {
        let Some(entry) = self.entries.get_mut(&id).filter(|_| !self.active.contains_key(&id)) else { return false };
        match at {
            Some(at) => entry.at = at,
            None => self.remove(id, now),
        }
        true
    }

    fn set_stage(&mut self, id: Id, stage: Stage, review_at: Millis) {
        let old = std::mem::replace(&mut self.active.entry(id).or_insert(Active::STORED).stage, stage);
        if old.is_out() {
            self.out.remove(&id.offset);
        }
        if stage.is_out() {
            self.out.insert(id.offset, id);
        }
        let busy = self.busy.entry(id.key).or_default();
        *busy = *busy + usize::from(stage != Stage::Waiting) - usize::from(old != Stage::Waiting);
        if *busy == 0 {
            self.busy.remove(&id.key);
            self.review(id.key, review_at);
        }
        self.settle(id);
    }

    /// Lets a message rest in the topic, if it waits and is stored.
    fn settle(&mut self, id: Id) {
        let is_stored = self.entries.get(&id).is_some_and(|entry| entry.at != UNSTORED);
        if is_stored && self.stage(id) == Stage::Waiting {
            self.stored.extend(self.active.remove(&id).filter(|active| active.holds_commit).map(|_| id.offset));
        }
    }

    fn remove(&mut self, id: Id, now: Millis) {
        self.entries.remove(&id);
        self.more_records.remove(&id);
        self.set_stage(id, Stage::Waiting, now);
        self.active.remove(&id);
        if self.first_of(id.key).is_some_and(|(_, first)| first.wait.due > now) {
            self.write_unwritten(all_of(id.key));
        }
    }

    /// The id of a message that the framework has been given.
    pub(super) fn id_of_out(&self, offset: Offset) -> Option<Id> {
        self.out.get(&offset).copied()
    }

    /// Whether a key has a message at or below an offset.
    #[inline]
    pub(super) fn has_any_until(&self, key: KeyHash, offset: Offset) -> bool {
        self.entries.range(span(key, i64::MIN..=offset.get())).next().is_some()
    }

    /// A message that went out is about to run. Returns whether it must wait again instead.
    pub(super) fn take_back(&mut self, id: Id, now: Millis) -> bool {
        let holds_commit = self.active.get(&id).is_some_and(|active| active.holds_commit);
        // A scheduler may still list it from before it was taken, ahead of the earlier ones that went out with it.
        let is_early = self.stage_ahead(id).is_some_and(|stage| stage != Stage::Started);
        let must_wait = is_early || (self.is_leaving && !holds_commit);
        self.set_stage(id, if must_wait { Stage::Waiting } else { Stage::Started }, now);
        self.write_unwritten(id..=id);
        must_wait
    }

    /// A message from the partition is about to run. Returns whether it is taken instead.
    pub(super) fn take(&mut self, id: Id, message: &Message, now: Millis) -> bool {
        if let Some(entry) = self.entries.get(&id).copied().filter(|_| self.stage(id) != Stage::Done) {
            let active = self.active.entry(id).or_insert(Active::STORED);
            active.holds_commit = true;
            // No commit has passed it, so its writer may have had no acknowledgement, and may yet send it again.
            if entry.writer != self.writer {
                active.content = Some(message.clone());
                self.begin_copy(id, entry.wait);
                self.writes.push_back(id);
            }
            self.settle(id);
            return true;
        }
        let Some((before, (_, first))) = self.before(id).zip(self.first_of(id.key)) else { return false };
        let follows_unwritten = self.active.get(&before).is_some_and(|active| active.copy == Copy::None);
        let is_long = || self.entries.range(all_of(id.key)).nth(LONGEST_RUN).is_some();
        let must_write = self.is_leaving || first.wait.due > now || (!follows_unwritten && is_long());
        self.insert(id, message.clone(), Wait { due: now, attempts: 0, uncounted: 0 }, now);
        if must_write {
            self.write_unwritten(id..=id);
        }
        true
    }

    /// Takes a message that must wait.
    pub(super) fn defer(&mut self, id: Id, message: Message, wait: Wait, now: Millis) {
        let is_out = self.stage(id).is_out();
        if let Some(entry) = self.entries.get_mut(&id).filter(|entry| is_out && entry.at != UNSTORED) {
            (entry.wait, entry.is_postponed) = (wait, true);
            self.writes.push_back(id);
            self.set_stage(id, Stage::Waiting, now);
        } else {
            self.insert(id, message, wait, now);
            self.active.entry(id).and_modify(|active| active.copy = Copy::None);
        }
        self.write_unwritten(id..=*all_of(id.key).end());
    }

    /// Notes that this owner has a copy to write. Returns whether the message was known.
    fn begin_copy(&mut self, id: Id, wait: Wait) -> bool {
        let old = self.entries.get(&id).copied();
        if let Some(old) = old.filter(|old| old.writer != self.writer) {
            self.more_records.entry(id).or_default().insert(id.name(Part::Copy(old.writer)));
        }
        let is_postponed = old.is_some_and(|old| old.is_postponed);
        self.entries.insert(id, Entry { wait, at: UNSTORED, writer: self.writer, is_postponed }).is_some()
    }

    fn insert(&mut self, id: Id, message: Message, wait: Wait, now: Millis) {
        let (is_known, is_out) = (self.begin_copy(id, wait), self.stage(id).is_out());
        let active = self.active.entry(id).or_insert(Active { copy: Copy::None, ..Active::STORED });
        active.content = Some(message);
        active.holds_commit |= !is_out;
        // A message that was done comes again after a seek, and a copy must then follow its tombstone.
        if is_known && !is_out {
            active.copy = Copy::Sent;
            self.writes.push_back(id);
        }
        self.set_stage(id, Stage::Waiting, now);
    }

    fn write_unwritten(&mut self, ids: impl std::ops::RangeBounds<Id>) {
        for (id, active) in self.active.range_mut(ids) {
            if active.copy == Copy::None && active.stage == Stage::Waiting {
                active.copy = Copy::Sent;
                self.writes.push_back(*id);
            }
        }
    }

    pub(super) fn wanted(&self, id: Id) -> Option<Wanted<'_>> {
        let entry = self.entries.get(&id)?;
        let copy = id.name(Part::Copy(entry.writer));
        if self.stage(id) == Stage::Done {
            let postponement = entry.is_postponed.then_some(id.name(Part::Postponement));
            let more = self.more_records.get(&id).into_iter().flatten().copied();
            Some(Wanted::Tombstones(postponement.into_iter().chain(more).chain([copy]).collect()))
        } else if entry.at == UNSTORED {
            Some(Wanted::Copy(copy, self.active.get(&id)?.content.as_ref()?, entry.wait))
        } else {
            entry.is_postponed.then_some(Wanted::Postponement(entry.wait))
        }
    }

    /// The latest write for a message is acknowledged, and none is waiting to be sent.
    pub(super) fn written(&mut self, id: Id, at: Offset, now: Millis) {
        if self.stage(id) == Stage::Done {
            return self.remove(id, now);
        }
        self.entries.get_mut(&id).filter(|entry| entry.at == UNSTORED).into_iter().for_each(|entry| entry.at = at);
        self.settle(id);
    }

    /// Begins a pass over the keys that are due. Returns whether there are any.
    pub(super) fn begin_sweep(&mut self, now: Millis) -> bool {
        let is_due = self.next_call().is_some_and(|at| at <= now);
        if is_due {
            self.sweep =
                Sweep::of(&self.reviews, now, |key| self.first_of(key).map_or(UNSTORED, |(_, first)| first.at));
        }
        is_due
    }

    /// The pass's next run of messages, in their order: either all in memory, or at rising offsets of the topic.
    /// Keys whose first message isn't `allowed` yet are looked at again at `later`.
    pub(super) fn call(&mut self, now: Millis, later: Millis, allowed: impl Fn(Offset) -> bool) -> Vec<(Id, Call)> {
        while let Some((time, key)) = self.sweep.next(&self.reviews, now).filter(|_| !self.is_leaving) {
            self.reviews.remove(&(time, key));
            let Some((first, entry)) = self.first_of(key).filter(|_| !self.busy.contains_key(&key)) else { continue };
            if entry.wait.due > now {
                self.reviews.insert((entry.wait.due, key));
                self.write_unwritten(all_of(key));
                continue;
            }
            let run = self.run_from(first, now, &allowed);
            if run.is_empty() {
                self.reviews.insert((later, key));
                // After a truncation, it may be kept out by a later message of its key that has the same offset.
                self.write_unwritten(all_of(key));
                continue;
            }
            run.iter().for_each(|(id, _)| self.set_stage(*id, Stage::Called, now));
            return run;
        }
        Vec::new()
    }

    fn run_from(&self, first: Id, now: Millis, allowed: impl Fn(Offset) -> bool) -> Vec<(Id, Call)> {
        let (mut run, mut last) = (Vec::new(), None);
        for (id, entry) in self.entries.range(first..=*all_of(first.key).end()).take(LONGEST_RUN) {
            let active = self.active.get(id).unwrap_or(&Active::STORED);
            let kind = (active.content.is_some(), active.copy, active.holds_commit);
            let fits =
                last.replace((kind, entry.at)).is_none_or(|(before, at)| before == kind && (kind.0 || at < entry.at));
            if entry.wait.due > now || !fits || !(active.holds_commit || allowed(id.offset)) {
                break;
            }
            run.push((*id, active.content.clone().map_or(Call::At(entry.at), Call::Here)));
        }
        run
    }

    pub(super) fn holds_commit(&self, id: Id) -> bool {
        self.active.get(&id).is_some_and(|active| active.holds_commit)
    }

    /// A message that was called goes to the framework.
    pub(super) fn hand_out(&mut self, id: Id, now: Millis) -> Option<Wait> {
        self.set_stage(id, Stage::Out, now);
        self.entries.get(&id).map(|entry| entry.wait)
    }

    /// A message that was called finds no room. It keeps its turn, or larger ones could take the room each time.
    pub(super) fn crowd_out(&mut self, id: Id, now: Millis) {
        self.cancel_call(id, now);
        if let Some((_, first)) = self.first_of(id.key).filter(|(first, _)| *first == id) {
            self.sweep.add(first.at, (first.wait.due.max(now), id.key));
        }
    }

    /// A message that was called doesn't go out after all. Its key is looked at again at `review_at`.
    pub(super) fn cancel_call(&mut self, id: Id, review_at: Millis) {
        self.set_stage(id, Stage::Waiting, review_at);
        if self.is_leaving {
            self.write_unwritten(id..=id);
        }
    }

    pub(super) fn finish(&mut self, offset: Offset, now: Millis) {
        let Some(id) = self.id_of_out(offset) else { return };
        if self.active.get(&id).is_some_and(|active| active.copy == Copy::None) {
            return self.remove(id, now);
        }
        self.active.entry(id).and_modify(|active| (active.content, active.holds_commit) = (None, false));
        self.set_stage(id, Stage::Done, now);
        self.writes.push_back(id);
    }

    /// The framework has forgotten its messages. No call may be under way.
    pub(super) fn reset(&mut self, now: Millis) {
        for id in Vec::from_iter(self.active.keys().copied()) {
            let Some(active) = self.active.get_mut(&id).filter(|active| active.stage != Stage::Done) else { continue };
            active.holds_commit = false;
            if active.copy == Copy::None { self.remove(id, now) } else { self.set_stage(id, Stage::Waiting, now) }
        }
        self.stored.clear();
    }

    pub(super) fn leave(&mut self) {
        self.is_leaving = true;
        self.write_unwritten(..);
    }

    /// As [`DeferredStore::make_due`](karafka_core::extension::DeferredStore::make_due). The topic keeps the old due times.
    pub(super) fn make_due(&mut self, offset: Option<Offset>, now: Millis) -> Result<bool, Offset> {
        let Some(offset) = offset else {
            self.entries.values_mut().for_each(|entry| entry.wait.due = entry.wait.due.min(now));
            self.reviews = std::mem::take(&mut self.reviews).into_iter().map(|(at, key)| (at.min(now), key)).collect();
            return Ok(self.len() > 0);
        };
        let found = self.entries.keys().copied().find(|id| id.offset == offset && self.stage(*id) != Stage::Done);
        let Some(id) = found else { return Ok(false) };
        let mut earlier = self.entries.range(*all_of(id.key).start()..id).map(|(earlier, _)| *earlier);
        if let Some(first) = earlier.find(|earlier| self.stage(*earlier) != Stage::Done) {
            return Err(first.offset);
        }
        self.entries.entry(id).and_modify(|entry| {
            self.reviews.remove(&(entry.wait.due, id.key));
            entry.wait.due = entry.wait.due.min(now);
        });
        self.reviews.insert((now, id.key));
        self.sweep.add(UNSTORED, (now, id.key));
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use karafka_core::TopicPartition;

    use super::*;

    const NOW: Millis = Millis(10);

    fn id(offset: i64) -> Id {
        Id { key: KeyHash(1), offset: offset.into(), check: 0 }
    }

    fn content(offset: i64) -> Message {
        Message::builder(TopicPartition::new("orders", 0), offset.into()).build()
    }

    fn until(due: Millis) -> Wait {
        Wait { due, attempts: 0, uncounted: 0 }
    }

    /// Offsets 0 and 1 of one key have been given back.
    fn with_two_out() -> Index {
        let mut index = Index::new(NonZeroU32::MIN);
        (0..2).for_each(|at| index.load(id(at), Entry::stored(until(NOW), at.into(), index.writer), [].into_iter()));
        index.begin_sweep(NOW);
        index.call(NOW, NOW, |_| true).into_iter().for_each(|(id, _)| _ = index.hand_out(id, NOW));
        index
    }

    #[test]
    fn a_backlog_is_called_in_the_order_of_the_topic_and_not_of_its_times() {
        let (mut index, id) =
            (Index::new(NonZeroU32::MIN), |at: i64| Id { key: KeyHash(at.cast_unsigned()), ..id(at) });
        for (at, due) in (0..).zip([7, 3, 20, 1]) {
            index.load(id(at), Entry::stored(until(Millis(due)), at.into(), index.writer), [].into_iter());
        }
        index.begin_sweep(NOW);
        let called = std::iter::from_fn(|| index.call(NOW, NOW, |_| true).pop()).map(|(id, _)| id);
        assert_eq!(Vec::from_iter(called), [0, 1, 3].map(id));
    }

    #[test]
    fn a_message_that_is_offered_before_an_earlier_one_of_its_key_waits_again() {
        assert!(with_two_out().take_back(id(1), NOW));
        let mut index = with_two_out();
        assert_eq!([0, 1].map(|offset| index.take_back(id(offset), NOW)), [false, false]);
    }

    #[test]
    fn a_message_that_waited_in_memory_is_written_once_its_key_turns_out_to_wait_for_long() {
        let mut index = with_two_out();
        index.finish(0.into(), NOW);
        index.defer(id(1), content(1), until(Millis(1_000_000)), NOW);
        assert!(index.take(id(2), &content(2), NOW));
        index.written(id(0), 2.into(), NOW);
        assert_eq!(index.writes, [0, 1, 2].map(id));
    }
}
