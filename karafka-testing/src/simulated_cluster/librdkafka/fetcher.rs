//! One partition's position and prefetched messages in the model of librdkafka.

use karafka_core::driver::{Divergence, Drained};
use karafka_core::{Commit, LeaderEpoch, Offset};

use crate::simulated_cluster::Log;
use crate::simulated_cluster::log::Records;

/// What the fetches since the last seek have brought.
#[derive(Debug)]
struct Prefetched {
    records: Records,
    until: Offset,
    repeats: usize,
}

/// Why the broker refuses the position.
#[derive(Clone, Copy, Debug)]
struct OutOfRange(Option<Divergence>);

#[derive(Debug, Default)]
pub(super) struct Fetcher {
    enabled: bool,
    /// The offset after the last message drained, and the latest epoch under which the log was read up to there.
    next: Option<Offset>,
    epoch: Option<LeaderEpoch>,
    prefetched: Option<Prefetched>,
    out_of_range: Option<OutOfRange>,
    /// The last response hasn't been drained to its end.
    is_unread: bool,
    is_in_flight: bool,
}

impl Fetcher {
    pub(super) fn fetched_until(&self) -> Option<Offset> {
        self.prefetched.as_ref().map(|prefetched| prefetched.until)
    }

    pub(super) fn is_out_of_range(&self) -> bool {
        self.out_of_range.is_some()
    }

    pub(super) fn update(&mut self, enabled: Option<bool>, from: Option<Commit>) {
        self.enabled = enabled.unwrap_or(self.enabled);
        if let Some(from) = from {
            let epoch = from.leader_epoch().or(self.epoch.filter(|_| Some(from.offset()) <= self.next));
            (self.next, self.epoch) = (Some(from.offset()), epoch);
        }
        if self.enabled {
            *self = Self { enabled: true, next: self.next, epoch: self.epoch, ..Self::default() };
        }
    }

    pub(super) fn begin_fetch(&mut self) -> bool {
        self.enabled && self.next.is_some() && !std::mem::replace(&mut self.is_in_flight, true)
    }

    /// Returns whether there is something to drain.
    pub(super) fn end_fetch(&mut self, log: Option<&Log>, repeats: usize) -> bool {
        self.is_in_flight = false;
        let Some((log, next)) = log.zip(self.next).filter(|_| self.enabled) else { return false };
        let (position, epoch) = match &self.prefetched {
            Some(Prefetched { records, until, .. }) => (*until, self.epoch.max(records.epoch_below(*until))),
            None => (next, self.epoch),
        };
        let divergence = epoch.and_then(|epoch| log.divergence(position, epoch));
        if divergence.is_some() || !(log.start..=log.end).contains(&position) {
            self.out_of_range.get_or_insert(OutOfRange(divergence));
        }
        if self.out_of_range.is_none() {
            self.prefetched = Some(Prefetched { records: log.records(), until: log.end, repeats });
        }
        self.is_unread = true;
        true
    }

    pub(super) fn drain(&mut self, max_messages: usize, max_bytes: usize) -> Option<Drained> {
        let (next, mut drained) = (self.next.filter(|_| self.enabled && self.is_unread)?, Drained::default());
        if let Some(Prefetched { records, until, repeats }) = &mut self.prefetched {
            let (messages, left) = records.read(next..*until, max_messages, max_bytes);
            let after_last = messages.last().map_or(next, |last| last.offset().next());
            // A hole at the end stands for a transaction's marker, which has an epoch too.
            let marker = (left == 0 && after_last < *until).then_some((after_last, *until));
            for (first, end) in messages.iter().map(|message| (message.offset(), message.offset().next())).chain(marker)
            {
                if let Some(epoch) = records.epoch_below(end).filter(|epoch| Some(*epoch) > self.epoch) {
                    drained.epochs.push((first, epoch));
                    self.epoch = Some(epoch);
                }
            }
            drained.messages = records.before(next, std::mem::take(repeats));
            drained.messages.extend(messages);
            (drained.left, self.next) = (left, Some(if left == 0 { *until } else { after_last }));
        }
        (drained.last_epoch, self.is_unread) = (self.epoch, drained.left > 0);
        match self.out_of_range {
            _ if drained.left > 0 => {}
            None => drained.end = self.fetched_until(),
            Some(OutOfRange(divergence)) => {
                (drained.out_of_range, drained.divergence) = (true, divergence);
                (self.enabled, self.epoch) = (false, None);
            }
        }
        Some(drained)
    }
}
