//! Lanes as queues: each hands out its messages in order, one job at a time.

use super::offset_queue::OffsetQueue;
use super::{Cleared, Coordinate, JobEnd, Plan, Planner, Split};
use crate::model::message::{LaneId, Message, Offset};
use crate::telemetry::events::Source;

#[derive(Debug, Default)]
struct Queue {
    waiting: OffsetQueue,
    /// How many messages its running job has.
    running: usize,
    /// The first of them.
    first_running: Option<Offset>,
    /// The message whose release it waits for.
    held: Option<Offset>,
}

impl Queue {
    fn is_available(&self) -> bool {
        self.running == 0 && self.held.is_none()
    }

    fn plan(&mut self, planner: &mut Planner<'_>) {
        let before = planner.taken().len();
        let held = planner.job.add_from(&mut self.waiting);
        let taken = &planner.taken()[before..];
        (self.running, self.first_running) = (taken.len(), taken.first().copied());
        self.held = held.filter(|_| taken.is_empty());
    }
}

/// A building block for a [`Coordinate`]: a queue of offsets for each lane. A lane whose job failed
/// waits until the held message is released, and the others go on.
#[derive(Debug, Default)]
pub struct LaneQueues {
    queues: Vec<Queue>,
    /// The lane to look at first, so that all get their turns under a cap on concurrency.
    next_lane: usize,
}

impl LaneQueues {
    /// Queues for lanes `0..lanes`. Pushing to a higher lane adds more.
    pub fn new(lanes: usize) -> Self {
        Self { queues: std::iter::repeat_with(Queue::default).take(lanes).collect(), next_lane: 0 }
    }

    /// Adds a message at the back of a lane.
    #[inline]
    pub fn push(&mut self, lane: LaneId, offset: Offset) {
        self.waiting(lane).push_back(&[offset], |offset| *offset);
    }

    #[inline]
    fn waiting(&mut self, lane: LaneId) -> &mut OffsetQueue {
        if self.queues.len() <= lane.index() {
            self.queues.resize_with(lane.index() + 1, Queue::default);
        }
        &mut self.queues[lane.index()].waiting
    }

    /// Puts together the next job of some lane that can have one.
    pub fn next_job(&mut self, planner: &mut Planner<'_>) -> Option<LaneId> {
        let count = self.queues.len();
        for index in (self.next_lane..count).chain(0..self.next_lane.min(count)) {
            let (queue, lane) = (&mut self.queues[index], LaneId::new(u16::try_from(index).ok()?));
            let Some(first) = queue.waiting.front() else { continue };
            if queue.is_available() && planner.is_free(lane) && planner.is_ripe(first, queue.waiting.len()) {
                queue.plan(planner);
                if queue.running > 0 {
                    self.next_lane = index + 1;
                    return Some(lane);
                }
            }
        }
        None
    }

    /// Puts a job's unfinished messages back at the front of its lane.
    pub fn job_ended(&mut self, end: &JobEnd<'_>) {
        if let Some(queue) = self.queues.get_mut(end.lane().index()) {
            queue.waiting.push_front(end.unfinished());
            (queue.running, queue.first_running, queue.held) = (0, None, end.held());
        }
    }

    /// Lets the lane that waits for this message go on.
    pub fn released(&mut self, offset: Offset) {
        self.queues.iter_mut().for_each(|queue| queue.held = queue.held.filter(|held| *held != offset));
    }

    /// Empties the lanes, forgets their jobs and holds, and returns what was waiting, in offset order.
    pub fn clear(&mut self) -> Vec<Offset> {
        let mut offsets: Vec<_> =
            self.queues.iter_mut().flat_map(|queue| std::mem::take(queue).waiting.into_offsets()).collect();
        offsets.sort_unstable();
        offsets
    }

    /// The messages that a lane has waiting or running.
    pub fn load(&self, lane: LaneId) -> usize {
        self.queues.get(lane.index()).map_or(0, |queue| queue.waiting.len() + queue.running)
    }

    /// The first message that a lane has waiting or running. All that it had before are done.
    pub fn oldest(&self, lane: LaneId) -> Option<Offset> {
        let queue = self.queues.get(lane.index())?;
        queue.first_running.or(queue.waiting.front())
    }

    /// Whether no lane has a message waiting or running.
    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(|queue| queue.running == 0 && queue.waiting.len() == 0)
    }

    /// Whether any lane has a job.
    pub fn is_running(&self) -> bool {
        self.queues.iter().any(|queue| queue.running > 0)
    }

    /// Whether any lane waits for a held message.
    pub fn is_held(&self) -> bool {
        self.queues.iter().any(|queue| queue.held.is_some())
    }

    /// Whether any lane has neither a job nor a hold.
    pub fn has_available_lane(&self) -> bool {
        self.queues.iter().any(Queue::is_available)
    }
}

/// The coordination of a route without a strategy: lanes from a [`Split`], each on its own.
pub(crate) struct SplitLanes {
    split: Box<dyn Split>,
    queues: LaneQueues,
}

impl SplitLanes {
    pub(crate) fn new(split: Box<dyn Split>) -> Self {
        Self { split, queues: LaneQueues::new(1) }
    }
}

impl Coordinate for SplitLanes {
    fn admit(&mut self, messages: &[Message], source: &Source) {
        let groups = self.split.split_among(messages, &self.queues, source);
        // The engine catches this as it does a partitioner's own panic, and stops the app.
        assert!(
            !groups.is_fallback(),
            "the partitioner doesn't know some keys; only a strategy, such as virtual_partitions(), can then keep their order"
        );
        let (split, rest) = messages.split_at(groups.named().min(messages.len()));
        for (index, message) in split.iter().enumerate() {
            self.queues.push(groups.lane_of(index), message.offset());
        }
        self.queues.waiting(LaneId::FIRST).push_back(rest, Message::offset);
    }

    fn next_job(&mut self, planner: &mut Planner<'_>) -> Option<Plan> {
        self.queues.next_job(planner).map(Plan::on)
    }

    fn job_ended(&mut self, end: &JobEnd<'_>) {
        self.queues.job_ended(end);
    }

    fn released(&mut self, offset: Offset) {
        self.queues.released(offset);
    }

    fn clear(&mut self, _: Cleared) {
        self.queues.clear();
    }

    fn wants_more(&self) -> bool {
        self.queues.has_available_lane()
    }
}
