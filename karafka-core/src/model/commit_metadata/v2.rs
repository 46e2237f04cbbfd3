//! Version 2: `karafka:2:CHECKTOPIC`, any number of fields, and optionally `:` and the consumer's text.
//!
//! A field is `.`, a letter and a list of numbers. A reader skips unknown letters, and any extra numbers at the end of
//! a field, so both can be added without a new version.

use std::ops::Range;

use super::gamma::{self, DIGIT_BITS, DIGITS, Runs};
use super::{CrashRecord, Fence, FenceNote, Metadata, Notes, Suspect, WaitingKeys, checksum};
use crate::model::message::{Commit, Offset, TopicPartition};

const PREFIX: &[u8] = b"karafka:2:";
const CHECK_DIGITS: usize = 5;
const TOPIC_DIGITS: usize = 4;
pub(super) const TOPIC_MASK: u32 = (1 << (TOPIC_DIGITS * DIGIT_BITS)) - 1;
const HEAD: usize = PREFIX.len() + CHECK_DIGITS + TOPIC_DIGITS;
/// The bytes that a commit needs besides a consumer's text.
pub(crate) const TEXT_OVERHEAD: usize = HEAD + 1;
/// More than the [`Notes`] take.
pub(crate) const ROOM_FOR_NOTES: usize = 200;

const CLUSTER: u8 = b'c';
const FIRST_PARTITIONS: u8 = b'p';
const FENCE: u8 = b'f';
const BASE: u8 = b'b';
const OWNER: u8 = b'o';
const CULPRITS: u8 = b'g';
const RUNNING: u8 = b'r';
const SUSPECT: u8 = b's';
const DONE: u8 = b'd';
const WAITING: u8 = b'w';

/// Builds a commit's metadata. The text always goes in, then the notes if they fit, and the progress gets the room that
/// is left.
pub(crate) struct Draft<'a> {
    partition: &'a TopicPartition,
    offset: Offset,
    text: &'a str,
    /// The topic and the fields so far. Empty if the broker has no room for any metadata.
    body: Vec<u8>,
}

impl<'a> Draft<'a> {
    /// `room` is the most bytes of metadata that the broker takes.
    pub(crate) fn new(
        partition: &'a TopicPartition,
        offset: Offset,
        notes: &Notes,
        text: &'a str,
        room: usize,
    ) -> Self {
        let mut draft = Self { partition, offset, text, body: Vec::new() };
        if room >= HEAD || !text.is_empty() {
            draft.body.extend(fixed(notes.origin.topic.unwrap_or(0), TOPIC_DIGITS));
            let fields = write_notes(offset, notes);
            if fields.len() <= draft.spare(room) {
                draft.body.extend(fields);
            }
        }
        draft
    }

    fn spare(&self, limit: usize) -> usize {
        let text = if self.text.is_empty() { 0 } else { 1 + self.text.len() };
        if self.body.is_empty() {
            0
        } else {
            limit.saturating_sub(PREFIX.len() + CHECK_DIGITS + self.body.len() + text)
        }
    }

    /// The commit with as many of the `done` ranges as fit in `limit` bytes, and where the list was cut if some did
    /// not. The ranges must ascend, and begin above the commit.
    pub(crate) fn with_done(
        &self,
        done: impl Iterator<Item = Range<Offset>>,
        limit: usize,
    ) -> (Commit, Option<Offset>) {
        let Runs { digits, cut_at } = gamma::write_runs(self.offset, done, self.spare(limit).saturating_sub(2));
        (self.finish(&if digits.is_empty() { digits } else { [&[b'.', DONE], &digits[..]].concat() }), cut_at)
    }

    /// About how many waiting keys fit in `limit` bytes.
    pub(crate) fn most_keys(&self, limit: usize) -> usize {
        // The field's first three numbers, and then room for keys that lie 100,000 offsets apart.
        self.spare(limit).saturating_sub(40) / 6
    }

    /// The commit with these waiting keys, if they fit in `limit` bytes.
    pub(crate) fn with_waiting(&self, keys: &WaitingKeys, limit: usize) -> Option<Commit> {
        let earlier = std::iter::once(&self.offset).chain(&keys.firsts);
        let steps = keys.firsts.iter().zip(earlier).map(|(first, earlier)| first.since(*earlier));
        let field =
            field(WAITING, [keys.until.since(self.offset), keys.count, keys.checksum.into()].into_iter().chain(steps));
        (field.len() <= self.spare(limit)).then(|| self.finish(&field))
    }

    /// The commit with no record of the offsets that are done beyond it.
    pub(crate) fn plain(&self) -> Commit {
        self.finish(&[])
    }

    fn finish(&self, progress: &[u8]) -> Commit {
        let commit = Commit::new(self.offset);
        if self.body.is_empty() {
            return commit;
        }
        let colon = if self.text.is_empty() { "" } else { ":" };
        let body = [&self.body, progress, colon.as_bytes(), self.text.as_bytes()].concat();
        let check = fixed(checksum(self.partition, self.offset, &body), CHECK_DIGITS);
        commit.with_metadata(PREFIX.iter().copied().chain(check).chain(body).collect::<Vec<_>>())
    }
}

/// The sections of metadata that a [`Draft`] wrote.
pub(crate) struct Parts<'a> {
    pub(crate) notes: &'a [u8],
    pub(crate) progress: &'a [u8],
    pub(crate) text: &'a [u8],
}

impl<'a> Parts<'a> {
    pub(crate) fn of(commit: &'a Commit) -> Self {
        let (fields, text) = split_text(commit.metadata().get(HEAD..).unwrap_or_default());
        let progress = fields.windows(2).position(|pair| matches!(pair, [b'.', DONE | WAITING]));
        let (notes, progress) = fields.split_at(progress.unwrap_or(fields.len()));
        Self { notes, progress, text }
    }

    /// Whether two commits differ at most in their notes, so that neither makes the next owner repeat more.
    pub(crate) fn same_work(one: &Commit, other: &Commit) -> bool {
        let (a, b) = (Parts::of(one), Parts::of(other));
        (one.offset(), a.progress, a.text) == (other.offset(), b.progress, b.text)
    }
}

fn split_text(body: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = body.splitn(2, |byte| *byte == b':');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// The low bits of a number, highest first.
fn fixed(number: u32, digits: usize) -> impl Iterator<Item = u8> {
    (0..digits).rev().map(move |place| DIGITS[(number >> (place * DIGIT_BITS)) as usize % DIGITS.len()])
}

/// A gamma code can't be zero, so each number is stored plus one.
fn field(letter: u8, numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut writer = gamma::Writer::default();
    numbers.into_iter().for_each(|number| writer.push(number.saturating_add(1)));
    [vec![b'.', letter], writer.finish()].concat()
}

/// Offsets are stored as their distance from the commit. Deferred messages lie below it, so a base may take its place.
fn write_notes(commit: Offset, Notes { origin, first_partitions, crashes, fence }: &Notes) -> Vec<u8> {
    let CrashRecord { owned, crashes, suspects_until, culprits, running, suspect } = crashes;
    let named = [suspects_until.map(|until| Offset::new(until.get() - 1)), running.as_ref().map(|span| *span.start())];
    let offset = named.into_iter().flatten().chain(suspect.map(|suspect| suspect.offset)).fold(commit, Offset::min);
    let owner = [u64::from(*owned), u64::from(*crashes), suspects_until.map_or(0, |until| until.since(offset))];
    let fields = [
        origin.cluster.map(|cluster| field(CLUSTER, [cluster.into()])),
        first_partitions.map(|count| field(FIRST_PARTITIONS, [count.unsigned_abs().into()])),
        fence.map(|FenceNote { topic, fence }| {
            field(FENCE, [topic.into(), fence.writer.get().into(), fence.from.since(Offset::new(0))])
        }),
        (offset < commit).then(|| field(BASE, [commit.since(offset)])),
        (owner != [0; 3]).then(|| field(OWNER, owner)),
        (*culprits > 0).then(|| field(CULPRITS, [(*culprits).into()])),
        running.as_ref().map(|span| field(RUNNING, [span.start().since(offset), span.end().since(offset)])),
        suspect.map(|Suspect { offset: at, strikes, seconds, withheld }| {
            field(SUSPECT, [at.since(offset), strikes.into(), seconds.into(), withheld.into()])
        }),
    ];
    fields.into_iter().flatten().flatten().collect()
}

/// `rest` is what follows the version.
pub(super) fn decode(partition: &TopicPartition, offset: Offset, rest: &[u8]) -> Option<Metadata> {
    let (stated, body) = rest.split_at_checked(CHECK_DIGITS)?;
    fixed(checksum(partition, offset, body), CHECK_DIGITS).eq(stated.iter().copied()).then_some(())?;
    let (topic, rest) = body.split_at_checked(TOPIC_DIGITS)?;
    let topic =
        topic.iter().try_fold(0, |number, digit| Some(number << DIGIT_BITS | gamma::value_of(*digit)? as u32))?;
    let (fields, text) = split_text(rest);
    let mut metadata = Metadata { text: str::from_utf8(text).ok()?.to_owned(), ..Metadata::default() };
    metadata.notes.origin.topic = Some(topic).filter(|topic| *topic != 0);
    let mut fields = fields.split(|byte| *byte == b'.');
    fields.next()?.is_empty().then_some(())?;
    let mut base = offset;
    for field in fields {
        match field.split_first()? {
            (&BASE, digits) => base = Offset::new(offset.get().checked_sub(gamma::read(digits)?.first()? - 1)?),
            (&letter @ (OWNER | RUNNING | SUSPECT), digits) => read_field(letter, digits, base, &mut metadata)?,
            (&letter, digits) => read_field(letter, digits, offset, &mut metadata)?,
        }
    }
    Some(metadata)
}

fn read_field(letter: u8, digits: &[u8], offset: Offset, metadata: &mut Metadata) -> Option<()> {
    let numbers = || Some(gamma::read(digits)?.into_iter().map(|number| number - 1).collect::<Vec<_>>());
    let from = |base: Offset, distance: i64| base.get().checked_add(distance).map(Offset::new);
    let Notes { origin, first_partitions, crashes: record, fence } = &mut metadata.notes;
    match letter {
        CLUSTER => origin.cluster = Some((*numbers()?.first()?).try_into().ok()?),
        FIRST_PARTITIONS => *first_partitions = Some((*numbers()?.first()?).try_into().ok()?),
        FENCE => {
            let [topic, writer, from] = *numbers()?.first_chunk()?;
            let writer = u32::try_from(writer).ok()?.try_into().ok()?;
            *fence = Some(FenceNote { topic: topic.try_into().ok()?, fence: Fence::new(writer, from.into()) });
        }
        OWNER => {
            let [owned, crashes, until] = *numbers()?.first_chunk()?;
            (record.owned, record.crashes) = (owned > 0, crashes.try_into().ok()?);
            record.suspects_until = Some(from(offset, until)?).filter(|until| *until > offset);
        }
        CULPRITS => record.culprits = (*numbers()?.first()?).try_into().ok()?,
        RUNNING => {
            let [first, last] = *numbers()?.first_chunk()?;
            record.running = Some(from(offset, first)?..=from(offset, last)?);
        }
        SUSPECT => {
            let [at, strikes, seconds, withheld] = *numbers()?.first_chunk()?;
            let (strikes, seconds) = (strikes.try_into().ok()?, seconds.try_into().ok()?);
            record.suspect = Some(Suspect { offset: from(offset, at)?, strikes, seconds, withheld: withheld > 0 });
        }
        DONE => metadata.done = gamma::read_runs(offset, digits)?,
        WAITING => {
            let numbers = numbers()?;
            let (&[until, count, checksum], steps) = numbers.split_first_chunk()?;
            let mut firsts = Vec::new();
            for step in steps {
                firsts.push(from(*firsts.last().unwrap_or(&offset), *step)?);
            }
            let (until, count, checksum) = (from(offset, until)?, count.unsigned_abs(), checksum.try_into().ok()?);
            metadata.waiting = Some(WaitingKeys { firsts, until, count, checksum });
        }
        _ => {}
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::{Origin, Unreadable};
    use super::*;
    use crate::model::message::TopicId;

    fn orders() -> TopicPartition {
        TopicPartition::new("orders", 3)
    }

    fn stored(offset: i64, metadata: impl Into<Vec<u8>>) -> Result<Metadata, Unreadable> {
        super::super::decode(&orders(), &Commit::new(offset.into()).with_metadata(metadata))
    }

    /// Metadata with a valid checksum, so that the rest of the decoder is reached.
    fn forged(offset: i64, body: &[u8]) -> Vec<u8> {
        let check = fixed(checksum(&orders(), offset.into(), body), CHECK_DIGITS);
        PREFIX.iter().copied().chain(check).chain(body.iter().copied()).collect()
    }

    fn origin() -> Origin {
        Origin::new(Some("cluster"), Some(TopicId::new(7)))
    }

    fn every_note() -> Notes {
        let suspect = Some(Suspect { offset: 105.into(), strikes: 2, seconds: 8, withheld: false });
        let running = Some(105.into()..=105.into());
        let crashes =
            CrashRecord { owned: true, crashes: 6, suspects_until: Some(120.into()), culprits: 0, running, suspect };
        Notes { origin: origin(), first_partitions: Some(12), crashes, fence: None }
    }

    fn done() -> Vec<Range<Offset>> {
        vec![101.into()..105.into(), 107.into()..110.into()]
    }

    /// Releases store these, so they must stay readable.
    #[test]
    fn version_two_stays_as_it_is() {
        let (partition, notes) = (orders(), every_note());
        let draft = Draft::new(&partition, 100.into(), &notes, "v1", 4096);
        let with_done = "karafka:2:mvyD63972.cAAABitMq.pGg.oRwq.rMY.sMxM.dkT:v1";
        assert_eq!(str::from_utf8(draft.with_done(done().into_iter(), 4096).0.metadata()), Ok(with_done));
        let read = Metadata { notes: notes.clone(), done: done(), waiting: None, text: "v1".into() };
        assert_eq!(stored(100, with_done), Ok(read.clone()));

        let keys = WaitingKeys { firsts: vec![100.into(), 105.into()], until: 900.into(), count: 41, checksum: 77 };
        let with_waiting = "karafka:2:zTfZZ3972.cAAABitMq.pGg.oRwq.rMY.sMxM.wAGQgqAnTA:v1";
        assert_eq!(str::from_utf8(draft.with_waiting(&keys, 4096).unwrap().metadata()), Ok(with_waiting));
        assert_eq!(stored(100, with_waiting), Ok(Metadata { done: Vec::new(), waiting: Some(keys), ..read }));
    }

    #[test]
    fn a_fence_stays_as_it_is_and_counts_only_for_its_topic() {
        let (topic, fence) = ("orders.deferred".into(), Fence::new(77.try_into().unwrap(), 5000.into()));
        let notes = Notes { fence: Some(FenceNote::new(&topic, fence)), ..Notes::default() };
        let written = "karafka:2:nLvh-AAAA.fAAAAAQc1xZYE4ACcS";
        assert_eq!(str::from_utf8(Draft::new(&orders(), 100.into(), &notes, "", 4096).plain().metadata()), Ok(written));
        let read = stored(100, written).unwrap().notes.fence.unwrap();
        assert_eq!((read.of(&topic), read.of(&"orders.later".into())), (Some(fence), None));
    }

    #[test]
    fn a_deferred_suspect_below_the_commit_is_kept() {
        let commit = Draft::new(&orders(), 900.into(), &every_note(), "", 4096).with_done([].into_iter(), 4096).0;
        assert!(str::from_utf8(commit.metadata()).unwrap().contains(".b"));
        assert_eq!(stored(900, commit.metadata()).unwrap().notes, every_note());
    }

    #[test]
    fn fields_and_numbers_of_a_later_release_are_passed_over() {
        let body = [b"AAAB.zAnything".as_slice(), &field(FIRST_PARTITIONS, [3, 99]), b".dkT:text"].concat();
        let read = stored(100, forged(100, &body)).unwrap();
        assert_eq!((read.notes.first_partitions, read.done, &*read.text), (Some(3), done(), "text"));
    }

    #[test]
    fn the_longest_text_fits_beside_the_topics_id() {
        let (partition, text) = (orders(), "x".repeat(4076));
        let commit =
            Draft::new(&partition, 100.into(), &every_note(), &text, 4096).with_done(done().into_iter(), 4096).0;
        let read = stored(100, commit.metadata()).unwrap();
        assert_eq!((commit.metadata().len(), read.text), (4096, text));
        assert!(read.notes.origin.is_other_topic(Origin::new(Some("cluster"), Some(TopicId::new(8)))));
        assert!(!read.notes.origin.is_other_topic(origin()));
    }

    #[test]
    fn a_commit_that_was_copied_from_another_cluster_is_not_of_a_recreated_topic() {
        let elsewhere = Origin::new(Some("another"), Some(TopicId::new(8)));
        assert!(origin().is_other_cluster(elsewhere) && !origin().is_other_topic(elsewhere));
        assert!(!origin().is_other_topic(Origin::new(Some("cluster"), None)));
    }

    #[test]
    fn notes_alone_are_no_new_work() {
        let partition = orders();
        let commit = |notes: &Notes, text, ranges| {
            Draft::new(&partition, 100.into(), notes, text, 4096).with_done(done().into_iter().take(ranges), 4096).0
        };
        let first = commit(&every_note(), "a.d", 2);
        assert!(Parts::same_work(&first, &commit(&Notes::default(), "a.d", 2)));
        assert!(!Parts::same_work(&first, &commit(&every_note(), "b.d", 2)));
        assert!(!Parts::same_work(&first, &commit(&every_note(), "a.d", 1)));
    }

    proptest! {
        #[test]
        fn what_fits_comes_back_and_nothing_else(text in "[^\\x00]{0,10}", room in 0..200_usize, count in 0..80_i64) {
            let partition = orders();
            let done: Vec<_> = (0..count).map(|n| Offset::new(102 + 5 * n)..Offset::new(105 + 5 * n)).collect();
            let room = if text.is_empty() { room } else { room.max(TEXT_OVERHEAD + text.len()) };
            let draft = Draft::new(&partition, 100.into(), &every_note(), &text, room);
            let (commit, cut_at) = draft.with_done(done.iter().cloned(), room);
            let read = stored(100, commit.metadata()).unwrap();
            prop_assert!(commit.metadata().len() <= room && done.starts_with(&read.done));
            prop_assert_eq!(cut_at.is_none(), read.done == done);
            prop_assert!(read.notes == every_note() || read.notes.crashes == CrashRecord::default());
            prop_assert_eq!(read.text, text);
        }

        #[test]
        fn a_change_a_cut_or_another_offset_is_noticed(at: prop::sample::Index, flip in 1..=255_u8) {
            let partition = orders();
            let commit = Draft::new(&partition, 100.into(), &every_note(), "v1", 4096).with_done(done().into_iter(), 4096).0;
            let (at, mut changed) = (at.index(commit.metadata().len()), commit.metadata().to_vec());
            changed[at] ^= flip;
            for read in [stored(100, changed), stored(100, &commit.metadata()[..at]), stored(99, commit.metadata())] {
                prop_assert_eq!(read.unwrap_or_default(), Metadata::default());
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn no_bytes_panic_the_decoder(
            offset in prop_oneof![0..100_i64, i64::MAX - 100..=i64::MAX],
            body in prop_oneof!["AAAB(\\.[cpbogrsdw][AAB_a-z]{0,30}){0,3}".prop_map(String::into_bytes), any::<Vec<u8>>()],
        ) {
            let read = stored(offset, forged(offset, &body)).unwrap_or_default();
            let edges = read.done.into_iter().flat_map(|range| [range.start, range.end]);
            prop_assert!([Offset::new(offset)].into_iter().chain(edges).is_sorted_by(|a, b| a < b));
        }
    }
}
