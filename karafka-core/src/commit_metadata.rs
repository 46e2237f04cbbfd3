//! The offsets that are done beyond a commit, and a consumer's own text, kept in the commit's
//! metadata. This is a stored format: later releases must read it.
//!
//! `karafka:1:CHECK:RUNS`, and optionally `:` and text of the user's own.
//!
//! `RUNS` are the lengths of alternating stretches from the committed offset on: not done, done,
//! not done, done. Each is an Elias gamma code, and their bits are written as base64url digits,
//! padded with zeros. `CHECK` is eight hexadecimal digits: the CRC-32 of `TOPIC/PARTITION@OFFSET:`
//! and all that follows `CHECK:`, so the text is worthless beside any other offset.

use std::ops::Range;

use crate::message::{Commit, Offset, TopicPartition};

const FAMILY: &[u8] = b"karafka:";
const VERSION: &[u8] = b"1:";
const CHECK_DIGITS: usize = 8;
const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const DIGIT_BITS: usize = 6;
const HEADER: usize = FAMILY.len() + VERSION.len() + CHECK_DIGITS + 1;
/// The bytes that a commit needs besides a consumer's text.
pub(crate) const TEXT_OVERHEAD: usize = HEADER + 1;

/// Why metadata that claims to be ours can't be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("the commit's metadata is in a format of a later release")]
    Version,
    #[error("the commit's metadata is damaged, or was written for another offset")]
    Damaged,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Decoded {
    pub(crate) done: Vec<Range<Offset>>,
    pub(crate) text: String,
}

pub(crate) struct Encoded {
    pub(crate) commit: Commit,
    /// Whether every range fitted.
    pub(crate) complete: bool,
}

/// A commit of `offset` with all of `text`, and as many of the `done` ranges as then fit in `limit`
/// bytes, lowest first. The ranges must rise, and begin above `offset`.
pub(crate) fn encode(
    partition: &TopicPartition,
    offset: Offset,
    done: impl Iterator<Item = Range<Offset>>,
    text: &str,
    limit: usize,
) -> Encoded {
    let taken = if text.is_empty() { HEADER } else { TEXT_OVERHEAD + text.len() };
    let room = limit.saturating_sub(taken).saturating_mul(DIGIT_BITS);
    let (mut done, mut bits, mut position, mut complete) = (done.peekable(), Bits::default(), offset, true);
    while let Some(mut range) = done.next() {
        while let Some(touching) = done.next_if(|next| next.start <= range.end) {
            range.end = range.end.max(touching.end);
        }
        let (gap, run) = (range.start.since(position), range.end.since(range.start));
        complete = gap > 0 && run > 0 && bits.count + gamma_length(gap) + gamma_length(run) <= room;
        if !complete {
            break;
        }
        bits.push_gamma(gap);
        bits.push_gamma(run);
        position = range.end;
    }
    let mut body: Vec<_> = bits.digits.into_iter().map(|digit| DIGITS[usize::from(digit)]).collect();
    if !text.is_empty() {
        body.extend([b":", text.as_bytes()].concat());
    }
    let metadata = if body.is_empty() {
        body
    } else {
        [FAMILY, VERSION, check(partition, offset, &body).as_bytes(), b":", &body].concat()
    };
    Encoded { commit: Commit::new(offset).with_metadata(metadata), complete }
}

/// What a commit says besides its offset. Another tool's metadata says nothing.
pub(crate) fn decode(partition: &TopicPartition, commit: &Commit) -> Result<Decoded, Unreadable> {
    let Some(versioned) = commit.metadata().strip_prefix(FAMILY) else { return Ok(Decoded::default()) };
    let Some(rest) = versioned.strip_prefix(VERSION) else {
        let numbered = versioned.first().is_some_and(u8::is_ascii_digit) && versioned.contains(&b':');
        return Err(if numbered { Unreadable::Version } else { Unreadable::Damaged });
    };
    let (stated, body) = rest.split_at_checked(CHECK_DIGITS).ok_or(Unreadable::Damaged)?;
    let body = body.strip_prefix(b":").filter(|body| stated == check(partition, commit.offset(), body).as_bytes());
    let read = |body: &[u8]| {
        let mut parts = body.splitn(2, |byte| *byte == b':');
        let done = read_runs(commit.offset(), parts.next()?)?;
        Some(Decoded { done, text: str::from_utf8(parts.next().unwrap_or_default()).ok()?.to_owned() })
    };
    body.and_then(read).ok_or(Unreadable::Damaged)
}

fn read_runs(offset: Offset, runs: &[u8]) -> Option<Vec<Range<Offset>>> {
    let digits = runs.iter().map(|byte| DIGITS.iter().position(|digit| digit == byte)).collect::<Option<Vec<_>>>()?;
    let mut bits = digits.into_iter().flat_map(|digit| (0..DIGIT_BITS).rev().map(move |bit| digit >> bit & 1 == 1));
    let mut edges = Vec::new();
    // Zeros without a one after them are the padding.
    while let Some(width) = bits.position(|bit| bit) {
        let length = (0..width).try_fold(1_i64, |length, _| length.checked_mul(2)?.checked_add(bits.next()?.into()))?;
        edges.push(Offset::new(edges.last().unwrap_or(&offset).get().checked_add(length)?));
    }
    edges.len().is_multiple_of(2).then(|| edges.chunks_exact(2).map(|pair| pair[0]..pair[1]).collect())
}

fn check(partition: &TopicPartition, offset: Offset, body: &[u8]) -> String {
    let mut crc = crc32fast::Hasher::new();
    crc.update(format!("{}/{}@{offset}:", partition.topic(), partition.partition()).as_bytes());
    crc.update(body);
    format!("{:08x}", crc.finalize())
}

fn gamma_length(number: u64) -> usize {
    2 * number.ilog2() as usize + 1
}

#[derive(Default)]
struct Bits {
    digits: Vec<u8>,
    count: usize,
}

impl Bits {
    /// As many zeros as the number has bits after its first, and then the number.
    fn push_gamma(&mut self, number: u64) {
        for bit in (0..gamma_length(number)).rev() {
            self.digits.resize(self.count / DIGIT_BITS + 1, 0);
            let set = bit < 64 && number >> bit & 1 == 1;
            self.digits[self.count / DIGIT_BITS] |= u8::from(set) << (DIGIT_BITS - 1 - self.count % DIGIT_BITS);
            self.count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(
        partition: &TopicPartition,
        offset: Offset,
        done: impl Iterator<Item = Range<Offset>>,
        limit: usize,
    ) -> Encoded {
        super::encode(partition, offset, done, "", limit)
    }

    fn decode(partition: &TopicPartition, commit: &Commit) -> Result<Vec<Range<Offset>>, Unreadable> {
        super::decode(partition, commit).map(|decoded| decoded.done)
    }

    fn orders() -> TopicPartition {
        TopicPartition::new("orders", 3)
    }

    fn ranges(offset: i64, lengths: &[(i64, i64)]) -> Vec<Range<Offset>> {
        let next = |at: &mut i64, (gap, run): &(i64, i64)| {
            *at += gap + run;
            Some(Offset::new(*at - run)..Offset::new(*at))
        };
        lengths.iter().scan(offset, next).collect()
    }

    fn stored(offset: i64, metadata: impl Into<Vec<u8>>) -> Result<Vec<Range<Offset>>, Unreadable> {
        decode(&orders(), &Commit::new(offset.into()).with_metadata(metadata))
    }

    /// With a checksum that holds, so that the rest of the decoder is reached.
    fn forged(offset: i64, body: &[u8]) -> Vec<u8> {
        [b"karafka:1:", check(&orders(), offset.into(), body).as_bytes(), b":", body].concat()
    }

    /// Releases have stored this, so it must stay readable. The lengths are 1, 4, 2 and 3.
    #[test]
    fn version_one_stays_as_it_is() {
        let (done, text) = (ranges(100, &[(1, 4), (2, 3)]), "karafka:1:40313375:kT");
        assert_eq!(stored(100, text), Ok(done.clone()));
        assert_eq!(encode(&orders(), 100.into(), done.into_iter(), 4096).commit.metadata(), text.as_bytes());
    }

    #[test]
    fn text_of_the_users_own_may_follow() {
        assert_eq!(stored(100, forged(100, "kT:any: thing é".as_bytes())), Ok(ranges(100, &[(1, 4), (2, 3)])));
    }

    #[test]
    fn a_text_is_stored_as_the_manual_shows() {
        let commit = Commit::new(100.into()).with_metadata("karafka:1:693f5990::v1");
        assert_eq!(super::encode(&orders(), 100.into(), std::iter::empty(), "v1", 4096).commit, commit);
        assert_eq!(super::decode(&orders(), &commit), Ok(Decoded { done: Vec::new(), text: "v1".into() }));
    }

    #[test]
    fn foreign_metadata_says_nothing_and_a_later_version_is_named() {
        assert_eq!(stored(0, "written by another tool"), Ok(Vec::new()));
        assert_eq!(stored(0, "karafka:2:whatever"), Err(Unreadable::Version));
    }

    #[test]
    fn ranges_that_touch_are_one() {
        let done = [5..7, 7..9].map(|range| Offset::new(range.start)..Offset::new(range.end));
        let Encoded { commit, complete } = encode(&orders(), 0.into(), done.into_iter(), 4096);
        assert_eq!((decode(&orders(), &commit), complete), (Ok(ranges(0, &[(5, 4)])), true));
    }

    fn lengths() -> impl Strategy<Value = Vec<(i64, i64)>> {
        let length = || prop_oneof![4 => 1..4_i64, 2 => 1..5000_i64, 1 => 1..1_i64 << 50];
        prop::collection::vec((length(), length()), 1..100)
    }

    proptest! {
        #[test]
        fn text_is_kept_whole_and_ranges_get_the_room_that_is_left(text in "[^\\x00]{1,40}", spare in 0_usize..20) {
            let (done, limit) = (ranges(7, &[(2, 3); 40]), TEXT_OVERHEAD + text.len() + spare);
            let commit = super::encode(&orders(), 7.into(), done.iter().cloned(), &text, limit).commit;
            let read = super::decode(&orders(), &commit).unwrap();
            prop_assert!(commit.metadata().len() <= limit);
            prop_assert_eq!(read, Decoded { done: done[..spare].to_vec(), text });
        }

        #[test]
        fn what_fits_comes_back_and_nothing_else(offset in 0..1_i64 << 60, lengths in lengths(), limit in 0..600_usize) {
            let done = ranges(offset, &lengths);
            let Encoded { commit, complete } = encode(&orders(), offset.into(), done.iter().cloned(), limit);
            let read = decode(&orders(), &commit).unwrap();
            prop_assert!(commit.metadata().len() <= limit && commit.metadata().iter().all(u8::is_ascii_graphic));
            prop_assert!(done.starts_with(&read));
            prop_assert_eq!(complete, read == done);
            // The longest pair of lengths takes 34 digits.
            prop_assert!(complete || commit.metadata().len().max(19) + 34 > limit);
        }

        #[test]
        fn a_change_a_cut_or_another_place_skips_nothing(lengths in lengths(), at: prop::sample::Index, flip in 1..=255_u8) {
            let text = encode(&orders(), 50.into(), ranges(50, &lengths).into_iter(), 4096).commit.metadata().to_vec();
            let (at, mut changed) = (at.index(text.len()), text.clone());
            changed[at] ^= flip;
            let elsewhere = decode(&TopicPartition::new("orders", 4), &Commit::new(50.into()).with_metadata(text.clone()));
            for read in [stored(50, changed), stored(50, &text[..at]), stored(49, text.clone()), elsewhere] {
                prop_assert_eq!(read.unwrap_or_default(), []);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn no_bytes_panic_the_decoder_or_give_disorder(
            offset in prop_oneof![0..100_i64, i64::MAX - 100..=i64::MAX],
            body in prop_oneof!["[A-Za-z0-9_-]{0,40}".prop_map(String::into_bytes), "[AAB_]{0,40}".prop_map(String::into_bytes), any::<Vec<u8>>()],
        ) {
            for metadata in [forged(offset, &body), [b"karafka:1:", &body[..]].concat(), body] {
                let edges = stored(offset, metadata).unwrap_or_default().into_iter().flat_map(|range| [range.start, range.end]);
                prop_assert!([Offset::new(offset)].into_iter().chain(edges).is_sorted_by(|a, b| a < b));
            }
        }
    }
}
