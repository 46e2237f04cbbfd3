//! Parses the offset at which a log was truncated. With `auto.offset.reset=error`, librdkafka gives it only in the
//! text of the error that stops the fetch.
//!
//! If a later librdkafka changes that text, truncation reads as a plain offset out of range, and the tests of unclean
//! leader elections fail.

use crate::model::message::{LeaderEpoch, Offset};
use crate::model::protocol::Divergence;

/// `None` for a plain offset out of range.
pub(super) fn divergence(text: &str) -> Option<Divergence> {
    let (_, answer) = text.split_once("broker end offset is ")?;
    let (offset, rest) = answer.split_once(" (offset leader epoch ")?;
    let (offset, epoch): (Offset, LeaderEpoch) = (offset.parse().ok()?, rest.split_once(')')?.0.parse().ok()?);
    Some(if offset < 0 || epoch < 0 { Divergence::Everywhere } else { Divergence::At { offset, epoch } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_librdkafkas_texts_is_told_apart() {
        let cut = "Partition log truncation detected at offset 100 (leader epoch 1): broker end offset is 50 \
            (offset leader epoch 0). Reset to INVALID.: Local: Partition log truncation detected (broker 2)";
        assert_eq!(divergence(cut), Some(Divergence::At { offset: 50.into(), epoch: 0.into() }));
        let foreign = "No epoch found less or equal to offset 9 (leader epoch 7): broker end offset is -1 \
            (offset leader epoch -1). Reset using configured policy.";
        assert_eq!(divergence(foreign), Some(Divergence::Everywhere));
        assert_eq!(divergence("fetch failed due to requested offset not available on the broker"), None);
    }
}
