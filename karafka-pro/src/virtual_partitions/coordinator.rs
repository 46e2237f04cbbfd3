//! Runs one partition's lanes, and collapses them into one after a failure or on request.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use karafka_core::extension::{Cleared, Coordinate, JobEnd, LaneQueues, Plan, Planner, Split};
use karafka_core::{LaneId, Message, Offset, Source, TopicPartition};
use metrics::{Counter, Unit};

use super::{Partitioner, VirtualPartitions};

const SMALLEST_DEFAULT_WINDOW: usize = 1000;

/// A key changes lanes only between modes, when no job is running and no consumer has a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Spread,
    /// The keys up to `last` are unknown. The lanes finish what they have, and then those messages
    /// run alone on lane 0.
    Fallback {
        last: Offset,
        begun: bool,
    },
    /// Running jobs and backoffs end, and no job starts.
    Gathering,
    Collapsed,
}

/// Adds collapse to a partition's [`karafka_core::Coordinator`], through the [`Coordinate`] trait.
///
/// Core's coordinator counts the jobs and owns the waits. This one decides which lanes may run.
#[derive(Debug)]
pub struct Coordinator {
    partitioner: Partitioner,
    lanes: usize,
    max_ahead: Option<usize>,
    mode: Mode,
    queues: LaneQueues,
    /// Messages that have no lane yet. All come after those in the queues.
    backlog: VecDeque<Offset>,
    /// The messages given to lanes since the last collapse, from the oldest unfinished one on.
    window: VecDeque<Offset>,
    highest_started: Option<Offset>,
    /// The last offset that must run collapsed, because of a failure and because of a request.
    failed_until: Option<Offset>,
    requested_until: Option<Offset>,
    /// Set by the first messages, which name the topic.
    collapses: Option<Counter>,
}

impl Coordinator {
    /// A coordinator for one assignment.
    pub fn new(settings: &VirtualPartitions) -> Self {
        let lanes = settings.lanes().into();
        Self {
            partitioner: Partitioner::new(settings),
            lanes,
            max_ahead: settings.max_ahead,
            mode: Mode::Spread,
            queues: LaneQueues::new(lanes),
            backlog: VecDeque::new(),
            window: VecDeque::new(),
            highest_started: None,
            failed_until: None,
            requested_until: None,
            collapses: None,
        }
    }

    fn collapsed_until(&self) -> Option<Offset> {
        self.failed_until.max(self.requested_until)
    }

    fn enter(&mut self, mode: Mode) {
        self.mode = mode;
        self.partitioner.collapse().set_collapsed(mode == Mode::Collapsed);
    }

    fn gather(&mut self) {
        if self.lanes > 1 && self.mode != Mode::Collapsed {
            self.enter(Mode::Gathering);
        }
    }

    /// Takes the next step between modes, or fills the lanes. Returns whether the mode has changed.
    fn step(&mut self, planner: &mut Planner<'_>) -> bool {
        let before = self.mode;
        match before {
            Mode::Spread => self.spread(planner),
            Mode::Fallback { last, begun: false } if self.queues.is_empty() => {
                let count = self.backlog_until(Some(last));
                self.backlog.drain(..count).for_each(|offset| self.queues.push(LaneId::FIRST, offset));
                self.enter(Mode::Fallback { last, begun: true });
            }
            Mode::Fallback { begun: true, .. } if self.queues.is_empty() => self.enter(Mode::Spread),
            Mode::Gathering if !self.is_at_rest(planner) => {}
            Mode::Gathering if planner.lowest_unmarked().is_some() => _ = planner.rewind(),
            Mode::Gathering => {
                self.empty_lanes();
                self.collapses.iter().for_each(|collapses| collapses.increment(1));
                self.enter(Mode::Collapsed);
            }
            Mode::Collapsed => self.run_collapsed(planner),
            Mode::Fallback { .. } => {}
        }
        self.mode != before
    }

    fn is_at_rest(&self, planner: &Planner<'_>) -> bool {
        planner.coordinator().running_jobs() == 0 && !self.queues.is_held()
    }

    fn empty_lanes(&mut self) {
        self.queues.clear().into_iter().rev().for_each(|offset| self.backlog.push_front(offset));
        self.window.clear();
    }

    fn run_collapsed(&mut self, planner: &mut Planner<'_>) {
        let until = self.collapsed_until();
        self.assign(self.backlog_until(until), planner);
        if planner.coordinator().running_jobs() > 0 || Some(planner.done_until()) <= until {
            return;
        }
        if planner.lowest_unmarked().is_none_or(|lowest| Some(lowest) > until && planner.rewind()) {
            self.empty_lanes();
            (self.failed_until, self.requested_until) = (None, None);
            self.enter(Mode::Spread);
        } else {
            // The consumer may need more messages before it flushes.
            self.assign(self.backlog.len(), planner);
        }
    }

    fn backlog_until(&self, last: Option<Offset>) -> usize {
        self.backlog.partition_point(|offset| Some(*offset) <= last)
    }

    /// Moves the backlog's first `count` messages to the partitioner's lanes. Returns false, and
    /// moves none, if their keys are unknown.
    fn assign(&mut self, count: usize, planner: &Planner<'_>) -> bool {
        let batch: Vec<_> =
            self.backlog.range(..count).filter_map(|offset| planner.message(*offset)).cloned().collect();
        let groups = self.partitioner.split_among(&batch, &self.queues, planner.source());
        if groups.is_fallback() {
            return false;
        }
        self.backlog.drain(..count);
        for (index, message) in batch.iter().enumerate() {
            self.queues.push(groups.lane_of(index), message.offset());
            self.window.extend((self.mode == Mode::Spread).then_some(message.offset()));
        }
        true
    }

    fn spread(&mut self, planner: &Planner<'_>) {
        self.window.drain(..self.window.partition_point(|offset| *offset < planner.done_until()));
        let by_default = planner.max_messages().saturating_mul(2 * self.lanes).max(SMALLEST_DEFAULT_WINDOW);
        let limit = *self.max_ahead.get_or_insert(by_default);
        loop {
            // A batch is no larger than a job, since one bad key sends all of it to one lane.
            let count = self.backlog.len().min(limit.saturating_sub(self.window.len())).min(planner.max_messages());
            if count == 0 {
                return;
            }
            if self.assign(count, planner) {
                continue;
            }
            let last = self.backlog[count - 1];
            if !planner.has_manual_offsets() {
                return self.enter(Mode::Fallback { last, begun: false });
            }
            // A fallback would need empty buffers, and rewinding for that would deliver earlier messages again.
            self.failed_until = self.failed_until.max(Some(last));
            return self.gather();
        }
    }
}

fn collapses_of(partition: &TopicPartition, source: &Source) -> Counter {
    const NAME: &str = "karafka_collapses_total";
    let group = source.subscription_group().map_or("", |group| group.consumer_group());
    let topic = source.subscription_group().and_then(|group| group.route_of(partition)).unwrap_or(partition.topic());
    metrics::describe_counter!(NAME, Unit::Count, "Times that a partition's virtual partitions collapsed into one.");
    metrics::counter!(target: "karafka", NAME, "group" => group.to_owned(), "topic" => topic.to_string())
}

impl Coordinate for Coordinator {
    fn admit(&mut self, messages: &[Message], source: &Source) {
        if self.collapses.is_none() {
            self.collapses = messages.first().map(|message| collapses_of(message.topic_partition(), source));
        }
        self.backlog.extend(messages.iter().map(Message::offset));
    }

    fn next_job(&mut self, planner: &mut Planner<'_>) -> Option<Plan> {
        self.requested_until = self.requested_until.max(self.partitioner.collapse().take_request());
        if self.requested_until >= Some(planner.done_until()) {
            self.gather();
        } else if !matches!(self.mode, Mode::Gathering | Mode::Collapsed) {
            self.requested_until = None;
        }
        loop {
            while self.step(planner) {}
            // Once at rest, gathering only waits for a rewind. A stop allows none, so holes are then closed on
            // their own lanes.
            if self.mode == Mode::Gathering && !self.is_at_rest(planner) {
                return None;
            }
            let had_work = !self.queues.is_empty();
            if let Some(lane) = self.queues.next_job(planner) {
                self.highest_started = self.highest_started.max(planner.taken().last().copied());
                let may_give_up = self.lanes == 1 || self.mode == Mode::Collapsed;
                return Some(if may_give_up { Plan::on(lane) } else { Plan::on(lane).retry_only() });
            }
            // The queued messages may all have been done already, which can end a mode.
            if !had_work || !self.queues.is_empty() {
                return None;
            }
        }
    }

    fn job_ended(&mut self, end: &JobEnd<'_>) {
        self.queues.job_ended(end);
        if end.failure().is_some() {
            self.failed_until = self.failed_until.max(self.highest_started);
            self.gather();
        }
    }

    fn released(&mut self, offset: Offset) {
        self.queues.released(offset);
    }

    fn clear(&mut self, why: Cleared) {
        self.queues.clear();
        self.backlog.clear();
        self.window.clear();
        if why == Cleared::Seek {
            (self.failed_until, self.highest_started) = (None, None);
        }
        if why == Cleared::Seek || matches!(self.mode, Mode::Fallback { .. }) {
            self.enter(Mode::Spread);
        }
    }

    fn wants_more(&self) -> bool {
        self.backlog.is_empty()
            && match self.mode {
                Mode::Spread => self.queues.has_available_lane(),
                Mode::Collapsed => !self.queues.is_running() && !self.queues.is_held(),
                Mode::Fallback { .. } | Mode::Gathering => false,
            }
    }

    fn shared(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        Some(Arc::clone(self.partitioner.collapse()) as _)
    }
}
