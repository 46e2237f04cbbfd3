//! Runs a partition's filters, and combines their verdicts.

use std::time::Instant;

use crate::extension::{Filter, FilterContext, Verdict};
use crate::message::{Message, Offset, SeekTarget};

#[derive(Default)]
pub(super) struct Filters {
    filters: Vec<Box<dyn Filter>>,
    /// The messages from here on haven't passed yet.
    pub(super) cursor: Offset,
    pub(super) held_until: Option<Instant>,
    /// Where to go once the messages before the cursor are done.
    pub(super) seek: Option<SeekTarget>,
}

impl Filters {
    pub(super) fn new(filters: Vec<Box<dyn Filter>>) -> Self {
        Self { filters, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.filters.is_empty()
    }

    pub(super) fn is_blocking(&self) -> bool {
        self.held_until.is_some() || self.seek.is_some()
    }

    pub(super) fn restart_at(&mut self, offset: Offset) {
        (self.cursor, self.seek) = (offset, None);
    }

    pub(super) fn check(&mut self, message: &Message, cx: &FilterContext<'_>) -> Verdict {
        let mut verdict = Verdict::Pass;
        for filter in &mut self.filters {
            verdict = stronger(verdict, filter.check(message, cx));
            if verdict == Verdict::Drop {
                break;
            }
        }
        if verdict == Verdict::Pass {
            self.filters.iter_mut().for_each(|filter| filter.passed(message, cx));
        }
        verdict
    }

    #[inline]
    pub(super) fn keep(&mut self, message: &Message, cx: &FilterContext<'_>) -> bool {
        self.filters.iter_mut().all(|filter| filter.keep(message, cx))
    }
}

fn stronger(a: Verdict, b: Verdict) -> Verdict {
    // An offset and a time can't be compared without asking the broker, so the first of them stands.
    let is_lower = |new, old| match (new, old) {
        (SeekTarget::Offset(new), SeekTarget::Offset(old)) => new < old,
        (SeekTarget::Time(new), SeekTarget::Time(old)) => new < old,
        (new, old) => new == SeekTarget::Start || old == SeekTarget::End,
    };
    match (a, b) {
        (_, Verdict::Drop) | (Verdict::Pass, _) | (Verdict::Hold(_), Verdict::Seek(_)) => b,
        (Verdict::Seek(old), Verdict::Seek(new)) if is_lower(new, old) => b,
        (Verdict::Hold(old), Verdict::Hold(new)) if new < old => b,
        _ => a,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_drop_wins_then_the_lowest_seek_then_the_shortest_hold() {
        let (seek, hold) =
            (|at| Verdict::Seek(Offset::new(at).into()), |secs| Verdict::Hold(Duration::from_secs(secs)));
        let (start, end) = (Verdict::Seek(SeekTarget::Start), Verdict::Seek(SeekTarget::End));
        let weakest_first = [Verdict::Pass, hold(9), hold(1), end, seek(9), seek(1), start, Verdict::Drop];
        for (index, weak) in weakest_first.iter().enumerate() {
            for strong in &weakest_first[index..] {
                assert_eq!((stronger(*weak, *strong), stronger(*strong, *weak)), (*strong, *strong));
            }
        }
    }
}
