//! A partition's deferred messages by key, and which of them may run. It does no I/O, and keeps no payload of a
//! message that is safely stored.
//!
//! A key's messages go out in runs, one run at a time, and the next only when the last is erased from the topic. So
//! after a crash, whatever comes again is followed by all that came after it.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::RangeInclusive;

use karafka_core::Offset;
use karafka_core::extension::Deferred;

use super::format::{Id, KeyHash};
use crate::compacted::Millis;

/// The most messages of one key that go out together.
const LONGEST_RUN: usize = 500;

/// What every deferred message costs in memory, besides its id.
#[derive(Clone, Copy)]
struct Entry {
    due: Millis,
    /// Where its latest copy is in the deferral topic, or [`UNSTORED`].
    at: Offset,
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
    content: Option<Deferred>,
    /// It came from the partition, whose commit waits for it.
    holds_commit: bool,
}

impl Active {
    const STORED: Self = Self { stage: Stage::Waiting, copy: Copy::Sent, content: None, holds_commit: false };
}

/// What the topic should have for a message.
pub(super) enum Wanted<'a> {
    Copy(&'a Deferred, Millis),
    Tombstone,
}

/// A message that is due: in memory, or at an offset of the deferral topic.
pub(super) enum Call {
    Here(Deferred),
    At(Offset),
}

#[derive(Default)]
pub(super) struct Index {
    entries: BTreeMap<Id, Entry>,
    /// When to look at each key's first message. An entry here may be out of date.
    reviews: BTreeSet<(Millis, KeyHash)>,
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
        self.reviews.extend(self.first_of(key).map(|(_, first)| (first.due.max(earliest), key)));
    }

    /// Takes in a record of the topic: a copy with its offset there and its due time, or else a tombstone.
    pub(super) fn load(&mut self, id: Id, copy: Option<(Offset, Millis)>) {
        self.first_of(id.key).into_iter().for_each(|(_, first)| _ = self.reviews.remove(&(first.due, id.key)));
        match copy {
            Some((at, due)) => self.entries.insert(id, Entry { due, at }),
            None => self.entries.remove(&id),
        };
        self.review(id.key, Millis(0));
    }

    /// Whether it only lies in the topic.
    pub(super) fn is_at_rest(&self, id: Id) -> bool {
        self.entries.contains_key(&id) && !self.active.contains_key(&id)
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
        self.set_stage(id, Stage::Waiting, now);
        self.active.remove(&id);
        if self.first_of(id.key).is_some_and(|(_, first)| first.due > now) {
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
    pub(super) fn take(&mut self, id: Id, content: Deferred, now: Millis) -> bool {
        if self.entries.contains_key(&id) && self.stage(id) != Stage::Done {
            self.active.entry(id).or_insert(Active::STORED).holds_commit = true;
            self.settle(id);
            return true;
        }
        let Some((before, (_, first))) = self.before(id).zip(self.first_of(id.key)) else { return false };
        let follows_unwritten = self.active.get(&before).is_some_and(|active| active.copy == Copy::None);
        let is_long = || self.entries.range(all_of(id.key)).nth(LONGEST_RUN).is_some();
        let must_write = self.is_leaving || first.due > now || (!follows_unwritten && is_long());
        self.insert(id, content, now, now);
        if must_write {
            self.write_unwritten(id..=id);
        }
        true
    }

    /// Takes a message that must wait until `due`.
    pub(super) fn defer(&mut self, id: Id, content: Deferred, due: Millis, now: Millis) {
        self.insert(id, content, due, now);
        self.active.entry(id).and_modify(|active| active.copy = Copy::None);
        self.write_unwritten(id..=*all_of(id.key).end());
    }

    fn insert(&mut self, id: Id, content: Deferred, due: Millis, now: Millis) {
        let (is_known, is_out) = (self.entries.contains_key(&id), self.stage(id).is_out());
        self.entries.insert(id, Entry { due, at: UNSTORED });
        let active = self.active.entry(id).or_insert(Active { copy: Copy::None, ..Active::STORED });
        active.content = Some(content);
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
        let (active, entry) = (self.active.get(&id)?, self.entries.get(&id)?);
        if active.stage == Stage::Done {
            return Some(Wanted::Tombstone);
        }
        active.content.as_ref().filter(|_| entry.at == UNSTORED).map(|content| Wanted::Copy(content, entry.due))
    }

    /// The latest record that was sent for a message is acknowledged, and none is waiting to be sent.
    pub(super) fn written(&mut self, id: Id, at: Offset, now: Millis) {
        if self.stage(id) == Stage::Done {
            return self.remove(id, now);
        }
        self.entries.entry(id).and_modify(|entry| entry.at = at);
        self.settle(id);
    }

    /// The next run of messages that are due, in their order: either all in memory, or at rising offsets of the topic.
    /// Keys whose first message isn't `allowed` yet are looked at again at `later`.
    pub(super) fn call(&mut self, now: Millis, later: Millis, allowed: impl Fn(Offset) -> bool) -> Vec<(Id, Call)> {
        while self.next_call().is_some_and(|at| at <= now) {
            let Some((_, key)) = self.reviews.pop_first() else { break };
            let Some((first, entry)) = self.first_of(key).filter(|_| !self.busy.contains_key(&key)) else { continue };
            if entry.due > now {
                self.reviews.insert((entry.due, key));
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
            if entry.due > now || !fits || !(active.holds_commit || allowed(id.offset)) {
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
    pub(super) fn hand_out(&mut self, id: Id, now: Millis) {
        self.set_stage(id, Stage::Out, now);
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

    /// As [`DeferredStore::hurry`](karafka_core::extension::DeferredStore::hurry). The topic keeps the old due times.
    pub(super) fn hurry(&mut self, offset: Option<Offset>, now: Millis) -> Result<bool, Offset> {
        let Some(offset) = offset else {
            self.entries.values_mut().for_each(|entry| entry.due = entry.due.min(now));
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
            self.reviews.remove(&(entry.due, id.key));
            entry.due = entry.due.min(now);
        });
        self.reviews.insert((now, id.key));
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use karafka_core::{Message, TopicPartition};

    use super::*;

    const NOW: Millis = Millis(10);

    fn id(offset: i64) -> Id {
        Id { key: KeyHash(1), offset: offset.into(), check: 0 }
    }

    fn content(offset: i64) -> Deferred {
        Deferred::new(Message::builder(TopicPartition::new("orders", 0), offset.into()).build(), 0, 0)
    }

    /// Offsets 0 and 1 of one key have been given back.
    fn with_two_out() -> Index {
        let mut index = Index::default();
        (0..2).for_each(|offset| index.load(id(offset), Some((offset.into(), NOW))));
        index.call(NOW, NOW, |_| true).into_iter().for_each(|(id, _)| index.hand_out(id, NOW));
        index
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
        index.defer(id(1), content(1), Millis(1_000_000), NOW);
        assert!(index.take(id(2), content(2), NOW));
        index.written(id(0), 2.into(), NOW);
        assert_eq!(index.writes, [0, 1, 2].map(id));
    }
}
