//! Version 1: `karafka:1:CHECK:RUNS`, and optionally `:` and the consumer's text.
//!
//! `RUNS` are the done offsets, and `CHECK` is eight hexadecimal digits of the checksum of all that follows it.

use super::{Metadata, checksum, gamma};
#[cfg(any(feature = "http", test))]
use crate::model::message::Commit;
use crate::model::message::{Offset, TopicPartition};

const CHECK_DIGITS: usize = 8;

#[cfg(any(feature = "http", test))]
pub(crate) struct Encoded {
    pub(crate) commit: Commit,
    /// Whether every range fitted.
    pub(crate) complete: bool,
}

/// A commit of `offset` with as many of the `done` ranges as fit in `limit` bytes, lowest first. The ranges must
/// ascend, and begin above `offset`.
#[cfg(any(feature = "http", test))]
pub(crate) fn encode(
    partition: &TopicPartition,
    offset: Offset,
    done: impl Iterator<Item = std::ops::Range<Offset>>,
    limit: usize,
) -> Encoded {
    const PREFIX: &[u8] = b"karafka:1:";
    let runs = gamma::write_runs(offset, done, limit.saturating_sub(PREFIX.len() + CHECK_DIGITS + 1));
    let metadata = if runs.digits.is_empty() {
        Vec::new()
    } else {
        [PREFIX, check(partition, offset, &runs.digits).as_bytes(), b":", &runs.digits].concat()
    };
    Encoded { commit: Commit::new(offset).with_metadata(metadata), complete: runs.cut_at.is_none() }
}

/// `rest` is what follows the version.
pub(super) fn decode(partition: &TopicPartition, offset: Offset, rest: &[u8]) -> Option<Metadata> {
    let (stated, body) = rest.split_at_checked(CHECK_DIGITS)?;
    let body = body.strip_prefix(b":").filter(|body| stated == check(partition, offset, body).as_bytes())?;
    let mut parts = body.splitn(2, |byte| *byte == b':');
    let done = gamma::read_runs(offset, parts.next()?)?;
    let text = str::from_utf8(parts.next().unwrap_or_default()).ok()?.to_owned();
    Some(Metadata { done, text, ..Metadata::default() })
}

fn check(partition: &TopicPartition, offset: Offset, body: &[u8]) -> String {
    format!("{:08x}", checksum(partition, offset, body))
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use proptest::prelude::*;

    use super::super::Unreadable;
    use super::*;

    fn decode(partition: &TopicPartition, commit: &Commit) -> Result<Vec<Range<Offset>>, Unreadable> {
        super::super::decode(partition, commit).map(|decoded| decoded.done)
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

    /// Metadata with a valid checksum, so that the rest of the decoder is reached.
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
    fn a_text_is_read_as_the_manual_shows() {
        let commit = Commit::new(100.into()).with_metadata("karafka:1:693f5990::v1");
        assert_eq!(super::super::decode(&orders(), &commit), Ok(Metadata { text: "v1".into(), ..Metadata::default() }));
    }

    #[test]
    fn foreign_metadata_says_nothing_and_a_later_version_is_named() {
        assert_eq!(stored(0, "written by another tool"), Ok(Vec::new()));
        assert_eq!(stored(0, "karafka:3:whatever"), Err(Unreadable::Version));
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
